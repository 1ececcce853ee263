"""Batched inference over the rows of a table."""

import math
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from common.config.images import AugmentConfig
from common.data.loaders import BatchLoader, ImageLoaderFactory, create_image_loader, prefetch_map
from common.data.table import Table
from common.graph.graph import Graph
from common.graph.nodes import ANY_LENGTH, Lstm, RandomConv
from common.graph.rewrites import optimize_for_inference
from common.model.model import Model, check_inputs
from common.runtime.protocol import Backend, Predictor, Runtime
from common.utils.arrays import Array, Arrays
from common.utils.console import create_progress_bar
from common.utils.hardware import get_cpu_count

# Elements in a batch's largest feature map. A CPU is fastest when it fits the cache; a GPU needs larger batches.
_CPU_ELEMENTS, _GPU_ELEMENTS, _MAX_BATCH_SIZE = 6_000_000, 200_000_000, 512
# Steps run one after another, so smaller batches of sequences are slower, and only memory limits them.
_SEQUENCE_ELEMENTS = 25_000_000
# Random convolutions process all steps at once, and are fastest when their responses fit a CPU's cache.
_RANDOM_CONV_ELEMENTS = 800_000


def create_predictor(backend: Backend, graph: Graph, weights: Arrays, runtime: Runtime) -> Predictor:
    """Returns a predictor for `graph`, with batch norms folded into the preceding layers."""
    if not graph.nodes:
        return lambda batch: {graph.input: batch}
    on_gpu = runtime.gpu is not None
    return limit_sequence_memory(
        backend.create_predictor(*optimize_for_inference(graph, weights), runtime), graph, on_gpu
    )


def count_step_elements(graph: Graph) -> int:
    """Returns the size of the largest activation per step of one sequence, or 0 if the input is not a sequence."""
    gate_sizes = [4 * node.units * node.layers for node in graph.nodes if isinstance(node, Lstm)]
    kernel_counts = [node.kernel_count for node in graph.nodes if isinstance(node, RandomConv)]
    channel_counts = [shape[-1] for shape in graph.shapes.values() if ANY_LENGTH in shape]
    return max([0, *gate_sizes, *kernel_counts, *channel_counts])


def has_random_conv(graph: Graph) -> bool:
    return any(isinstance(node, RandomConv) for node in graph.nodes)


def limit_sequence_memory(predict: Predictor, graph: Graph, on_gpu: bool = False) -> Predictor:
    """Returns a predictor that splits a batch of long sequences by length, and trims each part's padding."""
    step_elements = count_step_elements(graph)
    if not step_elements or any(ANY_LENGTH in graph.shapes[name] for name in graph.outputs):
        return predict
    max_steps = (
        _RANDOM_CONV_ELEMENTS if has_random_conv(graph) and not on_gpu else _SEQUENCE_ELEMENTS
    ) // step_elements

    def predict_in_parts(batch: Array) -> dict[str, Array]:
        if len(batch) * batch.shape[1] <= max_steps:
            return dict(predict(batch))
        lengths = np.count_nonzero(~np.isnan(batch[..., 0]), axis=1)
        order, start, parts = np.argsort(-lengths, kind="stable"), 0, []
        while start < len(batch):
            length = max(lengths[order[start]], 1)
            rows = order[start : start + max(max_steps // length, 1)]
            parts.append(predict(batch[rows, :length]))
            start += len(rows)
        return {name: np.concatenate([part[name] for part in parts])[np.argsort(order)] for name in parts[0]}

    return predict_in_parts


def create_input_loader(
    model: Model, table: Table, augment: AugmentConfig | None = None, factory: ImageLoaderFactory = create_image_loader
) -> BatchLoader:
    """Returns a loader of the table's rows as graph inputs. Raises TercetError if they do not fit the model."""
    check_inputs(model, table)
    if isinstance(inputs := table.inputs, np.ndarray):
        return BatchLoader(lambda rows, _: inputs[rows])
    assert model.image
    return factory(inputs, model.image, augment)


def get_inference_batch_size(graph: Graph, runtime: Runtime) -> int:
    """Returns a batch size from 4 to 512 that bounds the largest feature map. Predictors split long sequences."""
    largest_size = max(abs(math.prod(shape)) for shape in graph.shapes.values())
    return int(np.clip((_CPU_ELEMENTS if runtime.gpu is None else _GPU_ELEMENTS) // largest_size, 4, _MAX_BATCH_SIZE))


def iter_batches(loader: BatchLoader, rows: Array, batch_size: int, description: str) -> Iterator[Array]:
    """Yields unaugmented batches of the row indices `rows`, in order, with a progress bar."""
    chunks = (rows[start : start + batch_size] for start in range(0, len(rows), batch_size))
    loaded = prefetch_map(lambda chunk: loader.load(chunk, None), chunks, get_cpu_count() * loader.threaded)
    with create_progress_bar(description, len(rows), "row") as bar, closing(loaded):
        for batch in loaded:
            yield loader.postprocess(batch)
            bar.update(len(batch))


def predict_rows(predict: Predictor, loader: BatchLoader, row_count: int, batch_size: int) -> dict[str, Array]:
    """Returns the outputs by node for the first `row_count` rows."""
    outputs = [predict(batch) for batch in iter_batches(loader, np.arange(row_count), batch_size, "Predicting")]
    return {name: np.concatenate([batch_outputs[name] for batch_outputs in outputs]) for name in outputs[0]}
