"""timm's standard fine-tuning recipe, built from timm's components, with every speed option enabled.

AdamW without weight decay on biases and normalisation scales, a cosine schedule with warm-up, label smoothing and
horizontal flips. `--crop` adds timm's random resized crop, which can lower the accuracy of a short run.
"""

import timm
import torch
from timm.data import create_transform
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler

from benchmarks.baselines.job import PRETRAINED_REPOSITORY, ThroughputMeter, parse_job, print_metrics_and_exit
from benchmarks.baselines.torch_loops import create_loader, forward, predict


def main() -> None:
    meter = ThroughputMeter(job := parse_job())
    class_counts = job.count_classes()
    model = timm.create_model(
        PRETRAINED_REPOSITORY.removeprefix("timm/"), pretrained=True, num_classes=sum(class_counts)
    )
    model = model.to(memory_format=torch.channels_last)
    crop_transform = (
        create_transform(job.image_size, is_training=True, scale=(0.5, 1), color_jitter=0) if job.crop else None
    )
    train_loader, val_loader = create_loader(job, "train", crop_transform), create_loader(job, "val")
    optimizer = create_optimizer_v2(model, "adamw", job.learning_rate, weight_decay=0.05, fused=True)
    step_count = job.epochs * len(train_loader)
    scheduler = CosineLRScheduler(
        optimizer, step_count, warmup_t=step_count // 10, warmup_lr_init=1e-6, t_in_epochs=False
    )
    criterion, step = torch.nn.CrossEntropyLoss(label_smoothing=0.1), 0
    for _ in range(job.epochs):
        model.train()
        for x, y in train_loader:
            head_logits = forward(job, model, x).split(class_counts, 1)
            optimizer.zero_grad()
            torch.stack([criterion(z, y[:, k]) for k, z in enumerate(head_logits)]).sum().backward()
            optimizer.step()
            scheduler.step_update(step := step + 1)
        val_accuracy = job.compute_accuracy("val", predict(job, model, val_loader, meter))
    print_metrics_and_exit(
        val=val_accuracy, test=job.compute_accuracy("test", predict(job, model, create_loader(job, "test"), meter))
    )


if __name__ == "__main__":
    main()
