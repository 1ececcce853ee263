"""Excel, Parquet and JSON Lines, identifiers, dataset-specific lists, and directories with splits."""

import json
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from common.data.checks import check_table
from common.data.read import read_table
from common.utils.errors import DataError, TercetError
from common.utils.spreadsheet import write_csv
from tests.unit.reader_helpers import (
    create_noise_image,
    encode_image,
    get_labels,
    get_read_problems,
    write_and_read,
    write_image,
)
from tests.unit.reading import pack_record

PETS = [["cat"], ["dog"]]


def write_images(root, *names):
    for seed, name in enumerate(names):
        write_image(root / name, seed)
    return [str(root / name) for name in names]


def write_workbook(path, **rows_by_sheet):
    workbook = openpyxl.Workbook()
    for name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


@pytest.mark.parametrize("directory", ["", "images/"])
@pytest.mark.parametrize(
    "text",
    [
        "id,kind\n7,cat\n8,dog\n",
        "Stock;\n\nkind;Image ID\ncat;7\ndog;8\n",
        "id,kind\n7.0,cat\n8.0,dog\n",
        "sku,kind\n7,cat\n8,dog\n",
        "item,kind\n7,cat\n8,dog\n",
        "path,kind\n7,cat\n8,dog\n",
        "image_id,kind\n7.jpg,cat\n8.png,dog\n",
        "7,cat\n8,dog\n",
    ],
)
def test_read_table_identifiers_resolve_to_unique_files(tmp_path, directory, text):
    paths = write_images(tmp_path, f"{directory}7.jpg", f"{directory}8.png")
    (tmp_path / directory / "7.txt").touch()
    table = write_and_read(tmp_path / "a.csv", text)
    assert (table.inputs.paths, get_labels(table)) == (paths, PETS)


@pytest.mark.parametrize(
    "text", ["id,y\np_0,1\np_1,0\n", "p_0 1\np_1 0\n", "0\t1\tp_0\n1\t0\tp_1\n", "id y\np_0 1\np_1 0\n"]
)
def test_read_table_identifiers_with_numeric_labels_are_images(tmp_path, text):
    paths = write_images(tmp_path, "p_0.jpg", "p_1.jpg")
    table = write_and_read(tmp_path / "a.txt", text)
    assert (table.inputs.paths, get_labels(table)) == (paths, [["1"], ["0"]])


def test_read_table_ambiguous_identifier_requires_path_template(tmp_path):
    paths = write_images(tmp_path, "images/07.jpg", "masks/07.png")
    (problem,) = get_read_problems(tmp_path / "a.csv", "id,kind\n07,cat\n")
    assert "line 2: '07' matches images/07.jpg and masks/07.png. Choose with --path-template" in problem
    table = write_and_read(tmp_path / "a.csv", "ID,kind\n7,images\n", path_template="{kind}/{id:02d}.jpg")
    assert (table.items, table.inputs.paths, get_labels(table)) == (["images/07.jpg"], paths[:1], [["images"]])
    assert write_and_read(tmp_path / "a.txt", "07 1\n", path_template="images/{id}.jpg").inputs.paths == paths[:1]
    assert (
        write_and_read(tmp_path / "p.csv", "item,y\nimages/07.jpg,1\n", path_template="images/{id}.jpg").inputs.paths
        == paths[:1]
    )
    assert "needs the columns sku" in get_read_problems(tmp_path / "a.csv", path_template="{sku}.jpg")[0]
    with pytest.raises(TercetError, match="expected a column in braces"):
        read_table(tmp_path / "a.csv", path_template="images/{id")


def test_read_table_test_list_never_resolves_to_train_directory(tmp_path):
    paths = write_images(tmp_path, "train/1.jpg", "train/2.jpg", "test/1.jpg")
    table = write_and_read(tmp_path / "test.csv", "path\n1.jpg\n2.jpg\n")
    assert table.inputs.paths == [paths[2], f"{tmp_path}/2.jpg"]


