"""Implicit equations, compared with SciPy's root finder and closed forms."""

import numpy as np
import pytest
from scipy import optimize, special

import gajax
from gajax.equations.equation import read_equation
from gajax.objective import Setup
from gajax.pipeline.context import read_problem

DIODE = "I = Is*(exp((V - I*Rs)/(n*0.02585)) - 1)"


def compute_diode_current(V, Is, Rs, n):
    thermal_voltage = n * 0.02585
    omega = special.wrightomega(np.log(Is * Rs / thermal_voltage) + (V + Is * Rs) / thermal_voltage)
    return thermal_voltage / Rs * omega - Is


def evaluate_model(model, x):
    problem = read_problem(Setup(model=model), {"x": x, "y": x})
    return problem.predict_experiments(np.ones(len(problem.space)))[0][:, 0]


@pytest.mark.parametrize(
    ("model", "x", "expected"),
    [
        (
            "y = 1e-14*(exp((x - y*a)/0.02585) - 1)",
            [-5, -0.01, 0, 0.01, 0.6, 100],
            lambda x: compute_diode_current(x, 1e-14, 1, 1) * (x != 0),
        ),
        ("y + a*log(y) = x", [-200, -3, 1, 5, 1e30], special.wrightomega),
        ("u = x - y; y = a*exp(u)", [-200, 0, 1e6], special.wrightomega),
        (
            "y = 1 - exp(-a*x*y)",
            [1.1, 3],
            lambda x: 1 + special.lambertw(-x / np.e**x).real / x,
        ),
        ("y = y + a*(x - y^3)", [-8e30, -1e-30, 27], np.cbrt),
        ("y = y - a*(x - y^3)", [-8e30, -1e-30, 27], np.cbrt),
        (
            "y = y + sqrt(3.5 - y) - a*x",
            [0.1, 1, 3, -1],
            lambda x: np.where(x > 0, 3.5 - x**2, np.nan),
        ),
        ("y = y + a*x/(y - 3)", [1.0], lambda x: np.nan * x),
    ],
)
def test_root_is_accurate_at_any_scale_or_nan(model, x, expected):
    x = np.array(x, float)
    assert evaluate_model(model, x) == pytest.approx(
        expected(x), rel=1e-11, abs=1e-100, nan_ok=True
    )


@pytest.mark.slow
def test_diode_fit_without_bounds_matches_scipy():
    V, truth = np.linspace(0, 1.2, 61), [2e-11, 4.0, 1.4]
    current = compute_diode_current(V, *truth) + 1e-4 * np.random.default_rng(0).normal(size=V.size)
    expected, covariance = optimize.curve_fit(
        compute_diode_current, V, current, truth, xtol=1e-14, ftol=1e-14
    )
    fit = gajax.fit(DIODE, {"V": V, "I": current})
    assert [*fit.params.values()] == pytest.approx(expected, rel=1e-3, abs=0)
    assert [*fit.stderr.values()] == pytest.approx(np.sqrt(np.diag(covariance)), rel=0.1, abs=0)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("y = y + a*x", "'y' cancels out"),
        ("y[k] = a*y[k] + x[k]", r"previous sample write y\[k-1\]"),
        ("y = x + exp(a*y*u); u = sin(u*y)", "cyclic dependency"),
    ],
)
def test_unsolvable_implicit_equation_raises(model, message):
    with pytest.raises(ValueError, match=message):
        read_equation(model, ("x", "y"))


@pytest.mark.slow
@pytest.mark.parametrize("draw", [0, 13, 29])
def test_diode_over_six_decades_selects_proportional_noise(draw):
    voltage, thermal_voltage = np.linspace(0.3, 1, 36), 1.75 * 0.02585
    lambert_argument = (
        2.5e-9 * 0.6 / thermal_voltage * np.exp((voltage + 2.5e-9 * 0.6) / thermal_voltage)
    )
    current = thermal_voltage / 0.6 * special.lambertw(lambert_argument).real - 2.5e-9
    data = {"V": voltage, "I": current * np.exp(np.random.default_rng(draw).normal(0, 0.02, 36))}
    fit = gajax.fit("I = Is*(exp((V - I*Rs)/(n*0.02585)) - 1)", data, seeds=2)
    assert fit.params["n"] == pytest.approx(1.75, abs=0.01)
