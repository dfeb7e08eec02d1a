import os
import random
import signal
import subprocess
import sys
import time

import pytest
from cases import NOISY, B
from runs import ENVIRONMENT, describe_fit, fit_arx

import gajax
from gajax.backend import placement
from gajax.runner import schedule
from gajax.storage import run_state


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.gajax"


@pytest.fixture
def stop_after(monkeypatch):
    """Return a function that makes the next search raise `error` after `slice_count` slices."""
    run_slice = schedule._Scheduler._run_time_slice

    def schedule_error(slice_count, error):
        counter = iter(range(10**9))

        def run_slice_or_raise(queue, block):
            queue.chunk_sizer.units, queue.chunk_sizer.record_call = 2, lambda *_: None
            if next(counter) == slice_count:
                raise error
            run_slice(queue, block)

        monkeypatch.setattr(schedule._Scheduler, "_run_time_slice", run_slice_or_raise)

    return schedule_error


@pytest.mark.slow
def test_resume_in_new_process_equals_uninterrupted_run(path):
    fit_arx(40).save(path)
    code = "import gajax, sys; gajax.resume(sys.argv[1], method=gajax.GA(generations=100))"
    subprocess.run([sys.executable, "-c", f"{code}.save(sys.argv[1])", path], env=ENVIRONMENT)
    assert describe_fit(gajax.load(path)) == describe_fit(fit_arx(100))


def test_resuming_twice_equals_uninterrupted_run(path):
    for generations in (25, 40, 100):
        fit = fit_arx(generations, checkpoint=path)
    assert describe_fit(fit) == describe_fit(gajax.load(path)) == describe_fit(fit_arx(100))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": NOISY | {"y": [*NOISY["y"][:7], 1]}}, "data's 'y' .* -0.859375 in row 7"),
        ({"data": {name: column[:7] for name, column in NOISY.items()}}, "had 8 rows"),
        ({"bounds": B | {"b": (0, 3)}}, r"bounds\['b'\] was \(0, 2\), and is now \(0, 3\)"),
        ({"model": "y[k] = a*y[k-1] - b*u[k-1]"}, "the formula was"),
        ({"seeds": 4}, r"seeds was range\(0, 3\), and is now range\(0, 4\)"),
        ({"seed": 1}, "seed was 0"),
        ({"method": gajax.GA(generations=50, mutation=0.1)}, ": the method's mutation was 0.01"),
        ({"method": gajax.Hybrid()}, "method was 'GA'"),
        ({"method": gajax.GA(generations=10)}, "already exceeds the limit"),
    ],
)
def test_changed_setting_is_reported_and_checkpoint_is_unchanged(change, message, path):
    fit_arx(40, checkpoint=path)
    original_bytes = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        fit_arx(40, checkpoint=path, **change)
    assert path.read_bytes() == original_bytes


def test_resume_accepts_equivalent_bounds(path):
    fit = fit_arx(40, checkpoint=path)
    bounds = {"b": [0.0, 2.0], "a": gajax.Param(-1, 1)}
    assert describe_fit(fit_arx(40, checkpoint=path, bounds=bounds)) == describe_fit(fit)


def test_truncated_checkpoint_is_reported_and_not_overwritten(path):
    fit_arx(40, checkpoint=path)
    path.write_bytes(truncated_bytes := path.read_bytes()[:2000])
    for operation in (lambda: gajax.resume(path), lambda: fit_arx(40, checkpoint=path)):
        with pytest.raises(ValueError, match=r"run\.gajax.* truncated"):
            operation()
    assert path.read_bytes() == truncated_bytes


