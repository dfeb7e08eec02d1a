"""Arranges the measurements as rows of one table, with columns for row-dependent values."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gajax.equations.algebra import add_nodes, multiply_nodes
from gajax.equations.expression import Name, Node
from gajax.petab.files import ProblemFiles, TsvRow

# Replaces inf in columns. It exceeds any time, fits in float32, and times zero gives zero.
_INFINITY = 1e35


class TableRow(NamedTuple):
    """One time point of one experiment."""

    experiment: str
    time: float
    condition: TsvRow  # The active condition.
    initial_condition: TsvRow  # The condition at the experiment's start.
    measurements: dict[str, TsvRow]  # By observable.
    follows_preequilibration: bool = False  # Whether it is the first after a pre-equilibration.


def create_table_rows(files: ProblemFiles) -> list[TableRow]:
    """Return the rows of one experiment per condition pair. Only replicates repeat a time."""
    experiments: dict[tuple[str, str], dict[tuple[float, int], dict[str, TsvRow]]] = {}
    replicate_counts: Counter[object] = Counter()
    for entry in files.measurements:
        condition_ids = (
            entry.get_text("preequilibrationConditionId"),
            entry.get_required_text("simulationConditionId"),
        )
        observable, time = entry.get_required_text("observableId"), entry.get_time()
        for name in (name for name in condition_ids if name and name not in files.conditions):
            raise ValueError(
                f"The condition table does not define {name!r}, which {entry.location} references."
            )
        if observable not in files.observables:
            raise ValueError(
                f"There is no observable {observable!r}, which {entry.location} references."
            )
        replicate = replicate_counts[condition_ids, observable, time]
        replicate_counts[condition_ids, observable, time] += 1
        experiments.setdefault(condition_ids, {}).setdefault((time, replicate), {})[observable] = (
            entry
        )

    rows = []
    # If any row has an infinite time, each experiment needs an explicit row for its start.
    has_steady_state = any(
        condition_ids[0] or max(samples)[0] == math.inf
        for condition_ids, samples in experiments.items()
    )
    for (preequilibration_id, name), samples in experiments.items():
        label = f"{name} after {preequilibration_id}" if preequilibration_id else name
        condition, initial_condition = (
            files.conditions[name],
            files.conditions[preequilibration_id or name],
        )
        if preequilibration_id:
            rows.append(TableRow(label, -math.inf, initial_condition, initial_condition, {}))
        if has_steady_state:
            samples.setdefault((0.0, 0), {})
        rows += [
            TableRow(
                label,
                key[0],
                condition,
                initial_condition,
                samples[key],
                bool(preequilibration_id) and key == (0, 0),
            )
            for key in sorted(samples)
        ]
    return rows


class ColumnBuilder:
    """Creates the data table's columns on demand."""

    def __init__(self, create_unique_name: Callable[[str], str]) -> None:
        self.create_unique_name = create_unique_name
        self.values: dict[str, list[float]] = {}
        self.indicators: dict[str, np.ndarray] = {}

    def add_column(self, name: str, values: Sequence[float]) -> Name:
        """Store `values` as the column `name`, and return a reference to it."""
        self.values[name] = np.clip(values, -_INFINITY, _INFINITY).tolist()
        return Name(name)

    def create_row_expression(self, name: str, cells: Sequence[Node | None]) -> Node:
        """Return an expression that equals `cells[i]` in row i. A cell of None may take any value.

        Numbers form one column, called `name` if all cells are numbers. Each other value is
        multiplied by an indicator column of 0 and 1.
        """
        last_cell = next(cell for cell in cells if cell is not None)
        filled_cells = [last_cell := last_cell if cell is None else cell for cell in cells]
        if len(distinct_values := list(dict.fromkeys(filled_cells))) == 1:
            return distinct_values[0]
        numbers = [cell if isinstance(cell, float) else 0.0 for cell in filled_cells]
        if not (
            symbolic_values := [value for value in distinct_values if not isinstance(value, float)]
        ):
            return self.add_column(name, numbers)
        is_relevant = np.array([cell is not None for cell in cells])
        terms = [
            multiply_nodes(self._get_indicator(value, filled_cells, is_relevant), value)
            for value in symbolic_values
        ]
        if any(numbers):
            terms.append(self.add_column(self.create_unique_name(f"{name}_given"), numbers))
        return add_nodes(terms)

    def _get_indicator(self, value: Node, cells: Sequence[Node], is_relevant: np.ndarray) -> Name:
        """Return a column that is 1 where `cells` equal `value`. Reuse shortens compilation."""
        mask = np.array([cell == value for cell in cells])
        for name, indicator in self.indicators.items():
            if not ((indicator != mask) & is_relevant).any():
                return Name(name)
        name = self.create_unique_name(
            f"uses_{value.name.split()[-1] if isinstance(value, Name) else 'formula'}"
        )
        self.indicators[name] = mask
        return self.add_column(name, mask.astype(float).tolist())
