"""Sine, cosine, logarithm and power in elementary arithmetic, which the compiler can vectorize.

XLA:CPU calls the C library for these, one scalar at a time, at 10 to 20 times the cost.
"""

import math
from collections.abc import Callable
from decimal import Decimal
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gajax.backend.tracing import inline_jit_calls

# π split into terms with so few bits that their products with the half-period count are exact.
_PI_PARTS = {
    4: (3.140625, 9.67502593994140625e-4, 1.509957990978376432e-7),
    8: (3.1415926218032837, 3.1786509424591713e-08, 1.2246467991473532e-16),
}
_SINE_TERMS = {4: 6, 8: 11}
_LOG_TERMS = {4: 5, 8: 11}
_LOG10_OF_2 = (0.301025390625, 4.6050389811952137e-06)  # The first times an exponent is exact.


def evaluate_polynomial(x: Any, coefficients: list[float]) -> Any:
    """Return the sum of coefficients[n]·x^n."""
    partial_sum: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        partial_sum = partial_sum * x + coefficient
    return partial_sum


@inline_jit_calls
def _compute_shifted_sine(x: Any, phase: float) -> Any:
    """Return sin(x + phase·π), accurate to a few ulp, or to the rounding error of a large `x`."""
    x = jnp.asarray(x)
    itemsize = x.dtype.itemsize
    half_periods = jnp.rint(x * (1 / math.pi) + phase)
    remainder = x
    for pi_term in _PI_PARTS[itemsize]:
        remainder = remainder - (half_periods - phase) * pi_term
    # The clamp applies only where x is so large that rounding has lost its phase.
    remainder = lax.clamp(jnp.full_like(x, -1.6), remainder, jnp.full_like(x, 1.6))
    sign = jnp.where(jnp.rint(half_periods * 0.5) * 2 == half_periods, 1.0, -1.0)
    series = [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, _SINE_TERMS[itemsize] + 1)]
    square = remainder * remainder
    # XLA treats a division as expensive and stores its result. It would recompute a product for
    # each use.
    return (remainder + remainder * square * evaluate_polynomial(square, series)) / sign


@jax.custom_jvp
def sin(x: Any) -> Any:
    """Return the sine of `x`, in radians."""
    return _compute_shifted_sine(x, 0.0)


@jax.custom_jvp
def cos(x: Any) -> Any:
    """Return the cosine of `x`, in radians."""
    return _compute_shifted_sine(x, 0.5)


def _use_fallback_on_tpu(fallback: Callable[..., Any]) -> Callable[[Any], Any]:
    """Return a decorator that uses `fallback` for float64 on a TPU, which cannot bitcast it."""

    def wrap_function(function: Callable[..., Any]) -> Callable[..., Any]:
        @inline_jit_calls
        @wraps(function)
        def dispatch_by_platform(*arrays: Any) -> Any:
            if jnp.result_type(*arrays) != jnp.float64:
                return function(*arrays)
            return lax.platform_dependent(*arrays, tpu=fallback, default=function)

        return dispatch_by_platform

    return wrap_function


def _to_bits(x: Any) -> Any:
    return lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")


def _decompose_float(x: Any) -> tuple[Any, Any]:
    """Return the integer e and log(m), where x = 2^e · m and m is between √½ and √2."""
    x = jnp.asarray(x, jnp.result_type(x, 1.0))
    mantissa_bits = jnp.finfo(x.dtype).nmant
    exponent = (_to_bits(x) - _to_bits(jnp.asarray(math.sqrt(0.5), x.dtype))) >> mantissa_bits
    mantissa = lax.bitcast_convert_type(_to_bits(x) - (exponent << mantissa_bits), x.dtype)
    ratio = (mantissa - 1) / (mantissa + 1)
    terms = [2 / (2 * n + 1) for n in range(_LOG_TERMS[x.dtype.itemsize])]
    series = ratio * evaluate_polynomial(ratio * ratio, terms)
    special_value = jnp.where(x == 0, -jnp.inf, jnp.where(x > 0, x, jnp.nan))
    return exponent.astype(x.dtype), jnp.where((x > 0) & (x < jnp.inf), series, special_value)


@jax.custom_jvp
@_use_fallback_on_tpu(jnp.log)
def log(x: Any) -> Any:
    """Return the natural logarithm of `x`."""
    if jnp.result_type(x) != jnp.float64:
        return jnp.log(x)  # XLA already vectorizes this case.
    exponent, log_mantissa = _decompose_float(x)
    return exponent * math.log(2) + log_mantissa


