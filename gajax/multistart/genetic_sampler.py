"""Starts for the local solver: each is the best chromosome of a short run of the GA.

A run uses the operators of Yao and Sethares (1994). Its parents are the best chromosomes so far.
Children are bred and scored a few at a time, so that only the parents are stored, and the same code
serves the starts of one seed, a block of data sets, or one GPU thread.

The last axis of a traced array is the batch: the starts of one group, or one start of each group.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gajax import ga
from gajax.backend.tracing import inline_jit_calls
from gajax.ga import prng
from gajax.ga.operators import create_tail_mask
from gajax.parameters import Grid
from gajax.solvers.levenberg_marquardt import SolverConfig

FROM_INCUMBENT, FROM_DEFAULT = -1, -2  # Values of `Restarts.sources` that name no gene.
_MAX_GOLDEN_DIMENSION = 8
_WORDS_PER_DRAW = 2**19  # Three draws for each of up to 2,048 steps have distinct counters.


class SamplerConfig(NamedTuple):
    """The static arguments of the sampler."""

    solver: SolverConfig
    genome: ga.Genome
    population: int
    parent_count: int
    children_per_step: int  # For each start. It divides `population`.

    @property
    def steps_per_generation(self) -> int:
        return self.population // self.children_per_step


class Restarts(NamedTuple):
    """What one iteration samples. Each array ends with an axis of 1 that indexes the group."""

    key: Any  # uint32[2]
    iteration: Any  # uint32
    step_count: Any  # uint32
    sources: Any  # int32[parameters, starts]: the gene that sets each value, or a constant above.
    interpolation_fractions: (
        Any  # float[starts]: below 1, the fraction of the way from the incumbent to go.
    )
    is_positive: Any  # bool[parameters]: which are drawn from positive values only. Or None.


class SamplerState(NamedTuple):
    """A resumable run for each start."""

    parents: Any  # uint32[genes, parents, batch]: the best when this generation began.
    chromosomes: Any  # The same: the best so far, by increasing loss.
    losses: Any  # float[parents, batch]
    values: Any  # float[parameters, batch]: those of the best. Linear ones are not solved.


class SamplerArrays(NamedTuple):
    """The traced arguments that all groups share."""

    bounds: Any
    is_integer: Any  # bool[parameters]
    grid: Grid  # Without its knots.
    mutation_table: Any


def init_sampler(
    config: SamplerConfig, parameter_count: int, batch_size: int, xp: Any
) -> SamplerState:
    """Return the state before the first step, for `parameter_count` parameters."""
    population = xp.zeros((len(config.genome.bits), config.parent_count, batch_size), np.uint32)
    losses = xp.full((config.parent_count, batch_size), np.inf)
    return SamplerState(population, population, losses, xp.zeros((parameter_count, batch_size)))


def advance_sampler(
    config: SamplerConfig,
    data: Any,
    arrays: SamplerArrays,
    restarts: Restarts,
    knots: jax.Array,
    incumbents: jax.Array,
    defaults: jax.Array,
    state: SamplerState,
    step_range: tuple[Any, Any],
) -> SamplerState:
    """Take the steps in `step_range`. The result does not depend on their division among calls.

    Args:
        knots: float[genes, knots, groups], the quantiles from which genes select values.
        incumbents, defaults: float[parameters, groups], for the values that no gene sets.
    """
    solver, restarts = config.solver, jax.tree.map(lambda array: array[..., 0], restarts)
    bounds = tuple(end_step[:, None] for end_step in arrays.bounds)

    @inline_jit_calls
    def decode_values(children: jax.Array) -> jax.Array:
        sources, radii = (
            _tile_last_axis(x, config.children_per_step)
            for x in (restarts.sources, restarts.interpolation_fractions)
        )
        gene_values = _look_up_values(arrays.grid, knots, ga.decode(children, config.genome, float))
        genes = jnp.broadcast_to(jnp.maximum(sources, 0), (len(sources), children.shape[-1]))
        sampled_values = jnp.take_along_axis(
            gene_values, genes.astype(np.uint32), 0, "promise_in_bounds"
        )
        if restarts.is_positive is not None:
            sampled_values = jnp.where(
                restarts.is_positive[:, None], jnp.abs(sampled_values), sampled_values
            )
        local_values = incumbents + jnp.where(
            arrays.is_integer[:, None], 0, radii * (sampled_values - incumbents)
        )
        unsampled_values = jnp.where(sources == FROM_INCUMBENT, incumbents, defaults)
        return jnp.where(
            sources < 0, unsampled_values, jnp.where(radii < 1, local_values, sampled_values)
        )

    def take_step(step: jax.Array, state: SamplerState) -> SamplerState:
        is_new_generation = lax.rem(step, np.uint32(config.steps_per_generation)) == 0
        parents = lax.select(is_new_generation, state.chromosomes, state.parents)
        # Without the barriers, XLA recomputes these for each use.
        children = lax.optimization_barrier(
            _create_offspring(config, arrays, restarts, parents, step)
        )
        values = lax.optimization_barrier(decode_values(children))
        if solver.linear:
            losses = solver.solve_linear(values, data, bounds)[1]
        else:
            losses = solver.objective.compute_losses(values, data)
        return _insert_offspring(state._replace(parents=parents), children, values, losses)

    first_step, bound = step_range
    return lax.fori_loop(first_step, jnp.minimum(bound, restarts.step_count), take_step, state)


def _tile_last_axis(array: jax.Array, repeat_count: int) -> jax.Array:
    """Tile the last axis. `jnp.tile` is an operation that a CPU kernel cannot hold."""
    return jnp.broadcast_to(
        array[..., None, :], (*array.shape[:-1], repeat_count, array.shape[-1])
    ).reshape(*array.shape[:-1], -1)


def _look_up_values(grid: Grid, knots: jax.Array, gene_integers: jax.Array) -> jax.Array:
    if knots.shape[-1] == 1:
        return grid._replace(knots=knots[..., 0]).to_values(gene_integers)

    def look_up_group(knots: jax.Array, gene_integers: jax.Array) -> jax.Array:
        return grid._replace(knots=knots).to_values(gene_integers[:, None])[:, 0]

    return jax.vmap(look_up_group, -1, -1)(knots, gene_integers)


@inline_jit_calls
def _create_offspring(
    config: SamplerConfig, arrays: SamplerArrays, restarts: Restarts, parents: Any, step: Any
) -> jax.Array:
    """Return one step's children, uint32[genes, children * batch]. Groups share the draws."""
    genome, (gene_count, parent_count, batch_size) = config.genome, parents.shape
    child_count = config.children_per_step * len(restarts.interpolation_fractions)
    key = restarts.key + np.array([0, 0x9E3779B9], np.uint32) * (restarts.iteration + np.uint32(1))
    pairing, splicing, mutation = (
        prng.HashStream(key, (step * np.uint32(3) + np.uint32(n)) * np.uint32(_WORDS_PER_DRAW))
        for n in range(3)
    )
    batch_indices = np.tile(np.arange(batch_size, dtype=np.uint32), config.children_per_step)
    first_parents, second_parents = (
        parents.reshape(gene_count, -1)
        .at[:, ranks * np.uint32(batch_size) + batch_indices]
        .get(mode="promise_in_bounds")
        for ranks in ga.pair_up(pairing, parent_count, child_count)  # type: ignore[arg-type]
    )
    tails = create_tail_mask(prng.draw_words(splicing, (gene_count, child_count)), genome.lengths)
    no_bits = jnp.zeros((gene_count, child_count), np.uint32)
    flips = ga.mutate(mutation, no_bits, genome, arrays.mutation_table)  # type: ignore[arg-type]
    children = first_parents ^ ((first_parents ^ second_parents) & tails) ^ flips
    is_first = step < config.steps_per_generation
    return jnp.where(is_first, _draw_first_generation(config, restarts, step), children)


