"""Problems from many fields, under default settings: python -m experiments.benchmarks.fields

Each draw has new true values, within 15% of typical ones, new times and new noise. The data come
from NumPy and SciPy, not from gajax. A fit is correct if its curve is as close to the data as the
true one, and the true values are within five finite standard errors of its solution or of an
alternative solution that it lists.
"""

import argparse
import re
import time
import warnings
from collections import Counter

import numpy as np
from scipy import integrate, special

import gajax
from experiments.benchmarks.field_problems import SETS

FUNCTIONS = vars(np) | {"erf": special.erf, "erfc": special.erfc, "sigmoid": special.expit}
FUNCTIONS |= {"max": np.maximum, "min": np.minimum, "abs": np.abs}
OUTCOMES = ("right", "wrong, with a warning", "wrong, with none")


def simulate_equations(text, variables):
    """Return y for the equations in `text`, by `eval` and `odeint`, with zero-order hold."""
    lines = [line.split("=", 1) for line in text.replace("^", "**").split(";")]
    lines = {left.strip(): compile(right.strip(), "", "eval") for left, right in lines}
    states = [left[:-1] for left in lines if left.endswith("'")]

    def evaluate_definitions(variables):
        for left in filter(str.isidentifier, lines):
            variables = variables | {left: eval(lines[left], FUNCTIONS, variables)}
        return variables

    def compute_rates(state, t, row):
        row_variables = {name: x[row] if np.ndim(x) else x for name, x in variables.items()}
        row_variables = evaluate_definitions(
            row_variables | dict(zip(states, state, strict=True)) | {"t": times[0] + t}
        )
        return [eval(lines[f"{name}'"], FUNCTIONS, row_variables) for name in states]

    if states:
        times, trajectory = (
            variables["t"],
            [[eval(lines[f"{x}(0)"], FUNCTIONS, variables) for x in states]],
        )
        for row in range(len(times) - 1):
            interval = times[row : row + 2] - times[0]
            trajectory.append(
                integrate.odeint(
                    compute_rates, trajectory[-1], interval, (row,), rtol=1e-9, atol=1e-14
                )[-1]
            )
        variables = variables | dict(zip(states, np.transpose(trajectory), strict=True))
    with np.errstate(divide="ignore", over="ignore"):
        return evaluate_definitions(variables)["y"]


def draw_data(problem, seed):
    """Return data, its noise and the true values. A pair in `problem.truth` is a range."""
    rng = np.random.default_rng([seed, len(problem.equation)])
    truth = {
        name: rng.uniform(*typical_value)
        if np.ndim(typical_value)
        else typical_value * rng.uniform(0.85, 1.15)
        for name, typical_value in problem.truth.items()
    }
    inputs = problem.inputs(rng)
    noise_free_output = simulate_equations(problem.source or problem.equation, inputs | truth)
    noise = rng.normal(0, problem.noise * noise_free_output.std(), noise_free_output.size)
    return inputs | {"y": noise_free_output + noise}, noise, truth


def is_correct(fit, data, noise, truth):
    """Return whether `fit` recovers `truth`. Periodic phases and epochs are not compared."""
    names = [n for n in truth if n in fit.params and not re.match("phi|epoch", n)]
    solutions = [
        fit.params,
        *(fit.params | alternative.changes for alternative in fit.alternatives),
    ]
    max_relative_error = max(fit.stderr[name] / abs(fit.params[name]) for name in names)

    def covers_truth(solution):
        # An alternative has no standard errors, so use the largest relative one.
        errors = (
            fit.stderr
            if solution is fit.params
            else {n: max_relative_error * abs(truth[n]) for n in names}
        )
        return all(abs(solution[n] - truth[n]) <= 5 * errors[n] < np.inf for n in names)

    residuals = np.asarray(fit.simulate(data)["y"]) - data["y"]
    return residuals @ residuals <= 1.05 * noise @ noise and any(map(covers_truth, solutions))


def run_trial(problem, seed):
    """Fit one draw, and return its outcome and its warnings or error message."""
    data, noise, truth = draw_data(problem, seed)
    try:
        fit = gajax.fit(problem.equation, data)
    except ValueError as error:
        return OUTCOMES[1], [str(error)]
    is_success = is_correct(fit, data, noise, truth)
    return OUTCOMES[0 if is_success else 1 if fit.warnings else 2], fit.warnings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"problems, or the sets {', '.join(SETS)}")
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--first", type=int, default=0, help="the first draw")
    options = parser.parse_args()
    warnings.simplefilter("ignore", gajax.FitWarning)
    for title, problems in SETS.items():
        totals = Counter()
        for name, problem in problems.items():
            if options.names and not {name, title} & set(options.names):
                continue
            start_time, draws = (
                time.process_time(),
                range(options.first, options.first + options.draws),
            )
            outcomes, messages = zip(*(run_trial(problem, seed) for seed in draws), strict=True)
            totals.update(outcomes)
            counts = " ".join(f"{outcomes.count(outcome):2}" for outcome in OUTCOMES)
            first_message = next(
                (trial_messages[0] for trial_messages in messages if trial_messages), ""
            )
            seconds, warned_count = time.process_time() - start_time, sum(map(bool, messages))
            print(
                f"{name:20} {counts} {seconds:5.1f} s {warned_count:2} warned {first_message:.90}",
                flush=True,
            )
        if totals:
            print(f"{title}: " + "; ".join(f"{totals[outcome]} {outcome}" for outcome in OUTCOMES))


if __name__ == "__main__":
    main()
