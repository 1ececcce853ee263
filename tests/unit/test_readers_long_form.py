"""Long-form tables and time-stamped `.ts` files."""

import numpy as np
import pytest

from common.data.readers.long_form import is_long_form_header, read_long_form
from common.data.readers.request import ReadRequest
from common.data.readers.text import ProblemCollector
from common.utils.errors import DataError
from tests.unit.reader_helpers import get_labels, get_read_problems, write_and_read

CLEAN = "id,time,x,y,label\na,0,1,5,up\na,1,2,6,up\na,2,3,7,up\na,3,4,8,up\nb,0,0.5,1,down\nb,1,1.5,2,down\n"
EXPECTED = [[[1, 5], [2, 6], [3, 7], [4, 8]], [[0.5, 1], [1.5, 2], [np.nan] * 2, [np.nan] * 2]]
TS_HEADER = "@timeStamps true\n@classLabel true up down\n@data\n"


def read_text(tmp_path, text, *, load_labels=True):
    (path := tmp_path / "a.csv").write_bytes(text.encode())
    return read_long_form(ReadRequest(path, None, load_labels, ProblemCollector(path)))


def replace_times(template):
    header, *rows = (line.split(",") for line in CLEAN.splitlines())
    return "\n".join(map(",".join, [header, *([row[0], template.format(row[1]), *row[2:]] for row in rows)]))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeffReadings\r\n" + CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("id,time", "Series ID,Time (s)").replace("label", "gesture"),
        CLEAN.replace("a,2,3,7,up\n", ""),
        CLEAN.replace("a,2,3,7,up", "a,2.08,NA,,"),
        replace_times("2024-01-31T12:00:0{}Z"),
        replace_times("2024-01-1{}"),
        replace_times("12:0{}:00"),
        "label,y,x,time,id\nup,8,4,3,a\ndown,2,1.5,1,b\nup,5,1,0,a\nup,7,3,2,a\ndown,1,0.5,0,b\nup,6,2,1,a\n",
    ],
)
def test_read_long_form_variants_match_clean_file(tmp_path, text):
    table = read_text(tmp_path, text)
    assert (table.items, get_labels(table)) == (["a", "b"], [["up"], ["down"]])
    np.testing.assert_array_equal(table.inputs, EXPECTED)
    np.testing.assert_array_equal(read_text(tmp_path, text, load_labels=False).inputs, EXPECTED)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("7,up", "7,down", "line 4: expected one label per series, but series 'a' has 'up' on line 2 and 'down'"),
        ("a,2,", "\na,1,", "line 5: series 'a' repeats the time of line 3"),
        ("a,3,", "a,3.5,", "line 5: series 'a' is unevenly spaced"),
        ("a,3,", "a,3000,", "line 5: .* Most steps would be missing"),
        ("a,2,", "a,noon,", "line 4: expected times in one format"),
        ("a,2,3", "a,2,error", "line 4: expected a number such as 1234.5 in column x"),
        ("a,2,", ",2,", "line 4: expected a value in column id"),
        ("7,up", "7", "Row #4"),
    ],
)
def test_read_long_form_invalid_file_raises(tmp_path, old, new, message):
    with pytest.raises(DataError, match=message):
        read_text(tmp_path, CLEAN.replace(old, new))


def test_read_long_form_unnamed_numeric_class_raises(tmp_path):
    with pytest.raises(DataError, match="column gesture is constant in each series"):
        read_text(tmp_path, CLEAN.replace("label", "gesture").replace("up", "1").replace("down", "2"))


@pytest.mark.parametrize(("text", "expected"), [("case_id\tt\tv", True), ("id,t0,t1,label", False), ("id,time", False)])
def test_is_long_form_header_requires_id_time_and_channel(text, expected):
    assert is_long_form_header(text) is expected


@pytest.mark.parametrize("template", ["{}", "2024-01-31 12:00:0{}"])
def test_read_ts_time_stamps_aligns_channels(tmp_path, template):
    rows = "({0},1),({1},2),({3},4):({0},5),({1},6),({2},7),({3},8):up\n({2},0.5),({3},1.5):({2},1),({3},2):down\n"
    table = write_and_read(tmp_path / "a.ts", TS_HEADER + rows.format(*map(template.format, range(4))))
    assert get_labels(table) == [["up"], ["down"]]
    np.testing.assert_array_equal(table.inputs, EXPECTED)


@pytest.mark.parametrize(
    ("row", "message"),
    [("1,2:up", "(time,value) pairs"), ("(0,1),(0,2):up", "repeats the time"), ("(0,1),(2,1),(7,1):up", "unevenly")],
)
def test_read_ts_invalid_time_stamps_raises(tmp_path, row, message):
    (problem,) = get_read_problems(tmp_path / "a.ts", TS_HEADER + row)
    assert "line 4" in problem and message in problem
