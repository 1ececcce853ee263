"""Builds the training phases and loss terms that the `adapt` config describes."""

from dataclasses import replace
from typing import Any

from common.config.run import RunConfig
from common.data.splits import LABELLED, TRAIN
from common.data.splitting import sort_by_digest
from common.graph.execution import ForwardMode
from common.graph.graph import BACKBONE, Graph
from common.graph.nodes import BatchNorm, Normalize
from common.model.heads import Head
from common.model.model import Model
from common.objectives.adversarial import AdversarialLoss
from common.objectives.prediction_losses import BalanceLoss, ClassConfusionLoss, EntropyLoss, NormLoss
from common.objectives.supervised import SupervisedLoss
from common.objectives.term import SOURCE, TARGET, LossTerm
from common.objectives.vat import LINEAR_RELATIVE_RADIUS, VirtualAdversarialLoss
from common.preparation.defaults.general import get_adversary_defaults, uses_original_terms
from common.preparation.job import Job
from common.training.phase import DataStream, TrainingPhase

BOTTLENECK = "bottleneck"

_MAX_OUTER_PRODUCT_SIZE = 20_000  # a larger input of CDAN is projected at random


def create_labelled_phase(job: Job, name: str = "train") -> TrainingPhase:
    """Returns a supervised phase on the training split and the labelled target split, whichever exist."""
    config = job.config
    if TRAIN in job.splits:
        phase = job.create_supervised_phase(name)
    else:
        # Derive the step count and the optimizer as if the target were the training split.
        phase = replace(job, splits={**job.splits, TRAIN: job.get_target()}).create_supervised_phase(name)
        phase = replace(phase, terms=(), streams={})
    if LABELLED in job.splits:
        term = SupervisedLoss(job.model.heads, LABELLED, config.label_smoothing)
        stream = DataStream(job.splits[LABELLED], config.batch_size, config.augment)
        phase = replace(phase, terms=(*phase.terms, term), streams={**phase.streams, LABELLED: stream})
    lr_factors = {**phase.lr_factors, BOTTLENECK: _get_new_layer_lr_factor(job)}
    return replace(phase, lr_factors=lr_factors, ema_decay=config.adapt.average)


def add_target_terms(job: Job, model: Model, phase: TrainingPhase, known_count: int = 0) -> TrainingPhase:
    """Adds the target stream and its loss terms. In an open domain, the first `known_count` classes are known."""
    config, adapt = job.config, job.config.adapt
    if not adapt.trains_on_target:
        return phase
    heads = tuple(head for head in model.heads if head.kind == "softmax")
    target = DataStream(sort_by_digest(job.get_target()), adapt.batch_size or config.batch_size, config.augment)
    phase = replace(phase, streams={**phase.streams, TARGET: target})
    mode = ForwardMode.TRAIN if adapt.target_statistics else ForwardMode.PROBE
    is_centered = _needs_centered_gradient(config, _get_trainable_graph(model, job.frozen_node))
    terms = _create_prediction_terms(job, heads, phase, mode, known_count, is_centered=is_centered)
    lr_factors = dict(phase.lr_factors)
    if not phase.terms and _has_trainable_backbone(model, job.frozen_node):
        # Without any labels, only the heads map outputs to classes, so freeze them (Liang et al., 2020).
        lr_factors |= {head.node: 0 for head in model.heads}
    if adapt.adversary != "none":
        feature_node = _find_feature_node(model, heads[0])
        (width,) = model.graph.shapes[feature_node]
        defaults = get_adversary_defaults(config)
        is_too_large = width * sum(len(head.classes) for head in heads) > _MAX_OUTER_PRODUCT_SIZE
        adversary = AdversarialLoss(
            heads=heads,
            feature_node=feature_node,
            feature_dim=width,
            kind=adapt.adversary,
            weight=adapt.adversary_weight,
            use_projection=is_too_large if adapt.random_projection is None else adapt.random_projection,
            hidden_dim=defaults.hidden_dim,
            reversal_steps=adapt.reversal_steps,
            mode=mode,
        )
        terms.append(adversary)
        hidden_lr_factor = _get_new_layer_lr_factor(job) * defaults.hidden_lr_factor
        lr_factors |= adversary.get_lr_factors(hidden_lr_factor) | {BOTTLENECK: hidden_lr_factor}
    if adapt.vat:
        first_node = model.graph.nodes[0]
        has_raw_input = isinstance(first_node, Normalize) and not job.frozen_node
        input_std = tuple(model.weights[f"{first_node.name}.std"].tolist()) if has_raw_input else (1.0,)
        vat = VirtualAdversarialLoss(
            heads=heads, weight=adapt.vat, ramp=adapt.vat_ramp, input_scale=input_std, mode=mode
        )
        if not uses_original_terms(config) and not _has_trainable_features(model, job.frozen_node):
            vat = replace(vat, relative_radius=LINEAR_RELATIVE_RADIUS)
        terms.append(replace(vat, radius=adapt.vat_radius, probe_fraction=adapt.vat_probe, is_centered=is_centered))
    return replace(phase, terms=(*phase.terms, *terms), lr_factors=lr_factors)


