"""Reads a PEtab problem's YAML file and the TSV tables that it lists."""

import csv
import math
from collections import Counter
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from stat import S_ISREG
from typing import Any, NamedTuple

_MAX_FILE_BYTES = 256 << 20
_MAX_YAML_NODES = 100_000  # After expanding aliases.


class TsvRow(NamedTuple):
    """A row of a PEtab table, with its location for error messages."""

    cells: dict[str, str]
    location: str  # Such as "line 3 of observables.tsv".

    def get_text(self, column: str) -> str:
        """Return the cell in `column`, or "" if it is missing or NaN."""
        cell = self.cells.get(column, "")
        return "" if cell.lower() == "nan" else cell

    def get_required_text(self, column: str) -> str:
        """Return the cell in `column`. Raise ValueError if it is empty."""
        if not (cell := self.get_text(column)):
            raise ValueError(f"There is no {column} in {self.location}. A value is required.")
        return cell

    def get_number(self, column: str, default: float | None = None) -> float:
        """Return the cell in `column` as a float, or `default`, if given, for an empty cell."""
        if default is not None and not self.get_text(column):
            return default
        try:
            return float(self.get_required_text(column))
        except ValueError:
            cell = self.cells.get(column, "")
            raise ValueError(
                f"The {column} in {self.location} is {cell!r}. It must be a number."
            ) from None

    def get_choice(self, column: str, allowed_values: Sequence[str]) -> str:
        """Return the cell in `column`, which must be in `allowed_values`. The default is
        `allowed_values[0]`.
        """
        if (cell := self.get_text(column) or allowed_values[0]) not in allowed_values:
            raise ValueError(
                f"The {column} in {self.location} is {cell!r}, which gajax cannot translate. "
                f"It supports {', '.join(allowed_values)}."
            )
        return cell

    def get_time(self) -> float:
        """Return the measurement's time, which must not be negative."""
        if not 0 <= (time := self.get_number("time")) <= math.inf:
            raise ValueError(f"The time in {self.location} is {time:g}, but models start at 0.")
        return time


class ProblemFiles(NamedTuple):
    """The model path and the parsed tables that a PEtab YAML file lists."""

    model: Path
    parameters: dict[str, TsvRow]
    conditions: dict[str, TsvRow]
    observables: dict[str, TsvRow]
    measurements: list[TsvRow]


class MissingExtraError(ImportError, ValueError):
    """A missing optional dependency. It is a ValueError so that the CLI prints no traceback."""


