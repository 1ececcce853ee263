"""A training phase: its loss terms, data streams, optimizer and number of steps."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from common.config.images import AugmentConfig
from common.config.optimizer import OptimizerConfig
from common.config.scheduler import SchedulerConfig
from common.data.splits import Split
from common.graph.graph import Graph
from common.objectives.term import LossTerm
from common.runtime.optimizer import ParameterGroup


@dataclass(frozen=True)
class DataStream:
    """An infinite sequence of batches from one split, reshuffled every epoch."""

    split: Split
    batch_size: int
    augment: AugmentConfig | None = None

    @property
    def rows_per_step(self) -> int:
        """The effective batch size. Batch norm needs two rows, so a one-row split is repeated."""
        return min(self.batch_size, max(len(self.split), 2))

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.split) // self.rows_per_step)


@dataclass(frozen=True)
class TrainingPhase:
    """The argument of `Trainer.fit`.

    Attributes:
        name: Unique within the run. On resume, a finished phase's result is loaded from its checkpoint.
        streams: By name. The first one sets the length of an epoch.
        frozen_node: The last frozen node.
        lr_factors: Learning-rate multipliers by node. A factor of 0 freezes the node's weights.
        lora_rank: If set, the backbone's weights are frozen, and adapters of this rank train after `frozen_node`.
        validation: Evaluated during training. With `keep_best`, it selects the epoch.
        ema_decay: Per-step decay of an exponential moving average of the weights, which becomes the result.
        pause_step: Training stops at this step, with a checkpoint from which it can resume.
    """

    name: str
    terms: tuple[LossTerm, ...]
    streams: Mapping[str, DataStream]
    steps: int
    learning_rate: float
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    schedule: SchedulerConfig = field(default_factory=SchedulerConfig)
    frozen_node: str | None = None
    lr_factors: Mapping[str, float] = field(default_factory=dict)
    validation: Split | None = None
    keep_best: bool = False
    ema_decay: float | None = None
    pause_step: int | None = None
    lora_rank: int | None = None

    @property
    def end_step(self) -> int:
        return min(self.pause_step or self.steps, self.steps)

    @property
    def primary_stream(self) -> DataStream:
        return next(iter(self.streams.values()))

    @property
    def steps_per_epoch(self) -> int:
        return self.primary_stream.steps_per_epoch

    def get_learning_rate(self, step: int) -> float:
        factor = self.schedule.get_lr_factor(step, self.steps, self.steps_per_epoch, self.primary_stream.batch_size)
        return self.learning_rate * factor

    def get_parameter_groups(self, graphs: Mapping[str, Graph]) -> tuple[ParameterGroup, ...]:
        """Groups the graphs' trainable weights by learning-rate factor and weight decay."""
        names: dict[tuple[float, float], list[str]] = {}
        for graph in graphs.values():
            for name, weight in graph.weights.items():
                factor = self.lr_factors.get(name.rpartition(".")[0], 1.0)
                has_decay = weight.role == "kernel" or self.optimizer.decay_biases
                if weight.trainable and factor:
                    names.setdefault((factor, self.optimizer.weight_decay * has_decay), []).append(name)
        return tuple(ParameterGroup(tuple(members), *key) for key, members in names.items())
