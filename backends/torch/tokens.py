"""The transformer nodes on PyTorch. `common.graph.nodes.tokens` states their shapes."""

import torch
import torch.nn.functional as F
from torch import Tensor


def embed_patches(x: Tensor, positions: Tensor, prefix_tokens: Tensor | None) -> Tensor:
    tokens = x.permute(0, 2, 3, 1).flatten(1, 2)
    if prefix_tokens is not None:
        tokens = torch.cat([prefix_tokens.to(x.dtype).expand(x.shape[0], -1, -1), tokens], dim=1)
    return (tokens + positions).to(x.dtype)


def attend(qkv: Tensor, heads: int) -> Tensor:
    queries, keys, values = _split_heads(qkv, 3, heads)
    return F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)


def pool_by_attention(kv: Tensor, query: Tensor, heads: int) -> Tensor:
    keys, values = _split_heads(kv.float(), 2, heads)
    scores = query.view(heads, 1, -1) @ keys.transpose(2, 3) * keys.shape[3] ** -0.5
    return (scores.softmax(3) @ values).flatten(1)


def _split_heads(x: Tensor, part_count: int, heads: int) -> tuple[Tensor, ...]:
    """Returns `part_count` views of shape (N, heads, T, head_size)."""
    return x.unflatten(2, (part_count, heads, -1)).permute(2, 0, 3, 1, 4).unbind()
