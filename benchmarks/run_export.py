"""Runs exported models with their framework alone, in a process that cannot import Tercet.

usage: python -I run_export.py FORMAT (MODEL INPUTS.npy OUTPUTS.npz)...
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

_Predict = Callable[[Any], dict[str, Any]]
_BATCH_SIZE = 100


def load_onnx(path: str) -> _Predict:
    session = importlib.import_module("onnxruntime").InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return lambda x: dict(zip(names, session.run(None, {session.get_inputs()[0].name: x}), strict=True))


def load_torch(path: str) -> _Predict:
    torch = importlib.import_module("torch")
    module = torch.export.load(path).module()
    return lambda x: {name: y.numpy() for name, y in module(torch.from_numpy(x)).items()}


def load_tf(path: str) -> _Predict:
    model = importlib.import_module("tensorflow").saved_model.load(path)
    return lambda x: {name: y.numpy() for name, y in model.signatures["serving_default"](input=x).items()}


def load_mxnet(path: str) -> _Predict:
    vars(np).setdefault("bool", np.bool_)  # MXNet 1.9.1 needs it on NumPy 1.24 and later
    mx = importlib.import_module("mxnet")
    block = mx.gluon.SymbolBlock.imports(f"{path}-symbol.json", ["data"], f"{path}-0000.params")
    names = [name.removesuffix("_output") for name in mx.sym.load(f"{path}-symbol.json").list_outputs()]

    def predict(x: Any) -> dict[str, Any]:
        outputs = block(mx.nd.array(x, dtype=x.dtype))
        return {name: y.asnumpy() for name, y in zip(names, outputs if names[1:] else [outputs], strict=True)}

    return predict


def main(export_format: str, *paths: str) -> None:
    sys.modules.update(dict.fromkeys(("common", "backends", "recipes")))  # type: ignore[arg-type]
    for model_path, inputs_path, outputs_path in zip(paths[::3], paths[1::3], paths[2::3], strict=True):
        predict, x = (
            {"onnx": load_onnx, "torch": load_torch, "tf": load_tf, "mxnet": load_mxnet}[export_format](model_path),
            np.load(inputs_path),
        )
        # The first batch has one row, because exporters often special-case batch size 1.
        batch_outputs = [predict(batch) for batch in np.split(x, range(1, len(x), _BATCH_SIZE))]
        np.savez(
            outputs_path,
            **{
                name: np.concatenate([batch_output[name] for batch_output in batch_outputs])
                for name in batch_outputs[0]
            },
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
