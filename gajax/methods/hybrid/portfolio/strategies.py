"""The restart strategies of the portfolio, their scheduling and their sampling regions.

Each restart is a short GA run, then for some strategies an evolution strategy, then a local solve.
"""

from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gajax import ga
from gajax.methods.hybrid.portfolio.programs import GeneticRun
from gajax.parameters import Grid, Space, quantiles
from gajax.parameters.axes import Axes
from gajax.records import Floats
from gajax.solvers import evolution_strategy

POPULATION, PARENTS = 32, 8
_FLIPS_PER_CHILD = 2.5  # Mutated bits in an average child.
# Used cyclically. None samples a bounded range uniformly, and an unbounded one near magnitude 1.
# The others sample across decades.
_SEARCH_WIDTHS = None, None, 1.0, None, None, None, 2.0
_NARROW_WIDTH = 0.25
_MAX_WIDE_PARAMETERS = 24  # With more values sampled across decades, some are always extreme.


class RestartKind(IntEnum):
    """The restart strategies, each with the loss functions that it suits."""

    INDEPENDENT = 0  # A few local minima, or many with no structure.
    WIDE = 1  # An evolution strategy with a doubling population: oscillating or nonsmooth losses.
    NARROW = 2  # A small evolution strategy with short steps: rugged losses.
    RESAMPLED = 3  # Resamples a few of the incumbent's values: nearly separable terms.
    SINGLE = 4  # Resamples one value, with a local solve only if it improves: separable terms.
    SHIFTED = 5  # Changes one of the incumbent's integers by 1.


_BUDGET_FRACTIONS = np.array(
    [0.16, 0.5, 0.14, 0.17, 0.03]
)  # Of the evaluations, for all but SHIFTED.


class RestartPlan(NamedTuple):
    """The settings of one restart."""

    ga_run: GeneticRun
    search_width: float | None  # The search width of its grid.
    population: int  # The evolution strategy's population size, or 0 for none.
    step_size: float  # The evolution strategy's initial step size, in axis scales.
    is_independent: bool  # Whether it uses none of the incumbent's values.


def select_next_kind(evaluation_counts: Any) -> RestartKind:
    """Return the kind whose evaluation count is lowest relative to its budget fraction."""
    return RestartKind(
        int(np.argmin(evaluation_counts[: len(_BUDGET_FRACTIONS)] / _BUDGET_FRACTIONS))
    )


