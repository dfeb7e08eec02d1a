"""A batched function as one GPU kernel, which is used only if it reproduces the CPU's results."""

import threading
import warnings
from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from gajax.backend import threads
from gajax.backend.batched import BatchedFunction, Batches, BlockLayout, Packed
from gajax.backend.placement import get_devices, get_kernel_override

EMULATOR = "interpreter"
_COMPARED_GROUPS = 32
_lock = threading.Lock()


class AcceleratedFunction:
    """A `BatchedFunction` with a thread for each group, on `device` or the `EMULATOR`."""

    def __init__(
        self,
        function: Callable[..., Any],
        static: Hashable,
        constants: Mapping[str, Any],
        device: Any,
        capacity: int,
    ) -> None:
        self._is_emulated = device == EMULATOR
        self._device = get_devices()[0] if self._is_emulated else device
        capacity = _COMPARED_GROUPS if self._is_emulated else capacity
        layout = BlockLayout(capacity, capacity, is_threaded=True)
        self._function = BatchedFunction(function, static, layout, constants)
        self._identity = function, static, layout, device, get_kernel_override()

    def __call__(
        self,
        shared_args: Mapping[str, Any],
        batches: Batches,
        before_call: Callable[[], Any] = bool,
    ) -> Packed:
        with jax.default_device(self._device):
            return self._function(shared_args, batches, before_call)

    def lower(self, shared_args: Mapping[str, Any], batches: Batches) -> Any:
        """Lower the same call. The device may be a compile-only description."""
        return self._function.lower(shared_args, batches, self._device)

    def verify_kernel(
        self,
        shared_args: Mapping[str, Any],
        batches: Batches,
        compute_on_host: Callable[[Any], Any],
        get_compared: Callable[[Any], Any],
    ) -> bool:
        """Return whether the kernel may be used. The first such call tests it, and warns if not.

        Args:
            compute_on_host: Returns the unpacked result for the groups at some positions.
            get_compared: Returns the array of a result that must match, with a last axis of groups.
        """
        with _lock:
            test_results = _get_test_results(
                self._identity, *(x.packing for x, _ in batches.values())
            )
            if not test_results:
                failure_reason = self._run_self_test(
                    shared_args, batches, compute_on_host, get_compared
                )
                if failure_reason:
                    message = (
                        f"A GPU kernel is not used, as {failure_reason}. The fits are correct, "
                        "but slower."
                    )
                    warnings.warn(message, RuntimeWarning, stacklevel=1)
                test_results.append(not failure_reason)
        return test_results[0]

    def _run_self_test(
        self,
        shared_args: Mapping[str, Any],
        batches: Batches,
        compute_on_host: Callable[[Any], Any],
        get_compared: Callable[[Any], Any],
    ) -> str | None:
        batches = {name: (x, rows[:_COMPARED_GROUPS]) for name, (x, rows) in batches.items()}
        device = None if self._is_emulated else self._device
        if unsupported_reason := self._function.find_unsupported_reason(
            shared_args, batches, device
        ):
            return unsupported_reason
        try:
            actual = get_compared(self(shared_args, batches).unpack())
        except Exception as error:  # Mosaic's compiler and the driver raise many types.
            return f"it raised {type(error).__name__}: {str(error)[:200]}"
        expected = get_compared(compute_on_host(np.arange(actual.shape[-1])))
        return (
            None
            if threads.are_mostly_close(actual, expected)
            else "its results differ from the CPU's"
        )


@lru_cache(maxsize=64)
def _get_test_results(*identity: Hashable) -> list[bool]:
    return []
