"""Selects each head's confidence score, and its threshold for any coverage, on the validation split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from common.config.abstention import ScoreName
from common.metrics.confidence import DEFAULT_SCORE, compare_with_labels, compute_head_score, get_score_names
from common.metrics.coverage import risk_coverage
from common.model.heads import Head
from common.model.serialization import load_model_arrays
from common.utils.arrays import Array, Arrays
from common.utils.files import save_arrays

SCORE_SELECTIONS_FILE = "abstention.safetensors"


@dataclass(frozen=True)
class ScoreSelection:
    """A head's score name, and that score's values on the validation rows in descending order."""

    score: ScoreName
    validation_scores: Array

    def get_threshold(self, coverage: float) -> float | None:
        """Returns the lowest accepted score at `coverage` (a fraction), or None without validation rows."""
        if not (row_count := len(self.validation_scores)):
            return None
        return -np.inf if coverage == 1 else float(self.validation_scores[max(round(coverage * row_count), 1) - 1])


ScoreSelections: TypeAlias = Mapping[str, ScoreSelection]


def get_score_selection(head: Head, selections: ScoreSelections, requested: str = "auto") -> ScoreSelection:
    """Returns the head's entry in `selections`, unless `requested` names another score that the head has."""
    stored = selections.get(head.name, ScoreSelection(DEFAULT_SCORE, np.zeros(0)))
    override = next((score for score in get_score_names(head) if score == requested != stored.score), None)
    return ScoreSelection(override, np.zeros(0)) if override else stored


def select_score(head: Head, outputs: Arrays, labels: Arrays, requested: str = "auto") -> ScoreSelection:
    """Selects the score with the lowest AUGRC, which is less sensitive than AURC to a few confident errors."""
    is_labelled, correct = compare_with_labels([head], outputs, labels)
    if not is_labelled.any():
        return get_score_selection(head, {}, requested)
    names = [score for score in get_score_names(head) if score == requested] or get_score_names(head)
    scores = {name: compute_head_score(head, outputs, name)[is_labelled] for name in names}
    best = min(names, key=lambda name: round(risk_coverage(scores[name], correct).augrc, 12))
    return ScoreSelection(best, np.sort(scores[best])[::-1])


def save_score_selections(selections: ScoreSelections, directory: Path) -> None:
    arrays = {f"{selection.score}/{head}": selection.validation_scores for head, selection in selections.items()}
    save_arrays(arrays, directory / SCORE_SELECTIONS_FILE)


def load_score_selections(directory: Path, heads: Sequence[Head]) -> dict[str, ScoreSelection]:
    arrays = load_model_arrays(path) if (path := directory / SCORE_SELECTIONS_FILE).exists() else {}
    return {
        head.name: ScoreSelection(score, arrays[key])
        for head in heads
        for score in get_score_names(head)
        if (key := f"{score}/{head.name}") in arrays
    }
