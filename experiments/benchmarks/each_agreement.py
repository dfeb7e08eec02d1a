"""Hard problems through both `fit_each` and `fit`, under the same loss.

python -m experiments.benchmarks.each_agreement [--count 10] [--seed 0] [NAME ...]
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import gajax
from experiments import nist
from experiments.benchmarks import fields
from experiments.benchmarks.timing import SHARED_DATA, print_environment, print_table


class Problem(NamedTuple):
    model: str
    x: np.ndarray
    compute_curve: Callable
    ranges: list[tuple[float, float]]  # Of the arguments of `compute_curve` after x.
    noise: float


GRID = np.linspace(0, 10, 40)
PROBLEMS = {
    "inversion recovery": Problem(
        "y = abs(a - b*exp(-x/T1))",
        np.array([50, 150, 300, 500, 800, 1200, 2000, 3500.0]),
        lambda x, t1: np.abs(1000 - 1900 * np.exp(-x / t1)),
        [(200, 2000)],
        10,
    ),
    "hinge": Problem(
        "y = a + b*max(x - c, 0)",
        GRID,
        lambda x, b, c: 1 + b * np.maximum(x - c, 0),
        [(-3, -1), (2, 8)],
        0.1,
    ),
    "clipped sine": Problem(
        "y = min(a*sin(w*x), top)",
        GRID,
        lambda x, w, top: np.minimum(3 * np.sin(w * x), top),
        [(0.7, 2), (1, 2)],
        0.1,
    ),
    "calendar years": Problem(
        "y = a*exp(-r*x) + c",
        2000 + 2 * GRID,
        lambda x, r: 5 * np.exp(-r * (x - 2000)) + 1,
        [(0.1, 0.3)],
        0.05,
    ),
    "Unix time": Problem(
        "y = a + b*x + c*x^2",
        1.7e9 + 3600 * GRID,
        lambda x, b: 20 + b * ((x - 1.7e9) / 3600 - 3) ** 2,
        [(0.1, 1)],
        0.1,
    ),
    "falling logistic": Problem(
        "y = top/(1 + exp(-k*(x - m)))",
        GRID,
        lambda x, k, m: 4 / (1 + np.exp(-k * (x - m))),
        [(-3, -0.8), (3, 7)],
        0.1,
    ),
    "two exponentials": Problem(
        "y = a*exp(-r*x) + b*exp(-s*x)",
        GRID,
        lambda x, r, s: 3 * np.exp(-r * x) + np.exp(-s * x),
        [(1.5, 3), (0.1, 0.3)],
        0.02,
    ),
    "damped sine": Problem(
        "y = a*exp(-r*x)*sin(w*x + p)",
        GRID,
        lambda x, w, p: 2 * np.exp(-0.2 * x) * np.sin(w * x + p),
        [(1, 8), (-3, 3)],
        0.1,
    ),
    "two peaks": Problem(
        "y = a*exp(-((x - m)/s)^2) + b*exp(-((x - n)/w)^2)",
        GRID,
        lambda x, m, n: 3 * np.exp(-((x - m) ** 2)) + np.exp(-(((x - n) / 0.6) ** 2)),
        [(1, 4), (6, 9)],
        0.05,
    ),
}


def create_curves(problem, count, rng):
    truths = [rng.uniform(*limits, (count, 1)) for limits in problem.ranges]
    curves = problem.compute_curve(problem.x, *truths)
    y = curves + rng.normal(0, problem.noise, curves.shape)
    return problem.model, [{"x": problem.x, "y": row} for row in y], None


def create_nist_copies(name, count, rng):
    """Return NIST's data set and copies with added noise of half the residuals' RMS."""
    problem = nist.load_problem(SHARED_DATA / "nist", name)
    y = problem.data["y"]
    noise = gajax.fit(problem.equation, problem.data, loss="mse").loss ** 0.5 / 2
    copies = [problem.data | {"y": y + rng.normal(0, noise, len(y))} for _ in range(count - 1)]
    return problem.equation, [problem.data, *copies], None


def create_fm_tones(count, rng):
    x = 2 * np.pi * np.arange(101) / 100
    curve = np.sin(5 * x - 1.5 * np.sin(4.8 * x + 2 * np.sin(4.9 * x)))
    datasets = [{"x": x, "y": curve + rng.normal(0, 0.02, len(x))} for _ in range(count)]
    return "y = a1*sin(w1*x + a2*sin(w2*x + a3*sin(w3*x)))", datasets, (-6.4, 6.35)


def create_field_draws(problem, count, rng):
    draws = [fields.draw_data(problem, seed)[0] for seed in rng.integers(100, 10**6, count)]
    return problem.equation, draws, None


# Each takes a count and a random generator, and returns the model, the data sets and the bounds.
SETS = {
    "curves": {name: partial(create_curves, problem) for name, problem in PROBLEMS.items()},
    "NIST": {name: partial(create_nist_copies, name) for name in nist.EQUATIONS},
    "FM": {"FM": create_fm_tones},
    "fields": {
        name: partial(create_field_draws, problem)
        for problems in fields.SETS.values()
        for name, problem in problems.items()
    },
}
CREATORS = {name: create for problems in SETS.values() for name, create in problems.items()}


def compare_problem(name, count, seed=0):
    """Return, for each data set: the same optimum, status ok, and errors within 1%."""
    model, datasets, bounds = CREATORS[name](count, np.random.default_rng(seed))
    fits = gajax.fit_each(model, datasets, bounds=bounds)
    singles = [gajax.fit(model, data, bounds=bounds, loss="mse") for data in datasets]
    is_optimal = fits.loss <= 1.001 * np.array([fit.loss for fit in singles]) + 1e-25
    # Sorted, since interchangeable terms may come in either order.
    errors = np.sort(np.transpose([*fits.stderr.values()]))
    expected = np.sort([[*fit.stderr.values()] for fit in singles])
    return is_optimal, fits.ok, np.isclose(errors, expected, rtol=0.01, atol=0).all(axis=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"problems, or the sets {', '.join(SETS)}")
    parser.add_argument("--count", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore", gajax.FitWarning)
    print_environment()

    def describe_results(name, results):
        is_optimal, is_ok, errors_agree = results
        counts = is_optimal, is_ok, is_ok & ~is_optimal, errors_agree & is_optimal
        return name, len(is_ok), *(int(mask.sum()) for mask in counts)

    def measure_rows():
        for title, problems in SETS.items():
            results = []
            for name in problems:
                if not options.names or {name, title} & set(options.names):
                    results.append(compare_problem(name, options.count, options.seed))
                    yield describe_results(name, results[-1])
            if len(results) > 1:
                yield describe_results(f"all {title}", np.hstack(results))

    header = "problem", "data sets", "fit's optimum", "ok", "ok but not optimal", "errors within 1%"
    print_table(header, measure_rows())


if __name__ == "__main__":
    main()
