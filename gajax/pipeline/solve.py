"""The stages of a fit: calibrate, search, verify, diagnose, and select a noise model."""

import math
from dataclasses import replace

from gajax.methods.hybrid.local import Local
from gajax.pipeline.calibration import calibrate_options, verify_integrator
from gajax.pipeline.context import FitContext, advance_runs, create_interrupt, diagnose_runs
from gajax.pipeline.noise_selection import meets_target, propose_noise_models
from gajax.records import Cost
from gajax.result.fit import Fit, Interrupted
from gajax.storage.checkpoint import CheckpointFile

_EXTRA_TIME_FRACTION = 0.25  # Of a time budget, for the search under another noise model.


def solve_problem(
    context: FitContext, progress: bool | None = None, checkpoint: CheckpointFile | None = None
) -> Fit:
    """Run the remaining stages of the fit in `context`, and return its result."""
    result = _search_and_verify(calibrate_options(context), progress, checkpoint)
    try:
        result = _select_noise_model(result, progress)
    except KeyboardInterrupt:
        raise Interrupted(replace(result, interrupted=True)) from None
    if checkpoint:
        checkpoint.write_content(result.saved)
    return result


def _search_and_verify(
    context: FitContext, progress: bool | None, checkpoint: CheckpointFile | None = None
) -> Fit:
    """Search, and repeat with a more accurate integrator for as long as the solution needs one."""
    while True:
        context, runs = advance_runs(context, progress, checkpoint)
        try:
            refined_problem, integrator_warnings = verify_integrator(
                context.problem, runs, context.run_state.job.automatic
            )
            if refined_problem is None or not _has_time_remaining(context):
                result = diagnose_runs(context, runs)
                result.warnings.extend(integrator_warnings)
                return result
        except KeyboardInterrupt:  # Ctrl-C during verification must not discard the runs.
            raise create_interrupt(context, runs) from None
        context = _count_as_calibration(context, sum(run.evaluations for run in runs)).restart_runs(
            refined_problem
        )


def _select_noise_model(result: Fit, progress: bool | None) -> Fit:
    """Return `result`, or the fit under an alternative noise model if that fit is accepted.

    An alternative gets a full search only if a local solve from its initial guess is accepted.
    """
    for problem, initial_guess, evaluation_count, is_accepted in propose_noise_models(result):
        local_context = _create_followup_context(result, evaluation_count)._replace(method=Local())
        local_context = local_context._replace(
            run_state=replace(local_context.run_state, numbers=(0,))
        )
        alternative_fit = _search_and_verify(
            local_context.restart_runs(problem.replace_options(guess=initial_guess)), False
        )
        if is_accepted(alternative_fit) and not meets_target(alternative_fit, result.method):
            result = _add_calibration_cost(result, alternative_fit)
            alternative_fit = _search_and_verify(
                _extend_time_budget(_create_followup_context(result, 0)).restart_runs(problem),
                progress,
            )
            if is_accepted(alternative_fit):
                return alternative_fit
        result = _add_calibration_cost(result, alternative_fit)
    return result


def _create_followup_context(result: Fit, evaluations: int) -> FitContext:
    """Return the context of `result`, with its runs and `evaluations` counted as calibration."""
    context = FitContext(result.problem, result.method, result.trail)
    return _count_as_calibration(context, evaluations + sum(run.evaluations for run in result.runs))


def _add_calibration_cost(result: Fit, calibration_fit: Fit) -> Fit:
    """Return `result` with the cost of `calibration_fit`, which ran in its follow-up context."""
    seconds = result.calibration.seconds + calibration_fit.seconds - result.seconds
    cost = Cost(seconds, calibration_fit.evaluations - sum(run.evaluations for run in result.runs))
    run_state = replace(result.trail, calibration=cost, seconds=calibration_fit.seconds)
    return replace(result, trail=run_state, seconds=calibration_fit.seconds)


def _extend_time_budget(context: FitContext) -> FitContext:
    """Return `context` with time for one more search, as the first may have used the budget."""
    seconds = context.method.budget.seconds or math.inf
    elapsed_seconds = min(context.run_state.spent, (1 - _EXTRA_TIME_FRACTION) * seconds)
    return context._replace(run_state=replace(context.run_state, spent=elapsed_seconds))


def _has_time_remaining(context: FitContext) -> bool:
    return context.run_state.spent < (context.method.budget.seconds or math.inf)


def _count_as_calibration(context: FitContext, evaluations: int) -> FitContext:
    """Return `context` with its elapsed time and `evaluations` added to the calibration cost."""
    cost = Cost(
        context.run_state.seconds,
        (context.run_state.calibration or Cost()).evaluations + evaluations,
    )
    return context._replace(run_state=replace(context.run_state, calibration=cost))
