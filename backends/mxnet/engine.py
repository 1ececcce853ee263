"""The training step and the predictor on MXNet."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import autograd, nd, sym

from backends.mxnet import devices, losses, ops
from backends.mxnet.feed import create_image_iter_loader
from backends.mxnet.network import ForwardPass, Tensors, call_block, create_block, create_parameters, to_ndarray
from backends.mxnet.symbols import LoweredGraph
from common.data.loaders import ImageLoaderFactory
from common.graph.execution import ForwardMode
from common.graph.graph import Graph
from common.objectives.native import Losses, Ops
from common.objectives.term import MAIN_GRAPH, StepContext, compute_total_loss
from common.runtime.optimizer import CLIP_EPSILON, ParameterGroup, StepScalars, apply_update, compute_step_scalars
from common.runtime.protocol import Predictor, Runtime, TrainState, TrainStepSpec
from common.utils.arrays import Array, Arrays
from common.utils.errors import translate_memory_errors

image_loaders: Mapping[str, ImageLoaderFactory] = {"imageiter": create_image_iter_loader}
count_gpus, probe_gpu, limit_threads = devices.count_gpus, devices.probe_gpu, devices.limit_threads
get_bf16_support = devices.get_bf16_support


def get_version() -> str:
    return f"MXNet {mx.__version__}"


@dataclass(frozen=True)
class _Scalar:
    """Adds `float()` support to a one-element NDArray."""

    value: nd.NDArray

    def __float__(self) -> float:
        return float(self.value.asscalar())


class Learner:
    """Runs each forward pass as a hybridized block, and the losses imperatively."""

    losses: Losses[Any] = losses
    ops: Ops[Any] = ops

    def __init__(self, spec: TrainStepSpec, state: TrainState, runtime: Runtime, replica_index: int = 0) -> None:
        self._spec, self._step, self._context = spec, state.step, _get_context(runtime, replica_index)
        self._params = {name: create_parameters(g, state.weights, self._context) for name, g in spec.graphs.items()}
        self._weights = {name: weight for params in self._params.values() for name, weight in params.items()}
        self._slots = {key: to_ndarray(array, self._context) for key, array in state.slots.items()}
        self._buffers = {name: to_ndarray(array, self._context) for name, array in state.buffers.items()}
        self._passes: list[ForwardPass] = []
        self._pass_count = 0
        self._last_loss = nd.zeros(1)
        self._eval_pass = ForwardPass(spec.graphs[MAIN_GRAPH], self._params[MAIN_GRAPH], ForwardMode.EVAL, ())

    def run(self, graph: str, x: nd.NDArray, mode: ForwardMode, masks: Tensors) -> Tensors:
        # Every step runs the same forward passes in the same order.
        if self._pass_count == len(self._passes):
            self._passes.append(ForwardPass(self._spec.graphs[graph], self._params[graph], mode, list(masks)))
        self._pass_count += 1
        return self._passes[self._pass_count - 1](x, masks)

    def step(self, batch: Arrays, learning_rate: float) -> Mapping[str, _Scalar]:
        losses = self.backward(batch)
        self.update(learning_rate)
        return losses

    def backward(self, batch: Arrays) -> Mapping[str, _Scalar]:
        tensors = {name: _to_float(array, self._context) for name, array in batch.items()}
        step = StepContext(self, tensors, self._buffers)
        # Calls are asynchronous. Waiting for the previous step bounds the queue, and so the delay after Ctrl-C.
        self._last_loss.wait_to_read()
        self._pass_count = 0
        with devices.use_exact_float32(self._context):
            with autograd.record():
                self._last_loss, losses = compute_total_loss(self._spec.terms, step)
            self._last_loss.backward()
        self._buffers = {name: tensor.detach().copy() for name, tensor in step.buffers.items()}
        return {name: _Scalar(loss) for name, loss in losses.items()}

    def get_synchronized_arrays(self) -> dict[str, nd.NDArray]:
        """Returns the gradients and running statistics, which replicas average between `backward` and `update`."""
        gradients = {name: self._weights[name].grad() for group in self._spec.groups for name in group.names}
        return gradients | {name: self._weights[name].data() for name in self._spec.statistics}

    def update(self, learning_rate: float) -> None:
        self._step += 1
        self._clip_gradients()
        scalars = compute_step_scalars(self._spec.optimizer, learning_rate, self._step)
        for group in self._spec.groups:
            for name in group.names:
                self._update_weight(name, group, scalars)

    def _clip_gradients(self) -> None:
        if max_norm := self._spec.optimizer.clip_norm:
            gradients = [self._weights[name].grad() for group in self._spec.groups for name in group.names]
            norm = float(nd.multi_sum_sq(*gradients, num_arrays=len(gradients)).asnumpy().sum()) ** 0.5 + CLIP_EPSILON
            # Waiting for the norm costs less than an operator per weight, and most steps are below `max_norm`.
            for gradient in gradients if norm > max_norm else ():
                gradient *= max_norm / norm

    def _update_weight(self, name: str, group: ParameterGroup, scalars: StepScalars) -> None:
        config = self._spec.optimizer
        weight, gradient = self._weights[name].data(), self._weights[name].grad()
        slots = [self._slots[f"{slot}/{name}"] for slot in config.slots]
        if config.kind == "sgd":
            values = apply_update(config, group, scalars, weight, gradient, slots)
            for array, value in zip([weight, *slots], values, strict=True):
                value.copyto(array)
            return
        # MXNet fuses no arithmetic on a CPU, so the dozen passes of `apply_update` would cost as much as the step.
        decay, step_size = group.weight_decay, scalars.adam_step_size * group.lr_factor
        if decay and config.kind == "adamw":
            weight *= 1 - scalars.learning_rate * group.lr_factor * decay
            decay = 0
        kwargs = {"beta1": config.momentum, "beta2": config.beta2, "epsilon": scalars.adam_epsilon}
        nd.adam_update(weight, gradient, *slots, lr=step_size, wd=decay, **kwargs, out=weight)

    def predict(self, batch: Array) -> dict[str, Array]:
        with devices.use_exact_float32(self._context):
            return {name: y.asnumpy() for name, y in self._eval_pass(_to_float(batch, self._context), {}).items()}

    def get_state(self) -> TrainState:
        parts = ({name: weight.data() for name, weight in self._weights.items()}, self._slots, self._buffers)
        return TrainState(self._step, *({name: array.asnumpy() for name, array in part.items()} for part in parts))


create_learner = Learner


@translate_memory_errors()
def create_predictor(graph: Graph, weights: Arrays, runtime: Runtime) -> Predictor:
    context, lowered = _get_context(runtime), LoweredGraph(graph, ForwardMode.EVAL)
    outputs = sym.Group(list(lowered.outputs.values()))
    if runtime.gpu is None and mx.runtime.Features().is_enabled("MKLDNN"):
        outputs = outputs.get_backend_symbol("MKLDNN")  # fuses convolution, sum and ReLU, and packs kernels once
    network = create_block(outputs, lowered.inputs, create_parameters(graph, weights, context, trainable=False))

    @translate_memory_errors()
    def predict(batch: Array) -> dict[str, Array]:
        with devices.use_exact_float32(context):
            values = call_block(network, _to_float(batch, context))
        return {name: value.asnumpy() for name, value in zip(graph.outputs, values, strict=True)}

    return predict


def _get_context(runtime: Runtime, replica_index: int = 0) -> mx.Context:
    return mx.cpu(replica_index) if runtime.gpu is None else mx.gpu(runtime.gpu)


def _to_float(array: Array, context: mx.Context) -> nd.NDArray:
    # Images stay uint8 until they are on the device. For other dtypes, NumPy converts faster than an MXNet call.
    if array.dtype == np.uint8:
        return to_ndarray(array, context).astype("float32")
    return to_ndarray(array.astype(np.float32, copy=False), context)
