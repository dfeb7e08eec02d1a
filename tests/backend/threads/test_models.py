"""Models and methods in kernels, compared with XLA: on a GPU, or else in the emulator."""

import importlib.util
import json
import re
import subprocess
import sys
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from cases import ARX, NOISY, B, build_problem, summarize_runs
from runs import ENVIRONMENT, describe_fit

import gajax
from experiments import systems
from experiments.paper import tasks
from gajax import backend
from gajax.backend import threads
from gajax.backend.threads import elementwise
from gajax.methods import genetic_kernel, genetic_kernel_shape
from gajax.methods.gradient.kernel_loss import KernelLoss
from gajax.objective import Setup
from gajax.runs import prepare_search

pytestmark = pytest.mark.filterwarnings("error:The GPU kernel is not used")
DEVICE = "gpu" if jax.default_backend() == "gpu" else "interpreter"
needs_compiler = pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda13_plugin"), reason="no CUDA compiler"
)


def create_dataset(seed, rows=9, names="u y"):
    rng = np.random.default_rng(seed)
    return {"t": np.arange(rows) / 5} | {name: rng.uniform(0.1, 1, rows) for name in names.split()}


DATA_WITH_NANS = create_dataset(1, names="u y z w") | {"y": [1, 2, np.nan, 1, 0, np.nan, 3, 1, 2]}
PER_RUN = {"a": (-1, 1), "b": gajax.Param(0, 1, per_experiment=True)}
DOSES = create_dataset(4) | {"dose": [2, np.nan, np.nan, 1, *[np.nan] * 5]}
POSITIVE = {"bounds": (0, 1), "steps": 2}
LAG = {"bounds": {"a": (-1, 1), "n": gajax.Param(1, 20, integer=True)}, "initial": "rest"}
MLP = eqx.nn.MLP(1, "scalar", 3, 1, jnp.tanh, key=jax.random.key(0))
# The model, its data and other options.
KINDS = {
    "curve": ("y = a*exp(-b*t) + sqrt(c)*sin(u) + u^a", create_dataset(0), {}),
    "(4.2)": (systems.NONLINEAR, create_dataset(0), {"initial": "rest"}),
    "long past": ("y[k] = a*y[k-14] + b*u[k-1]", create_dataset(0, 18), {"initial": "rest"}),
    "one step": (ARX, DATA_WITH_NANS, {"prediction": "one_step"}),
    "outputs, gaps and weights": (f"{ARX}; z[k] = c*y[k]*z[k-1]", DATA_WITH_NANS, {"weights": "w"}),
    "experiments": (ARX, [create_dataset(2, 5), create_dataset(3, 8)], {"bounds": PER_RUN}),
    "ODE": (
        "y' = v; v' = b*u - a*v - y^3; v(0) = 0",
        create_dataset(0, 6) | {"t": [0, 0.1, 0.2, 0.7, 0.8, 1]},
        {"steps": 2, "between": "linear"},
    ),
    "feed-forward": (tasks.FEED_FORWARD, create_dataset(0, 4, "u1 u2 u3 y1 y2 y3"), {}),
    "recurrent": (tasks.RECURRENT, create_dataset(0, 5, "u1 y1 y2 y3"), {}),
    "NARX": (gajax.Network(["u"], ["y"], hidden=[2], output_lags=2), create_dataset(0), {}),
    "step function": (
        gajax.Model(lambda p, s, i: (p["a"] * s + i["u"], s), ["a"], state=0),
        create_dataset(0),
        {},
    ),
    "mae": (ARX, DATA_WITH_NANS, {"loss": "mae"}),
    "huber": (ARX, DATA_WITH_NANS, {"loss": "huber", "loss_scale": 0.3}),
    "cauchy": (ARX, DATA_WITH_NANS, {"loss": "cauchy", "loss_scale": 0.3}),
    "custom loss": (
        ARX,
        DATA_WITH_NANS,
        {"loss": lambda predicted, measured: jnp.abs(predicted - measured) ** 1.5},
    ),
    "relative": (ARX, DATA_WITH_NANS, {"loss": "relative"}),
    "Poisson": ("y ~ poisson(exp(a + b*u))", DATA_WITH_NANS, {}),
    "Student's t, a prior": (
        "y ~ student_t(3, a + b*u, exp(c)); b ~ normal(0, 1)",
        DATA_WITH_NANS,
        {},
    ),
    "ARMAX": (f"{ARX} + c*e[k-1] + e[k]", create_dataset(0), {}),
    "filtered": (ARX, DATA_WITH_NANS, {"prediction": "filtered"}),
    "fitted lags": ("y[k] = a*y[k-n] + u[k-n]", create_dataset(0, 30), LAG),
    "dead time": ("dy/dt = (g*u(t - d) - y)/(tau + 0.2)", create_dataset(0), POSITIVE),
    "switch": ("dy/dt = a*(t > b) - c*y", create_dataset(0), POSITIVE),
    "doses": ("dx/dt = -r*x; x(0) = 0; y = x; x += F*dose(t - lag)", DOSES, POSITIVE),
    "reset": (
        "dy/dt = 1 + tanh(a); y(0) = 0; y = tanh(b)/4 when y > 1 + c",
        create_dataset(0),
        POSITIVE,
    ),
    "steady state": ("dy/dt = a*u - (b + 0.5)*y; y(0) = steady", create_dataset(0, 4), POSITIVE),
    "stiff": (
        "dx/dt = a*u - 300*x*y; dy/dt = 300*x*y - b*y; x(0) = 1",
        create_dataset(0, 4),
        POSITIVE | {"stiff": True},
    ),
    "implicit": ("y = a*exp(u - b*y)", create_dataset(0), {"bounds": (0, 1)}),
    "complex": (
        "Z = R + 1/(1 + Q*(2j*u)^n)",
        {"u": [0.2, 0.5, 1, 2, 4], "Z": [1 - 1j, 2, 1j, 1 + 1j, 0.5]},
        {"bounds": (0, 1)},
    ),
    "negative base": ("y = (a - u)^b + (c*u)^3", create_dataset(0) | {"u": np.full(9, 1e-3)}, {}),
    "binomial": ("y ~ binomial(4, sigmoid(a + b*u))", DATA_WITH_NANS, {}),
    "censored lognormal": (
        "y ~ lognormal(a + b*u, exp(c))",
        create_dataset(0, 4) | {"y": ["<0.5", "1", "2", "0.7"]},
        {},
    ),
    "fitted degrees of freedom": ("y ~ student_t(3 + c, a + b*u, 1)", DATA_WITH_NANS, {}),
    "softmax": (
        gajax.Network(["u"], ["y", "z"], hidden=[2], output_activation="softmax"),
        {"u": [0.1, 0.5, 0.9, 0.3], "y": [1, 0, 0, 1], "z": [0, 1, 1, 0]},
        {"loss": "cross_entropy"},
    ),
    "module": (
        gajax.Model(lambda net, state, row: (state, net(row["u"][None])), MLP),
        create_dataset(0),
        {},
    ),
}


