"""Validates, before training, that every input of a table loads."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, fields, replace

import numpy as np

from common.data.array_signatures import compute_array_signatures
from common.data.decode import DEFAULT_RULES, OPENCV_FORMATS, ImageDecodeError, decode_with_opencv, read_header
from common.data.image_formats import decode_raster, is_plain_file
from common.data.images import ArrayImages, ConcatenatedImages, EncodedImages, Images, format_image_error
from common.data.raster import Raster, render_raster
from common.data.signatures import MIN_SIDE, SIGNATURE_LENGTH, compute_signature
from common.data.table import CheckedTable, Table
from common.data.value_ranges import RANGE_FIELDS, HighBitDepthTable, infer_value_ranges
from common.utils.arrays import Array
from common.utils.console import create_progress_bar, log
from common.utils.errors import DataError, Problem
from common.utils.hardware import get_cpu_count

_ROWS_PER_TASK = 128
_MAX_THREADS = 16
# The format-1 digest of an image that format 1 could not decode.
_NO_DIGEST = 0


@dataclass(frozen=True)
class _InspectedImage:
    """A JPEG's `raster` is already upright and may be reduced; its `size` is the full stored size."""

    raster: Raster
    size: tuple[int, int]
    digest: int
    format_1_digest: int

    def render_pixels(self) -> Array:
        """Returns upright RGB uint8 under the default rules, without decoding again."""
        return render_raster(self.raster, DEFAULT_RULES)


class _RowRecords:
    """The per-row results of a check. Each thread writes its own rows."""

    def __init__(self, row_count: int, signature_length: int) -> None:
        self.signatures: Array = np.zeros((row_count, signature_length), np.float16)
        self.digests, self.format_1_digests = np.zeros(row_count, np.uint64), np.zeros(row_count, np.uint64)
        self.sizes = np.zeros((row_count, 2), np.int32)
        self.extrema = np.full((row_count, len(RANGE_FIELDS), 2), np.nan)

    def record_image(self, row: int, image: _InspectedImage) -> None:
        self.digests[row], self.format_1_digests[row], self.sizes[row] = image.digest, image.format_1_digest, image.size
        if self.signatures.size:
            self.signatures[row] = compute_signature(image.render_pixels(), image.size)
        if field := image.raster.range_field:
            self.extrema[row, RANGE_FIELDS.index(field)] = image.raster.compute_extrema()


def check_table(table: Table, *, skip_bad: bool = False, compute_signatures: bool = True) -> CheckedTable:
    """Loads every input once, and records its size, a digest of its content and, by default, its signature.

    Raises:
        DataError: Lists every image that is missing or cannot be decoded. With `skip_bad`, those rows are dropped
            and counted in a warning, unless no row would remain.
    """
    checked, problems = inspect_table(table, compute_signatures=compute_signatures)
    if problems and not (skip_bad and len(checked)):
        raise DataError(problems)
    if problems:
        log.warning(f"{table.source}: skipped {len(problems):,} of {len(table):,} images. First: {problems[0]}")
    return checked


def inspect_table(table: Table, *, compute_signatures: bool = True) -> tuple[CheckedTable, list[Problem]]:
    """Returns the rows that load, and a `Problem` for each row that does not."""
    records = _RowRecords(len(table), SIGNATURE_LENGTH if compute_signatures and table.kind == "image" else 0)
    failures: dict[int, str] = {}
    if isinstance(table.inputs, np.ndarray):
        for row, values in enumerate(table.inputs):
            # Padding depends on the longest series of the file, so it is excluded from the digest.
            records.digests[row] = compute_digest(values[~np.isnan(values)].tobytes())
        records.format_1_digests = records.digests
        if compute_signatures:
            records.signatures = compute_array_signatures(table.inputs)
    else:
        failures = _inspect_images(table.inputs, records)
    table_fields = {field.name: getattr(table, field.name) for field in fields(Table)}
    table_fields |= {"digests": records.digests, "format_1_digests": records.format_1_digests, "sizes": records.sizes}
    table_fields["signatures"] = records.signatures
    checked = CheckedTable(**table_fields)
    if not np.isnan(records.extrema).all():
        value_ranges = infer_value_ranges(records.extrema)
        checked = HighBitDepthTable(**table_fields, extrema=records.extrema, value_ranges=value_ranges)
    problems = [Problem(table.format_location(row), failures[row]) for row in sorted(failures)]
    if len(failures) == len(table) > 0 and all(message.endswith("not found.") for message in failures.values()):
        advice = "All other images of the list are missing too. Set --image-root to their directory."
        problems[0] = Problem(problems[0].location, f"{problems[0].message} {advice}")
    return checked.take(np.delete(np.arange(len(table)), list(failures))) if failures else checked, problems


