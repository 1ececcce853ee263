"""The `schedule` section of the config."""

import math
from typing import Literal

from pydantic import Field

from common.config.base import BaseConfig


class SchedulerConfig(BaseConfig):
    """The learning-rate schedule."""

    kind: Literal["cosine", "constant", "step", "inverse"] = "cosine"
    warmup: float = Field(0.15, ge=0, lt=1, description="cosine: fraction of the steps used for linear warm-up")
    milestones: tuple[int, ...] = Field((), description="step: epochs after which --lr is multiplied by gamma")
    epoch_rows: int | None = Field(None, ge=1, description="step: rows per epoch; default: the dataset size")
    gamma: float = Field(0.1, gt=0, description="step: decay factor; inverse: (1 + gamma * step) ** -power")
    power: float = Field(0.75, ge=0)

    def get_lr_factor(self, step: int, steps: int, steps_per_epoch: int, batch_size: int) -> float:
        """Returns the multiplier of the learning rate at the zero-based `step`, out of `steps`."""
        if self.kind == "step":
            epoch = step // (max(self.epoch_rows // batch_size, 1) if self.epoch_rows else steps_per_epoch)
            return self.gamma ** sum(epoch >= milestone for milestone in self.milestones)
        if self.kind == "inverse":
            return (1 + self.gamma * step) ** -self.power
        if self.kind == "constant":
            return 1.0
        warmup_steps = int(self.warmup * steps)
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        return (1 + math.cos(math.pi * (step - warmup_steps) / (steps - warmup_steps))) / 2
