"""One case of a comparison: the runs of every method on one problem, with ranks and successes."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from gajax.backend.compile_clock import COMPILE_CLOCK
from gajax.inference import loss_tolerances
from gajax.inference.method_statistics import rank_with_ties
from gajax.inference.scores import compute_accuracy
from gajax.methods import Method
from gajax.objective import FitProblem, FunctionProblem, Problem
from gajax.objective.likelihoods import CrossEntropy
from gajax.objective.model_analysis import Tolerances
from gajax.pipeline.calibration import verify_integrator
from gajax.records import Description, Floats, Run
from gajax.runs import prepare_search, run_from_start
from gajax.search import Budget, RunState

_SUCCESS_TOLERANCE = 0.1  # By default a run succeeds within this fraction of the best loss.
_TIE_TOLERANCE = 1e-6  # Losses within this relative difference count as the same optimum.
_WARM_UP_SECONDS = 0.01

SuccessCriterion = float | Callable[[Run], bool] | None


class MethodRuns(NamedTuple):
    """The runs of one method on one problem, with their costs and held-out scores."""

    runs: tuple[Run, ...]
    holdout_losses: Floats | None
    accuracies: Floats | None
    seconds: float
    compile_seconds: float
    states: Sequence[RunState]
    get_notes: Callable[[Sequence[RunState]], list[str]]

    def get_losses(self, is_held_out: bool) -> Any:
        return self.holdout_losses if is_held_out else np.array([run.loss for run in self.runs])


class ComparisonCase(NamedTuple):
    """The runs of all methods on one problem, by method name."""

    description: Description
    tolerances: Tolerances
    entries: dict[str, MethodRuns]
    warnings: list[str]

    @property
    def runs(self) -> list[Run]:
        return [run for entry in self.entries.values() for run in entry.runs]

    def rank_losses(self, is_held_out: bool) -> dict[str, Floats]:
        """Return the ranks of each method's losses among all runs. Tied losses get equal ranks."""
        losses_by_method, tolerances = (
            [entry.get_losses(is_held_out) for entry in self.entries.values()],
            self.tolerances,
        )
        losses = np.concatenate(losses_by_method)
        margins: Any
        if self.description.outputs:
            margins = (
                _TIE_TOLERANCE * np.vectorize(tolerances.get_magnitude)(losses)
                + tolerances.negligible
            )
        else:
            margins = loss_tolerances.compute_tie_margin(self.runs)
        split_indices = np.cumsum([len(method_losses) for method_losses in losses_by_method])[:-1]
        return dict(
            zip(self.entries, np.split(rank_with_ties(losses, margins), split_indices), strict=True)
        )

    def evaluate_successes(
        self, success: SuccessCriterion, is_held_out: bool
    ) -> tuple[str, dict[str, Any]]:
        """Return a description of the criterion `success`, and a bool[runs] for each method."""
        criterion_text, entries = (
            describe_success_criterion(success, self.description),
            self.entries.items(),
        )
        if callable(success):
            return criterion_text, {
                name: np.array([not run.failed and bool(success(run)) for run in entry.runs])
                for name, entry in entries
            }
        losses, threshold = (
            {name: entry.get_losses(is_held_out) for name, entry in entries},
            success,
        )
        if threshold is None:
            min_loss, tolerances = (
                min(method_losses.min() for method_losses in losses.values()),
                self.tolerances,
            )
            threshold = min_loss + max(
                _SUCCESS_TOLERANCE * tolerances.get_magnitude(min_loss), tolerances.negligible
            )
            if not self.description.outputs:
                threshold = min_loss + loss_tolerances.compute_success_margin(self.runs)
            criterion_text = (
                f"{criterion_text}, so at most {threshold:.7g}"
                if threshold < math.inf
                else "a finite loss"
            )
        return criterion_text, {
            name: (method_losses <= threshold) & (method_losses < math.inf)
            for name, method_losses in losses.items()
        }


def describe_success_criterion(success: SuccessCriterion, description: Description) -> str:
    """Return the criterion `success` as text for the summary."""
    if callable(success):
        return f"{getattr(success, '__name__', 'the given test')}(run)"
    if success is not None:
        return f"a loss of at most {success:.7g}"
    if description.outputs:
        return f"a loss within {_SUCCESS_TOLERANCE:.0%} of the best run's, or an exact fit"
    return (
        f"the best run's loss, to {loss_tolerances.SUCCESS_TOLERANCE:g} of the way down to it "
        "from a first guess"
    )


def run_comparison_case(
    problem: Problem,
    automatic_options: tuple[str, ...],
    methods: Mapping[str, Method],
    *run_arguments: Any,
) -> ComparisonCase:
    """Run all `methods` on `problem`, and repeat if the best solution needs a finer integrator.

    `run_arguments` are passed on to `_run_method`.
    """
    while True:
        with (
            problem.configure_callbacks() if isinstance(problem, FunctionProblem) else nullcontext()
        ):
            entries = {
                name: _run_method(problem, method, *run_arguments)
                for name, method in methods.items()
            }
        comparison_case = ComparisonCase(
            problem.description, problem.tolerances, entries, list(problem.warnings)
        )
        finite_runs = tuple(run for run in comparison_case.runs if not run.failed)
        refined_problem, integrator_warnings = (
            verify_integrator(problem, finite_runs, automatic_options)
            if finite_runs
            else (None, [])
        )
        if refined_problem is None:
            return comparison_case._replace(warnings=comparison_case.warnings + integrator_warnings)
        problem = refined_problem


def _run_method(
    problem: Problem, method: Method, budget: Budget, seeds: int | range, seed: int, progress: Any
) -> MethodRuns:
    initial_compile_time = COMPILE_CLOCK.seconds
    search = prepare_search(problem, method, budget)
    # Under a time budget, a warm-up run keeps compilation out of the timed run.
    warm_up_passes = [(Budget(seconds=_WARM_UP_SECONDS), False)] if budget.seconds else []
    for pass_budget, pass_progress in [*warm_up_passes, (budget, progress)]:
        start_time = time.perf_counter() - COMPILE_CLOCK.seconds
        runs, outcome = run_from_start(
            problem, search, seeds, seed, progress=pass_progress, budget=pass_budget
        )
        if outcome.interrupted:
            raise KeyboardInterrupt
    seconds = time.perf_counter() - COMPILE_CLOCK.seconds - start_time
    compile_seconds = COMPILE_CLOCK.seconds - initial_compile_time
    has_failed = [run.failed for run in runs]
    values = np.array(
        [state.values for state in outcome.states if state.steps or state.evaluations]
    )
    holdout_losses, accuracies = (
        problem.compute_holdout_losses(values),
        _compute_accuracies(problem, values),
    )
    return MethodRuns(
        runs,
        None if holdout_losses is None else np.where(has_failed, np.inf, holdout_losses),
        None if accuracies is None else np.where(has_failed, 0, accuracies),
        *(seconds, compile_seconds, outcome.states, search.disclosures),
    )


def _compute_accuracies(problem: Problem, values: Floats) -> Floats | None:
    if not isinstance(problem, FitProblem) or not isinstance(problem.likelihood, CrossEntropy):
        return None
    data = problem.held_out if problem.dataset.held_out_count else problem.data
    is_scored, classes = data.weights.any(axis=1), problem.dataset.measured
    tables = (problem.predict_outputs(run_values, data) for run_values in values)
    return np.array([compute_accuracy(table[is_scored], classes[is_scored]) for table in tables])
