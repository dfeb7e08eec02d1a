"""`rank`: fit several candidate models to the same samples, and sort them by a criterion."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

lazy import pandas as pd

from gajax.equations.expression import find_names
from gajax.equations.syntax import parse_equation
from gajax.methods import Method
from gajax.objective import FitProblem, Setup
from gajax.objective.options import AnyModel
from gajax.pipeline.calibration import Calibration, get_automatic_options
from gajax.pipeline.context import FitContext, read_problem
from gajax.pipeline.solve import solve_problem
from gajax.records import Cost, FitWarning
from gajax.report.summary import format_table
from gajax.result.fit import Fit
from gajax.search import Budget

Criterion = Literal["bic", "aic", "holdout_loss"]

_CRITERION_TITLES = {"bic": "BIC", "aic": "AIC", "holdout_loss": "held-out loss"}


class Candidate(NamedTuple):
    """One model's entry in a `Ranking`. `aic` and `bic` cover all outputs together."""

    name: str
    fit: Fit
    parameters: int  # The number of free parameters.
    loss: float
    holdout_loss: float | None
    aic: float
    bic: float


@dataclass(frozen=True, eq=False, repr=False)
class Ranking:
    """The result of `rank`: candidates, best first. Index it by name or position for a `Fit`."""

    candidates: tuple[Candidate, ...]
    criterion: Criterion

    @property
    def best(self) -> Fit:
        """The `Fit` of the best candidate."""
        return self.candidates[0].fit

    def __getitem__(self, key: str | int) -> Fit:
        if not isinstance(key, str):
            return self.candidates[key].fit
        fits = {candidate.name: candidate.fit for candidate in self.candidates}
        if key not in fits:
            raise KeyError(f"There is no candidate {key!r}. Valid keys: {list(fits)}.")
        return fits[key]

    def __iter__(self) -> Iterator[Candidate]:
        return iter(self.candidates)

    def to_frame(self) -> pd.DataFrame:
        """Return a table with a row for each candidate."""
        frame = pd.DataFrame(self.candidates, columns=Candidate._fields)
        return frame.drop(columns="fit").set_index("name")

    def __repr__(self) -> str:
        min_aic, min_bic = (
            min(getattr(candidate, key) for candidate in self) for key in ("aic", "bic")
        )
        rows = [["model", "parameters", "loss", "held out", "ΔAIC", "ΔBIC", "warnings"]]
        for name, fit, parameter_count, loss, holdout_loss, aic, bic in self:
            holdout_text = "" if holdout_loss is None else f"{holdout_loss:.5g}"
            pairs = (aic, min_aic), (bic, min_bic)
            differences = (
                f"{value - minimum if value != minimum else 0:.1f}" for value, minimum in pairs
            )
            title = " ".join(name.split())
            rows.append(
                [
                    title,
                    str(parameter_count),
                    f"{loss:.5g}",
                    holdout_text,
                    *differences,
                    str(len(fit.warnings)),
                ]
            )
        if self.best.holdout_loss is None:
            rows = [row[:3] + row[4:] for row in rows]
        sample_count = self.best.description.scored
        heading = (
            f"Ranked by {_CRITERION_TITLES[self.criterion]}, on the same {sample_count:,} samples"
        )
        return f"{heading}\n\n{format_table(rows, [0])}"


