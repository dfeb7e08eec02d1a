"""Programs of many small operations, run on one core for each caller.

XLA splits such a program among its client's threads, which is slower when every core already runs
other seeds. A single client with one thread would serialize all callers. So each concurrent caller
gets a copy of the program, on a separate one-thread client.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable

from gajax.backend import cpu_kernel

_busy_clients: set[int] = set()
_lock = threading.Lock()


@contextmanager
def _reserve_client() -> Iterator[int]:
    with _lock:
        index = min(set(range(len(_busy_clients) + 1)) - _busy_clients)
        _busy_clients.add(index)
    try:
        yield index
    finally:
        _busy_clients.remove(index)


class SerialProgram:
    """Compiles `jax.jit(function).trace(*arrays)`. A call returns NumPy arrays."""

    def __init__(self, traced_function: Any) -> None:
        with cpu_kernel.use_single_thread(), cpu_kernel.bypass_disk_cache():
            self.compiled = traced_function.lower().compile()
        self._copies = {0: self.compiled}

    def __call__(self, *arrays: Any) -> Any:
        with _reserve_client() as index:
            if index not in self._copies:
                self._copies[index] = self._copy_program(index)
            return jax.tree.map(np.asarray, self._copies[index](*arrays))

    def _copy_program(self, client_index: int) -> Any:
        # A program that calls Python cannot be copied.
        with suppress(Exception):
            serialized_executable = serialize_executable.serialize(self.compiled)
            return cpu_kernel.load_on_client(serialized_executable, client_index)
        return self.compiled
