"""The worker threads of every parallel job: seeds, chunks of data sets, and resamples."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from gajax import backend

_POLL_SECONDS = 0.1  # On Windows, a wait with no timeout ignores Ctrl-C.
_SHUTDOWN_SECONDS = 2.0  # After Ctrl-C, a worker that takes longer (it compiles) is abandoned.

_interrupt_event: ContextVar[threading.Event | None] = ContextVar("interrupt_event", default=None)


@contextmanager
def use_interrupt_event(event: threading.Event) -> Iterator[None]:
    """In this context, the pools that the current thread runs treat `event` as Ctrl-C."""
    token = _interrupt_event.set(event)
    try:
        yield
    finally:
        _interrupt_event.reset(token)


class WorkerPool:
    """A thread for each of `devices`. The caller only waits, so Ctrl-C never splits a task."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self._devices = devices
        self._errors: list[BaseException] = []

    @property
    def is_cancelled(self) -> bool:
        """Whether the user has interrupted, or a worker has failed."""
        return bool(self._errors)

    def raise_if_cancelled(self) -> bool:
        """Abort the calling worker's task if the pool is cancelled. Otherwise return False."""
        if self._errors:
            raise CancelledError
        return False

    def run_workers(self, run_task: Callable[[Any], bool]) -> bool:
        """Call `run_task(device)` in each thread until it returns False.

        Return whether the user interrupted. A worker's exception is raised here.
        """
        exit_events = [threading.Event() for _ in self._devices]
        try:
            for device, has_exited in zip(self._devices, exit_events, strict=True):
                arguments = run_task, device, has_exited
                threading.Thread(
                    target=self._run_worker, args=arguments, name="gajax-worker"
                ).start()
            _wait_for_all(exit_events, math.inf, _interrupt_event.get())
        except KeyboardInterrupt as interrupt:
            self._errors.append(interrupt)
            _wait_for_all(exit_events, time.monotonic() + _SHUTDOWN_SECONDS)
        for error in self._errors:
            if not isinstance(error, KeyboardInterrupt | CancelledError):
                raise error
        return self.is_cancelled

    def map_tasks[Task, Result](
        self,
        compute: Callable[[Task, Any], Result],
        tasks: Iterable[Task],
        store: Callable[[Task, Result], None],
    ) -> None:
        """Call `store(task, compute(task, device))` for each task, one `store` at a time.

        Nothing is stored after this returns, or raises KeyboardInterrupt.
        """
        pending_tasks, lock = deque(tasks), threading.Lock()
        self._devices = self._devices[: len(pending_tasks)]

        def run_task(device: Any) -> bool:
            with lock:
                if not pending_tasks:
                    return False
                task = pending_tasks.popleft()
            result = compute(task, device)
            with lock:
                self.raise_if_cancelled()
                store(task, result)
            return True

        if self.run_workers(run_task):
            with lock:
                raise KeyboardInterrupt

    def _run_worker(
        self, run_task: Callable[[Any], bool], device: Any, has_exited: threading.Event
    ) -> None:
        try:
            with backend.use_device(device):
                while not self._errors and run_task(device):
                    pass
        except BaseException as error:
            self._errors.append(error)
        finally:
            has_exited.set()


def _wait_for_all(
    events: list[threading.Event], deadline: float, interrupt: threading.Event | None = None
) -> None:
    for event in events:
        while not event.wait(_POLL_SECONDS) and time.monotonic() < deadline:
            if interrupt and interrupt.is_set():
                raise KeyboardInterrupt
