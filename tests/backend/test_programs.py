import gc
import multiprocessing
import os
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import ARX, METHODS, NOISY, B, summarize_runs
from jax.extend.core import check_jaxpr, jaxpr_as_fun
from runs import ENVIRONMENT

import gajax
from gajax import backend
from gajax.backend import cpu_kernel, programs, sinking
from gajax.equations.functions import OPERATIONS, ROOT_OPERATION
from gajax.models.network.layers import UNITS

MATRIX = np.random.default_rng(0).normal(size=(300, 40))
FUNCTIONS = {
    "unused argument": lambda x, y: x * 2,
    "argument that optimises away": lambda x, y: jnp.where(True, x, y),
    "argument passed through": lambda x, y: (x, x, y + 1),
    "constant result": lambda x, y: jnp.float64(3),
    "large constant": lambda x, y: jnp.tanh(MATRIX @ x).sum(),
    "matrix product": lambda x, y: MATRIX.T @ (MATRIX * x),
    "branch that ignores its operand": lambda x, y: jax.lax.cond(x[0] > 0, jnp.sin, lambda _: y, x),
    "one write": lambda x, y: x.at[3].set(y[0]),
    "sort, sum and transform": lambda x, y: jnp.fft.rfft(jnp.cumsum(jnp.sort(x))).real,
    "solve": lambda x, y: jnp.linalg.solve(MATRIX[:40], x),
    "special functions": lambda x, y: jax.scipy.special.erfc(x) + jnp.arctan2(x, y) + jnp.cbrt(y),
    "gamma functions": lambda x, y: jax.lax.lgamma(x) + jax.lax.digamma(y),
    "large reduction": lambda x, y: jnp.exp(MATRIX[:, None] * x[:, None] * y / 9).mean(axis=(0, 2)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_programs_match_eager_jax(name):
    actual = backend.call_program(
        lambda f, x, y, _: f(x, y), FUNCTIONS[name], MATRIX[0], MATRIX[1], np.zeros(0)
    )
    with backend.pin_jax_config():
        expected = FUNCTIONS[name](*jnp.asarray(MATRIX[:2]))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-9), actual, expected)


@pytest.mark.parametrize("name", METHODS)
def test_equation_search_compiles_to_cpu_kernels(name, monkeypatch):
    """The fallback path gives the same results, so no other test would detect it."""
    compiler, kernels = cpu_kernel.KernelCompiler, []
    compile_program, compiled_programs = programs._compile_program, []

    def record_kernel(client):
        kernels.append(client)
        return compiler(client)

    def record_program(*arguments):
        compiled_programs.append(compile_program(*arguments))
        return compiled_programs[-1]

    monkeypatch.setattr(cpu_kernel, "KernelCompiler", record_kernel)
    monkeypatch.setattr(programs, "_compile_program", record_program)
    equation = f"y[k] = a*sin(y[k-1]) + b*u[k-1]  # {name}"
    gajax.fit(equation, NOISY, bounds=B, method=METHODS[name])
    assert len(kernels) == len(compiled_programs) >= 2
    assert all(program.run is not program.compiled for program in compiled_programs)


def test_all_functions_and_derivatives_are_fusible():
    """A new JAX version may implement a derivative with an unsupported primitive."""
    functions = {
        name: (operation.apply, operation.arity or 2) for name, operation in OPERATIONS.items()
    }
    del functions["j"], functions["Σ"]  # Neither maps a real scalar to a real scalar.
    functions[ROOT_OPERATION] = partial(OPERATIONS[ROOT_OPERATION].apply, lambda x, a: x**3 - a), 1
    functions |= {f"unit {name}": (unit.activation, 1) for name, unit in UNITS.items()}

    def is_fusible(function, arity):
        def compute_jvp_and_vjp(*x):
            value, pull_back = jax.vjp(lambda *x: 1.0 * function(*x), *x)
            return jax.jvp(function, x, x), pull_back(value)

        with backend.pin_jax_config():
            return cpu_kernel.is_fusible(
                jax.make_jaxpr(compute_jvp_and_vjp)(*np.ones((arity, 8))).jaxpr
            )

    assert [name for name, entry in functions.items() if not is_fusible(*entry)] == []


def is_kernel_split(setup_code=""):
    code = (
        "from cases import *; import numpy as np\n"
        f"from gajax.backend import cpu_kernel; {setup_code}\n"
        "gajax.fit(ARX, {name: np.resize(x, 50_000) for name, x in NOISY.items()}, seeds=1)"
    )
    logging_environment = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "thunk_emitter=3"}
    command = [sys.executable, "-c", code]
    completed_process = subprocess.run(
        command, env=ENVIRONMENT | logging_environment, capture_output=True, check=True
    )
    return b"as a call thunk" in completed_process.stderr


@pytest.mark.slow
def test_kernels_are_not_split_for_long_time_series():
    if not is_kernel_split("cpu_kernel.use_single_thread = lambda: cpu_kernel._lock"):
        pytest.skip("this XLA does not split kernels")
    assert not is_kernel_split()


def test_compilation_does_not_modify_environment():
    original_environment = dict(os.environ)
    cpu_kernel._get_single_thread_client.__wrapped__(0)
    assert os.environ == original_environment


