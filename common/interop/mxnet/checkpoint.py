"""Locates the symbol and `.params` files of a legacy MXNet checkpoint, and translates them to a graph."""

import glob
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from common.graph import nodes
from common.graph.graph import Graph
from common.interop.mxnet.layers import RULES
from common.interop.mxnet.params import read_params
from common.interop.mxnet.symbol import BGR, INPUT, Operator, Port, Symbol, read_symbol
from common.interop.mxnet.translation import ChannelView, TranslationContext, Value, WeightsError
from common.networks import NORMALIZE
from common.utils.arrays import Array, Arrays
from common.utils.errors import TercetError

SYMBOL_SUFFIX = "-symbol.json"

_match_params_path = re.compile(r"(.+)-([0-9]{4,9})\.params").fullmatch


@dataclass(frozen=True)
class TranslatedNetwork:
    """A translated checkpoint. Its first node is a Normalize with mean 0 and std 1.

    Attributes:
        source_ports: For each node, the MXNet output that has the same values.
        input_name: The name of the symbol's input variable.
        channels_last: Whether that input is N×H×W×C.
    """

    graph: Graph
    weights: Arrays
    source_ports: Mapping[str, Port]
    input_name: str
    channels_last: bool


def get_checkpoint_prefix(name: str | Path) -> str:
    """Returns the prefix of `name`, which is a prefix or the path of a symbol or `.params` file."""
    path = str(Path(name).expanduser())
    return match[1] if (match := _match_params_path(path)) else path.removesuffix(SYMBOL_SUFFIX)


def is_checkpoint(name: str | Path) -> bool:
    return Path(get_checkpoint_prefix(name) + SYMBOL_SUFFIX).is_file()


