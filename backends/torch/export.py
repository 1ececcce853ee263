"""Exports a model as a `torch.export` program, which `torch.export.load(path).module()` runs."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

from backends.torch.network import Classifier
from common.graph.nodes import Lstm
from common.interop.export import Export
from common.utils.errors import TercetError


def get_output_paths(output_path: Path) -> list[Path]:
    return [output_path]


def write(export: Export, paths: Sequence[Path]) -> None:
    module = Classifier(export.graph, export.weights, export.outputs).eval().requires_grad_(False)
    module.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]  # as the archive expects
    example = torch.from_numpy(export.create_example_input())
    dims = {axis: torch.export.Dim(f"size{axis}") for axis, size in enumerate(export.input_shape) if size is None}
    has_lstm = any(isinstance(node, Lstm) for node in export.graph.nodes)
    with warnings.catch_warnings(), _allow_dynamic_length() if has_lstm else nullcontext():
        warnings.simplefilter("ignore")  # the warnings concern PyTorch's internals
        program = torch.export.export(module, (example,), dynamic_shapes=(dims,), strict=False)
    with paths[0].open("wb") as file:
        torch.export.save(program, file)


@contextmanager
def _allow_dynamic_length() -> Iterator[None]:
    """By default, tracing an LSTM fixes the sequence length at that of the example input."""
    try:
        from torch.export._patches import register_lstm_while_loop_decomposition
    except ImportError as error:
        message = f"PyTorch {torch.__version__} cannot export an LSTM for any length. Upgrade it, or use --format onnx."
        raise TercetError(message) from error
    with register_lstm_while_loop_decomposition():
        yield
