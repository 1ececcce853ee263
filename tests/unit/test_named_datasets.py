"""CIFAR and SVHN in their official formats, from a directory and from a local test server."""

import hashlib
import pickle
import tarfile
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat

from common.data import named_datasets
from common.data.named_dataset_formats import read_cifar_pickle
from common.data.named_datasets import DATASETS, get_dataset_files
from common.data.read import read_table
from common.utils.errors import TercetError

IMAGES = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)
PLANES, LABELS = IMAGES.transpose(0, 3, 1, 2).reshape(4, -1), [3, 0, 9, 3]


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server_directory(tmp_path, monkeypatch):
    """Serves a directory on 127.0.0.1 and points every dataset URL at it, so that no test uses the network."""
    (directory := tmp_path / "served").mkdir()
    server = HTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=directory))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/"
    monkeypatch.setattr(
        named_datasets, "DATASETS", {name: replace(dataset, url=url) for name, dataset in DATASETS.items()}
    )
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield directory
    server.shutdown()
    server.server_close()


def write_dataset(name, layout, parent, *, as_archive=False, protocol=2):
    (directory := parent / layout.directory).mkdir(parents=True, exist_ok=True)
    for path in (directory / file for file in layout.file_names):
        if path.suffix == ".mat":
            savemat(path, {"X": np.moveaxis(IMAGES, 0, -1), "y": np.array([[label or 10] for label in LABELS])})
        elif path.suffix == ".bin":
            coarse = [[19] * 4] * (name == "cifar100")
            np.column_stack([*coarse, LABELS, PLANES]).astype(np.uint8).tofile(path)
        else:
            batch = {
                "data": PLANES,
                "fine_labels" if name == "cifar100" else "labels": LABELS,
                "coarse_labels": [19] * 4,
            }
            keys = [key.encode() if protocol > 2 else key for key in batch]
            path.write_bytes(pickle.dumps(dict(zip(keys, batch.values(), strict=True)), protocol))
    if as_archive:
        with tarfile.open(parent / layout.archive, "w:gz") as archive:
            archive.add(directory, directory.name)
        directory.rename(parent / "elsewhere")


def assert_dataset_contents(files, name):
    for split, copies in (("train", 5 if name == "cifar10" else 1), ("test", 1)):
        table = read_table(files[split])
        assert np.array_equal(table.inputs.array, np.concatenate([IMAGES] * copies))
        assert [int(table.columns[0].values[code]) for code in table.columns[0].codes] == LABELS * copies


LAYOUT_CASES = [
    (name, layout_index, as_archive)
    for name in ("cifar10", "cifar100")
    for layout_index in (0, 1)
    for as_archive in (False, True)
]


@pytest.mark.parametrize(("name", "layout_index", "as_archive"), [*LAYOUT_CASES, ("svhn", 0, False)])
def test_get_dataset_files_official_layouts_returns_images(tmp_path, name, layout_index, as_archive):
    write_dataset(
        name,
        DATASETS[name].layouts[layout_index],
        tmp_path / "data",
        as_archive=as_archive,
        protocol=4 if as_archive else 2,
    )
    assert_dataset_contents(get_dataset_files(name, tmp_path / "data"), name)


@pytest.mark.parametrize("name", DATASETS)
def test_get_dataset_files_download_verifies_checksum_and_caches(tmp_path, server_directory, name):
    write_dataset(name, DATASETS[name].layouts[-1], server_directory, as_archive=name != "svhn")
    with pytest.raises(TercetError, match="checksum is wrong"):
        get_dataset_files(name, tmp_path / "data")
    assert not list((tmp_path / "data").iterdir())

    checksums = {
        file: f"md5:{hashlib.md5((server_directory / file).read_bytes()).hexdigest()}"
        for file in DATASETS[name].checksums
    }
    named_datasets.DATASETS[name] = replace(named_datasets.DATASETS[name], checksums=checksums)
    assert_dataset_contents(get_dataset_files(name, tmp_path / "data"), name)
    for file in checksums:
        (server_directory / file).unlink()
    assert_dataset_contents(get_dataset_files(name, tmp_path / "data"), name)
    with pytest.raises(TercetError, match=r"cannot be downloaded.*404"):
        get_dataset_files(name, tmp_path / "other")


@pytest.mark.needs("torch")
def test_datasets_urls_and_checksums_match_torchvision():
    directory = Path(find_spec("torchvision").origin).parent / "datasets"
    source = (directory / "cifar.py").read_text() + (directory / "svhn.py").read_text()
    for dataset in DATASETS.values():
        for file, checksum in dataset.checksums.items():
            assert checksum.removeprefix("md5:") in source.partition(f'"{dataset.url}{file}"')[2][:120]


def test_read_cifar_pickle_python2_batch_returns_images():
    """The official files store keys and pixels as Python 2 strings, which Python 3 cannot write."""
    pixels = PLANES.tobytes()
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x04M\x00\x0c\x86"
    array += b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    array += b"\x89T" + len(pixels).to_bytes(4, "little") + pixels + b"tb"
    content = b"\x80\x02}(U\x04data" + array + b"U\x06labels](K\x03K\x00K\x09K\x03eu."
    assert np.array_equal(pickle.loads(content, encoding="latin-1")["data"], PLANES)
    images, labels = read_cifar_pickle(content, 10)
    assert np.array_equal(images, IMAGES)
    assert labels.tolist() == LABELS


def test_get_dataset_files_disallowed_pickle_global_raises_without_executing(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    write_dataset("cifar100", DATASETS["cifar100"].layouts[1], tmp_path)
    (tmp_path / "cifar-100-python/test").write_bytes(pickle.dumps({b"data": Payload()}))
    with pytest.raises(TercetError, match="never run"):
        get_dataset_files("cifar100", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("content", "cause"), [(bytes(3000), "whole number"), (b"\x0a" * 3073, "0 to 9"), (b"", "")])
def test_get_dataset_files_corrupted_after_caching_raises(tmp_path, content, cause):
    write_dataset("cifar10", DATASETS["cifar10"].layouts[0], tmp_path)
    get_dataset_files("cifar10", tmp_path)
    (tmp_path / "cifar-10-batches-bin/data_batch_2.bin").write_bytes(content)
    with pytest.raises(TercetError, match=f"data_batch_2.bin: .*{cause}"):
        get_dataset_files("cifar10", tmp_path)


def test_get_dataset_files_catsdogs_without_directories_raises(tmp_path):
    with pytest.raises(TercetError, match="train and test"):
        get_dataset_files("catsdogs", tmp_path)
