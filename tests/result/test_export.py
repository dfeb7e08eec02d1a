import jax
import numpy as np
import pytest

import gajax
from experiments import systems
from gajax.equations.printing import substitute_numbers

X = np.linspace(0, 6, 100)


@pytest.mark.parametrize(
    ("model", "values", "expected"),
    [
        ("y = a^2*x - a + b", {"a": -1.5, "b": -2}, "y = (-1.5)^2*x + 1.5 - 2"),
        ("y[k] = a*y[k-1] + x[k-n]", {"a": 1e-7, "n": 2}, "y[k] = 1e-07*y[k-1] + x[k-2]"),
        ("h = a*`x - -1`; y = exp(-h)", {"a": 0.25}, "h = 0.25*`x - -1`\ny = exp(-h)"),
    ],
)
def test_equation_with_substituted_values_has_same_loss(model, values, expected):
    data = {"x": X, "x - -1": X + 1, "y": np.cos(X)}
    fit = gajax.fit(model, data, bounds=values, seeds=1)
    assert fit.equation() == expected
    assert gajax.fit(expected, data, seeds=1).loss == pytest.approx(fit.loss, rel=1e-12)


@pytest.mark.parametrize("initial", ["measured", "rest"])
@pytest.mark.slow
def test_the_function_runs_under_jit_and_grad(initial):
    data = systems.simulate_filter_data(systems.step_linear_filter, 0)
    fit = gajax.fit(systems.LINEAR, data, initial=initial, seeds=1)
    model, columns = fit.function(), {"u": data["u"], "y": data["y"][:2]}
    expected = fit.simulate(data).y
    if initial == "rest":
        expected = systems.run_filter(
            systems.step_linear_filter, list(fit.params.values()), data["u"]
        )
    np.testing.assert_allclose(jax.jit(model)(columns)["y"], expected, atol=1e-4)
    with jax.enable_x64(True):
        gradient = jax.grad(lambda a: ((model(columns, {"a": a})["y"] - data["y"]) ** 2).mean())
        assert abs(gradient(fit.params["a"])) < 1e-5 < 0.1 < gradient(fit.params["a"] + 0.01)


@pytest.mark.slow
def test_exported_ode_supports_jit_and_grad():
    t = np.linspace(0, 4, 41)
    model = gajax.fit("dy/dt = -r*y", {"t": t, "y": np.exp(-0.8 * t)}, seeds=1).function()
    columns = {"t": np.array([0, 0.5, 3]), "y": [2.0]}
    np.testing.assert_allclose(jax.jit(model)(columns)["y"], 2 * np.exp([0, -0.4, -2.4]), rtol=1e-4)
    gradient = jax.grad(lambda r: model(columns, {"r": r})["y"][-1])(0.8)
    assert gradient == pytest.approx(-6 * np.exp(-2.4), rel=1e-4)
    with pytest.raises(ValueError, match="requires the column 'y'"):
        model({"t": t})


def test_export_selects_one_experiment():
    experiments = [{"x": X, "y": gradient * X} for gradient in (2, 3)]
    fit = gajax.fit("y = a*x", experiments, bounds=gajax.Param(per_experiment=True), seeds=1)
    assert fit.equation(6, experiment=1) == "y = 3*x"
    model = fit.function(experiment=1)
    np.testing.assert_allclose(model({"x": np.ones((2, 2))})["y"], np.full((2, 2), 3), rtol=1e-6)
    assert model({"x": 2})["y"] == pytest.approx(6)
    with pytest.raises(ValueError, match=r"one of \['0', '1'\] with experiment="):
        fit.equation()
    with pytest.raises(ValueError, match="'b' is not one of the free parameters"):
        model({"x": 2}, {"b": 1})


@pytest.mark.slow
def test_exported_function_preserves_unix_time_precision():
    t = 1.7e9 + np.arange(20.0)
    data = {"t": t, "y": 2 * np.exp(-(t - 1.7e9) / 5)}
    fit = gajax.fit("y = a*exp(-(t - 1700000000)/tau)", data, seeds=1)
    model = fit.function()
    np.testing.assert_allclose(model({"t": t})["y"], data["y"], rtol=1e-9)
    np.testing.assert_allclose(jax.jit(lambda: model({"t": t})["y"])(), data["y"], rtol=1e-6)
    with pytest.raises(ValueError, match=r"resolve 't'.*jax_enable_x64"):
        jax.jit(model)({"t": t})
    with jax.enable_x64(True):
        np.testing.assert_allclose(jax.jit(model)({"t": t})["y"], data["y"], rtol=1e-9)


@pytest.mark.slow
def test_exported_function_uses_start_time_of_fit():
    t = np.array([2.0, 3, 4, 6, 8, 12])
    data = {"t": t, "C": 10 * np.exp(-0.2 * t)}
    model = gajax.fit("dC/dt = -k*C; C(0) = 10", data, seeds=1).function()
    for run in (model, jax.jit(model)):
        np.testing.assert_allclose(run({"t": t[2:]})["C"], data["C"][2:], rtol=1e-4)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("y=-a*x^-a+(a)*gamma(gamma)", "y = 2*x^2 + (-2)*gamma(3)"),
        ("y ~ normal(x/a, gamma); a ~ normal(0, 1)", "y ~ normal(x/-2, 3)"),
        ("y = " + "+".join(["a*x"] * 2000), "y = -2*x" + " - 2*x" * 1999),
    ],
    ids=["signs", "noise", "long"],
)
def test_parameter_values_are_substituted_into_text(text, expected):
    assert substitute_numbers(text, {"a": -2.0, "gamma": 3.0}) == expected


def test_exported_function_does_not_require_noise_column():
    fit = gajax.fit("y ~ normal(a*x, s)", {"x": X, "y": 2 * X, "s": 1 + X}, seeds=1)
    np.testing.assert_allclose(fit.function()({"x": [1, 3]})["y"], [2, 6])
