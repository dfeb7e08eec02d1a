"""The operations that an equation may use, with the properties that the analyses need."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gajax.backend import vector_math
from gajax.equations import complex_arithmetic, products, roots, special

# Takes a name and an expression, and returns the name's value at the expression's root.
ROOT_OPERATION = "implicit equation"


class Function(NamedTuple):
    """An operation's implementation, arity, unit rule, symmetry and continuity."""

    apply: Callable[..., Any]
    arity: int = 1  # 0 means two or more.
    # How the result's scale follows from the arguments' scales: see `dimensional_analysis`.
    units: Literal["pure", "angle", "same", "any", "compare", "density", "own"] = "pure"
    symmetry: Literal["odd", "even", None] = None
    is_discontinuous: bool = False


@jax.custom_jvp
def _sqrt(x: Any) -> Any:
    return jnp.sqrt(x)


@_sqrt.defjvp
def _compute_sqrt_jvp(primals: Any, tangents: Any) -> Any:
    # The infinite derivative at 0 (such as an empty tank's level) would make all later derivatives
    # NaN.
    root = _sqrt(*primals)
    return root, tangents[0] * jnp.where(root > 0, 0.5 / root, 0)


@jax.custom_jvp
def _power(base: Any, exponent: Any) -> Any:
    return vector_math.power(base, exponent)


@_power.defjvp
def _compute_power_jvp(primals: Any, tangents: Any) -> Any:
    base, exponent = primals
    value = _power(base, exponent)
    base_derivative = jnp.where(base != 0, exponent * value / base, exponent == 1)
    exponent_derivative = jnp.where(base > 0, value * vector_math.log(base), 0)
    return value, base_derivative * tangents[0] + exponent_derivative * tangents[1]


def compute_power(base: Any, exponent: Any) -> Any:
    """Return `base` raised to `exponent`, by multiplication if `exponent` is a small literal."""
    if isinstance(exponent, float) and abs(exponent) <= 64:
        if exponent.is_integer():
            return lax.integer_pow(base, int(exponent))
        if (2 * exponent).is_integer():
            return lax.integer_pow(_sqrt(base), int(2 * exponent))
    dtype = jnp.result_type(base, exponent)
    if isinstance(base, float) and base in (2, 10) and dtype == jnp.float64:
        return vector_math.compute_fixed_base_power(base, jnp.asarray(exponent, dtype))
    return _power(jnp.asarray(base, dtype), jnp.asarray(exponent, dtype))


def divide_exactly(numerator: Any, denominator: Any) -> Any:
    """Divide without the compiler's reciprocal multiplication, which makes 49/49 less than 1."""
    return numerator / jnp.where(jnp.isnan(numerator), jnp.nan, denominator)


def _create_comparison(predicate: Callable[[Any, Any], Any]) -> Function:
    def compare_values(left: Any, right: Any) -> Any:
        # Propagate NaN: a direct comparison would turn a diverged model's NaN into 0.
        has_nan = jnp.isnan(left) | jnp.isnan(right)
        return jnp.where(has_nan, jnp.nan, jnp.where(predicate(left, right), 1.0, 0.0))

    return Function(compare_values, 2, "compare", is_discontinuous=True)


def _where(condition: Any, if_true: Any, if_false: Any) -> Any:
    return jnp.where(jnp.isnan(condition), jnp.nan, jnp.where(condition != 0, if_true, if_false))


OPERATORS = {
    "+": Function(lambda *terms: reduce(operator.add, terms), 0, "same"),
    "-": Function(operator.neg, 1, "same", "odd"),
    "*": Function(operator.mul, 2, "own"),
    "/": Function(jnp.divide, 2, "own"),
    "^": Function(compute_power, 2, "own"),
    "<": _create_comparison(operator.lt),
    "<=": _create_comparison(operator.le),
    ">": _create_comparison(operator.gt),
    ">=": _create_comparison(operator.ge),
    "==": _create_comparison(operator.eq),
    "!=": _create_comparison(operator.ne),
    "j": Function(lambda x: complex_arithmetic.Complex(0.0, x), 1, "same", "odd"),  # 2j is j(2).
    "Σ": Function(products.sum_of_products, 0, "any"),  # `discover` compiles terms(...) to this.
    ROOT_OPERATION: Function(roots.find_root, 2, "own"),
}

