"""Formats a comparison as a verdict that attributes any mismatch to the network or to the preprocessing."""

from dataclasses import asdict
from typing import NamedTuple

import numpy as np

from common.data.table import Table
from common.interop.mxnet.model_import import format_resize
from common.model.model import Model
from common.networks import NORMALIZE
from common.utils import console
from common.verification.compare import Comparison, LogitComparison
from common.verification.reference import LegacyPreprocessing, Reference

_COLUMNS = ("backend", "from", "largest logit difference", "relative", "rows changed", "result")
_MAX_LISTED_ROWS = 20
# Builds of libjpeg and OpenCV round some pixels differently, regardless of settings.
# This bounds the per-image mean difference, on the 0-255 scale.
_MAX_ROUNDING_ERROR = 0.5


class _Check(NamedTuple):
    backend: str
    source: str
    logits: LogitComparison
    passed: bool


def format_verdict(
    model: Model, table: Table, reference: Reference, result: Comparison, tolerance: float
) -> tuple[str, bool]:
    """Returns the report text, and whether the model matches the reference within the relative `tolerance`."""
    lines = [f"Reference: {reference.name}, on {len(table):,} rows."]
    if legacy := reference.preprocessing:
        normalization = f"mean {_format_values(legacy.mean)}, std {_format_values(legacy.std)}"
        lines.append(f"Its preprocessing: {format_resize(legacy.image)}; {normalization}.")
    config_changes = _diff_preprocessing(model, legacy) if legacy else []
    has_changed_rows = any(logits.changed_rows for logits in result.on_files.values())
    is_rounding = 0 < result.mean_pixel_error < _MAX_ROUNDING_ERROR and not config_changes and not has_changed_rows
    tensors_match = {name: logits.relative_error <= tolerance for name, logits in result.on_tensors.items()}
    checks = [_Check(name, "identical tensors", result.on_tensors[name], ok) for name, ok in tensors_match.items()]
    for name, logits in result.on_files.items():
        passed = logits.relative_error <= tolerance or (is_rounding and tensors_match[name])
        checks.append(_Check(name, "image files", logits, passed))
    lines += ["", _format_checks(checks), ""]
    if (worst := max(checks, key=lambda check: len(check.logits.changed_rows))).logits.changed_rows:
        lines.append(f"Rows whose class changed on {worst.backend}, from {worst.source}:")
        lines += [*_format_changed_rows(table, worst.logits), ""]
    diagnoses = _diagnose_network(model, reference, result, tolerance)
    inputs_differ = result.max_pixel_error or any(not change.startswith("resize") for change in config_changes)
    if is_rounding:
        summary = f"up to {result.max_pixel_error} of 255 (per-image mean: at most {result.mean_pixel_error:.2g})"
        lines.append(f"Pixels differ by {summary}. That is the image libraries' rounding, and no class changed.")
    elif inputs_differ and any(logits.relative_error > tolerance for logits in result.on_files.values()):
        diagnoses += _diagnose_preprocessing(config_changes, result.max_pixel_error)
    elif config_changes:
        lines.append(f"It makes no difference on these rows, but {'; '.join(config_changes)}.")
    matched = not diagnoses and all(check.passed for check in checks)
    verdict = f"Match: on identical tensors, all logits and layers agree within {tolerance:g} (relative)."
    return "\n".join([*lines, *diagnoses, verdict if matched else "Mismatch."]), matched


def _format_checks(checks: list[_Check]) -> str:
    rows = []
    for backend, source, logits, passed in checks:
        errors = (f"{logits.absolute_error:.1e}", f"{logits.relative_error:.1e}")
        rows.append((backend, source, *errors, len(logits.changed_rows), "match" if passed else "MISMATCH"))
    return console.format_table(_COLUMNS, rows)


def _format_values(values: tuple[float, ...]) -> str:
    return " ".join(f"{value:.7g}" for value in values)


def _format_changed_rows(table: Table, logits: LogitComparison) -> list[str]:
    changes = sorted(logits.changed_rows.items())
    listed, omitted_count = changes[:_MAX_LISTED_ROWS], len(changes) - _MAX_LISTED_ROWS
    lines = [f"  {table.items[row]}: {head} was {old}, is {new}" for row, (head, old, new) in listed]
    return lines + [f"  ... and {omitted_count:,} more"] * (omitted_count > 0)


def _diagnose_network(model: Model, reference: Reference, result: Comparison, tolerance: float) -> list[str]:
    """Describes the first diverging layer. A changed node attribute counts even if its error is within `tolerance`."""
    reference_nodes = {node.name: asdict(node) for node in reference.graph.nodes}
    for node in model.graph.nodes:
        expected = reference_nodes.get(node.name, {})
        attrs = asdict(node)
        diffs = [f"{k} is {v}, and should be {expected[k]}" for k, v in attrs.items() if expected.get(k, v) != v]
        errors = {name: layers.get(node.name, 0) for name, layers in result.layer_errors.items()}
        exceeded = [f"{error:.1e} on {name}" for name, error in errors.items() if error > tolerance]
        if diffs or exceeded or not expected:
            summary = f", by {', '.join(exceeded)}" if exceeded else ""
            cause = "; ".join(diffs) or "attributes are the same, so its weights or the arithmetic differ"
            cause = f"Its {cause}" if expected else "It is missing from the reference"
            return [f"The network differs. First diverging layer: {node.name} ({node.kind}){summary}. {cause}."]
    if any(logits.relative_error > tolerance for logits in result.on_tensors.values()):
        return ["The network differs, but not on the first rows. Move the changed rows first to locate the layer."]
    return []


def _diff_preprocessing(model: Model, legacy: LegacyPreprocessing) -> list[str]:
    assert model.image
    expected = dict(legacy.image.resize)
    changes = [f"resize.{k} is {v} here and {expected[k]} there" for k, v in model.image.resize if v != expected[k]]
    for key, values in (("mean", legacy.mean), ("std", legacy.std)):
        if not np.array_equal(actual := model.weights[f"{NORMALIZE}.{key}"], np.array(values, np.float32)):
            changes.append(f"the {key} is {_format_values(tuple(actual))} here and {_format_values(values)} there")
    return changes


def _diagnose_preprocessing(changes: list[str], max_pixel_error: int) -> list[str]:
    summary = f" The resized images differ by up to {max_pixel_error} of 255." * bool(max_pixel_error)
    if not changes:
        return [f"The preprocessing differs in the image decoders or OpenCV builds, not in its settings.{summary}"]
    hint = "Convert again with the legacy code's settings or, if the model's are correct, pass them to verify too."
    return [f"The preprocessing differs: {'; '.join(changes)}.{summary}", hint]
