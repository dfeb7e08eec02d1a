from functools import partial

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from cases import build_problem
from scipy import integrate, signal

import gajax
from gajax.objective import Setup, integrator_check

approx = partial(pytest.approx, rel=0.001)
DECAY = "dy/dt = -r*y"
UNEVEN = {"t": np.array([0, 0.1, 0.3, 1, 2.5]), "y": [2, 1.84623, 1.57326, 0.89866, 0.27067]}
FAST = {"t": range(5), "y": [1, 0.135335, 0.018316, 0.002479, 0.000335]}


@pytest.mark.parametrize(
    ("upper", "method"), [(10, gajax.GA(generations=50)), (10, None), (1e6, None)], ids=str
)
@pytest.mark.slow
def test_integration_error_does_not_bias_estimate(upper, method):
    assert gajax.fit(DECAY, FAST, bounds=(0, upper), method=method).params["r"] == approx(2)


@pytest.mark.slow
def test_step_count_is_refined_for_long_series():
    u = np.random.default_rng(0).normal(size=600)
    y = signal.lfilter([0, (1 - np.exp(-2)) / 2], [1, -np.exp(-2)], u)
    fit = gajax.fit("dy/dt = u - r*y", {"u": u, "y": y}, dt=1)
    assert fit.params["r"] == pytest.approx(2, rel=1e-5)
    assert fit.problem.setup.steps > 4


@pytest.mark.allows_fit_warnings
def test_too_few_requested_steps_warn():
    with pytest.warns(gajax.FitWarning, match="integrator's error"):
        fit = gajax.fit(DECAY, FAST, bounds=(0, 10), steps=1)
    assert fit.params["r"] == approx(1.596)


@pytest.mark.parametrize(
    ("times", "rate"),
    [
        (UNEVEN["t"], 0.8),
        (UNEVEN["t"] + 1750000000, 0.8),
        (np.int64(UNEVEN["t"] * 1000) + 1750000000000, 0.8e-3),
        (UNEVEN["t"] * 1e-9, 8e8),
        (pd.Timestamp("2024-03-01") + pd.to_timedelta(UNEVEN["t"], "min"), 0.8 / 60),
    ],
)
def test_nonuniform_time_is_fitted_in_any_unit_or_type(times, rate):
    assert gajax.fit(DECAY, UNEVEN | {"t": times}).params["r"] == approx(rate)


def test_decreasing_time_raises():
    with pytest.raises(ValueError, match="decreases at row 2"):
        gajax.fit(DECAY, UNEVEN | {"t": [0, 0.1, 0.05, 1, 2.5]})


def test_inputs_are_held_between_samples():
    data = {"t": [0, 1, 2, 3], "u": [1, 0, 0, 0], "y": [0, 1.26424, 0.46509, 0.17110]}
    fit = gajax.fit("dy/dt = -y + g*u", data, bounds=(0, 10))
    assert fit.params["g"] == approx(2)
    assert "inputs held" in fit.description.simulation


@pytest.mark.slow
def test_fractional_dead_time_is_recovered():
    t = np.arange(41.0)
    data = {"t": t, "u": t >= 5, "y": 2 * (1 - np.exp(-np.maximum(t - 7.3, 0) / 6))}
    model = "dy/dt = (g*u(t - delay) - y)/tau"
    assert gajax.fit(model, data).params == approx({"g": 2, "delay": 2.3, "tau": 6})
    data["y"][1:] += np.random.default_rng(0).normal(0, 0.01, 40)
    fit = gajax.fit(model, data)
    assert abs(fit.params["delay"] - 2.3) < 4 * fit.stderr["delay"] < 0.5


@pytest.mark.parametrize(
    "options",
    [{}, {"between": "linear"}, {"initial": "rest"}, {"stiff": True, "between": "linear"}],
    ids=str,
)
def test_simulation_matches_scipy(options):
    """Cover two dead times, nonuniform samples, a hidden state, algebraic lines and time."""
    rng = np.random.default_rng(0)
    t = 3 + np.cumsum(rng.uniform(0.05, 0.5, 14))
    u, initial_value = rng.normal(size=14), 0.0 if "initial" in options else 0.4

    def interpolate_input(time):
        if time < t[0] and "initial" in options:
            return 0.0
        held = u[max(np.searchsorted(t, time, "right") - 1, 0)]
        return np.interp(time, t, u) if "between" in options else held

    def compute_rates(time, x):
        return [
            x[1] + interpolate_input(time),
            interpolate_input(time - 0.62)
            - interpolate_input(time - 1.24) * np.sin(time)
            - x[0] ** 3,
        ]

    state, expected = [initial_value, 0.5], {t[0]: initial_value + 1}
    edges = np.unique(np.concatenate([t, t + 0.62, t + 1.24]))
    for start, end_time in zip(edges, edges[1:][edges[1:] <= t[-1]], strict=False):
        compute_segment_rates = lambda s, x, a=start, b=end_time: compute_rates(
            np.clip(s, a + 1e-12, b - 1e-12), x
        )
        state = integrate.solve_ivp(
            compute_segment_rates, (start, end_time), state, rtol=1e-11, atol=1e-12
        ).y[:, -1]
        expected[end_time] = state[0] + 2 * state[1]

    text = "dx/dt = v + u; v' = f - x^3; f = u(t - d) - u(t - 2*d)*sin(t); y = x + 2*v; v(0) = 0.5"
    data = {"t": t, "u": u, "x": np.full(14, 0.4), "y": np.zeros(14)}
    problem = build_problem(Setup(model=text, steps=64, **options), data)
    values = np.array([0.62])
    predicted = problem.predict_experiments(values)[0][:, 1]
    np.testing.assert_allclose(predicted, [expected[time] for time in t], atol=1e-6)
    reference = integrator_check._integrate_with_scipy(problem, problem.system, values)[:, 1]
    assert len(reference) > 1
    np.testing.assert_allclose(reference, predicted[: len(reference)], atol=1e-6)


