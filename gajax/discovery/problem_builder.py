"""Builds the fit problems of a term search: traced, preliminary, segmented and final."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gajax.data import Table
from gajax.data.column import Column
from gajax.discovery.library import Library, Subset
from gajax.discovery.search import WINDOW_ROWS, StageConfig, TermSearch
from gajax.discovery.subset_solver import CandidateModel
from gajax.equations.expression import Call, Line, Name, find_names, walk_tree
from gajax.equations.functions import ROOT_OPERATION
from gajax.equations.syntax import parse_equation
from gajax.models.difference import DifferenceSystem
from gajax.models.ode.symbolic import DifferentialSystem
from gajax.models.symbolic import SymbolicSystem
from gajax.models.system import System
from gajax.objective import FitProblem, Setup
from gajax.objective.integrator_check import select_initial_integrator
from gajax.objective.options import SHIFT_SUFFIX
from gajax.parameters import Param
from gajax.records import Floats
from gajax.runs import run_calibration_fit

_PRELIMINARY_SEED_COUNT = 4
_RANDOM_START_COUNT = 7
_MAX_INITIAL_OFFSETS = 3  # Enough for the slowest modes; the others decay quickly.
_ROW_COLUMN = "row`"  # No name that a user writes has a backtick.
_SEGMENT_COUNT = 48
_MIN_SEGMENT_ROWS = 6


def create_traced_problem(library: Library, setup: Setup, tables: Sequence[Table]) -> FitProblem:
    """Return the problem that the search solves. Measured initial values are fitted."""
    problem = FitProblem(replace(setup, model=library.format_traced_equation()), tables)
    _validate_smooth_system(problem.system)
    for argument in (
        sum_argument for term_sum in library.sums for sum_argument in term_sum.arguments
    ):
        if argument.strip("`") in problem.space.params:
            raise ValueError(
                f"{argument!r} in terms(...) is not a column and no line defines it. The data's "
                f"columns are {', '.join(map(repr, tables[0].names))}."
            )
    # Noise in the first row would bias the entire simulation, and a spurious term would compensate.
    system = problem.system
    if isinstance(system, DifferentialSystem) and system.measured_starts:
        return problem.replace_options(initial="fitted")
    if isinstance(system, DifferenceSystem) and problem.data.observer_gain is None:
        return _add_initial_offsets(problem, system)
    return problem


def _validate_smooth_system(system: System) -> None:
    """Raise ValueError unless `system` evolves smoothly in time, as the regressions require."""
    assert isinstance(system, SymbolicSystem)
    nodes = (node for line in system.equation.lines for node in walk_tree(line.expression))
    unsupported_features = {
        "doses or resets": bool(system.equation.jumps),
        "steady states": isinstance(system, DifferentialSystem) and system.scheme.has_steady_rows,
        "implicit equations": any(
            isinstance(x, Call) and x.operation == ROOT_OPERATION for x in nodes
        ),
    }
    for feature in filter(unsupported_features.get, unsupported_features):
        raise ValueError(
            f"discover does not support {feature}. Write each candidate equation, and use rank."
        )


def _add_initial_offsets(problem: FitProblem, system: DifferenceSystem) -> FitProblem:
    """Add fitted offsets to each output's first predictions, to cancel noise in its history."""
    equation, values, names = system.equation, [], []
    for line in equation.values:
        starting_rows = system.get_initial_rows(line.name) if line.name in system.outputs else ()
        offset_count = (
            0
            if line.name in system.initialized_names
            else min(len(starting_rows), _MAX_INITIAL_OFFSETS)
        )
        offset_names = [f"{line.name} {number} {SHIFT_SUFFIX}" for number in range(offset_count)]
        row_indicators = (
            Call("==", (Name(_ROW_COLUMN), float(system.lead_rows + i)))
            for i in range(offset_count)
        )
        offset_terms = (
            Call("*", pair) for pair in zip(map(Name, offset_names), row_indicators, strict=True)
        )
        values.append(line._replace(expression=Call("+", (line.expression, *offset_terms))))
        names += offset_names
    if not names:
        return problem
    equation = replace(
        equation,
        inputs=(*equation.inputs, _ROW_COLUMN),
        parameters=(*equation.parameters, *names),
        values=tuple(values),
    )
    user_bounds = problem.setup.bounds if isinstance(problem.setup.bounds, Mapping) else {}
    bounds = {**user_bounds, **dict.fromkeys(names, Param(per_experiment=True))}
    tables = [
        _append_columns(t, {_ROW_COLUMN: np.arange(float(len(t)))}) for t in problem.dataset.tables
    ]
    return FitProblem(replace(problem.setup, model=equation, bounds=bounds), tables)


