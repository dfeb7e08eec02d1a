"""The stages of a fit for a chunk of data sets: center, calibrate, search and check."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from gajax.data.collection import Collection
from gajax.inference.batched.checks import create_check_program
from gajax.inference.batched.solutions import BatchSolutions, Status
from gajax.inference.batched.status import store_checks
from gajax.models.ode.system import ContinuousSystem
from gajax.multistart.batch_plan import (
    CONFIRMING_PHASE,
    FIRST_PHASE,
    SECOND_PHASE,
    BatchPlan,
    Phase,
)
from gajax.multistart.batch_search import BatchSearch
from gajax.multistart.step import Incumbents
from gajax.objective import FitProblem, Setup
from gajax.objective.batch_data import BatchData
from gajax.objective.chunk import Chunk
from gajax.objective.integrator_check import has_intervals_over_decades
from gajax.objective.reparameterization import Reparameterization
from gajax.pipeline.batch_centering import BatchCentering, group_by_distance
from gajax.records import Floats

# A solution whose integration error is at most this multiple of the allowed one is in the basin of
# the optimum, so a local solve corrects it.
_MAX_LOCAL_EXCESS = 100
_FIRST_STIFF_STEPS = 8


class BatchSolver:
    """Fits chunks of one collection, from any thread. `check_cancelled` raises to abort."""

    def __init__(
        self, problem: FitProblem, key: Any, effort: int, check_cancelled: Callable[[], bool] = bool
    ) -> None:
        self.problem, self.key, self.effort = problem, key, effort
        self.check_cancelled = check_cancelled
        self._plans: dict[Any, BatchPlan] = {}
        self._centered: dict[Any, tuple[BatchCentering, BatchSolver] | None] = {}
        self._lock = threading.Lock()

    def get_plan(self, **options: Any) -> BatchPlan:
        """Return the plan for the problem with these options changed."""
        with self._lock:
            if (key := tuple(options.items())) not in self._plans:
                problem = self.problem.replace_options(**options)
                self._plans[key] = BatchPlan(problem, self.key, self.effort)
            return self._plans[key]

    def solve_chunk(self, chunk: Chunk, device: Any) -> BatchSolutions:
        """Return each data set's solution and status. `device` is an accelerator, or None."""
        solutions = self.create_solutions(chunk)
        solutions.status[chunk.is_too_short] = Status.TOO_FEW_SAMPLES
        solutions.status[chunk.is_invalid] = Status.BAD_DATA
        if not (indices := np.flatnonzero(solutions.status == Status.UNFINISHED)).size:
            return solutions
        uncentered_groups = []
        for key, group in group_by_distance(self.problem, chunk, indices):
            if key and (centering_and_solver := self._get_centered(key, chunk, group[0])):
                group = _solve_centered(*centering_and_solver, chunk, group, solutions, device)
            uncentered_groups.append(group)
        if (indices := np.sort(np.concatenate(uncentered_groups))).size:
            _ChunkFit(self, chunk, solutions, device).fit_datasets(indices)
        is_overridden = np.isin(
            solutions.status, [Status.OK, Status.PATTERNED_RESIDUALS, Status.OVERDISPERSED]
        )
        solutions.status[chunk.find_ambiguous_doses() & is_overridden] = Status.AMBIGUOUS_DOSES
        return solutions

    def create_solutions(self, chunk: Chunk) -> BatchSolutions:
        """Validate `chunk`, and return its unfinished solutions."""
        chunk.mark_invalid_datasets(problem := self.problem)
        shape = len(problem.space), len(problem.system.outputs), len(chunk.indices)
        return BatchSolutions.create_unfinished(*shape)

    def _get_centered(
        self, key: Any, chunk: Chunk, index: int
    ) -> tuple[BatchCentering, BatchSolver] | None:
        """Return the centered form for data sets like that at `index`, if any, and its solver."""
        with self._lock:
            if key not in self._centered:
                table = chunk.collection.get_table(chunk.indices[index])
                self._centered[key] = None
                if reparameterization := Reparameterization(
                    FitProblem(self.problem.setup, [table])
                ):
                    centering = BatchCentering(reparameterization)
                    arguments = centering.problem, self.key, self.effort, self.check_cancelled
                    self._centered[key] = centering, BatchSolver(*arguments)
            return self._centered[key]


