"""The `Model`: a graph, its weights, its heads and its preprocessing."""

from dataclasses import dataclass, field, replace

import numpy as np

from common.data.copies import SeenRows
from common.data.table import Table, normalize_column_name
from common.data.transforms import Preprocessing
from common.data.value_ranges import check_value_ranges
from common.graph.graph import Graph
from common.graph.nodes import Layout
from common.graph.weights import select_weights
from common.model.heads import Head
from common.utils.arrays import Array, Arrays, InputKind
from common.utils.errors import TercetError

_INPUT_NOUNS: dict[InputKind, str] = {"image": "images", "sequence": "sequences", "vector": "vectors"}


@dataclass(frozen=True)
class Model:
    """Everything needed for inference, on any backend.

    Attributes:
        image: Image preprocessing; None for sequences and vectors.
        columns: The training data's label columns, in order. Files without a header are matched to them by index.
        channel_names: The names of a sequence's channels, if the training data had them.
        seen: The inputs used for training or model selection, in this or an earlier run.
    """

    graph: Graph
    weights: Arrays
    heads: tuple[Head, ...]
    image: Preprocessing | None
    columns: tuple[str, ...] = ()
    channel_names: tuple[str, ...] = field(default=(), kw_only=True)
    seen: SeenRows = field(default_factory=SeenRows)

    @property
    def seen_digests(self) -> Array:
        return self.seen.digests

    @property
    def input_kind(self) -> InputKind:
        is_sequence = self.graph.layouts[self.graph.input] is Layout.SEQUENCE
        return "image" if self.image else "sequence" if is_sequence else "vector"

    def replace_weights(self, weights: Arrays) -> "Model":
        """Returns a copy with the given weights. Names that the model lacks are ignored."""
        return replace(self, weights={name: weights.get(name, old) for name, old in self.weights.items()})

    def resize_input(self, size: tuple[int, int] | None) -> "Model":
        """Returns a copy with the same weights for images of `size` (height, width)."""
        if self.image is None or size is None:
            return self
        image = replace(self.image, height=size[0], width=size[1])
        graph = replace(self.graph, input_shape=image.shape)
        weights = select_weights(graph, self.weights, f"The model at {size[0]}x{size[1]} pixels")
        return replace(self, graph=graph, weights=weights, image=image)

    def add_seen_digests(self, digests: Array) -> "Model":
        """Marks inputs as seen. At the end of a run, `record_seen_rows` adds their usages and signatures."""
        return replace(self, seen=self.seen.merge(SeenRows.from_digests(digests)))


def check_inputs(model: Model, table: Table) -> None:
    """Raises TercetError if the table's input kind, channel names or last dimension differ from the model's."""
    check_input_kind(model.input_kind, table)
    if model.image:
        check_value_ranges(model.image.resize, table)
    keys, expected_keys = ([*map(normalize_column_name, item.channel_names)] for item in (table, model))
    if keys and expected_keys and keys != expected_keys:
        expected_names, names = ", ".join(model.channel_names), ", ".join(table.channel_names)
        raise TercetError(f"{table.source}: expected the channels {expected_names}, as in training, got {names}.")
    if isinstance(table.inputs, np.ndarray) and table.inputs.shape[-1] != model.graph.input_shape[-1]:
        expected, unit = model.graph.input_shape[-1], "channels" if table.kind == "sequence" else "values per row"
        raise TercetError(f"{table.source}: expected {expected} {unit}, as in training, got {table.inputs.shape[-1]}.")


def check_input_kind(kind: InputKind, table: Table) -> None:
    if kind != table.kind:
        expected, actual = _INPUT_NOUNS[kind], _INPUT_NOUNS[table.kind]
        raise TercetError(f"{table.source}: the model takes {expected}, and these are {actual}.")
