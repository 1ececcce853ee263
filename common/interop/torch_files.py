"""Reads PyTorch files without importing torch and without executing any code that a file references."""

import io
import math
import struct
import tarfile
import zipfile
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from common.interop.torch_tar import REBUILD_TENSOR, is_tar, read_tar
from common.utils.arrays import Array
from common.utils.errors import TercetError
from common.utils.pickles import PersistentId, PickledGlobal, read_pickle, set_entries

MAX_FILE_BYTES = 8 << 30

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_BFLOAT16 = "<u2"
_DTYPES = {"Float": "<f4", "Double": "<f8", "Half": "<f2", "BFloat16": _BFLOAT16, "Long": "<i8", "Int": "<i4"}
_DTYPES |= {"Byte": "u1", "Bool": "?"}
_STORAGE_DTYPES = {f"{mod}.{name}Storage": dtype for name, dtype in _DTYPES.items() for mod in ("torch", "torch.cuda")}
_REBUILD_TENSOR = {REBUILD_TENSOR, "torch._utils._rebuild_tensor_v2"}
_REBUILD_PARAMETER = {"torch._utils._rebuild_parameter", "torch.nn.parameter.Parameter"}
_LOAD_FROM_BYTES = "torch.storage._load_from_bytes"
_ORDERED_DICT = "collections.OrderedDict"
_TORCH_GLOBALS = {*_STORAGE_DTYPES, *_REBUILD_TENSOR, *_REBUILD_PARAMETER, _LOAD_FROM_BYTES}
_ALLOWED_GLOBALS = frozenset({*_TORCH_GLOBALS, _ORDERED_DICT, "argparse.Namespace"})
_PARSE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, EOFError, RuntimeError, OSError)


def read_state_dict(path: Path) -> dict[str, Array]:
    """Returns the read-only arrays of a state dict, which may be nested under `state_dict` or `model`.

    Raises:
        TercetError: The file is corrupt, references a disallowed global, or contains no tensors.
    """
    with open_torch_file(path, "PyTorch weights", "Save the state dict with safetensors.") as file:
        content = get_entries(file.content)
        for key in ("state_dict", "model"):
            content = get_entries(content.get(key)) or content
        arrays = {str(name): file.read_array(value) for name, value in content.items() if is_tensor(value)}
    if not arrays:
        raise TercetError(f"{path}: expected named tensors, found none. Save model.state_dict().")
    return arrays


@contextmanager
def open_torch_file(path: Path, description: str, hint: str, allowed: Iterable[str] = ()) -> Iterator["TorchFile"]:
    """Parses `path`, and converts parse errors, including those raised in the `with` block, to TercetError.

    Args:
        description: What the file should contain, for the error message.
        hint: The last sentence of the error message.
        allowed: Additional globals (`module.name`) that the pickle may reference.
    """
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES:,} bytes")
        if not path.is_file():
            raise ValueError("it is not a file")
        yield TorchFile(path.read_bytes(), _ALLOWED_GLOBALS | set(allowed))
    except (*_PARSE_ERRORS, zipfile.BadZipFile, tarfile.TarError, struct.error) as error:
        cause = error.strerror if isinstance(error, OSError) else str(error)[:300]
        cause = cause if isinstance(error, ValueError | OSError) else "it is damaged or has an unexpected structure"
        raise TercetError(f"{path}: cannot be read as {description}: {cause}. {hint}") from error


def get_entries(value: Any) -> dict[Any, Any]:
    """Returns the items of a dict or a pickled OrderedDict, and an empty dict for any other value."""
    if not (isinstance(value, PickledGlobal) and value.name == _ORDERED_DICT):
        return value if isinstance(value, dict) else {}
    entries: dict[Any, Any] = {}
    for key, item in value.arguments[0] if value.arguments else ():  # Python 2 pickles the items as an argument
        set_entries(entries, [key, item])
    return entries | value.entries


def decode_bfloat16(data: bytes) -> Array:
    """Returns float32 values. A bfloat16 is the upper half of a float32."""
    return (np.frombuffer(data, _BFLOAT16).astype(np.uint32) << 16).view(np.float32)


def is_tensor(value: Any) -> bool:
    return isinstance(value, PickledGlobal) and value.name in (*_REBUILD_TENSOR, *_REBUILD_PARAMETER)


