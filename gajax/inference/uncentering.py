"""Transforms inference results from a centered problem to the original parameters."""

import copy
from collections.abc import Iterator, Sequence

import numpy as np

from gajax.inference.linearization import Linearization
from gajax.inference.warnings import format_names
from gajax.objective import FitProblem
from gajax.objective.reparameterization import Reparameterization
from gajax.records import Floats, Run

_SIGNIFICANT_CHI2 = 9.0  # A loss change, in squared standard errors, beyond rounding and noise.


def to_original_parameters(
    linearization: Linearization, original_problem: FitProblem, values: Floats, jacobian: Floats
) -> Linearization:
    """Return `linearization` in the original parameters; `jacobian` is d(original)/d(centered)."""
    transformed_linearization = copy.copy(linearization)
    transformed_linearization.problem, transformed_linearization.values = original_problem, values
    transformed_linearization.inverse_information_root, transformed_linearization.null_steps = (
        jacobian @ linearization.inverse_information_root,
        jacobian @ linearization.null_steps,
    )
    transformed_linearization.unit_errors = np.hypot.reduce(
        transformed_linearization.inverse_information_root, axis=1, initial=0
    )
    transformed_linearization.jacobian_norms = linearization.jacobian_norms / np.abs(
        jacobian.diagonal()
    )
    transformed_linearization.is_in_null_space = (jacobian != 0) @ linearization.is_in_null_space
    return transformed_linearization


def compute_covariance_root(matrix: Floats, jacobian: Floats) -> Floats:
    """Return R, with R Rᵀ the original parameters' covariance, which itself may overflow."""
    errors = np.sqrt(np.maximum(matrix.diagonal(), 0))
    scales = np.where(errors > 0, errors, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(matrix / scales / scales[:, None])
    return jacobian * errors @ (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0)))


def format_centering_advice(centers: dict[str, float]) -> str:
    """Return a message that says how to subtract `centers` from their columns manually."""
    shifted_names = [f"({name} {'-+'[m < 0]} {abs(m):.12g})" for name, m in centers.items()]
    verb = "lies" if len(centers) == 1 else "lie"
    return (
        f"{format_names(list(centers))} {verb} far from zero: write "
        f"{format_names(shifted_names, False)} instead."
    )


def check_float64_range(
    reparameterization: Reparameterization,
    runs: Sequence[Run],
    best_run: Run,
    loss_per_unit_chi2: float,
) -> Iterator[str]:
    """Yield a warning if the original parameters overflow, or rounding them raises the loss."""
    original_problem, loss_margin = (
        reparameterization.original_problem,
        _SIGNIFICANT_CHI2 * loss_per_unit_chi2
        + reparameterization.original_problem.tolerances.negligible,
    )
    rows = [row for run in runs if run.valleys is not None for row in run.valleys]
    overflowed_row = min(
        (row for row in rows if np.isnan(row).any()), key=lambda row: row[-1], default=None
    )
    if overflowed_row is not None and overflowed_row[-1] < best_run.loss - loss_margin:
        pairs = list(
            zip(
                original_problem.space.keys,
                overflowed_row.tolist(),
                reparameterization.is_transformed,
                strict=False,
            )
        )
        assignments = [f"{key} = {value:.6g}" for key, value, is_moved in pairs if not is_moved]
        subject = f"A fit with {format_names(assignments, False)}" if assignments else "Another fit"
        yield (
            f"This result is wrong. {subject} has the loss {overflowed_row[-1]:.4g}, but its "
            f"{format_names([key for key, value, _ in pairs if np.isnan(value)])} would be beyond "
            "the range of float64, because "
            f"{format_centering_advice(reparameterization.column_centers)}"
        )
    elif (
        loss := original_problem.score_candidates(
            original_problem.space.to_values(best_run.params)[None]
        )[0]
    ) > best_run.loss + loss_margin:
        yield (
            f"The parameters and their errors are right, but the equation cannot be computed from "
            f"them: rounding raises its loss to {loss:.4g}, also in simulate, because "
            + format_centering_advice(reparameterization.column_centers)
        )
