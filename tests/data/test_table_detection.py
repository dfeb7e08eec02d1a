"""Table detection in surrounding text, censored values, ambiguous numbers and corrupt files."""

import ast
import copy
import pickle
import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy.io import wavfile

from gajax.data import drop_empty_rows, load_experiments, read

NAMES, BODY = "Time,Level,Flow\n", "0,1.5,7\n1,2.5,8\n2,3.5,9.25\n"
VALUES = [[0, 1.5, 7], [1, 2.5, 8], [2, 3.5, 9.25]]
FILE_TEMPLATES = {
    "two rows of units": "Title\n{names}s,m,l/min\nsec,metres,litres\n{body}",
    "units and processing": "TOA5,Site,CR1000\n{names}TS,Volts,Deg C\n,Avg,Avg\n{body}",
    "a line of text": "{names}Start of data\n{body}",
    "a sentence with commas": "{names}logging has now started,pump is on,valve is shut\n{body}",
    "a rule": "{names}-----,-----,-----\n{body}",
    "units and a remark": "{names}(s),(m),(l)\nRun 1 started\n{body}",
    "key=value": "[Setup]\n" + "gain=1.5\n" * 1500 + "{names}{body}[End]\n" + "n=3\n" * 300,
    "key = value": "rate = 100\n" * 40 + "{names}{body}" + "peak = 2.5\n" * 200,
    "key: value": "Rate: 100\n" * 40 + "{names}{body}" + "Peak: 2.5\n" * 200,
    "key,value": "Rate,100\n" * 200 + "{names}{body}\n" + "Peak,2.5\n" * 200,
    "lists": "gains=1,2,3\n" * 20 + "{names}{body}" + "peaks=4,5,6\n" * 20,
    "past the top": "a_rather_long_name_of_a_setting=12345.678\n" * 3000 + "{names}{body}",
    "a row of settings": "Rate,Gain,Bits\n100,2,16\n\n{names}{body}",
    "NUL bytes": "{names}\0{body}\0\0\0\0\0\0\0\0",
}


@pytest.fixture
def write_csv(tmp_path):
    def write_csv(content):
        (tmp_path / "run.csv").write_text(content, "utf-8")
        return tmp_path / "run.csv"

    return write_csv


@pytest.mark.parametrize("separator", ",;\t ")
@pytest.mark.parametrize("name", FILE_TEMPLATES)
def test_table_is_detected_in_surrounding_text(write_csv, name, separator):
    text = FILE_TEMPLATES[name].format(names=NAMES, body=BODY).replace(",", separator)
    frame = read(write_csv(text.replace("Deg C", "degC"))).to_frame()
    assert list(frame) == ["Time", "Level", "Flow"]
    assert_array_equal(frame, VALUES)


def test_instrument_files_are_parsed(shared_data):
    labview = read(shared_data / "messy/labview_decimal_comma.lvm")
    assert (len(labview), labview.numbers("Excitation (Trigger)")[0]) == (10, 0.914018)
    assert labview.numbers("Response (Trigger)")[-1] == 1.212775
    pico = read(shared_data / "messy/pico_logger_tabs.txt")
    assert pico.names == ("Zeit", *(f"Kanal {i}" for i in range(1, 8)))
    assert_array_equal(pico.numbers("Zeit"), np.arange(0, 7219, 3))
    assert (pico.numbers("Kanal 7")[0], pico.unit("Kanal 7")) == (0.968, "mV")
    rigol = read(path := shared_data / "messy/rigol_no_time_column.csv")
    assert (rigol.names, rigol.constants) == (("CH1", "CH2"), {"Start": -0.06, "Increment": 1e-4})
    assert_array_equal(
        rigol.to_frame(), np.loadtxt(path, delimiter=",", skiprows=2, usecols=(0, 1))
    )


@pytest.mark.parametrize("rows", [1, 1500])
@pytest.mark.parametrize("second", ["\nRun 2\nx,y\n1,2\n3,4\n", "x,y,z\n1,2,0\n3,4,0\n"])
def test_error_lists_multiple_tables(write_csv, second, rows):
    path = write_csv(NAMES + BODY * rows + second)
    with pytest.raises(ValueError, match=r"2 tables.*'Time, Level, Flow'.*line 1;.*'x, y.*table=0"):
        read(path)
    assert_array_equal(read(path, table=0).to_frame(), VALUES * rows)
    assert_array_equal(read(path, table=1).numbers("y"), [2, 4])
    with pytest.raises(ValueError, match="no table 2"):
        read(path, table=2)


@pytest.mark.parametrize(
    "content",
    [
        "y\n1,5\n2,5\n",
        "x,y\n1,5,2,5\n2,5,3,5\n",
        "Title\nx;y\n1;2;3\n4;5;6\n",
        "at 1 the level was 2\nat 2 the level was 3\n",
        "t;y\n1;950\n2;1.900\n",
        "t,y\n01/02/2024,1\n02/02/2024,2\n",
        NAMES + BODY + NAMES + BODY,
    ],
)
def test_options_suggested_in_errors_work(write_csv, content):
    def read_numbers(**options):
        table = read(write_csv(content), **options)
        return table.numbers("t" if "/" in content else table.names[-1])

    with pytest.raises(ValueError, match=r"gajax\.read") as error:
        read_numbers()
    for call in re.findall(r"gajax\.(read\(.*?\))", str(error.value)):
        options = {
            keyword.arg: keyword.value.value for keyword in ast.parse(call).body[0].value.keywords
        }
        assert np.isfinite(read_numbers(**options)).all()


