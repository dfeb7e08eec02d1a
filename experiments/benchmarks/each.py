"""Many fits in one call, against a loop of SciPy's curve_fit and optimistix under jit(vmap).

    python -m experiments.benchmarks.each race [--only sarcoma] [--cpu-time]
    python -m experiments.benchmarks.each scale
    python -m experiments.benchmarks.each agreement
    python -m experiments.benchmarks.each devices

The peers get an initial guess computed from each data set, and gajax gets none. The sarcoma curves
are from Lee and others (doi 10.1038/s44320-023-00004-7), by way of kusterlab/curve_curator.
"""

import argparse
import resource
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy.special import expit, logit
from scipy.integrate import odeint
from scipy.optimize import curve_fit

import gajax
from experiments.benchmarks.timing import (
    SHARED_DATA,
    create_isolated_executor,
    measure_min_seconds,
    print_environment,
    print_table,
)

INF = np.inf


class Case(NamedTuple):
    model: str
    inputs: dict[str, Any]
    y: Any
    names: str
    curve: Callable[..., Any]  # (NumPy or jax.numpy, *values)
    starts: Any  # float[data sets, parameters]
    peer_bounds: tuple[list[float], list[float]]  # For the peers.
    truth: Any = None
    min_losses: Any = None  # Each data set's minimum loss, if it is known.
    bounds: Any = None  # For gajax.

    def compute_residuals(self, xp, values, y):
        """Return residuals whose squares sum to the loss, which for counts is the deviance."""
        mean = self.curve(xp, *values)
        if "poisson" not in self.model:
            return xp.where(y == y, mean - xp.nan_to_num(y), 0)
        mean = xp.maximum(mean, 1e-12)
        deviance = 2 * (mean - y + y * xp.log(xp.maximum(y, 1) / mean))
        return xp.sign(mean - y) * xp.sqrt(xp.maximum(deviance, 0) + 1e-20)


def load_sarcoma_case():
    y = pd.read_csv(SHARED_DATA / "sarcoma" / "ratio_data.txt", sep="\t").iloc[:, 2:].to_numpy()
    x = np.log10([0.17, 0.51, 1.52, 4.57, 13.72, 41.15, 123.5, 370.4, 1111, 3333, 10000])
    filled_y = pd.DataFrame(y).ffill(axis=1).bfill(axis=1).to_numpy()
    front, back = filled_y[:, :2].mean(axis=1), filled_y[:, -2:].mean(axis=1)
    midpoint = x[np.abs(filled_y - (front + back)[:, None] / 2).argmin(axis=1)]
    return Case(
        "y = back + (front - back)/(1 + 10^(slope*(x - mid)))",
        {"x": x},
        y,
        "back front slope mid",
        lambda xp, b, f, slope, mid: b + (f - b) / (1 + xp.exp(np.log(10) * slope * (x - mid))),
        np.column_stack([back, front, np.ones(len(y)), midpoint]),
        ([-INF, -INF, 0.1, -2], [INF, INF, 10, 5]),
        min_losses=compute_grid_minimum(x, y),
        bounds={"mid": (-2, 5), "slope": (0.1, 10)},
    )


