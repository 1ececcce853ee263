"""Whole ViT, SigLIP and ConvNeXt graphs: layouts, stages, inference rewrites, and each backend against NumPy."""

from dataclasses import replace

import numpy as np
import pytest

from common.config.optimizer import OptimizerConfig
from common.graph import nodes
from common.graph.builder import GraphBuilder
from common.graph.nodes import Layout
from common.graph.rewrites import optimize_for_inference
from common.networks.convnext import ConvNextConfig, build_convnext
from common.networks.vit import TextConfig, VitConfig, build_text_encoder, build_vit
from common.runtime.inference import create_predictor
from common.runtime.protocol import Runtime
from common.utils.errors import TercetError
from tests.contract.test_layers import ProjectionLoss
from tests.reference_layers import run_graph
from tests.support import assert_all_close, assert_close, create_learner, create_random_weights, import_backend_module

SIZES = {"width": 16, "depth": 2, "heads": 2, "mlp_width": 24}
DINOV2 = VitConfig(**SIZES, patch_size=4, layer_scale=1.0)
CONFIGS = {
    "dinov2": DINOV2,
    "registers": replace(DINOV2, prefix_count=3, pooling="class_mean"),
    "fc_norm": replace(DINOV2, pooling="mean", norm_after_pooling=True, qkv_bias=False),
    "siglip": VitConfig(**SIZES, patch_size=4, prefix_count=0, pooling="attention", activation="gelu_tanh"),
    "text": TextConfig(**SIZES, vocabulary_size=999, token_count=5, pooling="last", projection_width=6),
    "convnext": ConvNextConfig(depths=(2, 1), widths=(8, 16), layer_scale=1.0),
}
MAIN_FAMILIES = ["dinov2", "siglip", "text", "convnext"]


def create_example(family):
    """Returns a graph whose output is `layer`, weights large enough for every branch to matter, and an input."""
    config, rng = CONFIGS[family], np.random.default_rng(0)
    if family == "text":
        builder, x = GraphBuilder.from_graph(build_text_encoder(config)), rng.integers(0, 999, (3, 5), np.int32)
    else:
        builder, x = GraphBuilder((16, 25, 3)), rng.standard_normal((3, 16, 25, 3), np.float32)
        (build_convnext if family == "convnext" else build_vit)(builder, config)
    builder.add(nodes.Dense, "layer", units=4, init_std=0.02)
    weights = create_random_weights(graph := builder.build())
    return graph, {name: array * 10 if array.ndim == 2 else array for name, array in weights.items()}, x


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_predictor_whole_network_matches_reference(backend, family):
    graph, weights, x = create_example(family)
    assert_all_close(create_predictor(backend, graph, weights, Runtime())(x), run_graph(graph, weights, x))


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.needs(name)) for name in ("torch", "tf")])
@pytest.mark.parametrize("family", ["dinov2", "siglip", "text"])
def test_learner_bf16_tokens_gradients_approximate_fp32(name, family):
    (graph, weights, x), backend = create_example(family), import_backend_module(name, "engine")
    optimizer, gradients = OptimizerConfig(kind="sgd", weight_decay=0), []
    for precision in ("bf16", "fp32"):
        learner = create_learner(backend, graph, weights, [ProjectionLoss()], optimizer, precision=precision)
        learner.step({"x": x, "direction": np.ones((3, 4), np.float32)}, 0.1)
        gradients.append(learner.get_state().slots)
    assert_all_close(*gradients, 0.1)
    assert not np.allclose(*(slots["velocity/layer.weight"] for slots in gradients), rtol=1e-4), "bf16 was not used"


@pytest.mark.parametrize("family", CONFIGS)
def test_split_after_every_stage_composes_to_whole_network(family):
    graph, weights, x = create_example(family)
    expected = run_graph(graph, weights, x)["layer"]
    middle = "stage" if family == "convnext" else "block"
    assert list(graph.stages) == ["stem", f"{middle}1", f"{middle}2", "backbone"]
    for node in graph.stages.values():
        prefix, suffix = graph.extract_subgraph([node]), graph.split_after(node)
        assert suffix.layouts[node] is graph.layouts[node]
        features = run_graph(*optimize_for_inference(prefix, weights), x)[node]
        assert_close(run_graph(*optimize_for_inference(suffix, weights), features)["layer"], expected)


def test_optimize_for_inference_class_pooling_prunes_last_block_and_folds_scales():
    graph, _ = optimize_for_inference(*create_example("dinov2")[:2])
    assert graph.layouts["blocks.0.mlp.fc1"] is graph.layouts["blocks.1.attn"] is Layout.TOKENS
    assert graph.layouts["blocks.1.ls1"] is graph.layouts["blocks.1.mlp.fc1"] is Layout.VECTOR
    assert not any(isinstance(node, nodes.LayerScale) for node in graph.nodes)


def test_optimize_for_inference_tokens_as_output_are_kept():
    graph, weights, x = create_example("dinov2")
    graph = replace(graph, outputs=("layer", "blocks.1.mlp.fc2"))
    assert_all_close(run_graph(*optimize_for_inference(graph, weights), x), run_graph(graph, weights, x))


@pytest.mark.parametrize(
    ("shape", "layout", "kind", "fields"),
    [
        ((nodes.ANY_LENGTH, 6), None, nodes.Attention, {"heads": 1}),
        ((4, 6), Layout.TOKENS, nodes.Lstm, {"units": 2}),
        ((4,), Layout.TOKEN_IDS, nodes.Dense, {"units": 2}),
    ],
)
def test_graph_right_rank_but_wrong_layout_raises(shape, layout, kind, fields):
    builder = GraphBuilder(shape, layout=layout)
    builder.add(kind, "layer", **fields)
    with pytest.raises(TercetError, match=r"'layer'.*expected the input layout"):
        _ = builder.build().shapes


@pytest.mark.needs("torch")
def test_torch_network_trainable_weights_are_parameters():
    graph, weights, _ = create_example("dinov2")
    network = import_backend_module("torch", "network").Network(graph, weights)
    assert len(list(network.parameters())) == len(weights)


@pytest.mark.needs("tf")
def test_tf_variable_rank_3_keeps_its_axes():
    network, array = import_backend_module("tf", "network"), np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    np.testing.assert_array_equal(network.from_variable(network.to_variable(array)), array)