class RestartPlanner:
    """Creates the restart plans for one parameter space."""

    def __init__(self, space: Space) -> None:
        self.space, self.axes, self.parameter_count = space, Axes.from_space(space), len(space)
        self.genome = space.create_genome(range(self.parameter_count))
        self.bits = np.array(self.genome.bits)
        self.is_unbounded = np.array([entry.param.is_unbounded for entry in space.free])
        with np.errstate(over="ignore"):
            self.widths = np.subtract(*self.axes.bounds[::-1])[:, 0]
        # With no continuous values to re-solve, resampling an integer is better than shifting it.
        self.shiftable_indices = np.flatnonzero(space.is_integer & ~space.is_integer.all())
        self.search_widths = (
            _SEARCH_WIDTHS if self.parameter_count <= _MAX_WIDE_PARAMETERS else _SEARCH_WIDTHS[:1]
        )
        self.get_grid = cache(self._create_grid)
        min_population = evolution_strategy.get_min_population(self.parameter_count)
        max_population = min(
            max(64 * self.parameter_count, 128),
            evolution_strategy.get_max_population(self.parameter_count),
        )
        self.populations = [
            min_population << n for n in range((max_population // min_population).bit_length())
        ]

    def plan_restart(
        self, kind: RestartKind, restart_index: int, random: np.random.Generator, incumbent: Floats
    ) -> RestartPlan:
        """Return the plan of restart number `restart_index` of `kind`, given the `incumbent`."""
        search_width, base_values = (
            self.search_widths[restart_index % len(self.search_widths)],
            incumbent.copy(),
        )
        is_searched, generations, population, step_size = (
            np.ones(self.parameter_count, bool),
            1,
            0,
            0.2,
        )
        radius = 1.0
        if kind == RestartKind.INDEPENDENT:
            generations = (1, 3, 1, 6)[restart_index % 4]
        elif kind == RestartKind.WIDE:
            population = self.populations[restart_index % len(self.populations)]
            search_width = search_width if self.is_unbounded.any() else None
        elif kind == RestartKind.NARROW:
            population, step_size = self.populations[0], step_size * 10 ** (-2 * random.random())
            is_searched[:] = restart_index % 2
        elif kind == RestartKind.RESAMPLED:
            is_searched = random.random(self.parameter_count) < 2 / self.parameter_count
            is_searched[random.integers(self.parameter_count)], generations = True, 2
        elif kind == RestartKind.SINGLE:
            is_searched, generations = (
                np.arange(self.parameter_count) == restart_index % self.parameter_count,
                3,
            )
            radius = min(10 ** (0.5 - 2.5 * random.random()), 1)
        else:
            is_searched[:] = False
            base_values[self.shiftable_indices[restart_index // 2]] += (-1, 1)[restart_index % 2]
        mutation_rate = min(_FLIPS_PER_CHILD / max(self.bits[is_searched].sum(), 1), 0.25)
        ga_run = GeneticRun(
            key=random.integers(2**32, size=2, dtype=np.uint32),
            generations=np.int32(generations),
            base_values=np.clip(base_values, self.space.lower, self.space.upper),
            is_searched=is_searched,
            grid=self.get_grid(search_width)
            if radius == 1
            else self._create_local_grid(incumbent, radius, search_width),
            rates=ga.rates(mutation_rate, extinction_after=None),
        )
        return RestartPlan(
            ga_run, search_width, population, step_size, bool(is_searched.all() and radius == 1)
        )

    def compute_axis_scales(self, values: Floats, search_width: float | None = None) -> Floats:
        """Return the length of a large step from `values` along each axis."""
        scales = 2 * (
            np.where(values, np.abs(values), 1) if search_width else np.maximum(abs(values), 1)
        )
        scales = np.where(self.space.is_integer, np.maximum(scales, 8), scales)
        if self.axes.is_log is not None:
            scales = np.where(self.axes.is_log[:, 0], 10, scales)
        is_local = self.is_unbounded | (
            bool(search_width) & (self.widths > 100 * np.maximum(scales, 1))
        )
        return np.where(is_local, np.minimum(scales, self.widths), self.widths)

    def compute_distance(self, values: Floats, incumbent: Floats) -> float:
        """Return the Chebyshev distance from `values` to `incumbent`, in axis scales."""
        points = self.axes.to_points(np.stack([values, incumbent], axis=1))
        return float(
            np.max(np.abs(points[:, 0] - points[:, 1]) / self.compute_axis_scales(incumbent))
        )

    def _create_local_grid(self, values: Floats, radius: float, search_width: float | None) -> Grid:
        offsets = np.outer(
            radius * self.compute_axis_scales(values, search_width),
            np.linspace(-1, 1, quantiles.KNOT_COUNT),
        )
        knots = self.axes.to_values(self.axes.to_points(values[:, None]) + offsets)
        return self.get_grid(None)._replace(knots=knots)

    def _create_grid(self, search_width: float | None) -> Grid:
        grid = self.space.create_grid(
            range(self.parameter_count), {}, search_width or _NARROW_WIDTH
        )
        assert grid.knots is not None
        is_uniform = ~self.is_unbounded & ~self.space.is_integer & (search_width is None)
        lower_bound, upper_bound = (
            np.where(is_uniform, bound[:, 0], 0) for bound in self.axes.bounds
        )
        uniform_knots = self.axes.to_values(
            np.linspace(lower_bound, upper_bound, quantiles.KNOT_COUNT, axis=1)
        )
        return grid._replace(knots=np.where(is_uniform[:, None], uniform_knots, grid.knots))
