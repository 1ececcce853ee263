"""UCR and `.ts` sequences."""

import numpy as np
import pytest

from tests.unit.reader_helpers import get_labels, get_read_problems, write_and_read

NAN = np.nan
CLEAN = "1\t0.5\t-1.25\t3\n2\t1.5\t2\t4\n"
TS = """# A comment
@problemName Toy
@timeStamps false
@univariate false
@dimensions 2
@classLabel true up down -1
@data
1,2,3:4,?,8:up
5,6:7,8:-1
1,2:3,4:?
"""


@pytest.mark.parametrize("name", ["a.txt", "a.tsv", "a.csv", "a_TRAIN"])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("\t", ","),
        CLEAN.replace("\t", ", "),
        CLEAN.replace("\t", " \t "),
        CLEAN.replace("\t", ";").replace(".", ","),
        CLEAN.replace("\t", " ").replace(".", ","),
        CLEAN.replace("\n", "\t\n").replace("-", "−"),
        "1\t0.5 -1.25 3\n2\t1.5 2 4\n",
        "   1.0000000e+00   5.0000000e-01  -1.2500000e+00   3e0\n   2.0000000e+00   1.5   2   4\n",
        "Readings\n\nclass,t1,t2,t3\n" + CLEAN.replace("\t", ","),
        ",0,1,2,3\n0,1,0.5,-1.25,3\n1,2,1.5,2,4\n",
        "id,0,1,2,Label\n7,0.5,-1.25,3,1\n8,1.5,2,4,2\n",
        '"1","0.5","-1.25","3"\n"2","1.5","2","4"\n',
    ],
)
def test_read_ucr_format_variants_match_clean_file(tmp_path, name, text):
    table = write_and_read(tmp_path / name, text)
    assert (table.kind, table.items, get_labels(table)) == ("sequence", ["0", "1"], [["1"], ["2"]])
    assert table.inputs.dtype == np.float32 and not table.columns[0].numbered
    np.testing.assert_array_equal(table.inputs[..., 0], [[0.5, -1.25, 3], [1.5, 2, 4]])


@pytest.mark.parametrize(("width", "row_count"), [(4, 2), (12, 1)])
def test_read_ucr_range_row_is_header_only_if_long(tmp_path, width, row_count):
    text = ",".join(map(str, range(width))) + "\n1" + ",0.5" * (width - 1)
    assert len(write_and_read(tmp_path / "a.csv", text)) == row_count


def test_read_ucr_nan_values_trims_padding_and_fills_gaps(tmp_path, caplog):
    table = write_and_read(tmp_path / "a.csv", "1,1,2,NaN,NaN,NaN\n1,1,NaN,,7,NaN\n2,NaN,3,4\n")
    np.testing.assert_array_equal(table.inputs[..., 0], [[1, 2, NAN, NAN], [1, 3, 5, 7], [3, 3, 4, NAN]])
    assert "filled 3 missing values in 2 series" in caplog.text


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["-1", "1", "-1.0"], ["-1", "1", "-1"]),
        (["-1", "1", "2"], [None, "1", "2"]),
        (["-1", "-1"], [None, None]),
        (["?", "NaN", "", "#N/A", "3"], [None, None, None, None, "3"]),
        (["walking up", "?", "sitting"], ["walking up", None, "sitting"]),
    ],
)
def test_read_ucr_missing_label_tokens_return_none(tmp_path, cells, expected):
    table = write_and_read(tmp_path / "a.tsv", "".join(f"{label}\t0.5\t1.5\n" for label in cells))
    assert get_labels(table) == [[label] for label in expected]
    assert table.inputs.shape == (len(expected), 2, 1)


@pytest.mark.parametrize("labels", [True, False])
def test_read_ucr_without_class_keeps_first_value(tmp_path, labels):
    table = write_and_read(tmp_path / "a.txt", "0.5 1 2\n1.5 3 4.5\n", load_labels=labels)
    assert (table.columns, table.inputs[..., 0].tolist()) == ((), [[0.5, 1, 2], [1.5, 3, 4.5]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,x,4\n2,1,2,3\n", "line 1: expected a number as value 2, got 'x'"),
        ("1,2,3\n2,1e40,3\n", "line 2: expected finite float32 values in every channel, got an infinite one"),
        ("1,2,3\n2,NaN,NaN\n", "line 2: expected finite float32 values in every channel, got none"),
        ("0.5,1.5,1\n2.5,3.5,2\n", "expected the class first"),
        ("1;1,200;3\n2;4;5\n", "line 1: the comma in '1,200' could mark decimals or thousands"),
        ("".join(f"{row},{row * 7},{row % 2}\n" for row in range(20)), "expected the class first, but the first"),
        ("".join(f"{row},1,0.5\n" for row in range(200)), "200 different values in 200 rows"),
    ],
)
def test_read_ucr_invalid_or_ambiguous_file_raises(tmp_path, text, message):
    (problem,) = get_read_problems(tmp_path / "a.txt", text)
    assert message in problem


@pytest.mark.parametrize("name", ["a.ts", "a.txt"])
def test_read_ts_multichannel_unequal_lengths_pads_and_fills_gaps(tmp_path, name):
    table = write_and_read(tmp_path / name, TS)
    assert (get_labels(table), table.lines.tolist()) == ([["up"], ["-1"], [None]], [8, 9, 10])
    np.testing.assert_array_equal(table.inputs[:2], [[[1, 4], [2, 6], [3, 8]], [[5, 7], [6, 8], [NAN, NAN]]])


def test_read_ts_without_labels_returns_no_columns(tmp_path):
    table = write_and_read(tmp_path / "a.ts", "@classLabel false\n@data\n1,2:3,4\n")
    assert (table.columns, table.inputs.tolist()) == ((), [[[1, 3], [2, 4]]])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (":up", ":left", "line 8, column task1: the class 'left' is not among those of @classLabel"),
        (":up", "", "line 8: expected 2 channels and a class"),
        ("5,6:", "5:", "line 9: expected channels of one length"),
        ("@univariate false", "@equalLength true\n@seriesLength 2", "line 9: expected 2 values"),
        ("@data\n", "", "line 7: expected a .ts tag"),
    ],
)
def test_read_ts_invalid_file_raises(tmp_path, old, new, message):
    (problem,) = get_read_problems(tmp_path / "a.ts", TS.replace(old, new))
    assert message in problem
