"""Measures the results in docs/mxnet.md with the command-line recipes. Needs all three backends and onnxruntime."""

import argparse
import contextlib
import importlib
import io
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import backends
from common.data.read import read_table
from common.model.serialization import load_model
from common.runtime.inference import create_input_loader
from common.utils.arrays import Arrays
from common.utils.console import format_table
from recipes import load
from recipes.__main__ import dispatch
from recipes._cli.process import configure_process, execute_command

_CIFAR = ("--image-size", 32, "--mean", 125.307, 122.961, 113.8575, "--std", 51.5865, 50.847, 51.255)
_IMAGENET = ("--image-size", 224, "--mean", 123.68, 116.28, 103.53, "--std", 58.395, 57.12, 57.375)
_RESNET, _LENET = "cifar_resnet20_v1", "mnist-lenet-0"

_Row = tuple[str, str]


def run_tercet(*argv: object, expected_exit_code: int = 0) -> str:
    """Runs a command in this process and returns its stdout and stderr. Exits on an unexpected exit code."""
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        exit_code = execute_command(dispatch, list(map(str, argv)))
    if exit_code != expected_exit_code:
        sys.exit(f"tercet {' '.join(map(str, argv))} exited with code {exit_code}:\n{output.getvalue()}")
    return output.getvalue()


def find_line(output: str, prefix: str) -> str:
    return next(line for line in output.splitlines() if line.startswith(prefix))


def verify_model(name: str, model: Path, data: Path, prefix: Path, *extra_argv: object) -> Iterator[_Row]:
    output = run_tercet("verify", "--model", model, "--data", data, "--against", prefix, *extra_argv)
    for source in ("identical tensors", "image files"):
        matches = re.findall(rf"^(\w+) +{source} +\S+ +(\S+) +(\d+)", output, re.MULTILINE)
        summary = "; ".join(f"{backend} {error} ({row_count} changed)" for backend, error, row_count in matches)
        yield f"{name}, from {source}", summary


def evaluate_accuracy(model: Path, data: Path, backend: str, directory: Path) -> str:
    output_path = directory / "scores"
    run_tercet("evaluate", "--model", model, "--data", data, "--backend", backend, "--out", output_path)
    accuracy = json.loads((output_path / "metrics.json").read_bytes())["test"]["task1"]["accuracy"]
    shutil.rmtree(output_path)
    return f"{accuracy:.2%}"


def export_and_predict(model: Path, export_format: str, inputs_path: Path) -> Arrays:
    """Returns the exported model's outputs. Both steps run in subprocesses; the second cannot import Tercet."""
    suffix = ".pt2" if export_format == "torch" else ""
    export_path = model.with_name(f"{model.name}-{export_format}{suffix}")
    outputs_path = inputs_path.with_suffix(".npz")
    convert_argv = ["-m", "recipes.convert", "--model", model, "--format", export_format, "--out", export_path]
    run_argv = ["-I", Path(__file__).with_name("run_export.py"), export_format, export_path, inputs_path, outputs_path]
    for argv in (convert_argv, run_argv):
        subprocess.run([sys.executable, *map(str, argv)], check=True, capture_output=True)
    return dict(np.load(outputs_path))


def save_inputs(model: Path, data: Path, row_count: int | None = None) -> Path:
    table = read_table(data, load_labels=False)
    inputs = create_input_loader(load_model(model), table).load(np.arange(len(table))[:row_count], None)
    np.save(path := model.with_suffix(".npy"), inputs)
    return path


def benchmark_resnet(args: argparse.Namespace, directory: Path) -> Iterator[_Row]:
    data, model = args.data / "cifar10" / "test.lst", directory / "resnet"
    run_tercet("convert", "--model", args.legacy / "models" / _RESNET, *_CIFAR, "--out", model)
    for backend in backends.NAMES:
        yield f"ResNet-20 accuracy on {backend}", evaluate_accuracy(model, data, backend, directory)
    (column,) = read_table(data).columns
    predictions = export_and_predict(model, "onnx", save_inputs(model, data))["task1"].argmax(axis=1)
    yield "ResNet-20 accuracy through ONNX", f"{np.mean(predictions == np.array(column.values, int)[column.codes]):.2%}"


def benchmark_lenet(args: argparse.Namespace, directory: Path) -> Iterator[_Row]:
    data, prefix = args.data / "digits" / "mnist_test.lst", args.legacy / "models" / _LENET
    train_list = data.with_name("mnist_train.lst")
    output = run_tercet(
        "convert", "--model", prefix, "--image-size", 28, "--data", train_list, "--out", directory / "lenet"
    )
    yield "LeNet presets, on training images", find_line(output, "Best")
    yield "LeNet accuracy", evaluate_accuracy(directory / "lenet", data, "torch", directory)
    yield from verify_model("LeNet against MXNet", directory / "lenet", data, prefix)


