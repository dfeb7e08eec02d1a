"""Detects a solution at the boundary of the model's domain, which acts as an implicit bound."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gajax.equations.expression import Call, walk_tree
from gajax.inference.identifiability import estimate_typical_scales
from gajax.inference.linearization import Linearization, MeasurementIndices
from gajax.models.symbolic import SymbolicSystem
from gajax.objective import FitProblem
from gajax.objective.nonfinite_diagnostics import describe_row_location
from gajax.objective.problem import BATCH_SIZE

_PARTIAL_FUNCTIONS = {
    "sqrt",
    "log",
    "log2",
    "log10",
    "log1p",
    "asin",
    "acos",
    "acosh",
    "atanh",
    "lambertw",
}
_PROBE_DISTANCE = 2.0  # In standard errors.
_MIN_CHI2_REDUCTION = 9.0  # On the remaining rows, for a warning.
_MAX_PROBES = 4 * BATCH_SIZE


class DomainBoundary(NamedTuple):
    """A parameter's value beyond which the model is undefined on some rows."""

    parameter_index: int
    direction: int  # 1 if the rows are undefined above the estimate, and -1 if below.
    row: int  # The first undefined row, in the joined table.
    linearization: Linearization  # Excludes those rows, whose derivative is unbounded.


def find_domain_boundary(linearization: Linearization) -> DomainBoundary | None:
    """Return a domain boundary within two standard errors of the estimate, or None."""
    problem, space, cells = linearization.problem, linearization.problem.space, linearization.cells
    if not _may_be_undefined(problem):
        return None
    linear_names = problem.analysis.structure.linear
    indices = [
        i for i, (_, name, p) in enumerate(space.free) if name not in linear_names and not p.integer
    ]
    probes = [(index, direction) for index in indices for direction in (1, -1)][:_MAX_PROBES]
    typical_scales = estimate_typical_scales(linearization)
    step_sizes = np.minimum(
        _PROBE_DISTANCE * linearization.classical_errors + 1e-12 * typical_scales,
        typical_scales / 2,
    )
    for offset in range(0, len(probes), BATCH_SIZE):
        batch = probes[offset : offset + BATCH_SIZE]
        candidates = np.tile(linearization.values, (len(batch), 1))
        for candidate, (index, direction) in zip(candidates, batch, strict=True):
            candidate[index] += direction * step_sizes[index]
        for probe, is_undefined in zip(
            batch,
            np.isnan(linearization.compute_prediction_shifts(space.project_values(candidates))).T,
            strict=True,
        ):
            if (
                0
                < is_undefined.sum()
                <= min(linearization.sample_count / 2, linearization.degrees_of_freedom - 2)
            ):
                defined_cells = MeasurementIndices(
                    *(array[~is_undefined] for array in cells[:4]), cells.initial_conditions
                )  # type: ignore[call-arg]
                row = int(cells.rows[is_undefined].min())
                return DomainBoundary(
                    *probe, row, Linearization(problem, linearization.values, defined_cells)
                )
    return None


def _may_be_undefined(problem: FitProblem) -> bool:
    if not isinstance(problem.system, SymbolicSystem):
        return True
    nodes = (node for line in problem.system.equation.lines for node in walk_tree(line.expression))
    return any(
        node.operation in _PARTIAL_FUNCTIONS
        or (node.operation == "^" and node.arguments[1] not in range(-9, 9))
        for node in nodes
        if isinstance(node, Call)
    )


def check_domain_boundary(boundary: DomainBoundary) -> Iterator[str]:
    """Yield a warning if the remaining rows would move the parameter past `boundary`."""
    linearization = boundary.linearization
    newton_step = -(linearization.inverse_information_root @ linearization.optimum_offset)[
        boundary.parameter_index
    ]
    if (
        newton_step * boundary.direction > 0
        and linearization.optimum_offset @ linearization.optimum_offset
        > _MIN_CHI2_REDUCTION * _estimate_loss_per_unit_chi2(linearization)
    ):
        yield (
            f"{linearization.problem.space.keys[boundary.parameter_index]!r} is held at a bound "
            f"that the equation sets: any {'higher' if boundary.direction > 0 else 'lower'}, and "
            "the model is undefined in "
            f"{describe_row_location(linearization.problem, boundary.row)}. The other rows would "
            "fit better beyond it. If the curve is zero there, write max(..., 0) inside the root "
            "or power; else drop the row."
        )


def _estimate_loss_per_unit_chi2(linearization: Linearization) -> float:
    """Return `loss_per_unit_chi2`, excluding the part due to the distance from the optimum."""
    return linearization.loss_per_unit_chi2 * (
        1
        - float(linearization.optimum_offset @ linearization.optimum_offset)
        / linearization.residual_sum_of_squares
    )
