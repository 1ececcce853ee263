"""Re-estimating batch norm's statistics on the target (AdaBN; Li et al., 2016)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from common.config.optimizer import OptimizerConfig
from common.data.table import CheckedTable
from common.graph.nodes import BatchNorm
from common.model.model import Model
from common.objectives.term import MAIN_GRAPH, TARGET, LossTerm, StepContext
from common.runtime.inference import create_input_loader
from common.runtime.learners import create_local_learner
from common.runtime.protocol import Backend, Runtime
from common.utils.arrays import T

_BATCH_SIZE = 32
# With zero initialization and a small momentum, the running statistics are a known multiple of the mean over batches.
_MOMENTUM = 2.0**-10


@dataclass(frozen=True)
class _ForwardPass(LossTerm):
    """A forward pass in training mode, which updates the running statistics."""

    node: str

    def compute_losses(self, step: StepContext[T]) -> Mapping[str, T]:
        return {"outputs": step.ops.reduce_sum(step.forward(TARGET)[self.node])}


def has_batch_norm(model: Model) -> bool:
    return any(isinstance(node, BatchNorm) for node in model.graph.nodes)


def recompute_batch_norm_stats(model: Model, table: CheckedTable, backend: Backend, runtime: Runtime) -> Model:
    """Returns `model` with running statistics computed on `table`, whose rows must be in random order."""
    nodes = tuple(replace(n, momentum=_MOMENTUM) if isinstance(n, BatchNorm) else n for n in model.graph.nodes)
    last_node = [node.name for node in nodes if isinstance(node, BatchNorm)][-1]
    graph = replace(model.graph, nodes=nodes, outputs=(*model.graph.outputs, last_node))
    statistics = [name for name, weight in graph.weights.items() if weight.role == "statistic"]
    weights = {name: np.zeros_like(a) if name in statistics else a for name, a in model.weights.items()}
    # A learner needs a weight to train. The learning rate is 0, and the last bias has the cheapest gradient.
    optimizer, trainable = OptimizerConfig(kind="sgd", weight_decay=0), [f"{last_node}.bias"]
    term = _ForwardPass(last_node)
    learner = create_local_learner(backend, runtime, {MAIN_GRAPH: graph}, weights, term, optimizer, trainable)
    loader, batch_size = create_input_loader(model, table), min(_BATCH_SIZE, len(table))
    steps = len(table) // batch_size
    for step in range(steps):
        learner.step({TARGET: loader.load(np.arange(step * batch_size, (step + 1) * batch_size), None)}, 0.0)
    updated, bias_correction = learner.get_state().weights, np.float32(1 - (1 - _MOMENTUM) ** steps)
    return model.replace_weights({name: updated[name] / bias_correction for name in statistics})
