"""Compilation and execution of JAX programs, with fixed JAX settings and an LRU cache."""

import hashlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import (
    AbstractContextManager,
    ExitStack,
    contextmanager,
    nullcontext,
    suppress,
)
from functools import partial
from itertools import batched, chain
from operator import attrgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from gajax.backend import cpu_kernel, kernel_cache, tracing
from gajax.backend.compile_clock import COMPILE_CLOCK
from gajax.backend.placement import (
    get_backend_config,
    get_core_count,
    get_devices,
    get_kernel_override,
)
from gajax.backend.serial_program import SerialProgram

MAX_PROGRAMS = 64
_MAX_MAP_THREADS, _MIN_ITEMS_PER_THREAD = 8, 4


# For each JAX setting: its name, its context manager, and the accepted values. The first value is
# the one that is set.
_SETTINGS: tuple[tuple[str, Any, tuple[Any, ...]], ...] = (
    ("jax_enable_x64", jax.enable_x64, (True,)),
    ("jax_threefry_partitionable", jax.threefry_partitionable, (True,)),
    ("jax_numpy_rank_promotion", jax.numpy_rank_promotion, ("allow",)),
    ("jax_numpy_dtype_promotion", jax.numpy_dtype_promotion, ("standard",)),
    ("jax_default_matmul_precision", jax.default_matmul_precision, ("highest",)),
    ("jax_debug_nans", jax.debug_nans, (False,)),
    ("jax_debug_infs", jax.debug_infs, (False,)),
    ("jax_disable_jit", jax.disable_jit, (False,)),
    *(
        (
            f"jax_transfer_guard_{direction}",
            getattr(jax, f"transfer_guard_{direction}"),
            ("allow", None),
        )
        for direction in ("host_to_device", "device_to_device", "device_to_host")
    ),
)


def pin_jax_config() -> AbstractContextManager[Any]:
    """Return a thread-local context that overrides the JAX settings that could affect a fit."""
    device, config = get_devices()[0], jax.config
    overrides = [
        (setter, accepted_values[0])
        for name, setter, accepted_values in _SETTINGS
        if getattr(config, name) not in accepted_values
    ]
    if jax.default_device.value is not device:
        overrides.append((jax.default_device, device))
    return _apply_overrides(overrides) if overrides else nullcontext()


