"""JAX's array primitives, as operations on the arrays of one thread."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive

from gajax.backend.threads import elementwise
from gajax.backend.threads.arrays import (
    Array,
    Coordinate,
    Index,
    Shape,
    clamp_coordinate,
    compare_equal,
    create_lazy_array,
    create_register_array,
    flatten_index,
    iterate_indices,
    preload_array,
    to_coordinate,
    unflatten_index,
    update_elements,
)
from gajax.backend.threads.ir import Builder, UnsupportedError, Value
from gajax.backend.threads.threefry import compute_threefry

_MAX_EAGER_ELEMENTS = 32  # An array of this size is evaluated at once, whatever its operands are.

type _Rule = Callable[[Builder, Any, list[Array]], Array | list[Array]]


def apply_primitive(builder: Builder, equation: Any, operands: list[Array]) -> list[Array]:
    """Return the results of a jaxpr equation that contains no other jaxpr."""
    name = equation.primitive.name
    if name not in _RULES:
        raise UnsupportedError(f"the operation {name}")
    results = _RULES[name](builder, equation, operands)
    return results if isinstance(results, list) else [results]


def _create_result(
    equation: Any, operands: Sequence[Array], compute_element: Callable[[Index], Value]
) -> Array:
    """Evaluate a result now, unless it is much larger than the registers that it depends on."""
    aval = equation.outvars[0].aval
    counts = [operand.register_count for operand in operands]
    array = create_lazy_array(aval.shape, aval.dtype, compute_element, max(counts, default=0))
    is_small = array.size <= max(_MAX_EAGER_ELEMENTS, 2 * sum(counts))
    return preload_array(array) if is_small else array


def _broadcast_index(index: Index, shape: Shape) -> Index:
    return tuple(0 if length == 1 else i for i, length in zip(index, shape, strict=False))


def _insert_coordinates(
    index: Sequence[Coordinate], axes: Sequence[int], new_coordinates: Any
) -> Index:
    """Return `index` with `new_coordinates` inserted, so that they lie at `axes`."""
    inserted_coordinates, remaining_coordinates = (
        dict(zip(axes, new_coordinates, strict=True)),
        iter(index),
    )
    rank = len(index) + len(axes)
    return tuple(
        inserted_coordinates[axis] if axis in inserted_coordinates else next(remaining_coordinates)
        for axis in range(rank)
    )


def _replace_coordinate(index: Index, axis: int, coordinate: Coordinate) -> Index:
    return (*index[:axis], coordinate, *index[axis + 1 :])


def _map_elements(builder: Builder, equation: Any, operands: list[Array]) -> Array:
    rule = partial(elementwise.RULES[equation.primitive.name], **equation.params)
    shape, dtype = equation.outvars[0].aval.shape, equation.outvars[0].aval.dtype

    def compute_element(index: Index) -> Value:
        elements = (
            x.get(index if x.shape == shape else _broadcast_index(index, x.shape)) for x in operands
        )
        return rule(*elements).astype(dtype)

    return _create_result(equation, operands, compute_element)


def _hash_elements(builder: Builder, equation: Any, operands: list[Array]) -> list[Array]:
    def compute_element(word_index: int, index: Index) -> Value:
        *key, first_counter, second_counter = (
            x.get(_broadcast_index(index, x.shape)) for x in operands
        )
        return compute_threefry(key, first_counter, second_counter)[word_index]

    return [
        _create_result(equation, operands, partial(compute_element, word_index))
        for word_index in (0, 1)
    ]


def _create_iota(builder: Builder, equation: Any, operands: list[Array]) -> Array:
    aval, axis = equation.outvars[0].aval, equation.params["dimension"]
    return Array(aval.shape, aval.dtype, lambda i: builder.to_value(i[axis]).astype(aval.dtype))


def _create_zeros(builder: Builder, equation: Any, operands: list[Array]) -> Array:
    aval = equation.outvars[0].aval
    return Array(aval.shape, aval.dtype, lambda _: builder.create_constant(0, aval.dtype))


# Views. Each function maps (parameters, source shape, result shape, index) to the source's index.


def _reshape_index(params: Any, source: Shape, shape: Shape, index: Index) -> Index:
    if "new_sizes" in params and params.get("dimensions"):
        raise UnsupportedError("a reshape that transposes")
    coordinates = tuple(i for i, length in zip(index, shape, strict=True) if length != 1)
    result_dimensions, source_dimensions = (
        tuple(length for length in dimensions if length != 1) for dimensions in (shape, source)
    )
    if result_dimensions != source_dimensions:
        coordinates = unflatten_index(
            flatten_index(coordinates, result_dimensions), source_dimensions
        )
    unit_axes = [axis for axis, length in enumerate(source) if length == 1]
    return _insert_coordinates(coordinates, unit_axes, [0] * len(unit_axes))


def _slice_index(params: Any, source: Shape, shape: Shape, index: Index) -> Index:
    axes = zip(index, params["strides"] or [1] * len(index), params["start_indices"], strict=True)
    return tuple(i * int(stride) + int(start) for i, stride, start in axes)


def _tile_index(params: Any, source: Shape, shape: Shape, index: Index) -> Index:
    return tuple(divmod(i, length)[1] for i, length in zip(index, source, strict=True))


_VIEWS: dict[str, Callable[[Any, Shape, Shape, Index], Index]] = {
    "broadcast_in_dim": lambda params, source, _, index: _broadcast_index(
        tuple(index[axis] for axis in params["broadcast_dimensions"]), source
    ),
    "reshape": _reshape_index,
    "rev": lambda params, source, _, index: tuple(
        source[axis] - 1 - i if axis in params["dimensions"] else i for axis, i in enumerate(index)
    ),
    "slice": _slice_index,
    "squeeze": _reshape_index,
    "tile": _tile_index,
    "transpose": lambda params, source, _, index: _insert_coordinates(
        (), params["permutation"], index
    ),
}


def _create_view(builder: Builder, equation: Any, operands: list[Array]) -> Array:
    source, shape = operands[0], equation.outvars[0].aval.shape
    get_source_index = _VIEWS[equation.primitive.name]
    return source.create_view(
        shape, partial(get_source_index, equation.params, source.shape, shape)
    )


def _split_array(builder: Builder, equation: Any, operands: list[Array]) -> list[Array]:
    axis, subarrays, start = equation.params["axis"], [], 0

    def shift_index(start: int, index: Index) -> Index:
        return _replace_coordinate(index, axis, index[axis] + start)

    for result in equation.outvars:
        subarrays.append(operands[0].create_view(result.aval.shape, partial(shift_index, start)))
        start += result.aval.shape[axis]
    return subarrays


def _unstack_array(builder: Builder, equation: Any, operands: list[Array]) -> list[Array]:
    axes = [equation.params["axis"]]
    return [
        operands[0].create_view(
            result.aval.shape, partial(_insert_coordinates, axes=axes, new_coordinates=[n])
        )
        for n, result in enumerate(equation.outvars)
    ]


def join_arrays(
    builder: Builder, subarrays: Sequence[Array], axis: int, is_new_axis: bool
) -> Array:
    """Stack `subarrays` along a new axis, or concatenate them along an existing one."""
    shape = subarrays[0].shape
    lengths = [1 if is_new_axis else subarray.shape[axis] for subarray in subarrays]
    starts = np.cumsum([0, *lengths]).tolist()
    shape = (*shape[:axis], starts[-1], *shape[axis + (not is_new_axis) :])

    def get_in_part(part_index: int, index: Index) -> Value:
        offset = clamp_coordinate(index[axis] - starts[part_index], lengths[part_index] - 1)
        return subarrays[part_index].get(
            (*index[:axis], *[offset][is_new_axis:], *index[axis + 1 :])
        )

    def get_element(index: Index) -> Value:
        coordinate = index[axis]
        if isinstance(coordinate, int):
            return get_in_part(bisect_right(starts, coordinate) - 1, index)
        first_index, *remaining_indices = (
            part_index for part_index, length in enumerate(lengths) if length
        )
        result = get_in_part(first_index, index)
        for part_index in remaining_indices:
            result = builder.select(
                coordinate >= starts[part_index], get_in_part(part_index, index), result
            )
        return result

    return Array(
        shape,
        subarrays[0].dtype,
        get_element,
        sum(subarray.register_count for subarray in subarrays),
    )


def _pad_array(builder: Builder, equation: Any, operands: list[Array]) -> Array:
    source, fill = operands[0], operands[1].get(())

    def get_element(index: Index) -> Value:
        is_inside: Value | bool = source.size > 0
        operand_index = []
        axes = zip(index, source.shape, equation.params["padding_config"], strict=True)
        for coordinate, length, (low_padding, _, interior) in axes:
            offset, stride = coordinate - int(low_padding), int(interior) + 1
            operand_index.append(divmod(clamp_coordinate(offset, (length - 1) * stride), stride)[0])
            is_inside = is_inside & compare_equal(operand_index[-1] * stride, offset)
        return (
            fill
            if is_inside is False
            else builder.select(is_inside, source.get((*operand_index,)), fill)
        )

    return Array(equation.outvars[0].aval.shape, source.dtype, get_element, source.register_count)


# Reductions.

_REDUCTIONS = {
    "reduce_and": "and",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_or": "or",
    "reduce_prod": "mul",
    "reduce_sum": "add",
}
_CUMULATIVE_REDUCTIONS = {"cummax": "max", "cummin": "min", "cumprod": "mul", "cumsum": "add"}
_MAX_UNROLLED_TERMS = 64  # Unless the terms are in registers already.


def _fold_indices(
    builder: Builder,
    shape: Shape,
    operands: Sequence[Array],
    accumulate: Callable[[list[Value] | None, Index], list[Value]],
) -> list[Value]:
    """Call `accumulate` for each index of a non-empty `shape` in order, first with None."""
    element_count, indices = math.prod(shape), iterate_indices(shape)
    state = accumulate(None, next(indices))
    if element_count > max(_MAX_UNROLLED_TERMS, *(operand.register_count for operand in operands)):
        return builder.loop_range(
            element_count - 1,
            lambda n, state: accumulate(state, unflatten_index(n + 1, shape)),
            state,
        )
    for index in indices:
        state = accumulate(state, index)
    return state


def _create_reduction(equation: Any, compute_element: Callable[[Index], Value]) -> Array:
    """Evaluate the reduction eagerly. If it were lazy, each read would repeat it."""
    aval = equation.outvars[0].aval
    elements = Array(aval.shape, aval.dtype, compute_element).get_elements()
    return create_register_array(aval.shape, aval.dtype, elements)


def _reduce_terms(
    builder: Builder, operation: str, terms: Array, operands: Sequence[Array]
) -> Value:
    if not terms.size:
        return builder.create_constant(operation in ("and", "mul"), terms.dtype)

    def accumulate_term(state: list[Value] | None, index: Index) -> list[Value]:
        term = terms.get(index)
        return [term if state is None else elementwise.RULES[operation](state[0], term)]

    return _fold_indices(builder, terms.shape, operands, accumulate_term)[0]


def _get_reduced_terms(source: Array, axes: Sequence[int], index: Index) -> Array:
    shape = tuple(source.shape[axis] for axis in axes)
    return source.create_view(shape, partial(_insert_coordinates, index, axes))


def _reduce_axes(builder: Builder, equation: Any, operands: list[Array]) -> Array:
    def compute_element(index: Index) -> Value:
        terms = _get_reduced_terms(operands[0], equation.params["axes"], index)
        return _reduce_terms(builder, _REDUCTIONS[equation.primitive.name], terms, operands)

    return _create_reduction(equation, compute_element)


def _reduce_cumulatively(builder: Builder, equation: Any, operands: list[Array]) -> Array:
    source, axis = operands[0], equation.params["axis"]
    combine = elementwise.RULES[_CUMULATIVE_REDUCTIONS[equation.primitive.name]]

    def compute_element(index: Any) -> Value:
        stop = index[axis]
        positions = range(source.shape[axis] - 1, stop - 1, -1)
        positions = positions if equation.params["reverse"] else range(stop + 1)
        return reduce(combine, (source.get(_replace_coordinate(index, axis, i)) for i in positions))

    return _create_reduction(equation, compute_element)


def _find_extremum(builder: Builder, equation: Any, operands: list[Array]) -> Array:
    """Compute argmin or argmax: the index of the first NaN, or else of the first extremum."""

    def compute_element(index: Index) -> Value:
        terms = _get_reduced_terms(operands[0], equation.params["axes"], index)

        def update_extremum(state: list[Value] | None, position: Index) -> list[Value]:
            term = terms.get(position)
            candidate = [builder.to_value(position[0]), term]
            if state is None:
                return candidate
            best_value = state[1]
            is_better = (
                term < best_value if equation.primitive.name == "argmin" else term > best_value
            )
            is_better |= term.differs_from(term) & best_value.equals(best_value)
            return [builder.select(is_better, *pair) for pair in zip(candidate, state, strict=True)]

        position = _fold_indices(builder, terms.shape, operands, update_extremum)[0]
        return position.astype(equation.params["index_dtype"])

    return _create_reduction(equation, compute_element)


def _contract_axes(builder: Builder, equation: Any, operands: list[Array]) -> Array:
    contracted_axes, batch = equation.params["dimension_numbers"]
    dtype, batch_rank = equation.outvars[0].aval.dtype, len(batch[0])
    left_rank = len(operands[0].shape) - len(contracted_axes[0])
    shape = tuple(operands[0].shape[axis] for axis in contracted_axes[0])

    def compute_element(index: Index) -> Value:
        def get_factor(operand_index: int, contracted_index: Index) -> Value:
            free_index = index[left_rank:] if operand_index else index[batch_rank:left_rank]
            axes, coordinates = (
                (*batch[operand_index], *contracted_axes[operand_index]),
                (*index[:batch_rank], *contracted_index),
            )
            return (
                operands[operand_index]
                .get(_insert_coordinates(free_index, axes, coordinates))
                .astype(dtype)
            )

        terms = Array(
            shape,
            dtype,
            lambda contracted_index: (
                get_factor(0, contracted_index) * get_factor(1, contracted_index)
            ),
        )
        return _reduce_terms(builder, "or" if dtype == np.bool_ else "add", terms, operands)

    return _create_reduction(equation, compute_element)


# Dynamic indexing.


def _clamp_starts(starts: Sequence[Array], shape: Shape, window: Shape) -> list[Coordinate]:
    axes = zip(starts, shape, window, strict=True)
    return [
        clamp_coordinate(start.get(()), length - slice_size) for start, length, slice_size in axes
    ]


def _add_indices(left_index: Sequence[Coordinate], right_index: Sequence[Coordinate]) -> Index:
    return tuple(a + b for a, b in zip(left_index, right_index, strict=True))


def _slice_dynamically(builder: Builder, equation: Any, operands: list[Array]) -> Array:
    source, *starts = operands
    start_index = _clamp_starts(starts, source.shape, equation.outvars[0].aval.shape)
    return _create_result(
        equation, [source], lambda index: source.get(_add_indices(start_index, index))
    )


def _update_slice(builder: Builder, equation: Any, operands: list[Array]) -> Array:
    target, update, *starts = operands
    start_index = _clamp_starts(starts, target.shape, update.shape)
    elements = zip(iterate_indices(update.shape), update.get_elements(), strict=True)
    updates = [(_add_indices(start_index, index), element, True) for index, element in elements]
    return update_elements(builder, target, updates)


class _Window(NamedTuple):
    """The dimension numbers common to a gather and a scatter, in JAX's field order."""

    window_axes: Sequence[int]  # Of the gathered result, or of the updates.
    collapsed_axes: Sequence[int]  # Of the operand, as are the next two.
    indexed_axes: Sequence[int]
    batch_axes: Sequence[int]
    index_batch_axes: Sequence[int]

    def locate_element(
        self, shape: Shape, window_shape: Shape, starts: Array, index: Index
    ) -> tuple[Index, Value | bool]:
        """Return the operand's index for a window element, and whether no start was clamped."""
        batch = [i for axis, i in enumerate(index) if axis not in self.window_axes]
        fixed_coordinates = [0] * len(self.collapsed_axes) + [
            batch[axis] for axis in self.index_batch_axes
        ]
        offsets = [index[axis] for axis in self.window_axes]
        result = list(
            _insert_coordinates(
                offsets, (*self.collapsed_axes, *self.batch_axes), fixed_coordinates
            )
        )
        is_inside: Value | bool = True
        for component, axis in enumerate(self.indexed_axes):
            start = starts.get((*batch, component))
            clamped_start = clamp_coordinate(start, shape[axis] - window_shape[axis])
            result[axis] = clamped_start + result[axis]
            is_inside = is_inside & compare_equal(clamped_start, to_coordinate(start))
        return tuple(result), is_inside


