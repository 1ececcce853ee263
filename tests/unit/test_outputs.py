"""Overwrite protection, checksums and safe names."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from common.training.feature_cache import get_features_directory, load_or_compute_features
from common.utils.errors import TercetError
from common.utils.files import create_if_missing, load_arrays, save_arrays
from common.utils.names import create_safe_names
from common.utils.outputs import check_replaceable, write_output, write_output_text
from common.utils.spreadsheet import write_csv


def test_write_output_moved_directory_replaces_unmodified_file(tmp_path):
    write_output_text(tmp_path / "a/out.csv", "old")
    path = (tmp_path / "a").rename(tmp_path / "b") / "out.csv"
    write_output_text(path, "new", strict=True)
    assert path.read_text() == "new"


def test_write_output_edit_during_write_keeps_both(tmp_path):
    write_output_text(path := tmp_path / "out.csv", "old")
    (tmp_path / "out.new.csv").write_text("foreign")
    with pytest.raises(TercetError, match=r"out\.new2\.csv"), write_output(path, strict=True) as temporary_path:
        temporary_path.write_text("new")
        path.write_text("edited")
    assert [file.read_text() for file in sorted(tmp_path.glob("out*"))] == ["edited", "foreign", "new"]
    with pytest.raises(TercetError, match="modified"):
        check_replaceable(path, "--out")


def test_write_csv_non_ascii_text_adds_bom_to_identical_unrecorded_file(tmp_path):
    (path := tmp_path / "a.csv").write_bytes("item\r\né\r\n".encode())
    write_csv(path, ["item"], [["é"]], strict=True)
    assert path.read_bytes() == "item\r\né\r\n".encode("utf-8-sig")
    write_csv(path, ["item"], [["e"]], strict=True)
    assert path.read_bytes() == b"item\r\ne\r\n"


@pytest.mark.parametrize(("old", "new"), [(b"\x07" * 8, bytes(8)), (b'"I64"', b'"U64"'), (b'"a"', b'"b"')])
def test_load_arrays_changed_values_dtype_or_name_raises(tmp_path, old, new):
    arrays = {"a": np.frombuffer(b"\x07" * 8, np.int64), "empty": np.zeros((0, 2)), "scalar": np.array(True)}
    save_arrays(arrays, path := tmp_path / "a.safetensors")
    assert load_arrays(path, require_checksum=True)["a"] == load_file(path)["a"] == arrays["a"]
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(TercetError, match="checksum does not match"):
        load_arrays(path)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("offset", [0, 40, -8, -12])
def test_feature_cache_zeroed_block_recomputes(tmp_path, monkeypatch, bf16, offset):
    monkeypatch.setenv("TERCET_CACHE", str(tmp_path))
    features, digests = np.arange(1, 33, dtype=np.float32).reshape(8, 4), np.arange(8, 0, -1, dtype=np.uint64)

    def load_features():
        loader = load_or_compute_features("key", (4,), digests, lambda rows: [features[rows]], bf16=bf16)
        return loader.load(np.arange(8), None)

    load_features()
    (path,) = get_features_directory().glob("key/*.shard")
    content = np.fromfile(path, np.uint8)
    content[offset:][:8] = 0
    content.tofile(path)
    np.testing.assert_array_equal(load_features(), features)


def test_create_if_missing_corrupt_file_is_restored(tmp_path):
    def write(directory):
        directory.mkdir()
        (directory / "a").write_text("sample")

    (create_if_missing(tmp_path / "samples", write) / "a").write_text("simple")
    assert (create_if_missing(tmp_path / "samples", write) / "a").read_text() == "sample"


def test_create_safe_names_unsafe_names_become_distinct():
    expected = {"../../h": "______h", "a/b": "a_b_2", "a_b": "a_b", "a\\b": "a_b_3", "A\0b": "A_b_4", "nul": "_nul"}
    expected |= {"größe 1.5": "größe 1.5", "x" * 300: "x" * 240}
    assert create_safe_names(expected) == expected