QUICK_KINDS = "dead time", "experiments", "recurrent"
ALL_KINDS = [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK_KINDS)) for x in KINDS]


def create_problem(kind):
    model, data, options = KINDS[kind]
    return build_problem(Setup(model=model, **{"bounds": (-1, 1)} | options), data)


def draw_values(problem, dtype, count):
    space = problem.space
    values = np.random.default_rng(0).uniform(-1, 1, (count, len(space)))
    values = np.where(
        space.lower < 0, values, space.lower + abs(values) * np.minimum(space.upper, 9)
    )
    return space.project_values(values).T.astype(dtype)


def call_on_device(function, *arrays):
    with jax.default_device(jax.devices()[0]), backend.pin_jax_config():
        return jax.device_get(jax.jit(function)(*arrays))


def call_on_host(function, *arrays):
    with backend.pin_jax_config():
        return jax.device_get(jax.jit(function)(*arrays))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_kernel_losses_match_xla(kind, dtype):
    problem = create_problem(kind)
    if dtype == np.float32 and problem.integrator and problem.integrator.is_adaptive:
        pytest.skip("a stiff ODE is searched in float64")
    objective, data = problem.prepare_search_objective(
        dtype, backend.get_backend_config()._replace(unroll=1)
    )
    values = draw_values(problem, dtype, 140)
    values[~problem.space.is_integer, :3] = np.nan, np.inf, np.finfo(dtype).max / 2
    if kind == "negative base":
        values[1, 3:40] = np.arange(37) % 5 - 2
    expected = call_on_host(objective.compute_losses, values, data)
    actual = call_on_device(partial(threads.map_threads, objective.compute_losses), values, data)
    is_finite = np.isfinite(expected)
    assert is_finite.sum() > 40
    assert np.isnan(expected[0])
    np.testing.assert_array_equal(np.isfinite(actual), is_finite)
    tolerance = 2000 * np.finfo(dtype).eps
    np.testing.assert_allclose(actual[is_finite], expected[is_finite], tolerance, tolerance / 20)


