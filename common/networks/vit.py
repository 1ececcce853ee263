"""Transformer encoders: ViT (Dosovitskiy et al., 2021), DINOv2 (Oquab et al., 2024) and SigLIP (Zhai et al., 2023).

The stages are `stem` (the embeddings), `block1` to `block{depth}`, and `backbone`. Weight names are timm's, except
those marked *. C is `width`, M is `mlp_width`, P is `patch_size`, and T counts all tokens, including the prefix.

    patch_embed.proj.weight, .bias      (C, channels, P, P), (C,)   images
    embed.prefix_tokens *               (prefix_count, C)           images: the class token, then any registers
    embed.weight *                      (vocabulary_size, C)        text
    embed.pos_embed *                   (T, C)                      the prefix, then the patches in row-major order
    blocks.I.norm1.weight, .bias        (C,)                        I counts from 0; likewise `norm2`
    blocks.I.attn.qkv.weight, .bias     (3C, C), (3C,)              q, k and v, concatenated in this order
    blocks.I.attn.proj.weight, .bias    (C, C), (C,)
    blocks.I.ls1.gamma                  (C,)                        with `layer_scale`; likewise `ls2`
    blocks.I.mlp.fc1.weight, .bias      (M, C), (M,)
    blocks.I.mlp.fc2.weight, .bias      (C, M), (C,)
    norm.weight, .bias                  (C,)                        `fc_norm` with `norm_after_pooling`
    attn_pool.kv.weight, .bias          (2C, C), (2C,)              with attention pooling, like the next two rows
    attn_pool.query *                   (C,)                        the projected probe: q.weight @ latent + q.bias
    attn_pool.proj, .norm, .mlp.fc1, .mlp.fc2                       as in a block
    projection.weight, .bias *          (projection_width, C), (projection_width,)

`embed.pos_embed` is for the graph's input size, so a loader interpolates it. A prefix token without a position has
a row of zeros.
"""

from dataclasses import dataclass
from typing import Literal

from common.graph import nodes
from common.graph.builder import GraphBuilder
from common.graph.graph import BACKBONE, Graph

_INIT_STD = 0.02


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """The blocks and the pooling of an encoder.

    Attributes:
        layer_scale: The initial value of LayerScale, or None for blocks without it.
        pooling: `mean` excludes the prefix tokens. `class_mean` concatenates both, which gives 2 · width features.
        norm_after_pooling: Whether the final norm follows the pooling, as timm's `fc_norm` does.
        projection_width: The width of a final dense layer, as in SigLIP's text tower.
    """

    width: int
    depth: int
    heads: int
    mlp_width: int
    activation: nodes.ActivationFunction = "gelu"
    epsilon: float = 1e-6
    qkv_bias: bool = True
    layer_scale: float | None = None
    pooling: Literal["class", "mean", "class_mean", "last", "attention"] = "class"
    norm_after_pooling: bool = False
    projection_width: int | None = None


@dataclass(frozen=True, kw_only=True)
class VitConfig(TransformerConfig):
    """An image encoder. `prefix_count` counts the class token and the registers, and is 0 for SigLIP."""

    patch_size: int
    prefix_count: int = 1

    def __post_init__(self) -> None:
        if self.pooling in ("class", "class_mean") and self.prefix_count < 1:
            raise ValueError(f"pooling={self.pooling!r} requires prefix_count >= 1, got {self.prefix_count}")


@dataclass(frozen=True, kw_only=True)
class TextConfig(TransformerConfig):
    """A text encoder without attention mask, whose input is always padded to `token_count` ids."""

    vocabulary_size: int
    token_count: int


def build_vit(builder: GraphBuilder, config: VitConfig) -> None:
    """Adds the layers from a normalised image to the feature vector. Pixels beyond the last whole patch are unused."""
    builder.add_patch_conv("patch_embed.proj", channels=config.width, patch_size=config.patch_size)
    builder.add(nodes.PatchEmbedding, "embed", prefix_count=config.prefix_count)
    _add_encoder(builder, config, config.prefix_count)


