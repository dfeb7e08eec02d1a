"""`fit_each`: read the data sets, restore any checkpoint, and fit the unfinished ones."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from gajax import backend, runner
from gajax.api.load import reject_changes
from gajax.data.collection import Collection
from gajax.inference.batched.solutions import BatchSolutions
from gajax.models.ode.integrators import Integrator
from gajax.objective import FitProblem, Setup
from gajax.objective.options import AnyModel
from gajax.parameters import Bounds
from gajax.pipeline.batch_chunks import find_example_problem, fit_unfinished
from gajax.pipeline.batch_input import read_collection
from gajax.records import FitWarning
from gajax.result.batch_result import Fits
from gajax.result.fit import Interrupted
from gajax.storage import archive
from gajax.storage.atomic import AnyPath, is_nonempty_file
from gajax.storage.batch_schema import BatchHeader, SavedBatch
from gajax.storage.checkpoint import CHECKPOINT_SECONDS, CheckpointFile, lock_checkpoint
from gajax.storage.codec import CodePlaceholder, copy_as_stored
from gajax.storage.fit_spec import SETTING, describe_differences
from gajax.validation import check_count


def fit_each(
    model: AnyModel,
    data: Any,
    *,
    by: str | None = None,
    long: tuple[str, str] | None = None,
    wide: Mapping[str, Any] | None = None,
    along: str | Sequence[str] | None = None,
    bounds: Bounds = None,
    guess: Mapping[str, float] | None = None,
    columns: Mapping[str, str | int] | Sequence[Mapping[str, str | int]] | None = None,
    outputs: Sequence[str] | None = None,
    rows: slice | None = None,
    dt: float | None = None,
    initial: Literal["measured", "rest", "fitted"] = "measured",
    prediction: Literal["free_run", "one_step", "filtered"] = "free_run",
    between: Literal["hold", "linear"] = "hold",
    steps: int | None = None,
    stiff: bool | None = None,
    integrator: Integrator | None = None,
    start_time: float | Literal["first_row"] | None = None,
    loss: str | Callable[[Any, Any], Any] | None = None,
    loss_scale: float | Mapping[str, float] | None = None,
    weights: Any = None,
    holdout: float | None = None,
    effort: int = 1,
    seed: int = 0,
    device: str | None = None,
    progress: bool | None = None,
    checkpoint: AnyPath | None = None,
    checkpoint_every: float = CHECKPOINT_SECONDS,
) -> Fits:
    """Fit one model to many data sets, each with separate parameters and with no initial guess.

    A data set that cannot be fitted gets a status, and has no effect on the others. The options
    that are not listed here are those of `fit`.

    Args:
        data: A dict of arrays whose last axis runs over the samples, and whose leading axes
            broadcast over the data sets; a list of files, tables or dicts; a table with `by` or
            `wide`; or an xarray DataArray or Dataset.
        by: A column that names each row's data set.
        wide: For a table with one data set per row, the columns that hold each quantity's samples,
            as "FIRST:LAST" or a list. An input that all data sets share is given as its numbers,
            or as "header" if those columns' names are its numbers.
        along: The dimensions of an xarray object that run over the samples. By default, those
            whose coordinates the model names, or else the last.
        effort: A multiplier on the default length of the search for a better optimum.
        checkpoint: A file that is updated with the finished data sets, and ends as the saved
            result. If it exists, only the other data sets are fitted.

    Raises:
        ValueError: For an invalid argument, or an error that all data sets share.
        Interrupted: On Ctrl-C. Its `result` holds the data sets that were finished.
    """
    call_time = time.perf_counter()
    setup = Setup(
        model=model,
        bounds=bounds,
        guess=guess,
        columns=columns,
        outputs=outputs,
        rows=rows,
        by=by,
        long=long,
        dt=dt,
        initial=initial,
        prediction=prediction,
        between=between,
        steps=steps,
        stiff=stiff,
        integrator=integrator,
        start_time=start_time,
        loss=loss,
        loss_scale=loss_scale,
        weights=weights,
        holdout=holdout,
    )
    if holdout and rows is not None:
        raise ValueError(
            "fit_each accepts holdout or rows, not both. Remove rows, and slice the data instead."
        )
    check_count("effort", effort, 1, 100)
    (key,) = runner.create_run_keys(seed, [0])
    setup, collection = read_collection(setup, data, wide, along)
    example_problem = find_example_problem(setup, collection)
    backend.get_devices(device)  # An invalid name fails before the checkpoint is touched.
    fits = _create_unfinished_fits(setup, example_problem, collection, seed, effort)
    with lock_checkpoint(checkpoint, checkpoint_every) as checkpoint_file:
        fits = _restore_checkpoint(fits, checkpoint_file) if checkpoint_file else fits

        def update_checkpoint(includes_data: bool = False) -> Fits:
            header = replace(fits.header, seconds=fits.seconds + time.perf_counter() - call_time)
            if checkpoint_file:
                stored_collection = collection if includes_data else replace(collection, columns={})
                checkpoint_file.write_content(SavedBatch(header, stored_collection, fits.solutions))
            return replace(fits, header=header)

        try:
            fit_unfinished(
                fits.solutions,
                example_problem,
                setup,
                collection,
                key=key,
                effort=effort,
                device=device,
                progress=progress,
                on_progress=runner.throttle_calls(update_checkpoint, checkpoint_every),
            )
        except KeyboardInterrupt:
            raise Interrupted(update_checkpoint()) from None  # type: ignore[arg-type]
        result = update_checkpoint(includes_data=True)
    for message in result.warnings:
        warnings.warn(message, FitWarning, stacklevel=2)
    return result


def _create_unfinished_fits(
    setup: Setup, example_problem: FitProblem, collection: Collection, seed: int, effort: int
) -> Fits:
    options = {name: copy_as_stored(value, SETTING) for name, value in vars(setup).items()}
    entries = example_problem.space.entries
    header = BatchHeader(
        options=options,
        seed=int(seed),
        effort=int(effort),
        model=example_problem.description.model,
        loss=example_problem.likelihood.title,
        names=tuple(entry.key for entry in entries),
        bounds=np.array([entry.param.limits for entry in entries], np.float64).T,
        warnings=example_problem.warnings,
    )
    solutions = BatchSolutions.create_unfinished(
        len(example_problem.space), len(example_problem.system.outputs), len(collection)
    )
    code = {
        name: vars(setup)[name] for name in options if isinstance(options[name], CodePlaceholder)
    }
    return Fits(header, collection, solutions, code)


def _restore_checkpoint(fits: Fits, checkpoint_file: CheckpointFile) -> Fits:
    """Return `fits` with the checkpoint's solutions. Raise if its options or data differ."""
    new_header = replace(fits.header, sha256=fits.collection.compute_checksum())
    if not is_nonempty_file(checkpoint_file.path):
        return replace(fits, header=new_header)
    saved_header, _, solutions = archive.read_archive(checkpoint_file.path, SavedBatch)
    fits = replace(
        fits, header=replace(new_header, seconds=saved_header.seconds), solutions=solutions
    )
    saved_options, new_options = (
        {**header.options, "seed": header.seed, "effort": header.effort}
        for header in (saved_header, new_header)
    )
    changes = [
        *describe_differences(saved_options, new_options),
        *["the data differ"] * (saved_header.sha256 != new_header.sha256),
    ]
    if fits.code and not changes and (change := fits.find_model_mismatch()):
        changes.append(change)
    reject_changes(repr(str(checkpoint_file.path)), changes)
    return fits
