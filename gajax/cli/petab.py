"""A PEtab problem as an operand, and its translation as the files of a run."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import gajax
from gajax.cli import converters
from gajax.storage.atomic import to_path
lazy from gajax.api.petab import Translation


def is_petab_problem(model: str) -> bool:
    """Return whether the operand `model` names a PEtab problem's YAML file."""
    return model.lower().endswith((".yaml", ".yml"))


def load_fit_arguments(options: Namespace) -> dict[str, Any]:
    """Return the model, data and options of the PEtab problem, with any flags applied."""
    if options.data or options.column or converters.get_reading_options(options):
        raise ValueError(
            "A PEtab problem specifies its data files. To fit other data, export it with `gajax "
            f"translate {options.model} --out DIR`, and edit the exported files."
        )
    return gajax.read_petab(options.model).arguments(**converters.get_problem_options(options, []))


def write_run_files(translation: Translation, directory: str) -> Path:
    """Write model.txt, data.csv and run.toml without overwriting. Return the path of run.toml."""
    settings = {"model": "model.txt", "data": "data.csv", **translation.options}
    toml_lines = [
        *map(_format_toml_entry, settings.items()),
        "",
        "[bounds]",
        *map(_format_toml_entry, translation.bounds.items()),
    ]
    contents = {
        to_path(directory) / "model.txt": f"{translation.equation}\n",
        to_path(directory) / "data.csv": translation.data.to_csv(index=False, lineterminator="\n"),
        (run_path := to_path(directory) / "run.toml"): "\n".join([*toml_lines, ""]),
    }
    for path in (path for path in contents if path.exists()):
        raise ValueError(
            f"{str(path)!r} already exists, and is not overwritten. Specify a different output "
            "directory."
        )
    try:
        run_path.parent.mkdir(parents=True, exist_ok=True)
        for path, text in contents.items():
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ValueError(f"Cannot write in {directory!r}: {error.strerror}.") from None
    return run_path


def _format_toml_entry(pair: tuple[str, Any]) -> str:
    """Return a (name, value) `pair` as TOML. The repr of a number or simple string is valid."""
    name, value = pair
    if not isinstance(value, gajax.Param):
        return f"{name} = {value!r}"
    settings = {"lower": value.lower, "upper": value.upper, "scale": value.scale}
    return (
        f"{name} = "
        f"{{{', '.join(_format_toml_entry(x) for x in settings.items() if x[1] is not None)}}}"
    )
