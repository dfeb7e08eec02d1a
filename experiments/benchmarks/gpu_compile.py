"""Complete steps compiled for an H100, with no GPU: python -m experiments.benchmarks.gpu_compile

It needs pip install -e ".[gpu-compile]". Nothing is run or timed. The
kernels' PTX and register reports are written to MOSAIC_GPU_DUMP_TO, if that is set.
"""

import argparse
import json
import os
import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

os.environ.setdefault("JAX_PLATFORMS", "cpu")  # The CUDA plugin then loads with no driver.
os.environ.update(MOSAIC_GPU_DUMP_PTX="1", MOSAIC_GPU_DUMP_PTXAS="1")

import jax
import numpy as np
import optax
from jax.experimental import topologies

import gajax
from experiments import systems
from experiments.benchmarks.timing import print_table
from experiments.paper import tasks
from gajax.pipeline.batch_solve import lower_first_iteration

H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 85000000000
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 }
}
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
"""
PAPER_OPTIONS = {"bounds": gajax.FixedPoint(6, 7), "initial": "rest"}
TANKS = "dx/dt = b*u - a*sqrt(abs(x)); dy/dt = a*sqrt(abs(x)) - c*y; x(0) = 1"
DEAD_TIME = "dy/dt = (g*u(t - d) - y)/tau"
ROBERTSON = "dx/dt = c*y*z - a*x; dy/dt = a*x - c*y*z - b*y^2; dz/dt = b*y^2; x(0) = 1; z(0) = 0"
BIT_COLUMNS = "u1 u2 u3 y1 y2 y3"
ODE, WEIGHTS = {"bounds": (0, 1), "steps": 2}, {"bounds": (-8, 8)}
GA32, GA64 = gajax.GA(precision="float32"), gajax.GA(precision="float64")
ADAM = gajax.Gradient(optax.adam, 0.01, precision="float32")
RNN = gajax.Network("u", "y", hidden=8, recurrent=True)
# The model, its columns, the method, and the other options.
MODELS = {
    "(4.1)": (systems.LINEAR, "u y", GA32, PAPER_OPTIONS),
    "(4.1), a custom mutation": (
        systems.LINEAR,
        "u y",
        replace(GA32, mutate=gajax.ga.mutate),
        PAPER_OPTIONS,
    ),
    "(4.2)": (systems.NONLINEAR, "u y", GA32, PAPER_OPTIONS),
    "(4.6), a curve": (systems.FM_PARALLEL, "t y", GA64, {"bounds": (0, 64)}),
    "(4.1), Cauchy, no bounds": (systems.LINEAR, "u y", GA64, {"loss": "cauchy", "loss_scale": 1}),
    "two tanks, an ODE": (TANKS, "t u y", GA64, ODE),
    "a dead time": (DEAD_TIME, "t u y", GA64, ODE),
    "a stiff ODE": (ROBERTSON, "t y", GA64, ODE | {"stiff": True}),
    "24 weights": (tasks.FEED_FORWARD, BIT_COLUMNS, GA32, WEIGHTS),
    "19 weights, recurrent": (tasks.RECURRENT, "u1 y1 y2 y3", GA32, WEIGHTS),
    "gradient, 24 weights, batches": (tasks.FEED_FORWARD, BIT_COLUMNS, replace(ADAM, batch=32), {}),
    "gradient, 19 weights, recurrent": (tasks.RECURRENT, "u1 y1 y2 y3", ADAM, {}),
    "gradient, 8 recurrent units": (RNN, "u y", ADAM, {}),
    "gradient, windows": (RNN, "u y", replace(ADAM, window=64, batch=16), {}),
    "gradient, (4.1), 8 rates": (systems.LINEAR, "u y", gajax.Gradient(optax.adam), PAPER_OPTIONS),
}
FIT_EACH_MODELS = {"a decay": "y = a*exp(-r*t) + c", "counts": "y ~ poisson(a*exp(-r*t) + c)"}
# Instructions of the compiled program that start nothing on the device.
NON_LAUNCHING_OPERATIONS = [
    "bitcast",
    "constant",
    "get-tuple-element",
    "parameter",
    "tuple",
    "while",
    "conditional",
]


class SearchPrepared(Exception):
    """Raised to return the prepared search from `fit`, before any step."""


@dataclass(frozen=True)
class OnlyPrepared(gajax.Method):
    method: gajax.Method

    def prepare(self, problem, budget):
        raise SearchPrepared(self.method.prepare(problem, self.method.budget))


def prepare_search(name, samples):
    model, columns, method, options = MODELS[name]
    rng = np.random.default_rng(0)
    data = {column: rng.uniform(0.1, 1, samples) for column in columns.split()}
    if "t" in data:
        data["t"] = np.arange(samples) / 100
    try:
        gajax.fit(model, data, method=OnlyPrepared(method), **options)
    except SearchPrepared as exception:
        return exception.args[0]


def get_instructions(text, computation):
    """Return the (operation, line) pairs of one computation of a compiled program."""
    body = re.search(rf"^{re.escape(computation)} .*?\n(.*?)^}}", text, re.S | re.M)[1]
    return [(re.search(r" ([a-z][a-z-]*)\(", line)[1], line) for line in body.splitlines()]


def count_launches_and_reads(text, step_count=1, computation="ENTRY"):
    """Count the launches and the host's reads in one call, which takes `step_count` steps.

    The host reads the condition of a branch, and of a loop of unknown length. The innermost such
    loop is the one over the steps. One around it is counted once: it repeats only for the steps
    that draw new starts or check all rows.
    """
    counts = np.zeros(2)
    for operation, line in get_instructions(text, computation):
        counts += operation not in NON_LAUNCHING_OPERATIONS and not operation.endswith("-done"), 0
        if operation == "conditional":
            attributes = re.search(r"(true|branch)_computation.*?(control-|metadata|$)", line)[0]
            branch_counts = [
                count_launches_and_reads(text, 1, x) for x in re.findall(r"%[\w.-]+", attributes)
            ]
            counts += np.add(np.max(branch_counts, axis=0), (0, 1))
        if operation == "while":
            body = re.search(r"body=([^,\s]+)", line)[1]
            trip_count = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            is_outer = not trip_count and any(x == "while" for x, _ in get_instructions(text, body))
            body_counts = count_launches_and_reads(text, step_count if is_outer else 1, body)
            counts += np.add(body_counts, (0, not trip_count)) * (
                int(trip_count[1]) if trip_count else 1 if is_outer else step_count
            )
    return counts


def compile_program(lowered, dump_directory):
    """Return the program's text, and the registers and spilled bytes of its kernels."""
    get_reports = lambda: {path: path.stat().st_mtime_ns for path in dump_directory.glob("*.ptxas")}
    previous_reports, text = get_reports(), lowered.compile().as_text()
    report = "".join(
        path.read_text() for path, _ in get_reports().items() - previous_reports.items()
    )
    if not report:
        raise SystemExit("The program has no kernel.")
    return text, {
        "registers": max(map(int, re.findall(r"Used (\d+) registers", report))),
        "spills": sum(map(int, re.findall(r"(\d+) bytes spill", report))),
    }


