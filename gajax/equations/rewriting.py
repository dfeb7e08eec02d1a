"""Node substitution in expression trees, and time alignment of helper lines."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
lazy from scipy.sparse import coo_array, csgraph

from gajax.equations.expression import Call, Line, Name, Node, find_names


def replace_nodes(node: Node, get_replacement: Callable[[Node], Node | None]) -> Node:
    """Return `node` with each subtree replaced by `get_replacement(subtree)` unless it is None."""
    if (replacement := get_replacement(node)) is not None:
        return replacement
    if isinstance(node, Call):
        return Call(
            node.operation,
            tuple(replace_nodes(argument, get_replacement) for argument in node.arguments),
        )
    return node


def align_helper_lags(lines: Sequence[Line], hidden_names: Collection[str]) -> list[Line]:
    """Give a line such as x[k+1] = ... a copy of each helper quantity that it reads at k.

    That line is stored as x[k] = ..., so it would read the helper's lagged value, initially zero.
    """
    if not any(line.lead for line in lines):
        return list(lines)
    initialized_names = {line.name for line in lines if line.kind == "start"}
    helpers = {
        line.name: line
        for line in lines
        if line.kind == "value" and not line.lead and line.name in hidden_names
        and line.name not in initialized_names
    }  # fmt: skip
    for name in _find_recursive_helpers(helpers):
        del helpers[name]
    pending_lags: list[
        tuple[str, int]
    ] = []  # A queue, as a chain of helpers may be thousands long.

    def create_replacer(lag: int, shift: int) -> Callable[[Node], Node | None]:
        def replace_helper(node: Node) -> Node | None:
            if not isinstance(node, Name):
                return None
            node = node._replace(lag=node.lag + shift)
            if node.name not in helpers or node.lag != lag or node.lag_parameter:
                return node
            pending_lags.append((node.name, lag))
            return Name(f"{node.name}`{lag}")

        return replace_helper

    lines = [
        line._replace(expression=replace_nodes(line.expression, create_replacer(line.lead, 0)))
        if line.lead
        else line
        for line in lines
    ]
    copies: dict[str, Line] = {}
    for name, lag in pending_lags:
        if (copy_name := f"{name}`{lag}") not in copies:
            expression = replace_nodes(helpers[name].expression, create_replacer(lag, lag))
            copies[copy_name] = helpers[name]._replace(name=copy_name, expression=expression)
    return [*lines, *copies.values()]


def _find_recursive_helpers(helpers: dict[str, Line]) -> list[str]:
    """Return the `helpers` that depend on themselves, directly or indirectly, and so have state."""
    indices = {name: i for i, name in enumerate(helpers)}
    edges = [
        (indices[name], indices[use.name])
        for name, line in helpers.items()
        for use in find_names(line.expression)
        if use.name in indices
    ]
    if all(source > target for source, target in edges):  # Already in dependency order; skip SciPy.
        return []
    graph = coo_array((np.ones(len(edges)), tuple(np.transpose(edges))), (len(indices),) * 2)
    components = csgraph.connected_components(graph, connection="strong")[1]
    cyclic_components = {
        components[source] for source, target in edges if components[source] == components[target]
    }
    return [name for name in helpers if components[indices[name]] in cyclic_components]
