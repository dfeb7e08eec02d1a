import jax
import numpy as np
import pytest
from scipy import special

from gajax import backend
from gajax.equations.functions import FUNCTIONS

RNG = np.random.default_rng(0)
WIDE = np.append(RNG.choice([-1, 1], 3000) * 10 ** RNG.uniform(-6, 3, 3000), [0, 8, -8, 1])
POSITIVE = 10 ** RNG.uniform(-30, 30, 3000)
CASES = {
    "gamma": (special.gamma, lambda x: special.gamma(x) * special.psi(x), RNG.uniform(-5, 20, 999)),
    "lgamma": (special.gammaln, special.psi, RNG.uniform(0.01, 300, 999)),
    "sinc": (np.sinc, lambda x: -np.pi * special.spherical_jn(1, np.pi * x), WIDE),
    "j0": (special.j0, lambda x: special.jvp(0, x), WIDE),
    "j1": (special.j1, lambda x: special.jvp(1, x), WIDE),
    "lambertw": (
        lambda x: special.lambertw(x).real,
        lambda x: (1 / (x + np.exp(special.lambertw(x)))).real,
        np.concatenate([POSITIVE, RNG.uniform(-0.367, 3, 999), [0]]),
    ),
}


def call_compiled(function, *arrays):
    return backend.call_program(lambda _, *args: function(*args), None, *arrays)


@pytest.mark.parametrize("name", CASES)
def test_values_and_derivatives_match_scipy(name):
    value, derivative, x = CASES[name]
    function = FUNCTIONS[name].apply
    actual = call_compiled(jax.vmap(jax.value_and_grad(function)), x)
    absolute_tolerance = 0 if name in ("gamma", "lambertw") else 1e-13
    np.testing.assert_allclose(actual[0], value(x), 1e-11, absolute_tolerance)
    np.testing.assert_allclose(actual[1], derivative(x), 1e-9, absolute_tolerance)
    x = x.astype(np.float32)
    float32_values = call_compiled(function, x)
    assert float32_values.dtype == np.float32
    np.testing.assert_allclose(float32_values, value(x.astype(float)), 1e-3, 1e-5)


def test_gamma_and_lambertw_handle_edge_cases():
    assert call_compiled(FUNCTIONS["gamma"].apply, np.arange(1.0, 7)).tolist() == [
        1,
        1,
        2,
        6,
        24,
        120,
    ]
    actual = call_compiled(FUNCTIONS["lambertw"].apply, np.array([-1 / np.e, -0.4, np.inf, 1e308]))
    np.testing.assert_allclose(actual, [-1, np.nan, np.inf, special.lambertw(1e308).real], 1e-7)


@pytest.mark.parametrize(("dtype", "error"), [(np.float64, 1e-13), (np.float32, 1e-5)])
def test_voigt_matches_scipy_for_any_widths(dtype, error):
    unit = 10 ** RNG.uniform(-25, 25, 4000)
    sigma, width = 10 ** RNG.uniform(-3, 0, (2, 4000)) * unit
    sigma[:100], width[100:200] = 0, 0
    x = RNG.standard_cauchy(4000) * (sigma + width)
    arguments = [argument.astype(dtype) for argument in (x, sigma, width)]
    residuals = call_compiled(FUNCTIONS["voigt"].apply, *arguments) - special.voigt_profile(
        x, sigma, width
    )
    assert np.abs(residuals / special.voigt_profile(0, sigma, width)).max() < error


@pytest.mark.parametrize("point", [(0.7, 1.3, 0.4), (0, 0.5, 2), (-9, 1, 0.01)])
def test_voigt_gradient_matches_finite_differences(point):
    point, perturbations = np.array(point, float), 1e-6 * np.eye(3)
    gradient = call_compiled(jax.grad(lambda p: FUNCTIONS["voigt"].apply(*p)), point)
    perturbed_values = [
        special.voigt_profile(*(point + sign * perturbations).T) for sign in (1, -1)
    ]
    np.testing.assert_allclose(
        gradient, (perturbed_values[0] - perturbed_values[1]) / 2e-6, 1e-6, 1e-10
    )
