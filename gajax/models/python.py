"""Models written as Python functions."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gajax import backend
from gajax.models.system import CodedModel, Params, Rows, System
from gajax.models.trainable import find_trainable_leaves
from gajax.records import Floats, ParameterScale


@dataclass(frozen=True, eq=False)
class Model(CodedModel):
    """A model written as a JAX function of one sample, for one set of parameters.

    Attributes:
        step: `step(params, state, inputs)` returns `(state, outputs)`. `inputs` maps each input's
            name to a scalar. `outputs` is a scalar, a sequence in order, or a dict.
        params: The parameters' names, or any pytree whose floating-point leaves give their shapes.
            In a Flax or Equinox model, only the leaves that its library trains are parameters.
            `step` gets a dict of scalars, or a pytree of that form. By default, those of `bounds`.
        inputs: The columns that `step` reads. By default, those that it is seen to read.
        outputs: The columns that `step` predicts. Every row is scored.
        state: The state before the first row: a pytree of numbers, or a function
            `state(params, first_row)`, where `first_row` has the inputs and outputs.
            Integers and complex numbers keep their type.
        network: Whether single parameters mean nothing, so that they get no standard errors. By
            default it is so if `params` is a module that can be called, such as Equinox's.
    """

    step: Callable[[Any, Any, Mapping[str, Any]], tuple[Any, Any]]
    params: Any = None
    _: KW_ONLY
    inputs: Sequence[str] | None = None
    outputs: Sequence[str] = ("y",)
    state: Any = None
    network: bool | None = None

    def bind(
        self,
        columns: Sequence[str],
        outputs: Sequence[str] | None,
        bounded_names: Sequence[str],
        at_rest: bool,
    ) -> System:
        if at_rest:
            raise ValueError("A Model is initialized from state=, so remove initial='rest'.")
        return PythonSystem(self, columns, outputs, bounded_names)

    def tree(self, params: Mapping[str, float]) -> Any:
        """Return the model's pytree, such as an Equinox module, with the values of `fit.params`."""
        tree = ParameterTree(list(params) if self.params is None else self.params)
        arrays = to_arrays(params)
        if missing_names := [name for name in tree.shapes if name not in arrays]:
            raise ValueError(
                f"params has no {missing_names[0]!r}. Pass the params of this model's fit."
            )
        return tree.build_tree({name: arrays[name] for name in tree.shapes})


class ParameterTree:
    """Converts between a user's parameter pytree and a dict of named leaves."""

    def __init__(self, template: Any) -> None:
        if isinstance(template, list | tuple) and all(isinstance(name, str) for name in template):
            template = dict.fromkeys(template, 0.0)
        paths, self.structure = jax.tree_util.tree_flatten_with_path(template)
        self.leaves = {
            jax.tree_util.keystr(path, simple=True, separator=".") or "params": leaf
            for path, leaf in paths
        }
        if len(self.leaves) < len(paths):
            names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in paths]
            raise ValueError(
                f"params has the duplicate name {max(names, key=names.count)!r} after its keys are "
                "joined by '.'. Rename one key."
            )
        flags = dict(zip(self.leaves, find_trainable_leaves(template), strict=True))
        self.frozen = {name for name, is_trainable in flags.items() if not is_trainable}
        names = [
            x for x, leaf in self.leaves.items() if _is_parameter(leaf) and x not in self.frozen
        ]
        if isinstance(template, dict) and set(names) == set(template):
            names = list(template)  # JAX sorts keys, but users expect insertion order.
        self.shapes = {name: np.shape(self.leaves[name]) for name in names}

    def build_tree(self, params: Mapping[str, Any]) -> Any:
        """Return the user's pytree with its leaves replaced by those in `params`."""
        leaves = (params.get(name, leaf) for name, leaf in self.leaves.items())
        return jax.tree.unflatten(self.structure, leaves)

    def estimate_scales(self) -> dict[str, ParameterScale]:
        """Return the scales of the initial weights, if the pytree has a random weight matrix."""
        arrays = {
            name: np.asarray(self.leaves[name], float)
            for name, shape in self.shapes.items()
            if shape
        }
        stds = {name: float(array.std()) if array.size else 0.0 for name, array in arrays.items()}
        matrix_stds = {name: std for name, std in stds.items() if arrays[name].ndim > 1 and std > 0}
        if not matrix_stds:
            return {}
        # Biases and gains are initialized to a constant, or are too few to estimate a standard
        # deviation.
        median_std = float(np.median(list(matrix_stds.values())))
        return {
            name: create_weight_scale(
                matrix_stds.get(name, median_std), float(array.mean()) * (not stds[name])
            )
            for name, array in arrays.items()
            if array.size
        }


