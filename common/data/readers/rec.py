"""MXNet's RecordIO files of images, read without MXNet.

A record is one or more chunks: a magic word, a word with a 3-bit kind and a 29-bit length, then the data, padded
to 4 bytes. The writer splits a record wherever it contains the magic word. The content is a header (the label count,
one label, an index and an unused index), then that many float32 labels, then the image.
"""

import struct
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from common.data.decode import ImageDecodeError
from common.data.images import EncodedImages
from common.data.limits import MAX_IMAGE_BYTES, MAX_LABELS
from common.data.readers.columns import LabelCollector, normalize_label
from common.data.readers.lst import iter_lst_rows
from common.data.readers.request import ReadRequest
from common.data.readers.text import ProblemCollector, create_data_error, format_count, iter_nonblank_lines, quote_text
from common.data.table import Table
from common.utils.arrays import Array
from common.utils.console import log

_MAGIC = struct.pack("<I", 0xCED7230A)
_HEADER = struct.Struct("<IfQQ")
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)

_Row = tuple[int, tuple[str, ...], str]  # the line in the `.lst`, the label cells and the item


class RecordImages(EncodedImages):
    """The images of a `.rec` file, by the offsets of their records."""

    def __init__(self, path: Path, offsets: Array) -> None:
        self.path = path
        self.offsets = offsets

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, rows: Array) -> "RecordImages":
        return RecordImages(self.path, self.offsets[rows])

    def get_name(self, row: int) -> str:
        return f"{self.path.name} at byte {self.offsets[row]}"

    def read_bytes(self, row: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offsets[row])
            record = _read_record(file, self.path.stat().st_size)
        return record[_HEADER.size + 4 * _unpack_header(record)[0] :]


def read_rec(request: ReadRequest) -> Table:
    """Reads a `.rec`. A `.lst` of the same name gives the paths and replaces the labels."""
    scanned = list(_scan_records(request.path))
    keys = _read_idx_keys(request.path.with_suffix(".idx"), np.array([record[0] for record in scanned], np.int64))
    records = [record[:3] for record in scanned if request.is_format_1 or not record[3]]
    if count := len(scanned) - len(records):
        log.warning(f"{request.path}: {format_count(count, 'index record')} without an image skipped.")
    offsets = np.array([offset for offset, _, _ in records], np.int64)
    cells_by_bytes = {raw: tuple(map(str, np.frombuffer(raw, "<f4"))) for raw in {raw for _, _, raw in records}}
    rows = [(0, cells_by_bytes[raw], str(row)) for row, (_, _, raw) in enumerate(records)]
    problems = request.problems
    if (lst_path := request.path.with_suffix(".lst")).is_file():
        problems = ProblemCollector(lst_path)
        indices = [str(keys.get(offset, index)) for offset, index, _ in records]
        rec_rows, rows = rows, _join_lst_rows(indices, replace(request, path=lst_path, problems=problems), request.path)
        if request.load_labels and len(cells_by_bytes) > 1 and (count := sum(map(_has_label_conflict, rec_rows, rows))):
            log.warning(f"{lst_path}: its labels replace different ones in {format_count(count, 'record')}.")
    labels = LabelCollector(problems, is_enabled=request.load_labels)
    for _, cells, _ in rows:
        labels.add(cells)
    columns = labels.build_columns(np.array([line for line, _, _ in rows], np.int32), numbered=True)
    problems.raise_if_any()
    images = RecordImages(request.path.absolute(), offsets)
    return Table(request.path, [item for _, _, item in rows], np.zeros(len(rows), np.int32), images, columns, False)


def _has_label_conflict(rec_row: _Row, lst_row: _Row) -> bool:
    """`im2rec` packs only the first label by default, so the list may have more."""
    return any(normalize_label(a) != normalize_label(b) for a, b in zip(rec_row[1], lst_row[1], strict=False))


