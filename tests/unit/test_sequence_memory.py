"""Batch sizes for long sequences."""

import numpy as np

from common import networks
from common.graph.nodes import ANY_LENGTH
from common.runtime.inference import limit_sequence_memory
from common.training.batches import limit_training_batch_size

GRAPH = networks.build_backbone("lstm", (ANY_LENGTH, 1), networks.HiddenSize(64, 1))


def test_limit_sequence_memory_long_batch_splits_trims_and_keeps_order():
    lengths, shapes = np.array([10, 45_000, 30, 40_000, 20]), []
    batch = np.where(np.arange(100_000) < lengths[:, None], 1, np.nan)[..., None]

    def predict(part):
        shapes.append(part.shape[:2])
        return {"sum": np.nansum(part, axis=(1, 2))}

    assert limit_sequence_memory(predict, GRAPH)(batch)["sum"].tolist() == lengths.tolist()
    assert shapes == [(2, 45_000), (3, 30)]


def test_limit_training_batch_size_reduces_only_for_long_sequences():
    assert [limit_training_batch_size(64, GRAPH, length) for length in (1344, 20_000, 10**6)] == [64, 4, 1]
