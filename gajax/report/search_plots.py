"""Plots of a search: its convergence, and the parameters over the seeds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes

from gajax.inference.fit_summary import FitSummary
from gajax.records import Run
from gajax.report.plot_style import LITERAL_TEXT, MODEL_COLOR, SECONDARY_COLOR, add_legend

_MAX_SEEDS = 64
_MAX_PARAMETERS = 16
_MAX_DISTANCE = 8.0  # Standard errors. A seed beyond that is drawn at the edge.


def draw_convergence(axes: Axes, fit: FitSummary) -> None:
    """Plot each seed's best loss against its evaluation count."""
    other_runs = [run for run in fit.runs if run is not fit.best and not run.failed]
    legend_entries = {}
    for run in [*other_runs[: _MAX_SEEDS - 1], fit.best]:
        is_best, history = run is fit.best, run.history
        line_style: dict[str, Any] = {
            "color": MODEL_COLOR if is_best else SECONDARY_COLOR,
            "zorder": 2 + is_best,
        }
        evaluation_counts = np.maximum(np.append(history.evaluations, run.evaluations), 1)
        losses = np.append(history.losses, run.loss)
        legend_entries["best seed" if is_best else "other seeds"] = axes.step(
            evaluation_counts, losses, where="post", linewidth=1.6 if is_best else 0.8, **line_style
        )[0]
        axes.plot(evaluation_counts[-1], losses[-1], ".", **line_style)
        if history.extinctions.size:
            extinction_evaluations = np.interp(
                history.extinctions, np.append(history.steps, run.steps), evaluation_counts
            )
            extinction_losses = history.get_losses_at(history.extinctions)
            line_style |= {"color": "C3", "zorder": 4} if is_best else {}
            legend_entries["extinction"] = axes.plot(
                extinction_evaluations, extinction_losses, "|", markersize=6, **line_style
            )[0]
    axes.set(xlabel="evaluations", ylabel="best loss so far")
    _set_convergence_scales(axes, [*other_runs, fit.best])
    add_legend(axes, legend_entries)


def _set_convergence_scales(axes: Axes, runs: Sequence[Run]) -> None:
    losses = np.concatenate([[run.loss, *run.history.losses] for run in runs])
    evaluation_counts = np.concatenate(
        [[run.evaluations, *run.history.evaluations] for run in runs]
    )
    if evaluation_counts.max() > 30 * evaluation_counts.min():
        axes.set_xscale("log")
    else:
        axes.set_xlim(0, 1.05 * max(evaluation_counts.max(), 1))
    min_loss, max_loss = losses.min(), losses.max()
    if max_loss - min_loss <= 1e-3 * abs(min_loss) > 0:  # Or rounding errors would fill the panel.
        axes.set_ylim(min_loss - 0.1 * abs(min_loss), min_loss + 0.1 * abs(min_loss))
    elif min_loss >= 0 and max_loss > 10 * min_loss:
        # The first generations of an unstable model reach 1e30, and would flatten the rest.
        median_final_loss = np.median([run.loss for run in runs])
        upper_limit = min(max_loss, 1e4 * max(median_final_loss, np.median(losses)) or max_loss)
        axes.set(yscale="log", ylim=(losses[losses > 0].min() / 1.5, upper_limit * 1.5))


def draw_parameters(axes: Axes, fit: FitSummary) -> None:
    """Plot each seed's distance from the best one, in standard errors if available."""
    uncertainty = fit.uncertainty
    indices = [i for i, name in enumerate(uncertainty.names) if fit.remarks.get(name) != "fixed"]
    indices = indices[:_MAX_PARAMETERS]
    runs = sorted((run for run in fit.runs if not run.failed), key=lambda run: run.loss)
    runs = runs[:_MAX_SEEDS]
    differences = np.array(
        [
            [run.params[uncertainty.names[i]] - uncertainty.values[i] for i in indices]
            for run in runs
        ]
    )
    errors, has_errors = uncertainty.errors[indices], uncertainty.correlations is not None
    has_finite_error = np.isfinite(errors) & (errors > 0)
    max_differences = np.maximum(
        np.abs(differences).max(axis=0), 1e-3 * np.abs(uncertainty.values[indices]) + 1e-300
    )
    x_positions = np.clip(
        differences / np.where(has_finite_error, errors, max_differences / (0.9 * _MAX_DISTANCE)),
        -_MAX_DISTANCE,
        _MAX_DISTANCE,
    )
    rows = np.arange(len(indices)) + np.linspace(-0.28, 0.28, len(runs) + 2)[1:-1, None]

    legend_entries: dict[str, Any] = {}
    if has_finite_error.any():
        legend_entries["± 2 errors"] = axes.barh(
            np.flatnonzero(has_finite_error), 4, 0.8, -2, color=MODEL_COLOR, alpha=0.15
        )
    is_close = np.array([fit.is_close(run) for run in runs])
    for label, mask, color in [
        ("best loss", is_close, MODEL_COLOR),
        ("higher loss", ~is_close, SECONDARY_COLOR),
    ]:
        if mask.any() and indices:
            legend_entries[label] = axes.plot(
                x_positions[mask].ravel(), rows[mask].ravel(), ".", color=color
            )[0]
    labels = []
    for i, seed_values, has_error in zip(
        indices, differences.T + uncertainty.values[indices][:, None], has_finite_error, strict=True
    ):
        range_labels = dict.fromkeys([f"{seed_values.min():.3g}", f"{seed_values.max():.3g}"])
        labels.append(
            uncertainty.names[i]
            if has_error
            else f"{uncertainty.names[i]}: {' to '.join(range_labels)}"
        )
    axes.set_yticks(range(len(indices)), labels, fontsize="small", **LITERAL_TEXT)
    axes.set(
        xlim=(-1.05 * _MAX_DISTANCE, 1.05 * _MAX_DISTANCE), ylim=(max(len(indices), 1) - 0.5, -0.5)
    )
    if has_errors and has_finite_error.any():
        axes.set_xlabel("each seed less the best, in standard errors")
    else:
        axes.set(xticks=[0], xticklabels=["best"], xlabel="each seed, over the range in the label")
    add_legend(axes, legend_entries)
