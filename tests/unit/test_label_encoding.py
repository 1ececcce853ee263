"""What label cells mean: the inferred heads, and how they read other files."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from common.certification.certificate import select_certifiable_labels
from common.config.run import RunConfig
from common.data.checks import check_table
from common.data.readers.columns import build_column
from common.data.readers.text import ProblemCollector
from common.data.splits import TRAIN, VAL
from common.data.table import Table
from common.graph.builder import GraphBuilder
from common.graph.graph import BACKBONE
from common.graph.nodes import Dense, UnitNorm
from common.graph.weights import initialize_weights
from common.model.heads import Head
from common.model.labels import encode_labels, encode_split
from common.model.serialization import load_model, save_model
from common.preparation.heads import create_heads
from common.preparation.prepare import prepare_job
from common.utils.errors import TercetError
from tests.unit.reader_helpers import write_image

MULTI_HOT, SINGLE = {"labels": "multi-hot"}, {"labels": "single"}


def create_table(items=None, numbered=False, **columns):
    """Each column is a list of cells, or a string of cells separated by commas."""
    columns = {name: cells.split(",") if isinstance(cells, str) else cells for name, cells in columns.items()}
    rows = np.arange(len(next(iter(columns.values()))))
    items, path = items or rows.tolist(), Path("a.csv")
    problems = ProblemCollector(path)
    built = [build_column(name, cells, rows, rows + 2, problems, numbered=numbered) for name, cells in columns.items()]
    inputs = np.array(items, np.float32)[:, None] + np.arange(3, dtype=np.float32)
    return check_table(Table(path, [f"{item}.png" for item in items], rows + 2, inputs, tuple(built), has_header=True))


def read_labels(train, other=None, **config):
    """Returns, by head, the class names of `other` (default: `train`) joined by commas, with ? for none."""
    heads, _ = create_heads(RunConfig(**config), train)
    split = encode_split(other or train, heads, [column.name for column in train.columns])
    return {h.name: ",".join([*h.classes, "!", "?"][index] for index in split.labels[h.name]) for h in heads}


@pytest.mark.parametrize(
    ("cells", "config", "expected"),
    [
        ("1,,1.0", {}, "1,0,1"),
        ("x,,X,NA", MULTI_HOT, "1,0,1,?"),
        ("✓,-,✔️", {}, "1,0,1"),
        ("TRUE,,true,TRUE", {}, "TRUE,FALSE,TRUE,TRUE"),
        ("yes,,yes", MULTI_HOT, "yes,no,yes"),
        ("a,,a", {}, "1,0,1"),
        ("1,,0", MULTI_HOT, "1,?,0"),
        ("1,,0", {"blank": "no"}, "1,0,0"),
        ("1,1,yes,0,0,No", {}, "1,1,1,0,0,0"),
        ("x,y,", {}, "x,y,?"),
        ("-1,1,", MULTI_HOT, "-1,1,?"),
        ("-1.0,1.0", {}, "-1,1"),
        ("-1,0,1", MULTI_HOT, "?,0,1"),
        ("-1,0,1", {"class_values": ["-1"]}, "-1,0,1"),
        ("-1,0,1", {"missing_values": ["-1"]}, "?,0,1"),
        ("-2,-1,0", {}, "-2,-1,0"),
        ("-1,0,1,2,None,NaN,-", {}, "?,0,1,2,?,?,?"),
        ("Men,men,Men,Women,-,NA,NAN,#N/A", {}, "Men,Men,Men,Women,?,?,?,?"),
        ("None,Mild,none", {"class_values": ["None"]}, "None,Mild,None"),
        ("Men,Men.,Women", {}, "Men,Men,Women"),
        ("a,A,b", {"label_case": "keep"}, "a,A,b"),
        ("a,A,b,B,c,C,d,D,e,E", {}, "a,A,b,B,c,C,d,D,e,E"),
        ("+,-,", {}, "+,-,?"),
        ("'=1+1,b", {}, "=1+1,b"),
        ("Sports Shoes,Casual Shoes,Heels", {}, "Sports Shoes,Casual Shoes,Heels"),
        ("1.0,0.0,-1.0,", {"heads": {"a": {"mapping": {"1.0": "y", 0: "n", "-1.0": "u", None: "n"}}}}, "y,n,u,n"),
    ],
)
def test_create_heads_column_forms_give_expected_labels(cells, config, expected):
    assert read_labels(create_table(a=cells), **config) == {"a": expected}


@pytest.mark.parametrize(
    ("cells", "config", "message"),
    [
        ("0,-1,1", {}, "line 3, column a: '-1' can be .* --class-values -1 or --missing-values -1"),
        ("Mild,None,Severe", {}, "line 3, column a: 'None' can be"),
        ("EU,NA,AS", {}, "'NA' can be"),
        ("x,,x,,maybe", {}, "line 6, column a: expected yes or a blank"),
        ("m,M,f", {}, "--label-case"),
        ("Sports Shoes,Heels", MULTI_HOT, "line 2.*--tag-separator space"),
        ("red;blue,red,blue", SINGLE, "use mlst"),
        ("1,1", MULTI_HOT, "got only '1'"),
        ("1,", {"blank": "missing"}, "got only '1'"),
        ("1,0.5", {}, "line 3, column a: .*fraction"),
        ("1,2,(1)", {}, "line 4, column a: expected one whole number"),
        ("12,4.00638E+12", {}, "line 3, column a: .*4.00638E"),
        *[(f"cat,dog,{error}", {}, "line 4.*spreadsheet error") for error in ("#CALC!", "#NV", "#¡REF!", "#ЗНАЧ!")],
    ],
)
def test_create_heads_ambiguous_or_invalid_column_raises(cells, config, message):
    with pytest.raises(TercetError, match=message):
        read_labels(create_table(a=cells), **config)


@pytest.mark.parametrize("config", [MULTI_HOT, {}])
@pytest.mark.parametrize("template", ["{}|{}", "{}; {}", "{}, {}", "{} {}", "['{}', '{}']"])
def test_create_heads_tag_lists_give_one_head_per_tag(template, config):
    table = create_table(a=["rust", "scab", template.format("rust", "scab"), template.format("scab", "rust"), ""])
    assert read_labels(table, **config) == {"rust": "1,0,1,1,0", "scab": "0,1,1,1,0"}


def test_encode_split_one_row_per_tag_merges_or_raises():
    table = create_table([0, 1, 0, 2], a="rust,rust,scab,scab")
    assert read_labels(table, **MULTI_HOT) == {"rust": "1,1,0", "scab": "1,0,1"}
    with pytest.raises(TercetError, match=r"line 4, column a: .* 0\.png is listed as 'rust' and 'scab'"):
        read_labels(table, **SINGLE)


def test_create_heads_one_hot_columns_give_one_head():
    table = create_table(cat="1,0,0", dog="0,1,0", fox="0,0,1")
    assert read_labels(table, **SINGLE) == read_labels(table) == {"label": "cat,dog,fox"}
    assert read_labels(table, create_table(label="fox,cat")) == {"label": "fox,cat"}
    assert len(read_labels(table, **MULTI_HOT)) == len(read_labels(table, one_hot=False)) == 3
    grouped = create_table(size_s="1,,1", size_l=",1,", new="1,1,0")
    assert read_labels(grouped) == {"size": "s,l,s", "new": "1,1,0"}


def test_create_heads_lst_minus_one_is_missing():
    assert read_labels(create_table(a="-1,0,1", numbered=True)) == {"a": "?,0,1"}
    with pytest.raises(TercetError, match="--class-values -1"):
        read_labels(create_table(a="-1,1", numbered=True), **MULTI_HOT)


def test_create_heads_non_label_columns_are_left_out():
    columns = {"a": ["u", "v"] * 6, "a_confidence": ["0.9"] * 12, "a_accepted": ["yes", "no"] * 6}
    table = create_table(**columns, name=[f"item {row}" for row in range(12)])
    assert list(read_labels(table)) == ["a"]
    assert read_labels(create_table(a="u,v", box="0.5,#REF!"), columns=["a"]) == {"a": "u,v"}


def test_encode_labels_other_file_uses_stored_encoding(tmp_path):
    train = create_table(tag="x,,x", sign="-1,1,1", who="Men,Women,Men")
    job = prepare_job(RunConfig(model="linear"), {TRAIN: train})
    save_model(job.model, tmp_path)
    model = load_model(tmp_path)
    labels = encode_labels(create_table(tag=",", sign="-1,-1", who="WOMEN,n/a"), model.heads, model.columns)
    assert {name: values.tolist() for name, values in labels.items()} == {"tag": [0, 0], "sign": [0, 0], "who": [1, -1]}


def test_create_heads_format_1_keeps_released_reading():
    table = create_table(tag="1,,-1,1", other="0,1,1,NA")
    assert read_labels(table, format=1, **MULTI_HOT) == {"tag": "1,?,?,1", "other": "0,1,1,?"}
    table = create_table(who="Men,men,NA,-1,#NV,a|b", code="4.00638E+12,1,1,1,1,1")
    assert read_labels(table, format=1) == {"who": "Men,men,NA,?,#NV,a|b", "code": "4006380000000,1,1,1,1,1"}


def test_select_certifiable_labels_one_observed_class_is_not_certified():
    heads = [Head(name, "sigmoid", ("0", "1"), name, "tags", offset) for offset, name in enumerate("ab")]
    split = encode_split(create_table(a="1,,1", b="0,1,1"), heads, "ab")
    labels = select_certifiable_labels(heads, split, whole_row=False)
    assert (labels["a"].tolist(), labels["b"].tolist()) == ([-1, -1, -1], [0, 1, 1])
    for selected, whole_row in ((heads, True), (heads[:1], False)):
        with pytest.raises(TercetError, match="'a', got one class and 1 missing"):
            select_certifiable_labels(selected, split, whole_row=whole_row)


def test_prepare_job_from_run_keeps_heads_classes_and_weights(tmp_path):
    old = prepare_job(RunConfig(model="linear"), {TRAIN: create_table(kind="aa,bb,cc", size="s,l,l")}).model
    save_model(old, tmp_path)
    config = RunConfig(model=str(tmp_path), seed=1, keep_heads=True)
    tables = dict.fromkeys((TRAIN, VAL), create_table(kind="CC,dd"))
    job = prepare_job(config, tables)
    assert [head.classes for head in job.model.heads] == [("aa", "bb", "cc", "dd"), ("l", "s")]
    assert [labels.tolist() for labels in job.splits[TRAIN].labels.values()] == [[2, 3], [-1, -1]]
    np.testing.assert_array_equal(job.model.weights["heads.0.weight"][:3], old.weights["heads.0.weight"])
    np.testing.assert_array_equal(job.model.weights["heads.1.weight"], old.weights["heads.1.weight"])
    (head,) = prepare_job(config.model_copy(update={"keep_heads": False}), tables).model.heads
    assert head.classes == ("CC", "dd")


def test_prepare_job_from_adapted_run_keeps_refitted_layers(tmp_path):
    tables = {TRAIN: create_table(kind="aa,bb")}
    model = prepare_job(RunConfig(model="linear"), tables).model
    builder = GraphBuilder.from_graph(model.graph.extract_subgraph([model.graph.stages[BACKBONE]]))
    builder.add(Dense, "refit.0.whiten", units=4)
    builder.add(UnitNorm, "refit.0.embedding")
    graph = builder.build(builder.add(Dense, "refit.0", units=2))
    weights, heads = initialize_weights(graph, 7, {}), (replace(model.heads[0], node="refit.0"),)
    save_model(replace(model, graph=graph, weights=weights, heads=heads), tmp_path)
    result = prepare_job(RunConfig(model=str(tmp_path)), tables).model
    assert result.graph.nodes[-1].inputs == ("refit.0.embedding",)
    np.testing.assert_array_equal(result.weights["refit.0.whiten.weight"], weights["refit.0.whiten.weight"])
    np.testing.assert_array_equal(result.weights["heads.0.weight"], weights["refit.0.weight"])


def test_prepare_job_format_1_matches_released_fingerprints(tmp_path):
    """`--resume` compares these hashes of the rows, labels and heads. Version 0.1.0 computed the expected ones."""
    who, tag, sign = ["Men", "men", "NA", "Women", "-1", "a|b", ""], ["1", ""], ["-1", "1", "NaN"]
    for seed in range(40):
        write_image(tmp_path / f"{seed}.png", seed)
    lines = [f"{row}.png,{who[row % 7]},{tag[row % 2]},{sign[row % 3]}\n" for row in range(40)]
    (tmp_path / "a.csv").write_text("path,who,tag,sign\n" + "".join(lines))
    heads = {"tag": {"kind": "sigmoid"}, "sign": {"kind": "sigmoid"}}
    job = prepare_job(RunConfig(format=1, data_train=tmp_path / "a.csv", model="convnet", holdout=0.3, heads=heads))
    assert [value[:12] for value in job.compute_fingerprints().values()] == [
        "53c2b9f7f6df",
        "e964fa02d7de",
        "ec771f982919",
    ]
