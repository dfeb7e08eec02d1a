"""The quantiles from which each data set's parameters are sampled.

Data sets whose hints round to the same numbers share a grid, so few grids are computed.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from gajax.backend.batched import Packed, pack_groups
from gajax.multistart.config import KNOT_STRIDE
from gajax.parameters import Space, quantiles
from gajax.records import Floats, ParameterScale

KNOT_COUNT = (quantiles.KNOT_COUNT - 1) // KNOT_STRIDE + 1


class SamplingGrids:
    """The knots of the `searched` parameters, for `count` data sets with `parameter_scales`."""

    def __init__(
        self,
        space: Space,
        searched_indices: Sequence[int],
        parameter_scales: Sequence[ParameterScale],
        dataset_count: int,
    ) -> None:
        self._space, self._searched = space, searched_indices
        self._parameter_scales = [parameter_scales[index] for index in searched_indices]
        self._rounded = [
            _round_parameter_scale(parameter_scale, dataset_count)
            for parameter_scale in self._parameter_scales
        ]
        # One data set with each distinct grid, and each data set's index among those.
        self._examples, self._rows = np.zeros(1, np.intp), np.zeros(dataset_count, np.intp)
        for column in (column for numbers in self._rounded for column in numbers):
            if (column != column[0]).any():
                _, self._examples, self._rows = np.unique(
                    self._rows + 1j * column, return_index=True, return_inverse=True
                )
        self.get_knots = cache(self._create_knots)

    def _create_knots(self, search_width: float) -> tuple[Packed, Any]:
        """Return float[genes, KNOT_COUNT] of each distinct grid, and each data set's row."""
        knots = np.empty((len(self._searched), KNOT_COUNT, len(self._examples)))
        for gene, numbers in enumerate(self._rounded):
            distinct_rows, inverse = np.unique(
                numbers[:, self._examples].T, return_inverse=True, axis=0
            )
            columns = [
                self._compute_knots(gene, search_width, *row) for row in distinct_rows.tolist()
            ]
            knots[gene] = np.transpose(columns)[:, inverse.ravel()]
        return pack_groups(knots, len(self._examples)), self._rows

    def _compute_knots(
        self, gene: int, search_width: float, scale: float, nyquist: float, *span: float
    ) -> Floats:
        parameter_scale, index = self._parameter_scales[gene], self._searched[gene]
        parameter_scale = parameter_scale._replace(
            scale=scale or None,
            nyquist=nyquist or None,
            value_range=parameter_scale.value_range and (span[0], span[1]),
        )
        grid = self._space.create_grid(
            [index], {self._space.free[index].name: parameter_scale}, search_width
        )
        return np.asarray(grid.knots)[0, ::KNOT_STRIDE]


def _round_parameter_scale(parameter_scale: ParameterScale, dataset_count: int) -> Floats:
    """Return float[4, count]: the scale, Nyquist value and span, coarsely. None becomes 0."""

    def round_logarithm(value: Any, steps_per_octave: int) -> Any:
        if value is None:
            return 0.0
        exponents = np.rint(np.log2(np.maximum(value, 1e-300)) * steps_per_octave)
        return np.exp2(exponents / steps_per_octave)

    range_start, range_end = (
        (0.0, 0.0)
        if parameter_scale.value_range is None
        else np.nan_to_num(parameter_scale.value_range)
    )
    step = round_logarithm(np.maximum(range_end - range_start, 1e-9 * np.abs(range_start)), 1) / 32
    span = np.floor(range_start / step + 0.25) * step, np.ceil(range_end / step - 0.25) * step
    numbers = (
        round_logarithm(parameter_scale.scale, 1),
        round_logarithm(parameter_scale.nyquist, 16),
        *span,
    )
    return np.nan_to_num([np.broadcast_to(number, dataset_count) for number in numbers])
