"""`.npz` and `.rec` files."""

import struct
import zipfile

import numpy as np
import pytest

from common.data.checks import check_table
from common.data.read import read_table
from common.data.readers.npz import read_arrays
from common.utils.errors import DataError
from tests.unit.reader_helpers import MAGIC, create_noise_image, encode_image, get_labels, get_read_problems
from tests.unit.reading import pack_record


def write_npz(tmp_path, **arrays):
    np.savez(tmp_path / "a.npz", **arrays)
    return tmp_path / "a.npz"


@pytest.mark.parametrize(
    ("labels", "expected", "numbered"),
    [
        ([3, -1], [["3"], ["-1"]], True),
        ([3.0, np.nan], [["3"], ["nan"]], True),
        ([[True, False], [False, False]], [["1", "0"], ["0", "0"]], True),
        (["cat", ""], [["cat"], [None]], False),
        ([b"cat", b"dog"], [["cat"], ["dog"]], False),
    ],
)
def test_read_npz_embeddings_returns_vectors_and_labels(tmp_path, labels, expected, numbered):
    table = read_table(write_npz(tmp_path, embeddings=np.eye(2, 5), labels=labels))
    assert (table.kind, get_labels(table), table.columns[0].numbered) == ("vector", expected, numbered)
    assert table.inputs.dtype == np.float32 and table.inputs.tolist() == np.eye(2, 5).tolist()


def test_read_npz_3d_or_4d_array_returns_sequences_or_images(tmp_path):
    table = read_table(write_npz(tmp_path, X=[[[1.0], [np.nan], [3]], [[4], [np.nan], [np.nan]]]))
    np.testing.assert_array_equal(table.inputs[..., 0], [[1, 2, 3], [4, np.nan, np.nan]])
    assert read_table(write_npz(tmp_path, sequences=create_noise_image())).kind == "sequence"
    np.testing.assert_array_equal(
        read_table(write_npz(tmp_path, x=[create_noise_image(1), create_noise_image(2)])).inputs.read_pixels(1),
        create_noise_image(2),
    )


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.eye(2), "y": [1]}, "expected labels of shape (2,)"),
        ({"x": [[1, 2], [np.nan, 1]]}, "item 1: expected finite"),
        ({"x": np.zeros((2, 5, 8, 8), np.uint8)}, "got uint8 of shape (2, 5, 8, 8)"),
        ({"images": np.zeros((2, 8, 8))}, "got float64"),
        ({"x": np.eye(2), "features": np.eye(2)}, "x and features are ambiguous"),
        ({"x_train": np.eye(2)}, "found x_train"),
    ],
)
def test_read_npz_invalid_or_ambiguous_arrays_raises(tmp_path, arrays, message):
    (problem,) = get_read_problems(write_npz(tmp_path, **arrays))
    assert message in problem


