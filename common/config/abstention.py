"""The `abstain` section of the config."""

from typing import Annotated, Literal, TypeAlias

from pydantic import Field, field_validator

from common.config.base import AbsolutePath, BaseConfig

ScoreName: TypeAlias = Literal["softmax", "reservation", "payoff", "margin", "max_logit"]
Percent: TypeAlias = Annotated[float, Field(gt=0, le=100)]

DEFAULT_COVERAGES = (100.0, 95.0, 90.0, 80.0, 70.0, 50.0)


class AbstentionConfig(BaseConfig):
    """Scoring of heads that have a reward, and the options of the `gamblers` recipe."""

    score: Literal["auto", ScoreName] = Field("auto", description="ranking score; auto: best on validation")
    coverage: tuple[Percent, ...] = Field(DEFAULT_COVERAGES, min_length=1, description="coverages, in percent")
    rewards: tuple[Annotated[float, Field(gt=1)], ...] = Field((), description="gamblers: train one model per reward")
    dataset: Literal["cifar10", "cifar100", "svhn", "catsdogs"] | None = Field(
        None, description="gamblers: a named dataset, instead of data files"
    )
    data_dir: AbsolutePath | None = Field(None, description="location or download directory of --dataset")
    val_from_test: int = Field(0, ge=0, description="gamblers: test rows used for validation, at most 40 %")

    def find_gamblers_only_field(self) -> str | None:
        """Returns the name of the first field that is set and that only `gamblers` reads, or None."""
        return next((name for name in ("rewards", "dataset", "val_from_test") if getattr(self, name)), None)

    @field_validator("rewards")
    @classmethod
    def _check_rewards_distinct(cls, rewards: tuple[float, ...]) -> tuple[float, ...]:
        if len({f"{reward:.2f}" for reward in rewards}) < len(rewards):
            raise ValueError("expected rewards that differ within two decimals, which name their directories")
        return rewards
