"""Every supported operator, imported and run on every backend, against MXNet running the same file."""

from pathlib import Path

import numpy as np
import pytest

from common.interop.mxnet.checkpoint import LegacyCheckpoint
from common.interop.mxnet.layers import RULES
from common.interop.mxnet.model_import import MXNET_RESIZE, import_model
from common.runtime.inference import create_predictor
from common.runtime.protocol import Runtime
from common.utils.errors import TercetError
from tests import legacy
from tests.legacy import add_conv, add_dense
from tests.support import assert_close

pytestmark = pytest.mark.needs("mxnet")

SHAPE = (3, 10, 12)


def add_global_pool(s, x):
    return s.Pooling(x, global_pool=True, pool_type="avg")


def build_pooling_branches(s, x):
    sizes = {"kernel": (3, 3), "stride": (2, 2)}
    return [
        s.Pooling(
            x, **sizes, pool_type=kind, pad=(pad, pad), pooling_convention=convention, count_include_pad=count_padding
        )
        for kind, count_padding in (("max", True), ("avg", True), ("avg", False))
        for pad in (0, 1)
        for convention in ("valid", "full")
    ] + [s.Pooling(x, kernel=(2, 3)), s.Pooling(x, kernel=(10, 12), pool_type="avg"), s.Pooling_v1(x, **sizes)]


def build_squeeze_excite_branches(s, x):
    gate = s.sigmoid(add_dense(s.mean(x, axis=(2, 3)), "gate", 4))
    squeezed = add_conv(s.contrib.AdaptiveAvgPooling2D(x, output_size=1), "squeeze", 4, num_group=2)
    return [
        s.broadcast_mul(x, s.reshape(gate, shape=(-1, 4, 1, 1))),
        s.broadcast_mul(gate.expand_dims(2).expand_dims(-1), x),
        s.broadcast_mul(x, s.clip(squeezed + 3, 0, 6) / 6),
        s.squeeze(s.Pooling(x, global_pool=True, pool_type="max"), axis=(2, 3)),
        add_global_pool(s, x) + add_conv(x, "whole", 4, kernel=9, stride=(4, 4), pad=(0, 0)),
    ]


def add_split_attention(s, x, name, radix, groups, *, use_split=False):
    """The operators that GluonCV's ResNeSt exports. With `use_split`, those of the authors' first release."""
    x = s.relu(add_conv(x, f"{name}_conv", 4 * radix))
    splits = s.split(x, num_outputs=radix) if use_split else x.expand_dims(1).reshape((0, radix, 4, 0, 0))
    pooled = s.contrib.AdaptiveAvgPooling2D(sum(splits) if use_split else s.sum(splits, axis=1), output_size=1)
    logits = add_conv(pooled, f"{name}_fc", 4 * radix, 1, num_group=groups).reshape((0, groups, radix, -1))
    logits = logits.swapaxes(1, 2)
    if radix == 1:
        return s.broadcast_mul(s.sigmoid(logits).reshape((0, -1, 1, 1)), x)
    if use_split:
        weights = s.split(s.softmax(logits, axis=1).reshape((0, -1, 1, 1)), num_outputs=radix)
        return sum(s.broadcast_mul(weight, split) for weight, split in zip(weights, splits, strict=True))
    return s.sum(s.broadcast_mul(s.softmax(logits, axis=1).reshape((0, radix, -1, 1, 1)), splits), axis=1)