def _gather_elements(builder: Builder, equation: Any, operands: list[Array]) -> Array:
    (source, starts), params = operands, equation.params
    window = _Window(*params["dimension_numbers"])

    def compute_element(index: Index) -> Value:
        source_index, is_inside = window.locate_element(
            source.shape, params["slice_sizes"], starts, index
        )
        element = source.get(source_index)
        if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
            return element
        return builder.select(is_inside, element, params["fill_value"])

    return _create_result(equation, operands, compute_element)


_SCATTERS = {"scatter": None} | {f"scatter-{name}": name for name in ("add", "max", "min", "mul")}


def _scatter_elements(builder: Builder, equation: Any, operands: list[Array]) -> Array:
    (target, starts, update), params = operands, equation.params
    window = _Window(*params["dimension_numbers"])
    unit_axes = (*window.collapsed_axes, *window.batch_axes)
    window_shape = [update.shape[axis] for axis in window.window_axes]
    slice_shape: Any = _insert_coordinates(window_shape, unit_axes, [1] * len(unit_axes))
    is_clipped, updates = params["mode"] == lax.GatherScatterMode.CLIP, []
    for index, element in zip(iterate_indices(update.shape), update.get_elements(), strict=True):
        target_index, is_inside = window.locate_element(target.shape, slice_shape, starts, index)
        updates.append((target_index, element, is_clipped or is_inside))
    operation = _SCATTERS[equation.primitive.name]
    return update_elements(builder, target, updates, elementwise.RULES.get(operation or ""))


