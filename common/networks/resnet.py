"""Residual networks. ResNet and ResNeXt use torchvision's and timm's weight names."""

from collections.abc import Sequence

from common.graph.builder import GraphBuilder
from common.graph.nodes import Activation, Add, BatchNorm, GlobalPool, Pool


def build_resnet(
    builder: GraphBuilder, depths: Sequence[int], *, bottleneck: bool, groups: int = 1, group_width: int = 64
) -> None:
    """ResNet (He et al., 2016) with the stride on the 3×3 convolution, or ResNeXt (Xie et al., 2017) with groups."""
    builder.add_conv("conv1", channels=64, kernel=7, stride=2)
    builder.add_batch_norm_relu("bn1")
    builder.add(Pool, "maxpool", window=(3, 3), stride=(2, 2), padding=(1, 1))
    builder.end_stage("stem")
    for stage, depth in enumerate(depths):
        width, hidden = 64 << stage, (groups * group_width) << stage
        for index in range(depth):
            name, shortcut = f"layer{stage + 1}.{index}", builder.last_node
            stride = 2 if stage and not index else 1
            if bottleneck:
                convolutions = [(hidden, 1, 1, 1), (hidden, 3, stride, groups), (4 * width, 1, 1, 1)]
            else:
                convolutions = [(width, 3, stride, 1), (width, 3, 1, 1)]
            for conv_index, (channels, kernel, conv_stride, conv_groups) in enumerate(convolutions, 1):
                conv_name = f"{name}.conv{conv_index}"
                builder.add_conv(conv_name, channels=channels, kernel=kernel, stride=conv_stride, groups=conv_groups)
                residual = builder.add(BatchNorm, f"{name}.bn{conv_index}")
                if conv_index < len(convolutions):
                    builder.add(Activation, f"{name}.relu{conv_index}")
            if not index and (stage or bottleneck):
                builder.add_conv(f"{name}.downsample.0", shortcut, channels=channels, kernel=1, stride=stride)
                shortcut = builder.add(BatchNorm, f"{name}.downsample.1")
            builder.add(Add, f"{name}.add", residual, shortcut)
            builder.add(Activation, f"{name}.relu")
        builder.end_stage(f"layer{stage + 1}")
    builder.add(GlobalPool, "global_pool")


def build_wide_resnet(builder: GraphBuilder) -> None:
    """The pre-activation WRN-28-2 (Zagoruyko and Komodakis, 2016) of the semi-supervised benchmarks."""

    def add_norm_activation(name: str) -> str:
        builder.add(BatchNorm, name, epsilon=1e-3)
        return builder.add(Activation, f"{name}.act", function="leaky_relu", slope=0.1)

    builder.add_conv("conv1", channels=16, kernel=3)
    for stage, channels in enumerate((32, 64, 128)):
        for index in range(4):
            name, shortcut = f"block{stage + 1}.{index}", builder.last_node
            stride = 2 if stage and not index else 1
            activated = add_norm_activation(f"{name}.bn1")
            builder.add_conv(f"{name}.conv1", channels=channels, kernel=3, stride=stride)
            add_norm_activation(f"{name}.bn2")
            residual = builder.add_conv(f"{name}.conv2", channels=channels, kernel=3)
            if not index:
                source = shortcut if stage else activated
                shortcut = builder.add_conv(f"{name}.shortcut", source, channels=channels, kernel=1, stride=stride)
            builder.add(Add, f"{name}.add", residual, shortcut)
        builder.end_stage(f"block{stage + 1}")
    add_norm_activation("norm")
    builder.add(GlobalPool, "global_pool")
