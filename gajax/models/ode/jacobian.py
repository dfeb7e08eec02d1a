"""Traces an ODE's rates once, to hoist their constants and compute their sparse Jacobian."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_jaxpr
from jax.extend.core import Var
from numpy.typing import NDArray

from gajax.backend.hoisting import evaluate_equations, filter_variables


class TracedRates:
    """`function(*x)` of float[batch] arguments, with all that is independent of x precomputed.

    Attributes:
        pattern: bool[results, arguments]: which results may depend on which arguments.
    """

    def __init__(self, function: Callable[..., Sequence[jax.Array]], x: Sequence[Any]) -> None:
        program = jax.make_jaxpr(function)(*x)
        jaxpr = program.jaxpr
        sources = {variable: {n} for n, variable in enumerate(jaxpr.invars)}
        constant_equations: list[Any] = []
        dependent_equations: list[Any] = []
        for equation in jaxpr.eqns:
            dependencies = set().union(
                *(sources.get(v, ()) for v in filter_variables(equation.invars))
            )
            sources |= dict.fromkeys(equation.outvars if dependencies else (), dependencies)
            (dependent_equations if dependencies else constant_equations).append(equation)
        self.pattern = np.zeros((len(jaxpr.outvars), len(x)), bool)
        for row, result in zip(self.pattern, jaxpr.outvars, strict=True):
            row[list(sources.get(result, ()) if isinstance(result, Var) else ())] = True

        required_variables = filter_variables(
            [
                *(atom for equation in dependent_equations for atom in equation.invars),
                *jaxpr.outvars,
            ]
        )
        hoisted_variables = [
            variable for variable in dict.fromkeys(required_variables) if variable not in sources
        ]
        debug_info = jaxpr.debug_info.with_unknown_names()
        self._constants = evaluate_equations(program, constant_equations, [], hoisted_variables)
        self._dependent_jaxpr = jaxpr.replace(
            eqns=dependent_equations, constvars=hoisted_variables, debug_info=debug_info
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        """Return the rates, float[results, batch], at `x`, float[arguments, batch]."""
        return jnp.stack(eval_jaxpr(self._dependent_jaxpr, self._constants, *x))

    def compute_jacobian(
        self, x: jax.Array, rows: NDArray[Any], columns: NDArray[Any]
    ) -> jax.Array:
        """Return the entries at `rows`, `columns` as float[entries, batch], 0 if not finite."""
        colors = _color_columns(self.pattern)
        seeds = (colors[:, None] == np.arange(colors.max() + 1)).astype(x.dtype)

        def differentiate_along(*tangents: jax.Array) -> Any:
            batch_tangents = [tangent + jnp.zeros_like(x[0]) for tangent in tangents]
            return jax.jvp(
                lambda *x: eval_jaxpr(self._dependent_jaxpr, self._constants, *x),
                [*x],
                batch_tangents,
            )[1]

        packed_derivatives = jnp.concatenate(jax.vmap(differentiate_along)(*seeds))
        indices = (rows * seeds.shape[1] + colors[columns]).astype(np.uint32)
        entries = packed_derivatives.at[indices].get(mode="promise_in_bounds")
        return jnp.where(self.pattern[rows, columns][:, None] & jnp.isfinite(entries), entries, 0)


def _color_columns(pattern: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Return a color per column. Columns with no common row can share a directional derivative."""
    colors = np.full(pattern.shape[1], -1)
    for column in np.argsort(-pattern.sum(axis=0), stable=True):
        used_colors = set(colors[pattern[pattern[:, column]].any(axis=0)])
        colors[column] = min(set(range(len(colors))) - used_colors)
    return colors
