"""The references that a model is compared with: MXNet on the legacy files, a recording, or another backend."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np

from common.data.images import Images
from common.data.table import Table
from common.data.transforms import Preprocessing
from common.graph.graph import Graph
from common.interop.mxnet.checkpoint import LegacyCheckpoint
from common.interop.mxnet.symbol import BGR, Port
from common.model.model import Model
from common.runtime.inference import create_input_loader, create_predictor, get_inference_batch_size
from common.runtime.protocol import Backend, Runtime
from common.utils.arrays import Array, Arrays
from common.utils.errors import TercetError

# Every layer is compared on this many rows.
PROBE_ROW_COUNT = 4


class MismatchError(TercetError):
    """The model and the reference differ in structure, so their outputs cannot be compared."""

    exit_code = 1


@dataclass(frozen=True)
class LegacyPreprocessing:
    """The preprocessing of the legacy code. `mean` and `std` are on the 0-255 scale."""

    image: Preprocessing
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class ReferenceBatch:
    """The reference's results for consecutive rows.

    Attributes:
        inputs: The inputs as the reference preprocessed them, before normalization.
        layers: Every layer's subsampled output for the first `PROBE_ROW_COUNT` rows. Empty after the first batch.
    """

    inputs: Array
    outputs: Arrays
    layers: Arrays


@dataclass(frozen=True)
class Reference:
    """The source of the expected outputs.

    Attributes:
        graph: The graph that the model is expected to have.
        preprocessing: None if the reference uses the model's preprocessing.
    """

    name: str
    graph: Graph
    preprocessing: LegacyPreprocessing | None
    iter_batches: Callable[[], Iterator[ReferenceBatch]]


class LegacyRunner(Protocol):
    """Runs legacy files with MXNet's own file readers, image decoder and operators."""

    version: str

    def __init__(self, symbol_path: Path, params_path: Path, input_name: str) -> None: ...

    def read_pixels(self, images: Images, row: int, spec: Preprocessing) -> Array:
        """Returns the decoded and resized image as uint8 H×W×C."""

    def run(self, ports: Sequence[Port], x: Array) -> list[Array]:
        """Returns the symbol's outputs at `ports`, in MXNet's layout."""


def subsample_activations(values: Array) -> Array:
    """Reduces N×H×W×C maps to a 3×3 grid (corners, edge midpoints, center), and sequences to their first step."""
    if values.ndim == 4:
        rows, columns = ([0, side // 2, side - 1] for side in values.shape[1:3])
        return values[:, rows][:, :, columns]
    return values[:, 0] if values.ndim == 3 else values


def probe_layers(run: Callable[[Array], Arrays], inputs: Array) -> dict[str, Array]:
    """Returns subsampled outputs of `run`, row by row: a large network's activations take hundreds of MB per row."""
    rows = [{name: subsample_activations(y) for name, y in run(x[None]).items()} for x in inputs[:PROBE_ROW_COUNT]]
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


def compute_layer_outputs(model: Model, backend: Backend, runtime: Runtime, inputs: Array) -> dict[str, Array]:
    graph = replace(model.graph, outputs=tuple(node.name for node in model.graph.nodes))
    return probe_layers(backend.create_predictor(graph, model.weights, runtime), inputs)


def create_backend_reference(backend: Backend, runtime: Runtime, model: Model, table: Table) -> Reference:
    def iter_batches() -> Iterator[ReferenceBatch]:
        predict = create_predictor(backend, model.graph, model.weights, runtime)
        loader = create_input_loader(model, table)
        for rows in _split_into_batches(table, model.graph):
            inputs = loader.load(rows, None)
            layers = {} if rows[0] else compute_layer_outputs(model, backend, runtime, inputs)
            yield ReferenceBatch(inputs, predict(inputs), layers)

    device = "CPU" if runtime.gpu is None else "GPU"
    return Reference(f"{backend.get_version()} on the {device}", model.graph, None, iter_batches)


def create_legacy_reference(
    runner_cls: type[LegacyRunner], checkpoint: LegacyCheckpoint, model: Model, table: Table, spec: LegacyPreprocessing
) -> Reference:
    """Returns MXNet as a reference. The checkpoint is retranslated only to map graph nodes to MXNet outputs."""
    size, bgr = spec.image.shape[:2], BGR in model.graph.shapes
    network = checkpoint.translate(_find_output_ports(checkpoint, model), size, bgr=bgr, pool=not model.heads)
    graph, images = network.graph, table.inputs
    assert not isinstance(images, np.ndarray)
    if graph.input_shape != model.graph.input_shape or graph.outputs != model.graph.outputs:
        raise MismatchError(f"{checkpoint.symbol.path} and the model have different inputs or outputs.")
    runner = runner_cls(checkpoint.symbol.path, checkpoint.params_path, network.input_name)
    mean, std = np.array(spec.mean, np.float32), np.array(spec.std, np.float32)

    def run_mxnet(ports: Mapping[str, Port], pixels: Array) -> dict[str, Array]:
        x = ((pixels - mean) / std)[..., :: -1 if bgr else 1]
        results = runner.run(list(ports.values()), x if network.channels_last else x.transpose(0, 3, 1, 2))
        return {name: _to_graph_layout(y, graph.shapes[name]) for name, y in zip(ports, results, strict=True)}

    def iter_batches() -> Iterator[ReferenceBatch]:
        for rows in _split_into_batches(table, graph):
            pixels = np.stack([runner.read_pixels(images, row, spec.image) for row in rows.tolist()])
            outputs = run_mxnet({name: network.source_ports[name] for name in graph.outputs}, pixels)
            layers = {} if rows[0] else probe_layers(partial(run_mxnet, network.source_ports), pixels)
            yield ReferenceBatch(pixels, outputs, layers)

    return Reference(f"{runner.version} on {checkpoint.params_path.name}", graph, spec, iter_batches)


def _find_output_ports(checkpoint: LegacyCheckpoint, model: Model) -> list[Port]:
    layers, ports = checkpoint.symbol.get_layer_ports(), []
    for name in model.graph.outputs:
        label, _, part = name.rpartition(".")  # the importer names added nodes `{layer}.{part}`
        if name not in layers and label not in layers:
            raise MismatchError(
                f"The model's output {name!r} is not a layer of {checkpoint.symbol.path}. "
                "Compare the directory that `tercet convert` wrote from these files, before any training."
            )
        ports.append(layers.get(name) or Port(layers[label].op_index, int(part) if part.isdigit() else 0))
    return ports


def _to_graph_layout(values: Array, shape: tuple[int, ...]) -> Array:
    """Converts an MXNet output to `shape`. A vector is a flattened map, or the average that `--cut` adds."""
    if len(shape) == 3:
        return values.transpose(0, 2, 3, 1)
    return values.reshape(len(values), shape[0], -1).mean(axis=2)


def _split_into_batches(table: Table, graph: Graph) -> list[Array]:
    batch_size = get_inference_batch_size(graph, Runtime())
    return np.split(np.arange(len(table)), range(batch_size, len(table), batch_size))
