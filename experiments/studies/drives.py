"""Coupled drives: two motors with friction move a pulley through an elastic belt.

The speed sensor is unsigned. The terms were selected on the last fifth of the training rows.
"""

import gajax
from experiments.studies.scoring import compute_rmse

MODEL = """
w[k] = p*w[k-1] + u[k-1] + c - f1*tanh(g1*w[k-1])
x[k] = a1*x[k-1] + a2*x[k-2] + b0*w[k] + b1*w[k-1] + b2*w[k-2] - f2*tanh(g2*x[k-1])
y[k] = q*y[k-1] + abs(x[k]) + d
"""
COLUMNS = [{"u": "u11", "y": "z11"}, {"u": "u12", "y": "z12"}]
PUBLISHED = "linear 0.224 / 0.384; best pair 0.115 / 0.074"


def load_data(data_directory):
    return gajax.read(data_directory / "coupled_drives" / "DATAUNIF.csv")


def fit_model(data):
    return gajax.fit(MODEL, data, columns=COLUMNS, rows=slice(400))


def format_score(fit, data):
    """Return the test RMSEs. The simulation continues from the training rows into the test rows."""
    residuals = (
        fit.simulate(data, columns=columns)["y"] - data.numbers(columns["y"]) for columns in COLUMNS
    )
    return " / ".join(f"{compute_rmse(errors[410:]):.3f}" for errors in residuals) + " ticks/s"
