"""The event cases of the SBML Test Suite, simulated through `read_petab`.

python -m experiments.benchmarks.sbml_events SUITE/cases/semantic [00026 ...]

SUITE is a clone of https://github.com/sbmlteam/sbml-test-suite. Each case is compared with its
published results, within its own tolerances.
"""

import argparse
import re
import shutil
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import libsbml
import numpy as np
import pandas as pd

import gajax

PROBLEM = """format_version: 1
parameter_file: parameters.tsv
problems:
- {sbml_files: [model.xml], condition_files: [conditions.tsv],
   observable_files: [observables.tsv], measurement_files: [measurements.tsv]}
"""


def has_events(directory):
    description = (directory / f"{directory.name}-model.m").read_text(errors="replace")
    return bool(re.search(r"^componentTags:.*Event", description, re.MULTILINE))


def get_observable_formula(model, name, is_amount):
    """Return a variable's formula in the units that the case's settings ask for."""
    if (species := model.getSpecies(name)) is None:
        return name
    compartment = model.getCompartment(species.getCompartment())
    if compartment.getSpatialDimensionsAsDouble() == 0:
        return name
    if is_amount == species.getHasOnlySubstanceUnits():
        return name
    return f"{name}{'*' if is_amount else '/'}{compartment.getId()}"


def write_problem(directory, model_path, times, names, amounts):
    document = libsbml.readSBMLFromFile(str(model_path))
    formulas = [get_observable_formula(document.getModel(), x, x in amounts) for x in names]
    tables = {
        "parameters": ["parameterId"],
        "conditions": ["conditionId", "default"],
        "observables": ["observableId\tobservableFormula\tnoiseFormula"],
        "measurements": ["observableId\tsimulationConditionId\ttime\tmeasurement"],
    }
    for index, formula in enumerate(formulas):
        tables["observables"].append(f"observable{index}\t{formula}\t1")
        tables["measurements"] += [f"observable{index}\tdefault\t{time}\t0" for time in times]
    for name, lines in tables.items():
        (directory / f"{name}.tsv").write_text("\n".join(lines))
    shutil.copy(model_path, directory / "model.xml")
    (directory / "problem.yaml").write_text(PROBLEM)
    return directory / "problem.yaml"


def run_case(directory):
    """Return "match", or the reason why the case is rejected or does not match."""
    warnings.simplefilter("ignore")
    lines = (directory / f"{directory.name}-settings.txt").read_text().splitlines()
    settings = {key: value.strip() for key, _, value in (x.partition(":") for x in lines)}
    expected = pd.read_csv(directory / f"{directory.name}-results.csv", skipinitialspace=True)
    times, expected = expected.iloc[:, 0], expected.iloc[:, 1:].astype(float)
    names, amounts = [*map(str.strip, expected)], re.findall(r"\w+", settings["amount"])
    model_path = max(directory.glob("*-sbml-l*.xml"))
    try:
        with TemporaryDirectory() as temporary:
            path = write_problem(Path(temporary), model_path, times, names, amounts)
            problem = gajax.read_petab(path)
        actual = problem.fit(seeds=1).simulate(problem.data)
    except ValueError as error:
        cause = re.search(r"xml has (?:an? |the )?(.*?)(?: in | '| 0 =|, which gajax)", str(error))
        return f"refused: {cause[1]}" if cause else f"error: {error}"
    actual = actual[[f"observable{index}" for index in range(len(names))]].to_numpy()
    tolerances = {"rtol": float(settings["relative"]), "atol": float(settings["absolute"])}
    is_close = np.isclose(actual, expected, equal_nan=True, **tolerances)
    if is_close.all():
        return "match"
    row, column = np.argwhere(~is_close)[0]
    return (
        f"mismatch: {names[column]} at t = {times[row]} is {actual[row, column]:.6g}, "
        f"expected {expected.iloc[row, column]:.6g}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--processes", type=int, default=2)
    options = parser.parse_args()
    directories = [options.directory / name for name in options.cases]
    directories = directories or [*filter(has_events, sorted(options.directory.glob("[0-9]*")))]
    counts = Counter()
    with ProcessPoolExecutor(
        options.processes, get_context("spawn"), max_tasks_per_child=40
    ) as executor:
        for directory, outcome in zip(
            directories, executor.map(run_case, directories), strict=True
        ):
            is_failure = outcome.startswith(("error", "mismatch"))
            counts["failure" if is_failure else outcome] += 1
            if is_failure:
                print(directory.name, outcome, flush=True)
    for outcome, case_count in counts.most_common():
        print(f"{case_count:4} {outcome}")


if __name__ == "__main__":
    main()
