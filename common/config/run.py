"""The config of a training run. Each field is also a flag and a YAML key; a recipe only sets defaults."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from common.config.abstention import AbstentionConfig
from common.config.adaptation import AdaptationConfig
from common.config.base import AbsolutePath, BaseConfig, PositiveFloat
from common.config.images import AugmentConfig, ImageSize, ResizeConfig
from common.config.merging import MergingConfig
from common.config.optimizer import OptimizerConfig
from common.config.scheduler import SchedulerConfig
from common.config.tuning import TuningConfig
from common.utils.hardware import BackendName, Device, Precision

# Decides how data is split and fingerprinted, so that a run of an earlier release resumes with the same rows.
RUN_FORMAT = 2
# These control execution, not what a run computes, so they may change on `--resume`.
RUNTIME_CONFIG_FIELDS = {"backend", "device", "gpu", "replicas", "kv_store", "worker_timeout", "precision", "loader"}
RUNTIME_CONFIG_FIELDS |= {"out", "resume", "checkpoint_seconds", "tensorboard"}


def _split_gpu_indices(value: Any) -> Any:
    """Also accepts a single index, and the original tools' form `0,1`."""
    items = value if isinstance(value, list | tuple) else [value]
    return [index for item in items for index in str(item).replace(",", " ").split()]


GpuList = Annotated[tuple[Annotated[int, Field(ge=0)], ...], BeforeValidator(_split_gpu_indices)]


def _stringify_mapping(value: Any) -> Any:
    """YAML reads an empty key as null, and a Python caller may pass numbers."""
    if not isinstance(value, dict):
        return value
    return {"" if key is None else str(key): None if name is None else str(name) for key, name in value.items()}


LabelMapping = Annotated[dict[str, str | None], BeforeValidator(_stringify_mapping)]


def _unwrap_single_path(value: Any) -> Any:
    """One path has one representation, whether it was given alone or in a list."""
    return next(iter(value), None) if isinstance(value, list | tuple) and len(value) < 2 else value


DataPaths = Annotated[tuple[AbsolutePath, ...] | AbsolutePath | None, BeforeValidator(_unwrap_single_path)]


def list_paths(value: Path | Sequence[Path] | None) -> list[Path]:
    """Returns the paths of a data field, which holds none, one or several."""
    return [value] if isinstance(value, Path) else list(value or ())


class HeadConfig(BaseConfig):
    """One head. A label column's name configures its head; any other name, with `column`, adds a head."""

    column: str | None = Field(None, description="the label column that a new head is derived from")
    threshold: float | None = Field(None, description="the class is 1 where the label is above this, else 0")
    mapping: LabelMapping | None = Field(None, description="maps each label to a class; null: unlabelled")
    kind: Literal["softmax", "sigmoid"] | None = None
    classes: tuple[str, ...] | None = None
    num_classes: int | None = Field(None, ge=2, le=100_000)
    weight: float = Field(1.0, ge=0, description="weight of this head's loss")
    reward: float | None = Field(None, gt=1, description="the gambler's reward, which lets the head abstain")

    @model_validator(mode="after")
    def _check_single_label_rule(self) -> "HeadConfig":
        if self.threshold is not None and self.mapping is not None:
            raise ValueError("expected a threshold or a mapping, got both")
        return self


class LabelConfig(BaseConfig):
    """How label columns are read. Most fields only resolve what the data leaves ambiguous."""

    labels: Literal["single", "classes", "multi-hot"] = Field("classes", description="type of the label columns")
    columns: tuple[str, ...] | None = Field(None, description="the label columns to train on; default: all")
    missing_values: tuple[str, ...] = Field((), description="cell values that mean no label, such as None or -1")
    class_values: tuple[str, ...] = Field((), description="cell values that are classes, such as None or -1")
    blank: Literal["auto", "missing", "no"] = Field("auto", description="what a blank means in a yes-or-no column")
    label_case: Literal["auto", "ignore", "keep"] = Field("auto", description="keep: a and A are two classes")
    tag_separator: str | None = Field(None, description="the characters between a cell's tags, or space, or none")
    one_hot: bool = Field(True, description="read columns with exactly one yes per row as one head")


