"""The linearization of a fit: its residuals, and their Jacobian with respect to the parameters."""

from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from gajax import backend
from gajax.inference.information import WeightedRows, compute_information_rows
from gajax.inference.linear_algebra import compute_column_norms, compute_svd, dot, project_out
from gajax.objective import FitProblem
from gajax.objective.likelihoods import Likelihood, Observation
from gajax.objective.problem import BATCH_SIZE, pad_to_batch
from gajax.objective.simulation import Samples, Simulation
from gajax.records import Floats

# A singular value below this fraction of the largest counts as zero. The smallest in NIST's
# problems is 2e-5, and rounding gives an exact dependency about 1e-15.
_RANK_TOLERANCE = 1e-9
_MIN_SINGULAR_VALUE = 1e-14
KNOWN_NOISE_DOF = 10**9  # The degrees of freedom where nothing about the noise is fitted.


def precompile_jacobian(problem: FitProblem) -> None:
    """Start compiling the program that the default diagnostics need, while a search runs."""
    batch = np.zeros((len(problem.space), BATCH_SIZE))
    backend.compile_ahead(_predict_with_jvp, problem.objective, batch, batch, problem.data)
    if not (problem.likelihood.is_least_squares or problem.likelihood.is_density):
        template = problem.data.weights
        backend.compile_ahead(_compute_psi, problem.likelihood, template, template, np.ones(1))


def predict_candidates(
    problem: FitProblem, candidates: Floats, data: Samples | None = None
) -> Floats:
    """Predict one batch of candidates[:, parameters], as float[rows, outputs, batch]."""
    batch = pad_to_batch(candidates)
    data = problem.data if data is None else data
    return backend.call_program(
        _predict_with_jvp, problem.objective, batch, np.zeros_like(batch), data
    )[0]


def compute_jacobian(
    problem: FitProblem, values: Floats, data: Samples, cells: Any = None
) -> tuple[Floats, Floats]:
    """Return the predictions, float[rows, outputs + extras], and their Jacobian (at `cells`)."""
    batch, parameter_count, jacobian = pad_to_batch(values[None]), len(values), None
    for offset in range(0, parameter_count, BATCH_SIZE):
        tangents = np.eye(parameter_count, BATCH_SIZE, -offset)
        table, jacobian_block = backend.call_program(
            _predict_with_jvp, problem.objective, batch, tangents, data
        )
        # 0·∞, as at a zero dose, gives NaN even where the derivative exists.
        if np.isnan(jacobian_block).any():
            step_sizes = 1e-6 * np.where(values == 0, 1e-3, np.abs(values)) @ tangents + 1e-300
            forward_values, backward_values = (
                predict_candidates(problem, (batch + tangents * h).T, data)
                for h in (step_sizes, -step_sizes)
            )
            with np.errstate(invalid="ignore"):
                jacobian_block = np.where(
                    np.isnan(jacobian_block),
                    (forward_values - backward_values) / (2 * step_sizes),
                    jacobian_block,
                )
        jacobian_block = jacobian_block[..., : parameter_count - offset][
            ... if cells is None else cells
        ]
        if jacobian is None:
            jacobian = np.empty((*jacobian_block.shape[:-1], parameter_count), order="F")
        jacobian[..., offset : offset + BATCH_SIZE] = jacobian_block
    assert jacobian is not None
    jacobian[~np.isfinite(jacobian)] = 0
    jacobian[..., problem.space.is_integer] = 0
    return table[..., 0], jacobian


def find_measured_starts(problem: FitProblem) -> list[tuple[np.ndarray, int]]:
    """Return (row in each experiment, output) for each measurement that initializes a free run."""
    # One-step prediction is conditional on the measured past, so it has no error from there.
    outputs = problem.system.outputs if problem.data.observer_gain is None else ()
    return [
        (problem.dataset.first_rows + row, output)
        for output, name in enumerate(outputs)
        for row in sorted(set(problem.system.get_initial_rows(name)))
    ]


