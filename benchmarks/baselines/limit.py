"""Measures the hardware limit: the peak FLOP/s of a large convolution on this machine."""

import timeit

import torch

from benchmarks.baselines.job import print_metrics_and_exit


def measure_peak_flops(dtype: torch.dtype) -> float:
    x, kernel = (
        torch.randn(shape, dtype=dtype).contiguous(memory_format=torch.channels_last)
        for shape in ((32, 256, 30, 30), (256, 256, 3, 3))
    )
    return 2 * 32 * 28 * 28 * kernel.numel() / min(timeit.repeat(lambda: torch.conv2d(x, kernel), number=1, repeat=25))


if __name__ == "__main__":
    print_metrics_and_exit(fp32=measure_peak_flops(torch.float32), bf16=measure_peak_flops(torch.bfloat16))
