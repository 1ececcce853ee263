"""Creating a learner for a small fit that needs no checkpoints, validation or replicas."""

from collections.abc import Iterable, Mapping

from common.config.optimizer import OptimizerConfig
from common.graph.graph import Graph
from common.objectives.term import LossTerm
from common.runtime.optimizer import ParameterGroup
from common.runtime.protocol import Backend, Learner, Runtime, TrainStepSpec, create_initial_state
from common.utils.arrays import Arrays


def create_local_learner(
    backend: Backend,
    runtime: Runtime,
    graphs: Mapping[str, Graph],
    weights: Arrays,
    term: LossTerm,
    optimizer: OptimizerConfig,
    trainable: Iterable[str] | None = None,
) -> Learner:
    """Returns a learner that minimises `term`. It updates the weights named in `trainable`, by default all."""
    group = ParameterGroup(tuple(trainable or weights), 1, optimizer.weight_decay)
    spec = TrainStepSpec(graphs, (term,), optimizer, (group,))
    return backend.create_learner(spec, create_initial_state(spec, weights), runtime)
