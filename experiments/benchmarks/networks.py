"""The paper's network against evosax, and compile time against the number of weights.

Run `python -m experiments.benchmarks.networks` on an idle machine.
"""

import argparse
import os
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gajax
from experiments.benchmarks.timing import create_isolated_executor
from experiments.paper import tasks

POPULATION, WEIGHTS = 240, 24
TASK = tasks.create_rotation_task()
DATA = {name: column[:64] for name, column in TASK.data.items()}
INPUTS = np.float32(TASK.inputs[:64])
TARGETS = np.float32([DATA[name] for name in tasks.OUTPUTS]).T


def measure_min_time(run, repeats):
    """Return the minimum time of `repeats` calls after a warm-up call, and the last result."""
    result, times = run(), []
    for _ in range(repeats):
        start_time = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start_time)
    return min(times), result


def run_method(network, method, seeds, device=None):
    options = {"bounds": gajax.FixedPoint(6, 7), "seeds": seeds, "device": device}
    return gajax.compare(network, DATA, methods={"": method}, **options)[""]


def compute_matrix_errors(population):
    """Return the errors of population[240, 24], as matrix products vmapped over the networks."""

    def compute_error(w):
        hidden_activations = jax.nn.sigmoid(INPUTS @ w[:9].reshape(3, 3) - w[9:12])
        return jnp.mean(
            (jax.nn.sigmoid(hidden_activations @ w[12:21].reshape(3, 3) - w[21:]) - TARGETS) ** 2
        )

    return jax.vmap(compute_error)(population)


def compute_vector_errors(population):
    """Return the errors as gajax does: one vector per weight, and a sum in a scan's carry."""
    w = population.T

    def apply_layer(offset, x):
        totals = (sum(w[offset + 3 * i + j] * x[i] for i in range(3)) for j in range(3))
        return [
            jax.nn.sigmoid(weighted_sum - w[offset + 9 + j])
            for j, weighted_sum in enumerate(totals)
        ]

    def add_row_error(total, row):
        outputs = apply_layer(12, apply_layer(0, row[0]))
        return total + sum((y - row[1][j]) ** 2 for j, y in enumerate(outputs)), None

    return (
        jax.lax.scan(add_row_error, jnp.zeros(len(population)), (INPUTS, TARGETS))[0] / TARGETS.size
    )


def create_evosax_job(compute_errors, generations, seeds, block):
    """Return a job that runs SimpleGA on every core, with `block` seeds vmapped in each call."""
    from evosax.algorithms import SimpleGA

    algorithm = SimpleGA(POPULATION, jnp.zeros(WEIGHTS))
    params = algorithm.default_params

    def run_generation(state, key):
        ask_key, tell_key = jax.random.split(key)
        population, state = algorithm.ask(ask_key, state, params)
        return algorithm.tell(tell_key, population, compute_errors(population), state, params)[
            0
        ], None

    @jax.jit
    @jax.vmap
    def run_search(key):
        pool_key, init_key, run_key = jax.random.split(key, 3)
        population = jax.random.normal(pool_key, (POPULATION, WEIGHTS))
        state = algorithm.init(init_key, population, compute_errors(population), params)
        keys = jax.random.split(run_key, generations - 1)
        return jax.lax.scan(run_generation, state, keys)[0].best_fitness

    blocks = list(jax.random.split(jax.random.key(0), (seeds // block, block)))
    run_search(blocks[0])

    def run_job():
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            return np.concatenate(
                list(threads.map(lambda keys: np.array(run_search(keys)), blocks))
            )

    return run_job


def print_throughput(seeds, generations, repeats):
    method = gajax.GA(generations=generations)
    seconds, result = measure_min_time(
        lambda: run_method(tasks.FEED_FORWARD, method, seeds), repeats
    )
    gajax_rate = sum(run.steps for run in result.runs) / seconds
    print(f"{seeds} seeds of {generations} generations, {POPULATION} networks of {WEIGHTS} weights")
    print(f"gajax: {gajax_rate:,.0f} generations/s, median loss {result.quartiles.median:.4f}")
    for compute_errors in (compute_matrix_errors, compute_vector_errors):
        for block in (1, seeds // 2):
            run = create_evosax_job(compute_errors, generations, seeds, block)
            seconds, losses = measure_min_time(run, repeats)
            evosax_rate = len(losses) * generations / seconds
            print(
                f"evosax, {compute_errors.__name__}, {block} to a call: {evosax_rate:,.0f} "
                f"generations/s, median loss {np.median(losses):.4f}; gajax is "
                f"{gajax_rate / evosax_rate:.1f}x"
            )


def measure_compile_seconds(hidden, name):
    """Return the time of a process's first search minus that of its second."""
    method = gajax.GA(generations=1) if name == "GA" else gajax.Gradient(optax.adam, steps=1)
    warnings.simplefilter("ignore", gajax.FitWarning)  # There are more weights than samples.
    jnp.zeros(1).block_until_ready()
    times = [run_method(tasks.create_network(hidden), method, 1).seconds for _ in range(2)]
    return times[0] - times[1]


def print_compile_times(repeats):
    with create_isolated_executor() as processes:
        for name in ("GA", "Adam"):
            small_seconds, large_seconds = (
                min(
                    processes.map(
                        measure_compile_seconds, [hidden_sizes] * repeats, [name] * repeats
                    )
                )
                for hidden_sizes in (3, (28, 28))
            )
            print(
                f"{name} compiles in {small_seconds:.2f} s for 24 weights and {large_seconds:.2f} "
                f"s for 1,011: {large_seconds / small_seconds:.2f}x"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=32)
    parser.add_argument("--generations", type=int, default=300)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print_throughput(options.seeds, options.generations, options.repeats)
    print_compile_times(options.repeats)
