"""The traced functions of the search. On a CPU, the sampler and the solver compile separately.

Each takes one block of groups: several starts of one group, or one start of several.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gajax.multistart.genetic_sampler import (
    Restarts,
    SamplerArrays,
    SamplerConfig,
    SamplerState,
    advance_sampler,
    init_sampler,
)
from gajax.multistart.step import (
    GroupConstants,
    SearchState,
    get_preliminary_criteria,
    step_search,
)
from gajax.objective.batch_data import BatchData
from gajax.objective.simulation import Samples
from gajax.solvers.levenberg_marquardt import (
    Solutions,
    SolverConfig,
    SolverState,
    advance_solver,
    solve_locally,
)


class BatchStage(NamedTuple):
    """A continuation `Stage` as arrays, which each data set applies to its own rows."""

    row_fraction: Any
    min_rows: Any
    observer_gain: Any
    smoothing: Any
    is_surrogate: Any


def get_stage_samples(
    samples: Samples, datasets: BatchData | None, stage: BatchStage | None
) -> Samples:
    """Return the data of a block. Data that all groups share is already at its stage."""
    if datasets is None:
        return samples
    if stage is None:
        return datasets.merge_samples(samples)
    row_count = jnp.maximum(jnp.ceil(stage.row_fraction * datasets.row_count), stage.min_rows)
    row_count = jnp.minimum(row_count.astype(np.int32), datasets.row_count)
    weights = datasets.weights
    if datasets.surrogate_weights is not None:
        weights = jnp.where(stage.is_surrogate, datasets.surrogate_weights, weights)
    is_inside = jnp.arange(len(weights))[:, None, None] < samples.row_ranges[0, 0] + row_count
    datasets = datasets._replace(weights=jnp.where(is_inside, weights, 0), row_count=row_count)
    smoothing = jnp.maximum(stage.smoothing * datasets.output_stds, samples.smoothing[:, None])
    data = datasets.merge_samples(samples)._replace(smoothing=smoothing)
    if data.observer_gain is None:
        return data
    return data._replace(observer_gain=jnp.maximum(stage.observer_gain, data.observer_gain))


def _merge_axes(state: Any) -> Any:
    """Turn each [..., starts, groups] into [..., batch]."""
    return jax.tree.map(lambda x: lax.collapse(x, x.ndim - 2), state)


def _split_axes(state: Any, example: Any) -> Any:
    return jax.tree.map(lambda x, template_leaf: x.reshape(template_leaf.shape), state, example)


def sample_block(
    config: SamplerConfig,
    *,
    samples: Samples,
    stage: BatchStage | None,
    arrays: SamplerArrays,
    knots: Any,
    restarts: Restarts,
    step_range: tuple[Any, Any],
    values: tuple[Any, Any],
    state: SamplerState,
    datasets: BatchData | None = None,
) -> SamplerState:
    """Apply `advance_sampler`. `values` is its incumbents and defaults."""
    data = get_stage_samples(samples, datasets, stage)
    arguments = arrays, restarts, knots, *values, _merge_axes(state), step_range
    return _split_axes(advance_sampler(config, data, *arguments), state)


def solve_block(
    config: SolverConfig,
    *,
    samples: Samples,
    stage: BatchStage | None,
    bounds: Any,
    weight_decay: Any,
    is_free: Any,
    step_count: Any,
    criteria: Any,
    state: SolverState,
    datasets: BatchData | None = None,
) -> SolverState:
    """Apply `advance_solver`."""
    data = get_stage_samples(samples, datasets, stage)
    arguments = bounds, _merge_axes(state), is_free, criteria, step_count, weight_decay
    return _split_axes(advance_solver(config, data, *arguments), state)


def solve_to_convergence(
    config: SolverConfig,
    *,
    samples: Samples,
    bounds: Any,
    is_free: Any,
    starts: tuple[Any, Any],
    datasets: BatchData,
) -> Solutions:
    """Solve the original problem in one call. `starts` is each group's values and criteria."""
    (values, criteria), data = starts, datasets.merge_samples(samples)
    solutions = solve_locally(config, data, bounds, values, is_free, criteria)
    return Solutions(*(array[..., None, :] for array in solutions))


class StepConfig(NamedTuple):
    """The static arguments of a fused step."""

    sampler: SamplerConfig  # Its solver is that of the preliminary stages.
    solver: SolverConfig
    preliminary_iterations: int


class _TracedOperations(NamedTuple):
    """The `StepOperations` of a block with one start for each group."""

    config: StepConfig
    samples: Samples
    stages: BatchStage | None  # Stacked. The sampler uses the first.
    preliminary_count: Any  # How many of them precede the original problem.
    arrays: SamplerArrays
    restarts: Restarts
    is_independent: Any
    knots: Any
    datasets: BatchData
    constants: GroupConstants
    find_integration_artifacts: Any = None

    def _get_samples(self, index: Any) -> Samples:
        stage = jax.tree.map(lambda array: array[index], self.stages)
        return get_stage_samples(self.samples, self.datasets, stage)

    def sample_starts(self, incumbent_values: Any) -> Any:
        sampler = self.config.sampler
        state = init_sampler(sampler, len(incumbent_values), incumbent_values.shape[1], jnp)
        values = incumbent_values, self.constants.defaults
        step_range = np.uint32(0), self.restarts.step_count[0]
        arguments = self.arrays, self.restarts, self.knots, *values, state, step_range
        return advance_sampler(sampler, self._get_samples(0), *arguments).values[:, None]

    def solve_starts(self, starts: Any, cutoff_losses: Any) -> Solutions:
        config, criteria, starts = self.config, self.constants.criteria, starts[:, 0]
        bounds, is_free = self.arrays.bounds, ~self.arrays.is_integer[:, None]

        def solve_stage(index: Any, starts: Any) -> Any:
            solver, data = config.sampler.solver, self._get_samples(index)
            is_surrogate = solver != config.solver
            limits = get_preliminary_criteria(criteria, config.preliminary_iterations, is_surrogate)
            return solve_locally(solver, data, bounds, starts, is_free, limits).values

        if self.stages is not None:
            starts = lax.fori_loop(np.int32(0), self.preliminary_count, solve_stage, starts)
        return solve_to_convergence(
            config.solver,
            samples=self.samples,
            bounds=bounds,
            is_free=is_free,
            starts=(starts, criteria._replace(cutoff_loss=cutoff_losses)),
            datasets=self.datasets,
        )


def step_block(config: StepConfig, *, state: SearchState, **arguments: Any) -> SearchState:
    """Apply `step_search` as one program. `arguments` are the fields of `_TracedOperations`."""
    operators = _TracedOperations(config, **arguments)
    return step_search(operators, operators.constants, state)[0]
