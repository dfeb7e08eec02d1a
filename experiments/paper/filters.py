"""Example 4.1: the linear and the nonlinear filter, and an ablation of the GA's modifications."""

from dataclasses import replace

import numpy as np
from scipy import stats

import gajax
from experiments import systems
from experiments.paper.common import (
    GENE,
    VARIANTS,
    compute_loss_curves,
    create_panels,
    draw_band,
    draw_reference_line,
    quantize_values,
    run_ga,
    summarize_comparison,
)

TRUTH = np.array(list(systems.FILTER_TRUTH.values()))
SUCCESS_RATIO = 1.1  # A run succeeds if its error is at most this multiple of the reference error.
PARAMETER_TOLERANCE = 0.05


def compute_reference_error(step, data):
    """Return the error (2.3) at the quantized true values."""
    return float(
        np.mean((systems.run_filter(step, quantize_values(TRUTH), data["u"]) - data["y"]) ** 2)
    )


def is_recovered(run):
    return all(
        abs(run.params[name] - true_value) <= PARAMETER_TOLERANCE
        for name, true_value in systems.FILTER_TRUTH.items()
    )


def summarize_errors(errors, reference):
    return {
        "median": float(np.median(errors)),
        "near": int(np.sum(errors <= SUCCESS_RATIO * reference)),
    }


def run_on_datasets(model, datasets, method, generations, **options):
    """Return one run for each data set: seed i is run on `datasets[i]`."""
    return [
        run_ga(model, data, method, generations, range(draw, draw + 1), **options)[0]
        for draw, data in enumerate(datasets)
    ]


def run_linear_study(settings):
    """Reproduce Fig. 1 in both precisions and (3.25), then repeat with new data for each seed."""
    generations = settings.generations
    datasets = [
        systems.simulate_filter_data(systems.step_linear_filter, draw)
        for draw in range(settings.seeds)
    ]
    references = np.array(
        [compute_reference_error(systems.step_linear_filter, data) for data in datasets]
    )
    results = {"reference": references[0]}
    figure, axes_row = create_panels("(4.1) in float32", "(4.1) in float64")
    for axes, precision in zip(axes_row, ("float32", "float64"), strict=True):
        errors = {}
        for name, method in VARIANTS.items():
            method = replace(method, precision=precision)
            runs = run_ga(systems.LINEAR, datasets[0], method, generations, settings.seeds)
            errors[name] = compute_loss_curves(runs, generations)
            draw_band(axes, np.arange(1, generations + 1), errors[name], name)
        results[precision] = {
            name: summarize_errors(e[:, -1], references[0]) for name, e in errors.items()
        }
        results[precision]["first 64 seeds"] = {
            name: summarize_errors(errors[name][:64, -1], references[0]) for name in ("GA2", "GA1")
        }
        results[precision]["(3.25)"] = compare_mean_errors(errors["GA2"], errors["GA1"])
        draw_reference_line(axes, references[0], "quantised truth")
        axes.set(xscale="log", yscale="log", ylim=(1e-2, 1e4), xlabel="generation")
    axes_row[0].set_ylabel("least error: median and quartiles")
    axes_row[0].legend(fontsize="small", loc="upper right")

    results["a draw for each seed"] = {}
    for name in ("GA2", "GA1"):
        runs = run_on_datasets(systems.LINEAR, datasets, VARIANTS[name], generations)
        results["a draw for each seed"][name] = summarize_errors(
            np.array([r.loss for r in runs]), references
        )
    return results, figure


def compare_mean_errors(with_extinction, without_extinction):
    """Check (3.25), which states that GA2's expected error is never above GA1's."""
    means = with_extinction.mean(axis=0), without_extinction.mean(axis=0)
    violating_generations = np.flatnonzero(means[0] > means[1]) + 1
    return {
        "last means": [float(mean[-1]) for mean in means],
        "generations in which GA2's mean is higher": violating_generations.size,
        "the last of them": int(violating_generations.max(initial=0)),
        "seeds in which GA2 ends lower": int(
            np.sum(with_extinction[:, -1] < without_extinction[:, -1])
        ),
    }


