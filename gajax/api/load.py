"""`load`, and the reconstruction of a `FitContext` from a saved file or a result."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gajax import runner
from gajax.data import Table, load_experiments
from gajax.methods import Method
from gajax.objective import Problem
from gajax.objective.options import READ_OPTIONS
from gajax.pipeline.context import FitContext, diagnose_runs
from gajax.records import Run
from gajax.result.batch_result import Fits
from gajax.result.fit import Fit
from gajax.runner.budgets import INTERRUPTED, OUT_OF_TIME, get_stop_reason
from gajax.runs import create_runs, prepare_search, resolve_method
from gajax.storage import archive
from gajax.storage.atomic import AnyPath
from gajax.storage.batch_schema import SavedBatch
from gajax.storage.fit_spec import AbsentMethod, FitSpec, PlaceholderProblem, validate_code_options
from gajax.storage.schema import ReferencePoint, SavedFit

Source = Fit | AnyPath

_MAX_REPORTED_CHANGES = 6


class RestoredFit(NamedTuple):
    """A saved fit, with the context rebuilt from it and its `name` for error messages."""

    name: str
    saved: SavedFit
    context: FitContext

    def list_changes(self, includes_limits: bool = True) -> list[str]:
        """Return how the resupplied code, data and method differ from the saved ones.

        Without `includes_limits`, the method's step and time limits may differ.
        """
        saved_spec, new_spec, reference_point = (
            self.saved.trail.job,
            self.context.run_state.job,
            self.saved.witness,
        )
        if new_spec is saved_spec:
            return []
        changes = list(
            saved_spec.describe_changes(
                new_spec, None if includes_limits else self.context.method.step_limit
            )
        )
        if new_spec.code_options and reference_point and not changes:
            return list(compare_reference_point(self.context.problem, reference_point))
        return changes

    def require_unchanged(self) -> RestoredFit:
        """Return this fit, or raise ValueError if it differs from the saved one."""
        reject_changes(self.name, self.list_changes())
        return self

    def restore_runs(self) -> tuple[tuple[Run, ...], bool]:
        """Return the runs in their saved state, and whether they were interrupted."""
        if self.saved.findings:
            return self.saved.findings.runs, self.saved.findings.interrupted
        problem, method, run_state = self.context
        states, reasons = list(run_state.states), [state.stop_reason for state in run_state.states]
        default_reason, is_exact = INTERRUPTED, False
        if not isinstance(method, AbsentMethod):
            search = prepare_search(problem, method)
            states, is_exact = self.context.restore_states(search), search.is_exact
            reasons = [get_stop_reason(search, search.budget, state) for state in states]
            if search.budget.seconds and run_state.spent >= search.budget.seconds:
                default_reason = OUT_OF_TIME
        outcome = runner.SearchOutcome(
            states, [reason or default_reason for reason in reasons], False
        )
        return create_runs(
            problem, run_state.numbers, outcome, is_exact
        ), INTERRUPTED in outcome.reasons


def load(path: AnyPath, *, method: Method | None = None, **code: Any) -> Any:
    """Read a saved result, or the best so far from a checkpoint. No code in the file is run.

    It is a `Fit`, or from `fit_each` a `Fits`.

    Args:
        method: The method again, if it held code.
        **code: The `model`, `loss` or `integrator` again, if it was Python code. Without it the
            result still prints, plots and reports, but cannot simulate.
    """
    code, saved_result = validate_code_options(code), archive.read_any_archive(path)
    if isinstance(saved_result, SavedBatch):
        return Fits(*saved_result).attach_code(code)
    restored_fit = restore_saved_fit(
        repr(str(path)), saved_result, code, None, method
    ).require_unchanged()
    if restored_fit.saved.findings is None:
        return diagnose_runs(restored_fit.context, *restored_fit.restore_runs())
    with archive.wrap_read_errors(path):
        result = Fit.from_summary(restored_fit.saved.findings, *restored_fit.context)
        _ = str(result), result.history  # Raise any error here, with the file's name.
    return result


def restore_fit(
    source: Source, code: Mapping[str, Any], data: Any, method: Method | None
) -> RestoredFit:
    """Rebuild the fit in `source`. Any `code`, `data` or `method` replaces the saved one."""
    code = validate_code_options(code)
    if isinstance(source, Fit):
        name, saved_fit, code = "the result", source.saved, source.code | code
        if method is None and not isinstance(source.method, AbsentMethod):
            method = source.method
    elif isinstance(source, Fits):
        raise ValueError(
            "This result comes from fit_each. To resume, call fit_each again with its checkpoint."
        )
    else:
        name, saved_fit = repr(str(source)), archive.read_archive(source, SavedFit)
    if data is not None and not saved_fit.trail.job.experiments:
        raise ValueError("This run comes from minimize. Pass its objective function, and no data.")
    reading_options = {key: saved_fit.trail.job.options.get(key) for key in READ_OPTIONS}
    tables = None if data is None else load_experiments(data, **reading_options)
    return restore_saved_fit(name, saved_fit, code, tables, method)


def restore_saved_fit(
    name: str,
    saved_fit: SavedFit,
    code: Mapping[str, Any],
    tables: Sequence[Table] | None,
    method: Method | None,
) -> RestoredFit:
    """Rebuild a fit from `saved_fit`, with any replacement code, tables or method."""
    spec = saved_fit.trail.job
    try:
        problem = spec.create_problem(code, tables)
    except ValueError:
        reject_changes(
            name, list(spec.describe_option_changes({**spec.options, **code}))
        )  # A changed option is the more probable cause.
        raise
    resolved_method = spec.create_method() if method is None else resolve_method(method)
    if not isinstance(problem, PlaceholderProblem):
        problem.device = saved_fit.trail.device
        if code or tables or method is not None:
            new_spec = FitSpec.from_problem(problem, resolved_method, spec.seed, spec.automatic)
            spec = (
                replace(new_spec, method=spec.method, settings=spec.settings)
                if method is None
                else new_spec
            )
    return RestoredFit(
        name, saved_fit, FitContext(problem, resolved_method, replace(saved_fit.trail, job=spec))
    )


def reject_changes(name: str, changes: list[str]) -> None:
    """Raise ValueError if there are any `changes` from the run saved in `name`."""
    if changes:
        suffix = "; and more" if changes[_MAX_REPORTED_CHANGES:] else ""
        raise ValueError(
            f"The arguments differ from the run saved in {name}: "
            f"{'; '.join(changes[:_MAX_REPORTED_CHANGES])}{suffix}. Pass the saved arguments, or "
            "start a new run with another file."
        )


def compare_reference_point(problem: Problem, reference_point: ReferencePoint) -> Iterator[str]:
    """Yield a message if `problem` does not reproduce the saved `reference_point`."""
    if [entry.key for entry in problem.space.entries] != list(reference_point.params):
        yield f"the model's parameters were {list(reference_point.params)!s:.200}"
        return
    loss, tolerances = (
        problem.score_candidates(problem.space.to_values(reference_point.params)[None])[0],
        problem.tolerances,
    )
    # A function has no scale, so one whose minimum is zero needs an absolute tolerance.
    tolerance = tolerances.relative_loss_tolerance * tolerances.get_magnitude(
        reference_point.loss
    ) + (tolerances.negligible or 1e-20)
    if not abs(loss - reference_point.loss) <= 2 * tolerance:
        yield (
            f"the model gave a loss of {reference_point.loss:.7g}, and now gives {loss:.7g} at "
            "that point"
        )
