"""The `Split` type, and the names of the splits of a run."""

from dataclasses import dataclass, field

from common.data.table import CheckedTable
from common.utils.arrays import Arrays, compute_sha256

TRAIN, VAL, TEST, TARGET, LABELLED = "train", "val", "test", "target", "labelled"
SPLIT_DESCRIPTIONS = {
    TRAIN: "training data",
    VAL: "validation data",
    TEST: "test data",
    TARGET: "target data",
    LABELLED: "labelled target data",
}


@dataclass(frozen=True)
class Split:
    """A table, with an array of labels or targets per head name."""

    table: CheckedTable
    labels: Arrays = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.table)


def compute_split_fingerprint(split: Split) -> str:
    """Returns a SHA-256 hex digest of the inputs, the labels and their order."""
    return compute_sha256("", [split.table.digests, *split.labels.values()])
