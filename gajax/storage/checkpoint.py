"""The checkpoint file of a search, and its lock."""

import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

lazy import filelock

from gajax.storage import archive
from gajax.storage.atomic import AnyPath, check_writable, to_path
from gajax.validation import check_number

CHECKPOINT_SECONDS = 10.0


class CheckpointFile(NamedTuple):
    """A checkpoint's path, and the seconds between its updates."""

    path: Path
    seconds: float

    def write_content(self, content: archive.Content) -> None:
        """Write `content`. On failure, warn and keep the previous file, so the search continues."""
        try:
            archive.write_archive(self.path, content)
        except ValueError as error:
            warnings.warn(f"A checkpoint was not written. {error}", RuntimeWarning, stacklevel=1)


@contextmanager
def lock_checkpoint(path: AnyPath | None, seconds: float) -> Iterator[CheckpointFile | None]:
    """Validate the checkpoint arguments, and yield the file locked against other jobs, or None."""
    check_number("checkpoint_every", seconds, 0, math.inf)
    if path is None:
        yield None
        return
    check_writable(path, kind="result")
    file = Path(os.path.realpath(to_path(path)))
    # The operating system releases the lock when its process ends, so a killed job can be
    # restarted.
    lock = filelock.FileLock(file.with_name(f".{file.name}.lock"), timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise ValueError(
            f"Another job is using the checkpoint {os.fspath(path)!r}. Use a separate checkpoint "
            "file per job, and merge the results."
        ) from None
    try:
        yield CheckpointFile(to_path(path).absolute(), seconds)
    finally:
        with suppress(OSError):
            os.unlink(lock.lock_file)
        lock.release()