def _scan_records(path: Path) -> Iterator[tuple[int, int, bytes, bool]]:
    """Yields each record's offset, index, labels and whether it is an index record, seeking past the images.

    InsightFace stores ranges of records as two labels with no image.
    """
    file_size = path.stat().st_size
    with path.open("rb") as file:
        while (offset := file.tell()) < file_size:
            try:
                record = _read_record(file, file_size, _HEADER.size)
                label_count, index = _unpack_header(record)
                if label_count:
                    file.seek(offset)
                    record = _read_record(file, file_size, _HEADER.size + 4 * label_count + 1)
                labels = record[_HEADER.size :][: 4 * label_count] if label_count else record[4:8]
                if len(labels) < 4 * label_count:
                    raise ImageDecodeError(f"the record is too short for its {label_count:,} labels")
            except ImageDecodeError as error:
                raise create_data_error(path, f"at byte {offset:,}, {error}. Copy or pack the file again.") from error
            yield offset, index, labels, label_count == 2 and len(record) == _HEADER.size + 8


def _read_record(file: BinaryIO, file_size: int, max_bytes: int = MAX_IMAGE_BYTES) -> bytes:
    """Returns up to `max_bytes` of the record at the current file position, and seeks past the record."""
    parts: list[bytes] = []
    expected_kinds, total = (_WHOLE, _FIRST), 0
    while True:
        chunk_header = file.read(8)
        kind, length = divmod(int.from_bytes(chunk_header[4:], "little"), 1 << 29)
        if len(chunk_header) < 8 or chunk_header[:4] != _MAGIC or kind not in expected_kinds:
            raise ImageDecodeError("expected a RecordIO record, got other bytes")
        start = file.tell()
        if length > file_size - start:
            raise ImageDecodeError(f"the record declares {length:,} bytes, and the file has {file_size - start:,} left")
        if total + length > MAX_IMAGE_BYTES:
            raise ImageDecodeError(f"the record is longer than the limit of {MAX_IMAGE_BYTES:,} bytes")
        if total <= max_bytes + len(_MAGIC):
            parts.append(file.read(max(0, min(length, max_bytes - total))))
        file.seek(start + length + -length % 4)
        if kind in (_WHOLE, _LAST):
            return _MAGIC.join(parts)[:max_bytes]
        expected_kinds, total = (_MIDDLE, _LAST), total + length + len(_MAGIC)


def _unpack_header(record: bytes) -> tuple[int, int]:
    """Returns the number of labels that follow the header, and the record's index."""
    if len(record) < _HEADER.size:
        raise ImageDecodeError("the record is too short to contain an image")
    label_count, _, index, _ = _HEADER.unpack_from(record)
    if label_count > MAX_LABELS:
        raise ImageDecodeError(f"the record declares {label_count:,} labels, and the limit is {MAX_LABELS:,}")
    return label_count, index


def _read_idx_keys(path: Path, offsets: Array) -> dict[int, int]:
    """Returns the key of each offset in the `.idx`, if it exists. Detects a `.rec` truncated between two records."""
    keys, record_offsets = {}, set(offsets.tolist())
    for line, text in iter_nonblank_lines(path) if path.is_file() else ():
        words = text.split()
        if len(words) != 2 or not all(word.isdecimal() and len(word) <= 20 for word in words):
            raise create_data_error(path, f"expected an index and an offset, got {quote_text(text)}.", line)
        if int(words[1]) not in record_offsets:
            advice = "The .rec is truncated, or this .idx belongs to another .rec and should be removed."
            raise create_data_error(path, f"no record starts at byte {words[1]}. {advice}", line)
        keys[int(words[1])] = int(words[0])
    if 0 < len(keys) < len(record_offsets):
        raise create_data_error(path, f"it lists {len(keys):,} of the {len(offsets):,} records. Remove it to read all.")
    return keys


def _join_lst_rows(indices: list[str], lst_request: ReadRequest, rec_path: Path) -> list[_Row]:
    """Returns each record's line, label cells and path in the `.lst`."""
    rows: dict[str, _Row] = {}
    for line, index_text, cells, item in iter_lst_rows(lst_request):
        index = normalize_label(index_text, numeric=True)
        if rows.setdefault(index, (line, cells, item))[0] != line:
            message = f"the index {index} is also on line {rows[index][0]}, so it cannot be joined to {rec_path.name}."
            lst_request.problems.add(line, message)
    seen = set()
    for index in indices:
        if index not in rows or index in seen:
            detail = "several records have" if index in seen else "no line is given for the record with"
            advice = f"Remove or rename this list to use the labels inside {rec_path.name}."
            lst_request.problems.add(0, f"{detail} the index {index}. {advice}")
        seen.add(index)
    lst_request.problems.raise_if_any()
    return [rows[index] for index in indices]
