"""The one-screen text summary of a result, and the table rows that the HTML report shares."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from gajax.inference.fit_summary import Alternative, FitSummary
from gajax.records import Cost, Description

WIDTH = 100
MAX_ROWS = 24
INTERRUPTED_NOTICE = "INTERRUPTED: this is the best so far."
_MAX_NAMES = 12
_MAX_SCORES = 8
_HIGH_CORRELATION = 0.99
KIND_LABELS = {
    "swap": "swapped",
    "sign": "other signs",
    "alias": "an alias",
    "seed": "another seed",
}

Table = list[list[str]]  # The first row is the header.


def format_summary(fit: FitSummary) -> str:
    """Format the model, parameters, scores, data and search details, and warnings of `fit`."""
    blocks = [
        INTERRUPTED_NOTICE if fit.interrupted else "",
        format_model(fit),
        _format_aligned_rows(create_parameter_rows(fit, MAX_ROWS)),
        _format_aligned_rows(create_score_rows(fit)[: _MAX_SCORES + 1]),
        "\n".join(_format_labeled_line(label, text) for label, text in create_detail_lines(fit)),
        "\n".join(_format_labeled_line("warning", message) for message in fit.warnings),
    ]
    return "\n\n".join(filter(None, blocks))


def format_model(fit: FitSummary) -> str:
    """Return the model's text, dedented."""
    return textwrap.dedent(fit.description.model).strip()


