"""Other forms of tag lists, one-hot columns and split columns."""

from dataclasses import replace

import pytest

from common.config.run import RunConfig
from common.data.read import read_table
from common.data.table import group_repeated_rows
from common.preparation.data_check import summarize_splits
from common.utils.errors import TercetError
from tests.unit.reader_helpers import write_image
from tests.unit.test_label_encoding import MULTI_HOT, SINGLE, create_table, read_labels

TAGS = ["red|blue", "red", "blue", "sea green|red"]


@pytest.mark.parametrize("cell", ["red, blue", "RED;blue", "['red', 'blue']", "red/blue", "blue;pink;red"])
def test_tags_other_separator_in_later_file_are_split(cell):
    labels = read_labels(create_table(tags=TAGS), create_table(tags=[cell, "sea_green"]), **MULTI_HOT)
    assert labels == {"blue": "1,0", "red": "1,0", "sea green": "0,1"}


def test_tags_spaces_in_later_file_are_split():
    train = create_table(tags=["red|blue", "red", "blue"])
    assert read_labels(train, create_table(tags=["blue red", "red"]), **MULTI_HOT) == {"blue": "1,0", "red": "1,1"}


def test_tags_mixed_separators_give_one_head_per_tag():
    labels = read_labels(create_table(tags=["red|blue", "red;pink", "blue", "blue, pink"]), **MULTI_HOT)
    assert labels == {"blue": "1,0,1,1", "pink": "0,1,0,1", "red": "1,1,0,0"}


def test_tags_comma_inside_listed_name_is_kept():
    labels = read_labels(create_table(tags=["cat|cat, wild", "cat", "cat, wild"]), **MULTI_HOT)
    assert labels == {"cat": "1,1,0", "cat, wild": "1,0,1"}


def test_tags_numbered_columns_share_heads():
    table = create_table(tag1="red,blue,green", tag2="blue,,red")
    assert read_labels(table, **MULTI_HOT) == {"blue": "1,1,0", "green": "0,0,1", "red": "1,0,1"}


@pytest.mark.parametrize("blank", ["NA", "NaN", "NULL", "None"])
def test_tick_column_exported_blank_means_no(blank):
    assert read_labels(create_table(sale=["1", blank, "1"]), **MULTI_HOT) == {"sale": "1,0,1"}


def test_classes_word_separator_variants_are_merged():
    labels = read_labels(create_table(kind="Flip Flops,Flip Flops,flip_flops,Flip-Flops,Heels"))
    assert labels == {"kind": "Flip Flops,Flip Flops,Flip Flops,Flip Flops,Heels"}


@pytest.mark.parametrize("cells", ["3+3,3+4,4+3,4+4", "a ill,a well,b ill,b well,c ill,c well"])
def test_classes_constant_word_count_are_names(cells):
    assert read_labels(create_table(kind=cells), **SINGLE) == {"kind": cells}


def test_box_and_fold_columns_are_left_out():
    table = create_table(
        kind=["cat", "dog"] * 6, fold=["0", "1", "2"] * 4, box=[f"[{index},2,3,4]" for index in range(12)]
    )
    assert list(read_labels(table)) == ["kind"]


def test_one_hot_rare_zero_row_is_unlabelled():
    table = create_table(cat=["1", "0"] * 10 + ["0"], dog=["0", "1"] * 10 + ["0"])
    assert read_labels(table, **SINGLE) == {"label": "cat,dog," * 10 + "?"}


def test_one_hot_row_with_two_classes_is_located():
    with pytest.raises(TercetError, match=r"line 4: expected one yes in the 2 one-hot columns, got 2"):
        read_labels(create_table(cat="1,0,1,0", dog="0,1,1,1"), **SINGLE)


def test_repeated_rows_other_path_spelling_are_grouped():
    table = replace(create_table(items=[1, 1, 2], tag="a,b,a"), items=["x/a.jpg", ".\\x\\A.JPG", "x/b.jpg"])
    assert group_repeated_rows(table).tolist() == [0, 0, 2]


@pytest.mark.parametrize(
    ("header", "template", "cells"),
    [
        ("path,task1,dataset", "{path},cat,{split}", ("train", "valid", "test")),
        ("path,task1,Usage", "{path},cat,{split}", ("Training", "PublicTest", "PrivateTest")),
        ("path,task1,split", "{path},cat,{split}", ("train_set", "eval", "testing")),
        ("path,task1,split", "{path},cat,{split}", ("train", "val", "hold-out")),
        ("", "{split},{path},cat", ("TRAIN", "VALIDATION", "TEST")),
        ("", "{path},{split},cat", ("train", "val", "test")),
    ],
)
def test_split_column_other_forms_assign_splits(tmp_path, header, template, cells):
    rows = [template.format(path=f"{index}.jpg", split=cell) for index, cell in enumerate(cells)]
    (tmp_path / "a.csv").write_text("\n".join([header, *rows]))
    table = read_table(tmp_path / "a.csv")
    assert table.split_names.tolist() == ["train", "val", "test"]
    assert [(column.name, column.values) for column in table.columns] == [("task1", ("cat",))]


@pytest.mark.parametrize("column", [{"is_valid": "False,True,False"}, {"split": "0,1,2"}, {"set": "train,test,tets"}])
def test_split_column_unknown_coding_raises_unless_columns_are_named(column):
    table = create_table(kind="cat,dog,cat", **column)
    with pytest.raises(TercetError, match=r"can be splits or classes.*--columns"):
        read_labels(table)
    assert read_labels(table, columns=["kind"]) == {"kind": "cat,dog,cat"}


def summarize_lists(directory, *texts, **config):
    for index in range(3):
        write_image(directory / f"{index}.png", seed=index)
    paths = [directory / f"{index}.csv" for index in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text.replace(" ", "\n"))
    return summarize_splits({"data": paths}, RunConfig(**config))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("path,a 0.png,1 1.png,NA", "path,a 2.png,1 0.png,NA", {"a": [0, 0, 1]}),
        ("path,tag1,tag2 0.png,aa,bb 1.png,bb,aa", "path,tag1 0.png,aa 2.png,bb", {"aa": [1, 1, 0], "bb": [0, 1, 1]}),
    ],
)
def test_later_file_replaces_tags(tmp_path, first, second, expected):
    summary = summarize_lists(tmp_path, first, second, **MULTI_HOT)
    assert {column.name: column.codes.tolist() for column in summary.labels["data"]} == expected


def test_check_path_in_two_spellings_with_two_classes_is_reported(tmp_path):
    (problem,) = summarize_lists(tmp_path, "path,kind 0.png,cat 1.png,dog ./0.png,dog", **SINGLE).problems
    assert "is listed as 'cat' and 'dog'" in str(problem)
