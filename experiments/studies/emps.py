"""EMPS: a motor drives a carriage against friction. The plant integrates, so errors accumulate.

The friction terms were selected on the last quarter of the training data. gtau is in the file.
"""

import gajax
from experiments.studies.scoring import compute_free_run_rmse

MODEL = """
friction[k] = Fc*tanh(v[k-1]/0.001) + Fv*v[k-1] + abs(v[k-1])*(Fd + Fq*v[k-1]) + offset
v[k] = v[k-1] + 0.001*(gtau*vir[k-1] - friction[k])/M
qm[k] = qm[k-1] + 0.001*v[k]
"""
PUBLISHED = "linear 5.53; best black box 2.64"


def load_data(data_directory):
    return [
        gajax.read(data_directory / "emps" / f"DATA_EMPS{suffix}.mat") for suffix in ("", "_PULSES")
    ]


def fit_model(data):
    return gajax.fit(MODEL, data[0], bounds=dict.fromkeys(["M", "Fv", "Fc"], (0, None)))


def format_score(fit, data):
    return f"{1e3 * compute_free_run_rmse(fit, data[1], 'qm', 20):.2f} mm"
