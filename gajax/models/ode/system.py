"""The base class of ODE systems, which integrate from row to row with inputs and dead times."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gajax.equations.expression import Name
from gajax.equations.time_conditions import MIDPOINT_TIME, SwitchingFunction
from gajax.models.ode.crossings import INITIAL_CROSSING_BUDGET
from gajax.models.ode.event_loop import EventLoop
from gajax.models.ode.integrators import Derivatives, Integrator, RungeKutta, StateVector
from gajax.models.ode.jumps import Jumps
from gajax.models.ode.rosenbrock import Rosenbrock
from gajax.models.system import Params, Rows, System

# Returns an input, or `t`, by its name and the index of its dead time (None for no delay).
Inputs = Callable[[str, int | None], jax.Array]

_STEADY_STATE_TIME = (
    1e30  # The value of t at a steady state. Infinity would make t*exp(-t) undefined.
)


class Scheme(NamedTuple):
    """The static options of an integration."""

    at_rest: bool = False  # States start at zero, and inputs are zero before the first row.
    interpolates: bool = False  # Inputs are interpolated linearly between samples, not held.
    integrator: Integrator = RungeKutta()
    has_steady_rows: bool = False  # Some rows lie at an infinite time, and so are steady states.

    def enable_steady_states(self) -> Scheme:
        """Return the scheme with the stiff method, which a steady state's long intervals need."""
        return self._replace(integrator=Rosenbrock(), has_steady_rows=True)


class OdeState(NamedTuple):
    """The loop state that an ODE simulation carries from row to row."""

    state: StateVector
    sources: StateVector  # For each dead time, the row whose inputs are now arriving.
    controller_state: Any  # The state of the integrator's step-size controller.
    latches: StateVector = ()  # For each time or condition of a reset, whether it may fire.
    crossing_budget: Any = None  # The number of further crossings that each candidate may locate.


