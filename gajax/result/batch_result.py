"""The result of `fit_each`."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
lazy import pandas as pd
lazy from matplotlib import pyplot
lazy from matplotlib.figure import Figure

from gajax.data.collection import Collection
from gajax.data.coordinates import create_data_array
from gajax.equations.expression import Line
from gajax.inference.batched.solutions import BatchSolutions, Status
from gajax.inference.derived import derive_batch, select_reported_lines
from gajax.inference.fit_summary import Derived, compute_t_quantiles
from gajax.models.symbolic import SymbolicSystem
from gajax.objective import FitProblem, Setup
from gajax.records import Floats
from gajax.report import batch_plots
from gajax.report.summary import format_table
from gajax.report.tables import escape_formula
from gajax.result.fit import Fit
from gajax.result.single_fit import create_fit, create_problem
from gajax.storage import archive
from gajax.storage.atomic import AnyPath, open_atomic
from gajax.storage.batch_schema import BatchHeader, SavedBatch
from gajax.storage.codec import CodePlaceholder
from gajax.storage.fit_spec import PlaceholderProblem

_MAX_STATUS_LINES = 8
_FALSE_AUTOCORRELATION_RATE = 0.05  # On white noise, for all outputs together.


@dataclass(frozen=True, eq=False, repr=False)
class Fits:
    """The result of `fit_each`. Print it for a summary, or index it for one data set's `Fit`.

    Its arrays have the batch's shape, and are labeled if the data came from xarray. A data set that
    could not be fitted has NaN.
    """

    header: BatchHeader
    collection: Collection
    solutions: BatchSolutions
    code: Mapping[str, Any] = field(default_factory=dict)  # The options that no file holds.

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the batch of data sets."""
        return self.collection.shape

    @property
    def warnings(self) -> list[str]:
        """Warnings about the model. Those about one data set are in `status`."""
        messages, solutions = list(self.header.warnings), self.solutions
        fitted_count = np.count_nonzero(np.isfinite(solutions.losses))
        autocorrelated_count = np.count_nonzero(solutions.is_autocorrelated)
        expected = _FALSE_AUTOCORRELATION_RATE * fitted_count
        if (
            expected + 4 * expected**0.5 + 1
            < autocorrelated_count
            < (1 - _FALSE_AUTOCORRELATION_RATE) * fitted_count
        ):
            messages.append(
                f"The noise is correlated in time in {autocorrelated_count:,} of {fitted_count:,} "
                "data sets, whose standard errors allow for that. The others are probably too "
                "short to show it, so their standard errors may be too small."
            )
        return messages

    @property
    def seconds(self) -> float:
        """How long the fits took, with any compilation."""
        return self.header.seconds

    @cached_property
    def params(self) -> dict[str, Any]:
        """Each parameter's values."""
        return self._map_by_name(self._values)

    @cached_property
    def stderr(self) -> dict[str, Any]:
        """Each parameter's standard errors: inf if unidentifiable, and 0 if its bounds fix it."""
        return self._map_by_name(self._errors)

    @property
    def loss(self) -> Any:
        """The mean loss over each data set's scored samples."""
        return self._to_output_array(self.solutions.losses, "loss")

    @property
    def holdout_loss(self) -> Any:
        """The mean loss over each data set's held-out samples, or None without `holdout`."""
        if not self.header.options.get("holdout"):
            return None
        return self._to_output_array(self.solutions.holdout_losses, "holdout_loss")

    @property
    def ok(self) -> Any:
        """A mask of the data sets whose status is "ok"."""
        return self._to_output_array(self.solutions.status == Status.OK, "ok")

    @cached_property
    def status(self) -> Any:
        """Each data set's status: "ok", or the first failed check, such as "not fixed: mid"."""
        return self._to_output_array(self._status_texts, "status")

    def intervals(self, level: float = 0.95) -> dict[str, tuple[Any, Any]]:
        """Return each parameter's confidence intervals at `level`, as (lower, upper)."""
        quantiles = compute_t_quantiles(level, self.solutions.degrees_of_freedom)
        return {
            name: (
                self._to_output_array(np.clip(values - quantiles * errors, *bounds), name),
                self._to_output_array(np.clip(values + quantiles * errors, *bounds), name),
            )
            for name, values, errors, bounds in zip(
                self.header.names, self._values, self._errors, self.header.bounds.T, strict=True
            )
        }

    def derive(self, expression: str, level: float = 0.95) -> Derived:
        """Return `value`, `stderr` and `interval` arrays for an expression such as "log(2)/r".

        It may use the equation's derived parameters. The error is from the delta method.
        """
        values, errors = self._compute_derived(expression)
        radii = errors * compute_t_quantiles(level, self.solutions.degrees_of_freedom)
        arrays = values, errors, values - radii, values + radii
        value, stderr, *interval = (self._to_output_array(array, expression) for array in arrays)
        return Derived(expression, value, stderr, (interval[0], interval[1]))

    def _compute_derived(self, expression: str) -> tuple[Floats, Floats]:
        header, solutions = self.header, self.solutions
        values, gradients = derive_batch(
            expression, self._constant_lines, header.names, np.array(self._values)
        )
        gradients = gradients[header.is_free]
        with np.errstate(all="ignore"):
            effects = np.where(gradients == 0, 0, gradients * solutions.errors)
            rows, columns = np.triu_indices(len(effects), 1)
            products = effects[rows] * effects[columns]
            cross_terms = np.where(products == 0, 0, products * solutions.correlations)
            variances = np.sum(effects**2, axis=0) + 2 * cross_terms.sum(axis=0)
            return values, np.where(
                np.isinf(effects).any(axis=0), np.inf, np.sqrt(np.maximum(variances, 0))
            )

    @cached_property
    def _constant_lines(self) -> tuple[Line, ...]:
        if (
            not isinstance(self.header.options["model"], str)
            or self._missing_code_options
            or not self._has_data
        ):
            return ()
        system, _ = self.setup.bind_model([*self.collection.columns, *self.collection.unused])
        return system.equation.constants if isinstance(system, SymbolicSystem) else ()

    @cached_property
    def _reported_quantities(self) -> list[tuple[str, Floats, Floats]]:
        """The name, values and errors of each parameter, and then of each derived parameter."""
        header = self.header
        lines = select_reported_lines(self._constant_lines, header.names, header.is_free)
        parameters = zip(header.names, self._values, self._errors, strict=True)
        return [*parameters, *((name, *self._compute_derived(name)) for name in lines)]

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each data set: parameters, derived quantities, `loss` and `status`."""
        names, columns = [], []
        for name, values, errors in self._reported_quantities:
            names += [name, f"{name}_stderr"]
            columns += [values, errors]
        collection = self.collection
        pairs = zip(collection.axes, self.shape, strict=True)
        index_levels = [
            pd.Index(collection.labels.get(axis, range(n)), name=axis) for axis, n in pairs
        ]
        index = (
            pd.MultiIndex.from_product(index_levels)
            if len(index_levels) > 1
            else next(iter(index_levels), None)
        )
        loss_columns = {
            "loss": self.solutions.losses,
            "holdout_loss": self.solutions.holdout_losses,
        }
        if not self.header.options.get("holdout"):
            del loss_columns["holdout_loss"]
        frame = pd.DataFrame(
            dict(enumerate([*columns, *loss_columns.values(), self._status_texts])), index
        )
        return frame.set_axis([*names, *loss_columns, "status"], axis="columns")

    def to_csv(self, path: AnyPath) -> None:
        """Write `to_frame()` to `path`, escaping labels that look like spreadsheet formulas."""

        def escape_label(label: Any) -> Any:
            return escape_formula(label) if isinstance(label, str) else label

        frame = self.to_frame().rename(
            columns=escape_label, index=escape_label if self.collection.labels else None
        )
        with open_atomic(path) as stream:
            frame.rename_axis([*map(escape_label, frame.index.names)]).to_csv(
                stream, encoding="utf-8"
            )

    def plot(self, figure: Figure | None = None) -> Figure:
        """Draw a map or a histogram of each parameter, and below them the worst fits."""
        if figure is None:
            figure = pyplot.figure()
        is_free = self.header.is_free
        names = [
            name
            for name, is_free_parameter in zip(self.header.names, is_free, strict=True)
            if is_free_parameter
        ]
        ranking_losses, worst_fits = self.solutions.ranking_losses, []
        if self._has_data and not self._missing_code_options:
            fitted_indices = np.flatnonzero(
                np.isfinite(ranking_losses) & (self.solutions.status != Status.OVERFLOW)
            )
            for index in fitted_indices[
                np.argsort(-ranking_losses[fitted_indices], stable=True)[
                    : batch_plots.WORST_FIT_COUNT
                ]
            ]:
                title = f"{self.collection.get_label(index)}\n{self._status_texts[index]}"
                worst_fits.append(
                    (title, self._create_problem(index), self.solutions.values[:, index])
                )
        return batch_plots.draw_batch(figure, names, self.collection, self.solutions, worst_fits)

    def save(self, path: AnyPath) -> None:
        """Write the solutions and the numbers that were fitted to one file, for `gajax.load`."""
        archive.write_archive(path, SavedBatch(self.header, self.collection, self.solutions))

    def __len__(self) -> int:
        return len(self.collection)

    def __iter__(self) -> Any:
        """Iterate over each data set's `Fit`, in the order of `to_frame`."""
        return (self[index] for index in np.ndindex(self.shape))

    def __getitem__(self, key: Any) -> Fit:
        """Return one data set's `Fit`, by its indices or string labels.

        Raises:
            ValueError: If the data set has no solution. The message gives its status.
        """
        index = self._get_flat_index(key if isinstance(key, tuple) else (key,))
        problem, status = self._create_problem(index), Status(self.solutions.status[index])
        if status <= Status.NO_FINITE_LOSS or status == Status.OVERFLOW:
            raise ValueError(
                f"Data set {self.collection.get_label(index)} has no fit: {status.label}."
            )
        return create_fit(problem, self.header.seed)

    def _get_flat_index(self, key: tuple[Any, ...]) -> int:
        if len(key) != len(self.shape):
            raise IndexError(f"Expected one index for each axis of {self.shape}, not {key!r}.")
        flat_index = 0
        for index, axis, axis_length in zip(key, self.collection.axes, self.shape, strict=True):
            if isinstance(index, str):
                labels = [str(label) for label in self.collection.labels.get(axis, ())]
                if labels.count(index) != 1:
                    raise KeyError(f"{labels.count(index)} data sets have {axis} {index!r}.")
                index = labels.index(index)
            if not isinstance(index, int | np.integer) or not -axis_length <= index < axis_length:
                raise IndexError(
                    f"An index must be a label or an integer below {axis_length}, not {index!r}."
                )
            flat_index = flat_index * axis_length + int(index) % axis_length
        return flat_index

    @property
    def _has_data(self) -> bool:
        return bool(self.collection.columns)

    @property
    def _missing_code_options(self) -> list[str]:
        options = {**self.header.options, **self.code}
        return [name for name, value in options.items() if isinstance(value, CodePlaceholder)]

    @property
    def setup(self) -> Setup:
        return Setup(**{**self.header.options, **self.code})

    def _create_problem(self, index: int) -> FitProblem:
        if self._missing_code_options:
            raise ValueError(PlaceholderProblem(self._missing_code_options[0]).message)
        if not self._has_data:
            raise ValueError(
                "A checkpoint contains no data. Call fit_each again with the same checkpoint to "
                "resume."
            )
        return create_problem(self.setup, self.collection, self.solutions, index)

    def attach_code(self, code: Mapping[str, Any]) -> Fits:
        """Return a copy with the Python options in `code`, which must reproduce the saved loss."""
        fits = replace(self, code={**self.code, **code})
        if code and self._has_data and (mismatch := fits.find_model_mismatch()):
            raise ValueError(f"model differs from the saved model: {mismatch}.")
        return fits

    def find_model_mismatch(self) -> str | None:
        """Describe how the model differs from the one that gave the solutions, or return None."""
        for index in np.flatnonzero(
            np.isfinite(self.solutions.losses + self.solutions.values.sum(axis=0))
        )[:1].tolist():
            problem, saved_loss = self._create_problem(index), self.solutions.losses[index]
            if [entry.key for entry in problem.space.entries] != list(self.header.names):
                return f"its parameters were {list(self.header.names)!s:.200}"
            current_loss, tolerances = (
                problem.score_candidates(self.solutions.values[None, :, index])[0],
                problem.tolerances,
            )
            if (
                not abs(current_loss - saved_loss)
                <= tolerances.relative_loss_tolerance * tolerances.get_magnitude(saved_loss)
                + tolerances.negligible
            ):
                return (
                    f"it gave data set {index} a loss of {saved_loss:.7g}, and now gives "
                    f"{current_loss:.7g}"
                )
        return None

    @property
    def _values(self) -> list[Floats]:
        return self._insert_fixed_values(self.solutions.values, self.header.bounds[0])

    @property
    def _errors(self) -> list[Floats]:
        return self._insert_fixed_values(self.solutions.errors, np.zeros(len(self.header.names)))

    def _insert_fixed_values(self, free_rows: Floats, fixed_values: Floats) -> list[Floats]:
        rows = iter(free_rows)
        return [
            np.full(len(self), value) if lower == upper else next(rows)
            for value, lower, upper in zip(fixed_values, *self.header.bounds, strict=True)
        ]

    @cached_property
    def _status_texts(self) -> Any:
        solutions, bounds = self.solutions, self.header.bounds
        is_free = bounds[0] != bounds[1]
        names, (lower, upper) = np.array(self.header.names)[is_free], bounds[:, is_free]
        status_texts = np.array([labels.label for labels in Status], object)[solutions.status]
        for status in (Status.NOT_FIXED, Status.AT_A_BOUND):
            indices = np.flatnonzero(solutions.status == status)
            values = solutions.values[:, indices].T
            is_named = np.isinf(solutions.errors[:, indices].T)
            if status == Status.AT_A_BOUND:
                is_named = np.minimum(values - lower, upper - values) <= 1e-9 * np.abs(values)
            codes = is_named @ (1 << np.arange(len(names)))
            _, first_indices, inverse = np.unique(codes, return_index=True, return_inverse=True)
            member = [
                f"{status.label}: {', '.join(names[is_named[first_index]])}"
                for first_index in first_indices
            ]
            status_texts[indices] = np.array(member, object)[inverse]
        return status_texts

    def _map_by_name(self, rows: list[Floats]) -> dict[str, Any]:
        pairs = zip(self.header.names, rows, strict=True)
        return {name: self._to_output_array(row, name) for name, row in pairs}

    def _to_output_array(self, array: Any, name: str) -> Any:
        """Return a copy of `array` in the batch's shape, labeled if the data came from xarray."""
        array = array.reshape(self.shape).copy()
        collection = self.collection
        if not collection.is_xarray:
            return array
        return create_data_array(
            array, name, collection.axes, collection.labels, collection.coordinates
        )

    def counts(self) -> dict[str, int]:
        """Return the number of data sets with each status, most frequent first."""
        return dict(Counter(self._status_texts.tolist()).most_common())

    def __repr__(self) -> str:
        header, is_ok = self.header, self.solutions.status == Status.OK
        counts = [[f"{dataset_count:,}", status] for status, dataset_count in self.counts().items()]
        if omitted_rows := counts[_MAX_STATUS_LINES:]:
            counts[_MAX_STATUS_LINES:] = [["", f"and {len(omitted_rows)} rarer kinds"]]
        shape = f" ({' × '.join(map(str, self.shape))})" * (len(self.shape) > 1)
        headline = f"{len(self):,} data sets{shape} in {header.seconds:.3g} s"
        sections = [
            f"{header.model}\n{headline}; {header.loss}",
            format_table([["data sets", "status"], *counts], left=[1]),
        ]
        if is_ok.any():
            rows = [["where ok", "5%", "median", "95%", "median stderr"]]
            for name, values, errors in self._reported_quantities:
                numbers = [*np.quantile(values[is_ok], [0.05, 0.5, 0.95]), np.median(errors[is_ok])]
                rows.append([name, *(f"{number:.4g}" for number in numbers)])
            sections.append(format_table(rows, left=[0]))
        return "\n\n".join([*sections, *(f"Warning: {message}" for message in self.warnings)])
