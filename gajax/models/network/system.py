"""The `System` implementation of a neural network."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from gajax import backend
from gajax.models.network.layers import UNITS, Unit, add_weighted_signals, take_rows
from gajax.models.python import create_weight_scale
from gajax.models.system import Params, Rows, System
from gajax.records import Floats, ModelStructure, ParameterScale


class Architecture(NamedTuple):
    """The validated, hashable form of a `Network`."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    widths: tuple[int, ...]  # Of each layer, the outputs last.
    units: tuple[Unit, ...]
    mask: bytes  # bool[units, units]
    input_lags: tuple[int, ...]
    output_lags: tuple[int, ...]
    standardize: bool

    @property
    def fan_in(self) -> int:
        """The number of inputs of the first layer."""
        return len(self.inputs) * len(self.input_lags) + len(self.outputs) * len(self.output_lags)


class _Layer(NamedTuple):
    number: int
    unit: Unit
    fan_in: int
    width: int
    sources: slice  # The range of units from which it has feedback.
    links: NDArray[np.bool_]  # bool[source units, width]


class _NetworkState(NamedTuple):
    history: Any  # float[maximum lag, outputs, batch], newest first, standardized.
    units: Any  # float[units, batch]: every unit's previous value.
    feedback: dict[int, Any]  # Masked layers' weights, zero-filled once rather than per row.


