"""Coverage of the intervals, accuracy of the standard errors, warning rates, and their cost.

python -m experiments.benchmarks.trust [coverage] [nist] [cost] [figure] [--draws 300]
"""

import argparse
import statistics
import subprocess
import sys
import time
import warnings
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
from scipy.signal import lfilter

import gajax
from experiments import nist, systems

TRUTH = systems.FILTER_TRUTH
FIGURE = Path(__file__).parents[2] / "docs" / "figures" / "result-plot.png"
DECAY = "dy/dt = -r*y"
CURVE = "y = a*exp(-r*x) + c"


def draw_ar1_noise(rng, count, coefficient):
    """Return stationary AR(1) noise of unit variance."""
    innovations = rng.normal(size=count + 200) * np.sqrt(1 - coefficient**2)
    return lfilter([1], [1, -coefficient], innovations)[200:]


def simulate_filter(noise, rng, samples=200, params=None):
    a, b, c, d = params or TRUTH.values()
    u = rng.uniform(-2.5, 2.5, samples)
    return {"u": u, "y": lfilter([0, c, d], [1, -a, -b], u) + noise}


def create_filter_case(noise, **options):
    def draw_case(rng):
        data = simulate_filter(noise(rng), rng)
        return systems.LINEAR, data, {"initial": "rest", **options}, TRUTH

    return draw_case


def draw_white_noise(rng):
    return rng.uniform(-systems.NOISE, systems.NOISE, 200)


def draw_colored_noise(rng):
    return draw_ar1_noise(rng, 200, 0.8) * systems.NOISE_VARIANCE**0.5


def draw_noise_with_outliers(rng):
    return rng.normal(0, 0.15, 200) + (rng.random(200) < 0.1) * rng.normal(0, 3, 200)


def create_decay_case(is_proportional):
    def draw_case(rng):
        t = np.linspace(0, 4, 41)
        y = np.exp(-0.8 * t)
        noise = 0.02 * rng.normal(size=t.size) * (y if is_proportional else 1)
        return DECAY, {"t": t, "y": y + noise}, {}, {"r": 0.8}

    return draw_case


def create_curve_case(count, coefficient):
    def draw_case(rng):
        x = np.linspace(0, 6, count)
        y = 2 * np.exp(-x) + 0.5 + 0.03 * draw_ar1_noise(rng, count, coefficient)
        return CURVE, {"x": x, "y": y}, {}, {"a": 2, "r": 1, "c": 0.5}

    return draw_case


def create_experiments_case(count, relative_std, noise_scales=(1,)):
    def draw_case(rng):
        datasets = []
        for i in range(count):
            params = [value * (1 + relative_std * rng.normal()) for value in TRUTH.values()]
            noise = rng.normal(0, 0.15 * noise_scales[i % len(noise_scales)], 60)
            datasets.append(simulate_filter(noise, rng, 60, params))
        return systems.LINEAR, datasets, {"initial": "rest"}, TRUTH

    return draw_case


CASES = {
    "(4.1), white noise": create_filter_case(draw_white_noise),
    "(4.1), AR(1) noise of 0.8": create_filter_case(draw_colored_noise),
    "(4.1), measured start": create_filter_case(draw_white_noise, initial="measured"),
    "(4.1), AR(1), holdout=0.3": create_filter_case(draw_colored_noise, holdout=0.3),
    "(4.1), outliers, Huber": create_filter_case(draw_noise_with_outliers, loss="huber"),
    "(4.1), outliers, Cauchy": create_filter_case(draw_noise_with_outliers, loss="cauchy"),
    "(4.1), outliers, absolute": create_filter_case(draw_noise_with_outliers, loss="mae"),
    "(4.1), 3 runs, noise 1:1:5": create_experiments_case(3, 0, (1, 1, 5)),
    "(4.1), 8 runs that differ by 3%": create_experiments_case(8, 0.03),
    "decay ODE, noise 2% of the start": create_decay_case(False),
    "decay ODE, noise 2% of each value": create_decay_case(True),
    "curve, 15 samples, white": create_curve_case(15, 0),
    "curve, 100 samples, AR(1) of 0.8": create_curve_case(100, 0.8),
    "curve, 30 samples, AR(1) of 0.8": create_curve_case(30, 0.8),
}


def measure_coverage(case, draws, seeds=8):
    """Return the coverage of default and of classical intervals, and the warning rate."""
    coverage_flags, warning_flags = [], []
    for index in range(draws):
        model, data, options, truth = case(np.random.default_rng([6, index]))
        fit = gajax.fit(model, data, seeds=seeds, **options)
        interval_sets = fit.intervals(), fit.uncertainty("classical").intervals()
        coverage_flags.append(
            [
                [intervals[k][0] <= v <= intervals[k][1] for k, v in truth.items()]
                for intervals in interval_sets
            ]
        )
        warning_flags.append(bool(fit.warnings))
    return *np.mean(coverage_flags, axis=0), np.mean(warning_flags)


def print_coverage(options):
    print(
        f"95% intervals that cover the truth (least to most, by parameter), {options.draws} draws"
    )
    print(f"{'':36}{'default':>14}{'classical':>14}{'warned':>8}")
    for title, case in CASES.items():
        if options.only in title:
            *coverages, warning_rate = measure_coverage(case, options.draws, options.seeds)
            ranges = (f"{coverage.min():.1%}-{coverage.max():.1%}" for coverage in coverages)
            print(f"{title:36}{next(ranges):>14}{next(ranges):>14}{warning_rate:8.1%}", flush=True)


