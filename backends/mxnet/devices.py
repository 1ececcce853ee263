"""MXNet's devices: GPU detection and exact float32."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal

import mxnet as mx
import numpy as np
from mxnet import nd

from backends._overrides import SharedOverride, override_environment
from common.utils.hardware import MIN_GPU_BYTES, TF32_VARIABLE


def count_gpus() -> int:
    return mx.context.num_gpus()


def probe_gpu(gpu: int) -> None:
    """Raises unless the GPU computes in exact float32."""
    context, size = mx.gpu(gpu), 64
    with use_exact_float32(context):
        # This opens the GPU on the calling thread. On one of the engine's threads, a failure aborts the process.
        mx.context.gpu_memory_info(gpu)
        nd.zeros(MIN_GPU_BYTES // 4, context).wait_to_read()
        value = 1 + 2**-12  # TF32 rounds it to 1
        x, identity = nd.full((size, size, 8, 8), value, context), nd.eye(size, ctx=context)
        x = nd.Convolution(x, identity.reshape(size, size, 1, 1), kernel=(1, 1), num_filter=size, no_bias=True)
        result = nd.dot(x.reshape(-1, size), identity).asnumpy()
    if not np.allclose(result, value, rtol=1e-5):
        raise RuntimeError(f"it rounds float32 to TF32. Set {TF32_VARIABLE}=0 before Python starts")


def get_bf16_support(gpu: int | None) -> Literal["none", "emulated", "fast"]:
    return "none"


def limit_threads(count: int) -> None:
    """MXNet reads its thread count only on import, from the OMP_NUM_THREADS that `backends.load` sets."""


def use_exact_float32(context: mx.Context) -> AbstractContextManager[None]:
    """MXNet has no TF32 setting, so this sets the variable that cuDNN and cuBLAS read."""
    return _TF32_OVERRIDE if context.device_type == "gpu" else nullcontext()


@contextmanager
def _disable_tf32() -> Iterator[None]:
    if os.environ.get(TF32_VARIABLE) == "0":
        yield
        return
    with override_environment({TF32_VARIABLE: "0"}):
        yield
        nd.waitall()  # operators run asynchronously


_TF32_OVERRIDE = SharedOverride(_disable_tf32)