class NetworkSystem(System):
    """A `Network`, vectorized over the batch axis."""

    def __init__(self, architecture: Architecture, at_rest: bool) -> None:
        self.architecture, self.inputs, self.outputs = (
            architecture,
            architecture.inputs,
            architecture.outputs,
        )
        mask = np.frombuffer(architecture.mask, bool).reshape(sum(architecture.widths), -1)
        self.layers = _create_layers(architecture, mask)
        self.shapes = {
            name: shape for layer in self.layers for name, shape in _get_parameter_shapes(layer)
        }
        self.max_output_lag = max(architecture.output_lags, default=0)
        self.lead_rows = max(self.max_output_lag, *architecture.input_lags)
        self.is_recurrent, self.has_feedback = bool(mask.any()), self.max_output_lag > 0
        self.is_dynamic, self.starts_at_rest = self.is_recurrent or self.has_feedback, at_rest
        is_affine = architecture.units[-1] == UNITS["linear"]
        self.is_network = not is_affine or len(self.layers) > 1  # Else it is a linear filter.
        self.is_formula = not self.is_dynamic
        self.is_linear = not (self.is_network or self.is_dynamic)
        self.standardized = (*self.inputs, *self.outputs * is_affine) * architecture.standardize
        self.text = self._describe_architecture()
        units = tuple(map(_compute_unit_fingerprint, architecture.units))
        self._identity = architecture._replace(units=units), at_rest

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NetworkSystem) and self._identity == other._identity

    def _describe_architecture(self) -> str:
        architecture, names = self.architecture, {unit: name for name, unit in UNITS.items()}
        kind = (
            "recurrent" if self.is_recurrent else "NARX" if self.max_output_lag else "feed-forward"
        )
        layers = (f"{layer.width} {names.get(layer.unit, 'custom')}" for layer in self.layers)
        parameter_count = sum(map(math.prod, self.shapes.values()))
        text = (
            f"{kind} network of {parameter_count} parameters: {architecture.fan_in} in, "
            f"{', '.join(layers)}"
        )
        if self.lead_rows:
            text += (
                f"; input lags {list(architecture.input_lags)}, output lags "
                f"{list(architecture.output_lags)}"
            )
        return text

    def get_initial_rows(self, output: str) -> Sequence[int]:
        return (
            ()
            if self.starts_at_rest
            else range(self.lead_rows - self.max_output_lag, self.lead_rows)
        )

    def describe_start(self) -> str:
        units = ", with the units at zero" if self.is_recurrent and not self.starts_at_rest else ""
        return (super().describe_start() if self.lead_rows else "from the first row") + units

    def compute_data_moments(self, time_series: Sequence[Floats]) -> Mapping[str, float]:
        moments = {}
        for name in self.standardized:
            column = _get_nonmissing_values(time_series, self.get_column_index(name))
            moments[f"{name}.mean"] = float(column.mean())
            std = column.std() if np.ptp(column) else abs(column[0])
            moments[f"{name}.scale"] = float(std or 1.0)
        return moments

    def analyze_structure(
        self, free: frozenset[str], measured_outputs: frozenset[str]
    ) -> ModelStructure:
        # The last of several layers is also linear. But an exact solve gives nearly collinear units
        # huge opposite weights, and the output oscillates between samples.
        return ModelStructure(linear=tuple(n for n in self.shapes if n in free and self.is_linear))

    def estimate_scales(
        self, time_series: Sequence[Floats], fixed: Mapping[str, float]
    ) -> Mapping[str, ParameterScale]:
        def compute_max_rms(names: Sequence[str]) -> float:
            raw_columns = [
                _get_nonmissing_values(time_series, self.get_column_index(name))
                for name in names
                if name not in self.standardized
            ]
            return max((math.sqrt(np.mean(column**2)) for column in raw_columns), default=0) or 1.0

        parameter_scales = {}
        for layer in self.layers:
            gain = layer.unit.gain
            if layer is self.layers[-1] and layer.unit == UNITS["linear"]:
                gain = compute_max_rms(self.outputs)
            weight_std = gain / math.sqrt(layer.fan_in + layer.links.sum(axis=0).max())
            input_scale = compute_max_rms(self.inputs) if layer.number == 1 else 1.0
            parameter_scales[f"w{layer.number}"] = create_weight_scale(weight_std / input_scale)
            parameter_scales[f"b{layer.number}"] = create_weight_scale(gain / 2)
            parameter_scales[f"r{layer.number}"] = create_weight_scale(weight_std)
        return {name: parameter_scales[name] for name in self.shapes}

    def initialize_state(self, params: Params, rows: Rows) -> _NetworkState:
        history = units = None
        if self.max_output_lag:
            measured = (
                _get_row_window(rows, 1, self.max_output_lag)[:, len(self.inputs) :, None]
                + rows.zeros
            )
            history = self._standardize_values(params, self.outputs, measured)
        if self.is_recurrent:
            units = jnp.broadcast_to(rows.zeros, (sum(self.architecture.widths), len(rows.zeros)))
        feedback = {}
        for layer in self.layers:
            if not layer.links.all():
                indices = np.where(layer.links.ravel(), np.cumsum(layer.links) - 1, -1)
                dense_weights = take_rows(params[f"r{layer.number}"], indices)
                feedback[layer.number] = dense_weights.reshape(*layer.links.shape, -1)
        return _NetworkState(history, units, feedback)

    def advance_state(
        self, params: Params, state: _NetworkState, rows: Rows
    ) -> tuple[Any, Sequence[jax.Array]]:
        signals, values = self._gather_input_signals(params, state, rows), []
        for layer in self.layers:
            weighted_sum = layer.unit.bias_sign * params[f"b{layer.number}"]
            weighted_sum = add_weighted_signals(weighted_sum, params[f"w{layer.number}"], signals)
            if layer.links.size:
                weights = state.feedback.get(layer.number, params[f"r{layer.number}"])
                weighted_sum = add_weighted_signals(
                    weighted_sum, weights, state.units[layer.sources]
                )
            signals = layer.unit.activation(weighted_sum).astype(weighted_sum.dtype)
            values.append(signals)
        if self.outputs[0] in self.standardized:
            mean, scale = _get_moments(params, self.outputs)
            signals = mean + scale * signals
        predictions = list(jnp.unstack(signals))
        if self.is_recurrent:
            state = state._replace(units=jnp.concatenate(values))
        if self.max_output_lag:
            feedback_values = [
                rows.apply_feedback(len(self.inputs) + i, y) for i, y in enumerate(predictions)
            ]
            latest_outputs = self._standardize_values(
                params, self.outputs, jnp.stack(feedback_values)
            )
            state = state._replace(
                history=jnp.concatenate([latest_outputs[None], state.history[:-1]])
            )
        return state, predictions

    def _gather_input_signals(self, params: Params, state: _NetworkState, rows: Rows) -> jax.Array:
        """Return the first layer's signals: all inputs at each lag, then the lagged outputs."""
        signal_blocks, lags = [], self.architecture.input_lags
        if self.inputs:
            if rows.k.ndim:  # In a minibatch, each entry may read a different row.
                columns = range(len(self.inputs))
                inputs = jnp.array(
                    [[rows.get_cell(column, lag) for column in columns] for lag in lags]
                )
            else:
                inputs = take_rows(_get_row_window(rows, 0, lags[-1]), lags)[
                    :, : len(self.inputs), None
                ]
            inputs = self._standardize_values(params, self.inputs, inputs)
            signal_blocks.append(inputs.reshape(-1, inputs.shape[-1]))
        if not self.max_output_lag:
            return signal_blocks[0]
        history = take_rows(state.history, np.array(self.architecture.output_lags) - 1)
        signal_blocks = [signal_block + rows.zeros for signal_block in signal_blocks]
        return jnp.concatenate([*signal_blocks, history.reshape(-1, len(rows.zeros))])

    def _standardize_values(
        self, params: Params, names: tuple[str, ...], values: jax.Array
    ) -> jax.Array:
        if names[0] not in self.standardized:
            return values
        mean, scale = _get_moments(params, names)
        return (values - mean) / scale


