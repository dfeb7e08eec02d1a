"""`discover`: select an equation's terms from the data."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
lazy import pandas as pd
lazy from matplotlib import pyplot
lazy from matplotlib.figure import Figure

from gajax import runner
from gajax.api.fit import fit
from gajax.api.rank import Ranking
from gajax.data import Table, load_experiments
from gajax.discovery import problem_builder
from gajax.discovery.library import Library
from gajax.discovery.model_selection import ModelSelection
from gajax.discovery.noise import EXACT_FIT_TOLERANCE
from gajax.discovery.origins import find_origins
from gajax.discovery.search import MAX_TERMS_PER_SUM, StageConfig, TermSearch
from gajax.discovery.subset_solver import CandidateModel
from gajax.methods.hybrid.local import Local
from gajax.objective import FitProblem, Setup
from gajax.objective.options import SHIFT_SUFFIX
from gajax.pipeline.calibration import get_automatic_options
from gajax.pipeline.context import FitContext
from gajax.pipeline.solve import solve_problem
from gajax.records import Cost, FitWarning
from gajax.report import discovery as views
from gajax.result.fit import Fit
from gajax.runner.progress import open_progress_bar

_MAX_SHARED_PARAMETERS = (
    600  # Parameters common to all candidates. The run time is quadratic in their number.
)
_MIN_BIC_DIFFERENCE = 6.0  # In BIC: odds of 20 to 1.
_OPTIONS = [name for name in fit.__kwdefaults__ or () if name in Setup.__dataclass_fields__]


@dataclass(frozen=True, eq=False)
class TermCandidate:
    """One subset of terms, with the attributes of a candidate of `rank`.

    Attributes:
        name: The equation, with names for its coefficients.
        terms: Its terms, such as "dx/dt: x*y".
        aic, bic: Up to a constant. This BIC also penalizes the size of the term library.
        score: Its difference from the best candidate: in BIC, or on that scale by held-out loss.
    """

    name: str
    terms: tuple[str, ...]
    parameters: int
    loss: float
    holdout_loss: float | None
    aic: float
    bic: float
    score: float
    _solve: Callable[[], Fit] = field(repr=False)

    @cached_property
    def fit(self) -> Fit:
        """The full `Fit` of this equation, computed on first access, as it needs compilation."""
        return self._solve()


@dataclass(frozen=True, eq=False, repr=False)
class Discovery(Ranking):
    """The result of `discover`: the best equation for each number of terms, best first.

    The standard errors of its fits are conditional on the terms, and ignore their selection.

    Attributes:
        probabilities: Each term's fraction of the total evidence among the equations evaluated.
        rivals: Equations that lack a term of the best, but are statistically indistinguishable.
        warnings: Warnings about the selection, followed by those of the best fit.
        origins: The offset subtracted, in every term, from each column that is far from zero.
    """

    candidates: tuple[TermCandidate, ...]  # type: ignore[assignment]
    probabilities: dict[str, float]
    rivals: tuple[TermCandidate, ...]
    warnings: list[str]
    origins: dict[str, float] = field(default_factory=dict)

    def __getitem__(self, key: str | int) -> Fit:
        names = [candidate.name for candidate in self.candidates]
        if isinstance(key, str) and key not in names:
            raise KeyError(f"There is no candidate {key!r}. Valid keys: {names}.")
        return self.candidates[names.index(key) if isinstance(key, str) else key].fit

    def __len__(self) -> int:
        return len(self.candidates)

    def to_frame(self) -> pd.DataFrame:
        """Return a table with a row for each number of terms."""
        names = [
            candidate_field.name
            for candidate_field in fields(TermCandidate)
            if candidate_field.repr
        ]
        rows = [[getattr(candidate, name) for name in names] for candidate in self.candidates]
        return pd.DataFrame(rows, columns=names).set_index("name")

    def plot(self, figure: Figure | None = None) -> Figure:
        """Plot the loss against the number of terms, and the probability of each term."""
        if figure is None:
            figure = pyplot.figure(figsize=(9, 4), layout="constrained")
        return views.draw_discovery(self.candidates, self.probabilities, figure)

    def __repr__(self) -> str:
        sections = self.candidates, self.probabilities, self.rivals, self.warnings, self.origins
        return views.format_summary(self.best.equation(4), *sections)


def discover(
    model: str, data: Any, *, seed: int = 0, progress: bool | None = None, **options: Any
) -> Discovery:
    """Select the terms of `model` that `data` supports, and fit their coefficients.

    Args:
        model: An equation with one or more `terms(...)`, such as "dx/dt = terms(x, u, degree=3)".
            Each stands for a sum of a constant and of products of its arguments, up to `degree`.
        data: As for `fit`.
        seed: It fixes every random draw.
        progress: Whether to show an iteration counter. By default, only on a terminal.
        **options: Those of `fit` that describe the data, the simulation and the loss. With a
            `holdout`, the held-out rows choose the size.

    Raises:
        ValueError: For invalid input, or a library of more than 2,000 terms.
    """
    if unknown_options := options.keys() - set(_OPTIONS):
        raise TypeError(
            f"discover has no option {min(unknown_options)!r}. Valid options: "
            f"{', '.join(_OPTIONS)}."
        )
    Library(model)  # Validate the model before any data is read.
    setup = Setup(model=model, **options)
    if not isinstance(setup.bounds, Mapping | None) or callable(setup.loss):
        raise ValueError(
            "discover requires bounds as a dict of named parameters, and loss as a name, not a "
            "callable: term selection requires a known likelihood."
        )
    tables = load_experiments(data, **setup.read_options)
    names = [*tables[0].names, *tables[0].constants]
    library = Library(model, names)
    discovery = _search_terms(library, setup, tables, seed, progress)
    # An equation may be sparse in the original columns, or identifiable only in centered ones.
    if origins := find_origins(library, tables):
        centered_discovery = _search_terms(
            Library(model, names, origins), setup, tables, seed, progress
        )
        if _is_clearly_better(centered_discovery, discovery, len(library)):
            discovery = replace(centered_discovery, origins=origins)
    discovery.warnings.extend(discovery.best.warnings)
    for message in discovery.warnings:
        warnings.warn(message, FitWarning, stacklevel=2)
    return discovery


def _is_clearly_better(candidate: Discovery, incumbent: Discovery, library_size: int) -> bool:
    """Return whether `candidate` wins by an extended BIC, on the held-out rows if there are any."""

    def compute_criterion(discovery: Discovery) -> float:
        fit = discovery.best
        partition_name = "held out" if fit.holdout_loss is not None else "training"
        scores = [score for score in fit.diagnostics.scores if score.part == partition_name]
        assert isinstance(fit.problem, FitProblem)
        min_errors = EXACT_FIT_TOLERANCE * fit.problem.dataset.statistics.scales
        sample_count = sum(
            score.samples
            for score in incumbent.best.diagnostics.scores
            if score.part == partition_name
        )
        errors = np.maximum([score.rmse for score in scores], min_errors.min() + 1e-300)
        term_penalty = math.log(sample_count) + 2 * math.log(library_size)
        return float(
            2 * sample_count * np.log(errors).mean()
            + term_penalty * len(discovery.candidates[0].terms)
        )

    return not compute_criterion(candidate) >= compute_criterion(incumbent) - _MIN_BIC_DIFFERENCE


def _search_terms(
    library: Library, setup: Setup, tables: Sequence[Table], seed: int, progress: bool | None
) -> Discovery:
    (key,) = runner.create_run_keys(seed, [0])
    problem = problem_builder.create_traced_problem(library, setup, tables)
    with (
        open_progress_bar(progress, unit=" rounds", desc="choosing terms") as bar,
        np.errstate(all="ignore"),
    ):
        report = bool if bar is None else bar.update
        search = TermSearch(problem, library, key, report)
        if len(search.solver.base_parameters) > _MAX_SHARED_PARAMETERS:
            raise ValueError(
                f"Excluding the terms, there are {len(search.solver.base_parameters):,} "
                "parameters and initial values to fit, and the limit is "
                f"{_MAX_SHARED_PARAMETERS}. Run discover on fewer experiments."
            )
        elite, conditions = search.run_feedback_stages(
            problem_builder.create_initial_candidates(search, seed)
        )
        if search.has_diverged and (
            segmented_problem := problem_builder.create_segmented_problem(problem)
        ):
            full_search, search = search, TermSearch(segmented_problem, library, key, report)
            elite, conditions = search.run_feedback_stages(
                problem_builder.convert_to_segments(elite, full_search, search)
            )
        selection = ModelSelection(search, *search.run_final_stage(elite, conditions))

    return _create_discovery(selection, setup, seed, [*_generate_warnings(selection, problem)])


def _create_discovery(
    selection: ModelSelection, setup: Setup, seed: int, messages: list[str]
) -> Discovery:
    search, criterion = selection.search, selection.stage.criterion
    library = search.library
    is_ode = search.problem.system.is_continuous  # Only then do the fits keep the fitted starts.
    shared_parameter_count = sum(
        is_ode or not entry.name.endswith(SHIFT_SUFFIX) for entry in search.solver.base_parameters
    )
    automatic_options = tuple(name for name in get_automatic_options(setup) if name != "loss")

    def create_candidate(candidate: CandidateModel) -> TermCandidate:
        return TermCandidate(
            problem_builder.format_pruned_equation(search, candidate.subset),
            tuple(map(library.format_label, candidate.subset)),
            shared_parameter_count + len(candidate.subset),
            candidate.loss,
            selection.holdout_losses.get(candidate.subset),
            float(criterion(candidate.loss, 2 * len(candidate.subset))),
            selection.stage.compute_score(candidate),
            selection.compute_score(candidate)
            - selection.compute_score(selection.best_per_size[0]),
            partial(
                _fit_candidate, search, selection.conditions, candidate, automatic_options, seed
            ),
        )

    return Discovery(
        tuple(map(create_candidate, selection.best_per_size)),
        "holdout_loss" if selection.holdout_losses else "bic",
        {
            library.format_label(term): probability
            for term, probability in selection.compute_term_probabilities().items()
        },
        tuple(map(create_candidate, selection.alternatives)),
        messages,
    )


def _fit_candidate(
    search: TermSearch,
    conditions: StageConfig,
    candidate: CandidateModel,
    automatic_options: tuple[str, ...],
    seed: int,
) -> Fit:
    context = FitContext.from_problem(
        problem_builder.create_candidate_problem(search, conditions, candidate),
        Local(),
        1,
        seed,
        automatic_options,
    )
    return solve_problem(
        context._replace(run_state=replace(context.run_state, calibration=Cost())), False
    )


def _generate_warnings(selection: ModelSelection, full_problem: FitProblem) -> Iterator[str]:
    search = selection.search
    divergence_message = (
        "No equation could follow the data in one free run, as with chaos or disturbances."
    )
    if search.problem is not full_problem:
        segments = search.dataset.time_series
        yield (
            f"{divergence_message} So {sum(map(len, segments)):,} rows were cut into "
            f"{len(segments)} pieces, which are the fits' experiments. Trust a simulation only "
            "over a short time."
        )
    if search.has_diverged:
        yield (
            f"{divergence_message} So the measurements were fed back, and the fits predict one "
            "step ahead. Noise in the measurements may then bias the terms."
        )
    if search.library.count_terms(selection.best_per_size[0].subset).max() >= MAX_TERMS_PER_SUM:
        yield (
            f"A sum has reached the limit of {MAX_TERMS_PER_SUM} terms, so the data may need more. "
            "Write the certain ones beside terms(...), or look for a better kind of term."
        )
