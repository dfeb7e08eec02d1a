"""Solving for linear parameters whose columns are too collinear for the normal equations.

Powers of a calendar year are such columns. Their Gram matrix loses every digit that distinguishes
them, so here the design matrix is stored, and solved by an orthogonal factorization.
"""

import numpy as np

from gajax.objective import FitProblem
from gajax.records import Floats

_MAX_MATRIX_SIZE = 25_000_000


def solve_collinear(
    problem: FitProblem, linear_indices: tuple[int, ...], values: Floats
) -> tuple[Floats, float] | None:
    """Return `values` with `linear_indices` at their least-squares solution, and its loss.

    The result is None if it violates a bound or the matrix is too large. It costs
    `len(linear) + 2` evaluations.
    """
    data, indices = problem.data, list(linear_indices)
    is_scored = data.weights > 0
    if is_scored.sum() * len(indices) > _MAX_MATRIX_SIZE:
        return None
    root_weights, measured = np.sqrt(data.weights[is_scored]), problem.dataset.measured

    def substitute_coefficients(coefficients: Floats) -> Floats:
        new_values = values.copy()
        new_values[indices] = coefficients
        return new_values

    def compute_residuals(coefficients: Floats) -> Floats:
        predicted = problem.predict_outputs(substitute_coefficients(coefficients), data)
        return (measured - predicted)[is_scored] * root_weights

    with np.errstate(all="ignore"):
        target = compute_residuals(np.zeros(len(indices)))
        # Steps of a typical size, so that no column is lost in rounding beside the data.
        names = (problem.space.free[index].name for index in indices)
        scales = np.array([problem.analysis.parameter_scales[name].scale for name in names], float)
        design = np.column_stack([target - compute_residuals(step) for step in np.diag(scales)])
        norms = np.linalg.norm(design, axis=0)
        if not (np.isfinite(design).all() and norms.all()):
            return None
        solution = np.linalg.lstsq(design / norms, target, 1e-14)[0] / norms * scales
        lower, upper = problem.space.lower[indices], problem.space.upper[indices]
        if not ((lower <= solution) & (solution <= upper)).all():
            return None
        return substitute_coefficients(solution), float(np.sum(compute_residuals(solution) ** 2))
