"""The problem of minimizing a user's function: compiled if JAX can trace it, else by callback."""

import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback

from gajax import backend
from gajax.objective.problem import Problem
from gajax.parameters import Bounds, Layout, Space, resolve_bounds
from gajax.parameters.space import Slot
from gajax.records import Description, Floats

Function = Callable[[dict[str, Any]], Any]


def compute_gradient_cost(parameter_count: int, is_reverse: bool) -> int:
    """Return the number of evaluations that one loss with its gradient counts as, in any method."""
    return min(3, 1 + parameter_count) if is_reverse else 1 + parameter_count


class _FunctionData(NamedTuple):
    fixed: Any
    callback_id: Any = np.int64(0)  # The ID of a `_PythonCallback`.


class FunctionProblem(Problem):
    """The problem of minimizing a function of named parameters."""

    def __init__(self, function: Function, bounds: Mapping[str, Bounds]) -> None:
        if not callable(function):
            raise ValueError(
                f"minimize requires a function of a dict of parameters, not {function!r}."
            )
        if not isinstance(bounds, Mapping) or not bounds:
            raise ValueError(
                "minimize requires a dict that names each parameter, such as {'a': (-4, 4), 'b': "
                f"None}}, not {bounds!r}."
            )
        params = resolve_bounds(bounds, list(bounds), takes_shapes=True)  # type: ignore[arg-type]
        self.options = {"model": function, "bounds": params}
        self._callback: _PythonCallback | None = None
        self.space = Space(params, {name: param.shape for name, param in params.items()})
        self.data = _FunctionData(self.space.fixed)
        self.description = Description(f"minimize {getattr(function, '__name__', 'a function')}")
        try:
            self.objective = _trace_objective(function, self.space, self.data)
        except Exception:  # If the function itself is broken, its first call raises the error.
            self._callback = _PythonCallback(function, self.space)
            self.objective, self.data = (
                _CallbackObjective(),
                _FunctionData(self.space.fixed, self._callback.callback_id),
            )
            loss = "the function's value, by a call from Python for each candidate"
            self.description = replace(self.description, loss=loss)
        is_smooth = self.objective.derivative is not None
        is_reverse = self.objective.derivative is jax.grad
        self.gradient_cost = (
            compute_gradient_cost(len(self.space), is_reverse) if is_smooth else None
        )

    @contextmanager
    def configure_callbacks(self) -> Iterator[None]:
        """Make callbacks into Python use float64 and raise their original errors in this block."""
        # XLA may call back from another thread, which sees only the global setting and would round
        # a jax.pure_callback to float32.
        has_callback = self.objective.calls_python and not self._callback
        enables_x64 = has_callback and not jax.config.values["jax_enable_x64"]
        try:
            if enables_x64:
                jax.config.update("jax_enable_x64", True)
            yield
        except jax.errors.JaxRuntimeError:
            if self._callback and self._callback.error:
                raise self._callback.error from None
            raise
        finally:
            if enables_x64:
                jax.config.update("jax_enable_x64", False)


def _to_scalar(loss: Any) -> Any:
    if loss.size != 1 or loss.dtype.kind not in "biufV":  # V is bfloat16.
        raise ValueError(
            f"The function returned {loss.dtype} of shape {loss.shape}. It must return "
            "one real number, such as the sum of squares."
        )
    return loss.reshape(())


@dataclass(frozen=True)
class _TracedObjective:
    function: Function = field(compare=False)
    layout: Layout
    derivative: Any = None  # jax.grad or jax.jacfwd, if either works.
    fingerprint: Hashable = None

    has_residuals = False

    @property
    def calls_python(self) -> bool:
        return not isinstance(self.fingerprint, str)

    def compute_losses(self, values: jax.Array, data: _FunctionData) -> jax.Array:
        def compute_candidate_loss(values: jax.Array) -> jax.Array:
            named_values = self.layout.split_by_name(values[:, None], data.fixed)
            loss = self.function({name: array[..., 0] for name, array in named_values.items()})
            return _to_scalar(jnp.asarray(loss)).astype(values.dtype)

        try:
            return jax.vmap(compute_candidate_loss, -1)(values)
        except NotImplementedError:  # For example, a callback without a batching rule.
            return lax.map(compute_candidate_loss, values.T)

    def compute_losses_and_gradients(
        self, values: jax.Array, data: _FunctionData
    ) -> tuple[jax.Array, jax.Array]:
        def compute_total_loss(values: jax.Array) -> tuple[jax.Array, jax.Array]:
            losses = self.compute_losses(values, data)
            return losses.sum(), losses

        return self.derivative(compute_total_loss, has_aux=True)(values)[::-1]


