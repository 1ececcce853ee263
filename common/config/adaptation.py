"""The `adapt` section of the config."""

from typing import Annotated, Literal

from pydantic import Field

from common.config.base import AbsolutePath, BaseConfig

# These are applied to a trained model. The other methods add a loss term.
POST_TRAINING_METHODS = ("auto", "refit", "batchnorm")


class AdaptationConfig(BaseConfig):
    """Domain adaptation to `--data-target`."""

    method: Literal["auto", "refit", "batchnorm", "none", "bnm", "fbnm", "bfm", "ent", "mcc", "balance"] = Field(
        "auto", description="auto tries batchnorm and refit, and keeps each if its statistics support it"
    )
    weight: float = Field(1.0, ge=0, description="weight of the method's loss on target batches")
    source_weight: float = Field(0.0, ge=0, description="BNMin: weight of nuclear-norm minimisation on the source")
    divisor: Annotated[float, Field(gt=0)] | Literal["min", "batch", "geometric"] = Field(
        "min", description="divisor of the norm: min (of row and class counts), batch, geometric or a number"
    )
    batches: int = Field(1, ge=1, le=64, description="multi-batch BNM: batches per prediction matrix")
    nats: bool = Field(False, description="measure entropy in nats, without dividing by log(class count)")
    ramp: float = Field(0.3, ge=0, le=1, description="fraction of the steps over which the loss weight ramps up")
    batch_size: int | None = Field(None, ge=2, description="target rows per step; default: --batch-size")
    target_statistics: bool = Field(True, description="let target batches update batch norm's running statistics")

    adversary: Literal["none", "dann", "cdan", "cdan+e"] = Field("none", description="domain-adversarial loss")
    adversary_weight: float = Field(1.0, ge=0)
    reversal_steps: int | None = Field(None, ge=1, description="gradient reversal ramp length; default: all")
    random_projection: bool | None = Field(None, description="project CDAN's input; default: if it is large")
    bottleneck: int | None = Field(None, ge=1, le=8192, description="width of a linear layer before the heads")
    temperature: float | None = Field(None, gt=0, description="scale head inputs to L2 norm 1 / temperature")

    vat: float = Field(0.0, ge=0, description="weight of virtual adversarial training on the target")
    vat_radius: float | None = Field(None, gt=0, description="in normalised input units; default: from the inputs")
    vat_probe: float = Field(0.01, gt=0, description="norm of VAT's initial noise, as a fraction of the radius")
    vat_ramp: float = Field(0.4, ge=0, le=1, description="fraction of the steps over which VAT's weight ramps up")
    average: float | None = Field(None, gt=0, lt=1, description="decay of an exponential moving average of weights")
    keep_labels: int | None = Field(None, ge=1, description="keep this many training labels; all rows are the target")

    classifier_rows: AbsolutePath | None = Field(None, description="open domain: file of per-class weight vectors")
    class_graph: AbsolutePath | None = Field(None, description="open domain: file of class vectors and edges")
    unknown: tuple[str, ...] | None = Field(None, description="classes to add; default: all not in the source")
    graph_steps: int = Field(300, ge=1, description="training steps of the graph network")
    unknown_rate: float = Field(1.0, ge=0, description="learning rate of the unknown classes, as a multiple of --lr")
    unknown_share: float = Field(0.1, gt=0, lt=1, description="unknown-class fraction that minimises the balance loss")

    ten_crop: bool = Field(False, description="evaluate on four corner crops, the centre crop and their flips")

    @property
    def is_open_domain(self) -> bool:
        return bool(self.classifier_rows or self.class_graph)

    @property
    def loss_method(self) -> str | None:
        """`method` if it adds a loss term, otherwise None."""
        return None if self.method in (*POST_TRAINING_METHODS, "none") else self.method

    @property
    def trains_on_target(self) -> bool:
        return bool(self.loss_method or self.vat or self.adversary != "none")
