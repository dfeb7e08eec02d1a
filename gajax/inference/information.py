"""The Fisher information of the parameters under a likelihood, by sample."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gajax import backend
from gajax.models.system import Rows
from gajax.objective import FitProblem
from gajax.objective.likelihoods import Observation
from gajax.objective.simulation import Samples, Simulation
from gajax.records import Floats


class WeightedRows(NamedTuple):
    """Rows of a weighted least-squares problem."""

    residuals: Floats
    weights: Floats
    jacobian: Floats


def create_observation(problem: FitProblem, table: Floats, output: int, rows: Any) -> Observation:
    """Return the NumPy `Observation` of `output` at `rows` of table[rows, outputs + extras]."""
    predicted, *arguments = (
        table[rows, column] for column in problem.objective.get_prediction_columns(output)
    )
    data, measured = problem.data, problem.dataset.measured[rows, output]
    censoring = None if data.censoring is None else data.censoring[rows, output]
    return Observation(
        predicted, measured, data.loss_scale[output], 0.0, tuple(arguments), censoring
    )


def compute_sample_costs(problem: FitProblem, table: Floats) -> Floats:
    """Return each scored sample's contribution to the loss, float[rows, outputs]."""
    if problem.likelihood.is_least_squares:
        return (table[:, : len(problem.system.outputs)] - problem.dataset.measured) ** 2
    return backend.call_program(_evaluate_costs, problem.objective, table, problem.data)


def compute_information_rows(
    problem: FitProblem, values: Floats, table: Floats, table_jacobian: Floats, cells: Any
) -> tuple[WeightedRows, WeightedRows]:
    """Return the rows for the cells' predictions, and those for other arguments and priors.

    `table_jacobian` is the derivative of `table`, with a last axis of free parameters.
    """
    prediction_rows, extra_rows = [], []
    for output, squares in enumerate(
        backend.call_program(
            _evaluate_quadratic_terms, problem.objective.for_inference, table, problem.data
        )
    ):
        output_cells = cells.get_output_slice(output)
        rows, argument_jacobian = (
            cells.rows[output_cells],
            table_jacobian[cells.rows[output_cells]][
                :, problem.objective.get_prediction_columns(output)
            ],
        )
        is_scored = cells.weights[output_cells] > 0
        prediction_part, *extra_parts = (
            WeightedRows(
                np.where(is_scored, residual[rows], 0),
                np.where(is_scored, cells.weights[output_cells] * weight[rows], 0),
                np.einsum(
                    "ji,ijk->ik",
                    np.nan_to_num(coefficients[:, rows]),
                    argument_jacobian[:, : len(coefficients)],
                ),
            )
            for residual, weight, coefficients in squares
        )
        prediction_rows.append(prediction_part)
        extra_rows += extra_parts
    extra_rows.append(compute_prior_rows(problem, values))
    return _concatenate_rows(prediction_rows), _concatenate_rows(extra_rows)


def compute_prior_rows(problem: FitProblem, values: Floats) -> WeightedRows:
    """Return one least-squares row for each prior in each experiment."""
    if not problem.objective.priors:
        return WeightedRows(np.zeros(0), np.zeros(0), np.zeros((0, len(values))))
    return WeightedRows(
        *backend.call_program(
            _evaluate_prior_rows, problem.objective.for_inference, values, problem.data
        )
    )


def compute_observed_information(
    problem: FitProblem, values: Floats, table: Floats, table_jacobian: Floats
) -> Floats:
    """Return half the observed (not expected) Hessian of the loss."""
    _, weights, jacobian = compute_prior_rows(problem, values)
    information = (weights * jacobian.T) @ jacobian
    for output, hessians in enumerate(
        backend.call_program(_evaluate_hessians, problem.objective, table, problem.data)
    ):
        weights = problem.data.weights[:, output]
        argument_jacobian = table_jacobian[weights > 0][
            :, problem.objective.get_prediction_columns(output)
        ]
        hessians = (hessians * weights / 2)[..., weights > 0]
        information = information + np.einsum(
            "iap,abi,ibq->pq", argument_jacobian, hessians, argument_jacobian, optimize=True
        )
    return information


def _concatenate_rows(row_blocks: list[WeightedRows]) -> WeightedRows:
    return WeightedRows(*(np.concatenate(arrays) for arrays in zip(*row_blocks, strict=True)))


def _create_observations(objective: Simulation, table: jax.Array, data: Samples) -> Any:
    rows = Rows(data.table, jnp.arange(len(table), dtype=jnp.int32), jnp.zeros(len(table)), None)
    return [
        (likelihood, sample)
        for likelihood, _, sample in objective.iterate_observations(data, rows, list(table.T))
    ]


def _evaluate_costs(objective: Simulation, table: jax.Array, data: Samples) -> jax.Array:
    return jnp.column_stack(
        [
            likelihood.compute_cost(sample)
            for likelihood, sample in _create_observations(objective, table, data)
        ]
    )


def _evaluate_quadratic_terms(objective: Simulation, table: jax.Array, data: Samples) -> Any:
    zeros = jnp.zeros(len(table))
    return [
        [
            (
                residual + zeros,
                weight + zeros,
                jnp.stack([coefficient + zeros for coefficient in coefficients]),
            )
            for residual, weight, coefficients in likelihood.compute_quadratic_terms(sample)
        ]
        for likelihood, sample in _create_observations(objective, table, data)
    ]


def _evaluate_hessians(objective: Simulation, table: jax.Array, data: Samples) -> list[jax.Array]:
    def compute_hessian(likelihood: Any, sample: Observation) -> jax.Array:
        def compute_total_cost(arguments: jax.Array) -> jax.Array:
            return likelihood.compute_cost(
                sample._replace(predicted=arguments[0], arguments=(*arguments[1:],))
            ).sum()

        arguments = jnp.stack([sample.predicted, *sample.arguments])
        tangents = jnp.eye(len(arguments))[..., None] + jnp.zeros_like(arguments)
        return jax.vmap(
            lambda tangent: jax.jvp(jax.grad(compute_total_cost), (arguments,), (tangent,))[1]
        )(tangents)

    return [compute_hessian(*pair) for pair in _create_observations(objective, table, data)]


def _evaluate_prior_rows(objective: Simulation, values: jax.Array, data: Samples) -> Any:
    def compute_prior_arguments(values: jax.Array) -> jax.Array:
        indices = objective.layout.by_experiment or [range(len(values))] * len(data.row_ranges)
        return jnp.stack(objective.compute_prior_values(values[np.array(indices).T], data))

    squares = [
        prior.compute_quadratic_term(x)
        for (_, prior), x in zip(objective.priors, compute_prior_arguments(values), strict=True)
    ]
    residuals, weights = (jnp.concatenate(arrays) for arrays in [*zip(*squares, strict=True)][:2])
    return (
        residuals,
        data.prior_weight * weights,
        jax.jacfwd(compute_prior_arguments)(values).reshape(-1, len(values)),
    )
