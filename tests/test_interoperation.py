"""Objects of Flax, Equinox, optax, evosax, SciPy and xarray keep their library's semantics."""

import operator
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import xarray as xr
from evosax import algorithms
from flax import linen, nnx
from numpy.testing import assert_allclose
from scipy import signal

import gajax
from gajax import backend
from gajax.models.python import ParameterTree

X = np.linspace(-1, 1, 12)
LINE = {"x": X, "y": 3 * X + 1}


class Stack(eqx.Module):
    layer: eqx.nn.Linear
    dropout: eqx.nn.Dropout
    depth: int

    def __call__(self, x):
        for _ in range(self.depth):
            x = self.dropout(self.layer(x))
        return x


class Gain(eqx.Module):
    value: float
    order: int


def create_stack():
    layer = eqx.nn.Linear("scalar", "scalar", key=jax.random.key(0))
    return Stack(layer, eqx.nn.Dropout(0.25, inference=True), 2)


def test_only_the_leaves_that_each_library_trains_are_parameters():
    norm = nnx.BatchNorm(1, use_running_average=True, rngs=nnx.Rngs(0))
    variables = linen.BatchNorm(use_running_average=True).init(jax.random.key(0), jnp.ones((2, 1)))
    get_names = lambda tree: {name.removesuffix(".value") for name in ParameterTree(tree).shapes}
    assert get_names(norm) == get_names(nnx.state(norm)) == {"scale", "bias"}
    assert get_names(variables) == {"params.scale", "params.bias"}
    assert get_names({"net": create_stack(), "k": 1}) == {"net.layer.weight", "net.layer.bias", "k"}
    assert set(ParameterTree(Gain(1.0, 2)).shapes) == {"value"}


@pytest.mark.slow
def test_training_preserves_batch_statistics_and_settings():
    def train(module, step):
        model = gajax.Model(step, module)
        method = gajax.Gradient(optax.adam, 0.03, steps=600, start=module)
        fit = gajax.fit(model, LINE, method=method, seeds=1)
        assert fit.loss < 1e-3
        return model.tree(fit.params)

    norm = nnx.BatchNorm(1, use_running_average=True, rngs=nnx.Rngs(0))
    trained_module = train(norm, lambda net, state, row: (state, net(row["x"][None])[0]))
    assert (trained_module.mean[0], trained_module.var[0]) == (0, 1)
    stack = eqx.tree_at(lambda net: net.layer.weight, create_stack(), jnp.ones((1, 1)))
    trained_module = train(stack, lambda net, state, row: (state, net(row["x"])))
    assert (trained_module.depth, trained_module.dropout.p) == (2, 0.25)


def create_lookahead(rate):
    return optax.lookahead(optax.sgd(rate), 3, 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("factory", [optax.contrib.sophia, create_lookahead])
def test_optimizers_with_nonstandard_signatures_converge(factory):
    method = gajax.Gradient(factory, 0.03, steps=2000)
    fit = gajax.fit("y = a + b*x", LINE, method=method, seeds=1)
    assert fit.params == pytest.approx({"a": 1, "b": 3}, abs=0.05)


def test_nested_lookahead_raises():
    method = gajax.Gradient(lambda rate: optax.chain(optax.clip(1), create_lookahead(rate)), 0.1)
    with pytest.raises(ValueError, match="lookahead must be the outermost"):
        gajax.fit("y = a + b*x", LINE, method=method, seeds=1)


@pytest.mark.slow
def test_stein_algorithm_splits_population_into_subpopulations():
    algorithm = partial(algorithms.SV_CMA_ES, num_populations=2)
    method = gajax.AskTell(algorithm, generations=100)
    fit = gajax.fit("y = a + b*x", LINE, bounds=(-5, 5), method=method, seeds=1)
    assert fit.params == pytest.approx({"a": 1, "b": 3}, abs=0.1)
    assert fit.evaluations == 100 * 32
    with pytest.raises(ValueError, match="multiple of num_populations=2"):
        gajax.fit("y = a + b*x", LINE, method=gajax.AskTell(algorithm, 33))


@pytest.mark.parametrize("operation", [operator.add, operator.sub, operator.mul])
def test_linearized_model_combines_with_scipy_state_space(operation):
    data = {"t": np.arange(5.0), "u": np.ones(5), "y": np.arange(5.0)}
    plant = gajax.fit("dy/dt = b*u - a*y; y(0) = 0", data, bounds={"a": 2, "b": 3}).linearize()
    controller = signal.StateSpace(-1, 1, 1, 0)
    compute_gain = lambda system: (system.D - system.C @ np.linalg.solve(system.A, system.B)).item()
    assert compute_gain(operation(plant, controller)) == pytest.approx(operation(1.5, 1))
    assert compute_gain(operation(controller, plant)) == pytest.approx(operation(1, 1.5))
    assert compute_gain(operation(plant, plant)) == pytest.approx(operation(1.5, 1.5))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["auxiliary", "stacked", "timezone"])
def test_fit_each_keeps_xarray_coordinates(layout, tmp_path):
    times, gradients = np.arange(6.0), np.arange(1.0, 7).reshape(2, 3)
    coordinates = {
        "t": times,
        "p": [10, 20],
        "q": [*"abc"],
        "lat": (("p", "q"), gradients),
        "run": 7,
    }
    data = xr.DataArray(gradients[..., None] * times, coordinates, ("p", "q", "t"))
    if layout == "stacked":
        data = data.stack(z=("p", "q"))
    elif layout == "timezone":
        data = data.assign_coords(p=pd.date_range("2020-01-01", periods=2, tz="Europe/Berlin"))
    fits = gajax.fit_each("y = a*t", data)
    fits.save(path := tmp_path / "fits.gajax")
    expected = data.isel(t=1, drop=True)
    for result in fits, gajax.load(path):
        xr.testing.assert_allclose(result.params["a"], expected)
        for name, index in expected.indexes.items():
            assert list(result.params["a"].indexes[name]) == list(index)
            assert str(result.params["a"].indexes[name][0]) == str(index[0])


def test_compare_reports_compile_time_separately():
    methods = {"first": gajax.GA(), "second": gajax.GA()}
    model = "y = a + b*x + c*x^5 + 0.123*x^7"  # No other test has compiled it.
    options = {"bounds": (-4, 4), "evaluations": 2400, "seeds": 2}
    initial_seconds = backend.compile_clock.COMPILE_CLOCK.seconds
    table = gajax.compare(model, LINE, methods=methods, **options).to_frame()
    total_seconds = backend.compile_clock.COMPILE_CLOCK.seconds - initial_seconds
    assert 0 < table.loc["first", "compile_seconds"] <= total_seconds
    assert_allclose(table.loc["second", "compile_seconds"], 0)
