"""Several files per data flag, assigned splits, and label vectors."""

import json
import logging

import numpy as np
import pytest
import yaml

from common.config.loading import dump_yaml
from common.config.run import RunConfig
from common.data.read import read_table
from common.model.labels import encode_split
from common.preparation.data_check import summarize_splits
from common.preparation.datasets import read_tables
from common.preparation.heads import create_heads
from common.utils.errors import TercetError
from recipes._cli.parser import Parser
from recipes._cli.training import _build_parser, _collect_overrides
from recipes._recipe import find_recipe
from recipes.evaluate import EvaluateOptions
from tests.unit.test_readers_formats import write_images


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO)
    write_images(tmp_path, *(f"{name}.png" for name in "abcdef"))


def write_files(*texts):
    """Writes `0.csv`, `1.csv`, ... from rows separated by spaces."""
    paths = [RunConfig(data_train=f"{index}.csv").data_train for index in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text.replace(" ", "\n") + "\n")
    return paths


def read_training_labels(paths, **settings):
    """Returns each head's labels as one string, with ? for a missing label."""
    config = RunConfig(data_train=paths, holdout=0, **settings)
    table = read_tables(config)["train"]
    heads, _ = create_heads(config, table)
    labels = encode_split(table, heads, [column.name for column in table.columns]).labels
    return {head.name: " ".join((*head.classes, "?")[index] for index in labels[head.name]) for head in heads}


def read_split_items(**settings):
    return {
        name: "".join(item[0] for item in t.items) for name, t in read_tables(RunConfig(holdout=0, **settings)).items()
    }


def read_evaluated_table(*arguments, load_labels=True):
    options = EvaluateOptions.parse_args(Parser("evaluate", "", ""), ["--model", "run", *map(str, arguments)])
    return options.read_table(load_labels=load_labels)


def parse_training_flags(name, text):
    recipe, argv = find_recipe(name), text.split()
    return _collect_overrides(recipe, _build_parser(recipe, argv).parse(argv))


PETS = "path,pet a.png,cat b.png,dog c.png,dgo"
TICKS, TAGS = "path,sale a.png,x b.png, c.png,x", "path,tags a.png,red|big b.png,red c.png,big d.png,"


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (PETS, "pet,item dog,./c.png ,a.png ?,b.png cat,d.png", {"pet": "cat dog dog cat"}),
        (PETS, "path,size,PET a.png,big,dog d.png,tiny,", {"pet": "dog dog dgo ?", "size": "big ? ? tiny"}),
        (PETS, "c.png,dog d.png,cat", {"pet": "cat dog dog cat"}),
        (
            "0\t0\ta.png 1\t1\tb.png 2\t-1\tc.png",
            "item,task1,task1_confidence a.png,1,0.5 d.png,0,0.6",
            {"task1": "1 1 ? 0"},
        ),
        (TICKS, "path,sale a.png, d.png,x", {"sale": "0 0 1 1"}),
        (TICKS, "path,sale a.png,0 c.png, d.png,", {"sale": "0 0 x ?"}),
        (TICKS, "path,pet a.png,cat d.png,dog", {"sale": "1 0 1 ?", "pet": "cat ? ? dog"}),
        (TAGS, "path,tags b.png, e.png,big", {"big": "1 0 1 0 1", "red": "1 0 0 0 0"}),
        (TAGS, "item,big,big_confidence,red a.png,0,0.9,? e.png,1,0.8,1", {"big": "0 0 1 0 1", "red": "1 1 0 0 1"}),
        ("path,cat,dog a.png,1,0 b.png,0,1 c.png,0,1", "item,label c.png,cat d.png,fox", {"label": "cat dog cat fox"}),
    ],
)
def test_read_tables_several_files_later_label_wins(first, second, expected):
    assert read_training_labels(write_files(first, second)) == expected


def test_read_tables_one_row_per_tag_later_tags_replace_earlier():
    paths = write_files("path,tag a.png,red b.png,red b.png,big c.png,red", "path,tag b.png,big a.png,red a.png,big")
    assert read_training_labels(paths, labels="multi-hot") == {"big": "1 0 1", "red": "0 1 1"}


