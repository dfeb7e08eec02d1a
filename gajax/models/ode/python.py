"""Differential equations written as Python functions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from gajax import backend
from gajax.models.ode.integrators import StateVector
from gajax.models.ode.system import ContinuousSystem, Inputs, Scheme
from gajax.models.python import ParameterTree, to_name_tuple
from gajax.models.system import InitialStateKind, Params, Rows

_Function = Callable[[Any, dict[str, Any], dict[str, Any]], Mapping[str, Any]]
_DISCONTINUOUS_PRIMITIVES = frozenset(
    {"sign", "floor", "ceil", "round", "rem", "lt", "le", "gt", "ge"}
)


@dataclass(frozen=True, eq=False)
class ODE:
    """A differential equation as a JAX function, for one set of parameters.

    Attributes:
        rates: `rates(params, state, inputs)` returns a dict with each state's derivative. `state`
            and `inputs` are dicts of scalars, and `inputs["t"]` is the time.
        params: As for `Model`.
        start: Each state's name and its first value: a number; None for the first row of the
            column of that name; or a function `(params, first_row)` of the inputs' first row.
        inputs: The columns that the functions read.
        outputs: The columns to predict. By default, the states that are columns.
        observe: `observe(params, state, inputs)` returns a dict of the outputs that are not states.
        jumps: Whether the rates are discontinuous. By default, they are taken to be so if they
            compare, round or take the sign of a number.
    """

    rates: _Function
    params: Any = None
    _: KW_ONLY
    start: Mapping[str, Any]
    inputs: Sequence[str] = ()
    outputs: Sequence[str] | None = None
    observe: _Function | None = None
    jumps: bool | None = None


class PythonOdeSystem(ContinuousSystem):
    """An `ODE`, vmapped over the batch axis."""

    def __init__(
        self,
        model: ODE,
        columns: Sequence[str],
        outputs: Sequence[str] | None,
        bounded_names: Sequence[str],
        scheme: Scheme,
    ) -> None:
        self.model, self.scheme, self.states = model, scheme, tuple(model.start)
        self.text = (
            f"d state/dt = {getattr(model.rates, '__name__', 'rates')}(params, state, inputs)"
        )
        self.inputs = tuple(dict.fromkeys([*to_name_tuple(model.inputs), "t"]))
        measured = [name for name in self.states if name in columns]
        self.outputs = to_name_tuple(outputs or model.outputs or measured)
        self.hidden = tuple(name for name in self.states if name not in self.outputs)
        uninitialized_states = tuple(name for name in self.states if model.start[name] is None)
        self.measured_starts = () if scheme.at_rest else uninitialized_states
        if not uninitialized_states:
            is_computed = any(map(callable, model.start.values()))
            self.start_columns = frozenset(to_name_tuple(model.inputs) if is_computed else ()) - {
                "t"
            }
        self.has_feedback = len(self.hidden) < len(self.states)
        self.is_reversible = not scheme.integrator.is_adaptive
        self.tree = ParameterTree(list(bounded_names) if model.params is None else model.params)
        self.shapes = self.tree.shapes
        if "t" not in columns:
            raise ValueError("An ODE requires the time column 't'. Pass columns={'t': ...} or dt=.")
        if not self.outputs or not self.shapes:
            raise ValueError(
                f"The ODE requires parameters and an output. Its states are {list(self.states)}, "
                f"and the data's columns are {list(columns)}. Check its params=, outputs= and "
                "observe=."
            )
        if hidden_states := set(self.measured_starts) - set(self.outputs):
            raise ValueError(
                f"{min(hidden_states)!r} is not an output, so it requires an initial value."
            )
        names = self.inputs, self.outputs, self.states, self.measured_starts
        self.identity = (scheme, names, tuple(self.shapes.items()), self._compute_fingerprint())

    def _compute_fingerprint(self) -> Any:
        def evaluate_functions(params: Params, state: StateVector, table: jax.Array) -> Any:
            rows = Rows(table, jnp.zeros((), jnp.int32), jnp.zeros(1), None)
            inputs = self.create_input_resolver(rows, 0.0, (), (), rows.k)
            arguments = params, state, inputs
            return (
                self.compute_initial_states(params, rows),
                self.compute_rates(*arguments),
                self.compute_outputs(*arguments),
            )

        params = {name: np.zeros((*shape, 1)) for name, shape in self.shapes.items()}
        table = np.zeros((1, len(self.inputs) + len(self.outputs)))
        arrays = params, (np.zeros(1),) * len(self.states), table
        identity = backend.compute_fingerprint(evaluate_functions, *arrays)
        self.has_jumps = bool(self.model.jumps)
        if self.model.jumps is None:
            with backend.pin_jax_config():
                self.has_jumps = _has_discontinuity(
                    jax.make_jaxpr(evaluate_functions)(*arrays).jaxpr
                )
        return identity

    def get_initial_rows(self, output: str) -> Sequence[int]:
        return [0] if output in self.measured_starts else []

    def get_initial_state_kind(self) -> InitialStateKind:
        starts = [self.model.start[x] for x in self.states if x not in self.measured_starts]
        return "measured" if not starts else "fitted" if all(map(callable, starts)) else "fixed"

    def compute_initial_states(self, params: Params, rows: Rows) -> Sequence[Any]:
        def compute_initial_value(name: str, rows: Rows, params: Params) -> jax.Array:
            first_row = {name: rows.get_cell(self.get_column_index(name)) for name in self.inputs}
            initial_value = self.model.start[name]
            if name in self.measured_starts:
                return rows.get_cell(self.get_column_index(name))
            initial_value = (
                initial_value(self.tree.build_tree(params), first_row)
                if callable(initial_value)
                else initial_value
            )
            return jnp.asarray(0 if initial_value is None else initial_value, rows.zeros.dtype)

        return rows.map_batch(
            lambda *arguments: [compute_initial_value(name, *arguments) for name in self.states],
            params,
        )

    def compute_rates(self, params: Params, state: StateVector, inputs: Inputs) -> Sequence[Any]:
        return self._map_batch(self.model.rates, self.states, params, state, inputs)

    def compute_outputs(self, params: Params, state: StateVector, inputs: Inputs) -> Sequence[Any]:
        def merge_states_and_outputs(
            params: Any, state: dict[str, Any], inputs: dict[str, Any]
        ) -> Any:
            observe = self.model.observe
            return {**state, **(observe(params, state, inputs) if observe else {})}

        return self._map_batch(
            merge_states_and_outputs, (*self.outputs, *self.extras), params, state, inputs
        )

    def _map_batch(
        self,
        function: _Function,
        result_names: Sequence[str],
        params: Params,
        state: StateVector,
        inputs: Inputs,
    ) -> Sequence[Any]:
        def evaluate_candidate(
            params: Params, state: StateVector, values: dict[str, Any]
        ) -> list[jax.Array]:
            named_states = dict(zip(self.states, state, strict=True))
            result = function(self.tree.build_tree(params), named_states, values)
            if not isinstance(result, Mapping) or any(
                np.ndim(result.get(name, [])) for name in result_names
            ):
                raise ValueError(
                    f"The ODE's functions must return a dict of scalars for {list(result_names)}."
                )
            return [jnp.asarray(result[name], state[0].dtype) for name in result_names]

        values = {
            name: jnp.broadcast_to(inputs(name, None), state[0].shape) for name in self.inputs
        }
        return jax.vmap(evaluate_candidate, -1)(params, state, values)


def _has_discontinuity(program: Jaxpr) -> bool:
    return any(
        (
            equation.primitive.name in _DISCONTINUOUS_PRIMITIVES
            and jnp.issubdtype(equation.invars[0].aval.dtype, jnp.floating)  # type: ignore[attr-defined]
        )
        or any(map(_has_discontinuity, jaxprs_in_params(equation.params)))
        for equation in program.eqns
    )
