"""Tests that holdout, validation, test and calibration rows are new to a model and its ancestors."""

import io
from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image

from common.certification.independence import select_calibration_rows, select_evaluation_rows
from common.config.run import RunConfig
from common.data.array_signatures import compute_array_signatures
from common.data.checks import check_table
from common.data.copies import SeenRows, Usage, find_copies, group_copies
from common.data.read import read_table
from common.data.signatures import find_matches
from common.data.splits import LABELLED, TARGET, TEST, TRAIN, VAL, Split
from common.preparation.holdout import drop_seen_rows, sample_new_holdout, sample_student_holdout, separate_splits
from common.utils.errors import TercetError

COUNT = 60


def encode_jpeg(pixels, quality=95):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def add_comment(data):
    return data[:2] + b"\xff\xfe\x00\x04hi" + data[2:]


ENCODERS = {
    "original": encode_jpeg,
    "comment": lambda pixels: add_comment(encode_jpeg(pixels)),
    "quality": lambda pixels: encode_jpeg(pixels, 70),
    "resized": lambda pixels: encode_jpeg(cv2.resize(pixels, (96, 96))),
}


@pytest.fixture(scope="module")
def select_rows(tmp_path_factory):
    """Returns a function that builds a table from ranges of image indices, by encoder name."""
    directory, rng, lines = tmp_path_factory.mktemp("copies"), np.random.default_rng(0), ["path,label"]
    images = [cv2.resize(rng.integers(0, 256, (5, 5, 3), np.uint8), (64, 64)) for _ in range(COUNT)]
    for name, encode in ENCODERS.items():
        for index, pixels in enumerate(images):
            (directory / f"{name}_{index}.jpg").write_bytes(encode(pixels))
            lines.append(f"{name}_{index}.jpg,{'ab'[index % 2]}")
    (directory / "all.csv").write_text("\n".join(lines))
    table = check_table(read_table(directory / "all.csv"))
    offsets = {name: index * COUNT for index, name in enumerate(ENCODERS)}
    return lambda **ranges: table.take(np.array([offsets[name] + row for name in ranges for row in ranges[name]]))


def to_seen(table, usage=Usage.TRAINED):
    return SeenRows.from_digests(table.digests, usage, table.signatures)


def get_indices(table):
    return [int(item.removesuffix(".jpg").split("_")[1]) for item in table.items]


@pytest.mark.parametrize("name", ENCODERS)
def test_select_calibration_rows_copies_are_refused_unless_skipped(select_rows, name):
    seen = to_seen(select_rows(original=range(20)))
    table = select_rows(**{name: range(10, 60)})
    with pytest.raises(TercetError, match="10 of the 50 were used"):
        select_calibration_rows(table, seen, skip_seen=False)
    assert get_indices(select_calibration_rows(table, seen, skip_seen=True)) == list(range(20, 60))


def test_select_calibration_rows_single_inexact_match_is_dropped(select_rows):
    table = select_rows(quality=range(19, 60))
    selected = select_calibration_rows(table, to_seen(select_rows(original=range(20))), skip_seen=False)
    assert get_indices(selected) == list(range(20, 60))


@pytest.mark.parametrize("has_signatures", [True, False])
def test_select_calibration_rows_single_added_comment_is_refused(select_rows, has_signatures):
    train = select_rows(original=range(20))
    seen = to_seen(train) if has_signatures else SeenRows.from_digests(train.digests)
    with pytest.raises(TercetError, match="1 of the 41 were used"):
        select_calibration_rows(select_rows(comment=range(19, 60)), seen, skip_seen=False)


def test_select_evaluation_rows_drops_only_rows_seen_with_labels(select_rows):
    seen = to_seen(select_rows(original=range(10))).merge(to_seen(select_rows(original=range(30)), Usage.UNLABELLED))
    assert get_indices(select_evaluation_rows(select_rows(resized=range(40)), seen)) == list(range(10, 40))
    assert get_indices(select_evaluation_rows(select_rows(original=range(10)), seen)) == list(range(10))


def test_separate_splits_copies_stay_on_one_side(select_rows):
    table = select_rows(**dict.fromkeys(ENCODERS, range(COUNT)))
    tables = separate_splits(RunConfig(), {TRAIN: table})
    assert len(tables[VAL]) == 24
    assert not set(get_indices(tables[VAL])) & set(get_indices(tables[TRAIN]))


