"""Finds the logits that feed a symbol's loss nodes."""

from collections.abc import Container
from typing import Literal, NamedTuple

from common.interop.mxnet.layers import IDENTITY_OPS
from common.interop.mxnet.symbol import Operator, Port, Symbol
from common.utils.errors import TercetError

OutputKind = Literal["softmax", "sigmoid", "regression", "unknown"]

_SOFTMAX_OPS = ("SoftmaxOutput", "Softmax", "SoftmaxActivation", "softmax", "log_softmax", "SVMOutput")
_OUTPUT_KINDS: dict[str, OutputKind] = {
    **dict.fromkeys(_SOFTMAX_OPS, "softmax"),
    **dict.fromkeys(("LogisticRegressionOutput", "sigmoid"), "sigmoid"),
    **dict.fromkeys(("LinearRegressionOutput", "MAERegressionOutput"), "regression"),
}
# These operators output a loss value, not a prediction.
_LOSS_OPS = ("MakeLoss", "make_loss", "softmax_cross_entropy")


class Output(NamedTuple):
    """The port of a logit tensor, and the kind of output operator that consumes it."""

    port: Port
    kind: OutputKind = "unknown"


def find_outputs(symbol: Symbol, param_names: Container[str]) -> list[Output]:
    """Returns the logits in output order, or raises TercetError. `param_names` are the keys of the `.params` file."""
    outputs: dict[Port, Output] = {}
    for port in symbol.outputs:
        while (op := symbol.get_operator(port)).inputs and _is_pass_through(symbol, op, param_names):
            port = op.inputs[0]
        if op.is_variable or op.kind in _LOSS_OPS:
            continue
        kind = _OUTPUT_KINDS.get(op.attrs.get("act_type", "") if op.kind == "Activation" else op.kind)
        if kind and op.inputs and op.get_str("temperature", 1) in ("1", "1.0"):
            outputs[op.inputs[0]] = Output(op.inputs[0], kind)
        else:
            outputs.setdefault(port, Output(port))
    if not outputs:
        dense_layers = [op.label for op in symbol.operators if op.kind == "FullyConnected"] or ["LAYER"]
        raise TercetError(
            f"{symbol.path}: expected a prediction among its outputs, found only losses. "
            f"Specify the logit layers, for example: tercet convert --outputs {dense_layers[-1]} ..."
        )
    return list(outputs.values())


def _is_pass_through(symbol: Symbol, op: Operator, param_names: Container[str]) -> bool:
    """A final Custom operator is skipped only if it is a loss: it reads a label, or its `op_type` contains `loss`."""
    if op.kind != "Custom":
        return op.kind in (*IDENTITY_OPS, "Cast", "amp_cast")
    extra_inputs = [symbol.get_operator(port) for port in op.inputs[1:]]
    reads_label = any(source.is_variable and source.name not in param_names for source in extra_inputs)
    return reads_label or "loss" in op.attrs.get("op_type", "").lower()
