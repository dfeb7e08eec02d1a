"""Compilation of an entire program as one CPU kernel. All use of XLA's internals is here.

XLA:CPU otherwise dispatches each operation of a loop separately, at several times the cost of the
arithmetic. One of its passes exempts very small loops, and this module applies that pass's
attribute to the entire program. An incompatible JAX aborts the process, so an untested version
first runs a self-test in a subprocess.
"""

import math
import operator
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import serialize_executable
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, jaxpr_as_fun, jaxprs_in_params
from jax.tree_util import tree_leaves
from jaxlib import version

from gajax import user_cache
from gajax.backend.packing import PackedLayout
from gajax.backend.placement import KERNEL_ENV_VAR, get_kernel_override
from gajax.backend.sinking import sink_views

TESTED_JAX_VERSIONS = ("0.12.2",)  # The versions on which CI runs.

# One fit, with its diagnostics, for each method whose programs are kernels.
_SELF_TEST_SCRIPT = """
import gajax, numpy as np
u = np.sin(np.arange(9000.0) ** 2)
data = {"u": u, "y": np.convolve(u, 0.5 ** np.arange(60))[: len(u)]}
for method in gajax.GA(generations=100), None:
    fit = gajax.fit("y[k] = a*y[k-1] + b*u[k]", data, bounds=(0, 2), method=method, seeds=1)
    if not abs(fit.params["a"] - 0.5) < 0.05:
        raise SystemExit(1)
"""
_SELF_TEST_TIMEOUT_SECONDS = 120
_lock = threading.Lock()

_COMPILER_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_experimental_ynn_fusion_type": "",  # A kernel cannot contain library calls.
}
_BACKEND_OPTIONS = {
    # LLVM unrolls a loop over eight lanes before vectorizing it, which leaves scalar code at four
    # times the cost.
    b"xla_cpu_disable_loop_unrolling": b"",
    # Otherwise each inner loop is first compiled separately, and the result is unused.
    b"xla_cpu_small_while_loop_byte_threshold": b"0",
}
_SIMD: Any = np.show_config("dicts").get("SIMD Extensions", {})
if "X86_V3" in _SIMD.get("found", ()) and "X86_V4" in _SIMD.get("not found", ()):  # AVX2 alone.
    # Eight lanes are two AVX2 vectors. Interleaving them eliminates the loop.
    _BACKEND_OPTIONS[b"-force-vector-interleave"] = b"2"

# Primitives known to compile inside one kernel. A program with any other (a sort, a scatter, an
# FFT) uses XLA's default compilation.
_FUSIBLE_PRIMITIVES = frozenset(
    """abs acos acosh add add_any and argmax argmin asin asinh atan atan2 atanh bitcast_convert_type
    broadcast_in_dim cbrt ceil clamp closed_call concatenate cond convert_element_type copy cos cosh
    custom_jvp_call digamma div dynamic_slice dynamic_update_slice eq erf erfc exp exp2 expm1 floor
    gather ge gt integer_pow iota is_finite jit le le_to lgamma log log1p log2 logistic lt lt_to max
    min mul ne neg not one_minus_square optimization_barrier or pad platform_index polynomial pow
    reduce_and reduce_max reduce_min reduce_or reduce_sum rem reshape rev round rsqrt scan select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh slice split sqrt square
    squeeze stack stop_gradient sub tan tanh threefry2x32 transpose unstack while xor
    """.split()  # noqa: SIM905
)


def is_enabled() -> bool:
    """Return whether kernels are enabled: by GAJAX_KERNELS, or else if this JAX supports them."""
    if (override := get_kernel_override()) is not None:
        return override
    if jax.__version__ == version.__version__ and jax.__version__ in TESTED_JAX_VERSIONS:
        return True
    with _lock:
        return _run_self_test(f"{jax.__version__}-{version.__version__}")


