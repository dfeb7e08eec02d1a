"""The multistart search of one data set, with a group for each seed."""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gajax import backend
from gajax.backend.batched import assign_groups
from gajax.methods.hybrid.alternatives import update_alternatives
from gajax.multistart.config import SEARCH_WIDTHS, SearchConfig, get_cycle_option
from gajax.multistart.continuation import Schedule
from gajax.multistart.engine import Engine, Groups, HostOperations
from gajax.multistart.periodogram import Periodogram
from gajax.multistart.proposers import improve_incumbents
from gajax.multistart.random_sampler import draw_starts
from gajax.multistart.step import Incumbents, SearchState, step_search, update_incumbents
from gajax.multistart.termination import (
    StoppingRule,
    TerminationState,
    find_met_rules,
    get_tie_margins,
    record_incumbents,
)
from gajax.objective import FitProblem
from gajax.objective.preference import get_loss_magnitude
from gajax.records import Floats
from gajax.search import Budget, CancelCallback, Placement, RunState, Search
from gajax.solvers.levenberg_marquardt import Solutions

_GENERATION_COUNT = 2  # For each restart. More generations cost more and solved no more problems.
_INDEPENDENT_STARTS = 4  # After the first cycle, the other starts keep part of the incumbent.
_MAX_ITERATIONS = 400  # Ends a run whose loss keeps falling slowly.
_MAX_SEEDS_PER_BLOCK = 32
# The keys of `RunState.memory`, as saved in files, in the order of the fields.
_TERMINATION_KEYS = "rounds", "last_gain", "milestone", "attempts", "sightings", "ties"
_MEMORY_KEYS = "horizon", "leader.values", "leader.loss", *_TERMINATION_KEYS


def create_stopping_rules(config: SearchConfig, schedule_count: int) -> list[StoppingRule]:
    """Return the rules. Weaker evidence requires a longer stall, which runs every schedule."""
    common_phrase, suffix = "restarts reached the same", "and none a lower one"
    max_stall = (
        20 if config.continuation.uses_stiff_solver else 50
    )  # A stiff iteration may take seconds.
    rules = [
        StoppingRule(f"most {common_phrase} minimum", 1, min_hit_fraction=0.5),
        StoppingRule(
            f"several {common_phrase} minimum, {suffix}", 2 + schedule_count, 1, min_hits=4
        ),
        StoppingRule(f"several {common_phrase} loss, {suffix}", 8 + schedule_count, 1, min_ties=4),
        StoppingRule(
            "many more restarts reached no lower loss", 12 + 4 * schedule_count, 2, max_stall
        ),
    ]
    if config.problem.analysis.is_network:  # No two restarts end at the same weights.
        rules.insert(
            1, StoppingRule("more restarts reached no much lower loss", 2 + schedule_count)
        )
    return rules


