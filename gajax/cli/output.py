"""Output of results as text, as JSON, and as the file type that an extension selects."""

import json
import math
import os
import sys
import tempfile
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

lazy import pandas as pd
lazy from matplotlib.figure import Figure

from gajax.cli.error_formatting import format_for_cli
from gajax.storage.atomic import (
    PREDICTION_FORMAT,
    check_writable,
    is_nonempty_file,
    open_atomic,
    to_path,
)
lazy from gajax.api.compare import Comparison
lazy from gajax.api.discover import Discovery
lazy from gajax.report.tables import escape_formula
lazy from gajax.result.fit import Fit

_PLOT_FILES = dict.fromkeys((".png", ".pdf", ".svg"), "plot")
# The kind of file for each extension. The entry for "" serves any unknown extension.
FIT_FILES = _PLOT_FILES | {".html": "page", ".htm": "page", ".json": "JSON summary"}
FIT_FILES |= {".csv": "table of parameters", "": "result"}
COMPARISON_FILES = _PLOT_FILES | {".json": "JSON summary"}
COMPARISON_FILES |= dict.fromkeys((".csv", ".txt", ""), "table of methods")
PREDICTION_FILES = {".wav": "sound"} | dict.fromkeys((".csv", ".txt", ""), "table of predictions")
_KNOWN_EXTENSIONS = {
    *FIT_FILES,
    *PREDICTION_FILES,
    ".gajax",
    ".tsv",
    ".xlsx",
    ".xls",
    ".mat",
    ".jpg",
}
_KNOWN_EXTENSIONS |= {
    ".jpeg",
    ".tif",
    ".tiff",
    ".eps",
    ".md",
    ".tex",
    ".toml",
    ".yaml",
    ".yml",
    ".xml",
}
_DERIVED_FORMAT = (
    "derived     {} = {value:.7g} ± {stderr:.2g}, from {interval[0]:.5g} to {interval[1]:.5g}"
)

FileKinds = Mapping[str, str]


def get_output_kind(target: str, kinds: FileKinds) -> str:
    """Return the kind of file in `kinds` that the extension of `target` selects."""
    extension = _get_extension(target)
    if (
        extension in kinds
        or extension not in _KNOWN_EXTENSIONS
        or (extension, kinds[""]) == (".gajax", "result")
    ):
        return kinds.get(extension, kinds[""])
    extensions = [*filter(None, kinds), *[".gajax"] * (kinds[""] == "result")]
    raise ValueError(
        f"--out cannot write {target!r}. Use one of the extensions {', '.join(extensions)}."
    )


def check_targets(
    targets: Sequence[str], kinds: FileKinds, inputs: Sequence[str], checkpoint: str | None = None
) -> None:
    """Raise ValueError if a target is unwritable, or would overwrite an input or checkpoint."""
    for target in targets:
        kind = get_output_kind(target, kinds)
        for input_path in inputs:
            if is_same_file(target, input_path):
                raise ValueError(
                    f"--out would replace the input {input_path!r}. Specify a different path."
                )
        if checkpoint and kind != "result" and is_same_file(target, checkpoint):
            raise ValueError(
                f"--out would replace the checkpoint {target!r}. Specify a different path."
            )
        check_writable(target, kind)


def is_same_file(first_path: str, second_path: str) -> bool:
    """Return whether two paths refer to the same file, which need not exist."""
    first_real_path, second_real_path = (
        os.path.realpath(to_path(path)) for path in (first_path, second_path)
    )
    with suppress(OSError):
        return os.path.samefile(first_real_path, second_real_path)
    return first_real_path == second_real_path


def choose_interrupted_path(target: str) -> str:
    """Return the output path for an interrupted run, which avoids overwriting `target`."""
    if not is_nonempty_file(target):
        return target
    stem, extension = os.path.splitext(target)
    interrupted_path = f"{stem.removesuffix('.interrupted')}.interrupted{extension}"
    print(
        f"gajax: {target} already exists, so this run goes to {interrupted_path}", file=sys.stderr
    )
    return interrupted_path


def output_fit(fit: Fit, targets: Sequence[str], options: Namespace) -> None:
    """Write `targets` and print `fit`. If a write fails, save it to a temporary directory."""
    displayed_fit = replace(
        fit, warnings=[format_for_cli(message, options.command) for message in fit.warnings]
    )
    fields = _to_json_fields(displayed_fit)
    try:
        for target in targets:
            if get_output_kind(target, FIT_FILES) == "result":
                fit.save(target)
        if expressions := getattr(options, "derive", None):
            derived_quantities = {expression: fit.derive(expression) for expression in expressions}
            fields["derived"] = {
                expression: {
                    "value": quantity.value,
                    "stderr": quantity.stderr,
                    "interval": quantity.interval,
                }
                for expression, quantity in derived_quantities.items()
            }
        for target in targets:
            _write_fit_output(displayed_fit, target, fields, getattr(options, "plot", None))
    except ValueError as error:
        raise ValueError(f"{error}{save_fallback_copy(fit)}") from None
    finally:
        lines = [
            _DERIVED_FORMAT.format(expression, **quantity)
            for expression, quantity in fields.get("derived", {}).items()
        ]
        print(to_json(fields) if options.json else "\n".join([str(displayed_fit), *lines]))


