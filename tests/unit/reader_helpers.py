"""Helpers for the tests of the readers."""

import io
import struct

import numpy as np
import pytest
from PIL import Image

from common.data.read import read_table
from common.utils.errors import DataError

MAGIC = struct.pack("<I", 0xCED7230A)


def write_and_read(path, text, **options):
    path.write_bytes(text.encode())
    return read_table(path, **options)


def get_read_problems(path, text=None, **options):
    """Returns the problems that reading `path` raises, after writing `text` to it if given."""
    with pytest.raises(DataError) as raised:
        read_table(path, **options) if text is None else write_and_read(path, text, **options)
    return [str(problem) for problem in raised.value.problems]


def get_labels(table):
    """Returns each row's cells, with None for a blank, and for -1 where the format reserves it."""
    return [[get_label(column, row) for column in table.columns] for row in range(len(table))]


def get_label(column, row):
    cell = column.cells[column.codes[row]]
    return None if not cell or (cell == "-1" and column.minus_one_is_missing) else cell


def create_noise_image(seed=0, height=6, width=8):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, image_format, **options)
    return buffer.getvalue()


def write_image(path, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_image(create_noise_image(seed), "JPEG" if path.suffix == ".jpg" else "PNG"))
