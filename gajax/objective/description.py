"""Describes how a problem was interpreted, and warns of probable mistakes in it."""

import difflib
import math
import unicodedata
from collections.abc import Iterator, Mapping

from gajax.equations.transfer_function_warnings import find_transfer_function_warnings
from gajax.models.ode.system import ContinuousSystem
from gajax.models.symbolic import SymbolicSystem
from gajax.objective.dataset import DataSet
from gajax.objective.dose_checks import find_dose_warnings
from gajax.objective.options import Setup
from gajax.objective.simulation import Samples, Simulation
from gajax.parameters import Space
from gajax.records import Description

_MAX_STD_RATIO = 30  # Between two outputs' standard deviations; the variances differ 900-fold.


def describe_problem(
    objective: Simulation, dataset: DataSet, setup: Setup, data: Samples
) -> Description:
    """Return the role assigned to each name and column, with the loss and simulation settings."""
    system, table = objective.system, dataset.tables[0]
    constants = tuple(n for n in system.inputs if n in table.constants and n not in table.names)
    weights = setup.weights.values() if isinstance(setup.weights, Mapping) else [setup.weights]
    used_names = {
        *system.inputs,
        *system.outputs,
        setup.by,
        *(w for w in weights if isinstance(w, str)),
    }
    used_names |= set(setup.long or ())
    used_names |= {name.rpartition(".")[0] for name in used_names if name}  # Z, if Z.real is.
    time = None
    if "t" in system.inputs and "t" in table.names:
        time = f"column {table.get_original_name('t')!r}, in {table.unit('t') or 'its own units'}"
    elif "t" in system.inputs and setup.dt:
        time = f"steps of dt = {setup.dt:g} from 0"
    simulation = None
    if system.is_dynamic:
        kind = "free run" if data.observer_gain is None else "one step ahead"
        kind += ", with every state corrected by fitted gains" * (setup.prediction == "filtered")
        simulation = f"{kind}, {system.describe_start()}"
    if isinstance(system, ContinuousSystem):
        simulation = f"{simulation}{_describe_integration(system, data)}"
    titles = dict.fromkeys(likelihood.title for likelihood in objective.likelihoods)
    loss = "; ".join(titles) + ", with priors" * bool(objective.priors)
    if setup.noise_order:
        loss += f" after a noise filter of order {setup.noise_order}"
    if dataset.likelihood.has_scale:
        loss += f", scale {', '.join(f'{scale:.4g}' for scale in data.loss_scale)}"
    return Description(
        model=system.text,
        loss=loss if setup.weights is None else f"weighted {loss}",
        sources=tuple(dict.fromkeys(table.source for table in dataset.tables)),
        experiments=len(dataset.tables),
        outputs=system.outputs,
        inputs=tuple(n for n in system.inputs if n not in constants and n != "t"),
        hidden=tuple(name for name in system.hidden if "`" not in name),  # Skip internal copies.
        constants=constants,
        unused_columns=tuple(
            name
            for name in table.names
            if name.removesuffix(".real").removesuffix(".imag") not in used_names
        ),
        time=time,
        simulation=simulation,
        scored=dataset.scored_count,
        skipped=dataset.missing_count,
        held_out=dataset.held_out_count,
    )


def _describe_integration(system: ContinuousSystem, data: Samples) -> str:
    start_times = data.table[data.row_ranges[:, 0], system.get_column_index("t")]
    if system.steady_starts:
        start_times = data.table[data.row_ranges[:, 0] + 1, system.get_column_index("t")]
    text = " at t = " + " to ".join(
        dict.fromkeys(f"{t:.12g}" for t in (start_times.min(), start_times.max()))
    )
    text *= bool(start_times.min() < math.inf)  # Steady states alone have no time.
    if set(system.inputs) - {"t", *system.sparse_inputs}:
        text += f", inputs {'linear' if system.scheme.interpolates else 'held'} between samples"
    return f"{text}; {system.scheme.integrator.describe_method(float(data.resolution or 0))}"


def _find_misspelled_labels(description: Description, dataset: DataSet) -> Iterator[str]:
    """Yield a warning for each unused long-form label that is a variant spelling of a used one."""

    def normalize_label(name: str) -> str:
        return unicodedata.normalize("NFKC", name).casefold().rstrip(".,;:")

    used_names = {
        normalize_label(name): name
        for name in (*description.outputs, *dataset.system.sparse_inputs)
    }
    for label in (
        label for label in description.unused_columns if normalize_label(label) in used_names
    ):
        name = used_names[normalize_label(label)]
        yield (
            f"{label!r} looks like {name!r}, but its values are not used. "
            f"If they are those of {name!r}, spell it so in the data."
        )


def find_setup_warnings(
    description: Description, dataset: DataSet, setup: Setup, space: Space
) -> Iterator[str]:
    """Yield the warnings about the model and data that can be detected before a search."""
    free_count = len(space)
    if description.scored < free_count:
        yield (
            f"There are {description.scored} samples to fit but {free_count} free parameters, so "
            "the data cannot identify them all. Give more data, or fix some parameters."
        )
    if isinstance(dataset.system, SymbolicSystem):
        yield from find_transfer_function_warnings(dataset.system.equation)
    if isinstance(dataset.system, ContinuousSystem) and dataset.system.jumps:
        yield from find_dose_warnings(
            dataset.system.jumps,
            dataset.time_series,
            lambda index, row: dataset.tables[index].locate_row(row),
        )
    yield from [message for table in dataset.tables for message in table.warnings][:1]
    if setup.long:
        yield from _find_misspelled_labels(description, dataset)
    named_bounds = setup.bounds if isinstance(setup.bounds, Mapping) else {}
    for name in space.params if description.unused_columns else ():
        if name in named_bounds or len(name) < 2:
            continue
        for column in difflib.get_close_matches(name, description.unused_columns, 1, 0.65):
            yield (
                f"{name!r} is fitted as a parameter, while the column {column!r} is unused. "
                f"If you meant the column, spell it so; if not, give {name!r} bounds."
            )
    if len(description.outputs) > 1 and setup.weights is None and dataset.likelihood.power:
        output_stds = dataset.statistics.std
        if output_stds.max() > _MAX_STD_RATIO * output_stds.min() > 0:
            yield (
                f"{description.outputs[output_stds.argmax()]!r} varies "
                f"{output_stds.max() / output_stds.min():.3g} times as much as "
                f"{description.outputs[output_stds.argmin()]!r}, which therefore hardly counts. "
                "Use weights='balanced', or weights=1 if you mean that."
            )
