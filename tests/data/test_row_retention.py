"""Every row of numbers is read, and stored values keep their precision."""

import zipfile
from datetime import datetime, timedelta

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import savemat

from gajax.data import load_experiments, read


@pytest.fixture
def write_text(tmp_path):
    def write_text(content, name="plate.csv"):
        (tmp_path / name).write_text(content, "utf-8")
        return tmp_path / name

    return write_text


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize("row_count", [1, 3, 1200])
@pytest.mark.parametrize(
    "labels",
    [
        [101, 102, 103, "control"],
        ["control", 101, 102, 103],
        [1, 2, 3, 4, 5, "blank", "ctrl: DMSO"],
        ["Ann", "Bob", "Eve", "Max"],
        ["free", "bound", "other", "Total"],
    ],
    ids=str,
)
def test_groups_with_text_labels_are_read(tmp_path, labels, row_count, suffix):
    if suffix == ".xlsx" and row_count > 3:
        row_count = 2
    values = np.random.default_rng(0).uniform(10, 90, (len(labels) * row_count, 2)).round(3)
    frame = pd.DataFrame({"id": np.repeat(np.array(labels, object), row_count)})
    frame[["x", "y"]] = values
    path = tmp_path / f"plate{suffix}"
    (frame.to_csv if suffix == ".csv" else frame.to_excel)(path, index=False)
    tables = load_experiments(path, by="id")
    assert [table.label for table in tables] == list(map(str, labels))
    assert_array_equal(np.concatenate([table.numbers("y") for table in tables]), values[:, 1])


@pytest.mark.parametrize(
    "content",
    [
        "id,y\n1,5\n2,6\n3,7\nblank,8\ncontrol,9\n",
        "id,y\n1,5\n1,6\n\n2,7\n\ncontrol,8\ncontrol,9\n",
        "id,well,y\nctrl,A,5\nctrl,B,6\n1,1,7\n1,2,8\n2,3,9\n",
        "ctrl,0,5\nctrl,1,6\n1,0,7\n1,1,8\n2,0,9\n",
    ],
)
def test_labeled_rows_at_either_end_are_data(write_text, content):
    table = read(write_text(content))
    assert_array_equal(table.numbers(table.names[-1]), [5, 6, 7, 8, 9])


@pytest.mark.parametrize(
    "footer", ["Mean,6.5\nStDev,1.29\nMax,8\n", "\nGain,40\nOffset,2\n", "Total,99\n"]
)
def test_statistics_and_settings_below_the_table_are_not_data(write_text, footer):
    table = read(write_text("t,y\n0,5\n1,6\n2,7\n3,8\n" + footer))
    assert_array_equal(table.to_frame(), [[0, 5], [1, 6], [2, 7], [3, 8]])


def test_a_text_label_in_a_numeric_input_is_an_error_that_names_its_line(write_text):
    table = read(write_text("dose,y\n1,5\n10,6\n100,7\ncontrol,4\ncontrol,4.2\n"))
    with pytest.raises(ValueError, match="'control' in line 5"):
        table.numbers("dose")


COUNTS = np.random.default_rng(0).poisson(20, 512)
SPECTRA = {
    "source.Spe": "$SPEC_ID:\nTest, left\n$DATE_MEA:\n03/21/2020 09:15:00\n$MEAS_TIM:\n600 602\n"
    "$DATA:\n0 {last}\n{counts}$ROI:\n1\n200 230\n$ENER_FIT:\n0.1 0.5\n",
    "source.mca": "<<PMCA SPECTRUM>>\nGAIN - 2\n<<CALIBRATION>>\nLABEL - keV\n100 5.9\n200 14.4\n"
    "<<DATA>>\n{counts}<<END>>\n<<STATUS>>\nFast Count: 91\n",
}


@pytest.mark.parametrize("repeats", [1, 32])
@pytest.mark.parametrize("name", SPECTRA)
def test_the_data_section_of_a_spectrum_is_the_table(write_text, name, repeats):
    counts = np.tile(COUNTS, repeats)
    lines = "".join(f"{count:8d}\n" for count in counts)
    table = read(write_text(SPECTRA[name].format(counts=lines, last=len(counts) - 1), name))
    assert table.names == ("DATA",)
    assert_array_equal(table.numbers("DATA"), counts)


