"""The `Trainer`, which fits and evaluates models for one run on one backend."""

import platform
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import cv2
import numpy as np

from common.config.images import AugmentConfig
from common.config.run import RunConfig
from common.data.loaders import BatchLoader, create_image_loader
from common.data.splits import Split
from common.data.table import CheckedTable
from common.graph.graph import Graph
from common.graph.nodes import BatchNorm
from common.metrics.classification import Metrics, compute_metrics
from common.model.model import Model
from common.objectives.term import MAIN_GRAPH
from common.runtime.distributed import DistributedContext
from common.runtime.inference import (
    create_input_loader,
    create_predictor,
    get_inference_batch_size,
    limit_sequence_memory,
    predict_rows,
)
from common.runtime.protocol import Predictor, TrainStepSpec
from common.training.batches import iter_training_batches
from common.training.distributed_run import open_distributed_run
from common.training.frozen import FrozenFeatureExtractor
from common.training.loop import TrainingLoop
from common.training.lora import add_lora_adapters, compute_lora_lr_factors
from common.training.phase import TrainingPhase
from common.training.precision import select_frozen_precision, select_precision
from common.training.run_directory import RunDirectory
from common.utils.arrays import Array
from common.utils.console import log
from common.utils.errors import TercetError

ContextGetter: TypeAlias = Callable[[], DistributedContext]


@contextmanager
def open_trainer(config: RunConfig, get_context: ContextGetter, fingerprints: Mapping[str, str]) -> Iterator["Trainer"]:
    """Initialises the distributed context, then opens the run directory."""
    context = get_context()
    version = context.backend.get_version()
    if config.loader != "opencv" and config.loader not in context.backend.image_loaders:
        raise TercetError(f"--loader {config.loader} is not part of {version}. Use --backend mxnet.")
    gpus = [str(runtime.gpu) for runtime in context.runtimes if runtime.gpu is not None]
    device = f"GPU {', '.join(gpus)}" if gpus else "the CPU"
    device += f", as {context.replica_count} replicas" * (context.replica_count > 1)
    versions = {"python": platform.python_version(), "numpy": np.__version__, "opencv": cv2.__version__}
    environment = {"backend": version, "device": device, **versions}
    with open_distributed_run(context, config, fingerprints, environment) as run_directory:
        log.info(f"Training with {version} on {device}, in {run_directory.path}")
        yield Trainer(config, context, run_directory)


