"""Faster tracing and lowering, which run in Python and take a third of a first fit's latency."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import jax

_LOCK_TIMEOUT_SECONDS = 2.0
_trace_lock = threading.RLock()


@contextmanager
def hold_trace_lock() -> Iterator[None]:
    """Serialize tracing, so that XLA compiles one program while Python traces the next.

    Garbage collection is paused meanwhile, as it would scan all of JAX's objects and free few.
    """
    has_lock = _trace_lock.acquire(
        timeout=_LOCK_TIMEOUT_SECONDS
    )  # The holder may be waiting for this trace.
    should_pause_gc = has_lock and gc.isenabled()
    try:
        if should_pause_gc:
            gc.disable()
        yield
    finally:
        if should_pause_gc:
            gc.enable()
        if has_lock:
            _trace_lock.release()


def inline_jit_calls[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate `function` to trace jax.numpy calls inline. Nested `jit`s take twice as long.

    Use it only for gajax's internal arithmetic. A loop inside must go through `trace_loop`, or JAX
    unrolls it.
    """

    @wraps(function)
    def call_inlined(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.disable_jit():
            return function(*args, **kwargs)

    return call_inlined


def trace_loop(loop: Callable[..., Any], *arguments: Any) -> Any:
    """Call the `lax` function `loop` without unrolling it, even within `inline_jit_calls`.

    Callable `arguments` are wrapped in `inline_jit_calls`.
    """
    with jax.disable_jit(False):
        return loop(
            *(
                inline_jit_calls(argument) if callable(argument) else argument
                for argument in arguments
            )
        )
