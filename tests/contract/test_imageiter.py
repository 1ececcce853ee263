"""The multi-label ImageIter, as an MXNet user would call it."""

import cv2
import numpy as np
import pytest

from recipes import RunConfig
from tests.support import import_backend_module, write_images, write_lst

pytestmark = pytest.mark.needs("mxnet")


@pytest.fixture
def create_iterator(tmp_path):
    list_path = write_lst(tmp_path / "a.lst", [[n] for n in (0, 7, 3, -1, 9)], write_images(tmp_path, 5))
    iterator_type = import_backend_module("mxnet", "feed").MultiLabelImageIter
    return lambda **options: iterator_type.from_list(
        2, (3, 16, 16), list_path, config=RunConfig(threshold=5), **options
    )


def test_image_iter_two_epochs_yields_labels_and_pixels(create_iterator, tmp_path):
    iterator = create_iterator()
    import mxnet as mx

    assert isinstance(iterator, mx.image.ImageIter)
    for _ in range(2):
        iterator.reset()
        batches = list(iterator)
        assert [(label.name, label.shape) for label in iterator.provide_label] == [
            ("task1_label", (2,)),
            ("task2_label", (2,)),
        ]
        assert [batch.pad for batch in batches] == [0, 0, 1]
        labels = [np.concatenate([batch.label[head].asnumpy() for batch in batches])[:5].tolist() for head in (0, 1)]
        assert labels == [[0, 7, 3, -1, 9], [0, 1, 0, -1, 1]]
        expected = cv2.imread(str(tmp_path / "2.png"))[..., ::-1].transpose(2, 0, 1)
        np.testing.assert_array_equal(batches[1].data[0].asnumpy()[0], expected)


def test_image_iter_mxnet_options_apply_augmenters_and_sharding(create_iterator):
    original = next(create_iterator()).data[0].asnumpy()
    import mxnet as mx

    mirrored = next(create_iterator(aug_list=[mx.image.HorizontalFlipAug(1.0)])).data[0].asnumpy()
    np.testing.assert_array_equal(mirrored, original[..., ::-1])
    shard = create_iterator(shuffle=True, num_parts=2, part_index=1, last_batch_handle="discard")
    assert [sorted(batch.label[0].asnumpy()) for batch in shard] == [[-1, 7]]
