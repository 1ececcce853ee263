"""Array types, and the seeded random number generators that all backends use."""

import hashlib
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

InputKind: TypeAlias = Literal["image", "sequence", "vector"]

Array: TypeAlias = NDArray[Any]
Arrays: TypeAlias = Mapping[str, Array]
_Value = TypeVar("_Value")
_Self = TypeVar("_Self")


class Tensor(Protocol):
    """A framework's tensor. Shared code uses only its operators."""

    def __add__(self: _Self, other: Any, /) -> _Self: ...
    def __sub__(self: _Self, other: Any, /) -> _Self: ...
    def __mul__(self: _Self, other: Any, /) -> _Self: ...
    def __truediv__(self: _Self, other: Any, /) -> _Self: ...
    def __getitem__(self: _Self, index: Any, /) -> _Self: ...


T = TypeVar("T", bound=Tensor)


def create_rng(seed: int, *key: int | str) -> np.random.Generator:
    """Returns a generator that depends only on `seed` and `key`, so each random stream is reproducible by itself."""
    entropy = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in key]
    return np.random.default_rng([seed, *entropy])


def add_prefix(prefix: str, arrays: Mapping[str, _Value]) -> dict[str, _Value]:
    """Returns `arrays` with `prefix/` prepended to each key."""
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def strip_prefix(prefix: str, arrays: Mapping[str, _Value]) -> dict[str, _Value]:
    """Returns the arrays whose key starts with `prefix/`, with that prefix removed."""
    return {name[len(prefix) + 1 :]: array for name, array in arrays.items() if name.startswith(f"{prefix}/")}


def compute_sha256(description: str, arrays: Iterable[Array]) -> str:
    """Returns the hex digest of `description`, followed by the bytes of each array in C order."""
    digest = hashlib.sha256(description.encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
