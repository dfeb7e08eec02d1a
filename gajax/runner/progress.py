"""The progress bar."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

lazy from tqdm.auto import tqdm

from gajax.runner.budgets import count_remaining_steps
from gajax.search import Budget, RunState, Search

# Takes the number of steps just taken, the number of seeds just finished, and their best loss.
ProgressCallback = Callable[[int, int, float], None]

# On a line that is full, the terminal's ^C would wrap and leave the bar behind.
_SHORT_BAR = "{percentage:3.0f}%|{bar:10}| {n_fmt}{unit}, {remaining} left{postfix}"


@contextmanager
def open_progress_bar(is_requested: bool | None, **options: Any) -> Iterator[tqdm[Any] | None]:
    """Yield a `tqdm` on standard error, or None. By default, it is shown only on a TTY."""
    if is_requested or (is_requested is None and sys.stderr is not None and sys.stderr.isatty()):
        with tqdm(leave=False, dynamic_ncols=True, **options) as bar:
            yield bar
    else:
        yield None


@contextmanager
def report_search_progress(
    search: Search, budget: Budget, states: Sequence[RunState], is_requested: bool | None
) -> Iterator[ProgressCallback]:
    """Yield the callback of a search's progress bar, which by default appears after a delay."""
    with open_progress_bar(
        is_requested,
        total=budget.steps and budget.steps * len(states),
        initial=sum(state.steps for state in states),
        unit=f" {search.step_name}s",
        unit_scale=budget.steps is not None,
        bar_format=_SHORT_BAR if budget.steps else None,
        delay=0 if is_requested else 0.5,
        miniters=1,
    ) as bar:
        if bar is None:
            yield lambda step_count, finished_count, loss: None
            return
        min_loss = min(state.loss for state in states)
        total_finished = sum(not count_remaining_steps(search, budget, state) for state in states)

        def report_progress(step_count: int, finished_count: int, loss: float) -> None:
            nonlocal min_loss, total_finished
            min_loss, total_finished = min(min_loss, loss), total_finished + finished_count
            postfix = f"loss {min_loss:.6g}, {total_finished}/{len(states)} seeds"
            bar.set_postfix_str(postfix, refresh=False)
            bar.update(step_count)

        yield report_progress
