"""A multi-label `mx.image.ImageIter`, for Gluon and Module code and for `--loader imageiter`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mxnet as mx
import numpy as np

from common.config.images import AugmentConfig, ResizeConfig
from common.config.run import RunConfig
from common.data.images import Images
from common.data.loaders import BatchLoader
from common.data.read import read_table
from common.data.transforms import RANDOM_VALUE_COUNT, Preprocessing, load_image
from common.model.labels import encode_labels
from common.preparation.heads import create_heads
from common.utils.arrays import Array, Arrays
from common.utils.errors import TercetError


class MultiLabelImageIter(mx.image.ImageIter):
    """Yields float32 N×C×H×W batches on the 0-255 scale, with one label array per head (-1 where it is missing).

    Images are decoded and resized by the pipeline that all backends share. MXNet augmenters in `aug_list` run after
    it, and the other arguments (`shuffle`, `last_batch_handle`, ...) are ImageIter's.
    """

    cur: int

    def __init__(
        self,
        batch_size: int,
        images: Images,
        labels: Arrays,
        spec: Preprocessing,
        augment: AugmentConfig | None = None,
        *,
        aug_list: Sequence[mx.image.Augmenter] = (),
        num_parts: int = 1,
        part_index: int = 0,
        **options: Any,
    ) -> None:
        shape = (spec.channels, spec.height, spec.width)
        super().__init__(batch_size, shape, max(len(labels), 1), imglist=[], aug_list=list(aug_list), **options)
        self._images, self._spec, self._augment = images, spec, augment
        self._labels = np.stack(list(labels.values()) or [np.zeros(len(images))], axis=1).astype(np.float32)
        self._head_labels = [mx.io.DataDesc(f"{name}_label", (batch_size,)) for name in labels]
        self.provide_label = self._head_labels
        self.reset_rows(np.arange(len(images))[part_index::num_parts], np.random.default_rng())

    @classmethod
    def from_list(
        cls,
        batch_size: int,
        data_shape: tuple[int, int, int],
        path_imglist: str | Path,
        path_root: str | Path | None = None,
        *,
        config: RunConfig | None = None,
        **options: Any,
    ) -> "MultiLabelImageIter":
        """Creates an iterator over labelled images in any supported format. `data_shape` is (C, H, W).

        `config` can derive heads, as in `RunConfig(threshold=5)`. Raises TercetError if the data are not images.
        """
        table = read_table(Path(path_imglist), image_root=Path(path_root) if path_root else None)
        if isinstance(table.inputs, np.ndarray):
            raise TercetError(f"{path_imglist}: expected images, got {table.kind}s.")
        heads, declared = create_heads(config or RunConfig(), table)
        labels = encode_labels(table, heads, [column.name for column in table.columns], declared)
        channels, height, width = data_shape
        spec = Preprocessing(height, width, config.resize if config else ResizeConfig(), 1 if channels == 1 else 3)
        return cls(batch_size, table.inputs, labels, spec, config.augment if config else None, **options)

    def reset_rows(self, rows: Array, rng: np.random.Generator | None) -> None:
        """Restarts the iterator on the row indices `rows`. Images are augmented only if `rng` is given."""
        self.seq, self.num_image, self._rng = rows.tolist(), len(rows), rng
        self.hard_reset()

    def next(self) -> mx.io.DataBatch:
        # ImageIter fills one label matrix, sized by `provide_label`.
        self.provide_label = [("labels", (self.batch_size, self._labels.shape[1]))]
        try:
            batch = super().next()
        finally:
            self.provide_label = self._head_labels
        batch.label = [batch.label[0][:, head] for head in range(len(self._head_labels))]
        return batch

    def next_sample(self) -> tuple[Array, int]:
        """Returns the next row's labels and, instead of the encoded image, its index, which `imdecode` receives."""
        if not self._allow_read:
            raise StopIteration
        if self.cur >= self.num_image:
            self.cur = self.cur if self.last_batch_handle == "discard" else 0
            raise StopIteration
        row = self.seq[self.cur]
        self.cur += 1
        return self._labels[row], row

    def imdecode(self, row: int) -> mx.nd.NDArray:
        random_values = self._rng.random(RANDOM_VALUE_COUNT) if self._rng else None
        return mx.nd.array(load_image(self._images, row, self._spec, self._augment, random_values))

    def check_data_shape(self, data_shape: Sequence[int]) -> None:
        """Allows grayscale images, which ImageIter rejects."""


def create_image_iter_loader(images: Images, spec: Preprocessing, augment: AugmentConfig | None) -> BatchLoader:
    """Loads through the iterator in the training loop's order, so that a run can still resume exactly."""
    iterators: dict[int, MultiLabelImageIter] = {}

    def load_batch(rows: Array, rng: np.random.Generator | None) -> Array:
        if len(rows) not in iterators:
            iterators[len(rows)] = MultiLabelImageIter(len(rows), images, {}, spec, augment)
        iterators[len(rows)].reset_rows(rows, rng)
        return iterators[len(rows)].next().data[0].transpose((0, 2, 3, 1)).astype("uint8").asnumpy()

    return BatchLoader(load_batch)
