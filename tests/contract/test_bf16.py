"""bf16 against float32: convolution gradients, and cached features."""

import ctypes
import platform
from itertools import product

import numpy as np
import pytest

from common.config.optimizer import OptimizerConfig
from common.graph.builder import GraphBuilder
from common.model.serialization import load_model
from common.utils.hardware import get_cpu_bf16_support
from tests.contract.test_layers import ProjectionLoss
from tests.support import assert_all_close, create_learner, create_random_weights, import_backend_module

M_PERTURB = -6
MAP_SIZES = [(1, 1), (5, 1), (2, 2), (2, 5), (5, 2), (3, 3), (3, 7), (4, 4), (6, 6), (7, 7), (13, 14)]


@pytest.fixture
def poisoned_heap():
    """Makes glibc fill new allocations with huge floats, which exposes reads of uninitialized memory."""
    mallopt = ctypes.CDLL(None).mallopt if platform.libc_ver()[0] == "glibc" else lambda *_: None
    mallopt(M_PERTURB, 128)
    yield
    mallopt(M_PERTURB, 0)


@pytest.mark.skipif(get_cpu_bf16_support() == "none", reason="this CPU cannot compute in bf16")
@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.needs(name)) for name in ("torch", "tf")])
def test_conv_bf16_small_maps_gradients_match_fp32(name, poisoned_heap):
    rng, optimizer = np.random.default_rng(0), OptimizerConfig(kind="sgd", weight_decay=0)
    for sides, stride in product(MAP_SIZES, (1, 2)):
        builder = GraphBuilder((*sides, 8))
        builder.add_conv("before", channels=32, kernel=1)
        builder.add_conv("layer", channels=64, kernel=3, stride=stride)
        graph, gradients = builder.build(), []
        batch = {"x": (18, *graph.input_shape), "direction": (18, *graph.shapes["layer"])}
        batch = {key: rng.standard_normal(shape, np.float32) for key, shape in batch.items()}
        for precision in ("bf16", "fp32"):
            backend = import_backend_module(name, "engine")
            learner = create_learner(
                backend, graph, create_random_weights(graph), [ProjectionLoss()], optimizer, precision=precision
            )
            learner.step(batch, 0.1)
            gradients.append(learner.get_state().slots)
        assert_all_close(*gradients, 0.03)


@pytest.mark.skipif(get_cpu_bf16_support() == "none", reason="this CPU cannot compute in bf16")
@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.needs(name)) for name in ("torch", "tf")])
@pytest.mark.parametrize("freeze", ["block1", "backbone"])
def test_feature_cache_bf16_matches_uncached_run(name, freeze, tercet, digits, tmp_path, monkeypatch):
    flags = ["--data-train", digits / "digit_val.lst", "--model", "convnet", "--freeze", freeze, "--steps", 3]
    for gigabytes in ("0", "1"):
        monkeypatch.setenv("TERCET_CACHE_GB", gigabytes)
        tercet("slst", *flags, "--precision", "bf16", "--backend", name, "--out", tmp_path / gigabytes)
    assert_all_close(*(load_model(tmp_path / gigabytes).weights for gigabytes in ("0", "1")), 1e-6)
