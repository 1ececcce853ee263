"""The transformer nodes on TensorFlow. Like every matrix, an embedding table is stored transposed."""

from collections.abc import Mapping

import tensorflow as tf

from common.graph import nodes


def embed_patches(node: nodes.PatchEmbedding, x: tf.Tensor, weights: Mapping[str, tf.Variable]) -> tf.Tensor:
    _, height, width, channels = x.shape
    tokens, offsets = tf.reshape(tf.cast(x, tf.float32), (-1, height * width, channels)), weights["pos_embed"]
    if node.prefix_count:
        tokens = tf.pad(tokens, [(0, 0), (node.prefix_count, 0), (0, 0)])
        offsets = offsets + tf.pad(weights["prefix_tokens"], [(0, 0), (0, height * width)])
    return tf.cast(tokens + tf.transpose(offsets), x.dtype)


def embed_ids(ids: tf.Tensor, weights: Mapping[str, tf.Variable]) -> tf.Tensor:
    columns = tf.gather(tf.convert_to_tensor(weights["weight"]), tf.cast(ids, tf.int32), axis=1)
    return tf.transpose(columns, (1, 2, 0)) + tf.transpose(weights["pos_embed"])


def attend(qkv: tf.Tensor, heads: int) -> tf.Tensor:
    _, token_count, channels = qkv.shape
    y = _compute_attention(*_split_heads(qkv, 3, heads))
    return tf.reshape(tf.transpose(y, (0, 2, 1, 3)), (-1, token_count, channels // 3))


def pool_by_attention(kv: tf.Tensor, query: tf.Variable, heads: int) -> tf.Tensor:
    y = _compute_attention(tf.reshape(query, (1, heads, 1, -1)), *_split_heads(tf.cast(kv, tf.float32), 2, heads))
    return tf.reshape(y, (-1, *query.shape))


def _split_heads(x: tf.Tensor, part_count: int, heads: int) -> list[tf.Tensor]:
    """Returns `part_count` tensors of shape (N, heads, T, head_size)."""
    _, token_count, channels = x.shape
    parts = tf.reshape(x, (-1, token_count, part_count, heads, channels // (part_count * heads)))
    return tf.unstack(tf.transpose(parts, (2, 0, 3, 1, 4)))


def _compute_attention(queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    scores = tf.matmul(queries * keys.shape[-1] ** -0.5, keys, transpose_b=True)
    return tf.matmul(tf.cast(tf.nn.softmax(tf.cast(scores, tf.float32)), values.dtype), values)
