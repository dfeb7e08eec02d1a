"""`FitContext`, the immutable state of a fit, and the functions that search and diagnose it."""

import textwrap
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gajax import runner
from gajax.data import Table, load_experiments
from gajax.methods import Method
from gajax.models.symbolic import SymbolicSystem
from gajax.objective import FitProblem, Problem, Setup, integrator_check
from gajax.records import FitWarning, Run
from gajax.result.fit import Fit, Interrupted
from gajax.runner.schedule import fetch_states
from gajax.runs import create_runs, prepare_search, require_solution, resolve_method
from gajax.search import RunState, Search
from gajax.storage.checkpoint import CheckpointFile
from gajax.storage.fit_spec import FitSpec
from gajax.storage.run_state import SearchCheckpoint, describe_platform, unflatten_run_state
from gajax.storage.schema import ReferencePoint, SavedFit


def read_problem(setup: Setup, data: Any) -> FitProblem:
    """Load `data`, and return the problem of fitting the model in `setup` to it."""
    tables = load_experiments(data, **setup.read_options)
    problem = FitProblem(_add_censored_likelihood(setup, tables), tables)
    problem.setup = replace(problem.setup, row_step=problem.dataset.compute_row_step())
    return problem


def _add_censored_likelihood(setup: Setup, tables: Sequence[Table]) -> Setup:
    """Return `setup` with a normal likelihood for each output, if any output has censored values.

    A cell such as <1 has no residual, but the normal noise that least squares assumes can score it.
    """
    if not isinstance(setup.model, str) or setup.loss is not None or setup.weights is not None:
        return setup
    system, _ = setup.bind_model(tables[0].names, tables[0].constants)
    assert isinstance(system, SymbolicSystem)
    is_censored = (table.censored(y)[1].any() for table in tables for y in system.outputs)
    if system.equation.noises or not any(is_censored):
        return setup
    names = [(y if y.isidentifier() else f"`{y}`", f"`{y}.sigma`") for y in system.outputs]
    lines = [f"{y} ~ normal({y}, {sigma})" for y, sigma in names]
    return replace(setup, model="\n".join([textwrap.dedent(setup.model).strip(), *lines]))


class FitContext(NamedTuple):
    """A problem, a method, and the current state of their runs."""

    problem: Problem
    method: Method
    run_state: SearchCheckpoint

    @classmethod
    def from_problem(
        cls,
        problem: Problem,
        method: Method | None,
        seeds: int | range,
        seed: int,
        automatic_options: tuple[str, ...] = (),
    ) -> FitContext:
        """Return a context with unstarted runs. `automatic_options` names the options gajax may
        set.
        """
        method, run_indices = resolve_method(method), tuple(runner.resolve_run_indices(seeds))
        runner.create_run_keys(seed, ())
        return cls(
            problem,
            method,
            SearchCheckpoint(
                FitSpec.from_problem(problem, method, seed, automatic_options), run_indices
            ),
        )

    def set_device(self, device: str | None) -> FitContext:
        """Set the problem's device kind in place, and return this context."""
        self.problem.device = device
        return self

    def restart_runs(self, problem: Problem) -> FitContext:
        """Return a context that restarts the same runs on `problem`, whose options may differ."""
        previous_spec = self.run_state.job
        spec = FitSpec.from_problem(
            problem, self.method, previous_spec.seed, previous_spec.automatic
        )
        return FitContext(
            problem, self.method, replace(self.run_state, job=spec, states=(), platforms=())
        )

    def restore_states(self, search: Search) -> list[RunState]:
        """Return each run's saved state in the form that `search` needs, or its initial state."""
        initial_states = runner.create_initial_states(
            search, self.run_state.job.seed, self.run_state.numbers
        )
        if not self.run_state.states:
            return initial_states
        return list(
            map(
                search.restore_state,
                map(unflatten_run_state, self.run_state.states, initial_states, strict=True),
            )
        )


def advance_runs(
    context: FitContext,
    progress: bool | None,
    checkpoint: CheckpointFile | None = None,
    until: Sequence[int] | None = None,
) -> tuple[FitContext, tuple[Run, ...]]:
    """Advance each run until it stops, or to its step in `until`. Return the context and runs."""
    problem, method, run_state = context
    start_time = time.perf_counter()
    prepared_search = prepare_search(problem, method)
    if isinstance(problem, FitProblem) and problem.integrator:
        integrator_check.prepare_integrator_check(problem)
    Fit.precompile_checks(problem)
    placement = runner.select_placement(prepared_search, len(run_state.numbers))
    states, platform = context.restore_states(prepared_search), describe_platform(placement)
    step_count = max(state.steps for state in states)
    if step_count > (prepared_search.budget.steps or np.inf):
        raise ValueError(
            f"The saved run, at step {step_count}, already exceeds the limit of {method}. "
            "Increase the limit."
        )

    def update_run_state(states: Sequence[RunState], elapsed_seconds: float) -> SearchCheckpoint:
        return run_state.record_progress(
            states, elapsed_seconds, time.perf_counter() - start_time, platform
        )

    def write_checkpoint(states: Sequence[RunState], elapsed_seconds: float) -> None:
        if checkpoint:
            states = fetch_states(states)
            reference_point = (
                _create_reference_point(problem, states) if run_state.job.code_options else None
            )
            checkpoint.write_content(
                SavedFit(update_run_state(states, elapsed_seconds), reference_point)
            )

    if checkpoint and not run_state.states:
        checkpoint.write_content(SavedFit(run_state))
    on_progress = (
        runner.throttle_calls(write_checkpoint, checkpoint.seconds) if checkpoint else None
    )
    outcome = runner.run_search(
        prepared_search,
        states,
        progress,
        placement=placement,
        elapsed_seconds=run_state.spent,
        until=until,
        on_progress=on_progress,
    )
    write_checkpoint(outcome.states, outcome.search_seconds)
    runs = create_runs(problem, run_state.numbers, outcome, prepared_search.is_exact)
    context = context._replace(run_state=update_run_state(outcome.states, outcome.search_seconds))
    if outcome.interrupted:
        raise create_interrupt(context, runs)
    return context, runs


def diagnose_runs(context: FitContext, runs: tuple[Run, ...], is_interrupted: bool = False) -> Fit:
    """Return the `Fit` of `runs`, with its diagnostics. Raise ValueError if every run failed."""
    require_solution(context.problem, runs)
    problem = context.problem
    result = Fit.from_runs(problem, context.method, context.run_state, runs, is_interrupted)
    if is_interrupted and isinstance(problem, FitProblem) and problem.integrator:
        values = problem.space.to_values(result.params)
        result.warnings.extend(integrator_check.check_interrupted_fit(problem, values))
    return result


def create_interrupt(context: FitContext, runs: tuple[Run, ...]) -> KeyboardInterrupt:
    """Return the exception for Ctrl-C: `Interrupted` with the best result, if a run has one."""
    if all(run.failed for run in runs):
        return KeyboardInterrupt()
    return Interrupted(diagnose_runs(context, runs, is_interrupted=True))


def emit_warnings(result: Fit) -> Fit:
    """Emit the warnings of `result`, attributed to the user's call, and return `result`."""
    for message in result.warnings:
        warnings.warn(message, FitWarning, stacklevel=3)
    return result


def _create_reference_point(problem: Problem, states: Sequence[RunState]) -> ReferencePoint | None:
    best_state = min(states, key=lambda state: state.loss)
    if not np.isfinite(best_state.loss):
        return None
    return ReferencePoint(
        problem.space.to_params(best_state.values),
        float(problem.score_candidates(best_state.values[None])[0]),
    )
