"""The free parameters as one vector, and the encoding of that vector as genes."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from gajax.ga import Genome
from gajax.parameters import quantiles
from gajax.parameters.spec import Param
from gajax.records import Floats, ParameterScale


class Slot(NamedTuple):
    """The location of one named parameter, scalar or array, in a vector."""

    name: str
    shape: tuple[int, ...]
    start: int  # The offset among the fixed values, or among one experiment's free values.
    is_fixed: bool


@dataclass(frozen=True)
class Layout:
    """The static part of a `Space`: the mapping from the value vectors to named parameters."""

    slots: tuple[Slot, ...]
    # For each experiment, the indices of its free values. None if all values are shared.
    by_experiment: tuple[tuple[int, ...], ...] | None
    # The reverse derivative of a split is one concatenation. That of slices is a sum of pads.
    uses_split: bool = False

    def select_experiment(self, values: Any, experiment: Any) -> Any:
        """Return the rows of `values`, float[free, batch], that `experiment` uses."""
        if self.by_experiment is None:
            return values
        return values[jnp.asarray(self.by_experiment, jnp.uint32)[experiment]]

    def split_by_name(self, free_values: Any, fixed_values: Any) -> dict[str, Any]:
        """Split one experiment's float[free, batch] into a [*shape, batch] array for each name."""
        batch_size = free_values.shape[-1]
        params = {}
        starts = [slot.start for slot in self.slots if not slot.is_fixed]
        value_slices = iter(jnp.split(free_values, starts[1:])) if self.uses_split else None
        for name, shape, start, is_fixed in self.slots:
            if is_fixed:
                params[name] = jnp.broadcast_to(fixed_values[start], (*shape, batch_size))
            elif value_slices:
                params[name] = next(value_slices).reshape(*shape, batch_size)
            else:
                params[name] = free_values[start : start + math.prod(shape)].reshape(
                    *shape, batch_size
                )
        return params


class Grid(NamedTuple):
    """The traced part of a `Space`: the map from gene integers to values. Arrays are [genes, 1]."""

    offset: Any
    step: Any
    lower: Any
    upper: Any
    is_integer: Any | None
    # float[genes, KNOT_COUNT]. If set, offset + step * gene integer is a fractional knot index.
    knots: Any | None

    def to_values(self, gene_integers: Any) -> Any:
        """Return the parameter values for `gene_integers` [genes, batch], in NumPy or JAX."""
        xp = gene_integers.__array_namespace__()
        values = self.offset + self.step * gene_integers
        if self.knots is not None:
            knot_index = xp.clip(xp.floor(values), 0, self.knots.shape[1] - 2)
            left_knot = xp.take_along_axis(self.knots, knot_index.astype(xp.uint32), axis=1)
            right_knot = xp.take_along_axis(self.knots, knot_index.astype(xp.uint32) + 1, axis=1)
            values = left_knot + (values - knot_index) * (right_knot - left_knot)
        if self.is_integer is not None:
            values = xp.where(self.is_integer, xp.round(values), values)
        return xp.clip(values, self.lower, self.upper)


class Entry(NamedTuple):
    """One scalar parameter value that the result reports."""

    key: str  # Such as "a", "w[0,2]" or "ka[3]".
    name: str
    param: Param