def _trace_objective(function: Function, space: Space, data: _FunctionData) -> _TracedObjective:
    objective, example = _TracedObjective(function, space.layout), np.zeros((len(space), 1))
    objective = replace(
        objective, fingerprint=backend.compute_fingerprint(objective.compute_losses, example, data)
    )
    for derivative in (jax.grad, jax.jacfwd):
        differentiable = replace(objective, derivative=derivative)
        with suppress(ValueError, TypeError, NotImplementedError), backend.pin_jax_config():
            jax.eval_shape(
                lambda x, f=differentiable: f.compute_losses_and_gradients(x, data), example
            )
            return differentiable
    return objective


class _PythonCallback:
    """Calls an untraced function on one candidate at a time, and from one thread at a time."""

    def __init__(self, function: Function, space: Space) -> None:
        self.function, self.space, self.lock = function, space, threading.Lock()
        self.error: Exception | None = None
        self.callback_id = np.int64(id(self))
        _callbacks[id(self)] = self
        # Most errors occur on the first call, so make it here, where a debugger can reach it.
        lower, upper = np.clip(space.lower, -1e6, None), np.clip(space.upper, None, 1e6)
        is_unbounded = np.isinf(space.upper - space.lower)
        self.compute_losses(
            space.project_values(np.where(is_unbounded, 1, 0.4 * lower + 0.6 * upper))[:, None]
        )

    def compute_losses(self, values: Floats) -> list[float]:
        names, columns = (
            self.space.params,
            [self._copy_slot_values(slot, values) for slot in self.space.layout.slots],
        )
        with self.lock, np.errstate(all="ignore"), jax.enable_x64(True):
            rows = zip(*columns, strict=True)
            return [self._compute_loss(dict(zip(names, row, strict=True))) for row in rows]

    def _copy_slot_values(self, slot: Slot, values: Floats) -> Any:
        """Return each candidate's value of `slot`, copied because the function may mutate it."""
        dtype = np.int64 if self.space.params[slot.name].integer else np.float64
        shape = values.shape[1], *slot.shape
        if slot.is_fixed:
            return np.full(shape, self.space.fixed[slot.start], dtype)
        cells = values[slot.start : slot.start + math.prod(slot.shape)]
        return np.array(cells.T, dtype, order="C").reshape(shape)

    def _compute_loss(self, params: dict[str, Any]) -> float:
        try:
            loss = self.function(params)
        except ArithmeticError:  # Where NumPy would give inf or NaN.
            return math.nan
        except Exception as error:
            error.add_note(f"The function was given {params}. Where it is undefined, return NaN.")
            self.error = error
            raise
        return loss if isinstance(loss, float) else float(_to_scalar(np.asarray(loss)))


# A program looks up its function by a traced ID, so that all untraced functions share one program.
_callbacks: weakref.WeakValueDictionary[int, _PythonCallback] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class _CallbackObjective:
    has_residuals = False
    derivative, calls_python = None, True

    def compute_losses(self, values: jax.Array, data: _FunctionData) -> jax.Array:
        # A tenth of the cost of jax.pure_callback, which wraps its arguments as JAX's arrays.
        losses = jax.ShapeDtypeStruct(values.shape[1:], values.dtype)
        return buffer_callback(_write_losses, losses, vmap_method="sequential")(
            values, data.callback_id
        )


def _write_losses(_: Any, losses: Any, values: Any, callback_id: Any) -> None:
    np.asarray(losses)[:] = _callbacks[int(np.asarray(callback_id))].compute_losses(
        np.asarray(values)
    )
