"""Coordinate transforms in which a method optimizes the free parameters."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gajax.parameters.space import Space
from gajax.parameters.spec import Param
from gajax.records import ParameterScale


class Axes(NamedTuple):
    """Logarithmic or linearly scaled coordinates. Arrays are [size, 1], in NumPy or JAX."""

    unit: Any
    is_log: Any | None  # None if no axis is logarithmic, which skips that computation.
    is_integer: Any
    lower: Any  # The bounds, as parameter values.
    upper: Any

    @classmethod
    def from_space(cls, space: Space, unit: Any = 1.0) -> Axes:
        is_log = np.array([entry.param.scale == "log" for entry in space.free]) & ~space.is_integer
        unit = np.where(space.is_integer | is_log, 1.0, unit)
        columns = unit, is_log if is_log.any() else None, space.is_integer, space.lower, space.upper
        return cls(*(column if column is None else column[:, None] for column in columns))

    def to_points(self, values: Any) -> Any:
        if self.is_log is None:
            return values / self.unit
        xp = values.__array_namespace__()
        return xp.where(self.is_log, xp.log(xp.where(self.is_log, values, 1)), values / self.unit)

    def to_values(self, points: Any) -> Any:
        """Return the parameter values at `points`, clipped to the bounds, with integers rounded."""
        xp, values = points.__array_namespace__(), points * self.unit
        if self.is_log is not None:
            values = xp.where(self.is_log, xp.exp(xp.clip(points, -745, 709)), values)
        return xp.clip(xp.where(self.is_integer, xp.round(values), values), self.lower, self.upper)

    def compute_jacobian(self, values: Any) -> Any:
        """Return the derivative of each of `values` with respect to its coordinate."""
        if self.is_log is None:
            return self.unit
        return values.__array_namespace__().where(self.is_log, values, self.unit)

    @property
    def bounds(self) -> tuple[Any, Any]:
        """The lower and upper bounds, as coordinates."""
        return self.to_points(self.lower), self.to_points(self.upper)


class AsinhAxes(NamedTuple):
    """Coordinates that are linear near `center` and logarithmic far from it.

    Arrays are [size, 1]; the methods take NumPy or JAX.
    """

    center: Any
    linear_width: Any  # The distance from `center` at which linear changes to logarithmic.

    @classmethod
    def from_space(cls, space: Space, parameter_scales: Mapping[str, ParameterScale]) -> AsinhAxes:
        rows = [
            _choose_center_and_width(param, parameter_scales.get(name, ParameterScale()))
            for _, name, param in space.free
        ]
        return cls(*np.array(rows).reshape(-1, 2).T[..., None])

    def to_points(self, values: Any) -> Any:
        return values.__array_namespace__().asinh((values - self.center) / self.linear_width)

    def to_values(self, points: Any) -> Any:
        return self.center + self.linear_width * points.__array_namespace__().sinh(points)

    def compute_jacobian(self, values: Any) -> Any:
        """Return the derivative of each of `values` with respect to its coordinate."""
        return values.__array_namespace__().hypot(values - self.center, self.linear_width)


def _choose_center_and_width(param: Param, parameter_scale: ParameterScale) -> tuple[float, float]:
    lower, upper = param.limits
    if param.scale == "log" and lower > 0:
        return 0.0, lower / 10
    if (
        parameter_scale.value_range
        and parameter_scale.value_range[0] < parameter_scale.value_range[1]
        and upper - lower > parameter_scale.value_range[1] - parameter_scale.value_range[0]
    ):
        return sum(parameter_scale.value_range) / 2, (
            parameter_scale.value_range[1] - parameter_scale.value_range[0]
        ) / 4
    if lower > 0:
        return (0.0, lower / 10) if upper > 2 * lower else (lower, upper - lower)
    return 0.0, min(parameter_scale.scale or 1.0, upper - lower) / 100
