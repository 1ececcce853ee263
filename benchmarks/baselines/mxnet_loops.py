"""MXNet: Gluon's layers, DataLoader and Trainer, and `ImageIter` for loading alone.

Tuned is hybridized with static shapes and has loader threads. The caller also sets OMP_NUM_THREADS to all cores.
"""

from itertools import count

import numpy as np
from numpy.typing import NDArray

vars(np)["bool"] = np.bool_  # MXNet cannot load without it

import mxnet as mx  # noqa: E402
from mxnet import autograd, gluon  # noqa: E402
from mxnet.gluon import nn  # noqa: E402
from mxnet.gluon.data.vision import transforms  # noqa: E402
from mxnet.gluon.model_zoo import vision  # noqa: E402

from benchmarks.baselines import job as shared  # noqa: E402
from benchmarks.baselines.job import MEAN, STD, Job, ThroughputMeter  # noqa: E402

_GLUON_TO_TIMM_NAMES = {
    "gamma": "weight",
    "beta": "bias",
    "body.0": "conv1",
    "body.1": "bn1",
    "body.3": "conv2",
    "body.4": "bn2",
}


def create_loader(job: Job, split: str) -> gluon.data.DataLoader:
    is_training = split == "train"
    transform_list = [transforms.Resize(job.image_size), *[transforms.RandomFlipLeftRight()] * is_training]
    transform = transforms.Compose([*transform_list, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    dataset = gluon.data.ArrayDataset(*job.read_list(split)).transform_first(
        lambda path: transform(mx.image.imread(path))
    )
    last_batch = "discard" if is_training else "keep"
    return gluon.data.DataLoader(
        dataset, job.batch_size, is_training, last_batch=last_batch, num_workers=job.tuned, thread_pool=True
    )


def create_bottleneck_class(groups: int) -> type:
    """Replaces the model zoo's block, which has no groups and strides its first convolution (fewer FLOPs)."""

    class Block(vision.BottleneckV1):
        def __init__(self, channels: int, stride: int, *args: object, **kwargs: object) -> None:
            super().__init__(channels, stride, *args, **kwargs)
            inner_channels, self.body = channels // (2 if groups > 1 else 4), nn.HybridSequential()
            for width, kernel_size, conv_stride, conv_groups in (
                (inner_channels, 1, 1, 1),
                (inner_channels, 3, stride, groups),
                (channels, 1, 1, 1),
            ):
                self.body.add(
                    nn.Conv2D(width, kernel_size, conv_stride, kernel_size // 2, groups=conv_groups, use_bias=False),
                    nn.BatchNorm(),
                )
                self.body.add(*[nn.Activation("relu")] * (width == inner_channels))

    return Block


def build_vgg16_bn(output_count: int) -> gluon.HybridBlock:
    model = nn.HybridSequential()
    for channels, depth, dropout_rate in shared.VGG_BLOCKS:
        for index in range(1, depth + 1):
            model.add(nn.Conv2D(channels, 3, padding=1, activation="relu"), nn.BatchNorm())
            model.add(nn.Dropout(dropout_rate, axes=(2, 3)) if index < depth else nn.MaxPool2D())
    model.add(nn.Dropout(0.5), nn.Dense(512, "relu"), nn.BatchNorm(), nn.Dropout(0.5), nn.Dense(output_count))
    return model


def build_model(job: Job) -> gluon.HybridBlock:
    output_count = sum(job.count_classes())
    if job.model == "vgg16_bn":
        model = build_vgg16_bn(output_count)
    elif job.model == "resnet18":
        model = vision.resnet18_v1(classes=output_count)
    else:
        depths, groups = shared.RESNET_SPECS[job.model]
        model = vision.ResNetV1(create_bottleneck_class(groups), depths, [64, 256, 512, 1024, 2048], output_count)
    model.initialize(mx.init.Xavier())
    model(mx.nd.zeros((1, 3, job.image_size, job.image_size)))
    weights = shared.load_pretrained_weights() if job.task == "fit" else {}
    for name, parameter in model.features._collect_params_with_prefix().items() if weights else ():
        position, suffix = name.split(".", 1)
        for gluon_name, timm_name in _GLUON_TO_TIMM_NAMES.items():
            suffix = suffix.replace(gluon_name, timm_name)
        timm_prefix = {"0": "conv1", "1": "bn1"}.get(position, f"layer{int(position) - 3}")
        parameter.set_data(mx.nd.array(weights[f"{timm_prefix}.{suffix}"]))
    model.hybridize(job.tuned, static_alloc=True, static_shape=True)
    return model


def predict(model: gluon.HybridBlock, loader: gluon.data.DataLoader, meter: ThroughputMeter) -> NDArray[np.float32]:
    batch_logits = []
    for x, _ in loader:
        batch_logits.append(model(x.as_in_context(mx.cpu())).asnumpy())
        meter.update(len(x))
    return np.concatenate(batch_logits)


def fit(job: Job, meter: ThroughputMeter) -> None:
    class_counts, model, loader = job.count_classes(), build_model(job), create_loader(job, "train")
    criterion, end_indices = gluon.loss.SoftmaxCrossEntropyLoss(), np.cumsum(class_counts).tolist()
    scheduler = mx.lr_scheduler.CosineScheduler(job.epochs * len(loader), job.learning_rate)
    trainer = gluon.Trainer(
        model.collect_params(), "adam", {"learning_rate": job.learning_rate, "lr_scheduler": scheduler}
    )
    for _ in range(job.epochs):
        for x, y in loader:
            with autograd.record():
                logits, y = model(x.as_in_context(mx.cpu())), y.as_in_context(mx.cpu())
                head_logits = [
                    logits.slice_axis(1, end - count, end) for count, end in zip(class_counts, end_indices, strict=True)
                ]
                loss = mx.nd.add_n(*(criterion(z, y[:, k].astype("float32")) for k, z in enumerate(head_logits)))
            loss.backward()
            trainer.step(len(x))
            loss.wait_to_read()
            meter.update(len(x))
        if job.task == "fit":
            predict(model, create_loader(job, "val"), meter)
    shared.print_metrics_and_exit(test=job.compute_accuracy("test", predict(model, create_loader(job, "test"), meter)))


def create_image_iter(job: Job) -> mx.image.ImageIter:
    rows, shape = [[0, path] for path in job.read_list("test")[0]], (3, job.image_size, job.image_size)
    augmenters = [mx.image.ForceResizeAug(shape[1:]), mx.image.CastAug()]
    augmenters.append(mx.image.ColorNormalizeAug(255 * np.array(MEAN), 255 * np.array(STD)))
    return mx.image.ImageIter(job.batch_size, shape, imglist=rows, path_root="/", aug_list=augmenters)


def main() -> None:
    meter = ThroughputMeter(job := shared.parse_job())
    if job.task in ("fit", "train"):
        fit(job, meter)
    model = build_model(job)
    for _ in count():
        if job.task == "predict":
            predict(model, create_loader(job, "test"), meter)
        for batch in create_image_iter(job) if job.task == "load" else ():
            meter.update(len(batch.data[0].asnumpy()))


if __name__ == "__main__":
    main()
