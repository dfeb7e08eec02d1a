"""One generation of the algorithm in Section II-C, and its stopping criteria."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from gajax.ga import operators, prng
from gajax.ga.encoding import Genome
from gajax.ga.selection import find_smallest_indices, finite_or_inf, select_by_roulette

NO_LIMIT = np.iinfo(np.int32).max


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The settings that determine the compiled program. Hashable, for use as a static argument."""

    genome: Genome
    population: int = 240  # N
    parents: int = 60  # D
    survival: float = 0.5  # ρ
    selection: Literal["rank", "roulette"] = "rank"
    reencode_zeros: bool = True
    crossover: Callable[..., jax.Array] = operators.crossover
    mutate: Callable[..., jax.Array] = operators.mutate
    # These two are for accelerators. They change the speed, never the result.
    rank_by_sorting: bool = False
    branch_free: bool = False

    def __post_init__(self) -> None:
        if self.selection not in ("rank", "roulette"):
            raise ValueError(f"selection must be 'rank' or 'roulette', not {self.selection!r}.")
        if not 2 <= self.parents <= min(self.population, prng.MAX_CHOICES):
            raise ValueError(
                f"parents={self.parents} must be at least 2, and at most the population "
                f"({self.population}) and {prng.MAX_CHOICES}."
            )
        if not 0 <= self.survival <= 1 or self.survivors >= self.population:
            raise ValueError(
                f"survival={self.survival} must be from 0 to 1, and keep fewer survivors than "
                f"population={self.population}."
            )

    @property
    def survivors(self) -> int:
        """The number of chromosomes copied unchanged: ρD, at least 1; 0 with roulette selection."""
        if self.selection == "roulette":
            return 0
        return max(1, math.floor(round(self.survival * self.parents, 9)))

    @property
    def pairs(self) -> int:
        """The number of parent pairs in a generation. Each produces two children."""
        return -(-(self.population - self.survivors) // 2)


class Rates(NamedTuple):
    """The traced settings, which can change without recompilation. See `rates`."""

    mutation_table: ArrayLike
    extinction_after: ArrayLike
    patience: ArrayLike
    target: ArrayLike


def rates(
    mutation: float = 0.01,
    extinction_after: int | None = 15,
    patience: int | None = None,
    target: float | None = None,
) -> Rates:
    """Return `Rates` for P_m, L_e, L_t and ζ. None disables a rule; GA1 has no extinction."""
    return Rates(
        operators.mutation_table(mutation),
        np.int32(NO_LIMIT if extinction_after is None else min(extinction_after, NO_LIMIT)),
        np.int32(NO_LIMIT if patience is None else min(patience, NO_LIMIT)),
        np.float64(-np.inf if target is None else target),
    )


class State(NamedTuple):
    """The state between generations."""

    pool: Any  # uint32[genes, N]
    errors: Any  # float[N]
    best: Any  # uint32[genes]: the best chromosome so far
    best_error: Any
    generation: Any  # Generations evaluated so far.
    stalled: Any  # Generations since `best_error` decreased: the paper's m.
    era_stalled: Any  # Like `stalled`, but reset by an extinction: the paper's k.
    went_extinct: Any  # Whether this pool came from an extinction.


class Stop(IntEnum):
    """The reason that a run stopped."""

    RUNNING = 0
    TARGET = 1
    PATIENCE = 2


def init(plan: Plan, dtype: DTypeLike = np.float32) -> State:
    """Return the state before the first generation. The first `step` draws the pool."""
    gene_count, zero = len(plan.genome.bits), np.int32(0)
    return State(
        pool=np.zeros((gene_count, plan.population), np.uint32),
        errors=np.full(plan.population, np.inf, dtype),
        best=np.zeros(gene_count, np.uint32),
        best_error=np.full((), np.inf, dtype),
        generation=zero,
        stalled=zero,
        era_stalled=zero,
        went_extinct=np.False_,
    )


def step(
    key: jax.Array,
    state: State,
    error_fn: Callable[[jax.Array], jax.Array],
    plan: Plan,
    rates: Rates,
) -> State:
    """Create and evaluate one generation. `error_fn` maps a pool to its N errors.

    The generation number is folded into `key`, so one key suffices for an entire run.
    """
    state = jax.tree.map(jnp.asarray, state)
    pairing_key, splice_key, mutation_key, immigrant_key = prng.split(key, 4, state.generation)
    parent_indices, first_indices, second_indices = _select_parents(pairing_key, state, plan)
    parents = _take_columns(state.pool, parent_indices)
    is_first = state.generation == 0
    is_stagnant = (parents == parents[:, :1]) | (state.era_stalled >= rates.extinction_after)
    needs_new_pool = jnp.all(is_stagnant & (rates.extinction_after != NO_LIMIT) | is_first)
    is_extinct = needs_new_pool & ~is_first

    def create_offspring() -> jax.Array:
        first_parents, second_parents = jnp.split(
            _take_columns(parents, jnp.concatenate([first_indices, second_indices])), 2, axis=1
        )
        children = plan.crossover(splice_key, first_parents, second_parents, plan.genome)
        children = plan.mutate(mutation_key, children, plan.genome, rates.mutation_table)
        return jnp.concatenate([parents[:, : plan.survivors], children], 1)[:, : plan.population]

    def draw_immigrants() -> jax.Array:
        return operators.immigrate(
            immigrant_key, state.best, plan.genome, plan.population, survives=~is_first
        )

    # Branch before the evaluation, which under vmap would otherwise run twice.
    pool = (
        jnp.where(needs_new_pool, draw_immigrants(), create_offspring())
        if plan.branch_free
        else lax.cond(needs_new_pool, draw_immigrants, create_offspring)
    )
    survivor_count = jnp.where(is_first, 0, jnp.where(is_extinct, 1, plan.survivors))
    if plan.reencode_zeros and "ones_complement" in plan.genome.encodings:
        best_chromosome = pool[:, :1]
        best_chromosome = jnp.where(
            survivor_count > 0,
            operators.reencode_zeros(best_chromosome, plan.genome),
            best_chromosome,
        )
        pool = lax.dynamic_update_slice_in_dim(pool, best_chromosome, 0, axis=1)

    indices = jnp.arange(plan.population, dtype=jnp.int32)
    survivor_errors = jnp.pad(_take_columns(state.errors, parent_indices), (0, plan.population))[
        : plan.population
    ]
    survivor_errors = jnp.where(indices == 0, state.best_error, survivor_errors)
    errors = finite_or_inf(error_fn(pool)).astype(state.errors.dtype)
    return _record_generation(
        state, pool, jnp.where(indices < survivor_count, survivor_errors, errors), is_extinct, plan
    )


def stop_reason(state: State, rates: Rates) -> jax.Array:
    """Return a `Stop` value: the error is below ζ, or has not decreased for L_t generations."""
    stall_reason = jnp.where(state.stalled >= rates.patience, Stop.PATIENCE, Stop.RUNNING)
    return jnp.where(state.best_error < rates.target, Stop.TARGET, stall_reason)


def _select_parents(
    key: jax.Array, state: State, plan: Plan
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the parents' indices in the pool, and each pair's two indices among the parents."""
    pair_count = plan.pairs
    if plan.selection == "roulette":
        pair_indices = jnp.arange(pair_count, dtype=jnp.int32)
        return (
            select_by_roulette(key, state.errors, 2 * pair_count),
            pair_indices,
            pair_indices + pair_count,
        )
    parent_indices = find_smallest_indices(state.errors, plan.parents, plan.rank_by_sorting)
    # The survivor of an extinction, which wins ties, is a parent even if D immigrants have lower
    # errors.
    is_survivor_excluded = state.went_extinct & (
        _take_columns(state.errors, parent_indices[-1]) < state.errors[0]
    )
    parent_indices = jnp.where(
        is_survivor_excluded & (np.arange(plan.parents) == plan.parents - 1), 0, parent_indices
    )
    return parent_indices, *operators.pair_up(key, plan.parents, pair_count)


def _record_generation(
    state: State, pool: jax.Array, errors: jax.Array, is_extinct: jax.Array, plan: Plan
) -> State:
    if plan.rank_by_sorting:  # One launch. On a CPU, two min reductions are faster.
        best_index = lax.argmin(errors, 0, jnp.int32)
    else:
        indices = jnp.arange(errors.size, dtype=jnp.int32)
        best_index = jnp.min(jnp.where(errors == jnp.min(errors), indices, errors.size))
    min_error = _take_columns(errors, best_index)
    best_chromosome = jnp.where(min_error <= state.best_error, pool[:, best_index], state.best)
    return update_counters(state, min_error, is_extinct)._replace(
        pool=pool, errors=errors, best=best_chromosome
    )


def update_counters(state: State, min_error: jax.Array, is_extinct: jax.Array) -> State:
    """Return `state` with its scalar fields updated for a generation with this `min_error`."""
    has_improved = min_error < state.best_error
    return state._replace(
        best_error=jnp.minimum(min_error, state.best_error),
        generation=state.generation + 1,
        stalled=jnp.where(has_improved, 0, state.stalled + 1),
        era_stalled=jnp.where(has_improved | is_extinct, 0, state.era_stalled + 1),
        went_extinct=is_extinct,
    )


def _take_columns(array: jax.Array, indices: jax.Array) -> jax.Array:
    return array.at[..., indices.astype(jnp.uint32)].get(mode="promise_in_bounds")
