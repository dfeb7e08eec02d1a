"""`fit_on_hosts`: one fit distributed over the processes of a cluster."""

import tempfile
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from gajax import backend, runner, storage
from gajax.api.fit import fit
from gajax.api.merge import merge
from gajax.records import FitWarning
from gajax.result.fit import Fit, Interrupted
from gajax.runner.workers import use_interrupt_event

_RESULT, _INPUT_ERROR, _RUNTIME_ERROR = b"R", b"M", b"F"
_POLL_SECONDS = 0.5


def fit_on_hosts(
    model: Any,
    data: Any,
    *,
    seeds: int | range = 8,
    out: storage.AnyPath | None = None,
    **options: Any,
) -> Fit:
    """Run `fit` with the seeds divided among the processes. Each returns the same merged result.

    Call `jax.distributed.initialize` first, and then this in every process with the same
    arguments. gajax opens no port itself. The first process writes the result to `out`. A
    `checkpoint` gets each process's index as a suffix. An error or Ctrl-C in one process
    stops all of them, and each raises it.
    """
    backend.get_devices()  # Raises a descriptive error if JAX cannot start.
    run_indices, process_index, process_count = (
        runner.resolve_run_indices(seeds),
        jax.process_index(),
        jax.process_count(),
    )
    local_seeds = run_indices[
        process_index * len(run_indices) // process_count : (process_index + 1)
        * len(run_indices)
        // process_count
    ]
    if options.get("checkpoint") is not None:
        options["checkpoint"] = f"{options['checkpoint']}.{process_index}"
    with tempfile.TemporaryDirectory() as directory:
        result_path, failure = Path(directory) / "own", None
        with _share_failure_event() as has_failed:
            try:
                if out is not None and process_index == 0:
                    storage.check_writable(out, kind="result")
                if local_seeds:
                    _fit_and_save(
                        result_path, has_failed, model, data, seeds=local_seeds, **options
                    )
            # Broadcast it, or the other processes would block forever.
            except BaseException as error:
                failure = error
                has_failed.set()
        result_paths = _gather_results(result_path, failure)
        code = {name: options.get(name) for name in ("loss", "integrator")} | {"model": model}
        code = {name: value for name, value in code.items() if not isinstance(value, str | None)}
        result = merge(result_paths, method=options.get("method"), **code)
    if out is not None and process_index == 0:
        result.save(out)
    if has_failed.is_set():
        raise Interrupted(result)
    return result


def _fit_and_save(path: Path, stop_event: threading.Event, *arguments: Any, **options: Any) -> None:
    """Run `fit` for this process's seeds, and save the result to `path` even if interrupted."""
    # `merge` emits the warnings for the combined result.
    with (
        warnings.catch_warnings(action="ignore", category=FitWarning),
        use_interrupt_event(stop_event),
    ):
        try:
            fit(*arguments, **options).save(path)
        except Interrupted as interrupt:
            interrupt.result.save(path)
            raise


@contextmanager
def _share_failure_event() -> Iterator[threading.Event]:
    """Yield an event that propagates to all processes once set. The block's exit is a barrier."""
    has_failed, is_done = threading.Event(), threading.Event()

    def poll_processes() -> None:
        while True:
            # Once done, it blocks in the collective call instead.
            is_done.wait(_POLL_SECONDS)
            try:
                flags = _gather_arrays(np.array([is_done.is_set(), has_failed.is_set()]))
            except BaseException:  # A process has died.
                has_failed.set()
                raise
            if flags[:, 1].any():
                has_failed.set()
            if flags[:, 0].all():
                return

    with ThreadPoolExecutor(1, "gajax-hosts") as executor:
        poll_future = executor.submit(poll_processes)
        try:
            yield has_failed
        finally:
            is_done.set()
        try:
            poll_future.result()
        except KeyboardInterrupt:  # This process was only waiting for the others.
            has_failed.set()
            poll_future.result()


def _gather_results(result_path: Path, failure: BaseException | None) -> list[Path]:
    """Copy each process's result next to `result_path`, and return the paths.

    If any process had a `failure`, every process raises it.
    """
    message = _RESULT + result_path.read_bytes() if result_path.exists() else b""
    if isinstance(failure, Exception):
        error_text = str(failure) if isinstance(failure, ValueError) else repr(failure)
        kind = _INPUT_ERROR if isinstance(failure, ValueError) else _RUNTIME_ERROR
        message = kind + f"In process {jax.process_index()}: {error_text}".encode()
    lengths = _gather_arrays(np.int32(len(message)))
    rows = _gather_arrays(np.frombuffer(message.ljust(max(int(lengths.max()), 1)), np.uint8))
    result_paths = []
    for process_index, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        kind, content = row[:1].tobytes(), row[1:length].tobytes()
        if kind in (_INPUT_ERROR, _RUNTIME_ERROR):
            raise (ValueError if kind == _INPUT_ERROR else RuntimeError)(
                content.decode()
            ) from failure
        if kind == _RESULT:
            result_paths.append(result_path.with_name(f"process {process_index}"))
            result_paths[-1].write_bytes(content)
    if not result_paths:  # Ctrl-C came before any process had a result.
        raise KeyboardInterrupt
    return result_paths


def _gather_arrays(array: Any) -> Any:
    """Return the `array` of every process, stacked by process index."""
    with jax.disable_jit(False), jax.transfer_guard("allow"):
        return multihost_utils.process_allgather(array)
