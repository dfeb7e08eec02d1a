"""Timing and printing helpers shared by the benchmarks."""

import itertools
import multiprocessing
import os
import platform
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

SHARED_DATA = Path(__file__).resolve().parents[3] / "shared" / "data"


def measure_seconds(job):
    start_time = time.perf_counter()
    job()
    return time.perf_counter() - start_time


def measure_min_seconds(jobs, repeats=5, is_compiled=False):
    """Return each job's minimum time after compilation, by name.

    The jobs are interleaved, so that a temporary load on the machine affects all of them.
    """
    for job in () if is_compiled else jobs.values():
        job()
    times = [{name: measure_seconds(job) for name, job in jobs.items()} for _ in range(repeats)]
    return {name: min(repeat_times[name] for repeat_times in times) for name in jobs}


def create_isolated_executor():
    """Return an executor that runs one job at a time, each in a new process."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)


def print_table(header, rows):
    """Print `header` and `rows` as a Markdown table."""
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


def print_environment(*packages):
    import jax

    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", *packages))
    device = jax.devices()[0].device_kind
    print(f"{device}, {os.cpu_count()} {platform.machine()} cores; {versions}\n")
