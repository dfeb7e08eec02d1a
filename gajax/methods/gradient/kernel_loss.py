"""The training loss and its gradient in GPU threads, each of which runs one lane on some windows.

The adjoint is `jax.vjp` of the model's own time loop. The loop is rematerialized, so the forward
pass stores only the state of each row, and the backward pass differentiates `step` from there.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gajax.backend import threads
from gajax.methods.gradient.loss import LossEvaluation, TrainingLoss

_MIN_ROWS_PER_TASK, _MAX_TASKS_PER_LANE = 16, 64


class KernelLoss(NamedTuple):
    """A `TrainingLoss` computed in GPU kernels. Its results do not depend on the lane count."""

    base_loss: TrainingLoss
    is_inline: bool = False  # Whether the caller is itself a thread, which then loops over tasks.

    @property
    def batches(self) -> Any:
        return self.base_loss.batches

    def map_tasks(self, function: Callable[[Any, Any], Any], tasks: Any, shared_args: Any) -> Any:
        """Apply `threads.map_threads`, or a loop with the same results if `is_inline`."""
        if not self.is_inline:
            return threads.map_threads(function, tasks, shared_args)
        if jax.tree.leaves(tasks)[0].shape[-1] == 1:
            return function(tasks, shared_args)
        rows = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0)[..., None], tasks)
        results = lax.map(lambda task: function(task, shared_args), rows)
        return jax.tree.map(lambda x: jnp.moveaxis(x[..., 0], 0, -1), results)

    def compute_full_loss(self, values: jax.Array, data: Any, windows: Any) -> jax.Array:
        """Return the losses of `values` on all rows of `data`."""
        loss = self._replace(base_loss=self.base_loss._replace(batches=None, derivative=None))
        return loss.compute_loss_and_gradient(values, data, windows, None, None, ())[0]

    def compute_loss_and_gradient(
        self, values: jax.Array, data: Any, windows: Any, keys: Any, steps: Any, states: Any
    ) -> LossEvaluation:
        """Evaluate as `TrainingLoss` does, in tasks of shape [directions, parts, lanes]."""
        loss, (parameter_count, lane_count) = self.base_loss, values.shape
        window_count = self._count_windows(windows)
        part_size = self._get_part_size(window_count)
        direction_count = parameter_count if loss.derivative == "forward" else 1
        shape = direction_count, -(-window_count // part_size), lane_count

        def to_tasks(array: Any, rank: int = 1) -> jax.Array:
            """Broadcast an array whose last `rank` axes are the last of `shape`."""
            leading_shape, trailing_shape = array.shape[:-rank], array.shape[-rank:]
            array = array.reshape(*leading_shape, *[1] * (3 - rank), *trailing_shape)
            return jnp.broadcast_to(array, (*leading_shape, *shape)).reshape(*leading_shape, -1)

        def from_tasks(array: jax.Array) -> jax.Array:
            return array.reshape(*array.shape[:-1], *shape)

        def sum_parts(array: jax.Array) -> jax.Array:
            """Sum in a fixed order. XLA's reduction order would depend on the lane count."""
            first_part, *remaining_parts = jnp.unstack(from_tasks(array), axis=-2)
            return sum(remaining_parts, first_part)

        seeds = (keys, steps) if loss.batches else ()
        tasks = _Task(
            to_tasks(values),
            to_tasks(lax.broadcasted_iota(np.int32, shape, 0), 3),
            to_tasks(lax.broadcasted_iota(np.int32, shape, 1), 3),
            tuple(to_tasks(x.repeat(lane_count // x.shape[-1], -1)) for x in seeds),
            tuple(to_tasks(jnp.moveaxis(x, 0, -2), 2) for x in states),
        )
        evaluate_task = partial(_evaluate_task, loss, window_count, part_size)
        losses, gradients, states = self.map_tasks(evaluate_task, tasks, (data, windows))
        losses, gradients = (
            sum_parts(losses)[0],
            sum_parts(gradients).reshape(parameter_count, lane_count),
        )
        states = tuple(jnp.moveaxis(from_tasks(x)[..., 0, :, :], -2, 0) for x in states)
        if loss.batches:
            scale = windows.shape[1] / window_count
            losses, gradients = losses * scale, gradients * scale
        if _is_windowed(loss) and loss.objective.priors:
            priors = loss.differentiate_loss(lambda x: (loss.compute_prior(x, data), ()), values)
            losses, gradients = losses + priors[0], gradients + priors[1]
        return losses, gradients, states

    def _count_windows(self, windows: Any) -> int:
        if self.base_loss.batches:
            return self.base_loss.batches.size
        return windows.shape[1] if _is_windowed(self.base_loss) else 1

    def _get_part_size(self, window_count: int) -> int:
        """Return the number of windows in a task."""
        if self.base_loss.is_dynamic:
            return 1
        part_size = max(_MIN_ROWS_PER_TASK, -(-window_count // _MAX_TASKS_PER_LANE))
        return window_count if self.is_inline else min(part_size, window_count)


class _Task(NamedTuple):
    values: jax.Array
    direction: jax.Array  # In forward mode, the parameter to differentiate by.
    part: jax.Array  # Which consecutive windows of the batch, or of all rows.
    seed: tuple[jax.Array, ...]  # With batches, the key and the step.
    states: tuple[jax.Array, ...]  # With chained windows, the model's state to continue from.


def _is_windowed(loss: TrainingLoss) -> bool:
    """Return whether the loss is a sum over windows. Otherwise it is one call of the objective."""
    has_rows = hasattr(loss.objective, "run_custom_loop")
    return has_rows and (loss.batches is not None or not loss.is_dynamic)


def _evaluate_task(
    loss: TrainingLoss, window_count: int, part_size: int, task: _Task, shared_args: Any
) -> LossEvaluation:
    data, windows = shared_args
    if loss.is_dynamic and loss.derivative == "reverse":
        loss = loss._replace(objective=replace(loss.objective, is_rematerialized=True))

    def compute_derivatives(function: Callable[[jax.Array], Any]) -> LossEvaluation:
        if loss.derivative != "forward":
            return loss.differentiate_loss(function, task.values)
        tangent = jnp.arange(len(task.values))[:, None] == task.direction
        tangent = tangent.astype(task.values.dtype)
        losses, derivatives, states = jax.jvp(function, (task.values,), (tangent,), has_aux=True)
        return losses, derivatives[None], states

    def evaluate_window(window_index: jax.Array) -> LossEvaluation:
        if loss.batches:
            key, step = task.seed
            window_index = loss.batches.select_windows(key, step, windows.shape[1], window_index)[0]
        states = tuple(x[..., 0] for x in task.states)
        arguments = data, windows[0, window_index], windows[1, window_index], states

        def compute_loss(values: jax.Array) -> Any:
            losses, states = loss.compute_window_loss(values, *arguments)
            return losses, tuple(x[..., None] for x in states)

        return compute_derivatives(compute_loss)

    if not _is_windowed(loss):
        return compute_derivatives(lambda values: (loss.objective.compute_losses(values, data), ()))
    if part_size == 1:
        return evaluate_window(task.part[0])

    def add_window(window_index: jax.Array, sums: Any) -> Any:
        return jax.tree.map(jnp.add, sums, evaluate_window(window_index)[:2])

    gradient_size = 1 if loss.derivative == "forward" else len(task.values)
    zeros = jnp.zeros_like(task.values[0]), jnp.zeros_like(task.values[:gradient_size])
    start_index: Any = np.int32(0)
    stop: Any = np.int32(window_count)
    if part_size < window_count:
        start_index = task.part[0] * part_size
        stop = jnp.minimum(start_index + part_size, stop)
    losses, gradients = lax.fori_loop(start_index, stop, add_window, zeros)
    return losses, gradients, ()
