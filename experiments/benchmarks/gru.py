"""A small GRU on the Silverbox's full training data, trained by Adam on windows and by the GA.

python -m experiments.benchmarks.gru [--steps 6000] [--quick]

The reported step and learning rate are selected on the last tenth of the training data.
"""

import argparse
import time
import warnings
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import gajax
from experiments.benchmarks.timing import SHARED_DATA, print_environment, print_table
from experiments.studies import silverbox
from experiments.studies.scoring import compute_rmse

UNITS = 8
INPUT_SCALE, OUTPUT_SCALE = 0.05, 0.2  # In volts. Small signals keep the units out of saturation.


def initialize_modules(key):
    cell_key, head_key = jax.random.split(key)
    return eqx.nn.GRUCell(1, UNITS, key=cell_key), eqx.nn.Linear(UNITS, 1, key=head_key)


def step_gru(modules, state, row):
    cell, output_layer = modules
    state = cell(row["u"][None] / INPUT_SCALE, state)
    return state, OUTPUT_SCALE * output_layer(state)


def create_adam_method(steps, rates):
    def create_optimizer(rate):
        schedule = optax.cosine_decay_schedule(rate, steps, 0.003)
        # The loss is in volts squared, so its gradient is tiny.
        return optax.chain(optax.clip_by_global_norm(1e-3), optax.adam(schedule, eps=1e-12))

    settings = {"batch": 16, "window": 64, "validation": 0.1, "precision": "float32"}
    return gajax.Gradient(
        create_optimizer, rates, steps=steps, patience=steps, start=initialize_modules, **settings
    )


def format_test_errors(fit, data):
    """Return the test RMSEs in mV. The state starts at zero; the first 50 rows are not scored."""
    measured = data.numbers("V2")
    residuals = (
        fit.simulate(data, rows=rows).iloc[:, 0] - measured[rows] for rows in silverbox.TESTS
    )
    return " / ".join(f"{1e3 * compute_rmse(errors[50:]):.2f}" for errors in residuals)


def measure_rows(steps, rates):
    data = silverbox.load_data(SHARED_DATA)
    model = gajax.Model(step_gru, initialize_modules(jax.random.key(0)), state=jnp.zeros(UNITS))

    def measure_method(name, method, **options):
        start_time = time.process_time()
        fit = silverbox.fit_model(data, model, method=method, seeds=1, **options)
        seconds, evaluation_count = time.process_time() - start_time, fit.best.evaluations
        training_rmse = f"{1e3 * fit.loss**0.5:.2f}"
        return evaluation_count, [
            name,
            f"{evaluation_count:,}",
            training_rmse,
            format_test_errors(fit, data),
            f"{seconds:.0f}",
        ]

    evaluation_count, cells = measure_method("Adam", create_adam_method(steps, rates))
    yield cells
    # With so few evaluations, a small population reaches the lowest loss.
    ga_method = gajax.GA(population=32, parents=8, mutation=0.002)
    yield measure_method(
        "GA2", replace(ga_method, generations=max(evaluation_count // 28, 1)), bounds=(-2, 2)
    )[1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6000)
    parser.add_argument("--rates", type=float, nargs="+", default=[0.01, 0.03])
    parser.add_argument("--quick", dest="steps", action="store_const", const=2000)
    options = parser.parse_args()
    warnings.simplefilter("ignore", gajax.FitWarning)
    print_environment("equinox", "optax")
    header = "Method", "Evaluations", "Training, mV", "Tests", "CPU s"
    print_table(header, measure_rows(options.steps, options.rates))
