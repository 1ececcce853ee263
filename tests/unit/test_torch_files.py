"""The readers of PyTorch files and SKA teachers return correct values and never execute code from a file."""

import argparse
import contextlib
import copyreg
import os
import pickle
import struct
import subprocess
import sys
import tracemalloc
import types
import zipfile

import numpy as np
import pytest

from common.interop import torch_files
from common.interop.ska_teachers import read_teacher
from common.interop.torch_files import read_state_dict
from common.runtime.protocol import Runtime
from common.utils import pickles
from common.utils.errors import TercetError
from tests.pickles import (
    create_lstm_weights,
    encode_call,
    encode_global,
    encode_module,
    encode_ordered_dict,
    encode_pickle,
    encode_sav_file,
    encode_tensor,
    encode_value,
)
from tests.reference_layers import run_graph
from tests.support import assert_all_close, assert_close

LAYOUTS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
READERS = pytest.mark.parametrize("read", [read_state_dict, read_teacher])


def write_file(tmp_path, data):
    (path := tmp_path / "file.sav").write_bytes(data)
    return path


def save_with_torch(tmp_path, content, zipped):
    import torch

    torch.save(content, path := tmp_path / "weights.pth", _use_new_zipfile_serialization=zipped)
    return path


@contextlib.contextmanager
def assert_low_peak_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 30 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.needs("torch")
@LAYOUTS
def test_read_state_dict_all_dtypes_and_views_match_torch(tmp_path, zipped):
    import torch

    base = torch.arange(24.0).reshape(4, 6) / 8
    tensors = {"plain": base, "transposed": base.T, "slice": base[1:3, ::2], "expanded": base[0].expand(2, 6)}
    tensors |= {"scalar": torch.tensor(7), "empty": torch.zeros(0, 3), "parameter": torch.nn.Parameter(base + 1)}
    tensors |= {
        str(dtype): base.to(dtype) for dtype in (torch.half, torch.bfloat16, torch.double, torch.int, torch.bool)
    }
    arrays = read_state_dict(save_with_torch(tmp_path, tensors, zipped))
    assert arrays.keys() == tensors.keys()
    for name, expected in tensors.items():
        np.testing.assert_array_equal(arrays[name].astype(float), expected.detach().double().numpy(), name, strict=True)


@pytest.mark.needs("torch")
@LAYOUTS
@pytest.mark.parametrize("key", ["state_dict", "model"])
def test_read_state_dict_training_checkpoint_returns_weights(tmp_path, zipped, key):
    import torch

    weights = torch.nn.BatchNorm1d(3).state_dict()
    checkpoint = {"epoch": 3, "args": argparse.Namespace(lr=0.1), key: weights, "optimizer": {0: torch.ones(2)}}
    assert list(read_state_dict(save_with_torch(tmp_path, checkpoint, zipped))) == list(weights)


def test_read_state_dict_python2_ordered_dict_returns_weights(tmp_path):
    path = write_file(tmp_path, encode_pickle(encode_call("collections.OrderedDict", [["w", encode_tensor([1, 2])]])))
    assert read_state_dict(path)["w"].tolist() == [1, 2]


@pytest.mark.parametrize(("layers", "channels"), [(1, 1), (2, 3)])
def test_read_teacher_sav_file_matches_reference_logits(tmp_path, backend, layers, channels):
    weights = create_lstm_weights(layers, channels=channels)
    model = read_teacher(
        write_file(tmp_path, encode_sav_file(weights, hidden=(encode_tensor(np.ones((layers, 8, 3))),) * 2))
    )
    sequences = np.random.default_rng(0).normal(size=(5, 7, channels)).astype(np.float32)
    logits = backend.create_predictor(model.graph, model.weights, Runtime())(sequences)["fc"]
    assert_close(logits, run_graph(model.graph, weights, sequences)["fc"])  # the stored state is ignored


def test_read_teacher_fresh_process_does_not_import_torch(tmp_path):
    path = write_file(tmp_path, encode_sav_file(create_lstm_weights()))
    code = "import sys, pathlib; from common.interop.ska_teachers import read_teacher\n"
    code += "print(read_teacher(pathlib.Path(sys.argv[1])).heads[0].width, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True).split() == ["4", "False"]


