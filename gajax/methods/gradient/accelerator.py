"""How gradient training runs on an accelerator: which parts are kernels, and for how many seeds."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from gajax import backend
from gajax.backend import threads
from gajax.backend.placement import get_host_devices, get_kernel_override
from gajax.backend.threads.launch import WARP_SIZE
from gajax.methods import device_selection
from gajax.methods.gradient import descent
from gajax.methods.gradient.kernel_loss import KernelLoss
from gajax.methods.gradient.preparation import prepare_training
from gajax.search import Placement
lazy from gajax.methods.gradient.training import GradientSearch

# A thread has 255 registers for the parameters and their gradient. Beyond these sizes it spills
# enough that matrix products are faster; a dynamic model would need a launch for each row.
_MAX_KERNEL_SIZE, _MAX_DYNAMIC_KERNEL_SIZE = 128, 256
# The optimizer runs in the thread too, if the model is this small and a step has this few rows.
_MAX_INLINE_SIZE, _MAX_INLINE_ROWS, _MAX_INLINE_CHECKED_ROWS = 48, 256, 4096
_MAX_KERNEL_LANES = 2**16
_MAX_KERNEL_CELLS, _MAX_XLA_CELLS = 2**30, 2**32  # Parameters times rows times lanes, in a block.
_CHECKED_SEEDS = 8


def estimate_workload(training: GradientSearch) -> device_selection.Workload:
    """Return one seed's work, for the choice of a device and of the steps in a call."""
    loss, cost = training.prepared.loss, training.prepared.gradient_cost
    step_cost, (max_steps, evaluations, seconds) = len(training.rates) * cost, training.budget
    if loss.is_dynamic:  # The windows of a batch run in parallel.
        sequential_evaluations = cost / (loss.batches.size if loss.batches else 1)
    else:  # Groups of rows run in parallel.
        sequential_evaluations = cost * min(_MAX_INLINE_ROWS / _count_step_rows(training), 1)
    return device_selection.Workload(
        step_cost,
        min(max_steps or math.inf, (evaluations or math.inf) / step_cost),
        seconds,
        has_kernel=lambda device: isinstance(choose_plan(training, device)[0].loss, KernelLoss),
        sequential_evaluations=sequential_evaluations,
        dtype=training.dtype,
        kernel_count=3,
    )


def _count_step_rows(training: GradientSearch) -> int:
    """Return the number of rows in one step of a static model."""
    batches = training.prepared.loss.batches
    return batches.size if batches else device_selection.count_samples(training.problem)


def choose_plan(training: GradientSearch, device: Any | None) -> tuple[descent.TrainingPlan, str]:
    """Return the fastest plan that `device` (None: the emulator) supports, and its path's name.

    The number of seeds has no influence, as it must not change the rounding.
    """
    parameter_count = len(training.problem.space)
    limit = _MAX_DYNAMIC_KERNEL_SIZE if training.prepared.loss.is_dynamic else _MAX_KERNEL_SIZE
    obstacle = f"the model has more than {limit} parameters" if parameter_count > limit else None
    for plan, path in () if obstacle else _list_kernel_plans(training):
        arguments = create_example_arguments(training, 1)
        find_obstacle = partial(
            threads.find_unsupported_reason, device, partial(descent.run_training_chunk, plan)
        )
        cache_key = plan, device, get_kernel_override()
        if not (
            obstacle := device_selection.get_cached(
                partial(find_obstacle, *arguments), cache_key, arguments
            )
        ):
            return plan, path
    return create_xla_plan(training), f"{device_selection.SCAN}, as {obstacle}"


