"""JAX's elementwise primitives as scalar instructions, with XLA's results at the edge cases."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from jax import lax

from gajax.backend.threads.ir import BOOL, UnsupportedError, Value
from gajax.backend.threads.operations import MATH_FUNCTIONS

_LOG2_E = math.log2(math.e)


def _apply_operation(operation: str, *operands: Value, **_: Any) -> Value:
    return operands[0].builder.apply(operation, *operands)


def _compute_exp(x: Value, **_: Any) -> Value:
    """Return exp(x). float32 uses the hardware's exp2, which adds one rounding of `x`."""
    return (
        _apply_operation("exp2", x * _LOG2_E)
        if x.dtype == np.float32
        else _apply_operation("exp", x)
    )


def _compute_log(x: Value, **_: Any) -> Value:
    return (
        _apply_operation("log2", x) * math.log(2)
        if x.dtype == np.float32
        else _apply_operation("log", x)
    )


def _compute_logistic(x: Value, **_: Any) -> Value:
    return _apply_operation("reciprocal", 1 + _compute_exp(-x))


def _divide(operation: str, x: Value, y: Value, **_: Any) -> Value:
    """Return `x` div or rem `y`. For an integer `y` of 0, they are all ones and `x`, as in XLA."""
    if x.dtype.kind == "f":
        return _apply_operation("div" if operation == "div" else "fmod", x, y)
    select, is_zero = x.builder.select, y.equals(0)
    result = _apply_operation(operation, x, select(is_zero, 1, y))
    return select(is_zero, ~x.dtype.type(0) if operation == "div" else x, result)


def _shift_bits(operation: str, x: Value, shift_count: Value) -> Value:
    width = 8 * x.dtype.itemsize
    is_in_range = shift_count.astype(f"u{shift_count.dtype.itemsize}") < width
    result = _apply_operation(operation, x, x.builder.select(is_in_range, shift_count, width - 1))
    if operation == "shift_right_arithmetic":
        return result
    return x.builder.select(is_in_range, result, 0)


def _compute_integer_power(x: Value, *, y: int) -> Value:
    if y < 0:
        return 1 / _compute_integer_power(x, y=-y)
    if y < 2:
        return x if y else x.builder.create_constant(1, x.dtype)
    half_power = _compute_integer_power(x * x, y=y // 2)
    return half_power * x if y % 2 else half_power


def _compute_sign(x: Value) -> Value:
    select = x.builder.select
    return select(x > 0, 1, x if x.dtype.kind == "u" else select(x < 0, -1, x))


def _round_to_integer(x: Value, *, rounding_method: lax.RoundingMethod) -> Value:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return _apply_operation("rint", x)
    truncated_value = _apply_operation("trunc", x)
    return x.builder.select(
        abs(x - truncated_value) >= 0.5, truncated_value + _compute_sign(x), truncated_value
    )


def _compute_digamma(x: Value) -> Value:
    """Return digamma(x) from the asymptotic series at x + 10, with reflection for negative `x`."""
    select = x.builder.select
    z = select(x < 0, 1 - x, x)
    shift = sum((1 / (z + n) for n in range(1, 10)), 1 / z)
    inverse = 1 / (z + 10)
    series = x.builder.create_constant(1 / 12, x.dtype)
    for coefficient in (-691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12):
        series = series * (inverse * inverse) + coefficient
    result = _compute_log(z + 10) - inverse * (0.5 + inverse * series) - shift
    fraction = x - _apply_operation("rint", x)
    result = select(x < 0, result - math.pi / _apply_operation("tan", math.pi * fraction), result)
    return select((x < 0) & fraction.equals(0), np.nan, result)


def _select_case(selector: Value, *cases: Value) -> Value:
    if selector.dtype == BOOL:
        return selector.builder.select(selector, cases[-1], cases[0])
    result = cases[0]
    for case_index, case in enumerate(cases[1:], 1):
        result = selector.builder.select(selector >= case_index, case, result)
    return result


def _bitcast(x: Value, *, new_dtype: np.dtype[Any]) -> Value:
    if new_dtype.itemsize != x.dtype.itemsize:
        raise UnsupportedError(f"a bitcast from {x.dtype} to {new_dtype}, whose widths differ")
    return x.builder.apply("bitcast", x, dtype=new_dtype)


def _compute_extremum(operation: str, x: Value, y: Value) -> Value:
    if x.dtype == BOOL:
        return x | y if operation == "max" else x & y
    return _apply_operation(operation, x, y)


_SAME_NAME = "abs add and eq le lt mul ne neg or sub xor".split()  # noqa: SIM905
_SHIFTS = "shift_left", "shift_right_arithmetic", "shift_right_logical"

# By the primitive's name: a function of its operands' elements and its parameters.
RULES: dict[str, Callable[..., Value]] = {
    **{name: partial(_apply_operation, name) for name in (*_SAME_NAME, *MATH_FUNCTIONS)},
    **{name: partial(_shift_bits, name) for name in _SHIFTS},
    **{name: partial(_divide, name) for name in ("div", "rem")},
    **{name: partial(_compute_extremum, name) for name in ("max", "min")},
    "add_any": operator.add,
    "bitcast_convert_type": _bitcast,
    "clamp": lambda lower, x, upper: _apply_operation(
        "min", _apply_operation("max", x, lower), upper
    ),
    "convert_element_type": lambda x, *, new_dtype, **_: x.astype(new_dtype),
    "digamma": _compute_digamma,
    "erf_inv": partial(_apply_operation, "erfinv"),
    "exp": _compute_exp,
    "fma": partial(_apply_operation, "fma"),
    "fmuladd": partial(_apply_operation, "fma"),
    "ge": operator.ge,
    "gt": operator.gt,
    "integer_pow": _compute_integer_power,
    "is_finite": lambda x: abs(x) < math.inf,
    "log": _compute_log,
    "logistic": _compute_logistic,
    "not": operator.invert,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "polynomial": lambda x, *terms, **_: reduce(lambda y, term: y * x + term, reversed(terms)),
    "pow": lambda x, y: _apply_operation("pow", x, y.astype(x.dtype)),
    "round": _round_to_integer,
    "select_n": _select_case,
    "sign": _compute_sign,
    "square": lambda x: x * x,
}
