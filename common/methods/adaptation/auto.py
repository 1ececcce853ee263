"""The default method: evaluates batch-norm statistics and head refits, and accepts those that pass its tests."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property

import numpy as np

from common.data.splits import LABELLED, TRAIN, VAL, Split
from common.data.splitting import sample_split
from common.embeddings.neighbors import find_nearest_neighbors
from common.graph.graph import BACKBONE
from common.methods.adaptation import shift_statistics
from common.methods.adaptation.batch_norm import has_batch_norm, recompute_batch_norm_stats
from common.methods.adaptation.refit import HeadRefitter, LabelledFeatures, apply_refit
from common.methods.adaptation.source_model import is_trained_on_source, load_source_references
from common.metrics.margins import MAX_REFERENCE_ROWS, MarginReference
from common.model.heads import Head
from common.model.model import Model
from common.model.run_files import ADAPTATION_FILE
from common.preparation.job import Job
from common.training.trainer import Trainer
from common.utils.arrays import Array, Arrays
from common.utils.console import log
from common.utils.files import format_json
from common.utils.outputs import write_output_text

_MIN_ROWS, _MAX_ROWS, _STATISTICS_ROWS, _COMPARISON_ROWS = 32, 8192, 256, 512
_NEIGHBOR_COUNT = 3
_Z_THRESHOLD = 2.5
_MIN_SOURCE_ACCURACY, _MAX_TOP_CLASS_FRACTION, _MAX_CONFIDENT_FLIP_RATE = 0.75, 0.8, 0.15
# From this weight on, the class names describe the target better than the source rows, which a refit then omits.
_DOMINANT_NAME_WEIGHT = 0.5
_BATCH_NORM = "batch norm"


@dataclass(frozen=True)
class Decision:
    """The outcome for one candidate change, as logged and as stored in `adaptation.json`."""

    subject: str
    adapted: bool
    reason: str
    figures: dict[str, float] = field(default_factory=dict)


def adapt_trained_model(
    job: Job, trainer: Trainer, model: Model, name_weights: Mapping[str, float] | None = None
) -> Model:
    """Returns `model` with the accepted changes, and writes every decision to `adaptation.json`.

    Args:
        name_weights: By head, the weight of the class names that `add_class_names` mixed into it.
    """
    adapter = _Adapter(job, trainer, model, name_weights or {})
    decisions = adapter.adapt()
    for decision in decisions:
        log.info(f"{decision.subject}: {'adapted' if decision.adapted else 'unchanged'}. {decision.reason}")
    write_output_text(
        trainer.run_directory.path / ADAPTATION_FILE, format_json([asdict(decision) for decision in decisions])
    )
    used_digests = [job.splits[name].table.digests for name in (VAL, LABELLED) if name in job.splits]
    return adapter.model.add_seen_digests(np.concatenate([adapter.target.table.digests, *used_digests]))


class _Adapter:
    """Evaluates the candidate changes in turn, and applies each accepted one to `model`."""

    def __init__(self, job: Job, trainer: Trainer, model: Model, name_weights: Mapping[str, float]) -> None:
        self._name_weights = name_weights
        self._job, self._trainer, self._source_model, self.model = job, trainer, model, model
        self._method, self._seed = job.config.adapt.method, job.config.seed
        self._pool_node = model.graph.stages[BACKBONE]
        self.target = sample_split(job.get_target(), _MAX_ROWS, self._seed)

    def adapt(self) -> list[Decision]:
        if len(self.target) < _MIN_ROWS:
            return [Decision("model", False, f"Expected {_MIN_ROWS} distinct target rows, got {len(self.target)}.")]
        decisions = [self._adapt_batch_norm()] if self._method != "refit" and has_batch_norm(self.model) else []
        heads = [head for head in self.model.heads if head.kind == "softmax"]
        if self._method != "batchnorm" and heads:
            outputs = self._compute_outputs(self.model, self.target)
            split = self._job.splits.get(LABELLED)
            labelled = (self._compute_outputs(self.model, split)[self._pool_node], split.labels) if split else None
            for head in heads:
                labelled_target = _select_labelled(*labelled, head) if labelled else None
                decisions.append(self._refit_head(head, outputs, labelled_target))
        if len(heads) < len(self.model.heads):
            decisions.append(Decision("multi-hot labels", False, "Only softmax heads are refitted."))
        return decisions

    def _compute_outputs(self, model: Model, split: Split) -> dict[str, Array]:
        """Returns the pooled features and the heads' outputs. Features are cached, so each row is computed once."""
        nodes = [self._pool_node, *model.graph.outputs]
        return self._trainer.compute_outputs(model, split.table, self._pool_node, nodes)

    def _adapt_batch_norm(self) -> Decision:
        is_forced = self._method == "batchnorm"
        if not is_forced and any(head.kind == "sigmoid" for head in self.model.heads):
            return Decision(_BATCH_NORM, False, "It affects multi-hot labels, so it needs --adapt.method batchnorm.")
        if not is_forced and self._job.frozen_node == self._pool_node and not is_trained_on_source(self._job):
            return Decision(_BATCH_NORM, False, "The backbone is frozen, so its statistics are not from the source.")
        sample = self.target if is_forced else sample_split(self.target, _STATISTICS_ROWS, self._seed)
        candidate = recompute_batch_norm_stats(self.model, sample.table, self._trainer.backend, self._trainer.runtime)
        if is_forced:
            self.model = candidate
            return Decision(_BATCH_NORM, True, "The target's statistics were requested.")
        sample = sample_split(self.target, _COMPARISON_ROWS, self._seed)
        model_outputs = [self._compute_outputs(model, sample) for model in (self.model, candidate)]
        # Neighbours come from both models, so that neither is evaluated only on its own features.
        features = [outputs[self._pool_node] for outputs in model_outputs]
        neighbors = np.hstack([find_nearest_neighbors(x - x.mean(axis=0), _NEIGHBOR_COUNT) for x in features])
        before, after = ([head.get_softmax_logits(outputs) for head in self.model.heads] for outputs in model_outputs)
        agreement = shift_statistics.estimate_agreement_gain(before, after, neighbors)
        margin = shift_statistics.estimate_margin_gain(before, after)
        has_gain = any(gain.is_above(0, _Z_THRESHOLD) for gain in (agreement, margin))
        if is_adapted := has_gain and all(gain.is_above(0, -_Z_THRESHOLD) for gain in (agreement, margin)):
            self.model = candidate
        reason = f"With the target's statistics, agreement with neighbours changes by {agreement}, margins by {margin}."
        return Decision(_BATCH_NORM, is_adapted, reason, {"agreement": agreement.value, "margins": margin.value})

    def _refit_head(self, head: Head, outputs: Arrays, labelled_target: LabelledFeatures | None) -> Decision:
        features, logits = outputs[self._pool_node], head.get_class_logits(outputs)
        is_forced = self._method == "refit"
        decision = Decision(head.name, True, "A refit was requested.") if is_forced else self._test_shift(head, logits)
        if not decision.adapted:
            return decision
        source = _select_labelled(*self._source_features_and_labels, head) if self._uses_source(head) else None
        refitter = HeadRefitter(features, logits, source, labelled_target)
        classifier = refitter.fit(self._trainer.backend, self._trainer.runtime, self._seed)
        new_logits = classifier.compute_logits(features)
        flip_rate = float(np.mean(new_logits.argmax(axis=1) != logits.argmax(axis=1)))
        confident_flip_rate = shift_statistics.compute_confident_flip_rate(logits, new_logits)
        reason, metrics = decision.reason, {**decision.figures, "changed": flip_rate, "overturned": confident_flip_rate}
        if confident_flip_rate > _MAX_CONFIDENT_FLIP_RATE and not is_forced:
            reason += f" But a refit changes {confident_flip_rate:.0%} of the more confident half of the predictions."
            return Decision(head.name, False, reason, metrics)
        if not flip_rate and not is_forced:
            return Decision(head.name, False, f"{reason} But a refit changes no prediction.", metrics)
        classifier = classifier.match_mean_confidence(logits, features)
        self.model = apply_refit(self.model, head, classifier, features, head.get_logits(outputs))
        return Decision(head.name, True, f"{reason} The refit changes {flip_rate:.1%} of the predictions.", metrics)

    def _uses_source(self, head: Head) -> bool:
        return TRAIN in self._job.splits and self._name_weights.get(head.name, 0) < _DOMINANT_NAME_WEIGHT

    def _test_shift(self, head: Head, logits: Array) -> Decision:
        """Decides whether to attempt a refit, which requires a significant shift and well-separated classes."""
        reference = self._margin_references.get(head.name)
        if not reference or not (shift := shift_statistics.estimate_margin_drop(reference, logits)):
            advice = "Give some as --data-val, or refit regardless with --adapt.method refit."
            return Decision(head.name, False, f"There are no held-out source rows to compare with. {advice}")
        accuracy, top_fraction = float(reference.right.mean()), np.bincount(logits.argmax(axis=1)).max() / len(logits)
        probability = f"{shift.value:.0%} ± {shift.standard_error:.0%}"
        reason = f"A target row has a smaller margin than a source row in {probability} of pairs (50% without a shift)."
        rejection = ""
        if not shift.is_above(0.5, _Z_THRESHOLD):
            rejection = " That is no significant shift."
        elif accuracy < _MIN_SOURCE_ACCURACY:
            rejection = f" But the classes overlap too much for a refit: the source accuracy is {accuracy:.0%}."
        elif top_fraction > _MAX_TOP_CLASS_FRACTION and not self._uses_source(head):
            advice = "" if TRAIN in self._job.splits else ", so a refit needs --data-train"
            rejection = f" But {top_fraction:.0%} of the predictions are one class{advice}."
        return Decision(head.name, not rejection, reason + rejection, {"less_sure": shift.value, "accuracy": accuracy})

    @cached_property
    def _margin_references(self) -> dict[str, MarginReference]:
        if stored := load_source_references(self._job):
            return stored
        # A new holdout from rows that the model was trained on would have larger margins than any target.
        if VAL not in self._job.splits or (is_trained_on_source(self._job) and not self._job.config.data_val):
            return {}
        sample = sample_split(self._job.splits[VAL], MAX_REFERENCE_ROWS, self._seed)
        outputs = self._compute_outputs(self._source_model, sample)
        return {
            head.name: MarginReference.from_logits(head.get_softmax_logits(outputs), sample.labels[head.name])
            for head in self._source_model.heads
        }

    @cached_property
    def _source_features_and_labels(self) -> tuple[Array, Arrays]:
        """Computed with the source model, whose batch norm has the source statistics."""
        sample = sample_split(self._job.splits[TRAIN], _MAX_ROWS, self._seed)
        return self._compute_outputs(self._source_model, sample)[self._pool_node], sample.labels


def _select_labelled(features: Array, labels: Arrays, head: Head) -> LabelledFeatures | None:
    is_valid = (labels[head.name] >= 0) & (labels[head.name] < len(head.classes))
    return LabelledFeatures(features[is_valid], labels[head.name][is_valid]) if is_valid.any() else None
