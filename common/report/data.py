"""The report's data. It is stored as JSON, keyed by field name, so that the page can be rendered without the dataset.

Its size does not grow with the number of rows, classes or heads.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from common.model.run_files import REPORT_DATA_FILE
from common.utils.outputs import write_output_text

# Limits on the rows of a table, the plotted heads, and the classes in a confusion matrix or a table.
MAX_TABLE_ROWS, MAX_PLOTTED, MAX_CLASSES = 60, 8, 40


@dataclass(frozen=True)
class HeadSummary:
    """The metrics of one head, or their means over all heads. `others` has the accuracy on the other splits."""

    name: str
    count: int
    accuracy: float | None
    mean_class_accuracy: float | None
    f1: float | None
    average_precision: float | None
    unadapted_accuracy: float | None
    others: dict[str, float | None]


@dataclass(frozen=True)
class Curve:
    """A subsampled risk-coverage curve.

    Attributes:
        errors: The risk at each of `DEFAULT_COVERAGES`.
        point: The coverage and risk of a certificate's rule.
    """

    name: str
    score: str
    coverage: list[float]
    risk: list[float]
    errors: list[float]
    aurc: float
    point: tuple[float, float] | None = None


@dataclass(frozen=True)
class ConfusionMatrix:
    """Row counts by label and prediction.

    Attributes:
        counts: Shape (classes, classes + 1). The last column counts predictions of the omitted classes.
        left_out: The number of omitted classes.
        pairs: The most frequent errors, as (label, prediction, count).
    """

    classes: list[str]
    counts: list[list[int]]
    left_out: int
    pairs: list[tuple[str, str, int]]


@dataclass(frozen=True)
class Mistake:
    """A misclassified row. `answer` is the predicted class, and `picture` a thumbnail's data URL."""

    item: str
    label: str
    answer: str
    confidence: float
    picture: str | None


@dataclass(frozen=True)
class HeadDetail:
    name: str
    count: int
    wrong: int
    confusion: ConfusionMatrix
    mistakes: list[Mistake]


@dataclass(frozen=True)
class SplitResults:
    """The results on the main split.

    Attributes:
        seen: The number of its rows that were used to train, adapt or validate the model.
        heads: The model's head count. If `listed` or `details` is truncated, it has the heads with the lowest F1.
        curves: One per head in `details` or, for a single head that can abstain, one per score.
        sample: The number of rows sampled for the curves, or None if all rows were used.
    """

    split: str
    source: str
    seen: int
    heads: int
    exact_match: float | None
    mean: HeadSummary
    listed: list[HeadSummary]
    details: list[HeadDetail]
    curves: list[Curve]
    sample: int | None
    majority_warning: str | None = None


@dataclass(frozen=True)
class CertifiedLine:
    """One rule of a certificate. `accepted` and `bound` are from its calibration rows."""

    name: str
    accepted: float
    bound: float | None
    advice: str | None
    curve: Curve | None


@dataclass(frozen=True)
class CertificateSummary:
    """A certificate, with curves from its calibration rows if `calibration`, else from the evaluated rows.

    Attributes:
        rules: The number of rules, of which `passed` are certified.
        accepted: The mean fraction of the calibration rows that the rules accept.
    """

    risk: float
    confidence: float
    data: str
    rules: int
    passed: int
    accepted: float
    lines: list[CertifiedLine]
    sample: int | None
    calibration: bool = False


@dataclass(frozen=True)
class ReportData:
    """The contents of `report.json`.

    Attributes:
        origin: The model's directory, if the report is in another one.
        nodes: The heads' output nodes, which appear in the names of the losses.
    """

    origin: str | None = None
    nodes: list[str] = field(default_factory=list)
    results: SplitResults | None = None
    certified: CertificateSummary | None = None


def save_report_data(report_data: ReportData, directory: Path) -> None:
    write_output_text(directory / REPORT_DATA_FILE, json.dumps(asdict(report_data)))


def load_report_data(directory: Path) -> ReportData:
    """Returns the stored data, or empty data if there is no file, as for an imported model."""
    path = directory / REPORT_DATA_FILE
    return TypeAdapter(ReportData).validate_python(json.loads(path.read_bytes())) if path.exists() else ReportData()
