"""`GA` and `Gradient` on JAX's default device, compared with evosax and optax on that device.

python -m experiments.benchmarks.devices [ga long gradient selection agreement startup]

Times are of complete calls, after compilation. The default is every table.
"""

import argparse
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import jax
import numpy as np
import optax
import pandas as pd

import gajax
from experiments import systems
from experiments.benchmarks import evosax_filters as evosax
from experiments.benchmarks import networks, optax_networks
from experiments.benchmarks.evosax_filters import ON_CPU, POPULATION
from experiments.benchmarks.timing import (
    SHARED_DATA,
    measure_min_seconds,
    measure_seconds,
    print_environment,
    print_table,
)
from experiments.paper import tasks

DEVICE = jax.default_backend()
OPTIONS = {"bounds": gajax.FixedPoint(6, 7), "initial": "rest", "device": DEVICE}
FILTERS = {
    "(4.1)": (systems.LINEAR, systems.step_linear_filter),
    "(4.2)": (systems.NONLINEAR, systems.step_nonlinear_filter),
}
# On a GPU the tuned peer is the best of these unrollings, with or without its loops in CUDA graphs.
UNROLLS = (2,) if ON_CPU else (40, 200)
GRAPHS = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUSTOM_CALL,CONDITIONAL,WHILE",
    "xla_gpu_graph_min_graph_size": 1,
}
COMPILER_OPTIONS = {"": None} if ON_CPU else {"": None, ", graphs": GRAPHS}
TRAINING_STEPS, LEARNING_RATE = 1000, 0.01
SMALL_FIT = """
import time, timeit
began = time.perf_counter()
import gajax
fit = lambda: gajax.fit("y[k] = a*y[k-1] + b*u[k-1]", "examples/filter.csv")
fit()
print(time.perf_counter() - began, min(timeit.repeat(fit, number=1)))
"""


def choose_generation_counts(seeds, samples):
    """Return the generations in a timed run of gajax and of the peer.

    The peer has no fixed cost to amortize, so it may run fewer.
    """
    if ON_CPU:
        return (int(np.clip(1e10 / (seeds * samples * POPULATION), 2, 1000)),) * 2
    work_per_generation = max(seeds, 256) * samples * POPULATION
    return int(np.clip(2e12 / work_per_generation, 10, 1000)), int(
        np.clip(2e10 / work_per_generation, 2, 200)
    )


def create_filter_jobs(name, seeds, samples):
    (model, step), (gajax_generations, peer_generations) = (
        FILTERS[name],
        choose_generation_counts(seeds, samples),
    )
    data = systems.simulate_filter_data(step, 0, samples)
    method, rows = gajax.GA(generations=gajax_generations), evosax.create_scan_rows(data)
    jobs = {"gajax": partial(gajax.fit, model, data, method=method, seeds=seeds, **OPTIONS)}
    block = min(seeds, 4) if ON_CPU else seeds
    for unroll, (label, options) in product(UNROLLS, COMPILER_OPTIONS.items()):
        compute_tuned_errors = partial(evosax.compute_tuned_errors, step, rows, unroll=unroll)
        jobs[f"tuned {unroll}{label}"] = evosax.create_evosax_job(
            compute_tuned_errors, seeds, peer_generations, block, options
        )
    # Beyond this size, the untuned peer's outputs exhaust the memory.
    if seeds * samples * POPULATION < (3e8 if ON_CPU else 2.5e9):
        jobs["usual"] = evosax.create_evosax_job(
            partial(evosax.compute_idiomatic_errors, step, rows), seeds, peer_generations
        )
    return jobs


def create_network_jobs(_, seeds, samples):
    block, (gajax_generations, peer_generations) = (
        1 if ON_CPU else seeds,
        choose_generation_counts(seeds, samples),
    )
    method = gajax.GA(generations=gajax_generations)
    return {
        "gajax": partial(networks.run_method, tasks.FEED_FORWARD, method, seeds, DEVICE),
        "usual": networks.create_evosax_job(
            networks.compute_matrix_errors, peer_generations, seeds, block
        ),
        "tuned": networks.create_evosax_job(
            networks.compute_vector_errors, peer_generations, seeds, block
        ),
    }


