"""`ReadRequest`, the argument of every reader, and path resolution for image lists."""

import os
import re
import sys
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from common.data.images import ImageFiles
from common.data.readers.columns import LabelCollector
from common.data.readers.file_lookup import FileFinder, ListedImageFiles, is_file
from common.data.readers.image_names import is_image_name
from common.data.readers.path_template import PathTemplate
from common.data.readers.text import ProblemCollector, create_data_error, quote_text
from common.data.table import Table
from common.utils.arrays import Array
from common.utils.errors import DataError

_is_absolute = re.compile(r"/|[A-Za-z]:/").match
_MAX_PROBED_PATHS = 200
_starts_with_total = re.compile(r'(?i)[\s",;]*(?:grand |sub-?)?(?:totals?|sum):?(?:$|["\t,;]| +[-0-9])').match
_TOTAL_ROW_MESSAGE = "expected the row of an image, got a row of totals. Delete it."


@dataclass(frozen=True)
class ReadRequest:
    """The path to read, the caller's options, and the collector for non-fatal problems."""

    path: Path
    image_root: Path | None
    load_labels: bool
    problems: ProblemCollector
    path_template: PathTemplate | None = None
    is_format_1: bool = False  # whether to return the rows and labels that a format-1 run saw
    has_embedded_images: bool = False  # whether the items only name images that are stored in the file itself
    get_series_length: Callable[[], int | None] | None = None  # of the training series, if they have one length

    @cached_property
    def finder(self) -> FileFinder:
        return FileFinder(f"{(self.image_root or self.path.parent).absolute()}/", self.path)

    def add_row_problem(self, line: int, text: str, message: str, column: str = "") -> None:
        """Reports the invalid row `text` with `message`, or as a row of totals if it is one."""
        self.problems.add(line, _TOTAL_ROW_MESSAGE if _starts_with_total(text) else message, column)

    def create_error(self, message: str, line: int = 0) -> DataError:
        return create_data_error(self.path, message, line)


class ImageListBuilder:
    """Collects the rows of an image list, and builds their table."""

    def __init__(self, request: ReadRequest, *, apply_template: bool = True) -> None:
        self._template = request.path_template if apply_template else None
        self._request = request
        self._lines = array("i")
        self.items: list[str] = []
        self.labels = LabelCollector(request.problems, is_enabled=request.load_labels)

    def add(self, line: int, item: str) -> None:
        if template := self._template:  # without a header, every field stands for the item
            item = template.format_path([item] * len(template.fields)) or item
        self._lines.append(line)
        self.items.append(item)

    def build_table(
        self, *, names: Sequence[str] | None = None, numbered: bool | None = False, has_header: bool = False
    ) -> Table:
        request, lines = self._request, np.array(self._lines, np.int32)
        paths = _resolve_paths(self.items, lines, request)
        if request.is_format_1:
            images = ImageFiles(paths)
        else:
            images = ListedImageFiles(paths, request.finder)
            for row in [row for row, item in enumerate(self.items) if "." not in item]:
                if _starts_with_total(self.items[row]) and not request.finder.find_files(paths[row]):
                    request.problems.add(lines[row], _TOTAL_ROW_MESSAGE)
        columns = self.labels.build_columns(lines, names=names, numbered=numbered)
        return Table(request.path, self.items, lines, images, columns, has_header)


def _resolve_paths(items: list[str], lines: Array, request: ReadRequest) -> list[str]:
    """Converts a list's paths to absolute paths on this machine."""
    root = request.finder.root
    paths = [item.replace("\\", "/") for item in items]
    if sys.getfilesystemencoding() != "utf-8":
        paths = [os.fsdecode(path.encode()) for path in paths]
    if request.image_root and (missing := [path for path in paths if _is_absolute(path) and not is_file(path)]):
        prefix = _find_original_root(missing, root, request.path)
        relative_paths = {path: path.removeprefix(prefix) for path in missing}
        paths = [relative_paths.get(path, path) for path in paths]
    resolved = [path if _is_absolute(path) else root + path for path in paths]
    if not (request.is_format_1 or request.has_embedded_images):
        for row, matches in _search_files(paths, request.finder):
            if len(matches) > 1:
                choices = " and ".join(match.removeprefix(root) for match in matches[:2])
                message = f"{quote_text(items[row])} matches {choices}. Choose with --path-template or --image-root."
                request.problems.add(lines[row], message)
            elif matches:
                resolved[row] = matches[0]
    return resolved


def _search_files(paths: list[str], finder: FileFinder) -> Iterator[tuple[int, list[str]]]:
    """Yields each row's matching files, if the paths are identifiers or refer to a subdirectory of the root."""
    probes = [path for path in paths[:: len(paths) // _MAX_PROBED_PATHS + 1] if not _is_absolute(path)]
    if found := next((path for path in probes if finder.find_files(finder.root + path)), None):
        if not is_image_name(found):
            yield from enumerate(finder.find_files(finder.root + path) for path in paths)
    elif any(map(finder.find_in_subdirectories, probes)):
        yield from enumerate(map(finder.find_in_subdirectories, paths))


def _find_original_root(paths: list[str], root: str, source: Path) -> str:
    """Finds the path prefix from another machine that `root` replaces. One prefix for all paths avoids collisions."""
    candidates = Counter(
        path[: slash.end()]
        for path in paths[:: len(paths) // _MAX_PROBED_PATHS + 1]
        for slash in re.finditer("/", path)
        if path[slash.end() : slash.end() + 1] != "/" and is_file(root + path[slash.end() :])
    ).most_common(2)
    if len(candidates) == 2 and candidates[0][1] == candidates[1][1]:
        choices = f"{candidates[0][0]} or {candidates[1][0]}"
        raise create_data_error(source, f"--image-root could replace {choices}. Make the paths relative to it.")
    return candidates[0][0] if candidates else ""
