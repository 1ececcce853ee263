"""Reads the tar container of PyTorch 0.1, in which torchvision's first ImageNet weights are still distributed."""

import io
import struct
import tarfile
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from common.utils.pickles import PersistentId, PickledGlobal, read_pickle

REBUILD_TENSOR = "torch._utils._rebuild_tensor"
_MAX_DIMENSIONS = 32


def is_tar(data: bytes) -> bool:
    return data[257:262] == b"ustar"


def read_tar(data: bytes, allowed: Set[str], storage_dtypes: Mapping[str, str]) -> tuple[Any, dict[str, bytes]]:
    """Returns the content, with tensors as the later formats pickle them, and the bytes of each storage by key.

    Args:
        allowed: The globals that the content may reference.
        storage_dtypes: The NumPy dtype of each storage class.
    """
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
        members = [archive.getmember(name) for name in ("storages", "tensors", "pickle")]
    storages, tensors, content = (io.BytesIO(data[m.offset_data : m.offset_data + m.size]) for m in members)
    storage_bytes: dict[str, bytes] = {}
    references: dict[str, tuple[PersistentId, int]] = {}  # each storage's root, and its offset there
    for _ in range(read_pickle(storages, ())):
        key, _, storage_class = read_pickle(storages, storage_dtypes)
        (count,) = struct.unpack("<Q", storages.read(8))
        storage_bytes[_format_key(key)] = storages.read(count * np.dtype(storage_dtypes[storage_class.name]).itemsize)
        references[_format_key(key)] = PersistentId(("storage", storage_class, _format_key(key))), 0
    for view_key, root_key, offset, _ in read_pickle(storages, ()):
        references[_format_key(view_key)] = references[_format_key(root_key)][0], int(offset)
    tensor_classes = {name.replace("Storage", "Tensor") for name in storage_dtypes}
    objects = {}
    for _ in range(read_pickle(tensors, ())):
        key, storage_key, _ = read_pickle(tensors, tensor_classes)
        (rank,) = struct.unpack("<I4x", tensors.read(8))
        if rank > _MAX_DIMENSIONS:
            raise ValueError("a tensor has an invalid shape")
        *fields, offset = struct.unpack(f"<{2 * rank + 1}q", tensors.read(16 * rank + 8))
        storage, storage_offset = references[_format_key(storage_key)]
        arguments = (storage, storage_offset + offset, fields[:rank], fields[rank:])
        objects[_format_key(key)] = PickledGlobal(REBUILD_TENSOR, arguments)
    return read_pickle(content, allowed, load_persistent=lambda key: objects[_format_key(key)]), storage_bytes


def _format_key(key: Any) -> str:
    if not isinstance(key, int | str):
        raise ValueError("a key is not an integer or a string")
    return str(key)
