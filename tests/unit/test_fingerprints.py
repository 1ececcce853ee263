"""The model fingerprint. If the pinned values change, stored unfinished runs can no longer be resumed."""

from dataclasses import replace

import numpy as np
import pytest

from common.config.run import RUN_FORMAT
from common.graph.graph import Graph
from common.graph.nodes import Activation, Dense
from common.model.fingerprints import compute_model_fingerprint
from common.model.heads import Head
from common.model.model import Model

HEAD = Head("colour", "softmax", ("red", "green"), "colour", "heads.0")
ACTIVATION = Activation("activation", ("input",), function="relu")
DENSE = Dense("heads.0", ("activation",), units=2)
GRAPH = Graph("input", (3,), (ACTIVATION, DENSE), ("heads.0",))
WEIGHTS = {"heads.0.weight": np.arange(6, dtype=np.float32).reshape(2, 3), "heads.0.bias": np.ones(2, np.float32)}
MODEL = Model(GRAPH, WEIGHTS, (HEAD,), image=None)


def compute_fingerprint(model, *, include_weights):
    return compute_model_fingerprint(model, RUN_FORMAT, include_weights=include_weights)


@pytest.mark.parametrize(
    ("include_weights", "expected"),
    [
        (False, "7fce5942525179361d14a4b20415d9f00286c9219d2eaba55ea023e936727233"),
        (True, "d43076590999982e5c3c6b2688fe3613d81a00066a9aca33492be83a4136ba1f"),
    ],
)
def test_fingerprint_current_format_equals_pinned_value(include_weights, expected):
    assert compute_fingerprint(MODEL, include_weights=include_weights) == expected


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({"heads": (replace(HEAD, classes=("green", "red")),)}, id="class order"),
        pytest.param({"heads": (replace(HEAD, weight=2.0),)}, id="head weight"),
        pytest.param({"graph": replace(GRAPH, input_shape=(4,))}, id="input shape"),
        pytest.param({"graph": replace(GRAPH, nodes=(replace(ACTIVATION, function="tanh"), DENSE))}, id="node field"),
    ],
)
def test_fingerprint_changed_heads_or_graph_differs(changes):
    original = compute_fingerprint(MODEL, include_weights=False)
    assert compute_fingerprint(replace(MODEL, **changes), include_weights=False) != original


@pytest.mark.parametrize("include_weights", [False, True])
@pytest.mark.parametrize("name", WEIGHTS)
def test_fingerprint_changed_weights_differs_only_if_included(name, include_weights):
    models = MODEL, MODEL.replace_weights({name: WEIGHTS[name] + 1})
    original, changed = (compute_fingerprint(model, include_weights=include_weights) for model in models)
    assert (original != changed) == include_weights
