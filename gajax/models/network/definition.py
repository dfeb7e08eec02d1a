"""The public definition of a neural network model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from gajax.models.network.layers import UNITS, Unit
from gajax.models.network.system import Architecture, NetworkSystem
from gajax.models.python import to_arrays, to_name_tuple
from gajax.models.system import CodedModel, System

Activation = str | Callable[[jax.Array], jax.Array]

MAX_UNITS = 10_000


@dataclass(frozen=True, eq=False)
class Network(CodedModel):
    """Dense layers, with optional feedback between units and lagged inputs and outputs (NARX).

    Layer n has the weights `wn[source, unit]`, the biases `bn[unit]` and any feedback weights `rn`.

    Attributes:
        inputs: The columns that it reads. By default, all that are not outputs.
        outputs: The columns that it predicts, one to each unit of the last layer.
        hidden: The width of the hidden layer, or of each. `()` is none.
        activation: Of the hidden units: "tanh", "relu", "sigmoid", "threshold", "linear", the
            paper's "logistic" (a sigmoid that subtracts its bias), or an elementwise JAX function.
        output_activation: Likewise, of the last layer. "softmax" suits one-hot classes.
        recurrent: True feeds each hidden layer, or else the output layer, its own last values.
            A bool[units, units] mask over all units, first layer first, is true at [i, j] if
            unit i reads the last value of unit j. Units start at zero.
        input_lags: The rows back at which the inputs are read. A number n is 0 to n.
        output_lags: The same for its own outputs. A number n is 1 to n.
        standardize: Centre and scale the columns by the training rows. Outputs are left alone
            unless their activation is linear.
    """

    inputs: str | Sequence[str] | None = None
    outputs: str | Sequence[str] = ("y",)
    _: KW_ONLY
    hidden: int | Sequence[int] = 8
    activation: Activation = "tanh"
    output_activation: Activation = "linear"
    recurrent: Any = False
    input_lags: int | Sequence[int] = 0
    output_lags: int | Sequence[int] = 0
    standardize: bool = True

    def __post_init__(self) -> None:
        self._create_architecture(to_name_tuple(self.inputs or ()), to_name_tuple(self.outputs))

    def bind(
        self,
        columns: Sequence[str],
        outputs: Sequence[str] | None,
        bounded_names: Sequence[str],
        at_rest: bool,
    ) -> System:
        outputs = to_name_tuple(outputs or self.outputs)
        non_outputs = [name for name in columns if name not in outputs]
        architecture = self._create_architecture(
            to_name_tuple(non_outputs if self.inputs is None else self.inputs), outputs
        )
        if not architecture.fan_in:
            raise ValueError(
                f"The Network has no inputs: the columns are {list(columns)}. Specify inputs or "
                "output_lags."
            )
        return NetworkSystem(architecture, at_rest)

    @staticmethod
    def arrays(params: Mapping[str, float]) -> dict[str, Any]:
        """Return `fit.params` as NumPy arrays by name: "w1", "b1" and so on."""
        return to_arrays(params)

    def _create_architecture(
        self, inputs: tuple[str, ...], outputs: tuple[str, ...]
    ) -> Architecture:
        names = [*inputs, *outputs]
        if not outputs or not all(isinstance(name, str) for name in names):
            raise ValueError(
                "A Network's inputs and outputs must be column names, with at least one output, "
                f"not {inputs!r} and {outputs!r}. Pass the layer widths as hidden=."
            )
        if duplicates := [name for name in names if names.count(name) > 1]:
            raise ValueError(
                f"The Network names {duplicates[0]!r} twice. To use an output's history, remove it "
                "from inputs and pass output_lags."
            )
        hidden_sizes = _parse_integers("hidden", self.hidden, 1)
        widths = (*hidden_sizes, len(outputs))
        if sum(widths) > MAX_UNITS:
            raise ValueError(
                f"The network has {sum(widths):,} units, and the limit is {MAX_UNITS:,}. Pass "
                "smaller widths as hidden=."
            )
        unit = _parse_activation("activation", self.activation)
        input_lags = _parse_lags("input_lags", self.input_lags, 0)
        if not input_lags:
            raise ValueError("input_lags is empty. For a network without inputs, pass inputs=().")
        return Architecture(
            inputs=inputs,
            outputs=outputs,
            widths=widths,
            units=(
                *[unit] * len(hidden_sizes),
                _parse_activation("output_activation", self.output_activation),
            ),
            mask=_create_recurrence_mask(self.recurrent, widths).tobytes(),
            input_lags=input_lags,
            output_lags=_parse_lags("output_lags", self.output_lags, 1),
            standardize=bool(self.standardize),
        )


def _parse_integers(name: str, option: Any, minimum: int) -> tuple[int, ...]:
    numbers = list(option) if np.iterable(option) else [option]
    if not all(isinstance(n, Integral) and int(n) >= minimum for n in numbers):
        raise ValueError(f"{name} must contain integers of at least {minimum}, not {option!r}.")
    return tuple(map(int, numbers))


def _parse_lags(name: str, option: Any, minimum: int) -> tuple[int, ...]:
    if np.iterable(option):
        return tuple(sorted(set(_parse_integers(name, option, minimum))))
    return tuple(range(minimum, _parse_integers(name, option, 0)[0] + 1))


def _parse_activation(name: str, activation: Any) -> Unit:
    if callable(activation):
        return Unit(activation)
    if not isinstance(activation, str) or activation not in UNITS:
        raise ValueError(f"{name} must be a function or one of {list(UNITS)}, not {activation!r}.")
    return UNITS[activation]


def _create_recurrence_mask(recurrent: Any, widths: tuple[int, ...]) -> NDArray[np.bool_]:
    layer_indices = np.repeat(np.arange(len(widths)), widths)
    if isinstance(recurrent, bool | np.bool_):
        return (
            recurrent
            & (layer_indices[:, None] == layer_indices)
            & (layer_indices < max(len(widths) - 1, 1))
        )
    mask = np.asarray(recurrent)
    if mask.shape != (layer_indices.size, layer_indices.size) or not np.isin(mask, (0, 1)).all():
        raise ValueError(
            f"recurrent must be True, False or a {layer_indices.size} by {layer_indices.size} "
            "mask of zeros and ones, for the hidden and output units in order. It has shape "
            f"{mask.shape}."
        )
    return mask.astype(bool)
