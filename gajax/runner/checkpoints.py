"""Rate limiting for checkpoint writes."""

import threading
import time
from collections.abc import Callable

_WORK_PER_WRITE = 10  # However large the file, writing takes about a tenth of the time at most.


def throttle_calls[**Arguments](
    write: Callable[Arguments, object], seconds: float
) -> Callable[Arguments, None]:
    """Return `write`, limited to one call in `seconds` and to one thread at a time."""
    next_time, lock = time.monotonic() + seconds, threading.Lock()

    def write_if_due(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        nonlocal next_time
        start_time = time.monotonic()
        if start_time < next_time or not lock.acquire(blocking=False):
            return
        try:
            write(*args, **kwargs)
            end_time = time.monotonic()
            next_time = end_time + max(seconds, _WORK_PER_WRITE * (end_time - start_time))
        finally:
            lock.release()

    return write_if_due
