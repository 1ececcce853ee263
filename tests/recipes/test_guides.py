"""Runs the commands of each documentation page, in order, on small files with the names that the page uses."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from common import networks
from common.graph.weights import initialize_weights
from common.preparation.defaults.general import DEFAULT_MODELS
from recipes._recipe import find_command
from tests import legacy
from tests.pickles import encode_sav_file
from tests.support import write_images, write_lst
from tests.unit.reading import pack_record

pytestmark = pytest.mark.charts

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
# These need GPUs or other machines; tests/distributed runs equivalents on a CPU.
MULTI_DEVICE_FLAGS = ("--gpu ", "--replicas 4")
# The command that creates the run which a page assumes to exist.
PREREQUISITE_COMMANDS = {
    "adapt.md": "slst --data-train catalogue.lst --out runs/slst-1",
    "runs.md": "mlmt --data-train train.csv --out runs/products",
}
SMALL_NETWORK_FLAGS = ["--model", "convnet", "--image-size", "16"]


def extract_commands(page):
    text = "\n".join(re.findall(r"```(?:sh)?\n(.*?)```", re.sub(r"```(python|yaml).*?```", "", page, flags=re.S), re.S))
    lines = re.findall(r"^(?:tercet |python -m recipes\.)(.*)", text.replace("\\\n", " "), re.MULTILINE)
    return [line for line in lines if not any(flag in line for flag in MULTI_DEVICE_FLAGS)]


def shorten_training(line):
    """Adds flags that cut training to a few steps."""
    arguments = shlex.split(line, comments=True)
    if not hasattr(find_command(arguments[0]), "RECIPE") or "--resume" in arguments:
        return arguments
    is_paper_preset = "paper" in arguments or "--trainer" in arguments
    arguments += SMALL_NETWORK_FLAGS * is_paper_preset + ["--abstain.data-dir", "."] * ("--dataset" in arguments)
    return [*arguments, "--steps", "30" if "runs/shop" in arguments else "2"]


def write_photos(directory):
    names = write_images(directory / "images", 600)
    for name, rows in {"train": range(180), "val": range(180, 240), "test": range(240, 300)}.items():
        write_lst(directory / f"{name}.lst", [[row % 3] for row in rows], [f"images/{names[row]}" for row in rows])
    splits = {"train": range(180), "val": range(180, 240), "test": range(240, 300), "calibration": range(300, 600)}
    for name, rows in splits.items():
        lines = (f"images/{names[row]},{['blue', 'green', 'red'][row % 3]}\n" for row in rows)
        (directory / f"{name}.csv").write_text("path,colour\n" + "".join(lines))
    for name, start in {"amazon": 0, "webcam": 90}.items():
        (directory / f"{name}.txt").write_text(
            "".join(f"images/{row}.png {row % 3}\n" for row in range(start, start + 90))
        )
    for copy_name, source in {"catalogue.lst": "train.lst", "few.lst": "val.lst", "products.csv": "train.csv"}.items():
        shutil.copy(directory / source, directory / copy_name)
    for seed, name in enumerate(["photos", "new-photos", "new-camera", "shop", "rest"], 1):
        write_images(directory / name, 40, seed=seed)
    encoded = [(directory / "images" / name).read_bytes() for name in names[:8]]
    (directory / "val.rec").write_bytes(b"".join(pack_record(row, row % 3, image) for row, image in enumerate(encoded)))
    (batches := directory / "cifar-10-batches-bin").mkdir()
    for seed, name in enumerate([*(f"data_batch_{index}" for index in range(1, 6)), "test_batch"]):
        records = np.random.default_rng(seed).integers(0, 256, (100, 3073), np.uint8)
        records[:, 0] %= 10
        records.tofile(batches / f"{name}.bin")


def write_series(directory):
    for seed, name in enumerate(["old.tsv", "few_labels.tsv", "many.tsv", "test.tsv", "new.tsv", "syn_test.txt"]):
        classes = np.arange(120) % 6 + 1
        rows = np.column_stack([classes, classes[:, None] + np.random.default_rng(seed).normal(size=(120, 6))])
        np.savetxt(directory / name, rows, "%g", "\t")
    lstm = networks.build_backbone("lstm", (6, 1), networks.HiddenSize(8, 2))
    for index in (1, 2):
        head = {"fc.weight": np.eye(4, 8, dtype=np.float32), "fc.bias": np.zeros(4, np.float32)}
        (directory / f"exp1_syn_t{index}.sav").write_bytes(encode_sav_file(initialize_weights(lstm, index) | head))


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("manual")
    write_photos(directory)
    write_series(directory)
    (directory / "old").mkdir()
    # The brightest channel is the class, and OpenCV wrote the channels in reverse.
    sym, params = (
        legacy.import_mxnet().sym,
        {"arg:fc_weight": np.eye(3, dtype="f")[::-1], "arg:fc_bias": np.zeros(3, "f")},
    )
    pooled = sym.Pooling(
        legacy.add_conv(sym.var("data"), "conv", 3, 1, no_bias=True), global_pool=True, pool_type="avg"
    )
    params["arg:conv_weight"] = np.eye(3, dtype="f")[..., None, None]
    legacy.save_checkpoint(
        directory / "old/net", sym.SoftmaxOutput(legacy.add_dense(pooled, "fc", 3)), epoch=30, params=params
    )
    legacy.save_checkpoint(directory / "old/resnext-50", legacy.build_classifier(3))
    return directory


@pytest.mark.needs("torch", "tf", "mxnet")
@pytest.mark.parametrize("name", [name for name, path in PAGES.items() if extract_commands(path.read_text("utf-8"))])
def test_page_commands_run_in_order_succeed(tercet, data_directory, tmp_path, monkeypatch, name):
    monkeypatch.chdir(shutil.copytree(data_directory, tmp_path / "work"))
    monkeypatch.setitem(DEFAULT_MODELS, "image", "convnet")  # the tests download nothing
    for line in [*filter(None, [PREREQUISITE_COMMANDS.get(name)]), *extract_commands(PAGES[name].read_text("utf-8"))]:
        arguments = shorten_training(line)
        out = Path(arguments[arguments.index("--out") + 1]) if "--out" in arguments else None
        if out and out.is_dir() and "--resume" not in arguments:
            shutil.rmtree(out)  # a page may show two ways to create the same output
        tercet(*arguments)
        assert out is None or out.exists(), line


@pytest.mark.parametrize("name", PAGES)
def test_page_links_relative_targets_exist(name):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name].read_text("utf-8")):
        target = PAGES[name].parent / file if file else PAGES[name]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert anchor in anchors, anchor