def build_text_encoder(config: TextConfig) -> Graph:
    """Returns a graph from token ids (token_count,) to the feature vector."""
    builder = GraphBuilder((config.token_count,), layout=nodes.Layout.TOKEN_IDS)
    builder.add(nodes.TokenEmbedding, "embed", vocabulary_size=config.vocabulary_size, channels=config.width)
    _add_encoder(builder, config, prefix_count=0)
    return builder.build()


def _add_encoder(builder: GraphBuilder, config: TransformerConfig, prefix_count: int) -> None:
    builder.end_stage("stem")
    for index in range(config.depth):
        _add_block(builder, config, f"blocks.{index}")
        builder.end_stage(f"block{index + 1}")
    if not config.norm_after_pooling:
        builder.add(nodes.LayerNorm, "norm", epsilon=config.epsilon)
    _add_pooling(builder, config, prefix_count)
    if config.norm_after_pooling:
        builder.add(nodes.LayerNorm, "fc_norm", epsilon=config.epsilon)
    if config.projection_width:
        _add_dense(builder, "projection", config.projection_width)
    builder.end_stage(BACKBONE)


def _add_block(builder: GraphBuilder, config: TransformerConfig, name: str) -> None:
    def add_residual(index: int, shortcut: str) -> str:
        if config.layer_scale is not None:
            builder.add(nodes.LayerScale, f"{name}.ls{index}", init_value=config.layer_scale)
        return builder.add(nodes.Add, f"{name}.add{index}", builder.last_node, shortcut)

    shortcut = builder.last_node
    builder.add(nodes.LayerNorm, f"{name}.norm1", epsilon=config.epsilon)
    _add_dense(builder, f"{name}.attn.qkv", 3 * config.width, bias=config.qkv_bias)
    builder.add(nodes.Attention, f"{name}.attn", heads=config.heads)
    _add_dense(builder, f"{name}.attn.proj", config.width)
    shortcut = add_residual(1, shortcut)
    builder.add(nodes.LayerNorm, f"{name}.norm2", epsilon=config.epsilon)
    _add_mlp(builder, config, f"{name}.mlp")
    add_residual(2, shortcut)


def _add_pooling(builder: GraphBuilder, config: TransformerConfig, prefix_count: int) -> None:
    if config.pooling == "attention":
        _add_dense(builder, "attn_pool.kv", 2 * config.width, bias=config.qkv_bias)
        builder.add(nodes.AttentionPool, "attn_pool", heads=config.heads)
        shortcut = _add_dense(builder, "attn_pool.proj", config.width)
        builder.add(nodes.LayerNorm, "attn_pool.norm", epsilon=config.epsilon)
        builder.add(nodes.Add, "attn_pool.add", _add_mlp(builder, config, "attn_pool.mlp"), shortcut)
    elif config.pooling == "class_mean":
        tokens = builder.last_node
        class_token = builder.add(nodes.TokenPool, "pool.class", tokens)
        mean = builder.add(nodes.TokenPool, "pool.mean", tokens, function="mean", prefix_count=prefix_count)
        builder.add(nodes.Concat, "pool", class_token, mean)
    else:
        builder.add(nodes.TokenPool, "pool", function=config.pooling, prefix_count=prefix_count)


def _add_mlp(builder: GraphBuilder, config: TransformerConfig, name: str) -> str:
    _add_dense(builder, f"{name}.fc1", config.mlp_width)
    builder.add(nodes.Activation, f"{name}.act", function=config.activation)
    return _add_dense(builder, f"{name}.fc2", config.width)


def _add_dense(builder: GraphBuilder, name: str, units: int, *, bias: bool = True) -> str:
    return builder.add(nodes.Dense, name, units=units, bias=bias, init_std=_INIT_STD)
