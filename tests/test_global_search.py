"""Fits where the search or the diagnostics could report a wrong solution without a warning."""

import numpy as np
import pytest
from scipy import optimize, signal

import gajax

SINE = "y = A*sin(2*pi*x/P + phi) + c"
JULIAN, UNIX, DAY = 2459310.5, 1.75e9, 86400.0
YEARS = np.arange(1950.0, 2021)


def draw_noise(size, noise_std, seed=0):
    return np.random.default_rng([7, seed]).normal(0, noise_std, size)


def create_nightly_data(draw, nights, count, period, origin=0.0):
    rng = np.random.default_rng(draw)
    x = np.sort(rng.integers(0, nights, count) + rng.uniform(-0.15, 0.15, count))
    y = 0.2 * np.sin(2 * np.pi * x / period + 0.5) - 3.1 + rng.normal(0, 0.015, count)
    return {"x": x + origin, "y": y}


def assert_valid_fit(fit, **truth):
    assert fit.warnings == []
    assert all(0 < error < np.inf for error in fit.stderr.values()), fit.stderr
    for name, value in truth.items():
        assert fit.params[name] == pytest.approx(value, rel=0, abs=5 * fit.stderr[name])


def list_solutions(fit):
    return [fit.params, *(fit.params | alternative.changes for alternative in fit.alternatives)]


@pytest.mark.slow
@pytest.mark.parametrize("draws", [range(3), pytest.param(range(3, 20), marks=pytest.mark.slow)])
def test_sine_on_nonuniform_times_is_recovered(draws):
    for draw in draws:
        assert_valid_fit(
            gajax.fit(SINE, create_nightly_data(draw, 400, 45, 0.57), seeds=2), P=0.57, A=0.2
        )


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_small_jitter_does_not_select_alias():
    for draw in range(6):
        x = np.arange(60) + draw_noise(60, 0.003, draw + 10)
        fit = gajax.fit(SINE, {"x": x, "y": np.sin(x) + draw_noise(60, 0.1, draw)}, seeds=2)
        assert fit.params["P"] == pytest.approx(2 * np.pi, rel=0.01)
        assert fit.loss == pytest.approx(
            np.mean((fit.simulate({"x": x})["y"] - fit.problem.dataset.time_series[0][:, 1]) ** 2)
        )


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_indistinguishable_periods_are_both_reported():
    x = np.append(np.linspace(0, 3, 20), np.linspace(300, 303, 20))
    fit = gajax.fit(SINE, {"x": x, "y": np.sin(2 * np.pi * x) + draw_noise(40, 0.3)})
    assert 0 < fit.stderr["P"] < 1e-3
    assert "different solution" in fit.warnings[0]


@pytest.mark.slow
@pytest.mark.parametrize(("origin", "unit"), [(JULIAN, 1), (UNIX, DAY), (UNIX, 1)])
def test_sine_with_large_offset_is_recovered(origin, unit):
    zero_origin_data = create_nightly_data(0, 25, 45, 0.83)
    zero_origin_data["x"] *= unit
    data = zero_origin_data | {"x": zero_origin_data["x"] + origin}
    baseline, fit = gajax.fit(SINE, zero_origin_data, seeds=2), gajax.fit(SINE, data, seeds=2)
    assert_valid_fit(fit, P=0.83 * unit)
    A, P, phi, c = fit.params.values()
    predicted = A * np.sin(2 * np.pi * data["x"] / P + phi) + c
    assert np.mean((predicted - data["y"]) ** 2) == pytest.approx(baseline.loss, rel=1e-4)
    assert (fit.loss, fit.stderr["P"]) == pytest.approx(
        (baseline.loss, baseline.stderr["P"]), rel=1e-3
    )
    assert abs(phi) <= np.pi
    assert fit.stderr["phi"] == pytest.approx(2 * np.pi * origin / P**2 * fit.stderr["P"], rel=1e-3)


@pytest.mark.slow
def test_profiles_bootstrap_and_bands_are_invariant_to_offset():
    zero_origin_data = create_nightly_data(0, 25, 45, 0.83)
    data = zero_origin_data | {"x": zero_origin_data["x"] + UNIX}
    baseline, fit = gajax.fit(SINE, zero_origin_data, seeds=2), gajax.fit(SINE, data, seeds=2)
    assert fit.profile("P").interval == pytest.approx(baseline.profile("P").interval, rel=1e-6)
    bootstrap_stderr = fit.bootstrap(40).stderr
    assert bootstrap_stderr == pytest.approx(fit.stderr, rel=0.4)
    offset_band, baseline_band = (
        f.simulate(d, interval="confidence") for f, d in ((fit, data), (baseline, zero_origin_data))
    )
    np.testing.assert_allclose(offset_band["y_upper"], baseline_band["y_upper"], atol=1e-4)