def compare_gradients(problem, **settings):
    training = prepare_search(problem, gajax.Gradient(optax.adam, **settings))
    kernel_loss = KernelLoss(training.prepared.loss)
    values, shared_arguments = draw_values(problem, np.float64, 16), training.shared
    values[~problem.space.is_integer, 0] = np.nan
    seeds = np.uint32([[1, 2], [3, 4]]), np.int64([0, 5])
    states = tuple(
        np.full((*x.shape[:-1], 16), 0.3, x.dtype) for x in training.initial_state.lanes.states
    )
    arguments = values, shared_arguments.data, shared_arguments.windows, *seeds, states
    expected = call_on_host(training.host_plan.loss.compute_loss_and_gradient, *arguments)
    actual = call_on_device(kernel_loss.compute_loss_and_gradient, *arguments)
    is_finite = np.isfinite(expected[0])
    assert 4 < is_finite.sum() < 16
    assert np.abs(expected[1][:, is_finite]).max() > 0
    np.testing.assert_array_equal(np.isfinite(actual[0]), is_finite)
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(*(x[..., is_finite] for x in pair), rtol=1e-9, atol=1e-11)


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive(cases=slice(0, None, 3))
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_kernel_gradients_match_xla(kind):
    compare_gradients(create_problem(kind))


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive(cases=slice(0, None, 3))
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "lengths", "settings"),
    [
        ("y = a*exp(b*u)", [70], {}),
        ("y = a*exp(b*u)", [50, 20], {"batch": 21}),
        ("y ~ normal(a*u, exp(b)); b ~ normal(0, 1)", [40], {"batch": 5}),
        (ARX, [40], {"window": 7}),
        (ARX, [30, 21], {"window": 8, "batch": 3}),
        (ARX, [9, 12, 10], {"batch": 2}),
        (gajax.Network(["u"], ["y"], hidden=2, recurrent=True), [40], {"window": 6, "batch": 2}),
        ("dy/dt = (g*u(t - abs(d)) - y)", [20], {"window": 6}),
    ],
)
def test_kernel_gradients_match_on_batches_and_windows(model, lengths, settings):
    data = [create_dataset(seed, length) for seed, length in enumerate(lengths)]
    options = {"steps": 2} if "dt" in str(model) and isinstance(model, str) else {}
    compare_gradients(
        build_problem(Setup(model=model, bounds=(-1, 1), **options), data), **settings
    )


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive(cases=slice(1))
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "method", "path"),
    [
        (ARX, gajax.Gradient(optax.adam, 0.1, steps=30, patience=2), "Pallas kernel"),
        (ARX, gajax.Gradient(optax.adam, steps=12, patience=2), "Pallas kernel"),
        (ARX, gajax.Gradient(optax.sgd, 0.1, steps=30, window=5, validation=0.3), "Pallas kernel"),
        ("y = a*exp(b*u)", gajax.Gradient(optax.lbfgs(), steps=4), "Pallas kernel"),
        (
            "y = a*exp(b*u)",
            gajax.Gradient(optax.adam, [0.01, 0.1], steps=30, batch=18, validation=0.2),
            "Pallas kernel",
        ),
        (ARX, gajax.Gradient(optax.adam, [0.01, 0.03, 0.1], steps=30, patience=2), "Pallas kernel"),
        (
            ARX,
            gajax.Gradient(optax.adam, [0.01, 0.1], steps=30, window=6, batch=2, validation=0.2),
            "Pallas kernel for the losses",
        ),
    ],
    ids=[
        "restarts",
        "sweep",
        "windows",
        "line search",
        "batches",
        "three rates",
        "batches of windows",
    ],
)
def test_kernel_training_matches_cpu(model, method, path):
    fit = partial(gajax.fit, model, create_dataset(0, 40), bounds=B, method=method)
    actual, expected = (fit(seeds=3, device=device) for device in (DEVICE, "cpu"))
    assert actual.platform["path"] == path
    for run, reference in zip(actual.runs, expected.runs, strict=True):
        assert (run.steps, run.evaluations) == (reference.steps, reference.evaluations)
        assert run.params == pytest.approx(reference.params, rel=1e-7)
    assert summarize_runs(fit(seeds=range(2, 3), device=DEVICE).runs) == summarize_runs(
        actual.runs[2:]
    )


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_kernel_ask_tell_matches_cpu():
    method = gajax.AskTell(pytest.importorskip("evosax.algorithms").Open_ES, generations=4)
    model, data, options = KINDS["dead time"]
    fit = partial(gajax.fit, model, data, method=method, seeds=2, **options)
    actual, expected = fit(device=DEVICE), fit(device="cpu")
    assert actual.platform["path"] == "Pallas kernel for the losses"
    assert actual.params == pytest.approx(expected.params, rel=1e-6)


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_ga_kernel_matches_cpu_on_gas_furnace(shared_data):
    data = pd.read_csv(shared_data / "gas_furnace" / "gas_furnace.csv")
    taps = " + ".join(f"b{n}*InputGasRate[k-{n + 3}]" for n in range(3))
    model = f"CO2[k] = a*CO2[k-1] + {taps} + c"
    bounds = dict.fromkeys(["b0", "b1", "b2"], (-2, 2)) | {"a": (-1, 1), "c": (0, 60)}
    method = gajax.GA(generations=12, precision="float64")
    fit = partial(gajax.fit, model, data, bounds=bounds, method=method, seeds=2)
    actual, expected = fit(device=DEVICE), fit(device="cpu")
    assert "(Pallas kernel)" in str(actual)
    for run, reference in zip(actual.runs, expected.runs, strict=True):
        assert run.params == reference.params
        np.testing.assert_allclose(run.history.losses, reference.history.losses, 1e-11)
    assert gajax.replay(actual).fit.platform == actual.platform


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive
@pytest.mark.slow
def test_ga_kernel_matches_cpu_on_boehm(shared_data):
    pytest.importorskip("libsbml")
    (path,) = shared_data.glob("petab/**/Boehm*.yaml")
    method = gajax.GA(population=32, parents=8, generations=2)
    fit = partial(gajax.read_petab(path).fit, method=method, seeds=2, stiff=True, steps=2)
    actual, expected = fit(device=DEVICE), fit(device="cpu")
    assert actual.platform["path"].startswith("Pallas kernel")
    for state, reference in zip(actual.trail.states, expected.trail.states, strict=True):
        np.testing.assert_array_equal(state.memory.pool, reference.memory.pool)
        np.testing.assert_allclose(state.memory.errors, reference.memory.errors, 1e-6)


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
@pytest.mark.parametrize("shape", [None, (32, 7), (64, 2)])
def test_results_are_bitwise_independent_of_kernel_shape(shape, monkeypatch):
    data = systems.simulate_filter_data(systems.step_nonlinear_filter, 0, 20)
    options = {"bounds": gajax.FixedPoint(6, 7), "initial": "rest", "seeds": 2, "device": DEVICE}
    fit = partial(gajax.fit, systems.NONLINEAR, data, method=gajax.GA(generations=5), **options)
    expected = fit()
    monkeypatch.setattr(
        genetic_kernel_shape,
        "choose_shape",
        lambda *_: shape and genetic_kernel.KernelShape(*shape),
    )
    actual = fit()
    assert actual.platform["path"] == "Pallas kernel" + " for the losses" * (shape is None)
    assert describe_fit(actual) == describe_fit(expected)
    for state, reference in zip(actual.trail.states, expected.trail.states, strict=True):
        np.testing.assert_array_equal(state.memory.errors, reference.memory.errors)


