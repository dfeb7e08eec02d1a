"""Dividing a collection into chunks, and fitting them on the cores and devices."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from gajax import backend, runner
from gajax.backend.accelerated import EMULATOR
from gajax.backend.placement import get_core_count, get_host_devices
from gajax.data.collection import Collection, iterate_chunks
from gajax.inference.batched.solutions import BatchSolutions, Status
from gajax.multistart.batch_plan import count_threads
from gajax.objective import FitProblem, Setup
from gajax.objective.chunk import Chunk
from gajax.pipeline.batch_solve import BatchSolver
from gajax.runner.progress import open_progress_bar

# A larger chunk has fuller blocks in its last iterations. A smaller one takes less memory, and
# loses less work on Ctrl-C.
_MAX_DATASETS, _MAX_SAMPLES, _MIN_DATASETS = 8192, 2**19, 32
# Data sets up to this long form one class. Each further class spans a factor of 4 in length.
_FIRST_CLASS_ROWS = 64
_MAX_PARAMETERS = 32
_MAX_DERIVATIVES = 2_000_000  # Of one data set: its samples times the parameters.
_MAX_REJECTED_EXAMPLES = 32  # After this many, the error is attributed to the call.


class Selection(NamedTuple):
    """Data sets of a collection that are padded to one length."""

    indices: Any
    row_count: int


def group_by_length(collection: Collection, indices: Any) -> Iterator[Selection]:
    """Yield the data sets at `indices` by length class, sorted by length."""
    lengths = collection.lengths
    if collection.starts is None:
        yield Selection(indices, int(lengths[0]))
        return
    classes = np.ceil(np.log2(np.maximum(lengths, _FIRST_CLASS_ROWS)) / 2)
    for length_class in np.unique(classes[indices]):
        members = indices[classes[indices] == length_class]
        row_count = -(-max(int(lengths[classes == length_class].max()), 1) // 8) * 8
        yield Selection(members[np.argsort(lengths[members], stable=True)], row_count)


def get_max_chunk_size(row_count: int) -> int:
    """Return the maximum number of data sets of `row_count` rows in a chunk on a CPU."""
    return int(np.clip(_MAX_SAMPLES // max(row_count, 1), 8, _MAX_DATASETS))


def find_example_problem(setup: Setup, collection: Collection) -> FitProblem:
    """Return the problem of one valid data set, which has the structure of all of them."""
    times = collection.columns.get("t", np.zeros(1))
    has_steady_rows = any(np.isinf(block).any() for block in iterate_chunks(times))
    system, _ = setup.bind_model([*collection.columns, *collection.unused], (), has_steady_rows)
    if system.is_network:
        raise ValueError(
            f"A network has too many weights for fit_each, whose limit is {_MAX_PARAMETERS} "
            "parameters. Call fit per data set."
        )
    if not len(collection) or not collection.lengths.any():
        raise ValueError("data contains no data sets, or no samples in them.")
    errors: list[ValueError] = []
    for indices, row_count in group_by_length(collection, np.arange(len(collection))):
        for start in range(0, len(indices), chunk_size := get_max_chunk_size(row_count) // 8):
            with np.errstate(all="ignore"):
                chunk = Chunk(
                    system, setup, collection, indices[start : start + chunk_size], row_count
                )
            counts = np.where(chunk.is_invalid, 0, chunk.sample_counts)
            if has_steady_rows and system.is_continuous:  # The example must have one too.
                counts *= np.isinf(chunk.table[:, system.get_column_index("t")]).any(axis=0)
            longest_indices = np.argsort(-counts, stable=True)[: min(np.count_nonzero(counts), 4)]
            for index in chunk.indices[longest_indices]:
                try:
                    return _create_example(setup, collection, index)
                except ValueError as error:
                    errors.append(error)
            if len(errors) >= _MAX_REJECTED_EXAMPLES:
                break
    if errors:
        raise errors[0]
    return _create_example(setup, collection, 0)


def _create_example(setup: Setup, collection: Collection, index: int) -> FitProblem:
    problem = FitProblem(setup, [collection.get_table(index)])
    parameter_count = len(problem.space)
    if not 0 < parameter_count <= _MAX_PARAMETERS:
        raise ValueError(
            f"fit_each fits from 1 to {_MAX_PARAMETERS} parameters, and {parameter_count} are "
            "free. Change the bounds, or call fit on each data set."
        )
    sample_count = int(collection.lengths.max()) * len(problem.system.outputs)
    if sample_count * parameter_count > _MAX_DERIVATIVES:
        raise ValueError(
            f"A data set has {sample_count:,} samples, and for {parameter_count} parameters "
            f"fit_each supports up to {_MAX_DERIVATIVES // parameter_count:,}. Call fit on each "
            "data set."
        )
    return problem


def fit_unfinished(
    solutions: BatchSolutions,
    example: FitProblem,
    setup: Setup,
    collection: Collection,
    *,
    key: Any,
    effort: int,
    device: str | None,
    progress: bool | None,
    on_progress: Callable[[], None],
) -> None:
    """Fill in the unfinished `solutions`. After Ctrl-C, it has those of the complete chunks."""
    unfinished_indices = np.flatnonzero(solutions.status == Status.UNFINISHED)
    if not unfinished_indices.size:
        return
    workers = backend.get_worker_devices(backend.get_devices(device))
    if is_accelerated := workers[0].platform != "cpu":  # Part of a chunk's work is on the host.
        workers *= max(get_core_count() // len(workers), 1)
    worker_pool = runner.WorkerPool(workers)
    solver = BatchSolver(example, key, effort, worker_pool.raise_if_cancelled)

    def split_chunks() -> Iterator[Selection]:
        for indices, row_count in group_by_length(collection, unfinished_indices):
            if is_accelerated:
                chunk_count = math.ceil(len(indices) / count_threads(example, row_count))
            else:
                max_size = get_max_chunk_size(row_count)
                chunk_count = math.ceil(len(indices) / max_size / len(workers)) * len(workers)
                chunk_count = min(
                    chunk_count, math.ceil(len(indices) / min(_MIN_DATASETS, max_size))
                )
            yield from (
                Selection(chunk_indices, row_count)
                for chunk_indices in np.array_split(indices, chunk_count)
            )

    def solve_chunk(selection: Selection, worker: Any) -> BatchSolutions:
        host = get_host_devices()[0] if is_accelerated else worker
        accelerator = worker if is_accelerated else EMULATOR if device == "interpreter" else None
        with jax.default_device(host), backend.pin_jax_config(), np.errstate(all="ignore"):
            return solver.solve_chunk(
                Chunk(example.system, setup, collection, *selection), accelerator
            )

    dataset_count = len(collection)
    with open_progress_bar(
        progress, total=dataset_count, initial=dataset_count - len(unfinished_indices), unit=" fits"
    ) as bar:

        def store_chunk(selection: Selection, chunk_solutions: BatchSolutions) -> None:
            solutions.assign_subset(selection.indices, chunk_solutions)
            if bar is not None:
                bar.update(len(selection.indices))
            on_progress()

        worker_pool.map_tasks(solve_chunk, split_chunks(), store_chunk)
