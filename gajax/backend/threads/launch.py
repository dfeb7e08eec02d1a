"""Kernels as JAX operations. They run on NVIDIA GPUs, and in the emulator on a CPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.extend.core import Primitive
from jax.interpreters import mlir

from gajax.backend.device_state import merge_seed_axis, split_seed_axis
from gajax.backend.threads import optimize
from gajax.backend.threads.arrays import (
    Array,
    bind_input,
    copy_to_buffer,
    get_current_buffer,
    preload_array,
)
from gajax.backend.threads.emulate import emulate_kernel
from gajax.backend.threads.ir import Allocation, Builder, UnsupportedError, walk_instructions
from gajax.backend.threads.translate import call_function
lazy from gajax.backend.threads import cuda

WARP_SIZE = 32
MAX_LIVE_INSTRUCTIONS = 40_000  # Compile time grows faster than the count.


@dataclass(frozen=True, eq=False)
class _Kernel:
    builder: Builder
    allocations: Sequence[Allocation]  # All allocations that it accesses.
    outputs: Sequence[Allocation]

    @property
    def inputs(self) -> list[Allocation]:
        return [allocation for allocation in self.allocations if allocation.space == "input"]


def launch_kernel(builder: Builder, outputs: Sequence[Allocation]) -> list[jax.Array]:
    """Optimize and run a finished kernel, and return its `outputs` as flat arrays."""
    optimize.eliminate_dead_code(builder, outputs)
    tables = optimize.extract_tables(builder, WARP_SIZE)
    contents = {table.input: _bind_kernel(table.builder, [table.output], {})[0] for table in tables}
    return _bind_kernel(builder, outputs, contents)


def _bind_kernel(
    builder: Builder, outputs: Sequence[Allocation], tables: dict[Allocation, jax.Array]
) -> list[jax.Array]:
    optimize.eliminate_dead_code(builder, outputs)
    instructions = list(walk_instructions(builder.body))
    if len(instructions) > MAX_LIVE_INSTRUCTIONS:
        raise UnsupportedError(f"more than {MAX_LIVE_INSTRUCTIONS:,} operations")
    accessed_allocations = (
        x.attribute for x in instructions if isinstance(x.attribute, Allocation)
    )
    kernel = _Kernel(
        builder, list(dict.fromkeys([*outputs, *tables, *accessed_allocations])), outputs
    )
    inputs = [
        jnp.ravel(tables.get(allocation, allocation.contents)) for allocation in kernel.inputs
    ]
    return _kernel_primitive.bind(*inputs, kernel=kernel)


def map_threads(
    function: Callable[[Any, Any], Any], tasks: Any, uniform_inputs: Any, team_size: int = 1
) -> Any:
    """Compute `function(tasks, uniform_inputs)` in one launch, with a thread for each task.

    The last axis of each array in `tasks`, and of each result, indexes the tasks. `function` is
    traced with a length of 1 there. All threads read `uniform_inputs`. Each run of
    `team_size` consecutive tasks, at most 32, may exchange values by `gather_team`.

    Raises:
        UnsupportedError: While tracing, if the function cannot be a kernel.
    """
    launch = custom_vmap(partial(_launch_tasks, function, team_size))

    @launch.def_vmap
    def launch_batch(batch_size: int, is_batched: Any, tasks: Any, shared_args: Any) -> Any:
        """A batch of tasks is still one launch. A batch of shared arrays is a loop."""

        def add_batch_axis(is_present: bool, x: jax.Array) -> jax.Array:
            return x if is_present else lax.broadcast(x, (batch_size,))

        tasks = jax.tree.map(add_batch_axis, is_batched[0], tasks)
        if any(jax.tree.leaves(is_batched[1])):
            shared_args = jax.tree.map(add_batch_axis, is_batched[1], shared_args)
            results = lax.map(lambda arguments: launch(*arguments), (tasks, shared_args))
        else:
            results = split_seed_axis(launch(merge_seed_axis(tasks), shared_args), batch_size)
        return results, jax.tree.map(lambda _: True, results)

    return launch(tasks, uniform_inputs)


def _launch_tasks(
    function: Callable[[Any, Any], Any], team_size: int, tasks: Any, shared_args: Any
) -> Any:
    task_count = jax.tree.leaves(tasks)[0].shape[-1]
    # Small groups spread few tasks over many multiprocessors, each of which holds 32 groups.
    is_single_warp = team_size > 1 or task_count < 2**14
    builder = Builder(task_count, WARP_SIZE // team_size * team_size * (1 if is_single_warp else 4))

    def bind_task(contents: Any) -> Array:
        shape, task = (*contents.shape[:-1], 1), builder.global_index
        array = bind_input(builder, contents)
        return preload_array(array.create_view(shape, lambda index: (*index[:-1], task)))

    with builder.emit_if(builder.global_index < task_count):
        arguments = jax.tree.map(bind_task, tasks), bind_inputs(builder, shared_args)
        results, structure = jax.tree.flatten(call_function(builder, function, *arguments))
        buffers = [get_current_buffer(x) or copy_to_buffer(builder, x) for x in results]
    allocations = [buffer.memory for buffer in buffers if buffer.memory.size]
    outputs = dict(zip(allocations, launch_kernel(builder, allocations), strict=True))
    return jax.tree.unflatten(
        structure,
        [
            outputs.get(x.memory, jnp.zeros(0, x.dtype)).reshape(*x.shape[:-1], task_count)
            for x in buffers
        ],
    )


def bind_inputs(builder: Builder, arrays: Any) -> Any:
    """Pass a pytree of arrays to the kernel, for all threads to read."""
    return jax.tree.map(lambda x: bind_input(builder, jnp.asarray(x)), arrays)


def _call_cuda(*inputs: jax.Array, kernel: _Kernel) -> list[jax.Array]:
    results = cuda.call_kernel(kernel.builder, kernel.allocations, *inputs)
    return [results[allocation] for allocation in kernel.outputs]


def _call_emulator(*inputs: jax.Array, kernel: _Kernel) -> list[jax.Array]:
    """Run `kernel` in the emulator. Arrays pass as bytes, as the callback may have x64 disabled."""

    def to_bytes(x: jax.Array) -> jax.Array:
        return x.astype(np.uint8) if x.dtype == bool else lax.bitcast_convert_type(x, np.uint8)

    def from_bytes(x: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
        if dtype.itemsize == 1:
            return x.astype(dtype)
        return lax.bitcast_convert_type(x.reshape(-1, dtype.itemsize), dtype)

    def run_emulator(*arrays: Any) -> list[Any]:
        pairs = zip(kernel.inputs, arrays, strict=True)
        contents = {
            allocation: np.asarray(x).ravel().view(allocation.dtype) for allocation, x in pairs
        }
        return [x.view(np.uint8) for x in emulate_kernel(kernel.builder, contents, kernel.outputs)]

    shapes = [jax.ShapeDtypeStruct((x.size * x.dtype.itemsize,), np.uint8) for x in kernel.outputs]
    results = jax.pure_callback(run_emulator, shapes, *map(to_bytes, inputs))
    return [
        from_bytes(x, allocation.dtype)
        for x, allocation in zip(results, kernel.outputs, strict=True)
    ]


_kernel_primitive = Primitive("thread_kernel")
_kernel_primitive.multiple_results = True
_kernel_primitive.def_abstract_eval(
    lambda *_, kernel: [jax.core.ShapedArray((x.size,), x.dtype) for x in kernel.outputs]
)
_kernel_primitive.def_impl(
    lambda *inputs, kernel: jax.jit(lambda *x: _kernel_primitive.bind(*x, kernel=kernel))(*inputs)
)
mlir.register_lowering(_kernel_primitive, mlir.lower_fun(_call_cuda), platform="cuda")
mlir.register_lowering(_kernel_primitive, mlir.lower_fun(_call_emulator), platform="cpu")