def break_tanh(monkeypatch):
    monkeypatch.setitem(elementwise.RULES, "tanh", lambda x, **_: x)


def break_hash(monkeypatch):
    monkeypatch.setattr(
        genetic_kernel, "compute_threefry", lambda key, x, y: (x + key[0], y + key[1])
    )


def raise_in_kernel(monkeypatch):
    monkeypatch.setattr(genetic_kernel, "launch_kernel", lambda *_: 1 / 0)


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive(cases=slice(0, None, 2))
@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "inject_fault", "message"),
    [
        (gajax.GA(generations=3), break_tanh, "its losses differ"),
        (gajax.GA(generations=3), break_hash, "its population differs"),
        (gajax.GA(generations=3), raise_in_kernel, "it raised ZeroDivisionError"),
        (gajax.Gradient(optax.adam, 0.1, steps=3), break_tanh, "its losses differ from"),
    ],
)
def test_faulty_kernel_falls_back_to_scan(method, inject_fault, message, monkeypatch):
    inject_fault(monkeypatch)
    model = f"{ARX} + tanh({len(message)}*u[k])"  # No other test has compiled this equation.
    fit = partial(gajax.fit, model, NOISY, bounds=B, method=method, seeds=2)
    with pytest.warns(RuntimeWarning, match=f"The GPU kernel is not used, as {message}"):
        actual = fit(device=DEVICE)
    assert actual.platform["path"] == "lax.scan, as it failed its check"
    assert actual.params == pytest.approx(fit(device="cpu").params, rel=1e-9)


