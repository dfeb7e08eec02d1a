"""Checks of whether a kernel is usable: device support before compilation, and results after."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from gajax.backend.placement import KERNEL_ENV_VAR, get_kernel_override
from gajax.backend.threads.ir import UnsupportedError

MIN_COMPUTE_CAPABILITY = (8, 0)


def find_unsupported_reason(
    device: Any | None, function: Callable[..., Any], *arguments: Any
) -> str | None:
    """Return why `function`, which launches kernels, cannot run on `device`, or None if it can.

    A `device` of None is the emulator. Compiling for an unsupported architecture aborts the
    process, so this must be called first.
    """
    if get_kernel_override() is False:
        return f"{KERNEL_ENV_VAR} is off"
    if device is not None:
        capability = str(getattr(device, "compute_capability", ""))  # On AMD, such as gfx942.
        if device.platform != "gpu" or not capability.replace(".", "").isdigit():
            return "the device is not NVIDIA's"
        if tuple(map(int, capability.split("."))) < MIN_COMPUTE_CAPABILITY:
            return f"the GPU's compute capability is {capability}"
    try:
        jax.eval_shape(function, *arguments)
    except UnsupportedError as error:
        return f"the model has {error}"
    except Exception as error:  # A later JAX may change a primitive. The XLA path still runs.
        return f"its translation raised {type(error).__name__}: {str(error)[:200]}"
    return None


def are_mostly_close(actual: NDArray[Any], expected: NDArray[Any]) -> bool:
    """Return whether at least 75% of two paths' finite results differ only by rounding.

    The rest may differ: an unstable candidate amplifies rounding, and a discontinuity flips on it.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        is_close = np.isclose(actual, expected, rtol=np.finfo(expected.dtype).eps ** 0.4, atol=0)
    is_compared = np.isfinite(actual) | np.isfinite(expected)
    return bool(is_close[is_compared].sum() >= 0.75 * is_compared.sum())
