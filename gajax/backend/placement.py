"""Device selection, and the few settings that depend on the device.

Only a large search of many seeds in lockstep runs on an accelerator. Local solves, scoring and
diagnostics are short float64 loops on a few candidates, so they stay on the host's CPU.
"""

import os
from functools import cache
from typing import Any, NamedTuple

import jax

KERNEL_ENV_VAR = "GAJAX_KERNELS"
# The interpreter runs a GPU's programs, its kernel included, on the CPU.
DEVICE_KINDS = ("cpu", "gpu", "tpu", "interpreter")
_GPU_INSTALL_HINT = (
    'A GPU requires its driver, and the extra: pip install ".[cuda]" in a clone of gajax.'
)


class BackendConfig(NamedTuple):
    """The settings that differ between backends. Each is part of a run's identity."""

    block: int  # The maximum number of seeds in one call.
    unroll: int  # Samples in one iteration of the time loop.
    rank_by_sorting: bool
    one_kernel: bool  # Compile an entire program as one function, where XLA can.


# One seed's population fits in a core's L1 cache. On an accelerator each iteration is a kernel
# launch, and 1,024 populations of 240 are about as many threads as an H100 holds.
CPU = BackendConfig(block=1, unroll=2, rank_by_sorting=False, one_kernel=True)
ACCELERATOR = BackendConfig(block=1024, unroll=8, rank_by_sorting=True, one_kernel=False)


def get_kernel_override() -> bool | None:
    """Return whether GAJAX_KERNELS turns CPU and GPU kernels on or off, or None if it is unset."""
    setting = os.environ.get(KERNEL_ENV_VAR) or None
    if setting not in ("on", "off", None):
        raise ValueError(f"{KERNEL_ENV_VAR} must be on, off or unset, not {setting!r}.")
    return None if setting is None else setting == "on"


def get_devices(requested_device: Any = None) -> list[Any]:
    """Return the devices for a fit's `device` option. None means the default device or the CPU."""
    if _get_jax_pid() != os.getpid():
        raise RuntimeError(
            "This process was forked after a fit, and JAX would hang in it. Start workers with "
            "multiprocessing.get_context('spawn')."
        )
    default = jax.default_device.value
    if requested_device is None:
        if default is None:
            return get_host_devices()
        return jax.local_devices(backend=default) if isinstance(default, str) else [default]
    if isinstance(requested_device, jax.Device):
        return [requested_device]
    if not isinstance(requested_device, str) or requested_device not in DEVICE_KINDS:
        raise ValueError(
            f"device must be {', '.join(DEVICE_KINDS)} or a jax.Device, not {requested_device!r}."
        )
    available_devices = _find_devices(
        "cpu" if requested_device == "interpreter" else requested_device
    )
    if not available_devices:
        raise ValueError(
            f"The fit requires a {requested_device.upper()}, but JAX finds none. Pass "
            f'device="{get_devices()[0].platform}". {_GPU_INSTALL_HINT}'
        )
    return [default] if default in available_devices else available_devices


def get_host_devices() -> list[Any]:
    """Return the CPU devices, or JAX's default devices if JAX_PLATFORMS excludes the CPU."""
    return _find_devices("cpu") or jax.local_devices()


def get_available_accelerators() -> list[Any]:
    """Return the accelerators that a search may select if it is on the CPU only by default."""
    is_automatic = get_devices()[0].platform == "cpu" and jax.default_device.value is None
    return (
        _find_devices(jax.default_backend())
        if is_automatic and jax.default_backend() != "cpu"
        else []
    )


def get_backend_config(device: Any = None) -> BackendConfig:
    """Return the `BackendConfig` for `device`, by default the current device."""
    return CPU if (device or get_devices()[0]).platform == "cpu" else ACCELERATOR


def get_core_count() -> int:
    """Return the number of cores that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def get_worker_devices(available_devices: list[Any] | None = None) -> list[Any]:
    """Return one device for each worker thread.

    An accelerator has two threads, so that one keeps it busy while the other stores its results.
    """
    available_devices = available_devices or get_devices()
    worker_count = (
        max(get_core_count(), len(available_devices))
        if available_devices[0].platform == "cpu"
        else 2 * len(available_devices)
    )
    return [available_devices[i % len(available_devices)] for i in range(worker_count)]


def _find_devices(platform: str) -> list[Any]:
    """Return `platform`'s devices of one model, so that results are bitwise equal on all."""
    try:
        available_devices = jax.local_devices(backend=platform)
    except RuntimeError:
        return []
    return [
        device
        for device in available_devices
        if device.device_kind == available_devices[0].device_kind
    ]


@cache
def _get_jax_pid() -> int:
    """Initialize JAX once and return that process's ID. JAX's threads do not survive a fork."""
    try:
        jax.local_devices()
    except (AssertionError, RuntimeError) as error:  # With no GPU, JAX fails an assertion.
        if not (platforms := jax.config.values["jax_platforms"]):
            raise
        raise ValueError(
            f"JAX_PLATFORMS={platforms} requests a device that JAX cannot find. Unset it to run on "
            f"the CPU. {_GPU_INSTALL_HINT} {error}".strip()
        ) from error
    return os.getpid()
