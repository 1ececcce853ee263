"""The disk cache of a network's frozen features.

Each directory belongs to one computation: layers, weights, preprocessing and framework. Its rows are keyed by the
digest of the input's content, so a changed image never gets stale features, and a new list reuses cached images.
A shard holds its rows as raw float32, or as bf16 if computed in bf16, and then each row's digest and CRC-32.
"""

import math
import os
import shutil
import uuid
import weakref
import zlib
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from common.data.loaders import BatchLoader
from common.graph.nodes import Shape
from common.utils.arrays import Array
from common.utils.console import log
from common.utils.errors import TercetError
from common.utils.files import PARTIAL_SUFFIX, get_cache_directory, write_atomically

_DEFAULT_GIGABYTES = 12
_INDEX_DTYPE = np.dtype([("digest", "<u8"), ("checksum", "<u4")])


def get_features_directory() -> Path:
    return get_cache_directory() / "features"


def get_cache_limit() -> int:
    """Returns the maximum size of the feature cache in bytes."""
    gigabytes = os.environ.get("TERCET_CACHE_GB", _DEFAULT_GIGABYTES)
    try:
        return int(float(gigabytes) * 1e9)
    except (ValueError, OverflowError) as error:
        raise TercetError(f"TERCET_CACHE_GB: expected a number of gigabytes, got {gigabytes!r}.") from error


def load_or_compute_features(
    key: str, shape: Shape, digests: Array, compute: Callable[[Array], Iterable[Array]], *, bf16: bool = False
) -> BatchLoader | None:
    """Returns a loader of the features of the inputs with `digests`, or None if they do not fit in the cache.

    Args:
        key: Identifies the computation.
        shape: The shape of one row's features.
        digests: One content digest per row.
        compute: Takes the indices of the uncached rows, and yields their features in batches.
        bf16: Whether the features are bf16 values. Only the upper 16 bits of each float32 are then stored.
    """
    directory = get_features_directory() / key
    reader = _ShardReader(shape, digests, bf16=bf16)
    for path in sorted(directory.glob("*.shard")):
        reader.add_shard(path)
    if len(missing := reader.find_missing_rows()):
        if not _reserve_space(len(missing) * reader.row_bytes):
            return None
        path = directory / f"{uuid.uuid4().hex}.shard"
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            checksums: list[int] = []
            for features in compute(missing):
                rows = np.ascontiguousarray(features, np.float32)
                rows = (rows.view(np.uint32) >> 16).astype(np.uint16) if bf16 else rows
                file.write(rows.data)
                batch_digests = digests[missing[len(checksums) : len(checksums) + len(rows)]].tolist()
                checksums += [_compute_checksum(d, row.data) for d, row in zip(batch_digests, rows, strict=True)]
            file.write(np.array(list(zip(digests[missing].tolist(), checksums, strict=True)), _INDEX_DTYPE).tobytes())
        reader.add_shard(path, verify=False)
    return None if len(reader.find_missing_rows()) else BatchLoader(reader.load)


def _compute_checksum(digest: int, row: bytes | memoryview) -> int:
    """Includes the digest, so that a corrupt index cannot assign a row to another input."""
    return zlib.crc32(row, zlib.crc32(digest.to_bytes(8, "little")))


class _ShardReader:
    """Reads rows directly from the shard files, so memory use does not grow with the dataset."""

    def __init__(self, shape: Shape, digests: Array, *, bf16: bool) -> None:
        self.row_bytes = (2 if bf16 else 4) * math.prod(shape)
        self._shape, self._digests, self._bf16 = shape, digests, bf16
        self._files: list[BinaryIO] = []
        self._locations = np.full((len(digests), 2), -1, np.int64)  # per row: file index and byte offset
        self._exit_stack = ExitStack()
        weakref.finalize(self, self._exit_stack.close)

    def add_shard(self, path: Path, *, verify: bool = True) -> None:
        """Indexes a shard's rows. A corrupt shard is deleted, and one that another run has just evicted is ignored."""
        with suppress(OSError), ExitStack() as stack:
            file = stack.enter_context(path.open("rb", buffering=0))
            row_count, remainder = divmod(os.fstat(file.fileno()).st_size, self.row_bytes + _INDEX_DTYPE.itemsize)
            index = np.fromfile(file, _INDEX_DTYPE, row_count, offset=row_count * self.row_bytes)
            rows = np.flatnonzero((self._locations[:, 0] < 0) & np.isin(self._digests, index["digest"]))
            order = np.argsort(index["digest"])
            positions = order[np.searchsorted(index["digest"], self._digests[rows], sorter=order)]
            if remainder or (verify and not self._verify_rows(file, index, positions)):
                log.info(f"{path}: the cached features are corrupt, so they are computed again.")
                stack.close()
                path.unlink()
            elif len(rows):
                self._locations[rows, 0] = len(self._files)
                self._locations[rows, 1] = positions * self.row_bytes
                self._files.append(file)
                self._exit_stack.push(stack.pop_all())
                os.utime(path)  # eviction is least recently used first

    def _verify_rows(self, file: BinaryIO, index: Array, positions: Array) -> bool:
        """Checks the rows once, when the shard is opened, so that epochs do no extra work."""
        positions = np.unique(positions)
        for position, (digest, checksum) in zip(positions.tolist(), index[positions].tolist(), strict=True):
            file.seek(position * self.row_bytes)
            if _compute_checksum(digest, file.read(self.row_bytes)) != checksum:
                return False
        return True

    def find_missing_rows(self) -> Array:
        """Returns one row index for each distinct digest that is in no shard."""
        rows = np.flatnonzero(self._locations[:, 0] < 0)
        return np.sort(rows[np.unique(self._digests[rows], return_index=True)[1]])

    def load(self, rows: Array, rng: np.random.Generator | None) -> Array:
        batch = np.empty((len(rows), *self._shape), np.uint16 if self._bf16 else np.float32)
        for target, (index, offset) in zip(batch, self._locations[rows].tolist(), strict=True):
            self._files[index].seek(offset)
            self._files[index].readinto(target.data)  # type: ignore[attr-defined]
        return np.left_shift(batch, 16, dtype=np.uint32).view(np.float32) if self._bf16 else batch


def _reserve_space(byte_count: int) -> bool:
    """Evicts the least recently used shards. Fails if `byte_count` exceeds half of the limit or of the free disk."""
    directory = get_features_directory()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if 2 * byte_count > min(get_cache_limit(), shutil.disk_usage(directory).free):
            return False
        files = [path for path in directory.glob("*/*") if path.suffix in (".shard", PARTIAL_SUFFIX)]
        file_stats = sorted(((path.stat(), path) for path in files), key=lambda pair: pair[0].st_mtime)
        excess = byte_count + sum(file_stat.st_size for file_stat, _ in file_stats) - get_cache_limit()
        for file_stat, path in file_stats:
            if excess > 0:
                path.unlink()
                excess -= file_stat.st_size
    except OSError:
        return False
    return os.access(directory, os.W_OK)
