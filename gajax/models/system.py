"""The interface that every model implements: an initial state and a step function."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gajax.records import Floats, ModelStructure, ParameterScale

Params = Mapping[str, jax.Array]
# "measured": the data give every state at any row. "fitted": each other state starts from a free
# value. "fixed": some state depends on the rows since the start.
InitialStateKind = Literal["measured", "fitted", "fixed"]


class Rows(NamedTuple):
    """A cursor into the data table at one sample, with the simulation's settings."""

    # float[rows, columns]: the system's inputs, then its outputs. An optional last batch axis gives
    # each candidate separate data.
    table: jax.Array
    k: jax.Array  # The current row.
    zeros: jax.Array  # float[batch]
    observer_gain: jax.Array | None  # 0 or None is a free run, and 1 is one-step prediction.
    first_row: Any = 0  # The experiment's first simulated row.
    # An ODE's maximum step, or its tolerance if stiff; or, as an int, its steps per row.
    resolution: Any = None
    round_result: Any = None  # In exact arithmetic, the `exact.rounding` to apply to each result.

    def get_cell(self, column: int, lag: Any = 0) -> jax.Array:
        """Return the value of `column` at `lag` rows back. `lag` may differ between candidates."""
        row = (self.k - lag).astype(jnp.uint32)
        batch_shape = self.table.shape[2:]
        if row.ndim:
            index = row, np.uint32(column), *(np.arange(n, dtype=np.uint32) for n in batch_shape)
            return self.table.at[index].get(mode="promise_in_bounds")
        start_indices = row, np.uint32(column), *(np.uint32(0) for _ in batch_shape)
        return lax.dynamic_slice(self.table, start_indices, (1, 1, *batch_shape)).reshape(
            batch_shape
        )

    def map_batch(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(rows, *arguments)`, vmapped over the batch axis."""

        def evaluate_candidate(table: jax.Array, arguments: Any) -> Any:
            return function(self._replace(table=table), *arguments)

        return jax.vmap(evaluate_candidate, (-1 if self.table.ndim == 3 else None, -1), -1)(
            self.table, arguments
        )

    def apply_feedback(self, column: int, predicted: jax.Array) -> jax.Array:
        """Return `predicted`, moved toward the measurement of `column` by `observer_gain`."""
        if self.observer_gain is None:
            return predicted
        measured = self.get_cell(column)
        is_missing = jnp.isnan(measured)
        gain = jnp.where(is_missing, 0, self.observer_gain)
        return (1 - gain) * predicted + gain * jnp.where(is_missing, 0, measured)

    def compute_innovation(self, column: int, predicted: jax.Array) -> jax.Array:
        """Return `observer_gain` times (measured - predicted), or 0 for a missing measurement."""
        if self.observer_gain is None:
            return self.zeros
        measured = self.get_cell(column)
        is_missing = jnp.isnan(measured)
        return jnp.where(is_missing, 0, self.observer_gain) * (
            jnp.where(is_missing, 0, measured) - predicted
        )


class CodedModel(ABC):
    """A model that is defined in Python rather than as equation text."""

    @abstractmethod
    def bind(
        self,
        columns: Sequence[str],
        outputs: Sequence[str] | None,
        bounded_names: Sequence[str],
        at_rest: bool,
    ) -> System:
        """Return the system for data with `columns`, given `fit`'s outputs and bounded names."""


class System(ABC):
    """A model, bound to the column names of its data. Equal systems share compiled programs.

    Every parameter, state and output has a last batch axis with one entry per candidate, so that
    the time loop is vectorized.
    """

    identity: Hashable  # It changes whenever the computation does.
    text: str
    shapes: Mapping[str, tuple[int, ...]]  # Of each parameter, without the batch axis.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    hidden: tuple[str, ...] = ()
    extras: tuple[str, ...] = ()  # Values that follow the outputs, such as a noise scale.
    noise_parameters: tuple[str, ...] = ()  # Parameters that only the extras read.
    noise_inputs: tuple[str, ...] = ()  # Columns that only the extras read, in measured rows.
    sparse_inputs: tuple[str, ...] = ()  # Dose columns, in which an empty cell means no dose.
    # The parameters that only set the initial state, or None if they are unknown.
    starting_parameters: tuple[str, ...] | None = None

    # Traits that subclasses declare.
    lead_rows = 0  # Rows before the first step, which only supply lagged values.
    starts_at_rest = False  # Whether the lead rows are zeros put before the data.
    is_dynamic = True  # Whether a row's outputs depend on earlier rows.
    is_network = False  # Whether only the loss matters, not the individual parameters.
    is_formula = False  # Whether it is a stateless arithmetic expression.
    has_feedback = False  # Whether `advance_state` uses Rows.observer_gain.
    has_innovations = False  # Whether it reads `Rows.compute_innovation`, and so needs a gain.
    is_continuous = False  # Whether it is integrated between rows.
    has_jumps = False  # Whether an ODE's rates are known to be discontinuous.
    is_reversible = True  # Whether its loops allow reverse derivatives.

    @property
    def is_discrete_time(self) -> bool:
        """Whether each row is one time step."""
        return not self.is_continuous and bool(self.is_dynamic or self.lead_rows)

    @abstractmethod
    def initialize_state(self, params: Params, rows: Rows) -> Any:
        """Return the state before the first step, whose row is `rows.k`."""

    @abstractmethod
    def advance_state(
        self, params: Params, state: Any, rows: Rows
    ) -> tuple[Any, Sequence[jax.Array]]:
        """Return the next state, and the predicted outputs at this row followed by the extras."""

    def get_named_states(self, state: Any) -> dict[str, jax.Array]:
        """Return the floating-point leaves of `state` by name, for an observer to correct."""
        paths, _ = jax.tree_util.tree_flatten_with_path(state)
        return {_format_path(path): leaf for path, leaf in paths if leaf.dtype.kind == "f"}

    def replace_states(self, state: Any, named_states: Mapping[str, jax.Array]) -> Any:
        """Return `state` with its leaves replaced by those in `named_states`."""
        return jax.tree.map_with_path(
            lambda path, leaf: named_states.get(_format_path(path), leaf), state
        )

    def estimate_state_scales(
        self, time_series: Sequence[Floats], fixed: Mapping[str, float]
    ) -> dict[str, float]:
        """Return the typical magnitude of each output and hidden quantity."""
        return {}

    def expose_hidden_values(self) -> System:
        """Return a copy of the system with its named hidden quantities appended to `extras`."""
        system = copy.copy(self)
        system.extras = (*self.extras, *(name for name in self.hidden if "`" not in name))
        return system

    def __hash__(self) -> int:
        return hash((self.identity, self.extras))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, System) and (self.identity, self.extras) == (
            other.identity,
            other.extras,
        )

    def get_initial_rows(self, output: str) -> Sequence[int]:
        """Return the rows of an experiment from which `initialize_state` reads `output`."""
        return ()

    def get_initial_state_kind(self) -> InitialStateKind:
        """Return where the initial state comes from, and so whether a run can start at any row."""
        is_measured = self.is_network or any(map(self.get_initial_rows, self.outputs))
        return "fixed" if self.is_dynamic and not is_measured else "measured"

    def count_unscored_rows(self, output: str) -> int:
        """Return the number of leading rows of an experiment in which `output` is not scored."""
        return 0 if self.starts_at_rest else self.lead_rows

    def describe_start(self) -> str:
        """Return a description of the initial state for the summary."""
        if self.starts_at_rest:
            return "from rest"
        if not self.lead_rows:
            return "from the given state"
        return f"from the first {'row' if self.lead_rows == 1 else f'{self.lead_rows} rows'}"

    def analyze_structure(
        self, free: frozenset[str], measured_outputs: frozenset[str]
    ) -> ModelStructure:
        """Return which of the `free` parameters are linear or symmetric.

        The `measured_outputs` feed back their measurements, and never their predictions.
        """
        return ModelStructure()

    def estimate_scales(
        self, time_series: Sequence[Floats], fixed: Mapping[str, float]
    ) -> Mapping[str, ParameterScale]:
        """Return typical parameter scales, from each experiment's float[rows, columns]."""
        return {}

    def compute_constants(self, params: Params) -> dict[str, Any]:
        """Return `params` and every quantity that is computed from parameters alone."""
        return dict(params)

    def get_inexact_reason(self) -> str | None:
        """Return the reason that exact arithmetic is unavailable, or None if it is available."""
        return "the model is not a curve or a difference equation written as text"

    def compute_data_moments(self, time_series: Sequence[Floats]) -> Mapping[str, float]:
        """Return the fixed scalar parameters, outside `shapes`, computed from the training data."""
        return {}

    def get_column_index(self, name: str) -> int:
        """Return the table column of the input or output `name`."""
        return (*self.inputs, *self.outputs).index(name)


def _format_path(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or "state"
