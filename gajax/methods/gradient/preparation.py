"""Construction of the training loss and its data from a problem and `Gradient` settings."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from gajax.methods.device_selection import get_cached
from gajax.methods.gradient.batches import Batches, create_windows, split_validation
from gajax.methods.gradient.loss import TrainingLoss
from gajax.models.network.system import NetworkSystem
from gajax.objective import FitProblem, Problem
from gajax.objective.function import compute_gradient_cost
lazy from gajax.methods.gradient.method import Gradient

MAX_ROWWISE_PARAMETERS = 400  # Above this, matrix products are faster than a row loop.


class TrainingSetup(NamedTuple):
    """The losses and data of `TrainingPlan` and `SharedArguments`, and the cost of a gradient."""

    loss: TrainingLoss
    data: Any
    windows: Any = None
    check_loss: TrainingLoss | None = None
    check_data: Any = None
    gradient_cost: float = 0.0
    epoch_steps: int = 1  # In steps.


def prepare_training(method: Gradient, problem: Problem, is_accelerated: bool) -> TrainingSetup:
    """Return the training setup. With `is_accelerated`, rows are vectorized wherever possible."""
    parameter_count = len(problem.space)
    if not isinstance(problem, FitProblem):
        if method.batch or method.window or method.validation:
            raise ValueError(
                "batch, window and validation require rows of data, and minimize has none."
            )
        derivative = {jax.grad: "reverse", jax.jacfwd: "forward"}.get(problem.objective.derivative)
        cost = compute_gradient_cost(parameter_count, derivative != "forward")
        return TrainingSetup(
            TrainingLoss(problem.objective, derivative), problem.data, gradient_cost=cost
        )

    system = problem.system
    data = full_data = problem.data._replace(table=_fill_missing_inputs(problem))
    weights = [data.weights]
    if method.validation:
        data, validation_weights = split_validation(data, method.validation)
        weights.append(validation_weights)
    batches, windows = _create_batches(method, data, system.is_dynamic)
    objective, derivative = _choose_derivative_mode(problem, data)
    is_lanewise = system.is_formula or isinstance(system, NetworkSystem)
    is_rowwise = (is_lanewise or batches is None) and not hasattr(system, "tree")
    is_wide = is_accelerated or parameter_count > MAX_ROWWISE_PARAMETERS or not is_rowwise
    if batches and (system.is_dynamic or problem.space.layout.by_experiment):
        is_wide = True
    loss = TrainingLoss(objective, derivative, batches, is_wide, system.is_dynamic)
    row_fraction = data.row_ranges[:, 1].sum() / full_data.row_ranges[:, 1].sum()
    row_fraction *= batches.size / windows.shape[1] if batches else 1
    training_setup = TrainingSetup(
        loss,
        data,
        windows,
        gradient_cost=row_fraction
        * compute_gradient_cost(parameter_count, derivative == "reverse"),
    )
    if not batches and not method.validation:
        return training_setup
    row_windows = None if system.is_dynamic else create_windows(full_data, 1, False)
    full_objective = objective if is_wide and not system.is_dynamic else problem.objective
    return training_setup._replace(
        check_loss=loss._replace(objective=full_objective, batches=None),
        check_data=(full_data, row_windows, np.stack(weights)),
        epoch_steps=-(-windows.shape[1] // batches.size) if batches else 1,
    )


def _create_batches(method: Gradient, data: Any, is_dynamic: bool) -> tuple[Batches | None, Any]:
    """Return the batch settings, or None if one batch would hold all data, and the windows."""
    max_length = int(data.row_ranges[:, 1].max())
    if is_dynamic and method.batch and not method.window and len(data.row_ranges) == 1:
        raise ValueError(
            f"This model is dynamic, so batch={method.batch} cannot sample its rows independently. "
            "Pass window=, the number of rows to backpropagate through, such as 64."
        )
    window_length = min(method.window or max_length, max_length) if is_dynamic else 1
    windows = create_windows(data, window_length, is_dynamic)
    batch_size = (method.batch or 1) * (1 if is_dynamic else method.window or 1)
    is_chained = is_dynamic and window_length < max_length
    if not (method.batch or method.window) or (batch_size >= windows.shape[1] and not is_chained):
        return None, None if is_dynamic else windows
    return Batches(
        min(batch_size, windows.shape[1]), window_length, is_chained, method.shuffle
    ), windows


def _choose_derivative_mode(problem: FitProblem, data: Any) -> tuple[Any, str]:
    """Return the objective to differentiate, and the mode. A while loop has only forward mode."""
    if not problem.system.is_reversible:
        return problem.objective, "forward"
    layout = replace(problem.objective.layout, uses_split=True)
    objective = replace(
        problem.create_scan_objective(), layout=layout, length=int(data.row_ranges[:, 1].max())
    )

    def has_reverse_mode() -> bool:
        gradient = jax.grad(lambda values, data: objective.compute_losses(values, data).sum())
        try:
            jax.eval_shape(gradient, np.zeros((len(problem.space), 1)), data)
        except ValueError, NotImplementedError:
            return False
        return True

    is_known_reversible = problem.system.is_formula or isinstance(problem.system, NetworkSystem)
    if is_known_reversible or get_cached(has_reverse_mode, ("reverse mode", objective), data):
        return objective, "reverse"
    return problem.objective, "forward"


def _fill_missing_inputs(problem: FitProblem) -> Any:
    """Return the table with missing unscored inputs filled, as 0 · NaN corrupts a reverse pass."""
    table = problem.data.table.copy()
    inputs = table[:, : len(problem.system.inputs)]
    first_scored_row = np.argmax(problem.data.weights.any(axis=1))
    is_missing = np.isnan(inputs) & ~np.isin(problem.system.inputs, problem.system.sparse_inputs)
    np.copyto(inputs, inputs[first_scored_row].copy(), where=is_missing)
    return table
