"""The `merge` section of the config."""

from typing import Literal

from pydantic import Field

from common.config.base import AbsolutePath, BaseConfig


class TrustLearnerConfig(BaseConfig):
    """The trust learner of `tc`, with the original implementation's defaults."""

    hidden_units: int = Field(8, ge=1, le=8192, description="width of the trust learner")
    hidden_layers: int = Field(2, ge=1, le=64, description="depth of the trust learner")
    lr: float = Field(0.01, gt=0)
    epochs: int | None = Field(None, ge=1, description="default: 500, or fewer where there are many labels")
    batch_size: int = Field(8, ge=1)


class MergingConfig(BaseConfig):
    """The teacher models and the merging method."""

    teachers: tuple[AbsolutePath, ...] = Field((), description="run directories, .sav files or probability files")
    teacher_classes: tuple[str, ...] | None = Field(None, description="all teachers' classes, in output order")
    teacher_widths: tuple[int, ...] | None = Field(None, description="expected class count of each teacher")
    method: Literal["auto", "tc", "uhc"] = Field("auto", description="tc is the paper's method; uhc uses no labels")
    targets: Literal["soft", "hard"] = Field("soft", description="train on the merged distribution, or on its argmax")
    data: AbsolutePath | None = Field(None, description="one file, split into train and test as in the original")
    labelled_share: float | None = Field(None, ge=0, le=1, description="fraction of training labels to keep")
    label_every_class: bool = Field(True, description="exceed that fraction so that every class has a label")
    channels: int | None = Field(None, ge=1, description="expected number of values per time step")
    trust: TrustLearnerConfig = TrustLearnerConfig()
