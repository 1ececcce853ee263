"""Each layer kind on each backend against float64 NumPy: inference, training and gradients."""

from dataclasses import dataclass
from typing import get_args

import numpy as np
import pytest

from common.config.optimizer import OptimizerConfig
from common.graph import nodes
from common.graph.builder import GraphBuilder
from common.graph.execution import sample_dropout_masks
from common.graph.nodes import ANY_LENGTH
from common.objectives.term import LossTerm
from common.runtime.inference import create_predictor
from common.runtime.protocol import Runtime
from tests.reference_layers import run_graph
from tests.support import GRADIENT_TOLERANCE, assert_close, create_learner, create_random_weights, import_backend_module

MAP, SMALL_MAP, VECTOR, SEQUENCE = (6, 7, 3), (4, 3, 3), (5,), (ANY_LENGTH, 2)
TOKENS, TOKEN_IDS, VOCABULARY_SIZE = (5, 4), (7,), 11
INPUT_LAYOUTS = {TOKENS: nodes.Layout.TOKENS, TOKEN_IDS: nodes.Layout.TOKEN_IDS}


def create_unary_case(kind, shape=MAP, **fields):
    return shape, lambda builder: builder.add(kind, "layer", **fields)


def create_binary_case(kind, pooled=False):
    def build(builder):
        first = builder.last_node
        second = builder.add_conv("other", channels=8, kernel=3)
        builder.add(kind, "layer", first, builder.add(nodes.GlobalPool, "gate") if pooled else second)

    return MAP, build


def add_narrow_groups(builder):
    builder.add_conv("wider", channels=32, kernel=1)
    builder.add_conv("layer", channels=32, kernel=3, groups=8)


def add_reused_shortcut(builder):
    shortcut = builder.last_node
    builder.add_conv("inner", channels=8, kernel=3)
    builder.add(nodes.Add, "sum", builder.add(nodes.BatchNorm, "norm"), shortcut)
    builder.add(nodes.Concat, "layer", builder.add(nodes.Activation, "relu"), shortcut)


def add_lora(builder):
    x, base = builder.last_node, builder.add(nodes.Dense, "base", units=6)
    builder.add(nodes.Dense, "down", x, units=2, bias=False)
    builder.add(nodes.Dense, "up", units=6, bias=False)
    builder.add(nodes.Add, "layer", base, builder.add(nodes.Scale, "scale", factor=0.3))


def add_channel_swap(builder):
    x = builder.last_node
    builder.add(nodes.Concat, "layer", builder.add(nodes.Slice, "slice", start=1, stop=2), x)


def add_radix_softmax(builder):
    builder.add(nodes.Dense, "wider", units=6, init_std=0.1)
    builder.add(nodes.RadixSoftmax, "layer", radix=3)


def add_random_conv(builder):
    builder.add(nodes.RandomConv, "transform", dilations=(1, 2), kernel_count=3, threshold_count=2, difference=True)
    builder.add(nodes.Dense, "layer", units=2)


def create_chain_case(shape, *steps):
    """Returns a case that applies several (kind, fields) in sequence, which costs less time than one case each."""

    def build(builder):
        for index, (kind, fields) in enumerate(steps, 1):
            builder.add(kind, "layer" if index == len(steps) else f"step{index}", **fields)

    return shape, build


