"""The host driver: it runs the step's operators as compiled programs, on the unfinished groups."""

import math
import time
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gajax.backend.batched import BatchedFunction, BlockLayout, Packed, pack_groups, select_groups
from gajax.multistart.config import COARSE_LIMITS, LONG_LIMITS, LONG_ROW_COUNT, SearchConfig
from gajax.multistart.continuation import Schedule, Stage
from gajax.multistart.genetic_sampler import Restarts, init_sampler
from gajax.multistart.programs import BatchStage, sample_block, solve_block
from gajax.multistart.step import GroupConstants, get_preliminary_criteria
from gajax.objective.preference import get_loss_magnitude
from gajax.objective.simulation import Samples
from gajax.records import Floats
from gajax.search import CancelCallback, ChunkSizer
from gajax.solvers.levenberg_marquardt import Solutions, StoppingCriteria, init_solver

_CALL_SECONDS = 0.25  # Longer work is split, so that Ctrl-C and a time budget take effect.
# A block of data sets waits for its slowest. So the unfinished ones are repacked after this many
# solver steps, and then after twice as many each time.
_FIRST_STEP_COUNT, _MAX_STEP_COUNT = 6, 96
# On a stiff ODE's coarse stage, a start has more steps in which to show its rate of progress.
_COARSE_LOOKAHEAD, _COARSE_MIN_ITERATIONS = 120.0, 8.0
_MAX_GROUPS_PER_CALL, _MAX_STATE_SIZE = 4, 2**13  # Where groups share their data.


class EvaluationBudget:
    """The evaluations that each group has spent, and may spend."""

    def __init__(self, limits: Floats, is_cancelled: CancelCallback = bool) -> None:
        self.limits, self.spent = limits, np.zeros(len(limits), np.int64)
        self.is_limited = bool(np.isfinite(limits).any())
        self._is_cancelled, self.was_cancelled = is_cancelled, False

    def poll_cancellation(self) -> bool:
        """Return whether the work must end at once. The callback may raise instead."""
        self.was_cancelled = self.was_cancelled or self._is_cancelled()
        return self.was_cancelled


class Groups(NamedTuple):
    """The groups that a call works on."""

    indices: Any  # Into `budget`, `datasets` and the rows that `get_knots` gives.
    constants: GroupConstants  # Of these groups only.
    budget: EvaluationBudget
    datasets: Packed | None = None  # A `BatchData`, unless all groups share the problem's data.
    # For a search width: the distinct knots (quantiles from which genes select values), and each
    # data set's row of them.
    get_knots: Callable[[float], tuple[Packed, Any]] | None = None
    # If it is a list, it collects (indices, solutions) of each solve of the original problem.
    solution_log: list[tuple[Any, Solutions]] | None = None

    def select_subset(self, positions: Any) -> Groups:
        """Return the groups at `positions`, which index `self.indices`."""
        constants = select_groups(self.constants, positions) if self.datasets else self.constants
        return self._replace(indices=self.indices[positions], constants=constants)

    def get_remaining_evaluations(self) -> Floats:
        return (self.budget.limits - self.budget.spent)[self.indices]

    def spend_evaluations(self, evaluations: Any) -> None:
        self.budget.spent[self.indices] += evaluations

    def get_batches(self, positions: Any) -> dict[str, tuple[Packed, Any]]:
        """Return the data argument of a `BatchedFunction`, if the groups have their own."""
        return {"datasets": (self.datasets, self.indices[positions])} if self.datasets else {}