def create_certified_bounds(problem):
    """Return bounds that exclude solutions equivalent to NIST's, as only the errors are tested."""
    radii = {k: 0.2 * abs(value) + 3 * problem.deviations[k] for k, value in problem.params.items()}
    return {k: (value - radii[k], value + radii[k]) for k, value in problem.params.items()}


def print_nist_errors(options):
    print("Classical errors against NIST's certified deviations")
    for name in nist.EQUATIONS:
        problem = nist.load_problem(options.data / "nist", name)
        fit = gajax.fit(
            problem.equation, problem.data, bounds=create_certified_bounds(problem), seeds=2
        )
        classical, default = (
            np.array([errors[key] / value for key, value in problem.deviations.items()])
            for errors in (fit.uncertainty("classical").stderr, fit.stderr)
        )
        print(
            f"{name:10} off by {np.abs(classical - 1).max():8.3%}; the default errors are "
            f"{default.min():.2f} to {default.max():.2f} of NIST's; warnings: {len(fit.warnings)}",
            flush=True,
        )


def call_timed(function, *arguments, **options):
    start_time = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start_time


def create_cost_problems():
    rng = np.random.default_rng(0)
    long_problem = systems.LINEAR, simulate_filter(rng.normal(0, 0.15, 10**5), rng, 10**5), {}
    return {
        "curve, 100 samples": create_curve_case(100, 0)(rng)[:3],
        "(4.1), 200 samples": create_filter_case(draw_white_noise)(rng)[:3],
        "decay ODE, 41 samples": create_decay_case(False)(rng)[:3],
        "(4.1), 100,000 samples": long_problem,
    }


def disable_checks():
    """Return a patch that marks fits as interrupted, so that they run only their search."""
    create_checked_fit = gajax.Fit.from_runs

    def create_unchecked_fit(*arguments):
        return create_checked_fit(*arguments[:-1], True)

    return mock.patch.multiple(
        gajax.Fit, from_runs=create_unchecked_fit, precompile_checks=lambda problem: None
    )


def time_fit(title, is_checked):
    """Print the seconds that a process's first fit takes."""
    model, data, options = create_cost_problems()[title]
    with nullcontext() if is_checked else disable_checks():
        print(call_timed(gajax.fit, model, data, **options)[1])


def measure_cold_seconds(title, is_checked):
    code = f"from experiments.benchmarks.trust import *; time_fit({title!r}, {is_checked})"
    return float(subprocess.run([sys.executable, "-c", code], capture_output=True).stdout)


def print_cost(options):
    print("Medians. By default `fit` runs only the checks; stderr is computed on first use.")
    print(
        f"{'':24}{'search':>10}{'checks':>8}{'stderr':>8}{'bootstrap':>12}{'first':>9}{'checks':>8}"
    )
    for title, (model, data, settings) in create_cost_problems().items():
        gajax.fit(model, data, **settings).bootstrap(2)
        times = []
        for _ in range(41 if len(data["y"]) < 10_000 else 5):
            with disable_checks():
                search_seconds = call_timed(gajax.fit, model, data, **settings)[1]
            fit, total_seconds = call_timed(gajax.fit, model, data, **settings)
            times.append((search_seconds, total_seconds, call_timed(getattr, fit, "stderr")[1]))
        search_seconds, total_seconds, stderr_seconds = np.median(times, axis=0)
        bootstrap_seconds = statistics.median(call_timed(fit.bootstrap, 200)[1] for _ in range(3))
        cold_times = [
            [measure_cold_seconds(title, is_checked) for is_checked in (False, True)]
            for _ in range(options.cold)
        ]
        cold_search_seconds, cold_total_seconds = (
            np.median(cold_times, axis=0) if cold_times else (np.nan, np.nan)
        )
        print(
            f"{title:24}{search_seconds * 1e3:7.1f} ms{total_seconds / search_seconds - 1:+8.0%}"
            f"{stderr_seconds / search_seconds:+8.0%}{bootstrap_seconds / total_seconds:7.1f} "
            f"fits{cold_search_seconds:7.2f} s{cold_total_seconds / cold_search_seconds - 1:+8.0%}",
            flush=True,
        )


def draw_figure(options):
    data, method = (
        systems.simulate_filter_data(systems.step_linear_filter, 0),
        gajax.GA(generations=300),
    )
    bounds = gajax.FixedPoint(6, 7)
    fit = gajax.fit(systems.LINEAR, data, bounds=bounds, initial="rest", holdout=0.3, method=method)
    fit.plot(search=True).savefig(FIGURE, dpi=90)
    print(f"Wrote {FIGURE}")


def main():
    benchmarks = {
        "coverage": print_coverage,
        "nist": print_nist_errors,
        "cost": print_cost,
        "figure": draw_figure,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "parts", nargs="*", metavar="|".join(benchmarks), help="by default, all but figure"
    )
    parser.add_argument("--draws", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--only", default="", help="the coverage cases with this in the title")
    parser.add_argument("--cold", type=int, default=5, help="new processes for each first fit")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    options = parser.parse_args()
    warnings.simplefilter("ignore", gajax.FitWarning)
    for benchmark_name in options.parts or ["coverage", "nist", "cost"]:
        benchmarks[benchmark_name](options)
        print()


if __name__ == "__main__":
    main()
