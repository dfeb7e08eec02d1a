"""Builds the error messages for a search in which no candidate had a finite loss."""

import numpy as np

from gajax.models.ode.system import ContinuousSystem
from gajax.objective.fit_problem import FitProblem
from gajax.objective.problem import Problem
from gajax.records import Floats

_CANDIDATE_COUNT = 64


def explain_nonfinite_losses(problem: Problem) -> str:
    """Return the error message for a search in which no candidate had a finite loss."""
    space, prefix = problem.space, "No candidate had a finite loss: the model "
    if isinstance(problem, FitProblem) and (row := _find_never_steady_row(problem)) is not None:
        return explain_missing_steady_state(problem, row, "for any values that were tried")
    if isinstance(problem, FitProblem) and (rows := _find_always_undefined_rows(problem)):
        inputs = zip(problem.system.inputs, problem.data.table[rows[0]], strict=False)
        input_text = ", ".join(f"{name} = {value:g}" for name, value in inputs)
        return (
            f"{prefix}is undefined in {describe_row_location(problem, rows[0])}"
            + f" ({input_text})" * bool(input_text)
            + f" and {len(rows) - 1} more" * (len(rows) > 1)
            + " for all values that were tried, as 0/0 or the logarithm of 0 would be. Leave such "
            "rows out, or give their value with where(...). For sin(x)/x there is sinc."
        )
    has_bounds = len(space.fixed) or np.isfinite([space.lower, space.upper]).any()
    return (
        f"{prefix}overflowed or was undefined (such as the root or logarithm of a negative number) "
        "everywhere that was tried. "
        + ("Check the bounds." if has_bounds else "Check its signs and units, or give a guess.")
    )


def find_unsteady_rows(problem: FitProblem, values: Floats) -> list[int]:
    """Return the steady-state rows of the joined table at which an experiment first fails."""
    system = problem.system
    if not (isinstance(system, ContinuousSystem) and system.scheme.has_steady_rows):
        return []
    is_undefined = ~np.isfinite(problem.predict_outputs(values, problem.held_out).sum(axis=1))
    is_steady = np.isinf(problem.data.table[:, system.get_column_index("t")])
    first_rows = (
        first_row + int(is_undefined[first_row : first_row + row_count].argmax())
        for first_row, row_count, _ in problem.held_out.row_ranges
    )
    return [row for row in first_rows if is_undefined[row] and is_steady[row]]


def explain_missing_steady_state(problem: FitProblem, row: int, values_description: str) -> str:
    """Return the error message for a `row` at which the model has no steady state."""
    first_rows = problem.dataset.first_rows
    is_start = ((first_rows - 2 <= row) & (row < first_rows)).any()
    reported_row = int(first_rows[np.searchsorted(first_rows, row)]) if is_start else row
    return (
        f"The model has no steady state {'before' if is_start else 'in'} "
        f"{describe_row_location(problem, reported_row)} {values_description}: some state grows "
        "or oscillates indefinitely, or becomes undefined. Check that each has an outflow, and "
        "that none only accumulates; or give that row a finite time."
    )


def _find_never_steady_row(problem: FitProblem) -> int | None:
    """Return a row at which the sampled candidates that reach it have no steady state, or None."""
    rng, parameter_count = np.random.default_rng(0), len(problem.space)
    candidates = problem.sample(rng, _CANDIDATE_COUNT // 4) if parameter_count else np.zeros((1, 0))
    rows = [row for values in candidates for row in find_unsteady_rows(problem, values)[:1]]
    return max(rows) if 2 * len(rows) > len(candidates) else None


def _find_always_undefined_rows(problem: FitProblem) -> list[int]:
    """Return the rows that are undefined for all sampled candidates, if they are a minority."""
    is_undefined = is_scored = problem.data.weights > 0
    rng, parameter_count = np.random.default_rng(0), len(problem.space)
    for values in problem.sample(rng, _CANDIDATE_COUNT) if parameter_count else np.zeros((1, 0)):
        is_undefined = is_undefined & ~np.isfinite(problem.predict_outputs(values, problem.data))
    return np.flatnonzero(
        is_undefined.any(axis=1) & (2 * is_undefined.sum() <= is_scored.sum())
    ).tolist()


def describe_row_location(problem: FitProblem, row: int) -> str:
    """Return the location in the user's data of `row` of the joined table."""
    dataset = problem.dataset
    experiment = int(np.searchsorted(dataset.first_rows, row, "right")) - 1
    return dataset.tables[experiment].locate_row(int(row - dataset.first_rows[experiment]))
