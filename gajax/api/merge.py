"""`merge`: combine the results of jobs that each ran a range of the seeds."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

from gajax.api.load import RestoredFit, Source, compare_reference_point, restore_fit
from gajax.methods import Method
from gajax.pipeline.calibration import verify_integrator
from gajax.pipeline.context import diagnose_runs, emit_warnings
from gajax.result.fit import Fit
from gajax.storage.run_state import (
    SearchCheckpoint,
    deduplicate_platforms,
    describe_platform_changes,
)


def merge(sources: Iterable[Source], *, method: Method | None = None, **code: Any) -> Fit:
    """Return the result that one fit with all the seeds of `sources` would have given.

    Args:
        sources: Results or files, in any order, of fits that differ in `seeds` alone.
        method: The method again, if it held code.
        **code: The `model`, `loss` or `integrator` again, if it was Python code.
    """
    is_list = isinstance(sources, Iterable) and not isinstance(sources, str | PathLike)
    restored_fits = (
        [restore_fit(source, code, None, method).require_unchanged() for source in sources]
        if is_list
        else []
    )
    if not restored_fits:
        raise ValueError("merge requires a non-empty list of results or result file paths.")
    for restored_fit in restored_fits:
        _check_compatible(restored_fits[0], restored_fit)
    run_state = _merge_run_states(
        [restored_fit.context.run_state for restored_fit in restored_fits]
    )
    source_runs = [restored_fit.restore_runs() for restored_fit in restored_fits]
    runs = tuple(
        sorted(
            (run for part_runs, _ in source_runs for run in part_runs), key=lambda run: run.index
        )
    )
    context = restored_fits[0].context._replace(run_state=run_state)
    result = diagnose_runs(context, runs, any(is_interrupted for _, is_interrupted in source_runs))
    if not result.interrupted:
        result.warnings.extend(verify_integrator(context.problem, runs, ())[1])
    result.warnings.extend(_generate_warnings(run_state))
    return emit_warnings(result)


def _check_compatible(first_part: RestoredFit, other_part: RestoredFit) -> None:
    spec = first_part.context.run_state.job
    if not other_part.context.run_state.states:
        raise ValueError(f"The search in {other_part.name} has not started. Resume it first.")
    changes = list(spec.describe_changes(other_part.context.run_state.job))
    if spec.code_options and other_part.saved.witness and not changes:
        changes += compare_reference_point(first_part.context.problem, other_part.saved.witness)
    if changes:
        automatic_changes = [
            name for name in spec.automatic if any(change.startswith(name) for change in changes)
        ]
        fix_message = "Merge fits that differ in seeds alone."
        if len(automatic_changes) == len(changes):
            fix_message = (
                "Each job selected automatically. For all jobs, specify "
                f"{' and '.join(automatic_changes)}."
            )
        raise ValueError(
            f"Cannot merge {first_part.name} with {other_part.name}: {'; '.join(changes[:6])}. "
            f"{fix_message}"
        )


def _merge_run_states(run_states: Sequence[SearchCheckpoint]) -> SearchCheckpoint:
    counts = Counter(run_index for run_state in run_states for run_index in run_state.numbers)
    if duplicates := [
        run_index for run_index, occurrence_count in counts.items() if occurrence_count > 1
    ]:
        raise ValueError(
            f"Run {min(duplicates)} is in more than one result. Use disjoint ranges of seeds, "
            "such as range(0, 8) and range(8, 16), and pass each result once."
        )
    states = {
        run_index: state
        for run_state in run_states
        for run_index, state in zip(run_state.numbers, run_state.states, strict=True)
    }
    run_indices = tuple(sorted(states))
    return replace(
        run_states[0],
        numbers=run_indices,
        states=tuple(states[run_index] for run_index in run_indices),
        spent=min(
            run_state.spent for run_state in run_states
        ),  # Each job had the full time budget.
        seconds=math.fsum(run_state.seconds for run_state in run_states),
        platforms=deduplicate_platforms(
            [platform for run_state in run_states for platform in run_state.platforms]
        ),
    )


def _generate_warnings(run_state: SearchCheckpoint) -> Iterator[str]:
    run_indices = run_state.numbers
    if missing_count := run_indices[-1] + 1 - run_indices[0] - len(run_indices):
        first_missing = next(
            expected_index
            for expected_index, run_index in enumerate(run_indices, run_indices[0])
            if expected_index != run_index
        )
        yield (
            f"Between runs {run_indices[0]} and {run_indices[-1]}, {missing_count:,} are missing, "
            f"the first being run {first_missing}. Check that every job ended, and that its file "
            "was given."
        )
    for other_platform in run_state.platforms[1:2]:
        differences = "; ".join(describe_platform_changes(run_state.platforms[0], other_platform))
        yield (
            f"The parts ran on different platforms ({differences}), so no single run may give "
            "these exact bits. Run them all on one kind if that matters."
        )
