"""What every family's loader returns, and the steps from checkpoint tensors to a graph's weights."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from common.graph.builder import GraphBuilder
from common.graph.graph import Graph
from common.graph.nodes import Normalize
from common.graph.weights import select_weights
from common.interop.pretrained.preprocessing import InputSpec
from common.interop.pretrained.repository import Repository
from common.interop.pretrained.schema import ALTERNATIVES
from common.networks import NORMALIZE
from common.utils.arrays import Array
from common.utils.errors import TercetError

Tensors: TypeAlias = dict[str, Array]


@dataclass(frozen=True)
class CheckpointMapping:
    """How a checkpoint's tensors become a graph's weights.

    Attributes:
        skipped: Matches the start of the names that are not read, such as the classifier's.
        renames: Pattern -> replacement, applied to each name in order.
        convert: Fuses and reshapes the renamed tensors in place.
    """

    skipped: str
    renames: Mapping[str, str]
    convert: Callable[[Tensors, Graph], None]

    def read_tensors(self, repository: Repository, graph: Graph) -> Tensors:
        """Returns the tensors under the names of `graph`. Raises TercetError if they cannot be converted."""
        tensors = {}
        for stored_name, array in repository.read_tensors(lambda name: not re.match(self.skipped, name)).items():
            name = stored_name
            for pattern, replacement in self.renames.items():
                name = re.sub(pattern, replacement, name)
            if name in tensors:
                raise TercetError(f"{repository.name}: {stored_name!r} is a second tensor for the weight {name!r}.")
            tensors[name] = array
        try:
            self.convert(tensors, graph)
        except KeyError as error:
            raise TercetError(f"{repository.name}: the network needs the weight {error}, which is missing.") from error
        except ValueError as error:
            raise TercetError(f"{repository.name}: the weights do not fit config.json: {error}.") from error
        return tensors


def match_weights(graph: Graph, tensors: Tensors, source: str) -> Tensors:
    """Returns the weights of `graph`. Raises TercetError for a missing, misshapen or unused tensor."""
    if unused := tensors.keys() - graph.weights.keys():
        raise TercetError(
            f"{source}: the checkpoint has the tensor {min(unused)!r}, which the network in config.json does not "
            f"use. {ALTERNATIVES}"
        )
    return select_weights(graph, tensors, source)


def fuse_projections(tensors: Tensors) -> None:
    """Replaces each attention layer's `q`, `k` and `v` tensors by one `qkv` tensor."""
    for name in [name for name in tensors if ".attn.q." in name]:
        parts = [tensors.pop(name.replace(".q.", f".{part}.")) for part in "qkv"]
        tensors[name.replace(".q.", ".qkv.")] = np.concatenate(parts)


@dataclass(frozen=True)
class ImageEncoder:
    """A repository whose configuration is validated. Its weights are not downloaded or read yet.

    Attributes:
        stride: The side of a transformer's patch, or the total stride of a convolutional network.
        complete_graph: Adds the layers from the normalised image to the features, and returns the graph.
    """

    repository: Repository
    input: InputSpec
    stride: int
    complete_graph: Callable[[GraphBuilder], Graph]
    mapping: CheckpointMapping

    def build_graph(self, size: tuple[int, int]) -> Graph:
        builder = GraphBuilder((*size, 3))
        builder.add(Normalize, NORMALIZE)
        return self.complete_graph(builder)

    def load_weights(self, graph: Graph) -> Tensors:
        """Returns the weights of `graph`, a result of `build_graph`, except the input's mean and std."""
        layers = graph.split_after(NORMALIZE)
        return match_weights(layers, self.mapping.read_tensors(self.repository, layers), self.repository.name)
