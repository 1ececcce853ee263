"""Resolving `--device` and `--precision` for a backend."""

from common.runtime.protocol import Backend, Runtime
from common.utils.console import log
from common.utils.errors import TercetError, summarize_error
from common.utils.hardware import Device, Precision, has_nvidia_gpu

_DRIVER_HINT = "Check the driver (nvidia-smi) and that the framework is a GPU build"


class UnusableGpuError(TercetError):
    """A GPU on which the framework cannot compute. `reason` is one sentence, without a remedy."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        super().__init__(f"{reason} {_DRIVER_HINT}, choose another GPU, or use --device cpu.")


def resolve_runtime(backend: Backend, device: Device = "auto", precision: Precision = "fp32", gpu: int = 0) -> Runtime:
    """Resolves `auto`. Raises TercetError, without a fallback, if the requested GPU or precision is unavailable."""
    return create_runtime(backend, gpu if should_use_gpu(backend, device, gpu) else None, precision)


def create_runtime(backend: Backend, gpu: int | None, precision: Precision) -> Runtime:
    """Resolves `precision` on a usable GPU or, if `gpu` is None, on the CPU."""
    support = backend.get_bf16_support(gpu)
    if precision == "bf16" and support == "none":
        raise TercetError(f"{backend.get_version()} cannot compute in bf16 on this device. Use --precision fp32.")
    return Runtime(gpu, "bf16" if precision == "bf16" or (precision, support) == ("auto", "fast") else "fp32")


def should_use_gpu(backend: Backend, device: Device, gpu: int) -> bool:
    """Returns whether to compute on GPU `gpu`. With `auto`, logs why a GPU that is present cannot be used.

    Raises:
        TercetError: `device` is `gpu` and that GPU cannot be used, or `gpu` is beyond the GPUs that exist.
    """
    if device == "cpu":
        return False
    try:
        if device == "auto" and not _count_gpus(backend):
            if has_nvidia_gpu():
                log.warning(f"{backend.get_version()} sees no GPU, so this runs on the CPU. {_DRIVER_HINT}.")
            return False
        check_gpu_index(backend, gpu)
        _probe_gpu(backend, gpu)
    except UnusableGpuError as error:
        if device == "gpu":
            raise
        log.warning(f"{error.reason} This runs on the CPU.")
        return False
    return True


def check_gpu_index(backend: Backend, gpu: int) -> None:
    """Raises TercetError if there is no GPU `gpu`. Does not open the GPU, which another process may need."""
    if gpu >= (gpu_count := _count_gpus(backend)):
        raise TercetError(
            f"GPU {gpu} was asked for, but {backend.get_version()} sees {gpu_count} GPUs. {_DRIVER_HINT}, "
            "or use --device cpu."
        )


def _count_gpus(backend: Backend) -> int:
    try:
        return backend.count_gpus()
    except Exception as error:  # the type depends on the framework and on the cause
        raise UnusableGpuError(f"{backend.get_version()} cannot list the GPUs: {summarize_error(error)}.") from error


def _probe_gpu(backend: Backend, gpu: int) -> None:
    try:
        backend.probe_gpu(gpu)
    except Exception as error:
        raise UnusableGpuError(f"{backend.get_version()} cannot use GPU {gpu}: {summarize_error(error)}.") from error
