"""A disk cache of kernels, keyed by all compilation inputs, so that a hit also skips tracing."""

import dataclasses
import hashlib
import os
import pickle
import platform
import sys
import time
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache
from itertools import takewhile
from pathlib import Path
from types import FunctionType
from typing import Any

import jax
import numpy as np
from jaxlib import version

from gajax import user_cache

_DIGEST_BYTES = 32
_PROCESSOR_LINES = ("model", "cpu family", "flags", "Features", "CPU part")
_PACKAGE_DIRECTORY, _IMPORT_TIME = Path(user_cache.__file__).parent, time.time()


class _UncacheableError(Exception):
    """A program depends on a value with no stable key, such as a user's function."""


def get_cache_path(function: Callable[..., Any], static: Hashable, arrays: Any) -> Path | None:
    """Return the kernel's cache path for `function(static, *arrays)`, or None if uncacheable."""
    directory = user_cache.get_program_directory()
    if directory is None:
        return None
    array_specs = jax.tree.map(lambda leaf: f"{leaf.dtype}{leaf.shape}", arrays)
    # The cache settings affect only JAX's cache, not the program.
    settings = [(k, repr(v)) for k, v in sorted(jax.config.values.items()) if "cache" not in k]
    try:
        key = _serialize_key((function, static, array_specs))
        key += repr((_describe_environment(), settings, os.environ.get("XLA_FLAGS")))
    except _UncacheableError, OSError, RecursionError:
        return None
    return directory / f"kernel-{hashlib.sha256(key.encode()).hexdigest()}"


def read_entry(path: Path) -> Any:
    """Return the value stored at `path`, or None if the file is missing or corrupt."""
    with suppress(OSError):
        content = path.read_bytes()
        if content[:_DIGEST_BYTES] == _compute_digest(path, content[_DIGEST_BYTES:]):
            os.utime(path)  # Many file systems do not update the access time.
            return pickle.loads(content[_DIGEST_BYTES:])
    return None


def write_entry(path: Path, value: Any) -> None:
    """Store `value` at `path` with a digest that detects partial writes. OSError is ignored."""
    content = pickle.dumps(value)
    with suppress(OSError):
        path.parent.mkdir(0o700, exist_ok=True)
        path.write_bytes(_compute_digest(path, content) + content)
        user_cache.prune_cache(path.parent.parent)


def _compute_digest(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _serialize_key(value: Any) -> str:
    """Return a string that identifies `value` uniquely, and is the same in every process.

    Functions and classes are accepted only from gajax, whose source is part of the key.
    """
    value_type = type(value)
    if value is None or value_type in (bool, int, float, complex, str, bytes):
        return repr(value)
    if isinstance(value, np.generic):
        return f"{value.dtype}:{value.tobytes()!r}"
    if isinstance(value, type | FunctionType):
        return _get_qualified_name(value)
    name = (
        value_type.__name__
        if value_type in (tuple, list, dict, frozenset)
        else _get_qualified_name(value_type)
    )
    if isinstance(value, Enum):
        return f"{name}.{value.name}"
    if isinstance(value, frozenset):
        return f"{name}({','.join(sorted(map(_serialize_key, value)))})"
    if isinstance(value, Mapping):
        value = value.items()
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif hasattr(value, "persistent_cache_key"):
        value = value.persistent_cache_key
    elif not isinstance(value, tuple | list):
        raise _UncacheableError
    return f"{name}({','.join(map(_serialize_key, value))})"


def _get_qualified_name(definition: Any) -> str:
    module, name = definition.__module__, definition.__qualname__
    resolved_object: Any = sys.modules.get(module) if module.partition(".")[0] == "gajax" else None
    for attribute_name in name.split("."):  # A closure cannot be resolved by name.
        resolved_object = getattr(resolved_object, attribute_name, None)
    if resolved_object is not definition:
        raise _UncacheableError
    return f"{module}.{name}"


@cache
def _describe_environment() -> tuple[str, ...]:
    """Return the hash of gajax's source, the library versions and the processor description."""
    files, source_hash = sorted(_PACKAGE_DIRECTORY.rglob("*.py")), hashlib.sha256()
    # The source files differ from the imported code.
    if not files or max(file.stat().st_mtime for file in files) > _IMPORT_TIME:
        raise _UncacheableError
    for file in files:
        source_hash.update(file.read_bytes())
    processor = [platform.machine(), platform.node()]
    with suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as lines:
        first_core_lines = takewhile(str.strip, lines)
        processor += [line for line in first_core_lines if line.startswith(_PROCESSOR_LINES)]
    versions = sys.version, np.__version__, jax.__version__, version.__version__
    return source_hash.hexdigest(), *versions, *processor
