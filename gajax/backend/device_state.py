"""Batching of several seeds in one call, and arrays that stay on a device between calls."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gajax.backend import programs
from gajax.backend.placement import get_backend_config, get_devices

_MIN_CACHED_SIZE = 1024  # A smaller array costs no more to transfer than to look up.


class _Worker(threading.local):
    # Keyed by id. The host array is stored too, so that its id is not reused.
    transfer_cache: dict[int, tuple[Any, jax.Array]] | None = None


_worker = _Worker()


@contextmanager
def use_device(device: Any) -> Iterator[None]:
    """Set this thread's default `device`, with a cache of the arrays transferred to it."""
    _worker.transfer_cache = {}
    try:
        with jax.default_device(device):
            yield
    finally:
        del _worker.transfer_cache


def to_device(arrays: Any) -> Any:
    """Return `arrays` on this thread's device. A worker transfers each large array only once."""
    if get_backend_config().one_kernel:
        return arrays
    transfer_cache = {} if _worker.transfer_cache is None else _worker.transfer_cache

    def transfer_array(array: Any) -> jax.Array:
        if id(array) not in transfer_cache:
            device_array = jax.device_put(array, get_devices()[0])
            if np.size(array) < _MIN_CACHED_SIZE:
                return device_array
            transfer_cache[id(array)] = array, device_array
        return transfer_cache[id(array)][1]

    with programs.pin_jax_config():
        return jax.tree.map(transfer_array, arrays)


class DeviceState(NamedTuple):
    """A reference to one seed's arrays within a block of seeds on a device."""

    block: Any
    seed_index: int


def stack_seeds(seed_states: Sequence[Any], block_size: int) -> tuple[Any, list[int]]:
    """Return `seed_states` as a block of `block_size` on this thread's device, and each seed's
    index.
    """
    if all(
        type(state) is DeviceState and state.block is seed_states[0].block for state in seed_states
    ):
        return seed_states[0].block, [state.seed_index for state in seed_states]
    indices, is_on_cpu = list(range(len(seed_states))), get_backend_config().one_kernel
    if (
        not is_on_cpu
        and type(seed_states[0]) is not DeviceState
        and all(state is seed_states[0] for state in seed_states)
    ):
        return programs.launch_program(_repeat_arrays, block_size, seed_states[0]), indices
    block = _stack_and_pad(to_host(seed_states), block_size)
    with programs.pin_jax_config():
        return block if is_on_cpu else jax.device_put(block, get_devices()[0]), indices


def _repeat_arrays(repeat_count: int, arrays: Any) -> Any:
    return jax.tree.map(lambda x: jax.lax.broadcast(x, (repeat_count,)), arrays)


def unstack_seeds(block: Any, indices: Sequence[int]) -> list[DeviceState]:
    """Invert `stack_seeds`: return a reference into `block` for each index, with no transfer."""
    return [DeviceState(block, index) for index in indices]


def merge_seed_axis(arrays: Any) -> Any:
    """Reshape each [seeds, ..., lanes] to [..., seeds * lanes], with a seed's lanes adjacent."""
    return jax.tree.map(lambda x: jax.lax.collapse(jnp.moveaxis(x, 0, -2), x.ndim - 2), arrays)


def split_seed_axis(arrays: Any, seed_count: int) -> Any:
    """Invert `merge_seed_axis`: reshape each [..., seeds * lanes] to [seeds, ..., lanes]."""

    def split_array(x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x.reshape(*x.shape[:-1], seed_count, x.shape[-1] // seed_count), -2, 0)

    return jax.tree.map(split_array, arrays)


def fetch_rows(arrays: Any, indices: list[int]) -> Any:
    """Return these rows of each array, on the host. The leading rows in order are not copied."""
    rows = slice(len(indices)) if indices == list(range(len(indices))) else indices
    with programs.pin_jax_config():
        return jax.tree.map(lambda array: array[rows], jax.device_get(arrays))


def to_host(seed_states: Sequence[Any]) -> list[Any]:
    """Return `seed_states`, with each `DeviceState` replaced by its arrays on the host."""
    states_by_block = {}
    for key, block in {
        id(state.block): state.block for state in seed_states if type(state) is DeviceState
    }.items():
        with programs.pin_jax_config():
            arrays, structure = jax.tree.flatten(jax.device_get(block))
        states_by_block[key] = [
            jax.tree.unflatten(structure, seed_arrays) for seed_arrays in zip(*arrays, strict=True)
        ]
    return [
        states_by_block[id(state.block)][state.seed_index] if type(state) is DeviceState else state
        for state in seed_states
    ]


def _stack_and_pad(seed_states: Sequence[Any], block_size: int) -> Any:
    if all(state is seed_states[0] for state in seed_states):
        return jax.tree.map(
            lambda leaf: np.repeat(np.asarray(leaf)[None], block_size, 0), seed_states[0]
        )
    padded_states = [*seed_states, *[seed_states[0]] * (block_size - len(seed_states))]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *padded_states)