def _create_layers(architecture: Architecture, mask: NDArray[np.bool_]) -> list[_Layer]:
    layers, fan_in = [], architecture.fan_in
    masks = np.split(mask, np.cumsum(architecture.widths)[:-1])
    for number, (unit, layer_mask) in enumerate(zip(architecture.units, masks, strict=True), 1):
        source_indices = np.flatnonzero(layer_mask.any(axis=0))
        sources = (
            slice(source_indices[0], source_indices[-1] + 1) if source_indices.size else slice(0)
        )
        layers.append(_Layer(number, unit, fan_in, len(layer_mask), sources, layer_mask.T[sources]))
        fan_in = len(layer_mask)
    return layers


def _get_parameter_shapes(layer: _Layer) -> list[tuple[str, tuple[int, ...]]]:
    shapes = {"w": (layer.fan_in, layer.width), "b": (layer.width,)}
    if layer.links.size:
        shapes["r"] = layer.links.shape if layer.links.all() else (int(layer.links.sum()),)
    return [(f"{prefix}{layer.number}", shape) for prefix, shape in shapes.items()]


def _compute_unit_fingerprint(unit: Unit) -> Any:
    """Return a hashable key for `unit`. A custom activation is retraced, as globals may change."""
    if unit in UNITS.values():
        return unit
    example = np.zeros((2, 3))
    if np.shape(jax.eval_shape(lambda x: unit.activation(x), example)) != example.shape:
        raise ValueError(
            f"A Network's activation must return an array of its input's shape, {example.shape}."
        )
    return backend.compute_fingerprint(unit.activation, example)


def _get_row_window(rows: Rows, min_lag: int, max_lag: int) -> jax.Array:
    """Return the rows from lag `min_lag` to lag `max_lag`, as float[rows, columns]."""
    first_row = (rows.k - max_lag).astype(jnp.uint32)
    return lax.dynamic_slice_in_dim(rows.table, first_row, max_lag - min_lag + 1)[::-1]


def _get_moments(params: Params, names: Sequence[str]) -> list[jax.Array]:
    """Return the means and the scales of the columns `names`, each as float[names, 1]."""
    return [jnp.stack([params[f"{n}.{kind}"][:1] for n in names]) for kind in ("mean", "scale")]


def _get_nonmissing_values(time_series: Sequence[Floats], column: int) -> Floats:
    values = np.concatenate([series[:, column] for series in time_series])
    values = values[~np.isnan(values)]
    return values if values.size else np.zeros(1)