def test_read_tables_copy_under_another_name_is_relabelled_and_counted(tmp_path, caplog):
    (tmp_path / "copy.png").write_bytes((tmp_path / "c.png").read_bytes())
    paths = write_files(PETS, "path,pet copy.png,dog a.png,cat missing.png,cat d.png,cat")
    assert read_training_labels(paths, skip_bad=True) == {"pet": "cat dog dog cat"}
    assert "4 rows, with 2 inputs in more than one file; later files changed 1 label." in caplog.text


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (PETS, "path,pet d.png,cat a.png,#REF!", "1.csv, line 3, column pet"),
        ("path,pet a.png,cat b.png,#REF!", "path,pet b.png, a.png,dog", "0.csv, line 3, column pet"),
        (PETS, "path,pet z.png,cat", "1.csv, line 2: .*not found"),
        (PETS, "a.png,cat,big b.png,dog,big", "1.csv, line 1: expected 1 label columns"),
        ("0\t0\ta.png 1\t1\tb.png", PETS, "expected class indices as in"),
        ("path,sale a.png,1 b.png,0", "path,sale c.png,1 d.png,", "1.csv, line 3, column sale: .*--blank no"),
    ],
)
def test_read_tables_invalid_file_names_its_location(first, second, message):
    with pytest.raises(TercetError, match=message):
        read_training_labels(write_files(first, second))


def test_run_config_single_path_stays_single(tmp_path):
    assert RunConfig(data_train=["a"]).data_train == RunConfig(data_train="a").data_train == tmp_path / "a"
    stored = yaml.safe_load(dump_yaml(RunConfig(data_train=["a"], data_val=["a", "b"])))
    assert (stored["data_train"], stored["data_val"]) == (f"{tmp_path}/a", [f"{tmp_path}/a", f"{tmp_path}/b"])


def test_training_flags_repeated_lists_accumulate():
    flags = "--data-train a --data-train b c --columns x --columns y --mean 1 --mean 2 --data-val null"
    expected = {"data_train": ["a", "b", "c"], "columns": ["x", "y"], "mean": ["2"], "data_val": None}
    assert parse_training_flags("mlmt", flags) == expected
    assert parse_training_flags("ska", "--teachers a -t_model b --merge.teachers c")["merge"]["teachers"] == [*"abc"]
    assert parse_training_flags("bnm", "--s_dset_path a --s_dset_path b")["data_train"] == ["a", "b"]


@pytest.mark.parametrize(("name", "flag"), [("mlmt", "--image-root"), ("mlmt", "--path-template"), ("ska", "-data")])
def test_training_flags_repeated_single_value_raises(name, flag):
    with pytest.raises(TercetError, match="takes one value for all files, got a and b"):
        parse_training_flags(name, f"{flag} a {flag} b")


def test_read_table_several_files_without_labels_keeps_every_row():
    first, second = write_files(PETS, "path a.png d.png")
    table = read_evaluated_table("--data", first, "--data", second, load_labels=False)
    assert ("".join(item[0] for item in table.items), table.format_location(4)) == ("abcad", f"{second}, line 3")


SPLITS = "path,pet,{} a.png,cat,TRAIN b.png,dog, c.png,dog,UNASSIGNED d.png,cat,Valid e.png,cat,TEST"


@pytest.mark.parametrize("name", ["split", "Set", "subset", "PARTITION"])
def test_read_tables_split_column_assigns_splits(name):
    paths = write_files(SPLITS.format(name))
    assert read_split_items(data_train=paths) == {"train": "abc", "val": "d", "test": "e"}
    assert read_training_labels(paths) == {"pet": "cat dog dog"}
    summary = summarize_splits({"data": paths})
    assert {name: len(table) for name, table in summary.tables.items()} == {"data": 3, "val": 1, "test": 1}


def test_read_tables_set_column_of_classes_is_learnt():
    assert read_training_labels(write_files("path,set a.png,train b.png,tea")) == {"set": "train tea"}


def test_read_tables_split_column_and_flags_never_train_on_assigned_rows(caplog):
    splits, other, corrections = write_files(
        SPLITS.format("split"), "path,pet f.png,cat", "path,pet e.png,dog f.png,cat"
    )
    assert read_split_items(data_train=splits, data_val=other) == {"train": "abc", "val": "f", "test": "e"}
    assert "1 val row left out, since --data-val" in caplog.text
    assert read_split_items(data_train=splits, data_test=splits) == {"train": "abc", "val": "d", "test": "e"}
    assert read_split_items(data_train=[splits, corrections]) == {"train": "abcf", "val": "d", "test": "e"}


def test_read_table_for_evaluation_scores_only_held_out_rows(caplog):
    splits, unlabelled, corrections = write_files(
        SPLITS.format("split"), "path,pet,split a.png,cat,train b.png,,test", "path,pet a.png,dog f.png,cat"
    )
    assert read_evaluated_table("--data", splits).items == ["e.png"]
    assert "Rows used as test data: 1 test; left out: 1 train, 2 unassigned, 1 val." in caplog.text
    assert read_evaluated_table("--data", splits, corrections).items == ["e.png", "f.png"]
    with pytest.raises(TercetError, match="expected labelled rows marked test or val"):
        read_evaluated_table("--data", unlabelled)


def test_read_tables_flat_test_directory_is_reported_not_scored(tmp_path, caplog):
    write_images(tmp_path / "root", "train/cat/1.png", "train/dog/2.png", "test/3.png")
    assert [*read_split_items(data_train="root")] == ["train"]
    assert "1 test row without labels" in caplog.text


