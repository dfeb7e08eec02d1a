"""Real measurements, compared with SciPy: python -m experiments.benchmarks.physical

The peer is `differential_evolution` and then `least_squares`, within bounds that contain the
optimum, at the best of several settings. It succeeds if it comes within 1% of gajax's training
loss. Times are computed as in `answers`.
"""

import os
import warnings
from functools import partial

import numba
import numpy as np
from scipy import integrate, optimize

import gajax
from experiments.benchmarks.answers import format_ratio, measure_expected_time
from experiments.benchmarks.timing import SHARED_DATA, print_environment, print_table
from experiments.studies import hare_lynx, silverbox, tanks

SILVERBOX = """y[k] = (a1*y[k-1] + a2*y[k-2] + b0*u[k] + b1*u[k-1] + b2*u[k-2]
    + c + d*y[k-1]^2 + e*y[k-1]^3)"""
jit = numba.njit(error_model="numpy", fastmath={"contract", "reassoc", "arcp", "afn"})


@jit
def compute_tank_residuals(p, u, y):
    pump, dead_band, drain, feed_gain, spill, outlet, leak, max_level, offset, upper, lower = p
    residuals = np.empty(len(y) - 1)
    for k in range(1, len(y)):
        unclipped_level = upper + pump * (u[k - 1] - dead_band) - drain * upper
        inflow = feed_gain * upper + spill * max(unclipped_level - 10, 0)
        lower = min(max(lower + inflow - outlet * np.sqrt(lower) - leak * lower, 0), max_level)
        upper = min(max(unclipped_level, 0), 10)
        residuals[k - 1] = lower + offset - y[k]
    return residuals


@jit
def compute_silverbox_residuals(p, u, y):
    residuals, y1, y2 = np.full(len(y) - 2, 1e3), y[1], y[0]
    for k in range(2, len(y)):
        drive = p[2] * u[k] + p[3] * u[k - 1] + p[4] * u[k - 2] + p[5]
        y1, y2 = y1 * (p[0] + y1 * (p[6] + y1 * p[7])) + p[1] * y2 + drive, y1
        if not abs(y1) < 1e3:
            break
        residuals[k - 2] = y1 - y[k]
    return residuals


def compute_pelt_residuals(p, years, pelts):
    compute_rates = lambda _, x: [(p[0] - p[1] * x[1]) * x[0], (p[3] * x[0] - p[2]) * x[1]]
    solution = integrate.solve_ivp(compute_rates, years[[0, -1]], p[4:], t_eval=years, rtol=1e-5)
    return (solution.y - pelts).ravel() if solution.success else np.full(pelts.size, 1e6)


def fit_with_scipy(residuals, columns, bounds, window, popsize, generations, seed):
    """Return SciPy's final loss. Its global search uses only the first `window` rows."""
    window_columns = [column[..., :window] for column in columns]

    def compute_loss(p):
        r = residuals(p, *window_columns)
        return r @ r

    settings = {"popsize": popsize, "maxiter": generations, "polish": False, "rng": seed}
    start = optimize.differential_evolution(compute_loss, bounds, **settings).x
    settings = {"bounds": np.transpose(bounds), "x_scale": "jac", "max_nfev": 200}
    return np.mean(optimize.least_squares(residuals, start, args=columns, **settings).fun ** 2)


def generate_studies():
    data = tanks.load_data(SHARED_DATA)
    bounds = [
        (0, 1),
        (0, 4),
        (0, 0.2),
        (0, 0.2),
        (0, 2),
        (0, 0.5),
        (0, 0.2),
        (0, 12),
        (-5, 5),
        (0, 10),
        (0, 10),
    ]
    columns = data.numbers("uEst"), data.numbers("yEst")
    yield (
        "tanks",
        partial(tanks.fit_model, data),
        partial(fit_with_scipy, compute_tank_residuals, columns, bounds, None),
    )

    data = silverbox.load_data(SHARED_DATA)
    columns = [data.numbers(name)[silverbox.TRAINING] for name in ("V1", "V2")]
    bounds = [(-2, 2), (-1, 1), *[(-1, 1)] * 3, (-0.1, 0.1), (-1, 1), (-5, 5)]
    peer = partial(fit_with_scipy, compute_silverbox_residuals, columns, bounds, 2000)
    yield "Silverbox, 8 terms", partial(silverbox.fit_model, data, SILVERBOX), peer

    data = hare_lynx.load_data(SHARED_DATA)
    columns = data.numbers("Year"), np.array([data.numbers("Hare"), data.numbers("Lynx")])
    bounds = [(0, 2), (0, 0.1), (0, 2), (0, 0.1), (1, 100), (1, 100)]
    yield (
        "hare and lynx",
        partial(hare_lynx.fit_model, data),
        partial(fit_with_scipy, compute_pelt_residuals, columns, bounds, None),
    )


def measure_study(name, fit_gajax, fit_scipy, budget=5):
    target_loss = 1.01 * fit_gajax().loss
    fit_scipy(5, 1, 0)  # Trigger Numba's compilation before timing.
    default_score = measure_expected_time(
        lambda seed: fit_gajax(seed=seed).loss < target_loss, budget
    )
    target_score = measure_expected_time(
        lambda seed: (
            fit_gajax(seed=seed, seeds=2, method=gajax.Hybrid(target=target_loss)).loss
            < target_loss
        ),
        budget,
    )
    attempts = [partial(fit_scipy, *settings) for settings in [(15, 1000), (15, 30), (5, 5)]]
    scores = [
        measure_expected_time(
            lambda seed, attempt=attempt: attempt(seed) < target_loss, budget, os.cpu_count()
        )
        for attempt in attempts
    ]
    scipy_default_score, scipy_best_score = (
        scores[0],
        min(scores, key=lambda candidate: (not candidate.successes, candidate.expected)),
    )
    default_cells = (
        default_score,
        scipy_default_score,
        format_ratio(scipy_default_score.expected / default_score.expected),
    )
    return (
        name,
        *default_cells,
        target_score,
        scipy_best_score,
        format_ratio(scipy_best_score.expected / target_score.expected),
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print_environment("scipy", "numba")
    header = [
        "",
        "gajax",
        "SciPy",
        "sooner by",
        "gajax, goal known",
        "SciPy, goal known",
        "sooner by",
    ]
    print_table(header, (measure_study(*study) for study in generate_studies()))
