"""The training step and the predictor on TensorFlow."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf

from backends.tf import devices, losses, ops
from backends.tf.network import Network, Tensors, from_variable, to_variable
from common.data.loaders import ImageLoaderFactory
from common.graph.execution import ForwardMode
from common.graph.graph import Graph
from common.graph.nodes import ANY_LENGTH, Lstm
from common.objectives.native import Losses, Ops
from common.objectives.term import MAIN_GRAPH, StepContext, compute_total_loss
from common.runtime.optimizer import CLIP_EPSILON, StepScalars, apply_update, compute_step_scalars
from common.runtime.protocol import Predictor, Runtime, TrainState, TrainStepSpec
from common.utils.arrays import Array, Arrays
from common.utils.errors import translate_memory_errors

_SCALARS_KEY = "optimizer/scalars"

image_loaders: Mapping[str, ImageLoaderFactory] = {}
count_gpus, probe_gpu, limit_threads = devices.count_gpus, devices.probe_gpu, devices.limit_threads
get_bf16_support = devices.get_bf16_support


def get_version() -> str:
    return f"TensorFlow {tf.__version__}"


class Learner:
    """Traces the loss, its gradients and the optimizer update once, into one graph."""

    losses: Losses[Any] = losses
    ops: Ops[Any] = ops

    def __init__(self, spec: TrainStepSpec, state: TrainState, runtime: Runtime, device: str | None = None) -> None:
        self._spec, self._step, self._device = spec, state.step, device or _get_device(runtime)
        bf16 = runtime.precision == "bf16"
        with tf.device(self._device):
            self._networks = {name: Network(graph, state.weights, bf16=bf16) for name, graph in spec.graphs.items()}
            self._slots = {key: to_variable(array) for key, array in state.slots.items()}
            self._buffers = {name: tf.Variable(array, trainable=False) for name, array in state.buffers.items()}
        self._weights = {name: v for network in self._networks.values() for name, v in network.tensors.items()}
        self._traced: Any = None
        self.predict = _wrap_network(self._networks[MAIN_GRAPH], self._device)

    def run(self, graph: str, x: tf.Tensor, mode: ForwardMode, masks: Tensors) -> Tensors:
        return self._networks[graph](x, mode, masks)

    def step(self, batch: Arrays, learning_rate: float) -> Tensors:
        inputs = self.prepare_step(batch, learning_rate)
        with tf.device(self._device), devices.EXACT_FLOAT32:
            # Every step has the same names and shapes, so one concrete function serves them all, without dispatch.
            if self._traced is None:
                self._traced = _trace(lambda *xs: self.run_step(dict(zip(inputs, xs, strict=True))), *inputs.values())
            return self._traced(*inputs.values())

    def prepare_step(self, batch: Arrays, learning_rate: float) -> dict[str, tf.Tensor]:
        """Increments the step count and returns the inputs of `run_step`: the batch and the optimizer scalars."""
        self._step += 1
        scalars = np.array(compute_step_scalars(self._spec.optimizer, learning_rate, self._step), np.float32)
        with tf.device(self._device):
            return {name: tf.constant(array) for name, array in {**batch, _SCALARS_KEY: scalars}.items()}

    def run_step(self, inputs: Tensors, all_reduce_mean: Callable[[Any], Any] | None = None) -> Any:
        """Runs one step under tracing and returns the losses. `all_reduce_mean` averages over the replicas."""
        # On a CPU, XLA speeds up an LSTM's many small operations and slows down convolutions.
        has_lstm = any(isinstance(node, Lstm) for graph in self._spec.graphs.values() for node in graph.nodes)
        compute = _trace(self._compute_gradients, inputs, jit=True) if has_lstm else self._compute_gradients
        gradients, losses = compute(inputs)
        if all_reduce_mean:
            statistics = [self._weights[name] for name in self._spec.statistics]
            gradients, means = all_reduce_mean((gradients, [variable.read_value() for variable in statistics]))
            for variable, value in zip(statistics, means, strict=True):
                variable.assign(value)
        _trace(self._update, gradients, inputs[_SCALARS_KEY], jit=True)(gradients, inputs[_SCALARS_KEY])
        return losses

    def _compute_gradients(self, inputs: Tensors) -> tuple[Any, Any]:
        batch = {name: tf.cast(x, tf.float32) if x.dtype == tf.uint8 else x for name, x in inputs.items()}
        step = StepContext(self, batch, {name: variable.read_value() for name, variable in self._buffers.items()})
        trainable = {name: self._weights[name] for group in self._spec.groups for name in group.names}
        with tf.GradientTape() as tape:
            total_loss, losses = compute_total_loss(self._spec.terms, step)
        for name, variable in self._buffers.items():
            variable.assign(step.buffers[name])
        return tape.gradient(total_loss, trainable, unconnected_gradients="zero"), losses

    def _update(self, gradients: Tensors, packed_scalars: tf.Tensor) -> None:
        config = self._spec.optimizer
        if config.clip_norm:
            scale = tf.minimum(1.0, config.clip_norm / (tf.linalg.global_norm(list(gradients.values())) + CLIP_EPSILON))
            gradients = {name: gradient * scale for name, gradient in gradients.items()}
        scalars = StepScalars(*tf.unstack(packed_scalars))
        for group in self._spec.groups:
            for name in group.names:
                weight, slots = self._weights[name], [self._slots[f"{slot}/{name}"] for slot in config.slots]
                values = apply_update(config, group, scalars, weight, gradients[name], slots)
                for variable, value in zip([weight, *slots], values, strict=True):
                    variable.assign(value)

    def get_state(self) -> TrainState:
        weights, slots = ({name: from_variable(v) for name, v in part.items()} for part in (self._weights, self._slots))
        return TrainState(self._step, weights, slots, {name: v.numpy() for name, v in self._buffers.items()})


create_learner = Learner


@translate_memory_errors()
def create_predictor(graph: Graph, weights: Arrays, runtime: Runtime) -> Predictor:
    with tf.device(device := _get_device(runtime)):
        return _wrap_network(Network(graph, weights, bf16=runtime.precision == "bf16"), device)


def _wrap_network(network: Network, device: str) -> Predictor:
    signature = tf.TensorSpec([None, *(None if size == ANY_LENGTH else size for size in network.graph.input_shape)])
    get_traced = cache(lambda: _trace(lambda x: network(x, ForwardMode.EVAL), signature))

    @translate_memory_errors()
    def predict(batch: Array) -> dict[str, Array]:
        with tf.device(device), devices.EXACT_FLOAT32:
            return {name: output.numpy() for name, output in get_traced()(tf.cast(batch, tf.float32)).items()}

    return predict


def _trace(function: Callable[..., Any], *arguments: Any, jit: bool = False) -> Any:
    """Returns a concrete function. A `tf.function` would look up its trace on every call, and warn of retracing."""
    return tf.function(function, autograph=False, jit_compile=jit).get_concrete_function(*arguments)


def _get_device(runtime: Runtime) -> str:
    if runtime.gpu is None:
        devices.initialize_cpu()
    return "/CPU:0" if runtime.gpu is None else f"/GPU:{runtime.gpu}"
