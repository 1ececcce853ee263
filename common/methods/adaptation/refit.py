"""Refits a head on target features, with class-weighted BNM and pseudo-labels from nearest neighbours."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator
from scipy.special import logsumexp, softmax

from common.config.optimizer import OptimizerConfig
from common.embeddings.feature_transforms import (
    Projection,
    compute_class_fractions,
    compute_class_moments,
    compute_whitening_matrix,
    fit_pca,
    l2_normalize,
)
from common.embeddings.neighbors import build_neighbor_averaging_matrix
from common.graph.builder import GraphBuilder
from common.graph.graph import BACKBONE
from common.graph.nodes import Dense, UnitNorm
from common.metrics.margins import compute_margins
from common.model.heads import Head
from common.model.model import Model
from common.objectives.term import MAIN_GRAPH, SOURCE, TARGET, LossTerm, StepContext
from common.runtime.learners import create_local_learner
from common.runtime.protocol import Backend, Learner, Runtime
from common.utils.arrays import Array, T, create_rng

_EMBEDDING_NORM, _NEIGHBOR_COUNT = 16.0, 5
_ROUNDS, _STEPS, _RELABEL_INTERVAL, _BATCH_SIZE, _LEARNING_RATE = 2, 100, 10, 512, 0.003
_BNM_WEIGHT, _LABEL_WEIGHT = 2.0, 0.5
# Without the source, class means and covariance are estimated from pseudo-labels. They are less reliable, and they
# underestimate the disagreement with those labels.
_SHRINKAGE, _SOURCE_FREE_SHRINKAGE = 0.2, 3.0
_RELABEL_FACTOR, _SOURCE_FREE_RELABEL_FACTOR = 5, 10
_LABELLED_TARGET, _NODE = "known", "refit"


@dataclass(frozen=True)
class LabelledFeatures:
    """N×D features and N class indices."""

    features: Array
    labels: Array


@dataclass(frozen=True)
class CosineClassifier:
    """Applies L2 normalization, `pca`, `whiten_target`, scaling to a fixed norm, then `weight` (classes × dimensions).

    Attributes:
        whiten_source: Replaces `whiten_target` when training on source rows, which have a different mean.
    """

    pca: Projection
    whiten_target: Projection
    whiten_source: Projection
    weight: Array

    def embed(self, features: Array) -> Array:
        return _normalize(self.whiten_target(self.pca(l2_normalize(features))))

    def compute_logits(self, features: Array) -> Array:
        return self.embed(features) @ self.weight.T

    def match_mean_confidence(self, reference_logits: Array, features: Array) -> "CosineClassifier":
        """Rescales the weight to the mean confidence of `reference_logits`, because BNM drives confidences to 1."""
        logits, confidence = self.compute_logits(features), softmax(reference_logits, axis=1).max(axis=1).mean()
        scales = np.geomspace(0.01, 1, 50)
        means = [softmax(logits * scale, axis=1).max(axis=1).mean() for scale in scales]
        return replace(self, weight=self.weight * float(np.interp(confidence, means, scales)))


@dataclass(frozen=True)
class _RefitLoss(LossTerm):
    """Weighted cross-entropy on each stream, and BNM with weighted columns on the target."""

    streams: tuple[str, ...]

    def compute_losses(self, step: StepContext[T]) -> Mapping[str, T]:
        parts = {}
        for stream in self.streams:
            per_row = step.losses.cross_entropy(step.forward(stream)[_NODE], step.batch[f"{stream}/labels"])
            parts[stream] = step.ops.reduce_sum(per_row * step.batch[f"{stream}/weights"])
        logits = step.forward(TARGET)[_NODE]
        bnm = step.losses.bnm_loss(logits, divisor="geometric", weights=step.batch["class_weights"])
        return parts | {"bnm": bnm * _BNM_WEIGHT}


class HeadRefitter:
    """Fits a cosine classifier to replace one head.

    Args:
        features: N×D target features.
        logits: N×C logits of the unadapted head on those rows.
        source: Labelled source rows, if available.
        labelled: Labelled target rows, if available.
    """

    def __init__(
        self, features: Array, logits: Array, source: LabelledFeatures | None, labelled: LabelledFeatures | None
    ) -> None:
        self._class_count, self._logits = logits.shape[1], logits
        parts = [l2_normalize(features), *(l2_normalize(part.features) for part in (source, labelled) if part)]
        self._pca = fit_pca(np.concatenate(parts))
        self._target = self._pca(parts[0])
        self._source, self._labelled = (
            part and replace(part, features=self._pca(l2_normalize(part.features))) for part in (source, labelled)
        )

    def fit(self, backend: Backend, runtime: Runtime, seed: int) -> CosineClassifier:
        """Alternates between estimating class prototypes and training them, and returns the last classifier."""
        labels, margins = self._logits.argmax(axis=1), compute_margins(self._logits)
        classifier = self._fit_prototypes(labels, is_first_round=True)
        # The disagreement between the prototypes and the head estimates the head's error rate.
        disagreement_rate = float(np.mean(self._predict_target(classifier) != labels))
        relabel_fraction = disagreement_rate * (_RELABEL_FACTOR if self._source else _SOURCE_FREE_RELABEL_FACTOR)
        fixed_label_mask = margins > np.quantile(margins, min(relabel_fraction, 1))
        for round_index in range(_ROUNDS):
            if round_index:
                classifier = self._fit_prototypes(self._predict_target(classifier), is_first_round=False)
            learner, rng = self._create_learner(classifier, backend, runtime), create_rng(seed, "refit", round_index)
            classifier = self._train(classifier, learner, fixed_label_mask, disagreement_rate, rng)
        return classifier

    def _predict_target(self, classifier: CosineClassifier) -> Array:
        return (classifier.whiten_target(self._target) @ classifier.weight.T).argmax(axis=1)

    def _fit_prototypes(self, pseudo_labels: Array, *, is_first_round: bool) -> CosineClassifier:
        """Returns the classifier whose weight rows are the whitened, normalized class means."""
        means, covariance = compute_class_moments(self._target, pseudo_labels, self._class_count)
        fractions = compute_class_fractions(pseudo_labels, self._class_count)
        is_present, shift = fractions > 0, np.zeros(means.shape[1])
        if source := self._source:
            means, source_covariance = compute_class_moments(source.features, source.labels, self._class_count)
            covariance = source_covariance if is_first_round else (source_covariance + covariance) / 2
            is_present = compute_class_fractions(source.labels, self._class_count) > 0
            # Weighted by the target's class fractions, so that a missing class does not count as a shift.
            shift = self._target.mean(axis=0) - fractions @ means
        center = means[is_present].mean(axis=0)
        matrix = compute_whitening_matrix(covariance, _SHRINKAGE if source else _SOURCE_FREE_SHRINKAGE)
        whiten_source, whiten_target = Projection(center, matrix), Projection(center + shift, matrix)
        weight = l2_normalize(whiten_source(means)) * is_present[:, None]
        return CosineClassifier(self._pca, whiten_target, whiten_source, weight)

    def _create_learner(self, classifier: CosineClassifier, backend: Backend, runtime: Runtime) -> Learner:
        builder = GraphBuilder(self._target.shape[1:])
        builder.add(Dense, _NODE, units=self._class_count, bias=False)
        streams = [name for name, part in ((SOURCE, self._source), (_LABELLED_TARGET, self._labelled)) if part]
        graphs, weights = {MAIN_GRAPH: builder.build()}, {f"{_NODE}.weight": classifier.weight.astype(np.float32)}
        term = _RefitLoss((*streams, TARGET))
        return create_local_learner(backend, runtime, graphs, weights, term, OptimizerConfig(weight_decay=0))

    def _train(
        self, classifier: CosineClassifier, learner: Learner, is_fixed: Array, disagreement: float, rng: Generator
    ) -> CosineClassifier:
        """Trains the weight. Rows in `is_fixed` keep the head's label; the others take their neighbours' vote."""
        target, labelled = _normalize(classifier.whiten_target(self._target)), {}
        if source := self._source:
            labelled[SOURCE] = replace(source, features=_normalize(classifier.whiten_source(source.features)))
        if part := self._labelled:
            labelled[_LABELLED_TARGET] = replace(part, features=_normalize(classifier.whiten_target(part.features)))
        adjacency = build_neighbor_averaging_matrix(target, _NEIGHBOR_COUNT)
        one_hot = self._logits.argmax(axis=1)[:, None] == np.arange(self._class_count)
        for step in range(_STEPS):
            if step % _RELABEL_INTERVAL == 0:
                probabilities = np.where(is_fixed[:, None], one_hot, softmax(learner.predict(target)[_NODE], axis=1))
                votes = np.where(is_fixed[:, None], one_hot, adjacency @ probabilities)
                pseudo_labelled = LabelledFeatures(target, votes.argmax(axis=1))
                sample_weights = np.where(is_fixed, _LABEL_WEIGHT, votes.max(axis=1) * step / _STEPS)
                # With columns scaled by √prior, the nuclear norm is largest when the predictions follow that prior.
                fractions = compute_class_fractions(pseudo_labelled.labels, self._class_count)
                prior = (1 - disagreement) * self._class_count * fractions + disagreement
            batch = _sample_batch(TARGET, pseudo_labelled, sample_weights, rng)
            for name, part in labelled.items():
                batch |= _sample_batch(name, part, np.full(len(part.labels), _LABEL_WEIGHT), rng)
            batch["class_weights"] = np.sqrt(prior, dtype=np.float32)[None]
            learner.step(batch, _LEARNING_RATE * (1 - step / _STEPS))
        return replace(classifier, weight=learner.get_state().weights[f"{_NODE}.weight"])


def _normalize(x: Array) -> Array:
    return _EMBEDDING_NORM * l2_normalize(x)


def _sample_batch(stream: str, examples: LabelledFeatures, weights: Array, rng: Generator) -> dict[str, Array]:
    rows = rng.permutation(len(weights))[:_BATCH_SIZE]
    return {
        stream: examples.features[rows].astype(np.float32),
        f"{stream}/labels": examples.labels[rows].astype(np.int32),
        f"{stream}/weights": (weights[rows] / len(rows)).astype(np.float32),
    }


def apply_refit(model: Model, head: Head, classifier: CosineClassifier, features: Array, logits: Array) -> Model:
    """Returns `model` with `head` replaced by `classifier`.

    Args:
        features: N×D target features.
        logits: All of the old head's logits on those rows. The abstention logit, if any, is fitted to them.
    """
    name, pool_node = f"{_NODE}.{model.heads.index(head)}", model.graph.stages[BACKBONE]
    other_outputs = [node for node in model.graph.outputs if node != head.node]
    builder = GraphBuilder.from_graph(model.graph.extract_subgraph([pool_node, *other_outputs]))
    matrix, offset = classifier.pca.compose(classifier.whiten_target)
    weight, biases = classifier.weight, np.zeros(len(classifier.weight))
    if head.reward:
        *row, bias = _fit_abstention_row(classifier, features, logits)
        weight, biases = np.vstack([weight, row]), np.append(biases, bias)
    builder.add(UnitNorm, f"{name}.direction", pool_node)
    builder.add(Dense, f"{name}.whiten", units=len(matrix))
    builder.add(UnitNorm, f"{name}.embedding", length=_EMBEDDING_NORM)
    builder.add(Dense, name, units=head.width)
    graph = builder.build(*other_outputs, name)
    arrays = {"whiten.weight": matrix, "whiten.bias": offset, "weight": weight, "bias": biases}
    weights = {**model.weights, **{f"{name}.{key}": np.ascontiguousarray(a, np.float32) for key, a in arrays.items()}}
    heads = tuple(replace(head, node=name) if other is head else other for other in model.heads)
    return replace(model, graph=graph, weights={key: weights[key] for key in graph.weights}, heads=heads)


def _fit_abstention_row(classifier: CosineClassifier, features: Array, logits: Array) -> Array:
    """Returns the weights and bias that preserve each row's log-odds of abstaining, by ridge regression."""
    embeddings = classifier.embed(features).astype(np.float64)
    targets = logits[:, -1] - logsumexp(logits[:, :-1], axis=1) + logsumexp(embeddings @ classifier.weight.T, axis=1)
    centered = embeddings - embeddings.mean(axis=0)
    row = np.linalg.solve(centered.T @ centered + _EMBEDDING_NORM * np.eye(centered.shape[1]), centered.T @ targets)
    return np.append(row, np.mean(targets - embeddings @ row))
