"""Helpers shared by the tests of saved runs and of the command line."""

import os
import sys

from cases import ARX, NOISY, B

import gajax

ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


def fit_arx(generations=None, **options):
    defaults = {
        "bounds": B,
        "seeds": 3,
        "method": generations and gajax.GA(generations=generations),
    }
    return gajax.fit(options.pop("model", ARX), options.pop("data", NOISY), **defaults | options)


def describe_fit(fit):
    """Return the runs, estimates and warnings of `fit` as text, without its timings."""
    runs = [vars(run) | {"history": [a.tolist() for a in run.history]} for run in fit.runs]
    return repr([runs, fit.params, fit.stderr, fit.holdout_loss, fit.warnings, fit.interrupted])
