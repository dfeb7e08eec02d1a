import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gajax.data import fast_csv, read

CLEAN = "t,u,y\n0,1.5,1200.25\n1,-2.5,3.125\n2,0.25,7\n"
VALUES = [[0, 1.5, 1200.25], [1, -2.5, 3.125], [2, 0.25, 7]]
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
NAN = np.nan


@pytest.fixture
def read_text(tmp_path):
    def write_and_read(content, **options):
        path = tmp_path / "run.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(path, **options)

    return write_and_read


def to_matrix(table):
    return np.column_stack([table.numbers(name) for name in table.names])


FORMAT_VARIANTS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "no final newline": CLEAN.strip(),
    "padded": CLEAN.replace(",", " , "),
    "quoted": "\n".join('"' + line.replace(",", '","') + '"' for line in CLEAN.split()),
    "spaces": CLEAN.replace(",", "   "),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": SEMICOLONS,
    "decimal commas and spaces": SEMICOLONS.replace(";", " "),
    "quoted decimal commas": 't,u,y\n0,"1,5","1200,25"\n1,"-2,5","3,125"\n2,"0,25",7\n',
    "thousands points": SEMICOLONS.replace("1200", "1.200"),
    "thousands commas": CLEAN.replace("1200.25", '"1,200.25"'),
    "typographic minus": CLEAN.replace("-", "−"),
    "fortran exponent": CLEAN.replace("1.5", "0.15D+01"),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "trailing commas below the header": CLEAN.replace("\n", ",\n").replace("y,", "y"),
    "title": "Run 7, 5 January\nRate,100\n\n" + CLEAN,
    "comments": "# by hand, 1, 2\n" + CLEAN.replace("\n1,", "\n# pause, a, b, c\n1,"),
    "commented header": "# " + CLEAN.replace(",", " "),
    "group names": "Clock,Input,Output\n" + CLEAN,
    "units": CLEAN.replace("y\n", "y\ns,V,°C\n"),
    "blank rows": CLEAN.replace("\n1,", "\n\n,,\n1,") + ",,\n\n",
    "footer": CLEAN + "Total,-0.75,1210.375\nEnd of data\n",
}


@pytest.mark.parametrize("variant", FORMAT_VARIANTS)
def test_format_variants_parse_to_same_table(read_text, variant):
    table = read_text(FORMAT_VARIANTS[variant])
    assert table.names == ("t", "u", "y")
    assert_array_equal(to_matrix(table), VALUES)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_units_are_decoded_in_each_encoding(read_text, encoding):
    table = read_text("t (µs),T [°C]\n1,2\n3,4\n".encode(encoding))
    assert [table.unit(name) for name in table.names] == ["µs", "°C"]


@pytest.mark.parametrize(
    ("content", "options", "names", "values"),
    [
        ("1,2\n3,4\n", {}, ("c1", "c2"), [[1, 2], [3, 4]]),
        ("Run A\n1.5,2\n3,4\n", {}, ("c1", "c2"), [[1.5, 2], [3, 4]]),
        ("1,\n3,4\n5,6\n", {}, ("c1", "c2"), [[1, NAN], [3, 4], [5, 6]]),
        ("t,220,230\n1,2,3\n4,5,6\n", {}, ("t", "220", "230"), [[1, 2, 3], [4, 5, 6]]),
        ("0,1\n3,4\n", {"header": True}, ("0", "1"), [[3, 4]]),
        ("9,9\nx,y\n3,4\n", {"skip": 1}, ("x", "y"), [[3, 4]]),
        ("x,y\n3,4\n", {"header": False}, ("c1", "c2"), [[3, 4]]),
        ("x:y\n3:4\n", {"separator": ":"}, ("x", "y"), [[3, 4]]),
        ("t (s)  y (V)\n3  4\n", {}, ("t (s)", "y (V)"), [[3, 4]]),
        ("y\n1,5\n2,5\n", {"decimal": ","}, ("y",), [[1.5], [2.5]]),
        ("y\n1\n\n3\n", {}, ("y",), [[1], [NAN], [3]]),
        (
            "x,y\nNA,nan\n1,inf\n2,\nNaN,\n",
            {},
            ("x", "y"),
            [[NAN, NAN], [1, np.inf], [2, NAN], [NAN, NAN]],
        ),
        ("x\ty\n1\t1,234\n", {"decimal": "."}, ("x", "y"), [[1, 1234]]),
        ("x;y\n1;1,234\n", {}, ("x", "y"), [[1, 1.234]]),
        ("x,on\n1,TRUE\n2,FALSE\n", {}, ("x", "on"), [[1, 1], [2, 0]]),
        ("温度,y\n1,2\n".encode("shift_jis"), {"encoding": "shift_jis"}, ("温度", "y"), [[1, 2]]),
    ],
)
def test_layouts_and_options_give_expected_table(read_text, content, options, names, values):
    table = read_text(content, **options)
    assert table.names == names
    assert_array_equal(to_matrix(table), values)


