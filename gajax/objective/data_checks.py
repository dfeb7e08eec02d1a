"""Finds the cells that invalidate a data set: `fit` raises an error, and `fit_each` sets a status.

Arrays are [rows, columns, ...]: any further axis indexes data sets.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gajax.models.system import System
from gajax.objective.distributions import Distribution
from gajax.objective.likelihoods import Likelihood
from gajax.records import Floats

_MAX_MAGNITUDE = 1e145


class Violation(NamedTuple):
    """The cells that break one rule."""

    mask: Any  # bool[rows, columns, ...]
    first_column: int  # The table's column that is the mask's first.
    describe: Callable[[str, str, str], str]  # The message, from a cell's name, value and location.

    def raise_first(self, system: System, table: Floats, locate: Callable[[int], str]) -> None:
        """Raise a ValueError for the first such cell of one data set, if it has any."""
        if self.mask.any():
            row, column = np.argwhere(self.mask)[0] + (0, self.first_column)
            value = "missing" if np.isnan(table[row, column]) else f"{table[row, column]:g}"
            name = (*system.inputs, *system.outputs)[column]
            raise ValueError(self.describe(name, value, locate(int(row))))


def _describe_cell(suffix: str) -> Callable[[str, str, str], str]:
    return lambda name, value, location: f"{name!r} is {value} in {location}{suffix}"


def find_invalid_cells(
    system: System, table: Floats, is_present: Any = True, for_fit: bool = True
) -> Iterator[Violation]:
    """Yield the violations in float[rows, inputs + outputs, ...] that prevent a simulation.

    `is_present` is bool[rows, 1, ...], and is False for padding.
    """
    if system.is_continuous:
        column = system.get_column_index("t")
        times = table[:, column : column + 1]
        yield Violation(
            times < np.concatenate([times[:1], times[:-1]]),
            column,
            lambda _, __, location: (
                f"The time decreases at {location}. Sort the rows by time, or split the "
                "experiments with by=."
            ),
        )
    if not np.isfinite(table).all():
        yield from _find_nonfinite_cells(system, table, is_present, for_fit)
    yield Violation(
        np.abs(table[:, len(system.inputs) :]) > _MAX_MAGNITUDE,
        len(system.inputs),
        lambda name, _, location: (
            f"{name!r} is above {_MAX_MAGNITUDE:g} in {location}, and its square would overflow. "
            "Convert it to larger units, or fit its logarithm."
        ),
    )


def _find_nonfinite_cells(
    system: System, table: Floats, is_present: Any, for_fit: bool
) -> Iterator[Violation]:
    names, input_count = (*system.inputs, *system.outputs), len(system.inputs)

    def mark_columns(selected_names: Sequence[str]) -> Any:
        return np.isin(names, selected_names).reshape(-1, *[1] * (table.ndim - 2))

    yield Violation(
        np.isinf(table) & ~mark_columns(["t"] * system.is_continuous),
        0,
        _describe_cell(". Correct it, or leave an output's cell empty to skip that sample."),
    )
    is_missing = np.isnan(table) & is_present
    is_unmeasured = is_missing[:, input_count:].all(axis=1, keepdims=True)
    is_optional = mark_columns([*system.outputs, *system.sparse_inputs])
    is_optional = is_optional | mark_columns(system.noise_inputs) & (is_unmeasured | (not for_fit))
    if not system.is_dynamic and not system.lead_rows:  # A curve needs no x where it has no y.
        is_optional |= is_unmeasured
    is_missing_input = is_missing & ~is_optional
    fix_message = ". An input cannot be skipped: fill the gap, or split the data there."
    if system.is_continuous and is_missing_input.mean(axis=0).max() > 0.5:
        fix_message += (
            " A column of doses may have gaps, if only a line such as A += dose reads it."
        )
    yield Violation(is_missing_input, 0, _describe_cell(fix_message))

    is_start = np.zeros_like(is_missing)
    for name in system.outputs:
        rows = [row for row in system.get_initial_rows(name) if row < len(table)]
        is_start[rows, system.get_column_index(name)] = True
    fix_message = (
        ". The model starts from that value. Begin at a later row, give a starting value in the "
        "equation, or use initial='rest'."
    )
    yield Violation(is_missing & is_start, 0, _describe_cell(fix_message))


def find_invalid_samples(
    system: System, likelihoods: Sequence[Likelihood], table: Floats, is_scored: Any, censoring: Any
) -> Iterator[Violation]:
    """Yield the violations among the samples that `likelihoods` must score.

    `is_scored` and the directions `censoring`, which may be None, are [rows, outputs, ...].
    """
    for output, (name, likelihood) in enumerate(zip(system.outputs, likelihoods, strict=True)):
        column = len(system.inputs) + output
        measured, is_used = table[:, column], is_scored[:, output]
        is_censored = np.zeros_like(is_used) if censoring is None else censoring[:, output] != 0
        if failure := likelihood.find_invalid_measurements(measured):
            mask = failure[0] & is_used & (~is_censored | (measured <= 0))
            reason = f", but for the {likelihood.title}, it must be {failure[1]}."
            yield Violation(mask[:, None], column, _describe_cell(reason))
        if not likelihood.supports_censoring:
            reason = (
                ", which is only a limit. To fit that, give the equation a line such as "
                f"{name} ~ normal({name}, sigma), or lognormal or poisson, and no loss=."
            )
            yield Violation(is_censored[:, None], column, _describe_cell(reason))
        if isinstance(likelihood, Distribution) and isinstance(likelihood.scale_source, int):
            mask, rule = likelihood.find_invalid_scales(table[:, likelihood.scale_source], measured)
            reason = f", but it must be {rule}."
            yield Violation(
                (mask & is_used)[:, None], likelihood.scale_source, _describe_cell(reason)
            )


def find_invalid_weights(weights: Floats) -> Any:
    """Return which weights are negative or not finite."""
    return ~(weights >= 0) | np.isinf(weights)
