"""The interface between the runner and a method: `Budget`, `RunState` and `Search`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gajax.records import Floats, History

# Returns whether the runner has cancelled the step, as on Ctrl-C. Only a slow step needs to call
# it, and does so after compilation: a time budget starts at that call, or else after the first
# step.
CancelCallback = Callable[[], bool]


class Budget(NamedTuple):
    """The limits at which the runner stops a run that has not terminated. None is no limit."""

    steps: int | None = None
    evaluations: int | None = None  # For each seed.
    seconds: float | None = None  # For all seeds together, without compilation.


class RunState(NamedTuple):
    """The immutable state of one seed's run.

    With a finite `loss` and zero `steps`, it holds the best point of a cancelled first step.
    """

    key: NDArray[np.uint32]  # Every random draw derives from it.
    values: Floats  # The best free parameter values so far.
    loss: float = math.inf  # The loss at `values`, in the search's precision.
    steps: int = 0
    evaluations: int = 0
    history: History = History()
    stop_reason: str | None = None  # Set by the method. The runner enforces budgets.
    # The method's state: arrays and numbers in dicts or named tuples. A file stores each under its
    # field's name.
    memory: Any = None
    # Other local minima with nearly equal loss. Each row holds the free values, then the loss.
    valleys: Floats | None = None

    def record_step(self, values: Floats, loss: float, evaluations: int) -> RunState:
        """Return the state after a step that used `evaluations`, and found `loss` at `values`."""
        state = self._replace(steps=self.steps + 1, evaluations=self.evaluations + evaluations)
        if self.steps and not loss < self.loss:
            return state
        history = self.history.append_steps([state.steps], [state.evaluations], [loss])
        return state._replace(values=values, loss=loss, history=history)


class Placement(NamedTuple):
    """The devices, block size and compilation path with which a search runs."""

    devices: Sequence[Any]  # One for each worker thread.
    block: int  # The maximum number of seeds in one call of `advance`.
    path: str  # A short description of how its programs are compiled.
    kind: str = "cpu"  # The `device=` that would choose it again.
    stride: int = 1  # Fewer steps than a multiple of this take as long as that multiple.
    workspace: int = 0  # The bytes that one call allocates, if significant.


class Search(ABC):
    """A method prepared for one problem."""

    step_name = "step"
    budget = Budget()
    step_cost: float = 1  # A step begins only if the budget has this many evaluations left.
    is_exact = True  # Whether its losses equal the problem's float64 losses.
    default_placement: Placement  # One seed per call, on the requested device. gajax sets it.

    def place(self, seeds: int) -> Placement:
        """Return the `Placement` for running `seeds` seeds."""
        return self.default_placement

    @abstractmethod
    def start(self, key: NDArray[np.uint32]) -> RunState:
        """Return the initial state of the run with the random `key`."""

    def start_all(self, keys: Sequence[NDArray[np.uint32]]) -> list[RunState]:
        """Return the initial state for each of `keys`. Override it where a batch is faster."""
        return list(map(self.start, keys))

    @abstractmethod
    def advance(
        self, states: Sequence[RunState], steps: int, cancelled: CancelCallback
    ) -> list[RunState]:
        """Advance a block of `states` by at most `steps`, and by at least one unless cancelled.

        The states after n steps do not depend on how n is divided among calls.
        """

    def restore_state(self, state: RunState) -> RunState:
        """Complete a loaded `state`, which in an older format may lack `values` or `memory`."""
        return state

    def count_evaluations(self, steps: int) -> int | None:
        """Return the evaluation budget that allows a seed `steps` steps, or None if unknown."""
        return None

    def disclosures(self, states: Sequence[RunState]) -> list[str]:
        """Return notes for a comparison: how evaluations were counted, and what was tuned."""
        return []


class ChunkSizer:
    """Adapts the `units` of work to request in one call, so that it takes about `seconds`."""

    def __init__(self, seconds: float, units: int = 1) -> None:
        self.seconds, self.units = seconds, units

    def record_call(self, units: int, seconds: float) -> None:
        """Update the size from a call that completed `units` units in `seconds`."""
        self.units = max(1, int(min(units * self.seconds / max(seconds, 1e-6), 32 * units)))