def _append_columns(table: Table, columns: Mapping[str, Floats]) -> Table:
    """Return `table` with `columns` appended."""
    stored_columns = np.zeros((len(columns), table.stored_row_count))
    stored_columns[:, table.select_rows(np.arange(table.stored_row_count))] = list(columns.values())
    new_columns = map(Column, columns, stored_columns, strict=False)
    return replace(table, names=(*table.names, *columns), columns=(*table.columns, *new_columns))


def _get_original_tables(problem: FitProblem) -> list[Table]:
    """Return the tables of `problem` without the column that `_add_initial_offsets` added."""
    return [
        replace(t, names=t.names[:-1], columns=t.columns[:-1]) if t.names[-1] == _ROW_COLUMN else t
        for t in problem.dataset.tables
    ]


def format_pruned_equation(search: TermSearch, subset: Subset) -> str:
    """Return the equation text for `subset`, without lines that only omitted terms use."""
    text = search.library.format_equation(subset)
    lines, required_names = _parse_lines(search.problem, text), set(search.problem.system.outputs)
    for _ in lines:
        required_names |= {
            use.name
            for line in lines
            if line.name in required_names
            for use in find_names(line.expression)
        }
    retained_lines = dict.fromkeys(line.text for line in lines if line.name in required_names)
    return text if all(line.text in retained_lines for line in lines) else "\n".join(retained_lines)


def _parse_lines(problem: FitProblem, text: str) -> tuple[Line, ...]:
    columns = *problem.system.inputs, *problem.system.outputs
    return parse_equation(text, columns, problem.setup.initial == "rest")[0]


def _create_subset_setup(search: TermSearch, subset: Subset) -> Setup:
    """Return the setup that fits the terms in `subset` to the same samples as `search`."""
    setup, system = search.problem.setup, search.problem.system
    text = format_pruned_equation(search, subset)
    names = {
        use.name
        for line in _parse_lines(search.problem, text)
        for use in find_names(line.expression)
    }
    if isinstance(setup.bounds, Mapping):
        setup = replace(setup, bounds={n: bound for n, bound in setup.bounds.items() if n in names})
    if search.likelihood.is_least_squares:
        setup = replace(setup, loss="mse")  # No other noise model was compared.
    first_scored = (
        0 if system.is_continuous else max(map(system.count_unscored_rows, system.outputs))
    )
    return replace(setup, model=text, guess=None, first_scored=first_scored)


def create_initial_candidates(search: TermSearch, seed: int) -> list[CandidateModel]:
    """Return the empty model and, if other parameters are unknown, a fit of the linear terms."""
    library, problem, base_parameters = (
        search.library,
        search.problem,
        search.solver.base_parameters,
    )
    is_shift = np.array([entry.name.endswith(SHIFT_SUFFIX) for entry in base_parameters], bool)
    origin = problem.space.origin[
        [problem.space.keys.index(entry.key) for entry in base_parameters]
    ]
    candidates = [CandidateModel((), origin, np.zeros(0))]
    if is_shift.all() and all(library.is_additive) and not problem.system.hidden:
        return candidates

    is_linear = np.array([len(term.factors) < 2 for term in library.terms])
    indices_by_sum = (
        np.flatnonzero(is_linear & (library.sum_indices == i))[:n]
        for i, n in enumerate(search.solver.widths)
    )
    subset = tuple(np.concatenate([*indices_by_sum]).tolist())
    setup = replace(_create_subset_setup(search, subset), guess=problem.setup.guess)
    initial_mode = "measured" if setup.initial == "fitted" else setup.initial
    linear_problem = FitProblem(replace(setup, initial=initial_mode), _get_original_tables(problem))
    if linear_problem.system.is_continuous and setup.steps is None:
        linear_problem = select_initial_integrator(linear_problem)
    result = run_calibration_fit(linear_problem, _PRELIMINARY_SEED_COUNT)
    if result.outcome.interrupted:
        raise KeyboardInterrupt

    def create_candidate(subset: Subset, values: Floats) -> CandidateModel:
        params = linear_problem.space.to_params(values)
        base_values = [
            params.get(entry.key, x) for entry, x in zip(base_parameters, origin, strict=True)
        ]
        return CandidateModel(
            subset,
            np.array(base_values),
            np.array([params[n] for n in library.get_coefficient_names(subset)]),
        )

    # The linear terms may have absorbed the known part's effect, so also try that part alone.
    draws = linear_problem.sample(np.random.default_rng(seed), _RANDOM_START_COUNT)
    candidates = [create_candidate((), values) for values in draws]
    if (best_values := result.get_best_values(linear_problem)) is not None:
        candidates += [create_candidate((), best_values), create_candidate(subset, best_values)]
    return candidates


