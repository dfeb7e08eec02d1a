"""The search of a problem in which every parameter is fixed: one evaluation."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gajax.objective import Problem
from gajax.search import CancelCallback, RunState, Search


class EvaluateOnlySearch(Search):
    """A `Search` with no free parameters, which evaluates the loss once."""

    step_name = "evaluation"

    def __init__(self, problem: Problem) -> None:
        self.loss = float(problem.score_candidates(np.zeros((1, 0)))[0])

    def start(self, key: Any) -> RunState:
        return RunState(key, np.zeros(0))

    def advance(
        self, states: Sequence[RunState], steps: int, cancelled: CancelCallback
    ) -> list[RunState]:
        evaluated_states = (state.record_step(state.values, self.loss, 1) for state in states)
        return [
            state._replace(stop_reason="every parameter is fixed") for state in evaluated_states
        ]
