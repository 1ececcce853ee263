"""Learning classifier rows for unseen classes with a graph convolutional network (Wang et al., 2018)."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from common.config.optimizer import OptimizerConfig
from common.embeddings.feature_transforms import l2_normalize
from common.graph.builder import GraphBuilder
from common.graph.execution import ForwardMode
from common.graph.graph import Graph
from common.graph.nodes import Activation, Dense
from common.graph.weights import initialize_weights
from common.methods.adaptation.class_files import ClassGraph
from common.objectives.term import MAIN_GRAPH, LossTerm, StepContext
from common.runtime.learners import create_local_learner
from common.runtime.protocol import Backend, Runtime
from common.utils.arrays import Array, T, create_rng

_HIDDEN, _ROWS = "hidden", "rows"
_NEGATIVE_SLOPE, _DROPOUT, _LEARNING_RATE, _WEIGHT_DECAY = 0.2, 0.5, 1e-3, 5e-4


@dataclass(frozen=True)
class _RegressionLoss(LossTerm):
    """Half the mean squared error on the known rows. Each layer first averages over a node's neighbours."""

    def compute_losses(self, step: StepContext[T]) -> Mapping[str, T]:
        hidden = step.forward("inputs")[_HIDDEN] * step.batch["dropout_mask"]
        rows = step.run(_ROWS, step.ops.matmul(step.batch["adjacency"], hidden), ForwardMode.TRAIN)[_ROWS]
        errors = rows - step.batch["targets"]
        return {"rows": step.ops.reduce_sum(errors * errors * step.batch["sample_weight"]) / 2}


def fit_classifier_rows(
    graph: ClassGraph, known_rows: Mapping[str, Array], steps: int, backend: Backend, runtime: Runtime, seed: int
) -> dict[str, Array]:
    """Fits the network to `known_rows`, and returns a predicted row (weights, then bias) for every class."""
    adjacency = np.eye(len(graph.classes), dtype=np.float32)
    starts, ends = graph.edges.T
    adjacency[starts, ends] = adjacency[ends, starts] = 1
    adjacency /= adjacency.sum(axis=1, keepdims=True)
    vectors = l2_normalize(graph.vectors)
    known_indices = [index for index, name in enumerate(graph.classes) if name in known_rows]
    # At unit length, one learning rate and weight decay suit the rows of any backbone.
    rows = np.stack([known_rows[graph.classes[index]] for index in known_indices])
    sample_weight = np.full((1, 1), 1 / len(known_indices), np.float32)
    constants = {"adjacency": adjacency[known_indices], "targets": l2_normalize(rows), "sample_weight": sample_weight}

    width = rows.shape[1] - 1
    layers = _build_layers(vectors.shape[1], width)
    weights = {name: array for layer in layers.values() for name, array in initialize_weights(layer, seed).items()}
    optimizer = OptimizerConfig(kind="adam", weight_decay=_WEIGHT_DECAY)
    learner = create_local_learner(backend, runtime, layers, weights, _RegressionLoss(), optimizer)
    rng = create_rng(seed, "graph network")
    for _ in range(steps):
        inputs = adjacency @ (vectors * _sample_dropout_mask(vectors.shape, rng))
        dropout_mask = _sample_dropout_mask((len(vectors), width), rng)
        learner.step({**constants, "inputs": inputs, "dropout_mask": dropout_mask}, _LEARNING_RATE)

    hidden = learner.predict(adjacency @ vectors)[_HIDDEN]
    output = backend.create_predictor(layers[_ROWS], learner.get_state().weights, runtime)(adjacency @ hidden)[_ROWS]
    return dict(zip(graph.classes, l2_normalize(output) * np.linalg.norm(rows, axis=1).mean(), strict=True))


def _build_layers(input_size: int, width: int) -> dict[str, Graph]:
    first, second = GraphBuilder((input_size,)), GraphBuilder((width,))
    first.add(Dense, "dense", units=width, init_std=(2 / (input_size + width)) ** 0.5)
    first.add(Activation, _HIDDEN, function="leaky_relu", slope=_NEGATIVE_SLOPE)
    second.add(Dense, _ROWS, units=width + 1, init_std=width**-0.5)
    return {MAIN_GRAPH: first.build(), _ROWS: second.build()}


def _sample_dropout_mask(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    return (rng.random(shape, np.float32) >= _DROPOUT) / np.float32(1 - _DROPOUT)
