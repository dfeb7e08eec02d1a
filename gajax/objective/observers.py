"""Observers that feed back innovations by fitted gains, if `Rows.observer_gain` is not None."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gajax import backend
from gajax.models.system import Params, Rows, System
from gajax.records import Floats, ModelStructure, ParameterScale

MAX_GAINS = 200


@dataclass(frozen=True)
class Observer:
    """The base observer, which runs the system without correction."""

    system: System

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """The shapes of the observer's parameters, by name."""
        return {}

    def initialize_state(self, params: Params, rows: Rows) -> Any:
        """Return the state before the first step; see `System.initialize_state`."""
        return self.system.initialize_state(params, rows)

    def advance_state(
        self, params: Params, state: Any, rows: Rows
    ) -> tuple[Any, Sequence[jax.Array]]:
        """Return the next state and the predictions; see `System.advance_state`."""
        return self.system.advance_state(params, state, rows)

    def estimate_scales(
        self, time_series: Sequence[Floats], fixed: Mapping[str, float]
    ) -> Mapping[str, ParameterScale]:
        """Return the typical scales of the system's and the observer's parameters."""
        return self.system.estimate_scales(time_series, fixed)

    def analyze_structure(
        self, free: frozenset[str], measured_outputs: frozenset[str]
    ) -> ModelStructure:
        """Return which `free` parameters are linear or symmetric; see `System`."""
        return self.system.analyze_structure(free, measured_outputs)


@dataclass(frozen=True)
class StateGains(Observer):
    """An observer that adds a gain times each output's innovation to every state after each row."""

    states: tuple[tuple[str, tuple[int, ...]], ...] = ()  # The name and shape of each state.

    @classmethod
    def from_system(cls, system: System, parameters: Mapping[str, tuple[int, ...]]) -> StateGains:
        """Return the observer for the states that tracing `system` reveals."""

        def get_initial_states(params: Params, table: jax.Array) -> Any:
            rows = Rows(table, jnp.int32(system.lead_rows), jnp.zeros(1), None)
            return system.get_named_states(system.initialize_state(params, rows))

        params = {name: np.zeros((*shape, 1)) for name, shape in parameters.items()}
        table = np.zeros((system.lead_rows + 2, len(system.inputs) + len(system.outputs)))
        with backend.pin_jax_config():
            state_shapes = jax.eval_shape(get_initial_states, params, table)
        gain_count = sum(array.size for array in state_shapes.values()) * len(system.outputs)
        if not 0 < gain_count <= MAX_GAINS:
            raise ValueError(
                f"prediction='filtered' requires from 1 to {MAX_GAINS} gains, one for each state "
                f"and output, and this model has {gain_count}. Use 'free_run' or 'one_step'."
            )
        return cls(system, tuple((name, array.shape[:-1]) for name, array in state_shapes.items()))

    def _get_gain_name(self, state: str, output: str) -> str:
        return f"{state}.gain" + f".{output}" * (len(self.system.outputs) > 1)

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        return {
            self._get_gain_name(x, y): shape
            for x, shape in self.states
            for y in self.system.outputs
        }

    def advance_state(
        self, params: Params, state: Any, rows: Rows
    ) -> tuple[Any, Sequence[jax.Array]]:
        system = self.system
        state, predictions = system.advance_state(params, state, rows._replace(observer_gain=None))
        if rows.observer_gain is None:
            return state, predictions
        innovations = {
            y: rows.compute_innovation(system.get_column_index(y), predictions[i])
            for i, y in enumerate(system.outputs)
        }
        corrected_states = {
            name: value
            + sum(
                params[self._get_gain_name(name, y)] * innovation
                for y, innovation in innovations.items()
            )
            for name, value in system.get_named_states(state).items()
        }
        return system.replace_states(state, corrected_states), predictions

    def estimate_scales(
        self, time_series: Sequence[Floats], fixed: Mapping[str, float]
    ) -> Mapping[str, ParameterScale]:
        system, parameter_scales = (
            self.system,
            dict(self.system.estimate_scales(time_series, fixed)),
        )
        state_scales = system.estimate_state_scales(time_series, fixed)
        for state, _ in self.states:
            for output in system.outputs:
                base_name = state.partition("[")[0]
                ratio = state_scales.get(base_name, 1.0) / state_scales.get(output, 1.0)
                scale_info = (
                    ParameterScale(0.5, value_range=(0.0, 1.0))
                    if base_name == output
                    else ParameterScale(ratio / 2)
                )
                parameter_scales[self._get_gain_name(state, output)] = scale_info
        return parameter_scales

    def analyze_structure(
        self, free: frozenset[str], measured_outputs: frozenset[str]
    ) -> ModelStructure:
        return ModelStructure()  # The innovations couple every parameter to every state.


@dataclass(frozen=True)
class ColoredNoise(Observer):
    """A Box-Jenkins observer: a free run whose last `order` residuals predict the next one."""

    order: int = 1

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        return {
            name: ()
            for output in self.system.outputs
            for name in self._get_coefficient_names(output)
        }

    def _get_coefficient_names(self, output: str) -> list[str]:
        return [f"{output}.ar{lag}" for lag in range(1, self.order + 1)]

    def initialize_state(self, params: Params, rows: Rows) -> Any:
        return self.system.initialize_state(params, rows), [(rows.zeros,) * self.order] * len(
            self.system.outputs
        )

    def advance_state(
        self, params: Params, state: Any, rows: Rows
    ) -> tuple[Any, Sequence[jax.Array]]:
        system_state, reported_values = self.system.advance_state(
            params, state[0], rows._replace(observer_gain=None)
        )
        predictions, histories = list(reported_values), []
        for i, (output, history) in enumerate(zip(self.system.outputs, state[1], strict=True)):
            noise = sum(
                params[name] * past_noise
                for name, past_noise in zip(
                    self._get_coefficient_names(output), history, strict=True
                )
            )
            predictions[i] = predictions[i] + noise
            histories.append(
                (
                    noise
                    + rows.compute_innovation(self.system.get_column_index(output), predictions[i]),
                    *history[:-1],
                )
            )
        return (system_state, histories), predictions

    def estimate_scales(
        self, time_series: Sequence[Floats], fixed: Mapping[str, float]
    ) -> Mapping[str, ParameterScale]:
        coefficient_scales = dict.fromkeys(
            self.shapes, ParameterScale(0.1, value_range=(-0.1, 0.1))
        )
        coefficient_scales |= {
            self._get_coefficient_names(y)[0]: ParameterScale(0.5, value_range=(0.0, 1.0))
            for y in self.system.outputs
        }
        return {**self.system.estimate_scales(time_series, fixed), **coefficient_scales}

    def analyze_structure(
        self, free: frozenset[str], measured_outputs: frozenset[str]
    ) -> ModelStructure:
        return self.system.analyze_structure(free.difference(self.shapes), frozenset())
