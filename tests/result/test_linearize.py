import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal

import gajax
from gajax.objective import Setup
from gajax.pipeline.context import read_problem
from gajax.result.linearize import linearize_model

RNG = np.random.default_rng(0)
DATA = {"t": np.arange(50) * 0.1, "u": RNG.uniform(1, 2, 50), "y": RNG.uniform(3, 4, 50)}


def fit_and_linearize(model, at=None, pade=None):
    return linearize_model(read_problem(Setup(model=model), DATA), {}, at, pade, None)


@pytest.mark.parametrize(
    ("model", "numerator", "denominator"),
    [
        ("y(s) = 2*(1 - 3*s)/((s + 1)*(s^2 + s + 4))*u(s)", [-6, 2], [1, 2, 5, 4]),
        ("y(s) = 1e-9*(s + 2e-3)/(s^2 + 3e-3*s + 1e-5)*u(s)", [1e-9, 2e-12], [1, 3e-3, 1e-5]),
        ("y(z) = (z + 0.5)/(z^2 - z + 0.3)*u(z)", [1, 0.5], [1, -1, 0.3]),
        ("x[k+1] = 0.8*x[k] + u[k]; y[k] = 3*x[k] + u[k]", [1, 2.2], [1, -0.8]),
        ("y[k] = 0.5*y[k-14] + 1e6*u[k-2]", [1e6, *[0] * 12], [1, *[0] * 13, -0.5]),
    ],
)
def test_linearization_matches_scipy_conversion(model, numerator, denominator):
    system = fit_and_linearize(model)
    assert isinstance(system, signal.StateSpace)
    assert system.dt == (None if "(s)" in model else pytest.approx(0.1))
    actual_numerator, actual_denominator = signal.ss2tf(system.A, system.B, system.C, system.D)
    zeros, poles, _ = signal.tf2zpk(numerator, denominator)
    assert_allclose(actual_denominator, denominator, atol=1e-9)
    assert_allclose(actual_numerator[0, -len(numerator) :], numerator, 1e-6, 1e-9 * numerator[0])
    assert_allclose(np.poly(system.poles), np.poly(poles), atol=1e-9)
    assert_allclose(np.poly(system.zeros), np.poly(zeros), atol=1e-6)


def test_operating_point_defaults_to_mean():
    mean = DATA["y"].mean(), DATA["u"].mean()
    tank = "dy/dt = u^2 - sqrt(y)"
    for system, (y, u) in [
        (fit_and_linearize(tank), mean),
        (fit_and_linearize(tank, {"y": 4}), (4, mean[1])),
    ]:
        assert (system.A.item(), system.B.item()) == pytest.approx((-0.5 / y**0.5, 2 * u))
    system = fit_and_linearize("y[k] = 0.1*y[k-1]*u[k-1]")
    assert (system.A.item(), system.B.item()) == pytest.approx((0.1 * mean[1], 0.1 * mean[0]))
    with pytest.raises(ValueError, match="at requires numbers for"):
        fit_and_linearize(tank, {"level": 1})
    with pytest.raises(ValueError, match="requires a dynamic model"):
        fit_and_linearize("y = 2*u")


@pytest.mark.slow
def test_dead_time_warns_or_uses_pade_approximation():
    model = "y(s) = 2*exp(-0.5*s)/(3*s + 1)*u(s)"
    fit = gajax.fit(model, DATA, seeds=1, steps=1)
    with pytest.warns(gajax.FitWarning, match="dead time of 'u', 0.5.*pade="):
        exact_model = fit.linearize()
    assert (exact_model.poles, exact_model.dead_times) == (pytest.approx([-1 / 3]), {"u": 0.5})
    s = 2j * np.pi * np.array([0.01, 0.3])
    for system in (exact_model, fit_and_linearize(model, pade=5)):
        assert_allclose(
            system.response([0.01, 0.3]).ravel(), 2 * np.exp(-s / 2) / (3 * s + 1), 1e-8
        )


@pytest.mark.parametrize("model", ["y(s) = (s + 3)/(s^2 + s + 1)*u(s)", "y(z) = u(z)/(z - 0.5)"])
def test_to_control_preserves_poles_and_gain(model):
    control = pytest.importorskip("control")
    system = fit_and_linearize(model)
    control_system = system.to_control()
    assert control_system.dt == (system.dt or 0)
    assert_allclose(np.sort(control.poles(control_system)), np.sort(system.poles))
    assert control.dcgain(control_system) == pytest.approx(system.response(0).item())
