"""Converts PEtab's parameter table to bounds and priors."""

import math
from typing import NamedTuple

from gajax.equations.expression import Call
from gajax.parameters import Param
from gajax.petab.files import TsvRow

_SCALES = {"lin": float, "log": math.exp, "log10": lambda exponent: 10.0**exponent}
_PRIORS = {
    "parameterScaleUniform": None,
    "uniform": None,
    "normal": "normal",
    "laplace": "laplace",
    "logNormal": "lognormal",
    "logLaplace": "loglaplace",
    "parameterScaleNormal": "normal",
    "parameterScaleLaplace": "laplace",
}


class TableParameter(NamedTuple):
    """One row of the parameter table, in linear units."""

    bound: Param | float
    nominal: float
    prior: Call | None = None
    prior_scale: str | None = None  # The log scale on which the prior is defined, if any.


def read_parameter(name: str, entry: TsvRow) -> TableParameter:
    """Return parameter `name` from its table `entry`. A uniform prior only narrows the bounds."""
    if entry.get_choice("estimate", ["1", "0", "1.0", "0.0", "true", "false"])[0] in "0f":
        return TableParameter(entry.get_number("nominalValue"), entry.get_number("nominalValue"))
    scale = entry.get_choice("parameterScale", list(_SCALES))
    lower, upper = entry.get_number("lowerBound"), entry.get_number("upperBound")
    prior_type, prior = entry.get_choice("objectivePriorType", list(_PRIORS)), None
    is_scaled = prior_type.startswith("parameterScale") and scale != "lin"
    if distribution := _PRIORS[prior_type]:
        prior = Call(distribution, _parse_prior_parameters(entry))
    elif entry.get_text("objectivePriorParameters"):
        prior_bounds = [
            *map(_SCALES[scale if is_scaled else "lin"], _parse_prior_parameters(entry))
        ]
        lower, upper = max(lower, prior_bounds[0]), min(upper, prior_bounds[1])
    if lower > upper:
        raise ValueError(
            f"The bounds of {name!r} in {entry.location} define an empty interval. Check "
            "lowerBound, upperBound and objectivePriorParameters."
        )
    if scale != "lin" and lower < 0:
        raise ValueError(
            f"{name!r} has a log scale in {entry.location}, but a negative lower bound."
        )
    bound = Param(
        None if lower == (-math.inf if scale == "lin" else 0) else lower,
        None if upper == math.inf else upper,
        scale="linear" if scale == "lin" else "log",
    )
    return TableParameter(
        bound, entry.get_number("nominalValue", math.nan), prior, scale if is_scaled else None
    )


def _parse_prior_parameters(entry: TsvRow) -> tuple[float, float]:
    text = entry.get_required_text("objectivePriorParameters")
    try:
        first_parameter, second_parameter = map(float, text.split(";"))
    except ValueError:
        raise ValueError(
            f"The objectivePriorParameters in {entry.location} are {text!r}. Specify two numbers, "
            "such as 0;1."
        ) from None
    return first_parameter, second_parameter
