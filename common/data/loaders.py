"""Batch loaders, and multi-threaded prefetching."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import numpy as np

from common.config.images import AugmentConfig
from common.data.images import Images
from common.data.transforms import RANDOM_VALUE_COUNT, Preprocessing, load_image
from common.utils.arrays import Array

_In = TypeVar("_In")
_Out = TypeVar("_Out")

_MAX_THREADS = 16


@dataclass(frozen=True)
class BatchLoader:
    """Loads a table's inputs as batches in the graph's input format.

    Attributes:
        load: Returns the batch for an array of row indices, augmented if a random generator is passed.
        threaded: Whether `load` is thread-safe and slow enough to run on worker threads.
        postprocess: Applied to each batch on the training thread, where all framework calls must run.
    """

    load: Callable[[Array, np.random.Generator | None], Array]
    threaded: bool = False
    postprocess: Callable[[Array], Array] = lambda batch: batch


ImageLoaderFactory: TypeAlias = Callable[[Images, Preprocessing, AugmentConfig | None], BatchLoader]


def create_image_loader(images: Images, spec: Preprocessing, augment: AugmentConfig | None = None) -> BatchLoader:
    """Returns a loader that decodes and transforms with OpenCV, and yields uint8 N×H×W×C."""

    def load(rows: Array, rng: np.random.Generator | None) -> Array:
        batch = np.empty((len(rows), *spec.shape), np.uint8)
        random_values = rng.random((len(rows), RANDOM_VALUE_COUNT)) if rng else [None] * len(rows)
        for index, row in enumerate(rows.tolist()):
            batch[index] = load_image(images, row, spec, augment, random_values[index])
        return batch

    return BatchLoader(load, threaded=True)


def prefetch_map(function: Callable[[_In], _Out], items: Iterable[_In], threads: int) -> Generator[_Out, None, None]:
    """Maps in order, at most `threads + 2` items ahead, which bounds memory. With `threads=0` it is `map`."""
    if not threads:
        yield from map(function, items)
        return
    threads = min(threads, _MAX_THREADS)
    pool, pending = ThreadPoolExecutor(threads), deque[Future[_Out]]()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)  # a thread still inside OpenCV at exit would abort the process
