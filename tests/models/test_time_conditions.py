"""Conditions that depend only on time switch at their roots, even within one step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq

import gajax
from gajax import backend
from gajax.equations.expression import Name, evaluate_expression
from gajax.equations.intervals import compute_bounds
from gajax.equations.syntax import parse_equation

TIMES = 13 + 24.0 * np.arange(7)
DAYS = np.arange(1.0, 8)
PEAK_WIDTH = 24 / np.pi * np.arccos(0.9999)
PEAK_CROSSINGS = [
    brentq(lambda t: t * np.exp(-t / 50) - 18.3939, *endpoints) for endpoints in ((1, 50), (50, 99))
]


def simulate_total(lines, **options):
    model = f"{lines}; x(0) = 0; y = gain*x"
    data = {"t": TIMES, "y": np.ones(7)}
    fit = gajax.fit(model, data, bounds={"gain": 1}, start_time=0, **{"steps": 1} | options)
    return fit.simulate(data)["y"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("dx/dt = mod(t, 24) < 0.5", 0.5 * DAYS),
        ("hour = t - 24*floor(t/24); dx/dt = (hour > 8)*(hour < 8.01)", 0.01 * DAYS),
        ("dx/dt = sin(2*pi*t/24) > 0.9999", PEAK_WIDTH * DAYS),
        ("dx/dt = abs(t - 30) < 0.005", 0.01 * (TIMES > 30)),
        ("dx/dt = t*exp(-t/50) > 18.3939", np.diff(PEAK_CROSSINGS) * (TIMES > 50)),
        ("dx/dt = mod(t, 2)", TIMES - 0.5),
        ("dx/dt = t - t >= 0", TIMES),
        ("dx/dt = 0; x += 1 when mod(t, 24) < 0.1", DAYS - 1),
        ("dx/dt = 0; x += 1 when mod(t, 0.1) == 0.05", 10 * TIMES),
        ("dx/dt = 0; x += 1 when (t == 0.7) + (t == 1.3) + (t == 37)", 2 + (TIMES >= 37)),
        ("dx/dt = 0; x += 1 when (t > 30)*(t < 30.01)*(x < 1)", TIMES > 30),
        ("dx/dt = 0; x += 1 when mod(t, 24) >= 13", DAYS),
        ("dx/dt = 0; x += 1 when mod(t, 24) > 13", DAYS - 1),
    ],
)
def test_brief_conditions_are_integrated_exactly(lines, expected):
    assert_allclose(simulate_total(lines), expected, rtol=1e-7, atol=1e-9)


@pytest.mark.slow
def test_the_stiff_method_finds_the_same_roots():
    integral = simulate_total("dx/dt = mod(t, 24) < 0.5", stiff=True, steps=None)
    assert_allclose(integral, 0.5 * DAYS, rtol=1e-7)


def compute_daily_infusions(rate, duration, period=24):
    elapsed_time = np.maximum(TIMES[:, None] - period * np.arange(20), 0)
    infusion_time = np.minimum(elapsed_time, duration)
    return (
        np.exp(-rate * (elapsed_time - infusion_time)) * -np.expm1(-rate * infusion_time) / rate
    ).sum(axis=1)


@pytest.mark.slow
def test_a_duration_and_a_period_have_exact_derivatives():
    model = "dx/dt = (mod(t, period) < duration) - rate*x; x(0) = 0"
    truth = {"rate": 0.05, "duration": 0.5, "period": 23.0}
    data = {"t": np.append(0, TIMES), "x": np.append(0, compute_daily_infusions(**truth))}
    bounds = {name: (0.99 * value, 1.01 * value) for name, value in truth.items()}
    method = gajax.Hybrid(evaluations=100)
    function = gajax.fit(model, data, bounds=bounds, steps=64, method=method, seeds=1).function()
    with backend.pin_jax_config():
        jacobian = jax.jacfwd(lambda params: function(data, params)["x"][1:])(truth)
    for name, value in truth.items():
        forward_values, backward_values = (
            compute_daily_infusions(**truth | {name: value + h}) for h in (1e-6, -1e-6)
        )
        assert_allclose(
            jacobian[name], (forward_values - backward_values) / 2e-6, rtol=1e-5, atol=1e-8
        )


@pytest.mark.slow
def test_a_daily_infusion_is_fitted_with_default_settings():
    data = {"t": TIMES, "x": compute_daily_infusions(0.05, 0.5)}
    fit = gajax.fit("dx/dt = (mod(t, 24) < duration) - rate*x; x(0) = 0", data)
    assert fit.params == pytest.approx({"rate": 0.05, "duration": 0.5}, rel=1e-4)


@pytest.mark.parametrize(
    "text",
    ["sin(3*t) + cos(t)", "(t - 1)^2*cosh(t)", "1/(t - 0.5)", "abs(t)^1.5 - tan(t)", "t == 0"],
)
def test_bounds_contain_every_value(text):
    ((line,), *_) = parse_equation(f"y = {text}", ("t",))
    lower, upper = np.sort(np.random.default_rng(0).integers(-30, 30, (2, 200)) / 8, axis=0)
    with backend.pin_jax_config():
        bounds = compute_bounds(line.expression, Name("t"), *jnp.array([lower, upper]), None)
        grid = jnp.clip(jnp.arange(-256, 256)[:, None] / 64, lower, upper)
        values = np.ma.masked_invalid(evaluate_expression(line.expression, lambda _: grid))
    assert (values >= np.asarray(bounds[0]) - 1e-9).all()
    assert (values <= np.asarray(bounds[1]) + 1e-9).all()
