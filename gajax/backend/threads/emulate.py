"""A NumPy interpreter that runs all threads of a kernel in lockstep, with a mask of active ones.

Unlike a GPU, it raises an error on an access out of bounds or a data race in shared memory.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gajax.backend.threads.ir import Allocation, Block, Builder, Value
from gajax.backend.threads.operations import get_function

_NO_THREAD, _SEVERAL_THREADS = -1, -2
_UNINITIALIZED = 99  # Not 0, which would hide a read of memory that nothing has written.

type _Mask = NDArray[np.bool_]


def emulate_kernel(
    builder: Builder, inputs: Mapping[Allocation, NDArray[Any]], outputs: Sequence[Allocation]
) -> list[NDArray[Any]]:
    """Run a kernel on flat `inputs`, and return the contents of `outputs`."""
    emulator = _Emulator(builder, inputs)
    with np.errstate(all="ignore"):
        emulator.run_block(builder.body, np.ones(len(emulator.threads), bool))
    return list(map(emulator.get_contents, outputs))


class _Values(dict[Value, Any]):
    """Each value as an array over the threads, or as a NumPy scalar if it is the same in all."""

    def __missing__(self, constant: Value) -> Any:
        self[constant] = constant.attribute
        return constant.attribute


class _Emulator:
    def __init__(self, builder: Builder, inputs: Mapping[Allocation, NDArray[Any]]) -> None:
        self.builder, self.contents = builder, dict(inputs)
        self.threads = np.arange(builder.group_count * builder.threads_per_block, dtype=np.int32)
        self.groups, local_indices = np.divmod(self.threads, np.int32(builder.threads_per_block))
        self.values = _Values()
        self.indices = {"group_index": self.groups, "thread_index": local_indices}
        # For each shared address, the thread that read it, and that wrote it, since the barrier.
        self.accesses: dict[Allocation, NDArray[np.int32]] = {}

    def get_contents(self, allocation: Allocation) -> NDArray[Any]:
        if allocation not in self.contents:
            copies = self.builder.group_count if allocation.space == "shared" else 1
            self.contents[allocation] = np.full(
                copies * allocation.size, _UNINITIALIZED, allocation.dtype
            )
            if allocation.space == "shared":
                self.accesses[allocation] = np.full(
                    (2, copies * allocation.size), _NO_THREAD, np.int32
                )
        return self.contents[allocation]

    def run_block(self, block: Block, mask: _Mask) -> list[Any]:
        values = self.values
        for instruction in block.instructions:
            operation, operands = instruction.operation, [values[x] for x in instruction.operands]
            if operation in self.indices:
                values[instruction] = self.indices[operation]
            elif method := _METHODS.get(operation):
                values[instruction] = method(self, instruction.attribute, mask, *operands)
            else:
                values[instruction] = get_function(operation, instruction.dtype)(*operands)
        return [values[x] for x in block.results]

    def _get_addresses(
        self, allocation: Allocation, index: Any, mask: _Mask, is_write: bool
    ) -> Any:
        """Return the addresses that the active threads access."""
        addresses = np.broadcast_to(index, mask.shape)[mask]
        if addresses.min() < 0 or addresses.max() >= allocation.size:
            raise IndexError(
                f"A kernel accessed {allocation.space} memory out of bounds: addresses "
                f"{addresses.min()} to {addresses.max()}, size {allocation.size}."
            )
        if allocation.space != "shared":
            return addresses
        addresses = addresses + self.groups[mask] * allocation.size
        threads, (readers, writers) = self.threads[mask], self.accesses[allocation]
        access_log = writers if is_write else readers
        is_exclusive = (access_log[addresses] == _NO_THREAD) | (access_log[addresses] == threads)
        access_log[addresses] = threads
        access_log[addresses[~is_exclusive | (access_log[addresses] != threads)]] = _SEVERAL_THREADS
        previous_accesses = (
            self.accesses[allocation][:, addresses] if is_write else writers[addresses]
        )
        if ((previous_accesses != _NO_THREAD) & (previous_accesses != threads)).any():
            raise RuntimeError("Two threads race for shared memory, with no barrier between them.")
        return addresses

    def load(self, allocation: Allocation, mask: _Mask, index: Any) -> Any:
        contents = self.get_contents(allocation)
        if allocation.space == "input" and not np.ndim(index) and index >= 0:
            return contents[index]
        result = np.zeros(mask.shape, allocation.dtype)
        result[mask] = contents[self._get_addresses(allocation, index, mask, is_write=False)]
        return result

    def look_up(self, attribute: tuple[Allocation, int], mask: _Mask, row: Any) -> Any:
        allocation, column = attribute
        return self.load(allocation, mask, row * allocation.row_length + column)

    def store(self, allocation: Allocation, mask: _Mask, index: Any, value: Any) -> None:
        contents = self.get_contents(allocation)
        addresses = self._get_addresses(allocation, index, mask, is_write=True)
        contents[addresses] = np.broadcast_to(value, mask.shape)[mask]

    def set_flag(self, allocation: Allocation, mask: _Mask, index: Any) -> None:
        addresses = self.groups[mask] * allocation.size + index
        self.get_contents(allocation)[addresses] |= 1
        self.accesses[allocation][1, addresses] = _SEVERAL_THREADS

    def shuffle(self, team_size: int, mask: _Mask, value: Any, source: Any, _: Any) -> Any:
        by_team = mask.reshape(-1, team_size)
        if (by_team != by_team[:, :1]).any():
            raise RuntimeError("Only some threads of a team reached a shuffle.")
        return np.broadcast_to(value, mask.shape)[
            self.groups * self.builder.threads_per_block + source
        ]

    def synchronize(self, _: None, mask: _Mask) -> None:
        by_group = mask.reshape(self.builder.group_count, -1)
        if (by_group != by_group[:, :1]).any():
            raise RuntimeError("Only some threads of a group reached a barrier.")
        for accesses in self.accesses.values():
            accesses.reshape(2, len(by_group), -1)[:, by_group[:, 0]] = _NO_THREAD

    def run_branch(self, region: Any, mask: _Mask, condition: Any) -> None:
        masks = mask & condition, mask & ~condition
        results = [
            self.run_block(block, active_mask)
            for block, active_mask in zip(region.blocks, masks, strict=True)
            if active_mask.any()
        ]
        if len(results) == 2:
            results[0] = [np.where(condition, *pair) for pair in zip(*results, strict=True)]
        self.values.update(zip(region.variables, results[0], strict=True))

    def run_loop(self, region: Any, mask: _Mask, *initial_carry: Any) -> None:
        carry, active_mask = list(initial_carry), mask
        while True:
            self.values.update(zip(region.variables, carry, strict=True))
            active_mask = active_mask & self.run_block(region.blocks[0], active_mask)[0]
            if not active_mask.any():
                return
            results = self.run_block(region.blocks[1], active_mask)
            if (active_mask != mask).any():
                results = [
                    np.where(active_mask, *pair) for pair in zip(results, carry, strict=True)
                ]
            carry = results


_METHODS: dict[str, Any] = {
    "barrier": _Emulator.synchronize,
    "if": _Emulator.run_branch,
    "load": _Emulator.load,
    "lookup": _Emulator.look_up,
    "set_flag": _Emulator.set_flag,
    "shuffle": _Emulator.shuffle,
    "store": _Emulator.store,
    "while": _Emulator.run_loop,
}
