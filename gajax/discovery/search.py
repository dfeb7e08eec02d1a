"""The staged search for terms.

The first stage feeds the measurements back, so that even a wrong equation stays near them. Each
later stage lowers the observer gain, and the last is a free run. The noise is estimated again
between stages.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gajax.discovery import noise
from gajax.discovery.genetic_proposals import generate_offspring
from gajax.discovery.library import Library, Subset
from gajax.discovery.regression import Criterion
from gajax.discovery.stage import TermStage
from gajax.discovery.subset_solver import CandidateModel, SubsetSolver
from gajax.objective import FitProblem
from gajax.objective.simulation import Samples
from gajax.records import Floats

MAX_TERMS_PER_SUM = 32
WINDOW_ROWS = 4096  # Rows that all but the last stage use.
_OBSERVER_GAINS = 1.0, 0.5, 0.25, 0.1, 0.03, 0.0
_MAX_STAGE_ITERATIONS = 6  # Proposal iterations in one stage.
_MAX_FINAL_REPEATS = 3  # Of the last stage, while the noise changes.
_MAX_INTEGRATION_STEPS = 64


class StageConfig(NamedTuple):
    """The observer gain, noise model and integration steps with which a stage scores candidates."""

    observer_gain: float  # See Rows.gain.
    variances: Floats  # Of the noise, as float[rows, outputs], beyond the user's weights.
    scales: Floats  # Of a robust loss, for each output.
    independent_fraction: float  # Effective sample count divided by the actual count.
    steps: int  # ODE integration steps per row.

    def is_close_to(self, other: StageConfig, scored_mask: np.ndarray) -> bool:
        """Return whether `other` would score the samples in `scored_mask` about the same."""
        log_variance_std = np.log(self.variances / other.variances)[scored_mask].std()
        log_ratios = np.log(
            [self.independent_fraction / other.independent_fraction, *(self.scales / other.scales)]
        )
        return bool(
            self.steps == other.steps and log_variance_std < 0.1 and np.abs(log_ratios).max() < 0.3
        )


class TermSearch:
    """The term search on the problem of `library.format_traced_equation()`."""

    def __init__(
        self, problem: FitProblem, library: Library, key: Any, report_progress: Callable[[], Any]
    ) -> None:
        """`report_progress` is called after each proposal iteration."""
        self.problem, self.library, self.key, self.report_progress = (
            problem,
            library,
            key,
            report_progress,
        )
        self.dataset, self.likelihood = problem.dataset, problem.likelihood
        self.max_widths = np.minimum(library.count_terms(range(len(library))), MAX_TERMS_PER_SUM)
        # Narrow programs are faster, and most equations are short.
        self.solver = SubsetSolver(
            problem, library, np.minimum(self.max_widths, 12 if len(self.max_widths) == 1 else 6)
        )
        self.generations = itertools.count()
        self.is_unweighted = problem.setup.weights is None and self.likelihood.is_residual
        self.has_diverged = False  # Whether every candidate diverged from the data in a free run.

    def run_feedback_stages(
        self, initial_candidates: Sequence[CandidateModel]
    ) -> tuple[Sequence[CandidateModel], StageConfig]:
        """Run stages of decreasing observer gain, for as long as a simulation tracks the data."""
        problem, dataset = self.problem, self.dataset
        power = self.likelihood.power if self.is_unweighted else 0
        variances = np.broadcast_to(dataset.statistics.units**power, dataset.measured.shape)
        step_count = problem.setup.steps or (8 if problem.setup.stiff else 2)
        conditions = StageConfig(0.0, variances, problem.data.loss_scale, 1.0, step_count)
        observer_gains = _OBSERVER_GAINS if problem.system.has_feedback else _OBSERVER_GAINS[-1:]
        elite = initial_candidates
        history: list[tuple[Floats, Sequence[CandidateModel], StageConfig]] = []
        for observer_gain in (
            observer_gains if problem.data.observer_gain is None else observer_gains[:1]
        ):
            conditions = conditions._replace(observer_gain=observer_gain)
            stage = self._run_stage(elite, conditions, is_last=False)
            squared_residuals = stage.compute_residuals(stage.get_min_loss_candidate()) ** 2
            previous_errors = [np.sum(stage.data.weights * entry[0]) for entry in history]
            if previous_errors and self._is_diverging(
                stage, squared_residuals, min(previous_errors)
            ):
                self.has_diverged = True
                return history[int(np.argmin(previous_errors))][1:]
            elite, conditions = stage.select_elite(), self._update_conditions(stage, conditions)
            history.append((squared_residuals, elite, conditions))
        return elite, conditions

    def run_final_stage(
        self, elite: Sequence[CandidateModel], conditions: StageConfig
    ) -> tuple[TermStage, StageConfig]:
        """Run the last stage on all training rows, with a candidate of each size."""
        for repeat in range(1, _MAX_FINAL_REPEATS + 1):
            stage = self._run_stage(elite, conditions, is_last=True)
            updated_conditions = self._update_conditions(stage, conditions)
            if repeat == _MAX_FINAL_REPEATS or updated_conditions.is_close_to(
                conditions, stage.scored_mask
            ):
                break
            elite, conditions = stage.select_elite(), updated_conditions
        if math.isfinite((best_candidate := stage.rank_candidates()[0]).loss):
            stage.explore_neighborhood(best_candidate, self._generate_offspring, every_size=True)
        return stage, conditions

    def configure_samples(self, data: Samples, conditions: StageConfig) -> Samples:
        """Return `data` configured by `conditions`, with weights that sum to 1 as in a fit."""
        weights = np.where(data.weights > 0, data.weights / conditions.variances, 0)
        return data._replace(
            weights=weights / weights.sum(),
            loss_scale=conditions.scales,
            smoothing=conditions.scales * self.likelihood.is_nonsmooth,
            observer_gain=np.array(conditions.observer_gain)
            if self.problem.system.has_feedback
            else data.observer_gain,
            resolution=self.problem.compute_resolution(conditions.steps),
        )

    def _run_stage(
        self, elite: Sequence[CandidateModel], conditions: StageConfig, is_last: bool
    ) -> TermStage:
        data = self.configure_samples(
            self.problem.data if is_last else self._get_window_samples(), conditions
        )
        stage = TermStage(
            self.solver, data, self.dataset.measured, self._create_criterion(data, conditions)
        )
        stage.add_candidates(elite)
        is_long = self.problem.max_row_count > WINDOW_ROWS
        visited_centers: set[Subset] = set()
        for _ in range(_MAX_STAGE_ITERATIONS):
            center = stage.rank_candidates()[0]
            if center.subset in visited_centers and (is_last or len(visited_centers) > 1):
                center = stage.get_min_loss_candidate()
            if center.subset in visited_centers or math.isinf(center.loss):
                break
            visited_centers.add(center.subset)
            widths = self.solver.widths
            is_full = (self.library.count_terms(center.subset) == widths) & (
                widths < self.max_widths
            )
            # Wider programs must be compiled, so wait until the run is known to follow the data.
            if is_full.any() and (is_last or (is_long and not conditions.observer_gain)):
                new_widths = np.minimum(self.max_widths, np.where(is_full, 3 * widths, widths))
                self.solver = stage.solver = SubsetSolver(self.problem, self.library, new_widths)
            stage.explore_neighborhood(center, self._generate_offspring)
            self.report_progress()
        return stage

    def _generate_offspring(self, parents: Sequence[Subset]) -> list[Subset]:
        return generate_offspring(self.library, parents, self.key, next(self.generations))

    def _get_window_samples(self) -> Samples:
        data = self.problem.data
        if not self.problem.system.is_dynamic:
            return data
        row_ranges = self.dataset.truncate_row_ranges(max(WINDOW_ROWS // len(data.row_ranges), 256))
        is_inside = np.zeros((len(data.weights), 1), bool)
        for first_row, row_count, _ in row_ranges:
            is_inside[first_row : first_row + row_count] = True
        weights = data.weights * is_inside
        return (
            data._replace(row_ranges=row_ranges, weights=weights)
            if weights.any(axis=0).all()
            else data
        )

    def _create_criterion(self, data: Samples, conditions: StageConfig) -> Criterion:
        sample_count = int(np.count_nonzero(data.weights))
        effective_count = max(sample_count * conditions.independent_fraction, min(sample_count, 30))
        penalties = math.log(effective_count) + self.library.prior_penalties
        # Otherwise the residuals determine the noise scale.
        if not self.likelihood.implicit_parameter_count:
            return Criterion(effective_count, -math.inf, penalties, None)
        errors = noise.EXACT_FIT_TOLERANCE * self.dataset.statistics.scales
        min_loss = max(self.problem.compute_loss_increase(errors, data.weights), 1e-300)
        return Criterion(effective_count, min_loss, penalties, self.likelihood.power or 2)

    def _is_diverging(
        self, stage: TermStage, squared_residuals: Floats, previous_error: float
    ) -> bool:
        """Return whether a segment of the run diverges, as in chaos, but did not at higher gain."""
        if math.isinf(stage.get_min_loss_candidate().loss):
            return True
        relative_errors = (squared_residuals / self.dataset.statistics.units**2)[
            stage.scored_mask.any(axis=1)
        ]
        segments = np.array_split(relative_errors, min(16, len(relative_errors)))
        max_error = max(segment.mean(axis=0).max() for segment in segments)
        return bool(
            max_error > 0.5
            and np.sum(stage.data.weights * squared_residuals) > 1.25 * previous_error
        )

    def _update_conditions(self, stage: TermStage, conditions: StageConfig) -> StageConfig:
        """Estimate the noise and the integration steps from the elite candidate of lowest loss."""
        setup, dataset, min_loss_candidate = (
            self.problem.setup,
            self.dataset,
            stage.get_min_loss_candidate(),
        )
        if math.isinf(min_loss_candidate.loss):
            return conditions
        predicted = self.solver.compute_predictions(
            min_loss_candidate, stage.data._replace(row_ranges=dataset.full_row_ranges)
        )
        predicted = predicted[:, : stage.scored_mask.shape[1]]
        residuals = np.where(stage.scored_mask, predicted - dataset.measured, 0)
        _, variances, scales, independent_fraction, step_count = conditions
        if self.likelihood.is_least_squares and self.is_unweighted:
            variances = noise.estimate_variances(
                predicted, dataset.measured, stage.scored_mask, dataset.statistics.scales
            )
        if self.likelihood.is_robust and self.likelihood.is_residual and setup.loss_scale is None:
            noise_stds = np.maximum(
                noise.estimate_robust_stds(residuals, stage.scored_mask),
                noise.EXACT_FIT_TOLERANCE * dataset.statistics.units,
            )
            scales = (self.likelihood.tuning_constant or 0.1) * noise_stds
        # Held-out rows already guard against overfitting.
        if min_loss_candidate.loss > stage.criterion.min_loss and not dataset.held_out_count:
            weighted_residuals = residuals * np.sqrt(dataset.weights / variances)
            independent_fraction = noise.estimate_independent_fraction(
                np.where(stage.scored_mask, weighted_residuals, 0)
            )
        else:
            independent_fraction = 1.0
        if self.problem.system.is_continuous and setup.steps is None:
            step_count = self._select_step_count(stage, residuals, step_count)
        return StageConfig(
            conditions.observer_gain, variances, scales, independent_fraction, step_count
        )

    def _select_step_count(self, stage: TermStage, residuals: Floats, step_count: int) -> int:
        """Return enough steps per row that no term is selected to offset integration error."""
        data, min_loss_candidate = stage.data, stage.get_min_loss_candidate()
        squared_residuals = np.maximum(
            residuals**2, (noise.EXACT_FIT_TOLERANCE * self.dataset.statistics.scales) ** 2
        )
        tolerance = np.sum(data.weights * squared_residuals) * min(
            0.01, 2 / stage.criterion.sample_count
        )
        if data.observer_gain is not None:  # Otherwise chaos would amplify any error.
            data = data._replace(observer_gain=np.array(max(data.observer_gain, 0.25)))

        def simulate_outputs(step_count: int) -> Floats:
            resampled_data = data._replace(resolution=self.problem.compute_resolution(step_count))
            return self.solver.compute_predictions(min_loss_candidate, resampled_data)[
                :, : squared_residuals.shape[1]
            ][stage.scored_mask]

        coarse_outputs = simulate_outputs(step_count)
        while step_count < _MAX_INTEGRATION_STEPS:
            fine_outputs = simulate_outputs(2 * step_count)
            if data.weights[stage.scored_mask] @ (fine_outputs - coarse_outputs) ** 2 <= tolerance:
                break
            step_count, coarse_outputs = 2 * step_count, fine_outputs
        return step_count