def test_notes_units_and_line_numbers_are_reported(read_text):
    table = read_text("Title\nt;y\n(ms);(V)\n0;0,5\n\n1;1,5\nSum;2\n")
    assert (table.unit("t"), table.unit("y")) == ("ms", "V")
    assert table.locate_row(1) == "line 6 of run.csv"
    assert table.notes[1:] == (
        "separator: semicolon",
        "decimal mark: comma",
        "names: line 2",
        "units: line 3",
        "skipped: line 1",
        "not data: line 7",
        "blank: line 5",
    )


def test_a_group_called_total_is_data(read_text):
    assert len(read_text("kind,y\nfree,1\nfree,2\ntotal,3\ntotal,4\n")) == 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,y\n1,high\n2,3\n", "'y' has 'high' in line 2 of run.csv, which is not a number"),
        ("x,y\n1,2\n2,1_0\n", "'1_0' in line 3"),
        ("x,y\n1,2\n2,#DIV/0!\n", "'#DIV/0!' in line 3"),
        ("x;y\n1;0,5\n2;1,5\n3;2.5\n", "'2.5' in line 4 .* with a decimal comma"),
        ("x\ty\n1\t1,234\n", r'decimals or thousands. Use gajax.read\(path, decimal=","\)'),
        ("z;x;y\n0,5;1;1.234\n", "'1.234' in line 2 .* decimals or thousands"),
        ("x,y,y\n1,2,3\n", r"2 columns named 'y' in run.csv.*columns=\{'y': 1\}"),
        ("x,Y\n1,2\n", "no column 'y' in run.csv. Its columns are 'x', 'Y'"),
    ],
)
def test_invalid_column_raises_only_when_accessed(read_text, content, message):
    table = read_text(content)
    assert table.numbers("x")[0] == 1
    with pytest.raises(ValueError, match=message):
        table.numbers("y")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "run.csv is empty"),
        ("x,y\n", "run.csv has no rows of numbers"),
        (CLEAN + "3,4\n4,5,6\n", "Line 5 of run.csv has 2 fields, but the table has 3"),
        (CLEAN + "3,4,5,6\n", "Line 5 of run.csv has 4 fields"),
        ("y\n1,5\n2,5\n", r'Line 1 .* line 2 has 2 fields.*decimal=","'),
        ("x,y\n1,5,2,5\n2,5,3,5\n", r"2 names.*4 fields.*skip=1, header=False"),
        ('x,y,note\n1,2,"a\n3,4,b\n', "line 2 of run.csv: a quote is never closed"),
        ("at 1 the level was 2\nat 2 the level was 3\n", "is not a table"),
        (b"\x00\x01\x81\x02", r"is not text.*encoding="),
    ],
)
def test_malformed_text_raises(read_text, content, message):
    with pytest.raises(ValueError, match=message):
        read_text(content)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"separator": ";;"}, "separator=';;' must be one character"),
        ({"decimal": "comma"}, "decimal='comma' must be"),
        ({"header": 3}, "header=3 must be True or False"),
        ({"skip": -1}, "skip=-1 must be a number of lines"),
        ({"date_order": "iso"}, "date_order='iso' must be"),
        ({"encoding": "klingon"}, "is not text in klingon"),
        ({"sheet": 1}, "sheet= does not apply"),
    ],
)
def test_invalid_options_raise(read_text, options, message):
    with pytest.raises(ValueError, match=message):
        read_text(CLEAN, **options)


