"""The `System` implementation of curves and difference equations."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gajax.equations.equation import Equation
from gajax.equations.exact import find_inexact_operation
from gajax.equations.expression import Name
from gajax.equations.syntax import MAX_LAG
from gajax.equations.tokens import truncate_text
from gajax.models.symbolic import SymbolicSystem
from gajax.models.system import InitialStateKind, Params, Rows

# A short history is a tuple of vectors, newest first. Shifting a long one would cost more than the
# equation, so it is a ring buffer: an array whose row k % depth holds sample k.
_MAX_TUPLE_DEPTH = 12

_Lag = tuple[int, str | None]  # A number of rows, plus the value of a parameter.


class _RingBuffer(NamedTuple):
    samples: jax.Array  # float[depth, batch]
    # The values that the next step reads. Reading them in the step that writes would make XLA copy
    # the buffer.
    prefetched: tuple[jax.Array, ...]


class DifferenceSystem(SymbolicSystem):
    """A system whose equation is evaluated once per row."""

    def __init__(
        self, equation: Equation, lags: Mapping[str, tuple[float, float]], at_rest: bool
    ) -> None:
        """`lags` has the bounds of each parameter that counts samples."""
        super().__init__(equation, tuple(sorted(lags.items())), at_rest)
        self.depths: dict[str, int] = {}
        self.rings: dict[str, list[_Lag]] = {}  # With the lags at which each is read.
        for use in equation.uses:
            if use.name in self.shapes:
                continue
            max_lag = self._get_max_lag(use, lags)
            self.lead_rows = max(self.lead_rows, max_lag)
            if max_lag and use.name not in self.inputs:
                self.depths[use.name] = max(self.depths.get(use.name, 0), max_lag)
                if use.lag_parameter or max_lag > _MAX_TUPLE_DEPTH:
                    self.rings[use.name] = []
        for use in equation.uses:
            if use.name in self.rings and (use.lag or use.lag_parameter):
                self.rings[use.name].append((use.lag, use.lag_parameter))
        self.starts_at_rest, self.is_dynamic = at_rest, bool(self.depths)
        self.is_formula = not self.is_dynamic
        self.has_feedback = any(name in self.depths for name in self.outputs)
        self.has_innovations = bool(equation.innovations)
        self.initialized_names = {line.name for line in equation.starts}
        for line in equation.starts:
            if line.name not in self.depths:
                raise ValueError(
                    f"{truncate_text(line.text)!r} has no effect, as no line reads a lagged value "
                    f"of {line.name!r}."
                )

    def _get_max_lag(self, use: Name, lags: Mapping[str, tuple[float, float]]) -> int:
        if use.delay is not None:
            raise ValueError(
                f"{use.name}(t - ...) is a dead time, which requires a differential equation. In a "
                f"difference equation write {use.name}[k-n]."
            )
        if use.lag_parameter is None:
            return use.lag
        lower, upper = lags[use.lag_parameter]
        min_lag = (0 if use.name in self.inputs else 1) - use.lag
        if not min_lag <= lower <= upper <= MAX_LAG:
            raise ValueError(
                f"The lag {use.lag_parameter!r} of {use.name!r} requires bounds between {min_lag} "
                f"and {MAX_LAG:,}, such as bounds={{{use.lag_parameter!r}: ({min_lag}, "
                f"{min_lag + 20})}}."
            )
        return use.lag + int(upper)

    def get_inexact_reason(self) -> str | None:
        inexact_operations = (
            find_inexact_operation(line.expression) for line in self.equation.lines
        )
        return next((f"the equation uses {name!r}" for name in inexact_operations if name), None)

    def get_initial_rows(self, output: str) -> Sequence[int]:
        is_measured = output not in self.initialized_names and not self.starts_at_rest
        history_rows = range(self.lead_rows - self.depths.get(output, 0), self.lead_rows)
        return [
            *([0] if self.is_read_by_initial_value(output) else []),
            *(history_rows if is_measured else []),
        ]

    def get_initial_state_kind(self) -> InitialStateKind:
        if self.starts_at_rest and self.lead_rows:
            return "fixed"
        return self.classify_initial_states(self.depths)

    def initialize_state(self, params: Params, rows: Rows) -> Any:
        first_row_lag = 0 if self.starts_at_rest else self.lead_rows
        initial_values = self.compute_initial_values(params, rows, first_row_lag, self.depths)

        def get_lagged_value(name: str, lag: Any) -> jax.Array:
            if name in initial_values or name in self.hidden:
                return initial_values.get(name, rows.zeros) + jnp.zeros_like(lag, rows.zeros.dtype)
            return rows.get_cell(self.get_column_index(name), lag) + rows.zeros

        def create_history(name: str, depth: int) -> Any:
            if name in self.rings:
                samples = get_lagged_value(
                    name, (rows.k - 1 - jnp.arange(depth)[:, None]) % depth + 1
                )
                return self._create_ring_buffer(name, samples, params, rows.k)
            return tuple(get_lagged_value(name, lag) for lag in range(1, depth + 1))

        return {name: create_history(name, depth) for name, depth in self.depths.items()}

    def advance_state(
        self, params: Params, state: Any, rows: Rows
    ) -> tuple[Any, Sequence[jax.Array]]:
        # With noise terms: predict without them, set each to its output's innovation, and step
        # again.
        predicted_values = corrected_values = self._evaluate_lines(params, state, rows, {})
        if self.has_innovations and rows.observer_gain is not None:
            noise_terms = self.equation.innovations.items()
            innovations = {
                e: rows.compute_innovation(self.get_column_index(y), predicted_values[y])
                for e, y in noise_terms
            }
            corrected_values = self._evaluate_lines(params, state, rows, innovations)
        state = {
            name: self._push_value(name, state[name], corrected_values[name], params, rows)
            for name in state
        }
        return state, [predicted_values[name] for name in (*self.outputs, *self.extras)]

    def get_named_states(self, state: Any) -> dict[str, jax.Array]:
        if self.rings:
            raise ValueError(
                f"prediction='filtered' supports fixed lags of at most {_MAX_TUPLE_DEPTH} rows, "
                f"but the lag of {next(iter(self.rings))!r} is longer or fitted. Use 'one_step', "
                "or noise terms e[k]."
            )
        return {
            _format_lagged_name(x, lag): value for x in state for lag, value in enumerate(state[x])
        }

    def replace_states(self, state: Any, named_states: Mapping[str, jax.Array]) -> Any:
        return {
            x: tuple(named_states[_format_lagged_name(x, lag)] for lag in range(len(state[x])))
            for x in state
        }

    def _evaluate_lines(
        self, params: Params, state: Any, rows: Rows, overrides: Mapping[str, jax.Array]
    ) -> dict[str, Any]:
        """Return every line's value at this row, with `overrides` replacing those that it names."""
        line_values: dict[str, Any] = dict(overrides)

        def resolve_name(use: Name) -> Any:
            if use.name in params:
                return params[use.name]
            lag = use.lag, use.lag_parameter
            if use.name in self.inputs:
                return rows.get_cell(self.get_column_index(use.name), _compute_lag(lag, params))
            if not use.lag and not use.lag_parameter:
                return line_values[use.name]
            if use.name in self.rings:
                return state[use.name].prefetched[self.rings[use.name].index(lag)]
            return state[use.name][use.lag - 1]

        for line in (line for line in self.equation.values if line.name not in overrides):
            value = jnp.asarray(
                self.evaluate_node(line.expression, resolve_name, rows), rows.zeros.dtype
            )
            line_values[line.name] = jnp.broadcast_to(value, rows.zeros.shape)
        return line_values

    def _push_value(
        self, name: str, history: Any, value: jax.Array, params: Params, rows: Rows
    ) -> Any:
        if name in self.outputs and not self.has_innovations:
            value = rows.apply_feedback(self.get_column_index(name), value)
        if name in self.rings:
            slot = rows.k % len(history.samples)
            samples = lax.dynamic_update_index_in_dim(history.samples, value, slot, 0)
            return self._create_ring_buffer(name, samples, params, rows.k + 1)
        return (value, *history[:-1])

    def _create_ring_buffer(
        self, name: str, samples: jax.Array, params: Params, k: jax.Array
    ) -> _RingBuffer:
        """Return a ring buffer of `samples`, with the values that row `k` reads prefetched."""
        prefetched_values = (
            _read_ring_buffer(samples, k - _compute_lag(lag, params)) for lag in self.rings[name]
        )
        return _RingBuffer(samples, tuple(prefetched_values))


def _format_lagged_name(name: str, lag: int) -> str:
    return f"{name}[k-{lag}]" if lag else name


def _compute_lag(lag: _Lag, params: Params) -> Any:
    sample_count, parameter = lag
    return sample_count + params[parameter].astype(jnp.int32) if parameter else sample_count


def _read_ring_buffer(ring: jax.Array, sample: jax.Array) -> jax.Array:
    slot = sample % len(ring)
    if slot.ndim:
        return jnp.take_along_axis(ring, slot[None], 0, mode="promise_in_bounds")[0]
    return lax.dynamic_index_in_dim(ring, slot, keepdims=False)
