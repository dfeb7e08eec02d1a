"""Expected time to a correct solution: python -m experiments.benchmarks.answers

The expected time is the total time, failures included, divided by the number of successes. A peer
is shown at its best setting for each problem, and is credited with perfect use of all cores for its
restarts. For a peer that never succeeds, the elapsed time is shown as a lower bound, marked ">".

With the target loss known, the peers stop restarting at the first success, and gajax has it as its
`target`. With it unknown, gajax runs with its defaults and SciPy stops by its own criterion.
"""

import argparse
import itertools
import os
import time
import warnings
from functools import partial
from typing import NamedTuple

import numpy as np

import gajax
from experiments.benchmarks import peers, problems
from experiments.benchmarks.timing import (
    SHARED_DATA,
    measure_seconds,
    print_environment,
    print_table,
)


class Score(NamedTuple):
    expected: float  # Seconds.
    successes: int
    attempts: int

    def __str__(self):
        milliseconds = float(f"{self.expected * 1e3:.2g}")
        bound = "" if self.successes else ">"
        return f"{bound}{milliseconds:,g} ({self.successes / self.attempts:.0%})"


def measure_expected_time(attempt, budget, cores=1):
    """Repeat `attempt(seed)`, which returns whether it succeeded, for `budget` seconds."""
    start_time, successes = time.perf_counter(), 0
    for attempts in itertools.count(1):
        successes += bool(attempt(attempts))
        elapsed_seconds = time.perf_counter() - start_time
        if elapsed_seconds > budget:
            return Score(
                max(elapsed_seconds / max(successes, 1) / cores, elapsed_seconds / attempts),
                successes,
                attempts,
            )


def measure_peer(problem, attempts, budget):
    def add_success_test(attempt):
        return lambda seed: problem.loss(attempt(seed)) < problem.target_loss

    scores = [
        measure_expected_time(add_success_test(attempt), budget, os.cpu_count())
        for attempt in attempts
    ]
    return min(
        scores,
        key=lambda candidate: (
            not candidate.successes,
            candidate.expected * (1 if candidate.successes else -1),
        ),
    )


def measure_problem(problem, budget):
    """Return the problem's cells and gajax's speedup, by table title."""

    def run_gajax(seed, **options):
        fit = gajax.fit(problem.equation, problem.data, seed=seed, **problem.options, **options)
        return fit.loss < problem.target_loss

    cold_seconds = measure_seconds(lambda: run_gajax(0))
    default_score = measure_expected_time(run_gajax, budget)
    scipy_score = measure_peer(problem, [partial(peers.run_scipy_defaults, problem)], budget)
    target_score = measure_expected_time(
        partial(run_gajax, method=gajax.Hybrid(target=problem.target_loss), seeds=1), budget
    )
    scores = {
        name: measure_peer(problem, attempts, budget)
        for name, attempts in peers.create_peer_attempts(problem).items()
    }
    best_peer_seconds = min(
        scores.values(), key=lambda candidate: (not candidate.successes, candidate.expected)
    ).expected
    peer_cold_seconds = problem.compile_seconds + scipy_score.expected
    return {
        "goal known": (
            {"gajax": target_score, **scores},
            best_peer_seconds / target_score.expected,
        ),
        "goal unknown": (
            {"gajax": default_score, "SciPy DE": scipy_score},
            scipy_score.expected / default_score.expected,
        ),
        "goal known to the peers alone": ({}, best_peer_seconds / default_score.expected),
        "cold, goal unknown": (
            {"gajax": f"{cold_seconds:.1f} s", "SciPy DE": f"{peer_cold_seconds:.1f} s"},
            peer_cold_seconds / cold_seconds,
        ),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="for each peer and setting")
    budget = parser.parse_args().seconds
    warnings.simplefilter("ignore")
    print_environment("scipy", "numba", "cma", "evosax")
    results = {
        problem.name: measure_problem(problem, budget)
        for problem in problems.generate_problems(SHARED_DATA)
    }
    for title, (columns, _) in next(iter(results.values())).items():
        cells, ratios = zip(*(result[title] for result in results.values()), strict=True)
        rows = [
            [name, *row.values(), format_ratio(ratio)]
            for name, row, ratio in zip(results, cells, ratios, strict=True)
        ]
        rows.append(
            ["geometric mean", *[""] * len(columns), format_ratio(np.exp(np.log(ratios).mean()))]
        )
        print(f"{title.capitalize()}: expected milliseconds (fraction of attempts that succeed)\n")
        print_table(["problem", *columns, "gajax sooner by"], rows)


def format_ratio(ratio):
    return f"{float(f'{ratio:.2g}'):g}x"


if __name__ == "__main__":
    main()
