"""Creates the compatibility fixtures with the code of a release, through its command line and documented API.

Run it against an unpacked release, in an environment that has PyTorch and MXNet:

    git archive --prefix=release/ 3dd5370 | tar -x -C "$SCRATCH"
    cd "$SCRATCH/release"
    PYTHONPATH=. python "$CHECKOUT/tests/compatibility/create_fixtures.py" "$CHECKOUT/tests/compatibility/format_1"

The output directory must not exist. Never regenerate the fixtures of a release with later code: create another
directory for a later format. The output has these parts:

    data/        Generated inputs, and the original MXNet checkpoint.
    finished/    Finished runs and an imported model.
    unfinished/  Runs that SIGINT stopped during training.
    expected/    The release's predictions; for an unfinished run, those after resuming it to the end.
    examples/    The Python code blocks of the release's docs, as PAGE_INDEX.txt.
    flags.json, config_keys.json    Every flag and YAML key, with values that the release accepts.

Stored absolute paths start with /data, which stands for the output directory.
"""

import argparse
import contextlib
import importlib
import json
import logging
import os
import re
import runpy
import shutil
import signal
import sys
import tempfile
from functools import reduce
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

import common
from recipes import RunConfig, TercetError, load

PATH_PREFIX = "/data"
TRAINING_COMMANDS = ("bnm", "gamblers", "mlmt", "mlst", "ska", "slmt", "slst")
UTILITY_COMMANDS = ("certify", "check", "convert", "evaluate", "predict", "verify")
COLOURS = ("red", "green", "blue")
EXIF_ORIENTATION_TAG, EXIF_ROTATE_90 = 0x0112, 6

RUNTIME = "--backend torch --device cpu --precision fp32"
CONVNET = "--model convnet --cut-after block2 --image-size 16 --batch-size 16"
LSTM = "--model lstm --hidden-units 8 --batch-size 16 --lr 0.03"
HEADS = "--heads.bright.kind sigmoid --heads.colour.reward 2.5"
SKA = f"ska --teachers finished/teacher_1 finished/teacher_2 --data-train data/series_few_labels.npz {LSTM} --epochs 6"
TARGET = "--data-train data/colour.csv --data-target data/target.npz"
# Its misclassified rows put thumbnails into report.json.
TEST_DATA = "--data-test data/probe.csv"

FINISHED_RUNS = {
    "multi_head": f"mlmt --data-train data/train.csv {CONVNET} {HEADS} {TEST_DATA} --epochs 30",
    "adapted": f"bnm {TARGET} {CONVNET} {TEST_DATA} --epochs 15 --method refit",
    "series": f"slst --data-train data/series_train.npz {LSTM} --epochs 15",
    "teacher_1": f"slst --data-train data/series_train.npz {LSTM} --epochs 10 --classes 0 1 2",
    "teacher_2": f"slst --data-train data/series_train.npz {LSTM} --epochs 10 --classes 1 2 3",
}
# The command line, and the log message at which the run receives SIGINT.
UNFINISHED_RUNS = {
    "mlmt": (f"mlmt --data-train data/train.csv {CONVNET} {HEADS} --epochs 4 --keep best", "train: epoch 2/"),
    "mlmt_frozen_resnet": (
        "mlmt --data-train data/train.csv --model resnet18 --cut-after layer1.0 --freeze backbone --image-size 32 "
        "--batch-size 16 --epochs 4",
        "train: epoch 2/",
    ),
    "slst_fine_tuning": (
        "slst --data-train data/colour.csv --model finished/imported --batch-size 16 --epochs 4",
        "train: epoch 2/",
    ),
    "bnm": (
        f"bnm {TARGET} {CONVNET} --epochs 5 --method BNM --adapt.batches 2 --adapt.average 0.9",
        "train: epoch 3/",
    ),
    "ska": (SKA, "student: epoch 3/"),
    "ska_tc": (f"{SKA} --method tc --merge.trust.epochs 5", "student: epoch 3/"),
}


def run_command(command_line, exit_code=0):
    """Runs `python -m recipes.COMMAND ...` in this process."""
    command, *arguments = command_line.split()
    with mock.patch.object(sys, "argv", [command, *arguments]):
        try:
            runpy.run_module(f"recipes.{command}", run_name="__main__")
        except SystemExit as error:
            assert error.code == exit_code, f"{command_line}: expected exit code {exit_code}, got {error.code}"


