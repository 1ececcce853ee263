"""Unsupervised losses on a batch's prediction matrix: norms, entropy, class confusion and balance."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from common.graph.execution import ForwardMode
from common.model.heads import Head
from common.objectives.native import Divisor, Ops
from common.objectives.term import SOURCE, TARGET, BatchContext, LossTerm, StepContext
from common.utils.arrays import Array, Arrays, T


def compute_ramped_weight(weight: float, ramp_fraction: float, context: BatchContext) -> Array:
    """Returns the scalar weight at this step. It rises linearly from 0 over the first `ramp_fraction` of the steps."""
    progress = context.step / (ramp_fraction * context.total_steps) if ramp_fraction else 1
    return np.array(weight * min(1, progress), np.float32)


def create_mean_weights(row_count: int) -> Array:
    """Returns the (1, row_count) matrix whose product with a batch is the batch's mean."""
    return np.full((1, row_count), 1 / row_count, np.float32)


def center_gradient(ops: Ops[T], logits: T, mean_weights: T) -> T:
    """Returns the (rows, classes) `logits` unchanged, with each column's mean subtracted from their gradient.

    A loss that rewards confidence can then not be lowered by raising one class's logit in all rows. Batch norm
    centres its gradient in the same way.
    """
    mean = ops.matmul(mean_weights, logits)
    return logits - (mean - ops.stop_gradient(mean))


@dataclass(frozen=True, kw_only=True)
class _PredictionLoss(LossTerm):
    """A weighted sum over softmax heads of a loss that needs no labels. See `center_gradient` for `is_centered`."""

    key: ClassVar[str]  # stored in checkpoints and in metrics.jsonl
    heads: tuple[Head, ...]
    weight: float = 1.0
    ramp: float = 0.0
    stream: str = TARGET
    mode: ForwardMode = ForwardMode.TRAIN
    is_centered: bool = False

    @property
    def name(self) -> str:
        return f"{self.stream}/{self.key}"

    def prepare_batch(self, context: BatchContext) -> Mapping[str, Array]:
        arrays = {f"{self.name}/weight": compute_ramped_weight(self.weight, self.ramp, context)}
        if self.is_centered:
            arrays[f"{self.name}/mean_weights"] = create_mean_weights(len(context.inputs[self.stream]))
        return arrays

    def compute_losses(self, step: StepContext[T]) -> Mapping[str, T]:
        outputs, weight = step.forward(self.stream, self.mode), step.batch[f"{self.name}/weight"]
        logits = [head.get_class_logits(outputs) for head in self.heads]
        if self.is_centered:
            logits = [center_gradient(step.ops, z, step.batch[f"{self.name}/mean_weights"]) for z in logits]
        losses = [self.compute_head_loss(step, head, z) for head, z in zip(self.heads, logits, strict=True)]
        return {self._get_key(head): loss * weight * head.weight for head, loss in zip(self.heads, losses, strict=True)}

    def compute_head_loss(self, step: StepContext[T], head: Head, logits: T) -> T:
        raise NotImplementedError

    def _get_key(self, head: Head) -> str:
        return f"{self.name}/{head.node}"


@dataclass(frozen=True, kw_only=True)
class NormLoss(_PredictionLoss):
    """Maximises a norm of the predictions: BNM and BFM (Cui et al., 2020), or FBNM (Cui et al., 2021).

    On the source and with a negative weight, it is BNMin. With `batch_count` above 1, the logits of the previous
    batches, of `batch_size` rows each, are prepended without gradient.
    """

    key = "norm"
    kind: Literal["bnm", "fbnm", "bfm"] = "bnm"
    divisor: Divisor = "min"
    batch_count: int = 1
    batch_size: int = 0

    def create_buffers(self) -> Arrays:
        row_count = (self.batch_count - 1) * self.batch_size
        heads = self.heads if self.batch_count > 1 else ()
        return {self._get_key(head): np.zeros((row_count, len(head.classes)), np.float32) for head in heads}

    def prepare_batch(self, context: BatchContext) -> Mapping[str, Array]:
        arrays = dict(super().prepare_batch(context))
        if self.batch_count > 1:  # the buffer is only partly filled in the first steps
            is_filled = np.arange(self.batch_count).repeat(self.batch_size) >= self.batch_count - 1 - context.step
            arrays[f"{self.name}/row_mask"] = is_filled[:, None].astype(np.float32)
        return arrays

    def compute_head_loss(self, step: StepContext[T], head: Head, logits: T) -> T:
        weights = None
        if self.batch_count > 1:
            key, weights = self._get_key(head), step.batch[f"{self.name}/row_mask"]
            logits = step.ops.concat([step.buffers[key], logits], 0)
            step.buffers[key] = step.ops.stop_gradient(logits)[self.batch_size :]
        norms = {"bnm": step.losses.bnm_loss, "fbnm": step.losses.fast_bnm_loss, "bfm": step.losses.frobenius_loss}
        return norms[self.kind](logits, divisor=self.divisor, weights=weights)


@dataclass(frozen=True, kw_only=True)
class EntropyLoss(_PredictionLoss):
    """Entropy minimisation (Grandvalet and Bengio, 2004)."""

    key = "entropy"
    nats: bool = False

    def compute_head_loss(self, step: StepContext[T], head: Head, logits: T) -> T:
        return step.losses.entropy_loss(logits, nats=self.nats)


@dataclass(frozen=True, kw_only=True)
class ClassConfusionLoss(_PredictionLoss):
    """Minimum class confusion (Jin et al., 2020)."""

    key = "confusion"

    def compute_head_loss(self, step: StepContext[T], head: Head, logits: T) -> T:
        return step.losses.mcc_loss(logits)


@dataclass(frozen=True, kw_only=True)
class BalanceLoss(_PredictionLoss):
    """The balance loss (Zhuo et al., 2019), where the first `known_class_count` classes are the source's."""

    key = "balance"
    known_class_count: int
    unknown_fraction: float = 0.1

    def compute_head_loss(self, step: StepContext[T], head: Head, logits: T) -> T:
        source_logits = step.forward(SOURCE)[head.node][:, : self.known_class_count]
        return step.losses.balance_loss(logits, source_logits, unknown_fraction=self.unknown_fraction)
