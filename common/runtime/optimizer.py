"""SGD, Adam and AdamW with PyTorch's semantics, for every backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from common.config.optimizer import OptimizerConfig

# The denominator epsilon of torch.nn.utils.clip_grad_norm_.
CLIP_EPSILON = 1e-6


@dataclass(frozen=True)
class ParameterGroup:
    """Weights with the same learning-rate factor and weight decay."""

    names: tuple[str, ...]
    lr_factor: float
    weight_decay: float


class StepScalars(NamedTuple):
    """One step's scalars, as floats or native tensors. Adam's bias corrections are folded into the last two."""

    learning_rate: Any
    adam_step_size: Any
    adam_epsilon: Any


def compute_step_scalars(optimizer: OptimizerConfig, learning_rate: float, step: int) -> StepScalars:
    """Returns the scalars for the one-based `step`."""
    correction = (1 - optimizer.beta2**step) ** 0.5
    step_size = learning_rate * correction / (1 - optimizer.momentum**step)
    return StepScalars(learning_rate, step_size, optimizer.epsilon * correction)


def apply_update(
    optimizer: OptimizerConfig,
    group: ParameterGroup,
    scalars: StepScalars,
    weight: Any,
    gradient: Any,
    slots: Sequence[Any],
) -> tuple[Any, ...]:
    """Returns the new weight, then the new slots. It uses only operators, so it accepts any framework's tensors."""
    learning_rate, beta1, beta2 = scalars.learning_rate * group.lr_factor, optimizer.momentum, optimizer.beta2
    if group.weight_decay and optimizer.kind == "adamw":
        weight = weight * (1 - learning_rate * group.weight_decay)
    elif group.weight_decay:
        gradient = gradient + weight * group.weight_decay
    if optimizer.kind == "sgd":
        velocity = slots[0] * beta1 + gradient
        return weight - (gradient + velocity * beta1 if optimizer.nesterov else velocity) * learning_rate, velocity
    mean = slots[0] * beta1 + gradient * (1 - beta1)
    square = slots[1] * beta2 + gradient * gradient * (1 - beta2)
    step_size = scalars.adam_step_size * group.lr_factor
    return weight - mean / (square**0.5 + scalars.adam_epsilon) * step_size, mean, square
