"""Plots a batch of fits: each parameter over the data sets, and the worst fits below."""

from collections.abc import Sequence
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from gajax.data.collection import Collection
from gajax.inference.batched.solutions import BatchSolutions
from gajax.inference.scores import select_x_column
from gajax.objective import FitProblem
from gajax.records import Floats
from gajax.report.plot_style import DATA_COLOR, LITERAL_TEXT, MODEL_COLOR

WORST_FIT_COUNT = 4  # Also the panels in a row.
_MAX_PARAMETERS = 15


def draw_batch(
    figure: Figure,
    names: Sequence[str],
    collection: Collection,
    solutions: BatchSolutions,
    worst_fits: Sequence[tuple[str, FitProblem, Floats]],
) -> Figure:
    """Draw the batch on `figure`, omitting unidentifiable values, which would distort the scale."""
    identifiable_values = np.where(np.isinf(solutions.errors), np.nan, solutions.values)
    panels = [
        *zip(names[:_MAX_PARAMETERS], identifiable_values, strict=False),
        ("loss", solutions.losses),
    ]
    column_count = min(len(panels), WORST_FIT_COUNT + (len(panels) in (5, 9, 10)))
    row_count = -(-len(panels) // column_count)
    figure.set_layout_engine("constrained")
    figure.set_size_inches(12, 2.6 * (row_count + bool(worst_fits)))
    heights = [row_count, 1.1] if worst_fits else [row_count]
    top_subfigure, *bottom_subfigures = figure.subfigures(
        len(heights), squeeze=False, height_ratios=heights
    )[:, 0]
    for index, (name, values) in enumerate(panels, 1):
        axes = top_subfigure.add_subplot(row_count, column_count, index)
        axes.set_title(name, **LITERAL_TEXT)
        if len(collection.shape) == 2:
            _draw_heatmap(axes, values.reshape(collection.shape), collection.axes)
        else:
            _draw_histogram(axes, values)
    for subfigure in bottom_subfigures:
        subfigure.suptitle("the worst fits")
        for index, worst_fit in enumerate(worst_fits, 1):
            _draw_fit(subfigure.add_subplot(1, WORST_FIT_COUNT, index), *worst_fit)
    return figure


def _compute_robust_range(values: Floats) -> Any:
    """Return axis limits for `values` that exclude extreme outliers."""
    values = values[np.isfinite(values)]
    if not values.size:
        return 0, 1
    lower_limit, upper_limit = np.quantile(values, [0.02, 0.98])
    lower_limit, upper_limit = (
        max(values.min(), lower_limit - (upper_limit - lower_limit) / 4),
        min(values.max(), upper_limit + (upper_limit - lower_limit) / 4),
    )
    margin = (
        max(1e-9 * abs(upper_limit) - (upper_limit - lower_limit), 0)
        if lower_limit or upper_limit
        else 1
    )
    return lower_limit - margin, upper_limit + margin


def _draw_heatmap(axes: Axes, values: Floats, names: Sequence[str]) -> None:
    lower_limit, upper_limit = _compute_robust_range(values)
    is_elongated = max(values.shape) > 4 * min(values.shape)
    image = axes.imshow(
        values, vmin=lower_limit, vmax=upper_limit, aspect="auto" if is_elongated else "equal"
    )
    axes.set_facecolor("0.85")
    axes.set_ylabel(names[0], **LITERAL_TEXT)
    axes.set_xlabel(names[1], **LITERAL_TEXT)
    axes.figure.colorbar(image)


def _draw_histogram(axes: Axes, values: Floats) -> None:
    bins = int(np.clip(np.sqrt(values.size), 8, 60))
    counts, edges = np.histogram(values[np.isfinite(values)], bins, _compute_robust_range(values))
    axes.stairs(counts, edges, fill=True, color=MODEL_COLOR)
    if omitted_count := values.size - counts.sum():
        axes.set_xlabel(f"{omitted_count:,} unidentifiable or outliers", fontsize="small")


def _draw_fit(axes: Axes, title: str, problem: FitProblem, values: Floats) -> None:
    time_series, (predicted,) = problem.dataset.time_series[0], problem.predict_experiments(values)
    x_name = select_x_column(problem)
    x = (
        time_series[:, problem.system.get_column_index(x_name)]
        if x_name
        else np.arange(len(time_series))
    )
    order, is_single_output = np.argsort(x, stable=True), len(problem.system.outputs) == 1
    for output, measured in enumerate(time_series[:, problem.dataset.outputs].T):
        axes.plot(x, measured, ".", color=DATA_COLOR if is_single_output else f"C{output}")
        axes.plot(
            x[order],
            predicted[order, output],
            color=MODEL_COLOR if is_single_output else f"C{output}",
        )
    lines = (line if len(line) <= 40 else f"…{line[-39:]}" for line in title.splitlines())
    axes.set_title("\n".join(lines), fontsize="small", **LITERAL_TEXT)
    axes.set_xlabel(x_name or "sample", **LITERAL_TEXT)
