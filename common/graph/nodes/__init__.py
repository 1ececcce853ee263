"""The node types. A node holds hyperparameters, and infers its output layout, output shape and weight specs.

Shapes are channels-last, without batch axis: see `Layout`.
Weights are float32 in PyTorch's layout: OIHW kernels, out × in matrices, LSTM gates in the order i, f, g, o.
"""

from typing import Annotated, TypeAlias

from pydantic import Field

from common.graph.nodes.base import ANY_LENGTH, Layout, Pair, Shape, WeightSpec
from common.graph.nodes.channels import Concat, Slice
from common.graph.nodes.elementwise import (
    GELU_TANH_COEFFICIENTS,
    QUICK_GELU_FACTOR,
    Activation,
    ActivationFunction,
    Add,
    Dropout,
    LayerScale,
    Multiply,
    PRelu,
    Scale,
)
from common.graph.nodes.linear import Dense, Lstm
from common.graph.nodes.normalization import BatchNorm, LayerNorm, LocalResponseNorm, Normalize, RadixSoftmax, UnitNorm
from common.graph.nodes.series import RandomConv
from common.graph.nodes.spatial import Conv, Flatten, GlobalPool, Pool
from common.graph.nodes.tokens import Attention, AttentionPool, PatchEmbedding, TokenEmbedding, TokenPool

__all__ = [
    "ANY_LENGTH",
    "GELU_TANH_COEFFICIENTS",
    "QUICK_GELU_FACTOR",
    "Activation",
    "ActivationFunction",
    "Add",
    "Attention",
    "AttentionPool",
    "BatchNorm",
    "Concat",
    "Conv",
    "Dense",
    "Dropout",
    "Flatten",
    "GlobalPool",
    "LayerNorm",
    "LayerScale",
    "Layout",
    "LocalResponseNorm",
    "Lstm",
    "Multiply",
    "Node",
    "Normalize",
    "PRelu",
    "Pair",
    "PatchEmbedding",
    "Pool",
    "RadixSoftmax",
    "RandomConv",
    "Scale",
    "Shape",
    "Slice",
    "TokenEmbedding",
    "TokenPool",
    "UnitNorm",
    "WeightSpec",
]

_SpatialNode: TypeAlias = Conv | Pool | GlobalPool | Flatten
_LinearNode: TypeAlias = Dense | Lstm | RandomConv
_NormalizationNode: TypeAlias = Normalize | BatchNorm | LayerNorm | LocalResponseNorm | UnitNorm | RadixSoftmax
_ElementwiseNode: TypeAlias = Activation | PRelu | LayerScale | Scale | Dropout | Add | Multiply
_ChannelsNode: TypeAlias = Concat | Slice
_TokensNode: TypeAlias = PatchEmbedding | TokenEmbedding | Attention | AttentionPool | TokenPool
Node: TypeAlias = Annotated[
    _SpatialNode | _LinearNode | _NormalizationNode | _ElementwiseNode | _ChannelsNode | _TokensNode,
    Field(discriminator="kind"),
]
