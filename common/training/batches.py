"""Training batches. Each depends only on the seed and its step, so training can resume at any step."""

from collections.abc import Generator, Mapping
from contextlib import closing
from functools import lru_cache

import numpy as np

from common.data.loaders import BatchLoader, prefetch_map
from common.graph.execution import sample_dropout_masks
from common.graph.graph import Graph
from common.graph.nodes import Dropout
from common.objectives.term import BatchContext
from common.runtime.distributed import DistributedContext
from common.runtime.inference import count_step_elements
from common.training.phase import TrainingPhase
from common.utils.arrays import Array, Arrays, add_prefix, create_rng
from common.utils.hardware import get_cpu_count

# Backpropagation through an LSTM stores several float32 values per gate element.
_MAX_SEQUENCE_ELEMENTS = 25_000_000


def limit_training_batch_size(batch_size: int, graph: Graph, padded_length: int) -> int:
    """Returns `batch_size`, or less if that many sequences of `padded_length` steps would take too much memory."""
    row_elements = count_step_elements(graph) * padded_length
    return min(batch_size, max(_MAX_SEQUENCE_ELEMENTS // row_elements, 1)) if row_elements else batch_size


def get_batch_indices(seed: int, stream: str, row_count: int, batch_size: int, step: int) -> Array:
    """Returns the row indices of `step`. A batch may span several shuffled epochs, so no row is dropped."""
    first_epoch, start = divmod(step * batch_size, row_count)
    epochs = range(first_epoch, first_epoch + (start + batch_size - 1) // row_count + 1)
    permutations = [_get_permutation(seed, stream, row_count, epoch) for epoch in epochs]
    indices = permutations[0] if len(epochs) == 1 else np.concatenate(permutations)
    return indices[start : start + batch_size]


@lru_cache(maxsize=16)
def _get_permutation(seed: int, stream: str, row_count: int, epoch: int) -> Array:
    return create_rng(seed, "order", stream, epoch).permutation(row_count)


def iter_training_batches(
    phase: TrainingPhase,
    loaders: Mapping[str, BatchLoader],
    graph: Graph,
    seed: int,
    steps: range,
    context: DistributedContext,
) -> Generator[list[dict[str, Array]], None, None]:
    """Yields one batch per local replica. With N replicas in total, each yield covers N of the `steps`."""
    local_count = len(context.runtimes)
    has_dropout = any(isinstance(node, Dropout) for node in graph.nodes)

    def load_inputs(step: int) -> tuple[int, Arrays, Arrays]:
        rows, inputs = {}, {}
        for name, stream in phase.streams.items():
            rows[name] = get_batch_indices(seed, name, len(stream.split), stream.rows_per_step, step)
            rng = create_rng(seed, "augment", name, step) if stream.augment and stream.augment.is_active else None
            inputs[name] = loaders[name].load(rows[name], rng)
        return step, rows, inputs

    def build_batch(step: int, rows: Arrays, raw_inputs: Arrays) -> dict[str, Array]:
        """Postprocesses the inputs, and adds dropout masks and the arrays that the loss terms prepare."""
        inputs, labels, rng = {}, {}, create_rng(seed, "terms", step)
        for name, stream in phase.streams.items():
            inputs[name] = loaders[name].postprocess(raw_inputs[name])
            labels[name] = {head: values[rows[name]] for head, values in stream.split.labels.items()}
        batch_context = BatchContext(min(step, phase.steps - 1), phase.steps, rng, inputs, labels)
        batch = dict(inputs)
        for name in inputs if has_dropout else ():
            batch |= add_prefix(f"masks/{name}", sample_dropout_masks(graph, len(inputs[name]), rng))
        for term in phase.terms:
            batch |= term.prepare_batch(batch_context)
        return batch

    first_steps = steps[:: context.replica_count]
    local_steps = (step + context.rank * local_count + index for step in first_steps for index in range(local_count))
    thread_count = get_cpu_count() * all(loader.threaded for loader in loaders.values())
    with closing(prefetch_map(load_inputs, local_steps, thread_count)) as prefetched:
        for _ in first_steps:
            yield [build_batch(*next(prefetched)) for _ in range(local_count)]
