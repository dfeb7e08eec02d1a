"""`Fit`, the result of `fit` and `minimize`."""

import io
import pickle
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from typing import Any, Literal

import numpy as np
lazy import pandas as pd
lazy from matplotlib import pyplot
lazy from matplotlib.figure import Figure

from gajax.equations.expression import Line
from gajax.inference import diagnosis
from gajax.inference.bootstrap import Bootstrap, run_bootstrap
from gajax.inference.derived import derive_quantities, select_reported_lines
from gajax.inference.diagnosis import Diagnosis
from gajax.inference.fit_summary import (
    Alternative,
    Derived,
    Diagnostics,
    FitSummary,
    Intervals,
    Uncertainty,
)
from gajax.inference.profile import Profile, compute_profile
from gajax.inference.scores import check_overdispersion
from gajax.methods import Method
from gajax.models.symbolic import SymbolicSystem
from gajax.objective import FitProblem, Problem
from gajax.objective.symmetries import Symmetries
from gajax.records import Cost, Description, Floats, Integers, Run
from gajax.report import html_report, plots, tables
from gajax.report.summary import format_summary
from gajax.result import export, frequency
from gajax.result.curves import add_model_curves
from gajax.result.linearize import linearize_model, warn_of_dead_times
from gajax.result.simulate import simulate_model
from gajax.storage import archive, open_atomic
from gajax.storage.fit_spec import AbsentMethod, PlaceholderProblem
from gajax.storage.run_state import SearchCheckpoint
from gajax.storage.schema import ReferencePoint, SavedFit
from gajax.validation import check_count
lazy from gajax.result.state_space import LinearModel

