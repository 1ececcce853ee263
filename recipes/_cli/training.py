"""The command line of a training recipe: a flag per config field, `--config` files and the original tool's flags."""

import argparse
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common.config.loading import dump_yaml, merge_configs, nest_dotted_key, normalize_config_keys, read_yaml
from common.config.run import HeadConfig, RunConfig
from common.utils.console import log
from common.utils.errors import TercetError
from recipes._cli.parser import Parser, add_field_flag, add_repeat_action, flatten_fields, format_flag
from recipes._recipe import Recipe

_COMMON_KEYS = ["data_train", "data_val", "data_test", "data_target", "image_root", "model", "backend", "out"]
_COMMON_KEYS += ["epochs", "image_size", "batch_size", "lr", "freeze", "seed", "preset", "resume"]
_CONFIG_PREFIX = "config:"  # marks the argparse destinations that are config keys


def run_training_command(recipe: Recipe, argv: Sequence[str]) -> int:
    flags = _build_parser(recipe, argv).parse(argv)
    config = recipe.build_config(_collect_overrides(recipe, flags))
    if flags.print_config:
        print(dump_yaml(recipe.resolve_config(config), exclude={"out", "resume"}), end="")
        return 0
    run = recipe.run(config)
    if not run.summary:  # not rank 0
        return 0
    print(run.summary)
    log.info(f"\nNext: tercet predict --model {shlex.quote(str(run.path))} --data YOUR_DATA --out predictions.csv")
    return 0


def _build_parser(recipe: Recipe, argv: Sequence[str]) -> Parser:
    parser = Parser(recipe.name, recipe.summary, recipe.example)
    common_group = parser.add_argument_group("common flags")
    other_group = parser.add_argument_group("other flags")
    fields = dict(flatten_fields(RunConfig))
    for key in [*_COMMON_KEYS, *(key for key in fields if key not in (*_COMMON_KEYS, "format", "recipe"))]:
        group = common_group if key in _COMMON_KEYS else other_group
        add_field_flag(group, [format_flag(key)], _CONFIG_PREFIX + key, fields[key])
    common_group.add_argument("--config", type=Path, action="append", metavar="FILE", help="YAML; flags override it")
    common_group.add_argument("--print-config", action="store_true", help="print the resolved config and exit")

    group = parser.add_argument_group("heads", "Replace NAME with a label column's name, or with a new name.")
    head_names = [match[1] for argument in argv if (match := re.match(r"--heads\.([^=]+)\.[\w-]+(=|$)", argument))]
    for head in dict.fromkeys(head_names or ["NAME"]):
        for key, field in HeadConfig.model_fields.items():
            name = f"--heads.{head}.{key.replace('_', '-')}"
            add_field_flag(group, [name], f"{_CONFIG_PREFIX}heads.{head}.{key}", field)

    group = parser.add_argument_group("flags of the original tool")
    for flag in recipe.flags:
        keywords: dict[str, Any] = {"metavar": "X"} if "action" not in flag.options else {}
        keywords |= {"dest": flag.names, "default": argparse.SUPPRESS, "help": flag.help, **flag.options}
        if isinstance(flag.target, str):
            keywords = add_repeat_action(flag.target, keywords | ({"nargs": "+"} if flag.target[:5] == "data_" else {}))
        group.add_argument(*flag.names.split(), **keywords)
    return parser


def _collect_overrides(recipe: Recipe, flags: argparse.Namespace) -> dict[str, Any]:
    """Merges, in rising priority: config files, the original tool's flags, and the flags of config fields."""
    paths = [path.expanduser() for path in flags.config or ()]
    file_values = [normalize_config_keys(RunConfig, read_yaml(path), str(path)) for path in paths]
    for path, content in zip(paths, file_values, strict=True):
        if content.get("recipe", recipe.name) != recipe.name:
            raise TercetError(f"{path}: these are settings for {content['recipe']}, not for {recipe.name}.")
    for flag in recipe.flags:  # both spellings of a list flag add to one list
        dest = f"{_CONFIG_PREFIX}{flag.target}"
        if all(isinstance(getattr(flags, name, None), list) for name in (flag.names, dest)):
            setattr(flags, dest, getattr(flags, flag.names) + getattr(flags, dest))
    field_values = [_nest_flag(dest, value) for dest, value in vars(flags).items() if dest.startswith(_CONFIG_PREFIX)]
    flag_values = merge_configs(*field_values)
    original_flags = [(flag, getattr(flags, flag.names)) for flag in recipe.flags if flag.names in flags]
    # A target function can read the config values, and the other original flags under their first name.
    values_by_name = {flag.names.split()[0].lstrip("-").replace("-", "_"): value for flag, value in original_flags}
    all_flags = argparse.Namespace(**merge_configs(*file_values, flag_values) | values_by_name)
    original_values = [
        nest_dotted_key(flag.target, value) if isinstance(flag.target, str) else flag.target(value, all_flags)
        for flag, value in original_flags
    ]
    return merge_configs(*file_values, *original_values, flag_values)


def _nest_flag(dest: str, value: Any) -> dict[str, Any]:
    key, value = (
        dest.removeprefix(_CONFIG_PREFIX),
        None if value == "null" or (value == ["null"] and "data_" in dest) else value,
    )
    if key.startswith("heads."):  # a head's name may contain dots
        head, _, field_name = key.removeprefix("heads.").rpartition(".")
        return {"heads": {head: {field_name: value}}}
    return nest_dotted_key(key, value)
