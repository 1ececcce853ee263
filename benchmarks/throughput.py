"""Throughput of training, prediction, loading and the BNM loss, against each framework's stock and tuned baselines."""

import argparse
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Protocol

from benchmarks.processes import ProcessResult, format_median_and_range, run_module
from common.graph.nodes import Conv
from common.networks import build_backbone
from common.utils.hardware import get_cpu_bf16_support, get_cpu_count

COLUMNS = ["work", "backend", "ours", "stock", "tuned", "ratio to stock", "to tuned", "peak memory", "of the limit"]
# Per network: the image size in pixels, and the batch size.
_NETWORKS = {"resnet18": (224, 32), "resnext50_32x4d": (224, 16), "vgg16_bn": (32, 128)}


class Contender(Protocol):
    def __call__(self) -> ProcessResult: ...


def has_bf16(backend: str) -> bool:
    return backend != "mxnet" and get_cpu_bf16_support() == "fast"


def create_baseline(backend: str, *argv: object, tuned: bool = False, bf16: bool = False) -> Contender:
    # By default, MXNet uses half the cores.
    environment = {"OMP_NUM_THREADS": str(get_cpu_count())} if tuned else {}
    switches = ["--tuned"] * tuned + ["--bf16"] * bf16
    return partial(run_module, f"benchmarks.baselines.{backend}_loops", *argv, *switches, environment=environment)


def benchmark_training(args: argparse.Namespace) -> Iterator[list[str]]:
    for model in args.models or _NETWORKS:
        image_size, batch_size = _NETWORKS[model]
        argv = ["train", args.photos, "--model", model, "--size", image_size, "--batch", batch_size]
        for backend in args.backends:
            contenders = {
                "ours": partial(run_module, "benchmarks.ours", *argv, backend),
                "stock": create_baseline(backend, *argv),
            }
            contenders["tuned"] = create_baseline(backend, *argv, tuned=True, bf16=has_bf16(backend))
            # The backward pass costs two forward passes.
            peak_throughput = _estimate_peak_throughput(model, image_size, has_bf16(backend)) / 3
            yield _measure_row(
                f"Train {model}, {image_size} px, images/s", backend, contenders, args.repeats, peak_throughput
            )


def benchmark_prediction(args: argparse.Namespace) -> Iterator[list[str]]:
    argv = ["predict", args.photos, "--model", "resnet50", "--size", 224]
    for backend in args.backends:
        for bf16 in sorted({False, has_bf16(backend)}):
            contenders = {"ours": partial(run_module, "benchmarks.ours", *argv, *["--bf16"] * bf16, backend)}
            baselines = {
                "stock": create_baseline(backend, *argv),
                "tuned": create_baseline(backend, *argv, tuned=True, bf16=bf16),
            }
            title = f"Predict resnet50, {'bf16' if bf16 else 'fp32'}, images/s"
            yield _measure_row(
                title, backend, contenders | baselines, args.repeats, _estimate_peak_throughput("resnet50", 224, bf16)
            )


def benchmark_loading(args: argparse.Namespace) -> Iterator[list[str]]:
    argv = ["load", args.photos, "--size", 224]
    for backend in args.backends:
        contenders = {
            "ours": partial(run_module, "benchmarks.ours", *argv, backend),
            "stock": create_baseline(backend, *argv),
        }
        contenders |= {"tuned": create_baseline(backend, *argv, tuned=True)} if backend == "torch" else {}
        loader_name = {"torch": "DataLoader", "tf": "tf.data", "mxnet": "ImageIter"}[backend]
        yield _measure_row(f"Load JPEGs, against {loader_name}, images/s", backend, contenders, args.repeats)


def benchmark_nuclear_norm(args: argparse.Namespace) -> Iterator[list[str]]:
    for shape in ((36, 31), (128, 1000)):
        for backend in args.backends:
            run_benchmark = partial(run_module, "benchmarks.nuclear_norm", backend)
            contenders = {
                "ours": partial(run_benchmark, "ours", *shape),
                "stock": partial(run_benchmark, "svd", *shape),
            }
            yield _measure_row(f"BNM and gradient, {shape[0]}×{shape[1]}, calls/s", backend, contenders, args.repeats)


def run_interleaved(contenders: Mapping[str, Contender], repeat_count: int) -> dict[str, list[ProcessResult]]:
    """Runs the contenders round-robin, so that a temporary slowdown of the machine affects all of them."""
    rounds = [{name: contender() for name, contender in contenders.items()} for _ in range(repeat_count)]
    return {name: [results[name] for results in rounds] for name in contenders}


def _measure_row(
    title: str, backend: str, contenders: Mapping[str, Contender], repeat_count: int, peak_throughput: float = 0
) -> list[str]:
    results = run_interleaved(contenders, repeat_count)
    throughputs = {name: [result.metrics["rate"] for result in runs] for name, runs in results.items()}
    peak_fraction = f"{statistics.median(throughputs['ours']) / peak_throughput:.0%}" if peak_throughput else ""
    peak_memory = f"{results['ours'][0].peak_megabytes:,.0f} MB"
    return [title, backend, *format_comparison(throughputs), peak_memory, peak_fraction]


def format_comparison(measurements: Mapping[str, Sequence[float]], unit: str = "") -> list[str]:
    """Returns the cells for ours, stock and tuned, then the speed-ups over stock and tuned.

    With a `unit`, `measurements` are durations (lower is better); without one, they are throughputs.
    """
    cells = [
        format_median_and_range(measurements[name], unit) if name in measurements else ""
        for name in ("ours", "stock", "tuned")
    ]
    ratios = {
        name: statistics.median(measurements["ours"]) / statistics.median(values)
        for name, values in measurements.items()
    }
    return cells + [f"{ratios[n] ** (-1 if unit else 1):.2f}×" if n in ratios else "" for n in ("stock", "tuned")]


def _estimate_peak_throughput(model: str, image_size: int, bf16: bool) -> float:
    """Returns forward passes per second, counting only convolutions and assuming that they run at peak FLOP/s."""
    graph = build_backbone(model, (image_size, image_size, 3))
    convolutions = [node.name for node in graph.nodes if isinstance(node, Conv)]
    multiply_add_count = sum(
        math.prod((*graph.shapes[n][:2], *graph.weights[f"{n}.weight"].shape)) for n in convolutions
    )
    return _measure_peak_flops()["bf16" if bf16 else "fp32"] / (2 * multiply_add_count)


@cache
def _measure_peak_flops() -> dict[str, float]:
    malloc_environment = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
    return run_module("benchmarks.baselines.limit", environment=malloc_environment).metrics
