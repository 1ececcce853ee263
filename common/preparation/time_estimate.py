"""A rough estimate of a run's duration from its operation count. It needs no framework."""

import math
from collections.abc import Sequence

from common.data.splits import TARGET, TRAIN
from common.graph.graph import BACKBONE, Graph
from common.graph.nodes import Attention, Conv, Dense
from common.preparation.defaults.foundation import expects_gpu, has_closed_form_start
from common.preparation.job import Job
from common.utils.hardware import get_cpu_count

# In float32. The first is measured for SigLIP-B on one AVX2 core, and the second assumes a mid-range GPU.
_CORE_FLOPS_PER_SECOND, _GPU_FLOPS_PER_SECOND = 75e9, 5e12
_TRAINING_COST_FACTOR = 3  # the backward pass costs two forward passes
_UNITS: Sequence[tuple[str, int]] = (("hours", 3600), ("minutes", 60))


def count_flops(graph: Graph) -> int:
    """Returns the floating-point operations per row of the convolutions, dense layers and attention in `graph`."""
    multiplications = 0
    for node in graph.nodes:
        shape = graph.shapes[node.name]
        if isinstance(node, Conv | Dense):
            multiplications += math.prod(shape[:-1]) * math.prod(graph.weights[f"{node.name}.weight"].shape)
        elif isinstance(node, Attention):
            multiplications += 2 * shape[0] * math.prod(shape)
    return 2 * multiplications


def estimate_seconds(job: Job) -> float:
    """Returns the duration of training and scoring an image model, with an empty feature cache."""
    config, graph = job.config, job.model.graph
    total_flops = count_flops(graph)
    trainable_flops = count_flops(graph.split_after(job.frozen_node)) if job.frozen_node else total_flops
    train_rows = len(job.splits.get(TRAIN) or job.splits[TARGET])
    step_rows = (config.steps or 0) * config.batch_size or (config.epochs or 0) * train_rows
    flops = total_flops * sum(map(len, job.splits.values())) + _TRAINING_COST_FACTOR * trainable_flops * step_rows
    if has_closed_form_start(config) and config.freeze != BACKBONE:
        flops += trainable_flops * train_rows
    return flops / (_GPU_FLOPS_PER_SECOND if expects_gpu(config) else _CORE_FLOPS_PER_SECOND * get_cpu_count())


def format_time_estimate(job: Job) -> str:
    seconds = estimate_seconds(job)
    unit, divisor = next(((unit, size) for unit, size in _UNITS if seconds >= 2 * size), ("seconds", 1))
    device = "a GPU" if expects_gpu(job.config) else f"{get_cpu_count()} CPU core(s)"
    return f"Estimated time: about {max(round(seconds / divisor), 2)} {unit} on {device}, or less with cached features."
