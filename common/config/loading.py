"""Reading, merging and validating config values."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError

from common.utils.errors import TercetError, format_suggestion
from common.utils.files import read_bytes

_Schema = TypeVar("_Schema", bound=BaseModel)


class _TextLoader(yaml.SafeLoader):
    """Loads scalars as strings for the schema to convert. Plain YAML would parse the class `no` as False."""

    yaml_implicit_resolvers: ClassVar[Any] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def parse_yaml(text: str, source: object) -> Any:
    """Parses `text`. Raises TercetError, naming `source` and the line, on invalid YAML or a duplicate key."""
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise TercetError(f"{source}, line {line}: not valid YAML: {error.problem}.") from error
    except yaml.YAMLError as error:
        raise TercetError(f"{source}: not valid YAML: {error}.") from error


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = parse_yaml(read_bytes(path).decode("utf-8-sig"), path) or {}
    except UnicodeDecodeError as error:
        raise TercetError(f"{path}: expected UTF-8 text. Save it again as UTF-8.") from error
    if not isinstance(content, dict):
        raise TercetError(f"{path}: expected lines of `setting: value`, got a {type(content).__name__}.")
    return content


def dump_yaml(config: BaseModel, exclude: set[str] | None = None) -> str:
    return yaml.safe_dump(config.model_dump(mode="json", exclude=exclude), sort_keys=False, allow_unicode=True)


def merge_configs(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merges the mappings recursively. Later ones override earlier ones."""
    result: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            both_sections = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
            result[key] = merge_configs(result[key], value) if both_sections else value
    return result


def nest_dotted_key(path: str, value: Any) -> dict[str, Any]:
    """Turns `a.b` and a value into `{"a": {"b": value}}`."""
    first, _, rest = path.partition(".")
    return {first: nest_dotted_key(rest, value) if rest else value}


def get_section_type(annotation: Any) -> type[BaseModel] | None:
    """Returns the config class in an annotation of the form `X`, `X | None` or `dict[str, X]`, or None."""
    for candidate in (annotation, *get_args(annotation)):
        if isinstance(candidate, type) and get_origin(candidate) is None and issubclass(candidate, BaseModel):
            return candidate
    return None


def normalize_config_keys(schema: type[BaseModel], values: Any, source: str, path: str = "") -> Any:
    """Returns `values` with the schema's key spelling (`batch_size` for `batch-size`).

    A value that is not a mapping is returned unchanged, for validation to report.

    Raises:
        TercetError: A key is not a field of `schema`.
    """
    if not isinstance(values, Mapping):
        return values
    fields, result = schema.model_fields, {}
    for raw_key, value in values.items():
        key = str(raw_key).replace("-", "_")
        if key not in fields:
            raise TercetError(f"{source}: there is no setting {path}{raw_key}. {format_suggestion(key, fields)}")
        section, prefix = get_section_type(fields[key].annotation), f"{path}{key}."
        if section and isinstance(value, Mapping) and get_origin(fields[key].annotation) is dict:
            value = {name: normalize_config_keys(section, value[name], source, f"{prefix}{name}.") for name in value}
        elif section:
            value = normalize_config_keys(section, value, source, prefix)
        result[key] = value
    return result


def validate_config(schema: type[_Schema], values: Mapping[str, Any], source: str) -> _Schema:
    """Returns an instance of `schema`. Raises TercetError, naming `source`, if `values` is invalid."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise TercetError(format_validation_error(error, source)) from error


def validate_json(schema: type[_Schema], content: bytes, source: Path, suffix: str = "") -> _Schema:
    """Like `validate_config`, for JSON text. `suffix` is appended to the error message."""
    try:
        return schema.model_validate_json(content)
    except ValidationError as error:
        raise TercetError(format_validation_error(error, source) + suffix) from error


def format_validation_error(error: ValidationError, source: object) -> str:
    """Formats the first 10 distinct errors, each as location, expected value and received value."""
    lines: dict[str, None] = {}
    for detail in error.errors():
        location = ".".join(str(part) for part in detail["loc"] if "[" not in str(part))
        message = detail["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
        received = "" if isinstance(detail["input"], Mapping | bytes) else f", got {str(detail['input'])[:80]!r}"
        lines[f"{source}: {location + ': ' if location else ''}{message}{received}."] = None
    return "\n".join(list(lines)[:10])
