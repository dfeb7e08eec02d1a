"""Complex numbers as pairs of real arrays, which compile like any other arithmetic."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from gajax.backend import vector_math

_MAX_MANTISSA_LOG = 15.0  # A product of a few such mantissas is still finite in float32.


class Complex(NamedTuple):
    """The number (real + i*imag)*exp(exponent).

    A part that is the Python float 0.0 is known to be zero, and costs nothing. `exponent` has no
    derivative, and is zero unless an exponential would overflow, as in cosh(q)/sinh(q).
    """

    real: Any
    imag: Any = 0.0
    exponent: Any = 0.0


def to_complex(value: Any) -> Complex:
    return value if isinstance(value, Complex) else Complex(value)


def _is_zero(component: Any) -> bool:
    return isinstance(component, float) and component == 0


def _add_parts(*components: Any) -> Any:
    return reduce(
        operator.add, [component for component in components if not _is_zero(component)] or [0.0]
    )


def _multiply_parts(left: Any, right: Any) -> Any:
    return 0.0 if _is_zero(left) or _is_zero(right) else left * right


def _rescale_complex(z: Complex, exponent: Any = 0.0) -> Complex:
    """Return `z` represented with the given `exponent`."""
    if z.exponent is exponent or (_is_zero(z.exponent) and _is_zero(exponent)):
        return z
    factor = jnp.exp(z.exponent - exponent)
    return Complex(_multiply_parts(z.real, factor), _multiply_parts(z.imag, factor), exponent)


def _add_complex(*terms: Complex) -> Complex:
    exponents = [z.exponent for z in terms]
    exponent = 0.0 if all(map(_is_zero, exponents)) else reduce(jnp.maximum, exponents)
    reals, imags, _ = zip(*(_rescale_complex(z, exponent) for z in terms), strict=True)
    return Complex(_add_parts(*reals), _add_parts(*imags), exponent)


def _multiply_complex(z: Complex, w: Complex) -> Complex:
    real = _add_parts(_multiply_parts(z.real, w.real), -_multiply_parts(z.imag, w.imag))
    exponent = _add_parts(z.exponent, w.exponent)
    return Complex(
        real, _add_parts(_multiply_parts(z.real, w.imag), _multiply_parts(z.imag, w.real)), exponent
    )


def _normalize_parts(z: Complex) -> tuple[Any, Any, Any]:
    """Return the 1-norm of `z`, and its parts divided by it, which are safe to square."""
    norm = lax.stop_gradient(jnp.abs(z.real) + jnp.abs(z.imag))
    norm = jnp.where(norm > 0, norm, 1)
    return norm, z.real / norm, z.imag / norm


def _divide_complex(z: Complex, w: Complex) -> Complex:
    if _is_zero(w.imag):
        return _multiply_complex(z, Complex(jnp.divide(1.0, w.real), 0.0, -w.exponent))
    if _is_zero(w.real):
        return _multiply_complex(z, Complex(0.0, jnp.divide(-1.0, w.imag), -w.exponent))
    norm, real, imag = _normalize_parts(w)
    scale = 1 / ((real * real + imag * imag) * norm)
    return _multiply_complex(z, Complex(real * scale, -imag * scale, -w.exponent))


def compute_magnitude(z: Complex) -> Any:
    z = _rescale_complex(z)
    if _is_zero(z.real) or _is_zero(z.imag):
        return jnp.abs(_add_parts(z.real, z.imag))
    norm, real, imag = _normalize_parts(z)
    return norm * jnp.sqrt(real * real + imag * imag)


def compute_angle(z: Complex) -> Any:
    if _is_zero(z.real):
        return lax.stop_gradient(jnp.sign(z.imag)) * (math.pi / 2)
    return jnp.arctan2(*_normalize_parts(z)[:0:-1])


def _from_polar(radius: Any, phase: Any) -> Complex:
    return Complex(radius * vector_math.cos(phase), radius * vector_math.sin(phase))


def _exp(z: Complex) -> Complex:
    real, imag, _ = _rescale_complex(z)
    if _is_zero(real):
        return _from_polar(1.0, imag)
    exponent = lax.stop_gradient(jnp.maximum(real - _MAX_MANTISSA_LOG, 0))
    return _from_polar(jnp.exp(real - exponent), imag)._replace(exponent=exponent)


def _log(z: Complex) -> Complex:
    return Complex(
        _add_parts(vector_math.log(compute_magnitude(z._replace(exponent=0.0))), z.exponent),
        compute_angle(z),
    )


def _multiply_by_i(z: Complex, sign: float = 1.0) -> Complex:
    return _multiply_complex(z, Complex(0.0, sign))


def _negate_complex(z: Complex) -> Complex:
    return Complex(-z.real, -z.imag, z.exponent)


def _cosh(z: Complex, sign: float = 1.0) -> Complex:
    exp_positive, exp_negative = _exp(z), _exp(_negate_complex(z))
    return _multiply_complex(
        Complex(0.5), _add_complex(exp_positive, _multiply_complex(Complex(sign), exp_negative))
    )


def _tanh(z: Complex) -> Complex:
    # Use the decaying exponential, as the growing one would overflow at high frequencies.
    sign = jnp.where(z.real < 0, -1.0, 1.0)
    doubled_argument = _rescale_complex(_multiply_complex(Complex(-2 * sign), z))
    decaying_exp = _from_polar(
        1.0 if _is_zero(doubled_argument.real) else jnp.exp(doubled_argument.real),
        doubled_argument.imag,
    )
    numerator = Complex(sign * (1 - decaying_exp.real), -sign * decaying_exp.imag)
    return _divide_complex(numerator, Complex(1 + decaying_exp.real, decaying_exp.imag))


def create_operations(real_power: Callable[[Any, Any], Any]) -> dict[str, Callable[..., Any]]:
    """Return the implementation of each operation that accepts complex arguments, by name."""

    def compute_power(z: Complex, n: Complex) -> Complex:
        n = _rescale_complex(n)
        if not _is_zero(n.imag):
            return _exp(_multiply_complex(n, _log(z)))
        if isinstance(n.real, float) and n.real.is_integer() and 0 < abs(n.real) <= 16:
            integer_power = reduce(_multiply_complex, [z] * int(abs(n.real)))
            return integer_power if n.real > 0 else _divide_complex(Complex(1.0), integer_power)
        if not _is_zero(z.exponent) and not isinstance(n.real, float):
            return _exp(_multiply_complex(n, _log(z)))
        mantissa = _from_polar(
            real_power(compute_magnitude(z._replace(exponent=0.0)), n.real),
            n.real * compute_angle(z),
        )
        return mantissa._replace(exponent=_multiply_parts(z.exponent, n.real))

    return {
        "+": _add_complex,
        "-": _negate_complex,
        "*": _multiply_complex,
        "/": _divide_complex,
        "^": compute_power,
        "sqrt": lambda z: compute_power(z, Complex(0.5)),
        "exp": _exp,
        "log": _log,
        "log10": lambda z: _multiply_complex(_log(z), Complex(1 / math.log(10))),
        "cosh": _cosh,
        "sinh": lambda z: _cosh(z, -1.0),
        "tanh": _tanh,
        "cos": lambda z: _cosh(_multiply_by_i(z)),
        "sin": lambda z: _multiply_by_i(_cosh(_multiply_by_i(z), -1.0), -1.0),
        "tan": lambda z: _multiply_by_i(_tanh(_multiply_by_i(z)), -1.0),
        "conj": lambda z: z._replace(imag=-z.imag),
        "j": _multiply_by_i,
        "real": lambda z: _rescale_complex(z).real,
        "imag": lambda z: _rescale_complex(z).imag,
        "abs": compute_magnitude,
        "angle": compute_angle,
    }
