"""Low-dimensional input features for the neighbour graph of the `auto` method."""

from dataclasses import replace

import numpy as np

from common.config.images import ResizeConfig
from common.data.loaders import create_image_loader
from common.data.transforms import Preprocessing
from common.data.value_ranges import resolve_value_ranges
from common.graph.builder import GraphBuilder
from common.graph.graph import BACKBONE
from common.graph.nodes import Dense
from common.graph.weights import initialize_weights
from common.methods.merging.job import MergeJob
from common.runtime.inference import has_random_conv, iter_batches
from common.training.trainer import Trainer
from common.utils.arrays import Array

_SEGMENT_COUNT, _THUMBNAIL_SIZE, _BATCH_SIZE = 12, 12, 256
_PROJECTION_SIZE = 256


def compute_similarity_features(merge: MergeJob, trainer: Trainer) -> Array:
    """Returns N×D: a random-convolution or pretrained student's features, or else the downsampled inputs."""
    job, inputs = merge.job, merge.train_table.inputs
    if has_random_conv(job.model.graph):  # a random projection keeps the distances, in a thirtieth of the memory
        builder = GraphBuilder.from_graph(job.model.graph.extract_subgraph([job.model.graph.stages[BACKBONE]]))
        node = builder.add(Dense, "projection", units=_PROJECTION_SIZE)
        graph = builder.build()
        model = replace(job.model, graph=graph, weights=initialize_weights(graph, job.config.seed, job.model.weights))
        return trainer.compute_outputs(model, merge.train_table)[node]
    if job.is_pretrained:
        node = job.model.graph.stages[BACKBONE]
        return trainer.compute_outputs(job.model, merge.train_table, job.frozen_node, [node])[node]
    if isinstance(inputs, np.ndarray):
        return compute_segment_means(inputs) if inputs.ndim == 3 else inputs
    resize = resolve_value_ranges(ResizeConfig(decoder=job.config.resize.decoder), merge.train_table)
    loader = create_image_loader(inputs, Preprocessing(_THUMBNAIL_SIZE, _THUMBNAIL_SIZE, resize))
    batches = iter_batches(loader, np.arange(len(inputs)), _BATCH_SIZE, "Comparing images")
    return np.concatenate(list(batches)).reshape(len(inputs), -1)


def compute_segment_means(series: Array) -> Array:
    """Returns N×(12·channels): the standardized means of 12 equal segments of NaN-padded N×T×channels `series`."""
    mean, std = np.nanmean(series, axis=(0, 1), dtype=np.float64), np.nanstd(series, axis=(0, 1), dtype=np.float64)
    cumsum = np.pad(np.nancumsum((series - mean) / np.where(std > 0, std, 1), axis=1), [(0, 0), (1, 0), (0, 0)])
    lengths = np.count_nonzero(~np.isnan(series[:, :, 0]), axis=1)
    edges = lengths[:, None] * np.arange(_SEGMENT_COUNT + 1) // _SEGMENT_COUNT
    starts, rows = edges[:, :-1], np.arange(len(series))[:, None]
    stops = np.maximum(edges[:, 1:], starts + 1)
    return ((cumsum[rows, stops] - cumsum[rows, starts]) / (stops - starts)[:, :, None]).reshape(len(series), -1)
