"""The generation kernel compared with `ga.step`, on a GPU or else in the emulator."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gajax
from gajax import backend, ga
from gajax.methods import genetic_kernel
from gajax.methods.genetic_kernel import KernelShape
from gajax.methods.genetic_kernel_shape import choose_shape
from gajax.parameters import Grid

# Each case is (genome, plan settings, rates). Short genes produce ties, zeros and identical
# parents.
CASES = {
    "the paper's": (ga.Genome([13] * 4, "ones_complement"), {}, {}),
    "odd sizes": (
        ga.Genome([3, 20, 7], ["ones_complement", "gray", "unsigned"]),
        {"population": 33, "parents": 4},
        {"extinction_after": 3, "mutation": 0.1},
    ),
    "stagnant": (ga.Genome([2], "ones_complement"), {"population": 9, "parents": 2}, {}),
    "all mate, no extinction": (
        ga.Genome([32, 5]),
        {"population": 300, "parents": 300, "survival": 0},
        {"extinction_after": None, "patience": 5},
    ),
    "many genes": (ga.Genome([6] * 13), {"population": 130, "parents": 7}, {"target": 3.5}),
}


def compute_losses(values, data):
    """Return integer losses, to avoid rounding, and NaN for some candidates."""
    error_sum = jnp.abs(jnp.floor(values) - data).sum(axis=0)
    return jnp.where(values[0] > 2.5, jnp.nan, error_sum)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [KernelShape(32, 3), KernelShape(128, 1)], ids=["32x3", "128x1"])
@pytest.mark.parametrize("case", CASES)
def test_kernel_is_bitwise_equal_to_ga_step(case, shape):
    genome, settings, rates = CASES[case]
    plan, rates = ga.Plan(genome=genome, **settings), ga.rates(**rates)
    ones = np.ones((len(genome.bits), 1))
    grid = Grid(-ones, 4 / 2.0**genome.lengths, -9 * ones, 9 * ones, None, None)
    keys, last_generations = np.arange(8, dtype=np.uint32).reshape(4, 2), np.int32([40, 40, 7, 0])

    @jax.jit
    def step(key, state):
        compute_errors = lambda pool: compute_losses(
            grid.to_values(ga.decode(pool, genome, np.float64)), ones
        )
        return ga.step(key, state, compute_errors, plan, rates)

    initial_state = ga.init(plan, np.float64)
    block = jax.tree.map(lambda x: np.stack([x] * len(keys)), initial_state)
    with jax.default_device(jax.devices()[0]), backend.pin_jax_config():
        settings = compute_losses, plan, shape, 25, (ones, grid, rates)
        evolve = jax.jit(partial(genetic_kernel.evolve_block, *settings))
        intermediate_state, *first_history = evolve(keys, last_generations, block)
        actual, *second_history = evolve(
            keys, last_generations - intermediate_state.generation, intermediate_state
        )
    errors, extinct = map(np.hstack, zip(first_history, second_history, strict=True))
    with backend.pin_jax_config():
        for seed, key in enumerate(keys):
            state = initial_state
            while state.generation < last_generations[seed] and not ga.stop_reason(state, rates):
                state = step(key, state)
                assert errors[seed, state.generation - 1] == state.best_error
                assert extinct[seed, state.generation - 1] == state.went_extinct
            for leaf, expected in zip(actual, state, strict=True):
                np.testing.assert_array_equal(leaf[seed], expected)


@pytest.mark.parametrize(
    ("settings", "genes", "expected"),
    [
        ({}, 24, True),
        ({}, 200, False),
        ({"population": 10_000}, 2, False),
        ({"selection": "roulette"}, 2, False),
        ({"mutate": lambda key, pool, *_: pool}, 2, False),
    ],
)
def test_kernel_needs_the_default_operators_and_a_small_pool(settings, genes, expected):
    plan = gajax.GA(**settings).create_plan(ga.Genome([13] * genes))
    assert genetic_kernel.supports_plan(plan, np.dtype(np.float32)) == expected


@pytest.mark.slow
def test_largest_supported_pool_compiles_within_the_shared_memory_limit():
    mosaic = pytest.importorskip("jax.experimental.mosaic.gpu.core")

    plans = [ga.Plan(genome=ga.Genome([20, 20]), population=n) for n in range(2000, 5000, 7)]
    plan = [x for x in plans if genetic_kernel.supports_plan(x, np.float32)][-1]
    byte_count = genetic_kernel.count_shared_bytes(plan, np.float32)
    assert 0.9 * 101_376 < byte_count <= 101_376  # The limit of consumer GPUs.

    def lower_kernel(limit):
        ones = np.ones((2, 1), np.float32)
        shared_arguments = ones, Grid(*[ones] * 4, None, None), ga.rates()
        evolve = partial(
            genetic_kernel.evolve_block, compute_losses, plan, KernelShape(), 1, shared_arguments
        )
        seed = np.zeros(2, np.uint32), np.int32(1), ga.init(plan)
        with backend.pin_jax_config(), mosaic.artificial_shared_memory_limit(limit):
            traced_program = jax.jit(evolve).trace(*jax.tree.map(lambda x: x[None], seed))
            return traced_program.lower(lowering_platforms=("cuda",)).as_text()

    assert "mosaic_gpu" in lower_kernel(byte_count)
    with pytest.raises(ValueError, match="exceeds available shared memory"):
        lower_kernel(byte_count - 1)


@pytest.mark.parametrize(
    ("population", "seed_count", "sample_count", "is_fused"),
    [(240, 1, 100_000, True), (2000, 4, 10_000, False), (2000, 1024, 10_000, True)],
)
def test_few_large_populations_get_a_thread_for_each_chromosome(
    population, seed_count, sample_count, is_fused
):
    plan = ga.Plan(genome=ga.Genome([14] * 4), population=population)
    shape = choose_shape(plan, np.float32, seed_count, sample_count, 14, True, True)
    assert (shape is not None) == is_fused
