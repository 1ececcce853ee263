"""Thumbnails of input rows, as data URLs."""

import base64

import cv2
import numpy as np

from common.data.decode import DEFAULT_RULES
from common.data.table import Table
from common.data.value_ranges import resolve_value_ranges
from common.utils.arrays import Array
from common.utils.errors import DataError

_SIZE, _MARGIN = 160, 12
# Images up to this size are stored losslessly, because they are displayed enlarged.
_MAX_PNG_SIZE = 64
_MAX_CHANNELS = 3
_LINE_COLORS = ((11, 110, 117), (194, 65, 12), (91, 84, 190))


def create_thumbnail(table: Table, row: int) -> str | None:
    """Returns a data URL for an image or a sequence, or None for a vector or an unreadable file."""
    if isinstance(table.inputs, np.ndarray):
        return _encode_data_url(_plot_sequence(table.inputs[row]), "png") if table.kind == "sequence" else None
    try:
        pixels = table.inputs.read_pixels(row, min_side=_SIZE, rules=resolve_value_ranges(DEFAULT_RULES, table))
    except DataError:
        return None
    if (longer_side := max(pixels.shape[:2])) > _SIZE:
        height, width = (max(round(side * _SIZE / longer_side), 1) for side in pixels.shape[:2])
        pixels = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
    return _encode_data_url(pixels, "png" if longer_side <= _MAX_PNG_SIZE else "jpeg")


def _plot_sequence(sequence: Array) -> Array:
    """Plots each of the first channels on its own scale. OpenCV is a hundred times faster here than matplotlib."""
    values = sequence[~np.isnan(sequence[:, 0]), :_MAX_CHANNELS].astype(np.float64)
    heights = (values.max(axis=0) - values) / np.maximum(np.ptp(values, axis=0), 1e-30)
    canvas = np.full((_SIZE, _SIZE, 3), 255, np.uint8)
    for height, color in zip(heights.T, _LINE_COLORS, strict=False):
        points = np.stack([np.linspace(0, 1, len(height)), height], axis=1) * (_SIZE - 2 * _MARGIN) + _MARGIN
        cv2.polylines(canvas, [points.round().astype(np.int32)], False, color, 1, cv2.LINE_AA)
    return canvas


def _encode_data_url(pixels: Array, image_format: str) -> str:
    options = [cv2.IMWRITE_JPEG_QUALITY, 80] if image_format == "jpeg" else []
    encoded = cv2.imencode(f".{image_format}", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), options)[1]
    return f"data:image/{image_format};base64,{base64.b64encode(encoded.tobytes()).decode()}"
