"""Public data sets, compared with a reference parser that is given each file's layout."""

import re
import wave
from datetime import datetime

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gajax.data import load_experiments, read

# File: (lines above the data, separator, names of the fields; None leaves one out).
TEXT_FILES = {
    "cascaded_tanks/dataBenchmark.csv": (1, ",", ["uEst", "uVal", "yEst", "yVal", "Ts"]),
    "coupled_drives/DATAPRBS.csv": (1, ",", ["z1", "u1", "z2", "u2", "z3", "u3"]),
    "coupled_drives/DATAUNIF.csv": (1, ",", ["u11", "u12", "z11", "z12"]),
    "daisy/cstr.dat": (0, None, ["c1", "c2", "c3", "c4"]),
    "daisy/dryer.dat": (0, None, ["c1", "c2"]),
    "daisy/exchanger.dat": (0, None, ["c1", "c2", "c3"]),
    "dc_motor/SID.csv": (1, ",", ["time_ms", "pwm", "rpm"]),
    "gas_furnace/gas_furnace.csv": (1, ",", ["InputGasRate", "CO2"]),
    "hare_lynx/hudson-bay-lynx-hare.csv": (3, ",", ["Year", "Lynx", "Hare"]),
    "messy/chemstation_utf16.csv": (1, ",", ["c1", "220.00000"]),
    "messy/picoscope_units_row.csv": (3, ",", ["Time", "Channel A"]),
    "messy/semicolon_decimal_comma.csv": (1, ";", ["Time", "Input", "Output"]),
    "messy/tclab_two_heaters.txt": (
        1,
        ",",
        ["Time (sec)", "Heater 1", None, None, "Temperature 2"],
    ),
    "messy/tektronix_side_header.CSV": (0, ",", [None, None, None, "c4", "c5"]),
    "silverbox/SNLS80mV.csv": (1, ",", ["V1", "V2"]),
    "theophylline/Theoph.csv": (1, ",", ["rownames", "Subject", "Wt", "Dose", "Time", "conc"]),
    "wiener_hammerstein/WienerHammerBenchmark.csv": (1, ",", ["uBenchMark", "yBenchMark", "fs"]),
}


@pytest.mark.parametrize("file", TEXT_FILES)
def test_text_files_match_reference_parser(shared_data, file):
    skip, separator, names = TEXT_FILES[file]
    text = (shared_data / file).read_text("utf-16" if "utf16" in file else "utf-8")
    rows = [line.split(separator) for line in text.splitlines()[skip:] if line]
    table = read(shared_data / file)
    assert len(table.names) == len(names)
    for field, name in enumerate(names):
        if name:
            expected = [float(row[field].replace(",", ".") or "nan") for row in rows]
            assert_array_equal(table.numbers(name), expected)


def test_nist_files_match_loadtxt(shared_data):
    paths = list(shared_data.glob("nist/*.dat"))
    assert len(paths) == 27
    for path in paths:
        frame = read(path).to_frame()
        assert list(frame) in (["y", "x"], ["y", "x1", "x2"])
        assert_array_equal(frame, np.loadtxt(path, skiprows=60))


def test_hobo_dates_require_date_order(shared_data):
    path = shared_data / "messy/hobo_bom_dates.csv"
    with pytest.raises(ValueError, match='date_order="ymd"'):
        read(path).numbers("Date Time, GMT+00:00")
    (table,) = load_experiments(read(path, date_order="ymd"), columns={"t": 1, "y": 2})
    timestamps = re.findall(r"^\d+,([^,]+)", path.read_text("utf-8"), re.MULTILINE)
    times = [datetime.strptime(stamp, "%y/%m/%d %H:%M:%S") for stamp in timestamps]
    assert_array_equal(table.numbers("t"), [(time - times[0]).total_seconds() for time in times])
    assert table.numbers("y")[0] == 11.589
    assert np.isnan(table.numbers("y")).sum() == 5


def test_non_tabular_arduino_log_is_rejected(shared_data):
    with pytest.raises(ValueError, match="is not a table"):
        read(shared_data / "messy/arduino_serial_labels.txt")


def test_mat_files_have_expected_columns_and_constants(shared_data):
    emps = read(shared_data / "emps/DATA_EMPS.mat")
    assert emps.constants == pytest.approx({"gtau": 35.15, "kp": 160.18, "kv": 243.45}, abs=1e-3)
    assert_allclose(emps.numbers("t"), np.arange(24841) / 1000, atol=1e-6)
    assert set(read(shared_data / "emps/DATA_EMPS_PULSES.mat").numbers("pulses_N")) == {0, 5}
    assert len(read(shared_data / "bouc_wen/uval_multisine.mat").numbers("uval_multisine")) == 8192
    exact_table, rounded_table = (
        read(shared_data / f"silverbox/SNLS80mV.{extension}") for extension in ("mat", "csv")
    )
    assert_allclose(exact_table.numbers("V2"), rounded_table.numbers("V2"), atol=5e-6)


def test_wav_file_matches_wave_module(shared_data):
    path = shared_data / "sounds/trumpet-A4.wav"
    with wave.open(str(path)) as wav_file:
        samples = np.frombuffer(wav_file.readframes(wav_file.getnframes()), "<i2")
    assert_array_equal(read(path).numbers("y"), samples / 32768)
    assert read(path).numbers("t")[44100] == 1


def test_theophylline_is_split_by_subject(shared_data):
    tables = load_experiments(shared_data / "theophylline/Theoph.csv", by="Subject")
    assert [(table.label, len(table)) for table in tables] == [(str(i), 11) for i in range(1, 13)]
