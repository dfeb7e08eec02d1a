"""Data sets of a collection as validated arrays with a last axis that indexes them."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from gajax.data.collection import CENSORING_PREFIX, Collection
from gajax.equations.dimensional_analysis import compute_median_spacing
from gajax.models.ode.system import ContinuousSystem
from gajax.models.system import System
from gajax.objective.batch_data import BatchData
from gajax.objective.data_checks import (
    Violation,
    find_invalid_cells,
    find_invalid_samples,
    find_invalid_weights,
)
from gajax.objective.dose_checks import find_dose_warnings
from gajax.objective.fit_problem import FitProblem
from gajax.objective.likelihoods import Likelihood
from gajax.objective.model_analysis import Tolerances
from gajax.objective.options import Setup
from gajax.objective.output_statistics import OutputStatistics, WeightedSamples, sum_samples
from gajax.objective.start_time import find_start_time
from gajax.records import Floats, ParameterScale


class Chunk:
    """The data sets at `indices` of a collection, each padded to `row_count` rows.

    Args:
        constants: For each input that `collection` lacks, its value in each data set.
        is_holdout: Whether only the rows of `setup.holdout` are scored. Otherwise they are removed.

    Attributes:
        table: float[rows, inputs + outputs], with NaN for missing cells and padding.
        weights: float[rows, outputs], zero where a sample is not scored.
        lengths: The number of rows up to the last that has a measurement.
        is_invalid: Whether `fit` would reject the data set.
        is_too_short: Whether it has fewer samples than parameters. `mark_invalid_datasets` sets it.
    """

    def __init__(
        self,
        system: System,
        setup: Setup,
        collection: Collection,
        indices: Any,
        row_count: int,
        constants: Mapping[str, Floats] = {},
        is_holdout: bool = False,
    ) -> None:
        self.system, self.setup, self.collection = system, setup, collection
        self.indices, self.constants = indices, constants
        self.table = np.empty((row_count, len(system.inputs) + len(system.outputs), len(indices)))
        for column, name in enumerate((*system.inputs, *system.outputs)):
            self.table[:, column] = self._read_column(name)
        rows, is_scored_row = np.arange(row_count)[:, None, None], np.True_
        if setup.holdout:
            counts = collection.lengths[indices]
            is_held_out = rows >= counts - np.round(counts * setup.holdout)
            if is_holdout:
                is_scored_row = is_held_out
            else:
                np.copyto(self.table, np.nan, where=is_held_out)
        self.measured = self.table[:, len(system.inputs) :]
        self.is_measured = self.measured == self.measured
        self.lengths = (self.is_measured.any(axis=1) * (rows[:, 0] + 1)).max(axis=0)
        if self._is_sequential and (self.lengths < row_count).any():
            np.copyto(self.table, np.nan, where=rows >= self.lengths)
        self.weights = np.where(self.is_measured & is_scored_row, self._read_weights(), 0)
        self.sample_counts = np.count_nonzero(self.weights, axis=(0, 1))

        self.is_invalid = find_invalid_weights(self.weights).any(axis=(0, 1))
        self.is_too_short = np.zeros(len(indices), bool)
        self._mark_invalid(find_invalid_cells(system, self.table, rows < self.lengths))
        if collection.read_errors:
            self.is_invalid |= np.isin(indices, list(collection.read_errors))

    @property
    def _is_sequential(self) -> bool:
        """Whether a prediction depends on earlier rows."""
        return self.system.is_dynamic or self.system.lead_rows > 0

    def _read_column(self, name: str) -> Any:
        if name in self.constants:
            return self.constants[name]
        if name not in self.collection.columns and name == "t" and self.setup.dt:
            return np.arange(len(self.table))[:, None] * self.setup.dt
        return self.collection.gather_column(name, self.indices, len(self.table))

    def _read_weights(self) -> Floats:
        option, weights = self.setup.weights, np.ones_like(self.measured)
        for output, name in enumerate(self.system.outputs):
            source = option.get(name) if isinstance(option, Mapping) else option
            if source is not None and source != "balanced":
                weights[:, output] = (
                    self._read_column(source) if isinstance(source, str) else source
                )
            weights[: self.system.count_unscored_rows(name), output] = 0
        return weights

    def _mark_invalid(self, violations: Iterable[Violation]) -> None:
        for violation in violations:
            self.is_invalid |= violation.mask.any(axis=(0, 1))

    def mark_invalid_datasets(self, problem: FitProblem) -> None:
        """Mark the data sets that the parameters or the likelihoods of `problem` rule out."""
        self._validate_samples(problem)
        if self.system.is_continuous:
            self.is_invalid |= np.isinf(self.start_times)
        self.is_too_short = self.sample_counts < len(problem.space)
        if self.setup.holdout:
            holdout = self.create_holdout(problem)
            self.is_invalid |= holdout.is_invalid
            self.is_too_short |= holdout.sample_counts == 0

    def _validate_samples(self, problem: FitProblem) -> None:
        self.likelihood = problem.likelihood
        arguments = problem.objective.likelihoods, self.table, self.weights > 0, self.censoring
        self._mark_invalid(find_invalid_samples(self.system, *arguments))

    def create_holdout(self, problem: FitProblem) -> Chunk:
        """Return the same data sets with only their held-out rows scored."""
        arguments = self.system, self.setup, self.collection, self.indices, len(self.table)
        chunk = Chunk(*arguments, self.constants, is_holdout=True)
        chunk.statistics = self.statistics
        if self.system.is_continuous:
            chunk.start_times = self.start_times
        chunk._validate_samples(problem)
        return chunk

    @cached_property
    def statistics(self) -> OutputStatistics:
        """The magnitudes of each data set's outputs."""
        return OutputStatistics.from_measurements(self.measured, self.likelihood.is_robust)

    @cached_property
    def censoring(self) -> Floats | None:
        """The censoring direction of each cell of `measured`, or None if no data set has one."""
        names = [CENSORING_PREFIX + name for name in self.system.outputs]
        if not any(name in self.collection.columns for name in names):
            return None
        zeros = np.zeros_like(self.measured[:, 0])
        columns = [self._read_column(x) if x in self.collection.columns else zeros for x in names]
        return np.nan_to_num(np.stack(columns, axis=1))

    @cached_property
    def start_times(self) -> Floats:
        """When an ODE's initial values apply: NaN for the first row, and inf if it is ambiguous."""
        system, start_times = self.system, np.full(len(self.indices), np.nan)
        assert isinstance(system, ContinuousSystem)
        valid_indices = np.flatnonzero(~self.is_invalid & (self.lengths > 0))
        # `find_start_time` reads only the first and last time, and whether each input changes.
        inputs = self.table[:, : len(system.inputs), valid_indices]
        extremes = np.stack([np.fmin.reduce(inputs), np.fmax.reduce(_mask_infinite(inputs))])
        is_time = np.array([name == "t" for name in system.inputs])[:, None]
        extremes = np.where(is_time, extremes, extremes > extremes[0])
        distinct_extremes, inverse = np.unique(extremes, return_inverse=True, axis=-1)
        tables, times = [self.collection.get_table(self.indices[i]) for i in valid_indices[:1]], []
        for example in np.moveaxis(distinct_extremes, -1, 0):
            try:
                time = find_start_time(system, self.setup, tables, [example])
            except ValueError:
                time = math.inf
            times.append(math.nan if isinstance(time, str) else time)
        start_times[valid_indices] = np.array(times)[inverse.ravel()]
        return start_times

    def find_ambiguous_doses(self) -> Any:
        """Return which data sets `fit` would warn of for their doses."""
        system, is_ambiguous = self.system, np.zeros(len(self.indices), bool)
        if isinstance(system, ContinuousSystem) and system.jumps and system.jumps.doses:
            for index in np.flatnonzero(~self.is_invalid & ~self.is_too_short):
                series = [self.table[: self.lengths[index], :, index]]
                is_ambiguous[index] = any(find_dose_warnings(system.jumps, series, lambda *_: ""))
        return is_ambiguous

    def estimate_scales(self, problem: FitProblem) -> list[ParameterScale]:
        """Return each free parameter's typical scale, with fields that may have a batch axis."""
        params = problem.space.params
        fixed_values = {name: param.limits[0] for name, param in params.items() if param.is_fixed}
        observer = problem.objective.observer or self.system
        parameter_scales = observer.estimate_scales([np.moveaxis(self.table, -1, 0)], fixed_values)
        return [parameter_scales.get(entry.name, ParameterScale()) for entry in problem.space.free]

    def create_batch_data(self, problem: FitProblem) -> BatchData:
        """Return the traced data, with the median sample interval as an ODE's resolution."""
        likelihood, likelihoods = problem.likelihood, problem.objective.likelihoods
        units, weights = self.statistics.units, self._normalized_weights
        loss_scale = problem.data.loss_scale[:, None] * np.ones_like(units)
        if self.setup.loss_scale is None and not likelihood.is_least_squares:
            scored_values = np.where(weights > 0, self.measured, np.nan)
            loss_scale = likelihood.compute_default_scale(scored_values, units)

        surrogate_weights = None
        if any(x.surrogate_policy != "never" for x in likelihoods):
            samples = WeightedSamples(likelihood, self.measured, weights, loss_scale)
            precisions = samples.compute_precisions(likelihoods, self.table)
            surrogate_weights = samples.normalize_surrogate(precisions, units)
            surrogate_weights = self._add_lead_rows(surrogate_weights, copies_first_row=False)

        table, resolution = self.table, None
        if self._is_sequential:
            table = np.where(np.arange(len(table))[:, None, None] < self.lengths, table, 0)
        table = self._add_lead_rows(table)
        if self.system.is_continuous:
            resolution = np.nan_to_num(compute_median_spacing(self.finite_times), nan=1)
            self._fill_lead_rows(table)
        return BatchData(
            table=table,
            weights=self._add_lead_rows(weights, copies_first_row=False),
            loss_scale=loss_scale,
            resolution=resolution,
            censoring=None if self.censoring is None else self._add_lead_rows(self.censoring),
            reference_resolution=None,
            surrogate_weights=surrogate_weights,
            row_count=(self.lengths + self._lead_counts - self.system.lead_rows).astype(np.int32),
            sample_count=self.sample_counts.astype(float),
            output_stds=units,
        )

    def compute_tolerances(self, likelihood: Likelihood, loss_scale: Floats) -> Tolerances:
        """Return tolerances whose `origin`, `unit` and `exact` are arrays over the data sets."""
        zeros: Any = np.zeros(len(self.indices))
        if likelihood.is_density:
            return Tolerances(origin=zeros, unit=zeros + 0.5, exact=zeros - np.inf)
        samples = WeightedSamples(likelihood, self.measured, self._normalized_weights, loss_scale)
        origin = samples.compute_min_loss()
        rounding = samples.compute_loss_increase(self.statistics.get_rounding_errors(likelihood))
        return Tolerances(origin=origin, unit=zeros, exact=origin + rounding)

    @cached_property
    def _lead_counts(self) -> Any:
        """The number of rows that precede each data set. See `dataset.create_leading_rows`."""
        if self.system.is_continuous:
            starts_early = self.start_times < self.table[0, self.system.get_column_index("t")]
            return self._steady_row_count + starts_early
        return self.system.lead_rows * self.system.starts_at_rest

    def _add_lead_rows(self, array: Floats, copies_first_row: bool = True) -> Floats:
        """Prepend the lead rows to `array`. For an ODE, also append a row of zeros to read."""
        if not self.system.is_continuous:
            lead_counts = self._lead_counts
            return np.pad(array, ((lead_counts, 0), (0, 0), (0, 0))) if lead_counts else array
        zeros = np.zeros_like(array[:1])
        first_row = array[:1] if copies_first_row else zeros
        array = np.concatenate([*[first_row] * self._steady_row_count, array, zeros])
        starts_early = self._lead_counts > self._steady_row_count
        return np.where(
            starts_early, np.concatenate([first_row, array]), np.concatenate([array, zeros])
        )

    def _fill_lead_rows(self, table: Floats) -> None:
        """Set the times of an ODE's lead rows, and remove their doses and measurements."""
        system, steady_count = self.system, self._steady_row_count
        time = system.get_column_index("t")
        table[steady_count, time] = np.fmin(table[steady_count, time], self.start_times)
        table[:steady_count, time] = -np.inf
        is_lead = np.arange(2)[:, None] < self._lead_counts
        # A measured initial value is read from the first row.
        outputs = [name for name in system.outputs if not system.get_initial_rows(name)]
        for name in (*system.sparse_inputs, *outputs):
            np.copyto(table[:2, system.get_column_index(name)], np.nan, where=is_lead)

    @property
    def _steady_row_count(self) -> int:
        """1 if a state starts at steady state, which needs a row at t = -inf, and otherwise 0."""
        return int(isinstance(self.system, ContinuousSystem) and bool(self.system.steady_starts))

    @property
    def finite_times(self) -> Floats:
        """An ODE's float[rows, data sets], with NaN for a steady-state row."""
        return _mask_infinite(self.table[:, self.system.get_column_index("t")])

    @cached_property
    def _normalized_weights(self) -> Floats:
        weights = self.weights
        if self.setup.weights == "balanced":
            weights = weights * self.statistics.units**-self.likelihood.power
        return np.asarray(weights / sum_samples(weights))


def _mask_infinite(array: Floats) -> Floats:
    return np.where(np.isinf(array), np.nan, array)
