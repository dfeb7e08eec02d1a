"""Sequential restarts for each seed. A step is one stage of a restart, or part of a long stage."""

import math
from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gajax import backend, ga
from gajax.methods import device_selection
from gajax.methods.hybrid.portfolio import programs
from gajax.methods.hybrid.portfolio.strategies import (
    PARENTS,
    POPULATION,
    RestartKind,
    RestartPlanner,
    select_next_kind,
)
from gajax.methods.hybrid.portfolio.termination import PortfolioTermination
from gajax.objective import FunctionProblem
from gajax.records import Floats
from gajax.search import Budget, CancelCallback, Placement, RunState, Search
from gajax.solvers import evolution_strategy, quasi_newton

# A step may use a quarter of all earlier evaluations, within these limits. A function with no
# derivative is seldom compiled, and may be slow.
_MIN_STEP_EVALUATIONS, _MAX_STEP_EVALUATIONS, _MAX_SLOW_STEP_EVALUATIONS = 128, 16_384, 2048


class RestartStage(IntEnum):
    GENETIC = 0
    EVOLUTION_STRATEGY = 1
    LOCAL_SOLVE = 2
    FINITE_DIFFERENCES = 3  # A local solve with finite differences.


class PortfolioState(NamedTuple):
    """A seed's termination counts, and the state of its current restart."""

    evidence: PortfolioTermination
    strategy: evolution_strategy.StrategyState
    descent: quasi_newton.QuasiNewtonState
    made: Any  # int[kinds]: finished restarts. For SHIFTED, since the incumbent last changed.
    spent: Any  # int[kinds]: their evaluations.
    kind: int = RestartKind.INDEPENDENT.value
    stage: int = RestartStage.GENETIC.value
    population: int = 0
    is_independent: bool = True


class StepResult(NamedTuple):
    """The result of one step."""

    memory: PortfolioState
    values: Floats
    loss: float
    evaluations: int
    is_last: bool = False  # Whether the step ends its restart.


