"""timm's `VisionTransformer`: ViT, DeiT, DINOv2 and SigLIP's image tower."""

import re
from dataclasses import replace
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from common.interop.pretrained.encoder import ImageEncoder
from common.interop.pretrained.preprocessing import parse_timm_input
from common.interop.pretrained.repository import Repository
from common.interop.pretrained.schema import (
    Size,
    TimmSchema,
    UniformInt,
    create_unsupported_error,
    get_timm_arguments,
    parse_config,
)
from common.interop.pretrained.vit import create_encoder
from common.networks.vit import VitConfig

ARCHITECTURE_PATTERN = re.compile(
    r"(?:vit|deit)_(?P<size>tiny|small|base|large|huge|so400m)_patch(?P<patch>\d+)_"
    r"(?:(?P<registers>reg4_)?(?P<dinov2>dinov2)|(?P<siglip>siglip_(?P<gap>gap_)?)?\d+)"
)

# config.json names the architecture, and leaves its sizes to timm's registry.
_SIZE_KEYS = ("embed_dim", "depth", "num_heads", "mlp_ratio")
_SIZES = {
    "tiny": (192, 12, 3, 4),
    "small": (384, 12, 6, 4),
    "base": (768, 12, 12, 4),
    "large": (1024, 24, 16, 4),
    "huge": (1280, 32, 16, 4),
    "so400m": (1152, 27, 16, 3.7362),
}
# timm builds its other SigLIP architectures with the exact GELU.
_TANH_GELU_PATTERN = r"vit_(base_patch32_siglip|so400m_patch16_siglip|large_patch16_siglip_(gap_)?512)"
# DINOv2 stores positions for 518 pixels, and its authors evaluate at 224, with a fifth of the tokens.
_DINOV2_STORED_SIZE, _DINOV2_SIZE = (518, 518), (224, 224)
_POOLINGS: dict[str, Literal["class", "mean", "attention"]] = {"token": "class", "avg": "mean", "map": "attention"}


class _VitSchema(TimmSchema):
    irrelevant_keys = TimmSchema.irrelevant_keys | (
        {"pos_drop_rate", "patch_drop_rate", "proj_drop_rate", "attn_drop_rate", "weight_init", "fix_init"}
        | {"dynamic_img_size", "attn_backend"}
    )

    img_size: Size
    patch_size: UniformInt
    embed_dim: PositiveInt
    depth: PositiveInt
    num_heads: PositiveInt
    mlp_ratio: PositiveFloat
    global_pool: Literal["token", "avg", "map"] = "token"
    fc_norm: bool | None = None
    qkv_bias: bool = True
    init_values: float | None = None
    class_token: bool = True
    reg_tokens: NonNegativeInt = 0
    no_embed_class: bool = False  # the number of stored positions implies it
    pos_embed: Literal["learn"] = "learn"
    proj_bias: Literal[True] = True
    final_norm: Literal[True] = True
    pre_norm: Literal[False] = False
    qk_norm: Literal[False] = False
    scale_attn_norm: Literal[False] = False
    scale_mlp_norm: Literal[False] = False
    pool_include_prefix: Literal[False] = False
    dynamic_img_pad: Literal[False] = False


def get_registered_arguments(architecture: str) -> dict[str, Any]:
    """Returns the arguments with which timm builds `architecture`, a full match of `ARCHITECTURE_PATTERN`."""
    match = ARCHITECTURE_PATTERN.fullmatch(architecture)
    assert match
    arguments: dict[str, Any] = dict(zip(_SIZE_KEYS, _SIZES[match["size"]], strict=True))
    arguments["patch_size"] = int(match["patch"])
    if match["dinov2"]:
        arguments |= {"init_values": 1e-5, "reg_tokens": 4 if match["registers"] else 0}
    if match["siglip"]:
        arguments |= {"class_token": False, "global_pool": "avg" if match["gap"] else "map", "fc_norm": False}
        arguments["act_layer"] = "gelu_tanh" if re.match(_TANH_GELU_PATTERN, architecture) else "gelu"
    return arguments


def open_timm_vit(repository: Repository, values: dict[str, Any], architecture: str) -> ImageEncoder:
    """The features are the input of timm's classifier."""
    source = f"{repository.name}: config.json"
    spec = parse_timm_input(values, source)
    arguments = {"img_size": spec.size} | get_registered_arguments(architecture) | get_timm_arguments(values, source)
    config = parse_config(_VitSchema, arguments, source)
    prefix_count = config.class_token + config.reg_tokens
    if config.global_pool == "token" and not config.class_token:
        raise create_unsupported_error(source, "global_pool", "token", "it needs class_token=True")
    if config.global_pool == "map" and (prefix_count or not config.qkv_bias):
        raise create_unsupported_error(source, "global_pool", "map", "it needs qkv_bias, and no class or reg_tokens")
    network = VitConfig(
        width=config.embed_dim,
        depth=config.depth,
        heads=config.num_heads,
        mlp_width=int(config.embed_dim * config.mlp_ratio),
        activation=config.act_layer,
        qkv_bias=config.qkv_bias,
        layer_scale=config.init_values or None,
        pooling=_POOLINGS[config.global_pool],
        norm_after_pooling=config.global_pool == "avg" if config.fc_norm is None else config.fc_norm,
        patch_size=config.patch_size,
        prefix_count=prefix_count,
    )
    is_dinov2 = "dinov2" in architecture and config.img_size == _DINOV2_STORED_SIZE
    spec = replace(spec, size=_DINOV2_SIZE if is_dinov2 else config.img_size)
    return create_encoder(repository, spec, network, config.img_size, r"head\.", {}, antialias=True)
