"""The default method's local solve from an initial guess, with no global search."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gajax.methods.protocol import Method
from gajax.multistart.config import SearchConfig
from gajax.multistart.engine import Engine
from gajax.multistart.local_fit import pad_starts
from gajax.objective import FitProblem, Problem
from gajax.search import Budget, CancelCallback, RunState, Search


@dataclass(frozen=True)
class Local(Method):
    """A local solve from a guess near the solution. A value with no guess starts at zero."""

    takes_a_guess = True

    def prepare(self, problem: Problem, budget: Budget) -> Search:
        assert isinstance(problem, FitProblem)  # A function has no residuals.
        return _LocalSearch(problem)


class _LocalSearch(Search):
    def __init__(self, problem: FitProblem) -> None:
        guess, origin = problem.analysis.guess, problem.space.origin
        self.engine = Engine(SearchConfig(problem))
        self.values = origin if guess is None else np.where(np.isnan(guess), origin, guess)

    def start(self, key: Any) -> RunState:
        return RunState(key, self.values)

    def advance(
        self, states: Sequence[RunState], steps: int, cancelled: CancelCallback
    ) -> list[RunState]:
        group, stage = self.engine.create_groups(), self.engine.config.continuation.full_stage
        starts = pad_starts([self.values])[..., None]
        values, losses, *_ = self.engine.solve_stage(group, stage, starts, group.constants.criteria)
        best_result = values[:, 0, 0].copy(), float(losses[0, 0]), int(group.budget.spent[0])
        return [state.record_step(*best_result)._replace(stop_reason="refined") for state in states]
