"""The supervised loss, for any mix of softmax and sigmoid heads."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from common.model.heads import Head
from common.objectives.term import SOURCE, BatchContext, LossTerm, StepContext
from common.utils.arrays import Array, T


@dataclass(frozen=True)
class SupervisedLoss(LossTerm):
    """The weighted sum over heads of each head's mean loss on the rows that have its label.

    Softmax heads use cross-entropy and sigmoid heads binary cross-entropy. A head that can abstain uses the
    gambler's loss, after `warmup_steps` of cross-entropy.
    """

    heads: tuple[Head, ...]
    stream: str = SOURCE
    smoothing: float = 0.0
    warmup_steps: int = 0

    def get_required_nodes(self) -> Iterable[str]:
        return [head.node for head in self.heads]

    def prepare_batch(self, context: BatchContext) -> Mapping[str, Array]:
        arrays = {}
        for node, heads in self._group_heads_by_node().items():
            labels = np.stack([context.labels[self.stream][head.name] for head in heads], axis=1)
            is_labelled = labels >= 0
            weights = is_labelled * [head.weight for head in heads] / np.maximum(is_labelled.sum(axis=0), 1)
            columns = slice(None) if heads[0].kind == "sigmoid" else 0
            arrays[f"{self.stream}/{node}/labels"] = labels[:, columns].astype(np.int32)
            arrays[f"{self.stream}/{node}/weights"] = weights[:, columns].astype(np.float32)
        if any(head.reward for head in self.heads):
            arrays[f"{self.stream}/is_warmed_up"] = np.array(context.step >= self.warmup_steps, np.float32)
        return arrays

    def compute_losses(self, step: StepContext[T]) -> Mapping[str, T]:
        outputs = step.forward(self.stream)
        losses = {}
        for node, (head, *_) in self._group_heads_by_node().items():
            labels, weights = (step.batch[f"{self.stream}/{node}/{key}"] for key in ("labels", "weights"))
            if head.kind == "sigmoid":
                per_row = step.losses.binary_cross_entropy(outputs[node], labels)
            else:
                per_row = step.losses.cross_entropy(head.get_class_logits(outputs), labels, smoothing=self.smoothing)
            if head.reward:
                gambler_loss = step.losses.gambler_loss(outputs[node], labels, reward=head.reward)
                per_row = per_row + (gambler_loss - per_row) * step.batch[f"{self.stream}/is_warmed_up"]
            losses[f"{self.stream}/{node}"] = step.ops.reduce_sum(per_row * weights)
        return losses

    def _group_heads_by_node(self) -> dict[str, list[Head]]:
        """Sigmoid heads share a node, so that a thousand labels cost one loss call."""
        groups: dict[str, list[Head]] = {}
        for head in self.heads:
            groups.setdefault(head.node, []).append(head)
        return groups
