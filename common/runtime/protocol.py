"""The interface between shared code and a backend. Arrays are passed as NumPy, channels last."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol, SupportsFloat, TypeAlias

import numpy as np

from common.config.optimizer import OptimizerConfig
from common.data.loaders import ImageLoaderFactory
from common.graph.graph import Graph
from common.objectives.term import LossTerm
from common.runtime.optimizer import ParameterGroup
from common.utils.arrays import Array, Arrays
from common.utils.hardware import ComputePrecision

Predictor: TypeAlias = Callable[[Array], dict[str, Array]]


@dataclass(frozen=True)
class Runtime:
    """GPU index (None for the CPU) and precision. In bf16, only feature maps are bfloat16; the rest is float32."""

    gpu: int | None = None
    precision: ComputePrecision = "fp32"


@dataclass(frozen=True)
class TrainStepSpec:
    """The graphs, loss terms and optimizer of a training step. Weights in no group are not updated."""

    graphs: Mapping[str, Graph]
    terms: tuple[LossTerm, ...]
    optimizer: OptimizerConfig
    groups: tuple[ParameterGroup, ...]

    @property
    def statistics(self) -> list[str]:
        """The names of batch norm's running statistics."""
        graphs = self.graphs.values()
        return [name for graph in graphs for name, weight in graph.weights.items() if weight.role == "statistic"]


@dataclass(frozen=True)
class TrainState:
    """The backend-independent training state after `step` updates.

    Attributes:
        weights: The weights of all graphs of the `TrainStepSpec`.
        slots: The optimizer state, keyed by `slot/weight`.
        buffers: The state that loss terms keep between steps.
    """

    step: int
    weights: Arrays
    slots: Arrays = field(default_factory=dict)
    buffers: Arrays = field(default_factory=dict)


def create_initial_state(spec: TrainStepSpec, weights: Arrays) -> TrainState:
    """Returns the state at step 0: `weights`, zeroed optimizer slots and each loss term's initial buffers."""
    names = [name for group in spec.groups for name in group.names]
    slots = {f"{slot}/{name}": np.zeros_like(weights[name]) for name in names for slot in spec.optimizer.slots}
    buffers = {name: array for term in spec.terms for name, array in term.create_buffers().items()}
    return TrainState(0, weights, slots, buffers)


class Learner(Protocol):
    def step(self, batch: Arrays, learning_rate: float) -> Mapping[str, SupportsFloat]:
        """Trains on one batch and returns the losses by name. `float(loss)` synchronises with the device."""

    def predict(self, batch: Array) -> dict[str, Array]:
        """Returns the main graph's outputs for the current weights, in inference mode."""

    def get_state(self) -> TrainState:
        """Returns a copy of the state, which later steps do not modify."""


class Backend(Protocol):
    """The `engine` module of a backend."""

    @property
    def image_loaders(self) -> Mapping[str, ImageLoaderFactory]:
        """The framework's own loaders, by the name that `--loader` takes."""

    def get_version(self) -> str: ...

    def count_gpus(self) -> int: ...

    def probe_gpu(self, gpu: int) -> None:
        """Allocates memory and runs a convolution and a matrix product on a GPU. Raises the framework's error."""

    def limit_threads(self, count: int) -> None:
        """Caps the CPU threads of a framework that was just imported, unless an environment variable sets them."""

    def get_bf16_support(self, gpu: int | None) -> Literal["none", "emulated", "fast"]: ...

    def create_learner(self, spec: TrainStepSpec, state: TrainState, runtime: Runtime) -> Learner: ...

    def create_predictor(self, graph: Graph, weights: Arrays, runtime: Runtime) -> Predictor:
        """Returns a function from a batch of any size to the graph's outputs, in inference mode."""
