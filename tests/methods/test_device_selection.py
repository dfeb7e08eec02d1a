"""Device selection, with a mock GPU in addition to the CPU."""

import math
import re
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from cases import ARX, METHODS, NOISY, B, build_problem

import gajax
from gajax.backend import cpu_kernel
from gajax.methods import device_selection, evolution
from gajax.objective import Setup
from gajax.runs import prepare_search

GPU = SimpleNamespace(platform="gpu")


def select_platform(monkeypatch, seeds, samples, steps=1000, has_kernel=True, cores=8, **options):
    monkeypatch.setattr(device_selection, "get_available_accelerators", lambda: [GPU])
    monkeypatch.setattr(device_selection, "get_core_count", lambda: cores)
    data = {name: np.resize(column, samples) for name, column in NOISY.items()}
    problem = build_problem(Setup(model=ARX, bounds=B), data)
    problem.device = options.pop("device", None)
    workload = device_selection.Workload(240, steps, has_kernel=lambda _: has_kernel, **options)
    return device_selection.select_devices(problem, seeds, workload)[0].platform


@pytest.mark.allows_fit_warnings
@pytest.mark.parametrize(
    ("job", "expected"),
    [
        ({"seeds": 8, "samples": 200}, "cpu"),
        ({"seeds": 4096, "samples": 200, "steps": 5}, "cpu"),
        ({"seeds": 1, "samples": 200, "steps": 10**8}, "cpu"),  # Launches alone cost more.
        ({"seeds": 16_384, "samples": 2000}, "gpu"),
        ({"seeds": 256, "samples": 100_000}, "gpu"),
        ({"seeds": 16, "samples": 100_000}, "gpu"),
        ({"seeds": 16, "samples": 100_000, "has_kernel": False}, "cpu"),
        ({"seeds": 1024, "samples": 200}, "gpu"),
        ({"seeds": 1024, "samples": 200, "cores": 128}, "cpu"),
        ({"seeds": 256, "samples": 100_000, "device": "cpu"}, "cpu"),
        ({"seeds": 4096, "samples": 2000, "steps": math.inf, "seconds": 2}, "cpu"),
        ({"seeds": 4096, "samples": 2000, "steps": math.inf, "seconds": 600}, "gpu"),
    ],
)
def test_only_large_jobs_select_gpu(job, expected, monkeypatch):
    assert select_platform(monkeypatch, **job) == expected


@pytest.mark.parametrize(("seed_count", "expected"), [(1024, "gpu"), (64, "cpu")])
def test_gas_furnace_device_depends_on_seed_count(seed_count, expected, monkeypatch):
    """With 1,024 seeds this was measured at 3.9 s on 16 cores, and at 0.22 s on an H100."""
    h100 = type("Device", (), {"platform": "gpu", "compute_capability": "9.0"})()
    monkeypatch.setattr(device_selection, "get_available_accelerators", lambda: [h100])
    monkeypatch.setattr(device_selection, "get_core_count", lambda: 16)
    model = "y[k] = a*y[k-1] + b0*u[k-3] + b1*u[k-4] + b2*u[k-5] + c"
    data = {name: np.resize(column, 296) for name, column in NOISY.items()}
    search = prepare_search(build_problem(Setup(model=model, bounds=(-2, 2)), data), gajax.GA())
    workload = evolution._estimate_workload(search.config, 1000)
    assert (
        device_selection.select_devices(search.config.problem, seed_count, workload)[0].platform
        == expected
    )


@pytest.mark.parametrize(
    ("seeds", "devices", "block"),
    [(64, 4, 16), (1, 4, 1), (5, 1, 5), (1025, 1, 513), (9000, 4, 750)],
)
def test_seeds_are_distributed_evenly_over_devices(seeds, devices, block):
    assert device_selection.choose_block_size(seeds, [GPU] * devices, 1024) == block


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize(
    ("device", "message"), [("cuda:0", "device must be cpu, gpu"), ("tpu", 'Pass device="cpu"')]
)
def test_invalid_device_raises(name, device, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        gajax.fit(ARX, NOISY, bounds=B, method=METHODS[name], device=device)


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_result_reports_cpu_execution_path(monkeypatch):
    def get_execution_path(function):
        method = gajax.GA(generations=2)
        return gajax.minimize(function, B, method=method, device="cpu").platform["path"]

    monkeypatch.setattr(cpu_kernel, "is_enabled", lambda: True)
    assert get_execution_path(lambda p: p["a"] * p["b"]) == "one kernel"
    assert get_execution_path(lambda p: jnp.sort(jnp.stack([p["a"], p["b"]]))[0]) == "plain XLA"
    monkeypatch.undo()
    monkeypatch.setenv("GAJAX_KERNELS", "off")
    assert get_execution_path(lambda p: p["a"] * p["b"]) == "plain XLA"
