"""Creates legacy checkpoints for tests: MXNet writes them, and helpers convert them to the older formats."""

import json
import struct
from pathlib import Path

import numpy as np

import backends

MEAN, STD = (120, 115, 100), (60, 55, 50)
NORMALIZATION_FLAGS = ("--mean", *MEAN, "--std", *STD)


def import_mxnet():
    backends.load("mxnet")
    import mxnet as mx

    return mx


def add_conv(x, name, channels, kernel=3, **attrs):
    attrs.setdefault("pad", (kernel // 2,) * 2)
    return import_mxnet().sym.Convolution(x, name=name, num_filter=channels, kernel=(kernel, kernel), **attrs)


def add_dense(x, name, units, **attrs):
    return import_mxnet().sym.FullyConnected(x, name=name, num_hidden=units, **attrs)


def build_backbone():
    """Returns a small 2016-style ResNeXt whose first layer uses the default fix_gamma and eps."""
    sym = import_mxnet().sym
    x = sym.BatchNorm(sym.var("data"), name="bn_data")
    x = sym.BatchNorm(add_conv(x, "conv0", 8, no_bias=True), name="bn0", fix_gamma=False, eps=2e-5)
    x = sym.Activation(x, name="relu0", act_type="relu")
    x = sym.Pooling(x, name="pool0", kernel=(3, 3), stride=(2, 2), pad=(1, 1), pool_type="max")
    x = sym.elemwise_add(
        x, sym.BatchNorm(add_conv(x, "conv1", 8, num_group=4), name="bn1", fix_gamma=False), name="plus"
    )
    x = sym.Pooling(x, name="pool1", kernel=(7, 7), global_pool=True, pool_type="avg")
    return sym.Flatten(x, name="flatten0")


def build_classifier(*widths):
    sym, features = import_mxnet().sym, build_backbone()
    return sym.Group(
        [sym.SoftmaxOutput(add_dense(features, f"fc{n}", w), name=f"softmax{n}") for n, w in enumerate(widths)]
    )


def create_random_params(symbol, shape, seed=0):
    """Returns parameters without identity values, so that a swapped gain, bias or statistic changes the output."""
    rng, (arguments, _, statistics) = np.random.default_rng(seed), symbol.infer_shape(data=(1, *shape))
    shapes = {f"arg:{name}": size for name, size in zip(symbol.list_arguments(), arguments, strict=True)}
    shapes |= {f"aux:{name}": size for name, size in zip(symbol.list_auxiliary_states(), statistics, strict=True)}
    params = {}
    for name, size in shapes.items():
        if name.endswith("weight"):
            params[name] = rng.normal(0, (2 / np.prod(size[1:])) ** 0.5, size)
        elif name != "arg:data" and not name.endswith("label"):
            params[name] = rng.uniform(-0.3, 0.3, size) + name.endswith(("gamma", "var", "scale"))
    return {name: array.astype(np.float32) for name, array in params.items()}


def save_checkpoint(prefix, symbol, shape=(3, 16, 16), epoch=0, params=None):
    """Writes the symbol and `.params` files, and returns the parameters."""
    mx, params = import_mxnet(), params or create_random_params(symbol, shape)
    symbol.save(f"{prefix}-symbol.json")
    mx.nd.save(f"{prefix}-{epoch:04}.params", {name: mx.nd.array(a, dtype=a.dtype) for name, a in params.items()})
    return params


def run_symbol(symbol, params, x):
    """Runs the operators without fusion, which in `bind` gives wrong results for some graphs."""
    mx, arrays = import_mxnet(), {"data": x} | {name[4:]: array for name, array in params.items()}
    outputs = mx.nd.CachedOp(symbol)(*(mx.nd.array(arrays.get(n, np.zeros(len(x)))) for n in symbol.list_inputs()))
    return [y.asnumpy() for y in (outputs if len(symbol) > 1 else [outputs])]


def edit_json(path, edit):
    content = json.loads(Path(path).read_bytes())
    edit(content)
    Path(path).write_text(json.dumps(content))


def downgrade_to_v2(content):
    content["attrs"] = {"mxnet_version": ["int", 1100]}
    for node in content["nodes"]:
        node["attr"] = node.pop("attrs", {})


def downgrade_to_v1(content):
    """Uses attributes under `param`, Python 2 tuples, old operator names, and no inputs for running statistics."""
    del content["attrs"], content["node_row_ptr"]
    content["heads"] = [head[:2] for head in content["heads"]]
    for node in content["nodes"]:
        attrs = node.pop("attrs", {}) if node["op"] != "null" else {}
        node["param"] = {key: value.replace(", ", "L,") for key, value in attrs.items()}
        node["inputs"] = [entry[:2] for entry in node["inputs"][:3]]
        node["op"] = {"elemwise_add": "_Plus", "SoftmaxOutput": "Softmax"}.get(node["op"], node["op"])
        node["backward_source_id"] = -1


def serialize_params(params, version):
    """Encodes a format that MXNet only reads. Version 0 has no tag and 32-bit dimensions; 1 has the V1 tag."""
    parts = [struct.pack("<QQQ", 0x112, 0, len(params))]
    for array in params.values():
        dims = struct.pack(f"<I{array.ndim}{'q' if version else 'I'}", array.ndim, *array.shape)
        parts += [struct.pack("<I", 0xF993FAC8) * version, dims, struct.pack("<iii", 2, 0, 0), array.tobytes()]
    names = [struct.pack("<Q", len(name)) + name.encode() for name in params]
    return b"".join([*parts, struct.pack("<Q", len(params)), *names])


def append_operator(prefix, kind, attrs, label=False):
    """Appends an operator, which MXNet need not support, to the first output."""

    def edit(content):
        inputs = [content["heads"][0]]
        if label:
            content["nodes"].append({"op": "null", "name": "softmax_label", "inputs": []})
            inputs.append([len(content["nodes"]) - 1, 0, 0])
            content["arg_nodes"].append(inputs[-1][0])
        content["nodes"].append({"op": kind, "name": "last", "attrs": attrs, "inputs": inputs})
        content["heads"][0] = [len(content["nodes"]) - 1, 0, 0]

    edit_json(f"{prefix}-symbol.json", edit)
