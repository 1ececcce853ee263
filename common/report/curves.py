"""Risk-coverage curves for the report. Large splits are subsampled."""

from collections.abc import Sequence

import numpy as np

from common.certification.certificate import AcceptanceRule, Certificate, RuleScoreName, compute_rule_score
from common.certification.coverage_metrics import ABSTENTION
from common.certification.tables import format_rule_advice
from common.config.abstention import DEFAULT_COVERAGES
from common.metrics.classification import Metrics
from common.metrics.confidence import DEFAULT_SCORE, compare_with_labels, get_score_names
from common.metrics.coverage import risk_coverage
from common.model.heads import Head
from common.report.data import MAX_TABLE_ROWS, CertificateSummary, CertifiedLine, Curve
from common.utils.arrays import Arrays, create_rng

_MAX_LOGITS, _MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE = 2_000_000, 2_000, 50_000
# Below this coverage, one error among a few rows would set the scale of the whole chart.
_COVERAGES = np.linspace(0.05, 1, 96)


def compute_head_curves(
    heads: Sequence[Head], outputs: Arrays, labels: Arrays, metrics: Metrics
) -> tuple[list[Curve], int | None]:
    """Returns a curve per head (per score, for a single head with a reward), and the sample size if subsampled."""
    outputs, labels, sample_size = _subsample_rows(heads, outputs, labels)
    curves = []
    for head in heads:
        selected_score = metrics[head.name].get(ABSTENTION, {}).get("score", DEFAULT_SCORE)
        other_scores = get_score_names(head) if head.reward and len(heads) == 1 else ()
        for score in dict.fromkeys([selected_score, *other_scores]):
            curves.append(_compute_curve(head.name, score, [head], outputs, labels, rule=None))
    return [curve for curve in curves if curve], sample_size


def summarize_certificate(
    heads: Sequence[Head], certificate: Certificate, labels: Arrays, outputs: Arrays
) -> CertificateSummary:
    """Returns each rule with its risk-coverage curve and its operating point on these rows."""
    groups = {"Whole row": list(heads)} if certificate.whole_row else {head.name: [head] for head in heads}
    rules = {name: certificate.heads[group[0].name] for name, group in groups.items()}
    accepted = {name: rule.accepted / max(rule.rows, 1) for name, rule in rules.items()}
    listed = list(groups)[:MAX_TABLE_ROWS]
    outputs, labels, sample_size = _subsample_rows([head for name in listed for head in groups[name]], outputs, labels)
    lines = []
    for name in listed:
        rule = rules[name]
        curve = _compute_curve(name, rule.score, groups[name], outputs, labels, rule)
        advice = None if rule.certified else format_rule_advice(rule)
        lines.append(CertifiedLine(name, accepted[name], rule.bound, advice, curve))
    passed, coverage = sum(rule.certified for rule in rules.values()), float(np.mean(list(accepted.values())))
    return CertificateSummary(
        certificate.risk, certificate.confidence, certificate.data, len(rules), passed, coverage, lines, sample_size
    )


def _subsample_rows(heads: Sequence[Head], outputs: Arrays, labels: Arrays) -> tuple[Arrays, Arrays, int | None]:
    labelled_rows = np.flatnonzero(np.any([labels[head.name] >= 0 for head in heads], axis=0))
    sample_size = int(np.clip(_MAX_LOGITS // sum(head.width for head in heads), _MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE))
    if len(labelled_rows) <= sample_size:
        return outputs, labels, None
    rows = create_rng(0, "report").choice(labelled_rows, sample_size, replace=False)
    sampled_outputs = {node: outputs[node][rows] for node in {head.node for head in heads}}
    return sampled_outputs, {head.name: labels[head.name][rows] for head in heads}, sample_size


def _compute_curve(
    name: str, score: RuleScoreName, heads: list[Head], outputs: Arrays, labels: Arrays, rule: AcceptanceRule | None
) -> Curve | None:
    is_labelled, correct = compare_with_labels(heads, outputs, labels)
    scores = compute_rule_score(heads, outputs, score)[is_labelled]
    if not is_labelled.any():
        return None
    curve = risk_coverage(scores, correct)
    points = np.unique([curve.find_point_index(coverage) for coverage in _COVERAGES])
    coverage, risk = (values[points].round(5).tolist() for values in (curve.coverage, curve.risk))
    errors = [curve.error_at(percent / 100) for percent in DEFAULT_COVERAGES]
    accepted = rule.accepts(scores) if rule else np.zeros(0, bool)
    point = (float(accepted.mean()), float((~correct)[accepted].mean())) if accepted.any() else None
    return Curve(name, score, coverage, risk, errors, curve.aurc, point)