@pytest.mark.parametrize("serial", ["4411", "SN4411"])
@pytest.mark.parametrize("units", ['"TS","RN","Volts","Deg C"', '"TS","RN","NTU","pH"'])
def test_logger_header_provides_names_and_units(write_text, serial, units):
    header = (
        f'"TOA5","Site","CR1000","{serial}","CR1000.Std.32","CPU:log.CR1","1234","Hourly"\n'
        f'"TIMESTAMP","RECORD","Battery","Air"\n{units}\n"","","Min","Avg"\n'
    )
    body = "".join(f'"2024-05-01 0{n}:00:00",{n},12.{n},2{n}.5\n' for n in range(4))
    table = read(write_text(header + body))
    assert table.names == ("TIMESTAMP", "RECORD", "Battery", "Air")
    assert table.unit("Air") == units.split(",")[-1].strip('"')
    assert_array_equal(table.numbers("Air"), [20.5, 21.5, 22.5, 23.5])


def write_workbook(path, values, number_format):
    workbook = openpyxl.Workbook()
    workbook.active.append(["t", "y"])
    for index, value in enumerate(values):
        workbook.active.append([value, index])
        workbook.active.cell(index + 2, 1).number_format = number_format
    workbook.save(path)
    return path


@pytest.mark.parametrize(
    ("number_format", "origin", "step"),
    [
        ("mm:ss.000", 0, 0.0004),
        ("[h]:mm:ss", 0, 0.0004),
        ("h:mm", 0, 43_200),
        ("h:mm AM/PM", 0, 43_200),
        ("yyyy-mm-dd hh:mm:ss.000", 45_000.3, 0.0004),
        ("h:mm", 45_000.3, 43_200),
    ],
)
def test_spreadsheet_times_keep_their_precision(tmp_path, number_format, origin, step):
    seconds = step * np.arange(5)
    path = write_workbook(tmp_path / "log.xlsx", origin + seconds / 86_400, number_format)
    assert_allclose(read(path).numbers("t"), seconds, rtol=0, atol=1e-9)


def test_spreadsheet_dates_keep_their_origin(tmp_path):
    dates = [datetime(2024, 2, 28, 10) + timedelta(days) for days in range(3)]
    table = read(write_workbook(tmp_path / "log.xlsx", dates, "dd/mm/yyyy hh:mm"))
    assert table.unit("t") == "s since 2024-02-28 10:00:00"
    assert_array_equal(table.numbers("t"), [0, 86_400, 172_800])


def test_a_strict_workbook_is_read(tmp_path):
    path = write_workbook(tmp_path / "plain.xlsx", [0.5, 1.5, 4], "General")
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "strict.xlsx", "w") as target:
        for name in source.namelist():
            content = source.read(name).decode()
            for namespace_path in "spreadsheetml/2006/main", "officeDocument/2006/relationships":
                strict_namespace = "purl.oclc.org/ooxml/" + namespace_path.replace("/2006", "")
                content = content.replace(
                    f"schemas.openxmlformats.org/{namespace_path}", strict_namespace
                )
            target.writestr(name, content)
    assert_array_equal(read(tmp_path / "strict.xlsx").numbers("t"), [0.5, 1.5, 4])


def test_mat_struct_arrays_cell_arrays_and_complex_scalars_are_read(tmp_path):
    runs = np.zeros(3, [("level", object), ("trace", object)])
    runs["level"] = [1.5, np.zeros(0), 3.5]
    runs["trace"] = [*np.arange(9.0).reshape(3, 3)]
    cells = np.array([np.arange(3.0), np.arange(5.0)], object)
    savemat(tmp_path / "runs.mat", {"run": runs, "cell": cells, "gain": 2 + 1j})
    table = read(tmp_path / "runs.mat")
    assert table.notes == ()
    assert table.constants == {"gain.real": 2, "gain.imag": 1}
    assert_array_equal(table.numbers("run.level"), [1.5, np.nan, 3.5])
    assert_array_equal(table.numbers("run.2.trace"), [3, 4, 5])
    assert_array_equal(table.numbers("cell.1"), [0, 1, 2])
