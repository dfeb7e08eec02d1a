"""How often a search finds the global optimum: python -m experiments.benchmarks.success"""

import warnings

import numpy as np

import gajax
from experiments import nist, systems
from experiments.benchmarks import problems
from experiments.benchmarks.timing import SHARED_DATA, print_table


def measure_nist_rows():
    for label, x_unit, y_unit in [
        ("", 1, 1),
        (", x times 1e3", 1e3, 1),
        (", x times 1e-3", 1e-3, 1),
        (", y times 1e3", 1, 1e3),
        (", y times 1e-3", 1, 1e-3),
    ]:
        success_flags = []
        for name in [n for n in nist.EQUATIONS if not (label and n in nist.FIXED_UNITS)]:
            problem = nist.load_problem(SHARED_DATA / "nist", name)
            data = {k: v * (y_unit if k == "y" else x_unit) for k, v in problem.data.items()}
            runs = gajax.fit(problem.equation, data).runs
            success_flags.append([problem.is_solved(run.loss, y_unit) for run in runs])
        yield f"NIST, no bounds{label}", np.array(success_flags)


def measure_fm_successes(truth, seeds):
    data = {
        "x": problems.FM_X,
        "y": problems.compute_fm_output(truth, problems.FM_X, None, slice(None), np),
    }
    method = gajax.Hybrid(evaluations=150_000)
    fit = gajax.fit(problems.FM, data, bounds=problems.FM_BOX, method=method, seeds=seeds)
    return [run.loss * 101 < 1e-3 for run in fit.runs]


def measure_cauchy_successes(draw):
    data = systems.simulate_filter_data(systems.step_nonlinear_filter, draw)
    options = {"bounds": (-32, 32), "loss": "cauchy", "loss_scale": 1, "initial": "rest"}
    runs = gajax.fit(systems.NONLINEAR, data, **options).runs
    truth = systems.FILTER_TRUTH
    return [all(abs(run.params[name] - truth[name]) < 0.05 for name in truth) for run in runs]


def measure_hybrid_rows():
    yield from measure_nist_rows()
    yield "FM, 150,000 evaluations", np.array([measure_fm_successes(problems.FM_TRUTH, 25)])
    targets = np.random.default_rng(0).uniform(*problems.FM_BOX, (20, 6))
    yield "FM, 20 random targets", np.array([measure_fm_successes(truth, 10) for truth in targets])
    yield (
        "(4.2), Cauchy loss, 10 draws",
        np.array([measure_cauchy_successes(draw) for draw in range(10)]),
    )


def measure_encoding_rows():
    """Count the seeds of `GA()` that end within 10% of the optimal loss, for each encoding."""
    for problem in (
        problems.create_linear_filter(),
        problems.create_gas_furnace(SHARED_DATA),
        problems.create_hammerstein_problem(),
    ):
        names = gajax.fit(problem.equation, problem.data, **problem.options).params
        counts = []
        for encoding in ("gray", "unsigned"):
            named_limits = zip(names, problem.box, strict=True)
            bounds = {
                name: gajax.Param(*limits, encoding=encoding) for name, limits in named_limits
            }
            options = problem.options | {"bounds": bounds, "method": gajax.GA(), "seeds": 64}
            fit = gajax.fit(problem.equation, problem.data, **options)
            counts.append(f"{sum(r.loss < 1.1 * problem.target_loss for r in fit.runs)} of 64")
        yield problem.name, *counts


def main():
    warnings.simplefilter("ignore", gajax.FitWarning)
    rows = [
        [name, f"{runs.any(axis=1).sum()} of {len(runs)}", f"{runs.sum()} of {runs.size}"]
        for name, runs in measure_hybrid_rows()
    ]
    print_table(["Hybrid", "fits right", "single seeds right"], rows)
    print_table(["GA", "Gray genes", "plain binary"], list(measure_encoding_rows()))


if __name__ == "__main__":
    main()
