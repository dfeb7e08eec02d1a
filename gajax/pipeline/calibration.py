"""Calibration fits that choose an ODE's integrator and a loss's scale, and the integrator check."""

import time
from dataclasses import replace

import numpy as np

from gajax.objective import FitProblem, Problem, Setup
from gajax.objective.integrator_check import (
    format_integrator_warnings,
    refine_integrator,
    select_initial_integrator,
)
from gajax.objective.symmetries import Symmetries
from gajax.pipeline.context import FitContext, create_interrupt
from gajax.records import Cost, Floats, Run
from gajax.runs import SearchResult, require_solution, run_calibration_fit
from gajax.search import Budget

_CALIBRATED_OPTIONS = ("steps", "stiff", "loss_scale")
_INTEGRATOR_SEEDS, _SCALE_SEEDS = 2, 4
# An approximate solution reveals the time scales, and the final solution is verified again.
_INTEGRATOR_ITERATIONS = 6
_TIME_FRACTION = 0.25  # Of the remaining time budget, for each calibration fit.


def get_automatic_options(setup: Setup) -> tuple[str, ...]:
    """Return the names of the options that are unset in `setup`, which gajax may choose."""
    names = (*_CALIBRATED_OPTIONS, "start_time", "loss", "noise_order", "row_step")
    return tuple(name for name in names if getattr(setup, name) is None)


class Calibration:
    """Runs the calibration fits of one fit within its `budget`, and accumulates their cost."""

    def __init__(self, budget: Budget) -> None:
        self.budget, self.start_time = budget, time.perf_counter()
        self.evaluations, self.search_seconds = 0, 0.0
        # The last with a finite loss.
        self.latest_fit: tuple[FitProblem, tuple[Run, ...]] | None = None

    @property
    def cost(self) -> Cost:
        return Cost(time.perf_counter() - self.start_time, self.evaluations)

    def resolve_options(self, problem: FitProblem) -> FitProblem:
        """Return `problem` with its integrator and loss scale chosen, where they were unset."""
        factor, setup = problem.likelihood.tuning_constant, problem.setup
        if not factor or setup.loss_scale is not None:
            return self._calibrate_integrator(problem)
        mae_problem = self._calibrate_integrator(problem.replace_options(loss="mae"))
        search_result = self._run_fit(mae_problem, _SCALE_SEEDS)
        require_solution(mae_problem, search_result.runs)
        scales = factor * _estimate_noise_stds(
            mae_problem, search_result.get_best_values(mae_problem)
        )
        scales_by_output = dict(zip(mae_problem.system.outputs, scales.tolist(), strict=True))
        return mae_problem.replace_options(loss=setup.loss, loss_scale=scales_by_output)

    def _calibrate_integrator(self, problem: FitProblem) -> FitProblem:
        """Refine an ODE's integrator until it is accurate at the solution of a calibration fit."""
        if not problem.system.is_continuous or problem.setup.steps is not None:
            return problem
        may_switch = problem.setup.stiff is None
        refined_problem: FitProblem | None = select_initial_integrator(problem)
        while refined_problem is not None:
            problem = refined_problem
            if problem.integrator and problem.integrator.is_adaptive:
                break  # An adaptive integrator controls its error, and the solution is verified.
            values = self._run_fit(
                problem, _INTEGRATOR_SEEDS, _INTEGRATOR_ITERATIONS
            ).get_best_values(problem)
            refined_problem, _ = refine_integrator(problem, values, may_switch)
        return problem

    def _run_fit(
        self, problem: FitProblem, seed_count: int, max_iterations: int | None = None
    ) -> SearchResult:
        seconds = self.budget.seconds and _TIME_FRACTION * max(
            self.budget.seconds - self.search_seconds, 1e-3
        )
        search_result = run_calibration_fit(
            problem, seed_count, Budget(max_iterations, self.budget.evaluations, seconds)
        )
        self.evaluations += sum(run.evaluations for run in search_result.runs)
        self.search_seconds += search_result.outcome.search_seconds
        if search_result.get_best_values(problem) is not None:
            self.latest_fit = problem, search_result.runs
        if search_result.outcome.interrupted:
            raise KeyboardInterrupt
        return search_result