@jax.custom_jvp
@_use_fallback_on_tpu(jnp.log2)
def log2(x: Any) -> Any:
    """Return the base-2 logarithm of `x`, which is an exact integer at each power of 2."""
    exponent, log_mantissa = _decompose_float(x)
    return exponent + log_mantissa * (1 / math.log(2))


@jax.custom_jvp
@_use_fallback_on_tpu(jnp.log10)
def log10(x: Any) -> Any:
    """Return the base-10 logarithm of `x`, which is an exact integer at each power of 10."""
    exponent, log_mantissa = _decompose_float(x)
    constant_high, constant_low = _LOG10_OF_2
    return exponent * constant_high + (exponent * constant_low + log_mantissa * (1 / math.log(10)))


@_use_fallback_on_tpu(jnp.power)
def power(base: Any, exponent: Any) -> Any:
    """Return `base ** exponent` for one dtype. A negative `base` needs an integer `exponent`."""
    float_info = jnp.finfo(base.dtype)
    base_exponent, log_mantissa = _decompose_float(jnp.abs(base))
    abs_exponent = jnp.minimum(jnp.abs(exponent), float_info.max / 4096)  # Avoids 0·inf for 1^inf.
    # Integer powers of 2 bypass the exponential, which would amplify their rounding error.
    result_exponent = jnp.clip(
        jnp.rint(abs_exponent * base_exponent), float_info.minexp, float_info.maxexp - 1
    )
    scale = (
        result_exponent.astype(_to_bits(base).dtype) + (float_info.maxexp - 1)
    ) << float_info.nmant
    magnitude = jnp.exp(
        (abs_exponent * base_exponent - result_exponent) * math.log(2) + abs_exponent * log_mantissa
    )
    magnitude *= lax.bitcast_convert_type(scale, base.dtype)
    magnitude = jnp.where(
        exponent == 0, 1, _round_exact_power(magnitude, _to_bits(base) | _to_bits(exponent))
    )
    magnitude = jnp.where(exponent < 0, 1 / magnitude, magnitude)
    signed_power = jnp.where(jnp.rint(exponent * 0.5) * 2 == exponent, magnitude, -magnitude)
    return jnp.where(
        base >= 0, magnitude, jnp.where(jnp.rint(exponent) == exponent, signed_power, jnp.nan)
    )


def _round_exact_power(power: Any, operand_bits: Any) -> Any:
    """Round `power` if `operand_bits` has a short mantissa, as the exact power of 10 and 3 has."""
    float_info = jnp.finfo(power.dtype)
    spacing = float_info.bits // 2  # In ulp.
    rounded_power = lax.bitcast_convert_type(
        (_to_bits(power) + spacing // 2) & -spacing, power.dtype
    )
    return jnp.where(operand_bits & ((1 << float_info.nmant // 2) - 1) == 0, rounded_power, power)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def compute_fixed_base_power(base: float, exponent: Any) -> Any:
    """Return `base ** exponent` in float64 for a `base` of 2 or 10, faster than `power`."""
    logarithm = Decimal(base).ln()
    log_high = float(np.float32(logarithm))  # So that its product with a short exponent is exact.
    abs_exponent = jnp.abs(exponent)
    correction = jnp.minimum(abs_exponent, 1e4) * float(logarithm - Decimal(log_high))
    magnitude = jnp.exp(abs_exponent * log_high) * evaluate_polynomial(
        correction, [1, 1, 1 / 2, 1 / 6]
    )
    magnitude = _round_exact_power(magnitude, _to_bits(exponent))
    return jnp.where(exponent < 0, 1, magnitude) / jnp.where(exponent < 0, magnitude, 1)


@compute_fixed_base_power.defjvp
def _compute_fixed_base_power_jvp(base: float, primals: Any, tangents: Any) -> Any:
    value = compute_fixed_base_power(base, *primals)
    return value, value * math.log(base) * tangents[0]


sin.defjvp(lambda primals, tangents: (sin(*primals), cos(*primals) * tangents[0]))
cos.defjvp(lambda primals, tangents: (cos(*primals), -sin(*primals) * tangents[0]))
log.defjvp(lambda primals, tangents: (log(*primals), tangents[0] / primals[0]))
log2.defjvps(lambda tangent, _, x: tangent / (x * math.log(2)))
log10.defjvps(lambda tangent, _, x: tangent / (x * math.log(10)))
