import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from cases import ARX, METHODS, NOISY, B, summarize_runs

import gajax

UNSHARE_COMMAND = ["unshare", "--map-root-user", "--net", "--uts"]


@pytest.mark.slow
def test_two_processes_match_single_process_and_stop_together(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE_COMMAND, "true"]).returncode:
        pytest.skip("cannot make a network namespace for the two processes")
    # A proxy would route the processes' connections outside loopback.
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    command = [*UNSHARE_COMMAND, sys.executable, Path(__file__).with_name("hosts_job.py"), tmp_path]
    subprocess.run(command, env=environment | {"PYTHONPATH": os.pathsep.join(sys.path)}, check=True)

    single_process_fits = {
        name: gajax.fit(ARX, NOISY, bounds=B, method=method, seeds=6)
        for name, method in METHODS.items()
    }
    expected = [summarize_runs(fit.runs) for fit in single_process_fits.values()]
    expected += [summarize_runs(single_process_fits["Hybrid"].runs[:1]), "In process 1:"]
    expected += ["In process 1: ZeroDivisionError()", ["interrupted"] * 2]
    assert (tmp_path / "0.txt").read_text() == (tmp_path / "1.txt").read_text() == str(expected)
    assert summarize_runs(gajax.load(tmp_path / "GA").runs) == expected[0]


@pytest.mark.slow
def test_fit_on_hosts_runs_without_cluster():
    assert summarize_runs(gajax.fit_on_hosts(ARX, NOISY).runs) == summarize_runs(
        gajax.fit(ARX, NOISY).runs
    )
