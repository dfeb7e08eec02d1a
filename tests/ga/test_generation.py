import hashlib
import itertools
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference_ga
from jax.extend.core import jaxprs_in_params

from gajax import ga

GENOME = ga.Genome([13, 9, 16], ["ones_complement", "unsigned", "gray"])
PLAN = ga.Plan(genome=GENOME, population=24, parents=6)
KEY = np.array([1, 2], np.uint32)


def compute_distance(pool):
    """Return integer distances below 2^24, so that every backend gives the same floats."""
    return jnp.abs(ga.decode(pool, GENOME, jnp.int32) - np.array([[0], [300], [9999]])).sum(0) * 1.0


def evolve(generations, rates, plan=PLAN, error_fn=compute_distance, key=KEY):
    def step_generation(state, _):
        state = ga.step(key, state, error_fn, plan, rates)
        return state, state

    return jax.lax.scan(step_generation, ga.init(plan), length=generations)[1]


def collect_states(*args, **kwargs):
    states = jax.tree.map(np.asarray, evolve(*args, **kwargs))
    return [jax.tree.map(lambda leaf, i=i: leaf[i], states) for i in range(len(states.errors))]


def unpack_pool(state):
    return np.asarray(ga.unpack(state.pool, GENOME))


def test_generation_holds_survivors_then_children_of_best_parents():
    plan = replace(PLAN, population=23, reencode_zeros=False)
    for previous_state, next_state in itertools.pairwise(
        collect_states(4, ga.rates(0, None), plan)
    ):
        parents, pool = (
            unpack_pool(previous_state)[reference_ga.rank_errors(previous_state.errors)[:6]],
            unpack_pool(next_state),
        )
        assert (pool[:3] == parents[:3]).all()
        for first_child, second_child in zip(pool[3:13], pool[13:], strict=True):
            pairs = itertools.permutations(parents, 2)
            assert any(
                reference_ga.is_valid_crossover(*p, first_child, second_child, GENOME.bits)
                for p in pairs
            )
        values = np.array(
            [reference_ga.decode_chromosome(c, GENOME.bits, GENOME.encodings) for c in pool]
        )
        assert (next_state.errors == np.abs(values - [0, 300, 9999]).sum(axis=1)).all()


@pytest.mark.slow
@pytest.mark.parametrize("selection", ["rank", "roulette"])
def test_best_error_never_increases(selection):
    states = evolve(200, ga.rates(0.5, 3), replace(PLAN, survival=0.01, selection=selection))
    min_errors = np.asarray(states.errors.min(axis=1))
    assert (states.best_error == np.minimum.accumulate(min_errors)).all()
    assert (compute_distance(states.best.T) == states.best_error).all()
    assert (np.diff(min_errors) <= 0).all() == (selection == "rank")


def test_extinction_keeps_best_and_replaces_other_chromosomes():
    states = collect_states(14, ga.rates(0.02, 4, patience=9), error_fn=lambda pool: jnp.ones(24))
    assert [i for i, state in enumerate(states) if state.went_extinct] == [5, 10]
    pool_before, pool_after = unpack_pool(states[4]), unpack_pool(states[5])
    assert (pool_after[0] == pool_before[0]).all()
    assert (pool_after[1:, None] != pool_before[None]).sum(axis=2).min() > 4
    # An extinction resets `era_stalled`, but not the `stalled` count that stops the run.
    assert (states[5].era_stalled, states[5].stalled) == (0, 5)
    reasons = [ga.stop_reason(state, ga.rates(patience=9)) for state in states]
    assert reasons.index(ga.Stop.PATIENCE) == 9


@pytest.mark.slow
def test_identical_parents_trigger_extinction_except_in_ga1():
    assert evolve(60, ga.rates(0, 1000)).went_extinct.any()
    assert not evolve(60, ga.rates(0, None)).went_extinct.any()


@pytest.mark.slow
def test_extinction_survivor_is_parent_even_if_ranked_last():
    pool = np.zeros((3, 24), np.uint32)
    pool[1, 0] = 511
    errors = np.arange(24, 0, -1, dtype=np.float32)
    state = ga.init(PLAN)._replace(pool=pool, errors=errors, generation=1, went_extinct=True)
    assert ga.step(KEY, state, compute_distance, PLAN, ga.rates(0, None)).pool[1].any()


@pytest.mark.slow
def test_best_chromosome_alternates_zero_encoding():
    states = evolve(200, ga.rates(0.03), error_fn=lambda pool: abs(ga.decode(pool, GENOME)[0]))
    assert states.best_error[-9] == 0
    assert sorted(states.pool[-2:, 0, 0].tolist()) == [0, 2**13 - 1]


def test_the_target_stops_a_run():
    state = ga.init(PLAN)._replace(best_error=np.float32(-1))
    assert ga.stop_reason(state, ga.rates()) == ga.Stop.RUNNING
    assert ga.stop_reason(state, ga.rates(target=-1)) == ga.Stop.RUNNING
    assert ga.stop_reason(state, ga.rates(target=0)) == ga.Stop.TARGET


@pytest.mark.parametrize("by_sorting", [False, True])
@pytest.mark.parametrize("is_nondefault_config", [False, True])
def test_run_matches_golden_hash(by_sorting, is_nondefault_config):
    """The hash must be the same for every backend, JAX version and configuration."""
    with jax.enable_x64(is_nondefault_config), jax.threefry_partitionable(not is_nondefault_config):
        pools = evolve(100, ga.rates(0.02, 5), replace(PLAN, rank_by_sorting=by_sorting)).pool
    assert hashlib.sha256(np.asarray(pools, "<u4").tobytes()).hexdigest()[:16] == "80b69bca74c6672e"


def test_floats_are_only_compared_and_moved():
    def find_float_operations(jaxpr):
        for equation in jaxpr.eqns:
            subjaxprs = list(jaxprs_in_params(equation.params))
            for subjaxpr in subjaxprs:
                yield from find_float_operations(subjaxpr)
            if not subjaxprs and any(v.aval.dtype.kind == "f" for v in equation.outvars):
                yield equation.primitive.name

    def step(state, errors):
        return ga.step(KEY, state, lambda pool: errors, PLAN, ga.rates())

    jaxpr = jax.make_jaxpr(step)(ga.init(PLAN), np.zeros(24, np.float32)).jaxpr
    moves = {"select_n", "gather", "pad", "slice", "broadcast_in_dim", "convert_element_type"}
    assert set(find_float_operations(jaxpr)) <= moves | {
        "dynamic_slice",
        "squeeze",
        "min",
        "reduce_min",
    }


@pytest.mark.slow
def test_vmap_over_keys_and_rates_traces_once():
    chex.clear_trace_counter()
    run = chex.assert_max_traces(lambda key, rates: evolve(30, rates, key=key).pool[-1], n=1)
    run_batch = jax.jit(jax.vmap(run))
    keys = jax.random.split(jax.random.key(0), 2)
    for sweep in ([ga.rates(0.01, 3), ga.rates(0.2, None)], [ga.rates(0.5), ga.rates(0.1, 2)]):
        pools = run_batch(keys, jax.tree.map(lambda *leaves: np.stack(leaves), *sweep))
    assert (pools[1] == evolve(30, sweep[1], key=keys[1]).pool[-1]).all()


def test_survivor_counts_match_paper():
    assert ga.Plan(genome=GENOME).survivors == 30
    assert ga.Plan(genome=GENOME, parents=100, survival=0.29).survivors == 29