def create_segmented_problem(problem: FitProblem) -> FitProblem | None:
    """Split an ODE's first rows into short experiments with fitted starts; None if unsupported."""
    system, dataset, setup = problem.system, problem.dataset, problem.setup
    if not isinstance(system, DifferentialSystem) or system.delays or system.is_switched:
        return None
    per_experiment_names = [
        entry.name for entry in problem.space.free if entry.param.per_experiment
    ]
    if set(per_experiment_names) != {name + SHIFT_SUFFIX for name in system.states}:
        return None
    if setup.dt and any(use.name == "t" for use in system.equation.uses):
        return None
    row_counts = [
        min(len(series), WINDOW_ROWS // len(dataset.time_series)) for series in dataset.time_series
    ]
    segment_length = max(sum(row_counts) // _SEGMENT_COUNT, _MIN_SEGMENT_ROWS)
    tables, segments = dataset.tables, []
    if setup.weights is not None:
        weights = (
            dataset.weights * dataset.scored_count
            + dataset.held_out_weights * dataset.held_out_count
        )
        names, tables = _add_weight_columns(problem, weights)
        setup = replace(setup, weights=names)
    for table, series, end_row in zip(tables, dataset.time_series, row_counts, strict=True):
        complete_rows = np.flatnonzero(np.isfinite(series[:end_row]).all(axis=1))
        segment_starts = [
            segment_rows[0]
            for segment_rows in np.array_split(
                complete_rows, max(len(complete_rows) // segment_length, 1)
            )
        ]
        for row_range in map(slice, segment_starts, [*segment_starts[1:], end_row], strict=False):
            segments.append(table.take_rows(row_range))
    return FitProblem(replace(setup, guess=None), segments) if len(segments) > len(tables) else None


def convert_to_segments(
    candidates: Sequence[CandidateModel], full_search: TermSearch, segmented_search: TermSearch
) -> list[CandidateModel]:
    """Return `candidates` for `segmented_search`. Each segment starts from its first row."""
    keys, converted_candidates = [entry.key for entry in full_search.solver.base_parameters], []
    for candidate in candidates:
        values_by_key = dict(zip(keys, candidate.base_values, strict=True))
        base_values = [
            0 if entry.param.per_experiment else values_by_key[entry.key]
            for entry in segmented_search.solver.base_parameters
        ]
        converted_candidates.append(candidate._replace(base_values=np.array(base_values, float)))
    return converted_candidates


def _add_weight_columns(problem: FitProblem, weights: Floats) -> tuple[dict[str, str], list[Table]]:
    """Return the `weights=` option and tables with its columns, from float[rows, outputs]."""
    names = {output: f"weight of {output}" for output in problem.system.outputs}
    pairs = zip(
        _get_original_tables(problem), problem.dataset.split_experiments(weights), strict=True
    )
    return names, [
        _append_columns(t, dict(zip(names.values(), table_weights.T, strict=True)))
        for t, table_weights in pairs
    ]


def create_candidate_problem(
    search: TermSearch, conditions: StageConfig, candidate: CandidateModel
) -> FitProblem:
    """Return the fit problem of `candidate`, weighted as it was scored, with it as the guess."""
    problem, outputs = search.problem, search.problem.system.outputs
    tables, precisions = _get_original_tables(problem), 1 / conditions.variances
    changes: dict[str, Any] = {"prediction": "one_step"} if search.has_diverged else {}
    if np.ptp(precisions, axis=0).any():
        changes["weights"], tables = _add_weight_columns(problem, precisions)
    elif search.is_unweighted and len(outputs) > 1:
        changes["weights"] = dict(zip(outputs, precisions[0].tolist(), strict=True))
    if search.likelihood.tuning_constant:
        changes["loss_scale"] = dict(zip(outputs, conditions.scales.tolist(), strict=True))
    if problem.system.is_continuous:
        changes["steps"] = conditions.steps
    subset_problem = FitProblem(
        replace(_create_subset_setup(search, candidate.subset), **changes), tables
    )
    keys = (
        *(entry.key for entry in search.solver.base_parameters),
        *search.library.get_coefficient_names(candidate.subset),
    )
    values = dict(
        zip(keys, [*candidate.base_values.tolist(), *candidate.coefficients.tolist()], strict=True)
    )
    return subset_problem.replace_options(
        guess={key: values.get(key, 0.0) for key in subset_problem.space.keys}
    )
