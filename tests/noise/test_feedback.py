"""Noise terms, filtered prediction, and the default noise model selection."""

import numpy as np
import pytest
from scipy import optimize
from scipy.signal import lfilter

import gajax
from experiments import noise_datasets
from experiments.studies import emps

rng = np.random.default_rng


def is_near_truth(fit, **truth):
    return all(abs(fit.params[name] - truth[name]) < 3.5 * fit.stderr[name] for name in truth)


@pytest.mark.slow
def test_armax_minimizes_prediction_error():
    data = noise_datasets.simulate_closed_loop(rng(0), 1000)
    u, y = data["u"], data["y"]
    compute_innovations = lambda p: lfilter([1], [1, p[2]], y[1:] - p[0] * y[:-1] - p[1] * u[:-1])
    expected = optimize.least_squares(compute_innovations, [0.9, 0.5, 0.5], xtol=1e-14, ftol=1e-14)
    errors = np.sqrt(
        np.linalg.inv(expected.jac.T @ expected.jac).diagonal() * np.mean(expected.fun**2)
    )
    fit = gajax.fit(noise_datasets.ARMAX, data)
    assert list(fit.params.values()) == pytest.approx(expected.x, rel=1e-5)
    assert list(fit.stderr.values()) == pytest.approx(errors, rel=0.1)
    a, b, _ = expected.x
    free_run = lfilter([0, b], [1, -a], u) + y[0] * a ** np.arange(1000)
    assert fit.simulate(data)["y"].tolist() == pytest.approx(free_run, abs=1e-4)
    assert fit.simulate(data, prediction="one_step")["y"][1:].tolist() == pytest.approx(
        y[1:] - expected.fun, abs=1e-4
    )
    assert fit.scores.loc[("y", "free run"), "rmse"] == pytest.approx(
        np.sqrt(np.mean((free_run - y)[1:] ** 2)), rel=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [noise_datasets.BOX_JENKINS, "x[k+1] = a*x[k] + b*u[k] + gain*e[k]; y[k] = x[k] + e[k]"],
)
def test_box_jenkins_and_kalman_forms_recover_closed_loop_parameters(model):
    fit = gajax.fit(
        model, noise_datasets.simulate_closed_loop(rng(1), pole=0.6 if "v[k]" in model else 0.9)
    )
    assert is_near_truth(
        fit, a=0.9, b=0.5, **({"c": 0.5, "d": 0.6} if "v[k]" in model else {"gain": 1.4})
    )
    assert fit.stderr["b"] < 0.005


@pytest.mark.slow
def test_proportional_noise_is_selected_and_intervals_cover_truth():
    fits = [
        gajax.fit(noise_datasets.DRUG, noise_datasets.simulate_drug(rng(draw)))
        for draw in range(25)
    ]
    slow_rate_names = [min(("a", "b"), key=fit.params.get) for fit in fits]
    assert np.median(
        [fit.params[n] for fit, n in zip(fits, slow_rate_names, strict=True)]
    ) == pytest.approx(0.06, rel=0.1)
    intervals = np.array([fit.intervals()[n] for fit, n in zip(fits, slow_rate_names, strict=True)])
    assert np.mean((intervals[:, 0] < 0.06) & (intervals[:, 1] > 0.06)) >= 0.88
    assert "in proportion" in " ".join(str(fits[0]).split())
    assert gajax.replay(fits[0])
    baseline = gajax.fit(noise_datasets.DRUG, noise_datasets.simulate_drug(rng(0)), loss="mse")
    assert baseline.description.loss == "mean squared error"


@pytest.mark.slow
def test_closed_loop_is_detected_and_intervals_cover_truth():
    fits = [
        gajax.fit(noise_datasets.PLANT, noise_datasets.simulate_closed_loop(rng(draw)))
        for draw in range(12)
    ]
    intervals = np.array([fit.intervals()["b"] for fit in fits])
    assert np.mean((intervals[:, 0] < 0.5) & (intervals[:, 1] > 0.5)) >= 0.88
    assert np.ptp(intervals, axis=1).max() < 0.02
    assert "fed back" in " ".join(str(fits[0]).split())
    data = noise_datasets.simulate_closed_loop(rng(0))
    free_run = lfilter([0, fits[0].params["b"]], [1, -fits[0].params["a"]], data["u"])
    assert fits[0].simulate(data, initial="rest")["y"].tolist() == pytest.approx(free_run)


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_open_loop_and_imperfect_models_keep_least_squares():
    t = np.linspace(0, 8, 40)
    fits = [
        gajax.fit(noise_datasets.PLANT, noise_datasets.simulate_closed_loop(rng(draw), gain=0))
        for draw in range(4)
    ]
    linear_data = noise_datasets.simulate_closed_loop(rng(0), gain=0)
    fits.append(
        gajax.fit(
            noise_datasets.PLANT,
            linear_data | {"y": linear_data["y"] + 0.1 * linear_data["y"] ** 2},
        )
    )
    for y in (
        10 / (1 + t) ** 2,
        9 * np.exp(-2 * t) + np.exp(-t / 2),
        5 * np.exp(-t / 2) + rng(0).normal(0, 0.03, 40),
    ):
        fits.append(gajax.fit("y = a*exp(-r*t)", {"t": t, "y": y}))
    assert {fit.description.loss for fit in fits} == {"mean squared error"}


@pytest.mark.slow
def test_filtered_prediction_fits_unstable_plant():
    fit = gajax.fit(
        noise_datasets.PENDULUM, noise_datasets.simulate_pendulum(rng(0)), prediction="filtered"
    )
    assert is_near_truth(fit, g=10, b=2)
    assert fit.stderr["g"] < 1
    assert set(fit.params) == {"g", "b", "y.gain", "v.gain"}


@pytest.mark.slow
def test_filtered_python_model_matches_equation():
    data = noise_datasets.simulate_closed_loop(rng(2), 1000)
    step = lambda p, x, row: (p["a"] * x + p["b"] * row["u"], x)
    python_fit = gajax.fit(gajax.Model(step, ["a", "b"], state=0.0), data, prediction="filtered")
    equation_fit = gajax.fit(
        "x[k+1] = a*x[k] + b*u[k] + g*e[k]; y[k] = x[k] + e[k]", data, initial="rest"
    )
    assert list(python_fit.params.values()) == pytest.approx(
        list(equation_fit.params.values()), rel=1e-4
    )


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive
@pytest.mark.slow
def test_noise_filter_is_not_selected_when_it_dominates_model(shared_data):
    """The EMPS carriage is in a closed loop, and its position is smooth enough to extrapolate."""
    data = emps.load_data(shared_data)
    fit = emps.fit_model(data)
    assert fit.params.keys() == {"M", "Fv", "Fc", "Fd", "Fq", "offset"}
    assert fit.params["M"] == pytest.approx(95, rel=0.05)