CHANNELWISE_STEPS = (
    (nodes.LayerNorm, {"epsilon": 0.1}),
    (nodes.PRelu, {}),
    (nodes.LayerScale, {}),
    (nodes.Dense, {"units": 6}),
    (nodes.LayerScale, {}),
)
WINDOW = {"window": (3, 3), "stride": (2, 2), "padding": (1, 1)}
CASES = {
    "normalize map": create_unary_case(nodes.Normalize),
    "normalize vector": create_unary_case(nodes.Normalize, VECTOR),
    "conv": create_unary_case(nodes.Conv, channels=4, kernel=(3, 3), padding=(1, 1), bias=True),
    "conv uneven": create_unary_case(nodes.Conv, channels=4, kernel=(2, 3), stride=(2, 1), padding=(0, 2)),
    "conv dilated": create_unary_case(nodes.Conv, channels=4, kernel=(3, 3), dilation=(2, 2), padding=(2, 2)),
    "conv grouped": create_unary_case(nodes.Conv, channels=16, kernel=(3, 3), stride=(2, 2), padding=(1, 1), groups=4),
    "conv narrow groups": (MAP, add_narrow_groups),
    "conv depthwise": create_unary_case(nodes.Conv, channels=8, kernel=(3, 3), padding=(1, 1), groups=8),
    # Maps this small, in batches of 16 or more, run across the batch.
    "conv across": create_unary_case(nodes.Conv, SMALL_MAP, channels=4, kernel=(3, 3), padding=(1, 1), bias=True),
    "conv across strided": create_unary_case(
        nodes.Conv, SMALL_MAP, channels=4, kernel=(3, 3), stride=(1, 2), padding=(1, 1)
    ),
    "batch norm map": create_unary_case(nodes.BatchNorm, epsilon=1e-3),
    "batch norm vector": create_unary_case(nodes.BatchNorm, VECTOR),
    "dense": create_unary_case(nodes.Dense, VECTOR, units=3),
    "dense without bias": create_unary_case(nodes.Dense, VECTOR, units=3, bias=False),
    **{name: create_unary_case(nodes.Activation, function=name) for name in ("relu", "relu6", "sigmoid", "tanh")},
    "leaky relu": create_unary_case(nodes.Activation, function="leaky_relu", slope=0.1),
    "max pool": create_unary_case(nodes.Pool, **WINDOW),
    "max pool ceil": create_unary_case(nodes.Pool, window=(3, 3), stride=(2, 2), ceil=True),
    **{
        f"average pool ceil={ceil} padding={count_padding}": create_unary_case(
            nodes.Pool, function="average", **WINDOW, ceil=ceil, count_padding=count_padding
        )
        for ceil in (False, True)
        for count_padding in (False, True)
    },
    "global average": create_unary_case(nodes.GlobalPool),
    "global max": create_unary_case(nodes.GlobalPool, function="max"),
    "add": create_binary_case(nodes.Add),
    "multiply": create_binary_case(nodes.Multiply),
    "gate": create_binary_case(nodes.Multiply, pooled=True),
    "concat": create_binary_case(nodes.Concat),
    "shortcut read again": (MAP, add_reused_shortcut),
    "slice map": create_unary_case(nodes.Slice, start=3, stop=8),
    "slice vector": create_unary_case(nodes.Slice, VECTOR, start=0, stop=2),
    "flatten": create_unary_case(nodes.Flatten),
    "unit norm": create_unary_case(nodes.UnitNorm, VECTOR, length=3.0),
    "dropout map": create_unary_case(nodes.Dropout, rate=0.4),
    "dropout vector": create_unary_case(nodes.Dropout, VECTOR, rate=0.4),
    "random conv": (SEQUENCE, add_random_conv),
    "lstm": create_unary_case(nodes.Lstm, SEQUENCE, units=3, layers=2),
    **{
        name: create_unary_case(nodes.Activation, function=name) for name in ("gelu", "gelu_tanh", "quick_gelu", "selu")
    },
    "gelu tokens": create_unary_case(nodes.Activation, TOKENS, function="gelu"),
    "elu": create_unary_case(nodes.Activation, function="elu", slope=0.4),
    "channelwise map": create_chain_case(MAP, *CHANNELWISE_STEPS),
    "channelwise tokens": create_chain_case(TOKENS, *CHANNELWISE_STEPS),
    "channelwise vector": create_chain_case(VECTOR, *CHANNELWISE_STEPS),
    "local response norm": create_unary_case(nodes.LocalResponseNorm, size=5, alpha=0.3, beta=0.6, offset=1.5),
    "radix softmax": (VECTOR, add_radix_softmax),
    "lora": (TOKENS, add_lora),
    "slice and concat tokens": (TOKENS, add_channel_swap),
    "patch embedding": create_unary_case(nodes.PatchEmbedding, prefix_count=2),
    "patch embedding without prefix": create_unary_case(nodes.PatchEmbedding, prefix_count=0),
    "token embedding": create_unary_case(nodes.TokenEmbedding, TOKEN_IDS, vocabulary_size=VOCABULARY_SIZE, channels=4),
    "attention": create_unary_case(nodes.Attention, TOKENS, heads=2),
    "attention pool": create_chain_case(TOKENS, (nodes.Scale, {"factor": 20.0}), (nodes.AttentionPool, {"heads": 3})),
    **{
        f"token pool {name}": create_unary_case(nodes.TokenPool, TOKENS, function=name, prefix_count=2)
        for name in ("class", "mean", "last")
    },
}


