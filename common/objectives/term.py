"""The LossTerm interface. A term prepares its per-step arrays in NumPy, then computes its loss on native tensors."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Generic

import numpy as np

from common.graph.execution import ForwardMode
from common.graph.graph import Graph
from common.objectives.native import NativeRunner
from common.utils.arrays import Array, Arrays, T, strip_prefix

MAIN_GRAPH = "main"
SOURCE = "source"
TARGET = "target"


@dataclass(frozen=True)
class BatchContext:
    """One training step's batch, in NumPy.

    Attributes:
        step: The zero-based step index, out of `total_steps`.
        rng: Seeded by the run's seed and `step`, so that a resumed run samples the same values.
        inputs: The input batch, by stream name.
        labels: The labels, by stream name and then head name.
    """

    step: int
    total_steps: int
    rng: np.random.Generator
    inputs: Arrays
    labels: Mapping[str, Arrays]


class StepContext(Generic[T]):
    """One step's native tensors, and the forward passes that its terms share.

    `batch` holds each stream's float32 inputs under the stream's name, and the arrays that the terms prepared.
    A term passes a tensor to the next step by replacing its entry in `buffers`.
    """

    def __init__(self, runner: NativeRunner[T], batch: Mapping[str, T], buffers: Mapping[str, T]) -> None:
        self.losses, self.ops = runner.losses, runner.ops
        self.batch, self.buffers = batch, dict(buffers)
        self._runner = runner
        self._outputs: dict[str, Mapping[str, T]] = {}

    def forward(self, stream: str, mode: ForwardMode = ForwardMode.TRAIN) -> Mapping[str, T]:
        """Returns the model's outputs for `stream`. They are cached, so the first call determines `mode`."""
        if stream not in self._outputs:
            self._outputs[stream] = self.run(MAIN_GRAPH, self.batch[stream], mode, masks=f"masks/{stream}")
        return self._outputs[stream]

    def run(self, graph: str, x: T, mode: ForwardMode, masks: str | None = None) -> Mapping[str, T]:
        """Runs the named graph. `masks` is the key prefix of its dropout masks in `batch`; None disables dropout."""
        return self._runner.run(graph, x, mode, strip_prefix(masks, self.batch) if masks else {})


class LossTerm(ABC):
    """One term of the objective. Subclasses are frozen dataclasses."""

    def get_required_nodes(self) -> Iterable[str]:
        """Returns the names of the model nodes that the term reads and that may not be outputs of the graph."""
        return ()

    def get_auxiliary_graphs(self) -> Mapping[str, Graph]:
        """Returns extra networks to train with the model. Their node names must differ from the model's."""
        return {}

    def create_buffers(self) -> Arrays:
        """Returns the initial values of the tensors that persist between steps."""
        return {}

    def prepare_batch(self, context: BatchContext) -> Mapping[str, Array]:
        """Returns the per-step values (labels, ramped weights, noise) as int32 or float32 arrays of fixed shapes."""
        return {}

    @abstractmethod
    def compute_losses(self, step: StepContext[T]) -> Mapping[str, T]:
        """Returns weighted scalar losses by name. It is traced, so it must not branch on a tensor or read its value."""


def compute_total_loss(terms: Iterable[LossTerm], step: StepContext[T]) -> tuple[T, dict[str, T]]:
    """Returns the sum of the terms' losses, and the individual losses by name."""
    losses = {name: value for term in terms for name, value in term.compute_losses(step).items()}
    return reduce(operator.add, losses.values()), losses
