"""Time to the best known value of PEtab's benchmark problems, beside pyPESTO, AMICI and Fides.

    python -m experiments.benchmarks.petab [PROBLEM ...] [--peer-python PATH] [--alone]

The peer needs `pip install "pypesto[amici,fides,petab]"`, for Python 3.14 until h5py is built for
3.15. Each run is a new process with no cache, on all cores, and is timed from its start. It takes
about 45 minutes.
"""

import argparse
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import numpy as np

from experiments.benchmarks.timing import SHARED_DATA, print_environment, print_table

# Minus the log-likelihood at the nominal parameters, from AMICI's benchmark_models.yaml.
BEST_KNOWN = {
    "Boehm": 138.222,
    "Brannmark": 141.889,
    "Bruno": -46.688,
    "Crauste": 190.965,
    "Elowitz": -63.203,
    "Fujita": -53.084,
    "Sneyd": -319.792,
    "Zheng": -278.334,
}
LOSS_TOLERANCE, TIMEOUT_SECONDS = 0.1, 300
RUN_COUNT, PEER_SUCCESS_COUNT = 3, 3


def find_problem_path(name):
    return next((SHARED_DATA / "petab").glob(f"{name}*/*.yaml"))


def send_message(**message):
    os.write(1, f"\n@{json.dumps(message)}\n".encode())  # One write, as threads share the pipe.


def run_gajax_worker(name, seed):
    import gajax

    class ReportingHybrid(gajax.Hybrid):
        """The default method, which also sends the lowest loss after each iteration."""

        def prepare(self, problem, budget):
            search = super().prepare(problem, budget)
            advance = search.advance

            def advance_and_report(*arguments):
                states = advance(*arguments)
                send_message(value=min(state.loss for state in states) * problem.description.scored)
                return states

            search.advance = advance_and_report
            return search

    fit = gajax.fit_petab(find_problem_path(name), method=ReportingHybrid(), seed=int(seed))
    send_message(final=-fit.log_likelihood, params=fit.params)


def run_peer_worker(name, params_json):
    import pypesto.optimize
    import pypesto.petab

    importer = pypesto.petab.PetabImporter.from_yaml(find_problem_path(name), output_folder="model")
    problem = importer.create_problem()
    send_message(built=True)

    def run_multistart(seed):
        rng = np.random.default_rng(seed)
        optimizer = pypesto.optimize.FidesOptimizer(verbose=0)
        while True:
            start = rng.uniform(problem.lb, problem.ub)
            options = pypesto.optimize.OptimizeOptions(allow_failed_starts=True)
            result = optimizer.minimize(problem, start, "", optimize_options=options)
            send_message(value=float(result.fval if result.fval is not None else np.inf))

    if params := json.loads(params_json):  # An independent check of gajax's solution.
        names = [problem.x_names[i] for i in problem.x_free_indices]
        values = importer.petab_problem.scale_parameters({key: params[key] for key in names})
        send_message(checked=float(problem.objective(np.array([values[key] for key in names]))))
    for seed in range(os.cpu_count()):
        multiprocessing.get_context("fork").Process(target=run_multistart, args=[seed]).start()


def read_messages(python, worker_name, *arguments):
    """Start a worker, and yield (seconds, message) until it exits, times out or is closed."""
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    environment["PYTHONPATH"] = str(Path(__file__).resolve().parents[2])
    environment["PATH"] = os.pathsep.join([str(Path(python).parent), environment["PATH"]])
    if worker_name == "peer":  # Its processes already use all cores, as does its compiler.
        environment |= {"OPENBLAS_NUM_THREADS": "1", "AMICI_PARALLEL_COMPILE": str(os.cpu_count())}
    command = [python, "-m", __spec__.name, "--side", worker_name, *map(str, arguments)]
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.perf_counter()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        child = subprocess.Popen(
            command, cwd=directory, env=environment, start_new_session=True, **pipes
        )
        timer = threading.Timer(TIMEOUT_SECONDS, os.killpg, [child.pid, signal.SIGKILL])
        timer.start()
        try:
            for line in child.stdout:
                if line.startswith("@"):
                    yield time.perf_counter() - start_time, json.loads(line[1:])
        finally:
            timer.cancel()
            os.killpg(child.pid, signal.SIGKILL)
            child.wait()


