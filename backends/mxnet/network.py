"""A Graph as hybridized Gluon blocks that share one set of parameters."""

import math
import os
from collections.abc import Mapping, Sequence

import mxnet as mx
from mxnet import autograd, gluon, nd, sym
from mxnet.gluon import ParameterDict

from backends.mxnet.symbols import LoweredGraph
from common.graph.execution import ForwardMode
from common.graph.graph import Graph
from common.model.serialization import load_classifier_parts
from common.utils.arrays import Array, Arrays

Tensors = Mapping[str, nd.NDArray]


def to_ndarray(array: Array, context: mx.Context) -> nd.NDArray:
    """Copies `array`, keeping its dtype. NDArrays cannot be 0-d, so a scalar gets shape (1,)."""
    return nd.array(array.reshape(array.shape or 1), context, array.dtype)


def create_parameters(graph: Graph, weights: Arrays, context: mx.Context, *, trainable: bool = True) -> ParameterDict:
    params = ParameterDict()
    for name, weight in graph.weights.items():
        grad_req = "write" if trainable and weight.trainable else "null"
        parameter = params.get(name, shape=weight.shape, grad_req=grad_req, init="zeros")
        parameter.initialize(ctx=context)
        parameter.set_data(to_ndarray(weights[name], context))
    return params


def create_block(outputs: sym.Symbol, inputs: Sequence[sym.Symbol], params: ParameterDict) -> gluon.SymbolBlock:
    block = gluon.SymbolBlock(outputs, list(inputs), params)
    block.hybridize(static_alloc=True, static_shape=True)
    return block


def call_block(block: gluon.SymbolBlock, *inputs: nd.NDArray) -> list[nd.NDArray]:
    """Returns the block's outputs as a list, even if there is only one."""
    outputs = block(*inputs)
    return [outputs] if isinstance(outputs, nd.NDArray) else list(outputs)


class ForwardPass:
    """One forward pass of a training step. It owns the buffers that its backward pass reads."""

    def __init__(self, graph: Graph, params: ParameterDict, mode: ForwardMode, mask_names: Sequence[str]) -> None:
        lowered = LoweredGraph(graph, mode, mask_names)
        self._graph, self._params, self._batch_norms = graph, params, list(lowered.statistics)
        statistics = [symbol for pair in lowered.statistics.values() for symbol in pair]
        self._block = create_block(sym.Group([*lowered.outputs.values(), *statistics]), lowered.inputs, params)

    def __call__(self, x: nd.NDArray, masks: Tensors) -> dict[str, nd.NDArray]:
        values = iter(call_block(self._block, x, *masks.values()))
        outputs = {name: next(values) for name in self._graph.outputs}
        with autograd.pause():
            for node in self._batch_norms:
                count = x.shape[0] * math.prod(self._graph.shapes[node.name][:-1])
                for key, correction in (("running_mean", 1), ("running_var", count / (count - 1))):
                    running = self._params[f"{node.name}.{key}"].data()
                    nd.add_n(running * (1 - node.momentum), next(values) * (node.momentum * correction), out=running)
        return outputs


class Classifier(gluon.Block):
    """Maps a channels-last batch (images: (N, H, W, C) on the 0-255 scale) to the logits by head name."""

    def __init__(self, graph: Graph, weights: Arrays, outputs: Mapping[str, str]) -> None:
        super().__init__()
        lowered, params = LoweredGraph(graph, None), create_parameters(graph, weights, mx.cpu())
        symbol = sym.Group([lowered.outputs[node] for node in outputs.values()])
        self.network = gluon.SymbolBlock(symbol, lowered.inputs, params)
        self.heads = tuple(outputs)

    def forward(self, x: nd.NDArray) -> dict[str, nd.NDArray]:
        return dict(zip(self.heads, call_block(self.network, x.astype("float32", copy=False)), strict=True))


def to_module(path: str | os.PathLike[str]) -> Classifier:
    """Loads a run directory, or the output of `convert`, as a Gluon block.

    It is in training mode under `autograd.record()`.

    Raises:
        TercetError: If `path` holds no readable model.
    """
    return Classifier(*load_classifier_parts(path))
