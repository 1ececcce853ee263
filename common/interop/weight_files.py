"""Reads a weights file of any supported format into NumPy, without a framework and without executing anything."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, deserialize

from common.interop.torch_files import decode_bfloat16, read_state_dict
from common.utils.arrays import Array
from common.utils.errors import TercetError
from common.utils.files import read_bytes

_NUMPY_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BOOL": "?"}
_NUMPY_DTYPES |= {f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)}
_GIT_LFS_PREFIX = b"version https://git-lfs"


def read_weights(path: Path) -> dict[str, Array]:
    """Returns the arrays of a safetensors or `torch.save` file by name. Every float type becomes float32.

    The format is recognized by content, so the files in the hub's cache need no suffix.

    Raises:
        TercetError: The file is unreadable or corrupt, references code, or has an unsupported type.
    """
    try:
        with path.open("rb") as file:
            prefix = file.read(len(_GIT_LFS_PREFIX))
    except OSError as error:
        raise TercetError(f"{path}: cannot be read: {error.strerror}.") from error
    if prefix == _GIT_LFS_PREFIX:
        raise TercetError(f"{path}: expected weights, got a Git LFS pointer. Run `git lfs pull`.")
    # A safetensors file starts with a 64-bit length and a JSON object.
    is_safetensors = prefix[5:9] == b"\0\0\0{" or path.suffix == ".safetensors"
    arrays = _read_safetensors(path) if is_safetensors else read_state_dict(path)
    return {name: x.astype(np.float32, copy=False) if x.dtype.kind == "f" else x for name, x in arrays.items()}


def _read_safetensors(path: Path) -> dict[str, Array]:
    try:
        tensors = deserialize(read_bytes(path))
    except SafetensorError as error:
        raise TercetError(f"{path}: expected a whole safetensors file: {error}.") from error
    arrays = {}
    for name, tensor in tensors:
        dtype, data = tensor["dtype"], tensor["data"]
        if dtype not in _NUMPY_DTYPES and dtype not in _DECODERS:
            raise TercetError(f"{path}: {name} has the unsupported type {dtype}. Save the weights as float32.")
        values = _DECODERS[dtype](data) if dtype in _DECODERS else np.frombuffer(data, _NUMPY_DTYPES[dtype])
        arrays[name] = values.reshape(tensor["shape"])
    return arrays


def _decode_float8_e5m2(data: bytes) -> Array:
    """E5M2 is the upper byte of a float16."""
    return (np.frombuffer(data, np.uint8).astype(np.uint16) << 8).view(np.float16)


def _decode_float8_e4m3(data: bytes) -> Array:
    """E4M3's bits, placed in a float16, have an exponent bias that is too large by 8. It has NaN but no infinity."""
    bits = np.frombuffer(data, np.uint8).astype(np.uint16)
    values = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).view(np.float16).astype(np.float32) * 2**8
    return np.where(bits & 0x7F == 0x7F, np.float32("nan"), values)


_DECODERS: dict[str, Callable[[bytes], Array]] = {
    "BF16": decode_bfloat16,
    "F8_E5M2": _decode_float8_e5m2,
    "F8_E4M3": _decode_float8_e4m3,
}
