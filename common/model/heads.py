"""Heads: the tasks that a model predicts, and the graph outputs that hold their logits."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from common.utils.arrays import Array, Arrays, T


@dataclass(frozen=True)
class LabelEncoding:
    """How a head reads label cells. It is inferred from the training data and applies to every other file.

    Attributes:
        missing: Further values that mean no label (`--missing-values`).
        blank_is_no: Whether a blank cell is the negative class instead of a missing label.
        ignore_case: Whether `men` is read as the class `Men`.
        tag: If set, the class is 1 where the cell lists this tag, and 0 otherwise.
        separators: The characters between the tags of a cell.
        one_hot_columns: If set, the labels are in these columns. Maps each column's name to its class.
        no_values: Cells such as `NA` that stand for the blanks of a column that marks only yes.
    """

    missing: tuple[str, ...] = ()
    blank_is_no: bool = False
    ignore_case: bool = True
    tag: str | None = None
    separators: str = ""
    one_hot_columns: dict[str, str] = field(default_factory=dict)
    no_values: tuple[str, ...] = ()


@dataclass(frozen=True)
class Head:
    """One classification task.

    Attributes:
        name: The name in metrics and predictions.
        kind: `softmax` over the classes, or `sigmoid` for one multi-hot label with one logit and two classes.
        classes: Class names, spelled as in the training file.
        column: The label column that the head trains on.
        node: The graph output that holds its logits. All sigmoid heads use the same output.
        offset: A sigmoid head's index in that output.
        weight: The weight of its loss.
        reward: The gambler's reward. If set, the output ends with an abstention logit.
        threshold: If set, the class is 1 where the column's value is above it, and 0 otherwise.
        mapping: Maps the column's values to this head's classes. None marks a value as unlabelled.
        numbered: Whether `classes` is ordered by class index, so that the numeric labels of a `.lst` apply.
        encoding: None reads cells as format 1 did: exactly as spelled, with blank and -1 as missing labels.
    """

    name: str
    kind: Literal["softmax", "sigmoid"]
    classes: tuple[str, ...]
    column: str
    node: str
    offset: int = 0
    weight: float = 1.0
    reward: float | None = None
    threshold: float | None = None
    mapping: dict[str, str | None] | None = None
    numbered: bool = False
    encoding: LabelEncoding | None = None

    @property
    def is_tag(self) -> bool:
        """Whether a row states only the presence of the label, so that several rows of one input add up."""
        return self.encoding is not None and (self.encoding.tag is not None or self.encoding.blank_is_no)

    @property
    def width(self) -> int:
        """The number of logits, including the abstention logit."""
        return 1 if self.kind == "sigmoid" else len(self.classes) + bool(self.reward)

    def get_logits(self, outputs: Mapping[str, T]) -> T:
        """Returns this head's logits, N×`width`, from the graph's outputs."""
        return outputs[self.node][:, self.offset : self.offset + 1] if self.kind == "sigmoid" else outputs[self.node]

    def get_class_logits(self, outputs: Mapping[str, T]) -> T:
        """Returns the logits without the abstention logit, which only the gambler's loss may use."""
        return outputs[self.node][:, : len(self.classes)] if self.reward else self.get_logits(outputs)

    def get_softmax_logits(self, outputs: Arrays) -> Array:
        """Returns N×classes logits for either kind of head, using sigmoid(z) = softmax(0, z)[1]."""
        logits = self.get_class_logits(outputs)
        return np.concatenate([np.zeros_like(logits), logits], axis=1) if self.kind == "sigmoid" else logits
