"""The transformer nodes in ONNX. `emit(op_type, *inputs, **attributes)` appends a node and returns its output name."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from common.graph import nodes
from common.utils.arrays import Array, Arrays

Emit: TypeAlias = Callable[..., str]


def embed_patches(emit: Emit, node: nodes.PatchEmbedding, x: str, weights: Arrays) -> str:
    tokens, offsets = emit("Transpose", _reshape(emit, x, 0, 0, -1), perm=(0, 2, 1)), weights["pos_embed"].copy()
    if node.prefix_count:
        tokens = emit("Pad", tokens, np.array([0, node.prefix_count, 0, 0, 0, 0], np.int64))
        offsets[: node.prefix_count] += weights["prefix_tokens"]
    return emit("Add", tokens, offsets)


def attend(emit: Emit, qkv: str, shape: nodes.Shape, heads: int) -> str:
    queries, keys, values = _split_heads(emit, qkv, 3, heads)
    y = _compute_attention(emit, queries, keys, values, shape[1] // (3 * heads))
    return _reshape(emit, emit("Transpose", y, perm=(0, 2, 1, 3)), 0, 0, -1)


def pool_by_attention(emit: Emit, kv: str, query: Array, heads: int) -> str:
    keys, values = _split_heads(emit, kv, 2, heads)
    return emit("Flatten", _compute_attention(emit, query.reshape(1, heads, 1, -1), keys, values, query.size // heads))


def _split_heads(emit: Emit, x: str, part_count: int, heads: int) -> list[str]:
    """Returns `part_count` tensors of shape (N, heads, T, head_size)."""
    parts = emit("Transpose", _reshape(emit, x, 0, 0, part_count, heads, -1), perm=(2, 0, 3, 1, 4))
    return [emit("Gather", parts, np.array(index, np.int64)) for index in range(part_count)]


def _compute_attention(emit: Emit, queries: str | Array, keys: str, values: str, head_size: int) -> str:
    scaled = emit("Mul", queries, np.array(head_size**-0.5, np.float32))
    scores = emit("MatMul", scaled, emit("Transpose", keys, perm=(0, 1, 3, 2)))
    return emit("MatMul", emit("Softmax", scores, axis=-1), values)


def _reshape(emit: Emit, x: str, *shape: int) -> str:
    return emit("Reshape", x, np.array(shape, np.int64))
