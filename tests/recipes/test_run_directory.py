"""The run directory: overwrite protection, recovery from failures, and feature cache invalidation."""

import errno
import json
import os
import shutil
import subprocess
import sys
import time

import cv2
import numpy as np
import pytest
from filelock import FileLock

from common.model.serialization import load_model
from common.training.feature_cache import get_features_directory
from common.training.frozen import FrozenFeatureExtractor
from common.training.phase import TrainingPhase
from common.utils import files
from tests.support import assert_all_close, write_images, write_lst


@pytest.fixture
def flags(tmp_path):
    list_path = write_lst(tmp_path / "train.lst", [[n % 3] for n in range(24)], write_images(tmp_path, 24))
    return ["slst", "--data-train", list_path, "--model", "convnet", "--batch-size", 8, "--steps", 6]


def test_train_existing_run_is_not_overwritten(tercet, flags, tmp_path):
    first = tercet(*flags, "--out", run := tmp_path / "run")
    original_bytes = (run / "model.safetensors").read_bytes()
    assert "already holds a run" in tercet(*flags, "--seed", 1, "--out", run, code=2).err
    assert tercet("slst", "--resume", "--out", run).out == first.out
    assert (run / "model.safetensors").read_bytes() == original_bytes
    assert not (run / "checkpoints").exists()


