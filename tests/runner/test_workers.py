"""The worker pool that seeds, chunks and resamples share."""

import threading
import time

import pytest

from gajax import backend
from gajax.runner import WorkerPool, throttle_calls


def create_pool():
    return WorkerPool(backend.get_devices()[:1] * 2)


def test_map_stores_each_result_once():
    results = []
    create_pool().map_tasks(lambda task, _: task**2, range(50), lambda *pair: results.append(pair))
    assert sorted(results) == [(task, task**2) for task in range(50)]


@pytest.mark.allows_fit_warnings
@pytest.mark.parametrize("error_type", [ValueError, KeyboardInterrupt])
def test_an_exception_cancels_the_other_worker_and_discards_its_result(error_type):
    pool, results, has_started = create_pool(), {}, threading.Event()

    def compute(task, _):
        if task == 0:
            assert has_started.wait(60)
            raise error_type
        has_started.set()
        while not pool.is_cancelled:
            time.sleep(0.001)

    with pytest.raises(error_type):
        pool.map_tasks(compute, range(10), results.__setitem__)
    assert results == {}


def test_throttle_skips_calls_within_its_interval():
    calls = []
    throttle_calls(calls.append, 3600)("early")
    throttle_calls(calls.append, 0)("due")
    assert calls == ["due"]
