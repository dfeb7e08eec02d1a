"""Differential equations written as text."""

from collections.abc import Callable, Sequence
from typing import Any

from gajax.equations.equation import Equation
from gajax.equations.expression import Call, Name, Node, evaluate_expression, find_names, walk_tree
from gajax.equations.functions import OPERATIONS
from gajax.equations.jumps import find_transitive_uses
from gajax.equations.time_conditions import AFTER_START, MIDPOINT_TIME, TimeConditions
from gajax.models.ode.integrators import StateVector
from gajax.models.ode.jumps import Jumps
from gajax.models.ode.system import ContinuousSystem, Inputs, Scheme
from gajax.models.symbolic import SymbolicSystem
from gajax.models.system import InitialStateKind, Params, Rows


class DifferentialSystem(SymbolicSystem, ContinuousSystem):
    """A system defined by an equation with lines such as dx/dt = ..."""

    def __init__(self, equation: Equation, scheme: Scheme) -> None:
        super().__init__(equation, scheme)
        self.scheme = scheme
        self.states = tuple(line.name for line in equation.rates)
        self.delays: list[Node] = list(
            dict.fromkeys(use.delay for use in equation.uses if use.delay is not None)
        )
        self.has_feedback = any(name in self.outputs for name in self.states)
        initialized_names = {line.name for line in equation.starts}
        uninitialized_states = (
            []
            if scheme.at_rest
            else [name for name in self.states if name not in initialized_names]
        )
        self.measured_starts = tuple(uninitialized_states)
        self.steady_starts = equation.steady_starts
        is_time_invariant = all(use.name != "t" for use in equation.uses)
        if initialized_names >= set(self.states) and not (
            is_time_invariant and initialized_names == {*self.steady_starts}
        ):
            self.start_columns = self._find_initial_value_columns()
        self.constants = {line.name for line in equation.constants}
        values = {line.name: line.expression for line in equation.values}
        self.time_conditions = conditions = TimeConditions(values, self._is_held)
        dynamic_expressions = [line.expression for line in (*equation.rates, *equation.jumps)]
        dynamic_names = {
            *self.states,
            *(use.name for use in find_transitive_uses(dynamic_expressions, values)),
        }
        self.frozen_expressions = {
            name: conditions.freeze_discontinuities(expression)
            if name in dynamic_names
            else expression
            for _, name, expression, *_ in (*equation.values, *equation.rates)
        }
        self.has_jumps = any(
            isinstance(node, Call)
            and OPERATIONS[node.operation].is_discontinuous
            and not conditions.depends_only_on_time(node)
            for expression in self.frozen_expressions.values()
            for node in walk_tree(expression)
        )

        if hidden_states := [name for name in uninitialized_states if name not in self.outputs]:
            raise ValueError(
                f"{hidden_states[0]!r} is not measured, so it requires an initial value. Add a "
                f"line such as {hidden_states[0]}(0) = 0, or {hidden_states[0]}(0) = "
                f"{hidden_states[0]}0 to fit it."
            )
        if non_states := initialized_names - set(self.states):
            raise ValueError(
                f"{min(non_states)!r} has an initial value, but no differential equation."
            )
        for use in equation.uses:
            self._validate_delay(use)
        self.data_initialized_outputs = {
            name for name in self.outputs if self.get_initial_rows(name)
        }
        if equation.jumps:
            self.jumps = Jumps(self)
            self.sparse_inputs = self.jumps.sparse_inputs
        self.switching_functions = tuple(conditions.switching_functions)
        self.has_switches = bool(conditions.switch_times or self.switching_functions)
        self.has_fitted_period = any(
            use.name in self.shapes
            for expression, is_counter in self.switching_functions
            for node in walk_tree(expression)
            if (is_counter and node is expression) or _is_oscillation(node)
            for use in find_transitive_uses([node], values)
        )
        has_resets = self.jumps is not None and bool(self.jumps.resets)
        self.is_reversible = not (
            self.delays or self.has_switches or has_resets or scheme.integrator.is_adaptive
        )

    def _find_initial_value_columns(self) -> frozenset[str]:
        lines = {line.name: line for line in (*self.equation.values, *self.equation.starts)}
        columns, pending_lines = set(), list(self.equation.starts)
        visited_lines = set(pending_lines)
        while pending_lines:
            line = pending_lines.pop()
            for use in find_names(line.expression):
                is_computed = use.name in self.hidden or use.name in self.states
                if use.name in self.inputs or (
                    use.name in self.outputs and (use.name == line.name or not is_computed)
                ):
                    columns.add(use.name)
                elif use.name in lines and lines[use.name] not in visited_lines:
                    visited_lines.add(lines[use.name])
                    pending_lines.append(lines[use.name])
        return frozenset(columns)

    def _validate_delay(self, use: Name) -> None:
        if use.lag or use.lag_parameter:
            raise ValueError(
                f"A differential equation cannot read {use.name!r} by its sample index. For a dead "
                f"time write {use.name}(t - delay)."
            )
        if use.delay is None:
            return
        if use.name not in self.inputs:
            raise ValueError(f"Only an input can have a dead time, and {use.name!r} is not one.")
        for delay_use in find_names(use.delay):
            if not self.is_constant(delay_use):
                raise ValueError(
                    f"The dead time of {use.name!r} depends on {delay_use.name!r}. "
                    "It may contain only parameters and numbers."
                )

    def get_initial_rows(self, output: str) -> Sequence[int]:
        return (
            [0] if output in self.measured_starts or self.is_read_by_initial_value(output) else []
        )

    def get_initial_state_kind(self) -> InitialStateKind:
        # A delayed input or dose is a state that no row holds.
        return "fixed" if self.delays else self.classify_initial_states(self.states)

    def compute_initial_states(self, params: Params, rows: Rows) -> Sequence[Any]:
        values = self.compute_initial_values(params, rows, 0, self.states)
        values |= {name: self.get_initial_cell(name, rows, 0) for name in self.measured_starts}
        return [values.get(name, 0.0) for name in self.states]

    def get_initial_cell(self, name: str, rows: Rows, lag: int) -> Any:
        if name == "t":
            return self.get_time(rows)
        return super().get_initial_cell(
            name, rows, -1 if self.steady_starts else lag
        )  # Read a data row.

    def compute_dead_times(self, params: Params, rows: Rows) -> StateVector:
        return tuple(self.evaluate_constant(delay, params) + rows.zeros for delay in self.delays)

    def compute_switch_times(self, params: Params, rows: Rows) -> StateVector:
        resolve_name = self.create_held_resolver(params, rows)
        return tuple(
            evaluate_expression(x, resolve_name) + rows.zeros
            for x in self.time_conditions.switch_times
        )

    def create_held_resolver(self, params: Params, rows: Rows) -> Callable[[Name], Any]:
        lines = self.time_conditions.values
        held_expressions = [
            *self.time_conditions.switch_times,
            *(x for x, _ in self.switching_functions),
        ]
        required_names, named_values = (
            {use.name for use in find_transitive_uses(held_expressions, lines)},
            dict(params),
        )

        def resolve_name(use: Name) -> Any:
            return (
                named_values[use.name]
                if use.name in named_values
                else rows.get_cell(self.get_column_index(use.name))
            )

        for name in (name for name in lines if name in required_names):
            named_values[name] = evaluate_expression(lines[name], resolve_name)
        return resolve_name

    def compute_rates(self, params: Params, state: StateVector, inputs: Inputs) -> Sequence[Any]:
        resolve_name = self.create_name_resolver(params, state, inputs)
        return [
            evaluate_expression(self.frozen_expressions[name], resolve_name) for name in self.states
        ]

    def compute_outputs(self, params: Params, state: StateVector, inputs: Inputs) -> Sequence[Any]:
        resolve_name = self.create_name_resolver(params, state, inputs)
        return [resolve_name(Name(name)) for name in (*self.outputs, *self.extras)]

    def is_constant(self, node: Node) -> bool:
        """Return whether `node` contains only parameters and numbers."""
        return all(
            use.name in self.shapes or use.name in self.constants for use in find_names(node)
        )

    def _is_held(self, use: Name) -> bool:
        """Return whether `use` is a parameter, or an input that is constant between rows."""
        is_input = use.name in self.inputs and use.name != "t" and not self.scheme.interpolates
        return (is_input or use.name in self.shapes) and use.delay is None

    def evaluate_constant(self, node: Node, params: Params) -> Any:
        """Return the value of `node`, an expression of parameters and numbers."""
        named_values = self.compute_constants(params)
        return evaluate_expression(node, lambda use: named_values[use.name])

    def create_name_resolver(self, params: Params, state: StateVector, inputs: Inputs) -> Any:
        """Return a function that gives the value of any name at `state` and `inputs`."""
        named_values = dict.fromkeys((MIDPOINT_TIME, *AFTER_START), inputs("t", None))
        named_values |= {**params, **dict(zip(self.states, state, strict=True))}

        def resolve_name(use: Name) -> Any:
            if use.name in named_values:
                return named_values[use.name]
            return inputs(use.name, None if use.delay is None else self.delays.index(use.delay))

        for line in self.equation.values:
            named_values[line.name] = evaluate_expression(
                self.frozen_expressions[line.name], resolve_name
            )
        return resolve_name


def _is_oscillation(node: Node) -> bool:
    return isinstance(node, Call) and node.operation in ("sin", "cos", "tan")
