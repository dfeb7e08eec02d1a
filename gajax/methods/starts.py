"""Starting points for gradient training and for external ask-tell algorithms."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from gajax.models.python import ParameterTree
from gajax.objective import Problem
from gajax.parameters import Grid, Space
from gajax.records import Floats, ParameterScale


class StartSampler:
    """The starting values that `start` and the problem's guess specify, and a grid for the others.

    Attributes:
        is_complete: Whether `start` specifies every free value.
        is_repeated: Whether those values apply to every start of a seed, and not only the first.
    """

    def __init__(self, problem: Problem, start: Any) -> None:
        is_anywhere = isinstance(start, str) and start == "anywhere"
        self.problem, self.start = problem, {} if start is None or is_anywhere else start
        self.is_repeated = not _is_initializer(self.start)
        self._values = self._resolve_start_values(np.zeros(2, np.uint32))
        self.is_complete = not np.isnan(self._values).any()
        self.grid = _create_grid(
            problem, np.where(self.is_repeated, self._values, np.nan), is_anywhere
        )
        self.genome = problem.space.create_genome(range(len(problem.space)))

    def get_first_values(self, keys: Any, is_vectorized: bool) -> Floats:
        """Return the given values of each seed's first start, and NaN for those to be drawn.

        The shape is [seeds, free parameters], or [1, free parameters] if all seeds' are the same.
        With `is_vectorized`, an initializer is called once for all keys, if JAX can trace it.
        """
        if self.is_repeated:
            values = self._values[None]
        elif not is_vectorized or (values := self._vectorize_initializer(np.array(keys))) is None:
            values = np.array(list(map(self._resolve_start_values, keys)))
        guess = self.problem.analysis.guess
        return values if guess is None else np.where(np.isnan(values), guess, values)

    def compute_quantiles(self, probabilities: Any) -> Floats:
        """Return the sampling distribution's quantiles, float[free parameters, probabilities]."""
        gene_integers = (
            probabilities - self.genome.has_encoding("ones_complement") / 2
        ) * self.genome.masks
        return self.grid.to_values(gene_integers)

    def _resolve_start_values(self, key: Any) -> Floats:
        if self.is_repeated:
            return _read_start_values(self.problem.space, self.start)
        typed_key = jax.random.wrap_key_data(key, impl="threefry2x32")
        initializer: Any = self.start
        return _read_start_values(self.problem.space, initializer(typed_key))

    def _vectorize_initializer(self, keys: Any) -> Any:
        """Call the initializer under `vmap`. Return None if that fails or it ignores the key."""
        initializer: Any = self.start
        space, names = (
            self.problem.space,
            {*self.problem.space.indices_by_name, *self.problem.space.keys},
        )

        def compute_leaves(key: jax.Array) -> dict[str, Any]:
            leaves = ParameterTree(initializer(key)).leaves
            if not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves.values()):
                raise TypeError(
                    "The initializer does not derive its random numbers from the key argument."
                )
            return {name: leaf for name, leaf in leaves.items() if name in names}

        try:
            leaves = jax.vmap(compute_leaves)(jax.random.wrap_key_data(keys, impl="threefry2x32"))
        except Exception:  # It has run on a concrete key, so the cause is the tracing.
            return None
        return _read_leaves(space, leaves, True, (len(keys),))


def _is_initializer(start: Any) -> bool:
    """Return whether `start` is a function of a key. A module is callable too, but holds arrays."""
    return callable(start) and not any(hasattr(leaf, "dtype") for leaf in jax.tree.leaves(start))


def _read_start_values(space: Space, start: Any) -> Floats:
    """Return the free values in `start`, a dict or a module, and NaN for the others."""
    tree, is_dict = ParameterTree(start), isinstance(start, Mapping)
    leaves = {name: leaf for name, leaf in tree.leaves.items() if name not in tree.frozen}
    values = _read_leaves(space, leaves, is_dict)
    if not is_dict and np.isnan(values).all() and not _get_fixed_names(space) & set(leaves):
        raise ValueError(
            "start must be a dict of values by name, the model's module, or a factory that creates "
            f"one from a key, such as lambda key: module.init(key, x); not {start!r:.60}."
        )
    return values


