"""The fields of a saved `Fits`."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from gajax.data.collection import Collection
from gajax.data.coordinates import Coordinate
from gajax.inference.batched.solutions import BatchSolutions, Status
from gajax.storage.codec import (
    ARRAY,
    BOOLEAN,
    INTEGER,
    NUMBER,
    TEXT,
    ArrayStore,
    Codec,
    create_mapping_codec,
    create_optional_codec,
    create_sequence_codec,
    create_struct_codec,
)
from gajax.storage.fit_spec import SETTING


@dataclass(frozen=True, eq=False)
class BatchHeader:
    """What all the fits of one `fit_each` call share.

    Attributes:
        options: The fields of the `Setup`, as `FitSpec.options` has them.
        model, loss: Their descriptions.
        names: Of every parameter, including the fixed ones.
        bounds: float[2, names].
        sha256: The data's checksum, in a checkpoint.
    """

    options: Mapping[str, Any]
    seed: int
    effort: int
    model: str
    loss: str
    names: tuple[str, ...]
    bounds: Any
    warnings: tuple[str, ...]
    seconds: float = 0.0
    sha256: str = ""

    @property
    def is_free(self) -> Any:
        """bool[names]: whether each parameter is free."""
        return self.bounds[0] != self.bounds[1]


class SavedBatch(NamedTuple):
    """The content of a file. The collection of an unfinished checkpoint has no columns."""

    header: BatchHeader
    collection: Collection
    solutions: BatchSolutions


def _write_column(column: Any, arrays: ArrayStore) -> Any:
    return arrays.add_array(column.astype(float).filled(np.nan) if np.ma.isMA(column) else column)


def _write_labels(labels: Any, arrays: ArrayStore) -> Any:
    """Store Python objects as text, since a file holds no pickle."""
    if labels.dtype.kind not in "biufmM":
        labels = np.array([str(label) for label in labels.flat], str).reshape(labels.shape)
    return arrays.add_array(labels)


def _write_collection(collection: Collection, arrays: ArrayStore) -> Any:
    if collection.axes == ("file",) and not collection.is_xarray:
        labels = {axis: _remove_directories(paths) for axis, paths in collection.labels.items()}
        collection = replace(collection, labels=labels)
    return _COLLECTION.write(collection, arrays)


def _remove_directories(paths: Any) -> Any:
    """Return the shortest suffixes of `paths` that still distinguish them."""
    path_components = [PurePath(path).parts for path in paths]
    for component_count in itertools.count(1):
        suffixes = ["/".join(components[-component_count:]) for components in path_components]
        if len(set(suffixes)) >= len(set(path_components)):
            return np.array(suffixes, str)


def _validate_batch(**fields: Any) -> SavedBatch:
    header, collection, solutions = saved_batch = SavedBatch(**fields)
    is_valid = all(array.shape[-1:] == (len(collection),) for array in solutions)
    is_valid &= len(solutions.values) == len(solutions.errors) == header.is_free.sum()
    if not is_valid or not np.isin(solutions.status, list(Status)).all():
        raise ValueError(f"its solutions are invalid for {len(collection):,} data sets")
    return saved_batch


_NAMES, _LABELS = (
    create_sequence_codec(TEXT),
    Codec(_write_labels, lambda x, arrays: arrays.read_array(x, "biufmMU")),
)
_COLLECTION = create_struct_codec(
    Collection,
    shape=create_sequence_codec(INTEGER),
    columns=create_mapping_codec(Codec(_write_column, ARRAY.read)),
    starts=create_optional_codec(ARRAY),
    unused=_NAMES,
    axes=_NAMES,
    labels=create_mapping_codec(_LABELS),
    read_errors=Codec(
        lambda messages, _: list(messages.items()),
        lambda pairs, _: {int(index): str(message) for index, message in pairs},
    ),
    is_xarray=BOOLEAN,
    coordinates=create_mapping_codec(
        create_struct_codec(
            Coordinate,
            values=_LABELS,
            dimensions=_NAMES,
            timezone=create_optional_codec(TEXT),
            is_level=BOOLEAN,
        )
    ),
)
SAVED_BATCH = create_struct_codec(
    _validate_batch,
    header=create_struct_codec(
        BatchHeader,
        options=create_mapping_codec(SETTING),
        seed=INTEGER,
        effort=INTEGER,
        model=TEXT,
        loss=TEXT,
        names=_NAMES,
        bounds=ARRAY,
        warnings=_NAMES,
        seconds=NUMBER,
        sha256=TEXT,
    ),
    collection=Codec(_write_collection, _COLLECTION.read),
    solutions=create_struct_codec(BatchSolutions, **dict.fromkeys(BatchSolutions._fields, ARRAY)),
)
