"""Helpers for tests: tolerances, native gradients, seeded weights and small data files."""

import importlib
import sys
from dataclasses import replace

import cv2
import numpy as np

import backends
from common import networks
from common.config.images import ResizeConfig
from common.data.transforms import Preprocessing
from common.graph.nodes import Activation, Pool
from common.graph.weights import initialize_weights
from common.model.model import Model
from common.model.serialization import save_model
from common.objectives.term import MAIN_GRAPH
from common.runtime.optimizer import ParameterGroup
from common.runtime.protocol import Runtime, TrainStepSpec, create_initial_state

# Maximum absolute error, relative to the largest magnitude in the expected tensor.
VALUE_TOLERANCE, GRADIENT_TOLERANCE = 1e-5, 1e-4


def assert_close(actual, expected, tolerance=VALUE_TOLERANCE, name="", floor=1e-12):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.size == expected.size, f"{name}: expected shape {expected.shape}, got {actual.shape}"
    error = np.abs(actual.reshape(expected.shape) - expected).max() / max(np.abs(expected).max(), floor)
    assert error <= tolerance, f"{name}: relative error {error:.2e}"


def assert_all_close(actual, expected, tolerance=VALUE_TOLERANCE, floor=1e-12):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_close(actual[name], expected[name], tolerance, name, floor)


def import_backend_module(backend_name, module):
    backends.load(backend_name)
    return importlib.import_module(f"backends.{backend_name}.{module}")


def import_torchvision():
    """Imports torchvision without Triton, which no test needs and which crashes once TensorFlow 2.21 is loaded."""
    sys.modules.setdefault("triton", None)
    return importlib.import_module("torchvision")


def compute_value_and_gradient(backend_name, function, x, *constants, dtype="float32"):
    """Returns the value of a backend function, and the gradient of its sum with respect to `x`."""
    backends.load(backend_name)
    if backend_name == "torch":
        import torch

        tensor = torch.tensor(x).to(getattr(torch, dtype)).requires_grad_()
        value = function(tensor, *map(torch.tensor, constants))
        value.sum().backward()
        return value.detach().numpy(), tensor.grad.float().numpy()
    if backend_name == "tf":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(tensor := tf.cast(x, dtype))
            value = function(tensor, *map(tf.constant, constants))
        return value.numpy(), tf.cast(tape.gradient(value, tensor), "float32").numpy()
    import mxnet as mx

    tensor = mx.nd.array(x, dtype=dtype)
    tensor.attach_grad()
    with mx.autograd.record():
        value = function(tensor, *(mx.nd.array(array, dtype=array.dtype) for array in constants))
    value.backward()
    return value.asnumpy(), tensor.grad.astype("float32").asnumpy()


def compute_numeric_gradient(function, x, step=1e-6):
    """Returns the gradient of the sum of a float64 function, by central differences."""
    x, gradient = np.array(x, np.float64), np.zeros(np.shape(x))
    for index in np.ndindex(x.shape):
        original = x[index]
        x[index] = original + step
        upper_value = np.sum(function(x))
        x[index] = original - step
        gradient[index] = (upper_value - np.sum(function(x))) / (2 * step)
        x[index] = original
    return gradient


def create_random_weights(graph, seed=0):
    """Returns weights in which no scale, bias or statistic has its default value, so that a mix-up is detected."""
    rng, weights = np.random.default_rng(seed), initialize_weights(graph, seed)
    for name, spec in graph.weights.items():
        if not spec.std and not spec.bound:
            weights[name] += rng.uniform(-0.3, 0.3, spec.shape).astype(np.float32)
    return weights


def create_learner(backend, graph, weights, terms, optimizer, groups=None, precision="fp32"):
    graphs = {
        MAIN_GRAPH: graph,
        **{name: auxiliary for term in terms for name, auxiliary in term.get_auxiliary_graphs().items()},
    }
    weights = {name: array for part in graphs.values() for name, array in initialize_weights(part, 0, weights).items()}
    names = tuple(name for part in graphs.values() for name, spec in part.weights.items() if spec.trainable)
    groups = groups or (ParameterGroup(names, 1.0, optimizer.weight_decay),)
    spec = TrainStepSpec(graphs, tuple(terms), optimizer, groups)
    return backend.create_learner(spec, create_initial_state(spec, weights), Runtime(precision=precision))


def save_smooth_model(directory):
    """Saves a convnet without ReLU or max pooling, whose kinks amplify rounding errors in the gradients."""
    graph = networks.build_backbone("convnet", (16, 16, 3))
    smooth = {Activation: "tanh", Pool: "average"}
    nodes = tuple(replace(node, function=smooth[type(node)]) if type(node) in smooth else node for node in graph.nodes)
    weights = initialize_weights(graph, 0, {"normalize.std": np.full(3, 100, np.float32)})
    save_model(Model(replace(graph, nodes=nodes), weights, (), Preprocessing(16, 16, ResizeConfig())), directory)
    return directory


def write_images(directory, count, size=16, seed=0):
    """Writes noisy images whose brightest channel is their index modulo 3, and returns their file names."""
    rng = np.random.default_rng(seed)
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        image = rng.integers(0, 100, (size, size, 3), np.uint8)
        image[..., index % 3] += 150
        cv2.imwrite(str(directory / f"{index}.png"), image)
    return [f"{index}.png" for index in range(count)]


def write_lst(path, labels, names):
    rows = (
        f"{n}\t" + "\t".join(map(str, row)) + f"\t{name}\n"
        for n, (row, name) in enumerate(zip(labels, names, strict=True))
    )
    path.write_text("".join(rows), encoding="utf-8")
    return path
