"""The `abstention` and `certified` entries of a head's metrics."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from common.certification.certificate import Certificate
from common.certification.score_selection import ScoreSelection, ScoreSelections, get_score_selection
from common.metrics.classification import Metrics
from common.metrics.confidence import compare_with_labels, compute_head_score, get_score_names
from common.metrics.coverage import risk_coverage
from common.model.heads import Head
from common.utils.arrays import Array, Arrays
from common.utils.console import log

ABSTENTION, CERTIFIED = "abstention", "certified"

_COLLAPSE_RATE, _MIN_COLLAPSE_ROWS = 0.99, 10

_Entry: TypeAlias = dict[str, Any]


def add_coverage_metrics(
    metrics: Metrics,
    heads: Sequence[Head],
    outputs: Arrays,
    labels: Arrays,
    selections: ScoreSelections,
    percents: Sequence[float],
) -> None:
    """Adds `abstention` to the metrics of each head that has labelled rows, at each coverage in `percents` (0-100).

    `scores` has Deep Gamblers' metric for each score: the error among the most confident of these rows. `fixed` has
    what a deployed model would achieve: the coverage and error at the selected score's validation threshold.
    """
    for head in heads:
        is_labelled, correct = compare_with_labels([head], outputs, labels)
        if not is_labelled.any():
            continue
        selection = get_score_selection(head, selections)
        by_score = {name: compute_head_score(head, outputs, name)[is_labelled] for name in get_score_names(head)}
        metrics[head.name][ABSTENTION] = {
            "score": selection.score,
            "scores": {name: _evaluate_ranking(scores, correct, percents) for name, scores in by_score.items()},
            "fixed": _evaluate_thresholds(selection, by_score[selection.score], correct, percents),
            "abstained": compute_abstention_rate(head, outputs),
        }


def add_certified_metrics(
    metrics: Metrics, heads: Sequence[Head], outputs: Arrays, labels: Arrays, certificate: Certificate
) -> None:
    """Adds `certified` to each head's metrics: the coverage and error of the certificate's rule on these rows."""
    accepted = certificate.get_accepted_masks(heads, outputs)
    for head in heads:
        is_labelled, correct = compare_with_labels([head], outputs, labels)
        if is_labelled.any():
            achieved = _evaluate_mask(accepted[head.name][is_labelled], correct)
            metrics[head.name][CERTIFIED] = {"risk": certificate.risk, **achieved}


def _evaluate_mask(accepted: Array, correct: Array) -> dict[str, float | None]:
    return {"coverage": float(accepted.mean()), "error": float((~correct)[accepted].mean()) if accepted.any() else None}


def compute_abstention_rate(head: Head, outputs: Arrays) -> float | None:
    """Returns the fraction of rows whose abstention probability exceeds 0.5, or None if the head has no reward."""
    return float((compute_head_score(head, outputs, "reservation") < 0).mean()) if head.reward else None


def warn_on_collapse(heads: Sequence[Head], outputs: Arrays) -> None:
    """Warns if a head always abstains: with a low reward that is a local optimum, where the classes hardly train."""
    for head in heads:
        fraction = compute_abstention_rate(head, outputs) or 0
        if fraction >= _COLLAPSE_RATE and len(outputs[head.node]) >= _MIN_COLLAPSE_ROWS:
            log.warning(
                f"{head.name}: the model abstains on everything ({fraction:.0%} of the rows), so it may have stopped "
                f"learning its classes. Train with a reward above {head.reward:g}, or a longer --warmup-epochs."
            )


def _evaluate_ranking(scores: Array, correct: Array, percents: Sequence[float]) -> _Entry:
    curve = risk_coverage(scores, correct)
    points = {f"{percent:g}": curve.find_point_index(percent / 100) for percent in percents}
    coverage, risk = curve.coverage, curve.risk
    at = {key: {"coverage": float(coverage[point]), "error": float(risk[point])} for key, point in points.items()}
    return {"aurc": curve.aurc, "augrc": curve.augrc, "at": at}


def _evaluate_thresholds(selection: ScoreSelection, scores: Array, correct: Array, percents: Sequence[float]) -> _Entry:
    thresholds = {f"{percent:g}": selection.get_threshold(percent / 100) for percent in percents}
    return {key: _evaluate_mask(scores >= value, correct) for key, value in thresholds.items() if value is not None}
