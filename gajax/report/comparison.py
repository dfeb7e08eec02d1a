"""The text summary of a method comparison."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from gajax.inference.method_statistics import SIGNIFICANCE_LEVEL, MethodComparison, MethodResult
from gajax.records import Run

_WIDTH = 100
_MAX_LISTED_RUNS = 8
_MIN_RELATIVE_DIFFERENCE = 1e-3  # A smaller difference in medians is invisible in the table.


def format_summary(comparison: MethodComparison) -> str:
    """Format the settings, results table, conclusion and per-method notes of `comparison`."""
    seed_count = len(comparison.method_results[comparison.leader].runs)
    budget = (
        f"{comparison.seconds or 0:g} s for each method's {seed_count} seeds, after compilation"
    )
    if comparison.evaluations:
        budget = f"{comparison.evaluations:,} evaluations for each of {seed_count} seeds"
    budget += ", each on data of its own" * comparison.is_paired
    settings = f"Budget: {budget}. Loss: {comparison.loss}. Success: {comparison.success}."
    notes = [*_format_conclusion(comparison)]
    for name, method_result in comparison.method_results.items():
        if details := [*_format_stop_reasons(method_result), *method_result.notes]:
            notes.append(f"{name}: {'; '.join(details)}.")
    paragraphs = (textwrap.fill(note, _WIDTH, subsequent_indent="  ") for note in notes)
    blocks = (
        textwrap.dedent(comparison.model).strip(),
        textwrap.fill(settings, _WIDTH),
        _format_table(comparison),
    )
    return "\n\n".join([*blocks, "\n".join(paragraphs)]).rstrip()


def _format_table(comparison: MethodComparison) -> str:
    rows = [_create_row(comparison, name) for name in comparison.method_results]
    rows.insert(0, {heading: heading for heading in rows[0]})
    widths = {heading: max(len(row[heading]) for row in rows) for heading in rows[0]}
    lines = ("  ".join(cell.ljust(widths[key]) for key, cell in row.items()) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def _create_row(comparison: MethodComparison, name: str) -> dict[str, str]:
    method_result, test = (
        comparison.method_results[name],
        comparison.tests.get((comparison.leader, name)),
    )
    (lower, median, upper), (min_rate, max_rate) = (
        method_result.quartiles,
        method_result.success_interval,
    )
    row = {"method": name, "median": f"{median:.4g}", "quartiles": f"{lower:.3g} to {upper:.3g}"}
    if method_result.holdout_median is not None:
        row["held out"] = f"{method_result.holdout_median:.4g}"
    if method_result.accuracy is not None:
        row["accuracy"] = f"{method_result.accuracy:.1%}"
    row["success"] = f"{method_result.success_rate:.0%} ({min_rate:.0%} to {max_rate:.0%})"
    row |= {
        "failed": str(len(method_result.failed)),
        "evaluations": f"{method_result.evaluations:,}",
    }
    if comparison.tests:
        row |= (
            {"A": f"{test.effect:.2f}", "p": f"{test.p_value:.1g}"} if test else {"A": "", "p": ""}
        )
    return row


def _format_conclusion(comparison: MethodComparison) -> Iterator[str]:
    best_method, method_results = comparison.leader, comparison.method_results
    other_methods = [name for name in method_results if name != best_method]
    if not other_methods:
        return
    failed_methods = [
        name
        for name in other_methods
        if len(method_results[name].failed) == len(method_results[name].runs)
    ]
    worse_methods = [
        name
        for name in other_methods
        if name not in failed_methods
        and comparison.tests[best_method, name].p_value < SIGNIFICANCE_LEVEL
        and comparison.tests[best_method, name].effect > 0.5
    ]
    sentences, split_name = [], "held-out" if comparison.judge == "holdout" else "training"
    if worse_methods:
        sentences.append(
            f"{best_method} ends with a lower {split_name} loss than {_join_names(worse_methods)}."
        )
    if tied_methods := [
        name for name in other_methods if name not in worse_methods and name not in failed_methods
    ]:
        sentences.append(
            f"These seeds do not show {best_method} to be better than {_join_names(tied_methods)}."
        )
    if failed_methods:
        sentences.append(
            f"Every run of {_join_names(failed_methods)} failed, so no comparison is made."
        )
    holdout_medians = {
        n: s.holdout_median for n, s in method_results.items() if s.holdout_median is not None
    }
    best_on_holdout = min(holdout_medians, key=holdout_medians.__getitem__, default=best_method)
    if (
        best_on_holdout != best_method
        and holdout_medians[best_on_holdout]
        < (1 - _MIN_RELATIVE_DIFFERENCE) * holdout_medians[best_method]
    ):
        sentences.append(f"The lowest median on the held-out rows is that of {best_on_holdout}.")
    yield " ".join(sentences)
    test_text = (
        " on the same data, and p is from a sign"
        if comparison.is_paired
        else ", and p is from a Mann-Whitney"
    )
    yield (
        f"A is the probability that a run of {best_method} ends lower{test_text} test with Holm's "
        "correction. "
        "Success has its 95% interval."
    )


def _format_stop_reasons(method_result: MethodResult) -> Iterator[str]:
    """Yield each failure with its seeds, and each stop reason other than an exhausted budget."""
    for reason in dict.fromkeys(run.stop_reason for run in method_result.failed):
        runs = [run for run in method_result.failed if run.stop_reason == reason]
        yield f"{_format_run_indices(runs)} {reason}"
    reasons = Counter(run.stop_reason for run in method_result.runs if not run.failed)
    for reason, run_count in reasons.most_common():
        if "budget used" not in reason:
            yield f"{run_count} of {len(method_result.runs)} runs ended with '{reason}'"


def _format_run_indices(runs: Sequence[Run]) -> str:
    names = [str(run.index) for run in runs[:_MAX_LISTED_RUNS]]
    if len(runs) > len(names):
        names.append(f"{len(runs) - len(names)} more")
    return f"{'runs' if len(runs) > 1 else 'run'} {_join_names(names)}"


def _join_names(names: Sequence[str]) -> str:
    separator = "; " if any("," in name for name in names) else ", "
    return f"{separator.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]
