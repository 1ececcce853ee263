"""Lists whose lines start with a path: `path label`, or the path alone."""

import re
from itertools import islice

from common.data.readers.columns import NUMBER_PATTERN, split_on_whitespace
from common.data.readers.image_names import IMAGE_SUFFIX
from common.data.readers.path_labels import add_directory_labels, infer_parent_classes
from common.data.readers.request import ImageListBuilder, ReadRequest
from common.data.readers.text import is_comment, iter_nonblank_lines
from common.data.table import Table

_LEADING_INDEX = re.compile(r"^\s*(?:[0-9]+\s+)?")
_match_quoted = re.compile(r'"([^"]+)"(\s.*|)').fullmatch
_match_image = re.compile(rf"([^\t]*{IMAGE_SUFFIX})(\s.*|)").fullmatch
_match_other = re.compile(rf"([^\t]*[^\t ])( +{NUMBER_PATTERN})|([^\t]+)(.*)").fullmatch


def read_paths(request: ReadRequest, *, has_index: bool = False, has_count: bool = False) -> Table:
    """Reads the list. `has_index`: each line starts with an index. `has_count`: the first line is the row count."""
    builder, label_texts = ImageListBuilder(request), []
    for line, text in islice(iter_nonblank_lines(request.path), has_count, None):
        text = _LEADING_INDEX.sub("", text) if has_index else text.lstrip()
        match = _match_quoted(text) or _match_image(text) or (not is_comment(text) and _match_other(text))
        if match and not text.startswith("# "):
            item, label_text = (part for part in match.groups() if part is not None)
            builder.add(line, item.strip())
            label_texts.append(label_text)
    cells = {text: split_on_whitespace(text.strip(" ").removeprefix("\t")) if text else () for text in set(label_texts)}
    # Empty cells past the last label of the whole file are stray tabs.
    width = max((index for row in cells.values() for index, cell in enumerate(row, 1) if cell), default=0)
    if width:
        for label_text in label_texts:
            builder.labels.add(cells[label_text][:width])
        return builder.build_table(numbered=None)
    if not request.load_labels:
        return builder.build_table()
    parents = [item.replace("\\", "/").rpartition("/")[0] for item in builder.items]
    parts = {parent: tuple(parent.removeprefix("./").split("/")) if parent else () for parent in set(parents)}
    names = add_directory_labels(builder.labels, [parts[parent] for parent in parents], infer_parent_classes, request)
    return builder.build_table(names=names)
