"""Simulates and optimizes any subset of terms, in compiled programs that all subsets share."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gajax import backend
from gajax.discovery.library import Library, Subset, get_array_names
from gajax.objective import FitProblem
from gajax.objective.problem import BATCH_SIZE, pad_to_batch
from gajax.objective.simulation import Samples, Simulation
from gajax.parameters import Layout, Param, Space
from gajax.records import Floats
from gajax.solvers.levenberg_marquardt import SolverConfig, StoppingCriteria, solve_locally

_MAX_ITERATIONS = 16


class CandidateModel(NamedTuple):
    """A subset of terms, with parameter values and their loss."""

    subset: Subset
    base_values: (
        Floats  # The free parameters that are written in the equation, starting values too.
    )
    coefficients: Floats
    loss: float = math.inf


@dataclass(frozen=True)
class _FactorObjective:
    """An objective whose data also holds the factors of each candidate in the batch."""

    simulation: Simulation
    layout: Layout  # Without the factors.
    has_residuals = True

    def get_block_indices(self, indices: tuple[int, ...]) -> np.ndarray:
        return self.simulation.get_block_indices(indices)

    def compute_gram(self, values: jax.Array, data: Any, indices: tuple[int, ...]) -> Any:
        samples, factors = data
        return self.simulation.compute_gram(jnp.concatenate([values, factors]), samples, indices)


def _compute_predictions_jvp(
    simulation: Simulation, values: jax.Array, tangents: jax.Array, data: Samples
) -> Any:
    return jax.jvp(lambda v: simulation.compute_predictions(v, data), (values,), (tangents,))


class _VectorLayout:
    """Packs a candidate as a vector: base values, each sum's coefficients, then their factors."""

    def __init__(self, problem: FitProblem, library: Library, widths: np.ndarray) -> None:
        self.library, self.widths = library, widths
        names = [get_array_names(sum_index) for sum_index in range(len(widths))]
        shapes: dict[str, tuple[int, ...]]
        shapes = {name: (int(width),) for (name, _), width in zip(names, widths, strict=True)}
        for (coefficients_name, name), term_sum in zip(names, library.sums, strict=True):
            shapes[name] = (*shapes[coefficients_name], term_sum.degree)
        base_params = {name: p for name, p in problem.space.params.items() if name not in shapes}
        params = base_params | dict.fromkeys(shapes, Param())
        shapes = {slot.name: slot.shape for slot in problem.space.layout.slots} | shapes
        self.space = Space(params, shapes, problem.dataset.labels)
        self.simulation = replace(problem.objective, layout=self.space.layout)
        for _, name in names:
            del params[name]
        fitted_space = Space(params, shapes, problem.dataset.labels)
        self.solver = SolverConfig(_FactorObjective(self.simulation, fitted_space.layout))
        self.base_count = sum(entry.name in base_params for entry in self.space.free)
        self.coefficient_offsets = self.base_count + np.cumsum([0, *widths])
        self.value_count = int(self.coefficient_offsets[-1])
        degrees = [term_sum.degree for term_sum in library.sums]
        self.factor_offsets = self.value_count + np.cumsum([0, *(widths * degrees)])

    def pack_candidate(self, candidate: CandidateModel) -> tuple[Floats, list[int]]:
        """Return the vector of `candidate`, and the indices of its coefficients in that vector."""
        vector, indices, term_counts = np.zeros(len(self.space)), [], [0] * len(self.widths)
        for sum_index, factors in (
            self.library.terms[term_index] for term_index in candidate.subset
        ):
            indices.append(self.coefficient_offsets[sum_index] + term_counts[sum_index])
            offset = (
                self.factor_offsets[sum_index]
                + term_counts[sum_index] * self.library.sums[sum_index].degree
            )
            vector[offset : offset + len(factors)] = np.add(factors, 1)
            term_counts[sum_index] += 1
        vector[: self.base_count], vector[indices] = candidate.base_values, candidate.coefficients
        return vector, indices


