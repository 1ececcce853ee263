"""Finds the file that a list refers to by an identifier, or by a name in another letter case or Unicode form."""

import os
import unicodedata
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import numpy as np

from common.data.decode import ImageDecodeError
from common.data.images import ImageFiles
from common.data.readers.image_names import is_image_name, parse_split_name, strip_zero_decimals
from common.utils.arrays import Array


class FileFinder:
    """Looks up relative paths under `root`, which ends with a slash. Each directory is listed at most once.

    The name of the list `source` excludes subdirectories: `test.csv` never takes its images from `train/`.
    """

    def __init__(self, root: str, source: Path) -> None:
        self.root = root
        self._split = parse_split_name(source.stem)
        self._names_by_directory: dict[str, dict[str, list[str]]] = {}

    def find_files(self, path: str) -> list[str]:
        """Returns the absolute `path` if it exists, or else the files that differ in case, form or image suffix."""
        return [match for match in self._find_entries(path) if is_file(match)]

    def find_in_subdirectories(self, relative_path: str) -> list[str]:
        key = _fold_name(relative_path.partition("/")[0])
        directories = self._subdirectories_by_key.get(key) or self._subdirectories_by_key.get(
            strip_zero_decimals(key), []
        )
        return [match for directory in directories for match in self.find_files(f"{directory}/{relative_path}")]

    def has_file(self, item: str) -> bool:
        path = os.fsdecode(item.strip().replace("\\", "/").encode())
        return bool(path and (self.find_files(self.root + path) or self.find_in_subdirectories(path)))

    def _find_entries(self, path: str) -> list[str]:
        directory, _, name = path.rpartition("/")
        if not directory or os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
            return [path]
        parents = [directory] if self._list_directory(directory) else self._find_entries(directory)
        matches = [
            (parent, entry) for parent in parents for entry in self._list_directory(parent).get(_fold_name(name), [])
        ]
        if not matches and (integer := strip_zero_decimals(name)) != name:
            return self._find_entries(f"{directory}/{integer}")
        # `a` means `a.jpg` and not `A.jpg`, where both exist.
        same_case = [pair for pair in matches if _normalize_name(pair[1]).startswith(_normalize_name(name))]
        return [f"{parent}/{entry}" for parent, entry in same_case or matches]

    def _list_directory(self, directory: str) -> dict[str, list[str]]:
        """Returns the entries by folded name. Images are also listed by their folded stem."""
        if directory not in self._names_by_directory:
            names_by_key: dict[str, list[str]] = {}
            try:
                names = sorted(os.listdir(directory))  # noqa: PTH208
            except (OSError, ValueError):
                names = []
            for name in names:
                key = _fold_name(name)
                names_by_key.setdefault(key, []).append(name)
                if is_image_name(key):
                    names_by_key.setdefault(key.rpartition(".")[0], []).append(name)
            self._names_by_directory[directory] = names_by_key
        return self._names_by_directory[directory]

    @cached_property
    def _subdirectories_by_key(self) -> dict[str, list[str]]:
        directories: dict[str, list[str]] = {}
        for name in sorted({name for names in self._list_directory(self.root).values() for name in names}):
            # A validation list is often cut from the training list, so only `test` excludes the other splits.
            splits = {self._split, parse_split_name(name)} - {""}
            if not name.startswith(".") and not (len(splits) == 2 and "test" in splits):
                for key in self._list_directory(self.root + name):
                    directories.setdefault(key, []).append(self.root + name)
        return directories


class ListedImageFiles(ImageFiles):
    """The files of a list. Other spellings of a path are tried only after it has failed to open."""

    def __init__(self, paths: Iterable[str], finder: FileFinder) -> None:
        super().__init__(paths)
        self._finder = finder

    def __getitem__(self, rows: Array) -> "ListedImageFiles":
        return ListedImageFiles((self.paths[row] for row in np.arange(len(self))[rows].tolist()), self._finder)

    def read_bytes(self, row: int) -> bytes:
        try:
            return super().read_bytes(row)
        except FileNotFoundError:
            matches = self._finder.find_files(self.paths[row])
            if not matches:
                raise
            if len(matches) > 1:
                raise ImageDecodeError(f"both {matches[0]} and {matches[1]} match this path") from None
            self.paths[row] = matches[0]
            return super().read_bytes(row)


def is_file(path: str) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises on a name that is too long)


def _normalize_name(name: str) -> str:
    return name if name.isascii() else unicodedata.normalize("NFC", os.fsencode(name).decode(errors="surrogateescape"))


def _fold_name(name: str) -> str:
    return _normalize_name(name).casefold()
