"""Selection of a search's device and of the number of seeds in a call, from a cost model."""

import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from gajax import backend
from gajax.backend import cpu_kernel, threads
from gajax.backend.placement import get_available_accelerators, get_core_count, get_kernel_override
from gajax.objective import FitProblem, Problem
from gajax.search import Placement

CPU_KERNEL, PLAIN_XLA, GPU_KERNEL, SCAN = "one kernel", "plain XLA", "Pallas kernel", "lax.scan"
LOSS_KERNEL, FAILED_CHECK = f"{GPU_KERNEL} for the losses", f"{SCAN}, as it failed its check"

# The cost model. The first three rates and the launch time derive from version 0.2.0's timings on
# an H100 with Xeon cores. The thread rate, the setup times and _STIFF_STEPS are estimates. An
# operation is one that `count_operations` counts, for one candidate in float32. In float64 it costs
# twice as much.
_CORE_RATE, _KERNEL_RATE, _SCAN_RATE = 2e10, 1.1e13, 2e12  # Operations a second.
_THREAD_RATE = 1e9  # Operations a second of one GPU thread, which bounds the latency.
_LAUNCH_SECONDS = 3e-6
_KERNEL_SETUP_SECONDS, _SCAN_SETUP_SECONDS = 2.0, 10.0  # In addition to a CPU's compilation.
_STEP_OPERATIONS = 600  # The cost of a step for each candidate, excluding its loss.
_LARGE_MODEL_OPERATIONS = 1000  # Operations for each sample.
_STIFF_STEPS = 50  # The stiff method's cost for a sample, in multiples of its program's size.
_CALL_SECONDS = 0.3  # A call on an accelerator cannot be interrupted.

_PRIME_BATCH_SIZE = 7919  # A prime, so that only a batched array's size is a multiple of it.
_ZERO_COST_PRIMITIVES = frozenset(["broadcast_in_dim", "reshape", "slice", "squeeze", "unstack"])


class Workload(NamedTuple):
    """The amount of computation for each seed of a search."""

    step_evaluations: float  # The cost of a step, in evaluations of the loss.
    steps: float
    seconds: float | None = None  # A budget for all seeds together.
    launch_count: int = 20  # In a step on an accelerator, besides those of a time loop.
    has_kernel: Callable[[Any], bool] = lambda device: False  # Whether that loop is one launch.
    sequential_evaluations: float = 1  # How many of those evaluations must follow one another.
    dtype: Any = np.float64
    kernel_count: int = 1  # How many kernels of the GA's size must be compiled for it.


def place_single_seeds(problem: Problem, devices: list[Any] | None = None) -> Placement:
    """Return a placement with one seed per thread, on `devices` or else the requested ones."""
    devices = devices or backend.get_devices(problem.device)
    is_kernel = backend.get_backend_config(devices[0]).one_kernel and cpu_kernel.is_enabled()
    # Every text equation is fusible into a kernel, so only user code needs tracing.
    if is_kernel and any(callable(x) or hasattr(x, "bind") for x in problem.options.values()):
        is_fusible = lambda: cpu_kernel.is_fusible(_trace_losses(problem, 8))  # noqa: E731
        is_kernel = get_cached(is_fusible, (CPU_KERNEL, problem.objective), problem.data)
    path = CPU_KERNEL if is_kernel else PLAIN_XLA
    return Placement(backend.get_worker_devices(devices), 1, path, devices[0].platform)


