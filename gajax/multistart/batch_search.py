"""The multistart search of a chunk, with a group for each data set."""

import itertools
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from gajax.backend.batched import (
    BatchedFunction,
    assign_groups,
    pack_groups,
    select_groups,
)
from gajax.equations.dimensional_analysis import compute_median_spacing
from gajax.multistart.accelerator import Accelerator, Program
from gajax.multistart.batch_plan import (
    FIRST_PHASE,
    SECOND_PHASE,
    BatchPlan,
    Iteration,
    Phase,
    choose_layout,
    count_threads,
)
from gajax.multistart.engine import Engine, EvaluationBudget, Groups, HostOperations
from gajax.multistart.periodogram import Periodogram
from gajax.multistart.programs import solve_to_convergence
from gajax.multistart.proposers import improve_incumbents, propose_integer_neighbors
from gajax.multistart.sampling_grids import SamplingGrids
from gajax.multistart.step import GroupConstants, Incumbents, SearchState, step_search
from gajax.multistart.termination import TerminationState, find_met_rules
from gajax.objective.batch_data import BatchData
from gajax.objective.model_analysis import Tolerances
from gajax.objective.reparameterization import evaluate_variable
from gajax.objective.simulation import Samples, Simulation
from gajax.records import Floats, ParameterScale
from gajax.solvers.levenberg_marquardt import Solutions, StoppingCriteria

_MAX_SOLVER_ITERATIONS = 400
# Loss differences in squared standard errors: the minimum that justifies a solver step, and the
# maximum that is a tie. They are loose while minima are compared, and tight for the final solution.
_SEARCH_TOLERANCES, _FINAL_TOLERANCES = (3e-3, 1e-2), (1e-10, 1e-4)
_DISTINCT_MINIMA = 3e-2  # The minimum loss difference between distinct minima.
_MAX_SAMPLED_LENGTH = 64  # In sample intervals. A longer series gets a periodogram.
# A GPU takes the iterations that nearly all data sets need. The choice must not depend on how many
# are left, or one's rounding would depend on the others.
_ACCELERATED_ITERATIONS = 6


