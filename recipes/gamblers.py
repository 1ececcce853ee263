"""Deep Gamblers: a classifier that learns when to abstain."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from common.config.loading import merge_configs, read_yaml
from common.config.migrations import read_stored_config
from common.config.run import RUNTIME_CONFIG_FIELDS, RunConfig
from common.data.splits import TEST, VAL
from common.methods.abstention.gamblers import get_configured_rewards, read_gamblers_tables
from common.methods.abstention.reward_sweep import format_rewards_label, format_rewards_summary, get_reward_directory
from common.model.run_files import CONFIG_FILE
from common.pipeline.gamblers import resolve_gamblers_config, run_gamblers
from common.pipeline.run import Run
from common.preparation.defaults.general import DEFAULT_REWARD
from common.utils.errors import TercetError
from recipes._api import load
from recipes._cli.process import run_command
from recipes._cli.training import run_training_command
from recipes._compat.gamblers import COVERAGES, SGD, STEP_SCHEDULE, get_dataset_defaults
from recipes._recipe import (
    ConfigValues,
    Flag,
    Recipe,
    get_digits_config,
    has_data_paths,
    ignore_flag,
    validate_run_config,
)


class _TrainingRecipe(Recipe):
    """A recipe whose defaults depend on the named data set."""

    def build_config(self, overrides: ConfigValues) -> RunConfig:
        overrides = _apply_implied_values(overrides)
        values = get_dataset_defaults(_validate_overrides(overrides))
        return Recipe.build_config(replace(self, defaults=merge_configs(self.defaults, values)), overrides)


class _EvaluationRecipe(Recipe):
    """`--evaluate` scores the runs that the same flags trained, and writes nothing."""

    def build_config(self, overrides: ConfigValues) -> RunConfig:
        overrides = _apply_implied_values(overrides)
        directories = _find_run_directories(_validate_overrides(overrides))
        stored_config = read_stored_config(next(iter(directories.values())) / CONFIG_FILE)
        stored_values = {key: value for key, value in stored_config.items() if key not in RUNTIME_CONFIG_FIELDS}
        return _validate_overrides(merge_configs(stored_values, overrides, {"abstain": {"rewards": list(directories)}}))

    def run(self, config: RunConfig) -> Run:
        directories = _find_run_directories(config)
        tables = {name: table for name, table in read_gamblers_tables(config).items() if name in (VAL, TEST)}
        if not tables:
            raise TercetError("--evaluate: expected labelled rows to score, found none. Give --data-test.")
        results, coverage = {}, config.abstain.coverage
        for reward, directory in directories.items():
            classifier = load(directory, config.backend, device=config.device)
            results[reward] = {name: classifier.evaluate(table, coverage) for name, table in tables.items()}
        return Run(directory, results[reward], format_rewards_summary(results))


def _validate_overrides(overrides: ConfigValues) -> RunConfig:
    return validate_run_config({**overrides, "recipe": "gamblers"})


def _apply_implied_values(overrides: ConfigValues) -> dict[str, Any]:
    """Applies the original's conventions: `--arch` alone is the model, and a named data set has a default `out`."""
    values = dict(overrides)
    save_directory = values.pop("save", None)
    if values.get("arch") and not values.get("model"):
        values["model"] = values.pop("arch")
    abstention = _validate_overrides(values).abstain
    if abstention.data_dir and not abstention.dataset and not values.get("resume"):
        values = merge_configs(values, {"abstain": {"dataset": "cifar10"}})
    requested = _validate_overrides(values)
    if save_directory and requested.out:
        raise TercetError("Expected --save or --out, got both.")
    if save_directory or (requested.abstain.dataset and not requested.out):
        config = _validate_overrides(merge_configs(get_dataset_defaults(requested), values))
        rewards = get_configured_rewards(config) or (DEFAULT_REWARD,)
        name = f"{Path(config.model or 'default').name}_gambling_{format_rewards_label(rewards)}"
        out = Path(save_directory or "save", config.abstain.dataset or "custom", name)
        values = merge_configs(values, {"out": out, "abstain": {"rewards": rewards}})
    return values


