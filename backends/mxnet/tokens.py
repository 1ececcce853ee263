"""The transformer nodes as MXNet symbols. `shape` is the input's (T, channels)."""

from collections.abc import Mapping

from mxnet import sym

from common.graph import nodes


def embed_patches(node: nodes.PatchEmbedding, x: sym.Symbol, weights: Mapping[str, sym.Symbol]) -> sym.Symbol:
    tokens = x.transpose((0, 2, 3, 1)).reshape((0, -3, 0))
    if node.prefix_count:
        zeros = sym.stop_gradient(tokens.slice_axis(1, 0, 1).zeros_like())
        tokens = sym.concat(sym.broadcast_add(zeros, weights["prefix_tokens"]), tokens, dim=1)
    return sym.broadcast_add(tokens, weights["pos_embed"])


def attend(qkv: sym.Symbol, shape: nodes.Shape, heads: int) -> sym.Symbol:
    token_count, head_size = shape[0], shape[1] // (3 * heads)
    queries, keys, values = _split_heads(qkv, 3, heads)
    scores = sym.batch_dot(queries * head_size**-0.5, keys, transpose_b=True)
    y = sym.batch_dot(scores.softmax(axis=-1), values)
    return y.reshape((-1, heads, token_count, head_size)).transpose((0, 2, 1, 3)).reshape((0, 0, -3))


def pool_by_attention(kv: sym.Symbol, query: sym.Symbol, shape: nodes.Shape, heads: int) -> sym.Symbol:
    token_count, head_size = shape[0], shape[1] // (2 * heads)
    keys, values = _split_heads(kv, 2, heads)
    queries = query.reshape((1, heads, 1, head_size)) * head_size**-0.5
    scores = sym.broadcast_mul(keys.reshape((-1, heads, token_count, head_size)), queries).sum(axis=3)
    return sym.batch_dot(scores.reshape((-1, 1, token_count)).softmax(axis=-1), values).reshape((-1, heads * head_size))


def _split_heads(x: sym.Symbol, part_count: int, heads: int) -> list[sym.Symbol]:
    """Returns `part_count` symbols of shape (N · heads, T, head_size)."""
    parts = x.split(num_outputs=part_count, axis=2)
    return [part.reshape((0, 0, heads, -1)).transpose((0, 2, 1, 3)).reshape((-3, 0, 0)) for part in parts]
