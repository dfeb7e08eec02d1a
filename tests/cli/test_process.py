"""The command as a separate process: its imports, its cache, and signal handling."""

import json
import os
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest
from cases import ARX, NOISY
from runs import ENVIRONMENT

import gajax
from gajax import user_cache

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs modes and signals")
FIT = ["fit", ARX, "run.csv", "--bound=a=-1:1", "--bound=b=0:2", "--seeds=2", "--json"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    pd.DataFrame(NOISY).to_csv("run.csv", index=False)


def start_command(*arguments, python=(), **variables):
    environment = ENVIRONMENT | {"XDG_CACHE_HOME": os.environ["XDG_CACHE_HOME"]} | variables
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, *python, "-m", "gajax", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, **pipes)


@pytest.mark.parametrize("arguments", [["--help"], ["fit", "--help"], ["columns", "run.csv"]])
def test_help_and_columns_do_not_import_jax(arguments):
    stdout, imports = start_command(*arguments, python=["-X", "importtime"]).communicate()
    assert ("examples:" if "--help" in arguments else "8 rows") in stdout
    assert "gajax.cli" in imports
    assert " jax" not in imports


def run_command(*arguments):
    """Run a command, and return its parsed JSON output and the number of traced programs."""
    stdout, log = start_command(*arguments, JAX_LOG_COMPILES="1").communicate()
    assert "gajax:" not in log
    return json.loads(stdout), log.count("Compiling jit(")


@pytest.mark.slow
def test_second_run_hits_cache_and_corrupt_entries_are_replaced(tmp_path):
    expected, compile_count = run_command(*FIT)
    entries = sorted(tmp_path.glob("cache/gajax/*/*"), key=lambda entry: entry.stat().st_size)
    assert len(entries) == compile_count > 0
    assert (tmp_path / "cache/gajax").stat().st_mode & 0o777 == 0o700
    assert run_command(*FIT) == (expected, 0)
    entries[1].write_bytes(entries[0].read_bytes())  # A valid entry of another program.
    entries[0].write_bytes(entries[0].read_bytes()[:-100])
    assert run_command(*FIT) == (expected, 2)
    assert run_command(*FIT) == (expected, 0)


@pytest.mark.slow
def test_corrupt_jax_cache_entry_is_deleted(tmp_path):
    arguments = *FIT, "--method=ga,generations=20"
    expected = start_command(*arguments, GAJAX_KERNELS="off").communicate()
    entry = next(tmp_path.glob("cache/gajax/*/*-cache"))
    entry.write_bytes(entry.read_bytes()[:100])
    assert start_command(*arguments, GAJAX_KERNELS="off").communicate() == expected
    assert not entry.exists()


def test_world_writable_cache_is_not_used(tmp_path):
    cache_directory = user_cache.get_private_directory()
    assert cache_directory == tmp_path / "cache/gajax"
    cache_directory.chmod(0o777)
    assert user_cache.get_private_directory() is None


def test_prune_evicts_least_recently_used_programs(tmp_path):
    (tmp_path / "programs-0").mkdir()
    for age in (2, 0, 3, 1):
        (entry := tmp_path / f"programs-0/{age}-cache").write_bytes(bytes(100))
        os.utime(entry, (1000 - age, 0))
    user_cache.prune_cache(tmp_path, 250)
    assert sorted(os.listdir(tmp_path / "programs-0")) == ["0-cache", "1-cache"]


@pytest.mark.slow
def test_sigterm_prints_partial_result_and_writes_valid_checkpoint(tmp_path):
    flags = ["--method=ga,generations=1e7", "--checkpoint=a.gajax", "--checkpoint-every=0"]
    with start_command(*FIT, *flags) as process:
        checkpoint_path = tmp_path / "a.gajax"
        while process.poll() is None and not (
            checkpoint_path.exists() and checkpoint_path.stat().st_size > 4000
        ):
            time.sleep(0.01)
        process.send_signal(signal.SIGTERM)  # Handled like SIGINT, which shells may ignore.
        stdout, err = process.communicate()
    assert process.returncode == 130
    assert err == "To continue: gajax resume a.gajax\ngajax: interrupted\n"
    assert json.loads(stdout)["interrupted"]
    assert gajax.load(checkpoint_path).params == json.loads(stdout)["params"]
