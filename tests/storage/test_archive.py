import json
import math
import os
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from gajax import storage
from gajax.storage import archive
from gajax.storage.codec import ArrayStore, CodePlaceholder, copy_as_stored, create_setting_codec

FORMAT_1_DIRECTORY = Path(__file__).with_name("format-1")


@dataclass
class Pair:
    left: object
    right: object


CODEC = create_setting_codec(pair=Pair)


@pytest.fixture(scope="module")
def format_1_archives():
    return [
        archive.read_any_archive(FORMAT_1_DIRECTORY / name) for name in ("ga.gajax", "curve.gajax")
    ]


def read_model(path):
    return archive.read_any_archive(path).trail.job.options["model"]


def test_values_round_trip_with_types_and_bits():
    floats = [0.1, -0.0, 5e-324, math.inf, -math.inf, math.nan]
    arrays = [np.float32(0.1), np.zeros((), bool), np.arange(6, dtype=np.uint32).reshape(2, 3).T]
    pair = Pair({"τ": floats, "dict": (2**70, None, slice(3, None))}, arrays)
    text = json.dumps(CODEC.write(pair, written := ArrayStore()), allow_nan=False)
    assert repr(CODEC.read(json.loads(text), ArrayStore(written.to_bytes()))) == repr(pair)


def test_code_is_never_stored():
    assert copy_as_stored(math.sin, CODEC) == CodePlaceholder("sin")
    assert copy_as_stored(Pair(1, 2), CODEC) == Pair(1, 2)
    assert copy_as_stored(Pair(1, math.sin), CODEC) == CodePlaceholder("Pair")


@pytest.mark.parametrize(
    "content",
    [
        {"Unlisted": {}},
        {"array": ["O", [1], 0]},
        {"array": ["<f8", [10**12], 0]},
        [{"array": ["<f8", [4], 0]}] * 2,
    ],
)
def test_unlisted_classes_and_invalid_arrays_are_rejected(content):
    with pytest.raises(ValueError, match="corrupt"), archive.wrap_read_errors("a"):
        CODEC.read(content, ArrayStore(bytes(32)))


def test_newer_format_error_names_both_versions(tmp_path):
    with zipfile.ZipFile(tmp_path / "a", "w") as file:
        file.writestr("result.json", json.dumps({"version": 7}))
        file.writestr("arrays.bin", b"")
    with pytest.raises(ValueError, match="version 7, and this gajax reads up to version 3"):
        archive.read_any_archive(tmp_path / "a")


def test_failed_write_preserves_old_file_and_leaves_no_temporary_file(
    format_1_archives, tmp_path, monkeypatch
):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    archive.write_archive(tmp_path / "a", format_1_archives[0])
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(ValueError, match="No space left"):
        archive.write_archive(tmp_path / "a", format_1_archives[1])
    assert read_model(tmp_path / "a") == read_model(FORMAT_1_DIRECTORY / "ga.gajax")
    assert os.listdir(tmp_path) == ["a"]


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_write_preserves_permissions_and_symlinks(format_1_archives, tmp_path):
    (tmp_path / "a").touch(0o600)
    (tmp_path / "link").symlink_to("a")
    archive.write_archive(tmp_path / "link", format_1_archives[1])
    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o600
    assert read_model(tmp_path / "a") == read_model(FORMAT_1_DIRECTORY / "curve.gajax")


@pytest.mark.parametrize("name", ["", "missing/a"])
def test_unwritable_path_error_names_path(name, tmp_path):
    with pytest.raises(ValueError, match=f"Cannot write .*{tmp_path.name}"):
        storage.check_writable(tmp_path / name)