def rank(
    models: Iterable[AnyModel] | Mapping[str, AnyModel],
    data: Any,
    *,
    criterion: Criterion | None = None,
    method: Method | None = None,
    seeds: int | range = 8,
    seed: int = 0,
    progress: bool | None = None,
    **options: Any,
) -> Ranking:
    """Fit each of `models` to the same samples, and sort them by `criterion`.

    Rows that any model needs for its initial state are excluded from every loss.

    Args:
        models: Equations or other models, as a list or by name.
        criterion: By default "holdout_loss" if there is a `holdout`, and else "bic".
        **options: Those of `fit`. `bounds` may name the parameters of any of the equations.
    """
    models_by_name = _name_models(models)
    criterion = criterion or ("holdout_loss" if options.get("holdout") else "bic")
    if criterion not in _CRITERION_TITLES:
        raise ValueError(f"criterion must be one of {tuple(_CRITERION_TITLES)}, not {criterion!r}.")
    if criterion == "holdout_loss" and not options.get("holdout"):
        raise ValueError("criterion='holdout_loss' requires held-out rows, such as holdout=0.3.")
    bounds = _distribute_bounds(options.pop("bounds", None), list(models_by_name.values()))
    setups = [
        Setup(model=model, bounds=model_bounds, **options)
        for model, model_bounds in zip(models_by_name.values(), bounds, strict=True)
    ]
    problems = _align_problems(
        [Calibration(Budget()).resolve_options(read_problem(setup, data)) for setup in setups]
    )
    candidates = []
    for name, setup, problem in zip(models_by_name, setups, problems, strict=True):
        # All candidates must keep the same noise model.
        automatic_options = tuple(
            option for option in get_automatic_options(setup) if option != "loss"
        )
        context = FitContext.from_problem(problem, method, seeds, seed, automatic_options)
        context = context._replace(run_state=replace(context.run_state, calibration=Cost()))
        candidates.append(_create_candidate(name, problem, solve_problem(context, progress)))
    if any(math.isnan(getattr(candidate, criterion)) for candidate in candidates):
        raise ValueError("A custom loss has no AIC or BIC. Specify holdout, such as holdout=0.3.")
    candidates.sort(key=lambda candidate: (getattr(candidate, criterion), candidate.parameters))
    for message in candidates[0].fit.warnings:
        warnings.warn(f"For the best candidate: {message}", FitWarning, stacklevel=2)
    return Ranking(tuple(candidates), criterion)


def _name_models(models: Any) -> dict[str, AnyModel]:
    if isinstance(models, str) or not isinstance(models, Iterable) or not models:
        raise ValueError(f"rank requires a list or a dict of models, not {models!r}.")
    if isinstance(models, Mapping):
        return {str(name): model for name, model in models.items()}
    return {
        model if isinstance(model, str) else f"model {i}": model for i, model in enumerate(models)
    }


def _distribute_bounds(bounds: Any, models: Sequence[AnyModel]) -> list[Any]:
    """Return the `bounds` of each model. A Python model gets those that no equation uses."""
    if not isinstance(bounds, Mapping):
        return [bounds] * len(models)
    names = [
        {
            reference.name
            for line in parse_equation(model)[0]
            for reference in find_names(line.expression)
        }
        if isinstance(model, str)
        else None
        for model in models
    ]
    unmatched_names = bounds.keys() - set().union(*filter(None, names))
    if unmatched_names and None not in names:
        raise ValueError(
            f"bounds contains {min(unmatched_names)!r}, which is in none of the equations."
        )
    return [
        {key: bounds[key] for key in bounds if key in (model_names or unmatched_names)}
        for model_names in names
    ]


def _align_problems(problems: list[FitProblem]) -> list[FitProblem]:
    """Return `problems` with the same scored rows, and the same scale for a robust loss."""
    outputs = problems[0].system.outputs
    for problem in problems:
        if set(problem.system.outputs) != set(outputs):
            raise ValueError(
                f"One candidate predicts {list(outputs)} and another "
                f"{list(problem.system.outputs)}, so their losses are not comparable. Select the "
                "same outputs with outputs=."
            )
    shared_options: dict[str, Any] = {
        "first_scored": max(
            problem.system.count_unscored_rows(name) for problem in problems for name in outputs
        )
    }
    if problems[0].likelihood.has_scale:
        shared_options["loss_scale"] = {
            name: min(
                float(problem.data.loss_scale[problem.system.outputs.index(name)])
                for problem in problems
            )
            for name in outputs
        }
    return [problem.replace_options(**shared_options) for problem in problems]


def _create_candidate(name: str, problem: FitProblem, fit: Fit) -> Candidate:
    parameter_count, score = len(problem.space), fit.diagnostics.scores[0]
    aic, bic = score.aic, score.bic
    if (
        fit.loss <= problem.tolerances.origin + problem.tolerances.negligible
        and not problem.likelihood.is_density
    ):
        aic = bic = -math.inf  # Exact fits tie, so that the one with the fewest parameters wins.
    return Candidate(name, fit, parameter_count, fit.loss, fit.holdout_loss, aic, bic)
