"""Parquet files with image paths or encoded images, as pandas and Hugging Face `datasets` write them."""

import json
import tempfile
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from common.data.images import EncodedImages
from common.data.readers.header import Row, is_path_header
from common.data.readers.request import ReadRequest
from common.data.readers.tabular import format_cell, read_rows
from common.data.table import Table
from common.utils.arrays import Array

_IMAGE_BATCH_SIZE = 32
_TEXT_BATCH_SIZE = 4096
_READ_BUFFER_BYTES = 1 << 20


class _ImageSpool:
    """A temporary file of encoded images. Parquet has no random access to rows, and the images may exceed memory."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the last table that uses it)
        self._lock = threading.Lock()
        self.offsets = [0]
        weakref.finalize(self, self._file.close)

    def append(self, data: bytes) -> None:
        self.offsets.append(self.offsets[-1] + self._file.write(data))

    def read_bytes(self, index: int) -> bytes:
        with self._lock:
            self._file.seek(self.offsets[index])
            return self._file.read(self.offsets[index + 1] - self.offsets[index])


@dataclass(frozen=True)
class ParquetImages(EncodedImages):
    """The images in the rows `indices` of the Parquet file `file_name`."""

    file_name: str
    spool: _ImageSpool
    indices: Array

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: Array) -> "ParquetImages":
        return replace(self, indices=self.indices[rows])

    def get_name(self, row: int) -> str:
        return f"{self.file_name}, row {self.indices[row] + 1}"

    def read_bytes(self, row: int) -> bytes:
        return self.spool.read_bytes(int(self.indices[row]))


def read_parquet(request: ReadRequest) -> Table:
    """Reads the file in batches. A row's line number is its 1-based index."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with request.path.open("rb") as stream:
            return _read_file(pq.ParquetFile(stream, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False), request)
    except pa.ArrowException as error:
        raise request.create_error(f"expected a Parquet file, got a corrupt or other file ({error}).") from error


def _read_file(file: Any, request: ReadRequest) -> Table:
    schema = file.schema_arrow
    encoded = [field.name for field in schema if _is_image_type(field.type)]
    names = [name for name in schema.names if name not in encoded and not name.startswith("__index_level_")]
    if not encoded:
        return read_rows(request, chain([(0, names)], _iter_rows(file, names, None, _ImageSpool(), request)))
    image_column, *others = [name for name in encoded if is_path_header(name)] or encoded
    if others:
        raise request.create_error(f"{image_column!r} and {others[0]!r} both contain images. Name one `image`.")
    names, spool = [name for name in names if not is_path_header(name)], _ImageSpool()
    rows = chain([(0, [image_column, *names])], _iter_rows(file, names, image_column, spool, request))
    table = read_rows(replace(request, path_template=None, has_embedded_images=True), rows, path_column=0)
    if not spool.offsets[-1]:  # `datasets` stores only the path of an image that is a local file
        rows = chain([(0, [image_column, *names])], _iter_rows(file, names, image_column, _ImageSpool(), request))
        return replace(table, inputs=read_rows(replace(request, load_labels=False), rows, path_column=0).inputs)
    return replace(table, inputs=ParquetImages(request.path.name, spool, np.asarray(table.lines) - 1))


def _is_image_type(data_type: Any) -> bool:
    import pyarrow as pa

    if pa.types.is_struct(data_type):
        return bool(data_type.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type))


def _iter_rows(
    file: Any, names: list[str], image_column: str | None, spool: _ImageSpool, request: ReadRequest
) -> Iterator[Row]:
    """Yields the cells of `names`, after the item if there is an `image_column`, whose bytes go to `spool`."""
    class_names = _read_class_names(file.schema_arrow.metadata or {})
    batch_size, columns = (_IMAGE_BATCH_SIZE, [image_column, *names]) if image_column else (_TEXT_BATCH_SIZE, names)
    batches = file.iter_batches(batch_size, columns=columns, use_threads=False)
    for line, record in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
        try:
            cells = [format_cell(_decode_classes(record[name], class_names.get(name))) for name in names]
        except IndexError:
            raise request.create_error("a class index has no name in the file's ClassLabel metadata.", line) from None
        if image_column:
            image = record[image_column] if isinstance(record[image_column], dict) else {"bytes": record[image_column]}
            spool.append(image["bytes"] or b"")
            cells.insert(0, image.get("path") or str(line - 1))
        yield line, cells


def _read_class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """Returns the names of each Hugging Face `ClassLabel` column, or list of them."""
    features = json.loads(metadata.get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    elements = {
        name: spec[0] if isinstance(spec, list) else spec.get("feature", spec) for name, spec in features.items()
    }
    return {name: spec["names"] for name, spec in elements.items() if isinstance(spec, dict) and "names" in spec}


def _decode_classes(value: object, class_names: list[str] | None) -> object:
    if class_names and isinstance(value, list):
        return [_decode_classes(element, class_names) for element in value]
    if class_names and isinstance(value, int):
        return class_names[value] if value >= 0 else None
    return value
