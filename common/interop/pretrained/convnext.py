"""ConvNeXt (Liu et al., 2022), from transformers and from timm."""

from dataclasses import replace
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from common.graph.builder import GraphBuilder
from common.graph.graph import Graph
from common.graph.nodes import LayerNorm
from common.interop.pretrained.encoder import CheckpointMapping, ImageEncoder, Tensors
from common.interop.pretrained.preprocessing import IMAGENET_STATISTICS, InputSpec, parse_timm_input, read_processor
from common.interop.pretrained.repository import Repository
from common.interop.pretrained.schema import (
    Activation,
    TimmSchema,
    TransformersSchema,
    UniformInt,
    collapse_repeats,
    get_timm_arguments,
    parse_config,
)
from common.networks.convnext import ConvNextConfig, build_convnext

# The depths, and the first stage's width. Each later stage is twice as wide.
TIMM_ARCHITECTURES = {
    "convnext_atto": ((2, 2, 6, 2), 40),
    "convnext_femto": ((2, 2, 6, 2), 48),
    "convnext_pico": ((2, 2, 6, 2), 64),
    "convnext_nano": ((2, 2, 8, 2), 80),
    "convnext_tiny": ((3, 3, 9, 3), 96),
    "convnext_small": ((3, 3, 27, 3), 96),
    "convnext_base": ((3, 3, 27, 3), 128),
    "convnext_large": ((3, 3, 27, 3), 192),
    "convnext_xlarge": ((3, 3, 27, 3), 256),
    "convnext_xxlarge": ((3, 4, 30, 3), 384),
}
_TRANSFORMERS_RENAMES = {
    r"^convnext\.": "",
    r"^embeddings\.patch_embeddings\.": "stem.0.",
    r"^embeddings\.layernorm\.": "stem.1.",
    r"^layernorm\.": "head.norm.",
    r"^encoder\.": "",
    r"\.downsampling_layer\.": ".downsample.",
    r"\.layers\.": ".blocks.",
    r"\.dwconv\.": ".conv_dw.",
    r"\.layernorm\.": ".norm.",
    r"\.pwconv([12])\.": r".mlp.fc\1.",
    r"\.layer_scale_parameter$": ".gamma",
}

_PerStage: TypeAlias = Annotated[tuple[PositiveInt, ...], Field(min_length=4, max_length=4)]


class _TransformersSchema(TransformersSchema):
    patch_size: UniformInt = 4
    num_stages: Literal[4] = 4
    hidden_sizes: _PerStage = (96, 192, 384, 768)
    depths: _PerStage = (3, 3, 9, 3)
    hidden_act: Activation = "gelu"
    layer_norm_eps: PositiveFloat = 1e-12
    layer_scale_init_value: float = 1e-6
    image_size: UniformInt = 224


class _TimmSchema(TimmSchema):
    # `conv_mlp` stores the same MLP as 1×1 convolutions.
    irrelevant_keys = TimmSchema.irrelevant_keys | {"head_init_scale", "conv_mlp"}

    depths: _PerStage
    dims: _PerStage
    patch_size: PositiveInt = 4
    kernel_sizes: Annotated[Literal[3, 5, 7, 9, 11], BeforeValidator(collapse_repeats)] = 7
    ls_init_value: float = 1e-6
    norm_eps: PositiveFloat = 1e-6
    global_pool: Literal["avg", "fast", "fastavg"] = "avg"
    output_stride: Literal[32] = 32
    stem_type: Literal["patch"] = "patch"
    conv_bias: Literal[True] = True
    head_norm_first: Literal[False] = False
    use_grn: Literal[False] = False


def open_convnext(repository: Repository, values: dict[str, Any]) -> ImageEncoder:
    """The features are the normalised average of the last feature map."""
    config = parse_config(_TransformersSchema, values, f"{repository.name}: config.json")
    network = ConvNextConfig(
        depths=config.depths,
        widths=config.hidden_sizes,
        patch_size=config.patch_size,
        activation=config.hidden_act,
        layer_scale=config.layer_scale_init_value if config.layer_scale_init_value > 0 else None,
    )
    spec = read_processor(repository, "ConvNext", {"size": config.image_size} | IMAGENET_STATISTICS)
    mapping = CheckpointMapping(r"classifier\.", _TRANSFORMERS_RENAMES, _squeeze_mlps)
    # transformers applies layer_norm_eps only to the last norm, and 1e-6 to the others.
    return _create_encoder(repository, spec, network, config.layer_norm_eps, mapping)


def open_timm_convnext(repository: Repository, values: dict[str, Any], architecture: str) -> ImageEncoder:
    """The features are the input of timm's classifier."""
    source, (depths, width) = f"{repository.name}: config.json", TIMM_ARCHITECTURES[architecture]
    arguments: dict[str, Any] = {"depths": depths, "dims": [width << stage for stage in range(len(depths))]}
    arguments["norm_eps"] = 1e-5 if architecture == "convnext_xxlarge" else 1e-6
    config = parse_config(_TimmSchema, arguments | get_timm_arguments(values, source), source)
    network = ConvNextConfig(
        depths=config.depths,
        widths=config.dims,
        patch_size=config.patch_size,
        kernel_size=config.kernel_sizes,
        activation=config.act_layer,
        epsilon=config.norm_eps,
        layer_scale=config.ls_init_value,
    )
    mapping = CheckpointMapping(r"head\.fc\.", {}, _squeeze_mlps)
    return _create_encoder(repository, parse_timm_input(values, source), network, config.norm_eps, mapping)


def _create_encoder(
    repository: Repository, spec: InputSpec, network: ConvNextConfig, head_epsilon: float, mapping: CheckpointMapping
) -> ImageEncoder:
    def complete_graph(builder: GraphBuilder) -> Graph:
        build_convnext(builder, network)
        *layers, head_norm = (graph := builder.build()).nodes
        assert isinstance(head_norm, LayerNorm)
        return replace(graph, nodes=(*layers, replace(head_norm, epsilon=head_epsilon)))

    return ImageEncoder(repository, spec, network.patch_size << (len(network.depths) - 1), complete_graph, mapping)


def _squeeze_mlps(tensors: Tensors, _: Graph) -> None:
    tensors |= {name: x.squeeze(axis=(2, 3)) for name, x in tensors.items() if ".mlp." in name and x.ndim == 4}
