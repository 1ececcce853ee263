"""Reads the original SKA tool's teachers: `.sav` files that contain a pickled LSTM with a linear layer."""

from pathlib import Path

import numpy as np

from common.graph.builder import GraphBuilder
from common.graph.nodes import ANY_LENGTH, Dense, Lstm
from common.graph.weights import select_weights
from common.interop.torch_files import get_entries, open_torch_file
from common.model.heads import Head
from common.model.model import Model
from common.utils.errors import TercetError

_MODEL_CLASS = "model.LSTM"
_LAYER_CLASSES = {"lstm": "torch.nn.modules.rnn.LSTM", "fc": "torch.nn.modules.linear.Linear"}
_ALLOWED_GLOBALS = (
    _MODEL_CLASS,
    *_LAYER_CLASSES.values(),
    "torch.nn.modules.activation.Softmax",
    "torch.nn.backends.thnn._get_thnn_function_backend",
    "builtins.set",  # modules contain a set since PyTorch 1.6
    "__builtin__.set",
)
_MAX_LAYERS = 64


def read_teacher(path: Path) -> Model:
    """Returns the teacher as a Model. The file has no class names, so the classes are numbered from 0.

    Raises:
        TercetError: The file is corrupt, contains another architecture, or has non-finite weights.
    """
    hint = "Use a .sav file of the original tool, a run directory, or a file of probabilities."
    with open_torch_file(path, "a teacher", hint, _ALLOWED_GLOBALS) as file:
        if getattr(file.content, "name", None) != _MODEL_CLASS:
            raise ValueError(f"it contains no {_MODEL_CLASS}")
        modules = get_entries(file.content.state["_modules"])
        if {key: getattr(modules[key], "name", None) for key in modules.keys() - {"softmax"}} != _LAYER_CLASSES:
            raise ValueError("its layers are not `lstm` and `fc`")
        arrays = {
            f"{layer}.{name}": file.read_array(tensor)
            for layer in _LAYER_CLASSES
            for name, tensor in get_entries(modules[layer].state["_parameters"]).items()
        }
        (class_count, units), (_, channels) = arrays["fc.weight"].shape, arrays["lstm.weight_ih_l0"].shape
        layer_count = sum(f"lstm.weight_hh_l{layer}" in arrays for layer in range(_MAX_LAYERS))
        if min(class_count - 1, units, channels, layer_count) < 1:
            raise ValueError("a layer is empty")
    builder = GraphBuilder((ANY_LENGTH, channels))
    builder.add(Lstm, "lstm", units=units, layers=layer_count)
    builder.add(Dense, "fc", units=class_count)
    graph = builder.build()
    if unexpected := arrays.keys() - graph.weights.keys():
        raise TercetError(f"{path}: expected a unidirectional LSTM, got one with the weight {min(unexpected)!r}.")
    with np.errstate(over="ignore"):
        weights = select_weights(graph, arrays, path)
    if not all(np.isfinite(array).all() for array in weights.values()):
        raise TercetError(f"{path}: expected finite weights, got NaN or infinity.")
    return Model(graph, weights, (Head("task1", "softmax", tuple(map(str, range(class_count))), "task1", "fc"),), None)