def _solve_centered(
    centering: BatchCentering,
    solver: BatchSolver,
    chunk: Chunk,
    indices: Any,
    solutions: BatchSolutions,
    device: Any,
) -> Any:
    """Fit the data sets at `indices` in centered form. Return those whose bounds that violates."""
    means = {name: mean[indices] for name, mean in centering.compute_means(chunk).items()}
    selection = chunk.collection, chunk.indices[indices], len(chunk.table)
    subset = Chunk(centering.problem.system, chunk.setup, *selection, means)
    subset_solutions = solver.create_solutions(subset)
    _ChunkFit(solver, subset, subset_solutions, device).fit_datasets(np.arange(len(indices)))
    centering.restore_solutions(subset_solutions, means)
    solutions.assign_subset(indices, subset_solutions)
    space, values = centering.original.space, subset_solutions.values
    return indices[((values < space.lower[:, None]) | (values > space.upper[:, None])).any(axis=0)]


def lower_first_iteration(
    setup: Setup, collection: Collection, device: Any, dataset_count: int
) -> Any:
    """Lower the GPU program for `dataset_count` copies of the first data set. `device` may be
    absent.
    """
    problem = FitProblem(setup, [collection.get_table(0)])
    selection = np.zeros(dataset_count, np.intp), int(collection.lengths[0])
    chunk = Chunk(problem.system, setup, collection, *selection)
    solver = BatchSolver(problem, np.zeros(2, np.uint32), 1)
    chunk_fit = _ChunkFit(solver, chunk, solver.create_solutions(chunk), device)
    return chunk_fit.create_search(solver.get_plan()).lower_step()


