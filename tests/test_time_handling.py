"""Start times, uniform sampling checks, and optimizations that must not change a solution."""

import jax.numpy as jnp
import numpy as np
import pytest
from cases import simulate_arx

import gajax

BOLUS = "dC/dt = -k*C; C(0) = 100/V"
HOURS = np.array([2.0, 3, 4, 6, 8, 12, 16, 24])
SAMPLED = {"t": HOURS, "C": 10 * np.exp(-0.2 * HOURS)}


@pytest.mark.slow
def test_explicit_initial_values_apply_at_time_zero():
    fit = gajax.fit(BOLUS, SAMPLED)
    assert fit.params == pytest.approx({"k": 0.2, "V": 10}, rel=1e-4)
    assert "at t = 0;" in fit.description.simulation
    assert fit.simulate({"t": [20, 21]})["C"].tolist() == pytest.approx(
        10 * np.exp([-4, -4.2]), rel=1e-4
    )
    assert fit.function()({"t": HOURS})["C"] == pytest.approx(SAMPLED["C"], rel=1e-4)


@pytest.mark.parametrize(("shift", "options"), [(0, {"start_time": "first_row"}), (1990, {})])
def test_initial_values_apply_at_first_row_on_request_or_large_offset(shift, options):
    fit = gajax.fit(BOLUS, SAMPLED | {"t": HOURS + shift}, **options)
    assert fit.params["V"] == pytest.approx(10 * np.exp(0.4), rel=1e-4)
    assert f"at t = {2 + shift};" in fit.description.simulation


@pytest.mark.slow
def test_initial_values_can_read_data_columns():
    runs = [
        SAMPLED | {"dose": [100] * 8},
        {"t": HOURS[2:], "C": SAMPLED["C"][2:] / 2, "dose": [50] * 6},
    ]
    assert gajax.fit("dC/dt = -k*C; C(0) = dose/V", runs).params["V"] == pytest.approx(10, rel=1e-4)
    measured_start_fit = gajax.fit("dH/dt = -k*H; H(0) = C(0); C = H", SAMPLED)
    assert "at t = 2;" in measured_start_fit.description.simulation


@pytest.mark.parametrize(
    ("model", "shift", "options", "message"),
    [
        (BOLUS, 40, {}, "ambiguous.*start_time=0"),
        (BOLUS, 0, {"start_time": 3}, "starts at t = 3, but the data has t = 2"),
        ("dC/dt = -k*C", 0, {"start_time": 0}, r"C\(0\) = C0"),
    ],
)
def test_ambiguous_start_time_raises(model, shift, options, message):
    with pytest.raises(ValueError, match=message):
        gajax.fit(model, SAMPLED | {"t": HOURS + shift}, **options)


@pytest.mark.slow
def test_replicates_are_both_scored():
    model, t = "da/dt = -k*a^2; a(0) = a0", np.array([0.0, 8, 20, 45, 80, 130])
    a = 0.06 / (1 + 0.4 * 0.06 * t)
    fit = gajax.fit(model, {"t": t.repeat(2), "a": a.repeat(2) + np.tile([1e-4, -1e-4], 6)})
    assert fit.params == pytest.approx({"k": 0.4, "a0": 0.06}, rel=1e-3)
    assert (fit.description.scored, fit.loss) == (12, pytest.approx(1e-8, rel=1e-2))
    with pytest.raises(ValueError, match="by="):
        gajax.fit(model, {"t": np.tile(t, 2), "a": np.tile(a, 2)})


def create_relaxation_data(step, name="Time (s)"):
    t = step * np.arange(60)
    return {name: t, "y": 2 * np.exp(-t) + 0.5}


@pytest.mark.parametrize(
    "data",
    [
        {name: column[::-1] for name, column in create_relaxation_data(0.06, "t").items()},
        [create_relaxation_data(0.06), create_relaxation_data(0.12)],
        {
            name: np.delete(column, [20, 21, 40])
            for name, column in create_relaxation_data(0.06, "Time").items()
        },
    ],
)
def test_nonuniform_sampling_raises(data):
    with pytest.raises(ValueError, match="one step"):
        gajax.fit("y[k] = a*y[k-1] + c", data)


