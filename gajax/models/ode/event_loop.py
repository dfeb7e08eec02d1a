"""Integrates from row to row in segments that are split at every discontinuity.

The event times then have gradients. One loop handles every event type, so that the integrator,
which is most of a program, is compiled once.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gajax.equations.roots import select_pytree
from gajax.equations.time_conditions import AFTER_START, MIDPOINT_TIME
from gajax.models.ode.crossings import (
    ARMED,
    CROSSING_BUDGET_PER_ROW,
    CROSSING_TOLERANCE,
    ConditionValue,
    EventLocator,
    rearm_latches,
)
from gajax.models.ode.integrators import Derivatives, StateVector
from gajax.models.ode.rosenbrock import SharedStepTolerance
from gajax.models.ode.steady_state import SteadyStateSearch
from gajax.models.ode.switch_search import find_next_switch, get_time_tolerance
from gajax.models.system import Params, Rows
lazy from gajax.models.ode.system import ContinuousSystem, OdeState

_MAX_SEGMENTS = 50_000  # Between two rows. Only a nonterminating crossing search needs more.
# The cost of a root to the crossing budget. With fitted parameters, or while converging to a steady
# state, the number of roots is unbounded. Otherwise it is the same for every candidate.
_UNBOUNDED_SWITCH_COST, _BOUNDED_COST = 1 / 4, 1 / 200


class _LoopState(NamedTuple):
    ode_state: OdeState
    time: jax.Array  # float[batch], relative to the previous row.
    is_running: Any
    steady_search: SteadyStateSearch | None
    locator: EventLocator | None
    segment_count: Any
    is_at_switch: Any  # bool[batch]: whether `time` is a root of a switching function.


class EventLoop:
    """Integrates from `previous_row` to `rows`, or to a steady state if the time is infinite."""

    def __init__(
        self,
        system: ContinuousSystem,
        params: Params,
        previous_row: Rows,
        rows: Rows,
        sample_interval: Any,
        delays: StateVector,
    ) -> None:
        self.system, self.params, self.previous_row, self.rows = system, params, previous_row, rows
        self.sample_interval, self.delays, self.jumps = sample_interval, delays, system.jumps
        self.is_steady_state = system.scheme.has_steady_rows and jnp.isinf(
            rows.get_cell(system.get_column_index("t"))
        )
        self.switches = self._to_relative_times(system.compute_switch_times(params, previous_row))
        self.timers = self._to_relative_times(
            self.jumps.compute_timer_times(params) if self.jumps else ()
        )

    def _to_relative_times(self, times: Sequence[Any]) -> list[jax.Array]:
        system, previous_row = self.system, self.previous_row
        offsets = [time - system.get_time(previous_row) for time in times]
        if not system.scheme.has_steady_rows:
            return offsets
        is_held = self.rows.get_cell(system.get_column_index("t")) == -jnp.inf
        return [jnp.where(is_held, jnp.inf, offset) for offset in offsets]

    def integrate_segments(self, ode_state: OdeState) -> OdeState:
        """Return `ode_state` after integrating through all segments up to the current row."""
        steady_search = (
            SteadyStateSearch.from_state(ode_state.state)
            if self.system.scheme.has_steady_rows
            else None
        )
        locator = (
            EventLocator.from_zeros(self.previous_row.zeros)
            if self.jumps and self.jumps.conditions
            else None
        )
        zeros = self.previous_row.zeros
        is_at_switch = zeros != 0 if self.system.switching_functions else None
        initial_progress = _LoopState(
            ode_state, zeros, True, steady_search, locator, locator and 0, is_at_switch
        )
        ode_state, end_time, *_ = lax.while_loop(
            lambda progress: progress.is_running, self._advance_segment, initial_progress
        )
        if ode_state.crossing_budget is not None:
            ode_state = ode_state._replace(
                crossing_budget=ode_state.crossing_budget + CROSSING_BUDGET_PER_ROW
            )
        end_time = lax.stop_gradient(end_time)
        latches = (
            jnp.where(x == ARMED, x, jnp.maximum(x - end_time, 0)) for x in ode_state.latches
        )
        return ode_state._replace(latches=tuple(latches))

    def _advance_segment(self, progress: _LoopState) -> _LoopState:
        ode_state, start, _, steady_search, locator, segment_count, is_at_switch = progress
        time_limit = (
            self.sample_interval
            if steady_search is None
            else jnp.where(self.is_steady_state, steady_search.end_time, self.sample_interval)
        )
        arrivals = [
            self._compute_arrival_time(*indexed_source)
            for indexed_source in enumerate(ode_state.sources)
        ]
        timer_times = self._get_pending_timer_times(ode_state, time_limit)
        pending_switches = [jnp.where(time > start, time, jnp.inf) for time in self.switches]
        if self.system.switching_functions:
            ode_state = _mark_failed(ode_state, ode_state.crossing_budget < 0)
            progress = progress._replace(ode_state=ode_state)
            pending_switches.append(self._find_next_switch(ode_state, start, time_limit))
        events = arrivals + pending_switches + timer_times
        end_time = reduce(
            lambda a, b: jnp.where(b < a, b, a), events, time_limit + self.previous_row.zeros
        )
        rates = self.system.create_segment_rates(
            self.params, self.previous_row, start, end_time, self.delays, ode_state.sources
        )
        triggered_conditions: list[jax.Array] = []
        if locator is None:
            ode_state = self._integrate_segment(
                rates, ode_state, (start, end_time, time_limit), self.previous_row.resolution
            )
        else:
            ode_state, end_time, locator, triggered_conditions = self._step_with_crossings(
                rates, progress, end_time, time_limit
            )
            segment_count += 1
        if self.system.switching_functions:
            is_at_switch = pending_switches[-1] <= end_time
            is_unbounded = self.is_steady_state | self.system.has_fitted_period
            cost = jnp.where(is_unbounded, _UNBOUNDED_SWITCH_COST, _BOUNDED_COST)
            crossing_budget = jnp.where(
                is_at_switch, ode_state.crossing_budget - cost, ode_state.crossing_budget
            )
            ode_state = ode_state._replace(crossing_budget=crossing_budget.astype(end_time.dtype))

        has_arrived = [arrival <= end_time for arrival in arrivals]
        sources = tuple(
            source + source_has_arrived
            for source, source_has_arrived in zip(ode_state.sources, has_arrived, strict=True)
        )
        ode_state = ode_state._replace(sources=sources)
        triggered_timers = [timer_time <= end_time for timer_time in timer_times]
        if self.jumps:
            ode_state = self._apply_jumps(
                ode_state, end_time, has_arrived, triggered_timers, triggered_conditions
            )
        continue_flags = [
            *has_arrived,
            *triggered_timers,
            *triggered_conditions,
            end_time < time_limit,
        ]
        if locator and self.system.has_switches:  # A final empty segment tests the row's time.
            continue_flags.append((start < time_limit) & jnp.logical_not(self.is_steady_state))
        if steady_search is not None:
            has_pending_event = reduce(
                jnp.logical_or, (time < jnp.inf for time in events), end_time < end_time
            )
            steady_search, has_diverged = steady_search.update_convergence(
                lambda x: rates(x, end_time), ode_state.state, end_time, has_pending_event
            )
            ode_state = _mark_failed(ode_state, self.is_steady_state & has_diverged)
            continue_flags.append(self.is_steady_state & (steady_search.steady_count == 0))
        is_running = jnp.stack(continue_flags).any()
        return _LoopState(
            ode_state, end_time, is_running, steady_search, locator, segment_count, is_at_switch
        )

    def _get_tolerance(self, time_limit: Any) -> jax.Array:
        """Return the rounding error of times up to `time_limit` after the previous row."""
        return get_time_tolerance(
            jnp.abs(self.system.get_time(self.previous_row)) + time_limit + self.previous_row.zeros
        )

    def _find_next_switch(
        self, ode_state: OdeState, start: jax.Array, time_limit: Any
    ) -> jax.Array:
        """Return the first root of a switching function from `start` to `time_limit`, or inf."""
        system, previous_row = self.system, self.previous_row
        is_finite = jnp.isfinite(jnp.stack(ode_state.state)).all(axis=0)
        return find_next_switch(
            system.switching_functions,
            system.create_held_resolver(self.params, previous_row),
            lambda elapsed_time: system.get_time(previous_row, elapsed_time),
            (start, jnp.where(is_finite, time_limit, start)),
            self._get_tolerance(time_limit),
        )

    def _freeze_times(self, start: jax.Array, end_time: jax.Array, time_limit: Any) -> Params:
        """Return the parameters, with the times at which a segment tests conditions on `t`."""
        system, previous_row = self.system, self.previous_row
        if not system.has_switches:
            return self.params
        offset = 2 * self._get_tolerance(time_limit)
        elapsed_times = (start + end_time) / 2, start + offset, start + 2 * offset
        is_at_row = (start >= time_limit) & jnp.logical_not(self.is_steady_state)
        times = (
            jnp.where(
                is_at_row, system.get_time(self.rows), system.get_time(previous_row, elapsed_time)
            )
            for elapsed_time in elapsed_times
        )
        return {**self.params, **dict(zip((MIDPOINT_TIME, *AFTER_START), times, strict=True))}

    def _integrate_segment(
        self, rates: Derivatives, ode_state: OdeState, interval: Any, resolution: Any
    ) -> OdeState:
        integrator = self.system.scheme.integrator
        state, controller_state = integrator.integrate_interval(
            rates, ode_state.state, ode_state.controller_state, interval, resolution
        )
        return ode_state._replace(state=state, controller_state=controller_state)

    def _step_with_crossings(
        self, rates: Derivatives, progress: _LoopState, latest_time: jax.Array, time_limit: Any
    ) -> tuple[OdeState, jax.Array, EventLocator, list[jax.Array]]:
        """Take one step toward `latest_time`, stopping at a crossing.

        Return the state, the end time, the locator, and the conditions that trigger there.
        """
        ode_state, start, _, _, locator, segment_count, is_at_switch = progress
        jumps, integrator = self.jumps, self.system.scheme.integrator
        assert jumps is not None
        assert locator is not None

        params = self._freeze_times(start, latest_time, time_limit)

        def evaluate_conditions(state: StateVector, time: Any) -> list[ConditionValue]:
            inputs = self.system.create_input_resolver(
                self.previous_row, time, self.delays, ode_state.sources
            )
            return jumps.evaluate_conditions(params, state, inputs)

        resolution = self.previous_row.resolution
        has_shared_steps = isinstance(resolution, SharedStepTolerance)
        # Its steps are internal, so test more often at a tight tolerance.
        if integrator.is_adaptive:
            step_count = jnp.ceil(
                (resolution.tolerance if has_shared_steps else resolution) ** -0.25
            )
        else:
            step_count, resolution = integrator.count_steps(time_limit, resolution, jnp), 1
        step = lax.stop_gradient(time_limit) / step_count
        is_located = locator.has_converged(step)
        if has_shared_steps:  # Candidates that share their steps must advance together.
            is_located &= (is_located | ~locator.is_locating).all()

        timer_count, start_values = len(self.timers), evaluate_conditions(ode_state.state, start)
        latches = rearm_latches(ode_state.latches[timer_count:], start_values, start)
        is_armed = jnp.stack(latches) == ARMED
        is_due = (is_armed & _stack_conditions(start_values).holds).any(
            axis=0
        )  # For example, after another jump.
        end_time = jnp.where(
            is_due, start, locator.propose_end_time(start, latest_time, step, is_located)
        )
        has_diverged = (ode_state.crossing_budget < 0) | (
            (segment_count > _MAX_SEGMENTS) & (start < time_limit)
        )
        ode_state = _mark_failed(ode_state, has_diverged)
        has_diverged = ~jnp.isfinite(jnp.stack(ode_state.state)).all(axis=0)
        end_time = jnp.where(has_diverged, latest_time, end_time)
        locator = locator._replace(is_locating=locator.is_locating & ~has_diverged)

        new_state = self._integrate_segment(
            rates, ode_state, (start, end_time, end_time - start), resolution
        )
        endpoint_values = (
            _stack_conditions(start_values),
            _stack_conditions(evaluate_conditions(new_state.state, end_time)),
        )
        locator, is_accepted, fraction, is_triggered = locator.update_bracket(
            (start, end_time), step, is_located, is_armed & ~has_diverged, *endpoint_values
        )

        def interpolate_to_crossing(old_value: jax.Array, new_value: jax.Array) -> jax.Array:
            return jnp.where(
                is_triggered.any(axis=0), old_value + fraction * (new_value - old_value), new_value
            )

        state, end_time = jax.tree.map(
            interpolate_to_crossing, (ode_state.state, start), (new_state.state, end_time)
        )
        state, end_time, controller_state = select_pytree(
            is_accepted,
            (state, end_time, new_state.controller_state),
            (ode_state.state, start, ode_state.controller_state),
        )
        # At its threshold a condition may round either way, so it must wait to be armed again.
        latches = list(
            jnp.where(
                is_triggered,
                lax.stop_gradient(end_time) + CROSSING_TOLERANCE * step,
                jnp.stack(latches),
            )
        )
        latches = [*ode_state.latches[:timer_count], *latches]
        # A search costs the same if the crossing turns out to be integration error.
        is_charged = is_located | (is_due if is_at_switch is None else is_due & ~is_at_switch)
        is_unbounded = self.is_steady_state | jumps.has_fitted_triggers
        cost = jnp.where(is_unbounded, 1, _BOUNDED_COST).astype(start.dtype)
        crossing_budget = ode_state.crossing_budget - is_charged * cost
        new_state = new_state._replace(
            state=state,
            controller_state=controller_state,
            latches=(*latches,),
            crossing_budget=crossing_budget,
        )
        return new_state, end_time, locator, [*is_triggered]

    def _get_pending_timer_times(self, ode_state: OdeState, time_limit: Any) -> list[jax.Array]:
        """Return the trigger time of each timer, or inf if it is not pending."""
        timer_times = []
        timers = self.jumps.timers if self.jumps else ()
        for timer, time, latch in zip(timers, self.timers, ode_state.latches, strict=False):
            is_pending = (latch == ARMED) & (time >= 0)
            if timer.is_strict:  # It triggers after the rows at its time.
                is_pending &= (time < time_limit) | self.is_steady_state
            timer_times.append(jnp.where(is_pending, time, jnp.inf))
        return timer_times

    def _apply_jumps(
        self,
        ode_state: OdeState,
        time: Any,
        has_arrived: list[Any],
        triggered_timers: list[Any],
        triggered_conditions: list[Any],
    ) -> OdeState:
        """Return `ode_state` after the resets at `time`, and then the doses that arrive there."""
        jumps, previous_row = self.jumps, self.previous_row
        assert jumps is not None
        inputs = self.system.create_input_resolver(
            previous_row, time, self.delays, ode_state.sources
        )
        state = jumps.apply_resets(
            self.params, ode_state.state, inputs, [*triggered_timers, *triggered_conditions]
        )
        for delay, (source, is_due) in enumerate(zip(ode_state.sources, has_arrived, strict=True)):
            row = previous_row._replace(
                k=jnp.maximum(source.astype(jnp.int32), previous_row.first_row)
            )
            state = jumps.apply_doses(self.params, state, inputs, row, delay, is_due)
        latches = [
            jnp.where(x, 0, latch)
            for x, latch in zip(triggered_timers, ode_state.latches, strict=False)
        ]
        return ode_state._replace(
            state=state, latches=(*latches, *ode_state.latches[len(triggered_timers) :])
        )

    def _compute_arrival_time(self, delay_index: int, source: jax.Array) -> jax.Array:
        """Return the delayed time of the row after `source`, or inf if it is not yet available."""
        system, previous_row, delay = self.system, self.previous_row, self.delays[delay_index]
        next_row = source.astype(jnp.int32) + 1
        # With no lag, a row's dose comes before its measurement, even if no time has passed.
        is_available = next_row <= (
            self.rows.k if system.jumps else previous_row.k + (self.sample_interval > 0)
        )
        arrival = (
            system.compute_elapsed_time(jnp.minimum(next_row, previous_row.k + 1), previous_row)
            + delay
        )
        if system.scheme.has_steady_rows:  # Rows before the last steady state have arrived.
            arrival = jnp.maximum(arrival, 0)
        return jnp.where(is_available & (delay >= 0), arrival, jnp.inf)


def _stack_conditions(condition_values: Sequence[ConditionValue]) -> ConditionValue:
    return ConditionValue(*map(jnp.stack, zip(*condition_values, strict=True)))


def _mark_failed(ode_state: OdeState, has_failed: jax.Array) -> OdeState:
    return ode_state._replace(
        state=tuple(jnp.where(has_failed, jnp.nan, x) for x in ode_state.state)
    )
