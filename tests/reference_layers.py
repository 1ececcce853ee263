"""Every layer kind in float64 NumPy: the reference for the backend implementations."""

import numpy as np
from scipy.special import expit, ndtr, softmax

from common.graph import nodes
from common.graph.execution import execute_graph


def run_graph(graph, weights, x, *, training=False, masks=None):
    def run_node(node, inputs):
        node_weights = {
            key: np.asarray(weights[f"{node.name}.{key}"], np.float64) for key in graph.get_node_weights(node)
        }
        return _run_node(node, inputs, node_weights, graph.shapes[node.name], training)

    return execute_graph(graph, np.asarray(x, np.float64), run_node, masks or {})


def _run_node(node, inputs, weights, shape, training):
    x = inputs[0]
    match node:
        case nodes.Normalize():
            return (x - weights["mean"]) / weights["std"]
        case nodes.Conv():
            return _conv(node, x, weights, shape)
        case nodes.BatchNorm():
            axes = tuple(range(x.ndim - 1))
            mean, var = (x.mean(axes), x.var(axes)) if training else (weights["running_mean"], weights["running_var"])
            return (x - mean) / np.sqrt(var + node.epsilon) * weights["weight"] + weights["bias"]
        case nodes.Dense():
            return x @ weights["weight"].T + weights.get("bias", 0)
        case nodes.Activation(function="sigmoid" | "tanh"):
            return expit(x) if node.function == "sigmoid" else np.tanh(x)
        case nodes.Activation(function="gelu"):
            return x * ndtr(x)
        case nodes.Activation(function="gelu_tanh"):
            return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
        case nodes.Activation(function="quick_gelu"):
            return x * expit(1.702 * x)
        case nodes.Activation(function="elu"):
            return np.where(x > 0, x, node.slope * np.expm1(x))
        case nodes.Activation(function="selu"):
            return 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x))
        case nodes.Activation():
            return np.clip(x, 0, 6) if node.function == "relu6" else np.where(x > 0, x, node.slope * x)
        case nodes.Pool():
            return _pool(node, x, shape)
        case nodes.GlobalPool():
            return x.max((1, 2)) if node.function == "max" else x.mean((1, 2))
        case nodes.Add():
            return x + inputs[1]
        case nodes.Multiply() | nodes.Dropout():
            factor = inputs[1] if len(inputs) > 1 else np.ones_like(x)
            return x * (factor if factor.ndim == x.ndim else factor[:, None, None])
        case nodes.Concat():
            return np.concatenate(inputs, -1)
        case nodes.Slice():
            return x[..., node.start : node.stop]
        case nodes.Flatten():
            return x.transpose(0, 3, 1, 2).reshape(len(x), -1)
        case nodes.UnitNorm():
            return node.length * x / np.linalg.norm(x, axis=1, keepdims=True)
        case nodes.Lstm():
            return np.stack([_lstm(node, series[~np.isnan(series[:, 0])], weights) for series in x])
        case nodes.RandomConv():
            return np.stack([_random_conv(node, series[~np.isnan(series[:, 0])], weights) for series in x])
        case nodes.LayerNorm():
            normalized = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + node.epsilon)
            return normalized * weights["weight"] + weights["bias"]
        case nodes.LocalResponseNorm():
            channels = np.arange(x.shape[-1])
            is_in_window = np.abs(channels[:, None] - channels) <= node.size // 2
            return x / (node.offset + node.alpha / node.size * (x**2 @ is_in_window)) ** node.beta
        case nodes.RadixSoftmax():
            return softmax(x.reshape(len(x), node.radix, -1), axis=1).reshape(x.shape)
        case nodes.LayerScale():
            return x * weights["gamma"]
        case nodes.Scale():
            return x * node.factor
        case nodes.PRelu():
            return np.where(x > 0, x, x * weights["weight"])
        case nodes.PatchEmbedding():
            prefix = weights.get("prefix_tokens", np.zeros((0, shape[-1])))
            return np.stack([np.concatenate([prefix, *patch_rows]) for patch_rows in x]) + weights["pos_embed"]
        case nodes.TokenEmbedding():
            return weights["weight"][x.astype(int)] + weights["pos_embed"]
        case nodes.Attention():
            return _attention(*np.split(x, 3, axis=-1), node.heads)
        case nodes.AttentionPool():
            return _attention(weights["query"][None, None], *np.split(x, 2, axis=-1), node.heads)[:, 0]
        case nodes.TokenPool():
            return {"class": x[:, 0], "last": x[:, -1], "mean": x[:, node.prefix_count :].mean(1)}[node.function]


