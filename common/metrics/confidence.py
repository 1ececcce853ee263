"""Confidence scores; higher is more confident. They stay in log space, so that confident rows do not round to a tie."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import logsumexp

from common.config.abstention import ScoreName
from common.model.heads import Head
from common.utils.arrays import Array, Arrays
from common.utils.errors import TercetError

DEFAULT_SCORE: ScoreName = "softmax"


def get_score_names(head: Head) -> tuple[ScoreName, ...]:
    """Returns the head's score names. With two classes `margin` equals `softmax`, and `max_logit` is constant."""
    abstention_scores: tuple[ScoreName, ...] = ("reservation", "payoff") if head.reward else ()
    multiclass_scores: tuple[ScoreName, ...] = ("margin", "max_logit") if len(head.classes) > 2 else ()
    return (DEFAULT_SCORE, *abstention_scores, *multiclass_scores)


def check_score_name(heads: Sequence[Head], name: str) -> None:
    """Raises TercetError if no head has the score `name`. Heads that lack it keep their selected score."""
    if name != "auto" and not any(name in get_score_names(head) for head in heads):
        available = ", ".join(dict.fromkeys(score for head in heads for score in get_score_names(head)))
        raise TercetError(f"Expected a score that this model has ({available}), got {name}.")


def compute_head_score(head: Head, outputs: Arrays, name: ScoreName) -> Array:
    """Returns float64 scores of shape (rows,). Raises TercetError if a logit is not finite.

    softmax: The log-odds of the predicted class among the classes.
    reservation: The log-odds of not abstaining, which ranks rows as Deep Gamblers does.
    payoff: −log(1 − f_top − f_abstain / reward). For an ideal gambler that sum is the accuracy.
    margin: The largest logit minus the second largest.
    max_logit: The largest logit, once the logits are centred and scaled to length 1 (Cattelan and Silva, 2024).
    """
    if not np.isfinite(head.get_logits(outputs)).all():
        raise TercetError(f"{head.name}: the model's outputs are not finite. Check the scale of the inputs.")
    logits = np.sort(head.get_softmax_logits(outputs).astype(np.float64), axis=1)
    top, others = logits[:, -1], logits[:, :-1]
    if name == "softmax":
        return top - logsumexp(others, axis=1)
    if name == "margin":
        return top - others[:, -1]
    if name == "max_logit":
        centred = logits - logits.mean(axis=1, keepdims=True)
        return centred[:, -1] / np.maximum(np.linalg.norm(centred, axis=1), 1e-30)
    log_class_mass, log_other_mass = logsumexp(logits, axis=1), logsumexp(others, axis=1)
    if not head.reward:
        return log_class_mass - log_other_mass
    abstain_logit = head.get_logits(outputs)[:, -1]
    if name == "reservation":
        return log_class_mass - abstain_logit
    log_abstain_loss = abstain_logit.astype(np.float64) + math.log1p(-1 / head.reward)
    return np.logaddexp(log_class_mass, abstain_logit) - np.logaddexp(log_other_mass, log_abstain_loss)


def compute_row_score(heads: Sequence[Head], outputs: Arrays) -> Array:
    """Returns −log of the expected number of incorrect heads, of shape (rows,)."""
    return -logsumexp([-compute_head_score(head, outputs, "payoff") for head in heads], axis=0)


def is_correct(head: Head, outputs: Arrays, labels: Arrays) -> Array:
    return head.get_softmax_logits(outputs).argmax(axis=1) == labels[head.name]


def compare_with_labels(heads: Sequence[Head], outputs: Arrays, labels: Arrays) -> tuple[Array, Array]:
    """Returns the mask of rows that have every head's label, and for each of those whether all heads are correct."""
    is_labelled = np.all([labels[head.name] >= 0 for head in heads], axis=0)
    return is_labelled, np.all([is_correct(head, outputs, labels) for head in heads], axis=0)[is_labelled]
