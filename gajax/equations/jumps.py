"""Lines that make a state jump (doses and resets), and steady-state initial values.

The expression of such a line is the state's new value, so the analyses treat it like any other
line: `A += dose` stores A + dose, and `v = c when v > 30` stores where(v > 30, c, v).
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import permutations

from gajax.equations.algebra import negate_node
from gajax.equations.expression import (
    Call,
    Line,
    Name,
    Node,
    find_names,
    get_signed_terms,
    walk_tree,
)
from gajax.equations.tokens import truncate_text

STEADY = "steady"
JUMP_KINDS = ("dose", "reset")
_ORDERINGS = {">": 1, ">=": 1, "<": -1, "<=": -1}
_COMPARISONS = (*_ORDERINGS, "==", "!=")
# The event function's magnitude for a Boolean condition, large enough not to mask other factors.
_BOOLEAN_MAGNITUDE = 1e30


def create_jump_line(
    name: str, relation: str, value: Node, condition: Node | None, text: str
) -> Line:
    """Return the dose or reset line for the statement `name relation value when condition`."""
    if relation != "=":
        terms = get_signed_terms(value, 1 if relation == "+=" else -1)
        if (-1, Name(name)) in terms:  # B += new - B gives `new` exactly, however large B was.
            terms.remove((-1, Name(name)))
        else:
            terms.insert(0, (1, Name(name)))
        summands = tuple(term if sign > 0 else negate_node(term) for sign, term in terms)
        value = Call("+", summands) if len(summands) > 1 else next(iter(summands), 0.0)
    if condition is None:
        return Line("dose", name, value, text)
    return Line("reset", name, Call("where", (condition, value, Name(name))), text)


def get_condition_and_value(reset: Line) -> tuple[Node, Node]:
    """Return the trigger condition of `reset` and the value that it assigns."""
    assert isinstance(reset.expression, Call)
    return reset.expression.arguments[0], reset.expression.arguments[1]


def find_compared_names(condition: Node) -> Iterator[tuple[str, ...]]:
    """Yield the pairs of names that `condition` compares directly, each in both orders."""
    for node in walk_tree(condition):
        if isinstance(node, Call) and node.operation in _COMPARISONS:
            yield from permutations((x.name for x in node.arguments if isinstance(x, Name)), 2)


def create_event_function(condition: Node) -> Node:
    """Return an expression, smooth if possible, that rises through 0 as `condition` turns true."""
    if isinstance(condition, Call) and condition.operation in _ORDERINGS:
        left, right = condition.arguments[:: _ORDERINGS[condition.operation]]
        return Call("+", (left, negate_node(right)))
    if isinstance(condition, Call) and _is_boolean(condition):  # A product is "and", a sum "or".
        event_functions = tuple(map(create_event_function, condition.arguments))
        return Call("min" if condition.operation == "*" else "max", event_functions)
    return Call("where", (condition, _BOOLEAN_MAGNITUDE, -_BOOLEAN_MAGNITUDE))


def _is_boolean(node: Node) -> bool:
    if isinstance(node, Call) and node.operation in ("*", "+"):
        return all(map(_is_boolean, node.arguments))
    return isinstance(node, Call) and node.operation in _COMPARISONS


def validate_jumps(lines: Sequence[Line]) -> None:
    """Raise ValueError if a dose or reset targets a name that is not an ODE state."""
    states = [line.name for line in lines if line.kind == "rate"]
    for line in (line for line in lines if line.kind in JUMP_KINDS and line.name not in states):
        fix_message = f"The states are {', '.join(states)}. Add a line d{line.name}/dt = ..."
        if not states:
            fix_message = (
                "In a curve or a difference equation, add the dose as a term, with 0 for none, "
                "and write a reset with where(condition, if true, if false)."
            )
        raise ValueError(
            f"{truncate_text(line.text)!r} applies a jump to {line.name!r}, which is not a state "
            f"of a differential equation. {fix_message}"
        )


def extract_steady_starts(
    lines: Sequence[Line], used_names: Collection[str]
) -> tuple[list[Line], list[str]]:
    """Return `lines` with each steady(guess) replaced by its guess, and the states that use it.

    `steady` is an ordinary name if it is in `used_names` or appears anywhere else.
    """
    bare_flags = [line.kind == "start" and line.expression == Name(STEADY) for line in lines]
    other_lines = [line for line, is_bare in zip(lines, bare_flags, strict=True) if not is_bare]
    is_name = STEADY in used_names or any(
        STEADY in (line.name, *(use.name for use in find_names(line.expression)))
        for line in other_lines
    )
    states, new_lines, steady_states = {line.name for line in lines if line.kind == "rate"}, [], []
    for line, is_bare in zip(lines, bare_flags, strict=True):
        value = Call(STEADY, (0.0,)) if is_bare and states and not is_name else line.expression
        if isinstance(value, Call) and value.operation == STEADY and line.name in states:
            steady_states.append(line.name)
            value = value.arguments[0]
        if any(isinstance(node, Call) and node.operation == STEADY for node in walk_tree(value)):
            raise ValueError(
                f"{line.name!r} cannot start from a steady state. That requires a differential "
                f"equation, d{line.name}/dt = ..."
            )
        new_lines.append(line._replace(expression=value))
    return new_lines, steady_states


def find_transitive_uses(nodes: Iterable[Node], values: Mapping[str, Node]) -> list[Name]:
    """Return every use of a name in `nodes` and in the `values` lines that they depend on."""
    uses = [use for node in nodes for use in find_names(node)]
    unvisited_values = dict(values)
    for use in uses:  # The list is extended during iteration.
        if use.name in unvisited_values:
            uses += find_names(unvisited_values.pop(use.name))
    return uses
