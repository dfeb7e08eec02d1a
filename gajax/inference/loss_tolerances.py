"""Tolerances for comparing the losses of `minimize` runs, whose zero is arbitrary."""

from collections.abc import Sequence

import numpy as np

from gajax.records import Run

SUCCESS_TOLERANCE = 1e-5  # As a fraction of the decrease from the initial loss.
_ROUNDING_TOLERANCE = 16 * np.finfo(float).eps


def compute_success_margin(runs: Sequence[Run]) -> float:
    """Return how far above the best loss of `runs` a loss still counts as the same minimum."""
    best_loss, initial_excess, _ = _compute_loss_scales(runs)
    return SUCCESS_TOLERANCE * initial_excess + _ROUNDING_TOLERANCE * abs(best_loss)


def compute_tie_margin(runs: Sequence[Run]) -> float:
    """Return the loss difference below which two of `runs` count as tied."""
    best_loss, initial_excess, final_excess = _compute_loss_scales(runs)
    return 1e-8 * final_excess + 1e-12 * initial_excess + _ROUNDING_TOLERANCE * abs(best_loss)


def _compute_loss_scales(runs: Sequence[Run]) -> tuple[float, float, float]:
    """Return the best loss, and the median initial and upper-quartile final losses above it."""
    finished_runs = [run for run in runs if not run.failed]
    if not finished_runs:
        return 0.0, 0.0, 0.0
    final_losses = [run.loss for run in finished_runs]
    initial_losses = [run.history.losses.max(initial=run.loss) for run in finished_runs]
    best_loss = min(final_losses)
    return (
        best_loss,
        float(np.median(initial_losses)) - best_loss,
        float(np.quantile(final_losses, 0.75)) - best_loss,
    )
