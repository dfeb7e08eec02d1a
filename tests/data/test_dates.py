from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from gajax.data import load_experiments, read

TIMES = [datetime(2024, 1, 5, 9), datetime(2024, 1, 15, 13, 30, 5), datetime(2024, 2, 25)]
SECONDS = [(time - TIMES[0]).total_seconds() for time in TIMES]


@pytest.fixture
def read_dates(tmp_path):
    def write_and_read(cells, **options):
        path = tmp_path / "run.csv"
        path.write_text("t;y\n" + "".join(f"{cell};1\n" for cell in cells))
        return read(path, **options)

    return write_and_read


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S.%fZ",
        "%Y/%m/%d %H:%M:%S",
        "%d/%m/%Y %H:%M:%S",
        "%d.%m.%Y %H:%M:%S,000",
        "%m/%d/%Y %I:%M:%S %p",
        "%d %b %Y %H:%M:%S",
        "%d-%b-%Y %H:%M:%S",
        "%B %d, %Y %H:%M:%S",
    ],
)
def test_date_formats_are_parsed(read_dates, date_format):
    table = read_dates([time.strftime(date_format) for time in TIMES])
    assert_array_equal(table.numbers("t"), SECONDS)
    assert table.unit("t") == "s since 2024-01-05 09:00:00"


@pytest.mark.allows_fit_warnings
@pytest.mark.parametrize(
    ("cells", "seconds"),
    [
        (["9:59:59.5", "10:00:01", ""], [35999.5, 36001, np.nan]),
        (["11:59:00 AM", "1:00:00 PM"], [43140, 46800]),
        (["1/13/2024 9:05", "1/13/2024 10:05"], [0, 3600]),
        (["2024-03-31T01:30:00+01:00", "2024-03-31T03:30:00+02:00"], [0, 3600]),
        (["2024-01-05", "2024-01-05 00:00:00.001"], [0, 0.001]),
    ],
)
def test_clock_times_and_utc_offsets_convert_to_seconds(read_dates, cells, seconds):
    assert_array_equal(read_dates(cells).numbers("t"), seconds)


def test_ambiguous_date_requires_date_order(read_dates):
    cells = ["01/02/2024", "02/02/2024"]
    with pytest.raises(ValueError, match=r'line 2 .*date_order="dmy".*date_order="mdy"'):
        read_dates(cells).numbers("t")
    assert read_dates(cells, date_order="mdy").numbers("t")[1] == 31 * 86400
    assert "dates in 't': day, month, year" in read_dates(cells, date_order="dmy").notes


def test_date_order_is_not_required_within_one_day(read_dates):
    table = read_dates(["01/02/2024 10:00", "01/02/2024 10:01"])
    assert_array_equal(table.numbers("t"), [0, 60])
    assert table.unit("t") == "s since 01/02/2024 10:00"


@pytest.mark.parametrize("cell", ["now", "2024-02-31", "5", "03/04/2024"])
def test_invalid_date_error_names_cell_and_line(read_dates, cell):
    with pytest.raises(ValueError, match=f"'{cell}' in line 4 of run.csv, which is not a date"):
        read_dates(["2024-01-05", "2024-01-06", cell]).numbers("t")


def test_wrong_date_order_raises(read_dates):
    with pytest.raises(ValueError, match="'13/01/2024 1:00 PM' in line 3"):
        read_dates(["12/01/2024 1:00 PM", "13/01/2024 1:00 PM"], date_order="mdy").numbers("t")


def test_time_origin_is_per_experiment_with_nanosecond_precision():
    t = np.datetime64("2025-06-15T12:00:00", "ns") + np.array([0, 1, 10**9, 10**9 + 3], "m8[ns]")
    _, second_experiment = load_experiments({"t": t, "run": [1, 1, 2, 2]}, by="run")
    assert_array_equal(second_experiment.numbers("t"), [0, 3e-9])
    assert second_experiment.unit("t") == "s since 2025-06-15 12:00:01"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "data",
    [
        {"t": TIMES},
        {"t": [timedelta(seconds=seconds) for seconds in SECONDS]},
        {"t": np.array(SECONDS, int).astype("m8[s]")},
        pd.DataFrame({"y": [1, 2, 3]}, index=pd.DatetimeIndex(TIMES)),
        pd.DataFrame({"t": pd.DatetimeIndex(TIMES, tz="Europe/Berlin")}),
    ],
)
def test_in_memory_dates_convert_to_seconds(data):
    assert_array_equal(load_experiments(data)[0].numbers("t"), SECONDS)