class PortfolioSearch(Search):
    """The `Hybrid` search of a scalar function."""

    step_cost = POPULATION

    def __init__(self, problem: FunctionProblem, budget: Budget, target: float | None) -> None:
        if (budget.evaluations or math.inf) < POPULATION:
            raise ValueError(
                f"evaluations={budget.evaluations} is too few: the first step requires "
                f"{POPULATION}."
            )
        self.problem, self.budget = problem, budget
        self.target = -math.inf if target is None else target
        self.planner, self.parameter_count = RestartPlanner(problem.space), len(problem.space)
        self.axes = self.planner.axes
        plan = ga.Plan(genome=self.planner.genome, population=POPULATION, parents=PARENTS)
        self.plan = replace(plan, rank_by_sorting=backend.get_backend_config().rank_by_sorting)
        self.gradient_costs = {
            RestartStage.LOCAL_SOLVE: problem.gradient_cost or 0,
            RestartStage.FINITE_DIFFERENCES: 2 * self.parameter_count,
        }
        self.initial_solver_stage = (
            RestartStage.LOCAL_SOLVE if problem.gradient_cost else RestartStage.FINITE_DIFFERENCES
        )
        initial_state = self.start(np.zeros(2, np.uint32)).memory
        backend.compile_ahead(
            *self._create_solver_call(initial_state, self.initial_solver_stage, 0)
        )

    def place(self, seeds: int) -> Placement:
        return device_selection.place_single_seeds(self.problem)

    def start(self, key: NDArray[np.uint32]) -> RunState:
        origin, counts = self.problem.space.origin, np.zeros(len(RestartKind), np.int64)
        strategy = evolution_strategy.init_state(key, origin, origin, 0)
        iterate = quasi_newton.init_state(origin, math.inf, origin)
        return RunState(
            key,
            origin,
            memory=PortfolioState(PortfolioTermination(origin), strategy, iterate, counts, counts),
        )

    def advance(
        self, states: Sequence[RunState], steps: int, cancelled: CancelCallback
    ) -> list[RunState]:
        next_states = []
        for state in states:
            for _ in range(steps):
                state = self._take_step(state)
                if (
                    state.stop_reason
                    or self._get_remaining_evaluations(state) < self.step_cost
                    or cancelled()
                ):
                    break
            next_states.append(state)
        return next_states

    def disclosures(self, states: Sequence[RunState]) -> list[str]:
        cost = self.gradient_costs[self.initial_solver_stage]
        return [f"a loss with its gradient counts as {cost} evaluations"]

    def _get_remaining_evaluations(self, state: RunState) -> int:
        return (self.budget.evaluations or 2**62) - state.evaluations

    def _take_step(self, state: RunState) -> RunState:
        stage_functions = (
            self._run_genetic_stage,
            self._run_evolution_stage,
            self._run_local_stage,
            self._run_local_stage,
        )
        result = stage_functions[state.memory.stage](state)
        evaluation_counts = result.memory.spent + result.evaluations * (
            np.arange(len(RestartKind)) == result.memory.kind
        )
        state = state.record_step(result.values, result.loss, result.evaluations)
        state = state._replace(memory=result.memory._replace(spent=evaluation_counts))
        if state.loss < self.target:
            return state._replace(stop_reason="target reached")
        return self._finish_restart(state, result) if result.is_last else state

    def _run_genetic_stage(self, state: RunState) -> StepResult:
        portfolio_state: PortfolioState = state.memory
        random = np.random.default_rng([*state.key, state.steps])
        restart_index = int(portfolio_state.made[portfolio_state.kind])
        restart = self.planner.plan_restart(
            RestartKind(portfolio_state.kind),
            restart_index,
            random,
            portfolio_state.evidence.values,
        )
        generations = min(
            restart.ga_run.generations,
            np.int32(min(self._get_remaining_evaluations(state) // POPULATION, 99)),
        )
        ga_run, static = (
            restart.ga_run._replace(generations=generations),
            (self.problem.objective, self.plan),
        )
        values, loss, losses = backend.call_program(
            programs.run_genetic_stage, static, self.problem.data, ga_run
        )
        if portfolio_state.evidence.typical == -math.inf and (losses < math.inf).any():
            median_loss = float(np.median(losses[losses < math.inf]))
            portfolio_state = portfolio_state._replace(
                evidence=portfolio_state.evidence._replace(typical=median_loss)
            )
        point, axis_scales = (
            self.axes.to_points(values[:, None])[:, 0],
            self.planner.compute_axis_scales(values, restart.search_width),
        )
        portfolio_state = portfolio_state._replace(
            population=restart.population, is_independent=restart.is_independent
        )
        result = StepResult(portfolio_state, values, float(loss), int(generations) * POPULATION)
        if portfolio_state.kind == RestartKind.SINGLE and loss >= portfolio_state.evidence.loss:
            return result._replace(
                memory=portfolio_state._replace(is_independent=False), is_last=True
            )
        if not restart.population:
            return self._start_local_solve(result, point, axis_scales)
        key = random.integers(2**32, size=2, dtype=np.uint32)
        strategy = evolution_strategy.init_state(key, point, axis_scales, restart.step_size)
        return result._replace(
            memory=portfolio_state._replace(
                strategy=strategy, stage=RestartStage.EVOLUTION_STRATEGY.value
            )
        )

    def _run_evolution_stage(self, state: RunState) -> StepResult:
        portfolio_state: PortfolioState = state.memory
        generations = (
            self._get_step_budget(state, portfolio_state.population) // portfolio_state.population
        )
        strategy = backend.call_program(
            programs.run_evolution_strategy,
            self.problem.objective,
            *(self.problem.data, self.axes),
            evolution_strategy.compute_hyperparameters(
                self.parameter_count, int(portfolio_state.population)
            ),
            *(
                portfolio_state.strategy,
                np.float64(portfolio_state.evidence.loss),
                np.int32(generations),
            ),
        )
        evaluation_count = int(
            (strategy.generation - portfolio_state.strategy.generation) * portfolio_state.population
        )
        values = self._to_values(strategy.point)
        result = StepResult(
            portfolio_state._replace(strategy=strategy),
            values,
            float(strategy.loss),
            evaluation_count,
        )
        if strategy.is_running and generations:
            return result
        return self._start_local_solve(result, strategy.point, strategy.units)

    def _start_local_solve(
        self, result: StepResult, point: Floats, axis_scales: Floats
    ) -> StepResult:
        iterate = quasi_newton.init_state(
            point, result.loss, axis_scales * ~self.problem.space.is_integer
        )
        portfolio_state = result.memory._replace(
            descent=iterate, stage=self.initial_solver_stage.value
        )
        return result._replace(memory=portfolio_state, is_last=not iterate.is_running)

    def _run_local_stage(self, state: RunState) -> StepResult:
        portfolio_state: PortfolioState = state.memory
        stage = RestartStage(portfolio_state.stage)
        evaluation_budget = self._get_step_budget(
            state, quasi_newton.get_iteration_cost(self.gradient_costs[stage])
        )
        iterate, evaluation_count = backend.call_program(
            *self._create_solver_call(portfolio_state, stage, evaluation_budget)
        )
        if iterate.is_undefined:
            iterate = quasi_newton.init_state(iterate.point, iterate.loss, iterate.units)
            stage = RestartStage.FINITE_DIFFERENCES
        portfolio_state = portfolio_state._replace(descent=iterate, stage=stage.value)
        is_last = not (iterate.is_running and evaluation_count)
        return StepResult(
            portfolio_state,
            self._to_values(iterate.point),
            float(iterate.loss),
            int(evaluation_count),
            is_last,
        )

    def _create_solver_call(
        self, portfolio_state: PortfolioState, stage: RestartStage, evaluation_budget: int
    ) -> tuple[Any, ...]:
        static = (
            self.problem.objective,
            stage == RestartStage.LOCAL_SOLVE,
            self.gradient_costs[stage],
        )
        cutoff_loss = (
            math.inf
            if portfolio_state.evidence.prefers_local_solves
            else portfolio_state.evidence.loss
        )
        solver_arguments = (
            portfolio_state.descent,
            np.float64(cutoff_loss),
            np.int32(evaluation_budget),
        )
        return programs.run_local_solve, static, self.problem.data, self.axes, *solver_arguments

    def _get_step_budget(self, state: RunState, min_evaluations: int) -> int:
        max_evaluations = (
            _MAX_STEP_EVALUATIONS if self.problem.gradient_cost else _MAX_SLOW_STEP_EVALUATIONS
        )
        return min(
            max(
                min(state.evaluations // 4, max_evaluations), _MIN_STEP_EVALUATIONS, min_evaluations
            ),
            self._get_remaining_evaluations(state),
        )

    def _to_values(self, point: Floats) -> Floats:
        return self.axes.to_values(point[:, None])[:, 0]

    def _finish_restart(self, state: RunState, result: StepResult) -> RunState:
        """Record the restart's `result`, then select the next kind or set the stop reason."""
        portfolio_state: PortfolioState = state.memory
        previous_termination, restart_counts = (
            portfolio_state.evidence,
            portfolio_state.made + (np.arange(len(RestartKind)) == portfolio_state.kind),
        )
        distance = self.planner.compute_distance(result.values, previous_termination.values)
        is_independent = bool(portfolio_state.is_independent)
        termination = previous_termination.record_restart(
            result.values, result.loss, distance, is_independent, state.evaluations
        )
        if termination.found_after != previous_termination.found_after:
            restart_counts[RestartKind.SHIFTED] = 0
            # A successful kind gets more evaluations.
            if portfolio_state.kind in (RestartKind.RESAMPLED, RestartKind.SINGLE):
                cost_divisors = 1 + (np.arange(len(RestartKind)) == portfolio_state.kind)
                portfolio_state = portfolio_state._replace(
                    spent=portfolio_state.spent // cost_divisors
                )
        kind = (
            RestartKind.INDEPENDENT
            if termination.prefers_local_solves
            else select_next_kind(portfolio_state.spent)
        )
        if termination.loss < math.inf and restart_counts[RestartKind.SHIFTED] < 2 * len(
            self.planner.shiftable_indices
        ):
            kind = RestartKind.SHIFTED
        portfolio_state = portfolio_state._replace(
            evidence=termination,
            made=restart_counts,
            kind=kind.value,
            stage=RestartStage.GENETIC.value,
        )
        reason = None
        if kind != RestartKind.SHIFTED and not (self.budget.evaluations or self.budget.seconds):
            reason = termination.get_stop_reason(
                state.evaluations, restart_counts[RestartKind.WIDE]
            )
        return state._replace(memory=portfolio_state, stop_reason=reason)
