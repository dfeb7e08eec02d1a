import itertools

import equinox as eqx
import jax
import numpy as np
import pytest
from cases import ARX, NOISY, B, build_problem

import gajax
from gajax.methods.starts import StartSampler
from gajax.objective import Setup

KEYS = np.arange(10, dtype=np.uint32).reshape(5, 2)


def create_module(key):
    return eqx.nn.MLP(1, "scalar", 2, 1, key=key)


@pytest.mark.slow
def test_initializer_is_called_once_for_all_seeds():
    calls = []

    def initialize(key):
        calls.append(key)
        return create_module(key)

    step = lambda net, state, row: (state, net(row["u"][None]))
    problem = build_problem(Setup(model=gajax.Model(step, create_module(jax.random.key(0)))), NOISY)
    starts = StartSampler(problem, initialize)
    calls.clear()
    actual = starts.get_first_values(KEYS, is_vectorized=True)
    assert len(calls) == 1
    for row, key in zip(actual, KEYS, strict=True):
        leaves = jax.tree.leaves(
            eqx.filter(create_module(jax.random.wrap_key_data(key)), eqx.is_array)
        )
        np.testing.assert_array_equal(row, np.concatenate(leaves, axis=None))


@pytest.mark.parametrize("source", ["key in NumPy", "counter"])
def test_untraceable_initializer_is_called_for_each_seed(source):
    counter = itertools.count(-4, 2)  # Two calls precede those for the seeds.

    def initialize(key):
        number = next(counter) if source == "counter" else int(jax.random.key_data(key)[0])
        return {"a": number / 10}

    starts = StartSampler(build_problem(Setup(model=ARX, bounds=B), NOISY), initialize)
    expected = np.column_stack([KEYS[:, 0] / 10, np.full(5, np.nan)])
    np.testing.assert_array_equal(starts.get_first_values(KEYS, is_vectorized=True), expected)
