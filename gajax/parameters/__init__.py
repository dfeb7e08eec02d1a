"""Parameter specifications, and conversion between named values, vectors and genes."""

from gajax.parameters.space import Grid, Layout, Space
from gajax.parameters.spec import Bounds, FixedPoint, Param, resolve_bounds

__all__ = ["Bounds", "FixedPoint", "Grid", "Layout", "Param", "Space", "resolve_bounds"]
