"""Sinking of a loop's small, loop-invariant array views into its body.

XLA creates a separate fusion for each array that enters a loop, and every fusion takes milliseconds
to compile. In the body, a slice or a broadcast becomes an index expression in its consumer.
"""

from typing import Any

from jax.extend.core import Var

from gajax.backend.hoisting import filter_variables

_VIEW_PRIMITIVES = frozenset({"broadcast_in_dim", "reshape", "slice", "squeeze", "transpose"})
_MAX_VIEW_SIZE = 256  # If XLA does copy a view in each iteration, this size is cheap.


def sink_views(program: Any) -> Any:
    """Return an equivalent closed jaxpr, with views moved into the innermost `while` loops."""
    return _rewrite_program(program, program.jaxpr.invars, [])


def _rewrite_program(program: Any, inputs: list[Any], prologue: list[Any]) -> Any:
    """Return `program` with new `inputs`, the `prologue` equations prepended, and views sunk."""
    jaxpr, equations = program.jaxpr, []
    views: dict[Any, list[Any]] = {}  # The equations that derive each view from its source array.
    for equation in (*prologue, *jaxpr.eqns):
        if equation.primitive.name in _VIEW_PRIMITIVES and len(equation.invars) == 1:
            (source,), (view,) = equation.invars, equation.outvars
            views[view] = [*(views.get(source, []) if isinstance(source, Var) else []), equation]
        is_loop = equation.primitive.name == "while"
        equations.append(_sink_into_loop(equation, views) if is_loop else equation)

    live_variables, live_equations = set(filter_variables(jaxpr.outvars)), []
    for equation in reversed(equations):
        if equation.primitive.name not in _VIEW_PRIMITIVES or equation.outvars[0] in live_variables:
            live_variables.update(filter_variables(equation.invars))
            live_equations.append(equation)
    debug_info = jaxpr.debug_info.with_unknown_names()
    return program.replace(
        jaxpr=jaxpr.replace(invars=inputs, eqns=live_equations[::-1], debug_info=debug_info)
    )


def _sink_into_loop(loop: Any, views: dict[Any, list[Any]]) -> Any:
    body, start = loop.params["body_jaxpr"], loop.params["cond_nconsts"]
    constant_count = loop.params["body_nconsts"]
    constants = {}  # Keyed by the variable in the body.
    sunk_equations: dict[Any, Any] = {}  # Keyed by result, as views may share equations.
    for outer_variable, inner_variable in zip(
        loop.invars[start : start + constant_count], body.jaxpr.invars, strict=False
    ):
        if not (
            isinstance(outer_variable, Var)
            and outer_variable in views
            and _get_size(outer_variable) <= _MAX_VIEW_SIZE
        ):
            constants[inner_variable] = outer_variable
            continue
        *leading_equations, last_equation = view_equations = views[outer_variable]
        constants |= {source: source for source in filter_variables(view_equations[0].invars)}
        sunk_equations |= {equation.outvars[0]: equation for equation in leading_equations}
        sunk_equations[inner_variable] = last_equation.replace(outvars=[inner_variable])
    body = _rewrite_program(
        body, [*constants, *body.jaxpr.invars[constant_count:]], [*sunk_equations.values()]
    )
    return loop.replace(
        invars=[*loop.invars[:start], *constants.values(), *loop.invars[start + constant_count :]],
        params=loop.params | {"body_jaxpr": body, "body_nconsts": len(constants)},
    )


def _get_size(variable: Any) -> int:
    return variable.aval.size
