"""Format-independent export steps: the inference graph, its JSON description, and overwrite protection."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from common.certification.certificate import Certificate
from common.graph.graph import Graph
from common.graph.nodes import ANY_LENGTH
from common.graph.rewrites import optimize_for_inference
from common.model.head_layers import add_head_outputs
from common.model.model import Model
from common.utils.arrays import Array, Arrays
from common.utils.errors import TercetError
from common.utils.files import format_json, write_atomically
from common.utils.names import create_safe_names


@dataclass(frozen=True)
class Export:
    """A model prepared for inference.

    Attributes:
        outputs: The graph output with only one head's logits, by that head's name from `create_safe_names`.
        dtype: The input's dtype.
    """

    graph: Graph
    weights: Arrays
    outputs: Mapping[str, str]
    dtype: str

    @property
    def input_shape(self) -> list[int | None]:
        """The input shape, with None for the batch size and for a sequence's length."""
        return [None, *(None if size == ANY_LENGTH else size for size in self.graph.input_shape)]

    def create_example_input(self) -> Array:
        return np.zeros([size or 3 + axis for axis, size in enumerate(self.input_shape)], self.dtype)


class Exporter(Protocol):
    """The `export` module of a backend, or `onnx_export`."""

    def get_output_paths(self, output_path: Path) -> Sequence[Path]:
        """Returns the files or directories that the export creates for `--out`."""

    def write(self, export: Export, paths: Sequence[Path]) -> None:
        """Writes `export` to `paths`, the temporary counterparts of the output paths."""


def export_model(model: Model, exporter: Exporter, path: Path, certificate: Certificate | None = None) -> list[Path]:
    """Writes the model and a JSON description of its inputs and outputs, and returns the written paths.

    Raises:
        TercetError: An output path exists and is not an empty directory.
    """
    _check_has_name(path)
    targets = [*exporter.get_output_paths(path), path.with_name(f"{path.name}.json")]
    for target in targets:
        check_export_target(target)
    graph, outputs = add_head_outputs(model.graph, model.heads)
    graph, weights = optimize_for_inference(replace(graph, stages={}), model.weights)
    output_names = create_safe_names(outputs)
    outputs = {output_names[name]: node for name, node in outputs.items()}
    export = Export(graph, weights, outputs, "uint8" if model.image else "float32")
    with ExitStack() as stack:
        *model_paths, json_path = (stack.enter_context(write_atomically(target)) for target in targets)
        exporter.write(export, model_paths)
        json_path.write_text(format_json(_describe_export(model, export, certificate)), encoding="utf-8")
        for target in targets:  # again, because exporting can take minutes
            check_export_target(target)
    return targets


def check_export_target(path: Path) -> None:
    """Raises TercetError if `path` exists and is not an empty directory."""
    _check_has_name(path)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise TercetError(f"{path} exists, and an export never overwrites. Remove it, or choose another --out.")


def _check_has_name(path: Path) -> None:
    if not path.name or path.name == "..":
        raise TercetError(f"{path}: expected a new name for --out, got an existing directory.")


def _describe_export(model: Model, export: Export, certificate: Certificate | None) -> dict[str, Any]:
    resize = {"resize": model.image.resize.model_dump()} if model.image else {}
    heads: dict[str, dict[str, Any]] = {}
    for head, name in zip(model.heads, export.outputs, strict=False):
        heads[name] = {"kind": head.kind, "classes": head.classes, "last_logit_abstains": bool(head.reward)}
        heads[name] |= {"head": head.name} if name != head.name else {}
    return {
        "input": {"dtype": export.dtype, "shape": export.input_shape, **resize},
        "outputs": {name: heads.get(name, {"kind": "features"}) for name in export.outputs},
        **({"certificate": certificate.model_dump(mode="json", exclude={"model"})} if certificate else {}),
    }
