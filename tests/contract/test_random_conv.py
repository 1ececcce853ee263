"""Random convolutions count the same steps on every backend, whatever the batch."""

import numpy as np
import pytest

from common.graph.builder import GraphBuilder
from common.graph.nodes import ANY_LENGTH
from common.graph.weights import initialize_weights
from common.networks import rocket
from common.runtime import inference
from common.runtime.protocol import Runtime
from tests.reference_layers import run_graph


def create_example(monkeypatch, channels):
    """Returns a small rocket, and whole-number series whose amplitudes differ by up to 10⁶ and whose lengths differ."""
    branches = {
        "series": rocket._Branch(3, 16, level_count=4, threshold_count=2, segment_counts=(1, 3)),
        "argmax": rocket._Branch(2, 16, difference=True, statistic="argmax"),
    }
    monkeypatch.setitem(rocket.ROCKET_ARCHITECTURES, "rocket", branches)
    x = np.random.default_rng(0).integers(-3, 4, (6, 70, channels)) * np.geomspace(1e-3, 1e3, 6)[:, None, None]
    x[1, 1:] = x[2, 8:] = x[3, 41:] = np.nan
    x[4] = 0
    builder = GraphBuilder((ANY_LENGTH, channels))
    constants = rocket.add_rocket(builder, "rocket", x := x.astype(np.float32), seed=0)
    return builder.build(), initialize_weights(builder.build(), 0, constants), x


@pytest.mark.parametrize("channels", [1, 5])
def test_random_conv_any_padding_matches_reference_counts(backend, monkeypatch, channels):
    graph, weights, x = create_example(monkeypatch, channels)
    (node,) = graph.outputs
    expected, predict = (
        run_graph(graph, weights, x)[node],
        inference.create_predictor(backend, graph, weights, Runtime()),
    )
    features = predict(x)[node]
    np.testing.assert_allclose(features, expected, rtol=0, atol=2e-7)  # one count is at least 7e-3
    assert features[5].std() > 0.1
    assert np.array_equal(predict(x[2:3, :8])[node], features[2:3])
    assert np.array_equal(predict(np.pad(x, ((0, 0), (0, 30), (0, 0)), constant_values=np.nan))[node], features)


def test_rocket_weights_largest_sum_is_exact_in_float32():
    for channels in (1, 3, 12):
        builder = GraphBuilder((ANY_LENGTH, channels))
        weights = rocket.add_rocket(builder, "rocket_large", np.ones((2, 20, channels), np.float32), seed=0)
        for node in builder.build().nodes[:-2]:
            gain = (
                np.abs(weights[f"{node.name}.kernels"]).sum(1).max()
                * np.abs(weights[f"{node.name}.mixing"]).sum(1).max()
            )
            assert gain * (1 + node.difference) * (node.input_limit + 1) < 2**24


def test_limit_sequence_memory_long_series_run_one_at_a_time(monkeypatch):
    graph, shapes = create_example(monkeypatch, 1)[0], []

    def predict(batch):
        shapes.append(batch.shape)
        return {"y": batch[:, 0]}

    x = np.ones((3, 100_000, 1), np.float32)
    x[0, 10:] = np.nan
    inference.limit_sequence_memory(predict, graph)(x)
    assert shapes == [(1, 100_000, 1), (1, 100_000, 1), (1, 10, 1)]
