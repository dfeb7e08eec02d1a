"""Helpers for the studies. Each study takes its settings, and returns its results and a figure."""

from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure

import gajax

GENE = gajax.FixedPoint(6, 7)
VARIANTS = {
    "GA2": gajax.GA(),
    "GA1": gajax.GA(extinction_after=None),
    "conventional": gajax.GA(selection="roulette"),
}


def run_ga(model, data, method, generations, seeds, gene=GENE, **options):
    """Return the runs of the GA `method` on a system with a zero initial state, as in the paper."""
    method = replace(method, generations=generations)
    fit = gajax.fit(model, data, bounds=gene, initial="rest", method=method, seeds=seeds, **options)
    return list(fit.runs)


def compute_loss_curves(runs, generations):
    """Return float[runs, generations]: each run's lowest error up to each generation."""
    return np.array([run.history.get_losses_at(np.arange(1, generations + 1)) for run in runs])


def quantize_values(values, fraction_bits=7):
    """Round `values` to the nearest fixed-point numbers with `fraction_bits`."""
    return np.round(np.array(list(values)) * 2**fraction_bits) / 2**fraction_bits


def create_panels(*titles, share_y=True):
    """Return a figure and a row of titled axes, which share x, and y too if `share_y` is true."""
    figure = Figure((max(3.7 * len(titles), 5.5), 3.4), layout="constrained")
    axes_row = figure.subplots(1, len(titles), sharex=True, sharey=share_y, squeeze=False)[0]
    for axes, title in zip(axes_row, titles, strict=True):
        axes.set_title(title, fontsize="medium")
    return figure, axes_row


def draw_band(axes, x, samples, label):
    """Plot the median of samples[runs, points], and a band between the quartiles."""
    lower, median, upper = np.quantile(samples, (0.25, 0.5, 0.75), axis=0, method="nearest")
    (line,) = axes.plot(x, median, label=label)
    axes.fill_between(x, lower, upper, color=line.get_color(), alpha=0.2, linewidth=0)


def draw_reference_line(axes, value, label):
    axes.axhline(value, color="black", linestyle=":", linewidth=1, label=label)


def summarize_comparison(comparison):
    """Return a comparison's table and summary text as JSON-serializable values."""
    frame = comparison.to_frame().dropna(axis="columns", how="all").astype(object)
    return {"methods": frame.where(frame.notna(), None).to_dict("index"), "text": str(comparison)}