class Space:
    """The parameters of one problem."""

    def __init__(
        self,
        params: Mapping[str, Param],
        shapes: Mapping[str, tuple[int, ...]],
        experiments: Sequence[str] = ("0",),
    ) -> None:
        self.params = params
        self.entries: list[Entry] = []
        self.free: list[Entry] = []
        slots: list[Slot] = []
        fixed_values: list[float] = []
        indices: list[list[int]] = [[] for _ in experiments]
        for name, param in params.items():
            entries = _create_entries(name, param, shapes[name], experiments)
            self.entries += entries
            start = len(fixed_values) if param.is_fixed else len(indices[0])
            slots.append(Slot(name, shapes[name], start, param.is_fixed))
            if param.is_fixed:
                fixed_values.append(param.limits[0])
                continue
            element_count = math.prod(shapes[name])
            for experiment_index, experiment_indices in enumerate(indices):
                first_index = len(self.free) + (
                    experiment_index * element_count if param.per_experiment else 0
                )
                experiment_indices += range(first_index, first_index + element_count)
            self.free += entries
        is_all_shared = len(indices[0]) == len(self.free)
        self.layout = Layout(tuple(slots), None if is_all_shared else tuple(map(tuple, indices)))
        self.fixed = np.array(fixed_values, np.float64)
        self.lower, self.upper = (
            np.array([entry.param.limits for entry in self.free]).reshape(-1, 2).T
        )

    def __len__(self) -> int:
        return len(self.free)

    @cached_property
    def keys(self) -> list[str]:
        """The names under which the free values are reported."""
        return [entry.key for entry in self.free]

    @cached_property
    def is_integer(self) -> NDArray[np.bool_]:
        """Whether each free value is an integer."""
        return np.array([entry.param.integer for entry in self.free], bool)

    @cached_property
    def indices_by_name(self) -> dict[str, list[int]]:
        """The indices of each free parameter's values in the free vector."""
        indices: dict[str, list[int]] = {}
        for index, entry in enumerate(self.free):
            indices.setdefault(entry.name, []).append(index)
        return indices

    @cached_property
    def fixed_values(self) -> dict[str, float]:
        """The value of each fixed parameter."""
        return {name: param.limits[0] for name, param in self.params.items() if param.is_fixed}

    def group_by_name(self, values: Any) -> dict[str, Any]:
        """Return each parameter by name: a number if it is fixed, or a flat array from `values`."""
        return self.fixed_values | {
            name: values[indices] for name, indices in self.indices_by_name.items()
        }

    @cached_property
    def first_copy_indices(self) -> NDArray[np.intp]:
        """For each free value, the index of the first experiment's copy of it."""
        indices = np.arange(len(self))
        for experiment_indices in self.layout.by_experiment or ():
            indices[list(experiment_indices)] = self.layout.by_experiment[0]  # type: ignore[index]
        return indices

    @property
    def origin(self) -> Floats:
        """The feasible values nearest to zero."""
        return np.clip(0.0, self.lower, self.upper)

    def project_values(self, values: Floats) -> Floats:
        """Return `values` [..., free] clipped to the bounds, with integer parameters rounded."""
        return np.clip(np.where(self.is_integer, np.round(values), values), self.lower, self.upper)

    def to_params(self, values: Floats) -> dict[str, float]:
        """Return the free vector `values` and the fixed values as a dict of reported keys."""
        return self.to_params_list(values[None])[0]

    def to_params_list(self, values: Floats) -> list[dict[str, float]]:
        """Return `to_params` of each row of `values`, float[runs, free parameters]."""
        if values.shape[1] != len(self):
            raise ValueError(f"Expected {len(self)} free values, not {values.shape[1]}.")
        # Updating a copy is faster than growing a new dict.
        results = [self._params_template.copy() for _ in range(len(values))]
        for params, row in zip(results, (values + 0.0).tolist(), strict=True):
            params.update(zip(self.keys, row, strict=False))
        return results

    @cached_property
    def _params_template(self) -> dict[str, float]:
        """Every reported key in order, with its fixed value or NaN."""
        return {key: self.fixed_values.get(name, math.nan) for key, name, _ in self.entries}

    def to_values(self, params: Mapping[str, float]) -> Floats:
        """Invert `to_params`: return the free vector for `params`."""
        return np.array([params[key] for key in self.keys], np.float64)

    def to_values_array(self, params_list: Sequence[Mapping[str, float]]) -> Floats:
        """Invert `to_params_list`: return float[runs, free parameters] for `params_list`."""
        rows = list(map(itemgetter(*self.keys), params_list)) if self.keys else []
        return np.array(rows, np.float64).reshape(len(params_list), len(self))

    def create_genome(self, indices: Sequence[int]) -> Genome:
        """Return the genome of the free values at `indices`."""
        params = [self.free[index].param for index in indices]
        return Genome([param.gene_length for param in params], [param.encoding for param in params])

    def create_grid(
        self,
        indices: Sequence[int],
        parameter_scales: Mapping[str, ParameterScale],
        search_scale: float | None = None,
    ) -> Grid:
        """Return the `Grid` that decodes the genes of the free values at `indices`.

        With no `search_scale`, a bounded range is uniform, as in the paper. Otherwise, a range far
        wider than its entry in `parameter_scales` is sampled more densely around that scale.
        """
        names = [self.free[index].name for index in indices]
        knots = {
            name: _compute_knots(
                self.params[name], parameter_scales.get(name, ParameterScale()), search_scale
            )
            for name in set(names)
        }
        is_tabulated = search_scale is not None or any(
            table is not None for table in knots.values()
        )
        rows = []
        for name in names:
            param = self.params[name]
            rows.append(
                _compute_offset_and_step(
                    param,
                    *(
                        (0, quantiles.KNOT_COUNT - 1)
                        if is_tabulated
                        else _get_unrounded_range(param)
                    ),
                )
            )
            if is_tabulated and knots[name] is None:
                knots[name] = np.linspace(*_get_unrounded_range(param), quantiles.KNOT_COUNT)
        offset, step = np.array(rows).T[:, :, None]
        index_column = np.array(indices)[:, None]
        return Grid(
            offset,
            step,
            self.lower[index_column],
            self.upper[index_column],
            self.is_integer[index_column] if self.is_integer[index_column].any() else None,
            np.array([knots[name] for name in names]) if is_tabulated else None,
        )


