"""What each part of the default method contributes: python -m experiments.benchmarks.ablation

Each variant disables one part by patching the package's internals. A single seed succeeds if it
ends within 0.1% of the lowest loss that any variant reaches on those data.
"""

import argparse
import warnings
from contextlib import ExitStack
from pkgutil import resolve_name
from unittest.mock import patch

import numpy as np

import gajax
from experiments.benchmarks.ablation_problems import PROBLEMS, draw_data
from experiments.benchmarks.timing import print_table

MULTISTART, HYBRID = "gajax.multistart", "gajax.methods.hybrid.search"
CONFIG = resolve_name(f"{MULTISTART}.config:SearchConfig")
PLAN_RESTARTS, GET_SAMPLER = CONFIG.plan_restarts, CONFIG.get_sampler
CREATE_SCHEDULES = resolve_name(f"{MULTISTART}.continuation:Continuation.create_schedules")


def plan_random_sampling(self, keys, iteration, generation_counts, *arguments):
    """Score as many candidates, all from the first generation's sequence."""
    return PLAN_RESTARTS(self, keys, iteration, np.asarray(generation_counts) / 16, *arguments)


def plan_untied(self, keys, iteration, generation_counts, is_independent, _, is_given):
    return PLAN_RESTARTS(self, keys, iteration, generation_counts, is_independent, False, is_given)


def plan_without_neighborhood(self, *arguments):
    restarts = PLAN_RESTARTS(self, *arguments)
    fractions = np.ones_like(restarts.interpolation_fractions)
    return restarts._replace(interpolation_fractions=fractions)


def remove_schedules(has_part):
    def create_schedules(self, horizon):
        schedules = CREATE_SCHEDULES(self, horizon)
        remaining_schedules = [
            schedule
            for schedule in schedules
            if not any(has_part(stage, horizon) for stage in schedule)
        ]
        return remaining_schedules or [schedules[0][-1:]]

    return {f"{MULTISTART}.continuation.Continuation.create_schedules": create_schedules}


VARIANTS = {
    "the default": {},
    "random sampling at equal cost": {
        f"{MULTISTART}.config.SearchConfig.plan_restarts": plan_random_sampling,
        f"{MULTISTART}.config.SearchConfig.get_sampler": lambda self, stage: GET_SAMPLER(
            self, stage
        )._replace(population=16 * self.population),
    },
    "eight generations": {f"{HYBRID}._GENERATION_COUNT": 8},
    "one search width": {f"{HYBRID}.SEARCH_WIDTHS": (1.0,)},
    "no restarts from the incumbent": {f"{HYBRID}._INDEPENDENT_STARTS": 8},
    "no sampling around the incumbent": {
        f"{MULTISTART}.config.SearchConfig.plan_restarts": plan_without_neighborhood
    },
    "no shared gene for experiments": {
        f"{MULTISTART}.config.SearchConfig.plan_restarts": plan_untied
    },
    "no growing windows": remove_schedules(lambda stage, horizon: stage.row_count < horizon),
    "no measured feedback": remove_schedules(lambda stage, _: stage.observer_gain),
    "no smoothed loss": remove_schedules(lambda stage, _: stage.smoothing),
    "no least-squares surrogate": remove_schedules(lambda stage, _: stage.surrogate is not None),
    "no periodogram": {f"{MULTISTART}.proposers._propose_frequencies": lambda *_: []},
    "no integer neighbors": {f"{MULTISTART}.proposers.propose_integer_neighbors": lambda *_: ()},
}


def run_variant(patches, problem, datasets):
    """Return float[runs, 2]: each seed's loss and evaluations."""
    options = problem.options if "~" in problem.equation else {"loss": "mse"} | problem.options
    with ExitStack() as stack:
        for target, replacement in patches.items():
            stack.enter_context(patch(target, replacement))
        fits = [gajax.fit(problem.equation, x, seed=n, **options) for n, x in enumerate(datasets)]
    return np.array([[(run.loss, run.evaluations) for run in fit.runs] for fit in fits])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", choices=PROBLEMS, default=PROBLEMS)
    parser.add_argument("--draws", type=int, default=3, help="data sets for each problem")
    parser.add_argument("--first", type=int, default=0, help="the first draw")
    options = parser.parse_args()
    warnings.simplefilter("ignore", gajax.FitWarning)
    results = []
    for problem in map(PROBLEMS.get, options.problems):
        datasets = [draw_data(problem, options.first + n) for n in range(options.draws)]
        results.append([run_variant(x, problem, datasets) for x in VARIANTS.values()])
    losses, evaluations = np.moveaxis(results, -1, 0)  # [problems, variants, draws, seeds]
    min_losses = losses.min(axis=(1, 3), keepdims=True)
    success_counts = (losses <= min_losses + 1e-3 * np.abs(min_losses)).sum(axis=(2, 3))
    mean_evaluations = evaluations.mean(axis=(2, 3))
    ratios = mean_evaluations / mean_evaluations[:, :1]

    def describe_variant(index):
        changes = [
            f"{name}: {variant_successes[index] - variant_successes[0]:+d}, {ratio[index]:.2g}x"
            for name, variant_successes, ratio in zip(
                options.problems, success_counts, ratios, strict=True
            )
            if abs(variant_successes[index] - variant_successes[0]) > 1
            or not 2 / 3 < ratio[index] < 1.5
        ]
        mean_ratio = np.exp(np.log(ratios[:, index]).mean())
        return success_counts[:, index].sum(), f"{mean_ratio:.2f}", "; ".join(changes)

    header = "variant", f"seeds right of {losses[:, 0].size}", "evaluations", "largest changes"
    print_table(header, [(name, *describe_variant(i)) for i, name in enumerate(VARIANTS)])
    print(
        "The default's seeds right:",
        dict(zip(options.problems, success_counts[:, 0].tolist(), strict=True)),
    )


if __name__ == "__main__":
    main()
