"""Rewrites equations in textbook notation so that each line assigns one name or its rate.

A derivative is a name with primes, and an input of a transfer function is a call of `SIGNAL`.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NoReturn

from gajax.equations.algebra import (
    Relation,
    inline_lines,
    multiply_nodes,
    replace_names,
    solve_linear,
    validate_node_count,
)
from gajax.equations.complex_numbers import split_complex_lines
from gajax.equations.expression import Call, Line, Name, Node, find_names, walk_tree
from gajax.equations.implicit import solve_for_name
from gajax.equations.rewriting import replace_nodes
from gajax.equations.tokens import truncate_text
from gajax.equations.transfer_functions import DERIVATIVE_OPERATOR, MAX_ORDER, TransferFunction
from gajax.parameters import Bounds, Param

SIGNAL = "signal"  # u(s) is SIGNAL(u, s).

Item = Line | Relation


def to_explicit_form(items: Sequence[Item], columns: Collection[str], at_rest: bool) -> list[Line]:
    """Return explicit lines equivalent to `items`. `at_rest` makes missing initial values zero."""
    items = _reduce_to_first_order(list(items), columns, at_rest)
    items = _expand_transfer_functions(items, columns, at_rest)
    lines = [
        _solve_relation(item, columns) if isinstance(item, Relation) else item for item in items
    ]
    for line in lines:
        validate_node_count(line.expression, line.text)
    return split_complex_lines(lines, columns)


def is_implicit_initial_value(parameter: str) -> bool:
    """Return whether `parameter` is a derivative's initial value that has no explicit line."""
    return parameter.endswith("'(0)")


def create_initial_value_params(
    names: Iterable[str], bounds: Bounds, experiment_count: int
) -> dict[str, Param]:
    """Return a per-experiment `Param` for each implicit initial value that `bounds` omits.

    Bounds given for all parameters at once do not apply to these.
    """
    named_bounds = bounds if isinstance(bounds, Mapping) else {}
    unbounded_names = (
        name for name in names if is_implicit_initial_value(name) and name not in named_bounds
    )
    return dict.fromkeys(unbounded_names, Param(per_experiment=experiment_count > 1))


def _to_relation(item: Item) -> Relation:
    if isinstance(item, Relation):
        return item
    left = Name(item.name + "'" * (item.kind == "rate"))
    return Relation(left, item.expression, item.text, item.lead)


def _is_defining_statement(item: Item) -> bool:
    return isinstance(item, Relation) or item.kind in ("value", "rate")


def _raise_unsolvable(message: str, item: Item) -> NoReturn:
    raise ValueError(f"Cannot solve {truncate_text(item.text)!r}. {message}")


def _solve_relation(relation: Relation, columns: Collection[str]) -> Line:
    """Solve `relation` for the latest sample on its left side, or for the only column there."""
    uses = [use for use in find_names(relation.left) if not (use.lag or use.lag_parameter)]
    samples = [use.name for use in uses if use.timed]
    names = samples[:1] or [*{use.name for use in uses if use.name in columns}]
    if not find_names(relation.left):
        _raise_unsolvable(
            "The unknown must be on the left side. It may also appear on the right, as in x = "
            "total - x^2/K.",
            relation,
        )
    if len(names) != 1:
        _raise_unsolvable(
            "Its left side must contain one output, as y, y[k] or dy/dt. Move all other columns "
            "to the right, and name the variable of integration t.",
            relation,
        )
    value = solve_linear(relation.residual, names[0])
    if value is None and samples:
        _raise_unsolvable(f"It is not linear in {names[0]!r}. Solve it for that sample.", relation)
    value = solve_for_name(relation.residual, names[0], relation.text) if value is None else value
    return Line("value", names[0], value, relation.text, relation.lead)


def _get_derivative_order(name: str) -> int:
    return len(name) - len(name.rstrip("'"))


def _find_derivatives(node: Node) -> list[str]:
    """Return the names with primes in `node`, highest order first."""
    names = dict.fromkeys(use.name for use in find_names(node) if use.name.endswith("'"))
    return sorted(names, key=_get_derivative_order, reverse=True)


def _get_lower_derivatives(derivative: str) -> list[str]:
    """Return the lower-order names of `derivative`: y and y' for y''."""
    return [
        derivative[:-order_reduction]
        for order_reduction in range(_get_derivative_order(derivative), 0, -1)
    ]