class Trainer:
    """Every method trains through `fit`, and runs inference through `compute_outputs`."""

    def __init__(self, config: RunConfig, context: DistributedContext, run_directory: RunDirectory) -> None:
        self.config, self.context, self.run_directory = config, context, run_directory
        self.backend, self.runtime = context.backend, context.runtimes[0]
        self._loader_factory = context.backend.image_loaders.get(config.loader, create_image_loader)
        self._extractors: dict[str, FrozenFeatureExtractor] = {}

    def fit(self, model: Model, phase: TrainingPhase) -> Model:
        """Returns `model` trained for `phase`, resuming from the phase's checkpoint if there is one."""
        for split in [*(stream.split for stream in phase.streams.values()), *filter(None, [phase.validation])]:
            model = model.add_seen_digests(split.table.digests)
        spec = _create_step_spec(model, phase)
        loop = TrainingLoop(model, phase, self.run_directory, self.context)
        if loop.step >= phase.end_step:
            return loop.model
        if loop.step:
            log.info(f"{phase.name}: resuming at step {loop.step} of {phase.steps}.")
        graph, seed = spec.graphs[MAIN_GRAPH], self.config.seed
        _check_batch_norm(graph, phase)
        precision = select_precision(self.config, self.runtime, graph)
        loaders = {
            name: self._create_loader(model, stream.split.table, phase.frozen_node, stream.augment, is_training=True)
            for name, stream in phase.streams.items()
        }
        validate = None
        if phase.validation:
            validation_loader = self._create_loader(model, phase.validation.table, phase.frozen_node)
            validate = partial(self._validate, model, graph, phase.validation, validation_loader)
        replicas = self.context.create_learner(spec, loop.restore_state(spec, seed), precision)
        batches = iter_training_batches(phase, loaders, graph, seed, range(loop.step, phase.end_step), self.context)
        loop.run(replicas, batches, validate, self.config.checkpoint_seconds)
        return loop.model

    def compute_outputs(
        self,
        model: Model,
        table: CheckedTable,
        frozen_node: str | None = None,
        nodes: Iterable[str] | None = None,
        *,
        is_training: bool = False,
    ) -> dict[str, Array]:
        """Returns the float32 values of `nodes`, by default the outputs. Features up to `frozen_node` are cached.

        With `is_training`, those features have the precision that training uses. Never compute metrics from them.
        """
        graph = _extract_trainable_graph(model, frozen_node, nodes or model.graph.outputs)
        predict = create_predictor(self.backend, graph, model.weights, replace(self.runtime, precision="fp32"))
        loader = self._create_loader(model, table, frozen_node, is_training=is_training)
        return self._predict_sharded(predict, graph, loader, len(table))

    def evaluate(self, model: Model, split: Split, frozen_node: str | None = None) -> Metrics:
        return compute_metrics(model.heads, self.compute_outputs(model, split.table, frozen_node), split.labels)

    def _validate(self, model: Model, graph: Graph, split: Split, loader: BatchLoader, predict: Predictor) -> Metrics:
        predict = limit_sequence_memory(predict, graph)
        return compute_metrics(model.heads, self._predict_sharded(predict, graph, loader, len(split)), split.labels)

    def _predict_sharded(self, predict: Predictor, graph: Graph, loader: BatchLoader, count: int) -> dict[str, Array]:
        """Predicts this worker's shard of the `count` rows, and gathers the outputs of all rows."""
        shard = self.context.shard_indices(np.arange(count))
        shard_loader = replace(loader, load=lambda indices, rng: loader.load(shard[indices], rng))
        if len(shard):
            outputs = predict_rows(predict, shard_loader, len(shard), get_inference_batch_size(graph, self.runtime))
        else:
            outputs = {name: np.zeros((0, *graph.shapes[name])) for name in graph.outputs}
        return {name: self.context.all_gather(outputs[name], count) for name in graph.outputs}

    def _create_loader(
        self,
        model: Model,
        table: CheckedTable,
        frozen_node: str | None,
        augment: AugmentConfig | None = None,
        *,
        is_training: bool = False,
    ) -> BatchLoader:
        """Evaluation uses fp32, so that the metrics are those of the saved model."""
        if frozen_node is None:
            return create_input_loader(model, table, augment, self._loader_factory)
        runtime = replace(self.runtime, precision="fp32")
        if is_training:
            precision = select_frozen_precision(self.config, self.runtime, model.graph, frozen_node)
            runtime = replace(runtime, precision=precision)
        extractor = FrozenFeatureExtractor(model, frozen_node, self.context, self._loader_factory, runtime)
        return self._extractors.setdefault(extractor.key, extractor).create_loader(table, augment)


def _create_step_spec(model: Model, phase: TrainingPhase) -> TrainStepSpec:
    outputs = [*model.graph.outputs, *(node for term in phase.terms for node in term.get_required_nodes())]
    main_graph = _extract_trainable_graph(model, phase.frozen_node, outputs)
    if phase.lora_rank:
        phase = replace(phase, lr_factors=compute_lora_lr_factors(main_graph, phase.lr_factors))
    graphs = {MAIN_GRAPH: add_lora_adapters(main_graph, phase.lora_rank) if phase.lora_rank else main_graph}
    graphs |= {name: graph for term in phase.terms for name, graph in term.get_auxiliary_graphs().items()}
    return TrainStepSpec(graphs, phase.terms, phase.optimizer, phase.get_parameter_groups(graphs))


def _extract_trainable_graph(model: Model, frozen_node: str | None, outputs: Iterable[str]) -> Graph:
    graph = model.graph.extract_subgraph(outputs)
    return graph.split_after(frozen_node) if frozen_node else graph


def _check_batch_norm(graph: Graph, phase: TrainingPhase) -> None:
    if min(stream.rows_per_step for stream in phase.streams.values()) > 1:
        return
    if any(isinstance(node, BatchNorm) and max(graph.shapes[node.name][:-1], default=1) == 1 for node in graph.nodes):
        raise TercetError("--batch-size: this network's batch norm needs at least 2 rows, got 1.")