_gather_team_primitive = Primitive("gather_team")
_gather_team_primitive.def_abstract_eval(
    lambda x, *, team_size: ShapedArray((*x.shape[:-1], team_size), x.dtype)
)


def gather_team(array: jax.Array, team_size: int) -> jax.Array:
    """Within `map_threads`, turn each thread's [..., 1] into its team's [..., team_size]."""
    return _gather_team_primitive.bind(array, team_size=team_size)


def _shuffle_elements(builder: Builder, equation: Any, operands: list[Array]) -> Array:
    source, team_size = operands[0], equation.params["team_size"]
    # A lazy result could be read in a branch that only some members of the team take.
    elements = [
        builder.shuffle(x, team_size, n) for x in source.get_elements() for n in range(team_size)
    ]
    return create_register_array(equation.outvars[0].aval.shape, source.dtype, elements)


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(elementwise.RULES, _map_elements),
    **dict.fromkeys(_VIEWS, _create_view),
    **dict.fromkeys(_REDUCTIONS, _reduce_axes),
    **dict.fromkeys(_CUMULATIVE_REDUCTIONS, _reduce_cumulatively),
    **dict.fromkeys(_SCATTERS, _scatter_elements),
    **dict.fromkeys(["argmax", "argmin"], _find_extremum),
    **dict.fromkeys(
        ["copy", "optimization_barrier", "stage", "stop_gradient"],
        lambda builder, _, operands: operands,
    ),
    **dict.fromkeys(["empty", "empty2"], _create_zeros),
    "concatenate": lambda builder, equation, operands: join_arrays(
        builder, operands, equation.params["dimension"], is_new_axis=False
    ),
    "dot_general": _contract_axes,
    "dynamic_slice": _slice_dynamically,
    "dynamic_update_slice": _update_slice,
    "gather": _gather_elements,
    "gather_team": _shuffle_elements,
    "iota": _create_iota,
    "pad": _pad_array,
    "split": _split_array,
    "stack": lambda builder, equation, operands: join_arrays(
        builder, operands, equation.params["axis"], is_new_axis=True
    ),
    "threefry2x32": _hash_elements,
    "unstack": _unstack_array,
}
