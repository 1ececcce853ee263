"""Five steps with a changing learning rate: every backend matches a plain PyTorch loop with `torch.optim`."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest

import backends
from common.config.optimizer import OptimizerConfig
from common.graph import nodes
from common.graph.builder import GraphBuilder
from common.graph.execution import ForwardMode
from common.model.heads import Head
from common.objectives.supervised import SupervisedLoss
from common.objectives.term import SOURCE, TARGET, BatchContext, LossTerm
from common.runtime.optimizer import ParameterGroup
from tests.support import (
    GRADIENT_TOLERANCE,
    assert_all_close,
    assert_close,
    create_learner,
    create_random_weights,
    import_torchvision,
)

PAIRS = [pytest.param(*pair, marks=pytest.mark.needs(*pair)) for pair in itertools.combinations(backends.NAMES, 2)]
LEARNING_RATES = (0.05, 0.1, 0.1, 0.01, 0.02)
OPTIMIZERS = {
    "sgd": OptimizerConfig(kind="sgd", weight_decay=0.01),
    "sgd without momentum": OptimizerConfig(kind="sgd", momentum=0, weight_decay=0),
    "nesterov clipped": OptimizerConfig(kind="sgd", nesterov=True, weight_decay=0.01, clip_norm=0.5),
    "adam": OptimizerConfig(kind="adam", weight_decay=0.01, epsilon=1e-4),
    "adamw": OptimizerConfig(kind="adamw", weight_decay=0.1, beta2=0.9, epsilon=1e-4),
}
HEADS = (
    Head("kind", "softmax", tuple("abcd"), "kind", "kind"),
    Head("bet", "softmax", tuple("abc"), "bet", "bet", weight=0.5, reward=2.0),
    Head("red", "sigmoid", ("0", "1"), "red", "tags"),
    Head("big", "sigmoid", ("0", "1"), "big", "tags", offset=1, weight=2.0),
)


@dataclass(frozen=True)
class TargetBnmLoss(LossTerm):
    def get_required_nodes(self):
        return ["kind"]

    def compute_losses(self, step):
        return {"bnm": step.losses.bnm_loss(step.forward(TARGET)["kind"])}


TERMS = (SupervisedLoss(HEADS, warmup_steps=2), TargetBnmLoss())


def create_network():
    builder = GraphBuilder((12, 12, 3))
    builder.add(nodes.Normalize, "normalize")
    builder.add_conv("conv1", channels=8, kernel=5, stride=2)
    builder.add_batch_norm_relu("bn1")
    builder.add(nodes.Pool, "pool", window=(3, 3), stride=(2, 2), padding=(1, 1))
    builder.add_conv("conv2", channels=8, kernel=3, groups=2)
    builder.add_batch_norm_relu("bn2")
    features = builder.add(nodes.GlobalPool, "features")
    graph = builder.build(
        *(builder.add(nodes.Dense, name, features, units=n) for name, n in [("kind", 4), ("bet", 4), ("tags", 2)])
    )
    constants = {"normalize.mean": np.full(3, 120, np.float32), "normalize.std": np.full(3, 60, np.float32)}
    return graph, create_random_weights(graph) | constants


def generate_batches():
    rng = np.random.default_rng(3)
    for step in range(len(LEARNING_RATES)):
        inputs = {name: rng.integers(0, 256, (8, 12, 12, 3), np.uint8) for name in (SOURCE, TARGET)}
        labels = {head.name: rng.integers(-1, len(head.classes), 8) for head in HEADS}
        if step == 1:
            labels["kind"][:] = labels["red"][:] = -1
        yield BatchContext(step, len(LEARNING_RATES), rng, inputs, {SOURCE: labels})


def create_groups(graph, optimizer):
    trainable = [name for name, spec in graph.weights.items() if spec.trainable]
    body = tuple(name for name in trainable if name.startswith(("conv", "bn")))
    head = tuple(name for name in trainable if name not in body)
    return ParameterGroup(body, 0.5, optimizer.weight_decay), ParameterGroup(head, 1.0, 0.0)


def train(backend, optimizer, precision="fp32"):
    graph, weights = create_network()
    learner = create_learner(backend, graph, weights, TERMS, optimizer, create_groups(graph, optimizer), precision)
    losses = []
    for context, learning_rate in zip(generate_batches(), LEARNING_RATES, strict=True):
        losses.append(
            sum(map(float, learner.step({**context.inputs, **TERMS[0].prepare_batch(context)}, learning_rate).values()))
        )
    return learner, losses


def train_torch_reference(optimizer):
    """Returns the weights, slots and losses of a float64 loop that uses only PyTorch."""
    import_torchvision()
    import torch
    import torch.nn.functional as F

    graph, initial_weights = create_network()
    w = {
        name: torch.tensor(initial_weights[name]).double().requires_grad_(spec.trainable)
        for name, spec in graph.weights.items()
    }

    def batch_norm(x, node):
        return F.batch_norm(x, *(w[f"{node}.{k}"] for k in ("running_mean", "running_var", "weight", "bias")), True)

    def forward(x):
        x = ((torch.tensor(x).double() - 120) / 60).permute(0, 3, 1, 2)
        x = F.max_pool2d(batch_norm(F.conv2d(x, w["conv1.weight"], None, 2, 2), "bn1").relu(), 3, 2, 1)
        x = batch_norm(F.conv2d(x, w["conv2.weight"], None, 1, 1, groups=2), "bn2").relu().mean((2, 3))
        return [F.linear(x, w[f"{name}.weight"], w[f"{name}.bias"]) for name in ("kind", "bet", "tags")]

    def masked_mean(loss, logits, labels):
        return loss(logits[labels >= 0], labels[labels >= 0]) if (labels >= 0).any() else 0 * logits.sum()

    def gambler_loss(z, y):
        return -(z.softmax(1)[range(len(y)), y] + z.softmax(1)[:, -1] / 2).log().mean()

    param_groups = [
        {"params": [w[n] for n in g.names], "weight_decay": g.weight_decay} for g in create_groups(graph, optimizer)
    ]
    if optimizer.kind == "sgd":
        torch_optimizer = torch.optim.SGD(param_groups, momentum=optimizer.momentum, nesterov=optimizer.nesterov)
    else:
        kind = torch.optim.AdamW if optimizer.kind == "adamw" else torch.optim.Adam
        torch_optimizer = kind(param_groups, betas=(optimizer.momentum, optimizer.beta2), eps=optimizer.epsilon)
    losses = []
    for context, learning_rate in zip(generate_batches(), LEARNING_RATES, strict=True):
        y = {name: torch.tensor(labels) for name, labels in context.labels[SOURCE].items()}
        kind, bet, tags = forward(context.inputs[SOURCE])
        binary_loss = lambda z, y: F.binary_cross_entropy_with_logits(z, y.double())  # noqa: E731
        loss = (
            masked_mean(F.cross_entropy, kind, y["kind"])
            + masked_mean(binary_loss, tags[:, 0], y["red"])
            + 2 * masked_mean(binary_loss, tags[:, 1], y["big"])
        )
        loss += 0.5 * (
            masked_mean(gambler_loss, bet, y["bet"])
            if context.step >= 2
            else masked_mean(F.cross_entropy, bet[:, :3], y["bet"])
        )
        loss -= torch.linalg.matrix_norm(forward(context.inputs[TARGET])[0].softmax(1), "nuc") / 4
        torch_optimizer.zero_grad()
        loss.backward()
        if optimizer.clip_norm:
            torch.nn.utils.clip_grad_norm_(w.values(), optimizer.clip_norm)
        torch_optimizer.param_groups[0]["lr"], torch_optimizer.param_groups[1]["lr"] = learning_rate / 2, learning_rate
        torch_optimizer.step()
        losses.append(loss.item())
    names = {"momentum_buffer": "velocity", "exp_avg": "mean", "exp_avg_sq": "square"}
    slots = {
        f"{names[k]}/{n}": v.numpy()
        for n, t in w.items()
        for k, v in torch_optimizer.state.get(t, {}).items()
        if k in names
    }
    return {name: tensor.detach().numpy() for name, tensor in w.items()}, slots, losses


@pytest.mark.needs("torch")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_learner_five_steps_matches_torch_optim(backend, name):
    learner, losses = train(backend, OPTIMIZERS[name])
    weights, slots, expected_losses = train_torch_reference(OPTIMIZERS[name])
    state = learner.get_state()
    assert state.step == 5
    assert_close(losses, expected_losses)
    assert_all_close(state.weights, weights)  # includes the running statistics
    assert_all_close({key: state.slots[key] for key in slots}, slots, GRADIENT_TOLERANCE)


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_learner_adamw_backends_agree(first, second):
    optimizer = OPTIMIZERS["adamw"]
    # Gradients here are of order 1 at most, so two float32 results differ by about eps = 2**-23. Adam's update,
    # lr * m / (sqrt(v) + epsilon), amplifies that by up to lr / epsilon where a gradient is near 0, and the steps'
    # errors add. Weights are of order 1, so this first-order bound (3.3e-4) is also relative. The logits inherit it.
    tolerance = sum(LEARNING_RATES) * np.finfo(np.float32).eps / optimizer.epsilon
    (learner, _), (other, _) = (train(backends.load(name), optimizer) for name in (first, second))
    assert_all_close(learner.get_state().weights, other.get_state().weights, tolerance)
    assert_all_close(learner.get_state().slots, other.get_state().slots, GRADIENT_TOLERANCE)
    x = next(generate_batches()).inputs[SOURCE]
    assert_all_close(learner.predict(x), other.predict(x), tolerance)


def test_learner_bf16_approximates_fp32_or_raises(backend):
    from common.runtime.devices import resolve_runtime
    from common.utils.errors import TercetError

    if backend.get_bf16_support(None) == "none":
        with pytest.raises(TercetError, match="cannot compute in bf16"):
            resolve_runtime(backend, "cpu", "bf16")
        return
    (_, bf16_losses), (_, fp32_losses) = (
        train(backend, OPTIMIZERS["sgd"], precision) for precision in ("bf16", "fp32")
    )
    assert bf16_losses != fp32_losses
    assert_close(bf16_losses, fp32_losses, 0.03)


@dataclass(frozen=True)
class InputGradientLoss(LossTerm):
    """Trains on an input perturbed along the loss's gradient, and stores the last logits in a buffer."""

    def get_required_nodes(self):
        return ["kind"]

    def create_buffers(self):
        return {"last": np.zeros((8, 4), np.float32)}

    def compute_losses(self, step):
        def compute_loss(x):
            return step.losses.fast_bnm_loss(step.run("main", x, ForwardMode.PROBE)["kind"])

        logits = step.forward(SOURCE)["kind"]
        perturbed = step.batch[SOURCE] + step.ops.input_gradient(compute_loss, step.batch[SOURCE]) * 1e5
        drift, step.buffers["last"] = logits - step.buffers["last"], step.ops.stop_gradient(logits)
        eval_logits = step.run("main", step.batch[TARGET], ForwardMode.EVAL)["kind"]
        return {"moved": compute_loss(perturbed), "drift": step.ops.reduce_sum(drift * drift + eval_logits) * 0.01}


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_learner_input_gradients_and_buffers_backends_agree(first, second):
    states = []
    for engine in map(backends.load, (first, second)):
        learner = create_learner(engine, *create_network(), [InputGradientLoss()], OPTIMIZERS["sgd"])
        for context in generate_batches():
            learner.step(context.inputs, 0.02)
        states.append(learner.get_state())
    assert_all_close(states[0].weights, states[1].weights, GRADIENT_TOLERANCE)
    assert_all_close(states[0].buffers, states[1].buffers, GRADIENT_TOLERANCE)
    assert np.abs(states[0].buffers["last"]).max() > 0
