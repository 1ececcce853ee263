"""CPU and GPU capabilities, and the device and precision types."""

import os
from functools import cache
from pathlib import Path
from typing import Literal

BackendName = Literal["torch", "tf", "mxnet"]
Device = Literal["auto", "cpu", "gpu"]
Precision = Literal["auto", "fp32", "bf16"]
ComputePrecision = Literal["fp32", "bf16"]

# A GPU with less free memory counts as unusable: the libraries' workspaces alone need about this much.
MIN_GPU_BYTES = 256 << 20
# With the value 0, cuDNN and cuBLAS never round float32 to TF32.
TF32_VARIABLE = "NVIDIA_TF32_OVERRIDE"


@cache
def get_cpu_count() -> int:
    """Returns the number of cores available to this process, given its affinity and its container's CPU quota."""
    import joblib  # imported lazily: `--help` does not need it

    return int(joblib.cpu_count())


def get_cpu_quota() -> int | None:
    """Returns `get_cpu_count()` if it is below the core count from which libraries size their thread pools."""
    visible_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return get_cpu_count() if get_cpu_count() < visible_count else None


def has_nvidia_gpu() -> bool:
    """Returns whether the machine has an NVIDIA GPU that the user has not hidden, usable or not."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and any(Path("/dev").glob("nvidia[0-9]*"))


def get_cpu_bf16_support() -> Literal["none", "emulated", "fast"]:
    """Returns the bfloat16 support of oneDNN, which runs the frameworks' convolutions, on this CPU."""
    cpuinfo = Path("/proc/cpuinfo")
    flags = set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()
    max_isa = os.environ.get("ONEDNN_MAX_CPU_ISA", "ALL").upper()
    if "avx512bw" not in flags or max_isa.startswith(("SSE", "AVX2")) or max_isa == "AVX":
        return "none"
    return "fast" if "avx512_bf16" in flags and max_isa not in ("AVX512_CORE", "AVX512_CORE_VNNI") else "emulated"