def _is_parameter(leaf: Any) -> bool:
    if hasattr(leaf, "dtype"):
        return jnp.issubdtype(leaf.dtype, jnp.floating)
    return isinstance(leaf, int | float) and not isinstance(leaf, bool)


def create_weight_scale(std: float, center: float = 0.0) -> ParameterScale:
    """Return the scale and range of uniformly initialized weights with this `std` and `center`."""
    half_width = math.sqrt(3) * std
    return ParameterScale(scale=std, value_range=(center - half_width, center + half_width))


def to_arrays(params: Mapping[str, float]) -> dict[str, Any]:
    """Return `params` with keys such as "w[0,2]" gathered into NumPy arrays, and others as is."""
    gathered_values: dict[str, Any] = {}
    cells: dict[str, dict[tuple[int, ...], float]] = {}
    for key, value in params.items():
        if match := re.fullmatch(r"(.+)\[(\d+(?:,\d+)*)\]", key):
            array_cells = gathered_values[match[1]] = cells.setdefault(match[1], {})
            array_cells[tuple(map(int, match[2].split(",")))] = value
        else:
            gathered_values[key] = value
    for name, array_cells in cells.items():
        gathered_values[name] = np.full(np.max(list(array_cells), axis=0) + 1, np.nan)
        gathered_values[name][tuple(np.transpose(list(array_cells)))] = list(array_cells.values())
    return gathered_values


def to_name_tuple(names: str | Iterable[str]) -> tuple[str, ...]:
    """Return one name or an iterable of names as a tuple."""
    return (names,) if isinstance(names, str) else tuple(names)


