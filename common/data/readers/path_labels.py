"""Label columns from directory names: the class and, for a tree with `train/` and `test/`, the split."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import takewhile

from common.data.readers.columns import LabelCollector
from common.data.readers.image_names import SPLIT_BY_WORD, parse_split_name
from common.data.readers.request import ReadRequest

Parts = tuple[str, ...]
# Returns the class of each directory that has one, or nothing if there are fewer than two classes.
_ClassRule = Callable[[Collection[Parts], ReadRequest], dict[Parts, str]]


def add_directory_labels(
    labels: LabelCollector, directories: Sequence[Parts], infer_classes: _ClassRule, request: ReadRequest
) -> list[str] | None:
    """Adds the cells of each row, given its directory. Returns the column names if there is a `split` column."""
    unique = set(directories)
    level = None if request.is_format_1 else _find_split_level(unique, request)
    if level is None:
        if classes := infer_classes(unique, request):
            for directory in directories:
                labels.add((classes.get(directory, ""),))
        return None
    start, classes = _count_common_levels(unique), {}
    remainders = {parts: parts[start:level] + parts[level + 1 :] for parts in unique if len(parts) > level}
    for name in sorted({parts[level] for parts in remainders}):
        members = {remainder: parts for parts, remainder in remainders.items() if parts[level] == name}
        inferred = infer_classes(members, request)
        classes |= {members[remainder]: label for remainder, label in inferred.items()}
    # A split with one subdirectory: `test/cat/` names a class, and `test/images/` does not.
    known = set(classes.values())
    for parts in remainders.keys() - classes.keys():
        classes[parts] = next((name for name in remainders[parts] if name in known), "")
    splits = {parts: parse_split_name(parts[level]) for parts in remainders}
    for directory in directories:
        labels.add((classes.get(directory, ""), splits.get(directory, ""))[not known :])
    return ["task1", "split"][not known :]


def infer_top_level_classes(directories: Collection[Parts], request: ReadRequest) -> dict[Parts, str]:
    """Takes the classes from the first level at which the directories differ."""
    directories = set(directories) - {()}
    if len(directories) < 2:
        return {}
    depth = _count_common_levels(directories)
    child_pairs = {directory[depth : depth + 2] for directory in directories if len(directory) > depth + 1}
    repeated = sorted(name for name, count in Counter(name for _, name in child_pairs).items() if count > 1)
    if len(repeated) > 1:
        first, second, *_ = sorted("/".join(pair) for pair in child_pairs if pair[1] == repeated[0])
        advice = "Pass the directory that has one subdirectory per class."
        raise request.create_error(f"either level of {first} and {second} could be the class. {advice}")
    return {directory: directory[depth] for directory in directories if len(directory) > depth}


def infer_parent_classes(directories: Collection[Parts], request: ReadRequest) -> dict[Parts, str]:
    """Takes the classes from the directories that contain the files."""
    classes = {directory: directory[-1].lstrip(".") for directory in directories if directory}
    return classes if len(set(classes.values()) - {""}) > 1 else {}


def _count_common_levels(directories: Collection[Parts]) -> int:
    levels = zip(*(directory for directory in directories if directory), strict=False)
    return len(list(takewhile(lambda names: len(set(names)) == 1, levels)))


def _find_split_level(directories: Collection[Parts], request: ReadRequest) -> int | None:
    """Returns the level of `train/CLASS` or `CLASS/train` that names the splits. One `train` alone can be a class."""
    depth = _count_common_levels(directories)
    for level in (depth, depth + 1):
        names = {parts[level] for parts in directories if len(parts) > level}
        split_names = {name for name in names if parse_split_name(name)}
        if split_names == names and len(set(map(parse_split_name, names))) > 1:
            return level
        exact_names = {name for name in names if name.lower() in SPLIT_BY_WORD}
        children = {parts[level + 1] for parts in directories if len(parts) > level + 1 and parts[level] in exact_names}
        has_splits = (
            len(exact_names) > 1 or len(split_names) > max(1, len(names) / 2) or len(children) >= max(2, len(names))
        )
        if level == depth and has_splits and (others := sorted(names - split_names)):
            advice = f"Pass {min(split_names)} itself, or move {others[0]} away."
            raise request.create_error(f"{min(split_names)} is a split, but {others[0]} beside it is not. {advice}")
    return None