@pytest.mark.parametrize("separator", ";\t")
@pytest.mark.parametrize("mark", ".,")
@pytest.mark.parametrize("rows", [1, 1500])
def test_ambiguous_thousands_separator_requires_decimal_option(write_csv, separator, mark, rows):
    text = "x;y\n" + "1;950\n2;1.900\n3;2.850\n" * rows
    path = write_csv(text.replace(";", separator).replace(".", mark))
    with pytest.raises(ValueError, match="decimals or thousands"):
        read(path).numbers("y")
    decimal_mark = "," if mark == "." else "."
    assert_array_equal(read(path, decimal=decimal_mark).numbers("y")[:3], [950, 1900, 2850])


def test_decimal_mark_is_inferred_from_other_columns(write_csv):
    assert_array_equal(read(write_csv("x;y\n0.5;950\n1.5;1.900\n")).numbers("y"), [950, 1.9])


def test_truncated_wav_raises(tmp_path):
    wavfile.write(path := tmp_path / "a.wav", 8000, np.ones(1000, np.int16))
    path.write_bytes(path.read_bytes()[:1044])
    with pytest.raises(ValueError, match="truncated"):
        read(path)


def write_workbook(path, rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save(path)
    return path


def test_xlsx_formula_without_cached_value_raises(tmp_path):
    table = read(write_workbook(tmp_path / "a.xlsx", [["x", "y"], [1, "=2*A2"], [2, "=2*A3"]]))
    assert_array_equal(table.numbers("x"), [1, 2])
    with pytest.raises(ValueError, match=r"row 2 of a\.xlsx, a formula with no saved value"):
        table.numbers("y")
    with pytest.raises(ValueError, match="no saved values"):
        read(write_workbook(tmp_path / "b.xlsx", [["y"], ["=1"], ["=2"]]))


def test_concurrent_reads_preserve_warning_filters_and_tables_are_picklable(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", [["x", "y"], *([i, 2 * i] for i in range(200))])
    read(path)
    initial_filters = list(warnings.filters)
    with ThreadPoolExecutor(4) as executor:
        table, *_ = executor.map(read, [path] * 12)
    assert warnings.filters == initial_filters
    (renamed_table,) = load_experiments({"a": [1, 2], "g": 3}, columns={"y": "a"})
    for round_trip in (copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))):
        assert_array_equal(round_trip(table).numbers("y"), 2 * np.arange(200))
        assert round_trip(renamed_table).constants == {"g": 3}


@pytest.mark.parametrize(
    "text",
    [
        "t,y\n0,>100\n1,2.5\n2,< 0.5\n3,≤1\n4,\n",
        "t;y\n0;>=100\n1;2,5\n2;<0,5\n3;<=1\n4;\n",
        "t y\n0 ≥ 100\n1 2.5\n2 < 0.5\n3 <1\n4 nan\n",
        None,
    ],
)
def test_censored_cells_are_parsed(write_csv, text):
    cells = {"y": [">100", 2.5, "< 0.5", "≤1", None]}
    for data in [write_csv(text)] if text else [cells, pd.DataFrame(cells)]:
        (table,) = load_experiments(data)
        numbers, censoring = table.censored("y")
        assert_array_equal(numbers, [100, 2.5, 0.5, 1, np.nan])
        assert_array_equal(censoring, np.array([1, 0, -1, -1, 0], np.int8), strict=True)
        with pytest.raises(ValueError, match="only an output can be censored"):
            table.numbers("y")
        assert load_experiments(data, rows=slice(1, 2))[0].numbers("y") == [2.5]


def test_late_censored_cell_is_parsed_and_nonnumeric_limit_raises(write_csv):
    assert read(write_csv("t,y\n" + "1,2.5\n" * 9000 + "2,<1\n")).censored("y")[1].sum() == -1
    with pytest.raises(ValueError, match=r"'<LOD' in line 3.*as in <0\.05"):
        read(write_csv("t,y\n0,1\n1,<LOD\n")).censored("y")


def test_complex_columns_expose_real_and_imaginary_parts(write_csv):
    z = np.array([1 + 2j, 3e-5 - 4j, 5j, np.nan])
    frame = pd.DataFrame({"f": [1, 2, 3, 4], "z": z})
    for data in (
        frame,
        write_csv(frame.to_csv(index=False)),
        {"z": ["1+2i", "3e-5 - 4i", "5i", ""]},
    ):
        (table,) = load_experiments(data, columns={"Z": "z"})
        assert_array_equal(table.numbers("Z.real"), z.real)
        assert_array_equal(table.numbers("Z.imag"), [2, -4, 5, np.nan])


@pytest.mark.parametrize(
    ("text", "y"),
    [
        ("u,y\n1,5\n,\n1,7\n1,8\n,\n", [5, np.nan, 7, 8]),
        ("t,y\n0,5\n,\n2,7\n3,8\n", [5, np.nan, 7, 8]),
        ("t,y\n0,5\n,\n1,7\n2,8\n", [5, 7, 8]),
        ("u,y\n1,5\n\n1,7\n1,8\n", [5, 7, 8]),
    ],
)
def test_empty_row_is_missing_sample_unless_times_are_consecutive(write_csv, text, y):
    table = read(write_csv(text))
    assert_array_equal(table.numbers("y"), y)
    assert_array_equal(drop_empty_rows(table).numbers("y"), [5, 7, 8])


def test_empty_rows_between_groups_are_dropped(write_csv):
    tables = load_experiments(write_csv("run,y\n1,5\n1,6\n,\n2,7\n2,8\n"), by="run")
    assert [table.numbers("y").tolist() for table in tables] == [[5, 6], [7, 8]]
