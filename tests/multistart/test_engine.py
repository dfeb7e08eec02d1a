"""A run depends on its seed alone, however the driver divides the work."""

import numpy as np
import pytest

import gajax
from gajax.backend import cpu_kernel, programs
from gajax.search import ChunkSizer

X = np.linspace(0, 6, 40)
DATA = {"x": X, "y": 2 * np.sin(5 * X + 1) + np.random.default_rng(0).normal(0, 0.2, 40)}
SINE = "y = a*sin(w*x + p)"


def describe_runs(fit):
    return [(run.params, run.loss, run.evaluations, run.steps) for run in fit.runs]


@pytest.mark.parametrize("method", [gajax.Hybrid(), gajax.Hybrid(evaluations=5000)])
def test_run_is_independent_of_block_size(method):
    batched_runs = describe_runs(gajax.fit(SINE, DATA, method=method, seeds=11))
    for index in 0, 6, 10:
        single_fit = gajax.fit(SINE, DATA, method=method, seeds=range(index, index + 1))
        assert describe_runs(single_fit) == [batched_runs[index]]


def test_run_is_independent_of_steps_per_call(monkeypatch):
    expected = describe_runs(gajax.fit(SINE, DATA, seeds=2))
    monkeypatch.setattr(ChunkSizer, "units", property(lambda _: 1, lambda *_: None), raising=False)
    assert describe_runs(gajax.fit(SINE, DATA, seeds=2)) == expected


@pytest.mark.slow
def test_every_program_of_fit_each_is_one_cpu_kernel(monkeypatch):
    monkeypatch.setattr(programs, "_programs", {})
    assert gajax.fit_each(SINE, DATA | {"y": DATA["y"][None]}).ok.all()
    calls = [future.result().run for future in programs._programs.values()]
    assert len(calls) >= 3
    assert all(isinstance(call, cpu_kernel.Kernel) for call in calls)