def measure_gajax(name):
    """Return each run's time to the best known value, and the first run's solution and duration."""
    times, final_result = [], {"final": np.inf, "seconds": TIMEOUT_SECONDS, "params": {}}
    for seed in range(RUN_COUNT):
        time_to_target = TIMEOUT_SECONDS
        for seconds, message in read_messages(sys.executable, "gajax", name, seed):
            if message.get("value", np.inf) <= BEST_KNOWN[name] + LOSS_TOLERANCE:
                time_to_target = min(time_to_target, seconds)
            if "final" in message and not seed:
                final_result = message | {"seconds": seconds}
            if seed and time_to_target < TIMEOUT_SECONDS:
                break
        times.append(time_to_target)
    return times, final_result


def measure_peer(name, python, params):
    """Return the peer's statistics. Expected time is build time plus search time per success."""
    build_seconds, values, success_count, value_at_gajax_solution, elapsed_seconds = (
        None,
        [np.inf],
        0,
        np.nan,
        TIMEOUT_SECONDS,
    )
    for seconds, message in read_messages(python, "peer", name, json.dumps(params)):
        build_seconds, value_at_gajax_solution = (
            seconds if "built" in message else build_seconds,
            message.get("checked", value_at_gajax_solution),
        )
        if "value" in message:
            values.append(message["value"])
            success_count += message["value"] <= BEST_KNOWN[name] + LOSS_TOLERANCE
        if success_count == PEER_SUCCESS_COUNT:
            elapsed_seconds = seconds
            break
    if len(values) == 1:
        raise RuntimeError(f"The peer finished no start on {name}. Is it installed for {python}?")
    expected_seconds = (
        build_seconds + (elapsed_seconds - build_seconds) / success_count
        if success_count
        else TIMEOUT_SECONDS
    )
    return (
        expected_seconds,
        build_seconds,
        np.nanmin(values),
        f"{success_count} of {len(values) - 1}",
        value_at_gajax_solution,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=list(BEST_KNOWN))
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--alone", action="store_true", help="without the peer")
    parser.add_argument("--side", choices=["gajax", "peer"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        warnings.simplefilter("ignore")
        return {"gajax": run_gajax_worker, "peer": run_peer_worker}[options.side](*options.problems)

    def measure_rows():
        for name in options.problems:
            times, final_result = measure_gajax(name)
            row = [
                name,
                BEST_KNOWN[name],
                f"{final_result['final']:.3f}",
                f"{final_result['seconds']:.0f}",
            ]
            row.append(f"{np.mean(times):.1f} ({min(times):.1f} to {max(times):.1f})")
            if not options.alone:
                expected_seconds, build_seconds, peer_min, success_text, value_at_gajax_solution = (
                    measure_peer(name, options.peer_python, final_result["params"])
                )
                row += [
                    f"{expected_seconds:.0f} ({build_seconds:.0f})",
                    f"{peer_min:.3f}",
                    success_text,
                    f"{value_at_gajax_solution:.3f}",
                ]
                if min(expected_seconds, *times) < TIMEOUT_SECONDS:
                    ratios.append(expected_seconds / np.mean(times))
            yield row

    print_environment()
    ratios = []
    header = ["problem", "best known", "gajax's answer", "s to its end", "s to the value"]
    peer_header = [
        "peer's s (building)",
        "peer's best",
        "its starts there",
        "AMICI at gajax's answer",
    ]
    print_table(header + peer_header * (not options.alone), measure_rows())
    if ratios:
        print(f"Sooner by {np.exp(np.mean(np.log(ratios))):.1f} times, as a geometric mean.")


if __name__ == "__main__":
    main()