@pytest.fixture
def untested_jax(monkeypatch, tmp_path):
    monkeypatch.setattr(cpu_kernel, "TESTED_JAX_VERSIONS", ())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("GAJAX_KERNELS", raising=False)
    cpu_kernel._run_self_test.cache_clear()
    yield
    cpu_kernel._run_self_test.cache_clear()


@pytest.mark.usefixtures("untested_jax")
def test_kernels_are_disabled_if_self_test_aborts(monkeypatch):
    monkeypatch.setattr(cpu_kernel, "_SELF_TEST_SCRIPT", "import os; os.abort()")
    monkeypatch.setattr(cpu_kernel, "lower_as_one_kernel", lambda *_: pytest.fail("a kernel"))
    assert backend.call_program(jnp.subtract, 5, np.ones(())) == 4
    monkeypatch.setenv("GAJAX_KERNELS", "on")
    assert cpu_kernel.is_enabled()


@pytest.mark.slow
@pytest.mark.usefixtures("untested_jax")
def test_self_test_passes_and_result_is_cached(monkeypatch):
    assert cpu_kernel.is_enabled()
    cpu_kernel._run_self_test.cache_clear()
    monkeypatch.setattr(cpu_kernel, "_SELF_TEST_SCRIPT", "raise SystemExit(1)")
    assert cpu_kernel.is_enabled()


def test_kernels_environment_variable_is_validated(monkeypatch):
    monkeypatch.setenv("GAJAX_KERNELS", "off")
    assert not cpu_kernel.is_enabled()
    monkeypatch.setenv("GAJAX_KERNELS", "maybe")
    with pytest.raises(ValueError, match="GAJAX_KERNELS must be on, off or unset"):
        gajax.fit(ARX, NOISY)


@pytest.mark.parametrize("setting", [jax.disable_jit, lambda: jax.transfer_guard("disallow")])
@pytest.mark.parametrize("name", METHODS)
def test_jax_debug_settings_do_not_change_results(setting, name):
    with setting():
        actual = gajax.fit(ARX, NOISY, bounds=B, method=METHODS[name])
        simulation = actual.simulate(NOISY)
    expected = gajax.fit(ARX, NOISY, bounds=B, method=METHODS[name])
    assert (summarize_runs(actual.runs), actual.stderr) == (
        summarize_runs(expected.runs),
        expected.stderr,
    )
    np.testing.assert_array_equal(simulation["y"], expected.simulate(NOISY)["y"])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_fit_in_forked_process_raises():
    gajax.fit(ARX, NOISY, bounds=B)
    fork_context = multiprocessing.get_context("fork")
    with fork_context.Pool(1) as process_pool, pytest.raises(RuntimeError, match="spawn"):
        process_pool.apply_async(gajax.fit, (ARX, NOISY)).get(60)


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="there is a GPU")
def test_missing_gpu_is_reported():
    command = [sys.executable, "-c", "from cases import *; gajax.fit(ARX, NOISY)"]
    completed_process = subprocess.run(
        command, env=ENVIRONMENT | {"JAX_PLATFORMS": "cuda"}, capture_output=True
    )
    assert b"ValueError: JAX_PLATFORMS=cuda requests a device" in completed_process.stderr


def test_program_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(programs, "_programs", type(programs._programs)())
    monkeypatch.setattr(programs, "MAX_PROGRAMS", 3)
    assert [backend.call_program(jnp.add, n, np.ones(())) for n in range(5)] == [1, 2, 3, 4, 5]
    assert len(programs._programs) == 3


def test_sinking_views_into_loops_preserves_results():
    def run_nested_loops(x, count):
        row, corner, scale = x[1], x[1, :2], jnp.broadcast_to(x[0, 0], (3,))

        def run_outer_step(_, total):
            prefix = total[:2]
            inner_result = jax.lax.fori_loop(
                0, count, lambda _, y: y * prefix + corner, jnp.zeros(2)
            )
            return total * scale + row + inner_result.sum()

        return jax.lax.fori_loop(0, count, run_outer_step, row), corner

    arguments = MATRIX[:2, :3], np.int64(3)
    with backend.pin_jax_config():
        transformed_jaxpr = sinking.sink_views(jax.make_jaxpr(run_nested_loops)(*arguments))
        check_jaxpr(transformed_jaxpr.jaxpr)
        np.testing.assert_equal(
            *(
                list(map(np.asarray, f(*arguments)))
                for f in (jaxpr_as_fun(transformed_jaxpr), run_nested_loops)
            )
        )
    (loop,) = (
        equation for equation in transformed_jaxpr.jaxpr.eqns if equation.primitive.name == "while"
    )
    assert {variable.aval.shape for variable in loop.invars[: loop.params["body_nconsts"]]} == {
        (),
        (2, 3),
    }


def test_compilation_restores_garbage_collector_state():
    for set_gc_state, expected in ((gc.disable, False), (gc.enable, True)):
        set_gc_state()
        assert backend.call_program(jnp.add, 0.25 + expected, np.ones(())) == 1.25 + expected
        assert gc.isenabled() == expected