class Engine:
    """The compiled programs of one `SearchConfig`. Any thread may use it.

    Args:
        layout: For groups that are data sets. Others take one block each.
        get_stage_data: Returns the data that all such groups share at a stage.
    """

    def __init__(
        self,
        config: SearchConfig,
        layout: BlockLayout | None = None,
        get_stage_data: Callable[[Stage], tuple[Samples, BatchStage | None]] | None = None,
    ) -> None:
        self.config, problem = config, config.problem
        parameter_count, start_count = len(problem.space), config.start_count
        self.get_stage_data = cache(
            get_stage_data or (lambda stage: (config.continuation.create_samples(stage), None))
        )
        solver_state = init_solver(config.solver, np.full((parameter_count, start_count), np.nan))
        self._solver_state = _pack_one_group(solver_state)
        self.is_free = np.repeat(~problem.space.is_integer[:, None], start_count, axis=1)
        # Whether one step of a program may outlast the overhead of a call many times.
        self.is_expensive = (
            problem.system.is_continuous or problem.data.table.size * parameter_count > 1e5
        )
        capacity = min(_MAX_GROUPS_PER_CALL, _MAX_STATE_SIZE // self._solver_state.rows.size)
        self.layout = layout or BlockLayout(1, 1 if self.is_expensive else max(capacity, 1))
        self._solver_chunk_sizer = ChunkSizer(_CALL_SECONDS, 1 if self.is_expensive else 128)
        self._sampler_chunk_sizer = ChunkSizer(_CALL_SECONDS, 1 if self.is_expensive else 128)
        self._functions: dict[Hashable, BatchedFunction] = {}

    def create_groups(
        self,
        limits: Any = (math.inf,),
        is_cancelled: CancelCallback = bool,
        target: float = -math.inf,
    ) -> Groups:
        """Return a group on the problem's data for each of `limits`, its evaluation budget."""
        budget = EvaluationBudget(np.array(limits, float), is_cancelled)
        return Groups(np.arange(len(limits)), self.config.get_constants(target), budget)

    def sample_starts(
        self,
        groups: Groups,
        stage: Stage,
        restarts: Restarts,
        search_width: float,
        incumbent_values: Floats,
    ) -> Floats:
        """Run the genetic sampler, and return float[parameters, starts, groups]."""
        config, group_count = self.config, len(groups.indices)
        sampler, positions = config.get_sampler(stage), np.arange(group_count)
        state = _repeat_rows(self._get_sampler_state(), group_count)
        values = pack_groups((incumbent_values, groups.constants.defaults), group_count)
        shared_args: dict[str, Any] = {}
        batches = groups.get_batches(positions) | {"values": (values, positions)}
        if groups.get_knots:
            knots, rows = groups.get_knots(search_width)
            shared_args["restarts"], batches["knots"] = restarts, (knots, rows[groups.indices])
        else:
            batches["restarts"] = pack_groups(restarts, group_count), positions
        function = self._get_function(sample_block, sampler, stage, search_width)
        first_step, last_step = 0, int(restarts.step_count.max())
        while first_step < last_step and not (first_step and groups.budget.poll_cancellation()):
            end_step = (
                last_step
                if groups.datasets
                else min(first_step + self._sampler_chunk_sizer.units, last_step)
            )
            shared_args["step_range"], start_time = (
                (np.uint32(first_step), np.uint32(end_step)),
                time.monotonic(),
            )
            state = function(
                shared_args, batches | {"state": (state, positions)}, _get_cancellation_hook(groups)
            )
            self._sampler_chunk_sizer.record_call(
                end_step - first_step, time.monotonic() - start_time
            )
            first_step = end_step
        return state.get_views().values

    def solve_schedule(
        self, groups: Groups, schedule: Schedule, starts: Floats, cutoff_losses: Floats
    ) -> Solutions:
        """Solve each stage from the last one's solutions, which are returned in canonical form.

        On the last stage, starts that are unlikely to beat their group's cutoff are abandoned.
        """
        config, (*stages, last_stage) = self.config, schedule
        for stage in stages:
            criteria = get_preliminary_criteria(
                groups.constants.criteria,
                config.preliminary_iterations,
                stage.surrogate is not None,
            )
            if stage.is_coarse and stage._replace(is_coarse=False) == last_stage:
                criteria = criteria._replace(
                    max_iterations=np.float64(COARSE_LIMITS.max_iterations),
                    tolerance=np.float64(COARSE_LIMITS.tolerance),
                    cutoff_loss=cutoff_losses,
                    lookahead=np.float64(_COARSE_LOOKAHEAD),
                    min_iterations=np.float64(_COARSE_MIN_ITERATIONS),
                )
            if not groups.budget.was_cancelled:
                criteria = self._limit_to_budget(groups, criteria, len(schedule) * starts.shape[1])
                starts = self.solve_stage(groups, stage, starts, criteria).values

        criteria = self._get_final_criteria(groups.constants, last_stage, cutoff_losses)
        if groups.budget.is_limited:  # With too little for all starts, the first gets it all.
            counts = np.count_nonzero(~np.isnan(starts[0]), axis=0)
            is_budget_low = groups.get_remaining_evaluations() < 4 * config.step_cost * counts
            starts = np.where(
                is_budget_low & (np.arange(starts.shape[1]) > 0)[:, None], np.nan, starts
            )
            counts = np.where(is_budget_low, 1, np.maximum(counts, 1))
            criteria = self._limit_to_budget(groups, criteria, counts)
        solutions = self.solve_stage(groups, last_stage, starts, criteria)
        values = config.symmetries.canonicalize_values(
            solutions.values, groups.constants.preference
        )
        solutions = solutions._replace(values=values)
        if groups.solution_log is not None and last_stage == config.continuation.full_stage:
            groups.solution_log.append((groups.indices, solutions))
        return solutions

    def _get_final_criteria(
        self, constants: GroupConstants, stage: Stage, cutoff_losses: Floats
    ) -> StoppingCriteria:
        config, criteria, tolerances = self.config, constants.criteria, constants.tolerances
        if config.continuation.uses_stiff_solver:  # Converging to a mere tie would be expensive.
            magnitudes = get_loss_magnitude(tolerances, cutoff_losses)
            cutoff_losses = cutoff_losses - tolerances.relative_loss_tolerance * magnitudes
        if stage != config.continuation.full_stage:  # `target_loss` applies only to `full_stage`.
            criteria = criteria._replace(target_loss=config.get_constants().criteria.target_loss)
        if stage.row_count > LONG_ROW_COUNT and not config.is_batch:
            criteria = config.apply_limits(criteria, LONG_LIMITS)
        return criteria._replace(cutoff_loss=cutoff_losses)

    def _limit_to_budget(
        self, groups: Groups, criteria: StoppingCriteria, solve_counts: Any
    ) -> StoppingCriteria:
        if not groups.budget.is_limited:
            return criteria
        max_iterations = groups.get_remaining_evaluations() // (
            self.config.step_cost * solve_counts
        )
        return criteria._replace(max_iterations=np.minimum(criteria.max_iterations, max_iterations))

    def solve_stage(
        self,
        groups: Groups,
        stage: Stage,
        starts: Floats,
        criteria: StoppingCriteria,
        is_free: Any = None,
        samples: Samples | None = None,
    ) -> Solutions:
        """Run the local solver from float[parameters, starts, groups]. It skips a start with NaN.

        Args:
            is_free: bool[parameters, starts]. By default, all but the integers are.
            samples: The data to fit. By default, those of `stage`.
        """
        group_count, solver = starts.shape[-1], self.config.get_solver(stage)
        state = _repeat_rows(self._solver_state, group_count)
        views, packed_criteria = state.get_views(), pack_groups(criteria, group_count)
        views.values[:] = views.trial[:] = starts
        views.is_active[:] = ~np.isnan(starts).any(axis=0) & (criteria.max_iterations >= 1)
        function = self._get_function(solve_block, solver, stage, samples=samples)
        shared_args = {"is_free": self.is_free if is_free is None else is_free}
        pending_indices, step_count = np.flatnonzero(views.is_active.any(axis=0)), _FIRST_STEP_COUNT
        while pending_indices.size:
            if not groups.datasets:
                step_count = 1 if groups.budget.was_cancelled else self._solver_chunk_sizer.units
            elif pending_indices.size <= self.layout.block_size:
                step_count = _MAX_STEP_COUNT
            shared_args["step_count"], start_time = (
                np.int32(min(step_count, 10**6)),
                time.monotonic(),
            )
            batches = groups.get_batches(pending_indices)
            batches |= {
                "criteria": (packed_criteria, pending_indices),
                "state": (state, pending_indices),
            }
            state.rows[pending_indices] = function(
                shared_args, batches, _get_cancellation_hook(groups)
            ).rows
            pending_indices = pending_indices[views.is_active[:, pending_indices].any(axis=0)]
            if not pending_indices.size or groups.budget.poll_cancellation():
                break
            self._solver_chunk_sizer.record_call(step_count, time.monotonic() - start_time)
            step_count = min(2 * step_count, _MAX_STEP_COUNT)
        groups.spend_evaluations(
            views.iterations.sum(axis=0).astype(np.int64) * self.config.step_cost
        )
        return views.solutions

    def compile_solver(self, groups: Groups, wait: bool = False) -> None:
        """Compile the solver of the original problem, on another core unless `wait` is set."""
        stage, first_index = self.config.continuation.full_stage, np.zeros(1, np.intp)
        function = self._get_function(solve_block, self.config.solver, stage)
        criteria = pack_groups(select_groups(groups.constants.criteria, first_index), 1)
        batches = groups.get_batches(first_index)
        batches |= {"criteria": (criteria, first_index), "state": (self._solver_state, first_index)}
        shared_args = {"is_free": self.is_free, "step_count": np.int32(0)}
        (function if wait else function.compile_ahead)(shared_args, batches)

    def _get_sampler_state(self) -> Packed:
        config = self.config
        sampler = config.get_sampler(config.continuation.full_stage)
        state = init_sampler(sampler, len(config.problem.space), config.start_count, np)
        return _pack_one_group(state)

    def _get_function(
        self,
        function: Callable[..., Any],
        static: Hashable,
        stage: Stage,
        search_width: float | None = None,
        samples: Samples | None = None,
    ) -> BatchedFunction:
        """Return a program with its constants bound, which is cached unless it has `samples`."""
        if samples is None and (cached_function := self._functions.get((stage, search_width))):
            return cached_function
        config, (stage_samples, batch_stage) = self.config, self.get_stage_data(stage)
        constants: dict[str, Any] = {"samples": samples or stage_samples, "stage": batch_stage}
        if search_width is None:
            constants |= {"bounds": config.bounds, "weight_decay": config.weight_decay}
        else:
            constants |= config.get_sampler_constants(search_width)
        batched_function = BatchedFunction(function, static, self.layout, constants)
        if samples is None:
            self._functions[stage, search_width] = batched_function
        return batched_function


def _get_cancellation_hook(groups: Groups) -> Callable[[], Any]:
    """Return the callback between calls. For a chunk of data sets, it cancels by raising."""
    return groups.budget.poll_cancellation if groups.datasets else bool


def _pack_one_group(state: Any) -> Packed:
    return pack_groups(type(state)(*(array[..., None] for array in state)), 1)


def _repeat_rows(packed_batch: Packed, repeat_count: int) -> Packed:
    return Packed(packed_batch.rows.repeat(repeat_count, axis=0), packed_batch.packing)


class HostOperations(NamedTuple):
    """The `StepOperations` of one iteration."""

    engine: Engine
    groups: Groups
    schedule: Schedule
    sample_starts: Callable[[Floats], Floats]
    is_independent: Any

    @property
    def find_integration_artifacts(self) -> Callable[[Any], Any] | None:
        return self.engine.config.find_integration_artifacts

    def solve_starts(self, starts: Floats, cutoff_losses: Floats) -> Solutions:
        return self.engine.solve_schedule(self.groups, self.schedule, starts, cutoff_losses)
