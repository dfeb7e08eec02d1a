"""Arrays within a thread. Each is a function from an index to a scalar `Value`.

Small arrays are held in registers. Larger ones are computed element by element where they are
read, or stored in a buffer of global memory if a loop carries or collects them.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gajax.backend.threads.ir import INT32, Allocation, Builder, UnsupportedError, Value

MAX_REGISTER_ELEMENTS = 256
_MAX_MEMORY_ELEMENTS = 2**31 - 1  # Addresses are int32.

type Shape = tuple[int, ...]
type Coordinate = int | Value  # A Value is an int32 within bounds.
type Index = tuple[Coordinate, ...]


@dataclass(frozen=True, eq=False)
class Array:
    """An immutable array of one thread."""

    shape: Shape
    dtype: np.dtype[Any]
    get: Callable[[Index], Value]
    register_count: int = 0  # How many registers a dynamic index must select among.
    buffer: Buffer | None = None  # Set if the array is the whole contents of a buffer.
    is_constant: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def get_elements(self) -> list[Value]:
        """Return all elements in row-major order."""
        if self.size > MAX_REGISTER_ELEMENTS:
            raise UnsupportedError(f"an array of more than {MAX_REGISTER_ELEMENTS} elements")
        return list(map(self.get, iterate_indices(self.shape)))

    def create_view(self, shape: Shape, get_source_index: Callable[[Index], Index]) -> Array:
        return Array(
            shape, self.dtype, lambda index: self.get(get_source_index(index)), self.register_count
        )

    def get_row(self, row: Coordinate) -> Array:
        return self.create_view(self.shape[1:], lambda index: (row, *index))


def iterate_indices(shape: Shape) -> Iterator[tuple[int, ...]]:
    return itertools.product(*map(range, shape))


def flatten_index(index: Index, shape: Shape, scale: int = 1, base: Coordinate = 0) -> Coordinate:
    """Return base + scale * (row-major offset). The static part is added last, as an immediate."""
    static = 0
    for coordinate, length in zip(reversed(index), reversed(shape), strict=True):
        if isinstance(coordinate, int):
            static += coordinate * scale
        else:
            base = base + coordinate * scale
        scale *= length
    return base + static


def unflatten_index(offset: Coordinate, shape: Shape) -> Index:
    index: list[Coordinate] = []
    for length in reversed(shape[1:]):
        offset, coordinate = divmod(offset, length) if length > 1 else (offset, 0)
        index.append(coordinate)
    return (offset, *reversed(index)) if shape else ()


def to_coordinate(value: Coordinate) -> Coordinate:
    if isinstance(value, int):
        return value
    return int(value.attribute) if value.is_constant else value.astype(INT32)


def clamp_coordinate(value: Coordinate, maximum: int) -> Coordinate:
    """Clamp an integer of any dtype to 0..maximum, as XLA does with the start of a slice."""
    if isinstance(value, int):
        return min(max(value, 0), maximum)
    if not maximum:
        return 0
    value = value if value.dtype.itemsize >= 4 else value.astype(INT32)
    if value.dtype.kind == "i":
        value = value.builder.apply("max", value, 0)
    return to_coordinate(value.builder.apply("min", value, maximum))


def compare_equal(left: Coordinate, right: Coordinate) -> Value | bool:
    if isinstance(left, Value):
        return left.equals(right)
    return right.equals(left) if isinstance(right, Value) else left == right


def create_register_array(shape: Shape, dtype: np.dtype[Any], elements: Sequence[Value]) -> Array:
    """Return an array of the row-major `elements`. A dynamic index becomes a chain of selects."""

    def get_element(index: Index, axis: int = 0, offset: int = 0) -> Value:
        if axis == len(shape):
            return elements[offset]
        coordinate, length = index[axis], shape[axis]
        if isinstance(coordinate, int):
            return get_element(index, axis + 1, offset * length + coordinate)
        result = get_element(index, axis + 1, offset * length)
        for candidate in range(1, length):
            option = get_element(index, axis + 1, offset * length + candidate)
            result = coordinate.builder.select(coordinate.equals(candidate), option, result)
        return result

    return Array(shape, dtype, get_element, len(set(elements)))


def create_lazy_array(
    shape: Shape, dtype: np.dtype[Any], compute: Callable[[Index], Value], register_count: int = 0
) -> Array:
    """Return an array whose elements are computed on first use, and reused while in scope."""
    cache: dict[Index, Value] = {}

    def get_element(index: Index) -> Value:
        value = cache.get(index)
        if value is None or not value.block.is_open:
            value = cache[index] = compute(index)
        return value

    return Array(shape, dtype, get_element, register_count)


def create_memory(
    space: Any, dtype: np.dtype[Any], element_count: int, contents: Any = None
) -> Allocation:
    if element_count > _MAX_MEMORY_ELEMENTS:
        raise UnsupportedError(f"an array of more than {_MAX_MEMORY_ELEMENTS:,} numbers")
    return Allocation(space, np.dtype(dtype), element_count, contents)


def bind_input(builder: Builder, contents: Any) -> Array:
    """Pass a JAX or NumPy array to the kernel, for all threads to read."""
    shape, dtype = contents.shape, contents.dtype
    allocation = create_memory("input", dtype, contents.size, contents)
    return Array(shape, dtype, lambda index: builder.load(allocation, flatten_index(index, shape)))


def bind_constant(builder: Builder, contents: np.ndarray[Any, Any]) -> Array:
    """Return `contents` as an array. A static index gives a literal; a dynamic one reads memory."""
    in_memory = bind_input(builder, contents)

    def get_element(index: Index) -> Value:
        if any(isinstance(coordinate, Value) for coordinate in index):
            return in_memory.get(index)
        return builder.create_constant(contents[index], contents.dtype)  # type: ignore[index]

    return Array(contents.shape, contents.dtype, get_element, is_constant=True)


def preload_array(array: Array) -> Array:
    """Evaluate a small array now, and not in each iteration of a loop that reads it."""
    if array.size > MAX_REGISTER_ELEMENTS:
        return array
    registers = create_register_array(array.shape, array.dtype, array.get_elements())
    if array.register_count > 1:
        return registers

    def get_element(index: Index) -> Value:
        return (array if any(isinstance(i, Value) for i in index) else registers).get(index)

    return replace(array, get=get_element, buffer=None)


class Buffer:
    """A mutable array of each task in global memory, with the task as its last axis.

    Adjacent threads then access adjacent addresses.
    """

    def __init__(self, builder: Builder, shape: Shape, dtype: np.dtype[Any]) -> None:
        self.builder, self.shape, self.dtype = builder, shape, dtype
        self.memory = create_memory("global", dtype, math.prod(shape) * builder.task_count)
        self.block = builder.block  # Only instructions of this block may update it in place.
        self.contents: Array | None = None  # The result of `read`, until the next store.

    def _get_address(self, index: Index) -> Coordinate:
        return flatten_index(index, self.shape, self.builder.task_count, self.builder.global_index)

    def load(self, index: Index) -> Value:
        return self.builder.load(self.memory, self._get_address(index))

    def invalidate(self) -> None:
        """Make it an error to read the present contents from now on."""
        self.contents = None

    def store(self, index: Index, value: Value) -> None:
        self.invalidate()
        self.builder.store(self.memory, self._get_address(index), value)

    def write(self, array: Array, prefix: Index = ()) -> None:
        """Store `array` at the leading coordinates `prefix`."""
        if array.size <= MAX_REGISTER_ELEMENTS:
            elements = array.get_elements()
            for index, element in zip(iterate_indices(array.shape), elements, strict=True):
                self.store((*prefix, *index), element)
            return

        def copy_element(offset: Value, _: list[Value]) -> None:
            index = unflatten_index(offset, array.shape)
            self.store((*prefix, *index), array.get(index))

        self.builder.loop_range(array.size, copy_element)

    def read(self) -> Array:
        """Return the present contents. They cannot be read after the next store."""

        def get_element(index: Index) -> Value:
            if self.contents is not contents:
                raise UnsupportedError("a large array that is read after an update of it")
            return self.load(index)

        contents = replace(create_lazy_array(self.shape, self.dtype, get_element), buffer=self)
        self.contents = contents
        return contents


def copy_to_buffer(builder: Builder, array: Array) -> Buffer:
    buffer = Buffer(builder, array.shape, array.dtype)
    buffer.write(array)
    return buffer


def get_current_buffer(array: Array) -> Buffer | None:
    """Return the buffer whose present contents are exactly `array`, if there is one."""
    return array.buffer if array.buffer and array.buffer.contents is array else None


def update_elements(
    builder: Builder,
    array: Array,
    updates: Sequence[tuple[Index, Value, Value | bool]],
    combine: Callable[[Value, Value], Value] | None = None,
) -> Array:
    """Return `array` with each (index, value, is_valid) written in turn, or combined with it."""
    buffer = get_current_buffer(array)
    if buffer is not None and buffer.block is not builder.block:
        buffer = None
    if buffer is not None or array.size > MAX_REGISTER_ELEMENTS:
        buffer = buffer or copy_to_buffer(builder, array)
        for index, value, is_valid in updates:
            if combine:
                value = combine(buffer.load(index), value)
            if is_valid is not True:
                value = builder.select(is_valid, value, buffer.load(index))
            buffer.store(index, value)
        return buffer.read()

    elements = dict(zip(iterate_indices(array.shape), array.get_elements(), strict=True))
    for index, value, is_valid in updates:
        axes = zip(index, array.shape, strict=True)
        for target in itertools.product(
            *([i] if isinstance(i, int) else range(n) for i, n in axes)
        ):
            is_target = is_valid
            for coordinate, candidate in zip(index, target, strict=True):
                is_target = is_target & compare_equal(coordinate, candidate)
            previous_element = elements[target]
            elements[target] = builder.select(
                is_target, combine(previous_element, value) if combine else value, previous_element
            )
    return create_register_array(array.shape, array.dtype, list(elements.values()))
