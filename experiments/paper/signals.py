"""Example 4.3: two frequency-modulated signals."""

import numpy as np

import gajax
from experiments import systems
from experiments.paper.common import create_panels, run_ga

GENE = gajax.FixedPoint(9, 3, signed=False)
MATCH_THRESHOLD = 1.5  # In units of the noise variance.
PAPER_CASCADE_ESTIMATE = [33, 20, 447.63, 74.38, 97.5]
PAPER_PARALLEL_ESTIMATE = [48, 51.75, 47.75, 2.75, 31.75, 43.75]


def run_cascade_study(settings):
    """Reproduce Fig. 5. Only the initial phase rate is identifiable from the short signal."""
    truth = systems.FM_CASCADE_TRUTH
    results, figure, estimates = fit_signal(
        settings,
        "(4.5)",
        systems.FM_CASCADE,
        systems.compute_fm_cascade,
        truth,
        PAPER_CASCADE_ESTIMATE,
    )

    def compute_phase_rate(w11, i11, w12, i12, w13):
        return w11 + i11 * (w12 + i12 * w13)

    results["first rate"] = {
        "truth": compute_phase_rate(*truth.values()),
        "paper": round(compute_phase_rate(*PAPER_CASCADE_ESTIMATE)),
        "quartiles": np.quantile(compute_phase_rate(*estimates.T), (0.25, 0.75))
        .round()
        .astype(int)
        .tolist(),
    }
    return results, figure


def run_parallel_study(settings):
    """Reproduce Fig. 6."""
    truth = systems.FM_PARALLEL_TRUTH
    model, signal = systems.FM_PARALLEL, systems.compute_fm_parallel
    return fit_signal(settings, "(4.6)", model, signal, truth, PAPER_PARALLEL_ESTIMATE)[:2]


def fit_signal(settings, title, model, signal, truth, paper_estimate):
    data = systems.simulate_fm_data(signal, 0)
    method = gajax.GA(target=settings.target_over_noise * systems.NOISE_VARIANCE)
    runs = run_ga(model, data, method, settings.generations, settings.seeds, GENE)
    runs.sort(key=lambda run: run.loss)
    errors = np.array([run.loss for run in runs]) / systems.NOISE_VARIANCE
    estimates = np.array([[run.params[name] for name in truth] for run in runs])
    median_estimate = estimates[len(runs) // 2]

    def compute_relative_error(values):
        return np.mean((signal(list(values), data["t"]) - data["y"]) ** 2) / systems.NOISE_VARIANCE

    quartiles = np.quantile(estimates, (0.25, 0.75), axis=0, method="nearest").T.tolist()
    results = {
        "matched": int(np.sum(errors <= MATCH_THRESHOLD)),
        "median generations": float(np.median([run.steps for run in runs])),
        "error in noise variances": {
            "truth": compute_relative_error(truth.values()),
            "paper": compute_relative_error(paper_estimate),
            "median seed": errors[len(runs) // 2],
        },
        "estimates": {
            name: {
                "truth": true_value,
                "paper": paper_value,
                "median seed": estimate,
                "quartiles": quartile_pair,
            }
            for (name, true_value), paper_value, estimate, quartile_pair in zip(
                truth.items(), paper_estimate, median_estimate, quartiles, strict=True
            )
        },
    }
    figure, (axes,) = create_panels(f"{title}: the seed with the median error")
    figure.set_size_inches(7.4, 2.8)
    time_ms = 1e3 * data["t"]
    axes.plot(time_ms, data["y"], ".", color="0.7", markersize=2, label="measured")
    axes.plot(time_ms, signal(list(truth.values()), data["t"]), label="true")
    axes.plot(time_ms, signal(median_estimate, data["t"]), "--", label="estimated")
    axes.set(xlabel="time in ms", ylabel="y")
    figure.legend(loc="outside right", fontsize="small")
    return results, figure, estimates