# Columns often have these names. For such a column or state, gamma(t - d) is its delayed value.
SPECIAL_FUNCTIONS = {
    "gamma": Function(special.gamma),
    "lgamma": Function(special.lgamma),
    "sinc": Function(special.sinc, symmetry="even"),
    "voigt": Function(special.voigt, 3, "density", "even"),
    "lambertw": Function(special.lambertw),
    "j0": Function(special.j0, symmetry="even"),
    "j1": Function(special.j1, symmetry="odd"),
    "real": Function(jnp.real, units="same", symmetry="odd"),
    "imag": Function(jnp.imag, units="same", symmetry="odd"),
    "conj": Function(jnp.conj, units="same", symmetry="odd"),
    "angle": Function(jnp.angle, units="any"),
}

FUNCTIONS = {
    "exp": Function(jnp.exp),
    "expm1": Function(jnp.expm1),
    "log": Function(vector_math.log, units="any"),
    "log2": Function(vector_math.log2, units="any"),
    "log10": Function(vector_math.log10, units="any"),
    "log1p": Function(jnp.log1p),
    "sqrt": Function(_sqrt, units="own"),
    "sin": Function(vector_math.sin, units="angle", symmetry="odd"),
    "cos": Function(vector_math.cos, units="angle", symmetry="even"),
    "tan": Function(jnp.tan, symmetry="odd"),
    "asin": Function(jnp.arcsin, symmetry="odd"),
    "acos": Function(jnp.arccos),
    "atan": Function(jnp.arctan, symmetry="odd"),
    "atan2": Function(jnp.arctan2, 2, "compare"),
    "sinh": Function(jnp.sinh, symmetry="odd"),
    "cosh": Function(jnp.cosh, symmetry="even"),
    "tanh": Function(jnp.tanh, symmetry="odd"),
    "asinh": Function(jnp.arcsinh, symmetry="odd"),
    "acosh": Function(jnp.arccosh),
    "atanh": Function(jnp.arctanh, symmetry="odd"),
    "sigmoid": Function(jax.nn.sigmoid),
    "erf": Function(lax.erf, symmetry="odd"),
    "erfc": Function(lax.erfc),
    "abs": Function(jnp.abs, units="same", symmetry="even"),
    "sign": Function(jnp.sign, units="any", symmetry="odd", is_discontinuous=True),
    "floor": Function(jnp.floor, units="same", is_discontinuous=True),
    "ceil": Function(jnp.ceil, units="same", is_discontinuous=True),
    "round": Function(jnp.round, units="same", symmetry="odd", is_discontinuous=True),
    "mod": Function(jnp.mod, 2, "same", is_discontinuous=True),
    "min": Function(lambda *values: reduce(jnp.minimum, values), 0, "same"),
    "max": Function(lambda *values: reduce(jnp.maximum, values), 0, "same"),
    "clip": Function(jnp.clip, 3, "same"),
    "where": Function(_where, 3, "own"),
    **SPECIAL_FUNCTIONS,
}

# The distributions allowed after ~, with their arguments in Stan's order.
DISTRIBUTIONS = {
    "normal": ("mean", "sigma"),
    "lognormal": ("log(median)", "sigma"),
    "laplace": ("median", "b"),
    "loglaplace": ("log(median)", "b"),
    "poisson": ("mean",),
    "binomial": ("trials", "chance"),
    "student_t": ("nu", "mean", "sigma"),
}

ALIASES = {"ln": "log", "pow": "^", "power": "^", "minimum": "min", "maximum": "max"} | {
    f"arc{name[1:]}": name for name in ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")
}
ALIASES[products.FUNCTION_NAME] = "Σ"
OPERATIONS = OPERATORS | FUNCTIONS
COMPLEX_OPERATIONS = complex_arithmetic.create_operations(compute_power)
