"""The time loop, which simulates a batch of candidates and accumulates their losses."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from gajax.equations.exact import create_rounding_barrier
from gajax.models.ode.rosenbrock import SharedStepTolerance
from gajax.models.system import Rows, System
from gajax.objective.distributions import Prior
from gajax.objective.likelihoods import Likelihood, Observation, SquaredError
from gajax.objective.normal_equations import Accumulator, PendingRows, accumulate_rows
from gajax.objective.observers import Observer
from gajax.parameters import Layout
from gajax.parameters.axes import AsinhAxes


class Samples(NamedTuple):
    """The traced data of a fit. Experiments are concatenated, with unscored rows between them."""

    table: Any  # float[rows, columns]: the system's inputs, then its outputs, NaN where missing.
    weights: Any  # float[rows, outputs]: each sample's weight in the loss.
    row_ranges: Any  # int32[experiments, 3]: first row, rows to simulate, and rows available.
    fixed: Any  # The values of fixed parameters.
    loss_scale: Any  # float[outputs]
    smoothing: Any  # float[outputs]; see Observation.smoothing.
    observer_gain: Any | None = None  # See Rows.observer_gain.
    resolution: Any | None = None  # See Rows.resolution.
    censoring: Any | None = None  # float[rows, outputs] or None; see Observation.censoring.
    prior_weight: Any = None  # If there are priors: the weight of one sample in the loss.
    # Set for a stiff ODE. `compute_gram` then takes finite differences between candidates that
    # share their integration steps.
    axes: AsinhAxes | None = None


_DIFFERENCE_STEP = (
    1e-6  # In axis coordinates. Rounding in stiff rates would dominate a smaller step.
)

# Takes the accumulated value, the rows, and the prediction of each output. With derivatives, it
# also takes each prediction's float[parameters, batch].
_Accumulate = Callable[..., Any]


@dataclass(frozen=True)
class Simulation:
    """The static objective of a fit. All methods take values as float[free parameters, batch]."""

    system: System
    layout: Layout
    likelihoods: tuple[Likelihood, ...]  # One for each output.
    observer: Observer | None = None
    priors: tuple[tuple[str, Prior], ...] = ()  # Each with the name that it applies to.
    unroll: int = 1
    # With a length, the loop is a lax.scan, which supports reverse mode and suits accelerators.
    # With None, it runs to the end of each row range, so a new window or length needs no
    # compilation.
    length: int | None = None
    is_ragged: bool = False  # Whether a row range may be shorter than `length`.
    steps: int | None = None  # An ODE's steps per row, if that count must be static.
    is_exact: bool = False  # Whether to round each step of the loss in the same way everywhere.
    is_rematerialized: bool = False  # Whether reverse mode stores only each row's state.
    has_missing_values: bool = (
        True  # False promises a positive weight for every sample that a loop visits.
    )

    has_residuals = True

    def compute_losses(self, values: jax.Array, data: Samples) -> jax.Array:
        """Return each candidate's loss. For the mean square, it is the paper's error (2.3)."""

        def add_cost(total_cost: jax.Array, rows: Rows, predictions: list[jax.Array]) -> jax.Array:
            return total_cost + self._compute_row_cost(data, rows, predictions)

        total_cost = self._accumulate_experiments(
            add_cost, _create_batch_zeros(values), values, data, self.unroll
        )
        if not self.priors:
            return total_cost

        def add_priors(experiment: Any, total_cost: jax.Array) -> jax.Array:
            experiment_values = self.compute_prior_values(
                self.layout.select_experiment(values, experiment), data
            )
            costs = (
                prior.compute_cost(x)
                for (_, prior), x in zip(self.priors, experiment_values, strict=True)
            )
            return total_cost + data.prior_weight * sum(costs)

        return _run_loop(len(data.row_ranges), add_priors, total_cost)

    def run_custom_loop(self, values: jax.Array, data: Samples, experiment: Any, loop: Any) -> Any:
        """Simulate one `experiment` with the caller's `loop(advance, (state, losses), rows)`.

        `advance(carry, n)` runs row n. Return the second element of the result of `loop`.
        """

        def add_cost(total_cost: jax.Array, rows: Rows, predictions: list[jax.Array]) -> jax.Array:
            return total_cost + self._compute_row_cost(data, rows, predictions)

        return self._simulate_experiment(
            add_cost, _create_batch_zeros(values), values, data, experiment, loop
        )

    def compute_predictions(self, values: jax.Array, data: Samples) -> jax.Array:
        """Return float[rows, outputs + extras, batch]. Rows not simulated are undefined."""

        def write_row(table: jax.Array, rows: Rows, predictions: list[jax.Array]) -> jax.Array:
            return lax.dynamic_update_index_in_dim(table, jnp.stack(predictions), rows.k, 0)

        column_count = len(self.system.outputs) + len(self.system.extras)
        initial_table = jnp.zeros((len(data.table), column_count, values.shape[-1]), values.dtype)
        return self._accumulate_experiments(write_row, initial_table, values, data)

    def compute_gram(
        self, values: jax.Array, data: Samples, indices: tuple[int, ...]
    ) -> tuple[jax.Array, jax.Array]:
        """Return the losses, and the `normal_equations` matrix for the values at `indices`.

        With per-experiment values, there is one matrix each: float[:, :, experiments, batch].
        """
        if data.axes is not None and values.shape[-1] > 1:
            return _map_candidates(
                lambda candidate: self.compute_gram(candidate, data, indices), values
            )
        local_indices = self._get_local_indices(indices)
        loop = partial(
            accumulate_rows, sum(1 + likelihood.arity for likelihood in self.likelihoods)
        )

        def add_sample_terms(
            pending_rows: Accumulator | PendingRows, rows: Rows, predictions: Any, derivatives: Any
        ) -> Any:
            observations = self.iterate_observations(data, rows, predictions)
            for output, (likelihood, weight, sample) in enumerate(observations):
                output_derivatives = [
                    derivatives[column] for column in self.get_prediction_columns(output)
                ]
                for term in likelihood.compute_quadratic_terms(sample):
                    row = term.combine_changes(output_derivatives), term.residual + rows.zeros
                    pending_rows = pending_rows.add_row(*row, weight * term.weight)
            return pending_rows._replace(
                loss=pending_rows.loss + self._compute_row_cost(data, rows, predictions)
            )

        zero_matrix = jnp.zeros(
            (len(local_indices) + 1, len(local_indices) + 1, values.shape[-1]), values.dtype
        )
        is_shared = self.layout.by_experiment is None

        def add_experiment(experiment: Any, sums: Any) -> Any:
            total_cost, gram = sums
            start = total_cost, gram if is_shared else zero_matrix
            start = self._add_priors(
                *start, self.layout.select_experiment(values, experiment), data, local_indices
            )
            total_cost, experiment_gram = self._simulate_experiment(
                add_sample_terms, start, values, data, experiment, loop, local_indices
            )
            if is_shared:
                return total_cost, experiment_gram
            return total_cost, lax.dynamic_update_index_in_dim(
                gram, experiment_gram[:, :, None], experiment, 2
            )

        gram = (
            zero_matrix
            if is_shared
            else jnp.repeat(zero_matrix[:, :, None], len(data.row_ranges), 2)
        )
        return _run_loop(len(data.row_ranges), add_experiment, (_create_batch_zeros(values), gram))

    def compute_prior_values(self, experiment_values: jax.Array, data: Samples) -> list[jax.Array]:
        """Return the quantity that each prior applies to, from float[values, batch]."""
        constants = self.system.compute_constants(
            self.layout.split_by_name(experiment_values, data.fixed)
        )
        return [constants[name] + _create_batch_zeros(experiment_values) for name, _ in self.priors]

    def _add_priors(
        self,
        total_cost: jax.Array,
        gram: jax.Array,
        experiment_values: jax.Array,
        data: Samples,
        indices: Any,
    ) -> tuple[jax.Array, jax.Array]:
        if not self.priors:
            return total_cost, gram
        unit_vectors = jnp.eye(len(experiment_values))[np.array(indices), :, None] + jnp.zeros_like(
            experiment_values
        )

        def differentiate_along(direction: jax.Array) -> Any:
            return jax.jvp(
                lambda x: self.compute_prior_values(x, data), (experiment_values,), (direction,)
            )

        values, derivatives = jax.vmap(differentiate_along, out_axes=(None, 0))(unit_vectors)
        for (_, prior), value, derivative in zip(self.priors, values, derivatives, strict=True):
            term = prior.compute_quadratic_term(value)
            row = jnp.vstack([derivative, term.residual]) * jnp.sqrt(
                data.prior_weight * term.weight
            )
            row = jnp.where(jnp.isfinite(row), row, 0)
            total_cost, gram = (
                total_cost + data.prior_weight * prior.compute_cost(value),
                gram + row[:, None] * row,
            )
        return total_cost, gram

    @property
    def as_least_squares(self) -> Simulation:
        """This simulation with the squared error as its loss, and no priors."""
        return replace(self, likelihoods=(SquaredError(),) * len(self.likelihoods), priors=())

    @property
    def for_inference(self) -> Simulation:
        """This simulation with the quadratic terms that standard errors require."""
        priors = [
            (name, replace(prior, distribution=prior.distribution.for_inference))
            for name, prior in self.priors
        ]
        likelihoods = (likelihood.for_inference for likelihood in self.likelihoods)
        return replace(self, likelihoods=(*likelihoods,), priors=(*priors,))

    def get_block_indices(self, indices: tuple[int, ...]) -> np.ndarray:
        """Return int[experiments, :]: the position in `indices` of each experiment's Gram rows."""
        experiment_indices = np.array(self.layout.by_experiment)[
            :, list(self._get_local_indices(indices))
        ]
        return np.searchsorted(indices, experiment_indices)

    def get_prediction_columns(self, output: int) -> list[int]:
        """Return the prediction columns of `output`, then those of its likelihood's arguments."""
        first_column = len(self.likelihoods) + sum(
            likelihood.arity for likelihood in self.likelihoods[:output]
        )
        return [output, *range(first_column, first_column + self.likelihoods[output].arity)]

    def _get_local_indices(self, indices: tuple[int, ...]) -> tuple[int, ...]:
        """Convert `indices` of the free values into indices of one experiment's values."""
        if self.layout.by_experiment is None:
            return indices
        requested_indices = set(indices)
        return tuple(
            i for i, index in enumerate(self.layout.by_experiment[0]) if index in requested_indices
        )

    def iterate_observations(
        self, data: Samples, rows: Rows, predictions: list[jax.Array]
    ) -> Iterator[tuple[Likelihood, jax.Array, Observation]]:
        """Yield each output's likelihood, weight and `Observation` at `rows`."""
        for output, likelihood in enumerate(self.likelihoods):
            weight = rows._replace(table=data.weights).get_cell(output)
            measured = rows.get_cell(self.system.get_column_index(self.system.outputs[output]))
            raw_values = (
                measured,
                *(predictions[column] for column in self.get_prediction_columns(output)),
            )
            # Only missing measurements are skipped: a NaN prediction must make the loss NaN.
            measured, predicted, *arguments = (
                jnp.where(weight > 0, x, 0.5) if self.has_missing_values else x for x in raw_values
            )
            censoring = (
                None
                if data.censoring is None
                else rows._replace(table=data.censoring).get_cell(output)
            )
            likelihood_fields = (
                data.loss_scale[output],
                data.smoothing[output],
                tuple(arguments),
                censoring,
            )
            yield likelihood, weight, Observation(predicted, measured, *likelihood_fields)

    def _compute_row_cost(
        self, data: Samples, rows: Rows, predictions: list[jax.Array]
    ) -> jax.Array:
        round_result = rows.round_result or (lambda value: value)
        costs = []
        for likelihood, weight, sample in self.iterate_observations(data, rows, predictions):
            cost = round_result(weight * round_result(likelihood.compute_cost(sample)))
            costs.append(cost if likelihood.is_residual else jnp.where(weight > 0, cost, 0))
        return sum(costs[1:], costs[0])

    def _advance_state(self, params: Any, state: Any, rows: Rows) -> tuple[Any, list[jax.Array]]:
        state, reported_values = (self.observer or self.system).advance_state(params, state, rows)
        output_count = len(self.likelihoods)
        return state, [
            *self.likelihoods[0].apply_link(reported_values[:output_count]),
            *reported_values[output_count:],
        ]

    def _accumulate_experiments(
        self,
        accumulate: _Accumulate,
        accumulator: Any,
        values: jax.Array,
        data: Samples,
        unroll: int = 1,
    ) -> Any:
        def add_experiment(experiment: Any, accumulator: Any) -> Any:
            return self._simulate_experiment(
                accumulate,
                accumulator,
                values,
                data,
                experiment,
                partial(self._loop_over_rows, unroll),
            )

        return _run_loop(len(data.row_ranges), add_experiment, accumulator)

    def _simulate_experiment(
        self,
        accumulate: _Accumulate,
        accumulator: Any,
        values: jax.Array,
        data: Samples,
        experiment: Any,
        loop: Callable[..., Any],
        indices: tuple[int, ...] | None = None,
    ) -> Any:
        """Simulate one experiment, with forward-mode derivatives for any `indices`."""
        difference_steps = None
        if indices is not None and data.axes is not None:
            difference_steps = self.layout.select_experiment(
                _DIFFERENCE_STEP * data.axes.compute_jacobian(values), experiment
            )
        values = self.layout.select_experiment(values, experiment)
        if indices is not None and difference_steps is not None:
            values, accumulate = self._create_difference_batch(
                accumulate, values, difference_steps, indices
            )
            data, indices = data._replace(resolution=SharedStepTolerance(data.resolution)), None
        first_row, row_count, available_rows = data.row_ranges[experiment]
        params = self.layout.split_by_name(values, data.fixed)

        resolution = self.steps or data.resolution
        round_result = (
            create_rounding_barrier((first_row >> 30).astype(jnp.int64)) if self.is_exact else None
        )

        def get_rows(k: jax.Array) -> Rows:
            return Rows(
                data.table,
                k,
                _create_batch_zeros(values),
                data.observer_gain,
                first_row,
                resolution,
                round_result,
            )

        if indices is None:
            initial_state = (self.observer or self.system).initialize_state(
                params, get_rows(first_row)
            )
        else:
            directions = self._create_tangents(values, data, indices)
            initial_state = _differentiate_forward(
                lambda p, _: (
                    (self.observer or self.system).initialize_state(
                        params | p, get_rows(first_row)
                    ),
                    None,
                ),
                params,
                directions,
            )
            initial_state = initial_state[0][0], initial_state[1][0]

        def advance_row(carry: Any, n: jax.Array) -> Any:
            state, accumulator = carry
            rows = get_rows(first_row + self._get_row_index(n, row_count, available_rows))
            if indices is None:
                state, predictions = self._advance_state(params, state, rows)
                return state, accumulate(accumulator, rows, predictions)
            if (
                self.system.is_formula
                and not self.observer
                and len(indices) >= 8 * len(self.system.outputs)
            ):
                compute_outputs = lambda p: self._advance_state(params | p, state[0], rows)[1]  # noqa: E731
                return state, accumulate(
                    accumulator,
                    rows,
                    *_differentiate_reverse(
                        compute_outputs, params, self._get_parameter_names(indices)
                    ),
                )
            step_result = _differentiate_forward(
                lambda p, s: self._advance_state(params | p, s, rows), params, directions, *state
            )
            # Without the barrier, XLA recomputes the step for the state, the loss and each
            # derivative.
            (state, predictions), (tangent, derivatives) = lax.optimization_barrier(step_result)
            return (state, tangent), accumulate(accumulator, rows, predictions, derivatives)

        return loop(advance_row, (initial_state, accumulator), row_count)[1]

    def _create_difference_batch(
        self,
        accumulate: _Accumulate,
        values: jax.Array,
        difference_steps: jax.Array,
        indices: tuple[int, ...],
    ) -> tuple[jax.Array, _Accumulate]:
        """Return a candidate batched with one perturbation per index, and `accumulate` for it."""
        batch_size = -(-(1 + len(indices)) // 8) * 8
        is_perturbed = np.arange(len(values))[:, None] == np.resize([-1, *indices], batch_size)
        batch = values + jnp.where(is_perturbed, difference_steps, 0)
        inverse_steps = 1 / (values + difference_steps - values)[np.array(indices)]

        def add_differences(accumulator: Any, rows: Rows, predictions: list[jax.Array]) -> Any:
            derivatives = [
                (y[1 : 1 + len(indices), None] - y[0]) * inverse_steps for y in predictions
            ]
            base_predictions = [y[:1] for y in predictions]
            return accumulate(
                accumulator, rows._replace(zeros=rows.zeros[:1]), base_predictions, derivatives
            )

        return batch, add_differences

    def _get_row_index(
        self, n: jax.Array, row_count: jax.Array, available_rows: jax.Array
    ) -> jax.Array:
        """Return the row for iteration `n`. A memoryless model subsamples by golden-ratio steps."""
        if self.system.is_dynamic or self.length is not None:
            return n
        hashed_index = n.astype(jnp.uint32) * np.uint32(0x9E3779B9)
        sampled_row = (hashed_index.astype(jnp.int64) * available_rows >> 32).astype(n.dtype)
        return jnp.where(row_count < available_rows, sampled_row, n)

    def _create_tangents(self, values: jax.Array, data: Samples, indices: tuple[int, ...]) -> Any:
        """Return the tangents, [indices, *shape, batch], of each parameter in `indices`."""
        unit_vectors = jnp.asarray(indices)[:, None] == jnp.arange(len(values))
        unit_vectors = jnp.broadcast_to(
            unit_vectors[..., None], (len(indices), *values.shape)
        ).astype(values.dtype)
        tangents = jax.vmap(lambda direction: self.layout.split_by_name(direction, data.fixed))(
            unit_vectors
        )
        return {name: tangents[name] for name in self._get_parameter_names(indices)}

    def _get_parameter_names(self, indices: tuple[int, ...]) -> list[str]:
        names_by_index = {slot.start: slot.name for slot in self.layout.slots if not slot.is_fixed}
        return [names_by_index[index] for index in indices if index in names_by_index]

    def _loop_over_rows(
        self, unroll: int, advance: Callable[..., Any], carry: Any, row_count: jax.Array
    ) -> Any:
        # An unrolled iteration may overrun the row range into the unscored rows that follow it.
        def advance_unrolled(iteration: jax.Array, carry: Any) -> Any:
            for offset in range(unroll):
                carry = advance(carry, iteration * unroll + offset)
            return carry

        def scan_iteration(carry: Any, iteration: jax.Array) -> tuple[Any, None]:
            if self.is_ragged:
                return lax.cond(
                    iteration * unroll < row_count,
                    advance_unrolled,
                    lambda _, c: c,
                    iteration,
                    carry,
                ), None
            return advance_unrolled(iteration, carry), None

        if self.length is None:
            return lax.fori_loop(
                np.int32(0), (row_count + unroll - 1) // unroll, advance_unrolled, carry
            )
        return self.scan_rows(
            scan_iteration, carry, jnp.arange(-(-self.length // unroll), dtype=jnp.int32)
        )

    def scan_rows(self, body: Callable[..., Any], carry: Any, rows: jax.Array) -> Any:
        """Return the last carry of a `lax.scan`, whose body is rematerialized if so configured."""
        if self.is_rematerialized:
            body = jax.checkpoint(body, prevent_cse=False)
        return lax.scan(body, carry, rows)[0]


def _create_batch_zeros(values: jax.Array) -> jax.Array:
    return jnp.zeros(values.shape[-1], values.dtype)


def _run_loop(iteration_count: int, body: Callable[[Any, Any], Any], carry: Any) -> Any:
    return (
        body(0, carry) if iteration_count == 1 else lax.fori_loop(0, iteration_count, body, carry)
    )


def _map_candidates(function: Callable[[jax.Array], Any], values: jax.Array) -> Any:
    """Apply `function` to each float[values, 1] column. A NaN column is skipped, and gives NaN."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(values[:, :1])

    def evaluate_candidate(candidate: jax.Array) -> Any:
        nan_results = [jnp.full(shape.shape, jnp.nan, shape.dtype) for shape in shapes]
        return lax.cond(
            jnp.isnan(candidate[0]), lambda _: nan_results, jaxpr_as_fun(jaxpr), candidate[:, None]
        )

    return tuple(
        jnp.moveaxis(output[..., 0], 0, -1) for output in lax.map(evaluate_candidate, values.T)
    )


def _differentiate_forward(
    function: Callable[[Any, Any], Any],
    params: Any,
    directions: Any,
    state: Any = None,
    tangent: Any = None,
) -> tuple[Any, Any]:
    """Return `function(parameters, state)`, a (state, outputs) pair, and its derivatives.

    The derivatives are along `directions`. A state's `tangent` has None for each integer leaf.
    """

    def select_float_leaves(state: Any) -> Any:
        return jax.tree.map(lambda x: x if jnp.issubdtype(x.dtype, jnp.inexact) else None, state)

    def evaluate_function(varied_params: Any, float_state: Any) -> Any:
        full_state = jax.tree.map(
            lambda old_leaf, new_leaf: old_leaf if new_leaf is None else new_leaf,
            state,
            float_state,
        )
        new_state, outputs = function(varied_params, full_state)
        return (select_float_leaves(new_state), outputs), new_state

    def differentiate_along(*tangents: Any) -> Any:
        (_, outputs), derivatives, new_state = jax.jvp(
            evaluate_function, (varied_params, select_float_leaves(state)), tangents, has_aux=True
        )
        return (new_state, outputs), derivatives

    varied_params = {name: params[name] for name in directions}
    return jax.vmap(differentiate_along, out_axes=(None, 0))(directions, tangent)


def _differentiate_reverse(
    function: Callable[[Any], Any], params: Any, names: list[str]
) -> tuple[Any, Any]:
    """Return a formula's outputs and their derivatives by `names`, in one pass per output."""
    outputs, compute_vjp = jax.vjp(function, {name: params[name] for name in names})
    derivatives = []
    for output in range(len(outputs)):
        (gradients,) = compute_vjp([jnp.full_like(y, i == output) for i, y in enumerate(outputs)])
        derivatives.append(
            jnp.vstack([gradients[name].reshape(-1, len(outputs[0])) for name in names])
        )
    return lax.optimization_barrier((outputs, derivatives))
