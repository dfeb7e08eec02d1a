"""Special functions, as scipy.special defines them, in elementary differentiable arithmetic."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
lazy from numpy.polynomial.chebyshev import chebinterpolate
lazy from scipy import special

from gajax.backend import vector_math

_BESSEL_SERIES_LIMIT = 8.0  # Bessel functions use a series below this, and Hankel's form above.


def _to_float(x: Any) -> jax.Array:
    return jnp.asarray(x, jnp.result_type(x, 1.0))


def lgamma(x: Any) -> Any:
    """Return the logarithm of the gamma function's magnitude at `x`."""
    return lax.lgamma(_to_float(x))


@jax.custom_jvp
def gamma(x: Any) -> Any:
    """Return the gamma function at `x`: gamma(n + 1) is the factorial of n."""
    magnitude = jnp.exp(lgamma(x))
    is_integer = jnp.rint(x) == x
    negative_branch = jnp.where(
        is_integer, jnp.nan, jnp.where(jnp.floor(x) % 2 == 0, magnitude, -magnitude)
    )
    return jnp.where(x < 0, negative_branch, jnp.where(is_integer, jnp.rint(magnitude), magnitude))


def sinc(x: Any) -> Any:
    """Return sin(πx)/(πx), which is 1 at 0."""
    angle = math.pi * _to_float(x)
    is_small = jnp.abs(angle) < 0.5  # The quotient's derivative suffers cancellation near 0.
    small_angle, large_angle = jnp.where(is_small, angle, 0), jnp.where(is_small, 1, angle)
    coefficients = [(-1) ** n / math.factorial(2 * n + 1) for n in range(8)]
    series = vector_math.evaluate_polynomial(small_angle * small_angle, coefficients)
    return jnp.where(is_small, series, vector_math.sin(large_angle) / large_angle)


@jax.custom_jvp
def lambertw(x: Any) -> Any:
    """Return the w ≥ -1 for which w·exp(w) equals `x`."""
    x = _to_float(x)
    root = jnp.sqrt(jnp.maximum(2 * math.e * x + 2, 0))
    branch_point_series = vector_math.evaluate_polynomial(root, [-1, 1, -1 / 3, 11 / 72])
    logarithm = jnp.log1p(x)
    w = jnp.where(
        x < -0.25, branch_point_series, logarithm * (1 - jnp.log1p(logarithm) / (2 + logarithm))
    )
    for _ in range(3):  # Halley's method
        residual, derivative = w - x * jnp.exp(-w), w + 1
        step = residual / (derivative - (derivative + 1) * residual / (2 * derivative))
        w = jnp.where((derivative > 1e-4) & (x < jnp.inf), w - step, w)
    return jnp.where(x < -1 / math.e, jnp.nan, jnp.where(x == jnp.inf, x, w))


def voigt(x: Any, sigma: Any, width: Any) -> Any:
    """Return a normal density convolved with a Cauchy density of half-width `width`.

    Signs are ignored. This is Weideman's series for the Faddeeva function, multiplied through by
    `sigma`, so that either width may be zero.
    """
    scale, coefficients = _compute_weideman_coefficients(
        40 if jnp.result_type(x, sigma, width, 1.0) == jnp.float64 else 16
    )
    gaussian_width = math.sqrt(2) * jnp.abs(sigma)
    # Normalize by the sum, so that squares neither overflow nor underflow in any unit.
    total_scale = scale * gaussian_width + jnp.abs(width) + jnp.abs(x)
    gaussian_width, imaginary_part = gaussian_width / total_scale, x / total_scale
    real_part = scale * gaussian_width + jnp.abs(width) / total_scale
    norm = real_part * real_part + imaginary_part * imaginary_part
    real, imaginary = real_part / norm, imaginary_part / norm  # 1/(real_part - i·imaginary_part)
    z_real, z_imaginary = (
        2 * scale * gaussian_width * real - 1,
        2 * scale * gaussian_width * imaginary,
    )
    # A polynomial of real coefficients at a complex point, by Knuth's real recurrence.
    twice_real, squared_modulus = 2 * z_real, z_real * z_real + z_imaginary * z_imaginary
    recurrence_term, recurrence_remainder = coefficients[-1], coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        recurrence_term, recurrence_remainder = (
            recurrence_remainder + twice_real * recurrence_term,
            coefficient - squared_modulus * recurrence_term,
        )
    series = (z_real * recurrence_term + recurrence_remainder) * (
        real * real - imaginary * imaginary
    )
    series -= z_imaginary * recurrence_term * 2 * real * imaginary
    return (2 * gaussian_width * series / math.sqrt(math.pi) + real / math.pi) / total_scale


