"""Builds the problem and the `Fit` for one data set of a `fit_each` result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gajax import runner
from gajax.data.collection import Collection
from gajax.inference.batched.solutions import BatchSolutions
from gajax.methods import Method
from gajax.objective import FitProblem, Problem, Setup
from gajax.records import Cost
from gajax.result.fit import Fit
from gajax.runs import prepare_search, run_from_start
from gajax.search import Budget, CancelCallback, RunState, Search
from gajax.storage.fit_spec import FitSpec
from gajax.storage.run_state import SearchCheckpoint, describe_platform


def create_problem(
    setup: Setup, collection: Collection, solutions: BatchSolutions, index: int
) -> FitProblem:
    """Return the problem of data set `index`, with its calibrated options and solution as guess."""
    problem = FitProblem(setup, [collection.get_table(index)])
    if not np.isfinite([solutions.losses[index], *solutions.values[:, index]]).all():
        return problem
    guess = dict(zip(problem.space.keys, solutions.values[:, index].tolist(), strict=True))
    resolved_options: dict[str, Any] = {"guess": guess}
    if problem.likelihood.has_scale:
        scales = solutions.loss_scale[:, index].tolist()
        resolved_options["loss_scale"] = dict(zip(problem.system.outputs, scales, strict=True))
    if problem.integrator:
        resolved_options |= {
            "steps": int(solutions.steps[index]),
            "stiff": bool(solutions.is_stiff[index]),
        }
    return problem.replace_options(**resolved_options)


def create_fit(problem: FitProblem, seed: int) -> Fit:
    """Return a `Fit` at the problem's guess, with all of the diagnostics of `fit`."""
    search = prepare_search(problem, method := OneOfMany())
    runs, outcome = run_from_start(problem, search, 1, seed, progress=False)
    checkpoint = SearchCheckpoint(
        FitSpec.from_problem(problem, method, seed, ()), (0,), calibration=Cost()
    )
    checkpoint = checkpoint.record_progress(
        outcome.states, 0, 0, describe_platform(runner.select_placement(search, 1))
    )
    return Fit.from_runs(problem, method, checkpoint, runs, False)


@dataclass(frozen=True)
class OneOfMany(Method):
    """A placeholder method for the search that `fit_each` has already run."""

    takes_a_guess = True

    def __str__(self) -> str:
        return "fit_each"

    def prepare(self, problem: Problem, budget: Budget) -> Search:
        return _PrecomputedSearch(problem)


class _PrecomputedSearch(Search):
    step_name = "evaluation"

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def start(self, key: Any) -> RunState:
        assert self.problem.analysis.guess is not None
        return RunState(key, self.problem.analysis.guess)

    def advance(
        self, states: Sequence[RunState], steps: int, cancelled: CancelCallback
    ) -> list[RunState]:
        (state,) = states
        loss = float(self.problem.score_candidates(state.values[None])[0])
        return [state.record_step(state.values, loss, 1)._replace(stop_reason="found by fit_each")]
