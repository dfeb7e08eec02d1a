"""Detects conventions of other programs' files that would give unintended doses or samples."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from gajax.equations.expression import Call, Name, Node, get_signed_terms, walk_tree
from gajax.models.ode.jumps import Dose, Jumps
from gajax.models.system import System
from gajax.objective.dose_order import TROUGH_RATIO
from gajax.objective.start_time import is_constant_column
from gajax.records import Floats

Locate = Callable[[int, int], str]  # Describes where a row of an experiment is in its source.


def find_dose_warnings(
    jumps: Jumps, time_series: Sequence[Floats], locate: Locate
) -> Iterator[str]:
    """Yield a warning for each such convention in `time_series`, one array per experiment."""
    system, rows = jumps.system, np.concatenate(time_series)
    is_dosed, predose_outputs = np.zeros(len(rows), bool), {}
    for dose in jumps.doses:
        dose_masks = [_find_dose_rows(dose, series, system) for series in time_series]
        is_dosed |= np.concatenate(dose_masks) & ("t" not in dose.columns)
        if warning := _describe_repeated_dose(dose, dose_masks, system, time_series, locate):
            yield warning
            continue
        for name in system.outputs:
            if _increases_output(dose, name, jumps.values) and _has_only_troughs(
                system.get_column_index(name), dose_masks, time_series
            ):
                predose_outputs[name] = dose
    for name in system.outputs:
        cells = rows[is_dosed, system.get_column_index(name)]
        if len(cells) > len(time_series) and (cells == 0).all():
            yield (
                f"{name!r} is 0 in every row with a dose, and is fitted as if that was measured. "
                "If it was not, leave those cells empty or write '.'."
            )
        elif name in predose_outputs:
            yield (
                f"{name!r} is low in the rows with a dose, but is fitted as if measured after "
                f"{predose_outputs[name].line.text!r}. If it was measured before, give each dose "
                "a row of its own, below that sample and at the same time."
            )


def _find_dose_rows(dose: Dose, series: np.ndarray, system: System) -> np.ndarray:
    cells = series[:, [*map(system.get_column_index, dose.columns)]]
    return np.asarray((np.nan_to_num(cells) != 0).all(axis=1))


def _describe_repeated_dose(
    dose: Dose,
    dose_masks: list[np.ndarray],
    system: System,
    time_series: Sequence[Floats],
    locate: Locate,
) -> str | None:
    """Return a warning if `dose` appears to be copied to adjacent rows, and otherwise None."""
    line = dose.line
    columns = [*map(system.get_column_index, dose.columns)]
    is_fixed = all(is_constant_column(column, time_series) for column in columns)
    if (
        is_fixed
        and any(map(np.any, dose_masks))
        and sum(map(len, time_series)) > 2 * len(time_series)
    ):
        return (
            f"{dose.columns[0]!r} is the same in every row, so {line.text!r} gives it at every "
            f"row. For one dose at the start write {line.name}(0) = ..., or empty the other cells."
        )
    if not _is_additive(dose):  # Setting a state twice does no harm.
        return None
    for experiment, (series, is_dose_row) in enumerate(zip(time_series, dose_masks, strict=True)):
        cells = series[is_dose_row][:, [system.get_column_index("t"), *columns]]
        is_copy = (cells[1:] == cells[:-1]).all(axis=1) & np.isfinite(cells[1:, 0])
        if is_copy.any():
            row = int(np.flatnonzero(is_dose_row)[is_copy.argmax() + 1])
            return (
                f"The dose in {locate(experiment, row)} repeats the one before it, at the same "
                f"time, and {line.text!r} gives both. If they are one dose, empty the copies; if "
                "the rows are of several subjects, give by=."
            )
    return None


def _is_additive(dose: Dose) -> bool:
    return (1, Name(dose.line.name)) in get_signed_terms(dose.line.expression)


def _increases_output(dose: Dose, output: str, values: Mapping[str, Node]) -> bool:
    """Return whether `dose` increases `output` instantly, in the row of the dose."""

    unvisited_lines = dict(values)

    def increases_with_state(node: Node) -> bool:
        if isinstance(node, Name):
            name = node.name
            return (
                increases_with_state(unvisited_lines.pop(name))
                if name in unvisited_lines
                else name == dose.line.name
            )
        if not isinstance(node, Call) or node.operation not in ("+", "*", "/"):
            return False
        return any(
            map(increases_with_state, node.arguments[: 1 if node.operation == "/" else None])
        )

    terms, state = get_signed_terms(dose.line.expression), Name(dose.line.name)
    is_positive = all(sign > 0 and (x == state or state not in walk_tree(x)) for sign, x in terms)
    return (
        dose.delay is None
        and _is_additive(dose)
        and is_positive
        and increases_with_state(Name(output))
    )


def _has_only_troughs(
    column_index: int, dose_masks: list[np.ndarray], time_series: Sequence[Floats]
) -> bool:
    """Return whether each sample in a dose row is far below the next one before another dose."""
    pairs: list[tuple[float, float]] = []
    for series, is_dose_row in zip(time_series, dose_masks, strict=True):
        column = series[:, column_index]
        rows = np.flatnonzero(column == column)
        dose_counts = np.cumsum(is_dose_row)[rows]
        is_pair = is_dose_row[rows[:-1]] & (dose_counts[1:] == dose_counts[:-1])
        pairs += zip(column[rows[:-1]][is_pair], column[rows[1:]][is_pair], strict=True)
    return bool(pairs) and all(
        abs(dose_sample) < TROUGH_RATIO * next_sample for dose_sample, next_sample in pairs
    )
