"""PyTorch: torchvision's models and transforms, a DataLoader and a plain loop.

Tuned adds channels last, bf16 (with `--bf16`), a fused optimiser and loader workers.
"""

import os
from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
import torch
import torchvision
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from benchmarks.baselines.job import (
    MEAN,
    STD,
    Job,
    ThroughputMeter,
    load_pretrained_weights,
    parse_job,
    print_metrics_and_exit,
)
from benchmarks.baselines.torch_gamblers import build_vgg16_bn


class ImageListDataset(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    def __init__(self, job: Job, split: str, transform: Callable[[Image.Image], torch.Tensor]) -> None:
        (self.paths, self.labels), self.transform = job.read_list(split), transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.transform(Image.open(self.paths[index]).convert("RGB")), torch.tensor(self.labels[index])


def create_loader(job: Job, split: str, transform: Any = None) -> DataLoader[tuple[torch.Tensor, torch.Tensor]]:
    is_training = split == "train"
    transform_list = [
        transforms.Resize((job.image_size, job.image_size)),
        *[transforms.RandomHorizontalFlip()] * is_training,
    ]
    transform = transform or transforms.Compose(
        [*transform_list, transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    )
    worker_count = len(os.sched_getaffinity(0)) * job.tuned
    dataset = ImageListDataset(job, split, transform)
    return DataLoader(
        dataset,
        job.batch_size,
        is_training,
        num_workers=worker_count,
        persistent_workers=job.tuned,
        drop_last=is_training,
    )


def build_model(job: Job) -> torch.nn.Module:
    output_count = sum(job.count_classes())
    if job.model == "vgg16_bn":
        model = build_vgg16_bn(output_count)
    else:
        model = torchvision.models.get_model(job.model)
        if job.task == "fit":
            model.load_state_dict({name: torch.tensor(array) for name, array in load_pretrained_weights().items()})
        model.fc = torch.nn.Linear(model.fc.in_features, output_count)
    return model.to(memory_format=torch.channels_last) if job.tuned else model  # type: ignore[call-overload]


def forward(job: Job, model: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    with torch.autocast("cpu", torch.bfloat16, job.bf16):
        return model(x.contiguous(memory_format=torch.channels_last) if job.tuned else x).float()


@torch.inference_mode()
def predict(job: Job, model: torch.nn.Module, loader: DataLoader[Any], meter: ThroughputMeter) -> NDArray[np.float32]:
    model.eval()
    batch_logits = []
    for x, _ in loader:
        batch_logits.append(forward(job, model, x))
        meter.update(len(x))
    return torch.cat(batch_logits).numpy()


def fit(job: Job, meter: ThroughputMeter) -> None:
    model, class_counts, train_loader, val_loader = (
        build_model(job),
        job.count_classes(),
        create_loader(job, "train"),
        create_loader(job, "val"),
    )
    optimizer = torch.optim.Adam(model.parameters(), job.learning_rate, fused=job.tuned or None)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, job.epochs * len(train_loader))
    for _ in range(job.epochs):
        model.train()
        for x, y in train_loader:
            head_logits = forward(job, model, x).split(class_counts, 1)
            optimizer.zero_grad()
            torch.stack(
                [torch.nn.functional.cross_entropy(z, y[:, k]) for k, z in enumerate(head_logits)]
            ).sum().backward()
            optimizer.step()
            scheduler.step()
            meter.update(len(x))
        val_accuracy = job.compute_accuracy("val", predict(job, model, val_loader, meter)) if job.task == "fit" else 0
    print_metrics_and_exit(
        val=val_accuracy, test=job.compute_accuracy("test", predict(job, model, create_loader(job, "test"), meter))
    )


def main() -> None:
    meter = ThroughputMeter(job := parse_job())
    if job.task in ("fit", "train"):
        fit(job, meter)
    model, loader = build_model(job), create_loader(job, "test")
    for _ in count():
        if job.task == "predict":
            predict(job, model, loader, meter)
        for x, _ in loader if job.task == "load" else ():
            meter.update(len(x))


if __name__ == "__main__":
    main()
