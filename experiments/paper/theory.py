"""Section III: convergence, the quantization error bound, and scaling with the parameter count."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import gajax
from experiments import systems
from experiments.paper.common import (
    VARIANTS,
    compute_loss_curves,
    create_panels,
    draw_band,
    quantize_values,
    run_ga,
)

TRUTH = list(systems.FILTER_TRUTH.values())
# One step of any gene adds about 1e-4 to the error, and float32's rounding 1e-12.
ZERO_TOLERANCE = 1e-9
BITS = 13


def simulate_noise_free_data(params):
    u = systems.simulate_filter_data(systems.step_linear_filter, 0)["u"]
    return {"u": u, "y": systems.run_filter(systems.step_linear_filter, params, u)}


def run_convergence_study(settings):
    """Check Theorem 3.1: with no noise and representable true values, the error tends to zero."""
    data, generations = simulate_noise_free_data(quantize_values(TRUTH)), settings.generations
    figure, (axes,) = create_panels("(4.1) under ideal matching")
    results = {}
    for name, options in {"GA2": {}, "GA1": {"extinction_after": None}}.items():
        method = gajax.GA(target=ZERO_TOLERANCE, **options)
        runs = run_ga(systems.LINEAR, data, method, generations, settings.seeds)
        unconverged_fraction = np.mean(
            compute_loss_curves(runs, generations) >= ZERO_TOLERANCE, axis=0
        )
        axes.plot(np.arange(1, generations + 1), unconverged_fraction, label=name)
        reported_generations = sorted({min(1000, generations), generations})
        results[name] = {
            f"at zero after {g}": round((1 - unconverged_fraction[g - 1]) * len(runs))
            for g in reported_generations
        }
    results["seeds whose pool's least error ever rose"] = {
        name: count_error_increases(method, data, settings.seeds, settings.watched_generations)
        for name, method in VARIANTS.items()
    }
    axes.set(xscale="log", xlabel="generation", ylabel="share of seeds not yet at zero")
    axes.set_ylim(-0.03, 1.03)
    axes.legend(fontsize="small")
    return results, figure


def count_error_increases(method, data, seeds, generations):
    """Count the seeds whose pool's minimum error ever increases between generations.

    A run's history is a running minimum, so this evaluates each generation's pool again.
    """
    ga = gajax.ga
    plan = method.create_plan(ga.Genome([BITS] * len(TRUTH), "ones_complement"))
    u = np.concatenate([[0, 0], data["u"]])
    rows = jnp.asarray(np.stack([u[1:-1], u[:-2], data["y"]], axis=1), jnp.float32)

    def compute_errors(pool):
        params = ga.decode(pool, plan.genome) / 2**7

        def advance_row(carry, row):
            y1, y2, squared_error_sum = carry
            y = systems.step_linear_filter(params, y1, y2, None, row[0], row[1])
            return (y, y1, squared_error_sum + (y - row[2]) ** 2), None

        return jax.lax.scan(advance_row, (0 * params[0],) * 3, rows)[0][2] / len(rows)

    def compute_min_errors(key):
        def run_generation(state, _):
            state = ga.step(key, state, compute_errors, plan, method.create_rates())
            return state, ga.finite_or_inf(compute_errors(state.pool)).min()

        return jax.lax.scan(run_generation, ga.init(plan), length=generations)[1]

    min_errors = np.array(
        jax.lax.map(compute_min_errors, jax.random.split(jax.random.key(0), seeds))
    )
    return int(np.any(min_errors[:, 1:] > min_errors[:, :-1], axis=1).sum())


def run_quantization_study(settings):
    """Check (3.22): with no noise, the error at quantized true values bounds the final error."""
    data, results, error_bounds, errors = simulate_noise_free_data(TRUTH), {}, [], []
    for bits in settings.fraction_bits:
        error_bounds.append(
            np.mean((simulate_noise_free_data(quantize_values(TRUTH, bits))["y"] - data["y"]) ** 2)
        )
        gene, method = gajax.FixedPoint(6, bits), gajax.GA()
        runs = run_ga(systems.LINEAR, data, method, settings.generations, settings.seeds, gene)
        errors.append(np.array([run.loss for run in runs]))
        results[f"{bits} fraction bits"] = {
            "floor": error_bounds[-1],
            "median": np.median(errors[-1]),
            "at or below the floor": int(np.sum(errors[-1] <= error_bounds[-1] * (1 + 1e-9))),
        }
    figure, (axes,) = create_panels("(4.1) without noise")
    draw_band(axes, settings.fraction_bits, np.transpose(errors), "GA2: median and quartiles")
    axes.plot(settings.fraction_bits, error_bounds, "k:o", markersize=4, label="the floor (3.22)")
    axes.set(yscale="log", xlabel="fraction bits", ylabel="error", xticks=settings.fraction_bits)
    axes.legend(fontsize="small")
    return results, figure


def create_fir_problem(tap_count, seed):
    """Return an FIR model and its data, with the input, noise and weight range of (4.1)."""
    rng = np.random.default_rng([tap_count, seed])
    u, weights = rng.uniform(-2.5, 2.5, 200), rng.uniform(-2.5, 2.5, tap_count)
    y = np.convolve(u, weights)[: u.size] + rng.uniform(-systems.NOISE, systems.NOISE, u.size)
    model = "y[k] = w0*u[k]" + "".join(f" + w{i}*u[k-{i}]" for i in range(1, tap_count))
    return model, {"u": u, "y": y}


def run_scaling_study(settings):
    """Measure the generations G to reach ζ for each parameter count h, and the index (3.27)."""
    method = gajax.GA(target=settings.target_over_noise * systems.NOISE_VARIANCE)
    parameter_counts, results, generation_counts = np.array(settings.parameters), {}, []
    for parameter_count in settings.parameters:
        runs = [
            run_ga(
                *create_fir_problem(parameter_count, draw),
                method,
                settings.generations,
                range(draw, draw + 1),
            )[0]
            for draw in range(settings.seeds)
        ]
        generation_counts.append(
            [run.steps if run.loss < method.target else np.inf for run in runs]
        )
        median = np.median(generation_counts[-1])
        results[f"h = {parameter_count}"] = {
            "reached": int(np.isfinite(generation_counts[-1]).sum()),
            "median G": median,
            "index": parameter_count * BITS * np.log10(2)
            - np.log10(parameter_count * method.population * median),
        }
    medians = np.median(generation_counts, axis=1)
    is_finite = np.isfinite(medians)
    figure, (axes,) = create_panels("FIR filters: generations to reach ζ")
    draw_band(axes, parameter_counts, np.transpose(generation_counts), "GA2: median and quartiles")
    grid = np.linspace(parameter_counts[0], parameter_counts[-1])
    axes.plot(
        grid, medians[0] * grid / parameter_counts[0], "k:", label="linear, as the paper says"
    )
    laws = (
        {"exponential": (np.asarray, "k--"), "power": (np.log, "k-.")} if sum(is_finite) > 1 else {}
    )
    for name, (transform, line_style) in laws.items():
        x, y = transform(parameter_counts[is_finite]), np.log(medians[is_finite])
        regression = stats.linregress(x, y)
        max_residual = np.abs(regression.intercept + regression.slope * x - y).max()
        results[name] = {
            "slope": regression.slope,
            "R²": regression.rvalue**2,
            "worst factor": np.exp(max_residual),
        }
        fitted_values = np.exp(regression.intercept + regression.slope * transform(grid))
        axes.plot(grid, fitted_values, line_style, linewidth=0.8, label=f"best {name} law")
    axes.set(yscale="log", xlabel="parameters, h", ylabel="generations, G", xticks=parameter_counts)
    axes.legend(fontsize="small")
    return results, figure
