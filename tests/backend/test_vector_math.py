import jax
import numpy as np
import pytest

from gajax import backend
from gajax.backend import vector_math
from gajax.equations import functions

RNG = np.random.default_rng(0)


def call_compiled(function, *arrays):
    return backend.call_program(lambda _, *args: function(*args), None, *arrays)


@pytest.mark.parametrize("name", ["sin", "cos"])
@pytest.mark.parametrize(("dtype", "max_angle"), [(np.float32, 1e3), (np.float64, 1e7)])
def test_sine_and_cosine_match_numpy(name, dtype, max_angle):
    x = (RNG.uniform(-1, 1, 20_000) * max_angle ** RNG.uniform(-1, 1, 20_000)).astype(dtype)
    error = call_compiled(getattr(vector_math, name), x) - getattr(np, name)(x.astype(np.float64))
    assert np.abs(error).max() < 3 * np.finfo(dtype).eps


def test_sine_handles_extreme_angles():
    values = call_compiled(vector_math.sin, np.array([1e300, -1e20, np.inf, np.nan, 1e-300]))
    assert (np.abs(values[:2]) <= 1).all()
    assert np.isnan(values[2:4]).all()
    assert values[4] == 1e-300


def test_logarithm_matches_numpy():
    x = np.concatenate([10 ** RNG.uniform(-300, 300, 9000), 1 + RNG.normal(0, 1e-6, 900)])
    x = np.append(x, [0, -0.0, -1, np.inf, -np.inf, np.nan, 1])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(call_compiled(vector_math.log, x), np.log(x), rtol=1e-15)


def test_power_matches_numpy():
    base, exponent = np.meshgrid([-2.5, -1, 0, 0.3, 1, 7, np.nan], [-3, -0.7, 1, 2, 2.5, 31.0])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(
            call_compiled(vector_math.power, base, exponent), base**exponent, 1e-13
        )


def test_power_derivatives_are_finite_at_zero():
    compute_gradient = jax.grad(
        lambda p: (
            functions.compute_power(p[0] * 0.0, p[1]) + functions.compute_power(p[0] * 0.0, 0.5)
        )
    )
    assert call_compiled(compute_gradient, np.array([2, 0.7])).tolist() == [0, 0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("base", [2, 10])
def test_logarithm_of_integer_power_is_exact(base, dtype):
    max_exponent = int(-np.log(np.finfo(dtype).tiny) / np.log(base))
    n = np.arange(-max_exponent, max_exponent + 1).astype(dtype)
    logarithm = getattr(vector_math, f"log{base}")
    exact_powers = np.array(
        [float(f"1e{i:.0f}") if base == 10 else 2.0 ** float(i) for i in n], dtype
    )
    assert (call_compiled(logarithm, exact_powers) == n).all()
    assert (
        call_compiled(lambda n: logarithm(functions.compute_power(float(base), n)), n) == n
    ).all()
    x = (10 ** RNG.uniform(-30, 30, 9000)).astype(dtype)
    expected = getattr(np, f"log{base}")(x.astype(float))
    np.testing.assert_allclose(call_compiled(logarithm, x), expected, 4 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("dtype", "largest"), [(np.float32, 1e6), (np.float64, 1e14)])
def test_integer_powers_are_exact(dtype, largest):
    pairs = [(b, n) for b in range(-200, 200) for n in range(-40, 41) if b]
    pairs = [(b, n) for b, n in pairs if abs(b) ** abs(n) < largest]
    base, n = np.array(pairs, dtype).T
    exact_powers = np.array([b ** abs(n) for b, n in pairs], dtype)
    assert (
        call_compiled(vector_math.power, base, n) == np.where(n < 0, 1 / exact_powers, exact_powers)
    ).all()
    inf = np.inf
    base, n = np.array([(1, inf), (2, inf), (2, -inf), (0, 0), (inf, 0), (49, 0.5), (1.5, 3)]).T
    assert (call_compiled(vector_math.power, base.astype(dtype), n.astype(dtype)) == base**n).all()


def test_power_is_accurate_over_full_float_range():
    base, exponent = 10 ** RNG.uniform(-3, 3, 9000), RNG.uniform(-200, 200, 9000)
    with np.errstate(all="ignore"):
        expected = base**exponent
    actual = call_compiled(vector_math.power, base, exponent)
    np.testing.assert_allclose(actual.clip(max=4e307), expected.clip(max=4e307), 1e-12, 1e-307)