@cache
def _run_self_test(versions: str) -> bool:
    """Return whether kernels work with these `versions`. A marker file caches a success."""
    cache_directory = user_cache.get_private_directory()
    marker_file = cache_directory and cache_directory / f"kernels-work-with-jax-{versions}"
    if marker_file and marker_file.exists():
        return True
    if getattr(sys, "frozen", False) or not sys.executable:  # No interpreter to start.
        return False
    settings = {KERNEL_ENV_VAR: "on", "JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "0"}
    settings[user_cache.ENVIRONMENT_VARIABLE] = "off"
    environment = os.environ | settings | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        command = [sys.executable, "-P", "-W", "ignore", "-c", _SELF_TEST_SCRIPT]
        subprocess.run(
            command,
            env=environment,
            capture_output=True,
            check=True,
            timeout=_SELF_TEST_TIMEOUT_SECONDS,
        )
    except OSError, subprocess.SubprocessError:
        return False
    if marker_file:
        with suppress(OSError):
            marker_file.touch()
    return True


def is_fusible(jaxpr: Jaxpr) -> bool:
    """Return whether every equation in `jaxpr` can be compiled inside one kernel."""
    return all(
        _is_fusible_equation(equation) and all(map(is_fusible, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def _is_fusible_equation(equation: Any) -> bool:
    if equation.primitive.name == "dot_general":  # Matrix products are faster in a library.
        (contracted_axes, _), (batch_axes, _) = equation.params["dimension_numbers"]
        return min(operand.aval.ndim for operand in equation.invars) == len(contracted_axes) + len(
            batch_axes
        )
    if equation.primitive.name == "scatter":  # A single write becomes a dynamic_update_slice.
        return math.prod(equation.invars[1].aval.shape[:-1]) == 1
    return equation.primitive.name in _FUSIBLE_PRIMITIVES


class Kernel(NamedTuple):
    """A compiled program, with the layouts of its arguments and results. It can be pickled."""

    compiled: Any
    input_layout: PackedLayout
    output_layout: PackedLayout
    structure: Any

    def __call__(self, *args: Any) -> Any:
        return self._call_packed(self.input_layout.pack(tree_leaves(args), np))

    def bind_first_argument(self, first_argument: Any, example: Any) -> Callable[[Any], Any]:
        """Pack `first_argument` once, and return a function of a second argument shaped like
        `example`.
        """
        leaves, second_layout = tree_leaves(first_argument), PackedLayout(tree_leaves(example))
        vector, *first_unpacked = PackedLayout(leaves).pack(leaves, np)

        def call_kernel(second_argument: Any) -> Any:
            second_vector, *second_unpacked = second_layout.pack(tree_leaves(second_argument), np)
            return self._call_packed(
                [np.concatenate([vector[:-1], second_vector]), *first_unpacked, *second_unpacked]
            )

        return call_kernel

    def _call_packed(self, packed_arrays: list[Any]) -> Any:
        vector, *unpacked_arrays = self.compiled(*packed_arrays)
        packed_arrays = [np.array(vector), *map(np.asarray, unpacked_arrays)]
        return self.structure.unflatten(self.output_layout.unpack(packed_arrays))

    def __reduce__(self) -> Any:
        return _load_kernel, (serialize_executable.serialize(self.compiled), *self[1:])


def _load_kernel(serialized_executable: Any, *layouts: Any) -> Kernel:
    return Kernel(load_on_client(serialized_executable), *layouts)


def load_on_client(serialized_executable: Any, client_index: int = 0) -> Any:
    """Load the result of `serialize_executable.serialize` into one of the one-thread clients."""
    with _lock:
        client = _get_single_thread_client(client_index)
    code, arguments, results = serialized_executable
    return serialize_executable.deserialize_and_load(code, arguments, results, client)


def lower_as_one_kernel(
    traced_function: Any, arrays: Any, is_disk_cached: bool = False
) -> Callable[[], Kernel]:
    """Lower the fusible `jax.jit(function).trace(*arrays)`, and return a function that compiles it.

    With `is_disk_cached`, gajax caches the kernel and JAX's cache is bypassed: a kernel loaded from
    JAX's cache loses its machine code when it is pickled.
    """
    examples = jax.tree.leaves(arrays)
    results, structure = jax.tree.flatten(traced_function.out_info)
    input_layout, output_layout = PackedLayout(examples), PackedLayout(results)

    def call_packed(*packed_arrays: jax.Array) -> Any:
        # XLA aborts if a kernel has an argument that it never reads, so this one reads them all.
        argument_sum = sum(
            packed_array.ravel()[0].real.astype(jnp.float64) for packed_array in packed_arrays
        )
        return output_layout.pack(
            jaxpr_as_fun(traced_function.jaxpr)(*input_layout.unpack(packed_arrays)),
            jnp,
            argument_sum,
        )

    def call_annotated(*packed_arrays: jax.Array) -> Any:
        kernel = jax.jit(jaxpr_as_fun(sink_views(jax.make_jaxpr(call_packed)(*packed_arrays))))
        return set_xla_metadata(
            kernel(*packed_arrays), xla_cpu_small_call="true", inlineable="false"
        )

    call_annotated.__name__ = (
        "kept" if is_disk_cached else "marked"
    )  # The name is part of JAX's key.
    with use_single_thread():
        lowered_function = jax.jit(call_annotated).lower(*input_layout.pack(examples, np))
    with suppress(AttributeError, KeyError):  # A private API. Without it, programs are only slower.
        settings = lowered_function._lowering.compile_args
        settings["backend"] = KernelCompiler(settings["backend"])

    def compile_kernel() -> Kernel:
        with bypass_disk_cache() if is_disk_cached else nullcontext():
            return Kernel(
                lowered_function.compile(_COMPILER_OPTIONS), input_layout, output_layout, structure
            )

    return compile_kernel


def bypass_disk_cache() -> Any:
    """Return a context in which JAX writes no program to its persistent cache."""
    from jax._src.config import persistent_cache_min_compile_time_secs

    return persistent_cache_min_compile_time_secs(math.inf)


def use_single_thread() -> Any:
    """Return a context in which programs are lowered to run on the calling thread alone.

    With several threads, XLA partitions a kernel on a large array, at ten times the cost, or fails
    to compile it. The seeds already occupy all cores.
    """
    with _lock:
        return jax.default_device(_get_single_thread_client(0).devices()[0])


class KernelCompiler:
    """A proxy for an XLA client that adds `_BACKEND_OPTIONS` to each compilation."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def __reduce__(self) -> Any:  # A compiled program needs only the wrapped client.
        return operator.getitem, ([self._client], 0)

    def compile_and_load(self, *args: Any, compile_options: Any, **kwargs: Any) -> Any:
        for key, value in _BACKEND_OPTIONS.items():
            compile_options = _add_backend_option(compile_options, key, value)
        return self._client.compile_and_load(*args, compile_options=compile_options, **kwargs)


def _add_backend_option(options: Any, key: bytes, value: bytes) -> Any:
    """Return a copy of `options` with `key` set in xla_backend_extra_options, without XLA_FLAGS."""

    def encode_field(tag: bytes, content: bytes) -> bytes:
        return tag + bytes([len(content)]) + content

    # Protocol buffers merge when joined. From the inside out, the fields are the entry's key and
    # value, xla_backend_extra_options (500), debug_options (3) and executable_build_options (3).
    entry = encode_field(b"\x0a", key) + encode_field(b"\x12", value)
    encoded_option = encode_field(b"\x1a", encode_field(b"\x1a", encode_field(b"\xa2\x1f", entry)))
    return options.ParseFromString(options.SerializeAsString() + encoded_option)


@cache
def _get_single_thread_client(index: int) -> Any:
    """Return the additional CPU client `index`, which runs kernels only on the calling thread."""
    from jaxlib.xla_client import make_cpu_client

    previous_value = os.environ.get("PJRT_NPROC")
    os.environ["PJRT_NPROC"] = "1"
    try:
        return make_cpu_client(asynchronous=False, num_devices=1)
    finally:
        if previous_value is None:
            del os.environ["PJRT_NPROC"]
        else:
            os.environ["PJRT_NPROC"] = previous_value
