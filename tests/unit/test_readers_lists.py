"""Lists of images: `.lst`, `path label`, paths alone, CSV and directories."""

import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common.data.limits import MAX_LINE_LENGTH
from common.data.read import read_table
from common.utils.errors import DataError
from tests.unit.reader_helpers import get_labels, get_read_problems, write_and_read, write_image

LABELS = [["3", "0"], ["10", "1"]]
CLEAN_LST = "0\t3\t0\ta/x y.jpg\n1\t10\t1\tb/2.png\n"
CLEAN_CSV = "path,kind,size\na/x y.jpg,Sports Shoes,3\nb/2.png,Café,10\n"


@pytest.mark.parametrize("name", ["list.lst", "list.txt", "list.tsv"])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN_LST,
        "\ufeff" + CLEAN_LST,
        CLEAN_LST.replace("\n", "\r\n"),
        CLEAN_LST.replace("\n", "\r"),
        "\n" + CLEAN_LST.replace("\n", "\n \t\n\n"),
        CLEAN_LST.rstrip(),
        CLEAN_LST.replace("\t", " \t "),
        CLEAN_LST.replace("\t", " "),
        CLEAN_LST.replace("\n", "\t\n"),
        "# made by hand\n" + CLEAN_LST,
        "0\t3 0\ta/x y.jpg\n1\t10 1\tb/2.png\n",
        "0\t3 0 a/x y.jpg\n1 10 1\tb/2.png\n",
        "7\t3.000000\t0.000000\ta/x y.jpg\n7\t1.0000000e+01\t1.\tb/2.png\n",
        "0\t3,000000\t0,00\ta/x y.jpg\n1\t10\t01\tb/2.png\n",
        '"0"\t"3"\t"0"\t"a/x y.jpg"\n1\t10\t1\t"b/2.png"\n',
    ],
)
def test_read_lst_format_variants_match_clean_file(tmp_path, name, text):
    table = write_and_read(tmp_path / name, text)
    assert table.items == ["a/x y.jpg", "b/2.png"]
    assert table.inputs.paths == [f"{tmp_path}/a/x y.jpg", f"{tmp_path}/b/2.png"]
    assert get_labels(table) == LABELS
    assert [(column.name, column.numbered) for column in table.columns] == [("task1", True), ("task2", True)]
    assert table.columns[0].values == ("3", "10") and not table.has_header


def test_read_lst_empty_cell_or_minus_one_is_missing(tmp_path):
    table = write_and_read(tmp_path / "a.lst", "0\t\t1\ta.jpg\n1\t-1.000000\t\tb.jpg\n2\t4\t-1\tc.jpg\n")
    assert get_labels(table) == [[None, "1"], [None, None], ["4", None]]


def test_read_lst_invalid_rows_reports_lines(tmp_path):
    text = "0\t1\ta.jpg\n\n1\t1\t2\tb.jpg\n2\t0.5\t2\tc.jpg\n3\t1\tcat\td.jpg\nrubbish\n5\t-2\t1e12\te.jpg\n6\t1\t2\n"
    problems = get_read_problems(tmp_path / "a.lst", text)
    expected = [
        "line 1: expected 2 labels, as on line 3, got 1",
        "line 6: expected an index, the labels and a path",
        "line 8: expected an index, the labels and a path",
    ]
    assert len(problems) == len(expected)
    assert all(f"a.lst, {start}" in problem for start, problem in zip(expected, problems, strict=True))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.lst", "0\t0.5\ta.jpg\n1\t2\t3\tb.jpg\n"),
        ("a.txt", "a.jpg 0.5\nb.jpg\n"),
        ("a.csv", "path,x,x\na.jpg,0.5,#REF!\nb.jpg\n"),
    ],
)
def test_read_table_without_labels_ignores_invalid_labels(tmp_path, name, text):
    table = write_and_read(tmp_path / name, text, load_labels=False)
    assert (table.items, table.columns) == (["a.jpg", "b.jpg"], ())


@pytest.mark.parametrize(
    ("text", "items", "labels", "numbered"),
    [
        ("a b.jpg 3\n1 2.jpg 10\n", ["a b.jpg", "1 2.jpg"], [["3"], ["10"]], True),
        ("a,b.jpg\t3\t\nc.JPG\t-1\n", ["a,b.jpg", "c.JPG"], [["3"], ["-1"]], True),
        ("a.jpg 3 0\nb.jpg 10 1\n", ["a.jpg", "b.jpg"], LABELS, True),
        ("a.jpg\t\nb.jpg\t2\n", ["a.jpg", "b.jpg"], [[None], ["2"]], True),
        ("x/a b 3\nx/c 4\n", ["x/a b", "x/c"], [["3"], ["4"]], True),
        ("a.jpg golden retriever\n#1.jpg cat\n", ["a.jpg", "#1.jpg"], [["golden retriever"], ["cat"]], False),
        ('"a b.jpg" 3\n"c.jpg" 4\n', ["a b.jpg", "c.jpg"], [["3"], ["4"]], True),
        ("a.jpg,3\nb.jpg,4\n", ["a.jpg", "b.jpg"], [["3"], ["4"]], True),
        ("x/a\tcat\nx/b.jpg\tcat\n", ["x/a", "x/b.jpg"], [["cat"], ["cat"]], False),
        ("path label\na.jpg 3\nb.jpg 4\n", ["a.jpg", "b.jpg"], [["3"], ["4"]], False),
        ("t/7/a.png\nt\\5\\b.png\n", ["t/7/a.png", "t\\5\\b.png"], [["7"], ["5"]], False),
    ],
)
def test_read_table_path_first_lines_returns_items_and_labels(tmp_path, text, items, labels, numbered):
    table = write_and_read(tmp_path / "list.txt", text)
    assert (table.items, get_labels(table), table.columns[0].numbered) == (items, labels, numbered)