def import_optional_module(module: str) -> Any:
    """Import `module` of the 'petab' extra, or raise MissingExtraError."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"Reading a PEtab problem requires the extra 'petab' ({error}). In a clone of gajax, "
            'run: pip install ".[petab]"'
        ) from None


def read_problem_files(path: Path) -> ProblemFiles:
    """Read the tables that the YAML file at `path` lists, concatenating those of one kind."""
    manifest = _read_manifest(path)
    problem = manifest["problems"][0]

    def get_paths(section: dict[str, Any], key: str) -> list[Path]:
        names = section.get(key)
        names = [names] if isinstance(names, str) else names
        if not (isinstance(names, list) and names and all(isinstance(n, str) for n in names)):
            raise ValueError(f"{path} lists no {key}, which a PEtab problem requires.")
        return [path.parent / name for name in names]

    def read_rows(section: dict[str, Any], key: str, id_column: str) -> list[TsvRow]:
        return [
            row
            for table_path in get_paths(section, key)
            for row in _read_table(table_path, id_column)
        ]

    def read_by_id(section: dict[str, Any], key: str, id_column: str) -> dict[str, TsvRow]:
        return _index_by_id(read_rows(section, key, id_column), id_column)

    if len(model_paths := get_paths(problem, "sbml_files")) > 1:
        raise ValueError(
            f"{path} lists {len(model_paths)} sbml_files, and gajax supports only one."
        )
    if not (measurements := read_rows(problem, "measurement_files", "observableId")):
        raise ValueError(f"The measurement_files of {path} have no rows.")
    return ProblemFiles(
        model_paths[0],
        read_by_id(manifest, "parameter_file", "parameterId"),
        read_by_id(problem, "condition_files", "conditionId"),
        read_by_id(problem, "observable_files", "observableId"),
        measurements,
    )


def read_text(path: Path) -> str:
    """Return the file at `path` decoded as UTF-8, or else as cp1252. Only labels can differ."""
    try:
        status = path.stat()
        if not S_ISREG(status.st_mode) or status.st_size > _MAX_FILE_BYTES:
            raise ValueError(
                f"{str(path)!r} is not a regular file of at most {_MAX_FILE_BYTES >> 20} MB. "
                "Correct its name in the YAML file."
            )
        with path.open("rb") as stream:
            content = stream.read(status.st_size)
    except OSError as error:
        raise ValueError(f"Cannot open {str(path)!r}: {error.strerror}.") from None
    try:
        return content.decode("utf-8-sig")
    except UnicodeError:
        return content.decode("cp1252", "replace")


def _read_manifest(path: Path) -> dict[str, Any]:
    yaml = import_optional_module("yaml")
    text = read_text(path)
    try:
        if _count_yaml_nodes(yaml.compose(text, yaml.SafeLoader), {}) > _MAX_YAML_NODES:
            raise ValueError(
                f"With its aliases expanded, {path} has more than {_MAX_YAML_NODES:,} entries. "
                "Pass a PEtab problem's YAML file."
            )
        manifest = yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError) as error:
        # The library's message quotes the file, which may be any file at all.
        error_position = getattr(error, "problem_mark", None)
        location = f"Line {error_position.line + 1} of {path}" if error_position else path
        raise ValueError(
            f"{location} is not plain YAML. Pass a PEtab problem's YAML file."
        ) from None
    if not isinstance(manifest, dict) or "format_version" not in manifest:
        raise ValueError(f"{path} has no format_version. Pass a PEtab problem's YAML file.")
    if (version := str(manifest["format_version"]).partition(".")[0]) != "1":
        version = f"format_version {version}" if version.isdigit() else "an invalid format_version"
        raise ValueError(f"{path} has {version}, and gajax reads PEtab version 1.")
    problems = manifest.get("problems")
    if not (isinstance(problems, list) and len(problems) == 1 and isinstance(problems[0], dict)):
        raise ValueError(f"{path} must list exactly one entry under problems.")
    for key in ("extensions", "mapping_files", "model_files"):
        if manifest.get(key) or problems[0].get(key):
            raise ValueError(f"{path} has {key}, which gajax cannot translate.")
    return manifest


def _count_yaml_nodes(node: Any, counts: dict[int, int]) -> int:
    """Return the node count of `node` with its aliases expanded. `counts` caches by id."""
    if id(node) not in counts:
        children = node if isinstance(node, tuple) else getattr(node, "value", "")
        children = () if isinstance(children, str) else children
        counts[id(node)] = 1 + sum(_count_yaml_nodes(child, counts) for child in children)
    return counts[id(node)]


def _read_table(path: Path, id_column: str) -> list[TsvRow]:
    """Return the rows of a TSV file. No error quotes a file that lacks `id_column`."""
    reader = csv.reader(read_text(path).splitlines(), delimiter="\t")
    try:
        rows = [([cell.strip() for cell in row], reader.line_num) for row in reader]
    except csv.Error as error:
        raise ValueError(f"Cannot read line {reader.line_num} of {path}: {error}.") from None
    rows = [(cells, line) for cells, line in rows if any(cells)]
    names = rows[0][0] if rows else []
    if rows and id_column not in names:
        raise ValueError(
            f"There is no {id_column} column in {path}. Provide a tab-separated PEtab table."
        )
    for name in (
        name for name, occurrence_count in Counter(names).items() if name and occurrence_count > 1
    ):
        raise ValueError(f"{path} has two columns named {name!r}. Remove one.")
    for cells, line in rows:
        if any(cells[len(names) :]):
            raise ValueError(
                f"Line {line} of {path} has {len(cells)} cells, but the header has {len(names)} "
                "columns."
            )
    return [
        TsvRow(dict(zip(names, cells, strict=False)), f"line {line} of {path.name}")
        for cells, line in rows[1:]
    ]


def _index_by_id(entries: list[TsvRow], column: str) -> dict[str, TsvRow]:
    rows_by_id: dict[str, TsvRow] = {}
    for entry in entries:
        first_entry = rows_by_id.setdefault(entry.get_required_text(column), entry)
        if first_entry.cells != entry.cells:
            raise ValueError(
                f"The {column} {entry.get_text(column)!r} is in both {first_entry.location} and "
                f"{entry.location}. Remove one."
            )
    return rows_by_id
