"""transformers' ViT (Dosovitskiy et al., 2021), and the tensor conversions that all vision transformers share."""

from typing import Any

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from common.graph.builder import GraphBuilder
from common.graph.graph import Graph
from common.interop.pretrained.encoder import CheckpointMapping, ImageEncoder, Tensors, fuse_projections
from common.interop.pretrained.positions import interpolate_positions
from common.interop.pretrained.preprocessing import InputSpec, read_processor
from common.interop.pretrained.repository import Repository
from common.interop.pretrained.schema import Activation, Size, TransformersSchema, UniformInt, parse_config
from common.networks.vit import VitConfig, build_vit
from common.utils.arrays import Array

SKIPPED = r"classifier\.|decoder\.|(\w+\.)?(pooler\.|embeddings\.mask_token)"
# Covers the names of transformers 4, which the hub stores, and the module names of transformers 5.
RENAMES = {
    r"^(vit|dinov2|dinov2_with_registers)\.": "",
    r"^embeddings\.patch_embeddings\.projection\.": "patch_embed.proj.",
    r"^embeddings\.position_embeddings$": "pos_embed",
    r"^embeddings\.cls_token$": "cls_token",
    r"^embeddings\.register_tokens$": "reg_token",
    r"^(encoder\.)?layers?\.": "blocks.",
    r"\.attention\.(?:attention\.)?([qkv])(?:uery|ey|alue|_proj)\.": r".attn.\1.",
    r"\.attention\.(output\.dense|o_proj)\.": ".attn.proj.",
    r"\.intermediate\.dense\.": ".mlp.fc1.",
    r"\.output\.dense\.": ".mlp.fc2.",
    r"\.layernorm_before\.": ".norm1.",
    r"\.layernorm_after\.": ".norm2.",
    r"\.layer_scale([12])\.lambda1$": r".ls\1.gamma",
    r"^layernorm\.": "norm.",
}


class EncoderSchema(TransformersSchema):
    """The keys that ViT, DINOv2 and SigLIP share."""

    hidden_size: PositiveInt = 768
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    hidden_act: Activation = "gelu"
    layer_norm_eps: PositiveFloat = 1e-6

    def get_block_arguments(self) -> dict[str, Any]:
        """Returns these values as keyword arguments of `TransformerConfig`."""
        sizes = {"width": self.hidden_size, "depth": self.num_hidden_layers, "heads": self.num_attention_heads}
        return sizes | {"activation": self.hidden_act, "epsilon": self.layer_norm_eps}


class _VitSchema(EncoderSchema):
    irrelevant_keys = EncoderSchema.irrelevant_keys | {"encoder_stride", "pooler_output_size", "pooler_act"}

    intermediate_size: PositiveInt = 3072
    layer_norm_eps: PositiveFloat = 1e-12
    image_size: Size = (224, 224)
    patch_size: UniformInt = 16
    qkv_bias: bool = True


def open_vit(repository: Repository, values: dict[str, Any]) -> ImageEncoder:
    """The features are the class token after the last norm, without the tanh pooler."""
    config = parse_config(_VitSchema, values, f"{repository.name}: config.json")
    network = VitConfig(
        **config.get_block_arguments(),
        mlp_width=config.intermediate_size,
        qkv_bias=config.qkv_bias,
        patch_size=config.patch_size,
    )
    # Published ViTs differ in their normalisation, so there is no fallback for it.
    spec = read_processor(repository, "ViT", {"size": config.image_size})
    return create_encoder(repository, spec, network, config.image_size, SKIPPED, RENAMES, antialias=False)


def create_encoder(
    repository: Repository,
    spec: InputSpec,
    network: VitConfig,
    stored_size: tuple[int, int],
    skipped: str,
    renames: dict[str, str],
    *,
    antialias: bool,
) -> ImageEncoder:
    """Returns the encoder of a checkpoint that has timm's tensor names after `renames`.

    Args:
        stored_size: The image size that the checkpoint's positions are for.
        antialias: Whether the repository's library antialiases when it interpolates the positions.
    """
    stored_grid = (stored_size[0] // network.patch_size, stored_size[1] // network.patch_size)

    def convert(tensors: Tensors, graph: Graph) -> None:
        fuse_projections(tensors)
        if prefix := [tensors.pop(name) for name in ("cls_token", "reg_token") if name in tensors]:
            tensors["embed.prefix_tokens"] = np.concatenate(prefix, axis=1).reshape(-1, network.width)
        positions = _pad_positions(tensors.pop("pos_embed").reshape(-1, network.width), stored_grid, network)
        grid = graph.shapes["patch_embed.proj"][:2]
        tensors["embed.pos_embed"] = interpolate_positions(positions, stored_grid, grid, antialias=antialias)
        if network.pooling == "attention":
            _convert_attention_pool(tensors)

    def complete_graph(builder: GraphBuilder) -> Graph:
        build_vit(builder, network)
        return builder.build()

    mapping = CheckpointMapping(skipped, renames, convert)
    return ImageEncoder(repository, spec, network.patch_size, complete_graph, mapping)


def _pad_positions(positions: Array, grid: tuple[int, int], network: VitConfig) -> Array:
    """Inserts a row of zeros for each of the last prefix tokens that has no position, such as a register."""
    stored_count = len(positions) - grid[0] * grid[1]
    if not 0 <= stored_count <= network.prefix_count:
        raise ValueError(f"expected positions for {grid[0]}x{grid[1]} patches, got {len(positions)} positions")
    return np.insert(positions, [stored_count] * (network.prefix_count - stored_count), 0, axis=0)


def _convert_attention_pool(tensors: Tensors) -> None:
    """Projects the constant probe to the query."""
    for part in ("weight", "bias"):
        if (fused := tensors.pop(f"attn_pool.in_proj_{part}", None)) is not None:  # torch.nn.MultiheadAttention
            tensors[f"attn_pool.q.{part}"], tensors[f"attn_pool.kv.{part}"] = np.split(fused, [len(fused) // 3])
    probe, weight = tensors.pop("attn_pool.latent").ravel().astype(np.float64), tensors.pop("attn_pool.q.weight")
    tensors["attn_pool.query"] = np.einsum("oi,i->o", weight, probe) + tensors.pop("attn_pool.q.bias")
