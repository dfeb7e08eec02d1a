"""Enforcement of step, evaluation and time budgets."""

import math
import time

from gajax.search import Budget, RunState, Search

INTERRUPTED, OUT_OF_TIME = "interrupted", "time budget used"


def count_remaining_steps(search: Search, budget: Budget, state: RunState) -> float:
    """Return the number of steps that `budget` still allows the run in `state`."""
    if state.stop_reason:
        return 0
    remaining_steps = (budget.steps or math.inf) - state.steps
    if budget.evaluations:
        remaining_steps = min(
            remaining_steps, (budget.evaluations - state.evaluations) // search.step_cost
        )
    return max(remaining_steps, 0)


def get_stop_reason(search: Search, budget: Budget, state: RunState) -> str | None:
    """Return why the run in `state` has stopped, ignoring the time budget, or None."""
    if state.stop_reason or count_remaining_steps(search, budget, state):
        return state.stop_reason
    is_at_limit = state.steps >= (budget.steps or math.inf)
    return f"{search.step_name} limit reached" if is_at_limit else "evaluation budget used"


class BudgetClock:
    """Measures the seconds that count against a time budget. It starts after compilation."""

    def __init__(self, limit: float | None, initial_seconds: float) -> None:
        self.limit, self.initial_seconds = limit or math.inf, initial_seconds
        self.start_time: float | None = None

    def start(self) -> None:
        """Start the clock, unless it is already running."""
        self.start_time = self.start_time or time.monotonic()

    @property
    def elapsed_seconds(self) -> float:
        return self.initial_seconds + (
            0.0 if self.start_time is None else time.monotonic() - self.start_time
        )

    @property
    def remaining_seconds(self) -> float:
        return self.limit - self.elapsed_seconds