class RunConfig(TuningConfig, LabelConfig):
    """A training run. Fields left as None are derived from the data and the model."""

    format: int = Field(RUN_FORMAT, ge=1, le=RUN_FORMAT, description="the run format; only a resumed run keeps its own")
    recipe: str = Field("mlmt", description="the recipe that supplies the defaults")
    preset: Literal["default", "best", "paper"] = Field(
        "default", description="best: the most accurate choice; paper: the original tool's hyperparameters"
    )
    backend: BackendName | None = Field(None, description="default: the first one installed")

    data_train: DataPaths = Field(None, description="labelled data, in one or more files; default: a sample")
    data_val: DataPaths = Field(None, description="labelled data that is evaluated during training")
    data_test: DataPaths = Field(None, description="labelled data that is evaluated once, at the end")
    data_target: DataPaths = Field(None, description="unlabelled data from the target domain")
    data_target_labelled: DataPaths = Field(None, description="a few labelled rows from the target domain")
    image_root: AbsolutePath | None = Field(None, description="base of image paths; default: each list's directory")
    image_train: AbsolutePath | None = Field(None, description="image root of the training list only")
    image_val: AbsolutePath | None = Field(None, description="image root of the validation list only")
    path_template: str | None = Field(None, description="builds image paths from columns, as in images/{id}.jpg")
    skip_bad: bool = Field(False, description="skip and count missing or corrupt images")
    holdout: float = Field(0.1, ge=0, lt=1, description="fraction of training rows held out without --data-val")

    num_labels: int | None = Field(None, ge=1, description="expected number of label columns")
    classes: tuple[str, ...] | None = Field(None, description="train a single-label model on these classes only")
    threshold: float | None = Field(None, description="add a binary head: first label > threshold")
    reward: float | None = Field(None, gt=1, description="the gambler's reward, which lets every head abstain")
    heads: dict[str, HeadConfig] = Field(default_factory=dict)

    model: str | None = Field(None, description="an architecture, hub name, run, weights file or legacy MXNet prefix")
    keep_heads: bool = Field(True, description="keep the heads and classes of a --model run that the data lacks")
    epoch: int | None = Field(None, ge=0, description="epoch of a legacy MXNet checkpoint, and the first epoch")
    arch: str | None = Field(None, description="the architecture of a weights file")
    cut_after: str | None = Field(None, description="remove the layers after this stage or block, such as layer4.0")
    image_size: ImageSize | None = Field(None, description="side, or height and width; default: from the images")
    resize: ResizeConfig = ResizeConfig()
    mean: tuple[float, ...] | None = Field(None, description="subtracted per channel; images are on the 0-255 scale")
    std: tuple[PositiveFloat, ...] | None = Field(None, description="per-channel divisor, applied after the mean")
    hidden_units: int = Field(64, ge=1, le=8192, description="width of lstm and mlp")
    hidden_layers: int = Field(1, ge=1, le=64, description="depth of lstm and mlp")
    head_std: float | None = Field(0.01, ge=0, description="std of new head weights; null for sqrt(2 / inputs)")

    epochs: int | None = Field(None, ge=1, description="default: derived from the data and the model")
    steps: int | None = Field(None, ge=1, description="number of training steps, instead of epochs")
    batch_size: int = Field(64, ge=1, description="rows per step and replica; 128 for many small images")
    lr: float | None = Field(None, gt=0, description="peak learning rate; default: from the optimizer and the model")
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: SchedulerConfig = SchedulerConfig()
    augment: AugmentConfig | None = Field(None, description="default: small shifts, unless layers are frozen")
    label_smoothing: float = Field(0.0, ge=0, lt=1)
    warmup_epochs: float | None = Field(None, ge=0, description="epochs of cross-entropy before the gambler's loss")
    keep: Literal["last", "best"] = Field("last", description="best keeps the epoch with the best validation accuracy")
    seed: int = Field(0, ge=0, description="seed of the initial weights, row order and augmentation")
    adapt: AdaptationConfig = AdaptationConfig()
    abstain: AbstentionConfig = AbstentionConfig()
    merge: MergingConfig = MergingConfig()

    device: Device = Field("auto", description="auto uses a GPU if one is available")
    gpu: GpuList | None = Field(None, description="GPU indices, one replica on each; default: 0, 1, ...")
    replicas: int | None = Field(None, ge=1, le=64, description="data-parallel replicas on this machine")
    kv_store: Literal["local", "device", "dist_sync"] = Field("device", description="how MXNet sums gradients")
    worker_timeout: float = Field(600, gt=0, description="seconds to wait for another worker")
    precision: Precision = Field("auto", description="auto trains in bf16 only where that is faster")
    loader: Literal["opencv", "imageiter"] = Field("opencv", description="imageiter is MXNet's image iterator")
    out: AbsolutePath | None = Field(None, description="the run directory; default: a new one under runs/")
    resume: bool = Field(False, description="resume the run in --out")
    checkpoint_seconds: float = Field(60, ge=0, description="seconds between checkpoints")
    tensorboard: bool = Field(False, description="also log to tensorboard/ in the run directory")

    @model_validator(mode="after")
    def _check_recipe_fields(self) -> "RunConfig":
        if self.recipe != "gamblers" and (name := self.abstain.find_gamblers_only_field()):
            raise ValueError(f"abstain.{name} belongs to the recipe gamblers, got {self.recipe}")
        if self.recipe not in ("gamblers", "bnm") and self.abstain.data_dir:
            raise ValueError(f"abstain.data_dir belongs to the recipes gamblers and bnm, got {self.recipe}")
        return self