@pytest.mark.parametrize("name", ["a.txt", "a.lst", "a.csv"])
@pytest.mark.parametrize("text", ["x/a.jpg\nx/b.jpg\n", "12 monkeys.jpg\n3 cats.jpg\n", "path\na.jpg\nb.jpg\n"])
def test_read_table_paths_in_one_directory_returns_no_columns(tmp_path, name, text):
    table = write_and_read(tmp_path / name, text)
    assert (table.items, table.columns) == (text.removeprefix("path\n").splitlines(), ())


def test_read_paths_row_without_label_reports_line(tmp_path):
    (problem,) = get_read_problems(tmp_path / "a.txt", "a.jpg 1\nb.jpg\nc.jpg 2\n")
    assert "line 2: expected 1 label" in problem


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_CSV,
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace(",", ";"),
        CLEAN_CSV.replace(",", "\t"),
        CLEAN_CSV.replace(",", " , "),
        CLEAN_CSV.replace("\n", ",,\n"),
        "sep=;\n" + CLEAN_CSV.replace(",", ";"),
        "Image list, spring\n\n" + CLEAN_CSV.replace("\n", "\n,,\n"),
        "Stock,,\n" + CLEAN_CSV.replace("path", "photo"),
        "# " + CLEAN_CSV,
        "File,stock.csv\n" + CLEAN_CSV,
        CLEAN_CSV.replace("path", "PATH"),
        CLEAN_CSV.replace("Sports Shoes", '"Sports\xa0Shoes"').replace("é", "e\u0301"),
        CLEAN_CSV.replace(",3", ",3.0").replace("10", "1E+01"),
        CLEAN_CSV.replace("\nb/", "\npath,kind,size\nb/"),
        ",id,kind,File Name,size\n0,7,Sports Shoes,a/x y.jpg,3\n1,8,Café,b/2.png,10\n",
    ],
)
def test_read_delimited_format_variants_match_clean_file(tmp_path, text):
    table = write_and_read(tmp_path / "a.csv", text)
    assert table.items == ["a/x y.jpg", "b/2.png"]
    assert get_labels(table) == [["Sports Shoes", "3"], ["Café", "10"]]
    assert [(column.name, column.numbered) for column in table.columns] == [("kind", False), ("size", False)]
    assert table.has_header


def test_read_delimited_unusual_class_names_are_unchanged(tmp_path):
    names = ["=1+1", "<b>", "007", "2E5", "m²", "a, b", "None"]
    text = "path,kind\n" + "".join(f'{row}.jpg,"{name}"\n' for row, name in enumerate(names))
    assert get_labels(write_and_read(tmp_path / "a.csv", text)) == [[name] for name in names]


def test_read_delimited_ambiguous_cells_are_not_interpreted(tmp_path):
    table = write_and_read(tmp_path / "a.csv", "path,a,b\n1.jpg,,NA\n2.jpg,-1,1.5\n3.jpg,Men,#REF!\n4.jpg,men,2\n")
    assert get_labels(table) == [[None, "NA"], ["-1", "1.5"], ["Men", "#REF!"], ["men", "2"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,a,b\n1.jpg,x,y\n2.jpg,x\n", "line 3: expected 3 cells, got 2"),
        ("path,a\n1.jpg,x\n2.jpg,x,y\n", "line 3: expected 2 cells, got 3"),
        ("path,a\n1.jpg,x\n,y\n", "line 3, column 1: expected the path"),
        ('path,a\n1.jpg,"x\n2.jpg,y\n3.jpg,z\n', "line 2: the cell extends into"),
        ("path,Kind,kind\n1.jpg,x,y\n", "line 1: columns 2 and 3 are both named"),
        ("path,,b\n1.jpg,x,y\n", "line 2, column 2: this column has no name"),
        ("0,3,a.jpg\n1,4,b.jpg\n", "line 1: expected a header"),
        ("photo,mask\na.jpg,a.png\n", "line 2: several columns contain images"),
        ("number,kind\n1526,cat\n", "no column of image paths"),
        ("path,a\n", "expected rows of data, found none"),
        ("id,a\n", "expected rows of data, found none"),
        ("", "expected rows of data, found none"),
    ],
)
def test_read_delimited_invalid_or_ambiguous_file_raises(tmp_path, text, message):
    (problem,) = get_read_problems(tmp_path / "a.csv", text)
    assert message in problem


