"""The scalar operations of a kernel, defined in NumPy for constant folding and for the emulator."""

from collections.abc import Callable
from typing import Any

import numpy as np
lazy from scipy import special

# Functions of floats, by their names in CUDA's libdevice.
MATH_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(np, name)
        for name in """acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh exp exp2
        expm1 floor fmod log log1p log2 nextafter pow rint sin sinh sqrt tan tanh trunc
        """.split()  # noqa: SIM905
    },
    "erf": lambda x: special.erf(x),
    "erfc": lambda x: special.erfc(x),
    "erfinv": lambda x: special.erfinv(x),
    "lgamma": lambda x: special.gammaln(np.where(x == -np.inf, -x, x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def _divide(x: Any, y: Any) -> Any:
    """Return `x / y`. Integer division truncates toward zero, as in C."""
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


def _fuse_multiply_add(x: Any, y: Any, z: Any) -> Any:
    """Return `x * y + z`, computed in a wider type so the product neither rounds nor overflows."""
    wide_dtype = np.float64 if x.dtype == np.float32 else np.longdouble
    return (x.astype(wide_dtype) * y.astype(wide_dtype) + z.astype(wide_dtype)).astype(x.dtype)


def _shift_right(kind: str, x: Any, shift_count: Any) -> Any:
    dtype = np.dtype(f"{kind}{x.dtype.itemsize}")
    return (x.astype(dtype) >> shift_count.astype(dtype)).astype(x.dtype)


def _convert_dtype(x: Any, dtype: np.dtype[Any]) -> Any:
    """Convert `x` to `dtype`. A float saturates at an integer type's limits, and NaN becomes 0."""
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    limits = np.iinfo(dtype)
    truncated_values = np.where(np.isnan(x), 0, np.maximum(x, limits.min)).astype(dtype)
    return np.where(x >= limits.max, dtype.type(limits.max), truncated_values)[()]


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **MATH_FUNCTIONS,
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "div": _divide,
    "eq": np.equal,
    "fma": _fuse_multiply_add,
    "hide": lambda x: x,
    "le": np.less_equal,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "or": np.bitwise_or,
    "reciprocal": np.reciprocal,
    "rem": np.fmod,
    "select": lambda *operands: np.where(*operands)[()],
    "shift_left": np.left_shift,
    "shift_right_arithmetic": lambda x, count: _shift_right("i", x, count),
    "shift_right_logical": lambda x, count: _shift_right("u", x, count),
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}


def get_function(operation: str, dtype: np.dtype[Any]) -> Callable[..., Any]:
    """Return the NumPy function of an operation whose result has `dtype`."""
    if operation == "convert":
        return lambda x: _convert_dtype(x, dtype)
    if operation == "bitcast":
        return lambda x: x.view(dtype)
    return _FUNCTIONS[operation]
