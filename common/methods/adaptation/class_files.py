"""Readers for `--adapt.classifier-rows` and `--adapt.class-graph`, which describe the unknown classes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.data.readers.npz import read_arrays
from common.interop.torch_files import read_state_dict
from common.utils.arrays import Array, Arrays
from common.utils.errors import TercetError

MAX_NODES = 10_000


@dataclass(frozen=True)
class ClassGraph:
    """C class names, their word or attribute `vectors` (C×D), and `edges` (E×2 class indices)."""

    classes: list[str]
    vectors: Array
    edges: Array


def read_classifier_rows(path: Path, feature_count: int) -> dict[str, Array]:
    """Returns, by class name, `feature_count` weights followed by the bias.

    The file is an `.npz` with `rows` and optional `classes` (default: the row indices), or the original tool's
    PyTorch file, whose matrix is named `fc50`.

    Raises:
        TercetError: The file is missing or malformed.
    """
    arrays = _read_file(path)
    rows = _get_matrix(arrays, "fc50" if "fc50" in arrays else "rows", path)
    if rows.shape[1] != feature_count + 1:
        raise TercetError(f"{path}: expected rows of {feature_count} weights and a bias, got {rows.shape[1]} values.")
    return dict(zip(_get_class_names(arrays, len(rows), path), rows, strict=True))


def read_class_graph(path: Path) -> ClassGraph:
    """Reads an `.npz` with `vectors`, `edges` and optional `classes` (default: the row indices).

    Raises:
        TercetError: The file is missing or malformed, or has more than `MAX_NODES` classes.
    """
    arrays = _read_file(path)
    vectors, edges = _get_matrix(arrays, "vectors", path), _get_matrix(arrays, "edges", path)
    if len(vectors) > MAX_NODES:
        raise TercetError(f"{path}: expected at most {MAX_NODES:,} classes, got {len(vectors):,}.")
    if edges.shape[1] != 2 or not np.isin(edges, np.arange(len(vectors))).all():
        raise TercetError(f"{path}: expected `edges` to hold pairs of row indices from 0 to {len(vectors) - 1}.")
    return ClassGraph(_get_class_names(arrays, len(vectors), path), vectors, edges.astype(np.int64))


def _read_file(path: Path) -> Arrays:
    if not path.is_file():
        raise TercetError(f"{path}: not found.")
    return read_arrays(path) if path.suffix.lower() == ".npz" else read_state_dict(path)


def _get_matrix(arrays: Arrays, name: str, path: Path) -> Array:
    if name not in arrays:
        raise TercetError(f"{path}: expected an array named {name}, found {', '.join(arrays) or 'none'}.")
    array = arrays[name]
    if array.ndim != 2 or not array.size or array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        raise TercetError(f"{path}: expected a finite numeric matrix in `{name}`, got {array.dtype} {array.shape}.")
    return array.astype(np.float32)


def _get_class_names(arrays: Arrays, count: int, path: Path) -> list[str]:
    names: list[str] = np.ravel(arrays.get("classes", np.arange(count))).astype(str).tolist()
    if len(names) != count or len(set(names)) != count:
        raise TercetError(f"{path}: expected {count} unique names in `classes`, got {len(set(names))} of {len(names)}.")
    return names