def compute_start_sensitivity(
    problem: FitProblem, values: Floats, data: Samples, table: Floats, rows: Any, output: int
) -> Floats:
    """Return the derivative of `table` by one measured initial value, float[rows, outputs]."""
    step, perturbed_table, output_count = (
        1e-6 * problem.dataset.statistics.units[output],
        data.table.copy(),
        data.weights.shape[1],
    )
    perturbed_table[rows, len(problem.system.inputs) + output] += step
    change = (
        predict_candidates(problem, values[None], data._replace(table=perturbed_table))[
            :, :output_count, 0
        ]
        - table[:, :output_count]
    )
    return np.where(np.isfinite(change), change / step, 0)


def _predict_with_jvp(
    objective: Simulation, values: jax.Array, tangents: jax.Array, data: Samples
) -> Any:
    return jax.jvp(lambda point: objective.compute_predictions(point, data), (values,), (tangents,))


def _compute_psi(
    likelihood: Likelihood, predicted: Any, measured: Any, scale: Any
) -> tuple[Any, Any]:
    """Return half the cost's derivative by each prediction, and the weight at a zero residual."""
    (square,) = likelihood.compute_quadratic_terms(Observation(predicted, measured, scale))
    (zero_residual_square,) = likelihood.compute_quadratic_terms(
        Observation(predicted, predicted, scale)
    )
    return square.residual * square.weight, zero_residual_square.weight + 0 * predicted


class MeasurementIndices(NamedTuple):
    """The measurements that the fit uses, ordered by output and then by row of the joined table."""

    rows: np.ndarray
    outputs: np.ndarray
    experiments: np.ndarray
    weights: Floats  # Zero for a measured initial value that is not scored.
    # Each measured initial value: its row in every experiment, and its output.
    initial_conditions: list[tuple[np.ndarray, int]]

    @classmethod
    def from_problem(cls, problem: FitProblem) -> MeasurementIndices:
        weights, first_rows = problem.data.weights, problem.dataset.first_rows
        starts = find_measured_starts(problem)
        is_used = weights > 0
        for cell in starts:
            is_used[cell] = True
        outputs, rows = np.nonzero(is_used.T)
        experiments = np.searchsorted(first_rows, rows, "right") - 1
        return cls(rows, outputs, experiments, weights[rows, outputs], starts)

    def get_output_slice(self, output: int) -> slice:
        """Return the slice of the cells that belong to `output`."""
        return slice(*np.searchsorted(self.outputs, [output, output + 1]).tolist())

    def find_indices(self, rows: np.ndarray, output: int) -> np.ndarray:
        """Return the indices of the cells of `output` in `rows`."""
        output_cells = self.get_output_slice(output)
        return output_cells.start + np.searchsorted(self.rows[output_cells], rows)


