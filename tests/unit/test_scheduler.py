"""Learning-rate schedules."""

import pytest

from common.config.scheduler import SchedulerConfig


@pytest.mark.parametrize(
    ("scheduler", "factors"),
    [
        (SchedulerConfig(warmup=0.2), {0: 0.05, 19: 1, 60: 0.5}),
        (SchedulerConfig(kind="step", milestones=(2, 4)), {19: 1, 20: 0.1, 40: 0.01}),
        (SchedulerConfig(kind="step", milestones=(5,), epoch_rows=246), {34: 1, 35: 0.1}),
        (SchedulerConfig(kind="inverse", gamma=1, power=0.5), {0: 1, 99: 0.1}),
    ],
)
def test_get_lr_factor_each_scheduler_matches_expected_factors(scheduler, factors):
    assert {step: scheduler.get_lr_factor(step, 100, 10, 32) for step in factors} == pytest.approx(factors)
