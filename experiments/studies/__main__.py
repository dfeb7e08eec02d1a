"""Run the studies, or those named: python -m experiments.studies [tanks ...]"""

import sys
import time
import warnings
from importlib import import_module

import gajax
from experiments.benchmarks.timing import SHARED_DATA, print_table

NAMES = ["tanks", "silverbox", "emps", "drives", "wiener_hammerstein"]
NAMES += ["hare_lynx", "theophylline", "heaters", "trumpet"]


def run_study(name):
    study = import_module(f"experiments.studies.{name}")
    data = study.load_data(SHARED_DATA)
    start_time = time.perf_counter()
    fit = study.fit_model(data)
    seconds = time.perf_counter() - start_time
    print(fit, end="\n\n", file=sys.stderr)
    return name, len(fit.params), study.format_score(fit, data), study.PUBLISHED, f"{seconds:.1f} s"


if __name__ == "__main__":
    warnings.simplefilter("ignore", gajax.FitWarning)
    print_table(
        ["study", "parameters", "gajax", "published", "time"],
        [*map(run_study, sys.argv[1:] or NAMES)],
    )
