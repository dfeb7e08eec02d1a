import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gajax

ARX_DATA = {
    "u": [2, 0, -1, 1, 0, 2, -2, 0],
    "y": [0, 3, 1.5, -0.75, 1.125, 0.5625, 3.28125, -1.359375],
}


def step_arx(params, y, row):
    return params["pole"] * y + params["gains"][0] * row["u"] + params["gains"][1], y


@pytest.mark.slow
def test_a_pytree_with_state_is_fitted_and_rebuilt():
    model = gajax.Model(step_arx, {"pole": 0.0, "gains": np.zeros(2)}, state=0.0)
    tree = model.tree(gajax.fit(model, ARX_DATA, bounds=(-2, 2), seeds=2).params)
    assert tree["pole"] == pytest.approx(0.5)
    np.testing.assert_allclose(tree["gains"], [1.5, 0], atol=1e-8)
    with pytest.raises(ValueError, match="params has no 'gains'"):
        model.tree({"pole": 0.5})


@pytest.mark.slow
def test_equinox_module_is_trained_from_its_initial_weight_scale():
    eqx = pytest.importorskip("equinox")
    module = eqx.nn.MLP("scalar", "scalar", 6, 1, activation=jnp.tanh, key=jax.random.key(0))
    model = gajax.Model(lambda net, state, row: (state, net(row["x"])), module)
    x = np.linspace(-3, 3, 40)
    method = gajax.Gradient(optax.adam)
    (run,) = gajax.compare(model, {"x": x, "y": np.sin(x)}, methods={"": method}, seeds=1)[""].runs
    assert run.loss < 1e-3
    predictions = jax.vmap(model.tree(run.params))(x)
    assert np.mean((predictions - np.sin(x)) ** 2) == pytest.approx(run.loss, rel=0.01)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda p, state, row: p["a"], "must return a pair"),
        (lambda p, state, row: (state, jnp.ones(2)), r"shape \(2,\)"),
        (lambda p, state, row: (p["a"], p["a"]), r"Model\(state=...\)"),
        (lambda p, state, row: (state, row["y"]), "read 'y'"),
    ],
)
def test_invalid_step_function_raises(step, message):
    with pytest.raises(ValueError, match=message):
        gajax.fit(gajax.Model(step, ["a"]), ARX_DATA)