def run_until_message(command_line, message_prefix):
    """Raises SIGINT when the logger `tercet` emits `message_prefix`, so the checkpoint's step is deterministic."""

    def interrupt_on_match(record):
        if record.getMessage().startswith(message_prefix):
            signal.raise_signal(signal.SIGINT)
        return True

    signal.signal(signal.SIGINT, signal.default_int_handler)
    logging.getLogger("tercet").addFilter(interrupt_on_match)
    run_command(command_line, exit_code=128 + signal.SIGINT)
    logging.getLogger("tercet").removeFilter(interrupt_on_match)


def write_json(path, content):
    path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def generate_images(rng, row_count, min_contrast, height=12, width=12):
    """Returns uint8 N×H×W×3 images, their colour indices and their brightness labels. Low contrast causes errors."""
    colours, is_bright = np.arange(row_count) % 3, rng.integers(2, size=row_count)
    contrast = rng.uniform(min_contrast, 90, (row_count, 1))
    means = 30 + np.eye(3)[colours] * contrast + 50 * is_bright[:, None] + rng.normal(0, 10, (row_count, 3))
    gradient = np.linspace(0, 60, height)[:, None, None]  # makes the logits depend on the orientation
    images = means[:, None, None] + gradient + rng.normal(0, 8, (row_count, height, width, 3))
    return images.clip(0, 255).astype(np.uint8), colours, is_bright


def write_images(directory, rng, row_count, min_contrast):
    """Writes RGB PNGs and one file per decoding rule. Returns (path, colour, is_bright) rows."""
    directory.mkdir(parents=True)
    images, colours, is_bright = generate_images(rng, row_count, min_contrast)
    names = ["rgba.png", "uint16_12bit.png", "exif_rotated.jpg", *(f"{index:02}.png" for index in range(3, row_count))]
    alpha = np.broadcast_to(np.repeat(np.uint8([0, 128, 255]), 4), (12, 12))
    Image.fromarray(np.dstack([images[0], alpha])).save(directory / names[0])
    Image.fromarray(images[1, ..., 1].astype(np.uint16) * 16).save(directory / names[1])
    exif = Image.Exif()
    exif[EXIF_ORIENTATION_TAG] = EXIF_ROTATE_90
    # Large enough to be decoded at a reduced size, and not square.
    Image.fromarray(images[2]).resize((96, 64)).save(directory / names[2], exif=exif, quality=90)
    for name, image in zip(names[3:], images[3:], strict=True):
        Image.fromarray(image).save(directory / name)
    return [(f"{directory.name}/{names[i]}", COLOURS[colours[i]], is_bright[i]) for i in range(row_count)]


