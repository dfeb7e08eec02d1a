"""Coverage of 95% intervals where the likelihood is not quadratic, and where it is.

python -m experiments.benchmarks.intervals [--draws 300] [--seed 0] [CASE ...]
"""

import argparse
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import gajax
from experiments.benchmarks.timing import print_environment, print_table


class Case(NamedTuple):
    model: str
    draw_data: Callable[[np.random.Generator], dict]
    truth: dict[str, float]  # The first is the parameter of interest.
    bounds: dict | None = None


CONTRASTS = np.geomspace(0.002, 0.05, 9)
CHANNELS = np.arange(30.0)
DOSES = np.geomspace(1e-10, 3e-7, 10).repeat(2)
TIMES = np.linspace(0, 4, 24)
DECAY = 5 * np.exp(-1.2 * TIMES) + 1
DECAY_TRUTH = {"a": 5, "r": 1.2, "c": 1}


def draw_responses(rng):
    probability = 0.5 + 0.49 * (1 - np.exp(-((CONTRASTS / 0.01) ** 3)))
    return {"x": CONTRASTS, "y": rng.binomial(40, probability)}


def draw_spectrum(rng):
    return {"x": CHANNELS, "y": rng.poisson(0.05 + 30 * np.exp(-((CHANNELS - 15) ** 2) / 8))}


def draw_inhibition(rng):
    return {"x": DOSES, "y": 100 / (1 + DOSES / 5e-7) + rng.normal(0, 3, DOSES.size)}


INHIBITION = Case(
    "y = bottom + (top - bottom)/(1 + x/IC50)",
    draw_inhibition,
    {"IC50": 5e-7, "top": 100, "bottom": 0},
)
CASES = {
    "probability near 1": Case(
        "y ~ binomial(40, 0.5 + (0.5 - lapse)*(1 - exp(-(x/a)^b)))",
        draw_responses,
        {"lapse": 0.01, "a": 0.01, "b": 3},
    ),
    "background near 0": Case(
        "y ~ poisson(b + a*exp(-(x - m)^2/(2*v)))",
        draw_spectrum,
        {"b": 0.05, "a": 30, "m": 15, "v": 4},
    ),
    "IC50 beyond the doses": INHIBITION,
    "the same, log scale": INHIBITION._replace(
        bounds={"IC50": gajax.Param(1e-12, 1e-3, scale="log")}
    ),
    "proportional noise": Case(
        "y = a*exp(-r*t) + c",
        lambda rng: {"t": TIMES, "y": DECAY * rng.normal(1, 0.1, TIMES.size)},
        DECAY_TRUTH,
    ),
    "white noise": Case(
        "y = a*exp(-r*t) + c",
        lambda rng: {"t": TIMES, "y": DECAY + rng.normal(0, 0.05, TIMES.size)},
        DECAY_TRUTH,
    ),
}


def get_width_ratio(interval, reference):
    widths = np.ptp(interval), np.ptp(reference)
    return 1.0 if widths[0] == widths[1] else widths[0] / widths[1]


def measure_draw(case, rng):
    """Return coverage by parameter, a width ratio, whether any interval is profiled, and times."""
    data, name = case.draw_data(rng), next(iter(case.truth))
    start_time = time.perf_counter()
    fit = gajax.fit(case.model, data, bounds=case.bounds)
    fit_time = time.perf_counter()
    intervals = fit.intervals()
    interval_time = time.perf_counter()
    is_covered = [intervals[key][0] <= x <= intervals[key][1] for key, x in case.truth.items()]
    ratio = get_width_ratio(intervals[name], fit.profile(name).interval)
    is_profiled = bool(fit.uncertainty().profiles)
    return is_covered, ratio, is_profiled, fit_time - start_time, interval_time - fit_time


def measure_case(name, draw_count, seed):
    rng = np.random.default_rng(seed)
    draws = [measure_draw(CASES[name], rng) for _ in range(draw_count)]
    is_covered, ratios, is_profiled, fit_times, interval_times = map(
        np.array, zip(*draws, strict=True)
    )
    coverage = is_covered.mean(axis=0)
    return (
        name,
        f"{coverage[0]:.1%}",
        f"{coverage[1:].min():.1%}",
        f"{np.median(ratios):.2f} / {ratios.max():.2f}",
        f"{is_profiled.mean():.0%}",
        f"{1e3 * np.median(fit_times):.0f} + {1e3 * np.median(interval_times):.1f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=CASES, default=CASES)
    parser.add_argument("--draws", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore", gajax.FitWarning)
    print_environment()
    header = (
        "case",
        "coverage",
        "others' least",
        "width / profile's",
        "profiled",
        "fit + intervals, ms",
    )
    print_table(header, (measure_case(x, options.draws, options.seed) for x in options.cases))


if __name__ == "__main__":
    main()
