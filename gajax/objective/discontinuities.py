"""Finds jumps in the data, where a mistimed reset makes the loss discontinuous."""

from collections.abc import Iterator, Mapping

import numpy as np

from gajax.equations.expression import Name
from gajax.equations.jumps import find_compared_names
from gajax.models.ode.system import ContinuousSystem
from gajax.objective.dataset import DataSet
from gajax.records import ParameterScale

# A jump exceeds this multiple of the median change, and this fraction of the range.
_MIN_MEDIAN_MULTIPLE, _MIN_RANGE_FRACTION = 8.0, 0.25
_JUMP_RADIUS = 3  # Samples on either side.


def _find_jumps(dataset: DataSet) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For a model with resets, yield (output, an experiment's rows, which rows precede a jump)."""
    system = dataset.system
    if not (isinstance(system, ContinuousSystem) and system.jumps and system.jumps.resets):
        return
    for first_row, row_count, _ in dataset.row_ranges:
        for output, weights in enumerate(dataset.weights[first_row : first_row + row_count].T):
            rows = first_row + np.flatnonzero(weights)
            if len(rows) > 4 * _JUMP_RADIUS:
                values = dataset.measured[rows, output]
                changes = np.abs(np.diff(values))
                min_jump = max(
                    _MIN_MEDIAN_MULTIPLE * np.median(changes), _MIN_RANGE_FRACTION * np.ptp(values)
                )
                yield output, rows, changes > min_jump


def mask_samples_near_jumps(dataset: DataSet) -> np.ndarray | None:
    """Return a mask like `dataset.weights` that is False near jumps, or None if there are none."""
    is_retained = np.ones(dataset.weights.shape, bool)
    for output, rows, is_jump in _find_jumps(dataset):
        for radius in range(_JUMP_RADIUS, 0, -1):
            is_near = np.convolve(is_jump, np.ones(2 * radius))[radius - 1 :][: len(rows)] > 0
            if is_near.mean() <= 0.5:
                is_retained[rows[is_near], output] = False
                break
    return None if is_retained.all() else is_retained


def add_reset_ranges(
    parameter_scales: Mapping[str, ParameterScale], dataset: DataSet
) -> Mapping[str, ParameterScale]:
    """For y = c when y > b, set the search ranges of b and c from the data before and after jumps.

    Outside them the model spikes at another rate or never, and the gradient is uninformative.
    """
    system, jump_endpoints = dataset.system, dict[str, list[np.ndarray]]()
    for output, rows, is_jump in _find_jumps(dataset):
        values = dataset.measured[rows, output]
        pairs = np.column_stack([values[:-1], values[1:]])[is_jump]
        jump_endpoints.setdefault(system.outputs[output], []).extend(pairs)
    if not jump_endpoints:
        return parameter_scales
    assert isinstance(system, ContinuousSystem)
    assert system.jumps is not None
    search_ranges: dict[str, tuple[float, float]] = {}
    for state, condition, value in system.jumps.resets:
        if jump_endpoints.get(state):
            values_before, values_after = np.transpose(jump_endpoints[state])
            margin = np.median(np.abs(values_after - values_before)) / 20
            observed_values = {
                b: values_before for b, y in find_compared_names(condition) if y == state
            }
            observed_values |= {value.name: values_after} if isinstance(value, Name) else {}
            search_ranges |= {
                name: (x.min() - margin, x.max() + margin) for name, x in observed_values.items()
            }
    return {
        name: scale_info._replace(value_range=search_ranges.get(name, scale_info.value_range))
        for name, scale_info in parameter_scales.items()
    }
