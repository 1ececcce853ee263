"""A directory of images: flat, with one subdirectory per class, or with one per split."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from common.data.concatenation import concatenate_columns, concatenate_tables
from common.data.images import ImageFiles
from common.data.limits import MAX_LINE_LENGTH
from common.data.readers.columns import LabelCollector
from common.data.readers.header import is_path_header
from common.data.readers.image_names import FORMAT_1_IMAGE_SUFFIX, has_image_content, is_image_name, parse_split_name
from common.data.readers.path_labels import Parts, add_directory_labels, infer_top_level_classes
from common.data.readers.request import ReadRequest
from common.data.readers.text import ProblemCollector, create_data_error, format_count
from common.data.table import Table, normalize_column_name
from common.utils.console import log
from common.utils.errors import DataError

_is_format_1_image_name = re.compile(rf"{FORMAT_1_IMAGE_SUFFIX}\s*$").search
_SYSTEM_FILES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"}
_METADATA_FILES = ("metadata.jsonl", "metadata.csv")
_MAX_NAMED_FILES = 5


def read_directory(request: ReadRequest, read_list: Callable[[ReadRequest], Table]) -> Table:
    """Reads the images, and warns of every other file. `read_list` reads a metadata file, if there is one."""
    root = request.path.absolute()
    files, other_names = [], []
    for parts in sorted(_iter_files(root, (), frozenset())):
        if _is_image_file(root, parts, request):
            files.append(parts)
        elif parts[-1].lower() not in _SYSTEM_FILES:
            other_names.append("/".join(parts))
    names = ["/".join(parts) for parts in files]
    if not request.is_format_1 and (metadata_path := _find_metadata_file(request.path)):
        request.problems.path = metadata_path
        table = read_list(replace(request, path=metadata_path, image_root=None))
        listed = (
            {os.path.normpath(path) for path in table.inputs.paths} if isinstance(table.inputs, ImageFiles) else set()
        )
        unlisted = [name for name in names if os.path.normpath(f"{root}/{name}") not in listed]
        _warn_unread_files(request.path, unlisted, f"not listed in {metadata_path.name}")
        _warn_unread_files(request.path, [name for name in other_names if name != metadata_path.name], "not an image")
        return table
    if not request.is_format_1 and (split_directories := _find_split_directories(request.path, files)):
        depth = len(split_directories[0])
        outside = [name for name in (*names, *other_names) if tuple(name.split("/")[:depth]) not in split_directories]
        _warn_unread_files(request.path, outside, "outside the split directories")
        return _read_split_directories(request, split_directories, read_list)
    if not files:
        example = f" It has other files, such as {_decode_file_name(other_names[0])}." if other_names else ""
        raise request.create_error(f"expected images in this directory or its subdirectories, found none.{example}")
    _warn_unread_files(request.path, other_names, "not an image in a supported format")
    lines, labels, column_names = np.zeros(len(files), np.int32), LabelCollector(request.problems), None
    if request.load_labels:
        decoded = {parts: tuple(map(_decode_file_name, parts)) for parts in {parts[:-1] for parts in files}}
        directories = [decoded[parts[:-1]] for parts in files]
        column_names = add_directory_labels(labels, directories, infer_top_level_classes, request)
    items, images = [_decode_file_name(name) for name in names], ImageFiles(f"{root}/{name}" for name in names)
    return Table(request.path, items, lines, images, labels.build_columns(lines, names=column_names), has_header=False)


def read_single_image(request: ReadRequest) -> Table:
    items, images = [_decode_file_name(str(request.path))], ImageFiles([request.path.absolute()])
    return Table(request.path, items, np.zeros(1, np.int32), images, (), has_header=False)


def _iter_files(directory: Path, parts: Parts, ancestors: frozenset[Path]) -> Iterator[Parts]:
    """Yields the relative path parts of each visible file. Follows symbolic links, but not cycles."""
    if (real_path := directory.resolve()) in ancestors:
        return
    with os.scandir(directory) as scan:
        entries = [entry for entry in scan if not entry.name.startswith((".", "__MACOSX", "@eaDir"))]
    for entry in entries:
        if entry.is_dir():
            yield from _iter_files(directory / entry.name, (*parts, entry.name), ancestors | {real_path})
        else:
            yield (*parts, entry.name)


def _is_image_file(root: Path, parts: Parts, request: ReadRequest) -> bool:
    if request.is_format_1:
        return bool(_is_format_1_image_name(parts[-1]))
    return bool(is_image_name(parts[-1])) or has_image_content(root.joinpath(*parts))


def _find_metadata_file(directory: Path) -> Path | None:
    """Returns the file that lists the images, as in a Hugging Face image folder. Its first line names a path column."""
    for path in (directory / name for name in _METADATA_FILES):
        if path.is_file():
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                if any(map(is_path_header, re.split(r'[,;\t|"]', file.readline(MAX_LINE_LENGTH)))):
                    return path
    return None


def _find_split_directories(root: Path, files: Sequence[Parts]) -> list[Parts]:
    """Returns the directories such as `train` or `data/train`, if one of them has a metadata file."""
    for depth in (1, 2):
        directories = {parts[:depth] for parts in files if len(parts) > depth}
        directories = {parts for parts in directories if parse_split_name(parts[-1])}
        if any(_find_metadata_file(root.joinpath(*parts)) for parts in directories):
            return sorted(directories, key=lambda parts: (parse_split_name(parts[-1]) != "train", parts))
    return []


def _read_split_directories(
    request: ReadRequest, directories: Sequence[Parts], read_list: Callable[[ReadRequest], Table]
) -> Table:
    """Reads each directory on its own, and concatenates the columns by name."""
    tables = []
    for parts in directories:
        path = request.path.joinpath(*parts)
        table = read_list(part_request := replace(request, path=path, problems=ProblemCollector(path)))
        if problems := part_request.problems.get_sorted():
            raise DataError(problems)
        items = [f"{_decode_file_name('/'.join(parts))}/{item}" for item in table.items]
        tables.append(replace(table, items=items, split_names=np.full(len(table), parse_split_name(parts[-1]))))
    keys = list(dict.fromkeys(normalize_column_name(c.name) for t in tables if t.has_header for c in t.columns))
    if (labelled := next((t for t in tables if t.columns and not t.has_header), None)) and len(keys) != 1:
        raise create_data_error(labelled.source, "expected a metadata file, as in the other splits. Add one.")
    by_key = [{normalize_column_name(c.name) if t.has_header else keys[0]: c for c in t.columns} for t in tables]
    names = {normalize_column_name(c.name): c.name for table in reversed(tables) for c in table.columns}
    columns = tuple(
        replace(concatenate_columns([part.get(key) for part in by_key], [*map(len, tables)]), name=names[key])
        for key in keys
    )
    return replace(concatenate_tables(tables), source=request.path, columns=columns, has_header=bool(columns))


def _warn_unread_files(directory: Path, names: Sequence[str], cause: str) -> None:
    if names:
        examples = ", ".join(map(_decode_file_name, names[:_MAX_NAMED_FILES])) + ", ..." * (
            len(names) > _MAX_NAMED_FILES
        )
        log.warning(f"{directory}: {format_count(len(names), 'file')} skipped ({cause}): {examples}")


def _decode_file_name(name: str) -> str:
    """Decodes a file name as UTF-8, independently of the locale."""
    return os.fsencode(name).decode(errors="backslashreplace")