def _list_kernel_plans(training: GradientSearch) -> Iterator[tuple[descent.TrainingPlan, str]]:
    loss, check_loss = training.prepared.loss, training.prepared.check_loss
    if loss.is_dynamic:
        is_short = loss.batches is None or loss.batches.size == 1
    else:
        is_short = _count_step_rows(training) <= _MAX_INLINE_ROWS
        is_short &= device_selection.count_samples(training.problem) <= _MAX_INLINE_CHECKED_ROWS
    is_small = len(training.rates) <= WARP_SIZE and len(training.problem.space) <= _MAX_INLINE_SIZE
    may_inline = is_short and is_small and loss.derivative != "forward"
    for is_inline in (True, False) if may_inline else (False,):
        plan = training.host_plan._replace(
            loss=KernelLoss(loss, is_inline),
            check_loss=check_loss and KernelLoss(check_loss, is_inline),
        )
        yield plan, device_selection.GPU_KERNEL if is_inline else device_selection.LOSS_KERNEL


def create_xla_plan(training: GradientSearch) -> descent.TrainingPlan:
    vectorized_setup = prepare_training(training.method, training.problem, is_accelerated=True)
    return training.host_plan._replace(
        loss=vectorized_setup.loss, check_loss=vectorized_setup.check_loss, vectorizes_sampling=True
    )


def create_example_arguments(training: GradientSearch, seed_count: int) -> tuple[Any, ...]:
    """Return arrays with the shapes of the arguments of `run_training_chunk`."""
    seeds = np.zeros(2, np.uint32), np.True_, training.initial_state
    block = jax.tree.map(lambda x: np.broadcast_to(x, (seed_count, *x.shape)), seeds)
    return training.shared, np.int32(1), *block


def configure_block(
    training: GradientSearch,
    plan: descent.TrainingPlan,
    path: str,
    devices: list[Any],
    seed_count: int,
) -> tuple[descent.TrainingPlan, Placement]:
    """Return the plan with its steps for each call, and its placement."""
    problem, rate_count = training.problem, len(training.rates)
    element_count = len(problem.space) * device_selection.count_samples(problem)
    is_kernel = isinstance(plan.loss, KernelLoss)
    if is_kernel:
        max_block = min(_MAX_KERNEL_LANES, _MAX_KERNEL_CELLS // element_count) // rate_count
    else:
        max_block = _MAX_XLA_CELLS // (element_count * max(rate_count, plan.candidate_count))
        max_block = min(max_block, backend.placement.ACCELERATOR.block)
    block = device_selection.choose_block_size(seed_count, devices, max_block)
    seconds = device_selection.estimate_step_seconds(
        problem, estimate_workload(training), block, is_kernel
    )
    stride = device_selection.choose_stride(seconds, descent.MAX_CHUNK_STEPS)
    return plan._replace(chunk_steps=stride), device_selection.place_blocks(
        problem, devices, block, path, stride
    )


def find_kernel_mismatch(
    training: GradientSearch, plan: descent.TrainingPlan, block_size: int
) -> str | None:
    """Compare two steps of a few seeds with the CPU's, from the same starts."""
    keys = np.arange(2 * _CHECKED_SEEDS, dtype=np.uint32).reshape(-1, 2)
    states = training.start_all(list(keys[:block_size]))
    host = get_host_devices()[0]
    with jax.default_device(host):
        arguments = create_example_arguments(training, _CHECKED_SEEDS)
        backend.compile_ahead(descent.run_training_chunk, training.host_plan, *arguments)

    def take_steps(
        plan: descent.TrainingPlan, block_size: int, states: Any, step_count: int
    ) -> Any:
        training_states = backend.to_host(
            training.run_chunk(plan, block_size, states, step_count)[0]
        )
        return jax.tree.map(
            lambda *x: np.stack(x), *(training_state.lanes for training_state in training_states)
        )

    actual = [take_steps(plan, block_size, states, step_count) for step_count in (1, 2)]
    states = [
        state._replace(memory=state.memory._replace(lanes=state.memory.lanes._replace(points=x)))
        for state, x in zip(states, actual[0].points, strict=True)
    ]
    with jax.default_device(host):
        expected = [take_steps(training.host_plan, _CHECKED_SEEDS, states, n) for n in (1, 2)]
    for name, field, step in (
        ("losses", "losses", 0),
        ("gradients", "gradients", 0),
        ("updates", "points", 1),
    ):
        if not threads.are_mostly_close(
            getattr(actual[step], field), getattr(expected[step], field)
        ):
            return f"its {name} differ from the CPU's"
    return None
