"""Estimates each sample's noise variance and the effective fraction of independent samples."""

import math

import numpy as np

from gajax.records import Floats

EXACT_FIT_TOLERANCE = (
    1e-5  # Residuals below this fraction of `OutputStatistics.scales` count as zero.
)
# Noise is proportional to the output above a knee, at one of these fractions of its RMS.
_KNEE_FRACTIONS = 3.0 ** np.arange(-5, 1)


def estimate_variances(
    predicted: Floats, measured: Floats, scored_mask: np.ndarray, scales: Floats
) -> Floats:
    """Return the noise variance as float[rows, outputs]: constant, or growing with the outputs."""
    counts = np.maximum(scored_mask.sum(axis=0), 1)
    predicted = np.where(np.abs(predicted) < 1e150, predicted, np.nan_to_num(measured))

    def compute_scored_mean(values: Floats) -> Floats:
        return np.where(scored_mask, values, 0).sum(axis=0) / counts

    mean_squares = np.where((mean_squares := compute_scored_mean(measured**2)) > 0, mean_squares, 1)
    squared_residuals = np.maximum(
        (predicted - measured) ** 2, (EXACT_FIT_TOLERANCE * np.where(scales > 0, scales, 1)) ** 2
    )
    variance_shapes = [
        np.ones_like(predicted),
        *(predicted**2 + knee**2 * mean_squares for knee in _KNEE_FRACTIONS),
    ]
    candidates = np.array(
        [compute_scored_mean(squared_residuals / shape) * shape for shape in variance_shapes]
    )
    deviances = np.array([compute_scored_mean(np.log(candidate)) for candidate in candidates])
    is_constant = np.arange(len(candidates)) == 0
    shared_index = np.argmin(deviances.mean(axis=1) + ~is_constant * (0.05 + 10 / counts.sum()))
    # A few large values can be overfitted. So all outputs use the same variance model, unless one
    # clearly fits another better.
    differs_from_shared = np.arange(len(candidates))[:, None] != shared_index
    best_indices = np.argmin(deviances + differs_from_shared * (0.2 + 10 / counts), axis=0)
    return np.take_along_axis(candidates, best_indices[None, None], axis=0)[0]


def estimate_robust_stds(residuals: Floats, scored_mask: np.ndarray) -> Floats:
    """Return each output's standard deviation from its median absolute `scored_mask` residual."""
    pairs = zip(residuals.T, scored_mask.T, strict=True)
    return np.array(
        [1.4826 * np.median(np.abs(output_residuals[mask])) for output_residuals, mask in pairs]
    )


def estimate_independent_fraction(residuals: Floats) -> float:
    """Return effective over actual sample count, from the lag-1 autocorrelation of `residuals`.

    `residuals` is float[rows, outputs], with 0 for missing values.
    """
    is_valid_pair = (residuals[1:] != 0) & (residuals[:-1] != 0)
    if not is_valid_pair.any():
        return 1.0
    current_residuals, previous = residuals[1:][is_valid_pair], residuals[:-1][is_valid_pair]
    correlation = (
        2
        * (current_residuals @ previous)
        / (current_residuals @ current_residuals + previous @ previous)
    )
    correlation = max(correlation - 2 / math.sqrt(len(current_residuals)), 0)
    return float((1 - correlation) / (1 + correlation))
