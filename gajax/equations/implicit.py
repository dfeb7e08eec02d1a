"""Rewrites implicit lines, which depend on their own value, so that each is solved for it."""

from collections.abc import Collection, Sequence
from graphlib import CycleError, TopologicalSorter

from gajax.equations.algebra import (
    add_nodes,
    inline_lines,
    negate_node,
    replace_names,
    solve_linear,
)
from gajax.equations.expression import Call, Line, Name, Node, find_names
from gajax.equations.functions import ROOT_OPERATION
from gajax.equations.tokens import truncate_text


def solve_for_name(residual: Node, name: str, text: str) -> Node:
    """Return an expression for the root of `residual` in `name`, in closed form if it is linear."""
    residual = replace_names(residual, lambda use: Name(name) if use.name == name else None)
    if (value := solve_linear(residual, name)) is not None:
        return value
    if solve_linear(add_nodes([residual, Name(name)]), name) is not None:
        raise ValueError(
            f"{name!r} cancels out of {truncate_text(text)!r}. A line is an equality, not an "
            f"assignment. Rename the new value, or for the previous sample write {name}[k-1]."
        )
    return Call(ROOT_OPERATION, (Name(name), residual))


def solve_algebraic_loops(lines: Sequence[Line], outputs: Collection[str]) -> list[Line]:
    """Return `lines` with each algebraic loop solved for one name, preferably one of `outputs`."""
    value_lines = {line.name: line for line in lines if line.kind == "value"}
    while loop := _find_loop(value_lines):
        for name in sorted(loop, key=lambda name: name not in outputs):
            other_lines = {
                other_name: value_lines[other_name] for other_name in loop if other_name != name
            }
            if len(inlined_lines := inline_lines(other_lines, lambda _: True)) == len(other_lines):
                break
        else:
            raise ValueError(
                f"{', '.join(map(repr, loop))} have a cyclic dependency, and the solver supports "
                "only one unknown. Eliminate the others, or define one by a fast differential "
                "equation."
            )
        line = value_lines[name]
        value = replace_names(
            line.expression,
            lambda use, inlined_lines=inlined_lines: inlined_lines.get(use.name),  # type: ignore[misc]
        )
        residual = add_nodes([Name(name), negate_node(value)])
        value_lines[name] = line._replace(expression=solve_for_name(residual, name, line.text))
    return [value_lines[line.name] if line.kind == "value" else line for line in lines]


def get_dependencies(line: Line) -> list[str]:
    """Return the names whose current values `line` is computed from."""
    is_solved = isinstance(line.expression, Call) and line.expression.operation == ROOT_OPERATION
    uses = (use for use in find_names(line.expression) if not use.lag and not use.lag_parameter)
    return [use.name for use in uses if not (is_solved and use.name == line.name)]


def _find_loop(value_lines: dict[str, Line]) -> list[str]:
    """Return the names in one strongly connected component with a cycle, or [] if there is none."""
    graph = {
        name: [x for x in get_dependencies(line) if x in value_lines]
        for name, line in value_lines.items()
    }
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        start = error.args[1][0]
        reverse_graph: dict[str, list[str]] = {name: [] for name in graph}
        for name, dependencies in graph.items():
            for dependency in dependencies:
                reverse_graph[dependency].append(name)
        component = _find_reachable(graph, start) & _find_reachable(reverse_graph, start)
        return [name for name in value_lines if name in component]
    return []


def _find_reachable(graph: dict[str, list[str]], start: str) -> set[str]:
    visited_names, stack = {start}, [start]
    while stack:
        new_names = set(graph[stack.pop()]) - visited_names
        visited_names |= new_names
        stack += new_names
    return visited_names
