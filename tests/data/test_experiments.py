import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from gajax.data import load_experiments, read

LINE = {"x": [1, 2, 3, 4], "y": [3, 6, 9, 12]}


def load_single_table(data, **options):
    (table,) = load_experiments(data, **options)
    return table


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (np.array([100, 200], np.int16), [100, 200]),
        (np.array([0.1, 2], np.float32), [float(np.float32(0.1)), 2]),
        (np.array([True, False]), [1, 0]),
        (np.array([[1], [2]]), [1, 2]),
        (np.ma.masked_equal([3, 999], 999), [3, np.nan]),
        (pd.Series([3, None], dtype="Int64"), [3, np.nan]),
        (pd.Series([True, None], dtype="boolean"), [1, np.nan]),
        (pd.Series([3, 4], dtype="category"), [3, 4]),
        ([0.1, None, np.inf], [0.1, np.nan, np.inf]),
        (["1.5", " 2"], [1.5, 2]),
    ],
)
def test_columns_become_float64(column, expected):
    numbers = load_single_table({"y": column}).numbers("y")
    assert_array_equal(numbers, np.array(expected, np.float64), strict=True)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.ones((4, 2)), r"'y' of the data has shape \(4, 2\).*'x' \(4,\)"),
        ([1, 2, 3], r"'x' \(4,\), 'y' \(3,\)"),
        ([1], r"'x' \(4,\), 'y' \(1,\)"),
        ([[1], [2, 3], [4], [5]], r"'y' has '\[1\]' in row 0"),
        ([1j, 2, 3, 4], "'y' has '1j' in row 0 of the data, which is complex"),
        ([1, 2, "high", 4], "'y' has 'high' in row 2 of the data"),
    ],
)
def test_invalid_column_raises_only_when_accessed(y, message):
    table = load_single_table(LINE | {"y": y})
    assert_array_equal(table.numbers("x"), LINE["x"])
    with pytest.raises(ValueError, match=message):
        table.numbers("y")


def test_invalid_cell_outside_selected_rows_is_ignored():
    assert load_single_table({"y": ["high", 2]}, rows=slice(1, None)).numbers("y") == [2]


def test_renamed_columns_set_the_length():
    table = load_single_table({"a": [1, 2, 3], "b": [1, 2, 3], "c": [5, 6]}, columns={"y": "c"})
    assert_array_equal(table.numbers("y"), [5, 6])


def test_input_arrays_are_not_cached_or_mutated():
    data = {"y": np.array([1.0, 2.0])}
    load_single_table(data).numbers("y")[:] = 0
    data["y"] *= 2
    assert_array_equal(load_single_table(data).numbers("y"), [2, 4])


def test_frames_are_read_by_position():
    table = load_single_table(pd.DataFrame(LINE, index=pd.Index([7, 6, 5, 4], name="n")))
    assert table.names == ("x", "y", "n")
    assert table.to_frame().to_dict("list") == LINE | {"n": [7, 6, 5, 4]}


def test_structured_array_fields_become_columns():
    assert load_single_table(np.array([(1, 2.5)], [("x", int), ("y", float)])).numbers("y") == [2.5]


def test_to_frame_keeps_text_and_duplicate_names():
    frame = load_single_table(pd.DataFrame([[1, "a", 2]], columns=["y", "kind", "y"])).to_frame()
    assert list(frame) == ["y", "kind", "y"]
    assert frame.iloc[0].tolist() == [1, "a", 2]


def test_columns_option_renames_columns_and_constants():
    data = {"Time (sec)": [0], "u": [1], "Heater": [2], "y": [3], "gtau": 35.0}
    table = load_single_table(data, columns={"t": 0, "u": "Heater", "g": "gtau"})
    assert table.names == ("t", "u", "y")
    assert table.numbers("u") == [2]
    assert (table.get_original_name("u"), table.unit("t"), table.unit("y")) == (
        "Heater",
        "sec",
        None,
    )
    assert table.constants == {"g": 35.0}


def test_names_can_be_swapped():
    assert_array_equal(
        load_single_table(LINE, columns={"x": "y", "y": "x"}).numbers("x"), LINE["y"]
    )


@pytest.mark.parametrize("data", [LINE, [LINE, LINE]])
def test_list_of_column_mappings_creates_one_experiment_each(data):
    tables = load_experiments(data, columns=[{"z": "x"}, {"z": "y"}])
    assert [table.label for table in tables] == ["0", "1"]
    assert [table.numbers("z")[0] for table in tables] == [1, 3]


def test_by_and_rows_preserve_line_numbers(tmp_path):
    path = tmp_path / "run.csv"
    path.write_text("Subject,y\n3.0,1\nv1.0,2\n3,3\nv1.0,4\n3,5\n")
    first_experiment, second_experiment = load_experiments(
        read(path), by="Subject", rows=slice(1, None)
    )
    assert (first_experiment.label, second_experiment.label) == ("3", "v1.0")
    assert_array_equal(first_experiment.numbers("y"), [3, 5])
    assert (len(second_experiment), second_experiment.locate_row(0)) == (1, "line 5 of run.csv")


def test_by_splits_multiple_tables_on_original_column_name():
    data = {"Run": [2.0, 1.0], "y": [1, 2]}
    tables = load_experiments([data, data], by="Run", columns={"run": "Run"})
    assert [table.label for table in tables] == ["0/2", "0/1", "1/2", "1/1"]
    assert tables[3].locate_row(0) == "row 1 of experiment 1"


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "list of experiments is empty"),
        (np.ones(3), {}, "Cannot use the data, which is of type ndarray"),
        (LINE, {"columns": ["x", "y"]}, "must be a dict such as"),
        ([LINE] * 2, {"columns": [{}] * 3}, "2 experiments but 3 dicts"),
        (LINE, {"columns": {"u": "U"}}, "no column 'U' in the data. Its columns are 'x', 'y'"),
        (LINE, {"columns": {"u": 2}}, "no column at index 2 .* from 0 to 1"),
        (LINE, {"rows": 3}, "rows=3 must be a slice"),
        (LINE, {"rows": slice(0.5, 2)}, "must be a slice of integers"),
        (LINE, {"by": "run"}, "no column 'run'"),
        ({"run": [1, np.nan]}, {"by": "run"}, "'run' is empty in row 1 of the data"),
    ],
)
def test_invalid_options_raise(data, options, message):
    with pytest.raises(ValueError, match=message):
        load_experiments(data, **options)


def test_loading_dict_imports_only_numpy(pytestconfig):
    script = (
        "import sys; from gajax.data import load_experiments\n"
        "load_experiments({'y': [1, None]})[0].numbers('y')\n"
        "assert not {'jax', 'pandas', 'scipy', 'openpyxl'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=pytestconfig.rootpath)