def _draw_first_generation(config: SamplerConfig, restarts: Restarts, step: Any) -> jax.Array:
    """Return the next points of one randomly shifted Kronecker sequence over all iterations.

    With independent draws, a region that they missed would be missed for every data set.
    """
    genome, start_count = config.genome, np.uint32(len(restarts.interpolation_fractions))
    children, starts = np.divmod(
        np.arange(config.children_per_step * start_count, dtype=np.uint32), start_count
    )
    indices = (restarts.iteration * start_count + starts) * np.uint32(config.population)
    indices += step * np.uint32(config.children_per_step) + children
    shifts = prng.draw_words(prng.HashStream(restarts.key, np.uint32(0)), (len(genome.bits), 1))
    gene_integers = (shifts + _compute_strides(len(genome.bits)) * indices) >> (32 - genome.lengths)
    return jnp.where(
        genome.has_encoding("gray"), gene_integers ^ (gene_integers >> 1), gene_integers
    )


def _compute_strides(stride_count: int) -> Any:
    """Return uint32[count, 1]: inverse powers of the generalized golden ratio, as fractions of 2³².

    In many dimensions those are nearly equal, so the further genes get arbitrary strides.
    """
    dimension, ratio = min(stride_count, _MAX_GOLDEN_DIMENSION), 2.0
    for _ in range(64):
        ratio = (1 + ratio) ** (1 / (dimension + 1))
    strides = np.random.SeedSequence(0).generate_state(stride_count)
    strides[:dimension] = 2.0**32 * ratio ** -np.arange(1, dimension + 1)
    return strides[:, None]


def _insert_offspring(state: SamplerState, children: Any, values: Any, losses: Any) -> SamplerState:
    """Insert each child among the best chromosomes, before any that it ties with."""
    batch_size = state.losses.shape[-1]

    @inline_jit_calls
    def insert_child(index: Any, state: SamplerState) -> SamplerState:
        child, child_values, loss = (
            lax.dynamic_slice_in_dim(array, index * np.uint32(batch_size), batch_size, -1)
            for array in (children, values, losses)
        )
        loss = ga.finite_or_inf(loss)

        def shift_rows_down(array: jax.Array, first_entry: jax.Array) -> jax.Array:
            return jnp.concatenate([first_entry[..., None, :], array[..., :-1, :]], axis=-2)

        previous = shift_rows_down(state.losses, jnp.full_like(loss, -np.inf))

        def insert_sorted(array: jax.Array, new_entry: jax.Array) -> jax.Array:
            shifted_array = jnp.where(
                loss <= previous, shift_rows_down(array, new_entry), new_entry[..., None, :]
            )
            return jnp.where(loss <= state.losses, shifted_array, array)

        return state._replace(
            chromosomes=insert_sorted(state.chromosomes, child),
            losses=insert_sorted(state.losses, loss),
            values=jnp.where(loss <= state.losses[0], child_values, state.values),
        )

    if (child_count := len(losses) // batch_size) == 1:
        return insert_child(np.uint32(0), state)
    return lax.fori_loop(np.uint32(0), np.uint32(child_count), insert_child, state)