def select_devices(problem: Problem, seed_count: int, workload: Workload) -> list[Any]:
    """Return the requested devices, or else the accelerators if they are estimated to be faster."""
    default_devices = backend.get_devices(problem.device)
    if problem.device is not None or not (accelerators := get_available_accelerators()):
        return default_devices
    row_count, seeds_per_core = (
        count_samples(problem),
        seed_count / min(seed_count, get_core_count()),
    )

    def estimate_host_cost(operations: float) -> tuple[float, float]:
        """Return the seconds of a step on the cores, and the number of steps."""
        step = seeds_per_core * _count_step_operations(workload, row_count, operations) / _CORE_RATE
        return step, min(workload.steps, (workload.seconds or math.inf) / step)

    if (
        row_count > 1
        and math.prod(estimate_host_cost(_LARGE_MODEL_OPERATIONS)) < _KERNEL_SETUP_SECONDS
    ):
        return default_devices  # Counting the operations would take longer than it could save.
    host_seconds, step_count = estimate_host_cost(count_operations(problem))
    if host_seconds * step_count < _KERNEL_SETUP_SECONDS:
        return default_devices
    is_kernel, seeds_per_device = (
        workload.has_kernel(accelerators[0]),
        -(-seed_count // len(accelerators)),
    )
    block_count = -(-seeds_per_device // backend.placement.ACCELERATOR.block)
    device_seconds = block_count * estimate_step_seconds(
        problem, workload, seeds_per_device / block_count, is_kernel
    )
    setup_seconds = (
        workload.kernel_count * _KERNEL_SETUP_SECONDS if is_kernel else _SCAN_SETUP_SECONDS
    )
    return (
        accelerators
        if (host_seconds - device_seconds) * step_count > setup_seconds
        else default_devices
    )


def _count_step_operations(workload: Workload, samples: int, operations: float) -> float:
    """Return the number of float32 operations in one step of one seed."""
    return workload.step_evaluations * (
        samples * operations * np.dtype(workload.dtype).itemsize / 4 + _STEP_OPERATIONS
    )


def estimate_step_seconds(
    problem: Problem, workload: Workload, seeds: float, is_kernel: bool
) -> float:
    """Estimate a block's step time on an accelerator. A scan iteration is three launches."""
    samples, operations = count_samples(problem), count_operations(problem)
    iterations = (
        0
        if is_kernel
        else workload.sequential_evaluations * samples / backend.placement.ACCELERATOR.unroll
    )
    latency = workload.sequential_evaluations * samples * operations / _THREAD_RATE
    rate = _KERNEL_RATE if is_kernel else _SCAN_RATE
    compute_seconds = seeds * _count_step_operations(workload, samples, operations) / rate
    return (workload.launch_count + 3 * iterations) * _LAUNCH_SECONDS + max(
        latency, compute_seconds
    )


def choose_stride(step_seconds: float, max_steps: int) -> int:
    """Return the steps in one call on an accelerator: a power of two, or `max_steps`."""
    return min(1 << int(math.log2(max(_CALL_SECONDS / step_seconds, 1))), max_steps)


def choose_block_size(seed_count: int, devices: Sequence[Any], max_size: int) -> int:
    """Return the smallest size up to `max_size` that gives each device equally many blocks."""
    seeds_per_device = -(-seed_count // len(devices))
    return -(-seeds_per_device // -(-seeds_per_device // max(max_size, 1)))


def uses_blocks(problem: Problem, devices: Sequence[Any]) -> bool:
    """Return whether a search runs block programs, on an accelerator or in the emulator."""
    return problem.device == "interpreter" or backend.get_backend_config(devices[0]).block > 1


def get_kernel_device(problem: Problem, devices: Sequence[Any]) -> Any | None:
    """Return the device that kernels must support, or None for the emulator."""
    return None if problem.device == "interpreter" else devices[0]


def place_blocks(
    problem: Problem, devices: list[Any], block: int, path: str, stride: int = 1
) -> Placement:
    """Return the placement of a search for which `uses_blocks` holds."""
    if problem.device == "interpreter":  # It is too slow for calls of many steps.
        return Placement(devices[:1], block, path, "interpreter")
    return Placement(backend.get_worker_devices(devices), block, path, devices[0].platform, stride)


def verify_kernel(
    find_mismatch: Callable[[], str | None], program: Hashable, placement: Placement, arrays: Any
) -> bool:
    """Return whether `find_mismatch` finds no difference from the CPU. Warn if it finds one."""

    def run_comparison() -> str | None:
        try:
            return find_mismatch()
        except Exception as error:  # Mosaic's compiler and the driver raise many types.
            return f"it raised {type(error).__name__}: {str(error)[:200]}"

    with jax.default_device(placement.devices[0]):
        mismatch = get_cached(
            run_comparison, (program, placement.block, placement.devices[0]), arrays
        )
    if mismatch:
        message = f"The GPU kernel is not used, as {mismatch}. The fit is right, but slower."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return not mismatch


def find_loss_kernel_obstacle(objective: Any, values: Any, data: Any, device: Any) -> str | None:
    """Return why `objective.losses` cannot be a kernel on `device` (None: the emulator), if so."""
    launch = partial(threads.map_threads, objective.compute_losses)
    find_obstacle = partial(threads.find_unsupported_reason, device, launch, values, data)
    return get_cached(find_obstacle, (objective, device, get_kernel_override()), (values, data))


def count_samples(problem: Problem) -> int:
    """Return the number of time-loop iterations in one loss evaluation."""
    return int(problem.data.row_ranges[:, 1].sum()) if isinstance(problem, FitProblem) else 1


def count_operations(problem: Problem) -> int:
    """Estimate the operations per candidate and sample. Only an integrator's loop is multiplied."""

    def count_jaxpr_operations(jaxpr: Any) -> int:
        operation_count = 0
        for equation in jaxpr.eqns:
            subjaxprs = list(jaxprs_in_params(equation.params))
            operation_count += sum(map(count_jaxpr_operations, subjaxprs))
            if not subjaxprs and equation.primitive.name not in _ZERO_COST_PRIMITIVES:
                operation_count += sum(
                    result.aval.size // _PRIME_BATCH_SIZE for result in equation.outvars
                )
        return operation_count

    def count_traced_operations() -> int:
        return max(count_jaxpr_operations(_trace_losses(problem, _PRIME_BATCH_SIZE)), 1)

    operations = get_cached(count_traced_operations, problem.objective, problem.data)
    if isinstance(problem, FitProblem) and problem.integrator:
        is_adaptive = problem.integrator.is_adaptive
        return operations * (_STIFF_STEPS if is_adaptive else problem.setup.steps or 1)
    return operations


def get_cached[T](compute: Callable[[], T], cache_key: Hashable, arrays: Any) -> T:
    """Return `compute()`, cached by `cache_key` and the shapes and dtypes of `arrays`.

    Tracing takes longer than a small fit.
    """
    leaves, structure = jax.tree.flatten(arrays)
    cache_entry = _get_cache_entry(
        cache_key, structure, *((leaf.shape, leaf.dtype) for leaf in leaves)
    )
    if not cache_entry:
        with backend.pin_jax_config():
            cache_entry.append(compute())
    return cache_entry[0]


@lru_cache(maxsize=64)
def _get_cache_entry(*cache_key: Hashable) -> list[Any]:
    return []


def _trace_losses(problem: Problem, batch_size: int) -> Any:
    values = jax.ShapeDtypeStruct((len(problem.space), batch_size), np.float64)
    with backend.pin_jax_config():
        return jax.make_jaxpr(problem.objective.compute_losses)(values, problem.data).jaxpr
