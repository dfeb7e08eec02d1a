"""`fit_each` gives the solutions, errors and diagnostics that `fit` gives."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import savemat
from scipy.signal import lfilter

import gajax
from experiments.benchmarks.each_agreement import compare_problem

pytestmark = pytest.mark.slow
TIMES = np.linspace(0, 4, 24)
DECAY, DECAY_MODEL = 5 * np.exp(-1.2 * TIMES) + 1, "y = a*exp(-r*t) + c; half_life = log(2)/r"


def draw_noise(*shape):
    return np.random.default_rng(0).standard_normal(shape)


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive(cases=slice(1))
@pytest.mark.parametrize("name", ["inversion recovery", "calendar years"])
def test_optimum_matches_fit(name):
    is_optimal, *_ = compare_problem(name, 100, seed=1)
    assert is_optimal.mean() >= 0.99


def test_each_data_set_is_centered_on_its_own_times():
    times = np.array([0, 1.7e9, 1.8e9])[:, None] + 60 * np.arange(24)
    y = 20 + 1e-3 * (times - times[:, :1]) + 0.05 * draw_noise(3, 24)
    fits = gajax.fit_each("y = a + b*t", {"t": times, "y": y})
    for index in range(3):
        fit = gajax.fit("y = a + b*t", {"t": times[index], "y": y[index]})
        for name in "ab":
            assert fits.params[name][index] == pytest.approx(fit.params[name], rel=1e-6)
            assert fits.stderr[name][index] == pytest.approx(fit.stderr[name], rel=0.01)
        assert fits[index].loss == pytest.approx(fit.loss, rel=1e-6)


def test_an_amplitude_beyond_float64_is_not_ok():
    data = {"t": 1.7e9 + TIMES, "y": DECAY + 0.05 * draw_noise(3, 24)}
    fits = gajax.fit_each(DECAY_MODEL, data)
    assert fits.counts() == {"overflow": 3}
    assert_allclose(fits.params["r"], 1.2, rtol=0.05)


def test_positive_equivalent_solution_is_returned():
    f = np.logspace(-1, 5, 40)
    impedance = (
        20 + 1 / (1 / 250 + 3e-5 * (2j * np.pi * f) ** 0.85) + draw_noise(40, 40, 2) @ [1, 1j]
    )
    fits = gajax.fit_each("Z = R0 + 1/(1/R1 + Q*(2j*pi*f)^n)", {"f": f, "Z": impedance})
    assert_allclose(fits.params["R1"], 250, rtol=0.02)


@pytest.mark.allows_fit_warnings
def test_errors_account_for_correlated_noise():
    noise = lfilter([0.6], [1, -0.8], draw_noise(1000, 74))[:, 50:]
    fits = gajax.fit_each(DECAY_MODEL, {"t": TIMES, "y": DECAY + 0.1 * noise})
    lower, upper = fits.intervals()["r"]
    assert ((lower <= 1.2) & (upper >= 1.2))[fits.ok].mean() >= 0.85
    assert "correlated in time" in fits.warnings[0]


def test_white_noise_is_ok_and_derived_quantities_match_fit(tmp_path):
    y = DECAY + 0.05 * draw_noise(1000, 24)
    fits = gajax.fit_each(DECAY_MODEL, {"t": TIMES, "y": y})
    assert (fits.ok.mean() > 0.98, fits.warnings) == (True, [])
    fits.save(path := tmp_path / "fits.gajax")
    loaded_fits, fit = gajax.load(path), gajax.fit(DECAY_MODEL, {"t": TIMES, "y": y[0]})
    columns = loaded_fits.to_frame().loc[0, ["half_life", "half_life_stderr"]]
    assert list(columns) == pytest.approx(fit.derive("half_life")[1:3], rel=1e-3)
    area, expected = loaded_fits.derive("a/r"), fit.derive("a/r")
    assert (area.value[0], area.stderr[0]) == pytest.approx(expected[1:3], rel=1e-3)


def test_a_wrong_model_on_few_samples_is_not_ok():
    t = np.linspace(0, 4, 16)
    y = 5 * np.exp(-1.2 * t) + 1 + 0.01 * draw_noise(50, 16)
    assert gajax.fit_each("y = a + b*t", {"t": t, "y": y}).counts() == {"patterned residuals": 50}


def test_overdispersed_counts_are_flagged_and_plotted_first():
    random = np.random.default_rng(0)
    means = np.repeat([5000.0, 100.0], 20)[:, None] * np.exp(-0.5 * TIMES)
    means[39] *= random.gamma(5, 0.2, 24)
    fits = gajax.fit_each("n ~ poisson(a*exp(-r*t))", {"t": TIMES, "n": random.poisson(means)})
    assert_array_equal(fits.status, ["ok"] * 39 + ["overdispersed"])
    assert fits.plot(Figure()).axes[-4].get_title() == "39\noverdispersed"


@pytest.mark.allows_fit_warnings
def test_the_doses_of_every_data_set_are_checked():
    t = np.array([0, 1, 2, 4, 8, 12, 13, 14, 16, 20, 24.0])
    doses, is_dosed = np.where(np.isin(t, [0, 12]), 100, np.nan), np.isin(t, [0, 12])
    troughs = sum(np.where(t > time, 5 * np.exp(-0.1 * (t - time)), 0) for time in (0, 12))
    valid_dataset = {"t": t, "dose": doses, "C": np.where(is_dosed, np.nan, troughs)}
    defects = {"C": troughs}, {"C": np.where(is_dosed, 0, troughs)}, {"dose": np.full(11, 100)}
    data = [valid_dataset, *(valid_dataset | defect for defect in defects)]
    fits = gajax.fit_each("dA/dt = -ke*A; A(0) = 0; A += dose; C = A/V", data)
    assert fits.status[0] == "ok"
    assert not fits.ok[1:].any()
    assert_array_equal(fits.status[1:3], "ambiguous doses")


def test_a_model_with_a_reset_is_independent_of_the_other_data_sets():
    t = np.arange(40.0)
    model = "dy/dt = a - r*y; y(0) = 0; y = 0 when t >= emptied"
    curves = [5 * (1 - np.exp(-0.3 * np.where(t < time, t, t - time))) for time in (99, 19.4)]
    y = curves + 0.05 * draw_noise(2, 40)
    batch_fits, single_fits = (gajax.fit_each(model, {"t": t, "y": rows}) for rows in (y, y[1:]))
    assert_array_equal(batch_fits.solutions.values[:, 1], single_fits.solutions.values[:, 0])
    assert batch_fits.solutions.iteration_counts[1] == single_fits.solutions.iteration_counts[0]


@pytest.mark.parametrize("name", ["matrix.npz", "matrix.mat"])
def test_a_matrix_in_a_file_has_a_data_set_in_each_row(name, tmp_path):
    arrays, path = {"t": TIMES, "y": np.outer(np.arange(1, 41), TIMES)}, tmp_path / name
    savemat(path, arrays) if name.endswith(".mat") else np.savez(path, **arrays)
    assert_allclose(gajax.fit_each("y = a*t", path).params["a"], np.arange(1, 41))


@pytest.mark.parametrize("names", [["0.csv", "1.csv"], ["a/run.csv", "b/run.csv"]])
def test_saved_file_stores_shortest_unique_path_suffix(names, tmp_path):
    paths = [tmp_path / "private" / name for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame({"t": TIMES, "y": 2 * TIMES}).to_csv(path, index=False)
    gajax.fit_each("y = a*t", paths).save(saved_path := tmp_path / "fits.gajax")
    assert list(gajax.load(saved_path).to_frame().index) == names
    assert b"private" not in saved_path.read_bytes().replace(b"\0", b"")


@pytest.mark.slow
def test_dominant_second_harmonic_is_not_fitted_as_fundamental():
    random = np.random.default_rng(0)
    t = np.sort(random.choice(120, 70, replace=False) + random.uniform(-0.2, 0.2, 70))
    frequencies, phases = random.uniform([2, -3], [2.7, 3], (12, 2)).T
    angles = 2 * np.pi * frequencies[:, None] * t + phases[:, None]
    y = 0.05 * np.cos(angles) + 0.2 * np.cos(2 * angles) + random.normal(0, 0.005, angles.shape)
    model = "y = a*cos(2*pi*f*t + p) + b*cos(2*(2*pi*f*t + p))"
    fits = gajax.fit_each(model, {"t": t, "y": y})
    np.testing.assert_allclose(np.abs(fits.params["f"]), frequencies, atol=1e-3)
    assert (fits.loss < 2 * 0.005**2).all()
    for row in y[:4]:
        assert gajax.fit(model, {"t": t, "y": row}, seeds=1).loss < 2 * 0.005**2


@pytest.mark.slow
def test_phase_in_cycles_is_wrapped_with_large_offset():
    x, phases = np.linspace(1000, 1010, 50), np.array([-0.3, 0.1, 0.4])
    y = np.sin(2 * np.pi * (x / 4 + phases[:, None]))
    fits = gajax.fit_each("y = a*sin(2*pi*(x/period + phase))", {"x": x, "y": y})
    np.testing.assert_allclose(fits.params["phase"], phases, atol=1e-6)