def measure_step(name, samples, seeds, device, dump_directory):
    lowered_program, placement = prepare_search(name, samples).lower_program(device, seeds)
    (text, usage), stride = compile_program(lowered_program, dump_directory), placement.stride
    call_counts = count_launches_and_reads(text, stride)
    # Where the number of steps is a run-time argument, a call has a fixed part besides its steps.
    step_counts = count_launches_and_reads(text, stride + 1) - call_counts
    launches, reads = (step_counts if step_counts.any() else call_counts / stride).tolist()
    return {
        "model": name,
        "precision": MODELS[name][2].precision,
        "samples": samples,
        "seeds": placement.block,
        "launches": round(launches, 1),
        "host_reads": round(reads, 1),
        "call_steps": stride,
        "call_launches": int(call_counts[0]),
    } | usage


def measure_iteration(name, samples, dataset_count, device, dump_directory):
    """Compile one `fit_each` iteration: sampling, continuation, local solve and reduction."""
    t = np.linspace(0, 4, samples)
    fits = gajax.fit_each(
        FIT_EACH_MODELS[name], {"t": t, "y": np.round(90 * np.exp(-t) + 5 + np.sin(9 * t))}
    )
    lowered_program = lower_first_iteration(fits.setup, fits.collection, device, dataset_count)
    text, usage = compile_program(lowered_program, dump_directory)
    launches, reads = map(int, count_launches_and_reads(text))
    return {
        "model": name,
        "samples": samples,
        "records": dataset_count,
        "launches": launches,
        "host_reads": reads + 1,  # The driver reads the new state.
        "kernels": text.count('custom_call_target="mosaic_gpu'),
    } | usage


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print a list of rows")
    parser.add_argument("--seeds", type=int, default=256)
    parser.add_argument("--samples", type=int, nargs="+", default=[100_000])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", action="store_true", help="compile fit_each instead")
    options = parser.parse_args()
    jax.config.update("jax_enable_compilation_cache", False)  # A cache hit would write no report.
    try:
        topology = topologies.get_topology_desc(
            "h100", "cuda", topology="1x1x1", target_config=H100
        )
    except (NotImplementedError, RuntimeError) as error:
        raise SystemExit(f"{error}\n{__doc__}") from error
    with tempfile.TemporaryDirectory() as temporary_directory:
        dump_directory = Path(os.environ.setdefault("MOSAIC_GPU_DUMP_TO", temporary_directory))
        dump_directory.mkdir(parents=True, exist_ok=True)
        if options.rounds:
            shapes = (32, 1024), (1024, 1024), (32, 65536)
            rows = [
                measure_iteration(name, *shape, topology.devices[0], dump_directory)
                for name in FIT_EACH_MODELS
                for shape in shapes
            ]
        else:
            rows = [
                measure_step(name, samples, options.seeds, topology.devices[0], dump_directory)
                for name in options.models
                for samples in options.samples
            ]
    if options.json:
        print(json.dumps(rows, indent=1))
    else:
        unit = "iteration" if options.rounds else "generation or update"
        print(f"Compiled for an H100 with jax {jax.__version__}. Launches are for each {unit}.\n")
        print_table([key.replace("_", " ") for key in rows[0]], (entry.values() for entry in rows))


if __name__ == "__main__":
    main()