def test_read_table_other_case_or_unicode_form_finds_file(tmp_path):
    write_images(tmp_path, "a.png", "Cafe\u0301/B.PNG", "cc.png", "CC.png")
    table = write_and_read(tmp_path / "a.txt", "a.png 0\ncaf\xe9/b.png 1\nCc.png 1\n")
    np.testing.assert_array_equal(check_table(table.take(np.arange(2))).inputs.read_pixels(1), create_noise_image(1))
    if (tmp_path / "cc.png").read_bytes() != (tmp_path / "CC.png").read_bytes():  # a case-sensitive file system
        with pytest.raises(DataError, match=r"both .*CC\.png and .*cc\.png"):
            table.inputs.read_pixels(2)
        with pytest.raises(DataError, match="not found"):
            read_table(tmp_path / "a.txt", is_format_1=True).inputs.read_pixels(1)


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("1 001.Gull/a.jpg\n2 002.Tern/b.jpg\n", [["001.Gull"], ["002.Tern"]]),
        ("1\t001.Gull/a.jpg\n2\t002.Tern/b.jpg\n", [["001.Gull"], ["002.Tern"]]),
        ("1\t001.Gull/a.jpg\t0\n2\t002.Tern/b.jpg\t5\n", [["0"], ["5"]]),
        ("1 001.Gull/a.jpg 0\n2 002.Tern/b.jpg 5\n", [["0"], ["5"]]),
        ("2\n001.Gull/a.jpg 0\n002.Tern/b.jpg 5\n", [["0"], ["5"]]),
        ("2\nimage_name   label\n001.Gull/a.jpg    0\n002.Tern/b.jpg    5\n", [["0"], ["5"]]),
    ],
)
def test_read_table_index_or_count_before_path_is_skipped(tmp_path, text, labels):
    table = write_and_read(tmp_path / "a.txt", text)
    assert (table.items, get_labels(table)) == (["001.Gull/a.jpg", "002.Tern/b.jpg"], labels)


def test_read_table_celeba_attributes_match_csv(tmp_path):
    table = write_and_read(tmp_path / "a.txt", "2\n5_o_Clock Bald \n1.jpg -1  1\n2.jpg  1 -1\n")
    expected = write_and_read(tmp_path / "a.csv", "path,5_o_Clock,Bald\n1.jpg,-1,1\n2.jpg,1,-1\n")
    assert (table.items, get_labels(table)) == (expected.items, get_labels(expected))
    assert [(column.name, column.numbered) for column in table.columns] == [("5_o_Clock", False), ("Bald", False)]


def test_read_table_lst_with_blank_paths_is_not_series(tmp_path):
    assert (
        "line 1: expected an index, the labels and a path"
        in get_read_problems(tmp_path / "a.tsv", "0\t3\t1\t\n1\t4\t0\t\n")[0]
    )


@pytest.mark.parametrize(
    "text",
    [
        "path,y\na.jpg,1\nTotal,1\n",
        "y,path\n1,a.jpg\nTOTAL,\n",
        "a.jpg 1\nb.jpg 1\nTotal 2\n",
        "0\t1\ta.jpg\n\nTotal\t1\n",
    ],
)
def test_read_table_total_row_is_named(tmp_path, text):
    (problem,) = get_read_problems(tmp_path / "a.txt", text)
    assert "line 3" in problem and "a row of totals" in problem


def test_read_table_own_csv_output_round_trips(tmp_path):
    write_csv(tmp_path / "p.csv", ["item", "+kind"], [["-a.jpg", "=1+1"], ["b.jpg", "'tis"]])
    table = read_table(tmp_path / "p.csv")
    assert (table.items, table.columns[0].name, get_labels(table)) == (
        ["-a.jpg", "b.jpg"],
        "+kind",
        [["=1+1"], ["'tis"]],
    )


def test_read_xlsx_titles_numbers_and_other_sheets_match_csv(tmp_path):
    paths = write_images(tmp_path, "7.jpg", "8.jpg")
    rows = [["Spring range"], [], ["id", "kind", "size"], [7, "cat", 3.0], [8.0, "dog"]]
    table = read_table(write_workbook(tmp_path / "a.xlsx", notes=[["file"], ["the photo"]], stock=rows))
    assert (table.inputs.paths, table.lines.tolist()) == (paths, [4, 5])
    assert get_labels(table) == [["cat", "3"], ["dog", None]]
    assert "'a' and 'b' both list images" in get_read_problems(write_workbook(tmp_path / "a.xlsx", a=rows, b=rows))[0]


def test_read_xlsx_formula_uses_cached_value_or_raises(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", a=[["path", "y"], ["a.jpg", "=1+2"]])
    assert "the formula in B2 has no stored result" in get_read_problems(path)[0]
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"</f>", b"</f><v>3</v>"))
    assert get_labels(read_table(tmp_path / "b.xlsx")) == [["3"]]


def test_read_jsonl_typed_values_match_csv(tmp_path):
    records = [
        {"file_name": "a.jpg", "ok": True, "y": None},
        {"tags": ["x", "y"], "file_name": "b.jpg", "y": 2.0, "ok": False},
    ]
    table = write_and_read(tmp_path / "a.jsonl", "\n".join(map(json.dumps, records)))
    expected = write_and_read(tmp_path / "a.csv", "path,ok,y,tags\na.jpg,true,,\nb.jpg,false,2,x|y\n")
    assert (table.items, table.lines.tolist(), get_labels(table)) == (expected.items, [1, 2], get_labels(expected))
    assert "line 2: expected one JSON object" in get_read_problems(tmp_path / "a.jsonl", '{"path": "a.jpg"}\n{"pa\n')[0]