def create_parameter_rows(fit: FitSummary, max_count: int) -> Table:
    """Return a table of up to `max_count` parameters with their errors, then derived quantities."""
    errors, has_errors = fit.uncertainty.stderr, fit.uncertainty.correlations is not None
    intervals = fit.uncertainty.intervals() if has_errors else {}
    params = list(fit.best.params.items())
    displayed_params = (
        params
        if len(params) <= max_count
        else params[: max_count - 1 if has_errors else max_count // 4]
    )
    rows = [["parameter", "value", *(["std. error", "95% interval"] if has_errors else []), ""]]
    for name, value in displayed_params:
        cells = [name, _format_number(value, errors[name], 7)]
        if has_errors and errors[name] > 0:
            endpoints = (
                _format_endpoint(endpoint, value, errors[name]) for endpoint in intervals[name]
            )
            has_interval = errors[name] < math.inf or name in fit.uncertainty.profiles
            cells += [_format_error(errors[name]), " to ".join(endpoints) if has_interval else ""]
        elif has_errors:
            cells += ["" if name in fit.remarks else "0", ""]
        rows.append([*cells, fit.remarks.get(name, "")])
    if len(displayed_params) < len(params):
        rows.append(
            [f"and {len(params) - len(displayed_params):,} more", *[""] * (len(rows[0]) - 1)]
        )
    for name, value, error, interval in fit.derived:
        cells = [name, _format_number(value, error, 7)]
        if has_errors:
            endpoints = (_format_number(endpoint, error, 2) for endpoint in interval)
            cells += [_format_error(error), " to ".join(endpoints) if error < math.inf else ""]
        rows.append([*cells, "derived"])
    return rows


def _format_endpoint(endpoint: float, value: float, error: float) -> str:
    """Format an interval's endpoint. The nearer one of a skewed interval needs more digits."""
    distance = abs(endpoint - value)
    return _format_number(endpoint, distance if 0 < distance < error else error, 2)


def _format_error(error: float) -> str:
    return f"{error:.0f}" if 10 <= error < 1e6 else f"{error:#.2g}".rstrip(".")


def _format_number(value: float, error: float, min_digits: int) -> str:
    """Format `value` with `min_digits` digits, or up to the second significant digit of `error`."""
    if not (0 < error < math.inf and 0 < abs(value) < math.inf):
        return f"{value:.7g}"
    required_digits = math.floor(math.log10(abs(value))) - math.floor(math.log10(error)) + 2
    if error < 1e-13 * abs(value):  # Exact data: further digits would only be rounding.
        required_digits = 7
    integer_digits = math.floor(math.log10(abs(value))) + 1
    digits = max(required_digits, min_digits, integer_digits if integer_digits < 7 else 0)
    return f"{value:.{min(digits, 13)}g}"


def create_score_rows(fit: FitSummary) -> Table:
    """Return a table of each output's scores, which is empty if there is no data."""
    rows = [["output", "samples", "RMSE", "fit", "accuracy", "AIC", "BIC"]]
    for score in fit.scores:
        criteria = (
            "" if math.isnan(criterion) else f"{criterion:.1f}"
            for criterion in (score.aic, score.bic)
        )
        percentages = map(_format_percent, (score.fit_percent, 100 * score.accuracy))
        rows.append([score.output, score.part, f"{score.rmse:.4g}", *percentages, *criteria])
    used_columns = [i for i in range(len(rows[0])) if any(row[i] for row in rows[1:])]
    return [[row[i] for i in used_columns] for row in rows] if used_columns else []


def _format_percent(value: float) -> str:
    return "" if math.isnan(value) else f"{value:.2f}%" if value > -1e4 else f"{value:.2g}%"


def create_detail_lines(fit: FitSummary) -> list[tuple[str, str]]:
    """Return (label, text) lines on the loss, the errors, the data and the search."""
    lines = [
        *_describe_losses(fit),
        *_describe_uncertainty(fit),
        *_describe_data(fit.description),
        *_describe_search(fit),
    ]
    return [(label, text) for label, text in lines if text]


def _describe_losses(fit: FitSummary) -> Iterator[tuple[str, str]]:
    description = fit.description
    yield "loss", f"{fit.best.loss:.6g} ({description.loss})"
    yield "noise", fit.noise
    for score in fit.scores[:1]:
        if "likelihood" in description.loss:
            yield "likelihood", f"log-likelihood {score.log_likelihood:.8g}"
        if not math.isnan(score.chi_squared):
            dof = description.scored - int(np.count_nonzero(fit.uncertainty.errors))
            yield "χ²", f"{score.chi_squared:.5g} on {dof:,} degrees of freedom"
    if fit.holdout_loss is not None:
        yield "held out", f"{fit.holdout_loss:.6g} on the last {description.held_out:,} samples"


def _describe_uncertainty(fit: FitSummary) -> Iterator[tuple[str, str]]:
    names, correlations = fit.uncertainty.names, fit.uncertainty.correlations
    yield "errors", fit.uncertainty.basis
    profiles = fit.uncertainty.profiles
    if profiled_names := [name for name, table in profiles.items() if table.size]:
        yield "intervals", f"from the profile likelihood for {_join_names(profiled_names, 8)}"
    if skipped_names := [name for name, table in profiles.items() if not table.size]:
        suggestion = "profile(name) is slow, but accurate"
        yield (
            "intervals",
            f"linearized, and inaccurate, for {_join_names(skipped_names, 8)}: {suggestion}",
        )
    if correlations is not None:
        correlated_pairs = np.argwhere(
            np.triu(np.abs(correlations) > _HIGH_CORRELATION, 1)
        ).tolist()
        correlated_pairs.sort(key=lambda pair: -abs(correlations[pair[0], pair[1]]))
        pairs = [
            f"{names[i]} with {names[j]} ({correlations[i, j]:.4f})" for i, j in correlated_pairs
        ]
        yield "correlated", _join_names(pairs, 3)
    for kind, kind_label in KIND_LABELS.items():
        if alternatives := [
            alternative for alternative in fit.alternatives if alternative.kind == kind
        ]:
            suffix = (
                f"; {len(alternatives) - 1} more in .alternatives" if len(alternatives) > 1 else ""
            )
            yield "alternative", f"{format_changes(alternatives[0], 6)} ({kind_label}{suffix})"


def format_changes(alternative: Alternative, max_count: int) -> str:
    """Format up to `max_count` of the values in which `alternative` differs from the best."""
    return _join_names(
        [f"{name} = {value:.6g}" for name, value in alternative.changes.items()], max_count
    )


def _describe_data(description: Description) -> Iterator[tuple[str, str]]:
    if description.sources:
        skipped_text = (
            f", {description.skipped:,} missing and skipped" if description.skipped else ""
        )
        experiment_text = (
            f" in {description.experiments} experiments" if description.experiments > 1 else ""
        )
        yield (
            "data",
            f"{_join_names(description.sources)}: {description.scored:,} samples "
            f"scored{experiment_text}{skipped_text}",
        )
    yield "outputs", _join_names(description.outputs)
    yield "inputs", _join_names(description.inputs)
    yield "hidden", _join_names(description.hidden)
    yield "constants", _join_names(description.constants)
    yield "time", description.time or ""
    yield "unused", _join_names(description.unused_columns)
    yield "simulation", description.simulation or ""


def _describe_search(fit: FitSummary) -> Iterator[tuple[str, str]]:
    runs = fit.runs
    cost = Cost(fit.seconds, fit.calibration.evaluations + sum(r.evaluations for r in runs))
    device_text = f", on {fit.placement}" if fit.placement else ""
    yield "search", f"{fit.method}, seed {fit.seed}: {_format_cost(cost)}{device_text}"
    if fit.calibration.evaluations:
        yield "calibration", f"{_format_cost(fit.calibration)} of that"
    if len(runs) > 1:
        close_count = sum(map(fit.is_close, runs))
        tolerance_text = "within 1% of" if fit.description.outputs else "at"
        yield "seeds", f"{close_count} of {len(runs)} ended {tolerance_text} the best loss"
    reasons = Counter(run.stop_reason for run in runs).most_common()
    yield (
        "stopped",
        "; ".join(f"{reason} ({n})" if len(reasons) > 1 else reason for reason, n in reasons),
    )


def _format_cost(cost: Cost) -> str:
    seconds = f"{cost.seconds:.2g}" if cost.seconds < 10 else f"{cost.seconds:,.0f}"
    return f"{cost.evaluations:,} evaluations in {seconds} s"


def _join_names(names: Sequence[str], max_count: int = _MAX_NAMES) -> str:
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def _format_labeled_line(label: str, text: str) -> str:
    return textwrap.fill(text, WIDTH, initial_indent=f"{label:<12}", subsequent_indent=" " * 12)


def format_table(rows: Table, left: Sequence[int]) -> str:
    """Format `rows` in aligned columns. Those with an index in `left` are left-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(
            cell.ljust(width) if i in left else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    )
    return "\n".join(f"  {line}".rstrip() for line in lines)


def find_text_columns(rows: Table) -> list[int]:
    """Return the indices of the columns that hold text, not numbers."""
    return [i for i, title in enumerate(rows[0]) if not i or title in ("", "samples")]


def _format_aligned_rows(rows: Table) -> str:
    return format_table(rows, find_text_columns(rows)) if len(rows) > 1 else ""
