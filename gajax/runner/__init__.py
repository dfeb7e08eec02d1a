"""Schedules blocks of seeds on cores and devices, and enforces the budgets of every method."""

from gajax.runner.checkpoints import throttle_calls
from gajax.runner.schedule import SearchOutcome, StateCallback, run_search, select_placement
from gajax.runner.seeds import create_initial_states, create_run_keys, resolve_run_indices
from gajax.runner.workers import WorkerPool

__all__ = [
    "SearchOutcome",
    "StateCallback",
    "WorkerPool",
    "create_initial_states",
    "create_run_keys",
    "resolve_run_indices",
    "run_search",
    "select_placement",
    "throttle_calls",
]
