"""Fits, applies, saves and loads a model's certificate."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np
from pydantic import BaseModel, ConfigDict

from common.certification.score_selection import ScoreSelections, get_score_selection
from common.config.abstention import ScoreName
from common.config.loading import validate_json
from common.data.splits import Split
from common.data.table import MISSING
from common.metrics.confidence import compare_with_labels, compute_head_score, compute_row_score
from common.metrics.risk_control import Threshold, certify_threshold
from common.model.heads import Head
from common.model.labels import count_observed_classes
from common.model.model import Model
from common.model.run_files import MODEL_DESCRIPTION_FILE, WEIGHTS_FILE
from common.utils.arrays import Array, Arrays, compute_sha256
from common.utils.console import log
from common.utils.errors import TercetError
from common.utils.files import read_bytes, write_json
from common.utils.outputs import write_output

CERTIFICATE_FILE, PREVIOUS_CERTIFICATE_FILE = "certificate.json", "certificate.previous.json"
_INDEPENDENCE = "They had no part in training or choosing the model or its score. "
COPIES_ASSUMPTION = _INDEPENDENCE + (
    "Exact, re-encoded, resized and rounded copies of rows that Tercet used were searched for and excluded. Crops, "
    "mirror images, very small copies and rows that trained a pretrained or imported network cannot be detected."
)
EXACT_COPIES_ASSUMPTION = _INDEPENDENCE + (
    "Only exact copies of rows that Tercet used were excluded. A re-encoded, resized or rounded copy voids this."
)
ASSUMPTIONS = (
    "The calibration rows were drawn independently from the same source as the rows to come. A shift voids this.",
    "Their labels are right, and whether a label is missing has nothing to do with the model's answer.",
    COPIES_ASSUMPTION,
    "The risk is an average over all accepted rows, not a bound for one row, one class or one batch.",
    "The confidence holds for each head on its own, unless whole_row is true, and for one attempt on these rows.",
    "The weights, the preprocessing and the precision stay as they are.",
)
EXACT_COPIES_ASSUMPTIONS = tuple(EXACT_COPIES_ASSUMPTION if text == COPIES_ASSUMPTION else text for text in ASSUMPTIONS)

# A logit differs by about 1e-5 between backends and batch sizes, and by less after normalisation.
_SCORE_TOLERANCE, _NORMALIZED_SCORE_TOLERANCE = 1e-4, 1e-5

RuleScoreName: TypeAlias = Literal[ScoreName, "row"]


class AcceptanceRule(BaseModel):
    """One head's score name and threshold. `common.metrics.Threshold` documents the other fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    score: RuleScoreName
    certified: bool
    threshold: float | None
    rows: int
    accepted: int
    errors: int
    bound: float | None
    more_labels: int | None

    def accepts(self, scores: Array) -> Array:
        return Threshold(**self.model_dump(exclude={"score"})).accepts(scores)