def compute_grid_minimum(x, y):
    """Return the minimum sum of squares over 701 midpoints and 81 slopes, solving for plateaus."""
    mid, slope = np.meshgrid(np.linspace(-2, 5, 701), np.geomspace(0.1, 10, 81))
    signed_slope = np.where(mid > 1.5, -slope, slope)  # Equivalent curves that avoid cancellation.
    shapes = 1 / (1 + 10 ** (signed_slope.reshape(-1, 1) * (x - mid.reshape(-1, 1))))
    min_losses, is_observed = np.empty(len(y)), ~np.isnan(y)
    for pattern in np.unique(is_observed, axis=0):
        basis = shapes[:, pattern] - shapes[:, pattern].mean(axis=1, keepdims=True)
        basis /= np.linalg.norm(basis, axis=1, keepdims=True)
        indices = np.flatnonzero((is_observed == pattern).all(axis=1))
        for chunk in np.array_split(indices, len(indices) // 64 + 1):
            centered_y = y[chunk][:, pattern] - y[chunk][:, pattern].mean(axis=1, keepdims=True)
            min_losses[chunk] = (
                np.sum(centered_y**2, axis=1) - np.abs(centered_y @ basis.T).max(axis=1) ** 2
            )
    return min_losses


def draw_parameters(count, *ranges):
    rng = np.random.default_rng(len(ranges))
    return rng, np.column_stack([rng.uniform(*limits, count) for limits in ranges])


def create_lifetimes_case(count=1024):
    t = np.arange(256) * 0.05
    curve = lambda xp, a, f, b, s, c: a * xp.exp(-t / f) + b * xp.exp(-t / s) + c
    rng, truth = draw_parameters(count, (100, 1000), (0.2, 0.8), (50, 500), (1.5, 4), (0.5, 10))
    y = rng.poisson(curve(np, *truth.T[..., None])).astype(float)
    background = y[:, -16:].mean(axis=1) / 2 + 0.1
    peak, mean_time = (
        y[:, 0] / 2,
        (y - background[:, None]) @ t / (y - background[:, None]).sum(axis=1),
    )
    starts = np.column_stack([peak, mean_time / 3, peak, 1.5 * mean_time, background])
    model = "y ~ poisson(a*exp(-t/fast) + b*exp(-t/slow) + c)"
    bounds = [0, 0.01, 0, 0.01, 0], [INF] * 5
    return Case(model, {"t": t}, y, "a fast b slow c", curve, starts, bounds, truth)


def create_spots_case(count=4096):
    u, v = np.indices((7, 7)).reshape(2, -1) * 1.0

    def compute_curve(xp, a, u0, v0, s, c):
        return a * xp.exp(-((u - u0) ** 2 + (v - v0) ** 2) / (2 * s**2)) + c

    rng, truth = draw_parameters(count, (50, 500), (1.5, 4.5), (1.5, 4.5), (0.7, 1.6), (5, 50))
    y = compute_curve(np, *truth.T[..., None]) + 8 * rng.standard_normal((count, len(u)))
    peak_index, background = y.argmax(axis=1), np.quantile(y, 0.2, axis=1)
    starts = np.column_stack(
        [y.max(axis=1) - background, u[peak_index], v[peak_index], np.ones(count), background]
    )
    model = "y = a*exp(-((u - u0)^2 + (v - v0)^2)/(2*s^2)) + c"
    bounds = [0, 0, 0, 0.2, -INF], [INF, 6, 6, 6, INF]
    return Case(model, {"u": u, "v": v}, y, "a u0 v0 s c", compute_curve, starts, bounds, truth)


def create_elimination_case(count=1024):
    t = np.linspace(0, 12, 25)

    def compute_curve(xp, max_rate, half_saturation, y0):
        compute_rate = lambda y, _=None: -max_rate * y / (half_saturation + y)
        if xp is np:
            return odeint(compute_rate, y0, t)[:, 0]

        def step_rk4(y, _, h=t[1] / 2):
            k1 = compute_rate(y)
            k2 = compute_rate(y + h / 2 * k1)
            k3 = compute_rate(y + h / 2 * k2)
            return y + h / 6 * (k1 + 2 * k2 + 2 * k3 + compute_rate(y + h * k3)), y

        return jax.lax.scan(step_rk4, y0, length=2 * len(t) - 1)[1][::2]

    rng, truth = draw_parameters(count, (1.5, 3), (2, 6), (8, 12))
    y = np.array([compute_curve(np, *params) for params in truth]) + 0.1 * rng.standard_normal(
        (count, len(t))
    )
    starts = np.column_stack([1.5 * (y[:, 0] - y[:, 4]) / t[4], y[:, 0] / 2, y[:, 0]])
    model = "dy/dt = -top*y/(half + y); y(0) = y0"
    return Case(
        model, {"t": t}, y, "top half y0", compute_curve, starts, ([0, 0.01, 0], [INF] * 3), truth
    )


CASES = {
    "sarcoma": load_sarcoma_case,
    "lifetimes": create_lifetimes_case,
    "spots": create_spots_case,
    "ode": create_elimination_case,
}


def fit_with_gajax(case, device=None):
    data = case.inputs | {"y": case.y}
    fits = gajax.fit_each(case.model, data, bounds=case.bounds, device=device)
    return np.column_stack([fits.params[name] for name in case.names.split()])


def fit_with_scipy(case, indices):
    estimates = case.starts[indices].copy()
    for values, y in zip(estimates, case.y[indices], strict=True):
        compute_residuals = lambda _, *params, y=y: case.compute_residuals(np, params, y)
        try:
            values[:] = curve_fit(
                compute_residuals, None, np.zeros_like(y), values, bounds=case.peer_bounds
            )[0]
        except RuntimeError:  # It ran out of evaluations.
            values[:] = np.nan
    return estimates


def create_optimistix_fitter(case, is_tuned):
    """Return a batched optimistix fit. It has no bounds, so it fits logarithms and logits.

    Under vmap the slowest fit sets the time, so its defaults, QR and 256 steps, are slow.
    """
    import lineax
    import optimistix

    solver_options = {"linear_solver": lineax.Normal(lineax.Cholesky())} if is_tuned else {}
    solver, max_steps = (
        optimistix.LevenbergMarquardt(1e-4, 1e-6, **solver_options),
        24 if is_tuned else 256,
    )
    bounds = list(zip(*case.peer_bounds, strict=True))

    def to_bounded(unconstrained):
        return jnp.stack(
            [
                x
                if lower_bound == -INF
                else lower_bound + jnp.exp(x)
                if upper_bound == INF
                else lower_bound + (upper_bound - lower_bound) * expit(x)
                for x, (lower_bound, upper_bound) in zip(unconstrained, bounds, strict=True)
            ]
        )

    def to_unconstrained(values):
        def transform_value(x, low, high):
            if high == INF:
                return x if low == -INF else jnp.log(jnp.maximum(x - low, 1e-3))
            return logit(jnp.clip((x - low) / (high - low), 1e-3, 1 - 1e-3))

        return jnp.stack(
            [transform_value(x, *limits) for x, limits in zip(values, bounds, strict=True)]
        )

    def fit_dataset(start, y):
        compute_residuals = lambda unconstrained, y: case.compute_residuals(
            jnp, to_bounded(unconstrained), y
        )
        options = {"max_steps": max_steps, "throw": False}
        return to_bounded(
            optimistix.least_squares(
                compute_residuals, solver, to_unconstrained(start), y, **options
            ).value
        )

    program = jax.jit(jax.vmap(fit_dataset))
    return lambda starts, indices: np.asarray(program(starts[indices], case.y[indices]))


def compare_solvers(name, clock):
    def time_job(job, repeats):
        times = []
        for _ in range(repeats):
            start_time, estimates = clock(), job()
            times.append(clock() - start_time)
        return estimates, times[0], min(times[1:] or times)

    case = CASES[name]()
    all_indices = np.arange(len(case.y))
    quarter_indices, sample_indices = all_indices[::4], all_indices[:: len(all_indices) // 100]
    fit_tuned, fit_default = (
        create_optimistix_fitter(case, True),
        create_optimistix_fitter(case, False),
    )
    results = {
        "gajax": (all_indices, *time_job(lambda: fit_with_gajax(case), 4)),
        "curve_fit": (sample_indices, *time_job(lambda: fit_with_scipy(case, sample_indices), 1)),
        "optimistix": (
            quarter_indices,
            *time_job(lambda: fit_default(case.starts, quarter_indices), 2),
        ),
        "optimistix, tuned": (
            all_indices,
            *time_job(lambda: fit_tuned(case.starts, all_indices), 3),
        ),
    }
    compute_losses = jax.jit(
        jax.vmap(lambda values, y: jnp.sum(case.compute_residuals(jnp, values, y) ** 2))
    )
    losses = np.full((len(results), len(all_indices)), np.inf)
    for solver_losses, (indices, estimates, *_) in zip(losses, results.values(), strict=True):
        solver_losses[indices] = compute_losses(estimates, case.y[indices])
    min_losses = case.min_losses
    if min_losses is None:  # Use the lowest loss of any solver, or of a local solve from the truth.
        min_losses = np.fmin.reduce(
            [compute_losses(fit_tuned(case.truth, all_indices), case.y), *losses]
        )
    for solver_losses, (solver_name, (indices, _, cold_seconds, warm_seconds)) in zip(
        losses, results.items(), strict=True
    ):
        rate, gajax_rate = len(indices) / warm_seconds, len(all_indices) / results["gajax"][-1]
        success_rate = np.mean((solver_losses <= 1.01 * min_losses)[indices])
        first_call_cell = "" if solver_name == "curve_fit" else f"{cold_seconds:.1f}"
        yield (
            name,
            solver_name,
            len(indices),
            f"{rate:,.0f}",
            f"{gajax_rate / rate:.3g}",
            f"{success_rate:.2%}",
            first_call_cell,
        )


def measure_device_rows(dataset_count):
    """Yield fits per second: gajax on JAX's default device and on the host, and the tuned peer."""
    cases = {
        "spots": create_spots_case(dataset_count),
        "lifetimes": create_lifetimes_case(dataset_count // 4),
    }
    jobs_by_case = [
        {
            "device": partial(fit_with_gajax, case, jax.default_backend()),
            "host": partial(fit_with_gajax, case, "cpu"),
            "peer": partial(create_optimistix_fitter(case, True), case.starts, slice(None)),
        }
        for case in cases.values()
    ]
    with ThreadPoolExecutor(6) as threads:  # Compilation dominates the first call.
        list(
            threads.map(lambda job: job(), [job for jobs in jobs_by_case for job in jobs.values()])
        )
    for (name, case), jobs in zip(cases.items(), jobs_by_case, strict=True):
        times = measure_min_seconds(jobs, 1, is_compiled=True).values()
        yield name, f"{len(case.y):,}", *(f"{len(case.y) / time:,.0f}" for time in times)


def simulate_decays(count):
    """Return `count` decay curves, generated in chunks to limit memory. A million take 256 MB."""
    t, y = np.linspace(0, 4, 32), np.empty((count, 32))
    rng, truth = draw_parameters(count, (1, 5), (0.7, 3), (-1, 1))
    for offset in range(0, count, 10_000):
        a, r, c = truth[offset : offset + 10_000].T[..., None]
        noise = 0.05 * rng.standard_normal((len(a), len(t)))
        y[offset : offset + 10_000] = a * np.exp(-r * t) + c + noise
    return "y = a*exp(-r*t) + c", {"t": t, "y": y}, truth


def measure_scaling_rows(counts, clock):
    model, data, _ = simulate_decays(max(counts))
    gajax.fit_each(model, data | {"y": data["y"][:100]})
    rows = []
    for dataset_count in counts:
        start_time = clock()
        fits = gajax.fit_each(model, data | {"y": data["y"][:dataset_count]})
        elapsed_seconds, peak_bytes = (
            clock() - start_time,
            1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        )
        extra_megabytes = f"{(peak_bytes - data['y'].nbytes) / 1e6:.0f}"
        rows.append(
            (
                f"{dataset_count:,}",
                f"{elapsed_seconds:.2f}",
                f"{elapsed_seconds / dataset_count * 1e6:.1f}",
                extra_megabytes,
                f"{fits.ok.mean():.2%}",
            )
        )
    return rows


def measure_agreement_rows(count):
    model, data, truth = simulate_decays(count)
    fits = gajax.fit_each(model, data)
    single_fits = [gajax.fit(model, data | {"y": y}, loss="mse", seeds=1) for y in data["y"]]
    classical = [fit.uncertainty("classical").stderr for fit in single_fits]
    for name, true_values in zip("arc", truth.T, strict=True):
        values, errors = (
            np.array([getattr(x, kind)[name] for x in single_fits]) for kind in ("params", "stderr")
        )
        classical_errors, (lower, upper) = (
            np.array([stderr[name] for stderr in classical]),
            fits.intervals()[name],
        )
        is_same = np.isclose(fits.stderr[name], errors, rtol=0.01)
        yield (
            name,
            f"{np.max(np.abs(fits.params[name] - values) / errors):.1e}",
            f"{is_same.mean():.1%}",
            f"{np.mean(is_same | np.isclose(fits.stderr[name], classical_errors, rtol=0.01)):.1%}",
            f"{np.mean((lower < true_values) & (true_values < upper)):.1%}",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["race", "scale", "agreement", "devices"])
    parser.add_argument("--only", action="append", choices=CASES)
    parser.add_argument("--records", type=int, help="for all but the race")
    parser.add_argument("--cpu-time", action="store_true", help="instead of the wall clock")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    warnings.simplefilter("ignore")
    if options.what == "race":
        jax.config.update("jax_enable_x64", True)
        print_environment("scipy", "optimistix")
        header = "problem", "side", "records", "fits/s", "gajax's lead", "optima", "first call, s"
        print_table(
            header, (row for name in options.only or CASES for row in compare_solvers(name, clock))
        )
    elif options.what == "devices":
        jax.config.update("jax_enable_x64", True)
        print_environment("optimistix")
        header = "problem", "records", "gajax", "on the CPU", "optimistix, tuned"
        print_table(header, measure_device_rows(options.records or 2**17))
    elif options.what == "scale":
        max_count = options.records or 10**6
        with create_isolated_executor() as executor:
            rows = executor.submit(
                measure_scaling_rows, [max_count // 100, max_count // 10, max_count], clock
            ).result()
        print_table(("records", "s", "µs each", "peak MB beyond the data", "ok"), rows)
    else:
        header = "", "largest gap, in errors", "errors within 1%", "or of the classical", "coverage"
        print_table(header, measure_agreement_rows(options.records or 1000))


if __name__ == "__main__":
    main()