@pytest.mark.needs("torch")
@pytest.mark.parametrize("file_format", ["pickle", "zip", "legacy"])
def test_read_teacher_current_torch_formats_returns_weights(tmp_path, monkeypatch, file_format):
    import torch

    model_class = type("LSTM", (torch.nn.Module,), {"__module__": "model"})
    monkeypatch.setitem(sys.modules, "model", types.SimpleNamespace(LSTM=model_class))
    network = model_class()
    network.lstm, network.fc = torch.nn.LSTM(2, 3, 2, batch_first=True), torch.nn.Linear(3, 4)
    with pytest.warns() if file_format == "legacy" else contextlib.nullcontext():  # the class has no source
        path = (
            write_file(tmp_path, pickle.dumps(network))
            if file_format == "pickle"
            else save_with_torch(tmp_path, network, file_format == "zip")
        )
    assert_all_close(read_teacher(path).weights, {k: v.numpy() for k, v in network.state_dict().items()}, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lstm.weight_ih_l0_reverse": np.zeros((12, 1))}, "unidirectional"),
        ({"fc.bias": np.zeros(5)}, r"'fc.bias' to have the shape \(4,\)"),
        ({"fc.bias": np.full(4, np.nan)}, "finite"),
        ({"fc.weight": np.zeros((1, 3))}, "a layer is empty"),
    ],
)
def test_read_teacher_invalid_weights_raises(tmp_path, change, message):
    with pytest.raises(TercetError, match=message):
        read_teacher(write_file(tmp_path, encode_sav_file(create_lstm_weights() | change)))


def test_read_teacher_unexpected_layers_raises(tmp_path):
    layers = {name: encode_module("torch.nn.modules.linear.Linear") for name in ("lstm", "fc", "fc2")}
    with pytest.raises(TercetError, match="its layers are not"):
        read_teacher(write_file(tmp_path, encode_pickle(encode_module("model.LSTM", modules=layers))))


class MkdirOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@READERS
@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_readers_disallowed_global_raises_without_executing(tmp_path, read, protocol):
    path = write_file(tmp_path, pickle.dumps(MkdirOnUnpickle(tmp_path / "executed"), protocol))
    with pytest.raises(TercetError, match=r"it names '\w+\.mkdir', and code in a file is never run"):
        read(path)
    assert not (tmp_path / "executed").exists()


@pytest.mark.needs("torch")
@LAYOUTS
def test_read_state_dict_global_in_torch_file_raises_without_executing(tmp_path, zipped):
    with pytest.raises(TercetError, match="mkdir"):
        read_state_dict(save_with_torch(tmp_path, {"extra": MkdirOnUnpickle(tmp_path / "executed")}, zipped))
    assert not (tmp_path / "executed").exists()


def test_readers_global_in_attribute_nested_file_or_extension_raises_without_executing(tmp_path):
    payload = pickle.dumps(MkdirOnUnpickle(tmp_path / "executed"), 2)
    nested = encode_call("torch.storage._load_from_bytes", b"B" + struct.pack("<I", len(payload)) + payload)
    tensor_payload = encode_pickle({"w": encode_call("torch._utils._rebuild_tensor_v2", nested, 0, (1,), (1,))})
    copyreg.add_extension(os.mkdir.__module__, "mkdir", 240)
    try:
        extension_payload = pickle.dumps(MkdirOnUnpickle(tmp_path / "executed"), 2)
    finally:
        copyreg.remove_extension(os.mkdir.__module__, "mkdir", 240)
    cases = [
        (read_teacher, encode_sav_file(create_lstm_weights(), note=payload[2:-1]), "mkdir"),
        (read_state_dict, extension_payload, "EXT1"),
    ]
    for read, data, message in [*cases, (read_state_dict, tensor_payload, "mkdir")]:
        with pytest.raises(TercetError, match=message):
            read(write_file(tmp_path, data))
    assert not (tmp_path / "executed").exists()


