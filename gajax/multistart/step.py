"""One iteration of the search, as a pure function of independent groups.

A group is a seed of `fit`, or a data set of `fit_each`. Every array has a last axis of groups. On
a CPU the step runs in NumPy, and its `StepOperations` call compiled programs. On a GPU the step and
its
operators are traced together, and each thread runs one group.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from gajax.multistart.termination import TerminationState, record_iteration
from gajax.objective.model_analysis import Tolerances
from gajax.objective.preference import Preference, select_solution, take_solution
from gajax.solvers.levenberg_marquardt import Solutions, StoppingCriteria


class GroupConstants(NamedTuple):
    """What the search derives from each group's data. A leaf may be shared by all groups."""

    tolerances: Tolerances
    preference: Preference
    criteria: StoppingCriteria  # Of a local solve of the original problem.
    defaults: Any  # float[parameters, groups]: where a value that is not sampled starts.


class Incumbents(NamedTuple):
    """Each group's best solution so far."""

    values: Any  # float[parameters, groups]
    losses: Any

    def select_subset(self, indices: Any) -> Incumbents:
        """Return a copy of the incumbents of the groups at `indices`."""
        return Incumbents(self.values[:, indices], self.losses[indices])


class SearchState(NamedTuple):
    incumbents: Incumbents
    termination: TerminationState


class StepOperations(Protocol):
    """The expensive parts of one iteration."""

    @property
    def is_independent(self) -> Any:
        """bool[starts, groups]: the restarts that use no incumbent's value."""

    @property
    def find_integration_artifacts(self) -> Callable[[Any], Any] | None:
        """See `select_solution`."""

    def sample_starts(self, incumbent_values: Any) -> Any:
        """Return float[parameters, starts, groups]."""

    def solve_starts(self, starts: Any, cutoff_losses: Any) -> Solutions:
        """Solve locally along the continuation schedule, abandoning what cannot beat a cutoff."""


def step_search(
    operators: StepOperations, constants: GroupConstants, state: SearchState
) -> tuple[SearchState, Solutions]:
    """Sample, solve, update each group's incumbent, and count the evidence for stopping."""
    starts = operators.sample_starts(state.incumbents.values)
    solutions = operators.solve_starts(starts, state.incumbents.losses)
    incumbents = update_incumbents(
        constants, state.incumbents, solutions, operators.find_integration_artifacts
    )
    termination = record_iteration(
        state.termination,
        constants.tolerances,
        incumbents.losses,
        solutions.losses,
        operators.is_independent,
        constants.preference.are_near(solutions.values, incumbents.values),
    )
    return SearchState(incumbents, termination), solutions


def update_incumbents(
    constants: GroupConstants,
    incumbents: Incumbents,
    solutions: Solutions,
    find_artifacts: Callable[[Any], Any] | None,
) -> Incumbents:
    """Return the preferred of each group's incumbent and `solutions`."""
    xp = solutions.losses.__array_namespace__()
    values = xp.concatenate([incumbents.values[:, None], solutions.values], axis=1)
    losses = xp.concatenate([incumbents.losses[None], solutions.losses])
    preference, tolerances = constants.preference, constants.tolerances
    indices = select_solution(preference, tolerances, values, losses, find_artifacts)
    return Incumbents(take_solution(values, indices), take_solution(losses, indices))


def get_preliminary_criteria(
    criteria: StoppingCriteria, max_iterations: int, is_surrogate: bool
) -> StoppingCriteria:
    """Return the criteria of a continuation stage, which need only reach the right basin."""
    criteria = criteria._replace(
        max_iterations=np.float64(max_iterations),
        tolerance=np.float64(1e-2),
        target_loss=np.float64(-np.inf),
    )
    return criteria._replace(origin=np.float64(0), unit=np.float64(0)) if is_surrogate else criteria