class Certificate(BaseModel):
    """With probability `confidence`, the error rate among the rows that a certified head accepts is at most `risk`.

    Attributes:
        whole_row: The heads share one rule, and a row is incorrect if any of its heads is.
        heads: The rules, by head name.
        model: The SHA-256 of the weights, the graph, the heads and the preprocessing.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1] = 1
    risk: float
    confidence: float
    whole_row: bool
    heads: dict[str, AcceptanceRule]
    model: str
    precision: str
    data: str
    assumptions: tuple[str, ...] = ASSUMPTIONS

    @property
    def certified(self) -> bool:
        """Whether any head is certified."""
        return any(rule.certified for rule in self.heads.values())

    def get_accepted_masks(self, heads: Sequence[Head], outputs: Arrays) -> dict[str, Array]:
        """Returns, by head name, the mask of the rows that need no review. An uncertified head accepts none."""
        row_scores = compute_row_score(heads, outputs) if self.whole_row else np.zeros(0)
        masks = {}
        for head in heads:
            rule = self.heads[head.name]
            scores = row_scores if rule.score == "row" else compute_head_score(head, outputs, rule.score)
            masks[head.name] = rule.accepts(scores)
        return masks


def select_certifiable_labels(heads: Sequence[Head], split: Split, *, whole_row: bool) -> dict[str, Array]:
    """Returns the labels without those of heads with one observed class, on which a constant answer has no errors.

    With `whole_row`, such a head keeps its labels if no row lacks one, as for a rare tag among others.

    Raises:
        TercetError: No head has two observed classes, or `whole_row` is set and such a head has missing labels.
    """
    labels = dict(split.labels)
    class_counts = {head.name: count_observed_classes(labels[head.name]) for head in heads}
    for name in [name for name, count in class_counts.items() if count == 1]:
        missing_count = np.count_nonzero(labels[name] == MISSING)
        message = f"{split.table.source}: expected two or more classes for {name!r}, got one class"
        message += f" and {missing_count:,} missing labels" * bool(missing_count)
        if max(class_counts.values()) == 1 or (whole_row and missing_count):
            raise TercetError(f"{message}. Certify on rows of every class, with 0 for no.")
        if not whole_row:
            log.warning(f"{message}, so this head is not certified.")
            labels[name] = np.full_like(labels[name], MISSING)
    return labels


def fit_rules(
    heads: Sequence[Head],
    outputs: Arrays,
    labels: Arrays,
    digests: Array,
    selections: ScoreSelections,
    *,
    risk: float,
    confidence: float,
    whole_row: bool = False,
    score: str = "auto",
) -> dict[str, AcceptanceRule]:
    """Certifies each head on its labelled rows or, with `whole_row`, all heads jointly on the fully labelled rows.

    Rows with equal `digests` are copies: they count once if they are correct, and every time if they are not.
    """
    if duplicate_count := len(digests) - len(np.unique(digests)):
        log.warning(f"{duplicate_count:,} rows repeat an input. They are not independent, so only their errors count.")

    def fit_rule(rule_heads: Sequence[Head], name: RuleScoreName) -> AcceptanceRule:
        is_labelled, correct = compare_with_labels(rule_heads, outputs, labels)
        scores = compute_rule_score(rule_heads, outputs, name)[is_labelled]
        is_first_copy = np.zeros(len(correct), bool)
        is_first_copy[np.flatnonzero(correct)[np.unique(digests[is_labelled][correct], return_index=True)[1]]] = True
        tolerance = _NORMALIZED_SCORE_TOLERANCE if name == "max_logit" else _SCORE_TOLERANCE
        threshold = certify_threshold(scores, correct, risk, confidence, sample_mask=is_first_copy, tolerance=tolerance)
        return AcceptanceRule(score=name, **vars(threshold))

    if whole_row:
        return dict.fromkeys((head.name for head in heads), fit_rule(heads, "row"))
    return {head.name: fit_rule([head], get_score_selection(head, selections, score).score) for head in heads}


def compute_rule_score(heads: Sequence[Head], outputs: Arrays, name: RuleScoreName) -> Array:
    """Returns the joint score of `heads` if `name` is "row", and otherwise the score `name` of the only head."""
    return compute_row_score(heads, outputs) if name == "row" else compute_head_score(heads[0], outputs, name)


def compute_model_digest(directory: Path, model: Model) -> str:
    """Returns the SHA-256 of the model loaded from `directory`. It does not depend on file formatting."""
    if not all((directory / name).exists() for name in (MODEL_DESCRIPTION_FILE, WEIGHTS_FILE)):
        raise TercetError(f"{directory}: the run is unfinished, so its weights will change. Finish it with --resume.")
    description = json.loads((directory / MODEL_DESCRIPTION_FILE).read_bytes())
    weights = [model.weights[name] for name in sorted(model.weights)]
    return compute_sha256(json.dumps(description, sort_keys=True), weights)


def save_certificate(certificate: Certificate, directory: Path) -> None:
    """Replaces any previous certificate, even if this one certifies nothing, and keeps a backup of it."""
    if (path := directory / CERTIFICATE_FILE).exists():
        with write_output(directory / PREVIOUS_CERTIFICATE_FILE) as temporary_path:
            temporary_path.write_bytes(path.read_bytes())
    write_json(path, certificate.model_dump(mode="json"))


def load_certificate(directory: Path, model: Model, precision: str) -> Certificate | None:
    """Returns the certificate in `directory`, or None if it is missing or is for another model or `precision`.

    Raises:
        TercetError: The file is unreadable or invalid.
    """
    if not (path := directory / CERTIFICATE_FILE).exists():
        return None
    certificate = validate_json(Certificate, read_bytes(path), path, " Delete the file, and certify again.")
    head_names = {head.name for head in model.heads}
    if certificate.model != compute_model_digest(directory, model) or set(certificate.heads) != head_names:
        log.warning(f"{path} was made for other weights or preprocessing, so it is not used. Certify again.")
    elif certificate.precision != precision:
        log.warning(f"{path} holds for --precision {certificate.precision}, so it is not used with {precision}.")
    else:
        return certificate
    return None
