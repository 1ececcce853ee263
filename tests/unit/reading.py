"""TODO."""

import struct

import numpy as np

from tests.unit.reader_helpers import MAGIC


def pack_record(index, label, image):
    """Packs a record as MXNet does, split wherever the magic word falls on a multiple of four."""
    vector = np.ravel(label).astype("<f4").tobytes() if np.ndim(label) else b""
    content = struct.pack("<IfQQ", len(vector) // 4, 0 if vector else label, index, 0) + vector + image
    offsets = [offset for offset in range(0, len(content), 4) if content[offset : offset + 4] == MAGIC]
    chunks = [content[start + 4 : end] for start, end in zip([-4, *offsets], [*offsets, None], strict=True)]
    kinds = [1, *[2] * (len(offsets) - 1), 3] if offsets else [0]
    return b"".join(
        MAGIC + struct.pack("<I", image_format << 29 | len(chunk)) + chunk + bytes(-len(chunk) % 4)
        for image_format, chunk in zip(kinds, chunks, strict=True)
    )