@cache
def _compute_weideman_coefficients(term_count: int) -> tuple[float, list[float]]:
    scale = math.sqrt(term_count / math.sqrt(2))
    angles = np.arange(1 - 2 * term_count, 2 * term_count) * np.pi / (2 * term_count)
    t = scale * np.tan(angles / 2)
    samples = np.exp(-t * t) * (scale**2 + t * t)
    cosines = np.cos(np.outer(np.arange(1, term_count + 1), angles))
    return scale, (cosines @ samples / (4 * term_count)).tolist()


@jax.custom_jvp
def j0(x: Any) -> Any:
    """Return the Bessel function of the first kind and order 0 at `x`."""
    return _evaluate_bessel(0, _to_float(x))


@jax.custom_jvp
def j1(x: Any) -> Any:
    """Return the Bessel function of the first kind and order 1 at `x`."""
    return _evaluate_bessel(1, _to_float(x))


def _evaluate_bessel(order: int, x: jax.Array) -> Any:
    series, in_phase, in_quadrature = _compute_bessel_coefficients(order)
    series_value = _evaluate_chebyshev(2 * (x / _BESSEL_SERIES_LIMIT) ** 2 - 1, series) * x**order
    large_x = jnp.maximum(jnp.abs(x), _BESSEL_SERIES_LIMIT)
    chebyshev_x = 2 * (_BESSEL_SERIES_LIMIT / large_x) ** 2 - 1
    amplitudes = (
        _evaluate_chebyshev(chebyshev_x, in_phase),
        _evaluate_chebyshev(chebyshev_x, in_quadrature) / large_x,
    )
    cos, sin = vector_math.cos(large_x), vector_math.sin(large_x)
    if order:
        cos, sin = sin * jnp.sign(x), -cos * jnp.sign(x)
    asymptotic_value = (amplitudes[0] * (cos + sin) - amplitudes[1] * (sin - cos)) / jnp.sqrt(
        math.pi * large_x
    )
    return jnp.where(jnp.abs(x) < _BESSEL_SERIES_LIMIT, series_value, asymptotic_value)


@cache
def _compute_bessel_coefficients(order: int) -> tuple[list[float], ...]:
    """Return Chebyshev series of J/x^`order` for small x, and Hankel's P and x·Q for large x."""

    def evaluate_small_argument(chebyshev_x: Any) -> Any:
        x = _BESSEL_SERIES_LIMIT * np.sqrt((chebyshev_x + 1) / 2)
        return special.jv(order, x) / x**order

    def evaluate_large_argument(chebyshev_x: Any) -> Any:
        x = _BESSEL_SERIES_LIMIT / np.sqrt((chebyshev_x + 1) / 2)
        amplitude = special.hankel1e(order, x) * np.sqrt(np.pi * x / 2) * 1j ** (order + 0.5)
        return amplitude.real + 1j * x * amplitude.imag

    amplitude_coefficients = chebinterpolate(evaluate_large_argument, 11)
    return (
        chebinterpolate(evaluate_small_argument, 16).tolist(),
        amplitude_coefficients.real.tolist(),
        amplitude_coefficients.imag.tolist(),
    )


def _evaluate_chebyshev(x: Any, coefficients: Sequence[float]) -> Any:
    previous: Any = 0.0
    current_term: Any = coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        previous, current_term = current_term, 2 * x * current_term - previous + coefficient
    return x * current_term - previous + coefficients[0]


def _compute_j1_derivative(x: Any, value: Any) -> Any:
    return j0(x) - jnp.where(x == 0, 0.5, value / jnp.where(x == 0, 1, x))


gamma.defjvps(lambda tangent, value, x: tangent * (value * lax.digamma(_to_float(x))))
lambertw.defjvps(lambda tangent, w, _: tangent * (jnp.exp(-w) / (1 + w)))
j0.defjvps(lambda tangent, _, x: tangent * -j1(x))
j1.defjvps(lambda tangent, value, x: tangent * _compute_j1_derivative(x, value))
