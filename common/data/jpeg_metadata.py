"""Recognises a JPEG with added metadata by its digest alone, for models that store no signatures."""

from collections.abc import Iterator

import numpy as np

from common.data.checks import compute_digest
from common.data.images import ConcatenatedImages, EncodedImages
from common.data.table import Table
from common.utils.arrays import Array

_START_OF_IMAGE, _END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
_START_OF_SCAN, _APP0, _APP14, _COMMENT = 0xDA, 0xE0, 0xEE, 0xFE
_MAX_SEGMENTS = 64


def find_retagged_jpegs(table: Table, digests: Array) -> Array:
    """Returns a mask of the JPEG rows whose digest is in `digests` after some of their metadata is removed."""
    is_match = np.zeros(len(table), bool)
    if isinstance(table.inputs, np.ndarray):
        return is_match
    known_digests = set(digests.tolist())
    for row in range(len(table)):
        part, index = table.inputs, row
        while isinstance(part, ConcatenatedImages):
            part, index = part.parts[part.indices[index, 0]], int(part.indices[index, 1])
        if isinstance(part, EncodedImages) and (data := part.read_bytes(index)).startswith(_START_OF_IMAGE):
            is_match[row] = any(compute_digest(variant) in known_digests for variant in _iterate_variants(data))
    return is_match


def _iterate_variants(data: bytes) -> Iterator[bytes]:
    """Yields `data` without: trailing bytes; one metadata segment; one kind of segment; all optional segments."""
    segments: list[bytes] = []
    offset = len(_START_OF_IMAGE)
    while len(segments) < _MAX_SEGMENTS and offset + 4 <= len(data) and data[offset + 1] != _START_OF_SCAN:
        end = offset + 2 + max(2, int.from_bytes(data[offset + 2 : offset + 4], "big"))
        segments.append(data[offset:end])
        offset = end
    yield data[: data.rfind(_END_OF_IMAGE) + 2]
    markers = {index: segment[1] for index, segment in enumerate(segments) if _APP0 <= segment[1] <= _COMMENT}
    removals = {frozenset([index]) for index in markers} | {frozenset(markers)}
    removals |= {frozenset(index for index in markers if markers[index] == marker) for marker in markers.values()}
    removals.add(frozenset(index for index in markers if markers[index] not in (_APP0, _APP14)))
    for removed in removals:
        kept = [segment for index, segment in enumerate(segments) if index not in removed]
        yield b"".join([_START_OF_IMAGE, *kept, data[offset:]])
