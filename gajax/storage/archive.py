"""The file: an uncompressed zip of one JSON document and the bytes of its arrays."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import numpy as np

from gajax.storage import format_1, format_2
from gajax.storage.atomic import AnyPath, open_atomic, to_path
from gajax.storage.batch_schema import SAVED_BATCH, SavedBatch
from gajax.storage.codec import ArrayStore
from gajax.storage.fit_spec import compute_checksum
from gajax.storage.schema import SAVED_FIT, VERSION, SavedFit

type Content = SavedFit | SavedBatch

_DOCUMENT, _ARRAYS = "result.json", "arrays.bin"
# For each content type: its "kind", which names the function that creates it, and its codec.
_KINDS = {SavedFit: ("fit", SAVED_FIT), SavedBatch: ("fit_each", SAVED_BATCH)}
_READ_BYTES = 1 << 24


def write_archive(path: AnyPath, content: Content) -> None:
    """Write `content` to `path` atomically."""
    with open_atomic(path) as stream:
        write_stream(stream, content)


def write_stream(stream: BinaryIO, content: Content) -> None:
    """Write the archive of `content` to `stream`. Equal content gives equal bytes."""
    (kind, codec), arrays = _KINDS[type(content)], ArrayStore()
    document = {"format": "gajax", "version": VERSION, "kind": kind}
    document["content"] = codec.write(content, arrays)
    with zipfile.ZipFile(stream, "w") as archive:
        # An explicit ZipInfo has no modification time.
        archive.writestr(zipfile.ZipInfo(_DOCUMENT), json.dumps(document, allow_nan=False))
        header = zipfile.ZipInfo(_ARRAYS)
        header.file_size = arrays.size  # It decides whether ZIP64 is needed.
        with archive.open(header, "w") as member:
            member.writelines(arrays.iterate_bytes())


def read_archive[Expected: Content](path: AnyPath, expected: type[Expected]) -> Expected:
    """Return a file's content, which must be of the `expected` type."""
    content = read_any_archive(path)
    if not isinstance(content, expected):
        kind = _KINDS[type(content)][0]
        raise ValueError(
            f"{str(path)!r} comes from {kind}, not from {_KINDS[expected][0]}. To resume it, call "
            f"{kind} again with that checkpoint."
        )
    return content


def read_any_archive(path: AnyPath) -> Content:
    """Return the validated content of a result file or a checkpoint."""
    file = to_path(path)
    try:
        stream = file.open("rb")
    except OSError as error:
        raise ValueError(
            f"Cannot open {str(file)!r}: {error.strerror}. Specify a saved result or a checkpoint."
        ) from None
    with stream:
        return read_stream(stream, file)


def read_stream(stream: BinaryIO, name: AnyPath) -> Content:
    """Return the validated content of the archive in `stream`. Errors refer to it as `name`."""
    with wrap_read_errors(name), zipfile.ZipFile(stream) as archive:
        file_size = stream.seek(0, 2)
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            raise ValueError("it is compressed")
        if any(member.file_size > file_size for member in archive.infolist()):
            raise ValueError(f"a member declares more than the file size of {file_size:,} bytes")
        document = json.loads(archive.read(_DOCUMENT))
        if (version := document["version"]) in range(1, VERSION + 1):
            kind, content, array_bytes = (
                _get_kind(document),
                document["content"],
                _read_arrays(archive),
            )
            if document["format"] == format_2.BATCH_FORMAT:
                content, array_bytes = format_2.upgrade_batch(content, archive, array_bytes)
            elif version == 1:
                content = format_1.upgrade_fit(content, array_bytes)
            result: Content = dict(_KINDS.values())[kind].read(content, ArrayStore(array_bytes))
            return _validate_fit(result) if isinstance(result, SavedFit) else result
    raise ValueError(
        f"{str(name)!r} has format version {version!r:.20}, and this gajax reads up to version "
        f"{VERSION}. Upgrade gajax."
    )


def read_kind(path: AnyPath) -> str | None:
    """Return the name of the function that wrote a file, or None if it cannot be read."""
    with (
        suppress(OSError, ValueError),
        wrap_read_errors(path),
        zipfile.ZipFile(to_path(path)) as archive,
    ):
        if archive.getinfo(_DOCUMENT).compress_type == zipfile.ZIP_STORED:
            return _get_kind(json.loads(archive.read(_DOCUMENT)))
    return None


def _get_kind(document: Any) -> str:
    default = "fit_each" if document["format"] == format_2.BATCH_FORMAT else "fit"
    return str(document.get("kind", default))


def _read_arrays(archive: zipfile.ZipFile) -> Any:
    """Return the array bytes in one writable buffer, so that large arrays need no copy."""
    array_bytes = np.empty(archive.getinfo(_ARRAYS).file_size, np.uint8)
    with archive.open(_ARRAYS) as member:
        for start in range(0, len(array_bytes), _READ_BYTES):
            array_bytes[start : start + _READ_BYTES] = np.frombuffer(
                member.read(_READ_BYTES), np.uint8
            )
    return array_bytes


def _validate_fit(saved_fit: SavedFit) -> SavedFit:
    run_state, spec = saved_fit.trail, saved_fit.trail.job
    if spec.sha256 != compute_checksum(spec.options["model"], spec.experiments):
        raise ValueError("its data or formula no longer matches its checksum")
    if not run_state.numbers or len(run_state.states) not in (0, len(run_state.numbers)):
        raise ValueError("its runs and their states do not match")
    spec.create_problem()
    spec.create_method()
    return saved_fit


@contextmanager
def wrap_read_errors(path: AnyPath) -> Iterator[None]:
    """Convert any exception in the block to a ValueError that reports `path` as damaged."""
    try:
        yield
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0][:120]
        raise ValueError(
            f"{str(path)!r} is not a gajax result, or is truncated or corrupt ({cause}). Use a "
            "complete copy of it, or run the fit again."
        ) from error
