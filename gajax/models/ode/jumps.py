"""Applies an equation's doses and resets to its states."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp

from gajax.equations.expression import Call, Line, Name, Node, evaluate_expression, get_signed_terms
from gajax.equations.jumps import (
    create_event_function,
    find_transitive_uses,
    get_condition_and_value,
)
from gajax.equations.tokens import truncate_text
from gajax.models.ode.crossings import ARMED, ConditionValue, rearm_latches
from gajax.models.ode.integrators import StateVector
from gajax.models.system import Params, Rows
lazy from gajax.models.ode.symbolic import DifferentialSystem
lazy from gajax.models.ode.system import Inputs, OdeState

_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "=="}


class Dose(NamedTuple):
    """A line such as A += F*dose(t - lag)."""

    line: Line
    delay: int | None  # The index of its dead time.
    columns: tuple[str, ...]  # The columns read in the dose's row. An empty cell means no dose.


class Timer(NamedTuple):
    """A reset condition on time alone, such as t >= 12."""

    condition: Node
    time: Node
    is_strict: bool


class Jumps:
    """The doses and resets of a system. Simultaneous jumps all read the state before any of them.

    Jumps of one state apply in the order written, and an additive one builds on the earlier ones.

    Attributes:
        timers, conditions: The triggers of the resets. Each has a latch, in this order.
        sparse_inputs: The columns that only doses read, which may have empty cells.
    """

    def __init__(self, system: DifferentialSystem) -> None:
        equation = system.equation
        self.system, self.values = system, {x.name: x.expression for x in equation.values}
        self.doses = [self._create_dose(line) for line in equation.jumps if line.kind == "dose"]
        self.resets = [
            (x.name, *get_condition_and_value(x)) for x in equation.jumps if x.kind == "reset"
        ]
        triggers = {get_condition_and_value(x)[0]: x for x in equation.jumps if x.kind == "reset"}
        timers = {
            condition: self._create_timer(condition, line) for condition, line in triggers.items()
        }
        self.timers = [timer for timer in timers.values() if timer]
        self.conditions = [condition for condition, timer in timers.items() if not timer]
        sources: dict[str, Node] = {}
        for line in equation.lines:
            sources[line.name] = Call("+", (sources.get(line.name, 0.0), line.expression))
        self.has_fitted_triggers = any(
            use.name in system.shapes for use in find_transitive_uses(self.conditions, sources)
        )
        self.frozen_conditions = [
            system.time_conditions.freeze_discontinuities(condition, is_trigger=True)
            for condition in self.conditions
        ]
        other_expressions = [
            x.expression for x in equation.lines if x.kind not in ("value", "dose")
        ]
        other_expressions += map(Name, (*system.outputs, *system.extras))
        required_columns = {"t", *(use.name for use in self._find_input_uses(other_expressions))}
        for dose in (dose for dose in self.doses if dose.delay is not None):
            required_columns |= {
                use.name
                for use in self._find_input_uses([dose.line.expression])
                if use.delay is None
            }
        dose_columns = dict.fromkeys(name for dose in self.doses for name in dose.columns)
        self.sparse_inputs = tuple(name for name in dose_columns if name not in required_columns)

    def _find_input_uses(self, nodes: Iterable[Node]) -> list[Name]:
        return [
            use
            for use in find_transitive_uses(nodes, self.values)
            if use.name in self.system.inputs
        ]

    def _create_dose(self, line: Line) -> Dose:
        uses = self._find_input_uses([line.expression])
        delays = {use.delay for use in uses if use.delay is not None}
        if not uses:
            raise ValueError(
                f"{truncate_text(line.text)!r} reads no column, so it would act at every row. "
                "Reference the dose column, mapped with columns= if necessary, or add a time: '... "
                "when t >= 12'."
            )
        if len(delays) > 1:
            raise ValueError(
                f"{truncate_text(line.text)!r} has {len(delays)} different lags. Write one line "
                "per lag."
            )
        delay = next(iter(delays), None)
        dose_columns = tuple(dict.fromkeys(use.name for use in uses if use.delay == delay))
        return Dose(line, None if delay is None else self.system.delays.index(delay), dose_columns)

    def _create_timer(self, condition: Node, line: Line) -> Timer | None:
        """Return a `Timer` if `condition` is only a time. Raise ValueError if it cannot trigger."""
        system, text = self.system, truncate_text(line.text)
        if system.is_constant(condition):
            raise ValueError(f"The condition of {text!r} never changes. Compare t or a state.")
        if not isinstance(condition, Call) or condition.operation not in _MIRRORED:
            return None
        (left, right), operation = condition.arguments, condition.operation
        if right == Name("t"):
            left, right, operation = right, left, _MIRRORED[operation]
        if left == Name("t") and system.is_constant(right):
            if operation in ("<", "<="):
                raise ValueError(
                    "A reset triggers when its condition becomes true, but the condition of "
                    f"{text!r} never does. Write t >= ..."
                )
            return Timer(condition, right, operation == ">")
        reads_state = any(
            x.name in system.states for x in find_transitive_uses([condition], self.values)
        )
        if operation == "==" and reads_state and not self._is_piecewise_constant(condition):
            raise ValueError(f"An integration step would skip the == in {text!r}. Write >= or <=.")
        return None

    def _is_piecewise_constant(self, node: Node) -> bool:
        """Return whether `node` reads no time, and only states that change by jumps alone."""
        varying_names = {"t", *(x.name for x in self.system.equation.rates if x.expression != 0)}
        return not any(
            use.name in varying_names for use in find_transitive_uses([node], self.values)
        )

    def compute_timer_times(self, params: Params) -> list[Any]:
        """Return the trigger time of each timer."""
        return [self.system.evaluate_constant(timer.time, params) for timer in self.timers]

    def evaluate_conditions(
        self, params: Params, state: StateVector, inputs: Inputs
    ) -> list[ConditionValue]:
        """Return the `ConditionValue` of each of `conditions` at `state` and `inputs`."""
        resolve_name, zeros = (
            self.system.create_name_resolver(params, state, inputs),
            jnp.zeros_like(state[0]),
        )
        return [
            ConditionValue(
                jnp.abs(evaluate_expression(x, resolve_name) + zeros) > 0,
                evaluate_expression(create_event_function(x), resolve_name) + zeros,
            )
            for x in self.frozen_conditions
        ]

    def initialize_latches(self, params: Params, ode_state: OdeState, inputs: Inputs) -> OdeState:
        """Return `ode_state` with initial latches. A condition that already holds is not armed."""
        nan_if_undefined = sum(0 * time for time in self.compute_timer_times(params))
        armed_latch = jnp.full_like(ode_state.state[0], ARMED)
        condition_latches = [
            jnp.where(x.holds, 0, armed_latch)
            for x in self.evaluate_conditions(params, ode_state.state, inputs)
        ]
        state = (
            tuple(x + nan_if_undefined for x in ode_state.state) if self.timers else ode_state.state
        )
        latches = *[armed_latch] * len(self.timers), *condition_latches
        return ode_state._replace(state=state, latches=latches)

    def apply_resets(
        self, params: Params, state: StateVector, inputs: Inputs, is_triggered: Sequence[Any]
    ) -> StateVector:
        """Return `state` after the resets whose timer or condition `is_triggered` marks."""
        triggers = [*(timer.condition for timer in self.timers), *self.conditions]
        resolve_name = self.system.create_name_resolver(params, state, inputs)
        jumps = [
            (x, value, resolve_name, is_triggered[triggers.index(trigger)])
            for x, trigger, value in self.resets
        ]
        return self._apply_jumps(state, jumps)

    def apply_row_events(
        self, params: Params, ode_state: OdeState, inputs: Inputs, row: Rows, is_due: Any
    ) -> OdeState:
        """Return `ode_state` after the undelayed doses of `row` and the resets they trigger."""
        state = self.apply_doses(params, ode_state.state, inputs, row, None, is_due)
        if not self.conditions:
            return ode_state._replace(state=state)
        timer_count, condition_values = (
            len(self.timers),
            self.evaluate_conditions(params, state, inputs),
        )
        latches = rearm_latches(ode_state.latches[timer_count:], condition_values, 0)
        is_triggered = [
            (x == ARMED) & condition_value.holds
            for x, condition_value in zip(latches, condition_values, strict=True)
        ]
        latches = [
            jnp.where(trigger_mask, 0, latch)
            for trigger_mask, latch in zip(is_triggered, latches, strict=True)
        ]
        state = self.apply_resets(params, state, inputs, [False] * timer_count + is_triggered)
        return ode_state._replace(state=state, latches=(*ode_state.latches[:timer_count], *latches))

    def apply_doses(
        self,
        params: Params,
        state: StateVector,
        inputs: Inputs,
        row: Rows,
        delay: int | None,
        is_due: Any,
    ) -> StateVector:
        """Return `state` after the doses in `row` whose dead time has the index `delay`."""
        system, jumps = self.system, []
        for dose in (dose for dose in self.doses if dose.delay == delay):
            cells = {
                name: row.get_cell(system.get_column_index(name))
                for name in dose.columns
                if name != "t"
            }
            is_triggered = reduce(
                jnp.logical_and, (cell == cell for cell in cells.values()), is_due
            )
            if system.steady_starts:  # The steady-state row is not a data row.
                is_triggered &= row.k > row.first_row
            if delay is None and dose.line.name in system.data_initialized_outputs:
                # The state's initial measurement was taken after that row's dose.
                is_triggered &= row.k > row.first_row + bool(system.steady_starts)

            def get_dose_input(name: str, delay_index: int | None, cells: Any = cells) -> Any:
                if name not in cells or delay_index != delay:
                    return inputs(name, delay_index)
                # A NaN would reach reverse derivatives, even from a branch that is not taken.
                return jnp.where(jnp.isnan(cells[name]), 1, cells[name])

            resolve_name = system.create_name_resolver(params, state, get_dose_input)
            jumps.append((dose.line.name, dose.line.expression, resolve_name, is_triggered))
        return self._apply_jumps(state, jumps)

    def _apply_jumps(
        self, state: StateVector, jumps: Sequence[tuple[str, Node, Callable[[Name], Any], Any]]
    ) -> StateVector:
        old_state = dict(zip(self.system.states, state, strict=True))
        new_state = dict(old_state)
        for name, value, resolve_name, is_triggered in jumps:
            new_value = evaluate_expression(value, resolve_name)
            if new_state[name] is not old_state[name] and (1, Name(name)) in get_signed_terms(
                value
            ):
                new_value = new_value + (new_state[name] - old_state[name])
            new_state[name] = jnp.where(is_triggered, new_value, new_state[name])
        return tuple(new_state.values())