def test_read_npz_pickled_array_raises_without_unpickling(tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    path = write_npz(tmp_path, x=np.eye(1), y=np.array([Payload()]))
    assert "never loaded" in get_read_problems(path)[0]
    assert read_table(path, load_labels=False).columns == ()
    with pytest.raises(DataError, match="never loaded"):
        read_arrays(path)
    assert not (tmp_path / "ran").exists()


def test_read_arrays_valid_archive_returns_arrays_by_name(tmp_path):
    arrays = read_arrays(write_npz(tmp_path, weights=[[1.5]], names=["cat"]))
    assert {name: array.tolist() for name, array in arrays.items()} == {"weights": [[1.5]], "names": ["cat"]}


@pytest.mark.parametrize(
    ("row_count", "message"), [(10**12, "the limit is 17,179,869,184"), (10**9, "has fewer bytes than")]
)
def test_read_npz_oversized_header_raises(tmp_path, row_count, message):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("x.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (row_count, 2)})
    assert message in get_read_problems(tmp_path / "a.npz")[0]


def write_rec(tmp_path, labels, indices=(5, 2), with_idx=False):
    records = [
        pack_record(index, label, encode_image(create_noise_image(index)))
        for index, label in zip(indices, labels, strict=True)
    ]
    (tmp_path / "a.rec").write_bytes(b"".join(records))
    if with_idx:
        (tmp_path / "a.idx").write_text(f"{indices[0]}\t0\n{indices[1]}\t{len(records[0])}\n")
    return tmp_path / "a.rec"


@pytest.mark.parametrize("with_idx", [False, True])
@pytest.mark.parametrize(
    ("labels", "expected"),
    [([3, -1], [["3"], [None]]), ([[3, 0, 1], [-1, 12, 0]], [["3", "0", "1"], [None, "12", "0"]])],
)
def test_read_rec_scalar_or_vector_labels_returns_table(tmp_path, with_idx, labels, expected):
    table = check_table(read_table(write_rec(tmp_path, labels, with_idx=with_idx)))
    assert (table.items, get_labels(table), table.columns[0].numbered) == (["0", "1"], expected, True)
    np.testing.assert_array_equal(table.take(np.array([1])).inputs.read_pixels(0), create_noise_image(2))


def test_read_rec_magic_word_in_record_joins_chunks(tmp_path):
    image = b"abcd" + MAGIC + MAGIC + b"efghi"
    (tmp_path / "a.rec").write_bytes(pack_record(0xCED7230A, [4, 5], image) + pack_record(1, [6, 7], b"x"))
    table = read_table(tmp_path / "a.rec")
    assert (get_labels(table), table.inputs.read_bytes(0)) == ([["4", "5"], ["6", "7"]], image)


def test_read_rec_with_lst_joins_labels_by_index(tmp_path, caplog):
    (tmp_path / "a.lst").write_text("2\t1\t7\tb.png\n9\t0\t0\tunused.png\n5\t3\t8\ta.png\n")
    table = read_table(write_rec(tmp_path, [3, 1]))
    assert (table.items, get_labels(table), caplog.text) == (["a.png", "b.png"], [["3", "8"], ["1", "7"]], "")
    assert get_labels(read_table(write_rec(tmp_path, [3, 2]))) == get_labels(table)
    assert "replace different ones in 1 record." in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.lst", "5\t1\ta.png\n2\t1\tb.png\n5\t0\tc.png\n", "a.lst, line 3: the index 5 is also on line 1"),
        ("a.lst", "5\t1\ta.png\n", "no line is given for the record with the index 2"),
        ("a.idx", "5\t0\n2\t4000\n", "a.idx, line 2: no record starts at byte 4000"),
        ("a.idx", "5\t0\n", "it lists 1 of the 2 records"),
    ],
)
def test_read_rec_mismatched_lst_or_idx_raises(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    (problem,) = get_read_problems(write_rec(tmp_path, [1, 1]))
    assert message in problem


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (MAGIC + struct.pack("<I", 2**29 - 1), "declares 536,870,911 bytes, and the file has 0 left"),
        (MAGIC + struct.pack("<IIfQQ", 24, 2**32 - 1, 0, 0, 0), "4,294,967,295 labels, and the limit is 100,000"),
        (pack_record(0, [1, 2], b"x") * 2 + pack_record(1, [1], b"x"), "item 2: expected 2 labels"),
        (b"not a record", "expected a RecordIO record"),
    ],
)
def test_read_rec_corrupt_file_raises(tmp_path, data, message):
    (tmp_path / "a.rec").write_bytes(data)
    (problem,) = get_read_problems(tmp_path / "a.rec")
    assert message in problem


@pytest.mark.parametrize("kind", ["rec", "npz"])
def test_read_table_random_corruption_returns_table_or_data_error(tmp_path, kind):
    path = write_rec(tmp_path, [[1, 2], [3, 4]]) if kind == "rec" else write_npz(tmp_path, x=np.eye(2), y=[0, 1])
    clean, rng, error_count = path.read_bytes(), np.random.default_rng(0), 0
    for trial in range(400):
        data = np.frombuffer(clean, np.uint8).copy()
        data[rng.integers(len(data), size=2)] = rng.integers(256, size=2)
        path.write_bytes(data[: rng.integers(len(data)) if trial % 4 == 0 else None].tobytes())
        try:
            assert 1 <= len(check_table(read_table(path))) <= 2
        except DataError:
            error_count += 1
    assert error_count > 200
