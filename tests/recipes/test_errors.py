"""Invalid input stops a run before training, with exit code 2 and a message that gives the location and the cause."""

import gc
import subprocess
import sys

import pytest

import backends
from backends import _loading
from common.utils.errors import TercetError
from tests.support import write_images, write_lst


@pytest.fixture
def list_path(tmp_path):
    return write_lst(tmp_path / "train.lst", [[row % 3, row % 2] for row in range(6)], write_images(tmp_path, 6))


@pytest.mark.parametrize(
    ("line", "flags", "cause"),
    [
        ("3\t1\t3.png", [], "expected 2 labels"),
        ("3\t1\t0\tgone.png", [], "gone.png: not found"),
        (
            "3\t1\t5\t3.png",
            ["--num-classes-mt2", 2],
            "column task2: expected one of the 2 declared classes (0 to 1), got '5'",
        ),
        ("3\t1.5\t0\t3.png", [], "1.5"),
        ("3\t-2\t0\t3.png", [], "-2"),
        ("3\t1\t2\t3.png", ["--heads.task2.kind", "sigmoid"], "column task2: expected 0 or 1"),
    ],
)
@pytest.mark.parametrize("split", ["--data-train", "--data-test"])
def test_training_invalid_row_reports_line_and_cause(tercet, list_path, tmp_path, split, line, flags, cause):
    lines = list_path.read_text().splitlines()
    (invalid_path := tmp_path / "invalid.lst").write_text("\n".join([*lines[:3], line, *lines[4:]]))
    data = {"--data-train": list_path, split: invalid_path}
    arguments = [argument for pair in data.items() for argument in pair]
    result = tercet("mlmt", *arguments, "--model", "convnet", *flags, "--out", tmp_path / "run", code=2)
    assert f"{invalid_path}, line 4" in result.err
    assert cause in result.err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mlmt --epocs 3", "Did you mean '--epochs'?"),
        ("mlmt --epochs many", "epochs: expected a valid integer"),
        ("mlmt --abstain.data-dir sets", "abstain.data_dir belongs to the recipes gamblers and bnm"),
        ("mlmt --backend jax", "backend: expected 'torch', 'tf' or 'mxnet', got 'jax'"),
        ("mlmt --model resnet81", "Did you mean 'resnet18'?"),
        ("mlmt --model lstm", "the model takes sequences, and these are images"),
        ("mlmt --freeze block9", "no stage 'block9'"),
        ("mlmt --heads.tsak1.weight 2", "Did you mean 'task1'?"),
        ("mlmt --heads.task1.reward 1", "greater than 1"),
        ("mlmt --heads.new.column task1 --heads.new.mapping {0:a", "not valid YAML"),
        ("mlmt --num-labels 5", "expected 5 labels per row"),
        ("mlmt --image-size 2", "Use larger images"),
        ("mlmt --device gpu --gpu 99", "GPU 99 was asked for"),
        ("mlmt --resume", "--resume needs --out"),
        ("slst", "expected one label per row, got 2"),
        ("slmt --columns task1", "`task1 > 10` is the same for every row"),
        ("mlst", "expected 0 or 1"),
        ("predikt", "Did you mean 'predict'?"),
    ],
)
def test_training_invalid_flags_exits_with_message(tercet, list_path, monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    command, *flags = arguments.split()
    assert message in tercet(command, "--data-train", list_path, "--model", "convnet", *flags, code=2).err
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict --model m --data d", "required: --out"),
        ("predict --model m --data d --out o --device tpu", "expected 'auto', 'cpu' or 'gpu', got 'tpu'"),
        ("evaluate --model m --data d --image-shape 1,8,8", "expected 3,HEIGHT,WIDTH"),
        ("verify --model m --data d --against a --recorded r", "not allowed with argument --against"),
        ("verify --model m --data d --epoch 0", "need --against"),
        ("convert --model . --out o --format onnx --threshold 0", "--threshold is for importing"),
    ],
)
def test_utility_command_invalid_flags_exits_with_message(tercet, monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert message in tercet(*arguments.split(), code=2).err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optimizer:\n  momentun: 0.5\n", "no setting optimizer.momentun. Did you mean 'momentum'?"),
        ("epochs: 2\nepochs: 3\n", "line 2: not valid YAML: 'epochs' is set twice"),
        ("epochs: 2\n\tlr: 1\n", "line 2: not valid YAML"),
        ("epochs: !!python/object/apply:os.getcwd []\n", "line 1: not valid YAML"),
        ("- a\n", "expected lines of `setting: value`"),
    ],
)
def test_config_file_invalid_yaml_reports_path_and_cause(tercet, tmp_path, text, message):
    (path := tmp_path / "run.yaml").write_text(text)
    result = tercet("mlmt", "--config", path, code=2)
    assert str(path) in result.err
    assert message in result.err