class SubsetSolver:
    """Evaluates one problem's candidates that have at most `widths` terms in each sum."""

    def __init__(self, problem: FitProblem, library: Library, widths: np.ndarray) -> None:
        self.library, self.widths = library, widths
        self.vector_layout = _VectorLayout(problem, library, widths)
        self.extended_layout = _VectorLayout(
            problem, library, widths + 1
        )  # With capacity for one more term.
        self.base_parameters = self.vector_layout.space.free[: self.vector_layout.base_count]
        self.is_movable = ~self.vector_layout.space.is_integer[: len(self.base_parameters)]

    def has_capacity_for(self, subset: Subset) -> bool:
        """Return whether `subset` has at most `widths` terms in each sum."""
        return bool((self.library.count_terms(subset) <= self.widths).all())

    def optimize_candidates(
        self,
        candidates: Sequence[CandidateModel],
        data: Samples,
        tolerance: float,
        max_steps: int = _MAX_ITERATIONS,
    ) -> list[CandidateModel]:
        """Return `candidates` at their local minima. The first step only evaluates the loss."""
        vector_layout, results = self.vector_layout, []
        value_count, base_count = vector_layout.value_count, vector_layout.base_count
        bounds = vector_layout.space.lower[:value_count], vector_layout.space.upper[:value_count]
        loss_per_unit_chi2 = (
            0 if vector_layout.simulation.likelihoods[0].implicit_parameter_count else 0.5
        )
        criteria = StoppingCriteria(
            np.int32(max_steps),
            *map(np.float64, (tolerance, -np.inf, np.nan, 0, loss_per_unit_chi2)),
        )
        for batch_start in range(0, len(candidates), BATCH_SIZE):
            batch = candidates[batch_start : batch_start + BATCH_SIZE]
            vectors, indices = zip(*map(vector_layout.pack_candidate, batch), strict=True)
            batch_vectors = pad_to_batch(np.array(vectors))
            movable = np.zeros((value_count, BATCH_SIZE), bool)
            for batch_index, coefficient_indices in enumerate(indices):
                movable[:base_count, batch_index], movable[coefficient_indices, batch_index] = (
                    self.is_movable,
                    True,
                )
            start = np.clip(batch_vectors[:value_count], bounds[0][:, None], bounds[1][:, None])
            arguments = (data, batch_vectors[value_count:]), bounds, start, movable, criteria
            solutions = backend.call_program(solve_locally, vector_layout.solver, *arguments)
            results += [
                CandidateModel(
                    candidate.subset, values[:base_count], values[coefficient_indices], float(loss)
                )
                for candidate, coefficient_indices, values, loss in zip(
                    batch, indices, solutions.values.T, solutions.losses, strict=False
                )
            ]
        return results

    def compute_predictions(self, candidate: CandidateModel, data: Samples) -> Floats:
        """Return the predictions of `candidate` as float[rows, outputs + extras], like `data`."""
        batch = pad_to_batch(self.extended_layout.pack_candidate(candidate)[0][None])
        return backend.call_program(
            _compute_predictions_jvp, self.extended_layout.simulation, batch, 0 * batch, data
        )[0][..., 0]

    def compute_jacobian_blocks(self, candidate: CandidateModel, data: Samples) -> Iterator[Floats]:
        """Yield the predictions' derivatives by each base value and by every term's coefficient.

        Each block is float[rows, outputs + extras, block_size].
        """
        base_count, term_count = len(self.base_parameters), len(self.library)
        vectors = np.tile(
            self.extended_layout.pack_candidate(candidate)[0], (base_count + term_count, 1)
        )
        tangents = np.eye(base_count + term_count, vectors.shape[1])
        tangents[base_count:] = 0
        coefficients = np.append(candidate.coefficients, 0)
        for term in range(term_count):
            extended_candidate = CandidateModel(
                (*candidate.subset, term), candidate.base_values, coefficients
            )
            vectors[base_count + term], indices = self.extended_layout.pack_candidate(
                extended_candidate
            )
            tangents[base_count + term, indices[-1]] = 1
        for batch_start in range(0, len(vectors), BATCH_SIZE):
            batches = (
                pad_to_batch(array[batch_start : batch_start + BATCH_SIZE])
                for array in (vectors, tangents)
            )
            jacobian = backend.call_program(
                _compute_predictions_jvp, self.extended_layout.simulation, *batches, data
            )[1]
            yield jacobian[..., : len(vectors) - batch_start]
