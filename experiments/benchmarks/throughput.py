"""Generations per second, compared with the peers: python -m experiments.benchmarks.throughput

All use 240 chromosomes, 200 samples and no early stopping. Compilation is not timed.
"""

import argparse
import logging
import os
import warnings
from functools import partial

import jax
import pygad
from scipy import optimize

import gajax
from experiments import systems
from experiments.benchmarks import problems
from experiments.benchmarks.evosax_filters import (
    ON_CPU,
    POPULATION,
    compute_idiomatic_errors,
    compute_tuned_errors,
    create_evosax_job,
    create_scan_rows,
)
from experiments.benchmarks.timing import measure_min_seconds, print_environment, print_table


def create_scipy_job(problem, generations):
    settings = {"popsize": POPULATION // 4, "maxiter": generations - 1, "tol": 0, "polish": False}
    settings |= {"vectorized": True, "updating": "deferred", "atol": -1, "rng": 0}
    return partial(optimize.differential_evolution, problem.losses, problem.box, **settings)


def create_pygad_job(problem, generations):
    return lambda: pygad.GA(
        num_generations=generations - 1,
        num_parents_mating=60,
        sol_per_pop=POPULATION,
        num_genes=4,
        fitness_func=lambda _, population, __: -problem.losses(population.T),
        fitness_batch_size=POPULATION,
        init_range_low=-32,
        init_range_high=32,
        mutation_num_genes=1,
        keep_elitism=30,
        suppress_warnings=True,
        random_seed=0,
        logger=logging.getLogger("quiet"),
    ).run()


def measure_rows(step, equation, problem, seed_counts, generations):
    rows, options = (
        create_scan_rows(problem.data),
        {"bounds": gajax.FixedPoint(6, 7), "initial": "rest", "device": jax.default_backend()},
    )
    method = gajax.GA(generations=generations)
    for seeds in seed_counts:
        jobs = {
            "gajax": partial(
                gajax.fit, equation, problem.data, method=method, seeds=seeds, **options
            ),
            "usual": create_evosax_job(
                partial(compute_idiomatic_errors, step, rows), seeds, generations
            ),
        }
        for block in {1, min(seeds, 4), max(seeds // os.cpu_count(), 1)} if ON_CPU else [seeds]:
            jobs[block] = create_evosax_job(
                partial(compute_tuned_errors, step, rows), seeds, generations, block
            )
        if seeds == 1:
            jobs |= {
                "SciPy": create_scipy_job(problem, generations),
                "PyGAD": create_pygad_job(problem, generations),
            }
        rates = {name: seeds * generations / t for name, t in measure_min_seconds(jobs, 3).items()}
        gajax_rate, tuned_rate = (
            rates["gajax"],
            max(r for name, r in rates.items() if isinstance(name, int)),
        )
        peer_rates = [rates["usual"], tuned_rate, rates.get("SciPy"), rates.get("PyGAD")]
        cells = [f"{rate:,.0f} ({gajax_rate / rate:.1f}x)" if rate else "" for rate in peer_rates]
        yield problem.name, seeds, f"{gajax_rate:,.0f}", *cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generations", type=int, default=1000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[64, 8, 1])
    options = parser.parse_args()
    warnings.simplefilter("ignore", gajax.FitWarning)
    print_environment("evosax", "scipy", "numba", "pygad")
    examples = [
        (systems.step_linear_filter, systems.LINEAR, problems.create_linear_filter()),
        (
            systems.step_nonlinear_filter,
            systems.NONLINEAR,
            problems.create_nonlinear_filter(is_robust=False),
        ),
    ]
    header = [
        "equation",
        "seeds",
        "gajax",
        "evosax",
        "evosax, tuned",
        "SciPy + Numba",
        "PyGAD + Numba",
    ]
    print_table(
        header,
        [
            row
            for example in examples
            for row in measure_rows(*example, options.seeds, options.generations)
        ],
    )


if __name__ == "__main__":
    main()
