"""The TCLab's two thermally coupled heaters, each measured by a sensor with a first-order lag.

There is no official split, so the last 30% is held out.
"""

import gajax

MODEL = """
dH1/dt = gain1*Q1 - loss*(H1 - room) + coupling*(H2 - H1)
dH2/dt = gain2*Q2 - loss*(H2 - room) + coupling*(H1 - H2)
dT1/dt = (H1 - T1)/lag
dT2/dt = (H2 - T2)/lag
H1(0) = T1(0)
H2(0) = T2(0)
"""
PUBLISHED = "none"


def load_data(data_directory):
    return gajax.read(data_directory / "messy" / "tclab_two_heaters.txt")


def fit_model(data):
    columns = {name: index for index, name in enumerate(["t", "Q1", "Q2", "T1", "T2"])}
    return gajax.fit(MODEL, data, columns=columns, bounds=(0, None), holdout=0.3)


def format_score(fit, data):
    return f"{fit.holdout_loss**0.5:.2f} °C held out; {fit.loss**0.5:.2f} °C fitted"
