"""Parses the official files of CIFAR-10, CIFAR-100 and SVHN to uint8 images N×32×32×3 and class indices."""

import io

import numpy as np

from common.utils.arrays import Array
from common.utils.pickles import PickledGlobal, read_pickle

_SIDE = 32
_IMAGE_BYTES = 3 * _SIDE * _SIDE
_ALLOWED_GLOBALS = {"numpy.ndarray", "numpy.dtype", "_codecs.encode"}
_ALLOWED_GLOBALS |= {f"numpy.{core}.multiarray._reconstruct" for core in ("core", "_core")}


def read_cifar_binary(content: bytes, class_count: int) -> tuple[Array, Array]:
    """A record is the label, then the image's three planes. CIFAR-100 puts a coarse label before the fine one."""
    record_size = _IMAGE_BYTES + (2 if class_count == 100 else 1)
    if len(content) % record_size:
        raise ValueError(f"its {len(content):,} bytes are not a whole number of {record_size:,}-byte records")
    records = np.frombuffer(content, np.uint8).reshape(-1, record_size)
    return _to_channels_last(records[:, -_IMAGE_BYTES:]), records[:, -_IMAGE_BYTES - 1]


def read_cifar_pickle(content: bytes, class_count: int) -> tuple[Array, Array]:
    """Reads a batch of the "python version" without executing any global that the pickle references."""
    unpickled = read_pickle(io.BytesIO(content), _ALLOWED_GLOBALS)
    batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in unpickled.items()}
    _, shape, _, is_fortran_order, pixels = batch["data"].state
    # Python 2's bytes are read as Latin-1 text, and so are Python 3's under the old protocol.
    pixels = pixels.arguments[0] if isinstance(pixels, PickledGlobal) else pixels
    buffer = pixels.encode("latin-1") if isinstance(pixels, str) else pixels
    planes = np.frombuffer(buffer, np.uint8).reshape(shape, order="F" if is_fortran_order else "C")
    labels = np.fromiter(batch["fine_labels" if class_count == 100 else "labels"], np.int64)
    return _to_channels_last(planes), labels


def read_svhn(content: bytes, class_count: int) -> tuple[Array, Array]:
    """The images are along the last axis, and the digit 0 has the label 10."""
    from scipy.io import loadmat  # lazy: only SVHN needs SciPy

    variables = loadmat(io.BytesIO(content), variable_names=("X", "y"))
    images, labels = variables["X"], variables["y"].ravel().astype(np.int64)
    if images.dtype != np.uint8 or images.shape[:-1] != (_SIDE, _SIDE, 3):
        raise ValueError(f"X is {images.dtype} of shape {images.shape}, not uint8 32×32×3×N")
    return np.moveaxis(images, -1, 0), np.where(labels == class_count, 0, labels)


def _to_channels_last(planes: Array) -> Array:
    return planes.reshape(len(planes), 3, _SIDE, _SIDE).transpose(0, 2, 3, 1)