def _reduce_to_first_order(
    items: list[Item], columns: Collection[str], at_rest: bool
) -> list[Item]:
    odes, other_items = _extract_odes(items)
    defined_names = {
        *odes,
        *(state for unknown in odes for state in _get_lower_derivatives(unknown)),
    }
    for item in other_items:
        for name in set(_find_derivatives(_to_relation(item).right)) - defined_names:
            _raise_unsolvable(
                f"No line defines {name}, which exceeds the order of its equation.", item
            )
    for unknown, ode in list(odes.items()):
        if undefined_derivatives := [
            name for name in _find_derivatives(ode.residual) if name not in defined_names
        ]:
            if undefined_derivatives[0].rstrip("'") in defined_names:
                _raise_unsolvable(
                    f"{undefined_derivatives[0]} exceeds the order of its equation.", ode
                )
            transfer_function = _to_transfer_function(
                odes.pop(unknown), unknown.rstrip("'"), columns
            )
            other_items = _add_state_lines(
                transfer_function, other_items, at_rest or transfer_function.output not in columns
            )
    values = dict(_eliminate_derivatives(odes))
    right_sides = (*values.values(), *(_to_relation(item).right for item in other_items))
    used_derivatives = {name for node in right_sides for name in _find_derivatives(node)}
    initialized_names = {
        item.name for item in other_items if isinstance(item, Line) and item.kind == "start"
    }
    lines: list[Item] = []
    for unknown, value in values.items():
        text, states = odes[unknown].text, _get_lower_derivatives(unknown)
        if unknown in used_derivatives:
            lines.append(Line("value", unknown, value, text))
        rates = [*map(Name, states[1:]), Name(unknown) if unknown in used_derivatives else value]
        lines += [Line("rate", *pair, text) for pair in zip(states, rates, strict=True)]
        for state in (state for state in states[1:] if state not in initialized_names):
            lines.append(Line("start", state, 0.0 if at_rest else Name(f"{state}(0)"), text))
    return [*lines, *other_items]


def _extract_odes(items: list[Item]) -> tuple[dict[str, Relation], list[Item]]:
    """Return the relation that defines each state's highest derivative, and the other `items`."""
    derivatives_by_index: dict[int, str] = {}
    assigned_states: set[str] = set()
    # Explicit rates are assigned first. F = m*x'' also defines x'', unless another line does.
    for phase in ("rate", "left", "right"):
        for index, item in enumerate(items):
            is_rate = isinstance(item, Line) and item.kind == "rate"
            if (
                index in derivatives_by_index
                or not _is_defining_statement(item)
                or (phase == "rate" and not is_rate)
            ):
                continue
            left, right = _to_relation(item)[:2]
            names = _find_derivatives(right if phase == "right" else left)
            if unassigned_names := [
                name for name in names if name.rstrip("'") not in assigned_states
            ]:
                if _get_derivative_order(unassigned_names[0]) > MAX_ORDER:
                    _raise_unsolvable(f"The limit on a derivative's order is {MAX_ORDER}.", item)
                derivatives_by_index[index] = unassigned_names[0]
                assigned_states.add(unassigned_names[0].rstrip("'"))
            elif phase == "right" and (left_derivatives := _find_derivatives(left)):
                _raise_unsolvable(
                    f"The rate of {_get_lower_derivatives(left_derivatives[0])[0]!r} is set twice.",
                    item,
                )
    odes = {
        derivatives_by_index[index]: _to_relation(items[index])
        for index in sorted(derivatives_by_index)
    }
    return odes, [item for index, item in enumerate(items) if index not in derivatives_by_index]


def _eliminate_derivatives(odes: dict[str, Relation]) -> Iterator[tuple[str, Node]]:
    """Solve `odes` by Gaussian elimination, as each may contain the others' highest derivatives."""
    residuals = {unknown: ode.residual for unknown, ode in odes.items()}
    for unknown, ode in odes.items():
        validate_node_count(residual := residuals.pop(unknown), ode.text)
        value = solve_linear(residual, unknown)
        if value is None:
            _raise_unsolvable(
                f"It is implicit, as it is not linear in {unknown}. Solve it for {unknown}.", ode
            )
        if residuals.keys() & set(_find_derivatives(value)):
            substitution = {Name(unknown): value}
            residuals = {
                name: replace_names(other_residual, substitution.get)
                for name, other_residual in residuals.items()
            }
        yield unknown, value


def _to_transfer_function(ode: Relation, output: str, columns: Collection[str]) -> TransferFunction:
    """Convert a linear `ode` with an input's derivative, which no state provides."""

    def replace_derivative(use: Name) -> Node:
        base_name = use._replace(name=use.name.rstrip("'"))
        power = (
            Call("^", (Name(DERIVATIVE_OPERATOR), float(_get_derivative_order(use.name))))
            if _get_derivative_order(use.name)
            else 1.0
        )
        return multiply_nodes(power, Name(output) if base_name.name == output else base_name)

    relation = Relation(
        replace_names(ode.left, replace_derivative),
        replace_names(ode.right, replace_derivative),
        ode.text,
    )
    return TransferFunction(relation, output, DERIVATIVE_OPERATOR, {*columns, "t"})


