"""Measures how long callers wait for compilation."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class CompileClock:
    """Wall-clock time during which at least one thread is waiting. Overlaps count once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting_count, self._start_time = 0, 0.0
        self.seconds = 0.0

    @contextmanager
    def measure_wait(self) -> Iterator[None]:
        with self._lock:
            if not self._waiting_count:
                self._start_time = time.perf_counter()
            self._waiting_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._waiting_count -= 1
                if not self._waiting_count:
                    self.seconds += time.perf_counter() - self._start_time


COMPILE_CLOCK = CompileClock()
