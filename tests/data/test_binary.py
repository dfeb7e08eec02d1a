import wave
from datetime import datetime

import numpy as np
import openpyxl
import pytest
from numpy.testing import assert_array_equal
from scipy.io import savemat

from gajax.data import read


@pytest.fixture
def workbook(tmp_path):
    def write_workbook(**sheets):
        workbook = openpyxl.Workbook()
        for title, rows in sheets.items():
            sheet = workbook.create_sheet(title)
            for row in rows:
                sheet.append(row)
        workbook.save(tmp_path / "run.xlsx")
        return tmp_path / "run.xlsx"

    return write_workbook


def test_xlsx_title_units_dates_and_notes_sheet_are_parsed(workbook):
    rows = [["Run 7"], [], ["t", "y"], [None, "(V)"]]
    rows += [[datetime(2024, 1, 5), 1.234], [datetime(2024, 1, 5, 0, 1), None]]
    table = read(workbook(About=[["Logged by", "Ada"]], Run=rows))
    assert_array_equal(table.numbers("t"), [0, 60])
    assert_array_equal(table.numbers("y"), [1.234, np.nan])
    assert (table.unit("y"), table.locate_row(1)) == ("V", "row 6 of run.xlsx")


def test_xlsx_decimal_comma_applies_only_to_text_cells(workbook):
    path = workbook(Run=[["y"], [1.234], ["0,5"], ["2,5"]])
    assert_array_equal(read(path, decimal=",").numbers("y"), [1.234, 0.5, 2.5])
    with pytest.raises(ValueError, match="in row 2"):
        read(path).numbers("y")


def test_xlsx_table_offset_from_first_cell_is_detected(workbook):
    assert read(workbook(Run=[[], [None, "x", "y"], [None, 1, 2], [None, 3, 4]])).names == (
        "x",
        "y",
    )


def test_sheet_is_selected_by_name_or_number(workbook):
    path = workbook(A=[["y"], [1], [2]], B=[["y"], [3], [4]])
    assert read(path, sheet="B").numbers("y")[0] == read(path, sheet=2).numbers("y")[0] == 3
    with pytest.raises(ValueError, match=r"several sheets.*'A', 'B'.*sheet=\"A\""):
        read(path)
    with pytest.raises(ValueError, match="has no sheet 'C'"):
        read(path, sheet="C")


def test_mat_vectors_scalars_structs_and_matrices_are_read(tmp_path):
    variables = {"u": [[1, 2, 3]], "k": 2.5, "s": {"y": [4, 5, 6]}, "m": np.eye(3, 2), "who": "Ada"}
    savemat(tmp_path / "run.mat", variables)
    table = read(tmp_path / "run.mat")
    assert table.names == ("u", "s.y", "m.1", "m.2")
    assert_array_equal(table.numbers("m.2"), [0, 1, 0])
    assert table.constants == {"k": 2.5}
    assert "ignored 'who'" in table.notes[0]


def test_npz_columns_and_constants_are_read(tmp_path):
    np.savez(tmp_path / "run.npz", y=[[1], [2]], dt=0.1)
    table = read(tmp_path / "run.npz")
    assert_array_equal(table.numbers("y"), [1, 2])
    assert table.constants == {"dt": 0.1}


def test_npz_never_unpickles(tmp_path):
    np.savez(tmp_path / "run.npz", y=np.array([{}], object))
    with pytest.raises(ValueError, match=r"Cannot read run\.npz as an npz file"):
        read(tmp_path / "run.npz")


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_wav_samples_are_normalized(tmp_path, width):
    samples = np.array([-1, 0.5, 0, -0.25]) * 2 ** (8 * width - 1) + 128 * (width == 1)
    with wave.open(str(tmp_path / "run.wav"), "wb") as wav_file:
        wav_file.setparams((2, width, 8000, 0, "NONE", ""))
        frames = [int(sample).to_bytes(width, "little", signed=width > 1) for sample in samples]
        wav_file.writeframes(b"".join(frames))
    table = read(tmp_path / "run.wav")
    assert table.to_frame().to_dict("list") == {
        "t": [0, 1 / 8000],
        "y1": [-1, 0],
        "y2": [0.5, -0.25],
    }
    assert table.unit("t") == "s"


@pytest.mark.parametrize("ending", ["xlsx", "mat", "npz", "wav"])
@pytest.mark.parametrize("content", [b"", b"x,y\n1,2\n"])
def test_corrupt_binary_file_raises(tmp_path, ending, content):
    (tmp_path / f"run.{ending}").write_bytes(content)
    with pytest.raises(ValueError, match=f"Cannot read run.{ending} as"):
        read(tmp_path / f"run.{ending}")
