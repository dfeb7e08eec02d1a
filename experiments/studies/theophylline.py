"""Theophylline concentrations of twelve subjects after one dose, with three parameters each.

Swapping the absorption and elimination rates gives the same curve, so the model requires ka > ke.
"""

import numpy as np

import gajax

MODEL = """
ka = ke + faster
conc = Dose*ke*ka*(exp(-ke*Time) - exp(-ka*Time))/(Cl*faster)
"""
PUBLISHED = "population ln ke -2.45, ln ka 0.47, ln Cl -3.23"


def load_data(data_directory):
    return gajax.read(data_directory / "theophylline" / "Theoph.csv")


def fit_model(data):
    return gajax.fit(MODEL, data, by="Subject", bounds=gajax.Param(0, None, per_experiment=True))


def format_score(fit, data):
    ke, rate_difference, clearance = np.reshape(list(fit.params.values()), (3, -1))
    means = np.log([ke, ke + rate_difference, clearance]).mean(axis=1)
    return "mean ln ke {:.2f}, ln ka {:.2f}, ln Cl {:.2f}".format(*means)
