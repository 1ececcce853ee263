"""ConvNeXt (Liu et al., 2022), with timm's weight names.

The stages are `stem`, `stage1` to `stage{len(depths)}`, and `backbone`. S and I count from 0, and C is `widths[S]`.

    stem.0.weight, .bias                        (widths[0], channels, patch_size, patch_size), (widths[0],)
    stem.1.weight, .bias                        (widths[0],)
    stages.S.downsample.0.weight, .bias         (widths[S - 1],)                for S >= 1
    stages.S.downsample.1.weight, .bias         (C, widths[S - 1], 2, 2), (C,)  for S >= 1
    stages.S.blocks.I.conv_dw.weight, .bias     (C, 1, kernel_size, kernel_size), (C,)
    stages.S.blocks.I.norm.weight, .bias        (C,)
    stages.S.blocks.I.mlp.fc1.weight, .bias     (4C, C), (4C,)                  squeeze timm's `conv_mlp` kernels
    stages.S.blocks.I.mlp.fc2.weight, .bias     (C, 4C), (C,)
    stages.S.blocks.I.gamma                     (C,)                            with `layer_scale`
    head.norm.weight, .bias                     (widths[-1],)
"""

from dataclasses import dataclass

from common.graph import nodes
from common.graph.builder import GraphBuilder
from common.graph.graph import BACKBONE

_INIT_STD, _MLP_RATIO = 0.02, 4


@dataclass(frozen=True, kw_only=True)
class ConvNextConfig:
    """The defaults are ConvNeXt-T. `layer_scale` is the initial value of LayerScale, or None for blocks without it."""

    depths: tuple[int, ...] = (3, 3, 9, 3)
    widths: tuple[int, ...] = (96, 192, 384, 768)
    patch_size: int = 4
    kernel_size: int = 7
    activation: nodes.ActivationFunction = "gelu"
    epsilon: float = 1e-6
    layer_scale: float | None = 1e-6


def build_convnext(builder: GraphBuilder, config: ConvNextConfig) -> None:
    """Adds the layers from a normalised image to the feature vector."""
    builder.add_patch_conv("stem.0", channels=config.widths[0], patch_size=config.patch_size)
    builder.add(nodes.LayerNorm, "stem.1", epsilon=config.epsilon)
    builder.end_stage("stem")
    for stage, (depth, width) in enumerate(zip(config.depths, config.widths, strict=True)):
        if stage:
            builder.add(nodes.LayerNorm, f"stages.{stage}.downsample.0", epsilon=config.epsilon)
            builder.add_patch_conv(f"stages.{stage}.downsample.1", channels=width, patch_size=2)
        for index in range(depth):
            _add_block(builder, config, f"stages.{stage}.blocks.{index}", width)
        builder.end_stage(f"stage{stage + 1}")
    builder.add(nodes.GlobalPool, "head.global_pool")
    builder.add(nodes.LayerNorm, "head.norm", epsilon=config.epsilon)
    builder.end_stage(BACKBONE)


def _add_block(builder: GraphBuilder, config: ConvNextConfig, name: str, width: int) -> None:
    shortcut = builder.last_node
    builder.add_conv(f"{name}.conv_dw", channels=width, kernel=config.kernel_size, groups=width, bias=True)
    builder.add(nodes.LayerNorm, f"{name}.norm", epsilon=config.epsilon)
    # Each backend lowers Dense to suit its memory format: a matrix product, or a 1×1 convolution.
    builder.add(nodes.Dense, f"{name}.mlp.fc1", units=_MLP_RATIO * width, init_std=_INIT_STD)
    builder.add(nodes.Activation, f"{name}.mlp.act", function=config.activation)
    builder.add(nodes.Dense, f"{name}.mlp.fc2", units=width, init_std=_INIT_STD)
    if config.layer_scale is not None:
        builder.add(nodes.LayerScale, name, init_value=config.layer_scale)
    builder.add(nodes.Add, f"{name}.add", builder.last_node, shortcut)
