"""Likelihoods and feedback: coverage, the default's choice of noise, and speed.

python -m experiments.benchmarks.noise [coverage] [default] [speed] [--draws 300]
"""

import argparse
import warnings

import numpy as np
from scipy import optimize, special, stats
from scipy.signal import lfilter

import gajax
from experiments import noise_datasets
from experiments.benchmarks.timing import measure_min_seconds, print_environment, print_table

T = np.linspace(0, 5, 60)
MEAN, DECAY, TRUTH = 8 * np.exp(-0.6 * T), "a*exp(-r*t)", {"a": 8, "r": 0.6}
SIGMA, DOSES = 0.05 + 0.1 * T, np.arange(8.0)


def create_decay_sampler(draw_outputs):
    return lambda rng: {"t": T, "y": draw_outputs(rng), "sd": SIGMA}


def draw_censored_outputs(rng):
    return ["<1" if y < 1 else y for y in rng.normal(MEAN, 0.4).tolist()]


def draw_dose_response(rng):
    return {"x": DOSES, "n": [10] * 8, "y": rng.binomial(10, special.expit(1.2 * (DOSES - 3.5)))}


def create_loop_sampler(gain, pole):
    return lambda rng: noise_datasets.simulate_closed_loop(rng, 1000, gain, pole)


PLANT, NOISE = {"a": 0.9, "b": 0.5}, {"c": 0.5}
CASES = {
    "normal, known": (
        f"y ~ normal({DECAY}, sd)",
        create_decay_sampler(lambda rng: rng.normal(MEAN, SIGMA)),
        TRUTH,
    ),
    "normal, fitted": (
        f"y ~ normal({DECAY}, s)",
        create_decay_sampler(lambda rng: rng.normal(MEAN, 0.2)),
        TRUTH,
    ),
    "normal, modelled": (
        f"m = {DECAY}; y ~ normal(m, s0 + s1*m)",
        create_decay_sampler(lambda rng: rng.normal(MEAN, 0.1 + 0.1 * MEAN)),
        TRUTH,
    ),
    "normal, censored": (
        f"y ~ normal({DECAY}, s)",
        create_decay_sampler(draw_censored_outputs),
        TRUTH,
    ),
    "lognormal": (
        f"y ~ lognormal(log({DECAY}), s)",
        create_decay_sampler(lambda rng: MEAN * rng.lognormal(0, 0.2, 60)),
        TRUTH,
    ),
    "Poisson": (
        f"y ~ poisson({DECAY})",
        create_decay_sampler(lambda rng: rng.poisson(MEAN)),
        TRUTH,
    ),
    "binomial": ("y ~ binomial(n, sigmoid(b*(x - m)))", draw_dose_response, {"b": 1.2, "m": 3.5}),
    "Student's t": (
        f"y ~ student_t(nu, {DECAY}, s)",
        create_decay_sampler(lambda rng: MEAN + 0.1 * rng.standard_t(3, 60)),
        TRUTH,
    ),
    "ARMAX, open loop": (noise_datasets.ARMAX, create_loop_sampler(0, 0.9), PLANT | NOISE),
    "ARMAX, closed loop": (noise_datasets.ARMAX, create_loop_sampler(1, 0.9), PLANT | NOISE),
    "Box-Jenkins, open loop": (
        noise_datasets.BOX_JENKINS,
        create_loop_sampler(0, 0.6),
        PLANT | NOISE | {"d": 0.6},
    ),
    "Box-Jenkins, closed loop": (
        noise_datasets.BOX_JENKINS,
        create_loop_sampler(1, 0.6),
        PLANT | NOISE | {"d": 0.6},
    ),
    "least squares": (
        f"y = {DECAY}",
        create_decay_sampler(lambda rng: rng.normal(MEAN, 0.2)),
        TRUTH,
    ),
}


