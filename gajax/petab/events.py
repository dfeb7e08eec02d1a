"""Translates SBML's events into resets.

Resets that fire together all read the state from before any of them, which is SBML's default. An
event with other semantics, if it depends on another event, goes through a queue: its trigger sets
a flag, and flagged events then execute one at a time, at the same instant.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple

from gajax.equations.algebra import multiply_nodes
from gajax.equations.expression import Call, Name, Node, find_names, get_signed_terms
from gajax.petab.formulas import (
    TIME,
    build_comparison,
    build_operator_call,
    build_piecewise,
    find_dependents,
    multiply_factors,
    subtract_nodes,
)
from gajax.petab.sbml import Kinetics, SbmlEvent


class EventLine(NamedTuple):
    """An equation line generated from an event."""

    kind: Literal["value", "rate", "start", "reset"]
    name: str
    expression: Node
    trigger: Node | None = None


class EventTranslator:
    """Translates the events of one SBML model into equation lines."""

    def __init__(
        self,
        model: Kinetics,
        evaluate_at_start: Callable[[Node], Node],
        is_varying: Callable[[Node], bool],
        has_preequilibration: bool,
    ) -> None:
        self.model, self.evaluate_at_start, self.is_varying = model, evaluate_at_start, is_varying
        self.has_preequilibration = has_preequilibration
        self.events = [event._replace(changes=self._assign_states(event)) for event in model.events]
        formulas = {**model.rules, **model.reactions}
        # For each event, the names whose values it changes.
        self.affected = [find_dependents(formulas, event.changes) for event in self.events]
        self.is_queued = [self._needs_queue(event) for event in self.events]
        # Without a cascade, the events at t = 0 are simply part of the initial values.
        self.has_initial_cascade = any(
            event.fires_at_start
            and evaluate_at_start(event.trigger) != 0
            and (
                is_queued
                or any(
                    _uses_any_name(other_event.trigger, affected_names)
                    for other_event in self.events
                )
            )
            for event, affected_names, is_queued in zip(
                self.events, self.affected, self.is_queued, strict=True
            )
        )

    def _assign_states(self, event: SbmlEvent) -> dict[str, Node]:
        """Return the event's changes by state: a concentration may be held as an amount."""
        changes = {}
        for name, value in event.changes.items():
            state, volume = self.model.amounts.get(name, (name, 1.0))
            changes[state] = multiply_nodes(value, volume)
        return changes

    def _needs_queue(self, event: SbmlEvent) -> bool:
        execution_time_nodes = [] if event.uses_trigger_time_values else [*event.changes.values()]
        execution_time_nodes += [] if event.is_persistent else [event.trigger]
        pairs = zip(self.events, self.affected, strict=True)
        affected_by_others = [
            affected_names for other_event, affected_names in pairs if other_event is not event
        ]
        return any(
            _uses_any_name(node, affected_names)
            for node in execution_time_nodes
            for affected_names in affected_by_others
        )

    def apply_initial_events(self, initial_values: Mapping[str, Node]) -> dict[str, Node]:
        """Return the initial states after the events at t = 0, unless resets execute those."""
        states = dict(initial_values)
        for event in (
            event for event in self.events if event.fires_at_start and not self.has_initial_cascade
        ):
            for state, value in event.changes.items():
                piecewise_operands = map(self.evaluate_at_start, (value, event.trigger))
                states[state] = build_piecewise([*piecewise_operands, states[state]])
        return states

    def translate_events(self) -> Iterator[EventLine]:
        """Yield the resets, and the states that they need."""
        has_started: Node = 1.0
        if self.has_initial_cascade:
            started_flag = Name(self.model.create_unique_name("events_started"))
            # During pre-equilibration `t` is constant, so the state needs its own nonzero rate.
            rate = subtract_nodes(1.0, started_flag) if self.has_preequilibration else 0.0
            yield from _declare_state(started_flag.name, rate)
            yield EventLine("reset", started_flag.name, 1.0, Call(">=", (TIME, 0.0)))
            has_started = Call(">", (started_flag, 0.0))
        is_first: Node = 1.0  # Whether no earlier event is waiting in the queue.
        guard: Node
        for event, is_queued in zip(self.events, self.is_queued, strict=True):
            if event.fires_at_start and self.has_initial_cascade:
                trigger, guard = build_operator_call("and", [event.trigger, has_started]), 1.0
            else:
                trigger, guard = self._exclude_start(event.trigger)
            if trigger is None:
                continue
            if not is_queued:
                yield from self._translate_changes(event, event.changes, trigger, guard)
                continue
            pending_flag = Name(self.model.create_unique_name(f"{event.name}_pending"))
            yield from self._translate_queued(event, pending_flag, trigger, guard, is_first)
            is_first = multiply_nodes(is_first, Call("<", (pending_flag, 0.5)))

    def _exclude_start(self, trigger: Node) -> tuple[Node | None, Node]:
        """Return a reset's condition, or None if it cannot turn true after the start.

        The second value is 0 if the condition fires at the start although the event must not.
        """
        guard: Node = 1.0
        variables = [trigger]
        match trigger:
            case Call("<" | "<=", (time, threshold)) if time == TIME:
                variables = [threshold]
            case Call(">=" | "==", (time, threshold)) if time == TIME and not self.is_varying(
                threshold
            ):
                trigger, guard = (
                    Call(">=", (time, threshold)),
                    build_comparison(">", threshold, 0.0),
                )
        return trigger if guard != 0 and any(map(self.is_varying, variables)) else None, guard

    def _translate_changes(
        self, event: SbmlEvent, changes: Mapping[str, Node], trigger: Node, guard: Node
    ) -> Iterator[EventLine]:
        for state, value in changes.items():
            value = build_piecewise([value, guard, Name(state)])
            is_shared = sum(state in other_event.changes for other_event in self.events) > 1
            if is_shared and (1, Name(state)) in get_signed_terms(value):
                # Inlined, it would add to the results of simultaneous resets.
                name = self.model.create_unique_name(f"{event.name}_{state}")
                yield EventLine("value", name, value)
                value = Name(name)
            yield EventLine("reset", state, value, trigger)

    def _translate_queued(
        self, event: SbmlEvent, pending_flag: Name, trigger: Node, guard: Node, is_first: Node
    ) -> Iterator[EventLine]:
        yield from _declare_state(pending_flag.name, 0.0)
        yield EventLine("reset", pending_flag.name, guard, trigger)
        changes = dict(event.changes)
        for state in changes if event.uses_trigger_time_values else ():
            stored_value_name = self.model.create_unique_name(f"{event.name}_{state}_value")
            yield from _declare_state(stored_value_name, 0.0)
            yield EventLine("reset", stored_value_name, changes[state], trigger)
            changes[state] = Name(stored_value_name)
        is_next = multiply_factors([Call(">", (pending_flag, 0.5)), is_first])
        yield EventLine("reset", pending_flag.name, 0.0, is_next)
        if not event.is_persistent:
            is_next = multiply_factors(
                [is_next, build_operator_call("and", [event.trigger]) or 0.0]
            )
        yield from self._translate_changes(event, changes, is_next, 1.0)


def _declare_state(name: str, rate: Node) -> Iterator[EventLine]:
    yield EventLine("rate", name, rate)
    yield EventLine("start", name, 0.0)


def _uses_any_name(node: Node, names: set[str]) -> bool:
    return any(use.name in names for use in find_names(node))
