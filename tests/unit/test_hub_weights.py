"""Hub repositories and weights files in the forms in which they are published."""

import io
import json
import pickle
import struct
import tarfile
from collections import OrderedDict

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.utils import EntryNotFoundError, GatedRepoError
from safetensors.numpy import save_file

import backends
from common.interop import timm_weights
from common.interop.weight_files import read_weights
from common.utils.errors import TercetError

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


def create_hub_error(error_type, message):
    """Bypasses the constructor, whose arguments differ between the client's releases."""
    error = error_type.__new__(error_type)
    error.args = (message,)
    return error


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A directory that the hub's client serves as every repository."""

    def download(name, filename):
        if not (tmp_path / filename).exists():
            raise create_hub_error(EntryNotFoundError, "404")
        return tmp_path / filename

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    save_file({"weight": VALUES}, tmp_path / "model.safetensors")
    write_config(tmp_path)
    return tmp_path


def write_config(directory, **values):
    (directory / "config.json").write_text(json.dumps({"architecture": "resnet18"} | values))


@pytest.fixture(params=["hub", "file"])
def load_repository(request, repository):
    if request.param == "hub":
        return lambda: timm_weights.load_from_hub("acme/model")
    return lambda: timm_weights.load_from_file(repository / "model.safetensors", "resnet18")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_args": {"output_stride": 8}}, "output_stride=8"),
        ({"model_args": {"act_layer": "silu"}}, "act_layer='silu'"),
        ({"model_args": {"global_pool": ""}}, "global_pool=''"),
        ({"model_args": {"stem_type": "deep"}}, "stem_type='deep'"),
        ({"model_args": {"future_option": 1}}, "future_option=1"),
        ({"global_pool": "max"}, "global_pool='max'"),
        ({"pretrained_cfg": {"input_size": [1, 224, 224]}}, "in_chans=1"),
        ({"pretrained_cfg": {"std": [0, 1, 1]}}, "positive numbers as std"),
        ({"mean": "imagenet"}, "numbers as mean"),
    ],
)
def test_load_repository_different_network_raises(repository, load_repository, values, message):
    write_config(repository, **values)
    with pytest.raises(TercetError, match=message):
        load_repository()


@pytest.mark.parametrize("section", [None, "pretrained_cfg"])
def test_load_repository_equivalent_network_keeps_normalization(repository, load_repository, section):
    values = {"mean": [0.5] * 3, "std": [0.25]}
    model_args = {"output_stride": 32, "act_layer": "ReLU", "drop_path_rate": 0.1, "num_classes": 5}
    write_config(repository, model_args=model_args, **({section: values} if section else values))
    pretrained = load_repository()
    assert (pretrained.mean, pretrained.std) == ((0.5,) * 3, (0.25,) * 3)


def test_load_from_hub_format_1_keeps_released_normalization(repository):
    write_config(repository, mean=[0.5] * 3, model_args={"output_stride": 8})
    assert timm_weights.load_from_hub("acme/model", is_format_1=True).mean == timm_weights.IMAGENET_MEAN


@pytest.mark.needs("torch")
def test_load_from_hub_only_bin_file_reads_it(repository):
    torch = backends.load("torch").torch
    (repository / "model.safetensors").unlink()
    torch.save({"weight": torch.tensor(VALUES).half()}, repository / "pytorch_model.bin")
    weight = timm_weights.load_from_hub("acme/model").arrays["weight"]
    assert (weight.dtype, weight.tolist()) == (np.float32, VALUES.tolist())


def test_load_from_hub_gated_repository_shows_whole_hint(monkeypatch):
    def download(name, filename):
        raise create_hub_error(GatedRepoError, "401 Client Error.\n\nAccess is restricted.\nPlease log in.")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(TercetError, match=r"gated.*Access is restricted\. Please log in\..*HF_TOKEN"):
        timm_weights.load_from_hub("acme/model")


@pytest.mark.needs("torch")
@pytest.mark.parametrize(
    ("code", "dtype"),
    [("BF16", "bfloat16"), ("F16", "float16"), ("F8_E4M3", "float8_e4m3fn"), ("F8_E5M2", "float8_e5m2")],
)
def test_read_weights_safetensors_float_type_matches_torch(code, dtype, tmp_path):
    torch = backends.load("torch").torch
    data = np.arange(256, dtype=np.uint8)
    expected = torch.tensor(data).view(getattr(torch, dtype)).float().reshape(2, -1).numpy()
    header = json.dumps({"weight": {"dtype": code, "shape": expected.shape, "data_offsets": [0, 256]}}).encode()
    (path := tmp_path / "blob").write_bytes(struct.pack("<Q", len(header)) + header + data.tobytes())
    np.testing.assert_array_equal(read_weights(path)["weight"], expected, strict=True)


def write_tar_file(path, torch):
    """Writes PyTorch 0.1's format: `weight` is a parameter, and `column` a strided tensor on a view of its storage."""

    class Parameter:
        def __reduce__(self):
            return torch.nn.Parameter, (...,)

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return "10" if value is ... else "11" if value is NotImplemented else None

    def dump(*values):
        return b"".join(pickle.dumps(value, 2) for value in values)

    storages = dump(1, (1, "cpu", torch.FloatStorage)) + struct.pack("<q", 6) + VALUES.tobytes() + dump([(2, 1, 1, 5)])
    tensors = dump(2, (10, 1, torch.FloatTensor)) + struct.pack("<6q", 2, 2, 3, 3, 1, 0)
    tensors += dump((11, 2, torch.FloatTensor)) + struct.pack("<4q", 1, 2, 3, 1)
    Pickler(content := io.BytesIO(), 2).dump(OrderedDict(weight=Parameter(), column=NotImplemented))
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in {"pickle": content.getvalue(), "tensors": tensors, "storages": storages}.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


@pytest.mark.needs("torch")
def test_read_weights_tar_format_matches_torch(tmp_path):
    torch = backends.load("torch").torch
    write_tar_file(path := tmp_path / "resnet.pth", torch)
    expected = {name: tensor.tolist() for name, tensor in torch.load(path, weights_only=False).items()}
    assert expected == {"weight": VALUES.tolist(), "column": [2, 5]}
    assert {name: array.tolist() for name, array in read_weights(path).items()} == expected
    path.write_bytes(path.read_bytes()[:1600])
    with pytest.raises(TercetError, match="cannot be read as PyTorch weights"):
        read_weights(path)
