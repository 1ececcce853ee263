"""The `optimizer` section of the config."""

from typing import Literal

from pydantic import Field

from common.config.base import BaseConfig


class OptimizerConfig(BaseConfig):
    """The optimizer and its hyperparameters."""

    kind: Literal["sgd", "adam", "adamw"] = Field("adamw", description="sgd and adam add the decay to the gradient")
    weight_decay: float = Field(0.05, ge=0)
    decay_biases: bool = Field(False, description="also decay biases and batch-norm gains")
    momentum: float = Field(0.9, ge=0, lt=1, description="SGD's momentum, or Adam's first beta")
    nesterov: bool = False
    beta2: float = Field(0.999, ge=0, lt=1)
    epsilon: float = Field(1e-8, gt=0)
    clip_norm: float | None = Field(None, gt=0, description="maximum global L2 norm of the gradients")
    new_layer_rate: float | None = Field(None, gt=0, description="head learning rate, as a multiple of --lr")

    @property
    def slots(self) -> tuple[str, ...]:
        """The names of the state arrays that the optimizer stores per weight."""
        return ("velocity",) if self.kind == "sgd" else ("mean", "square")