class BatchSearch:
    """A chunk's data sets under one plan. Methods take the indices of those to work on.

    Args:
        check_program: Checks solutions. It takes `datasets`, `knots` and `parameters`.
        hints: For each parameter, with fields that are arrays over the data sets.
        tolerances: With such arrays as `origin`, `unit` and `exact`.
        device: The accelerator, "interpreter" for its emulator, or None.
    """

    def __init__(
        self,
        plan: BatchPlan,
        check_program: Program,
        datasets: BatchData,
        hints: list[ParameterScale],
        tolerances: Tolerances,
        check_cancelled: Callable[[], bool],
        device: Any,
    ) -> None:
        self.plan, self.config, self.datasets, config = plan, plan.config, datasets, plan.config
        dataset_count = len(datasets.row_count)
        layout = choose_layout(plan.problem, len(datasets.table))
        self.engine, self._accelerator = Engine(config, layout, plan.get_stage_data), None
        if device:
            self._accelerator = Accelerator(
                plan, device, count_threads(plan.problem, len(datasets.table))
            )
        self._grids = SamplingGrids(
            plan.problem.space, config.searched_indices, hints, dataset_count
        )
        scales = [
            np.nan if parameter_scale.scale is None else parameter_scale.scale
            for parameter_scale in hints
        ]
        self._scales = np.array([np.broadcast_to(scale, dataset_count) for scale in scales])
        preference = config.symmetries.create_preference(hints, datasets.sample_count)
        self._groups = Groups(
            np.arange(dataset_count),
            GroupConstants(tolerances, preference, None, config.get_defaults(preference.scales)),  # type: ignore[arg-type]
            EvaluationBudget(np.full(dataset_count, np.inf), check_cancelled),
            pack_groups(datasets, dataset_count),
            self._grids.get_knots,
        )
        self._check_program = function, static, constants = check_program
        self._check = BatchedFunction(function, static, layout, constants)

    def get_groups(self, indices: Any, is_final: bool = False) -> Groups:
        """Return these data sets, with the tolerances of the search or of the final solution."""
        groups, sample_counts = (
            self._groups.select_subset(indices),
            self.datasets.sample_count[indices],
        )
        step_tolerance, tie_tolerance = _FINAL_TOLERANCES if is_final else _SEARCH_TOLERANCES
        tolerances = groups.constants.tolerances
        rounding = np.fmax(tolerances.exact - tolerances.origin, 0)
        arguments = _MAX_SOLVER_ITERATIONS, step_tolerance / sample_counts, tolerances.exact, np.inf
        criteria = StoppingCriteria(
            *map(np.float64, (*arguments, tolerances.origin, tolerances.unit))
        )
        tolerances = tolerances._replace(
            exact=tolerances.exact + 1e4 * rounding,
            relative_loss_tolerance=_DISTINCT_MINIMA / sample_counts,
            min_relative_reduction=_DISTINCT_MINIMA / sample_counts,
            tie=tie_tolerance / sample_counts,
        )
        constants = groups.constants._replace(tolerances=tolerances, criteria=criteria)
        return groups._replace(constants=constants)

    def run_phase(
        self, indices: Any, phase: Phase, incumbents: Incumbents
    ) -> tuple[Incumbents, Any]:
        """Iterate until every data set meets a stopping rule. Also return its iteration count."""
        groups, plan = self.get_groups(indices), self.plan
        self._check.compile_ahead(
            {}, self._get_check_batches(indices[:1], incumbents.values[:, :1])
        )
        self.engine.compile_solver(groups)
        if not self.config.searched_indices:
            starts = np.broadcast_to(groups.constants.defaults, incumbents.values.shape)[:, None]
            solutions = self.engine.solve_schedule(
                groups, plan.schedules[0], starts, incumbents.losses
            )
            return Incumbents(solutions.values[:, 0], solutions.losses[0]), np.ones(len(indices))

        positions, rules = np.arange(len(indices)), plan.create_stopping_rules(phase)
        result, iteration_counts = incumbents.select_subset(positions), np.zeros(len(indices))
        termination = TerminationState.create_initial(len(indices))._replace(
            last_improvement_loss=incumbents.losses
        )
        state = SearchState(incumbents, termination)
        for iteration_index in itertools.count():
            is_accelerated = phase is FIRST_PHASE and iteration_index < _ACCELERATED_ITERATIONS
            iteration = plan.get_iteration(phase, iteration_index)
            if is_accelerated and self._accelerator:
                state = self._accelerator.run_step(iteration, groups, state, self._step_on_host)
            else:
                state = self._step_on_host(iteration, groups, state)
            is_finished = find_met_rules(state.termination, rules).any(axis=0)
            is_finished |= state.incumbents.losses <= groups.constants.criteria.target_loss
            finished_indices, active_indices = (
                np.flatnonzero(is_finished),
                np.flatnonzero(~is_finished),
            )
            assign_groups(
                result,
                positions[finished_indices],
                state.incumbents.select_subset(finished_indices),
            )
            iteration_counts[positions[finished_indices]] = iteration_index + 1
            if not active_indices.size:
                break
            if finished_indices.size:
                state, groups = (
                    select_groups(state, active_indices),
                    groups.select_subset(active_indices),
                )
                positions = positions[active_indices]
        return result, iteration_counts

    def _step_on_host(
        self, iteration: Iteration, groups: Groups, state: SearchState
    ) -> SearchState:
        schedule, restarts, search_width, is_independent = iteration
        sample = partial(self.engine.sample_starts, groups, schedule[0], restarts, search_width)
        operators = HostOperations(self.engine, groups, schedule, sample, is_independent)
        return step_search(operators, groups.constants, state)[0]

    def finalize_solutions(
        self, indices: Any, values: Floats, phase: Phase
    ) -> tuple[Incumbents, Any]:
        """Solve tightly from `values`, and apply the proposers. Also return which converged."""
        groups, stage = self.get_groups(indices, is_final=True), self.config.continuation.full_stage
        previous = Incumbents(values, np.full(len(indices), np.inf))
        solutions = self._solve_to_final_tolerance(groups, values, phase)
        incumbents = Incumbents(solutions.values[:, 0], solutions.losses[0])
        get_periodogram = None
        if self.config.symmetries.periodic_terms.find_tunable_terms():
            is_needed = (phase is SECOND_PHASE) | self._has_many_frequencies
            if is_needed[indices].any():
                get_periodogram = lambda i: self._create_periodogram(i) if is_needed[i] else None  # noqa: E731
        arguments = previous, incumbents, solutions, get_periodogram
        incumbents = improve_incumbents(self.engine, groups, stage, *arguments)
        return incumbents, solutions.iterations[0] < _MAX_SOLVER_ITERATIONS

    def _solve_to_final_tolerance(self, groups: Groups, values: Floats, phase: Phase) -> Solutions:
        config, criteria, group_count = self.config, groups.constants.criteria, len(groups.indices)

        def solve_on_host(positions: Any) -> Solutions:
            subset, stage = groups.select_subset(positions), config.continuation.full_stage
            return self.engine.solve_stage(
                subset, stage, values[:, None, positions], subset.constants.criteria
            )

        positions = np.arange(group_count)
        if self._accelerator and phase is FIRST_PHASE:
            samples = self.plan.get_stage_data(config.continuation.full_stage)[0]
            constants = {
                "samples": samples,
                "bounds": config.bounds,
                "is_free": self.engine.is_free,
            }
            batches = groups.get_batches(positions)
            batches["starts"] = pack_groups((values, criteria), group_count), positions
            program = solve_to_convergence, config.solver, constants
            solutions: Solutions = self._accelerator.run_program(
                program, {}, batches, groups, solve_on_host, lambda x: x.losses
            )
        else:
            solutions = solve_on_host(positions)
        values = config.symmetries.canonicalize_values(
            solutions.values, groups.constants.preference
        )
        return solutions._replace(values=values)

    @cached_property
    def _has_many_frequencies(self) -> Any:
        """Which data sets resolve more frequencies than the sampler tries: long or uneven ones."""
        is_scored = self.datasets.weights.any(axis=1)
        has_many = np.zeros(is_scored.shape[-1], bool)
        for term in self.config.symmetries.periodic_terms.find_tunable_terms().values():
            times = evaluate_variable(self.plan.problem, term.variable, self.datasets.table)
            times = np.sort(np.where(is_scored, times, np.nan), axis=0)
            intervals = np.diff(times, axis=0)
            ratios = intervals / compute_median_spacing(times)
            has_many |= (np.abs(ratios - np.round(ratios)) > 0.01).any(axis=0)
            has_many |= np.nansum(ratios, axis=0) > _MAX_SAMPLED_LENGTH
        return has_many

    def _create_periodogram(self, index: int) -> Periodogram:
        samples = self.datasets.select_samples(self.plan.samples, index)
        return Periodogram(self.plan.problem, self.config.symmetries.periodic_terms, samples)

    def compute_neighbor_losses(self, indices: Any, incumbents: Incumbents) -> Floats:
        """Return float[parameters, data sets]: the least loss with an integer changed by 1."""
        losses, space = np.full(incumbents.values.shape, np.inf), self.plan.problem.space
        for neighbors in propose_integer_neighbors(space, incumbents.values):
            is_changed, schedule = (
                neighbors != incumbents.values,
                (self.config.continuation.full_stage,),
            )
            starts = np.where(is_changed.any(axis=0), neighbors, np.nan)[:, None]
            groups = self.get_groups(indices, is_final=True)
            solutions = self.engine.solve_schedule(groups, schedule, starts, incumbents.losses)
            losses = np.where(is_changed, np.minimum(losses, solutions.losses), losses)
        return losses

    def check_solutions(self, indices: Any, values: Floats, phase: Phase) -> Any:
        """Return the result of `check_program`, which has `losses`, for these solutions."""

        def check_on_host(positions: Any) -> Any:
            batches = self._get_check_batches(indices[positions], values[:, positions])
            return self._check({}, batches, self._groups.budget.poll_cancellation).unpack()

        if not self._accelerator or phase is not FIRST_PHASE:
            return check_on_host(slice(None))
        batches, groups = self._get_check_batches(indices, values), self.get_groups(indices)
        return self._accelerator.run_program(
            self._check_program, {}, batches, groups, check_on_host, lambda x: x.losses
        )

    def compute_losses(self, datasets: BatchData, indices: Any, values: Floats) -> Floats:
        """Return the loss of float[parameters, chunk] on other `datasets`."""
        objective, constants = self.plan.problem.objective, {"samples": self.plan.samples}
        datasets = datasets._replace(sample_count=self.datasets.sample_count)  # It weights priors.
        score = BatchedFunction(_score_block, objective, self.engine.layout, constants)
        arrays = {"datasets": datasets, "values": values}
        batches = {name: (pack_groups(x, values.shape[1]), indices) for name, x in arrays.items()}
        losses = score({}, batches).get_views()
        return np.where(np.isfinite(losses) | np.isnan(values[0, indices]), losses, np.inf)

    def _get_check_batches(self, indices: Any, values: Floats) -> dict[str, Any]:
        knots, rows = self._grids.get_knots(1.0)
        packed_batch = pack_groups((values, self._scales[:, indices]), len(indices))
        batches = {
            "knots": (knots, rows[indices]),
            "parameters": (packed_batch, np.arange(len(indices))),
        }
        return self._groups.get_batches(indices) | batches

    def lower_step(self) -> Any:
        """Lower the first iteration's GPU program, for a device that need not be present."""
        groups = self.get_groups(self._groups.indices)
        group_count = len(groups.indices)
        incumbents = Incumbents(np.zeros(self._scales.shape), np.full(group_count, np.inf))
        state = SearchState(incumbents, TerminationState.create_initial(group_count))
        assert self._accelerator is not None
        self._accelerator.capacity = group_count
        return self._accelerator.lower_step(self.plan.get_iteration(FIRST_PHASE, 0), groups, state)


def _score_block(
    objective: Simulation, *, samples: Samples, datasets: BatchData, values: Any
) -> Any:
    return objective.compute_losses(values, datasets.merge_samples(samples))