CASES = {
    "split attention": lambda s, x: [
        add_split_attention(s, x, "resnest", radix=2, groups=1),
        add_split_attention(s, x, "grouped", radix=3, groups=2),
        add_split_attention(s, x, "gate", radix=1, groups=2),
        add_split_attention(s, x, "split", radix=2, groups=2, use_split=True),
    ],
    "parametric activations and lrn": lambda s, x: [
        *(s.LeakyReLU(x, act_type=kind) for kind in ("elu", "selu", "gelu")),
        s.LeakyReLU(x, act_type="elu", slope=1.0),
        s.LeakyReLU(x, act_type="prelu", name="per_channel"),
        s.LeakyReLU(x, s.var("alpha", shape=(1,)), act_type="prelu"),
        s.LeakyReLU(add_dense(x, "hidden", 5), act_type="prelu", name="vector"),
        s.LRN(x * 30, nsize=5),
        s.LRN(x, nsize=3, alpha=0.5, beta=0.6, knorm=1),
    ],
    "convolutions": lambda s, x: [
        add_conv(x, "grouped", 6, num_group=2, stride=(2, 1), no_bias=True),
        add_conv(x, "dilated", 4, dilate=(2, 2), pad=(2, 1)),
        s.Convolution(x, name="rectangular", num_filter=4, kernel=(1, 3), num_group=4),
        s.Convolution_v1(x, name="old", num_filter=2, kernel=(3, 3)),
    ],
    "batch norms": lambda s, x: [
        s.BatchNorm(x, name="defaults"),
        s.BatchNorm(x, name="learned", fix_gamma=False, eps=0.1, use_global_stats=True),
        s.BatchNorm_v1(x, name="old"),
        s.contrib.SyncBatchNorm(x, name="synced", key="synced"),
        s.BatchNorm(add_dense(x, "hidden", 5, no_bias=True), name="vector", fix_gamma=False),
    ],
    "pools": build_pooling_branches,
    "tensors reused after fusion": lambda s, x: [
        (y := add_conv(x, "conv", 4)) + s.relu(y),
        (z := add_conv(x, "narrow", 4, 1)) + add_conv(s.relu(add_conv(z, "wide", 8, 1)), "back", 4, 1),
        s.tanh(h := add_dense(x, "hidden", 5)),
        s.sigmoid(h),
    ],
    "squeeze and excite": build_squeeze_excite_branches,
    "activations": lambda s, x: [
        *(s.Activation(x, act_type=kind) for kind in ("relu", "sigmoid", "tanh")),
        *(s.relu(x), s.tanh(x), s.LeakyReLU(x), s.LeakyReLU(x, slope=0.1), s.clip(x * 9, 0, 6)),
        s.L2Normalization(s.Dropout(x, p=0.3).flatten()),
    ],
    "arithmetic": lambda s, x: [
        *((x - 0.5) * 0.25, x * s.tanh(x), s.add_n(x, s.relu(x), s.tanh(x)), s.broadcast_add(x, s.relu(x))),
        s.broadcast_div(s.broadcast_sub(x, s.var("a", shape=(1, 4, 1, 1))), s.var("b_scale", shape=(4, 1, 1))),
        s.broadcast_add(
            s.broadcast_mul(x, s.var("c_scale", shape=(4,)).reshape((1, -1, 1, 1))), s.var("d", shape=(1,))
        ),
    ],
    "rearrangements": lambda s, x: [
        s.concat(*reversed(list(s.split(x, num_outputs=2)))),
        s.slice_axis(x, axis=1, begin=-3, end=None),
        s.reshape(s.BlockGrad(s.identity(s.cast(x, "float32"))), shape=(0, -1)),
        s.concat(add_global_pool(s, x), add_global_pool(s, s.relu(x))),
    ],
}


def assert_matches_mxnet(prefix, symbol, params, backend, shape=SHAPE, channels_last=False):
    model = import_model(LegacyCheckpoint(prefix, 0), SHAPE[1:], MXNET_RESIZE)
    x = np.random.default_rng(1).normal(size=(3, *shape)).astype(np.float32)
    predict = create_predictor(backend, model.graph, model.weights, Runtime())
    outputs = predict(x if channels_last else np.ascontiguousarray(x.transpose(0, 2, 3, 1)))
    for head, expected in zip(model.heads, legacy.run_symbol(symbol, params, x), strict=True):
        assert_close(head.get_logits(outputs), expected, name=head.node)


def build_case_symbol(case):
    s = legacy.import_mxnet().sym
    branches = CASES[case](s, add_conv(s.var("data"), "stem", 4))
    return s.Group([add_dense(branch, f"fc{index}", 3) for index, branch in enumerate(branches)])


@pytest.mark.parametrize("case", CASES)
def test_import_model_supported_operators_match_mxnet(case, backend, tmp_path):
    symbol = build_case_symbol(case)
    assert_matches_mxnet(tmp_path / "net", symbol, legacy.save_checkpoint(tmp_path / "net", symbol, SHAPE), backend)