def create_example(case):
    """Returns a graph, weights and an input. A preceding trainable layer checks the layer's input gradient."""
    shape, build = CASES[case]
    builder, rng = GraphBuilder(shape, layout=INPUT_LAYOUTS.get(shape)), np.random.default_rng(0)
    if shape in (MAP, SMALL_MAP):
        builder.add_conv("before", channels=8, kernel=1)
    elif shape == VECTOR:
        builder.add(nodes.Dense, "before", units=5, bias=False)
    elif shape == TOKENS:
        builder.add(nodes.Dense, "before", units=18, init_std=0.2)
    build(builder)
    batch_size = 18 if shape == SMALL_MAP else 4
    x = (4 * rng.standard_normal((batch_size, *(9 if size == ANY_LENGTH else size for size in shape)))).astype(
        np.float32
    )
    if shape == TOKEN_IDS:
        x = rng.integers(0, VOCABULARY_SIZE, x.shape, np.int32)
    if shape == SEQUENCE:
        x[1, 1:] = x[2, 5:] = np.nan
    return builder.build(), create_random_weights(builder.build()), x


@dataclass(frozen=True)
class ProjectionLoss(LossTerm):
    def get_required_nodes(self):
        return ["layer"]

    def compute_losses(self, step):
        return {"loss": step.ops.reduce_sum(step.forward("x")["layer"] * step.batch["direction"])}


def test_cases_all_node_kinds_are_covered():
    covered = {type(node) for case in CASES for node in create_example(case)[0].nodes}
    assert covered == set(get_args(get_args(nodes.Node)[0]))


@pytest.mark.parametrize("case", CASES)
def test_layer_inference_matches_reference(backend, case):
    graph, weights, x = create_example(case)
    predict, expected = create_predictor(backend, graph, weights, Runtime()), run_graph(graph, weights, x)["layer"]
    for rows in (slice(None), slice(1, 2), slice(None)):
        actual = predict(x[rows])["layer"]
        assert actual.shape == expected[rows].shape
        assert_close(actual, expected[rows])


@pytest.mark.parametrize("case", CASES)
def test_layer_training_matches_reference_value_and_gradients(backend, case):
    graph, weights, x = create_example(case)
    rng = np.random.default_rng(1)
    masks = sample_dropout_masks(graph, len(x), rng)
    direction = rng.standard_normal((len(x), *graph.shapes["layer"])).astype(np.float32)
    learner = create_learner(backend, graph, weights, [ProjectionLoss()], OptimizerConfig(kind="sgd", weight_decay=0))
    loss = learner.step({"x": x, "direction": direction, **{f"masks/x/{k}": m for k, m in masks.items()}}, 0.1)["loss"]

    def compute_products(overrides):
        return run_graph(graph, weights | overrides, x, training=True, masks=masks)["layer"] * direction

    assert_close(float(loss), compute_products({}).sum(), floor=np.abs(compute_products({})).max())
    # After one step of SGD, the velocity is the gradient.
    for slot, gradient in learner.get_state().slots.items():
        name = slot.removeprefix("velocity/")
        for _ in range(3):
            delta = 1e-7 * rng.standard_normal(gradient.shape)
            difference = (
                compute_products({name: weights[name] + delta}) - compute_products({name: weights[name] - delta})
            ).sum() / 2
            assert_close(
                (gradient * delta).sum(), difference, GRADIENT_TOLERANCE, name, 1e-7 * np.linalg.norm(gradient)
            )


@pytest.mark.needs("tf")
@pytest.mark.parametrize("case", ["conv grouped", "conv depthwise"])
def test_grouped_conv_tf_without_onednn_matches_reference(monkeypatch, case):
    monkeypatch.setattr(import_backend_module("tf", "layers"), "_has_grouped_gradients", lambda: False)
    test_layer_training_matches_reference_value_and_gradients(import_backend_module("tf", "engine"), case)


@pytest.mark.needs("tf")
def test_lstm_tf_chunked_scan_matches_reference(monkeypatch):
    monkeypatch.setattr(import_backend_module("tf", "layers"), "_MAX_SCAN_STEPS", 4)
    monkeypatch.setattr("math.isqrt", lambda _: 4)  # 9 steps leave a partial chunk
    test_layer_training_matches_reference_value_and_gradients(import_backend_module("tf", "engine"), "lstm")
