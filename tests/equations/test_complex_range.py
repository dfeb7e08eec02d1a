"""Complex equations at high frequency, where their exponentials exceed float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gajax

FREQUENCIES = np.logspace(-2, 6, 64)
LAPLACE = 2j * np.pi * FREQUENCIES
ROOT = np.sqrt(5 * LAPLACE)
NOISE = np.random.default_rng(0).normal(size=(64, 2)) @ [1, 1j]


@pytest.mark.parametrize(
    "ratio",
    [
        "cosh(q)/sinh(q)",
        "(exp(2*q) + 1)/(exp(2*q) - 1)",
        "1j*cos(1j*q)/sin(1j*q)",
        "sqrt(1 + 1/sinh(q)^2)",
        "exp(log(cosh(q)) - log(sinh(q)))",
    ],
)
def test_ratio_of_overflowing_terms_is_finite(ratio):
    data = {"f": FREQUENCIES, "Z": 1 / np.tanh(ROOT)}
    fit = gajax.fit(f"q = sqrt(2j*pi*f*tau); Z = {ratio}", data, bounds={"tau": 5})
    assert_allclose(fit.simulate(data)["Z"], data["Z"], rtol=1e-9)


@pytest.mark.slow
def test_an_open_warburg_element_is_fitted():
    model = "s = 2j*pi*f; q = sqrt(s*tau); Z = R0 + 1/(1/(R1 + Rw*cosh(q)/(q*sinh(q))) + s*C)"
    impedance = 15 + 1 / (1 / (100 + 250 / (ROOT * np.tanh(ROOT))) + 2e-5 * LAPLACE)
    fit = gajax.fit(model, {"f": FREQUENCIES, "Z": impedance + NOISE})
    expected = {"tau": 5, "R0": 15, "R1": 100, "Rw": 250, "C": 2e-5}
    assert fit.params == pytest.approx(expected, rel=0.03)


@pytest.mark.slow
def test_damping_ratio_named_z_is_not_parsed_as_transfer_function():
    s = 1j * np.logspace(-1, 2, 64)
    data = {"w": s.imag, "H": -2 / (s**2 / 49 + 0.1 * s / 7 + 1) + 0.04 * NOISE}
    fit = gajax.fit("s = 1j*w; H = K/(s^2/wn^2 + 2*z*s/wn + 1)", data, seeds=2)
    assert fit.warnings == []
    assert fit.params == pytest.approx({"K": -2, "wn": 7, "z": 0.05}, rel=0.03)
