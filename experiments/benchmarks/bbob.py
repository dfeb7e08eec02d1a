"""`minimize` with its defaults on BBOB's 24 functions, beside CMA-ES with restarts.

python -m experiments.benchmarks.bbob [--dimensions 5 10] [--instance 71] [--quick]

The functions are COCO's own, so gajax gets no gradient. It was developed on instances 1 to 5.
"""

import argparse
import time
import warnings

import cma
import cocoex
import numpy as np

import gajax
from experiments.benchmarks.timing import print_environment, print_table

SUCCESS_TOLERANCE = 1e-8


def minimize_with_gajax(function, dimension):
    """Return the minimum found and the evaluations of all seeds. gajax is given no target value."""
    fit = gajax.minimize(
        lambda p: function(np.asarray(p["x"])), {"x": gajax.Param(-5, 5, shape=dimension)}
    )
    return fit.loss, sum(run.evaluations for run in fit.runs)


def minimize_with_cma(function, dimension, evaluations):
    """Return the minimum found by BIPOP with Hansen's BBOB settings. It stops at the target."""
    rng, min_loss = np.random.default_rng(0), [np.inf]

    def evaluate_population(candidates):
        losses = function(np.array(candidates))
        min_loss[0] = min(min_loss[0], losses.min())
        return losses.tolist()

    options = {
        "maxfevals": evaluations,
        "ftarget": function.best_value() + SUCCESS_TOLERANCE,
        "seed": 1,
    }
    options |= {"verbose": -9, "eval_final_mean": False}
    draw_start = lambda: rng.uniform(-4, 4, dimension)
    cma.fmin2(
        None, draw_start, 2, options, restarts=9, bipop=True, parallel_objective=evaluate_population
    )
    return min_loss[0]


def measure_rows(function_ids, dimension, instance):
    results = []
    for function_id in function_ids:
        function, start_time = (
            cocoex.BareProblem("bbob", function_id, dimension, instance),
            time.process_time(),
        )
        gajax_value, evaluation_count = minimize_with_gajax(function, dimension)
        seconds, optimum = time.process_time() - start_time, function.best_value()
        results.append(
            (
                gajax_value - optimum,
                minimize_with_cma(function, dimension, evaluation_count) - optimum,
                evaluation_count,
            )
        )
        yield (
            function_id,
            *(f"{excess:.0e}" for excess in results[-1][:2]),
            f"{evaluation_count:,}",
            f"{seconds:.1f}",
        )
    gajax_value, cma_value, evaluation_count = np.transpose(results)
    yield (
        "solved; median",
        sum(gajax_value < SUCCESS_TOLERANCE),
        sum(cma_value < SUCCESS_TOLERANCE),
        f"{np.median(evaluation_count):,.0f}",
        "",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dimensions", type=int, nargs="+", default=[5, 10])
    parser.add_argument("--instance", type=int, default=71)
    parser.add_argument("--quick", action="store_true", help="eight functions in 5 dimensions")
    options = parser.parse_args()
    warnings.simplefilter("ignore", gajax.FitWarning)
    print_environment("cma", "coco-experiment")
    for size in [5] if options.quick else options.dimensions:
        header = f"Function, {size}-D", "gajax's gap", "cma's gap", "Evaluations", "gajax, CPU s"
        print_table(
            header, measure_rows(range(1, 25, 3 if options.quick else 1), size, options.instance)
        )