def benchmark_symbols(args: argparse.Namespace, directory: Path) -> Iterator[_Row]:
    for path in sorted((args.legacy / "symbols").glob("*-symbol.json")):
        prefix = directory / (name := path.name.removesuffix("-symbol.json"))
        shutil.copyfile(path, directory / path.name)
        convert_argv = ("convert", "--model", prefix, *_IMAGENET, "--out", model := directory / f"{name}.model")
        if "int8" in name:
            yield name, run_tercet(*convert_argv, expected_exit_code=2).rpartition(".json: ")[2].strip()
            continue
        _write_random_params(prefix)
        run_tercet(*convert_argv)
        yield from verify_model(name, model, args.data / "office31" / "webcam.txt", prefix, "--rows", 4)


def _write_random_params(prefix: Path) -> None:
    """Samples kernels from N(0, 1 / fan_in), and scales, biases and statistics within 0.3 of their initial values.

    With twice the variance, SE-ResNeXt's activations grow until its gates amplify rounding errors, and MXNet's own
    results disagree.
    """
    backends.load("mxnet")
    mx, rng = importlib.import_module("mxnet"), np.random.default_rng(0)
    symbol = mx.sym.load(f"{prefix}-symbol.json")
    argument_shapes, _, auxiliary_shapes = symbol.infer_shape(data=(1, 3, 224, 224))
    names = [*(f"arg:{n}" for n in symbol.list_arguments()), *(f"aux:{n}" for n in symbol.list_auxiliary_states())]
    params = {}
    for name, shape in zip(names, [*argument_shapes, *auxiliary_shapes], strict=True):
        if name.endswith("weight"):
            params[name] = mx.nd.array(rng.normal(0, np.prod(shape[1:]) ** -0.5, shape))
        elif name != "arg:data" and not name.endswith("label"):
            params[name] = mx.nd.array(rng.uniform(-0.3, 0.3, shape) + name.endswith(("gamma", "var")))
    mx.nd.save(f"{prefix}-0000.params", params)


def benchmark_injected_faults(args: argparse.Namespace, directory: Path) -> Iterator[_Row]:
    data, prefix = args.data / "office31" / "webcam.txt", args.legacy / "models" / _RESNET
    verify_argv = ("--data", data, "--rows", 200, "--against", prefix)
    run_tercet("convert", "--model", prefix, *_CIFAR, "--out", model := directory / "epsilon")
    yield from verify_model("no injected fault", model, data, prefix, "--rows", 200)
    description = json.loads((model / "model.json").read_bytes())
    [node for node in description["graph"]["nodes"] if node["kind"] == "batch_norm"][9]["epsilon"] = 1e-3
    (model / "model.json").write_text(json.dumps(description))
    output = run_tercet("verify", "--model", model, *verify_argv, expected_exit_code=1)
    yield "a wrong epsilon", find_line(output, "The ")
    run_tercet("convert", "--model", prefix, *_CIFAR, "--resize.interpolation", "linear", "--out", directory / "resize")
    output = run_tercet("verify", "--model", directory / "resize", *verify_argv, expected_exit_code=1)
    yield "a wrong resize", find_line(output, "The ")


def benchmark_exports(args: argparse.Namespace, directory: Path) -> Iterator[_Row]:
    run_tercet("convert", "--model", args.legacy / "models" / _RESNET, *_CIFAR, "--out", directory / "ResNet-20")
    lstm_argv = ("--data-train", args.series, "--hidden-layers", 2, "--epochs", 10)
    run_tercet("slst", *lstm_argv, "--out", directory / "LSTM")
    for model, data in (
        (directory / "ResNet-20", args.data / "cifar10" / "test.lst"),
        (directory / "LSTM", args.series),
    ):
        inputs_path = save_inputs(model, data, 200)
        ((head, expected),) = load(model).predict(np.load(inputs_path)).items()
        for export_format in ("onnx", *backends.NAMES):
            error = np.abs(export_and_predict(model, export_format, inputs_path)[head] - expected.logits).max()
            yield f"{model.name} as {export_format}, largest logit difference", f"{error:.1e}"


def main() -> None:
    parts = {
        "resnet": benchmark_resnet,
        "lenet": benchmark_lenet,
        "symbols": benchmark_symbols,
        "planted": benchmark_injected_faults,
        "exports": benchmark_exports,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="contains cifar10/test.lst, digits/mnist_*.lst, office31/webcam.txt")
    parser.add_argument("legacy", type=Path, help=f"contains models/ ({_RESNET}, {_LENET}) and symbols/")
    parser.add_argument("series", type=Path, help="labelled sequences, on which an LSTM is trained and exported")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    configure_process()
    for name in args.only:
        with tempfile.TemporaryDirectory() as directory:
            print(format_table((name, "result"), parts[name](args, Path(directory))), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
