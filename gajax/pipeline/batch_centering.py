"""Centering for many data sets: each subtracts its mean from a column with a large offset."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gajax.equations.centering import find_centering_sites
from gajax.equations.expression import Node
from gajax.inference.batched.solutions import BatchSolutions, Status
from gajax.models.symbolic import SymbolicSystem
from gajax.objective import FitProblem
from gajax.objective.chunk import Chunk
from gajax.objective.output_statistics import sum_rows
from gajax.objective.reparameterization import Reparameterization, evaluate_variable
from gajax.records import Floats, ParameterScale

# The distances from zero, in standard deviations, at which `Reparameterization` may decide
# differently.
_DISTANCE_CLASSES = 3, 4, 5.7, 8, 10, 32, 1000


def group_by_distance(problem: FitProblem, chunk: Chunk, indices: Any) -> Iterator[tuple[Any, Any]]:
    """Yield a key and the indices of each group of data sets that are centered alike.

    The key is empty for those in which no variable is far from zero.
    """
    system, fixed_names = problem.system, frozenset(problem.space.fixed_values)
    sites = (
        find_centering_sites(system.equation, fixed_names)
        if isinstance(system, SymbolicSystem)
        else ()
    )
    variables = dict.fromkeys(site.polynomial.variable for site in sites)
    distances = [_measure_variable(problem, chunk, variable)[1][indices] for variable in variables]
    classes = np.searchsorted(_DISTANCE_CLASSES, np.nan_to_num(distances, posinf=0))
    if not classes.any():
        yield (), indices
        return
    keys, inverse = np.unique(classes, return_inverse=True, axis=1)
    for group_index, key in enumerate(keys.T):
        yield tuple(key.tolist()) * bool(key.any()), indices[inverse.ravel() == group_index]


def _measure_variable(problem: FitProblem, chunk: Chunk, variable: Node) -> tuple[Floats, Floats]:
    """Return each data set's mean of `variable`, and that mean in standard deviations."""
    values = evaluate_variable(problem, variable, chunk.table)
    is_valid = np.isfinite(values) & chunk.is_measured.any(axis=1)
    valid_count = is_valid.sum(axis=0)
    mean = sum_rows(np.where(is_valid, values, 0), has_batch_axis=True) / valid_count
    variance = (
        sum_rows(np.where(is_valid, values - mean, 0) ** 2, has_batch_axis=True) / valid_count
    )
    return mean, np.abs(mean) / np.sqrt(variance)


class BatchCentering:
    """The centered form of a problem, in which each mean is a constant of its data set.

    Attributes:
        problem: The centered problem, on the data set that it was derived from.
    """

    def __init__(self, reparameterization: Reparameterization) -> None:
        original_problem, problem = reparameterization.original_problem, reparameterization.problem
        assert isinstance(original_problem, FitProblem)
        assert isinstance(problem, FitProblem)
        assert isinstance(problem.system, SymbolicSystem)
        self.centered, self.original = reparameterization, original_problem
        equation, means = problem.system.equation, reparameterization.center_values
        equation = replace(
            equation,
            inputs=(*equation.inputs, *means),
            parameters=tuple(name for name in equation.parameters if name not in means),
            constants=(),
        )
        bounds = {name: problem.space.params[name] for name in equation.parameters}
        transformed_keys = set(
            np.compress(reparameterization.is_transformed, original_problem.space.keys)
        )
        guess = {
            key: x
            for key, x in (original_problem.setup.guess or {}).items()
            if key not in transformed_keys
        }
        setup = replace(original_problem.setup, model=equation, bounds=bounds, guess=guess or None)
        (table,) = original_problem.dataset.tables
        self.problem = FitProblem(setup, [replace(table, constants={**table.constants, **means})])

    def compute_means(self, chunk: Chunk) -> dict[str, Floats]:
        """Return the constants that `problem` reads, for each data set of `chunk`."""
        variables = self.centered.variables.items()
        return {name: _measure_variable(self.original, chunk, x)[0] for name, x in variables}

    def restore_solutions(self, solutions: BatchSolutions, means: Mapping[str, Floats]) -> None:
        """Convert `solutions` of the centered problem to the original parameters, in place."""
        eigenvalues, eigenvectors = np.linalg.eigh(
            np.nan_to_num(solutions.get_correlation_matrices().T)
        )
        root = np.moveaxis(eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))[:, None], 0, -1)
        root *= np.where(np.isfinite(solutions.errors), solutions.errors, 0)[:, None]
        values, root = self._restore_values(solutions.values, root, means)
        errors = np.asarray(np.hypot.reduce(root, axis=1))
        rows, columns = np.triu_indices(len(values), 1)
        root /= errors[:, None]
        solutions.correlations[:] = np.sum(root[rows] * root[columns], axis=1)
        is_moved = self.centered.is_transformed[:, None]
        errors = np.where(is_moved & np.isinf(solutions.errors).any(axis=0), np.inf, errors)
        solutions.errors[:] = np.where(is_moved, errors, solutions.errors)
        has_overflowed = ~np.isfinite(values) | ((values == 0) & (solutions.values != 0))
        has_overflowed = has_overflowed.any(axis=0) & np.isfinite(solutions.losses)
        solutions.status[has_overflowed], solutions.values[:] = Status.OVERFLOW, values

    def _restore_values(
        self, values: Floats, root: Floats, means: Mapping[str, Floats]
    ) -> tuple[Floats, Floats]:
        """Return values[parameters, batch] and a covariance's square root in the original terms."""
        step_sizes = 1e-15 * np.where(values == 0, 1e-30, np.abs(values))
        perturbations = np.eye(len(values))[..., None] * step_sizes
        jacobian = np.array(
            [self.centered.invert_values(values + 1j * x, means).imag for x in perturbations]
        )
        restored_values = self.centered.invert_values(values, means)
        # An epoch is already near the middle of its data set, which is where it is reported.
        scales, entries = self.original.analysis.parameter_scales, self.original.space.free
        is_epoch = np.array(
            [[bool(scales.get(x.name, ParameterScale()).value_range)] for x in entries]
        )
        wrapped_values = self.centered.periodic_terms.wrap_phases(
            restored_values, np.zeros(is_epoch.shape)
        )
        restored_values = np.where(is_epoch, restored_values, wrapped_values)
        return restored_values, np.einsum("jib,jkb->ikb", jacobian / step_sizes[:, None], root)