def benchmark_coverage(draws):
    """Print interval coverage by noise model. Two seeds suffice, as each case has one minimum."""

    def measure_row(name, model, draw_data, truth):
        is_covered, warned_count = [], 0
        for draw in range(draws):
            rng = np.random.default_rng([draw, 1])
            fit = gajax.fit(model, draw_data(rng), seeds=2)
            intervals, warned_count = fit.intervals(), warned_count + bool(fit.warnings)
            is_covered.append(
                [intervals[key][0] < value < intervals[key][1] for key, value in truth.items()]
            )
            if truth is TRUTH and "censored" not in name:
                lower, upper = fit.derive("log(2)/r").interval
                new_data = draw_data(rng)
                is_covered[-1].append(lower < np.log(2) / 0.6 < upper)
                for interval, y in (("confidence", MEAN), ("prediction", new_data["y"])):
                    band = fit.simulate(new_data, interval=interval)
                    is_covered[-1].append(np.mean((band["y_lower"] <= y) & (y <= band["y_upper"])))
        coverages = np.mean(is_covered, axis=0)
        parameter_coverages, derived_cells = (
            coverages[: len(truth)],
            [f"{fraction:.1%}" for fraction in coverages[len(truth) :]],
        )
        coverage_range = f"{parameter_coverages.min():.1%} to {parameter_coverages.max():.1%}"
        return [name, coverage_range, *(derived_cells or [""] * 3), f"{warned_count / draws:.1%}"]

    header = ["Noise", "Parameters", "Half-life", "Confidence band", "Prediction band", "Warned"]
    print_table(header, (measure_row(name, *case) for name, case in CASES.items()))