def _create_prediction_terms(
    job: Job, heads: tuple[Head, ...], phase: TrainingPhase, mode: ForwardMode, known_count: int, *, is_centered: bool
) -> list[LossTerm]:
    adapt = job.config.adapt
    shared: dict[str, Any] = {"heads": heads, "weight": adapt.weight, "ramp": adapt.ramp, "mode": mode}
    match adapt.method:
        case "bnm" | "fbnm" | "bfm" as kind:
            shared["is_centered"] = is_centered and kind == "bfm"  # the other norms reward diverse predictions
            norm = NormLoss(**shared, kind=kind, divisor=adapt.divisor, batch_count=adapt.batches)
            terms: list[LossTerm] = [replace(norm, batch_size=phase.streams[TARGET].rows_per_step)]
            if adapt.source_weight:
                source_norm = replace(norm, weight=-adapt.source_weight, stream=SOURCE, mode=ForwardMode.TRAIN)
                terms.append(replace(source_norm, batch_size=phase.streams[SOURCE].rows_per_step))
            return terms
        case "ent":
            return [EntropyLoss(**shared, nats=adapt.nats, is_centered=is_centered)]
        case "mcc":
            return [ClassConfusionLoss(**shared)]
        case "balance":
            return [BalanceLoss(**shared, known_class_count=known_count, unknown_fraction=adapt.unknown_share)]
    return []


def _needs_centered_gradient(config: RunConfig, trainable_graph: Graph) -> bool:
    """The papers' networks train with batch norm, which removes the target batch's mean from the features."""
    return not uses_original_terms(config) and not any(isinstance(node, BatchNorm) for node in trainable_graph.nodes)


def _get_trainable_graph(model: Model, frozen_node: str | None) -> Graph:
    return model.graph.split_after(frozen_node) if frozen_node else model.graph


def _has_trainable_backbone(model: Model, frozen_node: str | None) -> bool:
    graph = _get_trainable_graph(model, frozen_node)
    heads = {head.node for head in model.heads}
    return any(weight.trainable and name.rpartition(".")[0] not in heads for name, weight in graph.weights.items())


def _has_trainable_features(model: Model, frozen_node: str | None) -> bool:
    """Returns whether a layer of the backbone trains. Unlike `_has_trainable_backbone`, ignores the bottleneck."""
    backbone = model.graph.extract_subgraph([model.graph.stages[BACKBONE]])
    return frozen_node != model.graph.stages[BACKBONE] and any(weight.trainable for weight in backbone.weights.values())


def _find_feature_node(model: Model, head: Head) -> str:
    """Returns the name of the node that feeds the head's first dense layer."""
    nodes = {node.name: node for node in model.graph.nodes}
    node = nodes[head.node]
    while not model.graph.get_node_weights(node) and node.inputs[0] in nodes:
        node = nodes[node.inputs[0]]
    return node.inputs[0]


def _get_new_layer_lr_factor(job: Job) -> float:
    return job.config.optimizer.new_layer_rate or 1.0
