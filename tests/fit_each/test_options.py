"""`holdout` and steady states in `fit_each`, against closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import curve_fit

import gajax

TIMES = np.linspace(0, 5, 20)
RATES = np.array([[0.5], [1.0], [1.5]])
NOISE = np.random.default_rng(0).normal(0, 0.01, (3, 20))


def compute_decay(t, a, r):
    return a * np.exp(-r * t)


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive(cases=slice(1))
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "origin"),
    [("y = a*exp(-r*t)", 0), ("y = a*exp(-r*t)", 100), ("dy/dt = -r*y; y(0) = a", 0)],
)
def test_held_out_rows_are_scored_and_not_fitted(model, origin, tmp_path):
    y = compute_decay(TIMES, 3, RATES) + NOISE + (TIMES > 3.9)
    y[2, 15:] = np.nan
    fits = gajax.fit_each(model, {"t": TIMES + origin, "y": y}, holdout=0.25)
    assert fits.status[2] == "too few samples"
    for index, row in enumerate(y[:2]):
        expected = curve_fit(compute_decay, TIMES[:15], row[:15], [3, 1])[0]
        loss = np.mean((compute_decay(TIMES, *expected) - row)[15:] ** 2)
        assert_allclose(fits.params["r"][index], expected[1], rtol=1e-4)
        assert_allclose([fits.holdout_loss[index], fits[index].holdout_loss], loss, rtol=1e-4)
    fits.save(tmp_path / "fits.gajax")
    assert_allclose(
        gajax.load(tmp_path / "fits.gajax").to_frame()["holdout_loss"], fits.holdout_loss
    )


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive(cases=slice(1))
@pytest.mark.slow
@pytest.mark.parametrize("start", ["y(0) = steady", "a steady first row", "a steady last row"])
def test_steady_state_models_recover_parameters(start):
    model, t, u = "dy/dt = g*u - r*y; y(0) = 0", TIMES.copy(), np.where(TIMES > 0, 3.0, 1.0)
    y = 2 / RATES * (3 - 2 * np.exp(-RATES * np.maximum(TIMES - TIMES[1], 0)))
    if start == "y(0) = steady":
        model = model.replace("y(0) = 0", start)
    elif start == "a steady first row":
        t[0] = -np.inf
    else:
        t[-1], u[:] = np.inf, 3
        y = 6 / RATES * (1 - np.exp(-RATES * t))
    data = {"t": t, "u": u, "y": y + NOISE}
    fits = gajax.fit_each(model, data)
    assert fits.ok.all()
    assert_allclose(fits.params["r"], RATES[:, 0], rtol=0.02)
    assert_allclose(fits.params["g"], 2, rtol=0.02)
    assert_allclose(fits[1].loss, fits.loss[1], rtol=1e-3)
