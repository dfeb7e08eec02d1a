"""Centers the input columns that have a large offset, and maps parameters to and from that form."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gajax.equations.centering import (
    CenteredEquation,
    Formulas,
    center_equation,
    find_centering_sites,
)
from gajax.equations.expression import Node, find_names
from gajax.equations.polynomials import evaluate_with_numpy
from gajax.models.symbolic import SymbolicSystem
from gajax.objective.fit_problem import FitProblem
from gajax.objective.periodic_parameters import PeriodicTerms
from gajax.objective.problem import Problem
from gajax.parameters import Param
from gajax.records import Floats

_MIN_OFFSET = 3.0  # In standard deviations. A uniform distribution that starts at 0 has 1.7.
_MIN_OFFSET_IF_SOLVED = (
    8.0  # If only linear parameters absorb the offset, such as the a of a*exp(-r*x).
)
# A limit on offset**degree of a polynomial. Below it, linear terms are solved accurately.
_MIN_OFFSET_IF_LINEAR = 1e3
_MAX_PARAMETERS = 200  # The rewriting time is quadratic in the number of parameters.


class Reparameterization:
    """A problem with centered columns. Its free values have the same indices as the original's.

    Attributes:
        problem: The centered problem, or the original if no column has a large offset.
        is_transformed: bool[free values]: those whose meaning differs in the centered problem.
        column_centers: The center of each column that was centered.
        uncentered_columns: The center of each column that has a large offset in an exponent or an
            angle, but could not be centered.
    """

    def __init__(self, original_problem: Problem) -> None:
        self.original_problem = self.problem = original_problem
        self.is_transformed = np.zeros(len(original_problem.space), bool)
        self.column_centers: dict[str, float] = {}
        self.uncentered_columns: dict[str, float] = {}
        if (
            not isinstance(original_problem, FitProblem)
            or len(original_problem.space.params) > _MAX_PARAMETERS
        ):
            return
        if isinstance(original_problem.system, SymbolicSystem) and (
            offset_variables := _find_offset_variables(original_problem, original_problem.system)
        ):
            self._center_problem(original_problem, original_problem.system, offset_variables)

    def __bool__(self) -> bool:
        return self.problem is not self.original_problem

    def _center_problem(
        self,
        original_problem: FitProblem,
        system: SymbolicSystem,
        offset_variables: Mapping[Node, tuple[float, float]],
    ) -> None:
        equation, space = system.equation, original_problem.space
        names_with_priors = {
            name for prior in equation.priors for name in system.find_parameter_dependencies(prior)
        }
        free_params = {
            name: space.params[name]
            for name in equation.parameters
            if name in space.indices_by_name
        }
        centering = center_equation(
            equation,
            frozenset(space.fixed_values),
            frozenset(offset_variables),
            frozenset(name for name, param in free_params.items() if not param.integer)
            - names_with_priors,
            frozenset(name for name, param in free_params.items() if param.per_experiment),
        )
        self.uncentered_columns = _compute_column_centers(
            original_problem, centering.uncentered_variables
        )
        transformed_names = {name for change in centering.transforms for name in change.inverse}
        max_offset = max(
            (offset_variables[variable][1] for variable in centering.centers.values()), default=0
        )
        if max_offset < (
            _MIN_OFFSET_IF_SOLVED
            if transformed_names <= set(original_problem.analysis.structure.linear)
            else _MIN_OFFSET
        ):
            return
        self.column_centers, self.periodic_terms = (
            _compute_column_centers(original_problem, centering.centers.values()),
            PeriodicTerms(original_problem),
        )
        self.center_values = {
            name: offset_variables[variable][0] for name, variable in centering.centers.items()
        }
        self.variables = centering.centers
        self.is_transformed[
            np.concatenate([space.indices_by_name[name] for name in transformed_names])
        ] = True
        bounds = {name: param for name, param in space.params.items() if name in system.shapes}
        bounds |= {name: _relax_bounds(bounds[name], name, centering) for name in transformed_names}
        self.problem = original_problem.replace_options(
            model=centering.equation, bounds=bounds | self.center_values, guess=None
        )
        # Keep custom weights.
        self.problem.data = self.problem.data._replace(weights=original_problem.data.weights)
        self.changes, self.centered_periodic_terms = (
            centering.transforms,
            PeriodicTerms(self.problem),
        )
        if original_problem.analysis.guess is not None:
            self.problem.analysis.guess = self.from_original(original_problem.analysis.guess)

    def to_original(self, values: Floats) -> Floats:
        """Convert centered `values` to the original's, with phases wrapped. They may overflow."""
        return self.periodic_terms.wrap_phases(self.invert_values(values)) if self else values

    def to_original_near(self, values: Floats, center: Floats) -> Floats:
        """Convert `values` like `to_original`, but wrap phases continuously around `center`."""
        return (
            self.invert_values(values) + (self.to_original(center) - self.invert_values(center))
            if self
            else values
        )

    def from_original(self, values: Floats) -> Floats:
        """Convert the original problem's `values` to centered values, with phases wrapped."""
        if not self:
            return values
        return self.centered_periodic_terms.wrap_phases(
            self._apply_changes(values, (change.forward for change in self.changes))
        )

    def compute_jacobian(self, values: Floats) -> Floats:
        """Return the complex-step Jacobian of `to_original`, float[original, centered values]."""
        if not self:
            return np.eye(len(values))
        step_sizes = 1e-15 * np.where(values == 0, 1e-30, np.abs(values))
        return (
            np.array(
                [
                    self.invert_values(values + 1j * perturbation).imag
                    for perturbation in np.diag(step_sizes)
                ]
            ).T
            / step_sizes
        )

    def invert_values(self, values: Any, means: Mapping[str, Any] | None = None) -> Any:
        """Return the original values, unwrapped. `values` and `means` may have a batch axis."""
        return self._apply_changes(
            values, (change.inverse for change in reversed(self.changes)), means
        )

    def _apply_changes(
        self, values: Any, changes: Iterable[Formulas], means: Mapping[str, Any] | None = None
    ) -> Any:
        space, values = self.original_problem.space, values.copy()
        for formulas in changes:
            named_values = {**space.group_by_name(values), **(means or self.center_values)}
            for name, formula in formulas.items():
                with np.errstate(all="ignore"):
                    values[space.indices_by_name[name]] = evaluate_with_numpy(formula, named_values)
        return values


