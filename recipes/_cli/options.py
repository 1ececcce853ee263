"""Base schemas for the utility commands. Each field is a flag."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, Field, PrivateAttr
from typing_extensions import Self

from common.config.base import BaseConfig
from common.config.loading import merge_configs, nest_dotted_key, validate_config
from common.config.run import RunConfig, list_paths
from common.data.table import Table
from common.preparation.data_files import (
    read_inference_data,
)
from common.utils.hardware import BackendName, Device, Precision
from recipes._cli.parser import Parser, add_field_flag, flatten_fields, format_flag

# Not made absolute, so that messages show the path as it was typed.
UserPath = Annotated[Path, AfterValidator(lambda path: path.expanduser())]


def define_flag(default: Any, metavar: str | None, description: str, **keywords: Any) -> Any:
    """Returns the pydantic field for a flag that takes a value.

    Args:
        default: `...` for a required flag. A number or string is appended to the help text.
        metavar: The value's name in `--help`; None lists the choices of a `Literal`.
        description: The help text.
        **keywords: Further keywords for `add_argument`.
    """
    suffix = f"; default: {default}" if isinstance(default, str | int | float) else ""
    keywords |= {"metavar": metavar} if metavar else {}
    return Field(default, description=description + suffix, json_schema_extra=keywords)


def define_switch(description: str) -> Any:
    """Returns the pydantic field for a flag that takes no value."""
    return Field(False, description=description, json_schema_extra={"action": "store_true"})


class CommandOptions(BaseConfig):
    """The validated flags of one command.

    Attributes:
        aliases: A second flag name, by field.
        groups: The space-separated fields under each heading of `--help`. Other fields come first.
        ignored_flags: Flags that are accepted with a value, hidden from `--help` and discarded.
        path_lists: Fields whose flag takes several paths. The field holds the first, and `get_paths` returns all.
    """

    aliases: ClassVar[Mapping[str, str]] = {}
    groups: ClassVar[Mapping[str, str]] = {}
    ignored_flags: ClassVar[Sequence[str]] = ()
    path_lists: ClassVar[Sequence[str]] = ()
    _paths: dict[str, list[Path]] = PrivateAttr(default_factory=dict)

    def get_paths(self, key: str = "data") -> list[Path]:
        return self._paths.get(key) or list_paths(getattr(self, key))

    @classmethod
    def parse_args(cls, parser: Parser, argv: Sequence[str]) -> Self:
        """Adds the schema's flags to `parser` and parses `argv`. Raises TercetError on an invalid flag or value."""
        fields = dict(sorted(flatten_fields(cls), key=lambda item: not item[1].is_required()))  # required flags first
        grouped_keys = " ".join(cls.groups.values()).split()
        groups: dict[Any, list[str]] = {parser: [key for key in fields if key not in grouped_keys]}
        groups |= {parser.add_argument_group(title): keys.split() for title, keys in cls.groups.items()}
        for group, keys in groups.items():
            for key in keys:
                extra = {"nargs": "+"} if key in cls.path_lists else {}
                add_field_flag(group, [format_flag(key), *cls.aliases.get(key, "").split()], key, fields[key], **extra)
        for name in cls.ignored_flags:
            parser.add_argument(name, help=argparse.SUPPRESS)
        flags = {key: value for key, value in vars(parser.parse(argv)).items() if key in fields}
        values = [nest_dotted_key(key, value[0] if key in cls.path_lists else value) for key, value in flags.items()]
        options = validate_config(cls, merge_configs(*values), "flags")
        options._paths = {key: [Path(text).expanduser() for text in flags.get(key, ())] for key in cls.path_lists}
        return options


class ModelOptions(CommandOptions):
    """The arguments of `recipes.load`."""

    model: UserPath = define_flag(..., "DIR", "a run directory")
    backend: BackendName | None = define_flag(None, None, "default: the first one installed")
    device: Device = define_flag("auto", None, "auto uses a GPU if there is one")
    precision: Precision = define_flag("fp32", None, "floating-point format for inference")


class ReaderOptions(CommandOptions):
    """Where the data is and how to read it."""

    path_lists: ClassVar[Sequence[str]] = ("data",)

    data: UserPath = define_flag(..., "PATH", "the inputs; any labels in them are ignored")
    image_root: UserPath | None = define_flag(None, "DIR", "base directory of image paths; default: that of the list")
    path_template: str | None = define_flag(None, "TEXT", "builds image paths from columns, as in images/{id}.jpg")

    def read_table(self, *, load_labels: bool = True) -> Table:
        """Reads all files of `--data`. With labels, later files win, and a split column selects the rows to score."""
        values = {"image_root": self.image_root, "path_template": self.path_template}
        config = RunConfig().model_copy(update=values | {"skip_bad": getattr(self, "skip_bad", False)})
        return read_inference_data(self.get_paths(), config, getattr(self, "model", None), load_labels=load_labels)


class DataOptions(ReaderOptions):
    """The data flags of every command that runs a model. The aliases are those of the original test scripts."""

    aliases: ClassVar[Mapping[str, str]] = {"data": "--image-txt", "image_root": "--image-folder"}

    skip_bad: bool = define_switch("skip, and count, missing or corrupt images")
