import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gajax.data import infer_sample_interval, load_experiments, read

RNG = np.random.default_rng(0)
ROWS = np.arange(400.0)
T = 0.06 * ROWS


def compute_sample_interval(*times, name="t", **options):
    return infer_sample_interval(
        load_experiments([{name: t, "y": np.zeros(len(t))} for t in times], **options)
    )


@pytest.mark.parametrize(
    "name", ["t", "T", "Time", "TIME", "Time (s)", "time_ms", "t [s]", "Timestamp", "Zeit", "year"]
)
def test_time_column_is_detected_by_name(name):
    assert compute_sample_interval(T, name=name) == pytest.approx(0.06)
    with pytest.raises(ValueError, match=r"decreases at row 1 .*slice\(None, None, -1\)"):
        compute_sample_interval(T[::-1], name=name)
    assert compute_sample_interval(T[::-1], name=name, rows=slice(None, None, -1)) == pytest.approx(
        0.06
    )
    with pytest.raises(ValueError, match=r"interval of 0\.12 at row 50 .* of 0\.06 elsewhere"):
        compute_sample_interval(np.delete(T, 50), name=name)


def test_non_time_columns_give_no_sample_interval():
    assert compute_sample_interval(T[::-1], name="level") is None
    assert compute_sample_interval(20 + 50 * np.exp(-T), name="T") is None
    assert compute_sample_interval(ROWS // 12, name="year") is None
    assert compute_sample_interval(T[::-1], columns={"other": "t"}) is None
    assert infer_sample_interval(load_experiments({"T": T[::-1]}), used_names=["T"]) is None


UNIFORM_TIMES = {
    "jitter": (ROWS + RNG.uniform(-0.3, 0.3, 400), 1),
    "a drifting loop": (np.cumsum(RNG.uniform(0.95, 1.05, 400)), 1),
    "one late sample": (ROWS + 0.9 * (ROWS == 77), 1),
    "two digits at 30 Hz": ((ROWS / 30).round(2), 1 / 30),
    "two digits at 80 Hz": ((ROWS / 80).round(2), 1 / 80),
    "two digits at 60 Hz": ((ROWS / 60).round(2), 1 / 60),
    "whole seconds at 7 Hz": (np.floor(ROWS / 7.3), 1 / 7.3),
    "Unix time": (1.7e9 + ROWS / 100, 0.01),
    "a missing time": (np.where(ROWS == 9, np.nan, T), 0.06),
    "two rows": (T[:2], 0.06),
    "months": (pd.date_range("2020-01-01", periods=60, freq="MS"), 30.44 * 86400),
    "local time": (
        pd.date_range("2024-10-26", periods=200, freq="15min", tz="Europe/Rome").tz_localize(None),
        900,
    ),
}
NONUNIFORM_TIMES = {
    "a row dropped near the end": np.delete(T, 398),
    "a row dropped near the start": np.delete(ROWS, 1),
    "a row dropped from few": [0, 1, 3, 4],
    "rows dropped from whole numbers": np.delete(ROWS, [30, 90, 91, 250, 310]),
    "a row dropped under jitter": np.delete(ROWS + RNG.uniform(-0.1, 0.1, 400), 200),
    "every third dropped": T[ROWS % 3 > 0],
    "a row twice": np.insert(T, 50, T[50]),
    "a pause": T + 100 * (ROWS > 200),
    "a change of rate": np.cumsum(np.where(ROWS < 200, 1, 1.3)),
    "a restart": T % 12,
    "doses": [0.25, 0.5, 1, 2, 4, 6, 8, 12, 24, 36, 48],
    "random": np.sort(RNG.uniform(0, 9, 100)),
    "a dropped day": pd.date_range("2020-01-01", periods=60).delete(20),
}


@pytest.mark.parametrize("name", UNIFORM_TIMES)
def test_uniform_sampling_gives_sample_interval(name):
    times, step = UNIFORM_TIMES[name]
    assert compute_sample_interval(times) == pytest.approx(step, rel=0.02)


@pytest.mark.parametrize("name", NONUNIFORM_TIMES)
def test_nonuniform_sampling_raises(name):
    with pytest.raises(ValueError, match="each row as one step"):
        compute_sample_interval(NONUNIFORM_TIMES[name])


def test_experiments_with_different_sample_rates_raise():
    assert compute_sample_interval(T, 5 + T[:9]) == pytest.approx(0.06)
    with pytest.raises(ValueError, match=r"of 0\.06 from .* of 0\.066 from row 0 of experiment 1"):
        compute_sample_interval(T, 1.1 * T)


def test_date_and_clock_columns_give_sample_interval():
    timestamps = pd.date_range("2024-01-05 21:00", periods=40, freq="10min")
    data = pd.DataFrame(
        {"Day": timestamps.strftime("%Y-%m-%d"), "Clock": timestamps.strftime("%X")}
    )
    assert infer_sample_interval(load_experiments(data)) == 600
    with pytest.raises(ValueError, match="'Clock' has a sample interval of 1200"):
        infer_sample_interval(load_experiments(data.drop(index=5)))


@pytest.mark.parametrize("time_format", ["%H:%M:%S", "%I:%M %p"])
@pytest.mark.parametrize(("minutes", "count"), [(15, 24), (360, 9), (720, 5)])
def test_clock_time_is_unwrapped_across_midnight(time_format, minutes, count):
    cells = pd.date_range("21:00", periods=count, freq=f"{minutes}min").strftime(time_format)
    expected = 21 * 3600 + 60 * minutes * np.arange(count)
    for table in load_experiments({"t": [*cells] * 2, "run": np.repeat([1, 2], count)}, by="run"):
        assert_array_equal(table.numbers("t"), expected)
    if minutes < 720:
        assert_array_equal(load_experiments({"t": cells[::-1]})[0].numbers("t"), expected[::-1])


def test_unordered_clock_times_are_not_unwrapped():
    (table,) = load_experiments({"t": [f"{hour}:00:00" for hour in (20, 3, 15, 9, 23, 18, 1)]})
    assert_array_equal(table.numbers("t") / 3600, [20, 3, 15, 9, 23, 18, 1])


@pytest.mark.parametrize("step", ["10min", "1h", "24h"])
@pytest.mark.parametrize(
    ("zone", "start"),
    [
        ("Europe/Berlin", "2024-03-30"),
        ("America/New_York", "2023-11-04"),
        ("Australia/Sydney", "2024-04-06"),
    ],
)
def test_daylight_saving_transition_requires_timezone(tmp_path, zone, start, step):
    times = pd.date_range(f"{start} 20:00", periods=60, freq=step, tz=zone)
    frame = pd.DataFrame({"t": times.tz_localize(None), "y": 1})
    frame.to_csv(path := tmp_path / "log.csv", index=False)
    for data in (path, frame):
        with pytest.raises(ValueError, match=r"daylight saving.*timezone="):
            load_experiments(data)[0].numbers("t")
    elapsed_seconds = (times - times[0]).total_seconds()
    assert_allclose(read(path, timezone=zone).numbers("t"), elapsed_seconds)
    assert_allclose(load_experiments({"t": times})[0].numbers("t"), elapsed_seconds)
    assert abs(read(path, timezone="UTC").numbers("t")[-1] - elapsed_seconds[-1]) == 3600


def test_missing_hour_is_not_treated_as_daylight_saving():
    times = pd.date_range("2024-03-26 20:00", periods=20, freq="h").delete(6)
    assert load_experiments({"t": times})[0].numbers("t")[-1] == 19 * 3600
    with pytest.raises(ValueError, match="timezone='Mars' must be"):
        read("log.csv", timezone="Mars")
