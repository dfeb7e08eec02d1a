"""The command line's persistent compilation cache, which is enabled by default."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from gajax import user_cache

_FALSE_VALUES = ("0", "f", "false", "n", "no", "off")  # As JAX reads its settings.
_size_limits: list[int] = []  # In bytes. Empty unless the command manages the cache.


@contextmanager
def use_compilation_cache() -> Iterator[None]:
    """Enable gajax's kernel cache and JAX's compilation cache. JAX must not be imported yet."""
    is_disabled = os.environ.get("JAX_ENABLE_COMPILATION_CACHE", "1").lower() in _FALSE_VALUES
    has_custom_directory = "JAX_COMPILATION_CACHE_DIR" in os.environ
    os.environ.setdefault(
        user_cache.ENVIRONMENT_VARIABLE, "off" if is_disabled or has_custom_directory else "on"
    )
    directory = (
        user_cache.get_program_directory()
        if os.environ[user_cache.ENVIRONMENT_VARIABLE] == "on"
        else None
    )
    if directory is None or has_custom_directory:
        yield
        return
    _size_limits[:] = [user_cache.MAX_BYTES]
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    try:
        yield
    finally:
        if "jax" in sys.modules:
            user_cache.prune_cache(directory.parent, min(_size_limits))


def handle_cache_warning(warning: str) -> bool:
    """Return whether `warning` is JAX's about the cache, and if so clear the cache at exit.

    JAX recompiles when it reads a truncated entry, but never replaces that entry.
    """
    if _size_limits and "persistent compilation cache" in warning:
        _size_limits.append(0)
        return True
    return False