class ContinuousSystem(System):
    """A system whose states are integrated between rows."""

    scheme: Scheme
    states: tuple[str, ...]
    jumps: Jumps | None = None
    steady_starts: tuple[str, ...] = ()  # They reach steady state in a row at t = -inf.
    measured_starts: tuple[str, ...]  # Outputs that start from their first row.
    # The columns that the starting values read, or None if some state has none written.
    start_columns: frozenset[str] | None = None
    has_switches = False  # Whether it has switch times or `switching_functions`.
    switching_functions: tuple[SwitchingFunction, ...] = ()
    has_fitted_period = False  # Whether the number of their roots depends on a parameter.
    is_continuous = True

    @property
    def is_switched(self) -> bool:
        """Whether it has switches, jumps or steady-state rows in addition to its rates."""
        return self.has_switches or self.scheme.has_steady_rows or self.jumps is not None

    @abstractmethod
    def compute_initial_states(self, params: Params, rows: Rows) -> Sequence[Any]:
        """Return the value of each state at the start time."""

    @abstractmethod
    def compute_rates(self, params: Params, state: StateVector, inputs: Inputs) -> Sequence[Any]:
        """Return the time derivative of each state."""

    @abstractmethod
    def compute_outputs(self, params: Params, state: StateVector, inputs: Inputs) -> Sequence[Any]:
        """Return the value of each output, followed by each extra."""

    def compute_dead_times(self, params: Params, rows: Rows) -> StateVector:
        """Return each distinct input delay, as float[batch]."""
        return ()

    def compute_switch_times(self, params: Params, rows: Rows) -> StateVector:
        """Return the times at which a comparison with `t` changes the rates, as float[batch]."""
        return ()

    def create_held_resolver(self, params: Params, rows: Rows) -> Callable[[Name], Any]:
        """Return a function that resolves the names, except `t`, in `switching_functions`."""
        raise NotImplementedError

    def count_unscored_rows(self, output: str) -> int:
        return int(output in self.measured_starts)

    def describe_start(self) -> str:
        start = "the first row" if self.measured_starts else "the starting values"
        start = "rest" if self.scheme.at_rest else start
        return f"from {'a steady state' if self.steady_starts else start}"

    def initialize_state(self, params: Params, rows: Rows) -> OdeState:
        delays = self.compute_dead_times(params, rows)
        nan_if_negative = sum(jnp.where(delay >= 0, 0, jnp.nan) for delay in delays)
        state = tuple(
            x + nan_if_negative + rows.zeros for x in self.compute_initial_states(params, rows)
        )
        sources = tuple(rows.zeros + (rows.k - 1) for _ in delays)
        ode_state = OdeState(state, sources, self.scheme.integrator.initialize_controller(state))
        if self.switching_functions or (self.jumps and self.jumps.conditions):
            ode_state = ode_state._replace(crossing_budget=rows.zeros + INITIAL_CROSSING_BUDGET)
        if self.jumps:
            return self.jumps.initialize_latches(
                params, ode_state, self.create_input_resolver(rows, 0.0, delays, sources)
            )
        return ode_state

    def advance_state(
        self, params: Params, state: OdeState, rows: Rows
    ) -> tuple[Any, Sequence[jax.Array]]:
        # Times are relative to the previous row, so that a Unix time loses no precision.
        previous_row = rows._replace(k=jnp.maximum(rows.k - 1, rows.first_row))
        has_finite_time: Any = True
        if self.scheme.has_steady_rows:  # A steady-state row uses its inputs and doses.
            has_finite_time = jnp.isfinite(rows.get_cell(self.get_column_index("t")))
            previous_row = previous_row._replace(
                k=jnp.where(has_finite_time, previous_row.k, rows.k)
            )
        sample_interval = jnp.maximum(self.compute_elapsed_time(rows.k, previous_row), 0)
        delays = self.compute_dead_times(params, rows)
        if self.jumps and self.scheme.has_steady_rows:
            inputs = self.create_input_resolver(previous_row, 0.0, delays, state.sources)
            state = self.jumps.apply_row_events(params, state, inputs, rows, ~has_finite_time)
        if delays or self.has_switches or self.scheme.has_steady_rows or state.latches:
            state = EventLoop(
                self, params, previous_row, rows, sample_interval, delays
            ).integrate_segments(state)
        else:
            rates = self.create_segment_rates(params, previous_row, 0.0, sample_interval, (), ())
            x, controller_state = self.scheme.integrator.integrate_interval(
                rates,
                state.state,
                state.controller_state,
                (0.0, sample_interval, sample_interval),
                previous_row.resolution,
            )
            state = state._replace(state=x, controller_state=controller_state)

        inputs = self.create_input_resolver(
            previous_row, sample_interval, delays, state.sources, rows.k
        )
        if self.jumps:
            state = self.jumps.apply_row_events(params, state, inputs, rows, has_finite_time)
        outputs = [y + rows.zeros for y in self.compute_outputs(params, state.state, inputs)]
        feedback_state = tuple(
            rows.apply_feedback(self.get_column_index(name), x) if name in self.outputs else x
            for name, x in zip(self.states, state.state, strict=True)
        )
        return state._replace(state=feedback_state), outputs

    def get_named_states(self, state: OdeState) -> dict[str, jax.Array]:
        return dict(zip(self.states, state.state, strict=True))

    def replace_states(self, state: OdeState, named_states: Mapping[str, jax.Array]) -> OdeState:
        return state._replace(state=tuple(named_states[name] for name in self.states))

    def compute_elapsed_time(self, row: jax.Array, previous_row: Rows) -> jax.Array:
        """Return the time from `previous_row` to the row at index `row`."""
        return self.get_time(previous_row._replace(k=row)) - self.get_time(previous_row)

    def get_time(self, row: Rows, elapsed_time: Any = None) -> jax.Array:
        """Return t at `row`, plus `elapsed_time` if given. It is finite even for a steady state."""
        time = row.get_cell(self.get_column_index("t"))
        if not self.scheme.has_steady_rows:
            return time if elapsed_time is None else time + elapsed_time
        # Before the data, t is held at the next row's time. After it, t continues from the last
        # row's.
        is_before_data = time == -jnp.inf
        neighbor_row = jnp.where(is_before_data, row.k + 1, jnp.maximum(row.k - 1, row.first_row))
        neighbor_time = row._replace(k=neighbor_row).get_cell(self.get_column_index("t"))
        follows_steady_row = ~is_before_data & (neighbor_time == jnp.inf) & (row.k > row.first_row)
        neighbor_time = jnp.where(
            follows_steady_row,
            _STEADY_STATE_TIME,
            jnp.where(jnp.isinf(neighbor_time), 0, neighbor_time),
        )
        time = jnp.where(jnp.isinf(time), neighbor_time, time)
        return time if elapsed_time is None else time + jnp.where(is_before_data, 0, elapsed_time)

    def create_input_resolver(
        self,
        previous_row: Rows,
        time: Any,
        delays: StateVector,
        sources: StateVector,
        row: Any = None,
    ) -> Inputs:
        """Return the `Inputs` at `time` after `previous_row`, or exactly at `row` if given."""

        def get_input(name: str, delay: int | None) -> jax.Array:
            column = self.get_column_index(name)
            if delay is None and row is not None:
                current_row = previous_row._replace(k=row)
                if name == "t" and self.scheme.has_steady_rows:
                    return jnp.where(
                        current_row.get_cell(column) > _STEADY_STATE_TIME,
                        _STEADY_STATE_TIME,
                        self.get_time(current_row),
                    )
                return current_row.get_cell(column)
            if name == "t" and delay is not None:  # Whether the delayed first row has arrived.
                return 1.0 * (sources[delay] >= previous_row.first_row)
            if name == "t":
                return self.get_time(previous_row, time)
            source = previous_row.k if delay is None else sources[delay].astype(jnp.int32)
            source_row = previous_row._replace(k=jnp.maximum(source, previous_row.first_row))
            result = source_row.get_cell(column)
            if self.scheme.interpolates:
                sample_interval = self.compute_elapsed_time(source_row.k + 1, source_row)
                elapsed_time = (
                    time
                    - self.compute_elapsed_time(source_row.k, previous_row)
                    - (0 if delay is None else delays[delay])
                )
                fraction = jnp.where(
                    (source >= previous_row.first_row) & (sample_interval > 0),
                    elapsed_time / sample_interval,
                    0,
                )
                result = result + fraction * (source_row.get_cell(column, -1) - result)
            return (
                jnp.where(source < previous_row.first_row, 0, result)
                if self.scheme.at_rest
                else result
            )

        return get_input

    def create_segment_rates(
        self,
        params: Params,
        previous_row: Rows,
        start: Any,
        end_time: Any,
        delays: StateVector,
        sources: StateVector,
    ) -> Derivatives:
        """Return the rate function for a smooth segment, `start` to `end_time` after
        `previous_row`.
        """

        def compute_rates(state: StateVector, time: Any) -> StateVector:
            inputs = self.create_input_resolver(previous_row, time, delays, sources)
            midpoint = self.get_time(previous_row, (start + end_time) / 2)
            segment_params = {**params, MIDPOINT_TIME: midpoint} if self.has_switches else params
            rates_by_name = dict(
                zip(self.states, self.compute_rates(segment_params, state, inputs), strict=True)
            )
            # While some states converge to their initial steady state, the others are held
            # constant.
            for name in (
                x for x in rates_by_name if self.steady_starts and x not in self.steady_starts
            ):
                rates_by_name[name] = jnp.where(
                    previous_row.k == previous_row.first_row, 0, rates_by_name[name]
                )
            return tuple(rate + previous_row.zeros for rate in rates_by_name.values())

        return compute_rates