@pytest.mark.parametrize(("downgrade", "params_version"), [(legacy.downgrade_to_v1, 0), (legacy.downgrade_to_v2, 1)])
def test_import_model_older_formats_match_mxnet(downgrade, params_version, backend, tmp_path):
    mx, symbol = legacy.import_mxnet(), add_dense(legacy.build_backbone(), "fc", 5)
    params = legacy.save_checkpoint(prefix := tmp_path / "net", symbol, SHAPE)
    legacy.edit_json(f"{prefix}-symbol.json", downgrade)
    Path(f"{prefix}-0000.params").write_bytes(legacy.serialize_params(params, params_version))
    loaded = {name: array.asnumpy() for name, array in mx.nd.load(f"{prefix}-0000.params").items()}
    assert_matches_mxnet(prefix, mx.sym.load(f"{prefix}-symbol.json"), loaded, backend)


def test_import_model_gluon_preprocessing_matches_mxnet(backend, tmp_path):
    s = legacy.import_mxnet().sym
    x = s.broadcast_div(s.broadcast_minus(s.var("data"), s.var("m", shape=(1, 1, 1, 3))), s.var("s_scale", shape=(3,)))
    symbol, shape = add_dense(add_conv(x.transpose((0, 3, 1, 2)), "same", 4), "same_", 3), (*SHAPE[1:], 3)
    params = legacy.save_checkpoint(tmp_path / "net", symbol, shape)
    legacy.edit_json(tmp_path / "net-symbol.json", lambda content: content["nodes"][-1].update(name="same"))
    assert_matches_mxnet(tmp_path / "net", symbol, params, backend, shape, channels_last=True)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda s, x: s.InstanceNorm(x), "operator InstanceNorm"),
        (lambda s, x: s.softmax(x, axis=1), "only in split attention"),
        (lambda s, x: s.sum(x.expand_dims(1), axis=3), "select a channel axis"),
        (lambda s, x: s.BatchNorm(x.expand_dims(1)), "only in split attention"),
        (lambda s, x: s.Activation(x, act_type="softrelu"), "act_type=softrelu"),
        (lambda s, x: s.Pooling(x, kernel=(2, 2), pool_type="sum"), "pool_type=sum"),
        (lambda s, x: s.Pooling_v1(x, kernel=(3, 3), pad=(1, 1)), "edges"),
        (lambda s, x: s.BatchNorm(x, axis=2), "axis=1"),
        (lambda s, x: s.concat(x, x, dim=2), "dim=1"),
        (lambda s, x: s.Dropout(x, mode="always"), "mode=always"),
        (lambda s, x: s.clip(x, 0, 1), "0 and 6"),
        (lambda s, x: s.reshape(x, shape=(0, 8, -1)), "only flattening"),
        (lambda s, x: s.reshape(x, shape=(1, -1)), "only flattening"),
        (lambda s, x: s.transpose(x, (0, 2, 3, 1)), "channels first"),
        (lambda s, x: s.broadcast_add(x, add_global_pool(s, x)), "broadcasting"),
        (lambda s, x: s.broadcast_mul(x, s.var("mask", shape=(1, 1, 10, 12))), "one constant per channel"),
        (lambda s, x: s.cast(s.cast(x, "int32"), "float32"), "dtype=int32"),
    ],
)
def test_import_model_unsupported_operator_suggests_cut(layer, message, tmp_path):
    s = legacy.import_mxnet().sym
    legacy.save_checkpoint(tmp_path / "net", add_dense(layer(s, add_conv(s.var("data"), "stem", 4)), "fc", 3), SHAPE)
    with pytest.raises(TercetError, match=rf"{message}.*--cut stem "):
        import_model(LegacyCheckpoint(tmp_path / "net", 0), SHAPE[1:], MXNET_RESIZE)


def test_mxnet_guide_lists_every_supported_operator():
    guide = (Path(__file__).parents[2] / "docs" / "mxnet.md").read_text(encoding="utf-8")
    assert [kind for kind in RULES if f"`{kind}`" not in guide] == []
