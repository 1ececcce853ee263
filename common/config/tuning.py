"""The config fields for fine-tuning and distillation. They are top-level keys of `RunConfig`."""

from pydantic import Field

from common.config.base import AbsolutePath, BaseConfig


class TuningConfig(BaseConfig):
    """Which layers of a pretrained model train, and which run supplies soft targets."""

    freeze: str | None = Field(
        None, description="freeze and cache up to: none, backbone, or a stage such as layer2 or block8"
    )
    lora_rank: int | None = Field(None, ge=1, le=1024, description="train LoRA adapters of this rank, not the weights")
    layer_decay: float | None = Field(
        None, gt=0, le=1, description="learning rate of each block or stage, as a multiple of the next one's"
    )
    teacher: AbsolutePath | None = Field(None, description="a run to distil, with all its heads, into --model")
    teacher_temperature: float = Field(2.0, ge=0.1, le=100, description="divides both models' logits in distillation")
    teacher_weight: float = Field(0.5, gt=0, le=1, description="weight of the soft targets; labels get 1 minus this")
