"""Runs a model and a reference on the same rows, and measures the differences."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from common.data.table import Table
from common.graph.graph import Graph
from common.interop.mxnet.model_import import set_normalization
from common.model.model import Model
from common.runtime.inference import create_input_loader, create_predictor
from common.runtime.protocol import Backend, Runtime
from common.utils.arrays import Array, Arrays
from common.utils.console import create_progress_bar
from common.verification.reference import MismatchError, Reference, compute_layer_outputs

_Backends = Mapping[str, tuple[Backend, Runtime]]


def max_absolute_difference(actual: Array, expected: Array) -> float:
    """Returns max |actual - expected|, or infinity for a shape mismatch or NaN, so that both exceed any tolerance."""
    if actual.shape != expected.shape:
        return math.inf
    return float(np.nan_to_num(np.abs(actual.astype(np.float64) - expected).max(), nan=math.inf, posinf=math.inf))


def _scale_error(error: float, scale: float) -> float:
    return error / scale if 0 < scale < math.inf else error


@dataclass
class LogitComparison:
    """The differences between one backend's logits and the reference's, accumulated over batches.

    Attributes:
        changed_rows: By row index, (head, expected class, actual class) for the first head whose class changed.
    """

    changed_rows: dict[int, tuple[str, str, str]] = field(default_factory=dict)
    _errors: dict[str, float] = field(default_factory=dict)
    _scales: dict[str, float] = field(default_factory=dict)

    @property
    def absolute_error(self) -> float:
        return max(self._errors.values())

    @property
    def relative_error(self) -> float:
        """The maximum over outputs of the largest absolute error divided by the largest reference logit."""
        return max(_scale_error(error, self._scales[name]) for name, error in self._errors.items())

    def update(self, model: Model, first_row: int, actual: Arrays, expected: Arrays) -> None:
        for name, logits in expected.items():
            self._errors[name] = max(self._errors.get(name, 0), max_absolute_difference(actual[name], logits))
            self._scales[name] = max(self._scales.get(name, 0), float(np.abs(logits).max()))
        for head in model.heads:
            old, new = (head.get_softmax_logits(outputs).argmax(axis=1) for outputs in (expected, actual))
            for row in np.flatnonzero(old != new).tolist():
                change = (head.name, head.classes[old[row]], head.classes[new[row]])
                self.changed_rows.setdefault(first_row + row, change)


@dataclass
class Comparison:
    """The results of a comparison. Each dict is keyed by backend name.

    Attributes:
        on_tensors: With the reference's input tensors, so only the network can differ.
        on_files: With each side's own preprocessing. Empty if the reference uses the model's.
        layer_errors: Each layer's relative error on the first rows, in execution order.
        max_pixel_error: The largest difference between the preprocessed images, on the 0-255 scale.
        mean_pixel_error: The largest per-image mean of that difference.
    """

    on_tensors: dict[str, LogitComparison] = field(default_factory=lambda: defaultdict(LogitComparison))
    on_files: dict[str, LogitComparison] = field(default_factory=lambda: defaultdict(LogitComparison))
    layer_errors: dict[str, dict[str, float]] = field(default_factory=dict)
    max_pixel_error: int = 0
    mean_pixel_error: float = 0


def compare_with_reference(model: Model, table: Table, reference: Reference, backends: _Backends) -> Comparison:
    """Compares `model` on each backend. Raises MismatchError if the input or output shapes differ."""
    _check_io_shapes(model.graph, reference)
    preprocessing, loader = reference.preprocessing, create_input_loader(model, table)
    tensor_model = set_normalization(model, preprocessing.mean, preprocessing.std) if preprocessing else model
    same_normalization = all(np.array_equal(tensor_model.weights[name], model.weights[name]) for name in model.weights)
    tensor_predictors = _create_predictors(tensor_model, backends)
    file_predictors = tensor_predictors if same_normalization else _create_predictors(model, backends)
    result = Comparison()
    start = 0
    with create_progress_bar("Comparing", len(table), "row") as bar:
        for batch in reference.iter_batches():
            inputs = loader.load(np.arange(start, start + len(batch.inputs)), None) if preprocessing else batch.inputs
            if inputs_differ := preprocessing is not None and not np.array_equal(inputs, batch.inputs):
                pixel_errors = np.abs(inputs.astype(np.int16) - batch.inputs).reshape(len(inputs), -1)
                result.max_pixel_error = max(result.max_pixel_error, int(pixel_errors.max()))
                result.mean_pixel_error = max(result.mean_pixel_error, float(pixel_errors.mean(axis=1).max()))
            for name, (backend, runtime) in backends.items():
                outputs = tensor_predictors[name](batch.inputs)
                result.on_tensors[name].update(model, start, outputs, batch.outputs)
                if preprocessing:  # identical inputs need no second forward pass
                    outputs = outputs if same_normalization and not inputs_differ else file_predictors[name](inputs)
                    result.on_files[name].update(model, start, outputs, batch.outputs)
                if batch.layers:
                    layer_outputs = compute_layer_outputs(tensor_model, backend, runtime, batch.inputs)
                    result.layer_errors[name] = _compute_layer_errors(layer_outputs, batch.layers)
            start += len(inputs)
            bar.update(len(inputs))
    return result


def _create_predictors(model: Model, backends: _Backends) -> dict[str, Callable[[Array], Arrays]]:
    return {name: create_predictor(b, model.graph, model.weights, runtime) for name, (b, runtime) in backends.items()}


def _check_io_shapes(graph: Graph, reference: Reference) -> None:
    actual, expected = ({name: g.shapes[name] for name in (g.input, *g.outputs)} for g in (graph, reference.graph))
    if actual != expected:
        raise MismatchError(f"Expected the input and outputs of {reference.name}, {expected}, got {actual}.")


def _compute_layer_errors(actual: Arrays, expected: Arrays) -> dict[str, float]:
    errors = {name: max_absolute_difference(actual[name], expected[name]) for name in actual if name in expected}
    return {name: _scale_error(error, float(np.abs(expected[name]).max())) for name, error in errors.items()}
