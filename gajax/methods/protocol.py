"""`Method`: the interface that a search implements to work in `fit`, `minimize` and `compare`."""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gajax.objective import Problem
from gajax.records import Floats
from gajax.search import Budget, CancelCallback, RunState, Search

DEFAULT_EVALUATIONS = 100_000  # For each seed, if nothing sets a budget.


class Method:
    """The settings of a search, preferably defined as a frozen dataclass.

    Implement `ask`, and also `begin` and `tell` if the search has state; gajax evaluates the
    candidates and keeps the best. For full control, implement `prepare` instead. Settings named
    `steps`, `evaluations` and `seconds` define its budget.
    """

    step_limit: ClassVar[str] = "steps"  # The setting that limits a run's steps.
    is_on_grid: ClassVar[bool] = False  # Whether its solutions lie on the genes' grid.
    takes_a_guess: ClassVar[bool] = False  # Whether it reads `problem.hints.guess`.

    def begin(self, problem: Problem, random: np.random.Generator) -> Any:
        """Return one seed's initial state: a dict of arrays and numbers with constant shapes."""
        return {}

    def ask(self, problem: Problem, memory: Any, random: np.random.Generator) -> ArrayLike:
        """Return the next candidates, float[candidates, free parameters], to clip to the bounds."""
        raise ValueError(f"{type(self).__name__} must implement the method ask or prepare.")

    def tell(self, problem: Problem, memory: Any, candidates: Floats, losses: Floats) -> Any:
        """Return the new state, given the `losses` of `candidates`. Do not mutate `memory`."""
        return memory

    @property
    def budget(self) -> Budget:
        """The step, evaluation and time limits in this method's settings."""
        names = self.step_limit, "evaluations", "seconds"
        return Budget(*(getattr(self, name, None) for name in names))

    def prepare(self, problem: Problem, budget: Budget) -> Search:
        """Create the search for `problem`, which has at least one free parameter."""
        return _AskTellSearch(self, problem, budget)

    @property
    def settings(self) -> dict[str, Any]:
        """The method's fields, by name."""
        if is_dataclass(self):
            return {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __str__(self) -> str:
        """Return the constructor call for this method, omitting settings at their defaults."""
        method_type = type(self)
        arguments = (
            f"{name}={value!r}"
            for name, value in self.settings.items()
            if repr(value) != repr(getattr(method_type, name, None))
        )
        return f"{method_type.__name__}({', '.join(arguments)})"


class _AskTellSearch(Search):
    def __init__(self, method: Method, problem: Problem, budget: Budget) -> None:
        self.method, self.problem = method, problem
        self.budget = budget if any(budget) else Budget(evaluations=DEFAULT_EVALUATIONS)

    def start(self, key: NDArray[np.uint32]) -> RunState:
        method_state = self.method.begin(self.problem, np.random.default_rng([*key, 0]))
        return RunState(key, self.problem.space.origin, memory=method_state)

    def advance(
        self, states: Sequence[RunState], steps: int, cancelled: CancelCallback
    ) -> list[RunState]:
        return [self._take_step(state) for state in states]

    def _take_step(self, state: RunState) -> RunState:
        method, problem, space = self.method, self.problem, self.problem.space
        random = np.random.default_rng([*state.key, state.steps + 1])
        proposals = np.array(method.ask(problem, state.memory, random), np.float64)
        if proposals.shape[1:] != (len(space),) or not proposals.size:
            raise ValueError(
                f"{type(method).__name__}.ask returned the shape {proposals.shape}. It must be "
                f"(candidates, {len(space)}): a column for each free parameter."
            )
        remaining_evaluations = (
            self.budget.evaluations and self.budget.evaluations - state.evaluations
        )
        candidates = space.project_values(proposals[:remaining_evaluations])
        losses = problem.score_candidates(candidates)
        if len(candidates) == len(proposals):
            state = state._replace(memory=method.tell(problem, state.memory, candidates, losses))
        return state.record_step(candidates[losses.argmin()], float(losses.min()), len(losses))
