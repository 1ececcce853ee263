"""Writes the original SKA tool's `.sav` files without torch, with the bytes that PyTorch 0.4 pickles for a module."""

import pickle
import struct

import numpy as np


def encode_global(name):
    return b"c" + "\n".join(name.rsplit(".", 1)).encode() + b"\n"


def encode_value(item):
    """Returns the pickle opcodes for `item`. Bytes are treated as opcodes and returned unchanged."""
    if isinstance(item, bytes):
        return item
    if isinstance(item, tuple):
        return b"(" + b"".join(map(encode_value, item)) + b"t"
    if isinstance(item, list):
        return b"](" + b"".join(map(encode_value, item)) + b"e"
    if isinstance(item, dict):
        return b"}" + _encode_items(item)
    if isinstance(item, str):
        return b"X" + struct.pack("<I", len(item.encode())) + item.encode()
    return pickle.dumps(item, 2)[2:-1]


def _encode_items(entries):
    return b"(" + b"".join(encode_value(key) + encode_value(item) for key, item in entries.items()) + b"u"


def encode_call(name, *arguments):
    return encode_global(name) + encode_value(arguments) + b"R"


def encode_ordered_dict(entries):
    return encode_call("collections.OrderedDict") + _encode_items(entries)


def encode_pickle(item):
    return b"\x80\x03" + encode_value(item) + b"."


def encode_tensor(array, offset=0, shape=None, strides=None):
    array = np.array(array, np.float32)
    storage = encode_call("torch.FloatStorage", array.ravel().tolist())
    strides = tuple(stride // 4 for stride in array.strides) if strides is None else strides
    return encode_call("torch._utils._rebuild_tensor_v2", storage, offset, shape or array.shape, strides, True, None)


def encode_module(name, parameters=None, modules=None, **attributes):
    state = {
        "_backend": encode_call("torch.nn.backends.thnn._get_thnn_function_backend"),
        "_parameters": encode_ordered_dict({key: encode_tensor(array) for key, array in (parameters or {}).items()}),
        "_modules": encode_ordered_dict(modules or {}),
    }
    return encode_global(name) + b")\x81" + encode_value(state | attributes) + b"b"


def encode_sav_file(weights, **attributes):
    """Returns the bytes of a `.sav` file. `weights` is a state dict with the keys `lstm.*` and `fc.*`."""
    lstm, fc = ({k.partition(".")[2]: v for k, v in weights.items() if k.startswith(p)} for p in ("lstm.", "fc."))
    modules = {
        "lstm": encode_module("torch.nn.modules.rnn.LSTM", lstm, batch_first=True),
        "fc": encode_module("torch.nn.modules.linear.Linear", fc),
        "softmax": encode_module("torch.nn.modules.activation.Softmax", dim=-1),
    }
    return encode_pickle(encode_module("model.LSTM", modules=modules, **attributes))


def create_lstm_weights(layers=2, units=3, classes=4, channels=1, seed=0):
    shapes = {"fc.weight": (classes, units), "fc.bias": (classes,)}
    for layer in range(layers):
        shapes[f"lstm.weight_ih_l{layer}"] = (4 * units, units if layer else channels)
        shapes[f"lstm.weight_hh_l{layer}"] = (4 * units, units)
        shapes[f"lstm.bias_ih_l{layer}"] = shapes[f"lstm.bias_hh_l{layer}"] = (4 * units,)
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
