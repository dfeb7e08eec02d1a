"""Detection of a table's time column, and validation that its rows are uniformly sampled."""

import math
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gajax.data.table import Table

_UNIT_SUFFIX = r"(?:\s*[(\[/,].*|[ _.]?(?:[mµun]?s|secs?|seconds|min|minutes|h|hours|d|days))?"
_TIME_NAME = re.compile(
    r"t(?:\s*[(\[/].*|_[mµun]?s|_sec|_min|_h)?"
    r"|(?i:(?:(?:elapsed|rel|relative|unix|epoch)[ _.]?)?"
    r"(?:times?|time[ _]?stamp|date[ _/]?time|date|zeit|tiempo|tempo|temps|tijd|elapsed)"
    rf"{_UNIT_SUFFIX})"
)
# These may name a temperature or a date component, so they count only if uniformly spaced.
_AMBIGUOUS_TIME_NAME = re.compile(
    rf"(?:t|years?|months?|weeks?|days?|hours?|minutes|seconds|secs?|ms|millis|epoch){_UNIT_SUFFIX}",
    re.IGNORECASE,
)
_UNIFORM_STEP_NOTE = "A difference equation takes each row as one step."
_RATE_TOLERANCE = 0.02  # Covers clock drift and months of unequal length.


class _TimeAxis(NamedTuple):
    """The rows of a table that have a time, and their times."""

    table: Table
    name: str
    rows: NDArray[np.intp]
    times: NDArray[np.float64]

    @property
    def intervals(self) -> NDArray[np.float64]:
        return np.diff(self.times) / np.diff(self.rows)

    @property
    def step(self) -> float:
        return float((self.times[-1] - self.times[0]) / (self.rows[-1] - self.rows[0]))

    def has_same_rate(self, other: _TimeAxis, relative_tolerance: float) -> bool:
        # The jitter of the first and last samples is divided by the number of intervals.
        jitter_tolerance = sum(
            np.ptp(axis.intervals) / len(axis.intervals) for axis in (self, other)
        )
        return bool(
            abs(self.step - other.step) <= relative_tolerance * self.step + jitter_tolerance
        )

    def slice_rows(self, rows: slice) -> _TimeAxis:
        return self._replace(rows=self.rows[rows], times=self.times[rows])


def infer_sample_interval(
    tables: Sequence[Table], used_names: Collection[str] = ()
) -> float | None:
    """Return the time between consecutive rows, or None if no table has a time column.

    Raises ValueError if the sampling is not uniform, or the experiments have different rates.
    Jitter, rounding and months of unequal length are accepted. Columns in `used_names`, which the
    model reads as something else, are not considered as the time.
    """
    axes = [axis for table in tables if (axis := _find_time_axis(table, used_names))]
    for axis in axes:
        _validate_uniform_sampling(axis)
        if not axis.has_same_rate(first_axis := axes[0], _RATE_TOLERANCE):
            raise ValueError(
                f"{axis.name!r} has a sample interval of {first_axis.step:.4g} from "
                f"{first_axis.table.locate_row(0)}, but of {axis.step:.4g} from "
                f"{axis.table.locate_row(0)}. {_UNIFORM_STEP_NOTE} Resample them to one rate, or "
                "write a differential equation."
            )
    return max(axes, key=lambda axis: len(axis.rows)).step if axes else None