def test_invalid_paths_raise(tmp_path):
    with pytest.raises(ValueError, match=r"There is no file .*absent.csv"):
        read(tmp_path / "absent.csv")
    with pytest.raises(ValueError, match="Cannot open"):
        read(tmp_path)
    with pytest.raises(ValueError, match=r"Cannot read \.xls files"):
        read(tmp_path / "old.xls")
    with pytest.raises(ValueError, match="requires the path of a file, not a dict"):
        read({})


LONG = np.random.default_rng(0).normal(size=(2500, 3)) * [1, 1e-5, 1e12]
LINES = [",".join(map(repr, row)) for row in LONG.tolist()]


def create_long_text(changes=None, end="\n"):
    lines = [(changes or {}).get(row, line) for row, line in enumerate(LINES)]
    return "Title\nt,u,y\n" + "\n".join(lines) + end


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: text,
        lambda text: text.replace("\n", ",\r\n") + "\r\n",
        lambda text: text.replace("Title\n", " Title \r\n").replace(",", " ") + "  ",
        lambda text: text.replace(",", "; ").replace(".", ","),
        lambda text: text.replace(",", "  ").replace("\n", "\n "),
        lambda text: text.encode("utf-16"),
        lambda text: b"\xfe\xff" + text.encode("utf-16-be"),
        lambda text: text.replace("Title", "Title °C").encode("cp1252"),
    ],
)
def test_long_files_take_the_fast_path_and_are_exact(read_text, reformat, monkeypatch):
    monkeypatch.delattr("gajax.data.text.create_table")
    table = read_text(reformat(create_long_text()))
    assert_array_equal(to_matrix(table), LONG)
    assert table.locate_row(2499) == "line 2502 of run.csv"


@pytest.mark.parametrize(
    "content",
    [
        create_long_text({2400: "1,2,"}),
        create_long_text({2400: "nan,nan,nan"}),
        create_long_text({2400: ""}),
        create_long_text({2400: "# pause"}),
        create_long_text({2400: "1,high,3"}),
        create_long_text(end="\nTotal,1,2\n"),
        create_long_text(end="\nnan,nan,nan\n\n"),
        create_long_text({2400: "#1,2,3"}).replace("\n", "\na,").replace("a,#", "#a,").strip("a,"),
    ],
    ids=["gap", "nan", "blank", "comment", "word", "total", "nan at the end", "commented row"],
)
def test_long_files_agree_with_the_row_by_row_reader(read_text, content, monkeypatch):
    table = read_text(content)
    monkeypatch.setattr(fast_csv, "_read_frame", lambda *_: None)
    reference = read_text(content)
    assert_array_equal(table.numbers("y"), reference.numbers("y"))
    assert table.locate_row(2450) == reference.locate_row(2450)


def test_multiline_header_drops_no_row_of_long_file(read_text):
    assert_array_equal(
        to_matrix(read_text(create_long_text().replace("t,u,y", 't,u,"y\n(V)"'))), LONG
    )


@pytest.mark.parametrize("line", ["1,2", "1,2,3,4"])
def test_ragged_line_in_long_file_raises(read_text, line):
    with pytest.raises(ValueError, match=r"Line 2403 of run\.csv has"):
        read_text(create_long_text({2400: line}))