def output_discovery(discovery: Discovery, targets: Sequence[str], use_json: bool) -> None:
    """Print `discovery` and write `targets`: a plot or JSON of it, or files of its best fit."""
    discovery = replace(
        discovery, warnings=[format_for_cli(message, "discover") for message in discovery.warnings]
    )
    fields = {
        "equation": discovery.best.equation(),
        "best": _to_json_fields(discovery.best),
        "sizes": discovery.to_frame().reset_index().to_dict("records"),
        "probabilities": discovery.probabilities,
        "rivals": [alternative.name for alternative in discovery.rivals],
        "warnings": discovery.warnings,
    }
    print(to_json(fields) if use_json else discovery)
    for target in targets:
        match get_output_kind(target, FIT_FILES):
            case "plot":
                write_figure(discovery.plot(create_figure()), target)
            case "JSON summary":
                _write_json(fields, target)
            case "result":
                discovery.best.save(target)
            case _:
                _write_fit_output(discovery.best, target, fields, None)


def output_comparison(comparison: Comparison, targets: Sequence[str], use_json: bool) -> None:
    """Print a comparison, and write its plot or its table."""
    table = comparison.to_frame()
    warnings = [format_for_cli(message, "compare") for message in comparison.warnings]
    fields = {"leader": comparison.leader, "methods": table.to_dict("index"), "warnings": warnings}
    print(to_json(fields) if use_json else comparison)
    for message in () if use_json else warnings:
        print(f"gajax: warning: {message}", file=sys.stderr)
    for target in targets:
        match get_output_kind(target, COMPARISON_FILES):
            case "plot":
                comparison.plot((figure := create_figure()).subplots())
                write_figure(figure, target)
            case "JSON summary":
                _write_json(fields, target)
            case _:
                write_table(table, target, index=True)


def write_table(table: pd.DataFrame, target: str | None, index: bool) -> None:
    """Write `table` as CSV to `target` or standard output, escaping spreadsheet formulas in names.

    Without `index`, it is a table of predictions, and a file gets `PREDICTION_FORMAT`.
    """
    table = table.rename(columns=escape_formula, index=escape_formula if index else None)
    if target is None:
        table.to_csv(sys.stdout, index=index, lineterminator="\n")
        return
    with open_atomic(target) as stream:
        float_format = None if index else PREDICTION_FORMAT
        table.to_csv(stream, index=index, encoding="utf-8", float_format=float_format)


def to_json(fields: dict[str, Any]) -> str:
    """Return `fields` as strict JSON, with null for each non-finite number."""
    return json.dumps(_replace_nonfinite(fields), allow_nan=False)


def _replace_nonfinite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace_nonfinite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_nonfinite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _to_json_fields(fit: Fit) -> dict[str, Any]:
    run_fields = ("index", "params", "loss", "evaluations", "steps", "stop_reason")
    fit_fields = ("params", "loss", "stderr", "holdout_loss", "warnings", "interrupted", "seed")
    return {name: getattr(fit, name) for name in fit_fields} | {
        "log_likelihood": fit.log_likelihood,
        "chi_squared": fit.chi_squared,
        "method": str(fit.method),
        "runs": [{name: getattr(run, name) for name in run_fields} for run in fit.runs],
    }


def _write_fit_output(fit: Fit, target: str, fields: dict[str, Any], plot: str | None) -> None:
    match get_output_kind(target, FIT_FILES):
        case "page":
            fit.report(target)
        case "plot" if plot in ("bode", "nyquist"):
            write_figure(getattr(fit, plot)(create_figure()), target)
        case "plot":
            write_figure(fit.plot(create_figure(), search=plot == "search"), target)
        case "JSON summary":
            _write_json(fields, target)
        case "table of parameters":
            write_table(fit.table(), target, index=True)


def _write_json(fields: dict[str, Any], target: str) -> None:
    with open_atomic(target) as stream:
        stream.write(f"{to_json(fields)}\n".encode())


def save_fallback_copy(fit: Fit) -> str:
    """Save `fit` in a temporary directory. Return a sentence with its path, or "" on failure."""
    with suppress(OSError, ValueError):
        path = Path(tempfile.mkdtemp(prefix="gajax-")) / "result.gajax"
        fit.save(path)
        return f" The result was saved to {path}."
    return ""


def create_figure() -> Figure:
    return Figure(layout="constrained")


def write_figure(figure: Figure, target: str) -> None:
    with open_atomic(target) as stream:
        figure.savefig(stream, format=_get_extension(target)[1:], dpi=150)


def _get_extension(target: str) -> str:
    return Path(target).suffix.lower()
