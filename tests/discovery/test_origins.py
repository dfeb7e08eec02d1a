"""A large offset in an output or an input does not hide terms."""

import numpy as np
import pytest

import gajax

pytestmark = pytest.mark.slow


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive(cases=slice(1))
@pytest.mark.parametrize("offset", [101_325, -2.5e8 + 0.3])
def test_an_offset_in_the_output_changes_no_term(offset):
    random = np.random.default_rng(2)
    inputs, state = np.repeat(random.uniform(0, 1, 40), 10), np.zeros(400)
    for k in range(2, 400):
        drive = 0.5 * inputs[k - 1] + 0.3 * inputs[k - 1] ** 2
        state[k] = 1.2 * state[k - 1] - 0.4 * state[k - 2] + drive
    data = {"u": inputs, "y": offset + state + random.normal(0, 0.02, 400)}
    discovery = gajax.discover("y[k] = terms(y[k-1], y[k-2], u[k-1], u[k-2], degree=2)", data)
    assert {*discovery.candidates[0].terms} - {"1"} == {"y[k-1]", "y[k-2]", "u[k-1]", "u[k-1]^2"}
    assert discovery.best.loss == pytest.approx(0.02**2, rel=0.2)


def test_parabola_in_unix_time_is_recovered():
    sample_indices = np.arange(30.0)
    y = 0.05 * (sample_indices - 15) ** 2 + np.random.default_rng(0).normal(0, 0.2, 30)
    data = {"x": 1.7e9 + 60 * sample_indices, "y": y}
    discovery = gajax.discover("y = terms(x, degree=3)", data)
    assert (discovery.candidates[0].terms, discovery.origins) == (("1", "x", "x^2"), {"x": 1.7e9})
    expected = np.polynomial.Polynomial.fit(sample_indices, y, 2)(sample_indices)
    np.testing.assert_allclose(discovery.best.simulate(data)["y"], expected, atol=1e-6)


def test_power_law_in_offset_column_keeps_single_term():
    x = np.linspace(280, 320, 40)
    data = {"x": x, "y": 5.67e-8 * x**4 + np.random.default_rng(0).normal(0, 0.05, 40)}
    discovery = gajax.discover("y = terms(x, degree=4)", data)
    assert (discovery.candidates[0].terms, discovery.origins) == (("x^4",), {})