def _find_run_directories(config: RunConfig) -> dict[float, Path]:
    if not (root := config.out):
        raise TercetError("--evaluate: expected the --out, --save or --dataset that the run was trained with.")
    config_path = root / CONFIG_FILE
    stored_rewards = get_configured_rewards(_validate_overrides(read_yaml(config_path))) if config_path.exists() else ()
    rewards = get_configured_rewards(config) or stored_rewards
    directories = {
        reward: root if stored_rewards == (reward,) else get_reward_directory(root, stored_rewards or rewards, reward)
        for reward in rewards
    }
    for directory in directories.values() or [root]:
        if not directories or not (directory / CONFIG_FILE).exists():
            raise TercetError(f"{directory}: expected a trained run, found none. Train first, without --evaluate.")
    return directories


def _translate_sgd(value: str, flags: argparse.Namespace) -> ConfigValues:
    """The original's momentum and weight decay are SGD's, so either flag selects SGD."""
    return {"optimizer": SGD | {key: getattr(flags, key) for key in ("momentum", "weight_decay") if key in flags}}


def _translate_schedule(value: object, flags: argparse.Namespace) -> ConfigValues:
    milestones = getattr(flags, "schedule", None)  # a mapping here is the `schedule` config section
    milestones = milestones if isinstance(milestones, list) else None
    overrides = {"milestones": milestones, "gamma": getattr(flags, "gamma", None)}
    return {"schedule": STEP_SCHEDULE | {key: value for key, value in overrides.items() if value is not None}}


def _has_data(values: ConfigValues) -> bool:
    return bool(_validate_overrides(values).abstain.dataset) or has_data_paths(values)


_MULTIPLE, _SWITCH = {"nargs": "+"}, {"action": "store_true"}
_FLAGS = (
    Flag("--rewards -o", "abstain.rewards", "train a model for each; they share their warm-up", _MULTIPLE),
    Flag("--dataset -d", "abstain.dataset", "cifar10, cifar100, svhn or catsdogs, in place of data files"),
    Flag("--data-dir", "abstain.data_dir", "where that data set is stored or downloaded to"),
    Flag("--coverage", "abstain.coverage", "the tables' coverages, in percent", _MULTIPLE),
    Flag("--pretrain", "warmup_epochs", "epochs of cross-entropy, counted inside --epochs"),
    Flag("--save -s", "save", "runs go to X/DATASET/MODEL_gambling_o=REWARD; default with --dataset: save"),
    Flag("--evaluate -e", ignore_flag, "print the tables of runs that are trained already", _SWITCH),
    Flag("--train -t", ignore_flag, "train, which is the default", _SWITCH),
    Flag("-a", "arch", "as --arch: vgg16_bn or vgg16, with fresh weights"),
    Flag("--train-batch", "batch_size", "as --batch-size"),
    Flag("--momentum", _translate_sgd, "train with SGD and this momentum"),
    Flag("--weight-decay --wd", _translate_sgd, "train with SGD and this weight decay"),
    Flag("--schedule", _translate_schedule, "multiply --lr by --gamma after these epochs", _MULTIPLE),
    Flag("--gamma", _translate_schedule, "that factor; default: 0.5"),
    Flag("--gpu-id", "gpu", "which GPU, if there is one"),
    Flag("--manualSeed", "seed", "as --seed"),
    Flag("--test-batch", ignore_flag, "no effect: results do not depend on it", {"type": int}),
    Flag("--workers -j", ignore_flag, "no effect: images load on all cores", {"type": int}),
)

RECIPE = _TrainingRecipe(
    name="gamblers",
    summary=__doc__,
    example="--data-train train.csv --rewards 2.2 4 --out runs/abstaining",
    get_sample_config=lambda: get_digits_config("digit"),
    defaults={"batch_size": 32, "abstain": {"coverage": COVERAGES}},
    flags=_FLAGS,
    has_data=_has_data,
    resolve_config=resolve_gamblers_config,
    run_pipeline=run_gamblers,
)


def main(argv: Sequence[str]) -> int:
    should_evaluate = {"-e", "--evaluate"} & set(argv) and not {"-t", "--train"} & set(argv)
    return run_training_command(_EvaluationRecipe(**vars(RECIPE)) if should_evaluate else RECIPE, argv)


if __name__ == "__main__":
    run_command(main)
