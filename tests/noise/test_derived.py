"""Derived quantities, bands, guesses and plots."""

import math

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

import gajax

X = np.linspace(1, 9, 12)
LINE = {"x": X, "y": 2 * X + 1 + np.random.default_rng(0).normal(0, 0.5, 12)}


@pytest.fixture(scope="module")
def line():
    return gajax.fit("y = a*x + b; root = -b/a", LINE)


@pytest.mark.allows_fit_warnings
def test_covariance_and_bands_match_closed_form(line):
    design = np.column_stack([X, np.ones(12)])
    variance = np.linalg.lstsq(design, LINE["y"])[1][0] / 10
    covariance = variance * np.linalg.inv(design.T @ design)
    np.testing.assert_allclose(line.covariance, covariance, rtol=1e-6)
    new_design = np.array([[0, 1], [5, 1], [20, 1]])
    for interval, noise in (("confidence", 0), ("prediction", variance)):
        band = line.simulate({"x": new_design[:, 0]}, interval=interval, level=0.9)
        half_width = stats.t.ppf(0.95, 10) * np.sqrt(
            np.sum(new_design @ covariance * new_design, axis=1) + noise
        )
        np.testing.assert_allclose(
            [band["y_upper"] - band["y"], band["y"] - band["y_lower"]], [half_width] * 2, rtol=1e-6
        )


@pytest.mark.allows_fit_warnings
def test_derive_matches_delta_method(line, tmp_path):
    a, b = line.params.values()
    gradient = np.array([b / a**2, -1 / a])
    root = line.derive("root")
    assert (root.value, root.stderr) == pytest.approx(
        (-b / a, math.sqrt(gradient @ line.covariance @ gradient))
    )
    assert line.derive("-b/a")[1:] == root[1:]
    assert line.derive("log(2)/a").interval == pytest.approx(
        np.log(2) / line.intervals()["a"][::-1]
    )
    line.save(tmp_path / "a")
    assert gajax.load(tmp_path / "a").derive("root") == root
    assert "derived" in next(row for row in str(line).splitlines() if row.startswith("  root"))
    with pytest.raises(ValueError, match="'c' is not a parameter"):
        line.derive("a*c")


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_product_of_unidentifiable_factors_has_finite_error(line):
    fit = gajax.fit("y = p*q*x + b", LINE)
    assert fit.derive("p*q").stderr == pytest.approx(line.stderr["a"], rel=1e-3)
    assert fit.derive("p/q").stderr == math.inf


@pytest.mark.slow
def test_guess_adds_start_without_restricting_search():
    x = np.linspace(0, 1, 50)
    # The peak is too narrow to find without a guess.
    model = "y = x*exp(-((1e-3*c - 7.25)/1e-6)^2)"
    assert gajax.fit(model, {"x": x, "y": x / 2}, guess={"c": 7250.001}, seeds=2).loss < 1e-12
    assert gajax.fit("y = a*x + b", LINE, guess={"a": -1e6}).params["a"] == pytest.approx(
        2, rel=0.1
    )
    with pytest.raises(ValueError, match="guess must be a dict of values for some of"):
        gajax.fit("y = a*x + b", LINE, guess={"z": 1})


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_dose_response_plot_has_log_axis_band_and_error_bars():
    dose = np.append(0, np.geomspace(1e-3, 100, 8))
    y = np.random.default_rng(1).normal(1 / (1 + dose / 0.3), 0.03)
    fit = gajax.fit("y ~ normal(top/(1 + dose/half), 0.03)", {"dose": dose, "y": y})
    fit_axes, _ = fit.plot(Figure()).axes
    assert fit_axes.get_xscale() == "symlog"
    x, curve = max(fit_axes.lines, key=lambda line: len(line.get_xdata())).get_data()
    assert len(x) > 100
    assert curve == pytest.approx(fit.params["top"] / (1 + x / fit.params["half"]))
    assert len(fit_axes.collections) == 2
    assert len(fit.plot(Figure(), search=True).axes) == 4
