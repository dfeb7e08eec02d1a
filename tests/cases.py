"""Small models, bounds and data sets shared by the tests."""

import gajax
from gajax.pipeline.calibration import Calibration
from gajax.pipeline.context import read_problem
from gajax.search import Budget

ARX = "y[k] = a*y[k-1] + b*u[k-1]"
B = {"a": (-1, 1), "b": (0, 2)}
EXACT_DATA = {
    "u": [2, 0, -1, 1, 0, 2, -2, 0],
    "y": [0, 3, 1.5, -0.75, 1.125, 0.5625, 3.28125, -1.359375],
}
NOISY = EXACT_DATA | {"y": [0, 3.5, 1, -0.25, 0.625, 1.0625, 2.78125, -0.859375]}
LINE_DATA = {"x": [1, 2, 3, 4], "y": [3, 6, 9, 12]}
TRUTH = {"a": 0.5, "b": 1.5}
METHODS = {"GA": gajax.GA(generations=150), "Hybrid": gajax.Hybrid()}


def simulate_arx(a, b, u, start=0.0):
    y = [start]
    for previous_input in u[:-1]:
        y.append(a * y[-1] + b * previous_input)
    return y


def summarize_runs(runs):
    return [(run.index, run.params, run.loss, run.evaluations) for run in runs]


def build_problem(setup, data):
    return Calibration(Budget()).resolve_options(read_problem(setup, data))