def _get_fixed_names(space: Space) -> set[Any]:
    return {name for entry in space.entries if entry.param.is_fixed for name in entry[:2]}


def _read_leaves(
    space: Space, leaves: Mapping[str, Any], is_dict: bool, batch_shape: tuple[int, ...] = ()
) -> Floats:
    """Return float[*batch_shape, free parameters] from leaves with leading axes `batch_shape`."""
    key_indices, fixed_names = (
        {key: index for index, key in enumerate(space.keys)},
        _get_fixed_names(space),
    )
    shapes, names = {s.name: s.shape for s in space.layout.slots}, [e.name for e in space.free]
    values = np.full((*batch_shape, len(space)), np.nan)
    for name, leaf in leaves.items():
        is_named = name in key_indices or name in shapes
        if name in fixed_names or not (is_named or is_dict or _is_float(leaf)):
            continue  # Such as a module's activation.
        if not is_named:
            raise ValueError(
                f"start names {name!r}, which is not a parameter. The parameters are "
                f"{list(shapes)!s:.200}."
            )
        shape, array = shapes.get(name, ()), np.asarray(leaf)
        if array.dtype.kind not in "iufV" or array.shape[len(batch_shape) :] not in (shape, ()):
            raise ValueError(f"start sets {name!r} to {leaf!r:.60}. Pass numbers of shape {shape}.")
        first_column = key_indices[name] if name in key_indices else names.index(name)
        columns = slice(
            first_column, first_column + (1 if name in key_indices else names.count(name))
        )
        flat_values = array.astype(float).reshape(*batch_shape, -1)
        start_values = values[..., columns] = np.tile(
            flat_values, (columns.stop - first_column) // flat_values.shape[-1]
        )
        if not (
            (space.lower[columns] <= start_values) & (start_values <= space.upper[columns])
        ).all():
            raise ValueError(
                f"start sets {name!r} to {leaf!r:.60}. Pass a number from "
                f"{space.lower[first_column]} to {space.upper[first_column]}."
            )
    return values


def _is_float(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.numpy.issubdtype(leaf.dtype, np.floating)


def _create_grid(problem: Problem, fixed_values: Floats, is_anywhere: bool) -> Grid:
    """Return the grid that decodes random chromosomes to starts.

    `fixed_values` has NaN for each value that is sampled. A network's weights are sampled uniformly
    at their layer's scale, whatever their bounds. Other parameters are sampled as in `Hybrid`.
    """
    space, parameter_scales = problem.space, problem.analysis.parameter_scales
    array_names = {slot.name for slot in space.layout.slots if slot.shape}
    grid = space.create_grid(range(len(space)), parameter_scales, search_scale=1.0)
    assert grid.knots is not None
    knots, probabilities = grid.knots, np.linspace(0, 1, grid.knots.shape[1])
    for name, rows in space.indices_by_name.items():
        param = space.params[name]
        lower, upper = param.limits
        if is_anywhere and not (param.is_unbounded or param.scale == "log" or param.integer):
            knots[rows] = lower + (upper - lower) * probabilities
        elif name in array_names and (
            value_range := parameter_scales.get(name, ParameterScale()).value_range
        ):
            range_start, range_end = max(lower, value_range[0]), min(upper, value_range[1])
            if range_start < range_end:
                knots[rows] = range_start + (range_end - range_start) * probabilities
    # An array's rows are identical, so one row of each shows whether all are linear.
    is_drawn = np.isnan(fixed_values)
    examples = knots[[rows[0] for rows in space.indices_by_name.values() if is_drawn[rows].any()]]
    knots[~is_drawn] = fixed_values[~is_drawn, None]
    if np.allclose(np.diff(examples, 2), 0, atol=1e-12 * np.abs(examples).max(1, keepdims=True)):
        # A linear grid needs no knot table, which is large for a network.
        range_start, slope = knots[:, :1], (knots[:, -1:] - knots[:, :1]) / (len(probabilities) - 1)
        return grid._replace(
            offset=range_start + slope * grid.offset, step=slope * grid.step, knots=None
        )
    return grid
