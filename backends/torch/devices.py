"""PyTorch's devices: GPU detection, thread counts and exact float32."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Literal

import torch

from backends._overrides import SharedOverride
from common.utils.hardware import MIN_GPU_BYTES, get_cpu_bf16_support


def count_gpus() -> int:
    return torch.cuda.device_count()


def probe_gpu(gpu: int) -> None:
    """Raises unless the GPU computes. `count_gpus` asks NVML, which also counts GPUs on which CUDA cannot start."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the exception has the same cause
        torch.empty(MIN_GPU_BYTES, dtype=torch.uint8, device=f"cuda:{gpu}")
        x = torch.ones(8, 8, 8, 8, device=f"cuda:{gpu}")
        (torch.nn.functional.conv2d(x, x).flatten(1) @ x[0, 0]).cpu()


def get_bf16_support(gpu: int | None) -> Literal["none", "emulated", "fast"]:
    if gpu is None:
        return get_cpu_bf16_support()
    return "fast" if torch.cuda.get_device_capability(gpu) >= (8, 0) else "none"


def limit_threads(count: int) -> None:
    if not {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys():
        torch.set_num_threads(min(count, torch.get_num_threads()))


@contextmanager
def use_exact_float32(device: torch.device) -> Iterator[None]:
    """Turns off TF32, oneDNN's bfloat16 arithmetic and the caller's autocast: each would void a certificate."""
    is_autocast = torch.is_autocast_enabled(device.type)
    with _PRECISION_OVERRIDE, torch.autocast(device.type, enabled=False) if is_autocast else nullcontext():
        yield


@contextmanager
def _override_precision() -> Iterator[None]:
    settings: Any = torch.backends
    with ExitStack() as cleanup:

        def override(owner: Any, name: str, value: object) -> None:
            if (previous := getattr(owner, name)) != value:
                setattr(owner, name, value)
                cleanup.callback(setattr, owner, name, previous)

        if hasattr(settings, "fp32_precision"):  # from PyTorch 2.9, where reading `allow_tf32` can raise
            cudnn, mkldnn = settings.cudnn, settings.mkldnn
            operations = (settings.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn)
            # Parents come first, so that a setting which inherits its value is not written and keeps inheriting.
            for owner in (settings, cudnn, *operations):
                override(owner, "fp32_precision", "ieee")
        else:
            override(settings.cudnn, "allow_tf32", False)
            cleanup.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        if not (settings.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()):
            override(settings.cudnn, "benchmark", True)
        yield


_PRECISION_OVERRIDE = SharedOverride(_override_precision)
