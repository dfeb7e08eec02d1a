"""The `Search` of `Gradient` for one problem. Each run's `memory` is a `TrainingState`."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import cycle
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from gajax import backend
from gajax.methods import device_selection
from gajax.methods.gradient import accelerator, descent
from gajax.methods.gradient.kernel_loss import KernelLoss
from gajax.methods.gradient.preparation import MAX_ROWWISE_PARAMETERS, prepare_training
from gajax.methods.gradient.tree import FreeParameterTree
from gajax.methods.gradient.updates import Optimizer
from gajax.methods.starts import StartSampler
from gajax.objective import FitProblem, Problem
from gajax.objective.problem import cast_floats
from gajax.parameters.axes import Axes
from gajax.records import History, trim_steps
from gajax.search import Budget, CancelCallback, Placement, RunState, Search
lazy from gajax.methods.gradient.method import Gradient

DEFAULT_STEPS = 1000
_START_CANDIDATES = 32
_MAX_STALL_STEPS, _MAX_LINE_SEARCH_STALL_STEPS, _MAX_STALL_CHECKS = 100, 5, 20
_CHECK_EPOCHS, _MIN_CHECK_STEPS = 2, 25
_VECTOR_BYTES = 128  # Two of a core's widest vectors.
# Up to this many parameters, XLA's dispatch outweighs a matrix product, so a few lanes share it.
_MAX_SERIAL_SIZE, _MATRIX_LANES = 2048, 4


class GradientSearch(Search):
    """Trains blocks of seeds in parallel, along the batch axis of one program."""

    is_accelerated = False

    def __init__(self, method: Gradient, problem: Problem, budget: Budget) -> None:
        self.method, self.problem, space = method, problem, problem.space
        self.budget = budget if any(budget) else Budget(steps=DEFAULT_STEPS)
        self.dtype, self.rates = np.dtype(method.precision), np.array(method.rates)
        self.is_exact = self.dtype == np.float64 and not method.validation
        self.prepared = training_setup = prepare_training(method, problem, is_accelerated=False)
        optimizer = Optimizer.from_factory(method.factory, FreeParameterTree(problem), self.dtype)
        self.step_cost = min(
            training_setup.gradient_cost, 1
        )  # The kernel itself stops at the budget.
        batches = training_setup.loss.batches
        if optimizer.has_line_search and batches:
            raise ValueError("A line search requires the full-batch loss. Remove batch and window.")

        self.starts = starts = StartSampler(problem, method.start)
        self.axes = _create_axes(problem, starts)
        candidate_count = (
            1
            if starts.is_complete or (batches and problem.analysis.is_network)
            else _START_CANDIDATES
        )
        is_unconstrained = np.isinf([space.lower, space.upper]).all() and not space.is_integer.any()
        self.plan = self.host_plan = descent.TrainingPlan(
            training_setup.loss,
            training_setup.check_loss,
            optimizer,
            starts.genome,
            candidate_count,
            False,
            not is_unconstrained,
            is_single_threaded=isinstance(problem, FitProblem) and len(space) <= _MAX_SERIAL_SIZE,
        )
        default_restarts = not (starts.is_complete or method.validation)
        restarts = default_restarts if method.restarts is None else method.restarts
        self.limits = self._create_stopping_rules(
            restarts and not (starts.is_complete and starts.is_repeated)
        )
        data = cast_floats(
            (training_setup.data, training_setup.windows, training_setup.check_data), self.dtype
        )
        traced_settings = (
            *cast_floats((self.axes, self.rates), self.dtype),
            np.float64(training_setup.gradient_cost),
        )
        self.shared = descent.SharedArguments._make(
            (*data, starts.grid, *traced_settings, self.limits)
        )
        if (budget.evaluations or math.inf) < (first_cost := self.count_evaluations(1)):
            raise ValueError(
                f"evaluations={budget.evaluations} is too few: the first step requires "
                f"{first_cost}."
            )
        with backend.pin_jax_config():
            self.initial_state = descent.create_initial_state(self.plan, self.shared)
        self.block_size = self._choose_cpu_block_size()

    def _create_stopping_rules(self, restarts: bool) -> descent.StoppingRules:
        method, budget, tolerances = self.method, self.budget, self.problem.tolerances
        check_interval = 1
        if self.plan.loss.batches:
            check_interval = max(_CHECK_EPOCHS * self.prepared.epoch_steps, _MIN_CHECK_STEPS)
        default_max_stall = (
            _MAX_LINE_SEARCH_STALL_STEPS
            if self.plan.optimizer.has_line_search
            else _MAX_STALL_STEPS
        )
        target = -math.inf if method.target is None else method.target
        return descent.StoppingRules(
            max_stall_steps=np.int64(
                method.patience
                or max(default_max_stall, _MAX_STALL_CHECKS * check_interval * (check_interval > 1))
            ),
            restarts=np.bool_(restarts),
            steps=np.int64(budget.steps or 2**62),
            evaluations=np.float64(budget.evaluations or math.inf),
            target=np.float64(max(target, np.nextafter(tolerances.exact, math.inf))),
            check_interval=np.int64(check_interval),
            loss_scale=np.float64(tolerances.unit),
        )

    def _choose_cpu_block_size(self) -> int:
        """Return the seed count that fills a core's SIMD vectors, however many seeds are run."""
        loss, parameter_count = self.prepared.loss, len(self.problem.space)
        is_chained = loss.batches is not None and loss.is_dynamic
        if self.plan.optimizer.has_line_search or parameter_count > _MAX_SERIAL_SIZE or is_chained:
            return 1
        if not isinstance(self.problem, FitProblem) or loss.derivative != "reverse":
            return 1  # The model's cost is unknown, so padding lanes may be expensive.
        lane_count = (
            _VECTOR_BYTES // self.dtype.itemsize
            if parameter_count <= MAX_ROWWISE_PARAMETERS
            else _MATRIX_LANES
        )
        return max(lane_count // len(self.rates), 1)

    def place(self, seeds: int) -> Placement:
        problem = self.problem
        devices = device_selection.select_devices(
            problem, seeds, accelerator.estimate_workload(self)
        )
        if not device_selection.uses_blocks(problem, devices):
            self.plan, self.block_size = self.host_plan, self._choose_cpu_block_size()
            return device_selection.place_single_seeds(problem, devices)._replace(
                block=self.block_size
            )
        plan, path = accelerator.choose_plan(
            self, device_selection.get_kernel_device(problem, devices)
        )
        plan, placement = accelerator.configure_block(self, plan, path, devices, seeds)
        find_mismatch = partial(accelerator.find_kernel_mismatch, self, plan, placement.block)
        if isinstance(plan.loss, KernelLoss) and not device_selection.verify_kernel(
            find_mismatch, plan, placement, self.shared
        ):
            plan, path = accelerator.create_xla_plan(self), device_selection.FAILED_CHECK
            plan, placement = accelerator.configure_block(self, plan, path, devices, seeds)
        self.plan, self.block_size, self.is_accelerated = plan, placement.block, True
        return placement

    def lower_program(self, device: Any, seeds: int) -> tuple[jax.stages.Lowered, Placement]:
        """Lower the program of up to `stride` steps for `device`, which need not be present."""
        plan, path = accelerator.choose_plan(self, device)
        plan, placement = accelerator.configure_block(self, plan, path, [device], seeds)
        arguments = accelerator.create_example_arguments(self, placement.block)
        return backend.lower_for_device(
            descent.run_training_chunk, plan, device, *arguments
        ), placement

    def count_evaluations(self, steps: int) -> int:
        """Count the evaluations in `steps` steps, with no restart and one trial per line search."""
        check_count = (
            -(-(steps - 1) // self.limits.check_interval) + 1 if self.plan.check_loss else 0
        )
        return math.ceil(
            self.plan.candidate_count
            + len(self.rates) * (steps * self.prepared.gradient_cost + check_count)
        )

    def start(self, key: NDArray[np.uint32]) -> RunState:
        return self.start_all([key])[0]

    def start_all(self, keys: Sequence[NDArray[np.uint32]]) -> list[RunState]:
        points = self.axes.to_points(
            self.starts.get_first_values(keys, self.is_accelerated)[..., None]
        )
        points = points.repeat(len(self.rates), -1).astype(self.dtype)
        (lanes, totals), origin = self.initial_state, self.problem.space.origin
        initial_states = [
            descent.TrainingState(descent.Lanes(x, *lanes[1:]), totals) for x in points
        ]
        return [
            RunState(key, origin, memory=training_state)
            for key, training_state in zip(keys, cycle(initial_states))
        ]

    def restore_state(self, state: RunState) -> RunState:
        totals = state.memory.totals
        if totals.steps[0] == state.steps:
            return state
        # The optimizers restart, and the run keeps its best solution.
        saved_fields = state.steps, state.evaluations, state.values[:, None], state.loss, state.loss
        restored_fields = [
            np.full_like(template_field, saved_field)
            for template_field, saved_field in zip(totals, saved_fields, strict=False)
        ]
        totals = descent.Totals._make([*restored_fields, *totals[len(saved_fields) :]])
        return state._replace(memory=state.memory._replace(totals=totals))

    def advance(
        self, states: Sequence[RunState], steps: int, cancelled: CancelCallback
    ) -> list[RunState]:
        step_count = min(steps, self.plan.chunk_steps)
        training_states, chunk_info = self.run_chunk(self.plan, self.block_size, states, step_count)
        totals = chunk_info.totals
        step_losses, step_evaluations = (trim_steps(x, step_count) for x in chunk_info[-2:])

        def extend_history(
            index: int, first_step: int, evaluations: int, history: History
        ) -> History:
            step_count = totals.steps[index] - first_step
            cumulative_evaluations = evaluations + step_evaluations[index, :step_count].astype(
                np.int64
            )
            return history.append_steps(
                first_step + np.arange(1, step_count + 1),
                cumulative_evaluations,
                step_losses[index, :step_count],
            )

        histories = (
            state.history.defer(
                partial(extend_history, index, state.steps, state.evaluations), step_count
            )
            for index, state in enumerate(states)
        )
        has_failed = _has_failed(totals) & (totals.loss >= self.limits.target)
        columns = (
            [state.key for state in states],
            self.problem.space.project_values(totals.values.astype(np.float64)),
            np.where(has_failed, np.inf, totals.loss).tolist(),
            totals.steps.tolist(),
            totals.evaluations.astype(np.int64).tolist(),
            histories,
            self._get_stop_reasons(chunk_info),
            training_states,
        )
        return list(map(RunState, *columns, strict=True))

    def run_chunk(
        self,
        plan: descent.TrainingPlan,
        block_size: int,
        states: Sequence[RunState],
        step_count: int,
    ) -> tuple[list[Any], descent.ChunkInfo]:
        """Return the seeds' new training states, which stay on the device, and their info.

        Inactive lanes pad the block, so that no run depends on the other seeds in it.
        """
        block, indices = backend.stack_seeds([state.memory for state in states], block_size)
        keys, is_active = np.zeros((block_size, 2), np.uint32), np.zeros(block_size, bool)
        keys[indices], is_active[indices] = [state.key for state in states], True
        arguments = backend.to_device(self.shared), np.int32(step_count), keys, is_active, block
        block, chunk_info = backend.launch_program(descent.run_training_chunk, plan, *arguments)
        return backend.unstack_seeds(block, indices), backend.fetch_rows(chunk_info, indices)

    def _get_stop_reasons(self, chunk_info: descent.ChunkInfo) -> list[str | None]:
        totals, has_failed = chunk_info.totals, _has_failed(chunk_info.totals)
        loss = totals.loss.astype(np.float64)
        is_at_target = loss < self.limits.target
        # Otherwise a time budget would expire first, and hide the cause.
        has_persistent_failure = (totals.undefined >= DEFAULT_STEPS) & has_failed
        should_continue = (
            chunk_info.is_running
            & (totals.steps != (self.budget.steps or 0))
            & ~has_persistent_failure
        )
        rules = [  # The first that holds applies.
            (is_at_target & (loss <= self.problem.tolerances.exact), "exact fit"),
            (is_at_target, "target reached"),
            (should_continue, None),
            (has_failed, "failed: the gradient was NaN or infinite at every start"),
            ((totals.flat > 0) & (totals.usable == 0), "the gradient was zero at every start"),
            (chunk_info.is_running, None),
            (totals.is_spent, "evaluation budget used"),
            (totals.undefined > 0, "the gradient became NaN or infinite"),
            (~chunk_info.has_score | ~(chunk_info.has_stalled | (totals.flat > 0)), "diverged"),
            (
                ~chunk_info.is_running,
                f"the {'validation ' * bool(self.method.validation)}loss stopped falling",
            ),
        ]
        conditions, reasons = zip(*rules, strict=True)
        return [reasons[index] for index in np.argmax(conditions, axis=0).tolist()]

    def disclosures(self, states: Sequence[RunState]) -> list[str]:
        """Return comparison notes on the cost of a gradient and on the learning-rate sweep."""
        batches, rates, cost = self.plan.loss.batches, self.rates, self.prepared.gradient_cost
        loss_label = "batch" if batches else "loss"
        notes = [f"a {loss_label} with its gradient counts as {cost:.3g} evaluations"]
        if self.plan.check_loss:
            rows_label = "validation rows" if self.method.validation else "whole loss"
            notes.append(
                f"a check on the {rows_label} every {self.limits.check_interval} steps counts as 1"
            )
        seed_totals = [state.memory.totals for state in states]
        if nonfinite_run_count := sum(totals.undefined[0] > 0 for totals in seed_totals):
            notes.append(
                f"{nonfinite_run_count} of {len(states)} runs met a NaN or infinite gradient"
            )
        if len(rates) == 1:
            return notes
        notes.append(
            f"{len(rates)} learning rates from {rates[0]:g} to {rates[-1]:g} share each "
            "run's budget"
        )
        best_rate_counts = Counter(totals.rate[0] for totals in seed_totals if totals.usable[0])
        for rate, run_count in best_rate_counts.most_common(1):
            boundary_note = (
                ", and is at the end of the sweep" if rate in self.shared.rates[[0, -1]] else ""
            )
            notes.append(
                f"{rate:g} was the best in {run_count} of {len(states)} runs{boundary_note}"
            )
        return notes


def _create_axes(problem: Problem, starts: StartSampler) -> Axes:
    """Return coordinates in which one learning rate suits all parameters.

    A scalar whose magnitude is far from 1 is scaled by a nearby power of ten, or log-transformed if
    its scale is "log". Arrays and all network parameters are not scaled.
    """
    space = problem.space
    magnitudes = np.median(np.abs(starts.compute_quantiles(np.linspace(0, 1, 17))), axis=1)
    decades = np.trunc(np.log10(np.where(magnitudes > 0, magnitudes, 1)))
    array_names = {slot.name for slot in space.layout.slots if slot.shape}
    is_unscaled = [entry.name in array_names or problem.analysis.is_network for entry in space.free]
    return Axes.from_space(space, np.where(is_unscaled | (np.abs(decades) < 2), 1.0, 10.0**decades))


def _has_failed(totals: descent.Totals) -> NDArray[np.bool_]:
    return (totals.undefined > 0) & (totals.usable == 0) & (totals.flat == 0)
