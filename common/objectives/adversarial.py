"""Domain-adversarial terms: DANN (Ganin et al., 2016), and CDAN and CDAN+E (Long et al., 2018)."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np

from common.graph.builder import GraphBuilder
from common.graph.execution import ForwardMode, sample_dropout_masks
from common.graph.graph import Graph
from common.graph.nodes import Activation, Dense, Dropout
from common.model.heads import Head
from common.objectives.term import SOURCE, TARGET, BatchContext, LossTerm, StepContext
from common.utils.arrays import Array, T, add_prefix

_PROJECTION_DIM = 1024
_NAME, _LOGIT = "adversary", "adversary.logit"
_FEATURE_PROJECTION, _CLASS_PROJECTION = "adversary.features", "adversary.classes"


@dataclass(frozen=True, kw_only=True)
class AdversarialLoss(LossTerm):
    """Trains a domain discriminator, whose reversed gradient makes the model's features domain-invariant.

    Attributes:
        heads: CDAN conditions on their concatenated predictions.
        feature_node: The name of the node that the heads read.
        feature_dim: The dimension of that node's output.
        use_projection: Whether a random projection replaces CDAN's outer product.
        hidden_dim: The width of the discriminator's two hidden layers.
        reversal_steps: The reversal coefficient is tanh(5 · step / reversal_steps). Defaults to the phase's length.
    """

    heads: tuple[Head, ...]
    feature_node: str
    feature_dim: int
    kind: Literal["dann", "cdan", "cdan+e"]
    weight: float = 1.0
    use_projection: bool = False
    hidden_dim: int = 1024
    reversal_steps: int | None = None
    mode: ForwardMode = ForwardMode.TRAIN

    def get_required_nodes(self) -> Iterable[str]:
        return [self.feature_node, *(head.node for head in self.heads)]

    def get_auxiliary_graphs(self) -> Mapping[str, Graph]:
        class_count = sum(len(head.classes) for head in self.heads)
        if self.kind == "dann" or not self.use_projection:
            input_dim = self.feature_dim * (1 if self.kind == "dann" else class_count)
            return {_NAME: _build_discriminator(input_dim, self.hidden_dim)}
        input_dims = {_FEATURE_PROJECTION: self.feature_dim, _CLASS_PROJECTION: class_count}
        projections = {name: _build_projection(name, input_dim) for name, input_dim in input_dims.items()}
        return {_NAME: _build_discriminator(_PROJECTION_DIM, self.hidden_dim), **projections}

    def get_lr_factors(self, factor: float) -> dict[str, float]:
        """Returns learning-rate multipliers by node: `factor` for the discriminator, 0 for the fixed projections."""
        discriminator = self.get_auxiliary_graphs()[_NAME]
        return {node.name: factor for node in discriminator.nodes} | {_FEATURE_PROJECTION: 0, _CLASS_PROJECTION: 0}

    def prepare_batch(self, context: BatchContext) -> Mapping[str, Array]:
        reversal = math.tanh(5 * (context.step + 1) / (self.reversal_steps or context.total_steps))
        arrays = {f"{_NAME}/reversal": np.array(reversal, np.float32)}
        for stream in (SOURCE, TARGET):
            batch_size = len(context.inputs[stream])
            arrays[f"{_NAME}/{stream}/labels"] = np.full((batch_size, 1), stream == SOURCE, np.float32)
            arrays[f"{_NAME}/{stream}/ones"] = np.ones(batch_size, np.float32)
            masks = sample_dropout_masks(self.get_auxiliary_graphs()[_NAME], batch_size, context.rng)
            arrays |= add_prefix(f"{_NAME}/{stream}/masks", masks)
        return arrays

    def compute_losses(self, step: StepContext[T]) -> Mapping[str, T]:
        weight = self.weight / 2
        return {f"{stream}/{_NAME}": self._compute_domain_loss(step, stream) * weight for stream in (SOURCE, TARGET)}

    def _compute_domain_loss(self, step: StepContext[T], stream: str) -> T:
        ops, outputs = step.ops, step.forward(stream, self.mode if stream == TARGET else ForwardMode.TRAIN)
        logits = [head.get_class_logits(outputs) for head in self.heads]
        x = _reverse_gradient(step, outputs[self.feature_node])
        if self.kind != "dann":
            predictions = ops.stop_gradient(ops.concat([ops.softmax(z) for z in logits], 1))
            x = _project_outer(step, predictions, x) if self.use_projection else ops.outer(predictions, x)
        logit = step.run(_NAME, x, ForwardMode.TRAIN, masks=f"{_NAME}/{stream}/masks")[_LOGIT]
        per_row = step.losses.binary_cross_entropy(logit, step.batch[f"{_NAME}/{stream}/labels"])[:, 0]
        weights = step.batch[f"{_NAME}/{stream}/ones"]
        for z in logits if self.kind == "cdan+e" else ():
            weights = weights + ops.exp(step.losses.entropy(_reverse_gradient(step, z)) * -1) / len(logits)
        return ops.reduce_sum(per_row * weights) / ops.stop_gradient(ops.reduce_sum(weights))


def _reverse_gradient(step: StepContext[T], x: T) -> T:
    """Returns `x` unchanged, with its gradient multiplied by minus the reversal coefficient."""
    constant = step.ops.stop_gradient(x)
    return constant - (x - constant) * step.batch[f"{_NAME}/reversal"]


def _project_outer(step: StepContext[T], predictions: T, features: T) -> T:
    """Returns CDAN's randomised approximation of the outer product, of shape (rows, _PROJECTION_DIM)."""
    projected_classes = step.run(_CLASS_PROJECTION, predictions, ForwardMode.EVAL)[_CLASS_PROJECTION]
    projected_features = step.run(_FEATURE_PROJECTION, features, ForwardMode.EVAL)[_FEATURE_PROJECTION]
    return projected_features * projected_classes / math.sqrt(_PROJECTION_DIM)


@cache
def _build_projection(name: str, input_dim: int) -> Graph:
    builder = GraphBuilder((input_dim,))
    builder.add(Dense, name, units=_PROJECTION_DIM, bias=False, init_std=1.0)
    return builder.build()


@cache
def _build_discriminator(input_dim: int, hidden_dim: int) -> Graph:
    builder = GraphBuilder((input_dim,))
    for layer, fan_in in enumerate((input_dim, hidden_dim), 1):
        builder.add(Dense, f"{_NAME}.hidden{layer}", units=hidden_dim, init_std=math.sqrt(2 / (fan_in + hidden_dim)))
        builder.add(Activation, f"{_NAME}.relu{layer}")
        builder.add(Dropout, f"{_NAME}.dropout{layer}", rate=0.5)
    builder.add(Dense, _LOGIT, units=1, init_std=math.sqrt(2 / (hidden_dim + 1)))
    return builder.build()
