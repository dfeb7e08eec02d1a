"""Hoisting of carry-independent work out of GPU loops, vectorized over all iterations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.core import eval_jaxpr
from jax.extend.core import Var


def scan_with_hoisting(function: Callable[[Any, Any], Any], carry: Any, xs: jax.Array) -> Any:
    """Compute `lax.scan(function, carry, xs)`, with carry-independent equations hoisted.

    Each operation in a loop is a kernel launch. In a generation, half of them draw random numbers.
    """
    program, shapes = jax.make_jaxpr(function, return_shape=True)(carry, xs[0])
    jaxpr = program.jaxpr
    *carry_variables, x = jaxpr.invars
    carry_dependents, x_dependents = (
        _find_dependents(jaxpr.eqns, carry_variables),
        _find_dependents(jaxpr.eqns, [x]),
    )
    hoisted_variables = x_dependents - carry_dependents
    hoisted_equations = [
        equation for equation in jaxpr.eqns if carry_dependents.isdisjoint(equation.outvars)
    ]
    # An equation that depends on neither is constant. It also stays in the loop, where it fuses
    # with its consumer.
    loop_equations = [
        equation for equation in jaxpr.eqns if hoisted_variables.isdisjoint(equation.outvars)
    ]
    loop_inputs = [
        *(atom for equation in loop_equations for atom in equation.invars),
        *jaxpr.outvars,
    ]
    precomputed_variables = list(
        dict.fromkeys(v for v in filter_variables(loop_inputs) if v in hoisted_variables)
    )

    evaluate = partial(evaluate_equations, program)

    def run_iteration(carry: Any, hoisted_values: Any) -> Any:
        results = evaluate(
            loop_equations,
            carry_variables + precomputed_variables,
            jaxpr.outvars,
            *jax.tree.leaves(carry),
            *hoisted_values,
        )
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return lax.scan(
        run_iteration,
        carry,
        jax.vmap(lambda row: evaluate(hoisted_equations, [x], precomputed_variables, row))(xs),
        len(xs),
    )


def get_scan_slices(scan: Any) -> tuple[slice, slice, slice]:
    """Return the slices of the `scan` equation's arguments: constants, carry and scanned arrays."""
    # The parameter names differ between JAX versions, but a scanned array always has one more axis.
    body = scan.params["jaxpr"]
    carry_count, carry_end = (
        sum(
            atom.aval.ndim == body_aval.ndim
            for atom, body_aval in zip(*atoms_and_avals, strict=True)
        )
        for atoms_and_avals in ((scan.outvars, body.out_avals), (scan.invars, body.in_avals))
    )
    return (
        slice(carry_end - carry_count),
        slice(carry_end - carry_count, carry_end),
        slice(carry_end, None),
    )


def evaluate_equations(
    program: Any, equations: Any, inputs: Any, outputs: Any, *values: Any
) -> Any:
    """Evaluate some `equations` of the closed jaxpr `program`, with `values` bound to `inputs`."""
    debug_info = program.jaxpr.debug_info.with_unknown_names()
    sub_jaxpr = program.jaxpr.replace(
        eqns=equations, invars=inputs, outvars=outputs, debug_info=debug_info
    )
    return eval_jaxpr(sub_jaxpr, program.consts, *values)


def filter_variables(atoms: Sequence[Any]) -> list[Any]:
    """Return the `atoms` that are variables rather than literals."""
    return [atom for atom in atoms if isinstance(atom, Var)]


def _find_dependents(equations: Sequence[Any], sources: Sequence[Any]) -> set[Any]:
    dependents = set(sources)
    for equation in equations:
        if not dependents.isdisjoint(filter_variables(equation.invars)):
            dependents.update(equation.outvars)
    return dependents
