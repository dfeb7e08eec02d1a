"""Local solves on one problem's data, in the default method's program, so nothing is compiled."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gajax.multistart.config import SearchConfig
from gajax.multistart.engine import Engine
from gajax.objective import FitProblem
from gajax.objective.problem import BATCH_SIZE
from gajax.objective.simulation import Samples
from gajax.records import Floats
from gajax.solvers.levenberg_marquardt import Solutions


class LocalFitter:
    """Solves from given starts. They do not compete, so none is abandoned."""

    def __init__(self, problem: FitProblem, max_iterations: int, tolerance: float) -> None:
        self._engine = engine = Engine(SearchConfig(problem))
        self._group, self._stage = engine.create_groups(), engine.config.continuation.full_stage
        self._criteria = self._group.constants.criteria._replace(
            max_iterations=np.float64(max_iterations),
            tolerance=np.float64(tolerance),
            target_loss=np.float64(-math.inf),
            cutoff_loss=np.float64(math.nan),
        )
        self.is_free = engine.is_free  # bool[parameters, BATCH_SIZE]
        self.samples = engine.get_stage_data(self._stage)[0]

    @property
    def evaluation_count(self) -> int:
        """The evaluations of all solves so far."""
        return int(self._group.budget.spent[0])

    def solve_starts(
        self, starts: Floats, is_free: Any, samples: Samples | None = None
    ) -> Solutions:
        """Solve from float[parameters, BATCH_SIZE], on `samples` if they are given."""
        samples = None if samples is self.samples else samples
        arguments = self._stage, starts[..., None], self._criteria, is_free, samples
        return Solutions(
            *(array[..., 0] for array in self._engine.solve_stage(self._group, *arguments))
        )


def pad_starts(starts: Sequence[Floats]) -> Floats:
    """Return `starts` as float[parameters, BATCH_SIZE], padded with NaN, which is not run."""
    padded_starts = np.full((len(starts[0]), BATCH_SIZE), np.nan)
    padded_starts[:, : len(starts)] = np.transpose(starts)
    return padded_starts
