"""Named datasets: located in a directory or downloaded, then cached as `.npz` files for `read_table`."""

import hashlib
import tarfile
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TypeAlias

import numpy as np

from common.data.named_dataset_formats import read_cifar_binary, read_cifar_pickle, read_svhn
from common.utils.arrays import Array
from common.utils.console import log
from common.utils.errors import TercetError, format_suggestion
from common.utils.files import get_cache_directory, save_npz

MAX_FILE_BYTES = 500_000_000

_Reader: TypeAlias = Callable[[bytes, int], tuple[Array, Array]]


@dataclass(frozen=True)
class DatasetLayout:
    """One official distribution of a dataset: file names by split, at the top level, in `directory` or in `archive`."""

    read: _Reader
    files: Mapping[str, Sequence[str]]
    directory: str = ""
    archive: str = ""

    @property
    def file_names(self) -> list[str]:
        return [name for names in self.files.values() for name in names]


@dataclass(frozen=True)
class NamedDataset:
    """A dataset, with the checksum of each file to download from `url`."""

    class_count: int
    layouts: tuple[DatasetLayout, ...]
    url: str
    checksums: Mapping[str, str]


def _create_cifar(class_count: int, subdirs: Sequence[str], train: list[str], test: str, md5: str) -> NamedDataset:
    files = {"train": train, "test": [test]}
    binary_files = {split: [f"{name}.bin" for name in names] for split, names in files.items()}
    binary = DatasetLayout(read_cifar_binary, binary_files, subdirs[0], f"cifar-{class_count}-binary.tar.gz")
    python = DatasetLayout(read_cifar_pickle, files, subdirs[1], f"cifar-{class_count}-python.tar.gz")
    return NamedDataset(class_count, (binary, python), _CIFAR_URL, {python.archive: f"md5:{md5}"})


# The URLs and checksums are those that torchvision uses; a test compares them.
_CIFAR_URL, _SVHN_URL = "https://www.cs.toronto.edu/~kriz/", "http://ufldl.stanford.edu/housenumbers/"
_CIFAR10_MD5, _CIFAR100_MD5 = "c58f30108f718f92721af3b95e74349a", "eb9058c3a382ffc7106e4002c42a8d85"
_SVHN_CHECKSUMS = {
    "train_32x32.mat": "md5:e26dedcc434d2e4c54c9b2d4a06d8373",
    "test_32x32.mat": "md5:eb5a983be6a315427106f1b164d9cef3",
}
_SVHN_LAYOUT = DatasetLayout(read_svhn, {"train": ["train_32x32.mat"], "test": ["test_32x32.mat"]})
_BATCHES = [f"data_batch_{index}" for index in range(1, 6)]
DATASETS = {
    "cifar10": _create_cifar(10, ["cifar-10-batches-bin", "cifar-10-batches-py"], _BATCHES, "test_batch", _CIFAR10_MD5),
    "cifar100": _create_cifar(100, ["cifar-100-binary", "cifar-100-python"], ["train"], "test", _CIFAR100_MD5),
    "svhn": NamedDataset(10, (_SVHN_LAYOUT,), _SVHN_URL, _SVHN_CHECKSUMS),
}


def get_dataset_files(name: str, data_dir: Path | None = None) -> dict[str, Path]:
    """Returns the paths of the dataset's `train` and `test` splits.

    Args:
        name: A key of `DATASETS`, or `catsdogs`, which has one directory per class and cannot be downloaded.
        data_dir: Contains the official files, or is the download destination. Existing files are not verified.

    Raises:
        TercetError: The name is unknown, the download fails, or a file is corrupt.
    """
    if name == "catsdogs":
        return _get_split_directories(data_dir)
    if name not in DATASETS:
        raise TercetError(f"Unknown dataset {name!r}. {format_suggestion(name, [*DATASETS, 'catsdogs'])}")
    dataset, directory = DATASETS[name], data_dir or get_cache_directory() / "downloads"
    if not (match := _find_layout(dataset, directory) or _find_layout(dataset, directory / name)):
        _download_dataset(dataset, directory)
        match = _find_layout(dataset, directory)
        assert match
    layout, location = match
    sources = [location] if location.is_file() else [location / file for file in layout.file_names]
    cache_key = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in sources]
    digest = hashlib.sha256(repr(cache_key).encode()).hexdigest()[:16]
    files = {split: get_cache_directory() / "sets" / f"{name}-{digest}" / f"{split}.npz" for split in layout.files}
    if not all(_is_cached(path) for path in files.values()):
        arrays_by_file = _read_files(layout, location, dataset.class_count)
        for split, names in layout.files.items():
            images, labels = map(np.concatenate, zip(*(arrays_by_file[file] for file in names), strict=True))
            save_npz(files[split], {"images": np.ascontiguousarray(images), "labels": labels})
    return files


