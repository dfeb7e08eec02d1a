"""User specifications of parameters: bounds, scale and gene encoding."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Integral, Real
from typing import Any, Literal, get_args

import numpy as np

from gajax.ga import Encoding
from gajax.ga.encoding import MAX_BITS

DEFAULT_BITS = 16
MAX_ELEMENTS = 20_000


@dataclass(frozen=True)
class Param:
    """A parameter's range, and how it is searched.

    Attributes:
        lower: The lower bound. None or -inf means unbounded.
        upper: The upper bound. Equal bounds fix the parameter.
        scale: "log" makes the search uniform in the logarithm.
        bits: The gene's length, 16 by default.
        accuracy: The largest step between a gene's values, which then sets its length (2.5).
            On a log scale it is relative.
        integer: Allow only integer values.
        per_experiment: Fit one value for each experiment, under keys such as "ka[3]".
        encoding: "gray", "unsigned" or the paper's "ones_complement".
        shape: For `minimize`, the shape of an array whose elements all have these bounds.
    """

    lower: float | None = None
    upper: float | None = None
    _: KW_ONLY
    scale: Literal["linear", "log"] = "linear"
    bits: int | None = None
    accuracy: float | None = None
    integer: bool = False
    per_experiment: bool = False
    encoding: Encoding = "gray"
    shape: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        dimensions: Any = tuple(self.shape) if np.iterable(self.shape) else (self.shape,)
        if not all(isinstance(n, Integral) and int(n) > 0 for n in dimensions):
            raise ValueError(f"shape must contain positive integers, not {self.shape!r}.")
        object.__setattr__(self, "shape", tuple(map(int, dimensions)))
        if math.prod(self.shape) > MAX_ELEMENTS:
            raise ValueError(f"shape={self.shape} exceeds the limit of {MAX_ELEMENTS:,} elements.")

    @property
    def limits(self) -> tuple[float, float]:
        """The lower and upper bounds as floats, infinite where unbounded."""
        default_lower = 1e-300 if self.scale == "log" else -math.inf
        lower = default_lower if self.lower is None else float(self.lower)
        upper = math.inf if self.upper is None else float(self.upper)
        return (float(np.ceil(lower)), float(np.floor(upper))) if self.integer else (lower, upper)

    @property
    def is_fixed(self) -> bool:
        """Whether only one value is allowed."""
        lower, upper = self.limits
        return lower == upper

    @property
    def is_unbounded(self) -> bool:
        """Whether a bound is missing, or so large that it is treated as infinite."""
        lower, upper = self.limits
        return self.lower is None or upper - lower > (1e305 if self.scale == "log" else 1e30)

    @property
    def gene_length(self) -> int:
        """The number of bits in the gene."""
        lower, upper = self.limits
        if self.bits is not None:
            return self.bits
        if self.accuracy is not None:
            width = math.log(upper / lower) if self.scale == "log" else upper - lower
            value_count = width / self.accuracy + 1 + (self.encoding == "ones_complement")
            return max(2, math.ceil(math.log2(min(value_count, 2.0**99))))
        if self.integer and self.scale == "linear" and upper - lower < 2 ** (MAX_BITS - 2):
            return int(upper - lower).bit_length() + 2  # Extra bits equalize the probabilities.
        return DEFAULT_BITS


@dataclass(frozen=True)
class FixedPoint:
    """The paper's gene: `FixedPoint(6, 7)` has 13 bits, and steps of 2^-7 up to ±(32 - 2^-7).

    A signed gene is in one's complement, and its sign is one of the `integer_bits`.
    """

    integer_bits: int
    fraction_bits: int
    signed: bool = True

    def __post_init__(self) -> None:
        counts = (self.integer_bits, self.fraction_bits)
        if not all(isinstance(n, Integral) for n in counts) or not 2 <= sum(counts) <= MAX_BITS:
            raise ValueError(f"{self} must have from 2 to {MAX_BITS} bits, as integers.")

    def to_param(self) -> Param:
        """Return the `Param` with the same gene."""
        upper = 2.0 ** (self.integer_bits - self.signed) - 2.0**-self.fraction_bits
        bits = self.integer_bits + self.fraction_bits
        if self.signed:
            return Param(-upper, upper, bits=bits, encoding="ones_complement")
        return Param(0.0, upper, bits=bits, encoding="unsigned")


Bound = Param | FixedPoint | float | Sequence[float | None] | None
Bounds = Mapping[str, Bound] | Bound


def resolve_bounds(
    bounds: Bounds,
    names: Sequence[str],
    integer_names: Sequence[str] = (),
    *,
    takes_shapes: bool = False,
) -> dict[str, Param]:
    """Return a validated `Param` for each of `names`. Those in `integer_names` are integers."""
    if not isinstance(bounds, Mapping):
        bounds = dict.fromkeys(names, bounds)
    valid_names = set(names)
    if unknown_names := [name for name in bounds if name not in valid_names]:
        raise ValueError(
            f"There are bounds for {unknown_names[0]!r}, which is not a parameter of the model. "
            f"Its parameters are {', '.join(map(repr, names)) or 'none'}."
        )
    ordered_names = bounds if len(bounds) == len(names) else names
    params = {
        name: _validate_bound(name, bounds.get(name), name in integer_names)
        for name in ordered_names
    }
    if not takes_shapes and (shaped_names := [name for name in params if params[name].shape]):
        raise ValueError(
            f"The bounds of {shaped_names[0]!r} have a shape, which only minimize supports. "
            "Define the shape in the model, as in gajax.Model(step, {'w': np.zeros(3)})."
        )
    return params


def _validate_bound(name: str, bound: Any, is_integer: bool) -> Param:
    param = _to_param(bound)
    if param is None or not all(map(_is_valid_limit, (param.lower, param.upper, param.accuracy))):
        raise ValueError(
            f"The bounds of {name!r} are {bound!r}. Specify a pair (lower, upper) of numbers, "
            "with None for no bound; or one number, for a fixed value; or a gajax.Param."
        )
    if param.lower is not None and param.upper is not None and param.lower > param.upper:
        raise ValueError(
            f"The bounds of {name!r} are reversed: the lower, {param.lower}, is above the upper, "
            f"{param.upper}. Swap them."
        )
    if is_integer:
        param = replace(param, integer=True)
    if error_message := _find_param_error(param):
        raise ValueError(f"The parameter {name!r}, with bounds {bound!r}, {error_message}")
    return param


def _to_param(bound: Any) -> Param | None:
    if hasattr(bound, "tolist"):
        bound = bound.tolist()
    if isinstance(bound, Param):
        return bound
    if isinstance(bound, FixedPoint):
        return bound.to_param()
    if isinstance(bound, list | tuple):
        limits = [limit.tolist() if hasattr(limit, "tolist") else limit for limit in bound]
        return Param(*limits) if len(limits) == 2 else None
    return Param(bound, bound)


def _is_valid_limit(value: Any) -> bool:
    return value is None or (isinstance(value, Real) and not math.isnan(value))


def _find_param_error(param: Param) -> str | None:
    lower, upper = param.limits
    if lower > upper or lower == math.inf or upper == -math.inf:
        return f"admits no {'integer' if param.integer else 'finite'} value. Widen the bounds."
    if param.scale not in ("linear", "log"):
        return "requires scale='linear' or scale='log'."
    if param.scale == "log" and lower <= 0:
        return "has a log scale, so its bounds must be above zero."
    if param.encoding not in get_args(Encoding):
        return f"requires one of the encodings {get_args(Encoding)}."
    if param.accuracy is not None and (
        param.bits is not None or not param.accuracy > 0 or math.isinf(upper - lower)
    ):
        return "can have an accuracy only with accuracy > 0, finite bounds and bits unset."
    if not isinstance(param.gene_length, Integral) or not 2 <= param.gene_length <= MAX_BITS:
        return f"requires {param.gene_length} bits, but a gene has from 2 to {MAX_BITS}."
    return None
