"""Batched checks of solutions: standard errors, identifiability, and integration accuracy."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gajax.inference.batched.residuals import Residuals, sum_rows
from gajax.inference.identifiability import CHI2_THRESHOLD, MAX_RELATIVE_ERROR
from gajax.inference.linearization import KNOWN_NOISE_DOF
from gajax.multistart.accelerator import Program
from gajax.multistart.batch_plan import BatchPlan
from gajax.multistart.sampling_grids import KNOT_COUNT
from gajax.objective.batch_data import BatchData
from gajax.objective.integrator_check import compute_allowed_error
from gajax.objective.likelihoods import Observation
from gajax.objective.simulation import Samples, Simulation
from gajax.solvers.least_squares import solve_linear
from gajax.solvers.quadratic import eliminate_unknowns

_RIDGE = 1e-14  # On a unit diagonal. It gives a direction with no effect a huge, finite variance.
_PROBE_KNOTS = (
    1,
    KNOT_COUNT // 2,
    KNOT_COUNT - 2,
)  # Near both ends of a parameter's search, and in its middle.
# A term that fits only noise can reduce χ² this much, as its parameters adapt to the noise.
_REDUNDANT_TERM_CHI2 = 3 * CHI2_THRESHOLD
_EXACT_TOLERANCE = 1e-5  # Residuals below this fraction of an output's scale are rounding error.
_MAX_PATTERN_INPUTS = 3


class CheckConfig(NamedTuple):
    """The static arguments of `check_block`."""

    objective: Simulation
    searched: Simulation  # The objective without its constant terms.
    linear: tuple[int, ...]
    probed: tuple[int, ...]  # The indices of the parameters that have knots.
    starts: tuple[tuple[int, int], ...]  # The row and the output of each measured start.
    noise_parameters: int
    pattern_columns: tuple[int, ...]  # The inputs against which residuals are tested.


class Checks(NamedTuple):
    """The check results of each data set in a batch."""

    losses: Any
    errors: Any  # float[free parameters]: inf for an unidentifiable one.
    degrees_of_freedom: Any
    loss_per_unit_chi2: Any  # The loss increase at one standard error from the optimum.
    is_patterned: Any  # See `NoiseEstimate` for this and `is_suspect`.
    is_suspect: Any
    integration_error_ratio: Any  # The integration error divided by its tolerance.
    noise_stds: Any  # float[outputs], under a loss with a corner.
    covariance: Any  # float[free parameters, free parameters]
    is_autocorrelated: Any
    chi_squared: Any  # NaN unless the noise level is known.
    pattern_tests: Any  # float[tests, 3]: the results of `Residuals.test_polynomial`.


def create_check_program(plan: BatchPlan) -> Program:
    """Return `check_block`, and its static and constant arguments under `plan`."""
    problem, config, system, starts = plan.problem, plan.config, plan.problem.system, []
    # One-step prediction is conditional on the measured past, so it has no error from there.
    for output, name in enumerate(system.outputs if plan.samples.observer_gain is None else ()):
        offset = system.lead_rows * system.starts_at_rest
        starts += [(offset + row, output) for row in sorted(set(system.get_initial_rows(name)))]
    excluded_names = {*system.sparse_inputs, *problem.description.constants}
    inputs = [
        x for x in system.inputs if x not in excluded_names and (x == "t" or not system.is_dynamic)
    ]
    static = CheckConfig(
        problem.objective,
        config.solver.objective,
        config.linear_indices,
        config.searched_indices,
        tuple(starts),
        int(config.is_noise.sum()),
        tuple(map(system.get_column_index, inputs[:_MAX_PATTERN_INPUTS])),
    )
    constants = {"samples": plan.samples, "bounds": config.bounds}
    return check_block, static, constants | {"is_integer": problem.space.is_integer}


def check_block(
    config: CheckConfig,
    *,
    samples: Samples,
    bounds: Any,
    is_integer: Any,
    datasets: BatchData,
    knots: Any,
    parameters: tuple[jax.Array, jax.Array],
) -> Checks:
    """Compute the statistics that `Fits` reports for a solution, and those for calibration.

    `parameters` is the values and their typical scales, which are NaN where they are unknown.
    """
    (values, scales), data = parameters, datasets.merge_samples(samples)
    objective, parameter_count = config.objective.for_inference, len(values)
    outputs = _linearize_outputs(config, is_integer, data, values)
    losses = objective.compute_losses(values, data)
    full_gram: Any = sum(gram for output in outputs for gram in output.grams)
    gram, gradient = full_gram[:parameter_count, :parameter_count], full_gram[:parameter_count, -1]
    if objective.priors:
        empty_data = data._replace(row_ranges=data.row_ranges * np.array([1, 0, 0], np.int32))
        priors = objective.compute_gram(values, empty_data, tuple(range(parameter_count)))[1]
        gram, gradient = gram + priors[:-1, :-1], gradient + priors[:-1, -1]
    inverse, rank = _invert_gram(gram)

    start_outputs = np.array([-1] * parameter_count + [output for _, output in config.starts])
    noise_estimates = [
        output.estimate_noise(start_outputs == index) for index, output in enumerate(outputs)
    ]
    dof = datasets.sample_count - rank
    if objective.likelihoods[0].is_density:
        noise_parameter_count = config.noise_parameters
        dof = (
            dof + noise_parameter_count
            if noise_parameter_count
            else jnp.full_like(dof, KNOWN_NOISE_DOF)
        )
        loss_per_unit_chi2 = 0.5 / (
            jnp.maximum(dof, 1) if noise_parameter_count else datasets.sample_count
        )
        variances, score_covariance = [loss_per_unit_chi2] * len(outputs), loss_per_unit_chi2 * gram
    else:
        loss_per_unit_chi2 = full_gram[-1, -1] / jnp.maximum(dof, 1)
        # An output with too few samples for its own variance uses the pooled one.
        variances = [
            jnp.where(item.degrees_of_freedom < 3, loss_per_unit_chi2, item.variance)
            for item in noise_estimates
        ]
        score_covariance = sum(
            x * item.gram[:parameter_count, :parameter_count]
            for x, item in zip(variances, noise_estimates, strict=True)
        )
        kurtosis_factor = jnp.stack([item.kurtosis_factor for item in noise_estimates]).max(axis=0)
        dof = jnp.fmax(dof / kurtosis_factor, jnp.minimum(dof, 2))
    for index, (_, output) in enumerate(config.starts, parameter_count):
        effect = full_gram[:parameter_count, index]
        score_covariance += (
            effect[:, None] * effect * variances[output] / outputs[output].start_weight
        )
    covariance = jnp.sum(
        jnp.sum(inverse[:, :, None] * score_covariance, axis=1)[:, None] * inverse, axis=2
    )
    # The remaining distance to the optimum, as at a bound.
    optimum_offset = jnp.sum(inverse * gradient, axis=1)
    covariance += optimum_offset[:, None] * optimum_offset
    errors = jnp.sqrt(jnp.maximum(_get_diagonal(covariance), 0))

    data_sum_of_squares = sum(
        sum_rows(item.precisions * item.sample.measured**2) for item in outputs
    )
    is_unidentifiable = _find_weakly_identified(
        bounds, scales, values, gram, inverse, loss_per_unit_chi2, data_sum_of_squares
    ) | (dof < 1)
    # A parameter with zero derivative, such as the c of (x > c), is tested only by probing.
    is_stepwise = (_get_diagonal(gram) == 0) & _is_in_probe_range(config, knots, values)
    min_loss = (
        losses if config.searched == objective else config.searched.compute_losses(values, data)
    )
    loss_threshold = (
        min_loss + _REDUNDANT_TERM_CHI2 * loss_per_unit_chi2 + 1e-18 * data_sum_of_squares
    )
    # A factor consistent with zero starts at zero, as its term may be huge at a probe.
    is_linear = np.isin(np.arange(parameter_count), config.linear)[:, None]
    may_vanish = is_linear & (values**2 < 16 * _get_diagonal(inverse) * loss_per_unit_chi2)
    start = jnp.where(may_vanish, jnp.clip(0, *bounds)[:, None], values)
    is_unidentifiable = (is_unidentifiable & ~is_stepwise) | _find_insensitive(
        config, bounds, is_integer, data, knots, start, loss_threshold
    )
    errors = jnp.where(is_unidentifiable, jnp.inf, jnp.where(is_stepwise, jnp.nan, errors))

    rms_residuals = jnp.stack([item.compute_rms(item.sample.residual) for item in outputs])
    flags = jnp.array([(item.is_patterned, item.is_suspect) for item in noise_estimates])
    is_patterned, is_suspect = (
        flags & (rms_residuals > _EXACT_TOLERANCE * datasets.output_stds)[:, None]
    ).any(axis=0)
    has_corner = objective.likelihoods[0].is_nonsmooth
    tests = [
        jnp.stack(output.test_polynomial(data.table[:, column])) * is_inexact
        for output, is_inexact in zip(
            outputs, rms_residuals > _EXACT_TOLERANCE * datasets.output_stds, strict=True
        )
        for column in config.pattern_columns
    ]
    has_known_noise = (
        not config.noise_parameters
        and data.censoring is None
        and all(
            item.is_density and not (item.is_robust or item.is_nonsmooth)
            for item in objective.likelihoods
        )
    )
    chi_squared = (
        sum(item.compute_chi_squared() for item in outputs) if has_known_noise else jnp.nan
    )
    return Checks(
        covariance=covariance,
        is_autocorrelated=jnp.stack([item.autocorrelation > 0 for item in noise_estimates]).any(
            axis=0
        ),
        chi_squared=chi_squared + jnp.zeros_like(losses),
        pattern_tests=jnp.stack(tests) if tests else None,
        losses=losses,
        errors=errors,
        degrees_of_freedom=dof,
        loss_per_unit_chi2=loss_per_unit_chi2,
        is_patterned=is_patterned,
        is_suspect=is_suspect,
        integration_error_ratio=_compute_integration_error_ratio(
            objective, datasets, data, values, outputs, rms_residuals
        ),
        noise_stds=jnp.stack([item.noise_std for item in outputs]) if has_corner else None,
    )


def _linearize_outputs(
    config: CheckConfig, is_integer: Any, data: Samples, values: Any
) -> list[Residuals]:
    """Return each output's residuals, with derivatives by `values` and by each measured start."""
    objective, parameter_count = config.objective.for_inference, len(values)
    first_output = len(objective.system.inputs)

    def predict_outputs(perturbed_values: jax.Array) -> jax.Array:
        table = data.table
        for shift, (row, output) in zip(
            perturbed_values[parameter_count:], config.starts, strict=True
        ):
            cells = np.arange(table[..., 0].size).reshape(*table.shape[:2], 1)
            table += jnp.where(cells == row * table.shape[1] + first_output + output, shift, 0)
        return objective.compute_predictions(
            perturbed_values[:parameter_count], data._replace(table=table)
        )

    point = jnp.pad(values, ((0, len(config.starts)), (0, 0)))
    tangents = jnp.eye(len(point)) * jnp.pad(
        ~is_integer, (0, len(point) - parameter_count), constant_values=1
    )

    def compute_jvp(tangent: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.jvp(predict_outputs, (point,), (tangent[:, None] + 0 * point,))

    table, jacobian = jax.vmap(compute_jvp, out_axes=(None, 2))(tangents)
    outputs = []
    for output, likelihood in enumerate(objective.likelihoods):
        columns, weights = objective.get_prediction_columns(output), data.weights[:, output]
        column_values = (
            data.table[:, first_output + output],
            *(table[:, column] for column in columns),
        )
        measured, predicted, *arguments = (jnp.where(weights > 0, x, 0.5) for x in column_values)
        censoring = None if data.censoring is None else data.censoring[:, output]
        sample = Observation(
            predicted, measured, data.loss_scale[output], 0.0, (*arguments,), censoring
        )
        jacobians = [jacobian[:, column] for column in columns]
        outputs.append(Residuals(likelihood, weights, sample, jacobians, parameter_count))
    return outputs


def _get_diagonal(matrix: jax.Array) -> jax.Array:
    return jnp.stack([row[index] for index, row in enumerate(matrix)])


def _invert_gram(gram: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the inverse and rank of `gram`, scaled to a unit diagonal so that units cancel."""
    parameter_count, curvatures = len(gram), _get_diagonal(gram)
    scales = jnp.where(curvatures > 0, lax.rsqrt(curvatures), 0)
    identity = jnp.eye(parameter_count)[..., None] + jnp.zeros_like(gram)
    augmented_matrix = jnp.concatenate(
        [gram * scales * scales[:, None] + _RIDGE * identity, identity], axis=1
    )
    reduced_matrix, pivots = eliminate_unknowns(augmented_matrix, range(parameter_count))
    rank = jnp.sum((pivots > 100 * _RIDGE) & (curvatures > 0), axis=0)
    return reduced_matrix[:, parameter_count:] * scales * scales[:, None], rank


def _find_weakly_identified(
    bounds: Any,
    scales: Any,
    values: Any,
    gram: Any,
    inverse: Any,
    loss_per_unit_chi2: Any,
    data_sum_of_squares: Any,
) -> jax.Array:
    """Return a mask of parameters with no independent effect, or one far below the noise."""
    curvatures, variances, magnitudes = _get_diagonal(gram), _get_diagonal(inverse), jnp.abs(values)
    sensitivity_scales = jnp.minimum(
        jnp.sqrt(data_sum_of_squares / curvatures), 1e3 * jnp.maximum(magnitudes, 1)
    )
    typical_scales = jnp.maximum(magnitudes, jnp.where(scales > 0, scales, sensitivity_scales))
    max_errors = jnp.minimum(
        MAX_RELATIVE_ERROR * typical_scales, (bounds[1] - bounds[0])[:, None] / 2
    )
    inflation = variances * curvatures
    is_rank_deficient = ~((inflation > 0) & (inflation < 0.01 / _RIDGE))
    return is_rank_deficient | (variances * loss_per_unit_chi2 > max_errors**2)


def _is_in_probe_range(config: CheckConfig, knots: Any, values: Any) -> jax.Array:
    knots_by_index = dict(zip(config.probed, knots, strict=True))
    return jnp.stack(
        [
            (knots_by_index[i][_PROBE_KNOTS[0]] <= x) & (x <= knots_by_index[i][_PROBE_KNOTS[-1]])
            if i in knots_by_index
            else x != x
            for i, x in enumerate(values)
        ]
    )


def _find_insensitive(
    config: CheckConfig,
    bounds: Any,
    is_integer: Any,
    data: Samples,
    knots: Any,
    values: Any,
    loss_threshold: Any,
) -> jax.Array:
    """Return a mask of parameters that do not affect the loss once linear ones are refitted.

    The midpoint of a flat curve has a finite derivative, so the Jacobian misses this.
    """
    objective, column_bounds = config.searched, tuple(bound[:, None] for bound in bounds)
    indices = np.arange(len(values))[:, None]

    def probe_parameter(is_insensitive: jax.Array, probe_spec: Any) -> Any:
        def update_tally(tally: Any, probe_values: jax.Array) -> Any:
            probe_values = jnp.where(is_integer[:, None], jnp.round(probe_values), probe_values)
            probed_point = jnp.where(indices == probe_spec[0], probe_values, values)
            if config.linear:
                probed_point, losses = solve_linear(
                    objective, config.linear, probed_point, data, column_bounds
                )
            if not config.linear or not objective.likelihoods[0].is_least_squares:
                losses = objective.compute_losses(probed_point, data)
            # An overflow is inconclusive, as it occurs even in a term that is multiplied by zero.
            return (
                tally[0] + (losses <= loss_threshold),
                tally[1] | (losses > loss_threshold) & (losses < np.inf),
            ), None

        start = jnp.zeros(loss_threshold.shape, int), jnp.zeros(loss_threshold.shape, bool)
        tie_count, is_refuted = lax.scan(update_tally, start, probe_spec[1])[0]
        return is_insensitive | (indices == probe_spec[0]) & (tie_count > 1) & ~is_refuted, None

    empty_mask = jnp.zeros(values.shape, bool)
    if not config.probed:
        return empty_mask
    probe_values = jnp.stack([knots[:, knot] for knot in _PROBE_KNOTS], axis=1)
    return lax.scan(probe_parameter, empty_mask, (np.array(config.probed), probe_values))[0]


def _compute_integration_error_ratio(
    objective: Simulation,
    datasets: BatchData,
    data: Samples,
    values: Any,
    outputs: Any,
    rms_residuals: Any,
) -> jax.Array:
    """Return the difference from a run with shorter steps, divided by the allowed error."""
    if datasets.reference_resolution is None:
        return jnp.zeros_like(datasets.sample_count)
    reference = objective.compute_predictions(
        values, data._replace(resolution=datasets.reference_resolution)
    )
    errors = [
        item.compute_rms(item.sample.predicted - reference[:, i]) for i, item in enumerate(outputs)
    ]
    tolerance = compute_allowed_error(objective.system, rms_residuals, datasets.output_stds)
    ratios = jnp.stack(errors) / tolerance
    return jnp.where(ratios >= 0, ratios, jnp.inf).max(axis=0)