class HybridSearch(Search):
    """`Hybrid`, prepared for one problem. A block's seeds take each iteration together."""

    step_name = "iteration"

    def __init__(self, problem: FitProblem, budget: Budget, target: float | None) -> None:
        self.problem, self.budget = problem, budget
        self.target = -math.inf if target is None else target
        config = self.config = SearchConfig(problem)
        self.engine, self.continuation = Engine(config), config.continuation
        self.step_cost = config.generation_cost + 4 * config.step_cost
        if (budget.evaluations or math.inf) < self.step_cost:
            raise ValueError(
                f"evaluations={budget.evaluations} is too few: one iteration requires "
                f"{self.step_cost}."
            )
        self._get_schedules = cache(self.continuation.create_schedules)
        self._get_rules = cache(partial(create_stopping_rules, config))
        self._first_horizon = (
            self.continuation.choose_horizon() if config.searched_indices else problem.max_row_count
        )
        self._linear_result: RunState | None = None
        self._is_compiled = False
        self.engine.compile_solver(self.engine.create_groups())
        self._get_periodogram = None
        if config.symmetries.periodic_terms.find_tunable_terms():
            periodogram = Periodogram(problem, config.symmetries.periodic_terms, problem.data)
            periodogram.compile_ahead()
            self._get_periodogram = lambda _: periodogram

    def place(self, seeds: int) -> Placement:
        if self.engine.is_expensive:  # Single seeds balance the cores better.
            return self.default_placement
        block = min(-(-seeds // len(self.default_placement.devices)), _MAX_SEEDS_PER_BLOCK)
        return self.default_placement._replace(block=block)

    def start(self, key: NDArray[np.uint32]) -> RunState:
        values = self.config.get_constants().defaults[:, 0]
        return RunState(key, values, memory=_create_initial_state(self._first_horizon, values))

    def disclosures(self, states: Sequence[RunState]) -> list[str]:
        return ["a Jacobian counts as one evaluation for each parameter"]

    def advance(
        self, states: Sequence[RunState], steps: int, cancelled: CancelCallback
    ) -> list[RunState]:
        def is_cancelled() -> bool:
            if not self._is_compiled:  # The first call of `cancelled` starts a time budget.
                self.engine.compile_solver(self.engine.create_groups(), wait=True)
                self._is_compiled = True
            return cancelled()

        with backend.pin_jax_config(), np.errstate(all="ignore"):
            if not self.config.searched_indices:  # Nothing is random, so all seeds have one result.
                result = self._linear_result or self._advance_runs(states[:1], bool)[0]
                self._linear_result = result
                return [result._replace(key=state.key) for state in states]
            results = list(states)
            # Seeds diverge from their block's schedule only if their horizon is widened.
            phases = [(x.steps, x.memory["horizon"], x.memory["rounds"]) for x in states]
            for phase in dict.fromkeys(phases):
                indices = [index for index, run_phase in enumerate(phases) if run_phase == phase]
                advanced_states = self._advance_runs(
                    [states[index] for index in indices], is_cancelled
                )
                for index, state in zip(indices, advanced_states, strict=True):
                    results[index] = state
            return results

    def _advance_runs(
        self, runs: Sequence[RunState], is_cancelled: CancelCallback
    ) -> list[RunState]:
        """Take one iteration of runs that have the same step count, horizon and schedule."""
        runs = [run if run.steps else self.start(run.key) for run in runs]
        limits = [(self.budget.evaluations or math.inf) - run.evaluations for run in runs]
        groups = self.engine.create_groups(limits, is_cancelled, self.target)
        groups = groups._replace(solution_log=None if self.problem.analysis.is_network else [])
        horizons, *columns = (
            np.array([x.memory[key] for x in runs], float).T for key in _MEMORY_KEYS
        )
        state = SearchState(Incumbents(*columns[:2]), TerminationState(*columns[2:]))
        horizon, keys = int(horizons[0]), [run.key for run in runs]
        schedules = self._get_schedules(horizon)
        cycle, index = divmod(int(state.termination.iteration_count[0]), len(schedules))

        guess = self.problem.analysis.guess
        if guess is not None and self.config.searched_indices and not runs[0].steps:
            # This step does not count toward termination, so the search is as wide as without a
            # guess.
            values = np.where(np.isnan(guess[:, None]), state.incumbents.values, guess[:, None])
            guess_state = state._replace(incumbents=state.incumbents._replace(values=values))
            shortest_schedule, is_given = min(schedules, key=len), ~np.isnan(guess)
            operators = self._create_operators(
                groups, keys, 0, 0, shortest_schedule, guess_state, is_given
            )
            state = state._replace(incumbents=self._take_step(operators, guess_state)[0].incumbents)
        operators = self._create_operators(
            groups, keys, runs[0].steps, cycle, schedules[index], state
        )
        state, solutions = self._take_step(operators, state)

        previous = Incumbents(
            np.array([x.values for x in runs]).T, np.array([x.loss for x in runs])
        )
        best_incumbents = self._get_best_on_all_rows(groups, horizon, previous, state, solutions)
        is_met = find_met_rules(state.termination, rules := self._get_rules(len(schedules)))
        reasons = [rules[column.argmax()].reason if column.any() else None for column in is_met.T]
        return self._create_run_states(runs, groups, horizon, state, best_incumbents, reasons)

    def _take_step(
        self, operators: HostOperations, state: SearchState
    ) -> tuple[SearchState, Solutions]:
        """Apply `step_search`, and then the proposers."""
        groups, stage = operators.groups, operators.schedule[-1]
        (incumbents, termination), solutions = step_search(operators, groups.constants, state)
        arguments = groups, stage, state.incumbents, incumbents, solutions, self._get_periodogram
        improved_incumbents = improve_incumbents(self.engine, *arguments)
        if (improved_incumbents.losses != incumbents.losses).any():
            termination = record_incumbents(
                termination, groups.constants.tolerances, improved_incumbents.losses
            )
        return SearchState(improved_incumbents, termination), solutions

    def _create_operators(
        self,
        groups: Groups,
        keys: list[Any],
        iteration: int,
        cycle: int,
        schedule: Schedule,
        state: SearchState,
        is_given: Any = None,
    ) -> HostOperations:
        """Create an iteration's operators. `is_given` marks the values taken from the incumbent."""
        config, engine, losses = self.config, self.engine, state.incumbents.losses
        start_indices, width = (
            np.arange(config.start_count)[:, None],
            get_cycle_option(SEARCH_WIDTHS, cycle),
        )
        is_independent = (start_indices < _INDEPENDENT_STARTS) | (losses == np.inf) | (not cycle)

        if not config.searched_indices:
            full_stage, is_used = self.continuation.full_stage, start_indices == 0
            surrogates = [full_stage._replace(surrogate=0)] * bool(
                self.continuation.surrogate_weights
            )
            schedule = *surrogates, full_stage
            return HostOperations(
                engine, groups, schedule, lambda x: np.where(is_used, x[:, None], np.nan), is_used
            )

        def draw_random_starts(values: Floats) -> Floats:
            generators = [np.random.default_rng([*key, iteration]) for key in keys]
            columns = zip(generators, values.T, is_independent.T, strict=True)
            starts = np.stack(
                [draw_starts(config, x, width, *arguments) for x, *arguments in columns], -1
            )
            if is_given is None:
                return starts
            return np.where(is_given[:, None, None], values[:, None], starts)

        if self.continuation.uses_stiff_solver:
            return HostOperations(engine, groups, schedule, draw_random_starts, is_independent)

        # Sampling takes at most half of a budget, in fewer generations and then in fewer starts.
        affordable_generations = np.floor(
            groups.get_remaining_evaluations() / (2 * config.generation_cost)
        )
        start_counts = np.clip(affordable_generations, 1, config.start_count)
        generations = np.clip(affordable_generations / start_counts, 1, _GENERATION_COUNT)
        generations, is_used = generations.astype(np.int64), start_indices < start_counts
        # One gene for all experiments' copies of a parameter makes a far smaller search.
        restarts = config.plan_restarts(
            keys, iteration, generations, is_independent, cycle % 2 == 0, is_given
        )

        def sample_starts(values: Floats) -> Floats:
            groups.spend_evaluations(
                start_counts.astype(np.int64) * generations * config.generation_cost
            )
            starts = engine.sample_starts(groups, schedule[0], restarts, width, values)
            return np.where(is_used, starts, np.nan)

        return HostOperations(engine, groups, schedule, sample_starts, is_independent & is_used)

    def _get_best_on_all_rows(
        self,
        groups: Groups,
        horizon: int,
        previous: Incumbents,
        state: SearchState,
        solutions: Solutions,
    ) -> Incumbents:
        """Return each run's best solution of the original problem, given its `previous` one.

        That is the incumbent, unless it is a window's, or a run of an older file has a better one.
        """
        (incumbents, termination), (tolerances, preference) = state, groups.constants[:2]
        keeps_previous = np.full(len(previous.losses), horizon < self.problem.max_row_count)
        margins = get_tie_margins(tolerances, incumbents.losses)
        if (is_lower := previous.losses < incumbents.losses - margins).any():
            previous_penalized_losses, penalized_losses = (
                preference.penalize_losses(values[:, None], losses[None], tolerances)[0]
                for values, losses in (previous, incumbents)
            )
            keeps_previous |= is_lower & (previous_penalized_losses < penalized_losses - margins)
        if not keeps_previous.any():
            return incumbents
        best_incumbents = Incumbents(
            *map(partial(np.where, keeps_previous), previous, incumbents, strict=True)
        )
        has_improved = termination.last_improvement_iteration == termination.iteration_count
        if not (group_indices := np.flatnonzero(keeps_previous & has_improved)).size:
            return best_incumbents
        # The new incumbent, and the solutions that it beat, are continued to all rows.
        starts, groups = solutions.values[..., group_indices], groups.select_subset(group_indices)
        best_start_indices = solutions.losses[:, group_indices].argmin(axis=0)
        starts[:, best_start_indices, np.arange(len(group_indices))] = incumbents.values[
            :, group_indices
        ]
        schedule, previous_penalized_losses = (
            self.continuation.create_extension(horizon),
            best_incumbents.select_subset(group_indices),
        )
        solutions = self.engine.solve_schedule(
            groups, schedule, starts, previous_penalized_losses.losses
        )
        penalized_losses = update_incumbents(
            groups.constants,
            previous_penalized_losses,
            solutions,
            self.config.find_integration_artifacts,
        )
        arguments = (
            groups,
            schedule[-1],
            previous_penalized_losses,
            penalized_losses,
            solutions,
            self._get_periodogram,
        )
        assign_groups(best_incumbents, group_indices, improve_incumbents(self.engine, *arguments))
        return best_incumbents

    def _create_run_states(
        self,
        runs: Sequence[RunState],
        groups: Groups,
        horizon: int,
        state: SearchState,
        best_incumbents: Incumbents,
        reasons: list[str | None],
    ) -> list[RunState]:
        tolerances, window_losses = groups.constants.tolerances, state.incumbents.losses
        margins = get_tie_margins(tolerances, window_losses).tolist()
        alternatives = [run.valleys for run in runs]
        if groups.solution_log:
            alternatives = update_alternatives(alternatives, groups, best_incumbents)
        is_misleading = np.zeros(
            len(runs), bool
        )  # Whether the loss on all rows is twice what the window predicts.
        if horizon < self.problem.max_row_count:
            expected = window_losses / self.continuation.get_row_fraction(horizon)
            is_misleading = ~(
                best_incumbents.losses <= expected + get_loss_magnitude(tolerances, expected)
            )

        results, counts = [], np.array([window_losses, *state.termination]).T.tolist()
        for index, (run, loss) in enumerate(
            zip(runs, best_incumbents.losses.tolist(), strict=True)
        ):
            values, reason = best_incumbents.values[:, index].copy(), reasons[index]
            next_run = run.record_step(values, loss, int(groups.budget.spent[index]))
            if loss > next_run.loss + margins[index]:  # A lower frequency has replaced its alias.
                history = next_run.history.replace_losses(np.maximum(next_run.history.losses, loss))
                next_run = next_run._replace(loss=loss, history=history)
            next_run = next_run._replace(values=values, valleys=alternatives[index])
            if groups.budget.was_cancelled:
                results.append(run if run.steps else next_run._replace(steps=0))
                continue
            incumbent = state.incumbents.values[:, index].copy()
            method_state = dict(
                zip(_MEMORY_KEYS, [horizon, incumbent, *counts[index]], strict=True)
            )
            if reason and is_misleading[index]:
                method_state, reason = (
                    _create_initial_state(self.continuation.round_horizon(4 * horizon), values),
                    None,
                )
            results.append(
                next_run._replace(
                    memory=method_state, stop_reason=self._get_stop_reason(next_run, reason)
                )
            )
        return results

    def _get_stop_reason(self, run: RunState, met_rule: str | None) -> str | None:
        if run.loss < self.target:
            return "target reached"
        if run.loss <= self.problem.tolerances.exact:
            return "exact fit"
        if not self.config.searched_indices:
            return "the model is linear in its parameters"
        if self.budget.seconds or self.budget.evaluations:
            return None
        return "iteration limit reached" if run.steps >= _MAX_ITERATIONS else met_rule


def _create_initial_state(horizon: int, values: Floats) -> dict[str, Any]:
    counts = np.ravel(TerminationState.create_initial(1)).tolist()
    return dict(zip(_MEMORY_KEYS, [horizon, values, math.inf, *counts], strict=True))