def test_train_without_out_creates_new_directories(tercet, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tercet(*flags)
    tercet(*flags)
    assert sorted(path.name for path in (tmp_path / "runs").iterdir()) == ["slst-1", "slst-2"]


def test_train_locked_directory_fails(tercet, flags, tmp_path):
    (run := tmp_path / "run").mkdir()
    with FileLock(run / ".lock"):
        assert "another run is using" in tercet(*flags, "--out", run, code=2).err


def test_resume_changed_config_or_data_reports_change(tercet, flags, tmp_path):
    tercet(*flags, "--out", run := tmp_path / "run")
    assert "batch_size was 8 and is now 4" in tercet("slst", "--resume", "--out", run, "--batch-size", 4, code=2).err
    write_images(tmp_path, 24, seed=1)
    assert "the training data changed" in tercet("slst", "--resume", "--out", run, code=2).err


def test_train_nan_loss_keeps_last_finite_checkpoint(tercet, backend_name, flags, tmp_path, monkeypatch):
    monkeypatch.setattr(TrainingPhase, "get_learning_rate", lambda _, step: 1e-3 if step < 3 else np.nan)
    result = tercet(*flags, "--backend", backend_name, "--checkpoint-seconds", 0, "--out", tmp_path / "run", code=2)
    assert "diverged by step 4" in result.err
    checkpoint = load_model(tmp_path / "run/checkpoints/train/step-000000003")
    assert all(np.isfinite(array).all() for array in checkpoint.weights.values())


def test_train_full_disk_keeps_last_checkpoint(tercet, flags, tmp_path, monkeypatch):
    save_file = files.save_file

    def save_or_fail(arrays, path, metadata):
        if "step-000000004" in str(path):
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save_file(arrays, path, metadata)

    with monkeypatch.context() as patch:
        patch.setattr(files, "save_file", save_or_fail)
        assert "No space left" in tercet(*flags, "--checkpoint-seconds", 0, "--out", tmp_path / "a", code=2).err
    assert [path.name for path in (tmp_path / "a/checkpoints/train").iterdir()] == ["step-000000003"]
    tercet("slst", "--resume", "--out", tmp_path / "a")
    tercet(*flags, "--out", tmp_path / "b")
    assert_all_close(load_model(tmp_path / "a").weights, load_model(tmp_path / "b").weights, tolerance=0)


def test_resume_killed_run_gives_identical_weights(tercet, backend_name, flags, tmp_path):
    arguments = [*flags[1:-1], 36, "--backend", backend_name, "--checkpoint-seconds", 0, "--resume", "--out"]
    # Only the runs that are killed need a subprocess, which has to import the framework again.
    command = [sys.executable, "-m", "recipes.slst", *map(str, arguments), tmp_path / "killed"]
    tercet("slst", *arguments, tmp_path / "uninterrupted")
    for step in (10, 20):
        process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        while not any(path.name >= f"step-{step:09d}" for path in (tmp_path / "killed").glob("checkpoints/*/step-*")):
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
        process.wait()
    tercet("slst", *arguments, tmp_path / "killed")
    killed, uninterrupted = (tmp_path / name for name in ("killed", "uninterrupted"))
    assert_all_close(load_model(killed).weights, load_model(uninterrupted).weights, tolerance=0)
    steps = [
        [json.loads(line)["step"] for line in (run / "metrics.jsonl").read_text().splitlines()]
        for run in (killed, uninterrupted)
    ]
    assert steps[0] == steps[1]


@pytest.fixture
def pop_computed_count(monkeypatch, tmp_path):
    """Returns a function that gives the number of rows computed for the feature cache since its last call."""
    monkeypatch.setenv("TERCET_CACHE", str(tmp_path / "cache"))
    counts, compute = [], FrozenFeatureExtractor._compute_features
    monkeypatch.setattr(
        FrozenFeatureExtractor,
        "_compute_features",
        lambda self, inputs, rows: counts.append(len(rows)) or compute(self, inputs, rows),
    )

    def pop_count():
        total = sum(counts)
        counts.clear()
        return total

    return pop_count


def test_feature_cache_cold_warm_or_disabled_gives_same_weights(
    tercet, backend_name, flags, pop_computed_count, tmp_path, monkeypatch
):
    frozen_flags = [*flags, "--freeze", "block2", "--backend", backend_name]
    tercet(*frozen_flags, "--out", tmp_path / "cold")
    assert pop_computed_count() == 24
    tercet(*frozen_flags, "--out", tmp_path / "warm")
    monkeypatch.setenv("TERCET_CACHE_GB", "0")
    shutil.rmtree(get_features_directory())
    assert "no room" in tercet(*frozen_flags, "--out", tmp_path / "uncached").err
    assert pop_computed_count() == 0
    cold, warm, uncached = (load_model(tmp_path / name).weights for name in ("cold", "warm", "uncached"))
    assert_all_close(warm, cold, tolerance=0)
    assert_all_close(uncached, cold, 1e-3)
    assert (cold["block2.bn1.running_var"] == 1).all()
    assert (cold["block3.bn1.running_var"] != 1).all()


def test_feature_cache_changed_input_recomputes_rows(tercet, flags, pop_computed_count, tmp_path):
    output_directories = (tmp_path / f"run{n}" for n in range(9))

    def count_computed_rows(*extra_flags):
        tercet(*flags, "--freeze", "backbone", *extra_flags, "--out", next(output_directories))
        return pop_computed_count()

    assert count_computed_rows() == 24
    cv2.imwrite(str(tmp_path / "5.png"), np.zeros((16, 16, 3), np.uint8))
    assert count_computed_rows() == 1
    assert count_computed_rows("--seed", 1) == 24
    assert count_computed_rows("--resize.interpolation", "cubic") == 24
    assert count_computed_rows("--mean", 0) == 24
    for shard in get_features_directory().glob("*/*.shard"):
        shard.write_bytes(shard.read_bytes()[:-8])
    assert count_computed_rows() == 24


def test_feature_cache_over_limit_evicts_shards(tercet, flags, pop_computed_count, tmp_path, monkeypatch):
    monkeypatch.setenv("TERCET_CACHE_GB", "14e-6")
    for seed in range(4):
        tercet(*flags, "--freeze", "backbone", "--seed", seed, "--out", tmp_path / f"run{seed}")
    assert pop_computed_count() == 4 * 24
    assert 6000 < sum(path.stat().st_size for path in get_features_directory().glob("*/*")) < 14500