class LegacyCheckpoint:
    """A symbol and the `.params` file of `epoch`. If `epoch` is None, `name` must identify exactly one such file."""

    def __init__(self, name: str | Path, epoch: int | None) -> None:
        prefix = get_checkpoint_prefix(name)
        self.symbol: Symbol = read_symbol(Path(prefix + SYMBOL_SUFFIX))
        if name_match := _match_params_path(str(name)):
            if epoch not in (None, int(name_match[2])):
                raise TercetError(f"{name} is epoch {int(name_match[2])}, but --epoch is {epoch}. Specify only one.")
            epoch = int(name_match[2])
        matches = map(_match_params_path, glob.glob(f"{glob.escape(prefix)}-*.params"))  # noqa: PTH207
        epochs = sorted(int(match[2]) for match in matches if match and match[1] == prefix)
        if epoch not in epochs and (epoch is not None or len(epochs) != 1):
            problem = f"{prefix}-{epoch:04}.params: not found" if epoch is not None else f"{prefix}: expected --epoch"
            raise TercetError(f"{problem}. Epochs with a .params file: {', '.join(map(str, epochs[-20:])) or 'none'}.")
        self.epoch = epochs[0] if epoch is None else epoch
        self.params_path = Path(f"{prefix}-{self.epoch:04}.params")

    @cached_property
    def params(self) -> dict[str, Array]:
        return read_params(self.params_path)

    def translate(
        self, output_ports: Sequence[Port], size: tuple[int, int], *, bgr: bool = False, pool: bool = False
    ) -> TranslatedNetwork:
        """Translates the operators that compute `output_ports`. Each graph output is a vector.

        Args:
            size: The input's (height, width).
            bgr: Whether the network expects BGR. The graph then reverses the channels of its RGB input.
            pool: Whether to average an output that is a feature map, instead of rejecting it.

        Raises:
            TercetError: An operator is unsupported, or the weights do not match the symbol.
        """
        operators = self.symbol.operators
        layers = {i: operators[i] for i in self.symbol.find_dependencies(output_ports) if not operators[i].is_variable}
        input_port = self._find_input_port(list(layers.values()))
        channels, channels_last = self._infer_input_layout(list(layers.values()), size)
        ctx = TranslationContext(self.symbol, self.params, (*size, channels))
        image = _add_preprocessing(ctx, channels, bgr)
        if channels_last:
            image = replace(image, shape=(*size, channels), channels_last=True)
        ctx.operands[input_port] = image
        source_ports: dict[str, Port] = {}
        for op_index, op in layers.items():
            node_count = len(ctx.nodes)
            self._translate_operator(ctx, op_index, op)
            new_nodes = {node.name for node in ctx.nodes[node_count:]}
            for output_index in range(max(len(new_nodes), 1)):
                value = ctx.operands.get(port := Port(op_index, output_index))
                if isinstance(value, Value) and value.node in new_nodes and not value.channels_last:
                    source_ports[value.node] = port
        outputs = [self._add_output_vector(ctx, port, pool) for port in output_ports]
        source_ports = dict(zip(outputs, output_ports, strict=True)) | source_ports
        if len(set(outputs)) < len(outputs):
            raise TercetError(f"{self.symbol.path}: two outputs are the same layer. Choose among them with --outputs.")
        graph = Graph(INPUT, ctx.shapes[INPUT], tuple(ctx.nodes), ()).extract_subgraph(outputs)
        weights = {name: ctx.weights[name] for name in graph.weights}
        source_ports = {node.name: source_ports[node.name] for node in graph.nodes if node.name in source_ports}
        return TranslatedNetwork(graph, weights, source_ports, self.symbol.get_operator(input_port).name, channels_last)

    def _find_input_port(self, layers: list[Operator]) -> Port:
        for port in (op.inputs[0] for op in layers if op.inputs):
            source = self.symbol.get_operator(port)
            if source.is_variable and (source.name == "data" or source.name not in self.params):
                return port
        raise TercetError(f"{self.symbol.path}: expected layers that read an image, found none.")

    def _infer_input_layout(self, layers: list[Operator], size: tuple[int, int]) -> tuple[int, bool]:
        """Returns (channels, channels_last), from the first weight's shape and any transpose before it."""
        channels_last = False
        for op in layers:
            channels_last |= op.kind == "transpose"
            weight = self.params.get(self.symbol.get_operator(op.inputs[1]).name) if op.inputs[1:] else None
            if weight is not None and op.kind.startswith("Convolution"):
                return 1 if weight.shape[1:2] == (1,) and op.get_str("num_group", 1) == "1" else 3, channels_last
            if weight is not None and op.kind == "FullyConnected":  # flattened grayscale images are the usual case
                return 1 if weight.shape[1:] != (3 * size[0] * size[1],) else 3, channels_last
        return 3, channels_last

    def _translate_operator(self, ctx: TranslationContext, op_index: int, op: Operator) -> None:
        location, hint = f"{self.symbol.path}: layer {op.label!r}", self._format_cut_hint(ctx, op)
        if op.kind not in RULES:
            kind = f"Custom ({op.attrs.get('op_type')})" if op.kind == "Custom" else op.kind
            raise TercetError(f"{location} uses the operator {kind}, which is not supported.{hint}")
        try:
            result = RULES[op.kind](ctx, op)
        except WeightsError as error:
            raise TercetError(f"{location} ({op.kind}) does not match {self.params_path.name}: {error}.") from error
        except ValueError as error:
            raise TercetError(f"{location} ({op.kind}) cannot be imported: {error}.{hint}") from error
        for output_index, operand in enumerate(result if isinstance(result, list) else [result]):
            ctx.operands[Port(op_index, output_index)] = operand

    def _format_cut_hint(self, ctx: TranslationContext, op: Operator) -> str:
        """Suggests the last layer before `op` at which the network can be truncated."""
        for port in op.inputs:
            while isinstance(ctx.operands.get(port), ChannelView):
                port = self.symbol.get_operator(port).inputs[0]
            source, value = self.symbol.get_operator(port), ctx.operands.get(port)
            if isinstance(value, Value) and not source.is_variable:
                hint = f" If that layer outputs the logits, use --outputs {source.label}." * ctx.is_vector(value)
                return f" To keep the layers before it as a backbone: tercet convert --cut {source.label} ...{hint}"
        return ""

    def _add_output_vector(self, ctx: TranslationContext, port: Port, pool: bool) -> str:
        value, label = ctx.operands.get(port), self.symbol.get_operator(port).label
        if isinstance(value, ChannelView):
            raise TercetError(f"{self.symbol.path}: expected {label!r} to have one channel axis, got {value.shape}.")
        if not isinstance(value, Value):
            raise TercetError(f"{self.symbol.path}: expected the output {label!r} to be computed from the image.")
        if ctx.is_vector(value) or value.shape[1:] == (1, 1):
            return ctx.to_vector(value, f"{label}.vector")
        if not pool:
            raise TercetError(
                f"{self.symbol.path}: expected {label!r} to output one logit per class, got the shape {value.shape}. "
                f"Check --image-size, or keep the network as a backbone: tercet convert --cut {label} ..."
            )
        return ctx.add_node(nodes.GlobalPool, f"{label}.vector", value.node).node


def _add_preprocessing(ctx: TranslationContext, channels: int, bgr: bool) -> Value:
    identity = {"mean": np.zeros(channels), "std": np.ones(channels)}
    image = ctx.add_node(nodes.Normalize, NORMALIZE, INPUT, arrays=identity)
    if not bgr or channels == 1:
        return image
    slices = [ctx.add_node(nodes.Slice, f"{BGR}.{i}", NORMALIZE, start=i, stop=i + 1).node for i in (2, 1, 0)]
    return ctx.add_node(nodes.Concat, BGR, *slices)
