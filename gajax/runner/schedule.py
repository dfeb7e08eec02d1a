"""Round-robin scheduling of blocks of seeds on cores and devices, in short time slices."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

from gajax import backend
from gajax.runner.budgets import (
    INTERRUPTED,
    OUT_OF_TIME,
    BudgetClock,
    count_remaining_steps,
    get_stop_reason,
)
from gajax.runner.progress import ProgressCallback, report_search_progress
from gajax.runner.seeds import MAX_BYTES, compute_available_bytes
from gajax.runner.workers import WorkerPool
from gajax.search import Budget, ChunkSizer, Placement, RunState, Search

# Long enough to hide the cost of a call, and short enough for Ctrl-C and the progress bar.
_TIME_SLICE_SECONDS = 0.1
# After a time budget expires, steps may finish uncancelled for this long, so that their runs can be
# replayed.
_OVERTIME_SECONDS = 0.5

# Called with every seed's state and the seconds searched, after each time slice and from any
# thread. To read a state's `memory`, it must call `fetch_states` first.
StateCallback = Callable[[Sequence[RunState], float], None]


class SearchOutcome(NamedTuple):
    """The final state and the stop reason of every seed."""

    states: list[RunState]
    reasons: list[str]
    interrupted: bool
    search_seconds: float = 0.0  # The seconds that count against a time budget.


def select_placement(search: Search, seed_count: int) -> Placement:
    """Return the placement of `search`, with no more worker threads than the memory allows."""
    available_bytes = compute_available_bytes(search, seed_count)
    placement = search.place(seed_count)
    if placement.workspace > available_bytes:
        raise ValueError(
            "The population is too large for this model: a step would allocate "
            f"{placement.workspace / 1e9:,.1f} GB, but only "
            f"{available_bytes / 1e9:,.1f} GB of the {MAX_BYTES / 1e9:g} GB limit remain after the "
            "seeds' states. Reduce the population, or split seeds into smaller ranges."
        )
    # Each accelerator has its own memory.
    memory_count = 1 if placement.kind == "cpu" else len(set(placement.devices))
    max_workers = memory_count * (available_bytes // max(placement.workspace, 1))
    return placement._replace(devices=placement.devices[: max(max_workers, 1)])


def run_search(
    search: Search,
    states: Sequence[RunState],
    progress: bool | None = None,
    *,
    placement: Placement | None = None,
    budget: Budget | None = None,
    elapsed_seconds: float = 0.0,
    until: Sequence[int] | None = None,
    on_progress: StateCallback | None = None,
) -> SearchOutcome:
    """Advance each seed until it stops, its budget is used, or the user interrupts.

    `budget` overrides `search.budget`. `elapsed_seconds` is the part of its time that `states`
    have already used. `until` gives each seed a last step, which replaces the time limit.
    """
    budget, placement = budget or search.budget, placement or select_placement(search, len(states))
    clock = BudgetClock(budget.seconds if until is None else None, elapsed_seconds)
    with report_search_progress(search, budget, states, progress) as report_progress:
        queue = _Scheduler(
            search, placement, budget, states, report_progress, clock, until, on_progress
        )
        try:
            was_interrupted = queue.pool.run_workers(queue.run_next_block)
        finally:
            queue.on_progress = None
    default_reason = INTERRUPTED if was_interrupted else OUT_OF_TIME
    states = fetch_states(queue.states)
    reasons = [get_stop_reason(search, budget, state) or default_reason for state in states]
    return SearchOutcome(states, reasons, was_interrupted, clock.elapsed_seconds)


def fetch_states(states: Sequence[RunState]) -> list[RunState]:
    """Return `states`, with any `memory` that is on a device copied to the host."""
    # Seeds are independent and states are immutable, so any snapshot is consistent.
    states = list(states)
    pairs = zip(states, backend.to_host([state.memory for state in states]), strict=True)
    return [
        state if state.memory is host_memory else RunState(*state[:-2], host_memory, state.valleys)
        for state, host_memory in pairs
    ]


def _can_stay_on_device(placement: Placement) -> bool:
    """Return whether states may stay on their devices between time slices."""
    return placement.block > 1 or placement.kind != "cpu"


class _Scheduler:
    """Runs blocks in round-robin order, so that all seeds have similar progress at any time."""

    def __init__(
        self,
        search: Search,
        placement: Placement,
        budget: Budget,
        states: Sequence[RunState],
        report_progress: ProgressCallback,
        clock: BudgetClock,
        until: Sequence[int] | None,
        on_progress: StateCallback | None,
    ) -> None:
        self.search, self.budget, self.placement = search, budget, placement
        self.states, self.report_progress, self.on_progress, self.clock = (
            list(states),
            report_progress,
            on_progress,
            clock,
        )
        self.until = until
        self.remaining_steps = list(map(self._count_remaining_steps, range(len(states))))
        # Cores share one queue of blocks. Each accelerator has a separate queue, as it holds those
        # blocks' arrays.
        blocks, unique_devices = list(self._create_blocks()), list(dict.fromkeys(placement.devices))
        self.block_count, shared_queue = len(blocks), deque(blocks)
        self.queues = dict.fromkeys(unique_devices, shared_queue)
        if _can_stay_on_device(placement):
            self.queues = {
                device: deque(blocks[i :: len(unique_devices)])
                for i, device in enumerate(unique_devices)
            }
        self.pool = WorkerPool(placement.devices[: self.block_count])
        self.lock = threading.Lock()
        # Under a time budget every block should get several time slices.
        self.chunk_sizer = ChunkSizer(
            min(_TIME_SLICE_SECONDS, clock.limit / (8 * self.block_count + 1))
        )

    def run_next_block(self, device: Any) -> bool:
        """Advance a block that waits for `device`. Return whether there was one."""
        if block := self._pop_block(self.queues[device]):
            self._run_time_slice(block)
            if on_progress := self.on_progress:
                on_progress(self.states, self.clock.elapsed_seconds)
        return bool(block)

    def _create_blocks(self) -> Iterator[list[int]]:
        """Yield blocks of seed indices at the same step. Resumed seeds may differ in step."""
        block_size = self.placement.block
        indices_by_step: dict[int, list[int]] = {}
        for i in compress(range(len(self.states)), self.remaining_steps):
            indices_by_step.setdefault(self.states[i].steps, []).append(i)
        for _, indices in sorted(indices_by_step.items()):
            yield from (
                indices[start : start + block_size] for start in range(0, len(indices), block_size)
            )

    def _count_remaining_steps(self, i: int) -> float:
        state = self.states[i]
        remaining_steps = count_remaining_steps(self.search, self.budget, state)
        return (
            remaining_steps
            if self.until is None
            else min(remaining_steps, max(self.until[i] - state.steps, 0))
        )

    def _is_cancelled(self) -> bool:
        self.clock.start()
        return self.pool.is_cancelled or self.clock.remaining_seconds < -_OVERTIME_SECONDS

    def _pop_block(self, queue: deque[list[int]]) -> list[int] | None:
        with self.lock:
            if not queue:
                return None
            overtime = 0 if self.states[queue[0][0]].steps else _OVERTIME_SECONDS
            is_expired = self.clock.remaining_seconds < -overtime and any(
                state.evaluations for state in self.states
            )
            return None if is_expired else queue.popleft()

    def _run_time_slice(self, block: list[int]) -> None:
        old_states, start_time = [self.states[i] for i in block], time.monotonic()
        stride = self.placement.stride
        requested_steps = int(
            min(
                -(-self.chunk_sizer.units // stride) * stride,
                *(self.remaining_steps[i] for i in block),
            )
        )
        new_states = self.search.advance(old_states, requested_steps, self._is_cancelled)
        seconds = time.monotonic() - start_time
        step_counts = [
            new_state.steps - old_state.steps
            for old_state, new_state in zip(old_states, new_states, strict=True)
        ]
        with self.lock:
            self.clock.start()  # The first time slice was used for compilation.
            self.chunk_sizer.record_call(max_step_count := max(step_counts), seconds)
            for i, state in zip(block, new_states, strict=True):
                self.states[i] = state
                self.remaining_steps[i] = self._count_remaining_steps(i)
            active_indices = [i for i in block if self.remaining_steps[i]]
            if active_indices and max_step_count:
                self.queues[backend.get_devices()[0]].append(active_indices)
            self.report_progress(
                sum(step_counts),
                len(block) - len(active_indices),
                min(state.loss for state in new_states),
            )