@pytest.mark.parametrize(("encoding", "line"), [("utf-16", 1), ("cp1252", 3)])
def test_read_table_non_utf8_encoding_raises(tmp_path, encoding, line):
    (tmp_path / "a.csv").write_bytes(CLEAN_CSV.encode(encoding))
    with pytest.raises(DataError, match=f"line {line}: expected UTF-8"):
        read_table(tmp_path / "a.csv")


def test_read_table_overlong_line_raises(tmp_path):
    (problem,) = get_read_problems(tmp_path / "a.lst", "0\t1\t" + "a" * MAX_LINE_LENGTH)
    assert "line 1: the line exceeds the limit of 16,000,000" in problem


def test_read_table_missing_file_or_spreadsheet_raises(tmp_path):
    with pytest.raises(DataError, match=r"a\.lst: not found"):
        read_table(tmp_path / "a.lst")
    assert "Save the sheet as .xlsx or CSV" in get_read_problems(tmp_path / "a.ods", "PK")[0]


def test_read_table_ascii_locale_resolves_unicode_paths(tmp_path):
    write_image(tmp_path / "猫" / "a b.png")
    write_image(tmp_path / "狗" / "c.png")
    (tmp_path / "a.lst").write_text("0\t1\t猫\\a b.png\n", encoding="utf-8")
    script = (
        "import sys, pathlib; from common.data import checks, read; root = pathlib.Path(sys.argv[1]);"
        "print(ascii([checks.check_table(read.read_table(path)).items for path in (root / 'a.lst', root)]))"
    )
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], env=os.environ | locale, text=True)
    assert output.strip() == ascii([["猫\\a b.png"], ["狗/c.png", "猫/a b.png"]])


@pytest.mark.parametrize("prefix", ["/home/someone/data/", "D:\\data\\", "\\\\server\\data\\"])
def test_read_table_foreign_absolute_paths_resolve_under_image_root(tmp_path, prefix):
    root = tmp_path / "here"
    for name in ("cat/1.png", "dog/1.png", "2.png"):
        write_image(root / name)
    text = f"{prefix}cat/1.png 0\n{prefix}dog/1.png 1\n{prefix}dog/2.png 1\n"
    table = write_and_read(tmp_path / "a.txt", text, image_root=root)
    assert table.inputs.paths == [f"{root}/cat/1.png", f"{root}/dog/1.png", f"{root}/dog/2.png"]
    assert table.items[0] == f"{prefix}cat/1.png"


def test_read_table_ambiguous_image_root_raises(tmp_path):
    write_image(tmp_path / "1.png")
    (problem,) = get_read_problems(tmp_path / "a.txt", "/old/cat/1.png 0\n/old/dog/1.png 1\n", image_root=tmp_path)
    assert "/old/cat/ or /old/dog/" in problem


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["a.png", "b.JPG"], [[], []]),
        (["only/a.png", "only/b.png"], [[], []]),
        (["cat/a.png", "cat/more/b.png", "dog/a.png"], [["cat"], ["cat"], ["dog"]]),
        (["images/cat/a.png", "images/dog/a.png", "loose.png"], [["cat"], ["dog"], [None]]),
        (["n01/images/a.png", "n02/images/a.png"], [["n01"], ["n02"]]),
    ],
)
def test_read_directory_nested_layouts_infers_labels(tmp_path, names, labels):
    for name in [*names, "cat/._a.png", ".ipynb_checkpoints/a.png", "notes.txt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "cat" / "loop").symlink_to(tmp_path)
    table = read_table(tmp_path)
    assert (table.items, get_labels(table)) == (names, labels)


def test_read_directory_two_candidate_class_levels_raises(tmp_path):
    for name in ("day/cat", "day/dog", "night/cat", "night/dog"):
        write_image(tmp_path / name / "a.png")
    with pytest.raises(DataError, match="either level of day/cat and night/cat"):
        read_table(tmp_path)


TOKENS = [*'\t\t\n\n ,;"#:?/\\', "0", "1", "-1", "0.5", "1e999", "a.jpg", "path", "class", "NaN", "@data", "²", "\x0c"]


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(TOKENS), max_size=25), st.sampled_from(["lst", "csv", "txt", "ts"]), st.booleans())
def test_read_table_arbitrary_text_returns_table_or_data_error(tmp_path_factory, tokens, suffix, labels):
    try:
        table = write_and_read(tmp_path_factory.getbasetemp() / f"any.{suffix}", "".join(tokens), load_labels=labels)
    except DataError as error:
        assert error.problems
    else:
        assert {len(table.inputs), len(table.lines), *(len(column.codes) for column in table.columns)} == {len(table)}
