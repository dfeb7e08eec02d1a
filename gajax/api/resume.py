"""`resume`: continue a search that was interrupted, or that is given a higher limit."""

import warnings
from collections.abc import Sequence
from typing import Any

from gajax import runner
from gajax.api.load import RestoredFit, Source, reject_changes, restore_fit, restore_saved_fit
from gajax.methods import Method
from gajax.objective import FitProblem
from gajax.pipeline.context import FitContext, emit_warnings
from gajax.pipeline.solve import solve_problem
from gajax.result.fit import Fit
from gajax.runs import prepare_search
from gajax.storage import archive
from gajax.storage.atomic import AnyPath
from gajax.storage.checkpoint import CHECKPOINT_SECONDS, CheckpointFile, lock_checkpoint
from gajax.storage.fit_spec import describe_differences
from gajax.storage.run_state import describe_platform, describe_platform_changes
from gajax.storage.schema import SavedFit


def resume(
    source: Source,
    *,
    data: Any = None,
    method: Method | None = None,
    device: str | None = None,
    progress: bool | None = None,
    checkpoint: AnyPath | None = None,
    checkpoint_every: float = CHECKPOINT_SECONDS,
    **code: Any,
) -> Fit:
    """Continue a saved run, to the same result as an uninterrupted one.

    Args:
        source: A checkpoint, a saved result, or a result.
        data: Only checked: the file holds the numbers that the fit uses.
        method: The same method, with more `generations`, `steps` or `seconds` if you like.
            One that holds code, as a `Gradient` does, must be given again.
        device: By default, the kind that the run was on.
        checkpoint: The file to keep up to date. By default `source`, if that is unfinished.
        **code: The `model`, `loss` or `integrator`, if it was Python code. Else it is only checked.
    """
    restored_fit = restore_fit(source, code, data, method)
    summary = restored_fit.saved.findings
    if checkpoint is None and not isinstance(source, Fit) and (not summary or summary.interrupted):
        checkpoint = source
    context = _prepare_resumption(restored_fit, device)
    with lock_checkpoint(checkpoint, checkpoint_every) as checkpoint_file:
        return emit_warnings(solve_problem(context, progress, checkpoint_file))


def restore_checkpoint(checkpoint: CheckpointFile | None, context: FitContext) -> FitContext:
    """Return `context` with the progress in `checkpoint`. Raise if that is from a different fit."""
    if checkpoint is None or not checkpoint.path.exists():
        return context
    name, saved_fit = repr(str(checkpoint.path)), archive.read_archive(checkpoint.path, SavedFit)
    problem, saved_spec, new_spec = context.problem, saved_fit.trail.job, context.run_state.job
    saved_seeds = {"seed": saved_spec.seed, "seeds": _to_range(saved_fit.trail.numbers)}
    new_seeds = {"seed": new_spec.seed, "seeds": _to_range(context.run_state.numbers)}
    requested_options = new_spec.options | dict.fromkeys(new_spec.automatic)
    reject_changes(
        name,
        [
            *saved_spec.describe_option_changes(requested_options),
            *describe_differences(saved_seeds, new_seeds),
        ],
    )
    code = {option: problem.options[option] for option in new_spec.code_options}
    tables = problem.dataset.tables if isinstance(problem, FitProblem) else None
    return _prepare_resumption(
        restore_saved_fit(name, saved_fit, code, tables, context.method), problem.device
    )


def _to_range(run_indices: Sequence[int]) -> Sequence[int]:
    index_range = range(run_indices[0], run_indices[0] + len(run_indices))
    return index_range if list(index_range) == list(run_indices) else run_indices


def _prepare_resumption(restored_fit: RestoredFit, device: str | None) -> FitContext:
    reject_changes(restored_fit.name, restored_fit.list_changes(includes_limits=False))
    context = restored_fit.context.set_device(device or restored_fit.context.problem.device)
    for platform in restored_fit.saved.trail.platforms[-1:]:
        search = prepare_search(context.problem, context.method)
        current_platform = describe_platform(
            runner.select_placement(search, len(context.run_state.numbers))
        )
        if platform_changes := list(describe_platform_changes(platform, current_platform)):
            warnings.warn(
                f"The run resumes on another platform ({'; '.join(platform_changes)}), so its "
                "last bits may differ from those of an uninterrupted run.",
                RuntimeWarning,
                stacklevel=3,
            )
    return context
