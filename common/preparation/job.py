"""The `Job`: a run's checked data, initial model and resolved config. It needs no framework."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from common.config.run import RunConfig
from common.data.splits import SPLIT_DESCRIPTIONS, TARGET, TRAIN, VAL, Split, compute_split_fingerprint
from common.graph.stages import get_frozen_node
from common.model.fingerprints import compute_model_fingerprint
from common.model.model import Model
from common.objectives.supervised import SupervisedLoss
from common.objectives.term import SOURCE
from common.preparation.defaults.finetuning import check_lora_targets
from common.training.layer_decay import compute_layer_lr_factors
from common.training.phase import DataStream, TrainingPhase
from common.utils.errors import TercetError


@dataclass(frozen=True)
class Job:
    """A run that is ready to train.

    Attributes:
        splits: By split name. The target split has no labels.
        is_pretrained: Whether the model's backbone starts from trained weights.
    """

    config: RunConfig
    model: Model
    splits: Mapping[str, Split]
    is_pretrained: bool
    extra_fingerprints: Mapping[str, str] = field(default_factory=dict)  # of further inputs, such as teachers

    def __post_init__(self) -> None:
        if self.config.lora_rank:
            check_lora_targets(self.config, self.model.graph, is_pretrained=self.is_pretrained)

    @property
    def frozen_node(self) -> str | None:
        return get_frozen_node(self.model.graph, self.config.freeze or "none")

    def get_target(self) -> Split:
        return self.splits[TARGET]

    def compute_fingerprints(self) -> dict[str, str]:
        """Returns a hash of each split and of the initial model. `--resume` fails if one has changed."""
        model = compute_model_fingerprint(self.model, self.config.format, include_weights=self.is_pretrained)
        splits = {SPLIT_DESCRIPTIONS[name]: compute_split_fingerprint(split) for name, split in self.splits.items()}
        return splits | {**self.extra_fingerprints, "model": model}

    def create_supervised_phase(self, name: str = "train") -> TrainingPhase:
        """Returns the supervised training phase of the config. Methods add loss terms and streams to it."""
        config, heads = self.config, self.model.heads
        if TRAIN not in self.splits:
            raise TercetError("Expected labelled data to train on. Give --data-train.")
        stream = DataStream(self.splits[TRAIN], config.batch_size, config.augment)
        steps = config.steps or (config.epochs or 1) * stream.steps_per_epoch
        warmup = steps // 2 if config.warmup_epochs is None else round(config.warmup_epochs * stream.steps_per_epoch)
        assert config.lr and config.optimizer.new_layer_rate
        lr_factors = compute_layer_lr_factors(self.model.graph, config.layer_decay or 1.0)
        return TrainingPhase(
            name,
            terms=(SupervisedLoss(heads, SOURCE, config.label_smoothing, warmup),),
            streams={SOURCE: stream},
            steps=steps,
            learning_rate=config.lr,
            optimizer=config.optimizer,
            schedule=config.schedule,
            frozen_node=self.frozen_node,
            lr_factors=lr_factors | {head.node: config.optimizer.new_layer_rate for head in heads},
            validation=self.splits.get(VAL),
            keep_best=config.keep == "best",
            lora_rank=config.lora_rank,
        )