def compile_jobs(create_jobs, cases):
    """Return each case's jobs after a first call. Compilation dominates, so it runs in threads."""
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        jobs_by_case = list(threads.map(lambda case: create_jobs(*case), cases))
        list(threads.map(measure_seconds, [job for jobs in jobs_by_case for job in jobs.values()]))
    return jobs_by_case


def format_rates(rates):
    """Return gajax's rate, then the best untuned and tuned peer rates, with gajax's speedup."""
    cells = [f"{rates['gajax']:,.0f}"]
    for kind in ("usual", "tuned"):
        rate = max((rate for name, rate in rates.items() if kind in name), default=None)
        cells.append(f"{rate:,.0f} ({rates['gajax'] / rate:.1f}x)" if rate else "")
    return cells


def print_ga_table(cases):
    def create_jobs(name, *sizes):
        return (create_filter_jobs if name in FILTERS else create_network_jobs)(name, *sizes)

    def measure_rows():
        for (name, seeds, samples), jobs in zip(
            cases, compile_jobs(create_jobs, cases), strict=True
        ):
            gajax_generations, peer_generations = choose_generation_counts(seeds, samples)
            times = measure_min_seconds(jobs, 3 if samples < 1000 else 1, is_compiled=True)
            rates = {
                x: seeds * (gajax_generations if x == "gajax" else peer_generations) / t
                for x, t in times.items()
            }
            yield name, f"{seeds:,}", f"{samples:,}", gajax_generations, *format_rates(rates)

    header = "model", "seeds", "samples", "generations", "a second", "evosax", "evosax, tuned"
    print_table(header, measure_rows())


def train_with_gajax(name, seeds, steps=TRAINING_STEPS, start=None):
    model, data = optax_networks.CASES[name][:2]
    settings = {"steps": steps, "patience": steps, "precision": "float32", "start": start}
    method = gajax.Gradient(optax.adam, LEARNING_RATE, **settings)
    return gajax.compare(model, data, methods={"": method}, seeds=seeds, device=DEVICE)[""]


def get_peer_steps(name):
    """Return the peer's step count: fewer if recurrent, as it has no fixed cost to amortize."""
    return 50 if optax_networks.CASES[name].is_recurrent else TRAINING_STEPS


def create_training_jobs(name, seeds):
    create_job = partial(
        optax_networks.create_job, name, seeds, get_peer_steps(name), LEARNING_RATE
    )
    jobs = {"gajax": partial(train_with_gajax, name, seeds), "usual": create_job()}
    for label, options in COMPILER_OPTIONS.items():
        jobs[f"tuned{label}"] = create_job(is_tuned=True, compiler_options=options)
    return jobs


def print_gradient_table(cases):
    """Print update rates, and gajax's and the tuned loop's losses from equal initial weights."""

    def compare_losses(name, seeds, jobs):
        start = optax_networks.draw_weights(name, seeds)
        step_count = get_peer_steps(name)
        result = train_with_gajax(name, seeds, step_count, jax.tree.map(lambda x: x[0], start))
        return f"{result.losses[0]:.5f} / {jobs['tuned']()[0]:.5f}"

    def measure_rows():
        for (name, seeds), jobs in zip(
            cases, compile_jobs(create_training_jobs, cases), strict=True
        ):
            times = measure_min_seconds(jobs, 2, is_compiled=True)
            step_counts = {
                x: TRAINING_STEPS if x == "gajax" else get_peer_steps(name) for x in times
            }
            rates = {x: seeds * step_counts[x] / time for x, time in times.items()}
            losses = compare_losses(name, seeds, jobs) if seeds == 1024 or ON_CPU else ""
            yield name, f"{seeds:,}", *format_rates(rates), losses

    header = "network", "seeds", "updates a second", "optax", "optax, tuned", "losses"
    print_table(header, measure_rows())


