"""NumPy archives of embeddings, sequences or images, with their labels. Nothing is ever unpickled."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy

from common.data.images import ArrayImages, Images
from common.data.limits import MAX_ARRAY_BYTES
from common.data.readers.columns import build_array_columns
from common.data.readers.request import ReadRequest
from common.data.readers.series import fill_gaps
from common.data.readers.series_layout import has_serial_correlation, infer_time_axis, orient_images
from common.data.readers.text import ProblemCollector, create_data_error
from common.data.table import Column, Table
from common.utils.arrays import Array

_GENERIC_NAMES = ("x", "inputs", "data", "arr_0")
_LAYOUT_NAMES = tuple(f"{kind}_channels_{end}" for kind in ("sequences", "images") for end in ("first", "last"))
_INPUT_NAMES = (*_GENERIC_NAMES, "embeddings", "features", "sequences", "images", *_LAYOUT_NAMES)
_LABEL_NAMES = ("y", "labels", "label", "targets", "target", "arr_1")
_MAX_ASPECT_RATIO = 10  # of a uint8 array that is read as grey images without being named so
_READ_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, SyntaxError, TokenError, TypeError)


def read_npz(request: ReadRequest) -> Table:
    """Reads inputs and labels. For a format-1 run, channels are last and N×D is vectors."""
    with _open_archive(request) as archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        if (input_name := _find_member(members, _INPUT_NAMES, request)) is None:
            names = ", ".join(members) or "none"
            raise request.create_error(f"expected an array named x, embeddings, sequences or images, found {names}.")
        array, name = _load_array(archive, members.pop(input_name), request), input_name.lower()
        if not request.is_format_1 and array.size and array.dtype.kind not in "US":
            array = _move_channels_last(array, name, request)
        inputs = _convert_inputs(array, name.partition("_channels_")[0], request)
        columns: tuple[Column, ...] = ()
        if request.load_labels and (label_name := _find_member(members, _LABEL_NAMES, request)):
            columns = _build_label_columns(_load_array(archive, members[label_name], request), len(inputs), request)
    items = [str(row) for row in range(len(inputs))]
    return Table(request.path, items, np.zeros(len(items), np.int32), inputs, columns, has_header=False)


def read_arrays(path: Path) -> dict[str, Array]:
    """Returns every array of an `.npz` by name, without unpickling. Raises `DataError` as `read_npz` does."""
    request = ReadRequest(path, image_root=None, load_labels=True, problems=ProblemCollector(path))
    try:
        with _open_archive(request) as archive:
            return {name.removesuffix(".npy"): _load_array(archive, name, request) for name in archive.namelist()}
    except OSError as error:
        raise create_data_error(path, f"cannot be read: {error.strerror}.") from error


@contextmanager
def _open_archive(request: ReadRequest) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(request.path) as archive:
            yield archive
    except _READ_ERRORS as error:
        raise request.create_error(f"expected a numpy.savez file, but it is corrupt: {error}.") from error


def _find_member(members: dict[str, str], names: tuple[str, ...], request: ReadRequest) -> str | None:
    matches = [name for name in members if name.lower() in names]
    if len(matches) > 1:
        raise request.create_error(f"the arrays {matches[0]} and {matches[1]} are ambiguous. Keep only one.")
    return matches[0] if matches else None


def _load_array(archive: zipfile.ZipFile, member: str, request: ReadRequest) -> Array:
    """Reads an array after validating the dtype and size in its header."""
    with archive.open(member) as file:
        is_version_1 = npy.read_magic(file) == (1, 0)
        shape, _, dtype = npy.read_array_header_1_0(file) if is_version_1 else npy.read_array_header_2_0(file)
        size = math.prod(max(side, 1) for side in shape) * max(dtype.itemsize, 1)
        if dtype.kind not in "biufUS":
            advice = "Pickled objects are never loaded: save numbers, or strings made with `.astype(str)`."
            raise request.create_error(f"expected numbers or strings in {member}, got {dtype}. {advice}")
        if size > MAX_ARRAY_BYTES:
            raise request.create_error(f"{member} declares {size:,} bytes, and the limit is {MAX_ARRAY_BYTES:,}.")
        if math.prod(shape) * dtype.itemsize > archive.getinfo(member).file_size:
            raise EOFError(f"{member} has fewer bytes than its shape {shape} requires")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def _move_channels_last(array: Array, name: str, request: ReadRequest) -> Array:
    """Returns sequences as N×T×C and images as N×H×W×C. Raises `DataError` if the layout is ambiguous."""
    kind, _, channel_position = name.partition("_channels_")
    if array.ndim == 2 and kind == "sequences":
        return array[..., None]
    if channel_position:
        is_moved = channel_position == "first" and array.ndim == (3 if kind == "sequences" else 4)
        return np.ascontiguousarray(np.moveaxis(array, 1, -1)) if is_moved else array
    prefix = f"the array {name} of shape {array.shape} is ambiguous. Name it"
    choices = "sequences_channels_first if it is N×C×T (aeon, sktime), or sequences_channels_last if it is N×T×C"
    if array.ndim == 2 and name in _GENERIC_NAMES and has_serial_correlation(array):
        raise request.create_error(f"{prefix} sequences if each row is a series, or embeddings if it is a vector.")
    if array.ndim != 3 or kind == "images":
        return orient_images(array)
    if array.dtype == np.uint8 and kind != "sequences":
        if max(array.shape[1:]) > _MAX_ASPECT_RATIO * min(array.shape[1:]):
            raise request.create_error(f"{prefix} images if it is grey N×H×W, {choices}.")
        return array
    if (time_axis := infer_time_axis(array)) is None:
        raise request.create_error(f"{prefix} {choices}.")
    return array.swapaxes(1, time_axis)


def _convert_inputs(array: Array, name: str, request: ReadRequest) -> Images | Array:
    has_image_shape = array.ndim == 3 or (array.ndim == 4 and array.shape[3] in (1, 3, 4))
    if array.size and array.dtype == np.uint8 and has_image_shape and name != "sequences":
        return ArrayImages(array)
    if array.ndim not in (2, 3) or array.dtype.kind in "US" or not array.size or name == "images":
        expected = "embeddings N×D, sequences N×T×C, or uint8 images N×H×W×C"
        raise request.create_error(f"expected {expected}, got {array.dtype} of shape {array.shape}.")
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(array, np.float32)
    if values.ndim == 3:
        return fill_gaps(values, np.zeros(len(values), np.int32), request)
    for row in np.flatnonzero(~np.isfinite(values).all(axis=1)):
        request.problems.add(0, f"item {row}: expected finite float32 numbers, got NaN or infinity.")
    return values


def _build_label_columns(labels: Array, row_count: int, request: ReadRequest) -> tuple[Column, ...]:
    if labels.ndim not in (1, 2) or len(labels) != row_count:
        raise request.create_error(f"expected labels of shape ({row_count},) or ({row_count}, K), got {labels.shape}.")
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8")
    elif labels.dtype.kind == "b":
        labels = labels.astype(np.int8)
    return build_array_columns(labels if labels.ndim == 2 else labels[:, None], request.problems)
