"""For each model type and loss, `fit_each` agrees with `fit` on every data set."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.integrate import odeint
from scipy.optimize import minimize
from scipy.signal import lfilter
from scipy.stats import poisson

import gajax

COUNT = 40
T = np.linspace(0, 6, 32)
pytestmark = pytest.mark.slow


def draw_parameters(*ranges, count=COUNT):
    random = np.random.default_rng(len(ranges))
    return random, *(random.uniform(*bounds, (count, 1)) for bounds in ranges)


def assert_matches_fit(model, data, indices=(0, 1), stderr_tolerance=0.02, **options):
    """Assert that estimates agree to 1/50 standard error, and errors to `stderr_tolerance`."""
    fits = gajax.fit_each(model, data, **options)
    for index in indices:
        dataset = {name: x[index] if np.ndim(x) > 1 else x for name, x in data.items()}
        loss = {} if "~" in str(model) else {"loss": "mse"}
        single_fit = gajax.fit(model, dataset, seeds=2, **loss | options)
        for name, value in single_fit.params.items():
            assert abs(fits.params[name][index] - value) <= single_fit.stderr[name] / 50, name
            assert fits.stderr[name][index] == pytest.approx(
                single_fit.stderr[name], rel=stderr_tolerance
            ), name
        assert fits.loss[index] == pytest.approx(single_fit.loss, rel=1e-3)
        assert fits[index].loss == pytest.approx(fits.loss[index], rel=1e-9)
    return fits


def compute_coverage(fits, name, truth):
    lower, upper = fits.intervals()[name]
    return np.mean((lower <= truth.ravel()) & (truth.ravel() <= upper))


def test_poisson_estimates_and_errors_match_reference():
    random, a, tau, b = draw_parameters((30, 300), (0.5, 2), (1, 4), count=1000)
    counts = random.poisson(a * np.exp(-T / tau) + b).astype(float)
    counts[1, 4] = 0.5
    fits = gajax.fit_each("n ~ poisson(a*exp(-t/tau) + b)", {"t": T, "n": counts})
    assert fits.status[1] == "bad data"
    assert 0.93 < compute_coverage(fits, "tau", tau) < 0.97

    def compute_loss(p):
        return -poisson.logpmf(counts[0], p[0] * np.exp(-T / p[1]) + p[2]).mean()

    expected = minimize(
        compute_loss, [a[0, 0], tau[0, 0], b[0, 0]], method="Nelder-Mead", tol=1e-10
    )
    assert [values[0] for values in fits.params.values()] == pytest.approx(expected.x, rel=1e-4)
    assert fits.loss[0] == pytest.approx(expected.fun, rel=1e-9)


def test_ode_handles_measured_initial_value_and_per_dataset_times():
    random, r, capacity = draw_parameters((0.8, 2), (5, 10), count=1000)
    t = np.sort(random.uniform(0, 6, (1000, 16)), axis=1)
    t[:, 0] = 0
    y = capacity / (1 + (capacity - 1) * np.exp(-r * t)) + 0.03 * random.standard_normal(t.shape)
    t[1, 5], y[2, 0], y[3, 9:], t[3, 9:] = 0, np.nan, np.nan, np.nan
    model = "dy/dt = r*y*(1 - y/top)"
    fits = gajax.fit_each(model, {"t": t, "y": y})
    assert list(fits.status[1:4]) == ["bad data", "bad data", "ok"]
    assert 0.93 < compute_coverage(fits, "r", r) < 0.97
    rate, limit = fits.params["r"][0], fits.params["top"][0]
    exact_solution = limit / (1 + (limit / y[0, 0] - 1) * np.exp(-rate * t[0]))
    assert fits.loss[0] == pytest.approx(np.mean((exact_solution - y[0])[1:] ** 2), rel=0.01)
    subset_fits = gajax.fit_each(model, {"t": t[3:6], "y": y[3:6]})
    np.testing.assert_array_equal(subset_fits.params["r"], fits.params["r"][3:6])


def test_sine_is_canonicalized_and_wrong_model_is_flagged():
    random, a, w, phase = draw_parameters((1, 3), (1, 14), (-3, 3))
    t = np.linspace(0, 6, 128)
    y = a * np.sin(w * t + phase) + 0.05 * random.standard_normal((COUNT, len(t)))
    y[0] += 0.1 * t
    fits = gajax.fit_each("y = a*sin(w*t + phase)", {"t": t, "y": y})
    assert fits.status[0] == "patterned residuals"
    for name, truth in {"a": a, "w": w, "phase": phase}.items():
        np.testing.assert_allclose(fits.params[name][1:], truth[1:, 0], atol=0.06)


@pytest.mark.allows_fit_warnings
def test_difference_equation_lag_is_fitted():
    random, a, b = draw_parameters((0.3, 0.9), (1, 2))
    u, lags = random.standard_normal((COUNT, 60)), random.integers(1, 6, COUNT)
    y = [lfilter([0] * n + [*q], [1, -p[0]], x) for n, p, q, x in zip(lags, a, b, u, strict=True)]
    data = {"u": u, "y": y + 0.05 * random.standard_normal(u.shape)}
    options = {"bounds": {"n": (1, 8)}, "initial": "rest"}
    fits = assert_matches_fit("y[k] = a*y[k-1] + b*u[k-n]", data, [0], **options)
    np.testing.assert_array_equal(fits.params["n"], lags)


def test_robust_loss_scale_is_estimated_per_dataset():
    random, a, r, noise = draw_parameters((2, 5), (0.5, 1), (0.01, 0.1))
    y = a * np.exp(-r * T) + noise * random.standard_normal((COUNT, len(T)))
    y[:, 7] += 50
    fits = assert_matches_fit(
        "y = a*exp(-r*t)", {"t": T, "y": y}, stderr_tolerance=0.1, loss="huber"
    )
    np.testing.assert_allclose(fits.params["r"], r[:, 0], rtol=0.1)


def test_prior_fitted_noise_and_censoring_match_fit():
    random, a, r = draw_parameters((2, 5), (0.5, 1))
    y = a * np.exp(-r * T) * random.lognormal(0, 0.1, (COUNT, len(T)))
    cells = np.where(y < 0.05, "<0.05", y.astype(str))
    model = "y ~ lognormal(log(a*exp(-r*t)), s); r ~ normal(0.7, 0.05)"
    tables = [{"t": T, "y": row} for row in cells]
    fits, index = gajax.fit_each(model, tables), int(r.argmax())
    single_fit = gajax.fit(model, tables[index], seeds=2)
    assert "<0.05" in cells[index]
    assert fits.ok.mean() > 0.9
    assert {n: x[index] for n, x in fits.params.items()} == pytest.approx(
        single_fit.params, rel=1e-4
    )
    assert {n: x[index] for n, x in fits.stderr.items()} == pytest.approx(
        single_fit.stderr, rel=0.1
    )


def test_fast_dynamics_get_more_integration_steps():
    random, ka, ke, dose = draw_parameters((1, 2), (0.1, 0.3), (1, 5), count=6)
    ka[0], t = 12, np.append([0.1, 0.2], np.arange(0.5, 7.5, 0.5))
    compute_rates = lambda x, _, ka, ke: [-ka * x[0], ka * x[0] - ke * x[1]]
    parameter_sets = zip(dose[:, 0], ka[:, 0], ke[:, 0], strict=True)
    y = np.array([odeint(compute_rates, [d, 0], [0, *t], (*k,))[1:, 1] for d, *k in parameter_sets])
    y += 1e-3 * random.standard_normal(y.shape)
    model = "dA/dt = -ka*A; dy/dt = ka*A - ke*y; A(0) = dose; y(0) = 0"
    fits = gajax.fit_each(model, {"t": t, "y": y, "dose": dose})
    assert fits.ok.all()
    np.testing.assert_allclose(fits.params["ka"], ka[:, 0], rtol=5e-3)
    assert fits[0].problem.setup.steps > fits[1].problem.setup.steps


def test_python_model_must_be_supplied_on_load(tmp_path):
    random, a, r = draw_parameters((2, 5), (0.5, 1))
    t = T * random.uniform(0.5, 1, (COUNT, 1))

    def create_model(power):
        step = lambda p, state, x: (state, p["a"] * jnp.exp(-p["r"] * x["t"] ** power))
        return gajax.Model(step, ["a", "r"], outputs=["y"])

    gajax.fit_each(create_model(1), {"t": t, "y": a * np.exp(-r * t)}).save(
        path := tmp_path / "m.gajax"
    )
    np.testing.assert_allclose(gajax.load(path).params["r"], r[:, 0], rtol=1e-9)
    with pytest.raises(ValueError, match="Python code"):
        gajax.load(path)[0]
    with pytest.raises(ValueError, match="differs from the saved model"):
        gajax.load(path, model=create_model(2))
    assert gajax.load(path, model=create_model(1))[0].params["r"] == pytest.approx(r[0, 0])


def test_sarcoma_fits_reach_grid_search_minimum(shared_data):
    path = shared_data / "sarcoma" / "ratio_data.txt"
    x = np.log10([0.17, 0.51, 1.52, 4.57, 13.72, 41.15, 123.5, 370.4, 1111, 3333, 10000])
    fits = gajax.fit_each(
        "y = back + (front - back)/(1 + 10^(slope*(x - mid)))",
        path,
        wide={"y": "Raw 1:Raw 11", "x": x},
        bounds={"mid": (-2, 5), "slope": (0.1, 10)},
    )
    y = pd.read_csv(path, sep="\t").iloc[:, 2:].to_numpy()
    is_complete = ~np.isnan(y).any(axis=1)
    y = y[is_complete] - y[is_complete].mean(axis=1, keepdims=True)
    total_variance, explained_variance = np.mean(y**2, axis=1), 0
    for hill_slope in np.geomspace(0.1, 10, 41):
        shapes = 1 / (1 + 10 ** (hill_slope * (x - np.linspace(-2, 5, 351)[:, None])))
        shapes -= shapes.mean(axis=1, keepdims=True)
        shapes /= np.linalg.norm(shapes, axis=1, keepdims=True)
        explained_variance = np.maximum(
            explained_variance, np.max((y @ shapes.T) ** 2, axis=1) / len(x)
        )
    assert np.mean(fits.loss[is_complete] <= 1.01 * (total_variance - explained_variance)) >= 0.995
    is_identifiable = np.isfinite(fits.stderr["mid"][is_complete])
    assert not is_identifiable[explained_variance < total_variance / 2].any()
    assert is_identifiable[explained_variance > 0.99 * total_variance].mean() > 0.7