@pytest.mark.parametrize(
    "curve",
    [
        "K/(1 + b*exp(-r*x))",
        *(
            pytest.param(curve, marks=pytest.mark.slow)
            for curve in (
                "K/(1 + exp(a - r*x))",
                "K/(1 + (K/N0 - 1)*exp(-r*x))",
                "K*b*exp(r*x)/(1 + b*exp(r*x))",
                "K/(1 + u); u = b*2^(-r*x/log(2))",
            )
        ),
    ],
)
def test_logistic_on_calendar_years_matches_scipy(curve):
    def logistic(x, K, r, middle):
        return K / (1 + np.exp(-r * (x - middle)))

    y = logistic(YEARS, 8.3e7, 0.09, 1987) + draw_noise(71, 5e5)
    expected, covariance = optimize.curve_fit(logistic, YEARS, y, [8.3e7, 0.09, 1987])
    fit = gajax.fit(f"y = {curve}", {"x": YEARS, "y": y}, seeds=2)
    assert_valid_fit(fit)
    assert [fit.params[name] for name in "Kr"] == pytest.approx(expected[:2], rel=1e-5)
    errors = [fit.uncertainty("classical").stderr[name] for name in "Kr"]
    assert errors == pytest.approx(np.sqrt(covariance.diagonal()[:2]), rel=1e-3)
    np.testing.assert_allclose(
        fit.simulate({"x": YEARS})["y"], logistic(YEARS, *expected), rtol=1e-4
    )


@pytest.mark.allows_fit_warnings
@pytest.mark.parametrize("days", [365, 20, 0.05])
@pytest.mark.slow
def test_cubic_on_unix_time_matches_numpy(days):
    s = np.linspace(-1, 1, 80)
    x, y = UNIX + days * DAY * s / 2, s**3 - s + draw_noise(80, 0.02)
    fit = gajax.fit("y = a + b*x + c*x^2 + d*x^3", {"x": x, "y": y})
    expected = np.polynomial.Polynomial.fit(x, y, 3)
    assert fit.loss == pytest.approx(np.mean((expected(x) - y) ** 2), rel=1e-6)
    assert list(fit.params.values()) == pytest.approx(expected.convert().coef, rel=1e-6)
    error = np.sqrt(np.polyfit(s, y, 3, cov=True)[1][0, 0]) / (days * DAY / 2) ** 3
    assert fit.uncertainty("classical").stderr["d"] == pytest.approx(error, rel=1e-4, abs=0)
    if days > 1:
        assert_valid_fit(fit)
    else:  # Its terms are 1e17 times the data.
        assert "write (x - 1750000000) instead" in fit.warnings[0]


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_bounds_apply_to_parameter_that_absorbs_offset():
    data = {"x": YEARS, "y": 3 + 0.1 * np.exp(0.03 * (YEARS - 1950)) + draw_noise(71, 0.01)}
    model = "y = c + a*exp(r*x)"
    assert_valid_fit(gajax.fit(model, data, bounds={"a": (0, 1)}, seeds=2), r=0.03)
    bounded_fit = gajax.fit(model, data, bounds={"a": (1e-10, 1)}, seeds=2)
    assert bounded_fit.params["a"] == pytest.approx(1e-10)
    assert any("'a' is at its lower bound" in warning for warning in bounded_fit.warnings)


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_factor_overflowing_float64_warns():
    x = UNIX + np.arange(71.0)
    fit = gajax.fit("y = c + a*exp(r*x)", {"x": x, "y": np.exp((UNIX - x) / 20)}, seeds=2)
    assert "r = -0.05" in fit.warnings[0]
    assert "write (x - 1750000040) instead" in fit.warnings[0]


@pytest.mark.parametrize(
    ("model", "column"),
    [
        ("y = A*(10^x)^3/(exp(6.626e-34*10^x/(1.381e-23*T)) - 1)", np.log10),
        ("f = exp(x); y = A*f^3/(exp(6.626e-34*f/(1.381e-23*T)) - 1)", np.log),
    ],
)
@pytest.mark.slow
def test_parameter_scales_are_inferred_through_functions(model, column):
    f = np.logspace(13.5, 15.3, 40)
    y = 1e-42 * f**3 / np.expm1(6.626e-34 * f / (1.381e-23 * 9200))
    data = {"x": column(f), "y": y + draw_noise(40, 0.01 * y.max())}
    assert_valid_fit(gajax.fit(model, data, seeds=2), T=9200, A=1e-42)


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_solution_at_domain_boundary_warns():
    x = np.linspace(0, 20, 41)
    for draw in range(4):
        data = {"x": x, "y": 2 * np.sqrt(np.maximum(x - 1.3, 0)) + draw_noise(41, 0.05, draw)}
        fit = gajax.fit("y = a*sqrt(x - x0)", data, seeds=2)
        (warning,) = fit.warnings
        assert all(substring in warning for substring in ("'x0'", "row 0", "max(..., 0)"))
        assert fit.stderr["x0"] > 0.5
    interior_data = {"x": x, "y": 2 * np.sqrt(x + 1.3) + draw_noise(41, 0.05)}
    assert_valid_fit(gajax.fit("y = a*sqrt(x - x0)", interior_data, seeds=2), x0=-1.3)


