"""Virtual adversarial training (Miyato et al., 2018)."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np

from common.graph.execution import ForwardMode
from common.model.heads import Head
from common.objectives.prediction_losses import center_gradient, compute_ramped_weight, create_mean_weights
from common.objectives.term import MAIN_GRAPH, TARGET, BatchContext, LossTerm, StepContext
from common.utils.arrays import Array, T

# The paper's radii for MNIST and CIFAR-10 are both about this fraction of an image's distance from the mean.
RELATIVE_RADIUS = 0.25
# A linear head's worst direction points straight at a class boundary, which RELATIVE_RADIUS reaches from most rows.
LINEAR_RELATIVE_RADIUS = 0.1


@dataclass(frozen=True, kw_only=True)
class VirtualAdversarialLoss(LossTerm):
    """Penalises the KL divergence of the predictions under the worst small perturbation of the input.

    Attributes:
        input_scale: Per channel, the size of one normalised unit in input units.
        radius: The perturbation's L2 norm in normalised units.
        relative_radius: If `radius` is None, that norm as a fraction of the batch's RMS distance from its mean.
        probe_fraction: The norm of the random perturbation at which the gradient is taken, as a fraction of `radius`.
        is_centered: Whether `center_gradient` is applied to the perturbed logits.
    """

    heads: tuple[Head, ...]
    weight: float = 1.0
    ramp: float = 0.0
    input_scale: tuple[float, ...] = (1.0,)
    radius: float | None = None
    relative_radius: float = RELATIVE_RADIUS
    probe_fraction: float = 0.01
    mode: ForwardMode = ForwardMode.TRAIN
    is_centered: bool = False

    def prepare_batch(self, context: BatchContext) -> Mapping[str, Array]:
        x = context.inputs[TARGET] / np.array(self.input_scale, np.float32)
        is_valid, axes = ~np.isnan(x), tuple(range(1, x.ndim))  # sequences are padded with NaN
        noise = context.rng.standard_normal(x.shape, np.float32) * is_valid
        noise *= self.probe_fraction / np.sqrt(np.square(noise).sum(axis=axes, keepdims=True))
        values = np.where(is_valid, x, 0)
        deviations = (values - values.sum(axis=0) / np.maximum(is_valid.sum(axis=0), 1)) * is_valid
        radius = self.radius or self.relative_radius * np.sqrt(np.square(deviations).sum() / len(x))
        scale = (radius * np.array(self.input_scale)).astype(np.float32).reshape(*[1] * len(axes), -1)
        weight = compute_ramped_weight(self.weight / len(x), self.ramp, context)
        arrays = {"vat/noise": noise, "vat/scale": scale, "vat/weight": weight}
        return arrays | ({"vat/mean_weights": create_mean_weights(len(x))} if self.is_centered else {})

    def compute_losses(self, step: StepContext[T]) -> Mapping[str, T]:
        ops, outputs = step.ops, step.forward(TARGET, self.mode)
        clean_logits = [ops.stop_gradient(head.get_class_logits(outputs)) for head in self.heads]

        def compute_divergence(perturbation: T, *, is_probe: bool = True) -> T:
            # Reusing the clean pass's dropout masks leaves the input as the only difference.
            x = step.batch[TARGET] + perturbation * step.batch["vat/scale"]
            perturbed_outputs = step.run(MAIN_GRAPH, x, ForwardMode.PROBE, masks=f"masks/{TARGET}")
            losses = []
            for head, clean in zip(self.heads, clean_logits, strict=True):
                perturbed = head.get_class_logits(perturbed_outputs)
                if self.is_centered and not is_probe:
                    perturbed = center_gradient(ops, perturbed, step.batch["vat/mean_weights"])
                # The BNM authors' loss is KL(perturbed || clean), the reverse of the VAT paper's and of the probe's.
                p, q = (clean, perturbed) if is_probe else (perturbed, clean)
                losses.append(ops.reduce_sum(step.losses.kl_divergence(p, q)) * head.weight)
            return reduce(operator.add, losses)

        direction = ops.l2_normalize(ops.input_gradient(compute_divergence, step.batch["vat/noise"]))
        return {f"{TARGET}/vat": compute_divergence(direction, is_probe=False) * step.batch["vat/weight"]}
