"""The migration of a format 2 `Fits`, which stored each large array as a .npy member."""

import zipfile
from typing import Any

import numpy as np

from gajax.inference.batched.solutions import BatchSolutions
from gajax.storage.codec import ArrayStore

BATCH_FORMAT = "gajax each"
_MEMBERS = {
    **{name: name for name in ("status", "values", "errors", "losses")},
    **{name: name for name in ("loss_scale", "steps", "is_stiff")},
    "degrees_of_freedom": "freedom",
    "iteration_counts": "eras",
    "ranking_losses": "losses",
}


def upgrade_batch(content: Any, archive: zipfile.ZipFile, stored_bytes: Any) -> tuple[Any, Any]:
    """Return the same content in format 3, and its array bytes, which begin with `stored_bytes`."""
    arrays = ArrayStore()
    arrays.add_array(stored_bytes)

    def read_member(name: str) -> Any:
        with archive.open(f"{name}.npy") as member:
            return np.lib.format.read_array(member, allow_pickle=False)

    def move_members(kind: str, names: list[str]) -> dict[str, Any]:
        return {name: arrays.add_array(read_member(f"{kind} {i}")) for i, name in enumerate(names)}

    collection = content["arrangement"] | {
        "columns": move_members("column", content["columns"]),
        "labels": move_members("labels", content["labels"]),
        "read_errors": content["faults"],
    }
    if "starts.npy" in archive.namelist():
        collection["starts"] = arrays.add_array(read_member("starts"))
    fields = {field: read_member(name) for field, name in _MEMBERS.items()}
    parameter_count, dataset_count = fields["values"].shape
    defaults = BatchSolutions.create_unfinished(parameter_count, 0, dataset_count)._asdict()
    solutions = {field: arrays.add_array(array) for field, array in (defaults | fields).items()}
    content = {"header": content["header"], "collection": collection, "solutions": solutions}
    return content, arrays.to_bytes()
