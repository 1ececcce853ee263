"""The transformer nodes, which create, mix and pool tokens."""

from dataclasses import dataclass
from typing import Literal

from common.graph.nodes.base import BaseNode, Layout, Pair, Shape, WeightSpec, require

EMBEDDING_STD = 0.02


@dataclass(frozen=True, kw_only=True)
class PatchEmbedding(BaseNode):
    """Converts a map of projected patches (H, W, C) to tokens (prefix_count + H · W, C), in row-major order.

    It prepends the `prefix_count` rows of `prefix_tokens` (the class token, then any registers), and then adds
    `pos_embed` to all tokens. A strided `Conv` before it projects the patches.
    """

    input_layouts = (Layout.FEATURE_MAP,)
    output_layout = Layout.TOKENS

    kind: Literal["patch_embedding"] = "patch_embedding"
    prefix_count: int = 1

    def infer_output_shape(self, *shapes: Shape) -> Shape:
        ((height, width, channels),) = shapes
        require(self.prefix_count >= 0, f"expected prefix_count >= 0, got {self.prefix_count}")
        return self.prefix_count + height * width, channels

    def get_weight_specs(self, shape: Shape) -> dict[str, WeightSpec]:
        specs = {"pos_embed": WeightSpec(self.infer_output_shape(shape), "bias", std=EMBEDDING_STD)}
        if self.prefix_count:
            specs["prefix_tokens"] = WeightSpec((self.prefix_count, shape[-1]), "bias", std=EMBEDDING_STD)
        return specs


@dataclass(frozen=True, kw_only=True)
class TokenEmbedding(BaseNode):
    """Maps ids (T,) in [0, vocabulary_size) to tokens (T, channels): rows of `weight`, plus `pos_embed`."""

    input_layouts = (Layout.TOKEN_IDS,)
    output_layout = Layout.TOKENS

    kind: Literal["token_embedding"] = "token_embedding"
    vocabulary_size: int
    channels: int

    def infer_output_shape(self, *shapes: Shape) -> Shape:
        ((token_count,),) = shapes
        # Backends pass inputs as float32, which is exact up to 2^24.
        require(0 < self.vocabulary_size <= 1 << 24, f"expected vocabulary_size <= 2^24, got {self.vocabulary_size}")
        return token_count, self.channels

    def get_weight_specs(self, shape: Shape) -> dict[str, WeightSpec]:
        return {
            "weight": WeightSpec((self.vocabulary_size, self.channels), "kernel", std=EMBEDDING_STD),
            "pos_embed": WeightSpec(self.infer_output_shape(shape), "bias", std=EMBEDDING_STD),
        }


@dataclass(frozen=True, kw_only=True)
class Attention(BaseNode):
    """Unmasked multi-head self-attention (Vaswani et al., 2017): softmax(q kᵀ / √head_size) v for each head.

    It maps (T, 3 · C) to (T, C). The input channels are ordered (q k v, head, head_size), as in timm's fused `qkv`.
    """

    input_layouts = (Layout.TOKENS,)

    kind: Literal["attention"] = "attention"
    heads: int

    def infer_output_shape(self, *shapes: Shape) -> Shape:
        ((token_count, channels),) = shapes
        require(self.heads > 0 and channels % (3 * self.heads) == 0, f"3 × {self.heads} heads must divide the channels")
        return token_count, channels // 3


@dataclass(frozen=True, kw_only=True)
class AttentionPool(BaseNode):
    """Multi-head attention with one trainable `query` (Lee et al., 2019).

    It maps (T, 2 · C) to (C,). The input channels are ordered (k v, head, head_size).
    """

    input_layouts = (Layout.TOKENS,)
    output_layout = Layout.VECTOR

    kind: Literal["attention_pool"] = "attention_pool"
    heads: int

    def infer_output_shape(self, *shapes: Shape) -> Shape:
        ((_, channels),) = shapes
        require(self.heads > 0 and channels % (2 * self.heads) == 0, f"2 × {self.heads} heads must divide the channels")
        return (channels // 2,)

    def get_weight_specs(self, shape: Shape) -> dict[str, WeightSpec]:
        return {"query": WeightSpec(self.infer_output_shape(shape), "bias", std=EMBEDDING_STD)}


@dataclass(frozen=True, kw_only=True)
class TokenPool(BaseNode):
    """Maps (T, C) to (C,): the first token (`class`), the `last`, or the `mean` of those after `prefix_count`."""

    input_layouts = (Layout.TOKENS,)
    output_layout = Layout.VECTOR

    kind: Literal["token_pool"] = "token_pool"
    function: Literal["class", "mean", "last"] = "class"
    prefix_count: int = 0

    def get_token_range(self, shape: Shape) -> Pair:
        """Returns the start and stop index of the tokens that are averaged, for the input `shape`."""
        count = shape[0]
        return {"class": (0, 1), "mean": (self.prefix_count, count), "last": (count - 1, count)}[self.function]

    def infer_output_shape(self, *shapes: Shape) -> Shape:
        ((token_count, channels),) = shapes
        require(0 <= self.prefix_count < token_count, f"expected prefix_count < {token_count}, got {self.prefix_count}")
        return (channels,)
