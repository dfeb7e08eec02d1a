import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from cases import ARX, METHODS, NOISY, B, summarize_runs
from runs import ENVIRONMENT

import gajax
from gajax.backend import placement
from gajax.runner import create_run_keys, schedule


@pytest.mark.allows_fit_warnings
@pytest.mark.parametrize("method", [gajax.GA(generations=10**7), gajax.Hybrid(evaluations=10**12)])
@pytest.mark.usefixtures("ctrl_c")
@pytest.mark.slow
def test_sigint_returns_incumbent(method, monkeypatch):
    run_slice, slice_counter = schedule._Scheduler._run_time_slice, iter(range(10**9))

    def run_slice_and_interrupt(queue, block):
        run_slice(queue, block)
        if next(slice_counter) == 9:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    monkeypatch.setattr(schedule._Scheduler, "_run_time_slice", run_slice_and_interrupt)
    with pytest.raises(KeyboardInterrupt) as exception_info:
        gajax.fit(ARX, NOISY, bounds=B, method=method)
    result = exception_info.value.result
    assert result.interrupted
    assert "INTERRUPTED" in str(result)
    assert result.best.stop_reason == "interrupted"
    assert result.loss == pytest.approx(0.2086, rel=0.02)
    assert not gajax.fit(ARX, NOISY, bounds=B).interrupted


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_accelerator_config_gives_same_losses(name, monkeypatch):
    def run_fit(seeds):
        return gajax.fit(ARX, NOISY, bounds=B, method=METHODS[name], seeds=seeds)

    baseline = run_fit(6)
    monkeypatch.setattr(placement, "CPU", placement.ACCELERATOR._replace(block=4))
    blocked_fit = run_fit(6)
    assert [r.loss for r in blocked_fit.runs] == pytest.approx(
        [r.loss for r in baseline.runs], rel=1e-5
    )
    assert summarize_runs(run_fit(range(5, 6)).runs) == summarize_runs(blocked_fit.runs[5:])


@pytest.mark.slow
def test_four_devices_give_bitwise_equal_runs():
    code = (
        "import jax; jax.config.update('jax_num_cpu_devices', 4); from cases import *;"
        "print([summarize_runs(gajax.fit(ARX, NOISY, bounds=B, method=m, seeds=6).runs)"
        " for m in METHODS.values()])"
    )
    expected = [
        summarize_runs(gajax.fit(ARX, NOISY, bounds=B, method=m, seeds=6).runs)
        for m in METHODS.values()
    ]
    assert subprocess.check_output(
        [sys.executable, "-c", code], env=ENVIRONMENT, text=True
    ).strip() == str(expected)


@pytest.mark.slow
def test_64_seeds_in_blocks_use_all_of_four_devices():
    code = """
import jax; jax.config.update('jax_num_cpu_devices', 4)
from cases import *
from gajax.backend import stack_seeds, placement
placement.CPU, used = placement.ACCELERATOR._replace(unroll=1), set()
def record_block(states, size):
    block, indices = stack_seeds(states, size)
    used.add((block.pool.device.id, len(block.pool)))
    return block, indices
gajax.backend.stack_seeds = record_block
gajax.fit(ARX, NOISY, bounds=B, method=METHODS['GA'], seeds=64)
print(sorted(used))
"""
    output = subprocess.check_output([sys.executable, "-c", code], env=ENVIRONMENT, text=True)
    assert output.strip() == str([(device, 16) for device in range(4)])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_64_seeds_on_100_000_samples_stay_under_1_gb():
    code = (
        "from cases import *; import numpy as np;"
        "data = {name: np.resize(column, 100_000) for name, column in NOISY.items()};"
        "gajax.fit(ARX, data, bounds=B, method=gajax.GA(generations=3), seeds=64);"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    assert int(subprocess.check_output([sys.executable, "-c", code], env=ENVIRONMENT)) < 10**6


def test_progress_bar_is_shown_only_on_request(capsys):
    gajax.fit(ARX, NOISY, bounds=B, method=METHODS["GA"])
    assert capsys.readouterr() == ("", "")
    gajax.fit(ARX, NOISY, bounds=B, method=METHODS["GA"], progress=True)
    assert "generations" in capsys.readouterr().err


@pytest.mark.parametrize("seed", [0, 12345, 2**100 + 1, 2**130])
def test_run_keys_match_numpy_seed_sequence(seed):
    run_indices = range(2**32 - 70, 2**32)
    expected = [np.random.SeedSequence(seed, spawn_key=(n,)).generate_state(2) for n in run_indices]
    np.testing.assert_array_equal(create_run_keys(seed, run_indices), expected)
