"""The argument parser, and the conversion of pydantic fields to flags."""

import argparse
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NoReturn, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from common.config.loading import get_section_type, parse_yaml
from common.utils.errors import TercetError, format_suggestion

# A repeated list flag adds to the list, except for these fields, whose values only have a meaning together.
_REPLACED_LISTS = {"mean", "std", "image_size", "image_shape", "shard", "gpu", "milestones"}
# Replacing one of these would silently change which data is read.
_UNREPEATABLE_FIELDS = {"image_root", "image_train", "image_val", "path_template", "data", "data_dir", "dataset"}


class _StoreOnceAction(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, value: Any, flag: str | None = None) -> None:
        if (previous := getattr(namespace, self.dest, value)) != value:
            parser.error(f"{flag} takes one value for all files, got {previous} and {value}")
        setattr(namespace, self.dest, value)


def add_repeat_action(key: str, keywords: dict[str, Any]) -> dict[str, Any]:
    """Returns the `add_argument` keywords with the action for repeating the flag of the dotted config key `key`."""
    name = key.rpartition(":")[2].rpartition(".")[2]
    if keywords.get("nargs") == "+":
        return keywords if name in _REPLACED_LISTS or name.endswith("_range") else {"action": "extend"} | keywords
    return {"action": _StoreOnceAction} | keywords if name in _UNREPEATABLE_FIELDS else keywords


class Parser(argparse.ArgumentParser):
    """Raises TercetError on a usage error, with a suggestion for a mistyped flag."""

    def __init__(self, command: str, summary: str | None, example: str) -> None:
        super().__init__(
            prog=f"tercet {command}",
            usage="%(prog)s [flags]",
            description=f"{summary}\n\nexample:\n  tercet {command} {example}",
            formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, max_help_position=32),
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        raise TercetError(f"{message}. See: {self.prog} --help")

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        flags = [name for name in self._option_string_actions if name.startswith("--")]
        for argument in argv:  # argparse would report a mistyped required flag as missing
            if argument.startswith("--") and (name := argument.partition("=")[0]) not in flags:
                raise TercetError(f"There is no flag {name}. {format_suggestion(name, flags)}")
        return self.parse_args(argv)


def flatten_fields(schema: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yields each leaf field with its dotted key. Mappings of sections, such as `heads`, are skipped."""
    for name, field in schema.model_fields.items():
        if not (section := get_section_type(field.annotation)):
            yield prefix + name, field
        elif get_origin(field.annotation) is not dict:
            yield from flatten_fields(section, f"{prefix}{name}.")


def format_flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def add_field_flag(group: Any, names: Sequence[str], dest: str, field: FieldInfo, **extra: Any) -> None:
    """Adds the flag for `field` to an argument group. Values stay strings, for pydantic to convert and validate.

    The field's type determines `nargs` and `metavar`. Its `json_schema_extra` overrides any `add_argument` keyword,
    and `extra` overrides both. An omitted flag sets no attribute, so `model_fields_set` tells what the user passed.
    """
    value_type = _unwrap_type(field.annotation)
    keywords: dict[str, Any] = {"metavar": "X"}
    if get_origin(value_type) is tuple:
        keywords["nargs"] = "+"
        value_type = get_args(value_type)[0]
    if value_type is bool:
        keywords = {"nargs": "?", "const": True, "metavar": "true|false"}
    elif get_origin(value_type) is dict:
        keywords |= {"type": lambda text: parse_yaml(text, names[0]), "metavar": "'{a: b, ...}'"}
    elif get_origin(value_type) is Literal:
        keywords["metavar"] = "|".join(map(str, get_args(value_type)))
    if isinstance(overrides := field.json_schema_extra, dict):
        keywords = dict(overrides) if overrides.get("action") == "store_true" else keywords | overrides
    keywords |= {"help": (field.description or "").replace("%", "%%"), "required": field.is_required()}
    group.add_argument(*names, dest=dest, default=argparse.SUPPRESS, **add_repeat_action(dest, keywords | extra))


def _unwrap_type(annotation: Any) -> Any:
    """Strips `Annotated` and `| None`."""
    is_wrapper = get_origin(annotation) is Annotated or type(None) in get_args(annotation)
    return _unwrap_type(get_args(annotation)[0]) if is_wrapper else annotation