EXPONENTIAL_TUPLE = b"K\x01" + b"q\x00h\x00\x86" * 200  # a tuple with 2 ** 200 leaves
MALFORMED_FILES = {
    "memo index": b"\x80\x03Nr\xff\xff\xff\xff.",
    "text length": b"\x80\x03X\xff\xff\xff\x7fab.",
    "bytes length": b"\x80\x04\x8e" + struct.pack("<Q", 1 << 40) + b".",
    "byte array length": b"\x80\x05\x96" + struct.pack("<Q", 1 << 40) + b".",
    "frame length": b"\x80\x04\x95" + struct.pack("<Q", 1 << 40) + b"N.",
    "exponential key": b"\x80\x03}" + EXPONENTIAL_TUPLE + b"Ns.",
    "deep key": b"\x80\x03}N" + b"\x85" * 100_000 + b"Ns.",
    "exponential storage": encode_pickle(
        {"w": encode_call("torch._utils._rebuild_tensor", encode_call("torch.FloatStorage", [EXPONENTIAL_TUPLE]), 0)}
    ),
    "exponential name": b"\x80\x04" + EXPONENTIAL_TUPLE + b"h\x00\x93.",
    "shape": encode_pickle({"w": encode_tensor([1], shape=(1 << 20, 1 << 20), strides=(0, 0))}),
    "shape of lists": encode_pickle({"w": encode_tensor([1], shape=([0], 1 << 40), strides=(0, 0))}),
    "offset": encode_pickle({"w": encode_tensor([1, 2], offset=1)}),
    "stride": encode_pickle({"w": encode_tensor([1, 2], strides=(1 << 40,))}),
    "negative stride": encode_pickle({"w": encode_tensor([1, 2], strides=(-1,))}),
    "empty": b"",
    "text": b"hello\n",
}


@READERS
@pytest.mark.parametrize("case", MALFORMED_FILES)
def test_readers_malformed_file_raises_with_bounded_memory(tmp_path, read, case):
    with assert_low_peak_memory(), pytest.raises(TercetError, match=r"file\.sav"):
        read(write_file(tmp_path, MALFORMED_FILES[case]))


def test_read_state_dict_shared_storage_allocates_once(tmp_path):
    first = encode_tensor(np.zeros(20_000)) + b"q\x07"
    path = write_file(
        tmp_path, encode_pickle(encode_ordered_dict({"w": first} | {str(n): b"h\x07" for n in range(2000)}))
    )
    with assert_low_peak_memory():
        assert len(read_state_dict(path)) == 2001


def test_read_state_dict_compressed_archive_raises_without_decompressing(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "w.pth", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("w/data.pkl", bytes(40 << 20))
    with assert_low_peak_memory(), pytest.raises(TercetError, match="compressed"):
        read_state_dict(path)


def test_read_teacher_limit_exceeded_reports_limit(tmp_path, monkeypatch):
    path = write_file(tmp_path, encode_sav_file(create_lstm_weights()))
    monkeypatch.setattr(pickles, "MAX_INSTRUCTIONS", 100)
    with pytest.raises(TercetError, match="limit of 100 instructions"):
        read_teacher(path)
    monkeypatch.setattr(torch_files, "MAX_FILE_BYTES", 1000)
    with pytest.raises(TercetError, match="limit of 1,000 bytes"):
        read_teacher(path)


def fuzz_reader(read, path, iteration_count=400):
    """Asserts that each corrupted copy of `path` is either read or rejected with TercetError."""
    data, rng, rejected_count = path.read_bytes(), np.random.default_rng(0), 0
    fragments = [
        b"",
        b"\xff\xff\xff\x7f",
        b"(",
        b"t",
        b"R",
        b"Q",
        b"N",
        b"]",
        encode_value(1 << 70),
        encode_global("torch.FloatStorage"),
    ]
    for _ in range(iteration_count):
        start = rng.integers(len(data))
        fragment = fragments[rng.integers(len(fragments))] if rng.random() < 0.5 else rng.bytes(1)
        path.write_bytes(data[:start] + fragment + data[start + rng.choice([0, len(fragment), len(fragment), 10**6]) :])
        try:
            read(path)
        except TercetError:
            rejected_count += 1
    assert 0.2 * iteration_count < rejected_count < iteration_count


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_read_teacher_corrupted_file_raises_only_tercet_error(tmp_path):
    fuzz_reader(read_teacher, write_file(tmp_path, encode_sav_file(create_lstm_weights(layers=1, units=1, classes=2))))


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.needs("torch")
@LAYOUTS
def test_read_state_dict_corrupted_file_raises_only_tercet_error(tmp_path, zipped):
    import torch

    fuzz_reader(read_state_dict, save_with_torch(tmp_path, {"a": torch.ones(2, 3), "b": torch.zeros(2).long()}, zipped))
