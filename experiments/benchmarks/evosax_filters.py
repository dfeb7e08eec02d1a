"""evosax's GA on the paper's filters, in an idiomatic and a tuned version."""

import os
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
from evosax.algorithms import SimpleGA
from jax.experimental.xla_metadata import set_xla_metadata

POPULATION = 240
ON_CPU = jax.default_backend() == "cpu"


def create_scan_rows(data):
    u = np.concatenate([[0, 0], data["u"]])
    return jnp.asarray(np.column_stack([u[2:], u[1:-1], u[:-2], data["y"]]), jnp.float32)


def compute_idiomatic_errors(step, rows, populations):
    """Return the errors as is idiomatic in evosax: one candidate's mean squared error, vmapped."""

    def compute_error(p):
        def advance_row(past_outputs, row):
            y = step(p, *past_outputs, *row[:3], jnp)
            return (y, past_outputs[0]), y

        return jnp.mean((jax.lax.scan(advance_row, (0.0, 0.0), rows)[1] - rows[:, 3]) ** 2)

    return jax.vmap(jax.vmap(compute_error))(populations)


def compute_tuned_errors(step, rows, populations, unroll=2):
    """Return the errors as gajax does: a vector per parameter, a carried sum, one CPU kernel."""

    @jax.jit
    def compute_errors(
        *p,
    ):  # XLA aborts if a kernel is passed a large constant, so `rows` stays inside.
        def advance_row(carry, row):
            y = step(p, *carry[:2], *row[:3], jnp)
            return (y, carry[0], carry[2] + (y - row[3]) ** 2), None

        start = (jnp.zeros_like(p[0]),) * 3
        return jax.lax.scan(advance_row, start, rows, unroll=unroll)[0][2] / len(rows)

    result = compute_errors(*populations.reshape(-1, 4).T)
    if ON_CPU:
        result = set_xla_metadata(result, xla_cpu_small_call="true", inlineable="false")
    return result.reshape(populations.shape[:2])


def create_evosax_job(compute_errors, seeds, generations, block=None, options=None):
    """Return a job that runs SimpleGA in one jitted call, or in threads with `block` seeds each."""
    strategy = SimpleGA(POPULATION, jnp.zeros(4), optax.constant_schedule(0.1))
    settings = strategy.default_params.replace(crossover_rate=0.5)
    compute_fitness = lambda populations: jnp.nan_to_num(compute_errors(populations), nan=jnp.inf)

    def run_search(keys):
        def run_generation(states, index):
            ask_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, index)
            populations, states = jax.vmap(strategy.ask, (0, 0, None))(ask_keys, states, settings)
            update_strategy = jax.vmap(strategy.tell, (0, 0, 0, 0, None))
            return update_strategy(
                ask_keys, populations, compute_fitness(populations), states, settings
            )[0], None

        populations = jax.vmap(lambda key: jax.random.uniform(key, (POPULATION, 4), None, -32, 32))(
            keys
        )
        states = jax.vmap(strategy.init, (0, 0, 0, None))(
            keys, populations, compute_fitness(populations), settings
        )
        return jax.lax.scan(run_generation, states, jnp.arange(1, generations))[0].best_fitness

    options = {"xla_cpu_prefer_vector_width": 512} if block and ON_CPU else options
    run_search, keys = (
        jax.jit(run_search, compiler_options=options),
        jax.random.split(jax.random.key(0), seeds),
    )
    blocks = list(keys.reshape(-1, block or seeds))

    def run_job():
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            return list(threads.map(lambda keys: np.asarray(run_search(keys)), blocks))

    return run_job
