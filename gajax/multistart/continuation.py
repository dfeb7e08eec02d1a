"""Easier versions of a problem, and the schedules that lead from each to the original."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from gajax.objective import FitProblem
from gajax.objective.discontinuities import mask_samples_near_jumps
from gajax.objective.simulation import Samples
from gajax.parameters.axes import AsinhAxes

# A long time series is searched on a window, the horizon, and only solved locally on all its rows.
# Every row informs a dynamic model's parameters, but a curve's may show in a few, as at a peak.
_CURVE_ROWS, _ROWS_PER_PARAMETER = 2048, 256
BATCH_HORIZON = 2**16  # A batch's windows are fractions of each data set, out of this many rows.
_MIN_HORIZON = 256  # Fewer rows would save less than a call costs.
# Divisors of the horizon at which a schedule starts. A sine's basins widen as its window shrinks.
_PERIODIC_DIVISORS, _DYNAMIC_DIVISORS = (8, 16, 4), (8,)
# The ratio of successive windows. A frequency must stay inside its narrowing basin.
_PERIODIC_GROWTH, _DYNAMIC_GROWTH = 1.35, 4
_OBSERVER_GAINS = (1.0, 0.1)  # Feedback of the measured outputs stabilizes a model's simulation.


class Stage(NamedTuple):
    """A version of the problem. `Stage(problem.max_row_count)` is the original."""

    row_count: int  # Of each experiment.
    observer_gain: float = 0.0  # How far outputs move toward the data before they are fed back.
    smoothing: float = 0.0  # A robust loss is quadratic up to this many output standard deviations.
    is_coarse: bool = False  # Whether a stiff ODE is integrated at a loose tolerance.
    surrogate: int | None = None  # Least squares replaces the loss, with this set of weights.
    skips_jumps: bool = False  # Whether the samples beside a jump in the data are not scored.


type Schedule = tuple[Stage, ...]


class Continuation:
    """The stages of one problem. With `is_batch`, they depend on the model but not on the data."""

    def __init__(self, problem: FitProblem, is_batch: bool = False) -> None:
        self.problem = problem
        self.full_stage = Stage(BATCH_HORIZON if is_batch else problem.max_row_count)
        system, experiment_count = problem.system, len(problem.dataset.time_series)
        self.is_periodic = any(
            parameter_scale.nyquist
            for parameter_scale in problem.analysis.parameter_scales.values()
        )
        is_adaptive = bool(problem.integrator and problem.integrator.is_adaptive)
        # The stiff solver takes finite differences along the batch axis, which a batch needs for
        # its data sets.
        self.uses_stiff_solver = is_adaptive and not is_batch
        self.axes = (
            AsinhAxes.from_space(problem.space, problem.analysis.parameter_scales)
            if self.uses_stiff_solver
            else None
        )
        # Each further program of a stiff ODE takes seconds to compile.
        self.projects_linear = problem.likelihood.is_residual and not is_adaptive
        surrogate_uses = {
            likelihood.surrogate_policy for likelihood in problem.objective.likelihoods
        }
        self.surrogate_use = (
            "never"
            if is_adaptive
            else surrogate_uses.pop()
            if len(surrogate_uses) == 1
            else "sometimes"
        )
        self.surrogate_weights = (
            [] if self.surrogate_use == "never" else problem.compute_surrogate_weights()
        )
        if is_batch:
            del self.surrogate_weights[1:]
        self.solves_linear = problem.likelihood.is_least_squares or self.surrogate_use == "always"
        self.smooth_samples = None if is_batch else mask_samples_near_jumps(problem.dataset)
        self.has_observer = system.has_feedback and problem.data.observer_gain is None
        self.min_rows = count_min_rows(len(problem.space) / experiment_count, len(system.outputs))

    def choose_horizon(self) -> int:
        """Return a window in which every column covers a quarter of its full range."""
        problem, system = self.problem, self.problem.system
        rows = _ROWS_PER_PARAMETER * min(len(problem.space), 16)
        rows = (rows if system.is_dynamic else _CURVE_ROWS) // len(problem.dataset.time_series)
        rows = max(rows, _MIN_HORIZON, 8 * self.min_rows)
        if 2 * rows < problem.max_row_count and (system.is_dynamic or self.is_periodic):
            columns = [i for i, x in enumerate(system.inputs) if x != "t" and system.is_dynamic]
            columns += range(len(system.inputs), problem.dataset.time_series[0].shape[1])

            def compute_ranges(row_count: int | None) -> Any:
                window = np.concatenate([x[:row_count, columns] for x in problem.dataset.training])
                return np.nan_to_num(np.fmax.reduce(window) - np.fmin.reduce(window))

            min_ranges = compute_ranges(None) / 4
            while rows < problem.max_row_count and (compute_ranges(rows) < min_ranges).any():
                rows *= 2
        return self.round_horizon(rows)

    def round_horizon(self, row_count: int) -> int:
        """Return `row_count`, or all rows if they are at most twice as many."""
        return (
            row_count if 2 * row_count < self.problem.max_row_count else self.problem.max_row_count
        )

    def create_schedules(self, horizon: int) -> list[Schedule]:
        """Return the schedules that iterations take in turn. Each samples on its first stage."""
        final_stage = Stage(horizon)
        schedules = [[final_stage]]
        if self.has_observer:
            schedules.insert(0, [*(Stage(horizon, gain) for gain in _OBSERVER_GAINS), final_stage])
        divisors: tuple[int, ...] = _DYNAMIC_DIVISORS if self.problem.system.is_dynamic else ()
        divisors = _PERIODIC_DIVISORS if self.is_periodic else divisors
        windows = dict.fromkeys(max(horizon // divisor, self.min_rows) for divisor in divisors)
        schedules += [self._grow_window(rows, horizon) for rows in windows if rows < horizon]

        def modify_stages(stages: list[Stage], **changes: Any) -> list[Stage]:
            return [*(stage._replace(**changes) for stage in stages), final_stage]

        if self.smooth_samples is not None:
            schedules = [*(modify_stages(x, skips_jumps=True) for x in schedules), [final_stage]]
        if self.uses_stiff_solver:
            schedules = [modify_stages(stages, is_coarse=True) for stages in schedules]
        if self.surrogate_weights:
            surrogates = [
                modify_stages(stages, surrogate=index)
                for stages in schedules
                for index in range(len(self.surrogate_weights))
            ]
            return list(map(tuple, surrogates + schedules * (self.surrogate_use != "always")))
        return [
            (
                *(x._replace(smoothing=first_smoothing) for x in stages),
                *(Stage(horizon, 0, x) for x in later_smoothings),
            )
            for stages in schedules
            for first_smoothing, *later_smoothings in self.problem.likelihood.schedules
        ]

    def create_extension(self, horizon: int) -> Schedule:
        """Return the stages from `horizon` to all rows. Windows grow slowly if `is_periodic`."""
        length = self.problem.max_row_count
        if self.is_periodic:
            return tuple(self._grow_window(horizon, length)[1:]) or (self.full_stage,)
        return *(Stage(n * horizon) for n in (8, 64) if 4 * n * horizon < length), self.full_stage

    def _grow_window(self, first_length: int, last_length: int) -> list[Stage]:
        factor = _PERIODIC_GROWTH if self.is_periodic else _DYNAMIC_GROWTH
        lengths = (round(first_length * factor**n) for n in itertools.count())
        return [
            *map(Stage, itertools.takewhile(lambda n: n < last_length, lengths)),
            Stage(last_length),
        ]

    def create_samples(self, stage: Stage) -> Samples:
        """Return the problem's data at `stage`. All stages have one shape, so share a program."""
        problem = self.problem
        data = problem.data._replace(axes=self.axes)
        if self.has_observer:
            data = data._replace(observer_gain=np.array(stage.observer_gain, np.float64))
        if stage.surrogate is not None:
            data = data._replace(weights=self.surrogate_weights[stage.surrogate])
        if stage.skips_jumps:
            data = data._replace(weights=data.weights * self.smooth_samples)
        if stage.is_coarse:
            data = data._replace(resolution=problem.compute_resolution(1))
        if stage.smoothing:
            data = data._replace(smoothing=stage.smoothing * problem.dataset.statistics.units)
        if stage.row_count < problem.max_row_count:
            spans = problem.dataset.truncate_row_ranges(stage.row_count)
            if not self.is_periodic:  # A curve's window is then spread over all its rows.
                spans[:, 2] = data.row_ranges[:, 2]
            data = data._replace(row_ranges=spans)
        return data

    def get_row_fraction(self, horizon: int) -> float:
        """Return the fraction of all rows within `horizon`, by which its loss is smaller."""
        counts = self.problem.data.row_ranges[:, 1]
        return float(np.minimum(counts, horizon).sum() / counts.sum())


def count_min_rows(parameter_count: float, output_count: int) -> int:
    """Return the shortest window that overdetermines one experiment's parameters."""
    return math.ceil(1.3 * parameter_count / output_count) + 2
