"""Combines model, data, parameters and likelihood into a static objective and a traced pytree."""

from gajax.objective.fit_problem import FitProblem
from gajax.objective.function import FunctionProblem
from gajax.objective.options import Setup
from gajax.objective.problem import Problem

__all__ = ["FitProblem", "FunctionProblem", "Problem", "Setup"]
