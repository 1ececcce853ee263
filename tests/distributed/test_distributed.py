"""Two replicas on each engine equal one process that averages the same two gradients, and report failures."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import backends
from common.config.optimizer import OptimizerConfig
from common.model.serialization import load_model
from common.runtime.distributed import DistributedContext
from common.runtime.optimizer import apply_update, compute_step_scalars
from common.runtime.protocol import Runtime, TrainState
from tests.distributed.cluster import ENGINES, run_job
from tests.support import assert_all_close, save_smooth_model, write_images, write_lst


def get_engine_params(*names):
    return [pytest.param(name, marks=pytest.mark.needs(ENGINES[name])) for name in names or ENGINES]


class AveragingContext(DistributedContext):
    """The reference: each batch's gradient from a separate learner, averaged and applied in NumPy."""

    def create_learner(self, spec, state, precision):
        self.spec, self.state, self.local_learner = spec, state, self
        return self

    def get_state(self):
        return self.state

    def predict(self, batch):
        return self.backend.create_learner(self.spec, self.state, Runtime()).predict(batch)

    def step(self, batches, learning_rate):
        # From zero, and without decay, SGD's velocity is the gradient.
        groups = tuple(replace(group, weight_decay=0.0) for group in self.spec.groups)
        gradient_spec = replace(self.spec, optimizer=OptimizerConfig(kind="sgd"), groups=groups)
        zero_state = TrainState(
            0, self.state.weights, {key: np.zeros_like(slot) for key, slot in self.state.slots.items()}
        )
        learners = [self.backend.create_learner(gradient_spec, zero_state, Runtime()) for _ in batches]
        losses = [learner.step(batch, 0.0) for learner, batch in zip(learners, batches, strict=True)]
        first, second = (learner.get_state() for learner in learners)
        weights, slots = {name: (first.weights[name] + second.weights[name]) / 2 for name in first.weights}, {}
        scalars = compute_step_scalars(self.spec.optimizer, learning_rate, self.state.step + 1)
        for group in self.spec.groups:
            for name, key in ((name, f"velocity/{name}") for name in group.names):
                gradient = (first.slots[key] + second.slots[key]) / 2
                weights[name], slots[key] = apply_update(
                    self.spec.optimizer, group, scalars, weights[name], gradient, [self.state.slots[key]]
                )
        self.state = TrainState(self.state.step + 1, weights, slots)
        return losses


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    """BNM on a network with batch norm, a cached frozen stage, a learning rate schedule, and an odd row count."""
    directory = tmp_path_factory.mktemp("data")
    names = write_images(directory, 45)
    for split, rows in {"train": range(24), "val": range(24, 31), "target": range(31, 45)}.items():
        write_lst(directory / f"{split}.lst", [[n % 3] for n in rows], [names[n] for n in rows])
    data = [
        argument for split in ("train", "val", "target") for argument in (f"--data-{split}", directory / f"{split}.lst")
    ]
    flags = "--freeze block1 --adapt.method bnm --batch-size 6 --optimizer.kind sgd --lr 0.02"
    return ["mlmt", *data, "--model", save_smooth_model(directory / "model"), *flags.split()]


@pytest.fixture(scope="module")
def train_reference(tercet, arguments, tmp_path_factory):
    @cache
    def run(backend_name):
        directory = tmp_path_factory.mktemp("averaged")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                backends,
                "load_context_initializer",
                lambda _: lambda options: AveragingContext(options.backend, [Runtime()] * 2),
            )
            tercet(*arguments, "--steps", 10, "--backend", backend_name, "--out", directory)
        return directory

    return run


@pytest.mark.parametrize("engine", get_engine_params())
def test_training_two_replicas_averages_gradients(engine, repeat, arguments, train_reference, tmp_path):
    reference_run = train_reference(ENGINES[engine])
    exit_codes, out, err = run_job(engine, [*arguments, "--steps", 10, "--out", tmp_path / "run"])
    assert set(exit_codes) == {0}, err
    assert err.count("as 2 replicas") == out.count("\ntarget ") == 1
    assert_all_close(load_model(tmp_path / "run").weights, load_model(reference_run).weights)
    actual, expected = (json.loads((run / "metrics.json").read_text()) for run in (tmp_path / "run", reference_run))
    for split, count in {"val": 7, "target": 14}.items():
        assert actual[split]["task1"]["count"] == count
        assert actual[split]["task1"]["accuracy"] == expected[split]["task1"]["accuracy"]


@pytest.mark.parametrize("engine", get_engine_params("torchrun", "torch replicas", "tf workers", "mxnet dist_sync"))
def test_training_killed_worker_fails_and_resumes_on_one_replica(tercet, engine, arguments, tmp_path):
    run = tmp_path / "run"
    flags = ["--steps", 200, "--checkpoint-seconds", 0, "--worker-timeout", 10, "--out", run]
    exit_codes, _, err = run_job(engine, [*arguments, *flags], kill_pattern=run / "checkpoints/*/step-00000001?")
    assert 0 not in exit_codes, err
    assert not (run / "metrics.json").exists()
    resumed = tercet("mlmt", "--resume", "--out", run, "--replicas", 1, "--checkpoint-seconds", 60)
    assert "resuming at step" in resumed.err
    assert json.loads((run / "metrics.json").read_text())["val"]["task1"]["accuracy"] == 1


@pytest.mark.needs("torch")
@pytest.mark.parametrize("recipe", ["gamblers --epochs 2 --rewards 2 3", "ska --steps 20", "bnm --steps 20"])
def test_recipes_multiple_phases_finish_on_two_workers(recipe, tmp_path):
    exit_codes, _, err = run_job("torch replicas", [*recipe.split(), "--out", tmp_path / "run"])
    assert exit_codes == [0], err
    assert "as 2 replicas" in err
    assert load_model(tmp_path / "run").heads


def test_dist_sync_without_cluster_exits_with_error(tercet, backend_name, arguments, tmp_path):
    result = tercet(*arguments, "--backend", backend_name, "--kv-store", "dist_sync", "--out", tmp_path / "run", code=2)
    assert "cluster" in result.err