MAX_HISTORY_POINTS = 1000


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The result of `fit` and `minimize`. Print it for a summary.

    Attributes:
        runs: One run for each seed.
        best: The run that gives `params` and `loss`.
        holdout_loss: The loss on the held-out rows, if there are any.
        warnings: Diagnostic warnings, each with a suggested fix.
        description: The role that each name and column was given.
        seconds: The duration of the calibration fits and the search, including compilation.
        interrupted: Whether Ctrl-C interrupted the search.
        diagnostics: The diagnostic results: a `Diagnosis`, or a loaded `FitSummary`.
        trail: The fit specification, run states and platform, for resuming and replaying.
    """

    runs: tuple[Run, ...]
    best: Run
    holdout_loss: float | None
    warnings: list[str]
    description: Description
    method: Method
    seed: int
    seconds: float
    interrupted: bool
    problem: Problem = field(repr=False)
    diagnostics: Diagnostics = field(repr=False)
    trail: SearchCheckpoint = field(repr=False)

    @staticmethod
    def precompile_checks(problem: Problem) -> None:
        """Start compiling the programs that `from_runs` needs, while the search runs."""
        if problem.description.held_out:
            problem.prepare_scoring()
        diagnosis.precompile_diagnostics(problem)

    @classmethod
    def from_runs(
        cls,
        problem: Problem,
        method: Method,
        checkpoint: SearchCheckpoint,
        runs: tuple[Run, ...],
        is_interrupted: bool,
    ) -> Fit:
        """Select the best of `runs`, and run the diagnostics on it."""
        best_run = Symmetries(problem).select_run(runs)
        holdout_losses = problem.compute_holdout_losses(
            problem.space.to_values(best_run.params)[None]
        )
        holdout_loss = None if holdout_losses is None else float(holdout_losses[0])
        diagnostics = Diagnosis(
            problem, runs, best_run, holdout_loss, method.is_on_grid, is_interrupted
        )
        messages = [*problem.warnings, *diagnostics.warnings]
        if (
            diagnostics.linearization is not None
            and diagnostics.linearization.problem.likelihood.is_density
        ):
            messages += check_overdispersion(diagnostics.linearization)
        return cls(
            runs=runs,
            best=best_run,
            holdout_loss=holdout_loss,
            warnings=messages,
            description=problem.description,
            method=method,
            seed=checkpoint.job.seed,
            seconds=checkpoint.seconds,
            interrupted=is_interrupted,
            problem=problem,
            diagnostics=diagnostics,
            trail=checkpoint,
        )

    @classmethod
    def from_summary(
        cls, fit_summary: FitSummary, problem: Problem, method: Method, checkpoint: SearchCheckpoint
    ) -> Fit:
        """Return the result for a `fit_summary` that was loaded from a file."""
        return cls(
            runs=fit_summary.runs,
            best=next(run for run in fit_summary.runs if run.index == fit_summary.best.index),
            holdout_loss=fit_summary.holdout_loss,
            warnings=fit_summary.warnings,
            description=fit_summary.description,
            method=AbsentMethod(fit_summary.method) if isinstance(method, AbsentMethod) else method,
            seed=fit_summary.seed,
            seconds=fit_summary.seconds,
            interrupted=fit_summary.interrupted,
            problem=problem,
            diagnostics=fit_summary,
            trail=checkpoint,
        )

    @property
    def calibration(self) -> Cost:
        """The seconds and evaluations used by calibration fits."""
        return self.trail.calibration or Cost()

    @property
    def evaluations(self) -> int:
        """The total evaluation count of all runs and calibration fits."""
        return self.calibration.evaluations + sum(run.evaluations for run in self.runs)

    @property
    def platform(self) -> dict[str, str]:
        """The versions, the `device` and the compiled `path` with which the search ended."""
        return dict(self.trail.platforms[-1]) if self.trail.platforms else {}

    @property
    def params(self) -> dict[str, float]:
        """Each parameter's value, from the best seed."""
        return dict(self.best.params)

    @property
    def loss(self) -> float:
        """The mean loss over the scored samples and outputs, in the data's units."""
        return self.best.loss

    @property
    def stderr(self) -> dict[str, float]:
        """Each parameter's standard error.

        It is inf for an unidentifiable parameter, 0 for one that its bounds fix, and NaN where none
        was estimated (`uncertainty().basis` says why).
        """
        return self.diagnostics.uncertainty.stderr

    def intervals(self, level: float = 0.95) -> Intervals:
        """Return each parameter's confidence interval at `level`, as (lower, upper).

        It follows the profile likelihood where the model is not linear over the interval.
        """
        return self.diagnostics.uncertainty.intervals(level)

    @property
    def correlation(self) -> pd.DataFrame:
        """The correlations between the parameters' estimates."""
        return self.diagnostics.uncertainty.correlation

    @property
    def covariance(self) -> pd.DataFrame:
        """The covariance of the parameters' estimates."""
        return self.diagnostics.uncertainty.covariance

    def derive(self, expression: str, level: float = 0.95, *, experiment: object = None) -> Derived:
        """Return the `value`, `stderr` and `interval` of an expression such as "log(2)/r".

        It may use the equation's derived parameters. `experiment` selects the values of
        per-experiment parameters.
        """
        return self._derive_quantities([expression], level, experiment)[0]

    def _derive_quantities(
        self, texts: list[str], level: float = 0.95, experiment: object = None
    ) -> list[Derived]:
        def get_linearization() -> Any:
            return self._diagnosis.linearization if isinstance(self.problem, FitProblem) else None

        return derive_quantities(
            texts,
            self._constant_lines,
            self.diagnostics.uncertainty,
            level,
            experiment,
            get_linearization,
        )

    @property
    def _constant_lines(self) -> tuple[Line, ...]:
        system = self.problem.system if isinstance(self.problem, FitProblem) else None
        return system.equation.constants if isinstance(system, SymbolicSystem) else ()

    @property
    def log_likelihood(self) -> float:
        """The log-likelihood of the training samples, including constants and excluding priors.

        A loss implies the distribution for which it is the maximum-likelihood estimator: the normal
        for least squares. It is NaN for a custom loss.
        """
        scores = self.diagnostics.scores
        if scores and np.isnan(scores[0].log_likelihood) and isinstance(self.problem, FitProblem):
            scores = self._diagnosis.scores  # An older file has none.
        return scores[0].log_likelihood if scores else np.nan

    @property
    def chi_squared(self) -> float:
        """Pearson's χ², where the errors are known; else NaN."""
        return self.diagnostics.scores[0].chi_squared if self.diagnostics.scores else np.nan

    def uncertainty(self, kind: Literal["robust", "classical"] = "robust") -> Uncertainty:
        """Return standard errors, intervals and correlations, and how they were estimated.

        `kind="robust"` gives `stderr`. "classical" assumes white noise of constant variance and
        exact initial values, as NIST and SciPy do.
        """
        if kind not in ("robust", "classical"):
            raise ValueError(f"kind must be 'robust' or 'classical', not {kind!r}.")
        return (
            self.diagnostics.uncertainty
            if kind == "robust"
            else self._diagnosis.classical_uncertainty
        )

    @property
    def alternatives(self) -> tuple[Alternative, ...]:
        """Other solutions that fit equally well."""
        return self.diagnostics.alternatives

    def profile(self, name: str, level: float = 0.95) -> Profile:
        """Return the profile likelihood of `name`, and its possibly asymmetric interval."""
        return compute_profile(self._diagnosis, name, level)

    def bootstrap(
        self, samples: int = 200, *, block: int | None = None, seed: int = 0
    ) -> Bootstrap:
        """Refit to `samples` resampled data sets. `block` is the block length, in rows."""
        return run_bootstrap(self._diagnosis, samples, block, seed)

    @property
    def scores(self) -> pd.DataFrame:
        """RMSE, fit in percent, AIC and BIC, by output and by "training" or "held out"."""
        return tables.create_score_table(self.diagnostics)

    @cached_property
    def _diagnosis(self) -> Diagnosis:
        if isinstance(self.diagnostics, Diagnosis):
            return self.diagnostics
        is_on_grid = self.method.is_on_grid
        return Diagnosis(self.problem, self.runs, self.best, None, is_on_grid, self.interrupted)

    @cached_property
    def findings(self) -> FitSummary:
        """The values that the summary, the plots and the report display."""
        if isinstance(self.diagnostics, FitSummary):
            return replace(self.diagnostics, best=self.best, warnings=self.warnings)
        uncertainty = self.diagnostics.uncertainty
        names = select_reported_lines(
            self._constant_lines, uncertainty.names, uncertainty.errors != 0
        )
        return FitSummary(
            runs=self.runs,
            best=self.best,
            holdout_loss=self.holdout_loss,
            warnings=self.warnings,
            description=self.description,
            method=str(self.method),
            seed=self.seed,
            seconds=self.seconds,
            interrupted=self.interrupted,
            uncertainty=replace(uncertainty, profiles=dict(uncertainty.profiles)),
            alternatives=self.diagnostics.alternatives,
            remarks=self.diagnostics.remarks,
            scores=self.diagnostics.scores,
            curves=self.diagnostics.curves,
            calibration=self.calibration,
            placement=self.trail.placement,
            derived=tuple(self._derive_quantities(names)) if names else (),
            loss_size=self.problem.tolerances.get_magnitude(self.loss),
            noise=self._explain_noise_model(),
        )

    def _explain_noise_model(self) -> str:
        spec = self.trail.job
        if spec.options.get("noise_order"):
            cause = "it is correlated in time and fed back through an input"
        elif "loss" in spec.automatic and spec.options["loss"] == "relative":
            cause = "it grows in proportion to the output"
        else:
            return ""
        return f"{cause}, so least squares is unsuitable; loss='mse' forces it"

    @cached_property
    def _plot_summary(self) -> FitSummary:
        """`findings` with smooth curves and confidence bands, if the model is available."""
        fit_summary = self.findings
        if not isinstance(self.problem, FitProblem):
            return fit_summary
        return replace(
            fit_summary, curves=add_model_curves(fit_summary.curves, self._diagnosis, self.params)
        )

    @cached_property
    def history_steps(self) -> Integers:
        """The generation or iteration of each column of `history`."""
        max_steps = max(run.steps for run in self.runs)
        return (
            np.linspace(1, max_steps, min(max_steps, MAX_HISTORY_POINTS)).round().astype(np.int64)
        )

    @cached_property
    def history(self) -> Floats:
        """float[seeds, points]: the best loss so far. A seed that stopped keeps its last."""
        return np.array([run.history.get_losses_at(self.history_steps) for run in self.runs])

    def simulate(self, data: Any, **options: Any) -> pd.DataFrame:
        """Run the fitted model on `data`. Return a column for each output and a row for each row.

        Args:
            warmup: Refit the initial values, and only those, on this many first rows.
            interval: "confidence" or "prediction" adds columns such as y_lower and y_upper.
            level: The probability (0.95) that they contain the model or a new measurement.
            hidden: Whether to add the hidden quantities.
            **options: `columns`, `by`, `long`, `dt`, `initial`, `prediction`, `between` and
                `start_time` are as in the fit unless given here, and `rows` selects a row range.
                Rows that only initialize the model's lags repeat the data.
        """
        frame = simulate_model(
            self._get_fit_problem(), self.params, lambda: self._diagnosis, data, **options
        )
        return export.add_complex_columns(frame)

    def equation(self, digits: int | None = None, *, experiment: object = None) -> str:
        """Return the equation with the fitted values, at full precision or rounded to `digits`.

        `experiment` selects the values of per-experiment parameters.
        """
        check_count("digits", digits, 1, 17, optional=True)
        return export.format_equation(self._get_fit_problem(), self.params, digits, experiment)

    def function(self, *, experiment: object = None) -> export.ModelFunction:
        """Return the model as a JAX function `f(columns, params=None)`, for `jit`, `grad`, `vmap`.

        `columns` maps the model's names to arrays: each input, and the first rows of an output
        with a measured start. `params` replaces fitted values. `f` returns a dict of outputs.
        """
        return export.create_model_function(self._get_fit_problem(), self.params, experiment)

    def linearize(
        self,
        at: dict[str, float] | None = None,
        *,
        pade: int | None = None,
        experiment: object = None,
    ) -> LinearModel:
        """Return the linearized model: a `scipy.signal.StateSpace` with `poles` and `zeros`.

        The operating point is the data's mean, except for the inputs, outputs and states in `at`.
        A dead time is omitted, with a warning, unless `pade` gives an order to approximate it.
        """
        model = linearize_model(self._get_fit_problem(), self.params, at, pade, experiment)
        warn_of_dead_times(model)
        return model

    def bode(self, figure: Figure | None = None) -> Figure:
        """Draw magnitude and phase: of a complex equation and its data, or of `linearize()`."""
        return frequency.plot_response("bode", self._get_fit_problem(), self.params, figure)

    def nyquist(self, figure: Figure | None = None) -> Figure:
        """Draw the frequency response of `bode` in the complex plane."""
        return frequency.plot_response("nyquist", self._get_fit_problem(), self.params, figure)

    def _get_fit_problem(self) -> FitProblem:
        if isinstance(self.problem, PlaceholderProblem):
            raise ValueError(self.problem.message)
        if not isinstance(self.problem, FitProblem):
            raise ValueError("This result comes from minimize, so it has no model to simulate.")
        return self.problem

    def table(self, level: float = 0.95) -> pd.DataFrame:
        """Return a row for each parameter: value, stderr, interval at `level`, and remark."""
        return tables.create_parameter_table(self.diagnostics, level)

    def to_csv(self, path: str | PathLike[str]) -> None:
        """Write `table()` to `path`, escaping names that a spreadsheet would run as formulas."""
        tables.write_csv(self.table(), path)

    def plot(self, figure: Figure | None = None, *, search: bool = False) -> Figure:
        """Draw the data, the model with its band, and the residuals.

        `search` adds the convergence, and the parameters over the seeds.
        """
        if figure is None:
            figure = pyplot.figure()
        return plots.draw_fit(self._plot_summary, figure, search)

    def report(self, path: str | PathLike[str] | None = None) -> str:
        """Return a self-contained HTML report, and write it to `path` if given."""
        html = html_report.render_page(self._plot_summary)
        if path is not None:
            with open_atomic(path) as stream:
                stream.write(html.encode())
        return html

    def save(self, path: str | PathLike[str]) -> None:
        """Write all of the result to one file, for `gajax.load`, `resume`, `replay` and `merge`.

        The file holds the numbers of the columns that the fit used, and no code.
        """
        archive.write_archive(path, self.saved)

    @property
    def saved(self) -> SavedFit:
        """The structure that `save` writes to a file."""
        return SavedFit(self.trail, ReferencePoint(self.params, self.loss), self.findings)

    @property
    def code(self) -> dict[str, Any]:
        """The available options that are Python code, which `save` omits."""
        if isinstance(self.problem, PlaceholderProblem):
            return {}
        return {name: self.problem.options[name] for name in self.trail.job.code_options}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the saved file and any picklable code. Other code is absent, as after `load`."""
        archive.write_stream(stream := io.BytesIO(), self.saved)
        code = {}
        for name, value in (self.code | {"method": self.method}).items():
            with suppress(pickle.PicklingError, AttributeError, TypeError):
                code[name] = pickle.dumps(value)
        return _unpickled, (stream.getvalue(), code)

    def __deepcopy__(self, memo: Any) -> Fit:
        return replace(self, warnings=list(self.warnings))  # The other fields are immutable.

    def _repr_html_(self) -> str:
        return html_report.render_notebook_view(self.findings)

    def __repr__(self) -> str:
        return format_summary(self.findings)


def _unpickled(content: bytes, code: dict[str, bytes]) -> Fit:
    saved_fit = archive.read_stream(io.BytesIO(content), "the pickle")
    assert isinstance(saved_fit, SavedFit)
    assert saved_fit.findings is not None
    spec, code_options = (
        saved_fit.trail.job,
        {name: pickle.loads(payload) for name, payload in code.items()},
    )
    method = code_options.pop("method", None) or spec.create_method()
    return Fit.from_summary(
        saved_fit.findings, spec.create_problem(code_options), method, saved_fit.trail
    )


class Interrupted(KeyboardInterrupt):
    """Raised on Ctrl-C during a search, so a loop of fits ends too. `result` is the best so far."""

    def __init__(self, result: Fit) -> None:
        super().__init__(f"the best so far is in this exception's .result:\n\n{result}")
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        return Interrupted, (self.result,)