@pytest.mark.parametrize("form", ["path", "bytes", "struct", "struct_without_bytes"])
def test_read_parquet_paths_or_bytes_returns_pixels_and_class_names(tmp_path, form):
    names = ["a.png", "b.png"]
    write_images(tmp_path, *names)
    data = [None if form == "struct_without_bytes" else encode_image(create_noise_image(seed)) for seed in range(2)]
    structs = pa.StructArray.from_arrays([pa.array(data, pa.binary()), pa.array(names)], ["bytes", "path"])
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["dog", "cat"]}}}})}
    columns = {"label": [1, 0], "image": {"path": names, "bytes": data}.get(form, structs)}
    pq.write_table(pa.table(columns, metadata=metadata), tmp_path / "a.parquet", row_group_size=1)
    table = check_table(read_table(tmp_path / "a.parquet"))
    assert (table.items, get_labels(table)) == (["0", "1"] if form == "bytes" else names, PETS)
    np.testing.assert_array_equal(table.take(np.array([1])).inputs.read_pixels(0), create_noise_image(1))


@pytest.mark.parametrize(("name", "message"), [("a.xlsx", "an Excel workbook"), ("a.parquet", "a Parquet file")])
def test_read_table_corrupt_binary_table_raises(tmp_path, name, message):
    assert f"expected {message}" in get_read_problems(tmp_path / name, "path,y\na.jpg,1\n")[0]


def test_read_rec_index_records_are_skipped_and_counted(tmp_path, caplog):
    images = [pack_record(index, index, encode_image(create_noise_image(index))) for index in (1, 2)]
    (tmp_path / "a.rec").write_bytes(pack_record(0, [3, 4], b"") + b"".join(images) + pack_record(3, [1, 3], b""))
    assert get_labels(check_table(read_table(tmp_path / "a.rec"))) == [["1"], ["2"]]
    assert "2 index records without an image" in caplog.text


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize(
    ("directories", "labels"),
    [
        ("test train/cat train/dog", [[None, "test"], ["cat", "train"], ["dog", "train"]]),
        ("Dev/cat Train/cat Train/dog", [["cat", "val"], ["cat", "train"], ["dog", "train"]]),
        ("x/test/all x/train/cat x/train/dog", [[None, "test"], ["cat", "train"], ["dog", "train"]]),
        ("cat/test cat/train dog/train", [["cat", "test"], ["cat", "train"], ["dog", "train"]]),
        ("test_images train_images", [["test"], ["train"]]),
        ("bus car train", [["bus"], ["car"], ["train"]]),
    ],
)
def test_read_table_split_directories_assign_splits(tmp_path, as_list, directories, labels):
    names = [f"{directory}/a.png" for directory in directories.split()]
    write_images(tmp_path, *names)
    table = write_and_read(tmp_path / "a.txt", "\n".join(names)) if as_list else read_table(tmp_path)
    columns = [[column.cells[code] or None for code in column.codes] for column in table.columns]
    columns += [] if table.split_names is None else [table.split_names]
    assert (table.items, [list(row) for row in zip(*columns, strict=True)]) == (names, labels)
    assert "split" not in [column.name for column in table.columns]


@pytest.mark.parametrize("directories", ["extra test train", "extra train/cat train/dog"])
def test_read_directory_split_beside_other_directory_raises(tmp_path, directories):
    write_images(tmp_path, *(f"{directory}/a.png" for directory in directories.split()))
    assert "is a split, but extra beside it is not" in get_read_problems(tmp_path)[0]


def test_read_directory_recognises_content_and_names_other_files(tmp_path, caplog):
    write_images(tmp_path, "a.png", "b", "c.heif", "d.dat")
    for name in ("notes.txt", "Thumbs.db", ".DS_Store"):
        (tmp_path / name).write_text("text")
    assert read_table(tmp_path).items == ["a.png", "b", "c.heif", "d.dat"]
    assert "1 file skipped (not an image in a supported format): notes.txt\n" in caplog.text
    assert read_table(tmp_path, is_format_1=True).items == ["a.png"]


@pytest.mark.parametrize(
    ("name", "text"),
    [("metadata.csv", "file_name,label\na.png,cat\n"), ("metadata.jsonl", '{"file_name": "a.png", "label": "cat"}')],
)
def test_read_directory_metadata_file_gives_labels(tmp_path, caplog, name, text):
    write_images(tmp_path, "a.png", "b.png")
    (tmp_path / name).write_text(text)
    assert get_labels(read_table(tmp_path)) == [["cat"]]
    assert f"1 file skipped (not listed in {name}): b.png" in caplog.text
    assert read_table(tmp_path, is_format_1=True).items == ["a.png", "b.png"]
