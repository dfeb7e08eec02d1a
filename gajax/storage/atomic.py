"""Atomic file writes: after a crash, a file has either its old content or its new content.

A file is replaced only by one of the same kind, so a mistyped path cannot overwrite measurements.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

AnyPath = str | os.PathLike[str]

# Predictions have no distinctive header, so their number format distinguishes them from
# measurements.
PREDICTION_FORMAT = "%.16e"
WAV_SIGNATURE = b"LIST\x12\0\0\0INFOISFT\x06\0\0\0gajax\0"
_SIGNATURE_BYTES = 1 << 16
# The pattern that identifies each kind of file that gajax writes, in its first and last bytes.
_SIGNATURES = {
    "result": rb"PK\x03\x04.{26}result\.json",
    "page": rb'<!DOCTYPE html>.*<body class="gajax">',
    "plot": rb"(\x89PNG|%PDF|<\?xml).*Matplotlib",
    "table of parameters": rb"parameter,value,stderr,lower,upper",
    "table of fits": rb"[^\n]*_stderr,loss,status\r?\n",
    "table of methods": rb"method,median,lower_quartile",
    "table of predictions": rb'[^\n]*\n[,"\r\n]*(-?\d\.\d{16}e[-+]\d+(,+|,*\r?\n))+(?<=\n)',
    "JSON summary": rb'\{"(params|leader|equation)": .*"warnings": \[',
    "sound": rb"RIFF.*" + re.escape(WAV_SIGNATURE) + rb"\Z",
}


@contextmanager
def open_atomic(path: AnyPath) -> Iterator[BinaryIO]:
    """Yield a stream whose content replaces `path` once it is completely written to disk."""
    with _open_temporary_file(path) as (target, temporary_path, stream):
        yield stream
        stream.flush()
        os.fsync(stream.fileno())
        stream.close()
        _check_replaceable(path, _detect_file_kind(temporary_path))
        os.replace(temporary_path, target)


def check_writable(path: AnyPath, kind: str = "result") -> None:
    """Raise ValueError, before any search, if `open_atomic` could not write a `kind` to `path`."""
    with _open_temporary_file(path):
        _check_replaceable(path, kind)


def is_nonempty_file(path: AnyPath) -> bool:
    """Return whether `path` exists and is not empty."""
    return to_path(path).exists() and to_path(path).stat().st_size > 0


def to_path(path: AnyPath) -> Path:
    """Validate `path`, and return it as a `Path` with "~" expanded."""
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"Expected the path of a file, not {path!r}.")
    return Path(os.path.expanduser(path))


def _check_replaceable(path: AnyPath, kind: str | None) -> None:
    if is_nonempty_file(path) and (kind is None or _detect_file_kind(to_path(path)) != kind):
        raise ValueError(
            f"{os.fspath(path)!r} already exists and is not a gajax {kind or 'file'}, so it is "
            "not overwritten. Specify a different path, or delete the file first."
        )


def _detect_file_kind(file: Path) -> str | None:
    with file.open("rb") as stream:
        head_and_tail = stream.read(_SIGNATURE_BYTES)
        stream.seek(max(stream.tell(), file.stat().st_size - _SIGNATURE_BYTES))
        head_and_tail += stream.read()
    return next(
        (
            kind
            for kind, signature in _SIGNATURES.items()
            if re.match(signature, head_and_tail, re.DOTALL)
        ),
        None,
    )


@contextmanager
def _open_temporary_file(path: AnyPath) -> Iterator[tuple[Path, Path, BinaryIO]]:
    target = Path(os.path.realpath(to_path(path)))  # A link keeps pointing at the file.
    temporary_path = target.parent / f".{target.name[:40]}.{os.urandom(4).hex()}.tmp"
    try:
        if target.exists() and not target.is_file():
            raise OSError("it is a directory or a device")
        if target.exists() and not os.access(target, os.W_OK):
            raise OSError("it is read-only")
        with temporary_path.open("xb") as stream:
            if target.exists():
                shutil.copymode(target, temporary_path)
            yield target, temporary_path, stream
    except OSError as error:
        raise ValueError(
            f"Cannot write {os.fspath(path)!r}: {error.strerror or error}. Specify a file in a "
            "directory that exists, is writable, and has free space."
        ) from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()