class TorchFile:
    """A file written by `torch.save` (zip, or the earlier pickle and tar formats) or by `pickle.dump`."""

    def __init__(self, data: bytes, allowed: Set[str]) -> None:
        self._stream, self._allowed = io.BytesIO(data), allowed
        self._storage_bytes: dict[str, bytes] = {}
        self._storage_cache: dict[Any, Array] = {}
        self.content: Any
        if data.startswith(b"PK"):
            self.content = self._read_zip(len(data))
        elif is_tar(data):
            self.content, self._storage_bytes = read_tar(data, allowed, _STORAGE_DTYPES)
        else:
            self.content = self._read_pickles()

    def read_array(self, tensor: Any) -> Array:
        """Returns `tensor` as a read-only view of its storage, so tensors that share a storage share memory."""
        if tensor.name in _REBUILD_PARAMETER:
            tensor = (tensor.arguments or tensor.state)[0]  # PyTorch 0.1 pickles the data as state
        storage, offset, shape, strides = tensor.arguments[:4]
        fields = (offset, *shape[:33], *strides[:33])
        if len(shape) > 32 or not all(isinstance(field, int) and 0 <= field < 1 << 48 for field in fields):
            raise ValueError("a tensor has an invalid shape, offset or stride")
        values = self._get_storage(storage)
        last_index = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if math.prod(shape) > len(values) or (all(shape) and last_index >= len(values)):
            raise ValueError("a tensor is larger than its storage")
        byte_strides = [stride * values.itemsize for stride in strides]
        return np.lib.stride_tricks.as_strided(values[offset:], shape, byte_strides, writeable=False)

    def _get_storage(self, storage: Any) -> Array:
        cache_key = _get_storage_key(storage) if isinstance(storage, PersistentId) else id(storage.arguments[0])
        if cache_key not in self._storage_cache:
            self._storage_cache[cache_key] = self._load_storage(storage)
        return self._storage_cache[cache_key]

    def _load_storage(self, storage: Any) -> Array:
        if isinstance(storage, PersistentId):
            dtype = _STORAGE_DTYPES[storage.key[1].name]
            data = self._storage_bytes[_get_storage_key(storage)]
            return decode_bfloat16(data) if dtype == _BFLOAT16 else np.frombuffer(data, dtype)
        # `pickle.dump` writes a storage as a nested file or, in PyTorch 0.4, as a list of numbers.
        (content,) = storage.arguments
        if storage.name == _LOAD_FROM_BYTES:
            nested_file = TorchFile(content, _STORAGE_DTYPES.keys())
            return nested_file._load_storage(nested_file.content)
        if not isinstance(content, list) or not all(isinstance(item, int | float) for item in content):
            raise ValueError("a storage contains non-numeric values")
        return np.array(content, np.float64)

    def _read_zip(self, file_size: int) -> Any:
        with zipfile.ZipFile(self._stream) as archive:
            members = archive.infolist()
            if any(member.compress_type for member in members) or sum(m.compress_size for m in members) > file_size:
                raise ValueError("it is compressed or its members exceed the file size, unlike a torch.save archive")
            root = members[0].filename.partition("/")[0]
            content = read_pickle(io.BytesIO(archive.read(f"{root}/data.pkl")), self._allowed)
            for member in members:
                self._storage_bytes[member.filename.removeprefix(f"{root}/data/")] = archive.read(member)
        return content

    def _read_pickles(self) -> Any:
        """Reads the legacy format: five pickles (magic, protocol, system, content, keys), then sized storages."""
        first = read_pickle(self._stream, self._allowed)
        if not isinstance(first, int) or first != _LEGACY_MAGIC:
            return first
        persistent_ids: list[PersistentId] = []
        _, _, content, keys = (read_pickle(self._stream, self._allowed, persistent_ids) for _ in range(4))
        storages = [ref for ref in persistent_ids if ref.key[0] == "storage"]
        dtypes = {_get_storage_key(storage): _STORAGE_DTYPES[storage.key[1].name] for storage in storages}
        for key in keys:
            count = int.from_bytes(self._stream.read(8), "little")
            self._storage_bytes[key] = self._stream.read(count * np.dtype(dtypes[_validate_key(key)]).itemsize)
        return content


def _get_storage_key(storage: PersistentId) -> str:
    if any(storage.key[5:6]):
        raise ValueError("it contains a view of a storage, which is not supported")
    return _validate_key(storage.key[2])


def _validate_key(key: Any) -> str:
    if not isinstance(key, str):
        raise ValueError("a storage key is not a string")
    return key