def find_shared_rows(table: CheckedTable, digests: Array) -> Array:
    """Returns the indices of the rows whose digest or format-1 digest is in `digests`."""
    digests = np.asarray(digests, np.uint64)
    is_shared = np.isin(table.digests, digests)
    rows = np.flatnonzero((table.format_1_digests != table.digests) & (table.format_1_digests != _NO_DIGEST))
    is_shared[rows] |= np.isin(table.format_1_digests[rows], digests)
    return np.flatnonzero(is_shared)


def convert_to_format_1(table: CheckedTable) -> CheckedTable:
    """Returns the rows that format 1 could decode, with its digests, for a resumed format-1 run."""
    table = replace(table, digests=table.format_1_digests)
    return table if table.digests.all() else table.take(np.flatnonzero(table.digests != _NO_DIGEST))


def _inspect_images(images: Images, records: _RowRecords) -> dict[int, str]:
    """Fills `records` in place, and returns the error message of each failed row by index."""
    failures = {}
    min_side = MIN_SIDE if records.signatures.size else 1  # even a JPEG's 1/8 scale reads every coefficient

    def inspect_chunk(start: int) -> int:
        rows = range(start, min(start + _ROWS_PER_TASK, len(images)))
        for row in rows:
            part, index = images, row
            while isinstance(part, ConcatenatedImages):
                part, index = part.parts[part.indices[index, 0]], int(part.indices[index, 1])
            if not isinstance(part, EncodedImages):
                raster = part.read_raster(index) if isinstance(part, ArrayImages) else Raster(part.read_pixels(index))
                records.record_image(row, _inspect_raster(raster, raster.color))
                continue
            try:
                records.record_image(row, _inspect_encoded(part.read_bytes(index), min_side))
            except (OSError, ImageDecodeError) as error:
                failures[row] = f"{part.get_name(index)}: {format_image_error(error)}"
        return len(rows)

    pool = ThreadPoolExecutor(min(_MAX_THREADS, get_cpu_count()))
    try:
        with create_progress_bar("Checking images", len(images), "image") as progress_bar:
            for row_count in pool.map(inspect_chunk, range(0, len(images), _ROWS_PER_TASK)):
                progress_bar.update(row_count)
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C must not wait for the rest of a long list
    return failures


def _inspect_encoded(data: bytes, min_side: int) -> _InspectedImage:
    header = read_header(data)
    if header.format == "JPEG":
        digest, pixels = compute_digest(data), decode_with_opencv(data, header, min_side=min_side)
        return _InspectedImage(Raster(pixels), (header.height, header.width), digest, digest)
    if is_plain_file(data, header.format):
        pixels = decode_with_opencv(data, header)
        return _inspect_raster(Raster(pixels), pixels)
    raster = decode_raster(data, header.format)
    if header.format == "PNG" and raster.orientation == 1 and not raster.range_field and b"acTL" not in data:
        return _inspect_raster(raster, raster.color)  # OpenCV only drops the alpha channel
    format_1_pixels = None
    if header.format in OPENCV_FORMATS:
        with suppress(ImageDecodeError):
            format_1_pixels = decode_with_opencv(data, header)
    return _inspect_raster(raster, format_1_pixels, header.format)


def _inspect_raster(raster: Raster, format_1_pixels: Array | None, image_format: str = "") -> _InspectedImage:
    """Digests everything that any rule reads. Format 1 digested only `format_1_pixels`, its own decoded image."""
    size, digest = (raster.color.shape[0], raster.color.shape[1]), _compute_pixel_digest(raster.color)
    if format_1_pixels is None:
        format_1_digest = _NO_DIGEST
    else:
        format_1_digest = digest if format_1_pixels is raster.color else _compute_pixel_digest(format_1_pixels)
    if not raster.is_plain or format_1_digest not in (digest, _NO_DIGEST):
        layout = raster.color.dtype.name, raster.orientation, raster.is_premultiplied, raster.is_inverted
        alpha = b"" if raster.alpha is None else raster.alpha.tobytes()
        # Whether OpenCV rotates depends on its release and the format. The digest must not depend on the release.
        opencv_key = format_1_digest if raster.orientation == 1 else image_format
        digest = compute_digest(repr((digest, opencv_key, layout)).encode(), alpha)
    return _InspectedImage(raster, size[::-1] if raster.orientation >= 5 else size, digest, format_1_digest)


def _compute_pixel_digest(pixels: Array) -> int:
    return compute_digest(repr(pixels.shape).encode(), np.ascontiguousarray(pixels).data)


def compute_digest(*parts: bytes | memoryview) -> int:
    """Returns the first 64 bits of the SHA-256 of the concatenated `parts`."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return int.from_bytes(hasher.digest()[:8], "little")
