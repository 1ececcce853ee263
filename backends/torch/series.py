"""`common.graph.random_conv.SeriesOps` on PyTorch."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from common.graph.random_conv import BinaryFunction, UnaryFunction


def split_padding(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.detach().nan_to_num(), (~x[:, :, :1].isnan()).float()


def apply_unary(function: UnaryFunction, x: Tensor) -> Tensor:
    return getattr(torch, function)(x)


def apply_binary(function: BinaryFunction, x: Tensor, y: Tensor | float) -> Tensor:
    if function == "greater":
        # A float output keeps the comparison vectorized, and saves a pass for the cast.
        return torch.gt(x, y, out=torch.empty_like(x))
    if function in ("minimum", "maximum") and isinstance(y, float):
        return x.clamp(max=y) if function == "minimum" else x.clamp(min=y)
    return getattr(torch, function)(x, y)


def reduce(function: Literal["sum", "max"], x: Tensor, axis: int) -> Tensor:
    return x.sum(axis, keepdim=True) if function == "sum" else x.amax(axis, keepdim=True)


def cumsum(x: Tensor) -> Tensor:
    return x.cumsum(1)


def transpose(x: Tensor) -> Tensor:
    return x.transpose(1, 2)


def slice_axis(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    return x.narrow(axis, start, stop - start)


def concat(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return torch.cat(list(tensors), axis)


def flatten(x: Tensor, size: int) -> Tensor:
    return x.flatten(1)


def extract_windows(x: Tensor, size: int, dilation: int) -> Tensor:
    padding = size // 2 * dilation
    if x.shape[2] == 1:  # `torch.export` would exclude some lengths, to decide the memory format of a rank-4 view
        return F.pad(x[:, :, 0], (padding, padding)).unfold(1, 2 * padding + 1, 1)[..., ::dilation].contiguous()
    windows = F.pad(x, (0, 0, padding, padding)).unfold(1, 2 * padding + 1, 1)[..., ::dilation]
    return windows.transpose(2, 3).contiguous().flatten(2)


def project(x: Tensor, matrices: Tensor, index: int) -> Tensor:
    return x @ matrices[index]


def pool(weights: Tensor, x: Tensor) -> Tensor:
    return torch.bmm(weights, x)
