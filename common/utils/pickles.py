"""Reads a pickle as plain data, without importing or calling any global that it references.

A restricted `pickle.Unpickler` is not enough: a few bytes can make it allocate gigabytes for its memo, or hash a
tuple of exponential size. Here time and memory are linear in the file size.
"""

import io
import pickletools
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

MAX_INSTRUCTIONS = 2_000_000

_LITERAL_OPCODES = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINSTRING", "SHORT_BINSTRING", "BINUNICODE"}
_LITERAL_OPCODES |= {"SHORT_BINUNICODE", "BINBYTES", "SHORT_BINBYTES", "INT"}  # INT: Python 2's 64-bit integers
_CONSTANT_OPCODES = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_CONTAINER_OPCODES = {"EMPTY_LIST": list, "EMPTY_SET": list, "EMPTY_DICT": dict}
_OPERAND_COUNTS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}
_MAX_NAME_LENGTH = 200


@dataclass(eq=False, repr=False)
class PickledGlobal:
    """A reference to a class or function or, if `arguments` is set, an unevaluated call of it."""

    name: str
    arguments: Any = None
    state: Any = None
    entries: dict[str | bytes | int, Any] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class PersistentId:
    """A reference to an object that is stored outside the pickle."""

    key: Any


def read_pickle(
    stream: io.BytesIO,
    allowed: Container[str],
    persistent_ids: list[PersistentId] | None = None,
    load_persistent: Callable[[Any], Any] = PersistentId,
) -> Any:
    """Returns the next pickle in `stream`.

    Args:
        stream: A BytesIO because, unlike a file, it does not allocate for a declared length beyond its end.
        allowed: The globals (`module.name`) that the pickle may reference.
        persistent_ids: If given, each persistent ID in the pickle is appended to it.
        load_persistent: Returns the object that replaces a persistent ID.

    Raises:
        ValueError: The pickle is corrupt, or references a global that is not in `allowed`.
    """
    interpreter = _Interpreter(allowed, load_persistent)
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            if count > MAX_INSTRUCTIONS:
                raise ValueError(f"it exceeds the limit of {MAX_INSTRUCTIONS:,} instructions")
            interpreter.execute(opcode.name, argument)
            if opcode.name == "BINPERSID" and persistent_ids is not None:
                persistent_ids.append(interpreter.stack[-1])
        return interpreter.stack.pop()
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError("its pickle is damaged") from error


class _Interpreter:
    def __init__(self, allowed: Container[str], load_persistent: Callable[[Any], Any]) -> None:
        self.stack: list[Any] = []
        self._allowed, self._load_persistent = allowed, load_persistent
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def execute(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case _ if opcode in _LITERAL_OPCODES:
                stack.append(argument)
            case _ if opcode in _CONSTANT_OPCODES:
                stack.append(_CONSTANT_OPCODES[opcode])
            case _ if opcode in _CONTAINER_OPCODES:
                stack.append(_CONTAINER_OPCODES[opcode]())
            case "BINPUT" | "LONG_BINPUT" | "PUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument & 0xFFFFFFFF] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "MARK":
                self._marks.append(len(stack))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop_operands(opcode)))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop_operands(opcode)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._pop_operands(opcode)
                set_entries(stack[-1].entries if isinstance(stack[-1], PickledGlobal) else stack[-1], items)
            case "GLOBAL":
                stack.append(self._create_global(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(self._create_global(name=stack.pop(), module=stack.pop()))
            case "REDUCE" | "NEWOBJ":
                arguments, constructor = stack.pop(), stack.pop()
                # Old PyTorch files refer to a class as ("module", class, source file, source).
                constructor = constructor.key[1] if isinstance(constructor, PersistentId) else constructor
                stack.append(PickledGlobal(constructor.name, arguments))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "BINPERSID":
                stack.append(self._load_persistent(stack.pop()))
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"its pickle has the unsupported opcode {opcode}")

    def _pop_operands(self, opcode: str) -> list[Any]:
        start = len(self.stack) - _OPERAND_COUNTS[opcode] if opcode in _OPERAND_COUNTS else self._marks.pop()
        operands = self.stack[start:]
        del self.stack[start:]
        return operands

    def _create_global(self, module: str, name: str) -> PickledGlobal:
        qualified_name = ".".join((module[:_MAX_NAME_LENGTH], name[:_MAX_NAME_LENGTH]))
        if qualified_name not in self._allowed:
            raise ValueError(f"it names {qualified_name!r}, and code in a file is never run")
        return PickledGlobal(qualified_name)


def set_entries(entries: dict[str | bytes | int, Any], keys_and_values: list[Any]) -> None:
    """Inserts alternating keys and values. Skips keys other than short strings and small ints: hashing may be slow."""
    for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
        if (isinstance(key, str | bytes) and len(key) < 1000) or (isinstance(key, int) and abs(key) < 1 << 60):
            entries[key] = value
