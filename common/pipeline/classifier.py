"""Inference, evaluation and certification of a stored model on one backend."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from scipy.special import softmax

from common.certification import certificate as certificates
from common.certification.certificate import Certificate
from common.certification.coverage_metrics import add_certified_metrics, add_coverage_metrics, warn_on_collapse
from common.certification.independence import (
    check_calibration_accuracy,
    check_signatures,
    select_calibration_rows,
    select_evaluation_rows,
)
from common.certification.score_selection import load_score_selections
from common.config.abstention import DEFAULT_COVERAGES
from common.config.run import RunConfig
from common.data.bit_depth import resolve_missing_ranges
from common.data.checks import check_table
from common.data.copies import SeenRows, group_copies
from common.data.images import ArrayImages, ImageFiles, Images
from common.data.readers.series_layout import orient_images, orient_sequences
from common.data.splits import TEST
from common.data.table import CheckedTable, Table
from common.metrics.classification import Metrics, compute_metrics
from common.metrics.confidence import check_score_name
from common.metrics.risk_control import check_risk_target
from common.model.labels import encode_split
from common.model.model import Model
from common.model.run_files import SEEN_FILE
from common.preparation.assigned_splits import select_scored_rows
from common.preparation.data_files import read_inference_data
from common.preparation.label_summary import collect_label_warnings, format_heads
from common.preparation.seen_rows import load_format_1_digests, recover_seen_rows
from common.report import add_certificate_to_report, check_report_directory, write_report
from common.runtime.inference import create_input_loader, create_predictor, get_inference_batch_size, predict_rows
from common.runtime.protocol import Backend, Runtime
from common.utils.arrays import Array
from common.utils.console import log
from common.utils.errors import TercetError, translate_memory_errors

LabelledData: TypeAlias = Table | str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Data: TypeAlias = LabelledData | Array | Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class Prediction:
    """One head's predictions for N inputs.

    Attributes:
        labels: N class names, spelled as in the training data.
        confidence: N probabilities of the predicted class.
        probabilities: N×classes, in the order of `classes`.
        logits: Raw network outputs. A multi-hot label has one column; a head with a reward has an extra last one.
        accepted: N booleans that mark the rows that need no review, or None if the model is not certified.
    """

    classes: tuple[str, ...]
    labels: list[str]
    confidence: Array
    probabilities: Array
    logits: Array
    accepted: Array | None = None


class Classifier:
    """A loaded model, as returned by `recipes.load`.

    Attributes:
        score_selections: By head name, the confidence score that was selected on validation data.
        certificate: The certificate in the model directory, if it is valid for this model and precision.
    """

    @translate_memory_errors()
    def __init__(
        self,
        model: Model,
        backend: Backend,
        runtime: Runtime,
        directory: Path | None = None,
        batch_size: int | None = None,
    ) -> None:
        self.model, self._directory, self._precision = model, directory, runtime.precision
        self.score_selections = load_score_selections(directory, model.heads) if directory else {}
        self.certificate = certificates.load_certificate(directory, model, runtime.precision) if directory else None
        self._predict = create_predictor(backend, model.graph, model.weights, runtime)
        self._batch_size = batch_size or get_inference_batch_size(model.graph, runtime)

    @translate_memory_errors()
    def predict(self, data: Data) -> dict[str, Prediction]:
        """Returns each head's predictions, in input order.

        Args:
            data: A data file or directory, a list of image paths, RGB uint8 images (N×H×W×C), float sequences
                (N×T×C, padded at the end with NaN) or float vectors (N×D).
        """
        outputs = self.compute_outputs(data)
        accepted = self.certificate.get_accepted_masks(self.model.heads, outputs) if self.certificate else {}
        predictions = {}
        for head in self.model.heads:
            logits, class_logits = head.get_logits(outputs), head.get_softmax_logits(outputs)
            labels = [head.classes[index] for index in class_logits.argmax(axis=1)]
            probabilities = softmax(class_logits, axis=1)
            predictions[head.name] = Prediction(
                head.classes, labels, probabilities.max(axis=1), probabilities, logits, accepted.get(head.name)
            )
        return predictions

    @translate_memory_errors()
    def evaluate(
        self,
        data: LabelledData,
        coverage: Sequence[float] = DEFAULT_COVERAGES,
        *,
        report: str | os.PathLike[str] | None = None,
    ) -> Metrics:
        """Returns each head's metrics, in the format of `metrics.json`.

        Args:
            data: Labelled rows. Copies of training and validation rows are left out, unless all rows are such copies.
            coverage: The percentages of most confident rows at which to report the error rate.
            report: A directory to write `report.html` in.
        """
        if invalid := [percent for percent in coverage if not 0 < percent <= 100]:
            raise TercetError(f"Expected each coverage in percent, above 0 and at most 100, got {invalid[0]:g}.")
        if report:
            check_report_directory(Path(report).expanduser(), "report directory")
        table = select_evaluation_rows(_load_checked_table(data, self._directory), self._seen_rows)
        split = encode_split(table, self.model.heads, self.model.columns)
        table, labels = split.table, split.labels
        for warning in collect_label_warnings(self.model.heads, split):
            log.warning(warning)
        heads, outputs = self.model.heads, self.compute_outputs(table)
        metrics = compute_metrics(heads, outputs, labels)
        warn_on_collapse(heads, outputs)
        if coverage:
            add_coverage_metrics(metrics, heads, outputs, labels, self.score_selections, coverage)
        if self.certificate:
            add_certified_metrics(metrics, heads, outputs, labels, self.certificate)
        if report:
            scored = {TEST: split}, {TEST: outputs}, {TEST: metrics}
            write_report(Path(report).expanduser(), self.model, *scored, self.certificate, self._directory)
        return metrics

    @translate_memory_errors()
    def certify(
        self,
        data: LabelledData,
        risk: float,
        confidence: float = 0.95,
        *,
        whole_row: bool = False,
        score: str = "auto",
        skip_seen: bool = False,
        exact_copies_only: bool = False,
    ) -> Certificate:
        """Fits each head's threshold and saves the certificate, which later calls to `predict` apply.

        Args:
            data: Labelled rows that the model has not seen, sampled from the deployment distribution.
            risk: The maximum error rate among accepted rows.
            confidence: The probability with which that bound holds.
            whole_row: Accept or review whole rows, which count as errors if any head is.
            score: The ranking score. `auto` uses the one selected on validation data.
            skip_seen: Skip rows that trained or validated the model, instead of raising TercetError.
            exact_copies_only: Do not search for re-encoded, resized or rounded copies. The certificate records this.
        """
        heads, directory = self.model.heads, self._directory
        check_risk_target(risk, confidence)
        check_score_name(heads, score)
        if whole_row and score != "auto":
            raise TercetError("--whole-row uses a score of its own. Omit --score or --whole-row.")
        if directory is None:
            raise TercetError("Expected a model directory for the certificate. Create one with `tercet convert`.")
        digest = certificates.compute_model_digest(directory, self.model)
        seen = SeenRows.from_digests(self.model.seen_digests) if exact_copies_only else self._seen_rows
        table = select_calibration_rows(_load_checked_table(data, self._directory), seen, skip_seen=skip_seen)
        if not exact_copies_only:
            check_signatures(seen, load_format_1_digests(directory), directory)
        split = encode_split(table, heads, self.model.columns)
        log.info(format_heads(heads, split, self.model.columns))
        table, labels = split.table, certificates.select_certifiable_labels(heads, split, whole_row=whole_row)
        for warning in collect_label_warnings(heads, split):
            log.warning(warning)
        warn_on_collapse(heads, outputs := self.compute_outputs(table))
        if not (exact_copies_only or seen.has_signature.all()):
            check_calibration_accuracy(compute_metrics(heads, outputs, labels), directory)
        target: dict[str, Any] = {"risk": risk, "confidence": confidence, "whole_row": whole_row}
        groups = table.digests if exact_copies_only else group_copies(table)
        rules = certificates.fit_rules(heads, outputs, labels, groups, self.score_selections, score=score, **target)
        if exact_copies_only or not seen.has_signature.all():
            target["assumptions"] = certificates.EXACT_COPIES_ASSUMPTIONS
        source = os.fsencode(table.source.name).decode(errors="backslashreplace")
        certificate = Certificate(heads=rules, model=digest, precision=self._precision, data=source, **target)
        certificates.save_certificate(certificate, directory)
        self.certificate = certificate
        add_certificate_to_report(directory, heads, certificate, labels, outputs)
        return certificate

    def compute_outputs(self, data: Data) -> dict[str, Array]:
        """Returns the graph's outputs by node."""
        model, table = self.model, self._to_table(data)
        if model.image:
            model = replace(model, image=replace(model.image, resize=resolve_missing_ranges(model.image.resize, table)))
        return predict_rows(self._predict, create_input_loader(model, table), len(table), self._batch_size)

    @cached_property
    def _seen_rows(self) -> SeenRows:
        is_stored = self._directory and (self._directory / SEEN_FILE).exists()
        return recover_seen_rows(self._directory) if self._directory and is_stored else self.model.seen

    def _to_table(self, data: Data) -> Table:
        if isinstance(data, Table):
            return data
        if isinstance(data, str | os.PathLike):
            return read_inference_data([Path(data)], RunConfig(), self._directory, load_labels=False)
        inputs = self._validate_array(data) if isinstance(data, np.ndarray) else _to_image_files(data)
        if not len(inputs):
            raise TercetError("Expected at least one input to predict, got no rows.")
        items = [str(row) for row in range(len(inputs))]
        return Table(Path("input"), items, np.zeros(len(inputs), int), inputs, (), has_header=False)

    def _validate_array(self, array: Array) -> Images | Array:
        kind = self.model.input_kind
        if kind == "sequence":
            array = orient_sequences(array, self.model.graph.input_shape[-1])
        if kind == "image":
            array = orient_images(array)
            # A rank-3 array is ambiguous: one colour image or several greyscale images.
            if array.ndim != 4 or array.dtype != np.uint8 or array.shape[3] not in (1, 3, 4):
                raise TercetError(f"Expected uint8 images N×H×W×C, got {array.dtype} of shape {array.shape}.")
            return ArrayImages(array)
        if array.ndim != len(self.model.graph.input_shape) + 1:
            expected_shape = "N×T×C" if kind == "sequence" else "N×D"
            raise TercetError(f"Expected {expected_shape} values, got the shape {array.shape}.")
        values = array.astype(np.float32)
        padding = np.isnan(values).all(axis=-1, keepdims=True) & (kind == "sequence")
        has_misplaced_padding = padding[:, 0].any() or (padding[:, :-1] > padding[:, 1:]).any()
        if has_misplaced_padding or not (np.isfinite(values) | padding).all():
            raise TercetError("Expected finite values. NaN may only pad the end of a sequence.")
        return values


def _to_image_files(items: Iterable[str | os.PathLike[str]]) -> ImageFiles:
    try:
        return ImageFiles(items)
    except TypeError as error:
        raise TercetError(f"Expected paths, or images stacked as one uint8 array N×H×W×C: {error}.") from error


def _load_checked_table(data: LabelledData, directory: Path | None) -> CheckedTable:
    paths: Sequence[Any] = data if isinstance(data, list | tuple) and data else [data]
    if not isinstance(data, Table) and not all(isinstance(path, str | os.PathLike) for path in paths):
        raise TercetError(f"Expected the path of labelled data, got {type(data).__name__}. Save arrays as .npz.")
    if isinstance(data, Table):
        table = select_scored_rows(data)
    else:
        table = read_inference_data([Path(path).expanduser() for path in paths], RunConfig(), directory)
    return table if isinstance(table, CheckedTable) else check_table(table)
