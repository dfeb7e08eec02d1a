"""A covariance-adapting evolution strategy whose population size is a runtime value.

It is CMA-ES with negative weights and Hansen's constants (arXiv:1604.00772), but it updates a
square root of the covariance, as Beyer and Sendhoff's MA-ES does. With no decomposition and no
sort, an entire run compiles as one kernel. The updates depend only on the ranks of the losses.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gajax import ga
from gajax.ga import prng
from gajax.solvers.quasi_newton import LOSS_ROUNDING, LossFunction

BLOCK_SIZE = 8  # The population size is a multiple of this.
MAX_FULL_COVARIANCE_SIZE = 100  # In more dimensions, only the variances are adapted.
_MIN_STD, _MAX_STD = 1e-15, 1e8  # In `StrategyState.units`.


class Hyperparameters(NamedTuple):
    """The CMA-ES constants derived from the dimension and the population size."""

    block_count: Any
    weights: Any  # float[max population], by rank. The positive weights sum to 1.
    effective_mu: Any  # μ_eff
    step_rate: Any  # c_σ
    step_damping: Any  # d_σ
    path_rate: Any  # c_c
    rank_one_rate: Any  # c_1
    rank_mu_rate: Any  # c_μ
    max_stall_generations: Any


class StrategyState(NamedTuple):
    """The state between generations. A sample is mean + units * step * root @ normal."""

    key: Any
    mean: Any
    units: Any
    step: Any
    root: Any  # float[size, size], or its diagonal.
    step_path: Any
    path: Any
    generation: Any
    point: Any  # The best point so far,
    loss: Any  # and its loss.
    least_median: Any
    stalled: Any  # Generations since `least_median` or `loss` decreased.
    is_running: Any


def get_min_population(dimension: int) -> int:
    """Return Hansen's default population size for `dimension`, rounded up to full blocks."""
    return BLOCK_SIZE * math.ceil((4 + int(3 * math.log(dimension))) / BLOCK_SIZE)


def get_max_population(dimension: int) -> int:
    """Return the population capacity of the compiled program for `dimension`."""
    return 1024 if dimension <= MAX_FULL_COVARIANCE_SIZE else 128


