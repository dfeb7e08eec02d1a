"""Silverbox: a circuit that emulates a mass on a cubic spring.

The sample rate is low, so the spring term depends on the last two samples. The terms were selected
on the last fifth of the training data.
"""

import gajax
from experiments.studies.scoring import compute_free_run_rmse

MODEL = """
linear[k] = a1*y[k-1] + a2*y[k-2] + a3*y[k-3] + c
drive[k] = b0*u[k] + b1*u[k-1] + b2*u[k-2] + b3*u[k-3] + b4*u[k-4]
spring[k] = y[k-1]^2*(d + e*y[k-1] + f*y[k-2] + g*u[k-1]) + y[k-2]^2*(h*y[k-1] + i*y[k-2])
y[k] = linear[k] + drive[k] + spring[k]
"""
TRAINING = slice(40650, 105712)
TESTS = [slice(105712, 127400), slice(100, 40575), slice(100, 32100)]
PUBLISHED = "linear 6.96 / 14.4 / 6.58; best of any 0.301 / 0.26 / 0.259"


def load_data(data_directory):
    return gajax.read(data_directory / "silverbox" / "SNLS80mV.mat")


def fit_model(data, model=MODEL, **options):
    return gajax.fit(model, data, columns={"u": "V1", "y": "V2"}, rows=TRAINING, **options)


def format_score(fit, data):
    errors = (1e3 * compute_free_run_rmse(fit, data, "V2", 50, rows=rows) for rows in TESTS)
    return " / ".join(f"{error:.3f}" for error in errors) + " mV"