class PythonSystem(System):
    """A `Model`, vmapped over the batch axis."""

    def __init__(
        self,
        model: Model,
        columns: Sequence[str],
        outputs: Sequence[str] | None,
        bounded_names: Sequence[str],
    ) -> None:
        self.model = model
        self.text = f"{getattr(model.step, '__name__', 'step')}(params, state, inputs)"
        self.outputs = to_name_tuple(outputs or model.outputs)
        non_outputs = [name for name in columns if name not in self.outputs]
        self.inputs = to_name_tuple(non_outputs if model.inputs is None else model.inputs)
        self.tree = ParameterTree(list(bounded_names) if model.params is None else model.params)
        self.shapes = self.tree.shapes
        if not self.shapes:
            raise ValueError(
                "The Model has no parameters. Specify params, as in Model(step, ['a', 'b'])."
            )
        self.is_dynamic = model.state is not None
        self.is_network = callable(model.params) if model.network is None else model.network
        self._start_reads: set[str] = set()
        self._step_reads: set[str] = set()
        if model.inputs is None:  # A column that is never read need not hold numbers.
            self._compute_fingerprint()
            self.inputs = tuple(
                name for name in non_outputs if name in self._step_reads | self._start_reads
            )
        self.identity = (
            self.inputs,
            self.outputs,
            tuple(self.shapes.items()),
            self._compute_fingerprint(),
        )

    def _compute_fingerprint(self) -> Any:
        def run_first_step(params: Params, table: jax.Array) -> Any:
            rows = Rows(table, jnp.zeros((), jnp.int32), jnp.zeros(1), None)
            initial_state = self.initialize_state(params, rows)
            # The barrier keeps a constant start from hiding how the step uses its state.
            return initial_state, self.advance_state(
                params, jax.lax.optimization_barrier(initial_state), rows
            )

        params = {name: np.zeros((*shape, 1)) for name, shape in self.shapes.items()}
        table = np.zeros((1, len(self.inputs) + len(self.outputs)))
        return backend.compute_fingerprint(run_first_step, params, table)

    def estimate_scales(
        self, time_series: Sequence[Floats], fixed: Mapping[str, float]
    ) -> Mapping[str, ParameterScale]:
        return self.tree.estimate_scales()

    def get_initial_rows(self, output: str) -> Sequence[int]:
        return [0] if output in self._start_reads else []

    def initialize_state(self, params: Params, rows: Rows) -> Any:
        def initialize_candidate(rows: Rows, params: Params) -> Any:
            state = self.model.state
            if callable(state):
                names = (*self.inputs, *self.outputs)
                first_row = _Row(self, rows, names, self._start_reads)
                state = state(self.tree.build_tree(params), first_row)
            return self._promote_state_dtypes(params, state, rows)

        return rows.map_batch(initialize_candidate, params)

    def advance_state(
        self, params: Params, state: Any, rows: Rows
    ) -> tuple[Any, Sequence[jax.Array]]:
        def advance_candidate(rows: Rows, params: Params, state: Any) -> Any:
            new_state, outputs = self._call_step(params, state, rows)
            new_state = jax.tree.map(
                lambda old_leaf, leaf: jnp.asarray(leaf, old_leaf.dtype), state, new_state
            )
            return new_state, self._to_output_list(outputs, rows.zeros.dtype)

        return rows.map_batch(advance_candidate, params, state)

    def _call_step(self, params: Params, state: Any, rows: Rows) -> tuple[Any, Any]:
        inputs = _Row(self, rows, self.inputs, self._step_reads)
        result = self.model.step(self.tree.build_tree(params), state, inputs)
        if not isinstance(result, tuple) or len(result) != 2:
            raise ValueError(
                f"A Model's step must return a pair: (state, outputs). It returned {result!r:.60}."
            )
        old_shapes, new_shapes = jax.tree.map(np.shape, state), jax.tree.map(np.shape, result[0])
        if old_shapes != new_shapes:
            raise ValueError(
                f"The Model's step received a state of shape {old_shapes} and returned one of "
                f"shape {new_shapes}. Pass the initial state as Model(state=...)."
            )
        return result

    def _promote_state_dtypes(self, params: Params, state: Any, rows: Rows) -> Any:
        """Return `state` in dtypes that the step preserves: an initial 0 may become 0.5."""

        def promote_leaf(leaf: Any, next_leaf: Any) -> jax.Array:
            dtype = jnp.result_type(leaf, next_leaf)
            if jnp.issubdtype(dtype, jnp.inexact):
                dtype = jnp.result_type(rows.zeros, 1j if dtype.kind == "c" else 1.0)
            return jnp.asarray(leaf, dtype)

        state = jax.tree.map(promote_leaf, state, state)
        # In a delay line, one leaf changes per step.
        for _ in range(2 * len(jax.tree.leaves(state))):
            try:
                next_state = jax.eval_shape(
                    lambda p, s: self._call_step(p, s, rows)[0], params, state
                )
            except TypeError:  # For example, from an operation that rejects integers.
                return jax.tree.map(lambda leaf: promote_leaf(leaf, 0.0), state)
            previous_state, state = state, jax.tree.map(promote_leaf, state, next_state)
            if jax.tree.map(jnp.result_type, previous_state) == jax.tree.map(
                jnp.result_type, state
            ):
                break
        return state

    def _to_output_list(self, outputs: Any, dtype: Any) -> list[jax.Array]:
        if isinstance(outputs, Mapping):
            outputs = [outputs[name] for name in self.outputs if name in outputs]
        if jnp.iscomplexobj(values := jnp.asarray(outputs)):
            raise ValueError("The Model's outputs are complex. Return their real parts or moduli.")
        values = values.astype(dtype)
        if values.size != len(self.outputs):
            raise ValueError(
                f"The Model's step returned outputs of shape {values.shape}. "
                f"It must return one number for each of {list(self.outputs)}."
            )
        return list(values.reshape(-1))


class _Row(Mapping[str, jax.Array]):
    """One row as a mapping. It records the names read, so only those cells are required."""

    def __init__(
        self, system: System, rows: Rows, names: tuple[str, ...], read_names: set[str]
    ) -> None:
        self.system, self.rows, self.names, self.read_names = system, rows, names, read_names

    def __getitem__(self, name: str) -> jax.Array:
        if name not in self.names:
            raise ValueError(f"The Model read {name!r}, but its row has only {list(self.names)}.")
        self.read_names.add(name)
        return self.rows.get_cell(self.system.get_column_index(name))

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Any:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)
