"""The reference for `verify`: runs legacy files on MXNet, without Tercet's readers, layers or image code."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet import nd, sym

from common.data.images import ConcatenatedImages, EncodedImages, Images
from common.data.transforms import Preprocessing
from common.interop.mxnet.symbol import Port
from common.utils.arrays import Array
from common.utils.errors import TercetError

_LINEAR, _CUBIC, _AREA = 1, 2, 3


class MxnetRunner:
    """Implements `common.verification.reference.LegacyRunner`."""

    version = f"MXNet {mx.__version__}"

    def __init__(self, symbol: Path, params: Path, data: str) -> None:
        self._path, self._input_name = symbol, data
        self._json = json.loads(symbol.read_text(encoding="utf-8-sig"))
        self._symbols: dict[tuple[Port, ...], sym.Symbol] = {}
        with _translate_errors(params):
            arrays = nd.load(str(params))
        self._arrays = {name.removeprefix("arg:").removeprefix("aux:"): array for name, array in arrays.items()}

    def read_pixels(self, images: Images, row: int, spec: Preprocessing) -> Array:
        is_rgb = spec.channels == 3
        while isinstance(images, ConcatenatedImages):
            images, row = images.parts[images.indices[row, 0]], int(images.indices[row, 1])
        if not isinstance(images, EncodedImages):
            pixels = images.read_pixels(row, rules=spec.resize)
            pixels = pixels if is_rgb else pixels @ np.array([[0.299], [0.587], [0.114]])
            return _resize_image(nd.array(pixels.round(), dtype="uint8"), spec).asnumpy()
        with _translate_errors(images.get_name(row)):
            return _resize_image(mx.image.imdecode(images.read_bytes(row), flag=int(is_rgb)), spec).asnumpy()

    def run(self, ports: Sequence[Port], x: Array) -> list[Array]:
        with _translate_errors(self._path):
            symbol = self._load_symbol(tuple(ports))
            arrays = self._arrays | {self._input_name: nd.array(x)}
            # Unlike `bind`, this runs each operator as written. `bind`'s fusion fails on internal outputs.
            outputs = nd.CachedOp(symbol)(*(arrays[name] for name in symbol.list_inputs()))
            return [y.asnumpy().astype(np.float32, copy=False) for y in (outputs if ports[1:] else [outputs])]

    def _load_symbol(self, ports: tuple[Port, ...]) -> sym.Symbol:
        """Sets the outputs before loading. This drops Python loss operators, which MXNet cannot load without code."""
        if ports not in self._symbols:
            self._symbols[ports] = sym.load_json(json.dumps(self._json | {"heads": [list(port) for port in ports]}))
        return self._symbols[ports]


def _resize_image(image: nd.NDArray, spec: Preprocessing) -> nd.NDArray:
    (old_height, old_width), resize = image.shape[:2], spec.resize
    height, width = round(spec.height * resize.margin), round(spec.width * resize.margin)
    is_shrinking = height <= old_height and width <= old_width
    smooth = _AREA if is_shrinking and max(old_height / height, old_width / width) >= 2 else _LINEAR
    smooth = _CUBIC if height >= 2 * old_height and width >= 2 * old_width else smooth
    interpolation = {"linear": _LINEAR, "cubic": _CUBIC, "smooth": smooth}[resize.interpolation]
    if resize.fit == "stretch":
        image = mx.image.imresize(image, width, height, interp=interpolation)
    elif height == width:
        image = mx.image.resize_short(image, height, interpolation)
    else:  # `resize_short` only covers a square
        cover_size = max(width, height * old_width // old_height), max(height, width * old_height // old_width)
        image = mx.image.imresize(image, *cover_size, interp=interpolation)
    return mx.image.center_crop(image, (spec.width, spec.height), interpolation)[0]


@contextmanager
def _translate_errors(location: object) -> Iterator[None]:
    try:
        yield
    except mx.MXNetError as error:
        raise TercetError(f"{location}: MXNet itself fails on it: {str(error).strip().splitlines()[-1]}") from error