@pytest.mark.slow
def test_exact_precision_kernel_matches_cpu_bitwise():
    options = {"bounds": gajax.FixedPoint(3, 9), "seeds": 2}
    method = gajax.GA(generations=3, precision="exact")
    actual, expected = (
        gajax.fit(ARX, NOISY, method=method, device=d, **options) for d in (DEVICE, "cpu")
    )
    assert actual.platform["path"] == "Pallas kernel"
    assert summarize_runs(actual.runs) == summarize_runs(expected.runs)


def test_unsupported_model_falls_back_to_scan():
    def compute_median(params):
        return (jnp.sort(params["x"])[1] - 1) ** 2

    bounds, method = {"x": gajax.Param(0, 2, shape=3)}, gajax.GA(generations=3)
    fit = gajax.minimize(compute_median, bounds, method=method, seeds=1, device=DEVICE)
    assert fit.platform["path"] == "lax.scan, as the model has the operation sort"
    assert fit.loss < 0.01


@pytest.mark.slow
@needs_compiler
def test_steps_compile_for_an_h100(tmp_path):
    command = [sys.executable, "-m", "experiments.benchmarks.gpu_compile", "--json"]
    environment = ENVIRONMENT | {"MOSAIC_GPU_DUMP_TO": str(tmp_path)}
    rows = json.loads(subprocess.check_output(command, env=environment))
    for word in ("(4.1)", "dead time", "stiff", "gradient"):
        assert any(word in row["model"] for row in rows)
    assert {row["samples"] for row in rows} == {100_000}
    assert [row for row in rows if row["launches"] > 20 or row["host_reads"] > 1] == []
    # A stiff step and an optimizer's state need more than a thread's 255 registers.
    may_spill = re.compile("stiff|gradient").search
    assert [row for row in rows if row["spills"] and not may_spill(row["model"])] == []
    assert len(list(tmp_path.glob("*.ptx"))) >= len(rows)
