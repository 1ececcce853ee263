"""transformers' DINOv2 (Oquab et al., 2024), with or without registers (Darcet et al., 2024)."""

from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat

from common.interop.pretrained import vit
from common.interop.pretrained.encoder import ImageEncoder
from common.interop.pretrained.preprocessing import IMAGENET_STATISTICS, read_processor
from common.interop.pretrained.repository import Repository
from common.interop.pretrained.schema import Size, UniformInt, parse_config
from common.networks.vit import VitConfig


class _Dinov2Schema(vit.EncoderSchema):
    # The first two apply only to Dinov2Backbone's feature maps.
    irrelevant_keys = vit.EncoderSchema.irrelevant_keys | {"apply_layernorm", "reshape_hidden_states", "use_mask_token"}

    mlp_ratio: PositiveFloat = 4
    image_size: Size = (224, 224)
    patch_size: UniformInt = 14
    qkv_bias: bool = True
    layerscale_value: float = 1.0
    use_swiglu_ffn: Literal[False] = False


class _RegistersSchema(_Dinov2Schema):
    patch_size: UniformInt = 16
    num_register_tokens: NonNegativeInt = 4
    # transformers does not read these two, and behaves as their defaults describe.
    interpolate_antialias: Literal[True] = True
    interpolate_offset: float = Field(0, ge=0, le=0)


def open_dinov2(repository: Repository, values: dict[str, Any]) -> ImageEncoder:
    """The features are the class token after the last norm."""
    has_registers = values["model_type"] == "dinov2_with_registers"
    schema = _RegistersSchema if has_registers else _Dinov2Schema
    config = parse_config(schema, values, f"{repository.name}: config.json")
    network = VitConfig(
        **config.get_block_arguments(),
        mlp_width=int(config.hidden_size * config.mlp_ratio),
        qkv_bias=config.qkv_bias,
        layer_scale=config.layerscale_value,
        patch_size=config.patch_size,
        prefix_count=1 + (config.num_register_tokens if isinstance(config, _RegistersSchema) else 0),
    )
    spec = read_processor(repository, "Bit", {"size": {"shortest_edge": 256}} | IMAGENET_STATISTICS)
    return vit.create_encoder(
        repository, spec, network, config.image_size, vit.SKIPPED, vit.RENAMES, antialias=has_registers
    )
