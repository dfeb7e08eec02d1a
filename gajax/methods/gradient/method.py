"""Gradient training with optax, on the same loss as the other methods."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from gajax.methods.gradient.training import GradientSearch
from gajax.methods.protocol import Method
from gajax.objective import Problem
from gajax.search import Budget
from gajax.validation import check_count, check_number

LEARNING_RATES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)


@dataclass(frozen=True, repr=False)
class Gradient(Method):
    """An optax optimizer on the training loss, projected onto the bounds.

    Each descent begins at the best of 32 random points. Integers keep their sampled value.

    Attributes:
        optimizer: A function of the learning rate, such as `optax.adam`, or a constructed
            transformation, such as `optax.lbfgs()`.
        learning_rates: The rates at which a function is run, in parallel from one start. A seed's
            solution is the best of them, and all count against its budget.
        steps: The maximum number of updates in a run. It is 1000 if there is no other budget.
        evaluations: A budget for each seed. A loss with its gradient counts as 3.
        seconds: A budget for all seeds together, which starts once the search is compiled.
        target: A seed ends once its loss is below this.
        restarts: Restart from a new point when a descent stalls or diverges. This is the default,
            unless `start` specifies every value or `validation` is set.
        patience: The updates without improvement that end a descent: 100, or 5 with a line search,
            or 20 checks with batches.
        start: Initial values of some or all parameters, as in `fit.params`; the model's module; a
            function of a key that returns either; or "anywhere" within the bounds, as for the GA.
        batch: The rows in each update; or, for a dynamic model, the windows or experiments.
            A batch's cost is proportional to its fraction of the training rows.
        window: The number of rows to backpropagate through. The state carries to the next window.
        shuffle: False takes the rows or windows in order.
        validation: The final fraction of the training rows, which is excluded from the gradient. It
            selects the solution's step and learning rate, and when to stop.
        precision: Of the training. The solution's loss is always computed in float64.
    """

    optimizer: Any
    learning_rates: float | Sequence[float] | None = None
    _: KW_ONLY
    steps: int | None = None
    evaluations: int | None = None
    seconds: float | None = None
    target: float | None = None
    restarts: bool | None = None
    patience: int | None = None
    start: Any = None
    batch: int | None = None
    window: int | None = None
    shuffle: bool = True
    validation: float | None = None
    precision: Literal["float64", "float32"] = "float64"

    takes_a_guess = True

    def __post_init__(self) -> None:
        check_count("steps", self.steps, 1, 2**31 - 2, optional=True)
        check_count("evaluations", self.evaluations, 1, 2**53, optional=True)
        check_count("patience", self.patience, 1, 2**31 - 2, optional=True)
        check_number("seconds", self.seconds, 1e-3, 1e9, optional=True)
        check_number("target", self.target, -math.inf, math.inf, optional=True)
        check_count("batch", self.batch, 1, optional=True)
        check_count("window", self.window, 1, optional=True)
        check_number("validation", self.validation, 0, 1, optional=True)
        if self.precision not in ("float64", "float32"):
            raise ValueError(f"precision must be float64 or float32, not {self.precision!r}.")
        if not _is_transformation(self.optimizer):
            self._validate_factory()
        elif self.learning_rates is not None:
            raise ValueError(
                "This optimizer already has its learning rate. To sweep learning_rates, pass the "
                "optimizer's factory: optax.adam, not optax.adam(0.1)."
            )

    def _validate_factory(self) -> None:
        if self.learning_rates is not None:
            requested_rates: Any = self.learning_rates
            rates = list(requested_rates) if np.iterable(requested_rates) else [requested_rates]
            for rate in rates or [requested_rates]:
                check_number("each of learning_rates", rate, 1e-300, 1e300)
            object.__setattr__(self, "learning_rates", tuple(sorted(set(map(float, rates)))))
        if not callable(self.optimizer) or not _is_transformation(self.optimizer(0.01)):
            raise ValueError(
                "optimizer must be an optax transformation, such as optax.lbfgs(), or a factory "
                "that creates one from a learning rate, such as optax.adam, not "
                f"{self.optimizer!r}."
            )

    @property
    def rates(self) -> Sequence[float]:
        """The learning rates that run in parallel."""
        return (
            (1.0,) if _is_transformation(self.optimizer) else self.learning_rates or LEARNING_RATES  # type: ignore[return-value]
        )

    @property
    def factory(self) -> Callable[[Any], Any]:
        """A function from a learning rate to an optax transformation."""
        return (lambda _: self.optimizer) if _is_transformation(self.optimizer) else self.optimizer

    def __repr__(self) -> str:
        name = "transformation" if _is_transformation(self.optimizer) else "function"
        name = getattr(self.optimizer, "__name__", name)
        text = super().__str__().replace(f"optimizer={self.optimizer!r}", name)
        start = repr(self.start)
        if len(start) > 60 or callable(self.start):
            text = text.replace(start, getattr(self.start, "__name__", type(self.start).__name__))
        return text

    __str__ = __repr__

    def prepare(self, problem: Problem, budget: Budget) -> GradientSearch:
        return GradientSearch(self, problem, budget)


def _is_transformation(optimizer: Any) -> bool:
    return hasattr(optimizer, "init") and hasattr(optimizer, "update")