def _is_cached(path: Path) -> bool:
    """Returns whether the `.npz` file exists, and its members match their CRC-32."""
    if not path.exists():
        return False
    with suppress(Exception), zipfile.ZipFile(path) as archive:  # a corrupt header can raise almost anything
        if len(archive.namelist()) == 2 and archive.testzip() is None:
            return True
    log.info(f"{path}: the cached file is corrupt, so it is created again.")
    return False


def _get_split_directories(data_dir: Path | None) -> dict[str, Path]:
    if data_dir is None or not all((data_dir / split).is_dir() for split in ("train", "test")):
        raise TercetError(
            f"catsdogs: expected --data-dir to contain the directories train and test, each with one directory per "
            f"class, got {data_dir or 'no --data-dir'}. This dataset cannot be downloaded."
        )
    return {split: data_dir / split for split in ("train", "test")}


def _find_layout(dataset: NamedDataset, directory: Path) -> tuple[DatasetLayout, Path] | None:
    """Returns the first layout whose files exist, and the path of its directory or archive."""
    for layout in dataset.layouts:
        for location in (directory / layout.directory, directory):
            if all((location / name).is_file() for name in layout.file_names):
                return layout, location
    archives = ((layout, directory / layout.archive) for layout in dataset.layouts)
    return next(((layout, path) for layout, path in archives if path.is_file()), None)


def _download_dataset(dataset: NamedDataset, directory: Path) -> None:
    import pooch  # lazy: slow to import

    for name, checksum in dataset.checksums.items():
        if (directory / name).exists():
            continue
        log.info(f"Downloading {name} to {directory}.")
        url = dataset.url + name
        try:
            pooch.retrieve(url, checksum, name, directory, downloader=pooch.HTTPDownloader(timeout=30))
        except (OSError, ValueError) as error:
            cause = "its checksum is wrong" if "hash" in str(error) else getattr(error, "strerror", None) or error
            raise TercetError(f"{url}: cannot be downloaded to {directory}: {cause}. Copy it to --data-dir.") from error


def _read_files(layout: DatasetLayout, location: Path, class_count: int) -> dict[str, tuple[Array, Array]]:
    arrays_by_file, current_path = {}, location

    def parse_file(name: str, size: int, read_bytes: Callable[[], bytes]) -> None:
        if size > MAX_FILE_BYTES:
            raise ValueError(f"it has {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}")
        images, labels = arrays_by_file[name] = layout.read(read_bytes(), class_count)
        if not 0 < len(labels) == len(images) or not 0 <= labels.min() <= labels.max() < class_count:
            raise ValueError(f"not every image has a label from 0 to {class_count - 1}")

    try:
        if location.is_dir():
            for current_path in (location / name for name in layout.file_names):
                parse_file(current_path.name, current_path.stat().st_size, current_path.read_bytes)
            return arrays_by_file
        with tarfile.open(location) as archive:  # members are read in memory, so their paths never reach the disk
            for member in archive:
                name = PurePosixPath(member.name).name
                if member.isfile() and name in layout.file_names and (file := archive.extractfile(member)):
                    parse_file(name, member.size, file.read)
        if missing := set(layout.file_names) - set(arrays_by_file):
            raise ValueError(f"{min(missing)} is missing")
    except Exception as error:  # a corrupt pickle or .mat file can raise almost anything
        raise TercetError(f"{current_path}: expected the official file, but {error}. Download it again.") from error
    return arrays_by_file