def _attention(queries, keys, values, heads):
    per_head = zip(*(np.split(part, heads, axis=-1) for part in (queries, keys, values)), strict=True)
    return np.concatenate([softmax(q @ k.swapaxes(1, 2) / np.sqrt(q.shape[-1]), -1) @ v for q, k, v in per_head], -1)


def _pad(x, padding, value):
    return np.pad(x, [(0, 0), *((p, p) for p in padding), (0, 0)], constant_values=value)


def _conv(node, x, weights, shape):
    x, y = _pad(x, node.padding, 0), np.zeros((len(x), *shape))
    kernels = np.split(weights["weight"], node.groups)
    for i, j in np.ndindex(node.kernel):
        taps = x[:, i * node.dilation[0] :: node.stride[0], j * node.dilation[1] :: node.stride[1]]
        groups = np.split(taps[:, : shape[0], : shape[1]], node.groups, axis=3)
        y += np.concatenate([part @ kernel[:, :, i, j].T for part, kernel in zip(groups, kernels, strict=True)], 3)
    return y + weights.get("bias", 0)


def _pool(node, x, shape):
    x = _pad(x, node.padding, 0 if node.function == "average" and node.count_padding else np.nan)
    y = np.zeros((len(x), *shape))
    for i, j in np.ndindex(shape[:2]):
        window = x[:, i * node.stride[0] :, j * node.stride[1] :][:, : node.window[0], : node.window[1]]
        y[:, i, j] = (np.nanmax if node.function == "max" else np.nanmean)(window, axis=(1, 2))
    return y


def _random_conv(node, series, weights):
    # The scaling and the thresholds are defined in float32.
    scale = np.float32(node.input_limit) / np.float32(max(np.abs(series).max(), 1e-12))
    series, length = np.floor(series.astype(np.float32) * scale).astype(np.float64), len(series)
    series = np.diff(series, axis=0, prepend=series[:1]) if node.difference else series
    steps, features = np.arange(length), []
    segments = [((steps + 1) * count - 1) // length == index for count in node.segment_counts for index in range(count)]
    for group, dilation in enumerate(node.dilations):
        mixtures = series @ weights["mixing"][group] if "mixing" in weights else series
        padded, kernels = np.pad(mixtures, [(4 * dilation,) * 2, (0, 0)]), np.split(weights["kernels"][group], 9)
        responses = sum(padded[steps + tap * dilation] @ kernel for tap, kernel in enumerate(kernels))
        for index in group * node.threshold_count + np.arange(node.threshold_count):
            if node.statistic == "ppv":
                absolute, relative = (
                    np.float32(weights[f"{key}_thresholds"][0, index]) for key in ("absolute", "relative")
                )
                is_active = responses > scale * absolute + relative
            else:
                competitors = responses.reshape(length, 8, -1)
                is_active = (competitors == competitors.max(axis=1, keepdims=True)).reshape(length, -1)
            for window in [(steps >= 4 * dilation) & (steps < length - 4 * dilation), *segments]:
                features.append(is_active[window].sum(axis=0) / max(window.sum(), 1))
    return np.concatenate(features) ** (1 if node.statistic == "ppv" else 0.5)


def _lstm(node, series, weights):
    for layer in range(node.layers):
        w_ih, w_hh, b_ih, b_hh = (
            weights[f"{key}_l{layer}"] for key in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        )
        hidden_state, cell_state, outputs = np.zeros(node.units), np.zeros(node.units), []
        for values in series:
            i, f, g, o = np.split(w_ih @ values + b_ih + w_hh @ hidden_state + b_hh, 4)
            cell_state = expit(f) * cell_state + expit(i) * np.tanh(g)
            outputs.append(hidden_state := expit(o) * np.tanh(cell_state))
        series = outputs
    return series[-1]
