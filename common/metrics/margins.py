"""Logit margins on held-out rows. A run stores them, so that a later run can detect a distribution shift."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.data.splits import Split
from common.data.splitting import sample_rows
from common.model.heads import Head
from common.model.serialization import load_model_arrays
from common.utils.arrays import Array, Arrays, add_prefix, strip_prefix
from common.utils.errors import TercetError
from common.utils.files import save_arrays

MARGINS_FILE = "margins.safetensors"
MAX_REFERENCE_ROWS = 512


@dataclass(frozen=True)
class MarginReference:
    """A head's predicted class, margin and correctness (`right`) per held-out source row. The fields name arrays."""

    predicted: Array
    margins: Array
    right: Array

    @classmethod
    def from_logits(cls, logits: Array, labels: Array) -> "MarginReference":
        logits, labels = logits[labels >= 0], labels[labels >= 0]
        return cls(logits.argmax(axis=1), compute_margins(logits), logits.argmax(axis=1) == labels)


def save_margin_references(heads: Sequence[Head], split: Split, outputs: Arrays, seed: int, directory: Path) -> None:
    """Stores each softmax head's `MarginReference` for a sample of `split`, given the outputs on all its rows."""
    rows = sample_rows(split, MAX_REFERENCE_ROWS, seed)
    arrays: dict[str, Array] = {}
    for head in heads:
        if head.kind == "softmax":
            logits, labels = head.get_softmax_logits(outputs)[rows], split.labels[head.name][rows]
            arrays |= add_prefix(head.name, vars(MarginReference.from_logits(logits, labels)))
    if arrays:
        save_arrays(arrays, directory / MARGINS_FILE)


def load_margin_references(directory: Path, head_names: list[str]) -> dict[str, MarginReference]:
    """Returns the references stored in `directory`, by head name. Heads without one are omitted."""
    path = directory / MARGINS_FILE
    stored: Arrays = load_model_arrays(path) if path.is_file() else {}
    references = {}
    for name in head_names:
        if arrays := {key: a for key, a in strip_prefix(name, stored).items() if "/" not in key}:
            if arrays.keys() != {"predicted", "margins", "right"} or len({a.shape for a in arrays.values()}) > 1:
                raise TercetError(f"{path}: expected three arrays of one length for {name!r}. Delete the file.")
            references[name] = MarginReference(**arrays)
    return references


def compute_margins(logits: Array) -> Array:
    """Returns the largest minus the second largest logit of each row: (rows, classes) -> (rows,)."""
    top = np.partition(logits, -2, axis=1)
    return top[:, -1] - top[:, -2]
