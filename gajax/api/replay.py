"""`replay`: rerun a saved fit, and compare the results bit for bit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gajax.api.load import Source, restore_fit
from gajax.methods import Method
from gajax.pipeline.context import advance_runs, diagnose_runs
from gajax.records import Cost, Run
from gajax.result.fit import Fit
from gajax.runs import require_solution
from gajax.storage.run_state import SearchCheckpoint, describe_platform_changes

_MAX_SHOWN_MISMATCHES = 8


@dataclass(frozen=True, eq=False, repr=False)
class Replay:
    """The result of `replay`, which is true if the bits match. Print it for a summary.

    Attributes:
        mismatches: A line for each run whose result differs.
        differences: Changes in the versions, the device, or the arguments of `replay`.
        fit: The new result.
    """

    mismatches: tuple[str, ...]
    differences: tuple[str, ...]
    fit: Fit

    @property
    def matches(self) -> bool:
        """Whether every run has the same parameters, loss, counts and history, bit for bit."""
        return not self.mismatches

    def __bool__(self) -> bool:
        return self.matches

    def __repr__(self) -> str:
        run_count = len(self.fit.runs)
        if self.matches:
            lines = [
                "The bits match, in "
                f"{'the one run' if run_count == 1 else f'all {run_count} runs'}."
            ]
        else:
            lines = [f"The bits differ in {len(self.mismatches)} of {run_count} runs:"]
            lines += [f"  {line}" for line in self.mismatches[:_MAX_SHOWN_MISMATCHES]]
        if self.differences:
            lines += ["The set-up differs:", *(f"  {line}" for line in self.differences)]
        elif not self.matches:
            lines.append("Nothing that was recorded of the set-up differs.")
        return "\n".join(lines)


def replay(
    source: Source,
    *,
    data: Any = None,
    method: Method | None = None,
    device: str | None = None,
    progress: bool | None = None,
    **code: Any,
) -> Replay:
    """Rerun a result or a checkpoint from its start, and report whether the bits match.

    A run that a time budget or Ctrl-C ended takes its recorded number of steps. `data`,
    `method`, `device` and the `model`, `loss` or `integrator` replace the saved ones; Python
    code must be given.
    """
    restored_fit = restore_fit(source, code, data, method)
    (saved_runs, is_interrupted), run_state = restored_fit.restore_runs(), restored_fit.saved.trail
    context = restored_fit.context.set_device(device or run_state.device)
    require_solution(context.problem, saved_runs)
    stop_steps = None
    if is_interrupted or run_state.job.settings.get("seconds"):
        step_counts = {run.index: run.steps for run in saved_runs}
        stop_steps = [step_counts.get(run_index, 0) for run_index in run_state.numbers]
    restarted_context = context._replace(
        run_state=SearchCheckpoint(context.run_state.job, run_state.numbers, calibration=Cost())
    )
    fit = diagnose_runs(*advance_runs(restarted_context, progress, until=stop_steps))
    platform_changes = dict.fromkeys(
        change
        for platform in run_state.platforms
        for change in describe_platform_changes(platform, fit.platform)
    )
    return Replay(
        tuple(_describe_mismatches(saved_runs, fit.runs)),
        (*restored_fit.list_changes(), *platform_changes),
        fit,
    )


def _describe_mismatches(saved_runs: Sequence[Run], new_runs: Sequence[Run]) -> Iterator[str]:
    new_runs_by_index = {run.index: run for run in new_runs}
    for saved_run in saved_runs:
        if (new_run := new_runs_by_index.get(saved_run.index)) is None:
            yield f"run {saved_run.index} took no step"
            continue
        saved_fields, new_fields = _serialize_run(saved_run), _serialize_run(new_run)
        if changed_fields := [
            name for name in saved_fields if saved_fields[name] != new_fields[name]
        ]:
            loss_text = f"its loss was {saved_run.loss!r}, and is now {new_run.loss!r}"
            yield f"run {saved_run.index} differs in {', '.join(changed_fields)}; {loss_text}"


def _serialize_run(run: Run) -> dict[str, Any]:
    return {
        "params": {name: np.float64(value).tobytes() for name, value in run.params.items()},
        "loss": np.float64(run.loss).tobytes(),
        "steps": run.steps,
        "evaluations": run.evaluations,
        "history": [series.tobytes() for series in run.history],
    }
