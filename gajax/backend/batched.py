"""Calling a JAX function, whose arrays have a last axis of groups, on any number of groups.

The host stores each group as one row of float64, so selecting the unfinished groups is one copy.
A program transposes a block of rows to put the group axis last. All its blocks have one size, so a
group's result does not depend on its position or on the other groups.
"""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from gajax.backend import programs, threads
from gajax.backend.placement import get_devices

_ALIGNMENT = 64  # In bytes. JAX reads an array that is aligned so without copying it.
_MIN_ALIGNED_SIZE = 8192


class Packing(NamedTuple):
    """The layout of one group's slice of a pytree in a row."""

    structure: Any
    leaves: tuple[tuple[tuple[int, ...], str], ...]  # Each leaf's shape and dtype.

    @property
    def persistent_cache_key(self) -> Any:
        """The key in the kernel cache."""
        return str(self.structure), self.leaves


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A pytree with a last axis of groups, stored as float[groups, width]."""

    rows: Any
    packing: Packing = field(metadata={"static": True})

    def get_views(self) -> Any:
        """Return the pytree with float64 leaves. In NumPy they are writable views of `rows`."""
        return self._split_columns(lambda leaf, dtype: leaf)

    def unpack(self) -> Any:
        """Return the pytree with each leaf in its original dtype."""
        return self._split_columns(lambda leaf, dtype: leaf.astype(dtype))

    def _split_columns(self, convert: Callable[[Any, str], Any]) -> Any:
        columns, batch_size, start, leaves = self.rows.T, len(self.rows), 0, []
        for shape, dtype in self.packing.leaves:
            end_column = start + math.prod(shape)
            leaves.append(convert(columns[start:end_column].reshape(*shape, batch_size), dtype))
            start = end_column
        return self.packing.structure.unflatten(leaves)


def pack_groups(tree: Any, group_count: int, xp: Any = np) -> Packed:
    """Invert `Packed.unpack`. A scalar leaf, or a last axis of 1, is broadcast to all groups."""
    leaves, structure = jax.tree_util.tree_flatten(tree)
    leaves = [xp.asarray(leaf) for leaf in leaves]
    packing = Packing(structure, tuple((leaf.shape[:-1], leaf.dtype.str) for leaf in leaves))
    leaf_sizes = [math.prod(shape) for shape, _ in packing.leaves]
    if xp is jnp:
        columns = [
            jnp.broadcast_to(leaf, (*leaf.shape[:-1], group_count)).reshape(leaf_size, group_count)
            for leaf, leaf_size in zip(leaves, leaf_sizes, strict=True)
        ]
        return Packed(jnp.concatenate(columns, dtype=np.float64).T, packing)
    rows, start = np.empty((group_count, sum(leaf_sizes))), 0
    for leaf, leaf_size in zip(leaves, leaf_sizes, strict=True):
        if leaf_size:
            rows[:, start : start + leaf_size] = leaf.reshape(leaf_size, -1).T
        start += leaf_size
    return Packed(rows, packing)


def select_groups(tree: Any, indices: Any) -> Any:
    """Index the last axis of each leaf. Leaves that all groups share are kept as they are."""
    return jax.tree_util.tree_map(
        lambda leaf: leaf if np.shape(leaf)[-1:] in ((), (1,)) else leaf.take(indices, -1), tree
    )


def assign_groups(tree: Any, indices: Any, subset: Any) -> None:
    """Write each leaf of `subset` into `tree`, in place, at `indices` of the last axis."""
    for leaf, values in zip(jax.tree.leaves(tree), jax.tree.leaves(subset), strict=True):
        leaf[..., indices] = values


class BlockLayout(NamedTuple):
    """How groups are divided among calls."""

    block_size: int  # The groups that are computed side by side.
    capacity: int  # The maximum number of groups in a call: a multiple of `block_size`.
    is_threaded: bool = False  # Whether a call is one GPU kernel, with a thread for each group.


class _Program(NamedTuple):
    function: Callable[..., Any]
    static: Hashable
    layout: BlockLayout


# Each maps a keyword to a `Packed` and the indices of the rows to use.
type Batches = Mapping[str, tuple[Packed, Any]]


class BatchedFunction:
    """`function(static, **constants, **shared, **batches)`, compiled for one `BlockLayout`.

    `constants` are transferred once. `shared` may change between calls, but not in shape.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        static: Hashable,
        layout: BlockLayout,
        constants: Mapping[str, Any],
    ) -> None:
        self._program, self._constants = _Program(function, static, layout), dict(constants)
        self._bound_calls: dict[Hashable, Callable[[Any], Packed]] = {}

    def __call__(
        self,
        shared_args: Mapping[str, Any],
        batches: Batches,
        before_call: Callable[[], Any] = bool,
    ) -> Packed:
        """Return a row for each selected group. `before_call` may raise, to cancel the work."""
        capacity, batch_size = self._program.layout.capacity, len(next(iter(batches.values()))[1])
        key, call_results = (
            (get_devices()[0], *(packed_batch.packing for packed_batch, _ in batches.values())),
            [],
        )
        with programs.pin_jax_config():
            for start in range(0, batch_size, capacity):
                before_call()
                arguments = self._gather_arguments(shared_args, batches, start)
                if (call := self._bound_calls.get(key)) is None:
                    call = programs.bind_program(
                        _map_blocks, self._program, self._constants, arguments
                    )
                    self._bound_calls[key] = call
                result = call(arguments)
                call_results.append(result.rows[: batch_size - start])
        return Packed(
            call_results[0] if len(call_results) == 1 else np.concatenate(call_results),
            result.packing,
        )

    def compile_ahead(self, shared_args: Mapping[str, Any], batches: Batches) -> None:
        """Start compiling the same call on another core."""
        arguments = self._gather_arguments(shared_args, batches, 0)
        programs.compile_ahead(_map_blocks, self._program, self._constants, arguments)

    def lower(self, shared_args: Mapping[str, Any], batches: Batches, device: Any) -> Any:
        """Lower the same call for `device`, which may be a compile-only description."""
        arguments = self._constants, self._gather_arguments(shared_args, batches, 0)
        return programs.lower_for_device(_map_blocks, self._program, device, *arguments)

    def find_unsupported_reason(
        self, shared_args: Mapping[str, Any], batches: Batches, device: Any
    ) -> str | None:
        """Return why a threaded call cannot run on `device` (None: the emulator), if it cannot."""
        arguments = self._constants, self._gather_arguments(shared_args, batches, 0)
        with programs.pin_jax_config():
            launch = partial(_map_blocks, self._program)
            return threads.find_unsupported_reason(device, launch, *arguments)

    def _gather_arguments(
        self, shared_args: Mapping[str, Any], batches: Batches, start: int
    ) -> Any:
        block_size, capacity, _ = self._program.layout
        arrays = {}
        for name, (packed_batch, indices) in batches.items():
            indices, rows = (
                indices[start : start + capacity],
                _allocate_rows(capacity, packed_batch.rows),
            )
            index_count, block_count = len(indices), -(-len(indices) // block_size)
            packed_batch.rows.take(indices, 0, rows[:index_count], "clip")
            rows[index_count : block_count * block_size] = rows[index_count - 1]
            arrays[name] = Packed(rows, packed_batch.packing)
        return dict(shared_args), arrays, np.int32(block_count)


def _allocate_rows(row_count: int, example: Any) -> Any:
    element_count = row_count * example.shape[1]
    if element_count < _MIN_ALIGNED_SIZE:
        return np.zeros((row_count, example.shape[1]))
    buffer = np.empty(element_count + _ALIGNMENT // 8)
    offset = -buffer.ctypes.data % _ALIGNMENT // 8
    return buffer[offset : offset + element_count].reshape(row_count, -1)


def _map_blocks(program: _Program, constants: dict[str, Any], arguments: Any) -> Packed:
    """Apply the program to the first `block_count` blocks. The other rows are undefined."""
    function, static, (block_size, capacity, is_threaded) = program
    shared_args, batches, block_count = arguments
    packings = []

    def compute_block(rows: dict[str, jax.Array], shared_args: dict[str, Any]) -> jax.Array:
        groups = {name: Packed(x, batches[name].packing).unpack() for name, x in rows.items()}
        row_count = len(next(iter(rows.values())))
        result = pack_groups(function(static, **shared_args, **groups), row_count, jnp)
        packings.append(result.packing)
        return result.rows

    rows, shared_args = (
        {name: packed_batch.rows for name, packed_batch in batches.items()},
        constants | shared_args,
    )
    if is_threaded:

        def compute_thread(columns: dict[str, jax.Array], shared_args: dict[str, Any]) -> jax.Array:
            return compute_block({name: x.T for name, x in columns.items()}, shared_args).T

        columns = {name: x.T for name, x in rows.items()}
        return Packed(threads.map_threads(compute_thread, columns, shared_args).T, packings[0])
    if capacity == block_size:
        return Packed(compute_block(rows, shared_args), packings[0])

    def slice_block(index: Any) -> dict[str, jax.Array]:
        start = index * np.uint32(block_size)
        return {name: lax.dynamic_slice_in_dim(x, start, block_size) for name, x in rows.items()}

    def store_block(index: jax.Array, results: jax.Array) -> jax.Array:
        (block,) = jaxpr_as_fun(block_jaxpr)(*jax.tree.leaves((slice_block(index), shared_args)))
        return lax.dynamic_update_slice_in_dim(results, block, index * np.uint32(block_size), 0)

    # It is traced once and inlined. A nested jit would keep `sink_views` out of its loops.
    block_jaxpr = jax.make_jaxpr(compute_block)(slice_block(np.uint32(0)), shared_args)
    results = jnp.zeros((capacity, block_jaxpr.out_avals[0].shape[1]))
    results = lax.fori_loop(np.uint32(0), block_count.astype(np.uint32), store_block, results)
    return Packed(results, packings[0])
