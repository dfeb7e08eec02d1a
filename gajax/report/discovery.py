"""The text summary and plot of a term selection."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
lazy from matplotlib.figure import Figure

from gajax.report.summary import format_table

_MAX_MODEL_SIZES = 8
_MAX_CHANGES = 4
_MAX_BARS = 24
CAVEAT = "The fits' error bars take their terms as given, and do not allow for the choice."


class ReportedModel(Protocol):
    """The attributes of a candidate model that the summary and the plot read."""

    @property
    def terms(self) -> tuple[str, ...]: ...
    @property
    def loss(self) -> float: ...
    @property
    def holdout_loss(self) -> float | None: ...
    @property
    def score(self) -> float: ...


def format_summary(
    equation: str,
    candidates: Sequence[ReportedModel],
    probabilities: Mapping[str, float],
    alternatives: Sequence[ReportedModel],
    warnings: Sequence[str],
    origins: Mapping[str, float],
) -> str:
    """Format the best equation, term probabilities, best model of each size, and alternatives."""
    best_model = candidates[0]
    criterion = "BIC" if best_model.holdout_loss is None else "the held-out rows"
    blocks = [textwrap.indent(equation, "  ")]
    if origins:
        shifts = (f"{name} is measured from {origin:.15g}" for name, origin in origins.items())
        blocks.append(f"In the terms below, {' and '.join(shifts)}.")
    if probabilities:
        rows = [["term", "chosen", "probability"]]
        rows += [[t, "yes" * (t in best_model.terms), f"{p:.2f}"] for t, p in probabilities.items()]
        blocks.append(format_table(rows, [0, 1]))
    blocks += [
        f"The best of each size, ranked by {criterion}",
        _format_candidate_table(candidates[:_MAX_MODEL_SIZES], best_model),
    ]
    if alternatives:
        blocks += [
            "Alternatives that are not significantly worse",
            _format_candidate_table(alternatives, best_model),
        ]
    notes = [CAVEAT, *(f"Warning: {message}" for message in warnings)]
    return "\n\n".join([*blocks, *(textwrap.fill(note, 100) for note in notes)])


def _format_candidate_table(candidates: Sequence[ReportedModel], best_model: ReportedModel) -> str:
    rows = [["terms", "loss", "held out", "behind by", "against the best"]]
    for candidate in candidates:
        changes = [f"+ {term}" for term in candidate.terms if term not in best_model.terms]
        changes += [f"- {term}" for term in best_model.terms if term not in candidate.terms]
        if len(changes) > _MAX_CHANGES:
            changes[_MAX_CHANGES - 1 :] = [f"and {len(changes) - _MAX_CHANGES + 1} more"]
        numbers = (
            f"{candidate.loss:.5g}",
            f"{candidate.holdout_loss or 0:.5g}",
            f"{candidate.score:.1f}",
        )
        rows.append([str(len(candidate.terms)), *numbers, "  ".join(changes)])
    if best_model.holdout_loss is None:
        rows = [row[:2] + row[3:] for row in rows]
    return format_table(rows, [len(rows[0]) - 1])


def draw_discovery(
    candidates: Sequence[ReportedModel], probabilities: Mapping[str, float], figure: Figure
) -> Figure:
    """Plot the loss against the number of terms, beside each term's probability."""
    loss_axes, bar_axes = figure.subplots(1, 2)
    best_model, sorted_candidates = (
        candidates[0],
        sorted(candidates, key=lambda candidate: len(candidate.terms)),
    )
    term_counts = [len(candidate.terms) for candidate in sorted_candidates]
    curves = {"training": [candidate.loss for candidate in sorted_candidates]}
    if best_model.holdout_loss is not None:
        curves["held out"] = [candidate.holdout_loss or 0 for candidate in sorted_candidates]
    for label, values in curves.items():
        loss_axes.plot(term_counts, values, "o-", markersize=4, label=label)
    loss_axes.axvline(len(best_model.terms), color="0.5", linestyle=":", label="chosen")
    if np.min([*curves.values()]) > 0:
        loss_axes.set_yscale("log")
    loss_axes.set(xlabel="terms", ylabel="loss")
    loss_axes.locator_params(axis="x", integer=True)
    loss_axes.legend(fontsize="small")

    top_terms = sorted(probabilities, key=lambda term: -probabilities[term])[:_MAX_BARS]
    terms = [term for term in probabilities if term in top_terms]
    colors = ["C0" if term in best_model.terms else "0.7" for term in terms]
    bar_axes.barh(range(len(terms)), [probabilities[term] for term in terms], color=colors)
    bar_axes.set_yticks(range(len(terms)), terms, fontsize="small", parse_math=False)
    bar_axes.set(xlim=(0, 1), xlabel="probability (grey: not chosen)")
    bar_axes.invert_yaxis()
    return figure
