"""The `check` command."""

import os
import subprocess
import sys

from tests.unit.reader_helpers import write_image


def test_check_overlapping_splits_passes_with_warning(tmp_path, tercet):
    for name, seed in {"train/cat/1.png": 1, "train/dog/2.png": 2, "val/cat/3.png": 1, "val/dog/4.png": 4}.items():
        write_image(tmp_path / name, seed)
    result = tercet("check", "--data", tmp_path / "train", "--data-val", tmp_path / "val")
    assert ["cat", "1", "1"] in [line.split() for line in result.out.splitlines()]
    assert result.out.endswith("Found no problems.\n")
    assert "1 of 2 inputs are also in" in result.err


def test_check_invalid_data_lists_every_problem(tmp_path, tercet):
    (tmp_path / "a.lst").write_text("".join(f"{row}\t1\t{row}.png\n" for row in range(30)) + "30\t0.5\tgood.png\n")
    write_image(tmp_path / "good.png")
    out = tercet("check", "--data", tmp_path / "a.lst", code=1).out
    assert all(f"line {row + 1}: {tmp_path}/{row}.png: not found." in out for row in range(30))
    assert "line 31, column task1" in out and out.endswith("Found 31 problems.\n")


def test_check_ambiguous_value_is_resolved_by_flag(tmp_path, tercet):
    for seed in range(3):
        write_image(tmp_path / f"{seed}.png", seed)
    (tmp_path / "a.csv").write_text("path,pet\n0.png,cat\n1.png,dog\n2.png,None\n")
    assert "line 4, column pet: 'None' can be" in tercet("check", "--data", tmp_path / "a.csv", code=1).out
    out = tercet("check", "--data", tmp_path / "a.csv", "--missing-values", "None").out
    assert "pet (2 classes): cat 1, dog 1; 1 unlabelled ('None')." in out


def test_check_missing_file_exits_with_usage_error(tmp_path, tercet):
    assert "a.lst: not found" in tercet("check", "--data", tmp_path / "a.lst", code=2).err


def test_check_valid_data_imports_no_framework(tmp_path):
    (tmp_path / "a.txt").write_text("1 2 3\n2 3 4\n")
    script = (
        "import sys; from recipes import check; check.main(sys.argv[1:]);"
        "print(sorted({'torch', 'tensorflow', 'mxnet'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, "--data", tmp_path / "a.txt"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, text=True)
    assert output.endswith("Found no problems.\n[]\n")
