"""The default method: short GA restarts, each followed by a local solve from its best point."""

import math
from dataclasses import dataclass

from gajax.methods.hybrid.centered import create_search
from gajax.methods.hybrid.portfolio import PortfolioSearch
from gajax.methods.protocol import Method
from gajax.objective import FitProblem, FunctionProblem, Problem
from gajax.search import Budget, Search
from gajax.validation import check_count, check_number


@dataclass(frozen=True)
class Hybrid(Method):
    """Short GA restarts locate basins, and Levenberg-Marquardt converges in them in float64.

    A scalar function has no residuals, so it uses a quasi-Newton solver and an evolution strategy.

    With no budget, a seed stops when further restarts reach no lower loss. With one, it runs until
    the budget is exhausted. An exact fit or reaching `target` ends it in either case.

    Attributes:
        evaluations: A budget for each seed. A derivative counts as one evaluation per parameter.
        seconds: A budget for all seeds together, which starts once the search is compiled.
        target: A seed ends once its loss is below this.
    """

    evaluations: int | None = None
    seconds: float | None = None
    target: float | None = None

    takes_a_guess = True

    def __post_init__(self) -> None:
        check_count("evaluations", self.evaluations, 1, optional=True)
        check_number("seconds", self.seconds, 1e-3, 1e9, optional=True)
        check_number("target", self.target, -math.inf, math.inf, optional=True)

    def prepare(self, problem: Problem, budget: Budget) -> Search:
        if isinstance(problem, FunctionProblem):
            return PortfolioSearch(problem, budget, self.target)
        assert isinstance(problem, FitProblem)
        return create_search(problem, budget, self.target)
