"""The search of a problem's centered form, with solutions in the equation's parameters."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from gajax.methods.hybrid.search import HybridSearch
from gajax.objective import FitProblem
from gajax.objective.reparameterization import Reparameterization
from gajax.records import Floats
from gajax.search import Budget, CancelCallback, Placement, RunState, Search

# For one experiment. Step time is cubic in it, and is seconds at this limit.
_MAX_PARAMETERS = 1000
# Under a budget, a centered solution that violates a bound is abandoned after this many iterations.
_MAX_CENTERED_ITERATIONS = 8


class Point(NamedTuple):
    """Free parameter values and their loss."""

    values: Floats
    loss: float


def create_search(problem: FitProblem, budget: Budget, target: float | None) -> Search:
    """Create the default method's search for `problem`, on its centered form if it has one."""
    parameter_count = len((problem.space.layout.by_experiment or [problem.space.free])[0])
    if parameter_count > _MAX_PARAMETERS:
        raise ValueError(
            f"The default method fits at most {_MAX_PARAMETERS} parameters to an experiment, and "
            f"this model has {parameter_count:,}. Use method=gajax.Gradient(...), or fix some "
            "parameters."
        )
    centering = Reparameterization(problem)
    return (
        CenteredSearch(centering, budget, target)
        if centering
        else HybridSearch(problem, budget, target)
    )


class _CenteredState(NamedTuple):
    rounds: Any
    best: Point  # In centered coordinates.
    # The centered solution violated a bound or overflowed, so the original problem is searched.
    has_given_up: bool = False


class CenteredSearch(Search):
    """The `Hybrid` search of an equation in a variable with a large offset from zero."""

    step_name = HybridSearch.step_name

    def __init__(self, centering: Reparameterization, budget: Budget, target: float | None) -> None:
        self.centering, self.budget, self.target = centering, budget, target
        self.search = HybridSearch(cast(FitProblem, centering.problem), budget, target)
        self.step_cost = self.search.step_cost
        centering.original_problem.prepare_scoring()

    @cached_property
    def original_search(self) -> HybridSearch:
        """The fallback search, on the original uncentered problem."""
        return HybridSearch(
            cast(FitProblem, self.centering.original_problem), self.budget, self.target
        )

    def place(self, seeds: int) -> Placement:
        self.search.default_placement = self.default_placement
        return self.search.place(seeds)

    def start(self, key: NDArray[np.uint32]) -> RunState:
        state = self.search.start(key)
        centered_state = _CenteredState(state.memory, Point(state.values, math.inf))
        return state._replace(
            values=self.centering.original_problem.space.origin, memory=centered_state
        )

    def restore_state(self, state: RunState) -> RunState:
        if state.memory.best.loss <= state.loss:
            return state
        best_point = Point(self.centering.from_original(state.values), state.loss)
        return state._replace(memory=state.memory._replace(best=best_point))

    def disclosures(self, states: Sequence[RunState]) -> list[str]:
        return self.search.disclosures(states)

    def advance(
        self, states: Sequence[RunState], steps: int, cancelled: CancelCallback
    ) -> list[RunState]:
        next_states = list(states)
        if fallback_indices := [i for i, state in enumerate(states) if state.memory.has_given_up]:
            inner_states = [
                states[i]._replace(memory=states[i].memory.rounds) for i in fallback_indices
            ]
            for i, state in zip(
                fallback_indices,
                self.original_search.advance(inner_states, steps, cancelled),
                strict=True,
            ):
                next_states[i] = state._replace(
                    memory=states[i].memory._replace(rounds=state.memory)
                )
        if centered_indices := [i for i in range(len(states)) if i not in fallback_indices]:
            inner_states = [self._to_centered_state(states[i]) for i in centered_indices]
            for i, state in zip(
                centered_indices, self.search.advance(inner_states, steps, cancelled), strict=True
            ):
                next_states[i] = self._to_original_state(state, states[i])
        return next_states

    def _to_centered_state(self, state: RunState) -> RunState:
        (values, loss), local_minima = (
            state.memory.best,
            _transform_minima(state.valleys, self.centering.from_original),
        )
        return state._replace(
            values=values, loss=loss, memory=state.memory.rounds, valleys=local_minima
        )

    def _to_original_state(self, centered_state: RunState, previous_state: RunState) -> RunState:
        original_problem, method_state = (
            self.centering.original_problem,
            _CenteredState(
                centered_state.memory, Point(centered_state.values, centered_state.loss)
            ),
        )
        values, local_minima = (
            self.centering.to_original(centered_state.values),
            _transform_minima(centered_state.valleys, self.centering.to_original),
        )
        is_unrepresentable = ~np.isfinite(values) | (
            (np.abs(values) < 1e-305) & (np.abs(centered_state.values) > 1e-200)
        )
        is_unrepresentable &= self.centering.is_transformed
        feasible_values = original_problem.space.project_values(
            np.where(is_unrepresentable, 1, values)
        )
        is_unchanged = previous_state.loss == centered_state.loss and np.array_equal(
            feasible_values, previous_state.values
        )
        loss = (
            previous_state.loss
            if is_unchanged
            else float(original_problem.score_candidates(feasible_values[None])[0])
        )
        if centered_state.loss == math.inf or (
            (feasible_values == values).all() and loss < math.inf
        ):
            return centered_state._replace(
                values=feasible_values, memory=method_state, valleys=local_minima
            )

        state = previous_state.record_step(
            feasible_values, loss, centered_state.evaluations - previous_state.evaluations
        )
        state = state._replace(
            steps=centered_state.steps, memory=method_state, valleys=local_minima
        )
        has_budget = self.budget.seconds or self.budget.evaluations
        if not (
            centered_state.stop_reason
            or (has_budget and centered_state.steps >= _MAX_CENTERED_ITERATIONS)
        ):
            return state
        local_minima = None
        if (
            is_unrepresentable.any() or (feasible_values == values).all()
        ):  # The diagnostics report this solution.
            is_masked = (
                is_unrepresentable if is_unrepresentable.any() else self.centering.is_transformed
            )
            local_minima = np.append(np.where(is_masked, np.nan, values), centered_state.loss)[None]
        method_state = method_state._replace(
            rounds=self.original_search.start(state.key).memory, has_given_up=True
        )
        return state._replace(memory=method_state, valleys=local_minima)


def _transform_minima(local_minima: Floats | None, transform: Any) -> Floats | None:
    if local_minima is None:
        return None
    rows = np.array([[*transform(row[:-1]), row[-1]] for row in local_minima]).reshape(
        local_minima.shape
    )
    return np.asarray(rows[np.isfinite(rows).all(axis=1)])
