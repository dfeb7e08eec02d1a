"""Semantics of difference equations and static curves."""

import numpy as np
import pytest
from scipy.signal import lfilter

import gajax

K = np.arange(30)


def simulate_ricker():
    population = [20.0]
    for _ in K[1:]:
        population.append(population[-1] * np.exp(0.5 * (1 - population[-1] / 500)))
    return {"N": population}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "data", "expected"),
    [
        ("a = exp(-1/tau); y[k+1] = a*y[k]", {"y": 10 * np.exp(-K / 8)}, {"tau": 8}),
        ("g[k] = r*(1 - N[k]/K); N[k+1] = N[k]*exp(g[k])", simulate_ricker(), {"r": 0.5, "K": 500}),
        ("K = 500; s = 1 - N/K; g = r*s; N[k+1] = N*exp(g)", simulate_ricker(), {"r": 0.5}),
    ],
)
def test_next_sample_equation_reads_helpers_at_current_sample(text, data, expected):
    fit = gajax.fit(text, data, seeds=2)
    assert fit.params == pytest.approx(expected)
    assert fit.description.scored == 29
    assert "`" not in str(fit)


@pytest.mark.slow
def test_initial_value_can_reference_another_initial_value():
    text = "y[k] = 0.5*y[k-1] + x[k-1]; x[k] = a*x[k-1]; y[0] = 4; x[0] = y[0]"
    fit = gajax.fit(text, {"y": [np.nan, 6, 4, 2.25]}, seeds=1)
    assert (fit.params["a"], fit.loss) == pytest.approx((0.25, 0))


def test_time_column_with_dt_raises():
    with pytest.raises(ValueError, match="specified twice"):
        gajax.fit("y = a*t", {"t": K, "y": K}, dt=0.1)


@pytest.mark.slow
def test_a_model_ignores_the_columns_that_it_does_not_read():
    model = gajax.Model(lambda p, state, inputs: (state, p["a"] * inputs["x"]), ["a"])
    data = {"x": [1, 2, 3, 4], "y": [3, 6, 9, 12], "who": [*"aabb"], "gap": [np.nan] * 4}
    assert gajax.fit(model, data, by="who").params == pytest.approx({"a": 3})
    with pytest.raises(ValueError, match="initialized from state="):
        gajax.fit(model, data, initial="rest")


@pytest.mark.parametrize("function", [lambda p: np.sin(p["a"]), lambda p: 1 if p["a"] > 0 else 0])
def test_non_jax_function_raises(function):
    with pytest.raises(ValueError, match=r"Use jax\.numpy"):
        gajax.fit(gajax.Model(lambda p, s, row: (s, function(p)), ["a"]), {"y": [1, 2]})


@pytest.mark.slow
def test_fixed_and_fitted_long_lags_are_recovered():
    u, denominator = np.random.default_rng(0).normal(size=300), np.zeros(41)
    denominator[[0, 1, 17, 40]] = 1, -0.3, 0.2, -0.4
    data = {"u": u, "y": lfilter([1], denominator, u)}
    text = "y[k] = a*y[k-1] + b*y[k-n] + c*y[k-40] + u[k]"
    fit = gajax.fit(text, data, bounds={"n": (2, 30)}, initial="rest", seeds=2)
    assert fit.params == pytest.approx({"a": 0.3, "b": -0.2, "n": 17, "c": 0.4})


def test_one_step_prediction_of_a_filter_is_least_squares():
    u, y = np.random.default_rng(0).normal(size=(2, 100))
    text = "y[k] = a*y[k-1] + b*y[k-2]^2 + c*u[k-1]"
    fit = gajax.fit(text, {"u": u, "y": y}, prediction="one_step")
    expected = np.linalg.lstsq(np.column_stack([y[1:-1], y[:-2] ** 2, u[1:-1]]), y[2:])[0]
    assert list(fit.params.values()) == pytest.approx(expected, rel=1e-9)
    assert "linear in its parameters" in str(fit)


@pytest.mark.slow
@pytest.mark.parametrize(("start", "missing"), [("", [5]), ("; y[0] = y0", [])])
def test_one_step_prediction_is_nonlinear_with_missing_value_or_fitted_start(start, missing):
    y = 10 * 0.8**K
    y[missing] = np.nan
    fit = gajax.fit("y[k] = a*y[k-1]" + start, {"y": y}, prediction="one_step", seeds=2)
    assert fit.params["a"] == pytest.approx(0.8)
    assert "linear in its parameters" not in str(fit)
