"""Parsing of dates and clock times in text, in any order of day, month and year."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd

from gajax.data.cells import DATE, NUMERIC_DAY

DATE_ORDERS = {"dmy": "day, month, year", "mdy": "month, day, year", "ymd": "year, month, day"}
_SECONDS_PER_HOUR, _SECONDS_PER_DAY = 3600, 86400


class ParsedDates(NamedTuple):
    times: NDArray[Any]  # datetime64, or timedelta64 for a clock; NaT where a cell is no date
    orders: tuple[str, ...] = ()  # Every order that parses, if the format is ambiguous.
    is_ambiguous: bool = False  # Whether those orders give different elapsed times.


def parse_dates(cells: list[str], order: str | None) -> ParsedDates:
    """Parse `cells`, whose first nonempty one is a date. `order` is in `DATE_ORDERS`, or None."""
    # Unfiltered, pandas would take "now" or a bare "5" for a date.
    texts = pd.Series([cell if DATE.fullmatch(cell) else "" for cell in cells], dtype=object)
    texts = texts.str.replace(r"(?<=:\d\d),(?=\d)", ".", regex=True)
    first_text = next(text for text in texts if text)
    if re.match(r"\d+:", first_text):
        return ParsedDates(_parse_clock_times(texts))
    day_match = re.match(NUMERIC_DAY, first_text)
    if day_match is None:
        return ParsedDates(_parse_timestamps(texts.where(~texts.str.match(NUMERIC_DAY), "")))
    orders = [order] if order else list(DATE_ORDERS)[: 2 if len(day_match[3]) == 4 else 3]
    return _select_date_order(
        {order: _parse_timestamps(_to_iso_order(texts, order)) for order in orders}
    )


def _select_date_order(times_by_order: dict[str, NDArray[Any]]) -> ParsedDates:
    failure_counts = {order: int(np.isnat(times).sum()) for order, times in times_by_order.items()}
    orders = tuple(
        order for order in times_by_order if failure_counts[order] == min(failure_counts.values())
    )
    intervals = [
        np.diff(times_by_order[order][~np.isnat(times_by_order[order])]) for order in orders
    ]
    is_ambiguous = any(
        not np.array_equal(intervals[0], other_intervals) for other_intervals in intervals[1:]
    )
    return ParsedDates(times_by_order[orders[0]], orders, is_ambiguous)


def _to_iso_order(texts: pd.Series[str], order: str) -> pd.Series[str]:
    def format_iso_date(match: re.Match[str]) -> str:
        year, month, day = (int(match[order.index(field_code) + 1]) for field_code in "ymd")
        if year < 100:
            year += 2000 if year < 69 else 1900  # The POSIX rule for two-digit years.
        return f"{year}-{month:02}-{day:02}" if month <= 12 else "0000-00-00"

    return texts.str.replace(f"^{NUMERIC_DAY}", format_iso_date, regex=True)


def _parse_timestamps(texts: pd.Series[str]) -> NDArray[Any]:
    timestamps = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True)
    # The general parser is a hundred times slower, so it runs only if the format requires it.
    if texts[timestamps.isna()].str.contains("[A-Za-z]{2}|,").any():
        timestamps = pd.to_datetime(texts, format="mixed", errors="coerce", utc=True)
    return timestamps.dt.tz_localize(None).to_numpy()


def _parse_clock_times(texts: pd.Series[str]) -> NDArray[Any]:
    if texts.str.contains("m", case=False).any():
        timestamps = _parse_timestamps(("1970-01-01 " + texts).where(texts != "", ""))
        return timestamps - np.datetime64("1970-01-01")
    return pd.to_timedelta(texts, errors="coerce").to_numpy()


def has_timezone(date: str) -> bool:
    return bool(
        re.search(r":\d\d(?:[.,]\d+)?(?: ?[ap]m)? ?(?:z|utc|gmt|[-+]\d)", date, re.IGNORECASE)
    )


def to_utc(times: NDArray[Any], timezone: str) -> NDArray[Any]:
    """Convert `times` from `timezone` to UTC. Nonexistent or ambiguous times become NaT."""
    local_times = pd.DatetimeIndex(times)
    try:
        aware_times = local_times.tz_localize(timezone, ambiguous="infer", nonexistent="NaT")
    except Exception:  # Its type depends on pandas' version.
        aware_times = local_times.tz_localize(timezone, ambiguous="NaT", nonexistent="NaT")
    return aware_times.tz_convert(None).to_numpy()


def unwrap_clock_times(seconds: NDArray[np.float64]) -> NDArray[np.float64]:
    """Add a day to `seconds` at each midnight rollover, if they are otherwise monotonic."""
    valid_indices = np.flatnonzero(~np.isnan(seconds))
    intervals = np.diff(seconds[valid_indices])
    if not intervals.size or seconds[valid_indices].max() >= _SECONDS_PER_DAY:
        return seconds
    is_newest_first = (intervals < 0).sum() > np.maximum(
        1, (intervals > 0).sum()
    ) and intervals.min() > -_SECONDS_PER_DAY / 2
    direction = -1 if is_newest_first else 1
    is_rollover = direction * intervals <= -_SECONDS_PER_DAY / 2
    if ((direction * intervals < 0) & ~is_rollover).mean() > 0.1:
        return seconds
    days = np.concatenate([[0], direction * np.cumsum(is_rollover)])
    seconds[valid_indices] += (days - days.min()) * _SECONDS_PER_DAY
    return seconds


def find_dst_transitions(times: NDArray[Any]) -> NDArray[np.bool_]:
    """Return a mask of rows where uniform `times` jump an hour at a possible DST transition."""
    valid_indices = np.flatnonzero(~np.isnat(times))
    is_transition = np.zeros(len(times), bool)
    if valid_indices.size < 4:
        return is_transition
    intervals = np.diff(times[valid_indices]) / np.timedelta64(1, "s")
    median_interval = np.median(intervals)
    tolerance = 0.1 * min(abs(median_interval), _SECONDS_PER_HOUR)
    if (np.abs(intervals - median_interval) <= tolerance).mean() > 0.6:
        for i in np.flatnonzero(
            np.abs(np.abs(intervals - median_interval) - _SECONDS_PER_HOUR) <= tolerance
        ):
            # Daylight saving transitions occur early on a Sunday, in spring and in autumn.
            earlier_time, later_time = np.sort(times[valid_indices[i : i + 2]])
            transition_date = (later_time + np.timedelta64(1, "h")).astype("M8[D]")
            sunday = np.busday_offset(transition_date, 0, "backward", weekmask="Sun")
            is_transition_month = sunday.astype(object).month in (3, 4, 9, 10, 11)
            is_transition[valid_indices[i + 1]] = (
                is_transition_month and earlier_time <= sunday + np.timedelta64(4, "h")
            )
    return is_transition
