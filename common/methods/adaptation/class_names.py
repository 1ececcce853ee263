"""`--preset best`: mixes each ridge head with a classifier made from its class names by the model's text tower."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from common.data.splits import TARGET, TRAIN, Split
from common.data.splitting import sample_split
from common.graph.graph import BACKBONE
from common.interop.pretrained.text import encode_texts, has_text_tower
from common.methods.adaptation.name_weight import NameMixture, predict_out_of_fold, select_name_mixture
from common.model.heads import Head
from common.model.model import Model
from common.preparation.job import Job
from common.training.trainer import Trainer
from common.utils.arrays import Array
from common.utils.console import log

_PROMPT = "a photo of a {}."
_MAX_SOURCE_ROWS, _MAX_TARGET_ROWS = 2000, 4096


@dataclass(frozen=True)
class NamedModel:
    """A model, and the weight of the class names in each head that uses them."""

    model: Model
    name_weights: dict[str, float]


def add_class_names(job: Job, trainer: Trainer) -> NamedModel:
    """Returns `job.model`, whose heads are ridge heads, with the class names folded into their dense layers.

    Only the training labels and, unless adaptation is off, the unlabelled target decide the weights.
    """
    config, model = job.config, job.model
    if config.preset != "best" or not model.image or not has_text_tower(config.model or ""):
        return NamedModel(model, {})
    names = {head.name: get_class_names(head, job.splits[TRAIN]) for head in model.heads if head.kind == "softmax"}
    if not (prompts := [format_prompt(name) for head_names in names.values() for name in head_names]):
        return NamedModel(model, {})
    texts = encode_texts(config.model or "", prompts, trainer.backend, trainer.runtime)
    embeddings = dict(zip(prompts, texts.embeddings, strict=True))
    node = model.graph.stages[BACKBONE]
    source = sample_split(job.splits[TRAIN], _MAX_SOURCE_ROWS, config.seed)
    features = trainer.compute_outputs(model, source.table, node, [node], is_training=True)[node]
    target_features = None
    if TARGET in job.splits and config.adapt.method != "none":
        target = sample_split(job.get_target(), _MAX_TARGET_ROWS, config.seed)
        target_features = trainer.compute_outputs(model, target.table, node, [node])[node]
        model = model.add_seen_digests(target.table.digests)
    heads = [head for head in model.heads if names.get(head.name)]
    targets = [source.labels[head.name][:, None] == np.arange(len(head.classes)) for head in heads]
    weights, name_weights = dict(model.weights), {}
    for head, logits in zip(heads, predict_out_of_fold(features, targets, config.seed), strict=True):
        kernel, bias = weights[f"{head.node}.weight"], weights[f"{head.node}.bias"]
        # The mean norm replaces each row's own. That keeps the head linear, and the names' predictions the same.
        name_kernel = np.array([embeddings[format_prompt(name)] for name in names[head.name]])
        name_kernel = (name_kernel - name_kernel.mean(axis=0)) * texts.logit_scale / _compute_mean_norm(features)
        unlabelled = None
        if target_features is not None:
            unlabelled = target_features, target_features @ kernel.T + bias, target_features @ name_kernel.T
        mixture = select_name_mixture(logits, features @ name_kernel.T, source.labels[head.name], unlabelled)
        _log_mixture(head, mixture)
        if mixture.weight:
            weights[f"{head.node}.weight"] = mixture.combine(kernel, name_kernel).astype(np.float32)
            weights[f"{head.node}.bias"] = mixture.combine(bias, np.zeros_like(bias)).astype(np.float32)
            name_weights[head.name] = mixture.weight
    return NamedModel(model.replace_weights(weights), name_weights)


def get_class_names(head: Head, split: Split) -> tuple[str, ...]:
    """Returns one name per class, or () if there are none. Numbered classes take the names of their directories."""
    if _are_names(head.classes):
        return head.classes
    directories: list[Counter[str]] = [Counter() for _ in head.classes]
    for item, label in zip(split.table.items, split.labels[head.name].tolist(), strict=True):
        if 0 <= label < len(head.classes):
            directories[label][PurePath(item).parent.name] += 1
    names = tuple(counts.most_common(1)[0][0] if counts else "" for counts in directories)
    return names if _are_names(names) else ()


def format_prompt(class_name: str) -> str:
    """Returns `a photo of a back pack.` for `back_pack`, `back-pack` or `BackPack`."""
    words = re.split(r"[\s_/-]+|(?<=[a-z])(?=[A-Z][a-z])", class_name)
    return _PROMPT.format(" ".join(filter(None, words)).lower())


def _are_names(names: tuple[str, ...]) -> bool:
    is_distinct = len(set(map(format_prompt, names))) == len(names) > 1
    return is_distinct and all(any(map(str.isalpha, name)) for name in names)


def _compute_mean_norm(features: Array) -> float:
    return float(np.linalg.norm(features, axis=1).mean())


def _log_mixture(head: Head, mixture: NameMixture) -> None:
    outcome = f"have the weight {mixture.weight:.1f}" if mixture.weight else "are not used"
    log.info(f"{head.name}: the class names {outcome}. Alone, their mean class accuracy is {mixture.accuracy:.0%}.")