def benchmark_default(draws):
    """Print how often the default keeps least squares, detects correlation and covers the truth."""

    def draw_ar1_noise(rng, count):
        return lfilter([0.6], [1, -0.8], rng.normal(size=count + 50))[50:]

    def create_plant_sampler(noise):
        def draw_data(rng):
            u = np.repeat(rng.normal(size=60), 5)
            return {"u": u, "y": lfilter([0, 0.5], [1, -0.9], u) + 0.2 * noise(rng, 300)}

        return draw_data

    curve, draw_white_noise = f"y = {DECAY}", lambda rng, count: rng.normal(size=count)
    burst_std = np.where(np.arange(60) // 10 == 3, 0.5, 0.05)
    cases = {
        "decay, white": (curve, create_decay_sampler(lambda rng: rng.normal(MEAN, 0.2)), "r", 0.6),
        "decay, AR(1)": (
            curve,
            create_decay_sampler(lambda rng: MEAN + 0.2 * draw_ar1_noise(rng, 60)),
            "r",
            0.6,
        ),
        "plant, white": (noise_datasets.PLANT, create_plant_sampler(draw_white_noise), "b", 0.5),
        "plant, AR(1)": (noise_datasets.PLANT, create_plant_sampler(draw_ar1_noise), "b", 0.5),
        "decay, Student's t": (
            curve,
            create_decay_sampler(lambda rng: MEAN + 0.1 * rng.standard_t(2, 60)),
            "r",
            0.6,
        ),
        "decay, counts": (curve, create_decay_sampler(lambda rng: rng.poisson(MEAN)), "r", 0.6),
        "decay, growing with time": (
            curve,
            create_decay_sampler(lambda rng: rng.normal(MEAN, SIGMA)),
            "r",
            0.6,
        ),
        "decay, a noisy stretch": (
            curve,
            create_decay_sampler(lambda rng: rng.normal(MEAN, burst_std)),
            "r",
            0.6,
        ),
        "two rates, 10% of each value": (
            noise_datasets.DRUG,
            noise_datasets.simulate_drug,
            "a",
            0.06,
        ),
        "closed loop": (noise_datasets.PLANT, noise_datasets.simulate_closed_loop, "b", 0.5),
    }

    def measure_row(name, model, draw_data, key, truth):
        outcomes = []
        for draw in range(draws):
            fit = gajax.fit(model, draw_data(np.random.default_rng([draw, 2])), seeds=2)
            key = min("ab", key=fit.params.get) if model == noise_datasets.DRUG else key
            lower, upper = fit.intervals()[key]
            is_least_squares = fit.description.loss == "mean squared error"
            outcomes.append(
                [is_least_squares, "correlated" in fit.uncertainty().basis, lower < truth < upper]
            )
        return [name, *(f"{fraction:.1%}" for fraction in np.mean(outcomes, axis=0))]

    header = ["Data", "Kept least squares", "Noise called correlated", "Intervals that hold"]
    print_table(header, (measure_row(name, *case) for name, case in cases.items()))


def benchmark_speed(_):
    """Time likelihood fits against SciPy, which is given bounds and a vectorized loss."""
    t, rng = np.linspace(0, 10, 200), np.random.default_rng(0)
    model, compute_mean = (
        "a*exp(-p*t) + b*exp(-q*t)",
        lambda a, p, b, q: a * np.exp(-p * t) + b * np.exp(-q * t),
    )
    mean, ranges = compute_mean(80, 2, 20, 0.3), [(0, 500), (0.01, 10), (0, 500), (0.01, 10)]
    log, gammaln = np.log, special.gammaln
    cases = {
        f"normal({model}, s)": (
            rng.normal(mean, 1),
            [(0.01, 50)],
            lambda y, m, s: ((y - m) / s) ** 2 / 2 + log(s * np.sqrt(2 * np.pi)),
        ),
        f"lognormal(log({model}), s)": (
            mean * rng.lognormal(0, 0.1, 200),
            [(0.001, 5)],
            lambda y, m, s: (log(y / m) / s) ** 2 / 2 + log(s * y * np.sqrt(2 * np.pi)),
        ),
        f"poisson({model})": (
            rng.poisson(mean),
            [],
            lambda y, m: m - y * log(m) + gammaln(y + 1),
        ),
        f"student_t(nu, {model}, s)": (
            mean + stats.t.rvs(3, size=200, random_state=rng),
            [(0.5, 100), (0.01, 50)],
            lambda y, m, nu, s: (
                (nu + 1) / 2 * np.log1p(((y - m) / s) ** 2 / nu)
                + (log(s * np.sqrt(nu * np.pi)) + gammaln(nu / 2) - gammaln((nu + 1) / 2))
            ),
        ),
    }

    def measure_row(distribution, y, noise_bounds, compute_nll):
        def compute_loss(p):
            p = np.asarray(p)[..., None]
            return compute_nll(y, compute_mean(*p[:4]), *p[4:]).mean(axis=-1)

        def fit_with_scipy():
            settings = {"vectorized": True, "updating": "deferred", "polish": False, "seed": 0}
            global_result = optimize.differential_evolution(
                compute_loss, ranges + noise_bounds, **settings
            )
            return optimize.minimize(
                compute_loss, global_result.x, bounds=ranges + noise_bounds
            ).fun

        data = {"t": t, "y": y}
        jobs = {
            "likelihood": lambda: gajax.fit(f"y ~ {distribution}", data).loss,
            "squares": lambda: gajax.fit(f"y = {model}", data, loss="mse").loss,
            "scipy": fit_with_scipy,
        }
        likelihood_seconds, least_squares_seconds, scipy_seconds = measure_min_seconds(
            jobs
        ).values()
        nll_difference = 200 * (fit_with_scipy() - jobs["likelihood"]())
        name = distribution.partition("(")[0]
        return [
            name,
            f"{1e3 * likelihood_seconds:.0f} ms",
            f"{likelihood_seconds / least_squares_seconds:.1f}x",
            f"{scipy_seconds / likelihood_seconds:.1f}x",
            f"{nll_difference:.1g}",
        ]

    header = ["Likelihood", "gajax", "Of least squares' time", "SciPy's time", "SciPy's shortfall"]
    print_table(header, (measure_row(distribution, *case) for distribution, case in cases.items()))


if __name__ == "__main__":
    parts = {
        benchmark.__name__.removeprefix("benchmark_"): benchmark
        for benchmark in (benchmark_coverage, benchmark_default, benchmark_speed)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--draws", type=int, default=300)
    options = parser.parse_args()
    print_environment("scipy")
    with warnings.catch_warnings(action="ignore"):
        for part in options.parts:
            parts[part](options.draws)
