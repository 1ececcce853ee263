"""TensorFlow: Keras layers, `tf.data` and `fit`. Tuned adds bf16 with `--bf16`; XLA is slower on a CPU."""

from itertools import count

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from numpy.typing import NDArray

from benchmarks.baselines.job import (
    MEAN,
    RESNET_SPECS,
    STD,
    VGG_BLOCKS,
    Job,
    ThroughputMeter,
    load_pretrained_weights,
    parse_job,
    print_metrics_and_exit,
)


class MeterCallback(keras.callbacks.Callback):
    def __init__(self, job: Job, meter: ThroughputMeter) -> None:
        super().__init__()
        self.on_train_batch_end = self.on_predict_batch_end = lambda batch, logs: meter.update(job.batch_size)


def create_dataset(job: Job, split: str) -> tf.data.Dataset:
    def load_image(path: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tuple[tf.Tensor, ...]]:
        image = tf.io.decode_image(tf.io.read_file(path), channels=3, expand_animations=False)
        image = tf.image.resize(image, (job.image_size, job.image_size))
        image = tf.image.random_flip_left_right(image) if split == "train" else image
        return (image / 255 - MEAN) / STD, tuple(tf.unstack(labels))

    dataset = tf.data.Dataset.from_tensor_slices(job.read_list(split))
    dataset = dataset.shuffle(len(dataset)) if split == "train" else dataset
    return dataset.map(load_image, tf.data.AUTOTUNE).batch(job.batch_size, split == "train").prefetch(tf.data.AUTOTUNE)


def apply_resnet(job: Job, image: tf.Tensor) -> tf.Tensor:
    """Returns the pooled features of `image`. Built by hand because Keras has no ResNet-18 or ResNeXt."""
    weights, (depths, groups) = load_pretrained_weights() if job.task == "fit" else {}, RESNET_SPECS[job.model]

    def conv_bn(x: tf.Tensor, name: str, channels: int, kernel: int, stride: int = 1, groups: int = 1) -> tf.Tensor:
        x = layers.ZeroPadding2D(kernel // 2)(x) if stride > 1 < kernel else x
        conv = layers.Conv2D(channels, kernel, stride, "valid" if stride > 1 else "same", groups=groups, use_bias=False)
        norm = layers.BatchNormalization(momentum=0.9, epsilon=1e-5)
        # Bypass XLA, which Keras uses for grouped convolutions: its gradients take minutes, an unfairly slow baseline.
        if groups > 1:
            conv.convolution_op = lambda x, kernel: tf.nn.conv2d(x, kernel, stride, conv.padding.upper())
        x = norm(conv(x))
        if weights:
            norm_name = name.replace("conv", "bn").replace("sample.0", "sample.1")
            conv.set_weights([weights[f"{name}.weight"].transpose(2, 3, 1, 0)])
            keys = ("weight", "bias", "running_mean", "running_var")
            norm.set_weights([weights[f"{norm_name}.{key}"] for key in keys])
        return x

    x = layers.MaxPool2D(3, 2)(layers.ZeroPadding2D(1)(layers.ReLU()(conv_bn(image, "conv1", 64, 7, 2))))
    for stage, depth in enumerate(depths):
        for block in range(depth):
            name, width, stride = f"layer{stage + 1}.{block}", 64 << stage, 2 if stage and not block else 1
            inner_channels = width * (2 if groups > 1 else 1)
            conv_specs = (
                [(inner_channels, 1), (inner_channels, 3, stride, groups), (4 * width, 1)]
                if groups
                else [(width, 3, stride)]
            )
            y = x
            for index, conv_spec in enumerate(conv_specs if groups else [*conv_specs, (width, 3)], 1):
                y = conv_bn(layers.ReLU()(y) if index > 1 else y, f"{name}.conv{index}", *conv_spec)
            shortcut = x if x.shape == y.shape else conv_bn(x, f"{name}.downsample.0", y.shape[3], 1, stride)
            x = layers.ReLU()(y + shortcut)
    return layers.GlobalAveragePooling2D()(x)


def apply_vgg16_bn(x: tf.Tensor) -> tf.Tensor:
    for channels, depth, dropout_rate in VGG_BLOCKS:
        for index in range(1, depth + 1):
            x = layers.BatchNormalization()(layers.Conv2D(channels, 3, padding="same", activation="relu")(x))
            x = layers.SpatialDropout2D(dropout_rate)(x) if index < depth else layers.MaxPool2D()(x)
    x = layers.Dense(512, activation="relu")(layers.Flatten()(layers.SpatialDropout2D(0.5)(x)))
    return layers.Dropout(0.5)(layers.BatchNormalization()(x))


def build_model(job: Job) -> keras.Model:
    keras.mixed_precision.set_global_policy("mixed_bfloat16" if job.bf16 else "float32")
    image = keras.Input((job.image_size, job.image_size, 3))
    features = apply_vgg16_bn(image) if job.model == "vgg16_bn" else apply_resnet(job, image)
    return keras.Model(image, tuple(layers.Dense(count, dtype="float32")(features) for count in job.count_classes()))


def predict(job: Job, model: keras.Model, split: str, meter: ThroughputMeter) -> NDArray[np.float32]:
    return np.hstack(
        tf.nest.flatten(model.predict(create_dataset(job, split), verbose=0, callbacks=[MeterCallback(job, meter)]))
    )


def fit(job: Job, meter: ThroughputMeter) -> None:
    model, train_dataset = build_model(job), create_dataset(job, "train")
    lr_schedule = keras.optimizers.schedules.CosineDecay(job.learning_rate, job.epochs * len(train_dataset))
    losses = [keras.losses.SparseCategoricalCrossentropy(True) for _ in model.outputs]
    model.compile(keras.optimizers.Adam(lr_schedule), losses)
    val_dataset = create_dataset(job, "val") if job.task == "fit" else None
    model.fit(
        train_dataset, epochs=job.epochs, validation_data=val_dataset, verbose=0, callbacks=[MeterCallback(job, meter)]
    )
    print_metrics_and_exit(test=job.compute_accuracy("test", predict(job, model, "test", meter)))


def main() -> None:
    meter = ThroughputMeter(job := parse_job())
    if job.task in ("fit", "train"):
        fit(job, meter)
    model, dataset = build_model(job), create_dataset(job, "test")
    for _ in count():
        if job.task == "predict":
            predict(job, model, "test", meter)
        for x, _ in dataset if job.task == "load" else ():
            meter.update(len(x))


if __name__ == "__main__":
    main()
