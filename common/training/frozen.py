"""Running a model's frozen layers once in inference mode, and caching their outputs."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from pydantic_core import to_jsonable_python

from common.config.images import AugmentConfig
from common.data.loaders import BatchLoader, ImageLoaderFactory
from common.data.table import CheckedTable
from common.model.model import Model
from common.runtime.distributed import DistributedContext
from common.runtime.inference import (
    create_input_loader,
    create_predictor,
    get_inference_batch_size,
    has_random_conv,
    iter_batches,
)
from common.runtime.protocol import Predictor, Runtime
from common.training.feature_cache import load_or_compute_features
from common.utils.arrays import Array, compute_sha256
from common.utils.console import log

# Increment this when a change to decoding or resizing alters the pixels of an image.
_PIPELINE_VERSION = 2


class FrozenFeatureExtractor:
    """A model's layers up to `node`, whose outputs are the inputs of the trainable layers."""

    def __init__(
        self, model: Model, node: str, context: DistributedContext, factory: ImageLoaderFactory, runtime: Runtime
    ) -> None:
        self._model, self._node, self._context, self._factory = model, node, context, factory
        self._graph, self._runtime = model.graph.extract_subgraph([node]), runtime

    @cached_property
    def key(self) -> str:
        """The cache key: a hash of everything that affects the outputs."""
        backend_version = self._context.backend.get_version()
        identity = (_PIPELINE_VERSION, self._graph.nodes, self._model.image, backend_version, self._runtime)
        description = json.dumps(to_jsonable_python(identity), sort_keys=True)
        return compute_sha256(description, [self._model.weights[name] for name in self._graph.weights])[:32]

    @cached_property
    def _predict(self) -> Predictor:
        return create_predictor(self._context.backend, self._graph, self._model.weights, self._runtime)

    def create_loader(self, table: CheckedTable, augment: AugmentConfig | None) -> BatchLoader:
        """Returns a loader of the table's features. Those of unaugmented images and random convolutions are cached."""
        input_loader = create_input_loader(self._model, table, augment, self._factory)
        is_cached = not (augment and augment.is_active) if table.kind == "image" else has_random_conv(self._graph)
        if is_cached:
            shape = self._graph.shapes[self._node]
            is_bf16 = self._runtime.precision == "bf16" and self._graph.layouts[self._node].allows_bf16
            load_features = partial(load_or_compute_features, self.key, shape, bf16=is_bf16)
            if self._context.world_size > 1:
                # Each worker computes one shard. Workers with a common cache then read the others from it.
                shard = self._context.shard_indices(np.arange(len(table)))
                load_features(table.digests[shard], lambda rows: self._compute_features(input_loader, shard[rows]))
                self._context.barrier()
            if loader := load_features(table.digests, partial(self._compute_features, input_loader)):
                return loader
            log.info(f"{table.source}: the cache has no room for its features, so they are computed when needed.")
        return replace(input_loader, postprocess=lambda batch: self._predict(batch)[self._node])

    def _compute_features(self, input_loader: BatchLoader, rows: Array) -> Iterator[Array]:
        batch_size = min(get_inference_batch_size(self._graph, self._runtime), 64)
        for batch in iter_batches(input_loader, rows, batch_size, "Computing features"):
            # A fixed batch size selects the same kernel, so features do not depend on which rows were uncached.
            # Random convolutions are exact at any batch size.
            padded = batch if has_random_conv(self._graph) else np.resize(batch, (batch_size, *batch.shape[1:]))
            yield self._predict(padded)[self._node][: len(batch)]
