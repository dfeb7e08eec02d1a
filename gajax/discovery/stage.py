"""One stage of the term search, in which all candidates are scored by the same criterion.

The best candidate's simulation is linearized in every term's coefficient. A regression on that
proposes subsets, and each is then optimized and scored by its own simulation.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

import jax.numpy as jnp
import numpy as np

from gajax import backend
from gajax.discovery.library import Subset
from gajax.discovery.regression import Criterion, Regression, group_by_size
from gajax.discovery.subset_solver import CandidateModel, SubsetSolver
from gajax.models.system import Rows
from gajax.objective.simulation import Samples, Simulation
from gajax.records import Floats

BATCH_SIZE = 16  # Candidates proposed per iteration, or passed to the next stage.
_MAX_ADDED_TERMS = 6  # Terms that a regression may add to the best candidate's count.
_MAX_JACOBIAN_ENTRIES = 10_000_000  # Held in memory at once.
# A candidate that scores this much worse than its regression predicted had a bad initial guess.
_RETRY_SCORE_MARGIN = 20

OffspringGenerator = Callable[[Sequence[Subset]], Sequence[Subset]]


class TermStage:
    """The candidates that have been optimized on one stage's data."""

    def __init__(
        self, solver: SubsetSolver, data: Samples, measured: Floats, criterion: Criterion
    ) -> None:
        self.solver, self.data, self.measured, self.criterion = solver, data, measured, criterion
        self.scored_mask = data.weights > 0
        self.candidates: dict[Subset, CandidateModel] = {}

    def compute_score(self, candidate: CandidateModel) -> float:
        """Return the criterion's value for `candidate`; lower is better."""
        return float(
            self.criterion(candidate.loss, self.criterion.penalties[list(candidate.subset)].sum())
        )

    def rank_candidates(self) -> list[CandidateModel]:
        """Return all candidates, best first."""
        return sorted(self.candidates.values(), key=self.compute_score)

    def get_best_per_size(self) -> list[CandidateModel]:
        """Return the best candidate of each size, best first."""
        groups = group_by_size(candidate.subset for candidate in self.rank_candidates())
        return [self.candidates[group[0]] for group in groups.values()]

    def select_elite(self) -> list[CandidateModel]:
        """Return up to BATCH_SIZE of the best candidates, covering several sizes."""
        candidates = [*self.get_best_per_size()[: BATCH_SIZE // 3], *self.rank_candidates()]
        return list({candidate.subset: candidate for candidate in candidates}.values())[:BATCH_SIZE]

    def get_min_loss_candidate(self) -> CandidateModel:
        """Return the elite candidate with the lowest loss."""
        return min(self.select_elite(), key=lambda candidate: candidate.loss)

    def compute_residuals(self, candidate: CandidateModel) -> Floats:
        """Return the residuals of `candidate` as float[rows, outputs], zero where not scored."""
        predicted = self.solver.compute_predictions(candidate, self.data)[
            :, : self.scored_mask.shape[1]
        ]
        return np.where(self.scored_mask, predicted - self.measured, 0)

    def add_candidates(self, candidates: Sequence[CandidateModel]) -> None:
        """Optimize `candidates`, and store the best result for each subset."""
        for candidate in self.solver.optimize_candidates(
            candidates, self.data, 0.02 / self.criterion.sample_count
        ):
            if candidate.loss <= self.candidates.get(candidate.subset, candidate).loss:
                self.candidates[candidate.subset] = candidate

    def explore_neighborhood(
        self,
        center: CandidateModel,
        generate_offspring: OffspringGenerator,
        every_size: bool = False,
    ) -> None:
        """Add the subsets that the regression around `center` ranks best, overall or per size."""
        regression = self._create_regression(center)
        parents = [candidate.subset for candidate in self.select_elite()]
        free_samples = int(self.scored_mask.sum()) - len(center.base_values)
        max_size = min(
            len(center.subset) + _MAX_ADDED_TERMS, int(self.solver.widths.sum()), free_samples // 2
        )
        scores = regression.search_subsets(
            [*parents, *generate_offspring(parents)], self.criterion, max(max_size, 0)
        )

        def is_eligible(subset: Subset) -> bool:
            existing_candidate = self.candidates.get(subset)
            is_new = (
                existing_candidate is None
                or self.compute_score(existing_candidate) > scores[subset] + _RETRY_SCORE_MARGIN
            )
            return is_new and self.solver.has_capacity_for(subset)

        def take_eligible(max_count: int, subsets: Iterable[Subset]) -> list[Subset]:
            return list(islice(filter(is_eligible, subsets), max_count))

        ranked_subsets = sorted(scores, key=scores.__getitem__)
        groups = list(group_by_size(ranked_subsets).values())
        if every_size:
            selected_subsets = [
                subset for group in groups for subset in take_eligible(1, group[:2])
            ]
        else:
            selected_subsets = [
                subset for group in groups[: BATCH_SIZE // 3] for subset in take_eligible(1, group)
            ]
            selected_subsets = list(
                dict.fromkeys([*selected_subsets, *take_eligible(BATCH_SIZE, ranked_subsets)])
            )[:BATCH_SIZE]
        solutions = ((subset, *regression.solve_subset(subset)) for subset in selected_subsets)
        is_movable = self.solver.is_movable
        candidates = [
            CandidateModel(s, center.base_values + base_step * is_movable, coefficients)
            for s, base_step, coefficients in solutions
        ]
        self.add_candidates(candidates)
        # The linearization fails far from the center, so the regression's values may diverge.
        center_coefficients, retries = (
            dict(zip(center.subset, center.coefficients, strict=True)),
            [],
        )
        for subset in selected_subsets:
            expected = max(scores[subset], self.compute_score(center))
            if (
                self.compute_score(self.candidates[subset])
                > expected + self.criterion.sample_count / 2
            ):
                is_smaller = every_size and len(subset) < len(center_coefficients)
                values = np.array(
                    [0.0 if is_smaller else center_coefficients.get(term, 0.0) for term in subset]
                )
                retries.append(CandidateModel(subset, center.base_values, values))
        self.add_candidates(retries)

    def _create_regression(self, center: CandidateModel) -> Regression:
        """Return the loss linearized at `center`. Long data is subsampled for the curvature."""
        simulation, base_count = self.solver.vector_layout.simulation, len(center.base_values)
        predicted = self.solver.compute_predictions(center, self.data)
        squares = backend.call_program(_compute_squared_terms, simulation, predicted, self.data)
        rows = [
            (*square, self.scored_mask[:, output])
            for output, output_squares in enumerate(squares)
            for square in output_squares
        ]
        residuals = np.concatenate([residual[mask] for residual, _, mask in rows])
        point = np.zeros(base_count + len(self.solver.library))
        point[base_count + np.array(center.subset, int)] = center.coefficients
        sample_count = min(len(residuals), _MAX_JACOBIAN_ENTRIES // len(point))
        sampled_rows = np.sort(
            np.random.default_rng(0).choice(len(residuals), sample_count, replace=False)
        )
        blocks, gradients = [], []
        for jacobian in self.solver.compute_jacobian_blocks(center, self.data):
            jacobian_blocks = (
                sum(weights[i][mask, None] * jacobian[mask, i] for i in weights)
                for _, weights, mask in rows
            )
            block = np.concatenate([*jacobian_blocks])
            block[:, ~np.isfinite(np.einsum("ij,ij->j", block, block))] = 0
            blocks.append(block[sampled_rows] * math.sqrt(len(residuals) / sample_count))
            gradients.append(residuals @ block)
        columns, gradient = np.concatenate(blocks, axis=1), np.concatenate(gradients)
        curvature = columns.T @ columns
        target_products, center_sum_of_squares = curvature @ point - gradient, residuals @ residuals
        gram = np.block(
            [
                [curvature, target_products[:, None]],
                [target_products, center_sum_of_squares + point @ (target_products - gradient)],
            ]
        )
        return Regression(gram, base_count, center.loss - center_sum_of_squares)


def _compute_squared_terms(simulation: Simulation, predicted: Any, data: Samples) -> Any:
    """Return each output's squared loss terms, as a residual and each prediction's weight in it."""
    rows = Rows(data.table, jnp.arange(len(predicted)), jnp.zeros(len(predicted)), None)
    outputs: list[Any] = []
    for likelihood, weight, sample in simulation.iterate_observations(
        data, rows, list(predicted.T)
    ):
        columns, squares = simulation.get_prediction_columns(len(outputs)), []
        for square in likelihood.compute_quadratic_terms(sample):
            sqrt_weight = jnp.sqrt(weight * square.weight)
            prediction_weights = {
                column: sqrt_weight * x
                for column, x in zip(columns, square.coefficients, strict=False)
            }
            squares.append((sqrt_weight * square.residual, prediction_weights))
        outputs.append(squares)
    return outputs