def _create_entries(
    name: str, param: Param, shape: tuple[int, ...], experiments: Sequence[str]
) -> list[Entry]:
    experiment_suffixes = [f"[{label}]" for label in experiments] if param.per_experiment else [""]
    element_suffixes = [
        f"[{','.join(map(str, element_index))}]" if shape else ""
        for element_index in np.ndindex(shape)
    ]
    return [
        Entry(name + "".join(suffixes), name, param)
        for suffixes in itertools.product(experiment_suffixes, element_suffixes)
    ]


def _compute_knots(
    param: Param, parameter_scale: ParameterScale, search_scale: float | None
) -> Floats | None:
    """Return the gene's values at KNOT_COUNT equal steps, or None if they are uniformly spaced."""
    if param.is_unbounded:
        return quantiles.compute_prior_quantiles(param, parameter_scale, search_scale or 1.0)
    if param.scale == "log":
        return quantiles.compute_log_quantiles(param)
    has_explicit_resolution = param.integer or param.bits is not None or param.accuracy is not None
    if (
        search_scale is None
        or has_explicit_resolution
        or quantiles.is_narrow_range(param, parameter_scale)
    ):
        return None
    return quantiles.compute_prior_quantiles(param, parameter_scale, search_scale)


def _get_unrounded_range(param: Param) -> tuple[float, float]:
    """Return the range before rounding, widened so that an integer's bounds get equal weight."""
    lower, upper = param.limits
    return (lower - 0.499, upper + 0.499) if param.integer else (lower, upper)


def _compute_offset_and_step(
    param: Param, lower_bound: float, upper_bound: float
) -> tuple[float, float]:
    """Return the offset and step that map a gene's integers onto `lower_bound` to `upper_bound`."""
    if param.encoding == "ones_complement":
        return (lower_bound + upper_bound) / 2, (upper_bound - lower_bound) / (
            2**param.gene_length - 2
        )
    return lower_bound, (upper_bound - lower_bound) / (2**param.gene_length - 1)
