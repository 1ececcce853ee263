"""Validates the `adapt` config and applies it to the job, before any framework is loaded."""

from dataclasses import replace

import numpy as np

from common.config.adaptation import AdaptationConfig
from common.data.splits import LABELLED, TARGET, TRAIN, VAL, Split
from common.data.splitting import sample_balanced, take_rows
from common.graph.builder import GraphBuilder
from common.graph.graph import BACKBONE
from common.graph.nodes import Dense, UnitNorm
from common.graph.weights import initialize_weights
from common.methods.adaptation.batch_norm import has_batch_norm
from common.methods.adaptation.open_domain import configure_open_domain
from common.methods.adaptation.phases import BOTTLENECK
from common.methods.adaptation.source_model import is_trained_on_source
from common.model.model import Model
from common.preparation.defaults.general import resolve_adaptation_defaults
from common.preparation.job import Job
from common.utils.arrays import create_rng
from common.utils.errors import TercetError


def configure_adaptation(job: Job) -> Job:
    """Returns `job` with the splits and layers that `config.adapt` requires.

    Raises:
        TercetError: The options conflict with each other, the data or the model.
    """
    adapt = job.config.adapt
    if adapt.keep_labels:
        job = _subsample_labels(job, adapt.keep_labels)
    if adapt.ten_crop and not job.model.image:
        raise TercetError("--adapt.ten-crop: expected images, got other data. Leave it out.")
    if TARGET not in job.splits:
        has_options = adapt.model_copy(update={"ten_crop": False}) != AdaptationConfig()
        if (has_options and adapt.method != "none") or LABELLED in job.splits:
            raise TercetError("Adaptation needs unlabelled data from the target domain. Give --data-target.")
        return job
    job = replace(job, config=resolve_adaptation_defaults(job.config))
    adapt = job.config.adapt
    _validate_config(job)
    if adapt.is_open_domain:
        return configure_open_domain(job)
    return replace(job, model=_add_bottleneck(job)) if adapt.bottleneck or adapt.temperature else job


def _validate_config(job: Job) -> None:
    adapt, model = job.config.adapt, job.model
    has_new_layers = bool(adapt.bottleneck or adapt.temperature)
    has_adversary, is_refit_or_batch_norm = adapt.adversary != "none", adapt.method in ("refit", "batchnorm")
    needs_source = has_adversary or adapt.source_weight or has_new_layers or adapt.is_open_domain
    has_softmax_head = any(head.kind == "softmax" for head in model.heads)
    uses_norm_loss = adapt.method in ("bnm", "fbnm", "bfm")
    errors = {
        "These labels are all multi-hot, and this method needs a softmax head. Try --adapt.method batchnorm.": (
            not has_softmax_head and (adapt.trains_on_target or adapt.method == "refit")
        ),
        "--adapt.method batchnorm: the model has no batch norm. Leave the method at auto.": (
            adapt.method == "batchnorm" and not has_batch_norm(model)
        ),
        "An adversary, BNMin, a bottleneck and an open domain each need the labelled source. Give --data-train.": (
            needs_source and TRAIN not in job.splits
        ),
        f"--adapt.source-weight and --adapt.batches need the method bnm, fbnm or bfm, got {adapt.method}.": (
            (adapt.source_weight or adapt.batches > 1) and not uses_norm_loss
        ),
        "The balance loss and --adapt.unknown need --adapt.classifier-rows or --adapt.class-graph.": (
            (adapt.method == "balance" or adapt.unknown) and not adapt.is_open_domain
        ),
        "An open domain does not support a bottleneck, an adversary, target labels, refit or batchnorm.": (
            adapt.is_open_domain
            and (has_new_layers or has_adversary or LABELLED in job.splits or is_refit_or_batch_norm)
        ),
        "VAT needs float32, got --precision bf16. Leave it out.": adapt.vat and job.config.precision == "bf16",
        "--keep best needs validation data. Give --data-val.": job.config.keep == "best" and VAL not in job.splits,
    }
    for message, is_violated in errors.items():
        if is_violated:
            raise TercetError(message)
    if has_new_layers and not adapt.trains_on_target and is_trained_on_source(job):
        raise TercetError(f"{job.config.model} is trained already, so it cannot be given a bottleneck.")


def _subsample_labels(job: Job, label_count: int) -> Job:
    """Keeps `label_count` labels, balanced over the first head's classes, and uses all rows as the target split."""
    if TRAIN not in job.splits or TARGET in job.splits:
        raise TercetError("--adapt.keep-labels makes the target from --data-train. Give that, and no --data-target.")
    train_split = job.splits[TRAIN]
    labels = train_split.labels[job.model.heads[0].name]
    if label_count > (limit := np.count_nonzero(labels >= 0)):
        raise TercetError(f"--adapt.keep-labels: expected at most the {limit:,} labelled rows, got {label_count:,}.")
    labelled_rows = sample_balanced(labels, label_count, create_rng(job.config.seed, "labels"))
    target = Split(replace(train_split.table, columns=()))
    return replace(job, splits={**job.splits, TRAIN: take_rows(train_split, labelled_rows), TARGET: target})


def _add_bottleneck(job: Job) -> Model:
    """Inserts a linear layer, L2 normalization or both between the pooled features and newly initialized heads."""
    adapt, model = job.config.adapt, job.model
    pool_node = model.graph.stages[BACKBONE]
    backbone = model.graph.extract_subgraph([pool_node])
    builder = GraphBuilder.from_graph(backbone)
    if adapt.bottleneck:
        init_std = (2 / (backbone.shapes[pool_node][0] + adapt.bottleneck)) ** 0.5
        builder.add(Dense, BOTTLENECK, units=adapt.bottleneck, init_std=init_std)
    if adapt.temperature:
        builder.add(UnitNorm, f"{BOTTLENECK}.length", length=1 / adapt.temperature)
    features = builder.last_node
    for node in model.graph.outputs:
        units = model.graph.shapes[node][0]
        builder.add(Dense, node, features, units=units, bias=not adapt.temperature, init_std=job.config.head_std)
    graph = builder.build(*model.graph.outputs)
    backbone_weights = {name: model.weights[name] for name in backbone.weights}
    return replace(model, graph=graph, weights=initialize_weights(graph, job.config.seed, backbone_weights))
