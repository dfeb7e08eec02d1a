"""Process latency, compared with another gajax and a SciPy and Numba script; and CSV load time.

python -m experiments.benchmarks.process [--against PATH_OR_GIT_REF] [--repeats N] [--only waits]

Each time is the minimum over several new processes, which are interleaved.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import gajax
from experiments.benchmarks.timing import measure_min_seconds, print_environment, print_table

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "examples" / "filter.csv"
EQUATION = "y[k] = a*y[k-1] + b*u[k-1]"

# One search, with bounds given, and no error bars or checks: less than gajax does.
SCRIPT = """
import sys
import numba
import numpy as np
from scipy.optimize import differential_evolution

@numba.njit(cache={cache})
def loss(p, u, y):
    predicted, total = y[0], 0.0
    for k in range(1, len(y)):
        predicted = p[0] * predicted + p[1] * u[k - 1]
        total += (predicted - y[k]) ** 2
    return total / (len(y) - 1)

u, y = np.loadtxt(sys.argv[1], delimiter=",", skiprows=1).T.copy()
result = differential_evolution(loss, [(-1, 1), (-2, 2)], args=(u, y), rng=0)
print(result.x, result.fun)
"""

# It prints the seconds from after `import jax` to the printed result.
FIRST_FIT = """
import time
import jax
import numpy as np
x, noise = np.linspace(0.1, 5, 60), np.random.default_rng(0).normal(0, 0.02, 60)
began, used = time.perf_counter(), time.process_time()
import gajax
str(gajax.fit({}))
print(time.perf_counter() - began, time.process_time() - used)
"""
FIRST_FITS = {
    "A filter": f"{EQUATION!r}, {str(DATA)!r}",
    "A decay": "'y = a*exp(-r*x) + c', dict(x=x, y=3*np.exp(-x) + 1 + noise)",
    "Hill's curve, with bounds": (
        "'y = top*x^n/(K^n + x^n)', dict(x=x, y=3*x**2/(2 + x**2) + noise), bounds=(0, 10)"
    ),
}


def create_process_job(directory, *arguments, source=None):
    """Return a job that runs Python with bytecode caching, as after an ordinary installation."""
    environment = os.environ | {
        "XDG_CACHE_HOME": str(directory / "cache"),
        "PYTHONPYCACHEPREFIX": str(directory / "bytecode"),
        "PYTHONDONTWRITEBYTECODE": "",
    }
    if source:
        environment |= {"PYTHONPATH": str(source), "PYTHONSAFEPATH": "1"}
    command = [sys.executable, *map(str, arguments)]
    return partial(subprocess.run, command, env=environment, check=True, capture_output=True)


def time_process(job):
    """Return the wall-clock and CPU seconds of the subprocess that `job` runs."""
    start_time, start_cpu_time = time.perf_counter(), sum(os.times()[2:4])
    job()
    return time.perf_counter() - start_time, sum(os.times()[2:4]) - start_cpu_time


def check_out_source(version, directory):
    """Return the source directory of another gajax `version`, which is a directory or a git ref."""
    if Path(version).is_dir():
        return Path(version).resolve()
    archive = subprocess.check_output(["git", "archive", version, "gajax"], cwd=ROOT)
    (directory / "other.tar").write_bytes(archive)
    shutil.unpack_archive(directory / "other.tar", directory / "other")
    return directory / "other"


def print_latency_tables(directory, repeats, against):
    sources = {"gajax": ROOT} | ({against: check_out_source(against, directory)} if against else {})
    baseline_jobs = {"`import jax`": create_process_job(directory, "-c", "import jax")}
    for title, cache in {"SciPy and Numba": False, "SciPy and Numba, `cache=True`": True}.items():
        script = directory / f"fit_{cache}.py"
        script.write_text(SCRIPT.format(cache=cache))
        baseline_jobs[title] = create_process_job(directory, script, DATA)
    baseline_jobs["`gajax --help`"] = create_process_job(directory, "-m", "gajax", "--help")
    fit_jobs = {
        name: create_process_job(directory, "-m", "gajax", "fit", EQUATION, DATA, source=source)
        for name, source in sources.items()
    }
    for job in (*baseline_jobs.values(), *fit_jobs.values()):  # This caches the bytecode.
        job()

    times = {}
    for _ in range(repeats):
        for title, arguments in FIRST_FITS.items():
            for name, source in sources.items():
                completed_process = create_process_job(
                    directory, "-c", FIRST_FIT.format(arguments), source=source
                )()
                times.setdefault((title, name), []).append(
                    [*map(float, completed_process.stdout.split())]
                )
        for name, fit in fit_jobs.items():
            shutil.rmtree(directory / "cache")
            times.setdefault(("`gajax fit`, first run", name), []).append(time_process(fit))
            times.setdefault(("`gajax fit`, again", name), []).extend(
                [time_process(fit), time_process(fit)]
            )
        for title, job in baseline_jobs.items():
            times.setdefault((title, "gajax"), []).append(time_process(job))
    min_times = {key: np.min(timings, axis=0) for key, timings in times.items()}

    def format_cell(pair):
        return "{:.2f} ({:.2f})".format(*pair)

    def format_row(title):
        timings = [min_times[title, name] for name in sources]
        return [
            title,
            *map(format_cell, timings),
            *(format_cell(timings[0] / reference_time) for reference_time in timings[1:]),
        ]

    header = [*sources, *["Ratio"] * bool(against)]
    print("Seconds on the clock (and on the CPU)\n")
    print_table(["A first fit, once JAX is imported", *header], map(format_row, FIRST_FITS))
    commands = "`gajax fit`, first run", "`gajax fit`, again"
    print_table(["A whole process", *header], map(format_row, commands))
    repeat_time = min_times[commands[1], "gajax"]
    rows = [
        [name, format_cell(t := min_times[name, "gajax"]), format_cell(repeat_time / t)]
        for name in baseline_jobs
    ]
    print_table(["Other processes", "Seconds", f"{commands[1]}, over that"], rows)


def print_csv_table(directory, repeats):
    numbers, path, rows = (
        np.random.default_rng(0).normal(size=(10**6, 3)),
        directory / "long.csv",
        [],
    )
    for title, number_format in {"6 decimals": "%.6f", "17 digits": "%.17g"}.items():
        np.savetxt(path, numbers, number_format, ",", header="t,u,y", comments="")
        jobs = {"gajax": lambda: gajax.read(path), "pandas": lambda: pd.read_csv(path)}
        gajax_seconds, pandas_seconds = measure_min_seconds(jobs, repeats).values()
        rows.append(
            [
                title,
                f"{gajax_seconds:.3f}",
                f"{pandas_seconds:.3f}",
                f"{gajax_seconds / pandas_seconds:.2f}",
            ]
        )
    print_table(["A million rows", "`gajax.read`, s", "`pandas.read_csv`, s", "Ratio"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", help="another gajax: a directory or a git ref")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["waits", "files"])
    options = parser.parse_args()
    print_environment("scipy", "numba", "pandas")
    with tempfile.TemporaryDirectory() as directory:
        if options.only != "files":
            print_latency_tables(Path(directory), options.repeats, options.against)
        if options.only != "waits":
            print_csv_table(
                Path(directory), 7 * options.repeats
            )  # Each takes only a tenth of a second.


if __name__ == "__main__":
    main()
