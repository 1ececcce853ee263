"""Atomic file and directory writes, array files and the cache directory."""

import json
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import platformdirs
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from common.utils.arrays import Array, Arrays
from common.utils.console import log
from common.utils.errors import TercetError

PARTIAL_SUFFIX = ".partial"
PARTIAL_PATTERN = f".*.{'[0-9a-f]' * 8}{PARTIAL_SUFFIX}"
_CHECKSUM_KEY = "tercet_crc32"


class CorruptFileError(TercetError):
    """An array file is unreadable, or does not match its checksum."""


@contextmanager
def write_atomically(target: Path, select_destination: Callable[[Path], Path] | None = None) -> Iterator[Path]:
    """Yields a temporary file or directory path, and renames it to `target` if the block succeeds.

    `select_destination` takes the finished temporary path, and returns the path that replaces `target` in the rename.

    Raises:
        TercetError: Writing failed with an OSError.
    """
    temporary_path = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        for file in temporary_path.rglob("*") if temporary_path.is_dir() else [temporary_path]:
            if file.is_file():
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
        temporary_path.replace(select_destination(temporary_path) if select_destination else target)
    except OSError as error:
        raise TercetError(f"{target}: cannot be written: {error.strerror or error}.") from error
    finally:
        remove_path(temporary_path)


def create_if_missing(target: Path, write: Callable[[Path], None]) -> Path:
    """Calls `write` with a temporary path to create the cached directory `target`, or to restore its corrupt files.

    Concurrent callers wait on a file lock.
    """
    manifest_path = target.with_name(f".{target.name}.crc32.json")
    if target.exists() and not _find_corrupt_files(target, manifest_path):
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            with write_atomically(target) as temporary_path:
                write(temporary_path)
                _write_manifest(temporary_path, manifest_path)
        elif names := _find_corrupt_files(target, manifest_path):
            log.info(f"{target / names[0]}: the cached file is corrupt, so it is created again.")
            with write_atomically(manifest_path) as new_manifest_path, TemporaryDirectory(dir=target.parent) as root:
                write(new_directory := Path(root, target.name))
                _write_manifest(new_directory, new_manifest_path)
                shutil.copytree(new_directory, target, dirs_exist_ok=True)
    return target


def _write_manifest(directory: Path, manifest_path: Path) -> None:
    paths = (path for path in directory.rglob("*") if path.is_file())
    write_json(manifest_path, {str(path.relative_to(directory)): zlib.crc32(path.read_bytes()) for path in paths})


def _find_corrupt_files(directory: Path, manifest_path: Path) -> list[str]:
    """Returns the names of missing or changed files. A directory from release 0.2 has no manifest, and passes."""
    with suppress(FileNotFoundError):
        try:
            checksums = json.loads(manifest_path.read_bytes())
        except ValueError:
            return [manifest_path.name]
        paths = {name: directory / name for name in checksums}
        return [n for n, path in paths.items() if not path.is_file() or zlib.crc32(path.read_bytes()) != checksums[n]]
    return []


def write_text(target: Path, text: str) -> None:
    with write_atomically(target) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def format_json(content: object) -> str:
    return json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def write_json(target: Path, content: object) -> None:
    write_text(target, format_json(content))


def save_npz(target: Path, arrays: Arrays) -> None:
    """Writes an `.npz` file. Unlike `numpy.savez`, it accepts any array name, including `file`."""
    with write_atomically(target) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def remove_path(path: Path) -> None:
    """Deletes a file or a directory, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()


def save_arrays(arrays: Arrays, path: Path) -> None:
    """Writes a safetensors file, with a checksum of the arrays in its metadata."""
    arrays = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    with write_atomically(path) as temporary_path:
        try:
            save_file(arrays, temporary_path, {_CHECKSUM_KEY: _compute_checksum(arrays)})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        temporary_path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors creates it with mode 0600


def load_arrays(path: Path, *, require_checksum: bool = False) -> dict[str, Array]:
    """Reads a safetensors file. Raises CorruptFileError if it is unreadable, or its checksum is wrong or required."""
    try:
        with safe_open(path, framework="np") as file:
            checksum = (file.metadata() or {}).get(_CHECKSUM_KEY)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError, TypeError) as error:
        raise CorruptFileError(f"{path}: expected a whole safetensors file of NumPy types: {error}.") from error
    if (checksum or require_checksum) and checksum != _compute_checksum(arrays):
        cause = "its checksum does not match" if checksum else "its checksum is missing"
        raise CorruptFileError(f"{path}: the file is corrupt or was modified: {cause}. Restore it from a copy.")
    return arrays


def _compute_checksum(arrays: Arrays) -> str:
    """Returns the CRC-32 of the names, dtypes, shapes and values of C-contiguous `arrays`."""
    checksum = 0
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(json.dumps([name, array.dtype.name, array.shape]).encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    return f"{checksum:08x}"


def get_cache_directory() -> Path:
    return Path(os.environ.get("TERCET_CACHE") or platformdirs.user_cache_dir("tercet"))


def read_bytes(path: Path, advice: str = "") -> bytes:
    """Returns the file's content. Raises TercetError, ending with the sentence `advice`, if it is unreadable."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise TercetError(f"{path}: cannot be read: {error.strerror}. {advice}".rstrip()) from error
