"""Finds the discontinuities of an ODE that depend on time alone, so that steps can end there."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from gajax.equations.algebra import negate_node, validate_node_count
from gajax.equations.expression import Call, Name, Node, find_names
from gajax.equations.functions import OPERATIONS
from gajax.equations.jumps import find_transitive_uses
from gajax.equations.rewriting import replace_nodes

TIME = Name("t")
# Times within an integration interval. No name that a user writes has a backtick.
MIDPOINT_TIME = "`t"
AFTER_START = "`t1", "`t2"  # One and two rounding errors after the interval's start.
_ORDERINGS = ("<", "<=", ">", ">=")


class SwitchingFunction(NamedTuple):
    """A function of time at whose roots an expression is discontinuous."""

    expression: Node
    is_counter: bool  # If True, the roots are at every integer value, and not only at zero.


class TimeConditions:
    """Rewrites expressions so that each discontinuity in time is constant within an interval.

    Attributes:
        switch_times: The `T` of each comparison such as `t < T`.
        switching_functions: Those of all other discontinuities, inner ones first.
    """

    def __init__(self, values: Mapping[str, Node], is_constant: Callable[[Name], bool]) -> None:
        """`values` are the algebraic lines. `is_constant` holds for parameters and held inputs."""
        self.values, self.is_constant = values, is_constant
        self.switch_times: list[Node] = []
        self.switching_functions: list[SwitchingFunction] = []

    def depends_only_on_time(self, node: Node) -> bool:
        """Return whether `node` reads the time, and nothing else that changes between rows."""
        uses = [
            use for use in find_transitive_uses([node], self.values) if use.name not in self.values
        ]
        variables = {use for use in uses if not self.is_constant(use)}
        return bool(variables) and variables <= {TIME, Name(MIDPOINT_TIME)}

    def freeze_discontinuities(self, node: Node, is_trigger: bool = False) -> Node:
        """Return `node` with its time discontinuities evaluated at MIDPOINT_TIME, and record them.

        With `is_trigger`, an equality holds in an interval that starts at its root.
        """

        def freeze_call(call: Node) -> Node | None:
            is_jump = isinstance(call, Call) and OPERATIONS[call.operation].is_discontinuous
            if not (isinstance(call, Call) and is_jump and self.depends_only_on_time(call)):
                return None
            call = Call(call.operation, tuple(map(self._expand_time_dependencies, call.arguments)))
            if call.operation == "mod":
                return self.freeze_discontinuities(_rewrite_mod(*call.arguments), is_trigger)
            for argument in call.arguments:
                self.freeze_discontinuities(argument)
            self._record_discontinuity(call)
            if is_trigger and call.operation == "==":
                return _test_root_at_start(_subtract_nodes(*call.arguments))
            if is_trigger and any(map(_has_equality, call.arguments)):
                arguments = tuple(
                    self.freeze_discontinuities(operand, is_trigger) for operand in call.arguments
                )
                call = Call(call.operation, arguments)
            return _substitute_time(call, MIDPOINT_TIME)

        return replace_nodes(node, freeze_call)

    def _expand_time_dependencies(self, node: Node) -> Node:
        """Substitute the lines that read the time, and write each `mod` with `floor`."""

        def expand_node(subexpression: Node) -> Node | None:
            if not isinstance(subexpression, Name | Call) or not self.depends_only_on_time(
                subexpression
            ):
                return subexpression
            if isinstance(subexpression, Name) and subexpression.name in self.values:
                expanded_node = self._expand_time_dependencies(self.values[subexpression.name])
            elif isinstance(subexpression, Call) and subexpression.operation == "mod":
                expanded_node = _rewrite_mod(
                    *map(self._expand_time_dependencies, subexpression.arguments)
                )
            else:
                return None
            validate_node_count(expanded_node, "a condition on t")
            return expanded_node

        return replace_nodes(node, expand_node)

    def _record_discontinuity(self, call: Call) -> None:
        operation, (first_argument, *other_arguments) = call
        if operation in _ORDERINGS and TIME in call.arguments:
            switch_time = other_arguments[0] if first_argument == TIME else first_argument
            if TIME not in find_names(switch_time):
                self.switch_times += [switch_time] * (switch_time not in self.switch_times)
                return
        counter_expressions = {
            "floor": first_argument,
            "ceil": negate_node(first_argument),
            "round": Call("+", (first_argument, 0.5)),
        }
        expression = counter_expressions.get(
            operation,
            _subtract_nodes(first_argument, *other_arguments)
            if other_arguments
            else first_argument,
        )
        function = SwitchingFunction(expression, operation in counter_expressions)
        self.switching_functions += [function] * (function not in self.switching_functions)


def _subtract_nodes(left: Node, right: Node) -> Node:
    return Call("+", (left, negate_node(right)))


def _rewrite_mod(value: Node, period: Node) -> Node:
    return _subtract_nodes(value, Call("*", (period, Call("floor", (Call("/", (value, period)),)))))


def _substitute_time(node: Node, name: str) -> Node:
    return replace_nodes(node, lambda subexpression: Name(name) if subexpression == TIME else None)


def _has_equality(node: Node) -> bool:
    return isinstance(node, Call) and (
        node.operation == "==" or any(map(_has_equality, node.arguments))
    )


def _test_root_at_start(function: Node) -> Node:
    """Return a condition: `function`, extrapolated back to the interval's start, is zero there."""
    first_value, second_value = (_substitute_time(function, name) for name in AFTER_START)
    tolerance = Call("*", (3.0, Call("abs", (_subtract_nodes(second_value, first_value),))))
    return Call("<=", (Call("abs", (first_value,)), tolerance))
