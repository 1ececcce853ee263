"""The class column of a series file, and the axes of an `.npz` array."""

import numpy as np
import pytest

from common.data.read import read_table
from common.data.readers.series_layout import orient_sequences
from tests.unit.reader_helpers import get_labels, get_read_problems, write_and_read


def format_rows(rows):
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def write_npz(tmp_path, **arrays):
    np.savez(tmp_path / "a.npz", **arrays)
    return tmp_path / "a.npz"


@pytest.mark.parametrize("load_labels", [True, False])
@pytest.mark.parametrize("row_count", [1, 5, 51, 400])
@pytest.mark.parametrize("kind", ["uniform", "symbols", "walk", "counter"])
def test_read_ucr_unlabelled_whole_numbers_raises(tmp_path, kind, row_count, load_labels):
    values = np.random.default_rng(0).integers(0, 4 if kind == "symbols" else 90, (row_count, 30))
    values = {"walk": (values - 45).cumsum(1), "counter": values.cumsum(1) - values[:, :1]}.get(kind, values)
    (problem,) = get_read_problems(tmp_path / "a.csv", format_rows(values), load_labels=load_labels)
    assert "header" in problem


@pytest.mark.parametrize(("low", "high"), [(0, 10), (-50, 50), (500, 600)])
def test_read_ucr_labelled_whole_numbers_reads_class_first(tmp_path, low, high):
    rng = np.random.default_rng(0)
    values, labels = rng.integers(low, high, (40, 30)), rng.integers(1, 4, (40, 1))
    table = write_and_read(tmp_path / "a.csv", format_rows(np.hstack([labels, values])))
    np.testing.assert_array_equal(table.inputs[..., 0], values)


def test_read_ucr_step_header_keeps_first_value(tmp_path):
    table = write_and_read(tmp_path / "a.csv", "t0,t1,t2\n1,2,3\n2,3,4\n")
    assert (table.columns, table.inputs[..., 0].tolist()) == ((), [[1, 2, 3], [2, 3, 4]])


@pytest.mark.parametrize(
    ("header", "classes"),
    [("", "12"), ("", ["up", "down"]), (format_rows([[*(f"v{step}" for step in range(12)), "gesture"]]), "12345678")],
)
def test_read_ucr_class_last_matches_class_first(tmp_path, header, classes):
    values = np.random.default_rng(0).normal(size=(8, 12)).astype(np.float32)
    rows = [[*row, classes[index % len(classes)]] for index, row in enumerate(values)]
    table = write_and_read(tmp_path / "a.csv", header + format_rows(rows))
    assert get_labels(table) == [[row[-1]] for row in rows]
    np.testing.assert_array_equal(table.inputs[..., 0], values)


def test_read_ucr_one_row_with_whole_last_value_raises(tmp_path):
    (problem,) = get_read_problems(tmp_path / "a.csv", "0.5,1.5,0.1,0.2,0.3,2\n", load_labels=False)
    assert "line 1: the last column could be the class" in problem


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [("x", (48, 3, 200), "f4"), ("sequences", (4, 3, 200), "f4"), ("x", (4, 3, 200), "u1"), ("x", (48, 200), "f4")],
)
def test_read_npz_ambiguous_layout_raises(tmp_path, name, shape, dtype):
    values = np.random.default_rng(0).random(shape).cumsum(-1).astype(dtype)
    (problem,) = get_read_problems(write_npz(tmp_path, **{name: values}))
    assert f"{shape} is ambiguous. Name it" in problem


def test_read_npz_settled_layout_returns_channels_last(tmp_path):
    values = np.random.default_rng(0).normal(size=(4, 20, 3)).astype(np.float32)
    padded = values.copy()
    padded[0, 15:] = np.nan
    for name, array, expected in [
        ("sequences_channels_first", values.swapaxes(1, 2), values),
        ("sequences_channels_last", values.swapaxes(1, 2), values.swapaxes(1, 2)),
        ("sequences", values[..., 0], values[..., :1]),
        ("x", values[:, None, :, 0], values[..., :1]),
        ("x", padded.swapaxes(1, 2), padded),
    ]:
        np.testing.assert_array_equal(read_table(write_npz(tmp_path, **{name: array})).inputs, expected)


def test_read_npz_channels_first_images_returns_same_pixels(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (2, 6, 8, 3), np.uint8)
    table = read_table(write_npz(tmp_path, x=images.transpose(0, 3, 1, 2)))
    np.testing.assert_array_equal(table.inputs.read_pixels(1), images[1])


@pytest.mark.parametrize(
    ("shape", "channel_count", "expected"),
    [((2, 3, 9), 3, (2, 9, 3)), ((2, 3, 9), 9, (2, 3, 9)), ((2, 9), 1, (2, 9, 1))],
)
def test_orient_sequences_channel_count_selects_axis(shape, channel_count, expected):
    assert orient_sequences(np.zeros(shape), channel_count).shape == expected
