"""The base class of systems that are defined by equations."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from gajax.equations.dimensional_analysis import estimate_parameter_scales
from gajax.equations.equation import Equation
from gajax.equations.exact import evaluate_exactly
from gajax.equations.expression import Call, Line, Name, Node, evaluate_expression, find_names
from gajax.equations.structure import find_structure
from gajax.models.system import InitialStateKind, Params, Rows, System
from gajax.records import Floats, ModelStructure, ParameterScale


class SymbolicSystem(System):
    """A system that is defined by an equation, which allows symbolic analysis."""

    def __init__(self, equation: Equation, *identity: Any) -> None:
        self.equation, self.identity = equation, (type(self), equation, *identity)
        self.text, self.hidden = equation.text, equation.hidden
        self.inputs, self.outputs = equation.inputs, equation.outputs
        self.shapes = dict.fromkeys(equation.parameters, ())
        self.extras, self.noise_parameters = equation.noise_arguments, equation.noise_parameters
        self.noise_inputs = equation.noise_inputs
        used_names = {use.name for use in equation.uses}
        self.starting_parameters = tuple(name for name in self.shapes if name not in used_names)

    @property
    def persistent_cache_key(self) -> tuple[Any, ...]:
        """The key of its compiled programs, which is stable across processes."""
        return self.identity, self.extras

    def analyze_structure(
        self, free: frozenset[str], measured_outputs: frozenset[str]
    ) -> ModelStructure:
        equation, initialized_names = (
            self._analysis_equation,
            {line.name for line in self.equation.starts},
        )
        free, measured_outputs = (
            free - set(self.noise_parameters),
            measured_outputs - initialized_names,
        )
        if not (equation.noises or equation.priors):
            return find_structure(equation, free, measured_outputs)
        # Linearity depends only on the predictions, and a prior breaks a symmetry.
        values = tuple(
            line for line in equation.values if line.name not in equation.noise_arguments
        )
        predictions = replace(equation, values=values, variant=(equation.variant, "predictions"))
        linear_parameters = find_structure(predictions, free, measured_outputs).linear
        names_with_priors = {
            name for prior in equation.priors for name in self.find_parameter_dependencies(prior)
        }
        return find_structure(equation, free - names_with_priors, measured_outputs)._replace(
            linear=linear_parameters
        )

    def estimate_scales(
        self, time_series: Sequence[Floats], fixed: Mapping[str, float]
    ) -> Mapping[str, ParameterScale]:
        return estimate_parameter_scales(self._analysis_equation, time_series, fixed)

    def estimate_state_scales(
        self, time_series: Sequence[Floats], fixed: Mapping[str, float]
    ) -> dict[str, Any]:
        # A probe parameter that is added to a quantity has that quantity's scale.
        equation, probes = (
            self._analysis_equation,
            {f"{name}`size": name for name in (*self.outputs, *self.hidden)},
        )
        sums = [
            Line("value", name, Call("+", (Name(name), Name(probe))), "")
            for probe, name in probes.items()
        ]
        probed_equation = replace(
            equation,
            values=(*equation.values, *sums),
            parameters=(*equation.parameters, *probes),
            variant=(equation.variant, "sizes"),
        )
        parameter_scales = estimate_parameter_scales(probed_equation, time_series, fixed)
        return {name: parameter_scales[probe].scale for probe, name in probes.items()}

    @cached_property
    def _analysis_equation(self) -> Equation:
        """The equation, rewritten to expose the units of its noise terms and noise scales."""
        equation = self.equation
        if not (equation.noises or equation.innovations):
            return equation

        def rewrite_expression(line: Line) -> Node:
            output, _, role = line.name.partition("`")
            if line.name in equation.innovations:
                return Name(equation.innovations[line.name])
            if (
                line.name not in equation.noise_arguments
                or role == "trials"
                or self._is_parameter_free(line)
            ):
                return line.expression
            is_dimensionless = role == "nu" or equation.noises[output].is_logarithmic
            return Call(
                "+",
                (
                    line.expression,
                    (4.0 if role == "nu" else 1.0) if is_dimensionless else Name(output),
                ),
            )

        values = tuple(
            line._replace(expression=rewrite_expression(line)) for line in equation.values
        )
        return replace(equation, values=values, variant=(equation.variant, "analysis"))

    def _is_parameter_free(self, line: Line) -> bool:
        return not any(use.name in self.shapes for use in find_names(line.expression))

    def find_parameter_dependencies(self, name: str) -> set[str]:
        """Return the parameters on which the parameter or derived constant `name` depends."""
        dependencies = {name}
        for line in reversed(self.equation.constants):
            if line.name in dependencies:
                dependencies |= {use.name for use in find_names(line.expression)}
        return dependencies & self.shapes.keys()

    def compute_constants(self, params: Params) -> dict[str, Any]:
        """Return `params` and the value of each line that depends only on parameters."""
        constants: dict[str, Any] = dict(params)
        for line in self.equation.constants:
            constants[line.name] = evaluate_expression(
                line.expression, lambda use: constants[use.name]
            )
        return constants

    @staticmethod
    def evaluate_node(node: Node, resolve_name: Callable[[Name], Any], rows: Rows) -> Any:
        """Return the value of `node`, in exact arithmetic if `rows.round_result` is set."""
        return (
            evaluate_exactly(node, resolve_name, rows.round_result)
            if rows.round_result
            else evaluate_expression(node, resolve_name)
        )

    def compute_initial_values(
        self, params: Params, rows: Rows, first_row_lag: int, states: Collection[str]
    ) -> dict[str, Any]:
        """Return the value of each line such as x[0] = ..., reading columns at their first row."""
        lines = {line.name: line for line in self.equation.values if line.name not in states}
        lines |= {line.name: line for line in self.equation.starts}
        initialized_names = {line.name for line in self.equation.starts}
        values: dict[str, Any] = {}
        constants = (
            self.compute_constants(params)
            if initialized_names and not rows.round_result
            else params
        )

        def evaluate_line(name: str) -> Any:
            if name not in values:
                values[name] = None
                values[name] = (
                    self.evaluate_node(lines[name].expression, resolve_name, rows) + rows.zeros
                )
            if values[name] is None:
                raise ValueError(f"The initial value of {name!r} depends on itself.")
            return values[name]

        def resolve_name(use: Name) -> Any:
            if use.name in constants:
                return constants[use.name]
            if use.name in initialized_names and values.get(use.name, 0) is not None:
                return evaluate_line(
                    use.name
                )  # In its defining line, an output is its measurement.
            if use.name in self.hidden:
                return evaluate_line(use.name) if use.name in lines else rows.zeros
            return self.get_initial_cell(use.name, rows, first_row_lag)

        return {line.name: evaluate_line(line.name) for line in self.equation.starts}

    def get_initial_cell(self, name: str, rows: Rows, lag: int) -> Any:
        """Return the value that the column `name` has in an initial-value expression."""
        return rows.get_cell(self.get_column_index(name), lag)

    def classify_initial_states(self, states: Collection[str]) -> InitialStateKind:
        """Return `get_initial_state_kind` for a system with these states."""
        starts = {line.name: line.expression for line in self.equation.starts}
        unmeasured_states = [
            starts.get(name)
            for name in states
            if name not in self.outputs or not self.get_initial_rows(name)
        ]
        parameter_nodes = [Name(name) for name in self.starting_parameters or ()]
        if not unmeasured_states:
            return "measured"
        return "fitted" if all(start in parameter_nodes for start in unmeasured_states) else "fixed"

    def is_read_by_initial_value(self, output: str) -> bool:
        """Return whether an initial value is computed from the first row of `output`."""
        output_lines = [line for line in self.equation.starts if line.name == output]
        uses = (
            use
            for line in output_lines or self.equation.starts
            for use in find_names(line.expression)
        )
        return any(use.name == output for use in uses)
