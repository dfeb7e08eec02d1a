"""The user's cache directory, which is private and bounded in size. This module loads no JAX."""

import os
import platform
import zlib
from contextlib import suppress
from pathlib import Path

ENVIRONMENT_VARIABLE = "GAJAX_CACHE"
MAX_BYTES = 200 * 10**6


def get_private_directory() -> Path | None:
    """Return the cache directory, or None if it is not private: it holds executable programs."""
    try:
        base = Path(os.environ.get("XDG_CACHE_HOME", ""))
        directory = (base if base.is_absolute() else Path.home() / ".cache") / "gajax"
        directory.mkdir(0o700, parents=True, exist_ok=True)
        file_status = directory.lstat()
    except OSError, RuntimeError:
        return None
    is_private = os.name != "posix" or (
        file_status.st_uid == os.getuid() and not file_status.st_mode & 0o077
    )
    return directory if is_private and os.access(directory, os.W_OK) else None


def get_program_directory() -> Path | None:
    """Return the directory of this machine's compiled programs, or None if caching is off."""
    setting = os.environ.get(ENVIRONMENT_VARIABLE) or "off"
    if setting not in ("on", "off"):
        raise ValueError(f"{ENVIRONMENT_VARIABLE} must be on, off or unset, not {setting!r}.")
    directory = get_private_directory() if setting == "on" else None
    # Machines that share a home directory may have different instruction sets.
    return directory and directory / f"programs-{zlib.crc32(platform.node().encode()):08x}"


def prune_cache(directory: Path, max_bytes: int = MAX_BYTES) -> None:
    """Delete the least recently read programs of all machines, until `max_bytes` remain at most.

    JAX's size limit stops working permanently once a process is killed during a write.
    """
    with suppress(OSError):  # Another process may be pruning too.
        entries = [(path.stat(), path) for path in directory.glob("programs-*/*")]
        for file_status, path in sorted(entries, key=lambda entry: -entry[0].st_atime):
            max_bytes -= file_status.st_size
            if max_bytes < 0:
                path.unlink()
