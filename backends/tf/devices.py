"""TensorFlow's devices: GPU detection, thread counts and exact float32."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import tensorflow as tf

from backends._overrides import SharedOverride
from common.utils.hardware import MIN_GPU_BYTES, get_cpu_bf16_support


def count_gpus() -> int:
    return len(tf.config.get_visible_devices("GPU"))


def probe_gpu(gpu: int) -> None:
    """Raises unless the GPU computes."""
    if "TF_CONFIG" in os.environ:  # a cluster must start before this process's first operation
        _probe_in_subprocess(gpu)
        return
    with tf.device(f"/GPU:{gpu}"):
        tf.zeros(MIN_GPU_BYTES // 4)
        x = tf.ones((8, 8, 8, 8))
        result = tf.nn.relu(tf.reshape(tf.nn.conv2d(x, x, 1, "VALID"), (8, 8)) @ x[0, 0])
        result.numpy()
    if f"GPU:{gpu}" not in result.device:  # soft placement replaces a GPU that TensorFlow lists but did not open
        raise RuntimeError(f"it placed the computation on {result.device}")


def _probe_in_subprocess(gpu: int) -> None:
    root = str(Path(__file__).resolve().parents[2])
    program = f"import sys; sys.path[0] = {root!r}; from backends.tf.devices import probe_gpu; probe_gpu({gpu})"
    environment = {name: value for name, value in os.environ.items() if name != "TF_CONFIG"}
    environment["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr.strip().rpartition("\n")[2])


def initialize_cpu() -> None:
    """Starts TensorFlow. It opens every visible GPU even to compute on the CPU, so if that fails they are hidden."""
    try:
        tf.config.list_logical_devices()
    except (tf.errors.OpError, RuntimeError):
        tf.config.set_visible_devices([], "GPU")


def get_bf16_support(gpu: int | None) -> Literal["none", "emulated", "fast"]:
    if gpu is None:
        return get_cpu_bf16_support()
    details = tf.config.experimental.get_device_details(tf.config.get_visible_devices("GPU")[gpu])
    return "fast" if details.get("compute_capability", (0, 0)) >= (8, 0) else "none"


def limit_threads(count: int) -> None:
    if "TF_NUM_INTRAOP_THREADS" not in os.environ:
        tf.config.threading.set_intra_op_parallelism_threads(count)


@contextmanager
def _disable_tf32() -> Iterator[None]:
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)


# Kernels read the flag when they run, and XLA when it compiles, so it must cover every call.
EXACT_FLOAT32 = SharedOverride(_disable_tf32)
