"""The tensor functions of `common.objectives.native.Ops`, for PyTorch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from backends._arguments import DIVISION_EPSILON, SQRT_EPSILON

reduce_sum = torch.sum
stop_gradient = torch.detach
exp = torch.exp
matmul = torch.matmul


def input_gradient(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    leaf = x.detach().requires_grad_()
    return torch.autograd.grad(function(leaf), leaf)[0]


def softmax(x: Tensor) -> Tensor:
    return x.softmax(dim=1)


def concat(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return torch.cat(list(tensors), axis)


def outer(a: Tensor, b: Tensor) -> Tensor:
    return (a[:, :, None] * b[:, None, :]).flatten(1)


def l2_normalize(x: Tensor) -> Tensor:
    rows = x.flatten(1)
    rows = rows / (rows.abs().amax(dim=1, keepdim=True) + SQRT_EPSILON)
    return (rows / rows.norm(dim=1, keepdim=True).clamp(min=DIVISION_EPSILON)).reshape(x.shape)
