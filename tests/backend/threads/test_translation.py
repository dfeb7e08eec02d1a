"""Kernels against JAX's own results: on a GPU if there is one, and else in the emulator."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gajax import backend
from gajax.backend import threads
from gajax.backend.threads.emulate import emulate_kernel
from gajax.backend.threads.ir import INT32, Allocation, Builder
from gajax.equations.functions import FUNCTIONS
from gajax.ga import prng

RANDOM = np.random.default_rng(0)
VALUES = RANDOM.normal(size=(6, 37))
DATA = {"table": RANDOM.normal(size=(300, 2)), "n": np.int32(4), "on": np.array([True, False])}
LONG = RANDOM.normal(size=400)


def get_index(value, count):
    """Return an index below `count` that differs between threads."""
    return (abs(value) * 1000).astype(np.int32) % count


def run_ring_buffer(depth, v, d):
    def update_buffer(k, ring):
        return ring.at[k % depth].set(ring[(k + get_index(v[1], depth)) % depth] * v[0] + k)

    return lax.fori_loop(0, depth + 5, update_buffer, jnp.arange(depth) * v[2]).sum()


def run_recurrence(v, d):
    def advance_state(x, row):
        x = jnp.tanh(v[:4].reshape(2, 2) @ x + row * v[4])
        return x, x[0] * v[5]

    return jnp.sum(lax.scan(advance_state, v[:2], d["table"])[1] ** 2)


def update_conditionally(v, d):
    def update_carry(k, x):
        return lax.cond(v[k % 6] > 0, lambda: x.at[k].add(v[0]), lambda: x[::-1])

    return lax.fori_loop(0, 4, update_carry, jnp.asarray(LONG)) @ LONG


# Each is a function of one task's values and the shared data.
PROGRAMS = {
    "views": lambda v, d: v.reshape(2, 3).T[::-1, 1:].ravel()[::2] @ jnp.split(v, 3)[1],
    "dynamic index of a reshape": lambda v, d: d["table"].reshape(3, 200)[1, d["n"] + 1] * v[0],
    "products": lambda v, d: jnp.einsum("ab,ac,b->", v.reshape(3, 2), d["table"][:3], v[:2]),
    "reductions": lambda v, d: v.max() - v.reshape(2, 3).prod(0).min() + (v > 1).any(),
    "long reduction": lambda v, d: jnp.sin(v[0] * d["table"]).sum(),
    "cumulative reductions": lambda v, d: jnp.cumsum(v) @ lax.cummax(v, reverse=True),
    "argmin and argmax": lambda v, d: jnp.argmin(jnp.log(v)) + 9.0 * jnp.argmax(LONG * v[0]),
    "concatenation": lambda v, d: jnp.concatenate([v[4:], jnp.stack([v[0], 2.0])])[d["n"] - 2],
    "padding": lambda v, d: lax.pad(v, 7.0, [(2, -1, 1)])[get_index(v[0], 12)],
    "tiling": lambda v, d: jnp.tile(v, 3)[get_index(v[0], 18)],
    "boolean product": lambda v, d: jnp.where((v > -9) @ (v < 9), v[0], v[1]),
    "clamped slice": lambda v, d: lax.dynamic_slice(v, [d["n"] + 9], [2]) @ v[:2],
    "gather": lambda v, d: jnp.take(v, d["n"] + np.array([0, 1, 5]), fill_value=7.0) @ v[:3],
    "scatter": lambda v, d: v.at[get_index(v[:4], 8)].add(v[2:]) @ LONG[:6],
    "register indexed per thread": lambda v, d: v[get_index(v[0], 6)],
    "memory indexed per thread": lambda v, d: d["table"][get_index(v[0], 300), 0],
    "ring in registers": partial(run_ring_buffer, 6),
    "ring in memory": partial(run_ring_buffer, 300),
    "large carry through a branch": update_conditionally,
    "reverse scan": lambda v, d: lax.scan(
        lambda x, u: (x * 0.5 + u * v[0], None), v[1], jnp.exp(d["table"][:, 1]), reverse=True
    )[0],
    "scan with outputs": run_recurrence,
    "gradient of a scan": lambda v, d: jax.grad(run_recurrence)(0.3 * v, d) @ LONG[:6],
    "long constant": lambda v, d: jnp.asarray(LONG)[d["n"]] * v[0],
    "loop of traced length": lambda v, d: lax.fori_loop(0, d["n"], lambda k, x: x * v[k], v[5]),
    "loop length per thread": lambda v, d: lax.while_loop(lambda x: x < 9, jnp.exp, v[0]),
    "branch per thread": lambda v, d: (
        lax.cond(d["on"][1], jnp.sin, jnp.exp, v[0])
        + lax.switch(get_index(v[1], 3), [jnp.sin, jnp.cos, jnp.tanh], v[2])
    ),
    "conversions": lambda v, d: (v[0] * 2).astype(int).astype(bool) + ~(v[1] > 0) * v[2] ** -3,
    "random words": lambda v, d: 1.0 * prng.draw_words(get_index(v[:2], 999).astype("u4"), (5,))[3],
}
UNSUPPORTED = {
    "the operation sort": lambda v, d: jnp.sort(v)[0],
    "numbers of type complex": lambda v, d: abs(v[0] + 1j),
    "more than 256 elements": lambda v, d: (d["table"] @ v[:2]).max(),
    "operations": lambda v, d: sum(jnp.sin(jnp.outer(v, v[:5]) + n).sum() for n in range(500)),
}


def add_task_axis(function):
    return lambda values, data: function(values[..., 0], data)[..., None]


def run_kernel(function, values, data=()):
    with jax.default_device(jax.devices()[0]), backend.pin_jax_config():
        return np.asarray(
            jax.jit(partial(threads.map_threads, add_task_axis(function)))(values, data)
        )


def run_reference(function, values, data=()):
    with backend.pin_jax_config():
        return np.asarray(jax.jit(jax.vmap(function, (-1, None), -1))(values, data))


@pytest.mark.parametrize("name", PROGRAMS)
def test_kernel_matches_jax_reference(name):
    actual, expected = (run(PROGRAMS[name], VALUES, DATA) for run in (run_kernel, run_reference))
    np.testing.assert_allclose(actual, expected, rtol=1e-11)


@pytest.mark.parametrize("reason", UNSUPPORTED)
def test_unsupported_construct_is_reported(reason):
    launch = partial(threads.map_threads, add_task_axis(UNSUPPORTED[reason]))
    with backend.pin_jax_config():
        assert reason in threads.find_unsupported_reason(None, launch, VALUES, DATA)


def test_read_of_overwritten_buffer_is_rejected():
    def swap_and_sum(v, d):
        def update_carry(k, carry):
            ring, running_sum = carry
            return ring.at[k].set(running_sum), running_sum + ring.sum()

        return lax.fori_loop(0, 3, update_carry, (LONG * v[0], v[1]))[1]

    launch = partial(threads.map_threads, add_task_axis(swap_and_sum))
    with backend.pin_jax_config():
        assert "read after an update" in threads.find_unsupported_reason(None, launch, VALUES, DATA)


MAGNITUDES = np.concatenate([np.geomspace(1e-12, 1e12, 49), np.linspace(0.125, 9, 72), [np.inf]])
ARGUMENTS = np.concatenate([MAGNITUDES, -MAGNITUDES, [0, np.nan]])
EDGES = [-np.inf, -7.5, -2, -0.25, 0, 0.25, 1, 2, 7.5, np.inf, np.nan]
UNARY = """acos acosh asin asinh atan atanh cbrt ceil cos cosh digamma erf erf_inv erfc exp exp2
expm1 floor is_finite lgamma log log1p logistic round rsqrt sign sin sinh sqrt square tan tanh
""".split()  # noqa: SIM905
BINARY = "atan2 div ge max min ne pow rem".split()  # noqa: SIM905


def assert_functions_match(functions, arguments):
    """Assert that kernels match JAX for `functions`, by name, on the rows of `arguments`."""

    def apply_all(values, _):
        return jnp.stack([function(values).astype(values.dtype) for function in functions.values()])

    eps = np.finfo(arguments.dtype).eps
    rows = zip(
        functions,
        run_kernel(apply_all, arguments),
        run_reference(apply_all, arguments),
        strict=True,
    )
    for name, actual, expected in rows:
        # Near a zero of these functions, the error is small only in absolute terms.
        has_zeros = any(
            word in name for word in ("gamma", "log", "ln", "sin", "cos", "tan", "voigt")
        )
        tolerance = 64 * eps if has_zeros else 4 * np.finfo(arguments.dtype).tiny
        np.testing.assert_allclose(actual, expected, 500 * eps, tolerance, err_msg=name)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_primitives_match_at_edge_cases(dtype):
    unary = {name: lambda v, name=name: getattr(lax, name)(v[0]) for name in UNARY}
    assert_functions_match(unary, ARGUMENTS[None].astype(dtype))
    binary_functions = {
        name: lambda v, name=name: getattr(lax, name)(v[0], v[1]) for name in BINARY
    }
    assert_functions_match(
        binary_functions, np.reshape(np.meshgrid(EDGES, EDGES), (2, -1)).astype(dtype)
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_equation_function_matches(dtype):
    functions = {name: lambda v, f=f: f.apply(*v[: f.arity or 2]) for name, f in FUNCTIONS.items()}
    assert_functions_match(functions, np.reshape(np.meshgrid(*[EDGES] * 3), (3, -1)).astype(dtype))


def test_integer_edge_cases_match():
    def apply_integer_operations(v, _):
        x, y = v.astype(np.int32)
        shifts = lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic
        return jnp.stack([x, *(function(x, y) for function in (lax.div, lax.rem, *shifts))])

    values = np.reshape(np.meshgrid([-7, 5, 3e12, np.nan], [-2, 0, 3, 40]), (2, -1))
    np.testing.assert_array_equal(
        run_kernel(apply_integer_operations, values),
        run_reference(apply_integer_operations, values),
    )


@pytest.mark.parametrize(
    ("platform", "capability", "expected"),
    [
        ("gpu", "9.0", None),
        ("gpu", "12.0", None),
        ("gpu", "7.5", "the GPU's compute capability is 7.5"),
        ("gpu", "gfx942", "the device is not NVIDIA's"),
        ("tpu", "", "the device is not NVIDIA's"),
    ],
)
def test_architecture_is_checked_before_compilation(platform, capability, expected):
    device = SimpleNamespace(platform=platform, compute_capability=capability)
    assert threads.find_unsupported_reason(device, lambda: None) == expected


def test_translator_exception_is_reported_as_unsupported():
    reason = threads.find_unsupported_reason(None, lambda: {}["reverse"])
    assert reason == "its translation raised KeyError: 'reverse'"


def test_comparison_allows_rounding_and_a_few_outliers():
    expected = np.float32([*range(1, 10), np.nan, np.inf])
    assert threads.are_mostly_close(
        np.float32([*expected[:8] * 1.00001, 99, np.inf, np.nan]), expected
    )
    assert not threads.are_mostly_close(expected * np.float32(1.01), expected)
    assert not threads.are_mostly_close(np.full(11, np.nan, np.float32), expected)
    assert not threads.are_mostly_close(np.zeros(2, np.float32), expected[-2:])


def emulate_exchange(has_barrier, size=32):
    """Emulate threads that write their index to shared memory, and read their neighbor's."""
    builder, output = Builder(32, 32), Allocation("global", INT32, 32)
    shared_buffer, thread = Allocation("shared", INT32, size), builder.thread_index
    builder.store(shared_buffer, thread, thread)
    if has_barrier:
        builder.synchronize()
    builder.store(output, thread, builder.load(shared_buffer, thread ^ 1))
    return emulate_kernel(builder, {}, [output])[0]


def test_emulator_detects_races_and_accesses_out_of_bounds():
    np.testing.assert_array_equal(emulate_exchange(has_barrier=True), np.arange(32) ^ 1)
    with pytest.raises(RuntimeError, match="race"):
        emulate_exchange(has_barrier=False)
    with pytest.raises(IndexError, match="out of bounds"):
        emulate_exchange(has_barrier=True, size=31)
