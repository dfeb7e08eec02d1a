"""A comparison's convergence curves."""

from typing import Any

import numpy as np
lazy from matplotlib import pyplot
lazy from matplotlib.axes import Axes

from gajax.inference.method_statistics import MethodComparison, MethodResult, compute_quartiles
from gajax.records import Floats

_POINT_COUNT = 200
_LINE_STYLES = ("-", "--", ":", "-.")
_COLOR_COUNT = 10
_MAX_DECADES = 12


def plot_comparison(comparison: MethodComparison, axes: Axes | None = None) -> Axes:
    """Plot each method's median best loss against its cost, with an interquartile band."""
    if axes is None:
        axes = pyplot.subplots(layout="constrained")[1]
    curves = {
        name: _compute_convergence_curve(comparison, method_result)
        for name, method_result in comparison.method_results.items()
    }
    lines, labels = [], []
    for index, (name, (cost, bands)) in enumerate(curves.items()):
        line_style = _LINE_STYLES[index // _COLOR_COUNT % len(_LINE_STYLES)]
        lower, median, upper = np.where(np.isfinite(bands), bands, np.nan)
        lines += axes.plot(cost, median, line_style, color=f"C{index % _COLOR_COUNT}")
        axes.fill_between(cost, lower, upper, color=lines[-1].get_color(), alpha=0.2, linewidth=0)
        failed_count = len(comparison.method_results[name].failed)
        labels.append(f"{name} ({failed_count} failed)" if failed_count else name)
    costs = np.concatenate([cost for cost, _ in curves.values()])
    axes.set(xscale="log", xlim=(costs.min() / 1.2, costs.max() * 1.2))
    _set_loss_scale(axes, np.array([bands for _, bands in curves.values()]))
    axes.set_xlabel(
        "evaluations for each seed" if comparison.evaluations else "seconds for all seeds"
    )
    axes.set_ylabel("best loss: median and quartiles")
    for text in axes.legend(lines, labels, fontsize="small").get_texts():
        text.set_parse_math(False)
    return axes


def _compute_convergence_curve(
    comparison: MethodComparison, method_result: MethodResult
) -> tuple[Floats, Floats]:
    """Return the costs and quartiles, float[3, points], assuming a constant time per evaluation."""
    evaluation_counts = [max(run.evaluations, 1) for run in method_result.runs]
    min_evaluations = min(
        int(run.history.evaluations.min(initial=max(evaluation_counts)))
        for run in method_result.runs
    )
    evaluations = np.geomspace(
        max(min_evaluations, 1), comparison.evaluations or max(evaluation_counts), _POINT_COUNT
    )
    bands = np.array(compute_quartiles(method_result.compute_loss_curves(evaluations.round())))
    if comparison.evaluations:
        return evaluations, bands
    seconds_per_evaluation = method_result.seconds / sum(evaluation_counts)
    return np.minimum(evaluations[:, None], evaluation_counts).sum(
        axis=1
    ) * seconds_per_evaluation, bands


def _set_loss_scale(axes: Axes, bands: Any) -> None:
    """Use a log axis if possible, excluding extreme initial losses and rounding-level ones."""
    finite_losses = bands[np.isfinite(bands)]
    if not finite_losses.any() or finite_losses.min() < 0:
        return
    axes.set_yscale("log")
    final_medians = bands[:, 1, -1]
    max_final_median = (
        final_medians[np.isfinite(final_medians)].max(initial=0) or finite_losses.max()
    )
    upper_limit = min(finite_losses.max(), max_final_median * 1e4)
    lower_limit = max(
        finite_losses[finite_losses > 0].min(), min(max_final_median, 1) / 10**_MAX_DECADES
    )
    axes.set_ylim(lower_limit / 1.5, upper_limit * 1.5)