def find_spacer_rows(table: Table, is_empty: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return a mask of the `is_empty` rows that the adjacent times show are not samples."""
    is_spacer = np.zeros(len(table), bool)
    if axis := _find_time_axis(table, ()):
        durations, row_counts = np.abs(np.diff(axis.times)), np.diff(axis.rows)
        median_interval = np.median(
            durations[row_counts == 1] if (row_counts == 1).any() else durations
        )
        for i in np.flatnonzero(
            (row_counts > 1)
            & (np.abs(durations - row_counts * median_interval) >= median_interval / 2)
        ):
            is_spacer[axis.rows[i] : axis.rows[i + 1]] = True
    return is_spacer & is_empty


def _find_time_axis(table: Table, used_names: Collection[str]) -> _TimeAxis | None:
    """Return the column `t`, or else the time column with the finest resolution, or None."""
    axes = []
    for name, column in zip(table.names, table.columns, strict=True):
        if name in used_names and name != "t":
            continue
        is_time_column = _TIME_NAME.fullmatch(name) or (name == column.name and column.has_times())
        if not (is_time_column or _AMBIGUOUS_TIME_NAME.fullmatch(name)):
            continue
        with suppress(ValueError):  # The model does not read it, so it need not be readable.
            times = table.get_raw_numbers(name)
            rows = np.flatnonzero(np.isfinite(times))
            if (is_transition := table.find_dst_transitions(name)[rows][1:]).any():
                intervals = np.diff(times[rows])
                times[rows[1:]] -= np.cumsum(is_transition * (intervals - np.median(intervals)))
            axis = _TimeAxis(table, name, rows, times[rows])
            if (
                rows.size > 1
                and np.ptp(axis.times)
                and (is_time_column or _is_mostly_uniform(axis))
            ):
                axes.append(axis)
    return max(
        axes,
        key=lambda candidate: (candidate.name == "t", len(np.unique(candidate.times))),
        default=None,
    )


def _is_mostly_uniform(axis: _TimeAxis) -> bool:
    intervals = axis.intervals
    median_interval = np.median(intervals)
    is_uniform = np.abs(intervals - median_interval) < 0.02 * abs(median_interval)
    return bool((intervals * median_interval > 0).all() and is_uniform.mean() > 0.6)


def _validate_uniform_sampling(axis: _TimeAxis) -> None:
    intervals, name = axis.intervals, axis.name
    rename_advice = f"If {name!r} is not a time column, rename it: columns={{'other': {name!r}}}."
    if (intervals < 0).any():
        location = axis.table.locate_row(int(axis.rows[(intervals < 0).argmax() + 1]))
        fix_message = "Sort the rows, or split the experiments with by=."
        if (intervals <= 0).all():
            fix_message = "Put the oldest row first, with rows=slice(None, None, -1)."
        raise ValueError(
            f"The time {name!r} decreases at {location}. {_UNIFORM_STEP_NOTE} {fix_message} "
            f"{rename_advice}"
        )
    if (break_index := _find_sampling_break(axis)) is not None:
        median = np.median(intervals)
        other_interval = median if intervals[break_index] != median else intervals[0]
        raise ValueError(
            f"The time {name!r} has a sample interval of {intervals[break_index]:.4g} at "
            f"{axis.table.locate_row(int(axis.rows[break_index + 1]))}, and of "
            f"{other_interval:.4g} elsewhere. {_UNIFORM_STEP_NOTE} Add each missing row with its "
            "outputs left empty, split the data with by=, or write a differential equation. "
            f"{rename_advice}"
        )


def _find_sampling_break(axis: _TimeAxis) -> int | None:
    """Return the index of the first interval that permanently breaks uniform sampling, or None."""
    intervals = axis.intervals
    median_interval = np.quantile(intervals, 0.5, method="lower")
    is_irregular = (
        np.abs(intervals - median_interval) >= median_interval / 2
        if median_interval
        else intervals > 0
    )
    if is_irregular.any():
        elapsed_times = axis.times - axis.times[0]
        time_residuals = elapsed_times - np.polyval(
            np.polyfit(axis.rows, elapsed_times, 1), axis.rows
        )
        resolution = intervals[intervals > 0].min()
        if (
            len(intervals) < 8
            or (np.abs(intervals / resolution - np.rint(intervals / resolution)) < 0.1).all()
        ):
            if _is_rounded(intervals, time_residuals, resolution):
                return None
            if (
                len(intervals) < 8 or intervals.min() >= 0.9 * median_interval
            ):  # No short interval compensates.
                return int(is_irregular.argmax())
        # Jitter shifts one sample from the uniform grid. A dropped sample shifts all later ones.
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(time_residuals, 2, "edge"), 5)
        median_residuals = np.median(windows, axis=1)
        if (
            is_shifted := np.abs(median_residuals[5:] - median_residuals[:-5])
            > 0.75 * min(median_interval or resolution, axis.step)
        ).any():
            first_index = int(is_shifted.argmax())
            return first_index + int(
                np.abs(intervals[first_index : first_index + 5] - median_interval).argmax()
            )
    segment_length = len(intervals) // 3 + 1
    first_segment, last_segment = (
        axis.slice_rows(slice(segment_length + 1)),
        axis.slice_rows(slice(-segment_length - 1, None)),
    )
    return None if first_segment.has_same_rate(last_segment, 0.1) else len(intervals) - 1


def _is_rounded(
    intervals: NDArray[np.float64], time_residuals: NDArray[np.float64], resolution: float
) -> bool:
    """Return whether `intervals` are consistent with uniform times rounded to `resolution`."""
    tick_counts = np.rint(intervals / resolution)
    if (tick_counts == 0).mean() > 0.5:  # Many rows to a tick, and some jitter.
        rows_per_tick = np.diff(np.flatnonzero(intervals))
        is_steady = not rows_per_tick.size or np.ptp(rows_per_tick) <= max(
            1, 0.2 * np.median(rows_per_tick)
        )
        return bool(is_steady and tick_counts.max() == 1)
    is_power_of_ten = abs(math.log10(resolution) - round(math.log10(resolution))) < 0.01
    is_regular = (
        min((tick_counts == tick_counts.min()).sum(), (tick_counts == tick_counts.max()).sum()) > 2
    )
    return bool(
        is_power_of_ten
        and is_regular
        and np.ptp(tick_counts) == 1
        and np.ptp(time_residuals) < 1.1 * resolution
    )
