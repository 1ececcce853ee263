"""Open-domain recognition (Zhuo et al., 2019): the target also holds classes that the source lacks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from common.data.splits import TRAIN, Split
from common.graph.builder import GraphBuilder
from common.graph.graph import BACKBONE
from common.graph.nodes import Concat, Dense
from common.methods.adaptation.class_files import ClassGraph, read_class_graph, read_classifier_rows
from common.methods.adaptation.graph_network import fit_classifier_rows
from common.methods.adaptation.phases import add_target_terms, create_labelled_phase
from common.model.head_layers import attach_heads
from common.model.model import Model
from common.preparation.job import Job
from common.training.trainer import Trainer
from common.utils.arrays import Array
from common.utils.errors import TercetError, format_suggestion

_UNKNOWN_NODE, _CONCAT_NODE = "heads.unknown", "heads.all"


@dataclass(frozen=True)
class _ClassInfo:
    """The contents of the class files, and the names of the unknown classes."""

    rows: dict[str, Array]
    graph: ClassGraph | None
    unknown: tuple[str, ...]


def configure_open_domain(job: Job) -> Job:
    """Restricts the head to the classes present in the training split, and validates the class files.

    Raises:
        TercetError: The model has other than one softmax head without a reward, or a class file is invalid.
    """
    head, *other_heads = job.model.heads
    if other_heads or head.kind != "softmax" or head.reward:
        raise TercetError("An open domain needs one softmax head that does not abstain. Choose it with --columns.")
    labels = job.splits[TRAIN].labels[head.name]
    present = np.unique(labels[labels >= 0])
    label_map = np.full(len(head.classes) + 2, len(present), np.int32)
    label_map[present], label_map[-1] = np.arange(len(present)), -1
    head = replace(head, classes=tuple(head.classes[index] for index in present))
    splits = {}
    for name, split in job.splits.items():
        splits[name] = Split(split.table, {key: label_map[values] for key, values in split.labels.items()})
    job = replace(job, model=attach_heads(job.model, [head], job.config.seed, job.config.head_std), splits=splits)
    _read_class_info(job)
    return job


def _read_class_info(job: Job) -> _ClassInfo:
    adapt, known = job.config.adapt, job.model.heads[0].classes
    (feature_count,) = job.model.graph.shapes[job.model.graph.stages[BACKBONE]]
    rows = read_classifier_rows(adapt.classifier_rows, feature_count) if adapt.classifier_rows else {}
    graph = read_class_graph(adapt.class_graph) if adapt.class_graph else None
    path, available = adapt.class_graph or adapt.classifier_rows, graph.classes if graph else list(rows)
    unknown = tuple(dict.fromkeys(adapt.unknown or (name for name in available if name not in known)))
    for name in unknown:
        if name in known:
            raise TercetError(f"--adapt.unknown: expected classes that the source lacks, got {name!r}, which it has.")
        if name not in available:
            raise TercetError(f"{path}: there is no class {name!r}. {format_suggestion(name, available)}")
    if not unknown:
        raise TercetError(f"{path}: expected a class that the source lacks, found none.")
    if graph and not set(graph.classes) & {*known, *rows}:
        raise TercetError(f"{path}: expected some of the source's classes, such as {known[0]!r}, in `classes`.")
    return _ClassInfo(rows, graph, unknown)


def train_open_domain(job: Job, trainer: Trainer) -> Model:
    """Initializes a classifier row per class, then trains the known rows on the source and all rows on the target."""
    info, model, adapt, seed = _read_class_info(job), job.model, job.config.adapt, job.config.seed
    (head,), rows = model.heads, dict(info.rows)
    if info.graph or not rows.keys() >= set(head.classes):
        model = trainer.fit(model, create_labelled_phase(job, "source"))
        trained_rows = np.column_stack([model.weights[f"{head.node}.{key}"] for key in ("weight", "bias")])
        # External rows have a different norm, so without rescaling their logits would always or never be largest.
        mean_norm = np.linalg.norm(trained_rows, axis=1).mean()
        rows = {name: row * mean_norm / max(np.linalg.norm(row), 1e-12) for name, row in rows.items()}
        rows |= dict(zip(head.classes, trained_rows, strict=True))
    if info.graph:
        runtime = replace(trainer.runtime, precision="fp32")
        predicted_rows = fit_classifier_rows(info.graph, rows, adapt.graph_steps, trainer.backend, runtime, seed)
        rows = predicted_rows | rows
    model = _add_unknown_classes(model, rows, info.unknown)
    # The supervised loss uses the job's original head, so it reads only the logits of the known classes.
    phase = create_labelled_phase(job)
    unknown_lr_factor = adapt.unknown_rate if adapt.trains_on_target else 0.0
    phase = replace(phase, lr_factors={**phase.lr_factors, _UNKNOWN_NODE: unknown_lr_factor})
    return trainer.fit(model, add_target_terms(job, model, phase, known_count=len(head.classes)))


def _add_unknown_classes(model: Model, rows: Mapping[str, Array], unknown: tuple[str, ...]) -> Model:
    (head,), builder = model.heads, GraphBuilder.from_graph(model.graph)
    builder.add(Dense, _UNKNOWN_NODE, model.graph.stages[BACKBONE], units=len(unknown))
    builder.add(Concat, _CONCAT_NODE, head.node, _UNKNOWN_NODE)
    weights = dict(model.weights)
    for node, classes in ((head.node, head.classes), (_UNKNOWN_NODE, unknown)):
        matrix = np.stack([rows[name] for name in classes]).astype(np.float32)
        weights |= {f"{node}.weight": matrix[:, :-1].copy(), f"{node}.bias": matrix[:, -1].copy()}
    head = replace(head, classes=head.classes + unknown, node=_CONCAT_NODE)
    return replace(model, graph=builder.build(), weights=weights, heads=(head,))
