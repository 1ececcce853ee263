"""The readers of `.params` and symbol files, on valid and corrupted files."""

import contextlib
import json
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common.interop.mxnet.checkpoint import LegacyCheckpoint
from common.interop.mxnet.layers import RULES
from common.interop.mxnet.model_import import MXNET_RESIZE, import_model
from common.interop.mxnet.params import read_params
from common.interop.mxnet.symbol import MAX_BYTES, read_symbol
from common.utils.errors import TercetError
from tests import legacy

pytestmark = pytest.mark.needs("mxnet")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Returns a writable prefix, the bytes of a valid symbol, and the bytes of its parameters in each format."""
    prefix = tmp_path_factory.mktemp("legacy") / "net"
    params = legacy.save_checkpoint(prefix, legacy.build_classifier(3, 2))
    layouts = [
        legacy.serialize_params(params, 0),
        legacy.serialize_params(params, 1),
        Path(f"{prefix}-0000.params").read_bytes(),
    ]
    return prefix, Path(f"{prefix}-symbol.json").read_bytes(), layouts


def import_bytes(prefix, symbol, params):
    Path(f"{prefix}-symbol.json").write_bytes(symbol)
    Path(f"{prefix}-0000.params").write_bytes(params)
    return import_model(LegacyCheckpoint(prefix, 0), (16, 16), MXNET_RESIZE)


def assert_imports_or_raises(prefix, symbol, params):
    tracemalloc.start()
    try:
        with contextlib.suppress(TercetError):
            model = import_bytes(prefix, symbol, params)
            assert {name: array.shape for name, array in model.weights.items()} == {
                name: weight.shape for name, weight in model.graph.weights.items()
            }
            assert all(np.isfinite(array).all() for array in model.weights.values())
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "uint8", "int32", "int8", "int64"])
@pytest.mark.parametrize("numpy_shapes", [False, True])
def test_read_params_each_dtype_matches_mxnet(dtype, numpy_shapes, tmp_path):
    mx, array = legacy.import_mxnet(), np.arange(24).reshape(2, 3, 4).astype(dtype)
    with mx.np_shape(numpy_shapes):
        mx.nd.save(str(tmp_path / "a.params"), {"arg:größe": mx.nd.array(array, dtype=dtype), "b": mx.nd.ones(1)})
    arrays = read_params(tmp_path / "a.params")
    assert list(arrays) == ["größe", "b"]
    assert arrays["größe"].dtype == dtype and np.array_equal(arrays["größe"], array)


def test_read_params_truncated_file_raises(tmp_path):
    data = legacy.serialize_params({"arg:a": np.ones((2, 3), np.float32), "aux:b": np.ones(2, np.float32)}, 1)
    for length in range(len(data)):
        (tmp_path / "a.params").write_bytes(data[:length])
        with pytest.raises(TercetError, match="expected a valid MXNet"):
            read_params(tmp_path / "a.params")


@pytest.mark.parametrize(
    "body",
    [
        struct.pack("<Q", 1 << 60),
        struct.pack("<QIIIiii", 1, 2, 1 << 20, 1 << 20, 1, 0, 0),
        b"\1" + b"\0" * 7 + b"\xff" * 4,
    ],
)
def test_read_params_huge_declared_size_reports_limit(body, tmp_path):
    (tmp_path / "a.params").write_bytes(struct.pack("<QQ", 0x112, 0) + body)
    with pytest.raises(TercetError, match="limit"):
        read_params(tmp_path / "a.params")


def test_read_params_sparse_or_unnamed_arrays_raises(tmp_path):
    mx = legacy.import_mxnet()
    for content, message in (({"a": mx.nd.ones((2, 2)).tostype("csr")}, "sparse"), ([mx.nd.ones(2)], "0 names")):
        mx.nd.save(str(tmp_path / "a.params"), content)
        with pytest.raises(TercetError, match=message):
            read_params(tmp_path / "a.params")


@pytest.mark.parametrize(
    "text", [b"", b"[]", b'{"nodes": [', b"[" * 100_000, b"\xff\xfe", b'{"nodes": [], "heads": [[0, 0]]}'], ids=range(6)
)
def test_read_symbol_invalid_json_raises(text, tmp_path):
    (tmp_path / "a.json").write_bytes(text)
    with pytest.raises(TercetError, match=r"a\.json"):
        read_symbol(tmp_path / "a.json")


def test_read_symbol_oversized_file_reports_limit(tmp_path):
    with (tmp_path / "a.json").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(TercetError, match="limit"):
        read_symbol(tmp_path / "a.json")


def test_import_model_byte_order_mark_is_ignored(files):
    prefix, symbol, layouts = files
    assert (
        import_bytes(prefix, b"\xef\xbb\xbf" + symbol, layouts[2]).graph
        == import_bytes(prefix, symbol, layouts[2]).graph
    )


_EDITS = st.lists(st.tuples(st.integers(0, 1 << 16), st.binary(max_size=8), st.integers(0, 8)), min_size=1, max_size=3)


def corrupt_bytes(data, edits):
    for position, replacement, length in edits:
        start = position % len(data)
        data = data[:start] + replacement + data[start + length :]
    return data


@settings(max_examples=150)
@given(layout=st.integers(0, 2), edits=_EDITS)
def test_import_model_corrupted_params_raises_only_tercet_error(files, layout, edits):
    assert_imports_or_raises(files[0], files[1], corrupt_bytes(files[2][layout], edits))


@given(edits=_EDITS)
def test_import_model_corrupted_json_raises_only_tercet_error(files, edits):
    assert_imports_or_raises(files[0], corrupt_bytes(files[1], edits), files[2][2])


_ATTR_KEYS = (
    "kernel stride pad dilate num_group num_filter num_hidden eps axis dim shape scalar p num_outputs begin end axes"
)
_ATTR_VALUES = [
    "0",
    "-1",
    "1",
    "2",
    "nan",
    "1e400",
    "1e-320",
    "",
    "(0,0)",
    "(1,1)",
    "(-1,)",
    "(0,-1)",
    "(999999999,999999999)",
    "x",
]
_CHANGES = st.one_of(
    st.fixed_dictionaries({"op": st.sampled_from([*RULES, "null", "Custom", "softmax", "MakeLoss"])}),
    st.fixed_dictionaries({"name": st.sampled_from(["data", "input", "normalize", "conv0", "conv0_weight", ""])}),
    st.fixed_dictionaries({"inputs": st.lists(st.tuples(st.integers(0, 30), st.integers(0, 1)), max_size=3)}),
    st.fixed_dictionaries(
        {"attrs": st.dictionaries(st.sampled_from(_ATTR_KEYS.split()), st.sampled_from(_ATTR_VALUES), max_size=6)}
    ),
)


@settings(max_examples=300)
@given(
    changes=st.lists(st.tuples(st.integers(0, 99), st.lists(_CHANGES, min_size=1, max_size=2)), min_size=1, max_size=2)
)
def test_import_model_inconsistent_symbol_raises_only_tercet_error(files, changes):
    content = json.loads(files[1])
    layers = [node for node in content["nodes"] if node["op"] != "null"]
    for index, parts in changes:
        node = layers[index % len(layers)]
        for part in parts:
            node.update(part | {"attrs": node.get("attrs", {}) | part.get("attrs", {})})
    assert_imports_or_raises(files[0], json.dumps(content).encode(), files[2][2])
