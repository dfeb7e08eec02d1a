"""Wiener-Hammerstein: a third-order filter, a diode circuit, and another third-order filter.

The diode is modeled by two smoothed breakpoints; with one, the training RMSE was 1.1 mV.
"""

import gajax
from experiments.studies.scoring import compute_free_run_rmse

MODEL = """
x[k] = a1*x[k-1] + a2*x[k-2] + a3*x[k-3] + b0*u[k] + u[k-1] + b2*u[k-2] + b3*u[k-3]
v[k] = x[k] - g1*sqrt((x[k] - c1)^2 + s1^2) - g2*sqrt((x[k] - c2)^2 + s2^2)
y[k] = p1*y[k-1] + p2*y[k-2] + p3*y[k-3] + q0*v[k] + q1*v[k-1] + q2*v[k-2] + q3*v[k-3] + d
"""
PUBLISHED = "linear 43.4; PNLSS 0.42; best black box 0.241"


def load_data(data_directory):
    return gajax.read(data_directory / "wiener_hammerstein" / "WienerHammerBenchmark.csv")


def fit_model(data):
    columns = {"u": "uBenchMark", "y": "yBenchMark"}
    return gajax.fit(MODEL, data, columns=columns, rows=slice(5200, 105200))


def format_score(fit, data):
    rmse = compute_free_run_rmse(fit, data, "yBenchMark", 50, rows=slice(105200, 184000))
    return f"{1e3 * rmse:.3f} mV"
