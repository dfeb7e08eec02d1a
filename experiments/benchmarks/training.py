"""`Gradient` against a plain optax loop under vmap, and `AskTell` against evosax alone.

python -m experiments.benchmarks.training [--cpu-time] [--quick]
"""

import argparse
import time
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from evosax import algorithms

import gajax
from experiments.benchmarks.timing import print_environment, print_table

SEEDS, ROWS, COLUMNS = 64, 256, ["a", "b", "c", "d"]
X = np.random.default_rng(0).normal(size=(ROWS, len(COLUMNS)))
Y = np.sin(X.sum(axis=1))
DATA = dict(zip(COLUMNS, X.T, strict=True)) | {"y": Y}
KEYS = jax.random.split(jax.random.key(0), SEEDS)


def create_mlp(hidden, key):
    return eqx.nn.MLP(len(COLUMNS), "scalar", hidden[0], len(hidden), jnp.tanh, key=key)


def create_optax_job(hidden, batch, steps):
    """Return a job of one compiled float32 scan. It samples batches with replacement, for speed."""
    optimizer, x, y = optax.adam(0.01), jnp.float32(X), jnp.float32(Y)

    def train_network(key):
        params, static = eqx.partition(create_mlp(hidden, key), eqx.is_array)

        def compute_loss(params, rows):
            return jnp.mean((jax.vmap(eqx.combine(params, static))(x[rows]) - y[rows]) ** 2)

        def update_params(carry, rows):
            gradients = jax.grad(compute_loss)(carry[0], slice(None) if rows is None else rows)
            updates, state = optimizer.update(gradients, carry[1])
            return (optax.apply_updates(carry[0], updates), state), None

        batches = batch and jax.random.randint(key, (steps, batch), 0, ROWS)
        trained_params = jax.lax.scan(
            update_params, (params, optimizer.init(params)), batches, steps
        )[0][0]
        return compute_loss(trained_params, slice(None))

    jitted_function = jax.jit(jax.vmap(train_network))
    return lambda: np.array(jitted_function(KEYS))


def create_evosax_job(algorithm, function, generations):
    """Return a job of one compiled float64 scan, scaled as `AskTell` scales a range of ±5."""

    def run_search(key):
        strategy = algorithm(population_size=32, solution=jnp.zeros(10))
        params, initial_population = (
            strategy.default_params,
            jax.random.uniform(key, (32, 10), float, -2, 2),
        )
        compute_losses = jax.vmap(lambda x: function({"x": 2.5 * x}))
        init_arguments = (
            [initial_population[0]]
            if hasattr(strategy, "get_mean")
            else [initial_population, compute_losses(initial_population)]
        )

        def run_generation(state, key):
            ask_key, tell_key = jax.random.split(key)
            population, state = strategy.ask(ask_key, state, params)
            return strategy.tell(tell_key, population, compute_losses(population), state, params)[
                0
            ], None

        keys = jax.random.split(key, generations)
        return jax.lax.scan(run_generation, strategy.init(key, *init_arguments, params), keys)[
            0
        ].best_fitness

    jitted_function = jax.jit(jax.vmap(run_search))

    def run_job():
        with jax.enable_x64(True):
            return np.array(jitted_function(KEYS[:32]))

    return run_job


def create_gajax_job(*problem, method, seeds, **options):
    return lambda: gajax.compare(*problem, methods={"": method}, seeds=seeds, **options)[""].losses


def measure_row(title, gajax_job, peer_job, clock):
    """Return a table row with each job's minimum time of two calls after compilation."""
    seconds, losses = [[], []], [gajax_job(), peer_job()]
    for index, job in [*enumerate((gajax_job, peer_job))] * 2:
        start_time = clock()
        job()
        seconds[index].append(clock() - start_time)
    gajax_seconds, peer_seconds = map(min, seconds)
    medians = " / ".join(f"{np.median(job_losses):.2g}" for job_losses in losses)
    return (
        title,
        f"{gajax_seconds:.2f}",
        f"{peer_seconds:.2f}",
        f"{gajax_seconds / peer_seconds:.2f}",
        medians,
    )


def measure_rows(clock, scale):
    cases = [("Network", (8,), None, 2000), ("Network", (8,), 32, 10_000)]
    cases += [("Equinox", (8,), 32, 10_000), ("Equinox", (32, 32), 32, 1000)]
    for kind, hidden_sizes, batch, step_count in cases:
        step = lambda net, state, row: (state, net(jnp.stack([row[name] for name in COLUMNS])))
        model = gajax.Model(step, create_mlp(hidden_sizes, KEYS[0]), inputs=COLUMNS)
        if kind == "Network":
            model = gajax.Network(hidden=hidden_sizes, standardize=False)
        step_count = int(step_count * scale)
        settings = {
            "steps": step_count,
            "patience": step_count,
            "batch": batch,
            "precision": "float32",
        }
        gajax_job = create_gajax_job(
            model, DATA, method=gajax.Gradient(optax.adam, 0.01, **settings), seeds=SEEDS
        )
        title = f"Adam, {kind} {list(hidden_sizes)}, batch {batch or ROWS}, {step_count:,} steps"
        yield measure_row(
            title, gajax_job, create_optax_job(hidden_sizes, batch, step_count), clock
        )

    def rosenbrock(p):
        return jnp.sum(100 * (p["x"][1:] - p["x"][:-1] ** 2) ** 2 + (1 - p["x"][:-1]) ** 2)

    bounds, generations = {"x": gajax.Param(-5, 5, shape=10)}, int(300 * scale)
    for algorithm in (algorithms.CMA_ES, algorithms.DifferentialEvolution):
        method = gajax.AskTell(algorithm, generations=generations)
        gajax_job = create_gajax_job(rosenbrock, method=method, seeds=32, bounds=bounds)
        title = f"{algorithm.__name__}, 10-D Rosenbrock, {generations} generations"
        yield measure_row(
            title, gajax_job, create_evosax_job(algorithm, rosenbrock, generations), clock
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    parser.add_argument("--quick", action="store_true", help="half the steps")
    options = parser.parse_args()
    warnings.simplefilter("ignore", gajax.FitWarning)
    print_environment("optax", "evosax")
    clock = time.process_time if options.cpu_time else time.perf_counter
    header = "Work", "gajax, s", "Alone, s", "Ratio", "Median losses"
    print_table(header, measure_rows(clock, 0.5 if options.quick else 1))