@lru_cache(maxsize=256)
def compute_hyperparameters(dimension: int, population: int) -> Hyperparameters:
    """Return the learning rates and weights for `population`, a multiple of `BLOCK_SIZE`."""
    raw_weights = math.log((population + 1) / 2) - np.log(np.arange(1, population + 1))
    positive_weights, negative_weights = raw_weights[raw_weights > 0], raw_weights[raw_weights <= 0]
    effective_mu, negative_mu = (
        group.sum() ** 2 / (group**2).sum() for group in (positive_weights, negative_weights)
    )
    rate_multiplier = 1 if dimension <= MAX_FULL_COVARIANCE_SIZE else (dimension + 2) / 3
    rank_one_rate = rate_multiplier * 2 / ((dimension + 1.3) ** 2 + effective_mu)
    rank_mu_rate = (
        rate_multiplier
        * 2
        * (effective_mu - 1.75 + 1 / effective_mu)
        / ((dimension + 2) ** 2 + effective_mu)
    )
    rank_mu_rate = min(1 - rank_one_rate, rank_mu_rate)
    negative_scale = min(
        1 + rank_one_rate / rank_mu_rate,
        1 + 2 * negative_mu / (effective_mu + 2),
        (1 - rank_one_rate - rank_mu_rate) / (dimension * rank_mu_rate),
    )
    weights = np.zeros(get_max_population(dimension))
    weights[:population] = np.append(
        positive_weights / positive_weights.sum(),
        -negative_scale * negative_weights / negative_weights.sum(),
    )
    step_rate = (effective_mu + 2) / (dimension + effective_mu + 5)
    damping = 1 + 2 * max(0, math.sqrt((effective_mu - 1) / (dimension + 1)) - 1) + step_rate
    path_rate = (4 + effective_mu / dimension) / (dimension + 4 + 2 * effective_mu / dimension)
    rates = map(
        np.float64, (effective_mu, step_rate, damping, path_rate, rank_one_rate, rank_mu_rate)
    )
    max_stall_generations = np.int32(50 + 100 * dimension // population)
    return Hyperparameters._make(
        (np.int32(population // BLOCK_SIZE), weights, *rates, max_stall_generations)
    )


def init_state(key: Any, mean: Any, units: Any, step: float) -> StrategyState:
    """Return the state before the first generation, centered on `mean` with step size `step`."""
    dimension, zero, infinity = len(mean), np.int32(0), np.float64(np.inf)
    root, path = (
        np.eye(dimension) if dimension <= MAX_FULL_COVARIANCE_SIZE else np.ones(dimension),
        np.zeros(dimension),
    )
    remaining_fields = path, path, zero, mean, infinity, infinity, zero, np.True_
    return StrategyState(key, mean, units, np.float64(step), root, *remaining_fields)


def run_generations(
    compute_losses: LossFunction,
    bounds: tuple[jax.Array, jax.Array],
    hyperparameters: Hyperparameters,
    strategy: StrategyState,
    cutoff_loss: jax.Array,
    generations: jax.Array,
) -> StrategyState:
    """Run up to `generations` generations. Stop early on converging far above `cutoff_loss`."""
    dimension, max_block_count = len(strategy.mean), len(hyperparameters.weights) // BLOCK_SIZE

    def run_generation(carry: Any) -> Any:
        previous, *buffers = carry

        def sample_block(block: jax.Array, carry: Any) -> Any:
            key = ga.split(previous.key, 1, previous.generation * max_block_count + block)[0]
            normals = _draw_normals(key, (dimension, BLOCK_SIZE))
            step_vectors = _multiply_by_root(previous.root, normals)
            offsets = previous.step * previous.units[:, None] * step_vectors
            points = reflect_into_bounds(
                previous.mean[:, None] + offsets, *(bound[:, None] for bound in bounds)
            )
            block_losses = compute_losses(points)
            best_index = jnp.argmin(block_losses)
            point = jnp.where(block_losses[best_index] < carry[1], points[:, best_index], carry[0])
            updated_buffers = (
                lax.dynamic_update_index_in_dim(buffer, block_values, block, 0)
                for buffer, block_values in zip(
                    carry[2:], (normals, step_vectors, block_losses), strict=True
                )
            )
            return point, jnp.minimum(block_losses[best_index], carry[1]), *updated_buffers

        initial_carry = previous.point, previous.loss, *buffers
        point, loss, *buffers = lax.fori_loop(
            np.int32(0), hyperparameters.block_count, sample_block, initial_carry
        )
        sums = _compute_weighted_sums(hyperparameters, previous.root, *buffers)
        new_state = _update_distribution(hyperparameters, previous, sums)._replace(
            point=point, loss=loss
        )
        return _update_termination(
            hyperparameters, previous, new_state, sums, cutoff_loss
        ), *buffers

    end_generation, buffer = (
        strategy.generation + generations,
        jnp.zeros((max_block_count, dimension, BLOCK_SIZE)),
    )
    return lax.while_loop(
        lambda carry: carry[0].is_running & (carry[0].generation < end_generation),
        run_generation,
        (strategy, buffer, buffer, buffer[:, 0]),
    )[0]


def _draw_normals(key: jax.Array, shape: tuple[int, int]) -> jax.Array:
    """Draw normals by Box-Muller. jax.random.normal's erfinv cannot compile inside a kernel."""
    words = prng.draw_words(key, (2, shape[0], shape[1] // 2))
    radial, angular = ((words >> 9).astype(jnp.float32) + 0.5) / 2**23
    radius, angle = jnp.sqrt(-2 * jnp.log(radial)), 2 * np.pi * angular
    return jnp.hstack([radius * jnp.cos(angle), radius * jnp.sin(angle)]).astype(jnp.float64)


def _multiply_by_root(root: jax.Array, vectors: jax.Array) -> jax.Array:
    return root[:, None] * vectors if root.ndim == 1 else jnp.sum(root[..., None] * vectors, 1)


def _sum_outer_products(root: jax.Array, step_vectors: jax.Array, normals: jax.Array) -> jax.Array:
    """Return the sum of outer products over the batch axis, or its diagonal if `root` is 1-D."""
    return jnp.sum((step_vectors if root.ndim == 1 else step_vectors[:, None]) * normals, -1)


def reflect_into_bounds(points: jax.Array, lower: jax.Array, upper: jax.Array) -> jax.Array:
    """Return `points` reflected at `lower` and `upper`, so that no sample is discarded."""
    period = 2 * (upper - lower)
    period_count = jnp.floor((points - lower) / period + 0.5)
    points = jnp.where(period < jnp.inf, points - period_count * period, points)
    points = jnp.where(points < lower, 2 * lower - points, points)
    return jnp.where(points > upper, 2 * upper - points, points)


class _WeightedSums(NamedTuple):
    mean_normal: jax.Array  # The weighted mean of the better half's normal draws,
    mean_step: jax.Array  # and of their steps.
    rank_mu_update: jax.Array  # For the covariance root.
    loss_quantiles: jax.Array  # The minimum, median and upper quartile of the losses.


def _compute_weighted_sums(
    hyperparameters: Hyperparameters,
    root: jax.Array,
    normals: jax.Array,
    step_vectors: jax.Array,
    losses: jax.Array,
) -> _WeightedSums:
    dimension, offsets = len(root), jnp.arange(BLOCK_SIZE, dtype=jnp.int32)
    quantile_ranks = (
        jnp.array([[0], [BLOCK_SIZE // 2], [3 * BLOCK_SIZE // 4]]) * hyperparameters.block_count
    )

    def accumulate_block(block: jax.Array, sums: _WeightedSums) -> _WeightedSums:
        block_losses, block_normals, block_steps = (
            losses[block],
            normals[block],
            step_vectors[block],
        )

        def count_better_samples(other_block: jax.Array, better_counts: jax.Array) -> jax.Array:
            other_losses = losses[other_block][:, None]
            is_earlier = other_block * BLOCK_SIZE + offsets[:, None] < block * BLOCK_SIZE + offsets
            return better_counts + jnp.where(
                is_earlier, other_losses <= block_losses, other_losses < block_losses
            )

        better_counts = lax.fori_loop(
            np.int32(0),
            hyperparameters.block_count,
            count_better_samples,
            jnp.zeros((BLOCK_SIZE,) * 2, jnp.int32),
        )
        ranks = better_counts.sum(0)
        weights = hyperparameters.weights[ranks]
        positive_weights = jnp.maximum(weights, 0)
        weights = jnp.where(
            weights > 0, weights, weights * dimension / jnp.sum(block_normals**2, 0)
        )
        return _WeightedSums(
            sums.mean_normal + jnp.sum(positive_weights * block_normals, 1),
            sums.mean_step + jnp.sum(positive_weights * block_steps, 1),
            sums.rank_mu_update + _sum_outer_products(root, weights * block_steps, block_normals),
            sums.loss_quantiles + jnp.sum(jnp.where(ranks == quantile_ranks, block_losses, 0), 1),
        )

    zeros = _WeightedSums(
        jnp.zeros(dimension), jnp.zeros(dimension), jnp.zeros_like(root), jnp.zeros(3)
    )
    return lax.fori_loop(np.int32(0), hyperparameters.block_count, accumulate_block, zeros)


def _update_distribution(
    hyperparameters: Hyperparameters, previous: StrategyState, sums: _WeightedSums
) -> StrategyState:
    def update_path(path: jax.Array, rate: jax.Array, increment: jax.Array) -> jax.Array:
        return (1 - rate) * path + jnp.sqrt(
            hyperparameters.effective_mu * rate * (2 - rate)
        ) * increment

    dimension = len(previous.mean)
    step_path = update_path(previous.step_path, hyperparameters.step_rate, sums.mean_normal)
    expected_norm = math.sqrt(dimension) * (1 - 1 / (4 * dimension) + 1 / (21 * dimension**2))
    norm_ratio = jnp.sqrt(jnp.sum(step_path**2)) / expected_norm
    # While the step size is far too small, the path carries no covariance information.
    path = update_path(
        previous.path,
        hyperparameters.path_rate,
        sums.mean_normal * (norm_ratio < 1.4 + 2 / (dimension + 1)),
    )
    rank_one_update = _sum_outer_products(
        previous.root, _multiply_by_root(previous.root, path[:, None]), path[:, None]
    )
    root_change = hyperparameters.rank_one_rate * (rank_one_update - previous.root)
    root_change += hyperparameters.rank_mu_rate * (
        sums.rank_mu_update - hyperparameters.weights.sum() * previous.root
    )
    log_step_change = jnp.minimum(
        hyperparameters.step_rate / hyperparameters.step_damping * (norm_ratio - 1), 1
    )
    return previous._replace(
        mean=previous.mean + previous.step * previous.units * sums.mean_step,
        step=previous.step * jnp.exp(log_step_change),
        root=previous.root + root_change / 2,
        step_path=step_path,
        path=path,
        generation=previous.generation + 1,
    )


def _update_termination(
    hyperparameters: Hyperparameters,
    previous: StrategyState,
    new_state: StrategyState,
    sums: _WeightedSums,
    cutoff_loss: jax.Array,
) -> StrategyState:
    min_loss, median, upper_quartile = sums.loss_quantiles
    stall_count = jnp.where(
        (new_state.loss < previous.loss) | (median < previous.least_median), 0, previous.stalled + 1
    )
    max_std = new_state.step * jnp.max(jnp.abs(new_state.root))
    # Within a basin, the remaining loss reduction is proportional to the range of the losses.
    has_converged = upper_quartile - min_loss <= LOSS_ROUNDING * jnp.abs(min_loss)
    cannot_reach_cutoff = (new_state.loss - cutoff_loss > 1000 * (upper_quartile - min_loss)) & (
        max_std < 1e-3
    )
    is_std_in_range = (max_std > _MIN_STD) & (max_std < _MAX_STD)
    return new_state._replace(
        least_median=jnp.minimum(median, previous.least_median),
        stalled=stall_count,
        is_running=is_std_in_range
        & ~has_converged
        & ~cannot_reach_cutoff
        & (stall_count < hyperparameters.max_stall_generations),
    )
