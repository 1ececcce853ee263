"""Knowledge distillation (Hinton et al., 2015): cross-entropy against soft targets."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, softmax

from common.model.heads import Head
from common.objectives.term import SOURCE, BatchContext, LossTerm, StepContext
from common.utils.arrays import Array, T


def compute_soft_targets(head: Head, logits: Array, temperature: float) -> Array:
    """Returns the float32 probabilities of `logits / temperature`, for the rows × logits of `head`'s output node."""
    scaled = logits.astype(np.float64) / temperature
    return (expit(scaled) if head.kind == "sigmoid" else softmax(scaled, axis=1)).astype(np.float32)


@dataclass(frozen=True)
class DistillationLoss(LossTerm):
    """The mean cross-entropy of one output node against soft targets (rows × logits), times `temperature` squared.

    Attributes:
        head: A head of that node. The targets cover its abstention logit, or all sigmoid heads that share the node.
        targets_key: The key of the targets in the stream's labels. The default is the head's name.
        weights: The weight of a softmax head, or of each sigmoid head.
    """

    head: Head
    stream: str = SOURCE
    targets_key: str | None = None
    temperature: float = 1.0
    weights: tuple[float, ...] = (1.0,)

    def prepare_batch(self, context: BatchContext) -> Mapping[str, Array]:
        targets = context.labels[self.stream][self.targets_key or self.head.name]
        weights = np.array(self.weights) * self.temperature**2 / len(targets)
        arrays = {f"{self._name}/targets": (targets * weights).astype(np.float32)}
        if self.head.kind == "sigmoid":
            arrays[f"{self._name}/weights"] = np.broadcast_to(weights, targets.shape).astype(np.float32)
            arrays[f"{self._name}/zeros"] = np.zeros(targets.shape, np.int32)
        return arrays

    def compute_losses(self, step: StepContext[T]) -> Mapping[str, T]:
        logits = step.forward(self.stream)[self.head.node] / self.temperature
        targets = step.batch[f"{self._name}/targets"]
        if self.head.kind == "sigmoid":  # BCE(z, p) = BCE(z, 0) - p z
            negative_losses = step.losses.binary_cross_entropy(logits, step.batch[f"{self._name}/zeros"])
            losses = negative_losses * step.batch[f"{self._name}/weights"] - logits * targets
        else:
            losses = step.losses.soft_cross_entropy(logits, targets)
        return {self._name: step.ops.reduce_sum(losses)}

    @property
    def _name(self) -> str:
        return f"{self.stream}/{self.targets_key or self.head.node}"