def test_separate_splits_format_1_ignores_signatures(select_rows):
    table = select_rows(original=range(COUNT), quality=range(COUNT))
    tables = separate_splits(RunConfig(format=1), {TRAIN: table, TEST: table, VAL: table})
    assert len(tables[VAL]) == len(tables[TEST]) == 120
    tables = separate_splits(RunConfig(format=1), {TRAIN: table})
    assert set(get_indices(tables[VAL])) & set(get_indices(tables[TRAIN]))


def test_separate_splits_validation_without_new_rows_is_replaced_by_holdout(select_rows):
    tables = {TRAIN: select_rows(original=range(COUNT)), VAL: select_rows(quality=range(20))}
    tables = separate_splits(RunConfig(keep="best"), tables)
    assert (len(tables[TRAIN]), len(tables[VAL])) == (54, 6)


def test_drop_seen_rows_keeps_target_rows_and_ancestor_validation_rows(select_rows):
    ancestors = to_seen(select_rows(original=range(10, 15)))
    ancestors = ancestors.merge(to_seen(select_rows(original=range(15, 20)), Usage.VALIDATED))
    tables = {
        TRAIN: select_rows(original=range(10)),
        LABELLED: select_rows(original=[59]),
        TARGET: select_rows(original=range(30, 60)),
        VAL: select_rows(quality=range(25)),
        TEST: select_rows(resized=range(60)),
    }
    splits = drop_seen_rows(RunConfig(), {name: Split(table) for name, table in tables.items()}, ancestors)
    assert get_indices(splits[VAL].table) == list(range(15, 25))
    assert get_indices(splits[TEST].table) == list(range(25, 59))


@pytest.mark.parametrize(
    ("trained_count", "validated_count", "expected_rows", "expected_count"),
    [(30, 10, range(40, 60), 4), (50, 10, range(50, 60), 10), (60, 0, range(0), 0)],
)
def test_holdout_with_ancestor_excludes_its_rows(
    select_rows, trained_count, validated_count, expected_rows, expected_count
):
    ancestors = to_seen(select_rows(original=range(trained_count + validated_count)), Usage.VALIDATED)
    ancestors = ancestors.merge(to_seen(select_rows(original=range(trained_count))))
    table, config = select_rows(quality=range(COUNT)), RunConfig(holdout=0.21)
    for mask in (
        sample_new_holdout(config, table, [], ancestors),
        sample_student_holdout(config, table, np.arange(COUNT) % 2, ancestors),
    ):
        assert mask.sum() == expected_count
        assert set(np.flatnonzero(mask)) <= set(expected_rows)


def test_group_copies_many_similar_images_are_distinct(select_rows):
    table = select_rows(original=range(COUNT))
    signatures = np.repeat(table.signatures[:1], COUNT, axis=0)
    signatures[:, :-2] += np.random.default_rng(0).normal(0, 0.05, (COUNT, 118))
    table = replace(table, signatures=signatures)
    assert len(np.unique(group_copies(table, probable=True))) == COUNT
    seen, new_rows = to_seen(table.take(np.arange(40))), table.take(np.arange(40, 60))
    assert not find_copies(new_rows, seen, ignore_similar=True).is_copy.any()
    with pytest.raises(TercetError, match="--exact-copies-only"):
        select_calibration_rows(new_rows, seen, skip_seen=True)


@pytest.mark.parametrize("shape", [(200, 12), (200, 768), (200, 100, 3)])
@pytest.mark.parametrize("rounding", ["float16", 4, 2])
def test_find_matches_rounded_arrays_returns_originals(shape, rounding):
    values = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    copies = values.astype(np.float16) if rounding == "float16" else values.astype(np.float64).round(rounding)
    matches = find_matches(compute_array_signatures(copies.astype(np.float32)), compute_array_signatures(values[:100]))
    assert matches.tolist() == [*range(100), *[-1] * 100]


def test_compute_array_signatures_padding_has_no_effect():
    values = np.random.default_rng(0).normal(size=(3, 30, 2)).astype(np.float32)
    padded = np.pad(values, [(0, 0), (0, 50), (0, 0)], constant_values=np.nan)
    np.testing.assert_allclose(compute_array_signatures(padded), compute_array_signatures(values), atol=1e-6)


def test_find_matches_integer_rows_one_step_apart_returns_no_match():
    values = np.tile(np.arange(0, 160, 10, dtype=np.float32), (2, 1))
    values[1, 0] += 1
    signatures = compute_array_signatures(values)
    assert find_matches(signatures[:1], signatures[1:]) == [-1]
