"""The command `gajax columns`: how a file was parsed, and what each column contains."""

from dataclasses import replace
from typing import Any

import numpy as np

from gajax.cli.error_formatting import format_for_cli
from gajax.data import Table
from gajax.data.cells import is_missing_cell, is_value

_MAX_SHOWN_LABELS = 6


def describe_table(table: Table) -> dict[str, Any]:
    """Return a JSON summary of `table`. Non-numeric columns have "fault", and text "labels"."""
    return {
        "source": table.source,
        "rows": len(table),
        "notes": table.notes,
        "constants": dict(table.constants),
        "columns": [_describe_column(table, position) for position in range(len(table.names))],
    }


def format_description(description: dict[str, Any]) -> str:
    """Return the `description` from `describe_table` as text for the terminal."""
    columns = description["columns"]
    titles = [
        f"{_escape_unprintable(column['name'])}{_format_unit(column['unit'], column['name'])}"
        for column in columns
    ]
    width = max(map(len, titles), default=0)
    lines = [
        f"{description['source']}: {description['rows']:,} rows",
        *(f"  {n}" for n in description["notes"]),
        "",
    ]
    for position, (title, column) in enumerate(zip(titles, columns, strict=True)):
        lines.append(f"{position:>3}  {title:<{width}}  {_format_column_summary(column)}")
    lines += [
        f"     {_escape_unprintable(n)} = {v:.10g}, a constant"
        for n, v in description["constants"].items()
    ]
    return "\n".join(lines)


def _describe_column(table: Table, position: int) -> dict[str, Any]:
    name = table.names[position]
    column_table = replace(
        table, names=(name,), columns=(table.columns[position],)
    )  # Names may repeat.
    if column_table.columns[0].is_complex():
        return {"name": name, "unit": column_table.unit(name), "complex": True}
    try:
        (numbers, censoring), unit = column_table.censored(name), column_table.unit(name)
    except ValueError as error:
        cells = [cell for cell in column_table.columns[0].to_strings() if not is_missing_cell(cell)]
        is_text = all(cell[0].isalpha() and not is_value(cell) for cell in cells)
        labels = {"labels": list(dict.fromkeys(cells))} if is_text else {}
        return {
            "name": name,
            "unit": None,
            "fault": format_for_cli(str(error), "columns"),
            **labels,
        }
    valid_numbers = numbers[~np.isnan(numbers)]
    summary_values = (
        (valid_numbers[0], valid_numbers.min(), valid_numbers.max())
        if valid_numbers.size
        else (np.nan,) * 3
    )
    statistics = dict(zip(("first", "least", "greatest"), map(float, summary_values), strict=True))
    counts = {
        "missing": len(numbers) - len(valid_numbers),
        "censored": int(np.count_nonzero(censoring)),
    }
    return {"name": name, "unit": unit, **statistics, **counts}


def _format_column_summary(column: dict[str, Any]) -> str:
    if column.get("complex"):
        return "complex"
    if labels := column.get("labels"):  # Text is valid in a column for --by or --long.
        suffix = (
            f" and {len(labels) - _MAX_SHOWN_LABELS:,} more" if labels[_MAX_SHOWN_LABELS:] else ""
        )
        return "text: " + ", ".join(map(_escape_unprintable, labels[:_MAX_SHOWN_LABELS])) + suffix
    if "fault" in column:
        return column["fault"]
    if np.isnan(column["first"]):
        return "empty"
    counts = "".join(f", {column[key]:,} {key}" for key in ("missing", "censored") if column[key])
    return "first {first:.10g}, from {least:.10g} to {greatest:.10g}".format(**column) + counts


def _format_unit(unit: str | None, name: str) -> str:
    return f" ({_escape_unprintable(unit)})" if unit and not name.endswith((")", "]")) else ""


def _escape_unprintable(text: str) -> str:
    return text if text.isprintable() else repr(text)
