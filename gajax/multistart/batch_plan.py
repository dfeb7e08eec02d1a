"""The schedule of a search of many data sets, which is independent of their values."""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gajax.backend.batched import BlockLayout
from gajax.equations.expression import Call, find_names, walk_tree
from gajax.equations.functions import OPERATIONS
from gajax.models.symbolic import SymbolicSystem
from gajax.models.system import System
from gajax.multistart.config import SEARCH_WIDTHS, SearchConfig, get_cycle_option
from gajax.multistart.continuation import BATCH_HORIZON, Schedule, Stage
from gajax.multistart.genetic_sampler import Restarts
from gajax.multistart.programs import BatchStage
from gajax.multistart.termination import StoppingRule
from gajax.objective import FitProblem
from gajax.objective.model_analysis import ModelAnalysis
from gajax.objective.simulation import Samples

_BLOCK_SIZE = 32  # Enough to hide the latency of a loop. Short data sets leave cache for more.
_NUMBERS_PER_CALL = 2**18  # Of data and derivatives. A call is then long, yet Ctrl-C is prompt.
_MAX_THREADS_PER_CALL = 2**15


class Phase(NamedTuple):
    """The stopping thresholds and restart lengths of one search phase."""

    first_iteration: int  # No two phases have the same draws.
    min_ties: int  # This many restarts at the best loss end the search,
    max_stall_cycles: int  # and so do this many cycles through the schedules with no improvement.
    generation_counts: tuple[int, ...]


FIRST_PHASE = Phase(0, 2, 6, (1, 2))  # For every data set.
# For one with an unidentifiable parameter or an active bound, where false minima are common.
CONFIRMING_PHASE = Phase(2**19, 1, 3, (2,))
SECOND_PHASE = Phase(2**20, 4, 24, (2, 4))  # For a data set whose residuals fail the checks.
# A kink gives wide false minima, which short restarts all reach. So such a model gets long ones.
_PIECEWISE_PHASE = Phase(0, 16, 32, (8, 16))


class Iteration(NamedTuple):
    """The settings that all data sets share in one iteration."""

    schedule: Schedule
    restarts: Restarts
    search_width: float
    is_independent: Any  # bool[1, 1]


class BatchPlan:
    """The search for one model and loss."""

    def __init__(self, problem: FitProblem, key: Any, effort: int) -> None:
        self.problem, self.key, self.effort, space = problem, key, effort, problem.space
        model_analysis: Any = problem.analysis
        # Whether measured feedback makes a parameter linear depends on a data set's missing values.
        problem.analysis = ModelAnalysis(
            model_analysis.observer, problem.dataset, space, False, problem.setup.guess
        )
        config = self.config = SearchConfig(problem, is_batch=True)
        full_stage = config.continuation.full_stage
        self.schedules = [
            (*dict.fromkeys(stage for stage in schedule if stage != full_stage), full_stage)
            for schedule in config.continuation.create_schedules(BATCH_HORIZON)
        ]
        # `BatchData` holds the remaining fields.
        self.samples = problem.data._replace(
            table=None,
            weights=None,
            row_ranges=np.array([[problem.system.lead_rows, 0, 0]], np.int32),
            loss_scale=None,
            resolution=None,
            censoring=None,
        )
        is_position = np.array(
            [bool(x.value_range or x.is_phase) for x in config.symmetries.parameter_scales]
        )
        self._prefers_positive = ~is_position & (space.lower < 0) & (space.upper >= -space.lower)
        self._is_piecewise = _is_piecewise(problem.system)
        self.get_iteration = cache(self._plan_iteration)

    def get_stage_data(self, stage: Stage) -> tuple[Samples, BatchStage | None]:
        """Return the data that all data sets share at `stage`."""
        continuation = self.config.continuation
        samples = (
            self.samples._replace(observer_gain=np.zeros(()))
            if continuation.has_observer
            else self.samples
        )
        if max(map(len, self.schedules)) == 1:
            return samples, None
        fraction, is_surrogate = stage.row_count / BATCH_HORIZON, stage.surrogate is not None
        numbers = fraction, continuation.min_rows, stage.observer_gain, stage.smoothing
        return samples, BatchStage._make([*map(np.float64, numbers), np.bool_(is_surrogate)])

    def _resolve_phase(self, phase: Phase) -> Phase:
        if self._is_piecewise and phase is not CONFIRMING_PHASE:
            return _PIECEWISE_PHASE._replace(first_iteration=phase.first_iteration)
        return phase

    def create_stopping_rules(self, phase: Phase) -> list[StoppingRule]:
        phase = self._resolve_phase(phase)
        min_ties = (phase.min_ties + self.config.continuation.is_periodic) * self.effort
        min_stall = phase.max_stall_cycles * len(self.schedules) * self.effort
        return [StoppingRule("ties", 0, min_ties=min_ties), StoppingRule("stall", min_stall)]

    def _plan_iteration(self, phase: Phase, index: int) -> Iteration:
        config, guess, phase = self.config, self.problem.analysis.guess, self._resolve_phase(phase)
        iteration_number, (cycle, schedule_index) = (
            phase.first_iteration + index,
            divmod(index, len(self.schedules)),
        )
        # Odd cycles keep part of the incumbent, except for the first phase's confirming one.
        is_local = (
            cycle % 2 and (cycle > 1 or phase.first_iteration) and len(config.searched_indices) > 1
        )
        is_independent = np.array([[not is_local]])
        is_given = ~np.isnan(guess) if guess is not None and not iteration_number else None
        generation_count = get_cycle_option(phase.generation_counts, cycle)
        restarts = config.plan_restarts(
            [self.key], iteration_number, generation_count, is_independent, is_given=is_given
        )
        restarts = restarts._replace(
            is_positive=self._prefers_positive[:, None] & (iteration_number == 0)
        )
        width = get_cycle_option(SEARCH_WIDTHS, cycle)
        return Iteration(
            self.schedules[schedule_index], restarts, width, is_independent & (is_given is None)
        )


def _is_piecewise(system: System) -> bool:
    """Return whether an equation has a kink or a jump, as `abs`, `max` and comparisons give."""
    lines = system.equation.lines if isinstance(system, SymbolicSystem) else ()
    calls = (
        node for line in lines for node in walk_tree(line.expression) if isinstance(node, Call)
    )
    return any(
        call.operation in ("abs", "min", "max", "clip")
        or OPERATIONS[call.operation].is_discontinuous
        for call in calls
        if call.operation in OPERATIONS
        and any(use.name not in system.inputs for use in find_names(call))
    )


def _count_datasets_per_call(problem: FitProblem, row_count: int) -> int:
    element_count = row_count * (len(problem.space) + 1) * len(problem.system.outputs)
    element_count *= 16 if problem.system.is_continuous else 1
    return 1 << int(math.log2(max(_NUMBERS_PER_CALL / element_count, 8)))


def choose_layout(problem: FitProblem, row_count: int) -> BlockLayout:
    """Return the CPU block layout for data sets of `row_count` rows."""
    capacity = min(_count_datasets_per_call(problem, row_count), 1024)
    return BlockLayout(min(_BLOCK_SIZE * (2 if row_count <= 32 else 1), capacity), capacity)


def count_threads(problem: FitProblem, row_count: int) -> int:
    """Return the number of data sets of `row_count` rows in one GPU launch."""
    return min(128 * _count_datasets_per_call(problem, row_count), _MAX_THREADS_PER_CALL)
