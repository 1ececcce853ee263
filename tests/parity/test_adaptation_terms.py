"""Each adaptation term, on every backend, against its formula written out in float64 PyTorch."""

import math

import numpy as np
import pytest

import backends
from common.config.optimizer import OptimizerConfig
from common.graph import nodes
from common.graph.builder import GraphBuilder
from common.graph.execution import ForwardMode
from common.model.heads import Head
from common.objectives.adversarial import AdversarialLoss
from common.objectives.prediction_losses import BalanceLoss, ClassConfusionLoss, EntropyLoss, NormLoss
from common.objectives.term import SOURCE, TARGET, BatchContext
from common.objectives.vat import VirtualAdversarialLoss
from tests.support import GRADIENT_TOLERANCE, assert_all_close, assert_close, create_learner, create_random_weights

BATCH_SIZE, STEPS, LEARNING_RATE = 6, 4, 0.1
SGD = OptimizerConfig(kind="sgd", momentum=0, weight_decay=0)
# The head abstains, so a term that saw its last logit would not match.
HEADS = (Head("kind", "softmax", tuple("abc"), "kind", "kind", weight=0.5, reward=2.0),)
ADVERSARY = {"heads": HEADS, "feature_node": "features", "feature_dim": 5, "weight": 0.7}


def create_network():
    builder = GraphBuilder((4,))
    builder.add(nodes.Dense, "hidden", units=5)
    builder.add(nodes.Activation, "features", function="tanh")
    builder.add(nodes.Dense, "kind", units=4)
    graph = builder.build("kind", "features")
    return graph, create_random_weights(graph)


def generate_batches(terms, shape=(4,)):
    rng = np.random.default_rng(0)
    for step in range(STEPS):
        inputs = {name: rng.standard_normal((BATCH_SIZE, *shape), np.float32) for name in (SOURCE, TARGET)}
        context = BatchContext(step, STEPS, rng, inputs, {})
        yield inputs | {key: array for term in terms for key, array in term.prepare_batch(context).items()}


class ReferenceLosses:
    """Each method returns one step's loss from the batch."""

    def __init__(self, weights):
        import torch

        self.torch, self.history = torch, []
        self.weights = {name: torch.tensor(array).double().requires_grad_() for name, array in weights.items()}

    def dense(self, name, x):
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def forward(self, x):
        features = self.dense("hidden", x).tanh()
        return features, self.dense("kind", features)[:, :3].softmax(1)

    def ramped_bnm(self, batch, step):
        return (
            -0.5 * 2 * min(1, step / 2) * self.torch.linalg.svdvals(self.forward(batch[TARGET])[1]).sum() / BATCH_SIZE
        )

    def multi_batch(self, batch, step):
        p = self.forward(batch[TARGET])[1]
        stacked = self.torch.cat([*self.history[-2:], p])
        self.history.append(p.detach())
        return -0.5 * self.torch.linalg.svdvals(stacked).sum() / 3

    def fast_bnmin(self, batch, step):
        return 0.5 * self.forward(batch[SOURCE])[1].norm(dim=0).sum() / 3

    def entropy(self, batch, step):
        p = self.forward(batch[TARGET])[1]
        return -0.5 * (p * p.log()).sum() / BATCH_SIZE / math.log(3)

    def centered_forward(self, x):
        logits = self.dense("kind", self.forward(x)[0])[:, :3]
        logits.register_hook(lambda gradient: gradient - gradient.mean(0))
        return logits.softmax(1)

    def centered_entropy(self, batch, step):
        p = self.centered_forward(batch[TARGET])
        return -0.5 * (p * p.log()).sum() / BATCH_SIZE / math.log(3)

    def centered_vat(self, batch, step):
        return self.vat(batch, step, self.centered_forward)

    def adversary(self, batch, step, kind, projected=False):
        total, coefficient = 0, 2 / (1 + math.exp(-10 * (step + 1) / STEPS)) - 1
        for stream, sign in ((SOURCE, 1), (TARGET, -1)):
            features, p = self.forward(batch[stream])
            x, entropy, p = features * 1, -(p * p.log()).sum(1), p.detach()
            for tensor in (x, entropy):
                tensor.register_hook(lambda gradient: -coefficient * gradient)
            if projected:
                x = self.dense("adversary.features", x) * self.dense("adversary.classes", p) / 32
            elif kind != "dann":
                x = self.torch.einsum("nc,nk->nck", p, x).flatten(1)
            for layer in "12":
                x = self.dense(f"adversary.hidden{layer}", x).relu()
                x = x * batch[f"adversary/{stream}/masks/adversary.dropout{layer}"]
            losses = -(sign * self.dense("adversary.logit", x)[:, 0]).sigmoid().log()
            weights = 1 + (-entropy).exp() * (kind == "cdan+e")
            total = total + 0.7 / 2 * (weights * losses).sum() / weights.sum().detach()
        return total

    def vat(self, batch, step, predict=None):
        x, probe = batch[TARGET], batch["vat/noise"].requires_grad_()
        assert_close(probe.detach().norm(dim=1), np.full(BATCH_SIZE, 0.1))
        clean = self.forward(x)[1].detach()
        (gradient,) = self.torch.autograd.grad(-(clean * self.forward(x + 0.8 * probe)[1].log()).sum(), probe)
        x = x + 0.8 * gradient / gradient.norm(dim=1, keepdim=True)
        perturbed = predict(x) if predict else self.forward(x)[1]
        return 0.5 * (perturbed * (perturbed / clean).log()).sum() / BATCH_SIZE