def calibrate_options(context: FitContext) -> FitContext:
    """Return `context` with its automatic options resolved, unless it is already calibrated.

    On Ctrl-C, raise `Interrupted` with the solution of the last calibration fit, if there is one.
    """
    problem, run_state = context.problem, context.run_state
    if run_state.calibration is not None:
        return context
    if not isinstance(problem, FitProblem):
        return context._replace(run_state=replace(run_state, calibration=Cost()))
    # A file saved during an interrupted calibration holds provisional values, so reset them.
    if provisional_options := [
        name
        for name in _CALIBRATED_OPTIONS
        if name in run_state.job.automatic and problem.options[name] is not None
    ]:
        problem = problem.replace_options(**dict.fromkeys(provisional_options))
    calibration = Calibration(context.method.budget)
    try:
        calibrated_problem = calibration.resolve_options(problem)
    except KeyboardInterrupt:
        if calibration.latest_fit is None:
            raise
        raise create_interrupt(
            *_rescore_calibration_runs(context, *calibration.latest_fit)
        ) from None
    if calibrated_problem is context.problem:
        return context._replace(run_state=replace(run_state, calibration=Cost()))
    cost, context = calibration.cost, context.restart_runs(calibrated_problem)
    changes = {"calibration": cost, "spent": calibration.search_seconds, "seconds": cost.seconds}
    return context._replace(run_state=replace(context.run_state, **changes))  # type: ignore[arg-type]


def _rescore_calibration_runs(
    context: FitContext, calibration_problem: FitProblem, runs: tuple[Run, ...]
) -> tuple[FitContext, tuple[Run, ...]]:
    """Return a context and the `runs` of a calibration fit, scored by the loss of `context`."""
    problem = calibration_problem.replace_options(loss=context.problem.options["loss"])
    losses = problem.score_candidates(
        np.array([problem.space.to_values(run.params) for run in runs])
    )
    pairs = zip(runs, losses.tolist(), strict=True)
    return context.restart_runs(problem), tuple(
        replace(run, loss=loss, stop_reason="interrupted") for run, loss in pairs
    )


def _estimate_noise_stds(problem: FitProblem, values: Floats | None) -> Floats:
    """Return each output's noise standard deviation, from the median residual at `values`.

    `values` is the solution of a least-absolute fit.
    """
    assert values is not None
    dataset = problem.dataset
    residuals = np.abs(
        dataset.join_experiments(problem.predict_experiments(values)) - dataset.measured
    )
    noise_stds = []
    for magnitudes, weights, measured in zip(
        residuals.T, dataset.weights.T, dataset.measured.T, strict=True
    ):
        # A zero that is predicted exactly, as below a threshold, is uninformative about the noise.
        magnitudes = np.sort(magnitudes[(weights > 0) & ((magnitudes > 0) | (measured != 0))])
        # A least-absolute fit interpolates as many samples as it has parameters.
        magnitudes = magnitudes[min(len(values), len(magnitudes) // 2) :]
        noise_stds.append(1.4826 * np.median(magnitudes) if magnitudes.size else 0.0)
    return np.maximum(noise_stds, 1e-9 * dataset.statistics.units)


def verify_integrator(
    problem: Problem, runs: tuple[Run, ...], automatic_options: tuple[str, ...]
) -> tuple[FitProblem | None, list[str]]:
    """Check the integration error at the best of `runs`.

    Return the problem with a more accurate integrator, if one is needed and "steps" is in
    `automatic_options`, or else None; and the warnings that apply to the current integrator.
    """
    if not isinstance(problem, FitProblem) or not problem.system.is_continuous:
        return None, []
    require_solution(problem, runs)
    best_run = Symmetries(problem).select_run(runs)
    values = problem.space.to_values(best_run.params)
    refined_problem, excess = refine_integrator(
        problem, values, "stiff" in automatic_options, is_final=True
    )
    return refined_problem if "steps" in automatic_options else None, format_integrator_warnings(
        problem, excess
    )