def test_read_table_metadata_in_split_directories_gives_labels_and_splits(tmp_path):
    write_images(tmp_path / "root", "train/1.png", "train/2.png", "validation/1.png", "test/1.png")
    (tmp_path / "root/train/metadata.csv").write_text("file_name,pet\n1.png,cat\n2.png,dog\n")
    (tmp_path / "root/validation/metadata.jsonl").write_text('{"pet": "dog", "file_name": "1.png"}\n')
    table = read_table(tmp_path / "root")
    (column,) = table.columns
    assert table.items == ["train/1.png", "train/2.png", "test/1.png", "validation/1.png"]
    assert [column.cells[code] for code in column.codes] == ["cat", "dog", "", "dog"]
    assert table.split_names.tolist() == ["train", "train", "test", "val"]
    assert table.format_location(1) == f"{tmp_path}/root/train/metadata.csv, line 3"


def test_read_table_merged_excel_cells_label_all_their_rows():
    from openpyxl import Workbook

    workbook = Workbook()
    for row in (["Pets"], ["path", "pet"], ["a.png", "cat"], ["b.png"], ["c.png", "dog"], ["d.png"]):
        workbook.active.append(row)
    for area in ("A1:B1", "B3:B4"):
        workbook.active.merge_cells(area)
    workbook.save("a.xlsx")
    assert read_training_labels("a.xlsx") == {"pet": "cat cat dog ?"}


@pytest.mark.parametrize(
    ("vectors", "expected"),
    [
        ([[0, 1, 0], [1, 0, 0], [0, 0, 1], None], {"class ids": "1 0 2 ?"}),
        ([[0.0, 1.0], [1.0, 0.0]], {"class ids": "1 0"}),
        ([[True, True], [False, True], [False, False]], {"class ids_0": "1 0 0", "class ids_1": "1 1 0"}),
    ],
)
def test_read_tables_label_vectors_become_heads(tmp_path, vectors, expected):
    rows = [json.dumps({"path": f"{name}.png", "class_ids": v}) for name, v in zip("abcd", vectors, strict=False)]
    (tmp_path / "a.jsonl").write_text("\n".join(rows))
    assert read_training_labels("a.jsonl", columns=["class_ids"]) == expected


def test_read_tables_one_hot_npz_files_give_one_head():
    inputs = np.random.default_rng(0).normal(size=(4, 5))
    np.savez("a.npz", embeddings=inputs[:3], y=np.eye(3)[[2, 0, 1]])
    np.savez("b.npz", embeddings=inputs[2:], y=np.eye(3)[[0, 1]])
    assert read_training_labels("a.npz") == {"task1": "2 0 1"}
    assert read_training_labels(["a.npz", "b.npz"]) == {"task1": "2 0 0 1"}


def test_read_tables_long_form_channels_follow_training_names():
    train, extra, renamed = write_files(
        "id,time,x,z,label 1,0,.1,.2,a 1,1,.3,.4,a 2,0,.5,.6,b 2,1,.7,.9,b",
        "id,time,z,w,x,label 1,0,2.5,9.5,1.5,a 1,1,4.5,8.5,3.5,a",
        "id,time,x,a,label 1,0,1.5,2.5,a 1,1,3.5,4.5,a",
    )
    table = read_tables(RunConfig(data_train=train, data_val=extra))["val"]
    assert table.inputs.tolist() == [[[1.5, 2.5], [3.5, 4.5]]]
    with pytest.raises(TercetError, match=r"expected the channels x, z as in .*0\.csv, got a, x"):
        read_tables(RunConfig(data_train=train, data_test=renamed))


@pytest.mark.parametrize("has_class", [True, False])
def test_read_table_whole_number_series_is_settled_by_training_length(tmp_path, has_class):
    rng = np.random.default_rng(0)
    np.savez("train.npz", sequences=rng.normal(size=(2, 24)), y=[1, 2])
    np.savetxt("few.tsv", rng.integers(1, 4, (5, 24 + has_class)), "%d", "\t")
    with pytest.raises(TercetError, match="could be the class or the first step"):
        read_evaluated_table("--data", "few.tsv")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/config.yaml").write_text(dump_yaml(RunConfig(data_train="train.npz")))
    table = read_evaluated_table("--data", "few.tsv")
    assert (table.inputs.shape, len(table.columns)) == ((5, 24, 1), has_class)


@pytest.mark.parametrize("item", ["c.png", "c"])
def test_read_tables_predictions_in_other_directory_use_first_image_root(tmp_path, item):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/p.csv").write_text(f"item,pet,pet_confidence\n{item},dog,0.5\n")
    assert read_training_labels([*write_files(PETS), "out/p.csv"]) == {"pet": "cat dog dog"}
