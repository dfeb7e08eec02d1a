"""A stable sort in shared memory, by the threads of one group."""

from collections.abc import Callable
from functools import partial
from itertools import batched

import numpy as np

from gajax.backend.threads.ir import INT32, Allocation, Builder, Value

_RADIX_BITS = 3  # A task holds 2^3 elements in registers, and so does 3 stages between barriers.
_RADIX = 1 << _RADIX_BITS


def _get_address[T: (int, Value)](position: T) -> T:
    """Skip every ninth address, so that strided accesses fall into different memory banks."""
    return position + (position >> _RADIX_BITS)


class SharedSort:
    """A bitonic sorting network for `count` floats, none of which is NaN."""

    def __init__(self, element_count: int, dtype: np.dtype[np.floating]) -> None:
        self.count, self.level_count = (
            element_count,
            max((element_count - 1).bit_length(), _RADIX_BITS),
        )
        allocation_size = _get_address(1 << self.level_count)
        self.keys, self.indices = (
            Allocation("shared", dtype, allocation_size),
            Allocation("shared", INT32, allocation_size),
        )

    def get_key(self, builder: Builder, rank: int | Value) -> Value:
        return builder.load(self.keys, _get_address(builder.to_value(rank)))

    def get_index(self, builder: Builder, rank: int | Value) -> Value:
        return builder.load(self.indices, _get_address(builder.to_value(rank)))

    def sort(self, builder: Builder, load_key: Callable[[Value], Value]) -> None:
        """Sort `load_key(index)` in ascending order, ties by index. It ends with a barrier."""

        def load_unsorted(base: Value, offset: int) -> tuple[Value, Value]:
            index = base + offset
            key = load_key(builder.apply("min", index, self.count - 1))
            return builder.select(index < self.count, key, np.inf), index

        def load_sorted(base: Value, offset: int) -> tuple[Value, Value]:
            address = _get_address(base) + _get_address(offset)
            return builder.load(self.keys, address), builder.load(self.indices, address)

        # Stage (level, bit) compares positions that differ in `bit`, to sort runs of 2^level.
        phases = [[(n, bit) for n in range(1, _RADIX_BITS + 1) for bit in reversed(range(n))]]
        for level in range(_RADIX_BITS + 1, self.level_count + 1):
            bits = range(level - 1, -1, -1)
            phases += [
                [(level, bit) for bit in phase_bits]
                for phase_bits in batched(bits, _RADIX_BITS, strict=False)
            ]
        for stages in phases:
            load = load_unsorted if stages is phases[0] else load_sorted
            task_count = 1 << (self.level_count - _RADIX_BITS)
            builder.distribute_tasks(task_count, partial(self._run_phase, builder, stages, load))
            builder.synchronize()

    def _run_phase(
        self,
        builder: Builder,
        stages: list[tuple[int, int]],
        load: Callable[[Value, int], tuple[Value, Value]],
        task: Value,
    ) -> None:
        stride = 1 << stages[-1][1]
        base = (task & -stride) * _RADIX + (task & (stride - 1))
        elements = {offset: load(base, offset) for offset in range(0, _RADIX * stride, stride)}
        for level, bit in stages:
            for low_offset in (offset for offset in elements if not offset >> bit & 1):
                high_offset = low_offset + (1 << bit)
                (x, x_index), (y, y_index) = elements[low_offset], elements[high_offset]
                is_descending: Value | bool = bool(low_offset >> level & 1)
                if _RADIX * stride <= 1 << level < 1 << self.level_count:
                    is_descending = (base & 1 << level).differs_from(0)
                is_greater = (x > y) | (x.equals(y) & (x_index > y_index))
                swap = partial(builder.select, is_greater ^ is_descending)
                elements[low_offset] = swap(y, x), swap(y_index, x_index)
                elements[high_offset] = swap(x, y), swap(x_index, y_index)
        for offset, (key, index) in elements.items():
            address = _get_address(base) + _get_address(offset)
            builder.store(self.keys, address, key)
            builder.store(self.indices, address, index)
