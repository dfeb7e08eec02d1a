"""Hare and lynx pelt counts, 1900 to 1920, fitted with the Lotka-Volterra predator-prey model."""

import gajax

MODEL = """
dHare/dt = (a - b*Lynx)*Hare
dLynx/dt = (d*Hare - c)*Lynx
Hare(0) = Hare0
Lynx(0) = Lynx0
"""
PUBLISHED = "Howard's rates 0.55, 0.028, 0.84, 0.026"


def load_data(data_directory):
    return gajax.read(data_directory / "hare_lynx" / "hudson-bay-lynx-hare.csv")


def fit_model(data, **options):
    return gajax.fit(MODEL, data, columns={"t": "Year"}, bounds=(0, None), **options)


def format_score(fit, data):
    rates = ", ".join(f"{fit.params[name]:.4g}" for name in "abcd")
    return f"sum of squares {fit.loss * fit.description.scored:.2f} at {rates}"