CASES = {
    "ramped bnm": (NormLoss(heads=HEADS, weight=2, ramp=0.5, divisor="batch"), ReferenceLosses.ramped_bnm),
    "multi-batch": (NormLoss(heads=HEADS, batch_count=3, batch_size=BATCH_SIZE), ReferenceLosses.multi_batch),
    "fast bnmin": (NormLoss(heads=HEADS, kind="fbnm", weight=-1, stream=SOURCE), ReferenceLosses.fast_bnmin),
    "entropy": (EntropyLoss(heads=HEADS), ReferenceLosses.entropy),
    "centered entropy": (EntropyLoss(heads=HEADS, is_centered=True), ReferenceLosses.centered_entropy),
    "centered vat": (
        VirtualAdversarialLoss(heads=HEADS, input_scale=(2.0,), radius=0.4, probe_fraction=0.1, is_centered=True),
        ReferenceLosses.centered_vat,
    ),
    "dann": (AdversarialLoss(kind="dann", hidden_dim=16, **ADVERSARY), ReferenceLosses.adversary, "dann"),
    "cdan": (AdversarialLoss(kind="cdan", **ADVERSARY), ReferenceLosses.adversary, "cdan"),
    "projected cdan+e": (
        AdversarialLoss(kind="cdan+e", use_projection=True, **ADVERSARY),
        ReferenceLosses.adversary,
        "cdan+e",
        True,
    ),
    "vat": (
        VirtualAdversarialLoss(heads=HEADS, input_scale=(2.0,), radius=0.4, probe_fraction=0.1),
        ReferenceLosses.vat,
    ),
}


@pytest.mark.needs("torch")
@pytest.mark.parametrize("case", CASES)
def test_term_each_case_matches_formula(backend, case):
    term, formula, *options = CASES[case]
    learner = create_learner(backend, *create_network(), [term], SGD)
    initial_weights = learner.get_state().weights
    reference = ReferenceLosses(initial_weights)
    for step, batch in enumerate(generate_batches([term])):
        value = sum(map(float, learner.step(batch, LEARNING_RATE).values()))
        loss = formula(reference, {key: reference.torch.tensor(a).double() for key, a in batch.items()}, step, *options)
        # VAT scales a tiny gradient up to unit length, and its rounding errors with it.
        assert_close(value, loss.item(), 1e-3 if "vat" in case else GRADIENT_TOLERANCE, floor=1e-3)
        loss.backward()
        for weight in reference.weights.values():
            if weight.grad is not None:
                weight.data -= LEARNING_RATE * weight.grad
                weight.grad = None
    weights = learner.get_state().weights
    for name in ("hidden.weight", *(["adversary.logit.weight"] if options else ["kind.weight"])):
        assert_close(
            weights[name] - initial_weights[name],
            reference.weights[name].detach().numpy() - initial_weights[name],
            1e-3,
            name,
        )


def test_terms_combined_on_convnet_agree_across_backends(backend, backend_names):
    builder = GraphBuilder((6, 6, 2))
    builder.add_conv("conv", channels=5, kernel=3)
    builder.add_batch_norm_relu("bn")
    builder.add(nodes.GlobalPool, "features")
    builder.add(nodes.Dense, "kind", units=4)
    graph = builder.build("kind", "features")
    terms = [
        NormLoss(heads=HEADS, kind="bfm", batch_count=2, batch_size=BATCH_SIZE, mode=ForwardMode.PROBE),
        ClassConfusionLoss(heads=HEADS),
        BalanceLoss(heads=HEADS, known_class_count=2),
        AdversarialLoss(kind="cdan+e", **ADVERSARY),
        VirtualAdversarialLoss(heads=HEADS, probe_fraction=0.1),
    ]
    states = []
    for engine in (backend, backends.load(backend_names[-1])):
        learner = create_learner(engine, graph, create_random_weights(graph), terms, SGD)
        for batch in generate_batches(terms, (6, 6, 2)):
            learner.step(batch, LEARNING_RATE)
        states.append(learner.get_state())
    assert_all_close(states[0].weights, states[1].weights, 1e-3)
    assert_all_close(states[0].buffers, states[1].buffers, 1e-3)


def test_vat_padded_sequences_stays_finite(backend):
    builder = GraphBuilder((nodes.ANY_LENGTH, 2))
    builder.add(nodes.Lstm, "lstm", units=3)
    builder.add(nodes.Dense, "kind", units=4)
    graph, term = builder.build(), VirtualAdversarialLoss(heads=HEADS)
    x = np.random.default_rng(0).standard_normal((BATCH_SIZE, 5, 2), np.float32)
    x[:3, 3:] = np.nan
    learner = create_learner(backend, graph, create_random_weights(graph), [term], SGD)
    prepared = term.prepare_batch(BatchContext(0, 1, np.random.default_rng(1), {TARGET: x}, {}))
    (loss,) = learner.step({TARGET: x, **prepared}, LEARNING_RATE).values()
    assert float(loss) > 0
    assert all(np.isfinite(array).all() for array in learner.get_state().weights.values())
