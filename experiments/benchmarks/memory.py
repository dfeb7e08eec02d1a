"""The peak memory of large fits, each in a new process: python -m experiments.benchmarks.memory"""

import warnings
from pathlib import Path

import gajax
from experiments.benchmarks import sweep
from experiments.benchmarks.timing import create_isolated_executor, print_table

JOBS = {
    "`GA`, 64 seeds, 200 samples": lambda: create_ga_job(200, 64, 1000),
    "`GA`, 4,096 seeds, 200 samples": lambda: create_ga_job(200, 4096, 1000),
    "`GA`, 64 seeds, 100,000 samples": lambda: create_ga_job(100_000, 64, 20),
    "`Hybrid`, a difference equation, 1,000,000 samples": lambda: sweep.create_difference_case(
        10**6
    ),
    "`Hybrid`, an ODE, 1,000,000 samples": lambda: sweep.create_ode_chain_case(10**6),
}


def create_ga_job(samples, seeds, generations):
    method = gajax.GA(generations=generations)
    return sweep.create_difference_case(samples, seeds=seeds, method=method, bounds=(-2, 2))


def measure_peak_gigabytes(name):
    warnings.simplefilter("ignore", gajax.FitWarning)
    fit, _ = JOBS[name]()
    str(fit())
    # Linux only. The portable ru_maxrss would inherit the parent's peak.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9


if __name__ == "__main__":
    with create_isolated_executor() as processes:
        peaks = zip(JOBS, processes.map(measure_peak_gigabytes, JOBS), strict=True)
        print_table(["fit", "peak memory, GB"], ([name, f"{peak:.2f}"] for name, peak in peaks))