def test_training_free_text_column_is_left_out_unless_named(tercet, tmp_path):
    rows = [f"{name},{row % 3},Item number {row},{row % 2}" for row, name in enumerate(write_images(tmp_path, 60))]
    (list_path := tmp_path / "shop.csv").write_text("\n".join(["path,kind,remark,on sale", *rows]))
    flags = ["mlmt", "--data-train", list_path, "--model", "convnet", "--print-config"]
    assert "'remark' is left out: it has 60 different values" in tercet(*flags).err
    assert "remark (60 classes)" in tercet(*flags, "--columns", "kind", "remark").err


def run_python(program, *arguments, cwd=None):
    return subprocess.run(
        [sys.executable, "-c", program, *map(str, arguments)], capture_output=True, text=True, cwd=cwd
    )


def test_commands_help_or_data_error_imports_no_framework(list_path):
    program = """
import contextlib, sys
from recipes.__main__ import dispatch
from recipes._cli.process import execute_command as execute
from recipes._recipe import list_command_names
for arguments in [[], *([name, "--help"] for name in list_command_names())]:
    with contextlib.suppress(SystemExit):
        execute(dispatch, arguments)
assert execute(dispatch, ["slst", "--data-train", sys.argv[1]]) == 2
assert not {"torch", "tensorflow", "mxnet"} & set(sys.modules)
"""
    result = run_python(program, list_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.index("--data-train") < result.stdout.index("--optimizer.kind")


def test_training_missing_framework_reports_install_command(list_path, tmp_path):
    program = "import sys; sys.modules['tensorflow'] = None; from recipes.__main__ import main; main()"
    result = run_python(program, "mlmt", "--data-train", list_path, "--model", "convnet", "--backend", "tf")
    assert result.returncode == 2
    assert 'pip install ".[tf]"' in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("name", "versions", "message"),
    [
        ("tf", {"numpy": "1.26.4", "tensorflow": "2.22.1"}, 'pip install "tensorflow<2.22"'),
        ("mxnet", {"numpy": "2.4.6"}, r'pip install "\.\[mxnet\]"'),
    ],
)
def test_check_install_incompatible_versions_raises(monkeypatch, name, versions, message):
    monkeypatch.setattr(_loading.metadata, "version", versions.get)
    monkeypatch.setattr(_loading, "list_installed_names", lambda: [name])
    with pytest.raises(TercetError, match=message):
        _loading._check_install(name)


def test_load_engine_mxnet_on_arm_suggests_other_backend(monkeypatch):
    monkeypatch.setattr(_loading.platform, "machine", lambda: "aarch64")
    with pytest.raises(TercetError, match=r"only on x86-64.*Use --backend torch"):
        _loading.load_engine("mxnet")


def test_import_shadowed_common_loads_losses_and_rejects_recipes(backend_name, tmp_path, pytestconfig):
    (tmp_path / "common.py").write_text("IS_USER_MODULE = True\n")
    program = f"""
import sys; sys.path.append({str(pytestconfig.rootpath)!r})
from backends.{backend_name}.losses import bnm_loss
import common; print(common.IS_USER_MODULE)
import recipes
"""
    result = run_python(program, cwd=tmp_path)
    assert result.stdout == "True\n"
    assert "common.py hides Tercet's own package" in result.stderr


def test_load_backend_garbage_collector_enabled_afterwards(backend_name):
    backends.load(backend_name)
    assert gc.isenabled()
