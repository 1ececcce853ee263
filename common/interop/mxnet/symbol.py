"""Reads MXNet's `-symbol.json` files without MXNet. The three format versions store attributes under different keys."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field, NonNegativeInt

from common.config.loading import validate_json
from common.networks import NORMALIZE
from common.utils.errors import TercetError, format_suggestion

MAX_BYTES, MAX_OPERATORS = 32 << 20, 50_000
INPUT, BGR = "input", "to_bgr"

_NodeEntry = Annotated[list[NonNegativeInt], Field(min_length=2, max_length=3)]


class _NodeJson(BaseModel):
    op: str
    name: str
    inputs: list[_NodeEntry]
    param: dict[str, str] = {}  # up to MXNet 0.8
    attr: dict[str, str] = {}  # up to 0.12
    attrs: dict[str, str] = {}


class _SymbolJson(BaseModel):
    nodes: list[_NodeJson] = Field(max_length=MAX_OPERATORS)
    heads: list[_NodeEntry] = Field(min_length=1, max_length=MAX_OPERATORS)


class Port(NamedTuple):
    """One output of an operator."""

    op_index: int
    output_index: int = 0


@dataclass(frozen=True)
class Operator:
    """A node of the symbol. The `get_*` methods raise ValueError if an attribute is missing or malformed.

    Attributes:
        label: `name`, made unique with the suffix `~N` if several operators have that name.
    """

    kind: str
    name: str
    label: str
    inputs: tuple[Port, ...]
    attrs: Mapping[str, str]

    @property
    def is_variable(self) -> bool:
        return self.kind == "null"

    def get_str(self, key: str, default: object = None) -> str:
        if (value := self.attrs.get(key, "").strip()) not in ("None", "", "()", "[]"):
            return value
        if default is None:
            raise ValueError(f"the attribute {key} is missing")
        return str(default)

    def get_bool(self, key: str, default: bool = False) -> bool:
        if (value := self.get_str(key, default).lower()) not in ("true", "1", "false", "0"):
            raise ValueError(f"expected True or False for {key}, got {value[:40]!r}")
        return value in ("true", "1")

    def get_float(self, key: str, default: float | None = None) -> float:
        if not math.isfinite(value := float(self.get_str(key, default)[:40])):
            raise ValueError(f"expected a finite {key}, got {value}")
        return value

    def get_ints(self, key: str, default: object = None) -> tuple[int, ...]:
        """Parses `3`, `(3,3)`, `[3, 3]` and Python 2's `(3L, 3L)`."""
        parts = [part.strip() for part in self.get_str(key, default).strip("()[]").split(",") if part.strip()]
        if not all(re.fullmatch(r"-?[0-9]{1,9}L?", part) for part in parts):
            raise ValueError(f"expected integers for {key}, got {self.get_str(key, default)[:40]!r}")
        return tuple(int(part.removesuffix("L")) for part in parts)

    def get_int(self, key: str, default: int | None = None, *, minimum: int | None = None) -> int:
        values = self.get_ints(key, default)
        if len(values) != 1 or (minimum is not None and values[0] < minimum):
            raise ValueError(f"invalid value for {key}: {self.get_str(key, default)[:40]}")
        return values[0]

    def get_pair(self, key: str, default: int | None = None, *, minimum: int = 1) -> tuple[int, int]:
        values = self.get_ints(key, None if default is None else (default, default))
        if len(values) != 2 or min(values) < minimum:
            raise ValueError(f"expected two integers of at least {minimum} for {key}, got {values[:4]}")
        return values[0], values[1]

    def get_choice(self, key: str, default: str | None, *supported: str) -> str:
        if (value := self.get_str(key, default)) not in supported:
            raise ValueError(f"{key}={value[:40]} is not supported, only {', '.join(supported)}")
        return value


@dataclass(frozen=True)
class Symbol:
    """Operators in topological order, and the symbol's outputs."""

    path: Path
    operators: tuple[Operator, ...]
    outputs: tuple[Port, ...]

    def get_operator(self, port: Port) -> Operator:
        return self.operators[port.op_index]

    def find_dependencies(self, ports: Iterable[Port]) -> list[int]:
        """Returns the sorted indices of the operators that are needed to compute `ports`."""
        indices = {port.op_index for port in ports}
        for index in reversed(range(len(self.operators))):
            if index in indices:
                indices.update(port.op_index for port in self.operators[index].inputs)
        return sorted(indices)

    def get_layer_ports(self) -> dict[str, Port]:
        """Returns the first output of each non-variable operator, by label."""
        return {op.label: Port(index) for index, op in enumerate(self.operators) if not op.is_variable}

    def find_layer(self, name: str) -> Port:
        """Returns the port of layer `name`, which may have the `_output` suffix of `get_internals`."""
        layers = self.get_layer_ports()
        if (port := layers.get(name) or layers.get(name.removesuffix("_output"))) is None:
            raise TercetError(f"{self.path}: there is no layer {name!r}. {format_suggestion(name, layers)}")
        return port


def read_symbol(path: Path) -> Symbol:
    """Parses a symbol file. Raises TercetError if it is unreadable, too large, malformed or quantized."""
    symbol_json = _parse_json(path)
    for index, entries in enumerate([*(node.inputs for node in symbol_json.nodes), symbol_json.heads]):
        if any(entry[0] >= index for entry in entries):
            raise TercetError(f"{path}: node {index} has an input index >= {index}. The file is damaged.")
    operators = []
    name_counts = Counter((INPUT, NORMALIZE, BGR))  # reserved for the nodes that the importer adds
    for node in symbol_json.nodes:
        label = node.name
        if node.op != "null":
            name_counts[label] += 1
            label = label if name_counts[label] == 1 else f"{label}~{name_counts[label]}"
        inputs = tuple(Port(*entry[:2]) for entry in node.inputs)
        operators.append(Operator(node.op, node.name, label, inputs, node.param | node.attr | node.attrs))
    for op in operators:
        if "quantize" in op.kind or (not op.is_variable and op.attrs.get("quantized", "").lower() == "true"):
            raise TercetError(
                f"{path}: expected a float model, got a quantized (int8) one: {op.name!r} is a {op.kind}. "
                "Convert the float checkpoint that it was quantized from."
            )
    return Symbol(path, tuple(operators), tuple(Port(*entry[:2]) for entry in symbol_json.heads))


def _parse_json(path: Path) -> _SymbolJson:
    try:
        if not path.is_file():
            raise TercetError(f"{path}: not found. Expected the file name prefix before -symbol.json.")
        if (size := path.stat().st_size) > MAX_BYTES:
            raise TercetError(f"{path}: the size is {size:,} bytes, above the limit of {MAX_BYTES:,}.")
        content = path.read_text(encoding="utf-8-sig").encode()
    except OSError as error:
        raise TercetError(f"{path}: cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise TercetError(f"{path}: expected an MXNet symbol as JSON text, got invalid UTF-8.") from error
    return validate_json(_SymbolJson, content, path, "\nIt is not a valid MXNet symbol file. Copy it again.")