@pytest.mark.slow
def test_always_undefined_row_raises():
    x = np.arange(-10, 11) / 2
    with pytest.raises(ValueError, match=r"undefined in row 10 .*\(x = 0\)") as error:
        gajax.fit("y = (sin(b*x)/(b*x))^2", {"x": x, "y": np.sinc(x / 3) ** 2}, seeds=1)
    assert "bounds" not in str(error.value)


@pytest.mark.allows_fit_warnings
@pytest.mark.parametrize(
    "model",
    [
        "C = 100*ka/(V*(ka - ke))*(exp(-ke*t) - exp(-ka*t))",
        "dA/dt = -ka*A; dC/dt = ka*A/V - ke*C; A(0) = 100; C(0) = 0",
    ],
)
@pytest.mark.slow
def test_equivalent_solution_with_different_values_warns(model):
    t = np.array([0, 0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24])
    for draw in range(3):
        y = 12 * (np.exp(-0.2 * t) - np.exp(-1.2 * t)) * (1 + draw_noise(t.size, 0.03, draw))
        fit = gajax.fit(model, {"t": t, "C": y}, seeds=1 + draw)
        assert sorted(solution["V"] for solution in list_solutions(fit)) == pytest.approx(
            [1.67, 10], rel=0.12
        )
        assert "A second solution fits equally well, with 'ka' and 'ke' swapped" in fit.warnings[0]


@pytest.mark.slow
def test_fitted_epoch_lies_within_data_range():
    x = np.arange(1990, 2020, 0.25)
    y = 3 * np.sin(2 * np.pi * (x - 1992) / 3.7) + 5 + draw_noise(x.size, 0.3)
    fit = gajax.fit("y = A*sin(2*pi*(x - x0)/P) + c", {"x": x, "y": y})
    assert_valid_fit(fit, A=3, P=3.7, x0=1992 + 3.7 * round((fit.params["x0"] - 1992) / 3.7))
    assert 2000 < fit.params["x0"] < 2010


@pytest.mark.parametrize(("unit", "zero"), [(1, True), (1e-9, True), (1, False)])
@pytest.mark.slow
def test_symmetric_dose_response_returns_canonical_solution(unit, zero):
    def compute_dose_response(x, c, d, b, e):
        return c + (d - c) / (1 + (x / e) ** b)

    x = np.repeat([0, 0.1, 0.3, 1, 3, 10, 30, 100][not zero :], 3)
    y = compute_dose_response(x, 10, 95, 1.4, 2.5) + draw_noise(x.size, 3)
    model = "y = c + (d - c)/(1 + exp(b*(log(x) - log(e))))"
    fit = gajax.fit(model, {"x": x * unit, "y": y})
    assert_valid_fit(fit)
    expected, covariance = optimize.curve_fit(compute_dose_response, x, y, [10, 95, 1.4, 2.5])
    units = np.array([1, 1, 1, unit])
    assert list(fit.params.values()) == pytest.approx(expected * units, rel=1e-4)
    errors = list(fit.uncertainty("classical").stderr.values())
    assert errors == pytest.approx(np.sqrt(covariance.diagonal()) * units, rel=1e-3)


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
@pytest.mark.parametrize("level", [3, 0, -2e-7])
def test_constant_data_makes_rate_unidentifiable(level):
    fit = gajax.fit("y = a*exp(-r*x) + c", {"x": np.arange(20.0), "y": np.full(20, level)})
    assert fit.stderr["r"] == np.inf
    assert "'r'" in " ".join(fit.warnings)


@pytest.mark.allows_fit_warnings
@pytest.mark.parametrize(
    ("noise_term", "prediction"),
    [("", "one_step"), (" + e[k]", "free_run"), ("", "filtered")],
)
@pytest.mark.slow
def test_feedback_does_not_trigger_missing_term_warning(noise_term, prediction):
    model = "y[k] = a*y[k-1] + b*u[k-1]" + noise_term
    for draw in range(3):
        reference = draw_noise(100, 1, draw + 10).repeat(5)
        y = signal.lfilter([1], [1, -0.4], 0.5 * np.roll(reference, 1) + draw_noise(500, 0.3, draw))
        data = {"u": reference - y, "y": y}
        assert_valid_fit(gajax.fit(model, data, prediction=prediction, seeds=2), a=0.9, b=0.5)
    data["y"] = y + 0.3 * np.roll(data["u"], 2) ** 2
    assert gajax.fit(model, data, prediction=prediction, seeds=2).warnings
