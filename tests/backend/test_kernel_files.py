"""Different kernels must never have the same cache path."""

import os

import jax
import numpy as np
import pandas as pd
import pytest
from cases import ARX, NOISY

import gajax
from gajax.backend import kernel_cache
from gajax.objective import Setup
from gajax.objective.simulation import Simulation
from gajax.pipeline.context import read_problem

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs modes")


@pytest.fixture(autouse=True)
def enable_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("GAJAX_CACHE", "on")


def get_cache_path(
    model=ARX, data=NOISY, function=Simulation.compute_losses, batch_size=8, **options
):
    problem = read_problem(Setup(model=model, **options), data)
    arrays = np.zeros((len(problem.space), batch_size)), problem.data
    return kernel_cache.get_cache_path(function, problem.objective, arrays)


def test_cache_path_depends_on_all_compilation_inputs(monkeypatch):
    paths = [
        get_cache_path(),
        get_cache_path(ARX + " + 1"),
        get_cache_path(ARX + " + 1.000000000000001"),
        get_cache_path(data=pd.DataFrame(NOISY).assign(b=1.0)),
        get_cache_path(data={name: np.resize(x, 5000) for name, x in NOISY.items()}),
        get_cache_path(function=Simulation.compute_predictions),
        get_cache_path(batch_size=4),
        get_cache_path(loss="mae"),
        get_cache_path(initial="rest"),
        get_cache_path(prediction="filtered"),
        get_cache_path(bounds={"a": 0.5}),
    ]
    assert get_cache_path(data={name: 2 * np.array(x) for name, x in NOISY.items()}) == paths[0]
    with jax.default_matmul_precision("bfloat16"):
        paths.append(get_cache_path())
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_max_isa=AVX2")
    paths.append(get_cache_path())
    assert all(paths)
    assert len(set(paths)) == len(paths)


def test_cache_key_depends_on_source_and_jax_version(tmp_path, monkeypatch):
    def compute_fingerprint(source):
        (tmp_path / "module.py").write_text(source)
        os.utime(tmp_path / "module.py", (0, 0))
        return kernel_cache._describe_environment.__wrapped__()

    monkeypatch.setattr(kernel_cache, "_PACKAGE_DIRECTORY", tmp_path)
    original_fingerprint = compute_fingerprint("a")
    assert original_fingerprint == compute_fingerprint("a") != compute_fingerprint("b")
    monkeypatch.setattr(jax, "__version__", "0.0.1")
    assert compute_fingerprint("a") != original_fingerprint


def test_user_code_has_no_cache_path():
    class Euler(gajax.Integrator):
        pass

    decay = "dy/dt = -r*y", {"t": np.arange(5.0), "y": np.ones(5)}
    assert get_cache_path(*decay)
    assert get_cache_path(*decay, integrator=Euler()) is None
    assert get_cache_path(loss=lambda predicted, measured: abs(predicted - measured)) is None
    assert (
        get_cache_path(function=lambda objective, *arrays: objective.compute_losses(*arrays))
        is None
    )


def test_cache_is_disabled_by_default(monkeypatch):
    monkeypatch.delenv("GAJAX_CACHE")
    assert get_cache_path() is None
    monkeypatch.setenv("GAJAX_CACHE", "yes")
    with pytest.raises(ValueError, match="GAJAX_CACHE must be on, off or unset"):
        get_cache_path()
