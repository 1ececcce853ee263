"""A Graph as an MXNet symbol, whose variables have the names of the Graph's weights."""

from collections.abc import Iterable, Mapping

from mxnet import sym
from typing_extensions import assert_never

from backends.mxnet import series as series_ops
from backends.mxnet import tokens
from common.graph import nodes
from common.graph.execution import ForwardMode, execute_graph
from common.graph.graph import Graph
from common.graph.random_conv import lower_random_conv


class LoweredGraph:
    """The symbols of one forward pass through a graph.

    Attributes:
        inputs: The channels-last float32 batch, then the dropout masks.
        outputs: The graph's outputs by name, channels last.
        statistics: In `ForwardMode.TRAIN`, each batch norm's batch mean and biased variance.
    """

    def __init__(
        self, graph: Graph, mode: ForwardMode | None, mask_names: Iterable[str] = (), *, cast_input: bool = False
    ) -> None:
        """If `mode` is None, batch norm and dropout follow `autograd`. With `cast_input`, any input dtype works."""
        self._graph, self._mode = graph, mode
        self.statistics: dict[nodes.BatchNorm, tuple[sym.Symbol, sym.Symbol]] = {}
        masks = {name: sym.var(f"{name}.mask", dtype="float32") for name in mask_names}
        self.inputs = [sym.var("data", dtype=None if cast_input else "float32"), *masks.values()]
        x = self.inputs[0].astype("float32") if cast_input else self.inputs[0]
        x = x.transpose((0, 3, 1, 2)) if graph.is_feature_map(graph.input) else x
        outputs = execute_graph(graph, x, self._run_node, masks)
        self.outputs = {
            key: y.transpose((0, 2, 3, 1)) if graph.is_feature_map(key) else y for key, y in outputs.items()
        }

    def _run_node(self, node: nodes.Node, inputs: list[sym.Symbol]) -> sym.Symbol:
        y = self._lower_node(node, inputs)
        # MKL-DNN fuses such a layer with one of its consumers, and the others then silently get wrong values.
        # Multiplying by 1 prevents the fusion; `identity` does not.
        fusable = isinstance(node, nodes.Conv | nodes.Dense | nodes.BatchNorm | nodes.Add)
        return y * 1 if self._mode is ForwardMode.EVAL and fusable and self._graph.consumer_counts[node.name] > 1 else y

    def _lower_node(self, node: nodes.Node, inputs: list[sym.Symbol]) -> sym.Symbol:
        x, shape = inputs[0], self._graph.shapes[node.inputs[0]]
        is_map = self._graph.is_feature_map(node.inputs[0])
        channel_axis = 1 if is_map else len(shape)
        specs = self._graph.get_node_weights(node)
        weights = {key: sym.var(f"{node.name}.{key}", shape=spec.shape) for key, spec in specs.items()}
        match node:
            case nodes.Normalize():
                mean, std = (_expand_channels(value, is_map) for value in weights.values())
                return sym.broadcast_div(sym.broadcast_sub(x, mean), std)
            case nodes.Conv():
                sizes = {"kernel": node.kernel, "stride": node.stride, "pad": node.padding, "dilate": node.dilation}
                has_gradient = self._mode in (ForwardMode.TRAIN, ForwardMode.PROBE)
                block_groups = _get_groups_per_block(node, shape[-1]) if has_gradient else 1
                weights["weight"] = _to_block_diagonal(weights["weight"], node, shape[-1], block_groups)
                widths = {"num_filter": node.channels, "num_group": node.groups // block_groups}
                return sym.Convolution(x, **weights, **sizes, **widths, no_bias=not node.bias)
            case nodes.BatchNorm():
                return self._lower_batch_norm(node, x, weights)
            case nodes.Dense() if is_map:
                weights["weight"] = weights["weight"].reshape((0, 0, 1, 1))
                return sym.Convolution(x, **weights, kernel=(1, 1), num_filter=node.units, no_bias=not node.bias)
            case nodes.Dense():
                return sym.FullyConnected(
                    x, **weights, num_hidden=node.units, no_bias=not node.bias, flatten=len(shape) == 1
                )
            case nodes.LayerNorm():
                # Only the last axis has a fused kernel.
                y = sym.LayerNorm(x.transpose((0, 2, 3, 1)) if is_map else x, *weights.values(), eps=node.epsilon)
                return y.transpose((0, 3, 1, 2)) if is_map else y
            case nodes.LocalResponseNorm():
                return sym.LRN(x, nsize=node.size, alpha=node.alpha, beta=node.beta, knorm=node.offset)
            case nodes.RadixSoftmax():
                return x.reshape((0, node.radix, -1)).softmax(axis=1).flatten()
            case nodes.LayerScale():
                return sym.broadcast_mul(x, _expand_channels(weights["gamma"], is_map))
            case nodes.Scale():
                return x * node.factor
            case nodes.PRelu():  # the built-in operator has a wrong gradient
                return sym.where(x > 0, x, sym.broadcast_mul(x, _expand_channels(weights["weight"], is_map)))
            case nodes.Activation():
                return _lower_activation(node, x)
            case nodes.Pool():
                return _lower_pool(node, x, shape)
            case nodes.GlobalPool():
                return sym.Pooling(x, global_pool=True, pool_type=_POOL_TYPES[node.function]).flatten()
            case nodes.Add():
                return x + inputs[1]
            case nodes.Dropout() if len(inputs) == 1:
                return x if self._mode else sym.Dropout(x, p=node.rate, axes=(2, 3) if is_map else ())
            case nodes.Multiply() if self._graph.shapes[node.inputs[1]] == shape:
                return x * inputs[1]
            case nodes.Multiply() | nodes.Dropout():
                # `broadcast_mul` takes five times as long with its gradient.
                return x * (inputs[1].reshape((0, 0, 1, 1)).broadcast_like(x) if is_map else inputs[1])
            case nodes.Concat():
                return sym.concat(*inputs, dim=channel_axis)
            case nodes.Slice():
                return x.slice_axis(channel_axis, node.start, node.stop)  # `slice` crashes on a convolution's output
            case nodes.Flatten():
                return x.flatten()
            case nodes.UnitNorm():
                return sym.L2Normalization(x, eps=node.epsilon) * node.length
            case nodes.Lstm():
                return _lower_lstm(node, x, weights)
            case nodes.RandomConv():
                return lower_random_conv(series_ops, node, x, weights, shape[-1])
            case nodes.PatchEmbedding():
                return tokens.embed_patches(node, x, weights)
            case nodes.TokenEmbedding():
                rows = sym.Embedding(x, weights["weight"], input_dim=node.vocabulary_size, output_dim=node.channels)
                return sym.broadcast_add(rows, weights["pos_embed"])
            case nodes.Attention():
                return tokens.attend(x, shape, node.heads)
            case nodes.AttentionPool():
                return tokens.pool_by_attention(x, weights["query"], shape, node.heads)
            case nodes.TokenPool():
                return x.slice_axis(1, *node.get_token_range(shape)).mean(axis=1)
            case _:
                assert_never(node)

    def _lower_batch_norm(self, node: nodes.BatchNorm, x: sym.Symbol, weights: Mapping[str, sym.Symbol]) -> sym.Symbol:
        kwargs = {"eps": node.epsilon, "fix_gamma": False}
        if self._mode is None:
            return sym.BatchNorm(x, *weights.values(), momentum=1 - node.momentum, **kwargs)
        if self._mode is ForwardMode.EVAL:
            return sym.BatchNorm(x, *weights.values(), use_global_stats=True, **kwargs)
        # MXNet updates the statistics in the backward pass and uses the biased variance. Momentum 1 disables that.
        y, mean, inverse_std = sym.BatchNorm(x, *weights.values(), momentum=1, output_mean_var=True, **kwargs)
        if self._mode is ForwardMode.TRAIN:
            variance = inverse_std.square().reciprocal() - node.epsilon
            self.statistics[node] = sym.stop_gradient(mean), sym.stop_gradient(variance)
        return y


def _expand_channels(values: sym.Symbol, is_map: bool) -> sym.Symbol:
    return values.reshape((-1, 1, 1)) if is_map else values


_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _lower_activation(node: nodes.Activation, x: sym.Symbol) -> sym.Symbol:
    match node.function:
        case "leaky_relu":
            return sym.LeakyReLU(x, slope=node.slope)
        case "selu":  # the built-in operator has a wrong gradient
            return sym.LeakyReLU(x, act_type="elu", slope=_SELU_ALPHA) * _SELU_SCALE
        case "elu" | "gelu":
            return sym.LeakyReLU(x, act_type=node.function, slope=node.slope)
        case "relu6":
            return x.clip(0, 6)
        case "gelu_tanh":
            linear, cubic = nodes.GELU_TANH_COEFFICIENTS
            return x * sym.Activation((x * x * cubic + linear) * x, act_type="sigmoid")
        case "quick_gelu":
            return x * sym.Activation(x * nodes.QUICK_GELU_FACTOR, act_type="sigmoid")
        case _:
            return sym.Activation(x, act_type=node.function)


_BLOCK_CHANNELS = 16


def _get_groups_per_block(node: nodes.Conv, channels: int) -> int:
    """MKL-DNN has fast gradients only for depthwise convolutions and for groups of 16 channels."""
    width = channels // node.groups
    can_merge = width > 1 and node.channels == channels and _BLOCK_CHANNELS % width == 0 == channels % _BLOCK_CHANNELS
    return _BLOCK_CHANNELS // width if can_merge else 1


def _to_block_diagonal(kernel: sym.Symbol, node: nodes.Conv, channels: int, block_groups: int) -> sym.Symbol:
    """Returns the block-diagonal kernel that merges every `block_groups` groups into one."""
    if block_groups == 1:
        return kernel
    width = channels // node.groups
    mask = sym.eye(block_groups).repeat(width, axis=0).repeat(width, axis=1).tile((node.groups // block_groups, 1))
    return sym.broadcast_mul(kernel.tile((1, block_groups, 1, 1)), sym.stop_gradient(mask.reshape((0, 0, 1, 1))))


_POOL_TYPES = {"max": "max", "average": "avg"}


def _lower_pool(node: nodes.Pool, x: sym.Symbol, shape: nodes.Shape) -> sym.Symbol:
    padding, count_padding, has_overhang = node.padding, node.count_padding, any(node.get_overhang(shape))
    if node.function == "average" and has_overhang and count_padding:
        # With MKL-DNN this combination has a wrong gradient, so the counted padding becomes part of the input.
        pad_height, pad_width = padding
        x = x.pad("constant", (0, 0, 0, 0, pad_height, pad_height, pad_width, pad_width))
        padding, count_padding = (0, 0), False
    sizes = {"kernel": node.window, "stride": node.stride, "pad": padding}
    borders = {"pooling_convention": "full" if has_overhang else "valid", "count_include_pad": count_padding}
    return sym.Pooling(x, pool_type=_POOL_TYPES[node.function], **sizes, **borders)


def _lower_lstm(node: nodes.Lstm, x: sym.Symbol, weights: Mapping[str, sym.Symbol]) -> sym.Symbol:
    series = x.transpose((1, 0, 2))
    is_valid = series == series
    lengths = sym.stop_gradient(is_valid.slice_axis(2, 0, 1).sum(axis=(0, 2)))
    # The fused operator takes all matrices, then all biases, in one vector.
    packed = [w.reshape(-1) for kind in ("weight", "bias") for key, w in weights.items() if key.startswith(kind)]
    zeros = sym.stop_gradient(lengths.zeros_like().reshape((1, -1, 1)).tile((node.layers, 1, node.units)))
    series, params = sym.where(is_valid, series, series.zeros_like()), sym.concat(*packed, dim=0)
    # RNN's `use_sequence_length` is silently ignored under MKL-DNN, so the last step is selected afterwards.
    outputs = sym.RNN(series, params, zeros, zeros, state_size=node.units, num_layers=node.layers, mode="lstm")
    return sym.SequenceLast(outputs, lengths, use_sequence_length=True)
