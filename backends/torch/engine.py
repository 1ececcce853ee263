"""The training step and the predictor on PyTorch."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from backends.torch import devices, losses, ops
from backends.torch.network import Network, to_numpy
from common.data.loaders import ImageLoaderFactory
from common.graph.execution import ForwardMode
from common.graph.graph import Graph
from common.objectives.native import Losses, Ops
from common.objectives.term import MAIN_GRAPH, LossTerm, StepContext, compute_total_loss
from common.runtime.optimizer import ParameterGroup
from common.runtime.protocol import Predictor, Runtime, TrainState, TrainStepSpec
from common.utils.arrays import Array, Arrays
from common.utils.errors import translate_memory_errors

image_loaders: Mapping[str, ImageLoaderFactory] = {}
count_gpus, probe_gpu, limit_threads = devices.count_gpus, devices.probe_gpu, devices.limit_threads
get_bf16_support = devices.get_bf16_support


def get_version() -> str:
    return f"PyTorch {torch.__version__}"


class _Objective(nn.Module):
    """The total loss as one module, so that DistributedDataParallel can wrap it."""

    def __init__(self, networks: Iterable[Network], terms: Sequence[LossTerm]) -> None:
        super().__init__()
        self.networks, self._terms = nn.ModuleList(networks), terms

    def forward(self, step: StepContext[Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        return compute_total_loss(self._terms, step)


class Learner:
    """Computes the loss eagerly, and updates with the fused functional optimizers of `torch.optim`."""

    losses: Losses[Tensor] = losses
    ops: Ops[Tensor] = ops

    def __init__(self, spec: TrainStepSpec, state: TrainState, runtime: Runtime) -> None:
        self._spec, self._step, self._device = spec, state.step, get_device(runtime)
        self._networks = {name: _create_network(graph, state.weights, runtime) for name, graph in spec.graphs.items()}
        self._weights = {name: t for net in self._networks.values() for name, t in net.get_named_tensors().items()}
        trainable_names = [name for group in spec.groups for name in group.names]
        # Fused kernels pair elements by address, so slots and gradients need their weight's memory layout.
        self._slots = {
            key: torch.empty_like(self._weights[key.partition("/")[2]]).copy_(torch.tensor(array))
            for key, array in state.slots.items()
        }
        self._adam_steps = {name: torch.tensor(float(state.step), device=self._device) for name in trainable_names}
        self._buffers = {name: torch.tensor(array, device=self._device) for name, array in state.buffers.items()}
        for name, weight in self._weights.items():
            weight.requires_grad_(name in self._adam_steps)
        self._trainable = [self._weights[name] for name in trainable_names]
        self.objective: nn.Module = _Objective(self._networks.values(), spec.terms)
        self.statistics = [self._weights[name] for name in spec.statistics]
        self.predict = partial(_predict, self._networks[MAIN_GRAPH], self._device)

    def run(self, graph: str, x: Tensor, mode: ForwardMode, masks: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return self._networks[graph](x, mode, masks)

    def step(self, batch: Arrays, learning_rate: float) -> Mapping[str, Tensor]:
        tensors = {name: _to_tensor(array, self._device) for name, array in batch.items()}
        step = StepContext(self, tensors, self._buffers)
        with devices.use_exact_float32(self._device):
            total_loss, term_losses = self.objective(step)
            total_loss.backward()
        if self._spec.optimizer.clip_norm:
            torch.nn.utils.clip_grad_norm_(self._trainable, self._spec.optimizer.clip_norm)
        for group in self._spec.groups:
            self._update(group, learning_rate * group.lr_factor)
        for weight in self._trainable:
            weight.grad = None
        self._buffers = {name: tensor.detach() for name, tensor in step.buffers.items()}
        self._step += 1
        return {name: loss.detach() for name, loss in term_losses.items()}

    @torch.no_grad()
    def _update(self, group: ParameterGroup, learning_rate: float) -> None:
        # The Optimizer classes import the compiler, which takes seconds and crashes once TensorFlow is loaded.
        config = self._spec.optimizer
        weights = [self._weights[name] for name in group.names]
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        momenta, *other_slots = ([self._slots[f"{slot}/{name}"] for name in group.names] for slot in config.slots)
        kwargs = {"lr": learning_rate, "weight_decay": group.weight_decay, "maximize": False, "fused": True}
        if config.kind == "sgd":
            buffers = momenta if config.momentum else [None] * len(momenta)
            sgd(weights, gradients, buffers, momentum=config.momentum, dampening=0, nesterov=config.nesterov, **kwargs)  # type: ignore[arg-type]
            return
        steps, update = [self._adam_steps[name] for name in group.names], adamw if config.kind == "adamw" else adam
        kwargs |= {"beta1": config.momentum, "beta2": config.beta2, "eps": config.epsilon, "amsgrad": False}
        update(weights, gradients, momenta, other_slots[0], [], steps, **kwargs)  # type: ignore[arg-type]

    def get_state(self) -> TrainState:
        parts = (self._weights, self._slots, self._buffers)
        return TrainState(self._step, *({name: to_numpy(t) for name, t in part.items()} for part in parts))


create_learner = Learner


@translate_memory_errors()
def create_predictor(graph: Graph, weights: Arrays, runtime: Runtime) -> Predictor:
    network = _create_network(graph, weights, runtime)
    network.cast_kernels()
    return partial(_predict, network, get_device(runtime))


@translate_memory_errors()
def _predict(network: Network, device: torch.device, batch: Array) -> dict[str, Array]:
    with torch.inference_mode(), devices.use_exact_float32(device):
        outputs = network(_to_tensor(batch, device), ForwardMode.EVAL)
    return {name: to_numpy(output) for name, output in outputs.items()}


def get_device(runtime: Runtime) -> torch.device:
    return torch.device("cpu" if runtime.gpu is None else f"cuda:{runtime.gpu}")


def _create_network(graph: Graph, weights: Arrays, runtime: Runtime) -> Network:
    return Network(graph, weights, bf16=runtime.precision == "bf16").to(get_device(runtime))


def _to_tensor(array: Array, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array if array.flags.writeable and array.flags.c_contiguous else array.copy())
    if device.type == "cuda":
        tensor = tensor.pin_memory().to(device, non_blocking=True)
    return tensor.float() if tensor.dtype == torch.uint8 else tensor
