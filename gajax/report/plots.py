"""A result as one figure: the data, the model with its band, and the residuals."""

from itertools import cycle
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from gajax.inference.fit_summary import FitSummary, Trace, Traces
from gajax.records import Floats
from gajax.report import search_plots
from gajax.report.plot_style import DATA_COLOR, HOLDOUT_COLOR, LITERAL_TEXT, MODEL_COLOR, add_legend

_MAX_OUTPUTS = 6
_MAX_OVERLAID = 6  # Experiments in one panel.
_MAX_TITLE_LENGTH = 22
_MIN_LOG_AXIS_RATIO = 100  # Between the largest and smallest values.


def draw_fit(fit: FitSummary, figure: Figure, search: bool = False) -> Figure:
    """Draw `fit` on an empty `figure`. With no data to draw, plot the search instead."""
    outputs = fit.description.outputs[:_MAX_OUTPUTS] if fit.curves.traces else ()
    curves, has_search = fit.curves, search or not outputs
    by_output = [[x for x in curves.traces if x.output == name and x.x.size] for name in outputs]
    shapes = [_get_panel_grid(len(traces)) for traces in by_output]
    heights = [x for rows, _ in shapes for x in (max(3, 1.35 * rows), 1)] + [2.9] * has_search
    figure.set_layout_engine("constrained")
    is_wide = has_search or any(columns > 4 for _, columns in shapes)
    figure.set_size_inches(10 if is_wide else 7, 0.4 + 1.05 * sum(heights))
    grid = figure.add_gridspec(len(heights), 2, height_ratios=heights)
    for i, (traces, shape, label) in enumerate(
        zip(by_output, shapes, curves.y_labels, strict=False)
    ):
        panels = (
            grid[2 * i, :].subgridspec(*shape).subplots(sharex=True, sharey=True, squeeze=False)
        )
        residual_axes = figure.add_subplot(grid[2 * i + 1, :], sharex=panels[0, 0])
        for unused_axes in panels.flat[max(len(traces), 1) :]:
            unused_axes.remove()
        if traces:
            _draw_output([*panels.flat[: len(traces)]], residual_axes, traces, curves)
        if panels.size == 1:
            panels[0, 0].tick_params(labelbottom=False)
            figure.align_ylabels([panels[0, 0], residual_axes])
        panels[(len(panels) - 1) // 2, 0].set_ylabel(label, **LITERAL_TEXT)
        residual_axes.set_xlabel(curves.x_label, **LITERAL_TEXT)
    shown_count = len({trace.experiment for trace in curves.traces})
    if outputs and shown_count < fit.description.experiments:
        title = f"The first {shown_count} of {fit.description.experiments:,} experiments"
        figure.suptitle(title, fontsize="medium")
    if has_search:
        search_plots.draw_convergence(figure.add_subplot(grid[-1, 0]), fit)
        search_plots.draw_parameters(figure.add_subplot(grid[-1, 1]), fit)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _get_panel_grid(trace_count: int) -> tuple[int, int]:
    """Return the rows and columns of panels for one output. A few experiments share one panel."""
    if trace_count <= _MAX_OVERLAID:
        return 1, 1
    column_count = 4 if trace_count <= 16 else 6
    return -(-trace_count // column_count), column_count


def _draw_output(
    panels: list[Axes], residual_axes: Axes, traces: list[Trace], curves: Traces
) -> None:
    """Draw `traces` in one of `panels` each, or all in the only one, and their residuals."""
    data_axes, is_overlaid = panels[0], len(traces) > len(panels)
    x, measured, predicted = (
        np.concatenate([getattr(trace, field_name) for trace in traces])
        for field_name in ("x", "measured", "predicted")
    )
    marker_size = float(np.clip(60 / max(len(x), 1) ** 0.5, 1.5, 5))
    is_log = _should_use_log_axis(measured, predicted)
    legend_entries: dict[str, Any] = {}
    for index, (trace, axes) in enumerate(zip(traces, cycle(panels))):
        color, title = f"C{index}" if is_overlaid else None, _get_title(trace, curves)
        points = _draw_points(axes, residual_axes, trace, color, marker_size, is_log)
        lines = _draw_model(axes, trace, color or MODEL_COLOR, marker_size, curves.is_line)
        if is_overlaid:
            legend_entries[title] = lines["model"]
            legend_entries |= {label: artist for label, artist in points.items() if label != "data"}
        elif len(panels) > 1:
            axes.set_title(title, fontsize="small", pad=2, **LITERAL_TEXT)
            axes.tick_params(labelsize="small")
        else:
            legend_entries = points | lines
    _set_x_scale(data_axes, x)
    if is_log:
        data_axes.set(yscale="log", ylim=(measured.min() / 2, measured.max() * 2))
    elif measured.size:  # Limit the axis, so that a very wide band does not compress the data.
        lower_limit, upper_limit = data_axes.get_ylim()
        margin = np.ptp(measured) or 1
        data_axes.set_ylim(
            max(lower_limit, measured.min() - margin), min(upper_limit, measured.max() + margin)
        )
    residual_axes.margins(y=0.1)
    residual_axes.axhline(float(is_log), color="black", linewidth=0.6)
    residual_axes.set_ylabel("data / model" if is_log else "data − model")
    add_legend(data_axes, legend_entries)


def _get_title(trace: Trace, curves: Traces) -> str:
    """Return an experiment's label. A bare number gets the name of its column."""
    is_number = trace.experiment.lstrip("-").replace(".", "").isdigit()
    title = f"{curves.experiment_label} {trace.experiment}" if is_number else trace.experiment
    if len(title) <= _MAX_TITLE_LENGTH:
        return title
    return f"{title[: _MAX_TITLE_LENGTH // 2]}…{title[1 - _MAX_TITLE_LENGTH // 2 :]}"


def _draw_points(
    data_axes: Axes, residual_axes: Axes, trace: Trace, color: Any, marker_size: float, is_log: bool
) -> dict[str, Any]:
    censoring = np.zeros(len(trace.x)) if trace.sides is None else trace.sides
    filled_style: dict[str, Any] = {
        "linestyle": "",
        "markersize": marker_size,
        "markeredgewidth": 0,
        "zorder": 3,
    }
    hollow_style = filled_style | {
        "markerfacecolor": "none",
        "markeredgewidth": 0.8,
        "markersize": marker_size + 0.5,
    }
    residuals = trace.measured / trace.predicted if is_log else trace.measured - trace.predicted
    legend_entries = {}
    for label, mask, point_style, marker, default_color in [
        ("data", ~trace.is_held_out & (censoring == 0), filled_style, "o", DATA_COLOR),
        ("held out", trace.is_held_out & (censoring == 0), hollow_style, "o", HOLDOUT_COLOR),
        ("at most", censoring < 0, hollow_style, "v", DATA_COLOR),
        ("at least", censoring > 0, hollow_style, "^", DATA_COLOR),
    ]:
        if not mask.any():
            continue
        x, point_color = trace.x[mask], default_color if color is None else color
        legend_entries[label] = data_axes.plot(
            x, trace.measured[mask], marker=marker, color=point_color, **point_style
        )[0]
        if marker != "o":  # A censored value has no residual.
            continue
        residual_axes.plot(x, residuals[mask], marker=marker, color=point_color, **point_style)
        if trace.errors is not None:
            errors = trace.errors[mask]
            errorbar_style: dict[str, Any] = {
                "fmt": "none",
                "ecolor": point_color,
                "elinewidth": 0.8,
            }
            data_axes.errorbar(x, trace.measured[mask], errors, **errorbar_style)
            residual_axes.errorbar(
                x,
                residuals[mask],
                errors / trace.predicted[mask] if is_log else errors,
                **errorbar_style,
            )
    return legend_entries


def _draw_model(
    axes: Axes, trace: Trace, color: Any, marker_size: float, is_line: bool
) -> dict[str, Any]:
    marker_style = {
        "linestyle": "",
        "marker": "_",
        "markersize": marker_size,
        "markeredgewidth": 1.3,
    }
    plot_style: dict[str, Any] = {"linewidth": 1.3} if is_line else marker_style
    x, y, *band = (trace.x, trace.predicted) if trace.curve is None else trace.curve
    # With many samples, draw the line on top so that it stays visible.
    legend_entries: dict[str, Any] = {
        "model": axes.plot(x, y, color=color, zorder=2 + 2 * (marker_size < 4), **plot_style)[0]
    }
    if band and np.any(band[1] > band[0]):
        legend_entries["95% band"] = axes.fill_between(
            x, *band, color=color, alpha=0.2, linewidth=0
        )
    return legend_entries


def _set_x_scale(axes: Axes, x: Floats) -> None:
    """Use a log axis if `x` is spaced more evenly on one, or symlog if `x` includes zero."""
    positive_x = np.unique(x[x > 0])
    if len(positive_x) < 4 or x.min() < 0 or positive_x[-1] < _MIN_LOG_AXIS_RATIO * positive_x[0]:
        return
    if np.median(positive_x) > 0.06 * positive_x[-1]:
        return
    if x.min() > 0:
        axes.set(xscale="log", xlim=(positive_x[0] / 1.5, positive_x[-1] * 1.5))
    else:
        threshold = 10 ** np.floor(np.log10(positive_x[0]))
        axes.set_xscale("symlog", linthresh=threshold, linscale=0.7)
        axes.set_xlim(-0.2 * threshold, positive_x[-1] * 1.5)


def _should_use_log_axis(measured: Floats, predicted: Floats) -> bool:
    """Return whether `measured` spans decades, and `predicted` matches its small values too."""
    if not (measured.size and measured.min() > 0 and predicted.min() > 0):
        return False
    is_small = measured <= np.quantile(measured, 0.25)
    log_residuals = np.abs(np.log(measured / predicted))[is_small]
    return bool(
        measured.max() > _MIN_LOG_AXIS_RATIO * measured.min() and np.median(log_residuals) < 0.4
    )