@pytest.mark.slow
def test_static_friction_is_fitted():
    t = np.arange(0, 20, 0.1)
    u, v = np.round(1.2 * np.sin(0.9 * t), 2), [0.0]
    for force in u[:-1]:
        speed = v[-1]
        for _ in range(200):
            unconstrained_speed = speed + 5e-4 * (force - 0.5 * speed)
            speed = np.sign(unconstrained_speed) * max(abs(unconstrained_speed) - 5e-4 * 0.7, 0)
        v.append(speed)
    assert v.count(0) > 20
    data = {"t": t, "u": u, "v": v + np.random.default_rng(0).normal(0, 0.002, t.size)}
    fit = gajax.fit("dv/dt = u - Fv*v - Fc*sign(v)", data, seeds=2)
    assert fit.params == pytest.approx({"Fv": 0.5, "Fc": 0.7}, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("t", [np.append(0, np.logspace(-4, 5, 19)), np.linspace(0, 40, 21)])
def test_robertson_stiff_kinetics_are_fitted(t):
    def compute_rates(_, x):
        forward, fast = 0.04 * x[0] - 1e4 * x[1] * x[2], 3e7 * x[1] ** 2
        return [-forward, forward - fast, fast]

    a, b, c = integrate.solve_ivp(
        compute_rates, t[[0, -1]], [1, 0, 0], "Radau", t, rtol=1e-9, atol=1e-13
    ).y
    text = "dA/dt = k3*B*C - k1*A; dB/dt = k1*A - k3*B*C - k2*B^2; dC/dt = k2*B^2"
    fit = gajax.fit(text, {"t": t, "A": a, "B": b, "C": c}, weights="balanced", seeds=2)
    assert fit.params == approx({"k1": 0.04, "k2": 3e7, "k3": 1e4})
    assert "stiff" in fit.description.simulation


@pytest.mark.slow
def test_hare_lynx_fit_matches_reference(shared_data):
    text = "Hare' = (a - b*Lynx)*Hare; Lynx' = (d*Hare - c)*Lynx; Hare(0) = H0; Lynx(0) = L0"
    path = shared_data / "hare_lynx" / "hudson-bay-lynx-hare.csv"
    fit = gajax.fit(text, path, columns={"t": "Year"}, bounds=(0, None))
    assert fit.loss * 42 == pytest.approx(594.74, abs=0.01)
    assert [fit.params[name] for name in "abcd"] == approx([0.4812, 0.02483, 0.9260, 0.02753])


@pytest.mark.slow
def test_initial_values_are_fitted_per_experiment():
    t = np.linspace(0, 3, 8)
    data = {"t": t, "one": 2 * np.exp(-t), "two": 5 * np.exp(-t)}
    bounds, columns = {"y0": gajax.Param(per_experiment=True)}, [{"y": "one"}, {"y": "two"}]
    fit = gajax.fit(f"{DECAY}; y(0) = y0", data, columns=columns, bounds=bounds)
    assert fit.params == approx({"r": 1, "y0[0]": 2, "y0[1]": 5})
    assert fit.description.scored == 16


@pytest.mark.slow
def test_python_ode_is_fitted():
    def compute_spring_rates(p, state, inputs):
        return {"x": state["v"], "v": inputs["u"] - p["k"] * state["x"]}

    t = np.linspace(0, 6, 40)
    data = {"t": t, "u": np.ones(40), "x": 0.25 + np.cos(2 * t) + 0.75 * np.sin(2 * t)}
    start = {"x": None, "v": lambda p, first_row: p["v0"]}
    fit = gajax.fit(gajax.ODE(compute_spring_rates, ["k", "v0"], start=start, inputs=["u"]), data)
    assert fit.params == approx({"k": 4, "v0": 1.5})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dx/dt = -x; y = a*x", r"x\(0\) = 0"),
        ("dy/dt = -r*y(t - d)", "Only an input"),
        ("dy/dt = u(t - y)", "only parameters"),
        ("dy/dt = u[k-1]", "dead time"),
        ("dy/dt = z; z = a*u; z(0) = 1", "no differential equation"),
        ("dy/dt = y'", "implicit"),
        ("y = a*u(t - d)", "requires a differential equation"),
    ],
)
def test_invalid_ode_raises(text, message):
    with pytest.raises(ValueError, match=message):
        gajax.fit(text, UNEVEN | {"u": np.ones(5)})


