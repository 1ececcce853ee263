"""SKA's steps in a plain `nn.LSTM` loop: 500 for the trust learner, then 200 epochs of 30 for the student."""

import sys
import time
from typing import Any

import numpy as np
import torch

from benchmarks.baselines.job import print_metrics_and_exit


def fit(
    series: torch.Tensor,
    targets: torch.Tensor,
    output_count: int,
    epoch_count: int,
    *,
    head_learning_rate: float,
    weight_decay: float,
) -> None:
    lstm, linear = torch.nn.LSTM(1, 8, 2, batch_first=True), torch.nn.Linear(8, output_count)
    parameter_groups: list[dict[str, Any]] = [
        {"params": lstm.parameters()},
        {"params": linear.parameters(), "lr": head_learning_rate},
    ]
    optimizer, parameters = (
        torch.optim.Adam(parameter_groups, 0.01, weight_decay=weight_decay),
        [*lstm.parameters(), *linear.parameters()],
    )
    criterion = torch.nn.BCEWithLogitsLoss() if targets.ndim == 2 else torch.nn.CrossEntropyLoss()
    for _ in range(epoch_count):
        for indices in torch.randperm(len(targets)).split(8):
            optimizer.zero_grad()
            criterion(linear(lstm(series[indices])[0][:, -1]), targets[indices]).backward()
            torch.nn.utils.clip_grad_norm_(parameters, 5)
            optimizer.step()


def main() -> None:
    rows = np.random.default_rng(0).permutation(np.loadtxt(sys.argv[1], str))[:240]
    series = torch.tensor(rows[:, 1:, None].astype(np.float32))
    labels = torch.tensor(np.unique(rows[:, 0], return_inverse=True)[1])
    trust_targets = torch.stack([labels < 4, labels > 1], dim=1).float()
    torch.optim.Adam([torch.zeros(1)])  # the first use imports the compiler, which must not be timed
    start = time.perf_counter()
    fit(series, trust_targets[:8], 2, 500, head_learning_rate=0.01, weight_decay=0)
    fit(series, labels, 6, 200, head_learning_rate=0.1, weight_decay=1e-4)
    print_metrics_and_exit(seconds=time.perf_counter() - start)


if __name__ == "__main__":
    main()