def run_nonlinear_study(settings):
    """Reproduce Fig. 2 with new data for each seed, as the pole makes data sets differ widely."""
    generations = settings.generations
    datasets = [
        systems.simulate_filter_data(systems.step_nonlinear_filter, draw)
        for draw in range(settings.seeds)
    ]
    results = {
        "median peak of |y|": float(np.median([np.abs(data["y"]).max() for data in datasets])),
        "median reference": float(
            np.median(
                [compute_reference_error(systems.step_nonlinear_filter, data) for data in datasets]
            )
        ),
    }
    cases = {
        "squared error, float32": ("float32", {}),
        "squared error, float64": ("float64", {}),
        "log(1 + r²), float64": ("float64", {"loss": "cauchy", "loss_scale": 1.0}),
    }
    figure, axes_row = create_panels(*(f"(4.2): {title}" for title in cases), share_y=False)
    axes_row[1].sharey(axes_row[0])
    for axes, (title, (precision, options)) in zip(axes_row, cases.items(), strict=True):
        results[title], final_errors = {}, {}
        # Output magnitudes span many decades, so divide by each data set's mean square.
        error_scales = np.array([1.0 if options else np.mean(data["y"] ** 2) for data in datasets])
        for name, method in VARIANTS.items():
            method = replace(method, precision=precision)
            runs = run_on_datasets(systems.NONLINEAR, datasets, method, generations, **options)
            errors = compute_loss_curves(runs, generations) / error_scales[:, None]
            draw_band(axes, np.arange(1, generations + 1), errors, name)
            recovered_count = sum(map(is_recovered, runs))
            final_errors[name] = errors[:, -1]
            results[title][name] = {
                "median": np.median(final_errors[name]),
                "recovered": recovered_count,
            }
        lower_count, higher_count = (
            int(sum(final_errors["GA2"] < final_errors["GA1"])),
            int(sum(final_errors["GA2"] > final_errors["GA1"])),
        )
        p_value = (
            stats.binomtest(lower_count, lower_count + higher_count).pvalue
            if lower_count + higher_count
            else 1.0
        )
        results[title]["GA2 against GA1"] = {
            "lower": lower_count,
            "higher": higher_count,
            "p": p_value,
        }
        label = "least loss" if options else "least error / mean of y²"
        axes.set(xscale="log", yscale="log", xlabel="generation", ylabel=label)
    axes_row[0].legend(fontsize="small")
    return results, figure


def compare_on_linear_filter(methods, settings, **options):
    data = systems.simulate_filter_data(systems.step_linear_filter, 0)
    return gajax.compare(
        systems.LINEAR,
        data,
        bounds=GENE,
        initial="rest",
        methods=methods,
        evaluations=settings.evaluations,
        success=SUCCESS_RATIO * compute_reference_error(systems.step_linear_filter, data),
        seeds=settings.seeds,
        **options,
    )


def run_ablation_study(settings):
    """Disable each of the GA's three modifications separately, on (4.1)."""
    methods = {
        "GA2": gajax.GA(),
        "no extinction (GA1)": gajax.GA(extinction_after=None),
        "no re-encoding": gajax.GA(reencode_zeros=False),
        "roulette for ranks": gajax.GA(
            selection="roulette", extinction_after=15, reencode_zeros=True
        ),
        "none of the three": gajax.GA(selection="roulette"),
    }
    comparison = compare_on_linear_filter(methods, settings)
    figure, (axes,) = create_panels("(4.1) without each modification")
    comparison.plot(axes).set_ylim(1e-2, 1e4)
    tests = {name: comparison.tests["GA2", name]._asdict() for name in list(methods)[1:]}
    return summarize_comparison(comparison) | {"GA2 against": tests}, figure


def run_rates_study(settings):
    """Sweep P_m, L_e and ζ, whose values the paper does not specify."""
    sweep = {"mutation": settings.mutation, "extinction_after": settings.extinction_after}
    comparison = compare_on_linear_filter(gajax.GA(), settings, sweep=sweep)
    success_rates = (
        comparison.to_frame()["success_rate"].to_numpy().reshape(len(settings.mutation), -1)
    )
    figure, (axes,) = create_panels("(4.1): share of seeds near the quantised truth's error")
    axes.imshow(success_rates, cmap="Blues", vmin=0, vmax=1.6, aspect="auto")
    for (i, j), success_rate in np.ndenumerate(success_rates):
        axes.text(j, i, f"{success_rate:.0%}", ha="center", va="center")
    axes.set_xticks(range(success_rates.shape[1]), settings.extinction_after)
    axes.set_yticks(range(success_rates.shape[0]), settings.mutation)
    axes.set(xlabel="generations before an extinction, Le", ylabel="mutation probability, Pm")

    targets = [ratio * systems.NOISE_VARIANCE for ratio in settings.target_over_noise]
    target_results = compare_on_linear_filter(
        gajax.GA(), settings, sweep={"target": targets}
    ).method_results.values()
    by_target = {
        f"ζ = {ratio} noise variances": {
            "reached": int(np.sum(method_result.losses < target)),
            "median evaluations": method_result.evaluations,
        }
        for ratio, target, method_result in zip(
            settings.target_over_noise, targets, target_results, strict=True
        )
    }
    return {"success rates": success_rates.tolist(), **by_target}, figure