def generate_series(rng, row_count):
    """Returns float32 N×10×2 series, some padded with NaN, and labels of 4 classes."""
    labels = np.arange(row_count) % 4
    series = np.stack([labels // 2, labels % 2], axis=1)[:, None] + rng.normal(0, 0.8, (row_count, 10, 2))
    series[::3, 7:] = np.nan
    return series.astype(np.float32), labels


def write_data(directory):
    rng = np.random.default_rng(0)
    rows = write_images(directory / "train", rng, 54, min_contrast=20)
    (directory / "train.csv").write_text("path,colour,bright\n" + "".join(f"{p},{c},{b}\n" for p, c, b in rows))
    (directory / "colour.csv").write_text("path,colour\n" + "".join(f"{p},{c}\n" for p, c, _ in rows))
    rows = write_images(directory / "probe", rng, 18, min_contrast=-30)
    (directory / "probe.csv").write_text("path,colour,bright\n" + "".join(f"{p},{c},{b}\n" for p, c, b in rows))
    images, colours, is_bright = generate_images(rng, 150, min_contrast=-30, height=8, width=8)
    labels = np.stack([np.array(COLOURS)[colours], is_bright.astype("U1")], axis=1)
    np.savez_compressed(directory / "calibration.npz", x=images, y=labels)
    np.savez_compressed(directory / "colour_calibration.npz", x=images, y=labels[:, 0])
    images, _, _ = generate_images(rng, 48, min_contrast=20, height=8, width=8)
    np.savez_compressed(directory / "target.npz", x=images // 2 + 60)
    for name, row_count in {"train": 64, "calibration": 100, "probe": 16, "few_labels": 48}.items():
        series, labels = generate_series(rng, row_count)
        labels[20:] = -1 if name == "few_labels" else labels[20:]
        np.savez_compressed(directory / f"series_{name}.npz", x=series, y=labels)


def write_mxnet_checkpoint(prefix):
    """Writes a residual network whose class is approximately the brightest channel."""
    importlib.import_module("backends.mxnet.losses")  # lets MXNet load on NumPy 1.24 and later
    import mxnet as mx

    stem = mx.sym.Convolution(mx.sym.var("data"), name="conv0", num_filter=3, kernel=(1, 1), no_bias=True)
    x = mx.sym.Convolution(stem, name="conv1", num_filter=3, kernel=(3, 3), pad=(1, 1), no_bias=True)
    x = mx.sym.Activation(mx.sym.BatchNorm(x, name="bn1"), name="relu1", act_type="relu")
    x = mx.sym.Pooling(mx.sym.elemwise_add(stem, x, name="add"), name="pool0", kernel=(2, 2), stride=(2, 2))
    x = mx.sym.Pooling(x, name="pool1", kernel=(1, 1), global_pool=True, pool_type="avg")
    x = mx.sym.FullyConnected(mx.sym.Flatten(x, name="flatten"), name="fc", num_hidden=3)
    mx.sym.SoftmaxOutput(x, name="softmax").save(f"{prefix}-symbol.json")
    rng = np.random.default_rng(1)
    parameters = {
        "arg:conv0_weight": np.eye(3)[..., None, None],
        "arg:conv1_weight": rng.normal(0, 0.05, (3, 3, 3, 3)),
        "arg:bn1_gamma": rng.uniform(0.7, 1.3, 3),
        "arg:bn1_beta": rng.uniform(0, 0.1, 3),
        "aux:bn1_moving_mean": rng.uniform(-0.1, 0.1, 3),
        "aux:bn1_moving_var": rng.uniform(0.7, 1.3, 3),
        "arg:fc_weight": 6 * np.eye(3),
        "arg:fc_bias": rng.uniform(-0.1, 0.1, 3),
    }
    mx.nd.save(f"{prefix}-0003.params", {name: mx.nd.array(array) for name, array in parameters.items()})


def write_predictions(run_directory, output_path):
    is_series = json.loads((run_directory / "model.json").read_bytes())["image"] is None
    predictions = load(run_directory, "torch").predict("data/series_probe.npz" if is_series else "data/probe.csv")
    arrays = {
        f"{head}.{field}": np.asarray(value)
        for head, prediction in predictions.items()
        for field in ("classes", "labels", "logits", "probabilities", "accepted")
        if (value := getattr(prediction, field)) is not None
    }
    np.savez_compressed(output_path, **arrays)


def create_runs():
    """Fills data/, finished/, unfinished/ and expected/ in the working directory."""
    write_data(Path("data"))
    write_mxnet_checkpoint("data/legacy")
    (expected := Path("expected")).mkdir()
    # Without --mean and --std, --data chooses the normalisation, and its rows are recorded as seen.
    run_command(
        "convert --model data/legacy --epoch 3 --image-size 16 --columns colour "
        f"--classes {' '.join(COLOURS)} --data data/colour.csv --out finished/imported"
    )
    for name, command_line in FINISHED_RUNS.items():
        run_command(f"{command_line} {RUNTIME} --out finished/{name}")
    for name, data in {"multi_head": "calibration", "imported": "colour_calibration"}.items():
        run_command(f"certify --model finished/{name} --data data/{data}.npz --risk 0.2 {RUNTIME}")
    for name in ("multi_head", "imported", "series", "adapted"):
        write_predictions(Path("finished", name), expected / f"{name}.npz")
    for name, (command_line, message_prefix) in UNFINISHED_RUNS.items():
        run_until_message(f"{command_line} {RUNTIME} --out unfinished/{name}", message_prefix)
        resumed = shutil.copytree(Path("unfinished", name), Path("resumed", name))
        run_command(f"{command_line.split()[0]} --resume --out {resumed}")
        write_predictions(resumed, expected / f"{name}_resumed.npz")
        shutil.copy(resumed / "metrics.jsonl", expected / f"{name}_resumed.jsonl")
    shutil.rmtree("resumed")


def remove_machine_paths(directory):
    for path in [*directory.rglob("report.html"), *directory.rglob(".lock")]:
        path.unlink()
    for path in directory.rglob("*"):
        if path.suffix in (".yaml", ".json", ".jsonl", ".csv"):
            path.write_bytes(path.read_bytes().replace(bytes(directory), PATH_PREFIX.encode()))


def capture_parser(command):
    """Returns the argparse parser that `command` builds."""
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True) as parse:
        parse.side_effect = SystemExit(0)
        run_command(command)
    return parse.call_args.args[0]


def list_flag_usages(parser):
    """Returns the required arguments, and a valid usage per spelling, choice and argument count of each flag."""

    def find_value(action):
        for value in ("1", "0/1", "1,1,1"):
            with contextlib.suppress(ValueError, argparse.ArgumentTypeError, TercetError):
                (action.type or str)(value)
                return value
        raise AssertionError(f"{action.option_strings}: no candidate value is valid")

    required, usages = [], []
    for action in parser._actions:
        values = [str(choice) for choice in action.choices] if action.choices else [find_value(action)]
        counts = {None: [1], "?": [0, 1], "+": [1, 2], "*": [0, 2]}.get(action.nargs, [action.nargs])
        required += [action.option_strings[0], values[0]] if action.required else []
        flags = [flag for flag in action.option_strings if flag not in ("-h", "--help")]
        usages += [" ".join([flag, *[value] * count]) for flag in flags for value in values for count in counts]
    return {"required": required, "usages": list(dict.fromkeys(usages))}


def list_flags():
    """Lists the usages by command. Those that all training commands share are stored once."""
    commands = {name: list_flag_usages(capture_parser(name)) for name in (*TRAINING_COMMANDS, *UTILITY_COMMANDS)}
    shared = set.intersection(*(set(commands[name]["usages"]) for name in TRAINING_COMMANDS))
    for name, entry in commands.items():
        entry["trains"] = name in TRAINING_COMMANDS
        entry["usages"] = [usage for usage in entry["usages"] if not (entry["trains"] and usage in shared)]
    return {"training_usages": sorted(shared), "commands": commands}


def list_config_keys():
    """Maps each dotted key of RunConfig to values that it accepts: its choices, its default and one example."""
    root = RunConfig.model_json_schema()

    def is_valid(key, value):
        with contextlib.suppress(ValueError):
            nested = reduce(lambda inner, name: {name: inner}, reversed(key.split(".")), value)
            return bool(RunConfig.model_validate({"recipe": "gamblers", **nested}))
        return False

    def iterate_keys(section, prefix):
        for name, schema in section["properties"].items():
            key, variants = prefix + name, schema.get("anyOf", [schema])
            if name == "heads":
                key, variants = f"{key}.NAME", [schema["additionalProperties"]]
            if reference := variants[0].get("$ref"):
                yield from iterate_keys(root["$defs"][reference.rpartition("/")[2]], f"{key}.")
                continue
            values = [choice for variant in variants for choice in variant.get("enum", ())]
            examples = ["gamblers"] if name == "recipe" else [True] if schema.get("type") == "boolean" else []
            examples += [2, 0.5, "name", [32, 32], [0.5, 0.5], {"a": "b"}]
            values += [value for value in examples if is_valid(key, value)][:1]
            values += [schema["default"]] if "default" in schema and schema["default"] not in values else []
            assert values and all(is_valid(key, value) for value in values), key
            yield key, values

    return dict(iterate_keys(root, ""))


def write_examples(release_directory, output_directory):
    output_directory.mkdir()
    for page in [release_directory / "README.md", *release_directory.glob("docs/*.md")]:
        blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
        for index, block in enumerate(blocks if page.stem != "architecture" else [], 1):
            (output_directory / f"{page.stem}_{index}.txt").write_text(block, encoding="utf-8")


def main():
    release_directory, output_directory = Path.cwd(), Path(sys.argv[1]).absolute()
    assert Path(common.__file__).resolve().parents[1] == release_directory, f"not the release: {common.__file__}"
    assert not output_directory.exists(), f"{output_directory} exists"
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"TERCET_CACHE": f"{scratch}/cache", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        (directory := Path(scratch, "fixtures").resolve()).mkdir()
        os.chdir(directory)
        write_json(directory / "flags.json", list_flags())
        write_json(directory / "config_keys.json", list_config_keys())
        write_examples(release_directory, directory / "examples")
        create_runs()
        remove_machine_paths(directory)
        os.chdir(release_directory)
        shutil.copytree(directory, output_directory)


if __name__ == "__main__":
    main()
