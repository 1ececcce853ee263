"""The hash of a run's initial model, which `--resume` compares with the stored hash."""

import json
from dataclasses import replace

from pydantic import TypeAdapter

from common.graph.graph import Graph
from common.model.heads import Head
from common.model.model import Model
from common.utils.arrays import compute_sha256

# Format 1 hashed `repr((heads, graph))`. These are the class names and fields of that release.
_FORMAT_1_HEAD_FIELDS = "name kind classes column node offset weight reward threshold mapping numbered"
_FORMAT_1_NODES = {
    "normalize": "Normalize",
    "conv": "Conv channels kernel stride padding dilation groups bias",
    "batch_norm": "BatchNorm epsilon momentum",
    "dense": "Dense units bias init_std",
    "activation": "Activation function slope",
    "pool": "Pool function window stride padding ceil count_padding",
    "global_pool": "GlobalPool function",
    "add": "Add",
    "multiply": "Multiply",
    "concat": "Concat",
    "slice": "Slice start stop",
    "flatten": "Flatten",
    "unit_norm": "UnitNorm length epsilon",
    "dropout": "Dropout rate",
    "lstm": "Lstm units layers",
}


def compute_model_fingerprint(model: Model, run_format: int, *, include_weights: bool) -> str:
    """Returns the SHA-256 of the heads, the graph and optionally the weights, as a run of `run_format` records it."""
    description = _describe_format_1(model) if run_format == 1 else _describe_as_json(model)
    return compute_sha256(description, [model.weights[name] for name in model.graph.weights] if include_weights else [])


def _describe_as_json(model: Model) -> str:
    """Omits fields that have their default value, so that a new field leaves the hash of earlier runs unchanged."""
    adapter = TypeAdapter(tuple[tuple[Head, ...], Graph])
    description = adapter.dump_python((model.heads, replace(model.graph)), mode="json", exclude_defaults=True)
    return json.dumps([description, [node.kind for node in model.graph.nodes]], sort_keys=True)


def _describe_format_1(model: Model) -> str:
    graph, nodes = model.graph, []
    for node in graph.nodes:
        class_name, *fields = _FORMAT_1_NODES.get(node.kind, node.kind).split()
        nodes.append(_format_repr(class_name, node, ["name", "inputs", "kind", *fields]))
    heads = [_format_repr("Head", head, _FORMAT_1_HEAD_FIELDS.split()) for head in model.heads]
    return (
        f"({_format_tuple(heads)}, Graph(input={graph.input!r}, input_shape={graph.input_shape!r}, "
        f"nodes={_format_tuple(nodes)}, outputs={graph.outputs!r}, stages={graph.stages!r}))"
    )


def _format_repr(class_name: str, instance: object, fields: list[str]) -> str:
    return f"{class_name}({', '.join(f'{field}={getattr(instance, field)!r}' for field in fields)})"


def _format_tuple(items: list[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"
