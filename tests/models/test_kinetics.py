"""Doses, resets and steady states, against closed forms and SciPy."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import integrate, optimize

import gajax
from gajax import backend
from gajax.objective import Setup
from gajax.pipeline.context import read_problem

NAN, INF = np.nan, np.inf
ORAL = """
dA/dt = -ka*A; dC/dt = ka*A/30 - ke*C
A(0) = 0; C(0) = 0
A += F*dose(t - lag)
"""
DECAY = "dx/dt = -r*x; x(0) = 0; y = x; "
BINDING = "dB/dt = on*L*R - off*B; dR/dt = off*B - on*L*R; B(0) = 0; R(0) = 3; y = B"


def simulate_output(model, data, values, steps=64, **options):
    """Return the first output of `model` on `data` at the parameter `values`."""
    placeholder = {} if "y" in data else {"y": np.ones(len(data["t"]))}
    problem = read_problem(Setup(model=model, steps=steps, **options), data | placeholder)
    return problem.predict_experiments(problem.space.to_values(values))[0][:, 0]


def compute_oral_concentration(t, doses, ka, ke, F, lag):
    elapsed_time = np.maximum(t[:, None] - np.array(list(doses)) - lag, 0)
    curves = ka / (ka - ke) * (np.exp(-ke * elapsed_time) - np.exp(-ka * elapsed_time)) / 30
    return F * curves @ list(doses.values())


def create_dosing_data(doses, times, **params):
    """Return a table with one row for each dose and each sample time."""
    dose_rows = pd.DataFrame({"t": list(doses), "dose": list(doses.values())})
    sample_rows = pd.DataFrame(
        {"t": times, "C": compute_oral_concentration(np.array(times, float), doses, **params)}
    )
    return pd.concat([sample_rows, dose_rows]).sort_values("t", kind="stable")


@pytest.mark.slow
def test_repeated_oral_doses_with_a_fitted_lag_match_the_closed_form():
    truth = {"ka": 1.3, "ke": 0.15, "F": 0.7, "lag": 0.8}
    doses = {0: 100, 12: 100, 12.5: 50, 24: 200}  # Two lagged doses are pending at once.
    data = create_dosing_data(
        doses, [0.5, 1, 1.5, 2, 3, 5, 8, 12, 13, 13.5, 15, 20, 24, 25, 28, 36], **truth
    )
    fit = gajax.fit(ORAL, data, bounds={"F": (0, 1)}, seeds=4)
    assert fit.params == pytest.approx(truth, rel=1e-6)
    grid = create_dosing_data(doses, np.linspace(0, 48, 97), **truth)
    actual = fit.simulate(grid[["t", "dose"]])["C"].to_numpy()
    assert np.nanmax(np.abs(actual - grid["C"])) < 1e-6


@pytest.mark.parametrize("dose", ["dose", "dose(t - 0)"])
def test_dose_precedes_measurement_in_same_row(dose):
    data = {"t": [0, 1, 1, 1, 2], "dose": [8, NAN, 4, ".", 0]}
    actual = simulate_output(f"{DECAY} x += {dose}", data, {"r": np.log(2)})
    assert actual == pytest.approx([8, 4, 8, 8, 4])


def test_same_row_doses_read_previous_state_and_accumulate():
    model = f"{DECAY} dz/dt = 0; z(0) = 1e20; z += new - z; x += z*use; x -= 3*use"
    data = {"t": [0, 1, 2], "new": [5, 7, NAN], "use": [NAN, 1, 1]}
    assert simulate_output(model, data, {"r": 0}) == pytest.approx([0, 2, 6])


def test_first_dose_is_applied_once_for_any_initial_condition():
    data = {"t": [1, 2, 3], "dose": [8, NAN, NAN], "y": [8, 4, 2]}
    for model in (f"{DECAY} x += dose", "dy/dt = -r*y; y += dose"):  # At t = 0, or as measured.
        assert simulate_output(model, data, {"r": np.log(2)}) == pytest.approx([8, 4, 2])


@pytest.mark.parametrize("unit", [1e-6, 1, 1e8])
def test_steady_state_rows_use_row_inputs_under_conservation_law(unit):
    L = np.array([0, 0.01, 1, 100, 0.5])
    actual = simulate_output(
        BINDING, {"t": np.full(5, INF), "L": L}, {"on": 2 / unit, "off": 1 / unit}, 4
    )
    assert actual == pytest.approx(3 * L / (L + 0.5), rel=1e-8)


def test_a_pre_equilibration_agrees_with_a_long_simulation():
    def compute_rates(time, x, u):
        return u / (1 + x[1] ** 2) - 50 * x[0], 40 * x[0] - 0.01 * x[1]

    def integrate_state(x, time, u):
        return integrate.solve_ivp(compute_rates, (0, time), x, "Radau", args=(u,), rtol=1e-11).y[
            :, -1
        ]

    steady_state = integrate_state([0, 0], 1e5, 1)
    later_outputs = [
        integrate_state(steady_state + np.array([0, 2]), time, 5)[1] for time in (1, 10, 1e5)
    ]
    model = "dx/dt = u/(1 + y^2) - a*x; dy/dt = 40*x - 0.01*y; y += dose; "
    data = {"t": [-INF, 2, 3, 12, INF], "u": [1, 5, 5, 5, 5], "dose": [NAN, 2, NAN, NAN, NAN]}
    actual = simulate_output(model + "x(0) = 0; y(0) = 0", data, {"a": 50})
    assert actual == pytest.approx([steady_state[1], steady_state[1] + 2, *later_outputs], rel=1e-6)


def test_steady_initial_value_freezes_time_and_other_states():
    model = "dA/dt = -A; A(0) = 4; dy/dt = A + u + (t > 1) - r*y; y(0) = steady"
    actual = simulate_output(model, {"t": [0, 50], "u": [2, 2]}, {"r": 2})
    assert actual == pytest.approx([3, 1.5])


def test_when_and_steady_are_valid_parameter_names():
    model = "dy/dt = when*(steady - y); y(0) = steady"
    assert simulate_output(model, {"t": [0, 1]}, {"when": 1, "steady": 3}) == pytest.approx([3, 3])


@pytest.mark.parametrize("rates", ["dx/dt = a; dy/dt = x - y", "dx/dt = a - y; dy/dt = x"])
def test_growth_and_oscillation_have_no_steady_state(rates):
    assert np.isnan(
        simulate_output(f"{rates}; x(0) = 0; y(0) = 0", {"t": [INF]}, {"a": 1}, 4)
    ).all()


@pytest.mark.parametrize(
    ("reset", "expected"),
    [
        ("x += 8 when t >= 1", [0, 8, 8, 4]),
        ("x += 8 when t > 1", [0, 0, 0, 4]),
        ("x += 8 when t >= 0; x = 1 when 1.5 <= t", [8, 4, 4, 0.5**0.5]),
        ("x += 8 when t >= -1", [0, 0, 0, 0]),
        ("x = 8 when u > 0", [0, 0, 8, 4]),
        ("x += 8 when (u == 1)*(t >= 1.5)", [0, 0, 0, 8 * 0.5**0.5]),
        ("x += 1 when mod(t - 0.5, 1) < 0.2", [0, 0.5**0.5, 0.5**0.5, 0.5**0.5 + 0.5**1.5]),
    ],
)
def test_reset_fires_once_on_rising_edge(reset, expected):
    data = {"t": [0, 1, 1, 2], "u": [0, 0, 1, 1]}
    assert simulate_output(DECAY + reset, data, {"r": np.log(2)}) == pytest.approx(
        expected, rel=1e-7
    )


BALL = "y'' = -g; y(0) = 1; y'(0) = 0; y' = -e*y' when y < 0"


def compute_ball_height(t, g, e):
    first_impact_time = np.sqrt(2 / g)
    impact_times = first_impact_time * (2 * np.cumsum([0, *e ** np.arange(50)]) - 1)
    bounce_index = np.searchsorted(impact_times, t) - 1
    elapsed_time = t - impact_times[bounce_index]
    return g * elapsed_time * (first_impact_time * e**bounce_index - elapsed_time / 2)


@pytest.mark.parametrize("stiff", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_event_location_has_correct_derivatives(stiff):
    t, values = np.linspace(0, 3, 13), np.array([9.8, 0.8])
    setup = Setup(model=BALL, steps=8, stiff=stiff)
    problem = read_problem(setup, {"t": t, "y": t})
    predict = lambda x: problem.objective.compute_predictions(x[:, None], problem.data)
    with backend.pin_jax_config():
        jacobian = np.asarray(jax.jit(jax.jacfwd(predict))(values))[: len(t), 0, 0]
    assert problem.predict_experiments(values)[0][:, 0] == pytest.approx(
        compute_ball_height(t, *values), abs=1e-9
    )
    for derivative, step in zip(jacobian.T, 1e-6 * np.eye(2), strict=True):
        expected = (
            compute_ball_height(t, *values + step) - compute_ball_height(t, *values - step)
        ) / 2e-6
        assert derivative == pytest.approx(expected, abs=1e-5)


def test_derivatives_are_exact_if_the_crossing_search_hits_the_root():
    t, rates = np.linspace(0, 1.6, 9), np.linspace(1.3, 1.9, 16) + 1e-3
    problem = read_problem(
        Setup(model="dy/dt = a; y(0) = 0; y = 0 when y > 1", steps=2), {"t": t, "y": t}
    )
    predict = lambda a: problem.objective.compute_predictions(a[None], problem.data)[: len(t), 0]
    with backend.pin_jax_config():
        derivatives = jax.jit(lambda a: jax.jvp(predict, (a,), (np.ones(16),))[1])(rates)
    # y = a*t - floor(a*t), so its derivative by a is t.
    np.testing.assert_allclose(derivatives, np.broadcast_to(t[:, None], (9, 16)), atol=1e-6)


def test_resets_with_same_condition_are_simultaneous_for_diverging_state():
    model = "dv/dt = a + v^2; dy/dt = 0; v(0) = 0; y(0) = 0; v = 0 when v > 30; y += v when v > 30"
    t = np.arange(6.0)
    assert simulate_output(model, {"t": t}, {"a": 1}) == pytest.approx(30 * (t // np.arctan(30)))


def test_event_at_sample_time_fires_once():
    model = "dx/dt = a; dy/dt = 0; x(0) = 0; y(0) = 0; y += 1 when x >= 0.3"
    assert simulate_output(model, {"t": [0, 0.3, 0.3, 1]}, {"a": 1}, 3)[-1] == 1


def compute_reset_response(t, a, r, time):
    return a / r * (1 - np.exp(-r * np.where(t < time, t, t - time)))


@pytest.mark.slow
def test_reset_time_error_matches_scipy_and_interval_covers_truth():
    t, covered_count = np.arange(21.0), 0
    for seed in reversed(range(100)):
        y = compute_reset_response(t, 2, 0.3, 9.4) + 0.05 * np.random.default_rng(seed).normal(
            size=t.size
        )
        expected, covariance = optimize.curve_fit(compute_reset_response, t, y, [2, 0.3, 9.4])
        fit = gajax.fit("dy/dt = a - r*y; y(0) = 0; y = 0 when t >= time", {"t": t, "y": y})
        errors = [*fit.uncertainty("classical").stderr.values()]
        assert [*fit.params.values()] == pytest.approx(expected, rel=1e-5)
        assert errors == pytest.approx(np.sqrt(np.diag(covariance)), rel=0.01)
        lower_bound, upper_bound = fit.intervals()["time"]
        covered_count += lower_bound < 9.4 < upper_bound
    assert 91 <= covered_count <= 99
    assert fit.equation(2).endswith("y = 0 when t >= 9.4")


@pytest.mark.slow
def test_spike_train_is_fitted_despite_discontinuous_loss():
    t, first_spike_time, period = np.linspace(0, 100, 201), 12 * np.log(3.5), 12 * np.log(3)
    v = 1.4 - np.where(
        t < first_spike_time,
        1.4 * np.exp(-t / 12),
        1.2 * np.exp(-((t - first_spike_time) % period) / 12),
    )
    fit = gajax.fit("dv/dt = (I - v)/tau; v(0) = 0; v = c when v > 1", {"t": t, "v": v}, seeds=2)
    assert fit.params == pytest.approx({"I": 1.4, "tau": 12, "c": 0.2}, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "t", "location"),
    [
        ("dy/dt = 1 + a^2; y(0) = 0", [0, 1, INF], "in row 2"),
        ("dy/dt = 1 + a^2; y(0) = steady", [0, 1, 2], "before row 0"),
    ],
)
def test_missing_steady_state_raises(model, t, location):
    with pytest.raises(ValueError, match=f"no steady state {location}"):
        gajax.fit(model, {"t": t, "y": [0, 2, 4]}, bounds={"a": 1})


@pytest.mark.slow
def test_simulate_solves_new_steady_state_or_raises():
    data = {"t": [0, 1], "u": [1, 1], "y": [0, 0.6]}
    fit = gajax.fit("dy/dt = 1 - a*u*y", data, bounds={"a": 2})
    assert fit.simulate(data | {"t": [0, INF]})["y"][1] == pytest.approx(0.5, rel=1e-9)
    with pytest.raises(ValueError, match="no steady state in row 1"):
        fit.simulate(data | {"t": [0, INF], "u": [1, 0]})


def test_python_ode_supports_steady_state_rows():
    def compute_rates(params, state, inputs):
        return {"y": inputs["u"] - params["r"] * state["y"]}

    model = gajax.ODE(compute_rates, ["r"], start={"y": 0}, inputs=["u"])
    assert simulate_output(model, {"t": [-INF, 0, INF], "u": [2, 6, 6]}, {"r": 2}) == pytest.approx(
        [1, 1, 3]
    )


@pytest.mark.slow
def test_doses_apply_in_saved_function_plot_and_fit_each(tmp_path):
    truth = {"ka": 1.3, "ke": 0.15, "F": 0.7, "lag": 0}
    data = create_dosing_data(
        {1: 100, 8: 50}, [1.5, 2, 3, 5, 8, 9, 10, 14, 20], **truth
    )  # It starts at t = 0.
    model, bounds = ORAL.replace("(t - lag)", ""), {"ka": (0.5, 3), "ke": (0, 0.4), "F": (0, 1)}
    method = gajax.Gradient(optax.lbfgs())
    fit = gajax.fit(model, data, bounds=bounds, method=method, steps=16, seeds=2)
    fit.save(tmp_path / "oral.gajax")
    expected = compute_oral_concentration(data["t"].to_numpy(), {1: 100, 8: 50}, **truth)
    assert gajax.load(tmp_path / "oral.gajax").function()(data)["C"] == pytest.approx(
        expected, abs=1e-5
    )
    t, plotted_values = fit.plot(Figure()).axes[0].lines[-1].get_data()
    assert len(t) > 100
    assert plotted_values == pytest.approx(
        compute_oral_concentration(t, {1: 100, 8: 50}, **truth), abs=1e-5
    )
    assert gajax.fit_each(model, [data, data], bounds=bounds).params["F"] == pytest.approx(
        0.7, 1e-4
    )
    with pytest.raises(ValueError, match="cannot be linearized"):
        fit.linearize()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (DECAY + "y += u", "not a state of a differential equation.*The states are x"),
        ("y[k] = a*y[k-1]; y[k] += u[k]", "add the dose as a term"),
        (DECAY + "x(0) += u", "Only a state can jump"),
        (DECAY + "x += dos", "reads no column"),
        (DECAY + "x += u(t - a) + u(t - b)", "2 different lags"),
        (DECAY + "x = 0 when t < 5", "never does"),
        (DECAY + "x = 0 when r > 1", "never changes"),
        (DECAY + "x = 0 when x == 1", "skip the =="),
        (DECAY + "x += 1 when x == 2", "skip the =="),
        (DECAY + "x = x + u", r"for a jump write x \+="),
        (DECAY + "x = 0 if x > 1", "or a reset such as"),
        (DECAY + "when x > 1: x = 0", "The condition must follow"),
        ("0 = u - x - a*x^3; y = x", "unknown must be on the left"),
        (DECAY + "x = 0 when t = 1", "compare with '=='"),
        (DECAY + "x = 0 when x > 1 and t > 1", "'and' is not supported"),
        ("dy/dt = -y; y(0) = 2*steady(1)", "with nothing else"),
        ("y[k] = a*y[k-1]; y[0] = steady(1)", "cannot start from a steady state"),
        ("dx/dt = -x; x(0) = 0; x += gap; y = a*x + gap", "'gap' is missing in row 1"),
        ("dx/dt = -x; x(0) = 0; x += u; y = a*x + u", "in a separate column"),
    ],
)
def test_invalid_dose_or_reset_raises(model, message):
    data = {"t": [1, 2, 3], "u": [1, 0, 0], "gap": [1, NAN, 1], "y": [1, 2, 3]}
    with pytest.raises(ValueError, match=message):
        read_problem(Setup(model=model), data)


def test_discover_rejects_doses():
    data = {"t": [0, 1, INF], "u": [1, 0, 0], "y": [1, 2, 3]}
    with pytest.raises(ValueError, match="does not support doses"):
        gajax.discover("dy/dt = terms(y, degree=2); y += u", data)


@pytest.mark.parametrize(
    ("dose", "y", "message"),
    [([4, 4, 4], [4, 2, 1], "gives it at every row"), ([4, 0, 4], [0, 2, 0], "as if that was")],
)
def test_repeated_doses_and_zero_placeholders_warn(dose, y, message):
    data = {"t": [0, 1, 2], "dose": dose, "y": y}
    (warning,) = read_problem(Setup(model=DECAY + "x += dose"), data).warnings
    assert message in warning


BOLUS = "dx/dt = -r*x; x(0) = 0; y = x/V; x += dose"
TROUGHS = {"t": [0, 1, 6, 7], "dose": [4, NAN, 4, NAN], "y": [NAN, 3, 0.5, 3.5]}
REPLICATES = {"t": [0, 0, 1, 1], "dose": [4, 4, NAN, NAN], "y": [4.1, 3.9, 2, 2.1]}


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (BOLUS, TROUGHS, "If it was measured before"),
        (BOLUS, TROUGHS | {"dose": [4, NAN, NAN, NAN], "y": [0, 3, 1, 0.8]}, "measured before"),
        (BOLUS, TROUGHS | {"y": [4, 3, 4.5, 3.5]}, None),
        (BOLUS + "(t - lag)", TROUGHS, None),
        (BOLUS.replace("+=", "-="), TROUGHS, None),
        ("dx/dt = -x; x(0) = 0; x += dose; dy/dt = x - r*y; y(0) = 0", TROUGHS, None),
        (BOLUS, REPLICATES, "The dose in row 1 of the data repeats"),
        (BOLUS, REPLICATES | {"dose": [4, 1, NAN, NAN]}, None),
        (BOLUS + " - x", REPLICATES, None),
    ],
)
def test_trough_in_dose_row_and_duplicate_dose_warn(model, data, message):
    warnings = read_problem(Setup(model=model), data).warnings
    assert [message in warning for warning in warnings] == [True] * bool(message)


def test_dose_column_in_rate_error_suggests_dose_syntax():
    data = TROUGHS | {"dose": [4, NAN, NAN, NAN]}
    with pytest.raises(ValueError, match=r"such as A \+= dose"):
        read_problem(Setup(model="dy/dt = dose - r*y; y(0) = 0"), data)


NEURON = "tau*dV/dt = -(V + 65) + R*I; V(0) = -65; V = low when V > high"


def compute_membrane_voltage(t, tau, R, low, high):
    """Return the integrate-and-fire voltage at times `t` for an input current of 2."""
    steady_voltage = 2 * R - 65
    first_spike_time, period = tau * np.log(
        (steady_voltage - np.array([-65, low])) / (steady_voltage - high)
    )
    elapsed_time = np.where(t < first_spike_time, t, (t - first_spike_time) % period)
    return steady_voltage + (np.where(t < first_spike_time, -65, low) - steady_voltage) * np.exp(
        -elapsed_time / tau
    )


def test_reset_search_ranges_come_from_data_discontinuities():
    t = np.arange(0, 100, 0.5)
    data = {"t": t, "I": 2, "V": compute_membrane_voltage(t, 10, 10, -70, -50)}
    parameter_scales = read_problem(Setup(model=NEURON), data).analysis.parameter_scales
    assert (
        -52
        < parameter_scales["high"].value_range[0]
        < -50
        < parameter_scales["high"].value_range[1]
        < -48
    )
    assert (
        -72
        < parameter_scales["low"].value_range[0]
        < -70
        < parameter_scales["low"].value_range[1]
        < -67
    )
    assert parameter_scales["tau"].value_range is None


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive
@pytest.mark.slow
def test_neuron_with_large_offset_is_fitted_with_threshold():
    t = np.arange(0, 60, 0.5)
    V = compute_membrane_voltage(t, 9, 10, -70, -50)
    noise = np.random.default_rng(0).normal(0, 0.3, t.size)
    fit = gajax.fit(NEURON, {"t": t, "I": 2, "V": V + noise}, seeds=2)
    assert fit.loss < np.mean(noise**2)
    assert fit.params == pytest.approx({"tau": 9, "R": 10, "low": -70, "high": -50}, rel=0.05)
