"""transformers' SigLIP (Zhai et al., 2023): the image tower and the text tower."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import PositiveInt

from common.graph.graph import Graph
from common.interop.pretrained import vit
from common.interop.pretrained.encoder import CheckpointMapping, ImageEncoder, Tensors, fuse_projections, match_weights
from common.interop.pretrained.preprocessing import read_processor
from common.interop.pretrained.repository import Repository
from common.interop.pretrained.schema import Activation, Size, TransformersSchema, UniformInt, parse_config
from common.networks.vit import TextConfig, VitConfig, build_text_encoder

_BLOCK_RENAMES = {
    r"^(siglip\.)?((vision|text)_model\.)?": "",
    r"^encoder\.layers\.": "blocks.",
    r"\.self_attn\.([qkv])_proj\.": r".attn.\1.",
    r"\.self_attn\.out_proj\.": ".attn.proj.",
    r"\.layer_norm([12])\.": r".norm\1.",
    r"^(post_layernorm|final_layer_norm)\.": "norm.",
}
_IMAGE_SKIPPED = r"(siglip\.)?(text_model\.|logit_|classifier\.|.*position_ids$)"
_IMAGE_RENAMES = _BLOCK_RENAMES | {
    r"^embeddings\.patch_embedding\.": "patch_embed.proj.",
    r"^embeddings\.position_embedding\.weight$": "pos_embed",
    r"^head\.probe$": "attn_pool.latent",
    r"^head\.attention\.out_proj\.": "attn_pool.proj.",
    r"^head\.layernorm\.": "attn_pool.norm.",
    r"^head\.(attention\.)?": "attn_pool.",
}
_TEXT_SKIPPED = r"(siglip\.)?(vision_model\.|classifier\.|.*position_ids$)"
_TEXT_RENAMES = _BLOCK_RENAMES | {
    r"^embeddings\.token_embedding\.": "embed.",
    r"^embeddings\.position_embedding\.weight$": "embed.pos_embed",
    r"^head\.": "projection.",
}


class _SiglipSchema(TransformersSchema):
    text_config: dict[str, Any] | None = None
    vision_config: dict[str, Any] | None = None


class _TowerSchema(vit.EncoderSchema):
    intermediate_size: PositiveInt = 3072
    hidden_act: Activation = "gelu_tanh"


class _VisionSchema(_TowerSchema):
    image_size: Size = (224, 224)
    patch_size: UniformInt = 16
    vision_use_head: Literal[True] = True


class _TextSchema(_TowerSchema):
    vocab_size: PositiveInt = 32000
    max_position_embeddings: PositiveInt = 64
    projection_size: PositiveInt | None = None


def open_siglip(repository: Repository, values: dict[str, Any]) -> ImageEncoder:
    """The features are the attention-pooled image embedding, before its L2 normalisation."""
    source = f"{repository.name}: config.json"
    if values["model_type"] == "siglip":
        values = parse_config(_SiglipSchema, values, source).vision_config or {}
    config = parse_config(_VisionSchema, values, source)
    network = VitConfig(
        **config.get_block_arguments(),
        mlp_width=config.intermediate_size,
        patch_size=config.patch_size,
        prefix_count=0,
        pooling="attention",
    )
    spec = read_processor(repository, "Siglip", {"size": config.image_size, "image_mean": 0.5, "image_std": 0.5})
    return vit.create_encoder(
        repository, spec, network, config.image_size, _IMAGE_SKIPPED, _IMAGE_RENAMES, antialias=False
    )


@dataclass(frozen=True)
class TextTower:
    """A graph from token ids to the text embedding, and the stored logarithm of the logit scale and the logit bias."""

    graph: Graph
    weights: Tensors
    log_scale: float
    bias: float


def load_text_tower(repository: Repository, values: dict[str, Any]) -> TextTower:
    """Reads none of the image tower's tensors. Raises TercetError if the config or a tensor is unsupported."""
    source = f"{repository.name}: config.json"
    config = parse_config(_TextSchema, parse_config(_SiglipSchema, values, source).text_config or {}, source)
    graph = build_text_encoder(
        TextConfig(
            **config.get_block_arguments(),
            mlp_width=config.intermediate_size,
            pooling="last",
            projection_width=config.projection_size or config.hidden_size,
            vocabulary_size=config.vocab_size,
            token_count=config.max_position_embeddings,
        )
    )
    scalars: list[float] = []

    def convert(tensors: Tensors, _: Graph) -> None:
        scalars.extend(tensors.pop(name).item() for name in ("logit_scale", "logit_bias"))
        fuse_projections(tensors)

    tensors = CheckpointMapping(_TEXT_SKIPPED, _TEXT_RENAMES, convert).read_tensors(repository, graph)
    return TextTower(graph, match_weights(graph, tensors, repository.name), *scalars)
