"""Locates the next root of the switching functions of time, however briefly a condition holds.

Interval arithmetic proves ranges free of roots, and the secant method proposes where they end.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gajax.equations.expression import Name, evaluate_expression
from gajax.equations.intervals import compute_bounds
from gajax.equations.time_conditions import TIME, SwitchingFunction

_BISECTION_PERIOD = 5  # Every fifth probe bisects, in case the secant method stalls.
# Bounds may never be tight, as for t - t. After this many probes, only end points are compared.
_MAX_BOUNDED_PROBES = 5000


class _SearchState(NamedTuple):
    """Times are float[batch], relative to the last row."""

    lower: jax.Array  # No root lies between the start and this time.
    probe: jax.Array  # The end of the range to test next.
    upper: jax.Array  # The end of the last range that failed the test.
    is_found: jax.Array
    iteration: Any


def get_time_tolerance(time: jax.Array) -> jax.Array:
    """Return the distance within which two times of about this magnitude are the same."""
    return 32 * jnp.finfo(time.dtype).eps * lax.stop_gradient(jnp.abs(time))


def find_next_switch(
    functions: Sequence[SwitchingFunction],
    resolve_name: Callable[[Name], Any],
    get_time: Callable[[jax.Array], jax.Array],
    interval: tuple[jax.Array, jax.Array],
    tolerance: jax.Array,
) -> jax.Array:
    """Return the first root in `interval`, or inf. Roots within `tolerance` of an end are skipped.

    `get_time` converts a time in `interval` to `t`, and `resolve_name` gives every other name. The
    root has the derivatives of the implicit function theorem.
    """
    start, end_time = lax.stop_gradient((interval[0] + tolerance, interval[1] - tolerance))

    def look_up_constant(use: Name) -> Any:
        return lax.stop_gradient(resolve_name(use))

    def compute_value(function: SwitchingFunction, time: jax.Array, get_value: Any) -> jax.Array:
        def look_up_at(use: Name) -> Any:
            return get_time(time) if use == TIME else get_value(use)

        return evaluate_expression(function.expression, look_up_at, before_jump=True)

    def has_root(
        function: SwitchingFunction, first_value: jax.Array, second_value: jax.Array
    ) -> jax.Array:
        get_level = jnp.floor if function.is_counter else jnp.sign
        return jnp.abs(get_level(first_value) - get_level(second_value)) > 0  # False for NaN.

    def estimate_root(function: SwitchingFunction, lower: jax.Array, upper: jax.Array) -> jax.Array:
        """Return the secant's first root, or inf if both ends have the same level."""
        lower_value, upper_value = (
            compute_value(function, x, look_up_constant) for x in (lower, upper)
        )
        target = jnp.floor(lower_value) + (upper_value > lower_value) if function.is_counter else 0
        fraction = (target - lower_value) / (upper_value - lower_value)
        fraction = jnp.where((fraction >= 0) & (fraction <= 1), fraction, 0.5)
        return jnp.where(
            has_root(function, lower_value, upper_value),
            lower + fraction * (upper - lower),
            jnp.inf,
        )

    def is_active(state: _SearchState) -> jax.Array:
        return ~state.is_found & (state.lower < end_time)

    def test_probe(state: _SearchState) -> _SearchState:
        lower, probe, upper, _, iteration = state
        times, width = (get_time(lower), get_time(probe)), probe - lower
        bounds = (compute_bounds(x.expression, TIME, *times, look_up_constant) for x in functions)
        may_have_root = reduce(
            jnp.logical_or,
            (has_root(x, *value_bounds) for x, value_bounds in zip(functions, bounds, strict=True)),
        )
        root = reduce(jnp.minimum, (estimate_root(x, lower, probe) for x in functions))
        is_bracketed, is_narrow = root < jnp.inf, width <= tolerance
        is_clear = ~is_bracketed & (~may_have_root | is_narrow | (iteration > _MAX_BOUNDED_PROBES))
        is_found = is_bracketed & is_narrow

        uses_secant = is_bracketed & ((iteration + 1) % _BISECTION_PERIOD != 0)
        earlier_probe = jnp.where(uses_secant, root - tolerance / 4, lower + width / 2)
        earlier_probe = jnp.maximum(earlier_probe, lower + tolerance * 0.75)
        later_probe = jnp.where(probe < upper, upper, jnp.minimum(probe + 4 * width, end_time))
        updated_state = _SearchState(
            jnp.where(is_clear, probe, lower),
            jnp.where(is_clear, later_probe, jnp.where(is_found, probe, earlier_probe)),
            jnp.where(is_clear, upper, probe),
            is_found,
            iteration + 1,
        )
        arrays = (
            jnp.where(is_active(state), *pair)
            for pair in zip(updated_state[:4], state, strict=False)
        )
        return _SearchState(*arrays, updated_state.iteration)  # type: ignore[call-arg]

    initial_state = _SearchState(
        start, end_time, end_time, start != start, jnp.zeros((), jnp.int32)
    )
    state = lax.while_loop(lambda state: is_active(state).any(), test_probe, initial_state)

    switch_time = jnp.full_like(start, jnp.inf)
    for function in reversed(functions):  # An inner function's root is also one of the outer's.
        root = estimate_root(function, state.lower, state.probe)
        _, derivative = jax.jvp(
            lambda time: compute_value(function, time, look_up_constant),  # noqa: B023
            (state.lower,),
            (jnp.ones_like(start),),
        )
        value = compute_value(function, state.lower, resolve_name)
        shift = (value - lax.stop_gradient(value)) / jnp.where(derivative == 0, jnp.inf, derivative)
        root -= jnp.where(jnp.isfinite(shift), shift, 0)
        switch_time = jnp.where(state.is_found & (root < jnp.inf), root, switch_time)
    return switch_time
