"""The tensor functions of `common.objectives.native.Ops`, for MXNet."""

from collections.abc import Callable, Sequence

from mxnet import autograd, nd

from backends._arguments import DIVISION_EPSILON, SQRT_EPSILON

reduce_sum = nd.sum
stop_gradient = nd.NDArray.detach
exp = nd.exp
softmax = nd.softmax
matmul = nd.dot


def input_gradient(function: Callable[[nd.NDArray], nd.NDArray], x: nd.NDArray) -> nd.NDArray:
    leaf = x.detach()
    leaf.attach_grad()
    with autograd.record():
        value = function(leaf)
    # Freeing this graph would also unlink the variables that it shares with the training step's graph.
    return autograd.grad(value, [leaf], retain_graph=True)[0].detach()


def concat(tensors: Sequence[nd.NDArray], axis: int) -> nd.NDArray:
    return nd.concat(*tensors, dim=axis)


def outer(a: nd.NDArray, b: nd.NDArray) -> nd.NDArray:
    return nd.batch_dot(a.expand_dims(2), b.expand_dims(1)).flatten()


def l2_normalize(x: nd.NDArray) -> nd.NDArray:
    rows = x.flatten()
    rows = rows / (rows.abs().max(axis=1, keepdims=True) + SQRT_EPSILON)
    return (rows / nd.maximum(rows.norm(axis=1, keepdims=True), DIVISION_EPSILON)).reshape(x.shape)
