"""The magnitudes of measured outputs, and the weights and losses that are relative to them.

Arrays are [rows, outputs, ...]: any further axis indexes data sets.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gajax.objective.likelihoods import Likelihood
from gajax.records import Floats

_MAX_RMS_TO_UNIT = 10  # Any further magnitude is an offset, which only adds rounding error.
_MAX_STD_TO_MAD = 100
_ROUNDING = 1e-12


class OutputStatistics(NamedTuple):
    """The magnitudes of the measured outputs. Each field is float[outputs, ...]."""

    rms: Floats
    std: Floats
    units: Floats  # Positive: `std`, which a robust loss limits if there are gross outliers.

    @classmethod
    def from_measurements(cls, measured: Floats, is_robust: bool) -> OutputStatistics:
        """Return the statistics of `measured`, in which NaN marks a missing sample."""
        is_present = measured == measured
        counts = np.maximum(is_present.sum(axis=0), 1)
        outputs = np.where(is_present, measured, 0)
        deviations = (outputs - sum_rows(outputs) / counts) * is_present
        rms, std = (np.sqrt(sum_rows(x * x) / counts) for x in (outputs, deviations))
        units = std
        if is_robust:
            masked_values = np.ma.masked_invalid(measured)
            mad = np.ma.median(
                np.abs(masked_values - np.ma.median(masked_values, axis=0)), axis=0
            ).filled(0)
            units = np.where(mad > 0, np.minimum(std, _MAX_STD_TO_MAD * mad), std)
        return cls(rms, std, np.where(units > 0, units, np.where(rms > 0, rms, 1)))

    @property
    def scales(self) -> Floats:
        """The magnitude that an output's tolerance is relative to: `rms` without a large offset."""
        return np.minimum(self.rms, _MAX_RMS_TO_UNIT * self.units)

    def get_rounding_errors(self, likelihood: Likelihood) -> Floats:
        """Return the residuals below which a fit is exact."""
        return _ROUNDING * (self.units if likelihood.is_robust else self.rms)


class WeightedSamples(NamedTuple):
    """The measurements and weights with which a loss scores predictions."""

    likelihood: Likelihood
    measured: Floats
    weights: Floats  # They sum to 1.
    loss_scale: Floats  # float[outputs, ...]

    def compute_min_loss(self) -> Any:
        """Return the loss of a perfect fit."""
        if self.likelihood.is_residual:
            return np.zeros(self.weights.shape[2:])
        return self._compute_weighted_mean(
            self.likelihood.evaluate_costs(self.measured, self.measured, self.loss_scale)
        )

    def compute_loss_increase(self, errors: Floats) -> Any:
        """Return what residuals of float[outputs, ...] add to the loss of a perfect fit."""
        return self._compute_weighted_mean(
            self.likelihood.compute_error_costs(errors, self.measured, self.loss_scale)
        )

    def _compute_weighted_mean(self, costs: Floats) -> Any:
        costs = np.where(np.isfinite(costs), costs, 0)
        if costs.ndim < self.weights.ndim:
            return sum_samples((sum_rows(self.weights) * costs)[None])
        return sum_samples(self.weights * costs)

    def compute_precisions(self, likelihoods: Sequence[Likelihood], table: Floats) -> Floats:
        """Return each weight divided by the sample's approximate variance."""
        precisions = np.zeros_like(self.weights)
        for output, likelihood in enumerate(likelihoods):
            weights, measured = self.weights[:, output], self.measured[:, output]
            variances = likelihood.estimate_variances(measured, self.loss_scale[output], table)
            np.divide(weights, variances, precisions[:, output], where=weights > 0)
        return precisions

    def normalize_surrogate(self, precisions: Floats, units: Floats) -> Floats:
        """Return least-squares weights in which an output counts by its weight, not its units."""
        squares = np.where(self.weights > 0, self.measured, 0) ** 2 + units**2
        return precisions * sum_rows(self.weights) / (sum_rows(precisions * squares) + 1e-300)


def sum_rows(array: Floats, has_batch_axis: bool | None = None) -> Floats:
    """Sum along the first axis. In a batch, a data set's sum does not depend on the batch size."""
    has_batch_axis = array.ndim > 2 if has_batch_axis is None else has_batch_axis
    if not has_batch_axis:
        return array.sum(axis=0)
    # NumPy sums a single column pairwise, and several in order.
    return array.cumsum(axis=0)[-1] if array[0].size == 1 else np.ascontiguousarray(array).sum(0)


def sum_samples(array: Floats) -> Any:
    """Sum over rows and outputs."""
    return sum_rows(array.reshape(-1, *array.shape[2:]), array.ndim > 2)