def evaluate_variable(problem: FitProblem, variable: Node, table: Floats) -> Floats:
    """Return `variable`, a function of inputs and fixed values, at each row of `table`."""
    columns = dict(zip(problem.system.inputs, np.moveaxis(table, 1, 0), strict=False))
    with np.errstate(all="ignore"):
        return np.asarray(
            evaluate_with_numpy(variable, columns | problem.space.fixed_values), np.float64
        )


def _find_offset_variables(
    problem: FitProblem, system: SymbolicSystem
) -> dict[Node, tuple[float, float]]:
    """Return (mean, offset in standard deviations) for each ill-conditioned variable."""
    sites = find_centering_sites(system.equation, frozenset(problem.space.fixed_values))
    offset_variables, table = {}, np.concatenate(problem.dataset.training) if sites else np.zeros(0)
    for variable in dict.fromkeys(site.polynomial.variable for site in sites):
        values = evaluate_variable(problem, variable, table)
        values = values[np.isfinite(values)]
        max_magnitude = np.abs(values).max(initial=0)
        if not max_magnitude or not (std := (values / max_magnitude).std()) > 1e-15:
            continue
        offset = abs((values / max_magnitude).mean()) / std
        for parent_node, _, (site_variable, coefficients, _) in (
            sites if offset > _MIN_OFFSET else ()
        ):
            names = {
                use.name for coefficient in coefficients[1:] for use in find_names(coefficient)
            }
            linear_names = {*problem.analysis.structure.linear, *problem.space.fixed_values}
            is_linear = parent_node.operation == "+" and names <= linear_names
            min_offset = (
                _MIN_OFFSET_IF_LINEAR ** (1 / (len(coefficients) - 1)) if is_linear else _MIN_OFFSET
            )
            if site_variable == variable and offset > min_offset:
                offset_variables[variable] = float(values.mean()), float(offset)
    return offset_variables


def _compute_column_centers(problem: FitProblem, variables: Iterable[Node]) -> dict[str, float]:
    """Return the rounded mean of each input column that `variables` read."""
    names = {use.name for variable in variables for use in find_names(variable)}
    table, centers = np.concatenate(problem.dataset.training), {}
    for name, column in zip(problem.system.inputs, table.T, strict=False):
        column = column[np.isfinite(column)]
        if name in names and column.size and (std := column.std()):
            centers[name] = round(float(column.mean()), -math.floor(math.log10(std)))
    return centers


def _relax_bounds(param: Param, name: str, centering: CenteredEquation) -> Param:
    """Return a transformed parameter without bounds, keeping its sign if it is only scaled."""
    lower, upper = param.limits if name in centering.scaled_parameters else (-1, 1)
    bounds = (0.0 if lower >= 0 else None), (0.0 if upper <= 0 else None)
    return replace(Param(*bounds), per_experiment=param.per_experiment)
