"""Exports a model as a symbol and its parameters: a checkpoint of epoch 0, for Gluon, Module and the C API."""

from collections.abc import Sequence
from pathlib import Path

import mxnet as mx
from mxnet import nd, sym

from backends.mxnet.network import to_ndarray
from backends.mxnet.symbols import LoweredGraph
from common.graph.execution import ForwardMode
from common.interop.export import Export


def get_output_paths(prefix: Path) -> list[Path]:
    return [prefix.with_name(f"{prefix.name}-symbol.json"), prefix.with_name(f"{prefix.name}-0000.params")]


def write(export: Export, paths: Sequence[Path]) -> None:
    lowered = LoweredGraph(export.graph, ForwardMode.EVAL, cast_input=True)
    symbol = sym.Group([sym.identity(lowered.outputs[node], name=head) for head, node in export.outputs.items()])
    statistics = set(symbol.list_auxiliary_states())
    arrays = {f"{'aux' if n in statistics else 'arg'}:{n}": to_ndarray(w, mx.cpu()) for n, w in export.weights.items()}
    paths[0].write_text(symbol.tojson(), encoding="utf-8")
    try:
        nd.save(str(paths[1]), arrays)
    except mx.MXNetError as error:
        raise OSError(str(error).strip().splitlines()[-1]) from error