class _ChunkFit:
    """Fills in the `solutions` of one chunk. Methods take the indices of the data sets to fit."""

    def __init__(
        self, solver: BatchSolver, chunk: Chunk, solutions: BatchSolutions, device: Any
    ) -> None:
        self.solver, self.problem, self.chunk = solver, solver.problem, chunk
        self.solutions, self.device = solutions, device
        self.hints = chunk.estimate_scales(self.problem)
        self.datasets = chunk.create_batch_data(self.problem)
        self.holdout_datasets = None
        if chunk.setup.holdout:
            holdout = chunk.create_holdout(self.problem)
            self.holdout_datasets = holdout.create_batch_data(self.problem)
        self.noise_stds = np.zeros_like(self.datasets.output_stds)
        self.search_losses = solutions.losses.copy()  # Without the loss's constant terms.
        self.loss_scale = self.datasets.loss_scale.copy()
        if self.problem.integrator:
            self._choose_integrators()

    def fit_datasets(self, indices: Any) -> None:
        """Calibrate the loss scale if the loss has one, and fit."""
        setup, factor = self.problem.setup, self.problem.likelihood.tuning_constant
        if factor and setup.loss_scale is None:
            self.loss_scale[:] = min_scale = 1e-9 * self.datasets.output_stds
            self._fit_accurately(indices, loss="mae")
            self.loss_scale[:] = factor * np.fmax(self.noise_stds, min_scale)
        self._fit_accurately(indices)
        self.solutions.loss_scale[:, indices] = self.loss_scale[:, indices]

    def _choose_integrators(self) -> None:
        """Start with fewer steps than `fit` does, since only inaccurate data sets are refitted."""
        setup, system, solutions = self.problem.setup, self.problem.system, self.solutions
        is_stiff = np.full(len(solutions.status), bool(setup.stiff))
        if isinstance(system, ContinuousSystem) and system.scheme.has_steady_rows:
            is_stiff[:] = True
        elif setup.stiff is None and setup.integrator is None and setup.steps is None:
            intervals = np.diff(self.chunk.finite_times, axis=0, append=np.nan)
            intervals = np.where(intervals > 0, intervals, np.nan)
            is_stiff = has_intervals_over_decades(intervals, self.datasets.resolution)
        explicit_steps = 1 + (self.datasets.row_count <= 32)
        step_counts = setup.steps or np.where(is_stiff, _FIRST_STIFF_STEPS, explicit_steps)
        is_unset = solutions.steps == 0  # The others were fitted in centered form.
        np.copyto(solutions.is_stiff, is_stiff, where=is_unset)
        np.copyto(solutions.steps, step_counts, "unsafe", is_unset)

    def _fit_accurately(self, indices: Any, **options: Any) -> None:
        """Fit, and refit with shorter steps or the stiff method until integration is accurate."""
        solutions = self.solutions
        is_local, is_first_pass = np.zeros(len(solutions.status), bool), True
        while indices.size:
            is_stiff, is_pending = solutions.is_stiff[indices], np.zeros_like(is_local)
            for is_stiff_group in (False, True):
                if not (group := indices[is_stiff == is_stiff_group]).size:
                    continue
                plan = self.solver.get_plan(
                    **options, **({"stiff": True} if is_stiff_group else {})
                )
                excesses = self._fit_with_plan(plan, group, is_local[group])
                if not plan.problem.integrator or plan.problem.setup.steps is not None:
                    continue
                if is_first_pass:  # A poor fit may be the best that long steps can reach.
                    is_poor = solutions.status[group] == Status.PATTERNED_RESIDUALS
                    excesses = np.where(is_poor, 1.01 * _MAX_LOCAL_EXCESS, excesses)
                group, excesses = group[excesses > 1], excesses[excesses > 1]
                is_pending[group] = self._refine_integrators(plan.problem, group, excesses)
                is_local[group] = excesses <= _MAX_LOCAL_EXCESS
            indices, is_first_pass = np.flatnonzero(is_pending), False

    def _refine_integrators(self, problem: FitProblem, indices: Any, excesses: Floats) -> Any:
        """Store a more accurate integrator for each data set. Return for which there is one."""
        setup, integrator, has_jumps = problem.setup, problem.integrator, problem.system.has_jumps
        assert integrator is not None
        solutions, max_steps = self.solutions, integrator.get_max_steps(has_jumps)
        step_counts, is_stiff = solutions.steps[indices], solutions.is_stiff[indices]
        required_steps = integrator.refine_steps(step_counts, excesses, has_jumps)
        may_switch = setup.stiff is None and not (setup.integrator or has_jumps)
        is_switched = (required_steps > max_steps) & may_switch & ~is_stiff
        has_failed = is_stiff & ~(solutions.losses[indices] < np.inf)
        is_refined = is_switched | (step_counts < max_steps) & ~has_failed
        new_steps = np.minimum(np.where(is_switched, _FIRST_STIFF_STEPS, required_steps), max_steps)
        solutions.steps[indices] = np.where(is_refined, new_steps, step_counts)
        solutions.is_stiff[indices] |= is_switched
        return is_refined

    def _apply_options(self, datasets: BatchData, plan: BatchPlan) -> BatchData:
        """Return `datasets` with the loss scale and step count that each has so far."""
        datasets = datasets._replace(loss_scale=self.loss_scale)
        if integrator := plan.problem.integrator:
            step_counts, intervals = self.solutions.steps, self.datasets.resolution
            reference_steps = integrator.get_reference_steps(step_counts)
            datasets = datasets._replace(
                resolution=integrator.compute_resolution(step_counts, intervals),
                reference_resolution=integrator.compute_resolution(reference_steps, intervals),
            )
        return datasets

    def create_search(self, plan: BatchPlan) -> BatchSearch:
        """Return the search of the chunk under `plan`."""
        datasets = self._apply_options(self.datasets, plan)
        tolerances = self.chunk.compute_tolerances(plan.problem.likelihood, self.loss_scale)
        arguments = datasets, self.hints, tolerances, self.solver.check_cancelled, self.device
        return BatchSearch(plan, create_check_program(plan), *arguments)

    def _fit_with_plan(self, plan: BatchPlan, indices: Any, is_local: Any) -> Floats:
        """Store the solutions, and return their `Checks.integration_error_ratio`.

        Where `is_local` is set, a local solve from the stored solution replaces the search.
        """
        solutions, losses, guess = self.solutions, self.search_losses, plan.problem.analysis.guess
        search, searched_indices = self.create_search(plan), indices[~is_local]
        losses[indices] = np.inf
        solutions.values[:, searched_indices] = (
            0 if guess is None else np.nan_to_num(guess)[:, None]
        )
        self._search_phase(search, searched_indices, FIRST_PHASE)
        excess, is_suspect = self._finalize_solutions(search, indices, FIRST_PHASE)
        is_unconfirmed = np.isin(solutions.status[indices], [Status.NOT_FIXED, Status.AT_A_BOUND])
        if plan.config.searched_indices and (is_unconfirmed := is_unconfirmed & ~is_suspect).any():
            previous_losses = losses[indices]
            self._search_phase(search, indices[is_unconfirmed], CONFIRMING_PHASE)
            if (has_changed := losses[indices] != previous_losses).any():
                results = self._finalize_solutions(search, indices[has_changed], CONFIRMING_PHASE)
                excess[has_changed], is_suspect[has_changed] = results
        is_suspect &= excess <= 1
        if plan.config.searched_indices and is_suspect.any():
            self._search_phase(search, indices[is_suspect], SECOND_PHASE)
            excess[is_suspect] = self._finalize_solutions(
                search, indices[is_suspect], SECOND_PHASE
            )[0]
        if self.holdout_datasets is not None:
            datasets = self._apply_options(self.holdout_datasets, plan)
            solutions.holdout_losses[indices] = search.compute_losses(
                datasets, indices, solutions.values
            )
        return np.where(np.isfinite(solutions.losses[indices]), excess, np.inf)

    def _search_phase(self, search: BatchSearch, indices: Any, phase: Phase) -> None:
        if not indices.size:
            return
        solutions, losses = self.solutions, self.search_losses
        # A block takes as long as its most expensive data set, so similar ones go together.
        costs = self.datasets.row_count * np.maximum(solutions.steps, 1)
        indices = indices[np.argsort(costs[indices], stable=True)]
        incumbents = Incumbents(np.nan_to_num(solutions.values[:, indices]), losses[indices])
        incumbents, iteration_counts = search.run_phase(indices, phase, incumbents)
        # A solution that merely ties does not replace one that has been checked.
        is_accepted = (incumbents.losses < losses[indices]) | (losses[indices] == np.inf)
        accepted_indices = indices[is_accepted]
        solutions.values[:, accepted_indices], losses[accepted_indices] = incumbents.select_subset(
            is_accepted
        )
        solutions.iteration_counts[indices] += iteration_counts.astype(np.int16)

    def _finalize_solutions(
        self, search: BatchSearch, indices: Any, phase: Phase
    ) -> tuple[Floats, Any]:
        """Converge and check the incumbents. Return each excess, and which may not be optimal."""
        starts = np.nan_to_num(self.solutions.values[:, indices])
        incumbents, has_converged = search.finalize_solutions(indices, starts, phase)
        self.search_losses[indices] = incumbents.losses
        checks = search.check_solutions(indices, incumbents.values, phase)
        is_suspect = store_checks(
            self.solutions,
            indices,
            checks,
            space=search.plan.problem.space,
            values=incumbents.values,
            sample_counts=self.datasets.sample_count[indices],
            neighbor_gaps=search.compute_neighbor_losses(indices, incumbents) - incumbents.losses,
            has_converged=has_converged,
        )
        if checks.noise_stds is not None:
            self.noise_stds[:, indices] = checks.noise_stds
        return np.where(np.isfinite(checks.losses), checks.integration_error_ratio, 0), is_suspect
