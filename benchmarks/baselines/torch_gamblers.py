"""Deep Gamblers' VGG-16 in stock PyTorch, timed for a few steps, from which its 300 epochs are extrapolated.

Data loading and augmentation are excluded, which favours this baseline.
"""

import json
import statistics
import time
from collections.abc import Callable

import torch
from torch import nn

from benchmarks.baselines.job import VGG_BLOCKS

_EPOCH_COUNT, _REWARD = 300, 2.2
_TRAIN_ROW_COUNT, _TEST_ROW_COUNT = 50_000, 10_000
_TRAIN_BATCH_SIZE, _TEST_BATCH_SIZE = 128, 200


def build_vgg16_bn(output_count: int) -> nn.Module:
    layers: list[nn.Module] = []
    in_channels = 3
    for channels, depth, dropout_rate in VGG_BLOCKS:
        for index in range(1, depth + 1):
            layers += [nn.Conv2d(in_channels, channels, 3, padding=1), nn.ReLU(inplace=True), nn.BatchNorm2d(channels)]
            layers.append(nn.Dropout2d(dropout_rate) if index < depth else nn.MaxPool2d(2))
            in_channels = channels
    head = [nn.Linear(512, 512), nn.ReLU(inplace=True), nn.BatchNorm1d(512), nn.Dropout(0.5)]
    return nn.Sequential(*layers, nn.Dropout2d(0.5), nn.Flatten(), *head, nn.Linear(512, output_count))


def measure_seconds(function: Callable[[], object], repeat_count: int) -> float:
    """Returns the median duration of `repeat_count` calls, after one warm-up call."""
    times = []
    for _ in range(repeat_count + 1):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def main() -> None:
    model = build_vgg16_bn(11)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    images, labels = torch.randn(_TEST_BATCH_SIZE, 3, 32, 32), torch.randint(10, (_TRAIN_BATCH_SIZE, 1))

    def train_step() -> None:
        probabilities = model(images[:_TRAIN_BATCH_SIZE]).softmax(dim=1)
        optimizer.zero_grad()
        (-(probabilities.gather(1, labels) + probabilities[:, -1:] / _REWARD).log().mean()).backward()
        optimizer.step()

    step_seconds = measure_seconds(train_step, 5)
    model.eval()
    with torch.no_grad():
        test_seconds = measure_seconds(lambda: model(images), 3)
    total_seconds = _EPOCH_COUNT * (
        step_seconds * _TRAIN_ROW_COUNT / _TRAIN_BATCH_SIZE + test_seconds * _TEST_ROW_COUNT / _TEST_BATCH_SIZE
    )
    print(json.dumps({"step": step_seconds, "test batch": test_seconds, "total": total_seconds}))


if __name__ == "__main__":
    main()
