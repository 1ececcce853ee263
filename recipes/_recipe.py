"""A recipe is a set of defaults for the one RunConfig, and the flags of the tool that it replaces."""

import argparse
import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

from common.config.loading import merge_configs, validate_config
from common.config.migrations import read_stored_config
from common.config.run import RUNTIME_CONFIG_FIELDS, RunConfig
from common.data.digits_sample import get_digits_sample
from common.model.run_files import CONFIG_FILE
from common.pipeline.distillation import resolve_distillation_config, run_distillation
from common.pipeline.run import Run, prepare_run, run_training
from common.training.run_directory import check_output_directory
from common.training.trainer import ContextGetter
from common.utils.console import log
from common.utils.errors import TercetError, format_suggestion, translate_memory_errors
from common.utils.files import get_cache_directory
from recipes._distributed import open_lazy_context

ConfigValues: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class Flag:
    """A flag of an original tool.

    Attributes:
        names: The flag and its aliases, separated by spaces.
        target: The dotted config key that receives the value, or a function from the value and all parsed flags to
            config values.
        options: Further keywords for `add_argument`.
    """

    names: str
    target: str | Callable[[Any, argparse.Namespace], ConfigValues]
    help: str
    options: ConfigValues = field(default_factory=dict)


def ignore_flag(value: object, flags: argparse.Namespace) -> ConfigValues:
    """The `Flag.target` of a flag that sets nothing."""
    return {}


def has_data_paths(values: ConfigValues) -> bool:
    return any(value for name, value in values.items() if name.startswith("data_"))


def _resolve_training_config(config: RunConfig) -> RunConfig:
    return resolve_distillation_config(config) if config.teacher else prepare_run(config).config


@dataclass(frozen=True)
class Recipe:
    """A training command. The user's values override the preset, which overrides `defaults`.

    Attributes:
        example: Flags for the example in `--help`.
        get_sample_config: Returns the config values for the built-in sample, used when `has_data` is false.
        paper_preset: The config values of `--preset paper`.
        flags: The original tool's flags. A later flag overrides an earlier one.
        resolve_config: Fills in the fields that depend on the data and the model, for `--print-config`.
    """

    name: str
    summary: str
    example: str
    get_sample_config: Callable[[], ConfigValues]
    defaults: ConfigValues = field(default_factory=dict)
    paper_preset: ConfigValues = field(default_factory=dict)
    flags: tuple[Flag, ...] = ()
    has_data: Callable[[ConfigValues], bool] = has_data_paths
    resolve_config: Callable[[RunConfig], RunConfig] = _resolve_training_config
    run_pipeline: Callable[[RunConfig, ContextGetter], Run] = run_training

    @translate_memory_errors()
    def build_config(self, overrides: ConfigValues) -> RunConfig:
        """Merges `overrides` into the defaults or, with `resume`, into the run's stored config."""
        requested = {key: value for key, value in overrides.items() if key != "format"}
        overrides = merge_configs(_read_resumed_config(overrides), requested)
        preset = self.paper_preset if overrides.get("preset") == "paper" else {}
        sample = {} if self.has_data(overrides) or overrides.get("teacher") else self.get_sample_config()
        return validate_run_config(merge_configs(self.defaults, preset, sample, overrides, {"recipe": self.name}))

    @translate_memory_errors()
    def run(self, config: RunConfig) -> Run:
        """Runs the pipeline. The result's `summary` is empty on every rank but 0."""
        check_output_directory(config)
        with open_lazy_context(config) as get_context:
            run = (run_distillation if config.teacher else self.run_pipeline)(config, get_context)
            get_context().barrier()  # no rank exits before rank 0 has written all files
            return run if get_context().is_main_process else replace(run, summary="")


def validate_run_config(values: ConfigValues) -> RunConfig:
    return validate_config(RunConfig, values, "settings")


def get_digits_config(task: str, splits: Sequence[str] = ("train", "val", "test"), **files: str) -> dict[str, Any]:
    """Returns the config values that train a small network on the built-in digits.

    Args:
        task: The prefix of the list files: `digit`, `tasks` or `tags`.
        splits: The splits that use the list `{task}_{split}.lst`.
        **files: Further list files, by config key.
    """
    directory = get_digits_sample(get_cache_directory() / "samples")
    log.info(f"No data was given, so this trains on the sample in {directory}")
    files |= {f"data_{split}": f"{task}_{split}.lst" for split in splits}
    return {"model": "convnet", "epochs": 10, "batch_size": 32} | {key: directory / name for key, name in files.items()}


def _read_resumed_config(overrides: ConfigValues) -> dict[str, Any]:
    """Returns the stored config of the run that `overrides` resumes, or {} if there is none."""
    config = validate_run_config({key: overrides[key] for key in ("out", "resume") if key in overrides})
    if not (config.resume and config.out and (config.out / CONFIG_FILE).exists()):
        return {}
    # Another backend may lack the stored precision or loader, and the cluster may no longer exist.
    excluded = RUNTIME_CONFIG_FIELDS if overrides.get("backend") else {"kv_store"}
    return {key: value for key, value in read_stored_config(config.out / CONFIG_FILE).items() if key not in excluded}


def get_recipe_name(overrides: ConfigValues) -> str:
    return str(merge_configs({"recipe": RunConfig().recipe}, _read_resumed_config(overrides), overrides)["recipe"])


def list_command_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]) if module.name[0] != "_"]


def find_command(name: str) -> ModuleType:
    if name not in list_command_names():
        raise TercetError(f"There is no command {name!r}. {format_suggestion(name, list_command_names())}")
    return importlib.import_module(f"recipes.{name}")


def find_recipe(name: str) -> Recipe:
    recipe = getattr(find_command(name), "RECIPE", None)
    if not isinstance(recipe, Recipe):
        raise TercetError(f"Expected a training recipe, got the command {name!r}.")
    return recipe
