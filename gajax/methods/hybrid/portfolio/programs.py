"""The three compiled stages of a restart: a GA run, an evolution strategy and a local solve."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gajax import ga
from gajax.parameters import Grid
from gajax.parameters.axes import Axes
from gajax.solvers import evolution_strategy, quasi_newton


class GeneticRun(NamedTuple):
    """The arguments of a short GA run from a random population."""

    key: Any
    generations: Any
    base_values: Any  # float[size]: the values that are not searched.
    is_searched: Any
    grid: Grid
    rates: ga.Rates


def run_genetic_stage(
    static: tuple[Any, ga.Plan], data: Any, ga_run: GeneticRun
) -> tuple[jax.Array, ...]:
    """Return the best values of `ga_run`, their loss, and the initial population's losses."""
    objective, plan = static

    def decode_population(population: jax.Array) -> jax.Array:
        sampled_values = ga_run.grid.to_values(ga.decode(population, plan.genome, jnp.float64))
        return jnp.where(ga_run.is_searched[:, None], sampled_values, ga_run.base_values[:, None])

    def run_generation(generation_index: jax.Array, carry: Any) -> Any:
        state = ga.step(
            ga_run.key,
            carry[0],
            lambda population: objective.compute_losses(decode_population(population), data),
            plan,
            ga_run.rates,
        )
        return state, jnp.where(generation_index == 0, state.errors, carry[1])

    initial_state = ga.init(plan, np.float64)
    state, losses = lax.fori_loop(
        np.int32(0), ga_run.generations, run_generation, (initial_state, initial_state.errors)
    )
    return decode_population(state.best[:, None])[:, 0], state.best_error, losses


def run_evolution_strategy(
    objective: Any, data: Any, axes: Axes, *arguments: Any
) -> evolution_strategy.StrategyState:
    """Run the evolution strategy within the bounds of `axes`, passing on `arguments`."""
    return evolution_strategy.run_generations(
        partial(_compute_losses, objective, data, axes), _get_bounds(axes), *arguments
    )


def run_local_solve(static: tuple[Any, bool, int], data: Any, axes: Axes, *arguments: Any) -> Any:
    """Run the quasi-Newton solver. `static` is (objective, has_gradient, gradient cost)."""
    objective, has_gradient, cost = static

    def compute_gradient(point: jax.Array) -> jax.Array:
        values = axes.to_values(point[:, None])
        return (
            objective.compute_losses_and_gradients(values, data)[1] * axes.compute_jacobian(values)
        )[:, 0]

    compute_losses = partial(_compute_losses, objective, data, axes)
    return quasi_newton.run_iterations(
        compute_losses,
        compute_gradient if has_gradient else None,
        cost,
        _get_bounds(axes),
        *arguments,
    )


def _compute_losses(objective: Any, data: Any, axes: Axes, points: jax.Array) -> jax.Array:
    return ga.finite_or_inf(objective.compute_losses(axes.to_values(points), data))


def _get_bounds(axes: Axes) -> tuple[jax.Array, jax.Array]:
    lower, upper = axes.bounds
    return lower[:, 0], upper[:, 0]