@pytest.mark.slow
@pytest.mark.parametrize("pulse", ["(t > 10.1)*(t < 10.3)", "(10.1 <= t)*(t < end); end = 10.3"])
def test_pulse_between_samples_is_integrated(pulse):
    t = np.arange(300.0)
    y = np.where(t > 10, 100 * (np.exp(0.02) - 1) / 0.1 * np.exp(-0.1 * (t - 10.1)), 0)
    fit = gajax.fit(f"y(0) = 0; dy/dt = -r*y + R*{pulse}", {"t": t, "y": y}, seeds=2)
    assert fit.params == approx({"r": 0.1, "R": 100})


@pytest.mark.slow
def test_switching_time_is_recovered():
    t = np.arange(40.0)
    data = {"t": t, "y": 3 * -np.expm1(-np.maximum(t - 12.4, 0) / 5)}
    fit = gajax.fit("dy/dt = (g*(t > on) - y)/tau", data, seeds=2)
    assert fit.params == approx({"g": 3, "on": 12.4, "tau": 5})


@pytest.mark.slow
def test_friction_in_python_ode_is_fitted():
    t = np.linspace(0, 10, 100)
    y = np.maximum((10 + 2 / 0.3) * np.exp(-0.3 * t) - 2 / 0.3, 0)
    rates = lambda p, x, _: {"y": -p["a"] * x["y"] - p["c"] * jnp.sign(x["y"])}
    data = {"t": t, "y": y + np.random.default_rng(0).normal(0, 0.05, 100)}
    fit = gajax.fit(gajax.ODE(rates, ["a", "c"], start={"y": 10.0}), data, seeds=2)
    assert fit.params == pytest.approx({"a": 0.3, "c": 2}, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("rate", ["1/tau", "k"])
def test_spurious_solution_from_large_step_is_rejected(rate):
    # One Runge-Kutta step shrinks y by the same factor at rates of 0.1 and of about 2.72.
    u = np.repeat(np.random.default_rng(0).uniform(-1, 4, 20), 30)
    noiseless_y = signal.lfilter([0, 1 - np.exp(-0.1)], [1, -np.exp(-0.1)], u)
    data = {"u": u, "y": noiseless_y + np.random.default_rng(1).normal(0, 0.01, 600)}
    fit = gajax.fit(f"y' = (g*u - y)*{rate}; y(0) = 0", data, dt=1, bounds=(0, 20))
    solution = np.array([fit.params[name] for name in fit.problem.space.keys])
    factor = np.polyval([1 / 24, -1 / 6, 1 / 2, -1, 1], 0.1)
    spurious_rate = max(np.roots([1 / 24, -1 / 6, 1 / 2, -1, 1 - factor]).real)
    spurious_solution = [solution[0], spurious_rate if rate == "k" else 1 / spurious_rate]
    assert solution == pytest.approx([1, 0.1 if rate == "k" else 10], rel=0.01)
    assert (fit.problem.setup.steps, fit.warnings) == (1, [])
    assert fit.problem.find_artifacts(np.array([solution, spurious_solution])).tolist() == [
        False,
        True,
    ]


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_symmetric_circuit_branches_are_reported_as_swap():
    rng = np.random.default_rng(2)
    t, i = np.arange(600.0), rng.uniform(-1, 4, 20).repeat(30)
    y = 4.1 - 1e-4 * (i.cumsum() - i) - 0.02 * i + rng.normal(0, 0.002, t.size)
    for resistance, capacity in ((0.015, 600), (0.03, 5000)):
        decay_factor = np.exp(-1 / (resistance * capacity))
        y -= signal.lfilter([0, resistance * (1 - decay_factor)], [1, -decay_factor], i)
    text = """v1' = i/C1 - v1/(R1*C1); v2' = i/C2 - v2/(R2*C2); q' = i
    y = E - s*q - R0*i - v1 - v2; v1(0) = 0; v2(0) = 0; q(0) = 0"""
    fit = gajax.fit(text, {"t": t, "i": i, "y": y})
    assert fit.problem.setup.steps == 1  # Ties with the integrator's artefacts would raise it.
    (swap,) = fit.alternatives
    swapped_names = {"R1": "R2", "C1": "C2", "R2": "R1", "C2": "C1"}
    assert swap.changes == {
        name: fit.params[swapped_name] for name, swapped_name in swapped_names.items()
    }
    assert np.isfinite(list(fit.stderr.values())).all()