class Linearization:
    """The weighted least-squares problem that approximates a fit near one point.

    Attributes:
        predicted, raw_residuals: The prediction at each cell, and that minus the measurement.
        residuals, weights: Those of the approximation; pseudo-residuals under a robust loss.
        jacobian_norms: The weighted norm of each parameter's Jacobian column.
        basis: float[cells, rank], an orthonormal basis of the weighted Jacobian's range.
        inverse_information_root: float[free parameters, rank]: the step for each column of `basis`.
        null_steps: float[free parameters, :]: likewise for the null space, hence very large.
        is_in_null_space: Which parameters have a component in the null space.
        variance_correction: The factor that corrects the downward bias of a fitted noise variance.
    """

    basis: Floats

    def __init__(self, problem: FitProblem, values: Floats, cells: MeasurementIndices) -> None:
        self.problem, self.values, self.cells = problem, values, cells
        self.is_scored = cells.weights > 0
        self.sample_count = int(np.count_nonzero(self.is_scored))
        self.measured = problem.dataset.measured[cells.rows, cells.outputs]
        is_density = problem.likelihood.is_density
        table, jacobian = compute_jacobian(
            problem, values, problem.data, None if is_density else cells[:2]
        )
        self.predicted = np.where(self.is_scored, table[cells[:2]], self.measured)
        self.raw_residuals = self.residuals = self.predicted - self.measured
        self.weights = cells.weights
        if is_density:
            rows = self._linearize_likelihood(table, jacobian)
        else:
            if not problem.likelihood.is_least_squares:
                self._linearize_robust_loss()
            rows = WeightedRows(self.residuals, self.weights, jacobian)
        sqrt_weights = np.sqrt(rows.weights)
        self._decompose_jacobian(
            np.multiply(rows.jacobian, sqrt_weights[:, None], out=rows.jacobian)
        )

        weighted_residuals = sqrt_weights * rows.residuals
        self.optimum_offset = dot(
            weighted_residuals, self.basis
        )  # From the minimum, in units of `parameter_steps`.
        self.residual_sum_of_squares = float(dot(weighted_residuals, weighted_residuals))
        self.sqrt_weights, self.basis = (
            sqrt_weights[: len(cells.rows)],
            self.basis[: len(cells.rows)],
        )
        # On the same scale as the residuals'.
        self.data_sum_of_squares = float(dot(self.weights, self.measured**2))
        self.degrees_of_freedom, self.variance_correction = (
            self.sample_count - self.basis.shape[1],
            1.0,
        )
        # The loss increase at one classical standard error from the optimum.
        self.loss_per_unit_chi2 = (
            self.residual_sum_of_squares / self.degrees_of_freedom
            if self.degrees_of_freedom > 0
            else 0.0
        )
        if is_density:
            priors = (prior.distribution for _, prior in problem.objective.priors)
            if any(
                distribution.is_nonsmooth
                for distribution in (*problem.objective.likelihoods, *priors)
            ):
                self.optimum_offset = (
                    0 * self.optimum_offset
                )  # The gradient is nonzero at a nonsmooth minimum.
            noise_parameter_count = sum(
                entry.name in problem.analysis.noise_parameters for entry in problem.space.free
            )
            self.degrees_of_freedom = (
                self.degrees_of_freedom + noise_parameter_count
                if noise_parameter_count
                else KNOWN_NOISE_DOF
            )
            self.variance_correction = (
                self.sample_count / max(self.degrees_of_freedom, 1)
                if noise_parameter_count
                else 1.0
            )
            self.loss_per_unit_chi2 = 0.5 * self.variance_correction / self.sample_count

    def _linearize_likelihood(self, table: Floats, jacobian: Floats) -> WeightedRows:
        """Return Fisher scoring rows: for the cells, then noise parameters and priors."""
        cell_rows, extra_rows = compute_information_rows(
            self.problem, self.values, table, jacobian, self.cells
        )
        self.residuals, self.weights, self.table, self.jacobian = (
            cell_rows.residuals,
            cell_rows.weights,
            table,
            jacobian,
        )
        return WeightedRows(*map(np.concatenate, zip(cell_rows, extra_rows, strict=True)))

    def _linearize_robust_loss(self) -> None:
        """Set Huber's pseudo-residuals: psi divided by the mean derivative of psi."""
        self.residuals, self.weights = self.raw_residuals.copy(), self.weights.copy()
        for output, scale in enumerate(self.problem.data.loss_scale):
            indices = np.flatnonzero(self.is_scored & (self.cells.outputs == output))
            if not indices.size:
                continue
            raw_residuals, weights = self.raw_residuals[indices], self.weights[indices]
            order = np.argsort(np.abs(raw_residuals))
            # A nonsmooth fit has one zero residual for each parameter.
            if self.problem.likelihood.is_nonsmooth:
                order = order[min(len(self.values), len(indices) // 2) :]
            step = max(
                2 * abs(raw_residuals[order[len(order) // 2]]) * len(indices) ** -0.2,
                abs(scale) / 1e3,
            )
            psi, base_weights = self._evaluate_psi(indices, 0, scale)
            if self.problem.likelihood.is_residual or not (base_weights > 0).all():
                base_weights = np.ones(len(indices))
            # Perturb the measurement, as the prediction may be at the edge of its domain.
            step_sizes = step * np.sqrt(np.median(base_weights) / base_weights)
            forward_values, backward_values = (
                self._evaluate_psi(indices, sign * step_sizes, scale)[0] for sign in (1, -1)
            )
            psi_derivatives = (
                (forward_values - backward_values) / (2 * step_sizes * base_weights)
            )[order]
            is_finite = np.isfinite(psi_derivatives)
            mean_derivative = base_weights * np.average(
                psi_derivatives[is_finite], weights=weights[order][is_finite]
            )
            if (mean_derivative > 0).all():
                self.residuals[indices], self.weights[indices] = (
                    psi / mean_derivative,
                    weights * mean_derivative,
                )

    def _evaluate_psi(self, cells: np.ndarray, shift: Any, scale: float) -> list[Floats]:
        problem, pair = self.problem, (self.predicted[cells], self.measured[cells] - shift)
        padded_arrays = (np.resize(array, problem.data.weights.shape) for array in pair)
        results = backend.call_program(
            _compute_psi, problem.likelihood, *padded_arrays, np.array([scale])
        )
        return [array.ravel()[: len(cells)] for array in results]

    def _decompose_jacobian(self, jacobian: Floats) -> None:
        """Compute the SVD of `jacobian`, with its columns normalized so that units cancel."""
        self.jacobian_norms = compute_column_norms(jacobian)
        scales = np.where(self.jacobian_norms > 0, self.jacobian_norms, 1)
        jacobian /= scales
        basis, sigmas, right_vectors = compute_svd(jacobian)
        rank = int(np.count_nonzero(sigmas > _RANK_TOLERANCE * sigmas[0]))
        step_vectors = right_vectors.T / np.maximum(sigmas, _MIN_SINGULAR_VALUE) / scales[:, None]
        self.basis, self.inverse_information_root, self.null_steps = (
            basis[:, :rank],
            step_vectors[:, :rank],
            step_vectors[:, rank:],
        )
        self.unit_errors = np.linalg.norm(self.inverse_information_root, axis=1)
        self.is_in_null_space = self.has_null_component(np.eye(len(scales)))

    def has_null_component(self, gradients: Floats) -> np.ndarray:
        """Return which rows of gradients[:, free parameters] have a component in the null space."""
        null_norms, range_norms = (
            np.linalg.norm(gradients @ x, axis=1)
            for x in (self.null_steps, self.inverse_information_root)
        )
        return null_norms > 30 * range_norms

    @property
    def loss(self) -> float:
        """The problem's loss at this point."""
        if self.problem.likelihood.is_least_squares:
            return self.residual_sum_of_squares
        return float(self.problem.score_candidates(self.values[None])[0])

    @property
    def classical_errors(self) -> Floats:
        """Standard errors for white noise of constant variance, excluding the null space."""
        return self.unit_errors * np.sqrt(self.loss_per_unit_chi2)

    def predict_loss_reduction(self, is_frozen: np.ndarray) -> float:
        """Return the loss reduction of a Gauss-Newton step with the `is_frozen` values constant."""
        offset = self.optimum_offset
        if is_frozen.any():
            offset = project_out(
                (self.inverse_information_root[is_frozen] * self.jacobian_norms[is_frozen, None]).T,
                offset,
            )[0]
        return float(offset @ offset)

    def compute_prediction_shifts(self, candidates: Floats, cells: slice = slice(None)) -> Floats:
        """Return the prediction changes for one batch of candidates, float[cells, candidates]."""
        table = predict_candidates(self.problem, candidates)[..., : len(candidates)]
        shifts = table[self.cells.rows[cells], self.cells.outputs[cells]]
        return np.where(self.is_scored[cells, None], shifts - self.predicted[cells, None], 0)

    def compute_loss_changes(self, candidates: Floats) -> Floats:
        """Return the increase in weighted squares at each of candidates[:, free parameters]."""
        if self.problem.likelihood.is_density:  # Noise parameters and priors contribute too.
            return self.problem.score_candidates(candidates) - self.loss
        changes = []
        for offset in range(0, len(candidates), BATCH_SIZE):
            shifts = self.compute_prediction_shifts(candidates[offset : offset + BATCH_SIZE])
            changes.append(dot(self.weights, shifts * (shifts + 2 * self.residuals[:, None])))
        return np.nan_to_num(np.concatenate(changes), nan=np.inf, posinf=np.inf)

    @cached_property
    def start_sensitivities(self) -> Floats:
        """float[cells, starts]: each prediction's derivative by its experiment's initial values."""
        problem, cells = self.problem, self.cells
        sensitivities = np.zeros((len(cells.rows), len(cells.initial_conditions)))
        table = np.zeros_like(problem.data.weights)
        table[cells[:2]] = self.predicted
        for sensitivity, start in zip(sensitivities.T, cells.initial_conditions, strict=True):
            change = compute_start_sensitivity(problem, self.values, problem.data, table, *start)[
                cells[:2]
            ]
            sensitivity[:] = np.where(self.is_scored, change, 0)
        return sensitivities
