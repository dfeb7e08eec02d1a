"""Cascaded tanks: a pump fills the upper tank, part of whose overflow enters the lower tank.

Of the variants tried, this had the lowest error on the last quarter of the training data. The
upper tank's outflow proved linear, and the lower tank's sensor has an offset.
"""

import gajax
from experiments.studies.scoring import compute_free_run_rmse

MODEL = """
filled[k] = upper[k-1] + pump*(u[k-1] - dead_band) - drain*upper[k-1]
upper[k] = clip(filled[k], 0, 10)
inflow[k] = feed*upper[k-1] + spill*max(filled[k] - 10, 0)
lower[k] = clip(lower[k-1] + inflow[k] - outlet*sqrt(lower[k-1]) - leak*lower[k-1], 0, top)
y[k] = lower[k] + offset
upper[0] = upper0
lower[0] = lower0
"""
POSITIVE = ["pump", "drain", "feed", "spill", "outlet", "leak", "top", "upper0", "lower0"]
PUBLISHED = "linear 0.588; best black box 0.306; grey box 0.191"


def load_data(data_directory):
    return gajax.read(data_directory / "cascaded_tanks" / "dataBenchmark.csv")


def fit_model(data, **options):
    bounds = dict.fromkeys(POSITIVE, (0, None))
    return gajax.fit(MODEL, data, columns={"u": "uEst", "y": "yEst"}, bounds=bounds, **options)


def format_score(fit, data):
    return (
        f"{compute_free_run_rmse(fit, data, 'yVal', 50, columns={'u': 'uVal', 'y': 'yVal'}):.3f} V"
    )
