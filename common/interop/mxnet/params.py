"""Reads MXNet's `.params` files without MXNet.

A file contains a magic number, a reserved field, and length-prefixed lists of arrays and of names, all little-endian.
An array consists of its shape, device, dtype and data. Before 2017 it starts with the number of axes and has 32-bit
dimensions; since then it starts with a version tag and has 64-bit dimensions.
"""

import math
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np

from common.data.limits import MAX_ARRAY_BYTES
from common.utils.arrays import Array
from common.utils.errors import TercetError

MAX_ARRAYS = 100_000

_MAGIC = 0x112
_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DTYPES = dict(enumerate(["<f4", "<f8", "<f2", "u1", "<i4", "i1", "<i8", "?"]))
_MAX_NDIM, _MAX_NAME_BYTES = 8, 4096


def read_params(path: Path) -> dict[str, Array]:
    """Returns the arrays by name, without the `arg:` and `aux:` prefixes. Raises TercetError for an invalid file."""
    try:
        if path.exists() and not path.is_file():
            raise ValueError("it is not a file")
        with path.open("rb") as file:
            return _ParamsReader(file, path.stat().st_size).read_arrays()
    except OSError as error:
        raise TercetError(f"{path}: cannot be read: {error.strerror}.") from error
    except ValueError as error:
        raise TercetError(f"{path}: expected a valid MXNet .params file, but {error}. Copy it again.") from error


class _ParamsReader:
    """Checks every declared size against the remaining file size before allocating memory."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size = file, size

    def read_arrays(self) -> dict[str, Array]:
        if self._size > MAX_ARRAY_BYTES:
            raise ValueError(f"it has {self._size:,} bytes, and the limit is {MAX_ARRAY_BYTES:,}")
        if self._unpack("QQ")[0] != _MAGIC:
            raise ValueError("its magic number is wrong")
        arrays = [self._read_array() for _ in range(self._read_count("Q", MAX_ARRAYS, "arrays"))]
        if (count := self._read_count("Q", MAX_ARRAYS, "names")) != len(arrays):
            raise ValueError(f"it has {len(arrays)} arrays and {count} names")
        names = [self._read_bytes(self._read_count("Q", _MAX_NAME_BYTES, "bytes in a name")).decode() for _ in arrays]
        return {name.removeprefix("arg:").removeprefix("aux:"): a for name, a in zip(names, arrays, strict=True)}

    def _read_array(self) -> Array:
        (version,) = self._unpack("I")
        if version in (_V2, _V3) and self._unpack("i") != (0,):
            raise ValueError(f"the array at byte {self._file.tell()} is sparse or damaged")
        if not (has_version := version in (_V1, _V2, _V3)):
            self._file.seek(-4, 1)  # the oldest format has no version tag
        ndim = self._read_count("I", _MAX_NDIM, "axes")
        shape = self._unpack(("Q" if has_version else "I") * ndim)
        if not ndim and version != _V3:
            return np.zeros(0, np.float32)  # an uninitialized array has no data after its shape
        _, _, dtype_code = self._unpack("iii")
        if dtype_code not in _DTYPES:
            raise ValueError(f"the array at byte {self._file.tell()} has the unknown dtype code {dtype_code}")
        dtype = np.dtype(_DTYPES[dtype_code])
        return np.frombuffer(self._read_bytes(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)

    def _read_count(self, struct_format: str, limit: int, unit: str) -> int:
        (count,) = self._unpack(struct_format)
        if count > limit:
            raise ValueError(f"{count:,} {unit} at offset {self._file.tell():,} exceed the limit of {limit:,}")
        return count

    def _unpack(self, struct_format: str) -> tuple[int, ...]:
        return struct.unpack(f"<{struct_format}", self._read_bytes(struct.calcsize(f"<{struct_format}")))

    def _read_bytes(self, count: int) -> bytes:
        if count > self._size - (position := self._file.tell()):
            raise ValueError(f"{count:,} bytes at offset {position:,} exceed the limit of its size, {self._size:,}")
        return self._file.read(count)
