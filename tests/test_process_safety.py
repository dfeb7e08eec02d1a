"""Checkpoint locking, pickling, memory use and interruption."""

import copy
import multiprocessing
import pickle
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from cases import ARX, LINE_DATA, NOISY
from runs import ENVIRONMENT, describe_fit, fit_arx

import gajax
from gajax.multistart.engine import Engine
from gajax.storage.checkpoint import lock_checkpoint


def test_concurrent_job_on_same_checkpoint_raises(tmp_path):
    with (
        lock_checkpoint(tmp_path / "a", 10),
        pytest.raises(ValueError, match="Another job is using"),
    ):
        fit_arx(seeds=range(2, 4), checkpoint=tmp_path / "a")
    fit_arx(seeds=range(2), checkpoint=tmp_path / "a")
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


@pytest.mark.allows_fit_warnings
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item))])
def test_results_round_trip_through_pickle_and_deepcopy(clone):
    fit = fit_arx()
    assert (
        describe_fit(clone(fit))
        == describe_fit(clone(gajax.Interrupted(fit)).result)
        == describe_fit(fit)
    )
    assert clone(fit).simulate(NOISY).equals(fit.simulate(NOISY))
    python_fit = gajax.fit(
        gajax.Model(lambda p, s, row: (s, p["a"] * row["x"]), ["a"]), LINE_DATA, seeds=1
    )
    assert str(clone(python_fit)) == str(python_fit)


@pytest.mark.slow
def test_spawn_pool_returns_fit():
    with multiprocessing.get_context("spawn").Pool(1) as process_pool:
        assert describe_fit(process_pool.apply(gajax.fit, (ARX, NOISY))) == describe_fit(
            gajax.fit(ARX, NOISY)
        )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_3000_experiments_use_under_1_gb():
    code = """
import gajax, numpy as np
random, group = np.random.default_rng(0), np.arange(12_000) // 4
x, c = random.normal(size=12_000), random.normal(size=3000)
data, own = {"g": group, "x": x, "y": 2 * x + c[group]}, gajax.Param(per_experiment=True)
fit = gajax.fit("y = a*x + c", data, by="g", bounds={"c": own})
assert np.allclose(list(fit.params.values()), [2, *c])
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    assert int(subprocess.check_output([sys.executable, "-c", code], env=ENVIRONMENT)) < 10**6


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_bounded_per_experiment_fit_matches_dense_solver():
    from scipy.optimize import lsq_linear

    random, group = np.random.default_rng(0), np.arange(240) // 4
    x = random.normal(size=240)
    y = 2 * x + random.normal(size=60)[group] + random.normal(0, 0.1, 240)
    bounds = {"c": gajax.Param(-0.5, 0.5, per_experiment=True)}
    fit = gajax.fit("y = a*x + c", {"g": group, "x": x, "y": y}, by="g", bounds=bounds)
    upper_bounds = np.append(np.inf, np.full(60, 0.5))
    expected = lsq_linear(
        np.column_stack([x, np.eye(60)[group]]), y, (-upper_bounds, upper_bounds), "bvls"
    )
    assert list(fit.params.values()) == pytest.approx(expected.x, abs=1e-7)


@pytest.mark.allows_fit_warnings
@pytest.mark.usefixtures("ctrl_c")
def test_sigint_during_calibration_returns_incumbent(monkeypatch):
    solve, signal_lock = Engine.solve_stage, threading.Lock()

    def interrupt_and_solve(self, groups, *arguments):
        if signal_lock.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        while not groups.budget.poll_cancellation():
            threading.Event().wait(0.01)
        return solve(self, groups, *arguments)

    t = np.arange(20.0)
    arguments = "dy/dt = -r*y", {"t": t, "y": np.exp(-0.3 * t) + 0.01 * np.sin(9 * t)}
    uninterrupted_fit = gajax.fit(*arguments)
    with monkeypatch.context() as patch, pytest.raises(gajax.Interrupted) as exception_info:  # noqa: PT012
        patch.setattr(Engine, "solve_stage", interrupt_and_solve)
        gajax.fit(*arguments)
    result = exception_info.value.result
    assert result.interrupted
    assert np.isfinite(result.loss)
    assert describe_fit(gajax.resume(result)) == describe_fit(uninterrupted_fit)