@pytest.mark.slow
def test_empty_rows_count_as_steps_and_different_sample_rate_raises(tmp_path):
    rows = [f"{t},{y}" for t, y in zip(*create_relaxation_data(0.06).values(), strict=True)]
    rows[10:13] = [","] * 3
    (tmp_path / "a.csv").write_text("\n".join(["Time,y", *rows]))
    gajax.fit("y[k] = a*y[k-1] + c", tmp_path / "a.csv").save(tmp_path / "a")
    fit = gajax.load(tmp_path / "a")
    assert fit.params["a"] == pytest.approx(np.exp(-0.06))
    with pytest.raises(ValueError, match=r"interval of 0\.06, but .* has 0\.12"):
        fit.simulate(create_relaxation_data(0.12))


@pytest.mark.slow
def test_reusing_fitted_initial_state_on_new_data_warns(recwarn):
    u = np.sin(np.arange(30.0))
    data = {"u": u, "y": simulate_arx(0.5, 1.5, u, start=8)}
    fit = gajax.fit("x[k+1] = a*x[k] + b*u[k]; y[k] = x[k]; x[0] = x0", data)
    at_rest = fit.simulate({"u": u[::-1]}, initial="rest")["y"]
    assert at_rest.tolist() == pytest.approx(simulate_arx(0.5, 1.5, u[::-1]), abs=1e-7)
    fit.simulate(data)
    assert not recwarn
    with pytest.warns(gajax.FitWarning, match=r"start that was fitted to the training.*x0"):
        fit.simulate({"u": u[::-1]})
    one_step_fit = gajax.fit("y[k] = a*y[k-1] + b*u[k-1]", data, prediction="one_step")
    assert "free run" in one_step_fit.scores.loc["y"].index


@pytest.mark.slow
def test_stiff_ode_with_switch_is_fitted():
    t = np.linspace(0, 10, 41)
    y = (np.exp(-0.5 * t) - np.exp(-5000 * t)) / (1 - 1e-4)
    model = "dx/dt = -k*where(x > 0, x, 0); dy/dt = 5000*(x - y); x(0) = 1; y(0) = 0"
    assert gajax.fit(model, {"t": t, "y": y}).params["k"] == pytest.approx(0.5, rel=1e-3)


@pytest.mark.slow
def test_array_of_ten_coefficients_has_standard_errors():
    random = np.random.default_rng(0)
    x = np.linspace(0, 1, 60)
    terms = np.cos(np.pi * np.outer(x, range(10)))
    step = lambda p, state, row: (state, p["c"] @ jnp.cos(jnp.pi * row["x"] * jnp.arange(10)))
    y = terms.sum(axis=1) + random.normal(0, 0.1, 60)
    fit = gajax.fit(gajax.Model(step, {"c": np.zeros(10)}), {"x": x, "y": y}, seeds=2)
    variances = np.linalg.inv(terms.T @ terms).diagonal() * np.linalg.lstsq(terms, y)[1] / 50
    assert list(fit.uncertainty("classical").errors) == pytest.approx(np.sqrt(variances), rel=1e-5)


@pytest.mark.slow
def test_complex_and_integer_states_keep_their_types():
    def step(p, state, row):
        phasor, step_count = state
        output = phasor.real + p["c"] * jnp.array([0.0, 1, -1])[step_count % 3]
        return (phasor * jnp.exp(1j * p["w"]), step_count + 1), output

    k = np.arange(40)
    data = {"y": np.cos(0.3 * k) + 0.5 * np.array([0, 1, -1])[k % 3]}
    fit = gajax.fit(
        gajax.Model(step, state=(1, 0)), data, bounds={"w": (0, 1), "c": (0, 1)}, seeds=2
    )
    assert fit.params == pytest.approx({"w": 0.3, "c": 0.5})
    assert fit.stderr["w"] < 1e-6


@pytest.mark.slow
def test_time_and_evaluations_include_calibration():
    fit = gajax.fit(BOLUS, SAMPLED)
    assert fit.evaluations == fit.calibration.evaluations + sum(r.evaluations for r in fit.runs)
    assert 0 < fit.calibration.seconds < fit.seconds
    assert fit.calibration.evaluations > 0
    assert f"{fit.evaluations:,} evaluations" in str(fit)
    robust = {"model": "y = a*x", "data": {"x": [1, 2, 3, 4], "y": [1, 2, 4, 4]}, "loss": "huber"}
    limited_fit = gajax.fit(**robust, method=gajax.Hybrid(evaluations=300))
    assert limited_fit.calibration.evaluations < gajax.fit(**robust).calibration.evaluations


def test_values_whose_squares_overflow_raise():
    with pytest.raises(ValueError, match="larger units"):
        gajax.fit("y = a*x", {"x": [1, 2, 3], "y": [1e160, 2e160, 3e160]})