def create_real_fits():
    """Return `GA` fits by name, each a function of `fit`'s further options."""
    furnace = pd.read_csv(SHARED_DATA / "gas_furnace" / "gas_furnace.csv")
    taps = " + ".join(f"b{n}*InputGasRate[k-{n + 3}]" for n in range(3))
    bounds = dict.fromkeys(["b0", "b1", "b2"], (-2, 2)) | {"a": (-1, 1), "c": (0, 60)}
    name = "Boehm_JProteomeRes2014"
    boehm = gajax.read_petab(SHARED_DATA / "petab" / name / f"{name}.yaml")
    heater = "dy/dt = (gain*u(t - delay) - y)/tau", "examples/heater.csv"
    fit = partial(gajax.fit, method=gajax.GA())
    return {
        "gas furnace": partial(
            fit, f"CO2[k] = a*CO2[k-1] + {taps} + c", furnace, bounds=bounds, seeds=1024
        ),
        "a dead time": partial(
            fit, *heater, bounds=(0, 100), steps=2, method=gajax.GA(generations=100), seeds=256
        ),
        "Boehm, stiff": partial(
            boehm.fit, stiff=True, steps=4, method=gajax.GA(generations=10), seeds=64
        ),
    }


def measure_selection_rows():
    """Time a first and a second fit on each device, and report the device that gajax selects."""
    for name, fit in create_real_fits().items():
        cells = []
        for device in dict.fromkeys([DEVICE, "cpu"]):
            results, times = [], []
            for _ in range(2):
                times.append(measure_seconds(lambda: results.append(fit(device=device))))  # noqa: B023
            cells += [f"{times[0]:.2f} / {times[1]:.2f}", f"{results[0].loss:.6g}"]
        yield name, *cells, fit().platform["backend"]


def measure_agreement_rows():
    data = systems.simulate_filter_data(systems.step_linear_filter, 0)
    for precision in ("exact", "float32"):
        method = gajax.GA(generations=300, precision=precision)
        run = partial(gajax.fit, systems.LINEAR, data, method=method, seeds=32, **OPTIONS)
        device_runs = run().runs
        host_runs = run(device="cpu").runs
        identical_count = sum(
            (a.params, a.loss) == (b.params, b.loss)
            for a, b in zip(device_runs, host_runs, strict=True)
        )
        medians = [
            f"{np.median([run.loss for run in runs]):.5g}" for runs in (device_runs, host_runs)
        ]
        yield precision, f"{identical_count} of 32", *medians


def measure_startup_rows():
    """Time a default fit in a new process, with the GPU visible and with it hidden."""

    def time_process(platforms):
        environment = os.environ | {"JAX_PLATFORMS": platforms}
        output = subprocess.check_output([sys.executable, "-c", SMALL_FIT], env=environment)
        return list(map(float, output.split()))

    times = np.min([[time_process(""), time_process("cpu")] for _ in range(2)], axis=0)
    for name, (first_seconds, later_seconds) in zip(("present", "hidden"), times, strict=True):
        yield name, f"{first_seconds:.2f}", f"{later_seconds:.4f}"


def main():
    tables = "ga", "long", "gradient", "selection", "agreement", "startup"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "tables", nargs="*", choices=tables, default=tables[:3] if ON_CPU else tables
    )
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[64] if ON_CPU else [64, 1024, 16_384]
    )
    parser.add_argument("--models", nargs="+", help="only the rows with these names")
    options = parser.parse_args()
    warnings.simplefilter("ignore", gajax.FitWarning)
    print_environment("evosax", "optax")

    def select_cases(names):
        return list(product([x for x in names if x in (options.models or names)], options.seeds))

    if "ga" in options.tables:
        samples = dict.fromkeys(FILTERS, 200) | {"24 weights": len(networks.INPUTS)}
        print_ga_table([(name, seeds, samples[name]) for name, seeds in select_cases(samples)])
    if "long" in options.tables:
        print_ga_table([("(4.1)", 64, samples) for samples in (10_000, 100_000)])
    if "gradient" in options.tables:
        print_gradient_table(select_cases(optax_networks.CASES))
    if "selection" in options.tables:
        columns = [
            f"{x}, {y}"
            for x in dict.fromkeys([DEVICE, "cpu"])
            for y in ("first / second, s", "loss")
        ]
        print_table(["fit", *columns, "chosen"], measure_selection_rows())
    if "agreement" in options.tables:
        header = "precision", "runs with the CPU's bits", "median loss", "on the CPU"
        print_table(header, measure_agreement_rows())
    if "startup" in options.tables:
        print_table(["GPU", "import and first fit, s", "a later fit, s"], measure_startup_rows())


if __name__ == "__main__":
    main()
