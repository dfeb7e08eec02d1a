"""Preparing a method's search of a problem, and converting its outcome to a `Run` per seed."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gajax import backend, runner
from gajax.methods import DEFAULT_METHOD, Method, device_selection
from gajax.methods.evaluate_only import EvaluateOnlySearch
from gajax.objective import Problem
from gajax.objective.nonfinite_diagnostics import explain_nonfinite_losses
from gajax.records import Floats, History, Run
from gajax.search import Budget, Search

_NO_FINITE_LOSS = "failed: no candidate had a finite loss"


def resolve_method(method: Any) -> Method:
    """Validate the argument `method`, and return it, or the default method for None."""
    if not isinstance(method, Method | None):
        raise ValueError(f"method must be a Method instance such as gajax.GA(), not {method!r}.")
    return DEFAULT_METHOD if method is None else method


def prepare_search(problem: Problem, method: Method, budget: Budget | None = None) -> Search:
    """Return the `Search` of `problem` by `method`, under `budget` or else the method's budget."""
    if not len(problem.space):
        search: Search = EvaluateOnlySearch(problem)
    elif problem.analysis.guess is not None and not method.takes_a_guess:
        raise ValueError(
            f"{method} does not accept an initial guess. Remove guess=, or use the default method."
        )
    else:
        search = method.prepare(problem, budget or method.budget)
    search.default_placement = device_selection.place_single_seeds(problem)
    if not search.is_exact:
        problem.prepare_scoring()
    return search


class SearchResult(NamedTuple):
    """The runs of a search that yields no `Fit`: a calibration fit, or a method in `compare`."""

    runs: tuple[Run, ...]
    outcome: runner.SearchOutcome

    def get_best_values(self, problem: Problem) -> Floats | None:
        """Return the free parameter values of the best run, or None if every run failed."""
        finite_runs = [run for run in self.runs if not run.failed]
        return (
            problem.space.to_values(min(finite_runs, key=lambda run: run.loss).params)
            if finite_runs
            else None
        )


def run_from_start(
    problem: Problem, search: Search, seeds: int | range, seed: int = 0, **options: Any
) -> SearchResult:
    """Run `search` for each of `seeds` from its initial state. `options` go to the runner."""
    run_indices = runner.resolve_run_indices(seeds)
    placement = runner.select_placement(search, len(run_indices))
    states = runner.create_initial_states(search, seed, run_indices)
    outcome = runner.run_search(search, states, placement=placement, **options)
    return SearchResult(create_runs(problem, run_indices, outcome, search.is_exact), outcome)


def run_calibration_fit(
    problem: Problem, seed_count: int, budget: Budget | None = None
) -> SearchResult:
    """Run a small fit by the default method, with a result independent of the user's `seeds`."""
    search = prepare_search(problem, DEFAULT_METHOD)
    # Independent of the fit's device too.
    search.default_placement = device_selection.place_single_seeds(problem, backend.get_devices())
    if budget and budget.evaluations:  # Allow at least one step.
        budget = budget._replace(evaluations=max(budget.evaluations, math.ceil(search.step_cost)))
    return run_from_start(problem, search, seed_count, progress=False, budget=budget)


def create_runs(
    problem: Problem, run_indices: Sequence[int], outcome: runner.SearchOutcome, is_exact: bool
) -> tuple[Run, ...]:
    """Return a `Run` for each seed in `outcome` that has evaluated a candidate."""
    started_indices = [
        i for i, state in enumerate(outcome.states) if state.steps or state.evaluations
    ]
    states = [outcome.states[i] for i in started_indices]
    if not states:
        return ()
    values = np.array([state.values for state in states])
    losses, histories = [state.loss for state in states], [state.history for state in states]
    if not is_exact:  # The float64 loss of each solution replaces the search's loss.
        losses = np.where(np.isfinite(losses), problem.score_candidates(values), np.inf).tolist()
        pairs = zip(histories, losses, strict=True)
        histories = [history.defer(partial(_end_history_at, loss)) for history, loss in pairs]
    columns = started_indices, states, problem.space.to_params_list(values), losses, histories
    return tuple(
        Run(
            run_indices[index],
            params,
            loss,
            state.evaluations,
            state.steps,
            _resolve_stop_reason(outcome.reasons[index], loss),
            history if math.isfinite(loss) else History(),
            state.valleys,
        )
        for index, state, params, loss, history in zip(*columns, strict=True)
    )


def require_solution(problem: Problem, runs: tuple[Run, ...]) -> None:
    """Raise ValueError unless at least one of `runs` has a finite loss."""
    if not runs:
        raise ValueError("The search was stopped before its first step. Resume it.")
    if all(run.failed for run in runs):
        if runs[0].stop_reason != _NO_FINITE_LOSS:
            raise ValueError(f"Every run {runs[0].stop_reason}.")
        raise ValueError(explain_nonfinite_losses(problem))


def _resolve_stop_reason(reason: str, loss: float) -> str:
    return reason if math.isfinite(loss) or reason.startswith("failed: ") else _NO_FINITE_LOSS


def _end_history_at(loss: float, history: History) -> History:
    losses = np.maximum(history.losses, loss)
    losses[-1:] = loss
    return history.replace_losses(losses)
