"""Image resizing and augmentation, batch order and prefetching."""

import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.config.images import AugmentConfig, ResizeConfig
from common.data.images import ArrayImages
from common.data.loaders import create_image_loader, prefetch_map
from common.data.transforms import Preprocessing
from common.training.batches import get_batch_indices


def transform_image(image, size, augment=None, seed=None, **resize):
    loader = create_image_loader(ArrayImages(image[None]), Preprocessing(*size, ResizeConfig(**resize)), augment)
    return loader.load(np.array([0]), None if seed is None else np.random.default_rng(seed))[0]


@pytest.mark.parametrize("size", [(16, 16), (16, 96)])
def test_resize_fine_checkerboard_averages_to_grey(size):
    board = (np.indices((48, 48)).sum(axis=0) % 2 * 255).astype(np.uint8)
    assert np.abs(transform_image(board, size) - 127.5).max() < 45


def test_resize_crop_fit_keeps_aspect_ratio_and_centre():
    image = np.repeat(np.array([[0, 100, 200]], np.uint8), 8, axis=1).repeat(8, axis=0)
    assert np.unique(transform_image(image, (4, 4), fit="crop")).tolist() == [100]
    assert np.unique(transform_image(image, (4, 3))).tolist() == [0, 100, 200]


SIDES = st.integers(1, 40)
AUGMENTS = st.builds(
    AugmentConfig, flip=st.booleans(), crop=st.booleans(), min_area=st.sampled_from([0.08, 1]), shift=st.integers(0, 9)
)


@given(
    st.tuples(SIDES, SIDES), st.tuples(SIDES, SIDES), AUGMENTS, st.sampled_from(["stretch", "crop"]), st.floats(1, 2)
)
def test_image_loader_same_seed_returns_identical_input_sized_image(shape, size, augment, fit, margin):
    image = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    first, second = (transform_image(image, size, augment, 1, fit=fit, margin=margin) for _ in range(2))
    assert first.shape == (*size, 3)
    np.testing.assert_array_equal(first, second)


def test_augment_shift_and_flip_reaches_every_position():
    image = np.zeros((5, 5), np.uint8)
    image[2, 1] = 255
    augment = AugmentConfig(flip=True, shift=1, shift_fill="zero")
    positions = {tuple(np.argwhere(transform_image(image, (5, 5), augment, seed))[0, :2]) for seed in range(200)}
    assert positions == {(row, column) for row in (1, 2, 3) for column in range(5)}
    np.testing.assert_array_equal(transform_image(image, (5, 5), augment)[..., 0], image)


@given(st.integers(1, 30), st.integers(1, 40))
def test_get_batch_indices_each_epoch_contains_every_row_once(row_count, batch_size):
    rows = np.concatenate([get_batch_indices(0, "source", row_count, batch_size, step) for step in range(row_count)])
    assert (np.sort(rows.reshape(batch_size, row_count)) == np.arange(row_count)).all()


def test_prefetch_map_closed_early_keeps_order_and_joins_threads():
    started, thread_count = [], threading.active_count()
    results = prefetch_map(lambda item: started.append(item) or item, range(1000), 2)
    assert [next(results) for _ in range(5)] == list(range(5))
    results.close()
    assert len(started) < 10
    assert threading.active_count() == thread_count
