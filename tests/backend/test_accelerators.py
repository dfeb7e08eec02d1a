"""Check, without an accelerator, that programs lower for CUDA and TPU."""

import re
from functools import partial

import jax
import numpy as np
import optax
import pytest
from cases import ARX, NOISY, build_problem

import gajax
from gajax import backend
from gajax.backend import placement, programs
from gajax.objective import FunctionProblem, Setup
from gajax.runner import create_initial_states
from gajax.runs import prepare_search

MODELS = {
    "curve": {"model": "y = a*sin(b*u) + log(b) + log10(a) + a^b"},
    "difference equation": {"model": ARX},
    "ODE": {"model": "dy/dt = b*u - a*y", "dt": 1, "steps": 2},
    "stiff ODE with dead time": {
        "model": "y' = u(t - b) - a*y",
        "dt": 1,
        "steps": 2,
        "stiff": True,
    },
    "step function": {
        "model": gajax.Model(lambda p, s, i: (p["a"] * s + i["u"], s), ["a"], state=0)
    },
    "network": {"model": gajax.Network(["u"], ["y"], hidden=[2], recurrent=True)},
    "minimize": None,
}
METHODS = {"GA": gajax.GA(), "Hybrid": gajax.Hybrid(), "Gradient": gajax.Gradient(optax.adam)}


class Lowered(Exception):
    pass


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive(cases=slice(0, None, 2))
@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("model", MODELS)
def test_each_chunk_lowers_for_cuda_and_tpu(model, method, monkeypatch):
    monkeypatch.setattr(placement, "CPU", placement.ACCELERATOR._replace(block=2))
    monkeypatch.setattr(backend, "compile_ahead", lambda *request: None)
    platforms = []

    def lower_and_stub_call(function, static, *arrays):
        """Lower `function` instead of calling it, and return ones in the shapes of its results."""
        with backend.pin_jax_config():
            jitted_function = jax.jit(partial(function, static))
            exported_program = jax.export.export(jitted_function, platforms=["cuda", "tpu"])(
                *arrays
            )
            platforms.append(exported_program.platforms)
            if model == "curve":  # A TPU cannot bitcast float64.
                text = jax.export.export(jitted_function, platforms=["tpu"])(*arrays).mlir_module()
                assert not re.search(r"bitcast_convert.*f64", text)
            if len(platforms) == (1 if method == "GA" else 2):
                raise Lowered
            return jax.tree.map(
                lambda a: np.ones(a.shape, a.dtype), jitted_function.eval_shape(*arrays)
            )

    if MODELS[model] is None:
        problem = FunctionProblem(lambda p: (p["a"] - 1) ** 2, {"a": (0, 2)})
    else:
        problem = build_problem(Setup(bounds=(0, 2), **MODELS[model]), NOISY)
    search = prepare_search(problem, METHODS[method])
    search.place(2)
    monkeypatch.setattr(backend, "launch_program", lower_and_stub_call)
    monkeypatch.setattr(programs, "call_program", lower_and_stub_call)
    monkeypatch.setattr(backend, "call_program", lower_and_stub_call)
    with pytest.raises(Lowered):  # noqa: PT012
        states = search.advance(create_initial_states(search, 0, range(2)), 1, bool)
        search.advance(states, 1, bool)
    assert set(platforms) == {("cuda", "tpu")}