@contextmanager
def _apply_overrides(overrides: list[tuple[Any, Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        for setter, value in overrides:
            stack.enter_context(setter(value))
        yield


def call_program(function: Callable[..., Any], static: Hashable, *arrays: Any) -> Any:
    """Return `function(static, *arrays)` as NumPy arrays, compiled once per `static` and shape."""
    with pin_jax_config():
        run, compiled_program = _get_program(function, static, arrays)
        return jax.tree.map(np.asarray, run(*arrays)) if run is compiled_program else run(*arrays)


def bind_program(
    function: Callable[..., Any], static: Hashable, shared_args: Any, example: Any
) -> Any:
    """Return `call_program` as a function of a last argument shaped like `example`.

    `shared_args` is the bound first argument. Call the result within `pin_jax_config`.
    """
    with pin_jax_config():
        run = _get_program(function, static, (shared_args, example)).run
    if isinstance(run, cpu_kernel.Kernel):
        return run.bind_first_argument(shared_args, example)
    return partial(call_program, function, static, shared_args)


def map_on_cores[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Apply a `bind_program` result to each item, on several cores if there are enough items."""
    thread_count = min(get_core_count(), _MAX_MAP_THREADS, len(items) // _MIN_ITEMS_PER_THREAD)
    # A partial is not a kernel, and may call back into Python.
    if thread_count < 2 or isinstance(function, partial):
        return list(map(function, items))

    def map_chunk(chunk: Sequence[T]) -> list[R]:
        with pin_jax_config():
            return list(map(function, chunk))

    chunks = batched(items, -(-len(items) // thread_count), strict=False)
    with ThreadPoolExecutor(thread_count) as executor:
        return list(chain.from_iterable(executor.map(map_chunk, chunks)))


def launch_program(function: Callable[..., Any], static: Hashable, *arrays: Any) -> Any:
    """Run `call_program` asynchronously on an accelerator, and leave the results on the device."""
    if get_backend_config().one_kernel:
        return call_program(function, static, *arrays)
    with pin_jax_config():
        return _get_program(function, static, arrays).run(*arrays)


def lower_for_device(
    function: Callable[..., Any], static: Hashable, device: Any, *arrays: Any
) -> Any:
    """Lower `function(static, *arrays)` for `device`, which may be a compile-only description."""
    sharding = jax.sharding.SingleDeviceSharding(device)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arrays
    )
    with pin_jax_config(), jax.default_device(device):
        return jax.jit(partial(function, static)).lower(*shapes)


def get_workspace_bytes(function: Callable[..., Any], static: Hashable, *arrays: Any) -> int:
    """Return the bytes that XLA's memory analysis reports for `function(static, *arrays)`."""
    with pin_jax_config():
        memory_stats = _get_program(function, static, arrays).compiled.memory_analysis()
    return (
        memory_stats.temp_size_in_bytes
        + memory_stats.argument_size_in_bytes
        + memory_stats.output_size_in_bytes
    )


def compile_ahead(function: Callable[..., Any], static: Hashable, *arrays: Any) -> None:
    """Start compiling `function(static, *arrays)` on a background thread."""
    with _programs_lock:
        if _Signature(function, static, arrays) in _programs:
            return

    device = get_devices()[0]

    def compile_in_background() -> None:
        # Any error is raised later, when the program is called.
        with jax.default_device(device), pin_jax_config(), suppress(Exception):
            _get_program(function, static, arrays, is_awaited=False)

    threading.Thread(target=compile_in_background, name="gajax-compile").start()


def compute_fingerprint(function: Callable[..., Any], *arrays: Any) -> Hashable:
    """Retrace a user's `function`, and return a value that changes whenever its StableHLO does."""
    text = lower_to_text(function, *arrays)
    return object() if "callback" in text else hashlib.sha256(text.encode()).hexdigest()


def lower_to_text(function: Callable[..., Any], *arrays: Any) -> str:
    """Retrace a user's `function` on `arrays`, and return its StableHLO text."""
    try:
        with pin_jax_config():
            # The new wrapper bypasses JAX's trace cache, which would not detect a changed global.
            return jax.jit(lambda *args: function(*args)).lower(*arrays).as_text()
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise ValueError(
            "JAX cannot trace the function. Use jax.numpy instead of numpy and math, and jnp.where "
            "instead of an if on a parameter or a state."
        ) from error


class _Program(NamedTuple):
    run: Any  # A `Kernel`, a `SerialProgram`, or a JAX executable.
    compiled: Any


_programs: dict[Hashable, Future[_Program]] = {}
_programs_lock = threading.Lock()


class _Signature:
    """The cache key of a program. The hash is stored, because a model is slow to hash."""

    def __init__(self, function: Callable[..., Any], static: Hashable, arrays: Any) -> None:
        leaves, structure = jax.tree_util.tree_flatten(arrays)
        device = get_devices()[0]
        array_specs = tuple(map(attrgetter("shape", "dtype"), leaves))
        self.components = (
            function,
            static,
            structure,
            array_specs,
            get_backend_config(device),
            device,
            get_kernel_override(),
        )
        self.hash = hash(self.components)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Signature) and self.components == other.components


def _get_program(
    function: Callable[..., Any], static: Hashable, arrays: Any, is_awaited: bool = True
) -> _Program:
    """Return the cached or newly compiled program. Concurrent callers share one compilation."""
    signature = _Signature(function, static, arrays)
    with _programs_lock:
        cached_future = _programs.pop(signature, None)
        future = _programs[signature] = cached_future or Future()  # Most recently used.
        if len(_programs) > MAX_PROGRAMS:
            del _programs[next(iter(_programs))]
    if future.done():
        return future.result()
    with COMPILE_CLOCK.measure_wait() if is_awaited else nullcontext():
        if cached_future is None:
            try:
                future.set_result(_load_or_compile(function, static, arrays))
            except BaseException as error:
                with _programs_lock:
                    _programs.pop(signature, None)
                future.set_exception(error)
        return future.result()


def _load_or_compile(function: Callable[..., Any], static: Hashable, arrays: Any) -> _Program:
    may_fuse = get_backend_config().one_kernel and cpu_kernel.is_enabled()
    path = kernel_cache.get_cache_path(function, static, arrays) if may_fuse else None
    is_serial = may_fuse and getattr(static, "is_single_threaded", False)
    if path is None:
        return _compile_program(partial(function, static), arrays, is_serial)
    with suppress(Exception):  # Recompile after any failure to load the file.
        if kernel := kernel_cache.read_entry(path):
            return _Program(kernel, kernel.compiled)
    program = _compile_program(partial(function, static), arrays, is_serial, is_disk_cached=True)
    if isinstance(program.run, cpu_kernel.Kernel):
        with suppress(Exception):  # A later JAX may not support serialization.
            kernel_cache.write_entry(path, program.run)
    return program


def _compile_program(
    function: Callable[..., Any], arrays: Any, is_serial: bool, is_disk_cached: bool = False
) -> _Program:
    # A later JAX may not support fused kernels.
    suppress_unsupported = suppress(
        jax.errors.JaxRuntimeError, TypeError, AttributeError, ImportError
    )
    may_fuse, compile_kernel = get_backend_config().one_kernel and cpu_kernel.is_enabled(), None
    with tracing.hold_trace_lock():
        traced_function = jax.jit(function).trace(*arrays)
        if may_fuse and cpu_kernel.is_fusible(traced_function.jaxpr.jaxpr):
            with suppress_unsupported:
                compile_kernel = cpu_kernel.lower_as_one_kernel(
                    traced_function, arrays, is_disk_cached
                )
    if compile_kernel:
        with suppress_unsupported:
            kernel = compile_kernel()
            return _Program(kernel, kernel.compiled)
    if is_serial:
        program = SerialProgram(traced_function)
        return _Program(program, program.compiled)
    compiled_program = traced_function.lower().compile()
    return _Program(compiled_program, compiled_program)
