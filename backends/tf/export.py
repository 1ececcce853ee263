"""Exports a model as a SavedModel, which can be called directly or through its `serving_default` signature."""

from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

from backends.tf.network import Classifier
from common.interop.export import Export


def get_output_paths(output_path: Path) -> list[Path]:
    return [output_path]


def write(export: Export, paths: Sequence[Path]) -> None:
    # The loading process may run without oneDNN, where TensorFlow's fused convolution rejects groups > 1.
    classifier, module = Classifier(export.graph, export.weights, export.outputs, portable=True), tf.Module()
    module.weights = list(classifier.network.tensors.values())
    signature = [tf.TensorSpec(export.input_shape, export.dtype, "input")]
    module.__call__ = tf.function(lambda x: classifier(x), signature, autograph=False)
    try:
        tf.saved_model.save(module, str(paths[0]), signatures=module.__call__)
    except tf.errors.OpError as error:
        raise OSError(error.message) from error