def _add_state_lines(
    transfer_function: TransferFunction, items: list[Item], at_rest: bool
) -> list[Item]:
    """Return `items` and the lines of `transfer_function`, which absorb its initial values."""
    names = [
        transfer_function.output + "'" * i for i in range(len(transfer_function.denominator) - 1)
    ]
    starts: dict[str, Node | None] = dict.fromkeys(names)
    other_items = []
    for item in items:
        if isinstance(item, Line) and item.kind == "start" and item.name in starts:
            starts[item.name] = item.expression
        else:
            other_items.append(item)
    return [*other_items, *transfer_function.to_differential_lines([*starts.values()], at_rest)]


def _find_signals(node: Node) -> list[list[Name]]:
    """Return the names [u, s] of each u(s) in `node`."""
    return [find_names(x) for x in walk_tree(node) if isinstance(x, Call) and x.operation == SIGNAL]


def _expand_transfer_functions(
    items: list[Item], columns: Collection[str], at_rest: bool
) -> list[Item]:
    signals = [_find_signals(_to_relation(item).residual) for item in items]
    transfer_items = [
        item for item, item_signals in zip(items, signals, strict=True) if item_signals
    ]
    other_items = [
        item for item, item_signals in zip(items, signals, strict=True) if not item_signals
    ]
    if not transfer_items:
        return items
    variable, *other_variables = {
        operator.name for item_signals in signals for _, operator in item_signals
    }
    if other_variables or not all(
        isinstance(x, Relation) or x.kind == "value" for x in transfer_items
    ):
        _raise_unsolvable(
            "Write transfer functions in s or in z, each on a line with an '='.", transfer_items[0]
        )

    def resolve_column(name: str) -> str:  # Y(s) is the transform of y.
        return name.lower() if name not in columns and name.lower() in columns else name

    def strip_signal_calls(node: Node) -> Node:
        def replace_signal(child: Node) -> Node | None:
            is_signal = isinstance(child, Call) and child.operation == SIGNAL
            return Name(resolve_column(find_names(child)[0].name)) if is_signal else None

        return replace_nodes(node, replace_signal)

    # Blocks, such as G = 1/(s + 1), and internal signals are inlined where they are used.
    internal_signals = {x.name for x in transfer_items if isinstance(x, Line)}
    internal_signals -= {
        use.name for item in other_items for use in find_names(_to_relation(item).right)
    }
    used_names = {use.name for item in items for use in find_names(_to_relation(item).right)}
    used_names |= {use.name for x in items if isinstance(x, Relation) for use in find_names(x.left)}
    helpers = {
        x.name: x._replace(expression=strip_signal_calls(x.expression))
        for x in items
        if isinstance(x, Line) and x.kind == "value" and x.name in used_names
        and resolve_column(x.name) not in columns
        and (x.name in internal_signals or x in other_items)
    }  # fmt: skip
    blocks = inline_lines(
        helpers,
        lambda line: line.name in internal_signals or Name(variable) in walk_tree(line.expression),
    )
    signal_names = {
        *columns,
        "t",
        *(resolve_column(x.name) for item_signals in signals for x, _ in item_signals),
    }
    signal_names -= {variable, *blocks}
    other_items = [x for x in other_items if not (isinstance(x, Line) and x.name in blocks)]
    for item in (x for x in transfer_items if not (isinstance(x, Line) and x.name in blocks)):
        left, right, text, _ = _to_relation(item)
        if isinstance(item, Line):
            left = Call(SIGNAL, (left, Name(variable)))
        match left:
            case Call("/", (numerator, denominator)) if _find_signals(
                denominator
            ):  # y(s)/u(s) = ...
                left, right = numerator, multiply_nodes(right, denominator)
        if not _find_signals(left):
            _raise_unsolvable(f"Its left side must contain the output, as y({variable}).", item)
        output = resolve_column(_find_signals(left)[0][0].name)
        left, right = (
            replace_names(strip_signal_calls(x), lambda y: blocks.get(y.name))
            for x in (left, right)
        )
        transfer_function = TransferFunction(
            Relation(left, right, text), output, variable, signal_names
        )
        if variable == "z":
            other_items += transfer_function.to_difference_lines()
        else:
            other_items = _add_state_lines(
                transfer_function, other_items, at_rest or output not in columns
            )
    return other_items
