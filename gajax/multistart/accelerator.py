"""A chunk's search and checks as GPU kernels, with a thread for each data set."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np

from gajax.backend.accelerated import AcceleratedFunction
from gajax.backend.batched import Batches, pack_groups, select_groups
from gajax.multistart.batch_plan import BatchPlan, Iteration
from gajax.multistart.engine import Groups
from gajax.multistart.programs import StepConfig, step_block
from gajax.multistart.step import SearchState

# A function, and its static and constant arguments.
type Program = tuple[Callable[..., Any], Hashable, Mapping[str, Any]]


class Accelerator:
    """Runs one plan's programs on `device`, for up to `capacity` data sets in a launch."""

    def __init__(self, plan: BatchPlan, device: Any, capacity: int) -> None:
        self.plan, self.device, self.capacity = plan, device, capacity
        self._functions: dict[Hashable, AcceleratedFunction] = {}

    def run_program(
        self,
        program: Program,
        shared_args: Mapping[str, Any],
        batches: Batches,
        groups: Groups,
        compute_on_host: Callable[[Any], Any],
        get_losses: Callable[[Any], Any],
    ) -> Any:
        """Return the result of `program`.

        `compute_on_host` takes positions in `groups`. It verifies the kernel, and is its fallback.
        """
        function = self._get_function(*program)
        # The losses of data without noise are rounding errors, with no digits to compare.
        min_losses = np.broadcast_to(groups.constants.tolerances.exact, groups.indices.shape)

        def get_comparable_losses(result: Any) -> Any:
            losses = np.ravel(get_losses(result))
            return np.fmax(losses, min_losses[: len(losses)])

        if function.verify_kernel(shared_args, batches, compute_on_host, get_comparable_losses):
            return function(shared_args, batches, groups.budget.poll_cancellation).unpack()
        return compute_on_host(np.arange(len(groups.indices)))

    def run_step(
        self,
        iteration: Iteration,
        groups: Groups,
        state: SearchState,
        step_on_host: Callable[[Iteration, Groups, SearchState], SearchState],
    ) -> SearchState:
        """Apply `step_search` in one launch."""

        def compute_on_host(positions: Any) -> SearchState:
            return step_on_host(
                iteration, groups.select_subset(positions), select_groups(state, positions)
            )

        call = self._prepare_step(iteration, groups, state)
        result: SearchState = self.run_program(
            *call, groups, compute_on_host, lambda x: x.incumbents.losses
        )
        return result

    def lower_step(self, iteration: Iteration, groups: Groups, state: SearchState) -> Any:
        """Lower the program that `run_step` launches."""
        program, shared_args, batches = self._prepare_step(iteration, groups, state)
        return self._get_function(*program).lower(shared_args, batches)

    def _get_function(
        self, function: Callable[..., Any], static: Hashable, constants: Mapping[str, Any]
    ) -> AcceleratedFunction:
        if (key := (function, static)) not in self._functions:
            self._functions[key] = AcceleratedFunction(*key, constants, self.device, self.capacity)
        return self._functions[key]

    def _prepare_step(
        self, iteration: Iteration, groups: Groups, state: SearchState
    ) -> tuple[Any, dict[str, Any], Batches]:
        """Return the program, its shared arguments and its batches."""
        assert groups.get_knots is not None
        plan, config = self.plan, self.plan.config
        schedule, restarts, search_width, is_independent = iteration
        # Schedules are padded to one length, so that they share a kernel.
        padding = [schedule[-1]] * (max(map(len, plan.schedules)) - len(schedule))
        samples, stages = zip(*map(plan.get_stage_data, [*schedule, *padding]), strict=True)
        sampler = config.get_sampler(schedule[0])
        static = StepConfig(sampler, config.solver, config.preliminary_iterations)
        constants = {"samples": samples[0]} | config.get_sampler_constants(1.0)
        shared_args = {
            "stages": jax.tree.map(lambda *leaves: np.array(leaves), *stages),
            "preliminary_count": np.int32(len(schedule) - 1),
            "restarts": restarts,
            "is_independent": is_independent,
        }
        group_count, (knots, rows) = len(groups.indices), groups.get_knots(search_width)
        positions = np.arange(group_count)
        batches = groups.get_batches(positions) | {
            "knots": (knots, rows[groups.indices]),
            "constants": (pack_groups(groups.constants, group_count), positions),
            "state": (pack_groups(state, group_count), positions),
        }
        return (step_block, static, constants), shared_args, batches