@pytest.mark.allows_fit_warnings
@pytest.mark.parametrize("method", [gajax.GA(generations=60), gajax.Hybrid(evaluations=30_000)])
def test_checkpoint_loads_replays_and_resumes_after_interrupt(method, path, stop_after):
    uninterrupted_fit = fit_arx(method=method)
    stop_after(7, KeyboardInterrupt)
    with pytest.raises(gajax.Interrupted) as caught:
        fit_arx(method=method, checkpoint=path)
    assert describe_fit(gajax.load(path)) == describe_fit(caught.value.result)
    assert gajax.replay(path)
    assert describe_fit(gajax.resume(caught.value.result)) == describe_fit(uninterrupted_fit)
    assert (
        describe_fit(gajax.resume(path))
        == describe_fit(gajax.load(path))
        == describe_fit(uninterrupted_fit)
    )


@pytest.mark.slow
@pytest.mark.parametrize("slice_count", [0, 1, 5])
def test_blocks_resume_after_crash_at_different_steps(slice_count, path, stop_after, monkeypatch):
    monkeypatch.setattr(placement, "CPU", placement.ACCELERATOR._replace(block=4))
    uninterrupted_fit = fit_arx(80, seeds=6)
    stop_after(slice_count, MemoryError)
    with pytest.raises(MemoryError):
        fit_arx(80, seeds=6, checkpoint=path, checkpoint_every=0)
    assert describe_fit(gajax.resume(path)) == describe_fit(uninterrupted_fit)


@pytest.mark.slow
def test_ode_resumes_with_resolved_integrator(path):
    data = {"t": [0, 1, 2, 3, 4], "y": [1, 0.135335, 0.018316, 0.002479, 0.000335]}
    options = {"model": "dy/dt = -r*y", "data": data, "bounds": {"r": (0, 10)}}
    fit_arx(5, checkpoint=path, **options)
    assert describe_fit(fit_arx(20, checkpoint=path, **options)) == describe_fit(
        fit_arx(20, **options)
    )


@pytest.mark.allows_fit_warnings
def test_exhausted_time_budget_stays_exhausted_on_resume():
    fit = fit_arx(method=gajax.Hybrid(seconds=0.1))
    assert describe_fit(gajax.resume(fit)) == describe_fit(fit)
    extended_fit = gajax.resume(fit, method=gajax.Hybrid(seconds=fit.trail.spent + 0.1))
    assert sum(run.steps for run in extended_fit.runs) > sum(run.steps for run in fit.runs)
    with pytest.raises(ValueError, match="seconds was"):
        gajax.resume(fit, method=gajax.Hybrid())


def test_resume_warns_on_different_platform(monkeypatch):
    fit = fit_arx(40)
    monkeypatch.setattr(run_state, "__version__", "9.9")
    with pytest.warns(RuntimeWarning, match="gajax was"):
        assert len(gajax.resume(fit).trail.platforms) == 2


def test_invalid_path_raises_early_and_write_failure_only_warns(path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    with pytest.raises(ValueError, match="Cannot write"):
        fit_arx(2**30, checkpoint=path / "run.gajax")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.warns(RuntimeWarning, match="No space left"):
        assert describe_fit(fit_arx(40, checkpoint=path, checkpoint_every=0)) == describe_fit(
            fit_arx(40)
        )


def test_rejects_excessive_population_times_seeds():
    with pytest.raises(ValueError, match="population x seeds is too large: 100,000 seeds"):
        fit_arx(method=gajax.GA(population=100_000), seeds=100_000)


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="sends SIGKILL")
def test_randomly_killed_run_resumes_bitwise_identically(path):
    code = "import runs, sys; runs.fit_arx(20_000, checkpoint=sys.argv[1], checkpoint_every=0)"
    rng = random.Random(0)
    for _ in range(2):
        # Larger than a file with no run state.
        file_size = path.stat().st_size if path.exists() else 4000
        with subprocess.Popen([sys.executable, "-c", code, path], env=ENVIRONMENT) as process:
            while process.poll() is None and not (
                path.exists() and path.stat().st_size > file_size
            ):
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.05))
            process.kill()
        assert process.returncode == -signal.SIGKILL
    assert describe_fit(gajax.resume(path)) == describe_fit(fit_arx(20_000))
