"""Times BNM's loss and gradient: `python -m benchmarks.nuclear_norm BACKEND ours|svd ROWS CLASSES`."""

import sys
import timeit
from collections.abc import Callable
from typing import Any

import backends
from benchmarks.baselines.job import print_metrics_and_exit
from common.utils.arrays import Array, create_rng


def create_torch_step(logits: Array, use_tercet: bool) -> Callable[[], Any]:
    import torch

    from backends.torch.losses import bnm_loss

    x = torch.tensor(logits, requires_grad=True)
    return lambda: torch.autograd.grad(bnm_loss(x) if use_tercet else -torch.linalg.svdvals(x.softmax(1)).mean(), x)


def create_tf_step(logits: Array, use_tercet: bool) -> Callable[[], Any]:
    import tensorflow as tf

    from backends.tf.losses import bnm_loss

    def compute_gradient(x: tf.Tensor) -> tf.Tensor:
        return tf.gradients(bnm_loss(x) if use_tercet else -tf.reduce_mean(tf.linalg.svd(tf.nn.softmax(x))[0]), x)

    traced, x = tf.function(compute_gradient), tf.constant(logits)
    return lambda: traced(x)


def create_mxnet_step(logits: Array, use_tercet: bool) -> Callable[[], Any]:
    import mxnet as mx

    from backends.mxnet.losses import bnm_loss

    mx.set_np_shape(not use_tercet)  # only the `mx.np` interface has an SVD
    (x := mx.nd.array(logits)).attach_grad()

    def svd_loss() -> Any:
        probabilities = x.softmax().as_np_ndarray()
        return -mx.np.linalg.svd(probabilities.T if len(x) > x.shape[1] else probabilities)[1].mean()

    def compute_gradient() -> None:
        with mx.autograd.record():
            loss = bnm_loss(x) if use_tercet else svd_loss()
        loss.backward()
        x.grad.wait_to_read()

    return compute_gradient


if __name__ == "__main__":
    backend, implementation, *shape = sys.argv[1:]
    backends.load(backend)
    logits = 3 * create_rng(0, "logits").standard_normal([int(size) for size in shape], "float32")
    step = {"torch": create_torch_step, "tf": create_tf_step, "mxnet": create_mxnet_step}[backend](
        logits, implementation == "ours"
    )
    step()
    call_count, seconds = timeit.Timer(step).autorange()
    print_metrics_and_exit(rate=call_count / min(seconds, *timeit.repeat(step, number=call_count, repeat=3)))
