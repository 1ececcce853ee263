"""The `Images` protocol, and its implementations for files and for in-memory arrays."""

import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from common.config.images import DecodeConfig
from common.data.decode import DEFAULT_RULES, ImageDecodeError, decode_image
from common.data.limits import MAX_IMAGE_BYTES
from common.data.raster import Raster, create_raster, render_raster
from common.utils.arrays import Array
from common.utils.errors import DataError, Problem


class Images(Protocol):
    """Images that are decoded on demand, from any thread."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Array) -> "Images": ...

    def read_pixels(
        self, row: int, *, upright: bool = True, min_side: int | None = None, rules: DecodeConfig = DEFAULT_RULES
    ) -> Array:
        """Returns one image as RGB uint8, H×W×3, or raises `DataError`.

        Args:
            row: The index of the image.
            upright: Whether to apply the EXIF orientation tag.
            min_side: Allows a JPEG to be decoded at a reduced size whose shorter side has at least this many pixels.
            rules: How transparency and samples of more than 8 bits are converted.
        """


class EncodedImages(ABC):
    """Images stored in an encoded format such as JPEG or PNG."""

    @abstractmethod
    def get_name(self, row: int) -> str:
        """Returns the image's name for error messages."""

    @abstractmethod
    def read_bytes(self, row: int) -> bytes:
        """Returns the stored bytes, or raises `OSError` or `ImageDecodeError`."""

    def read_pixels(
        self, row: int, *, upright: bool = True, min_side: int | None = None, rules: DecodeConfig = DEFAULT_RULES
    ) -> Array:
        try:
            return decode_image(self.read_bytes(row), upright=upright, min_side=min_side, rules=rules)
        except (OSError, ImageDecodeError) as error:
            raise DataError([Problem(self.get_name(row), format_image_error(error))]) from error


def format_image_error(error: OSError | ImageDecodeError) -> str:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return "not found."
    if isinstance(error, OSError):
        return f"cannot be read: {error.strerror}."
    return f"cannot decode: {error}."


class ImageFiles(EncodedImages):
    """One file per image."""

    def __init__(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        self.paths = [os.fspath(path) for path in paths]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: Array) -> "ImageFiles":
        return ImageFiles(self.paths[row] for row in np.arange(len(self))[rows].tolist())

    def get_name(self, row: int) -> str:
        return self.paths[row]

    def read_bytes(self, row: int) -> bytes:
        path = self.paths[row]
        file_stat = os.stat(path)  # noqa: PTH116 (building a Path costs more than reading a small file)
        if not stat.S_ISREG(file_stat.st_mode):
            raise ImageDecodeError("it is not a file")
        if file_stat.st_size > MAX_IMAGE_BYTES:
            raise ImageDecodeError(f"it has {file_stat.st_size:,} bytes, and the limit is {MAX_IMAGE_BYTES:,}")
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return file.readall()


class ArrayImages:
    """Images in memory, as uint8 N×H×W×C with 1 (grey), 3 (RGB) or 4 (RGBA) channels, or as grey N×H×W."""

    def __init__(self, array: Array) -> None:
        self.array = array[..., None] if array.ndim == 3 else array
        if array.dtype != np.uint8 or self.array.ndim != 4 or self.array.shape[3] not in (1, 3, 4):
            raise ValueError(f"expected uint8 images N×H×W×C with C = 1, 3 or 4, got {array.dtype} {array.shape}")

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, rows: Array) -> "ArrayImages":
        return ArrayImages(self.array[rows])

    def read_pixels(
        self, row: int, *, upright: bool = True, min_side: int | None = None, rules: DecodeConfig = DEFAULT_RULES
    ) -> Array:
        image = self.array[row]
        if image.shape[2] == 4 and rules.decoder != "opencv":
            return render_raster(self.read_raster(row), rules)
        return image.repeat(3, axis=2) if image.shape[2] == 1 else image[..., :3].copy()

    def read_raster(self, row: int) -> Raster:
        return create_raster(self.array[row])


@dataclass(frozen=True)
class ConcatenatedImages:
    """Row i is image `indices[i, 1]` of `parts[indices[i, 0]]`."""

    parts: Sequence[Images]
    indices: Array

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: Array) -> "ConcatenatedImages":
        return replace(self, indices=self.indices[rows])

    def read_pixels(
        self, row: int, *, upright: bool = True, min_side: int | None = None, rules: DecodeConfig = DEFAULT_RULES
    ) -> Array:
        part, index = self.indices[row].tolist()
        return self.parts[part].read_pixels(index, upright=upright, min_side=min_side, rules=rules)
