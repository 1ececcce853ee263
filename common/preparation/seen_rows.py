"""Collects the rows that a run and its ancestors have seen, with their usages and signatures."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from common import networks
from common.config.migrations import read_stored_config
from common.config.run import RunConfig, list_paths
from common.data.checks import check_table
from common.data.copies import SeenRows, Usage
from common.data.read import read_table
from common.data.splits import LABELLED, TARGET, TRAIN, VAL, Split
from common.model.model import Model
from common.model.run_files import CHECKPOINTS_DIRECTORY, CONFIG_FILE, MODEL_DESCRIPTION_FILE, SEEN_FILE
from common.model.serialization import load_seen_rows, read_format
from common.utils.arrays import Array
from common.utils.console import log
from common.utils.errors import TercetError

_SPLIT_USAGES = {TRAIN: Usage.TRAINED, LABELLED: Usage.TRAINED, VAL: Usage.VALIDATED, TARGET: Usage.UNLABELLED}
_MAX_SEARCHED_PARENTS = 3


def record_seen_rows(model: Model, config: RunConfig, splits: Mapping[str, Split]) -> Model:
    """Returns the trained `model` with the usage and signature of each row whose digest it has recorded.

    Validation rows always count as seen: their scores guide the user's choices, even if training never reads them.
    """
    if VAL in splits:
        model = model.add_seen_digests(splits[VAL].table.digests)
    rows = collect_split_rows(splits)
    rows = rows.take(np.isin(rows.digests, model.seen_digests))
    return replace(model, seen=model.seen.merge(rows, load_ancestor_rows(config)))


def collect_split_rows(splits: Mapping[str, Split]) -> SeenRows:
    """Returns the rows of every split but the test split. A row whose encoded labels are all missing is unlabelled."""
    parts = []
    for name in splits.keys() & _SPLIT_USAGES.keys():
        split = splits[name]
        is_labelled = np.full(len(split), not split.labels)
        for labels in split.labels.values():
            is_labelled |= (labels >= 0).reshape(len(split), -1).any(axis=1)
        usages = np.where(is_labelled, _SPLIT_USAGES[name], Usage.UNLABELLED)
        parts.append(SeenRows.from_digests(split.table.digests, usages, split.table.signatures))
    return SeenRows().merge(*parts)


def load_ancestor_rows(config: RunConfig) -> SeenRows:
    """Returns the rows that `--model` and the teachers have seen."""
    return SeenRows().merge(*(recover_seen_rows(path).resolve_usages() for path in _list_ancestors(config)))


def recover_seen_rows(directory: Path, descendants: tuple[Path, ...] = ()) -> SeenRows:
    """Loads a model's seen rows. Missing signatures are computed from the data that its `config.yaml` names.

    Only inputs whose digests the model has recorded are used, so data that has changed since does no harm.
    """
    seen, directory = load_seen_rows(directory), directory.resolve()
    if seen.has_signature.all() or directory in descendants or not (config := _read_run_config(directory)):
        return seen
    ancestors = _list_ancestors(config, directory)
    parts = [recover_seen_rows(path, (*descendants, directory)).resolve_usages() for path in ancestors]
    if (seen.usages == Usage.UNKNOWN).any():  # format 1, or a checkpoint
        parts += _read_run_rows(config, directory)
    elif not seen.signatures.size:  # the file was deleted; the stored usages know the holdout, so they are kept
        parts += [replace(part, usages=np.zeros_like(part.usages)) for part in _read_run_rows(config, directory)]
    recovered = SeenRows().merge(*parts)
    return seen.merge(recovered.take(np.isin(recovered.digests, seen.digests)))


def load_format_1_digests(directory: Path, descendants: tuple[Path, ...] = ()) -> Array:
    """Returns the digests of the rows that a model saw in format 1, itself or through an ancestor that still exists."""
    directory = directory.resolve()
    if (directory / MODEL_DESCRIPTION_FILE).exists() and read_format(directory) == 1:
        return load_seen_rows(directory).digests
    config = None if directory in descendants else _read_run_config(directory)
    ancestors = _list_ancestors(config, directory) if config else []
    parts = [load_format_1_digests(path, (*descendants, directory)) for path in ancestors]
    return np.concatenate([np.zeros(0, np.uint64), *parts])


def _get_run_directory(directory: Path) -> Path:
    return directory.parents[2] if directory.parent.parent.name == CHECKPOINTS_DIRECTORY else directory


def _read_run_config(directory: Path) -> RunConfig | None:
    with suppress(TercetError, OSError, ValueError):
        return RunConfig.model_validate(read_stored_config(_get_run_directory(directory) / CONFIG_FILE))
    return None


def _relocate_path(path: Path, directory: Path) -> Path:
    """Returns `path` if it exists, or else its longest suffix that exists near the model `directory`.

    This finds the files of a project that was moved as a whole. A wrong match is harmless: its digests differ.
    """
    roots = list(_get_run_directory(directory).parents)[:_MAX_SEARCHED_PARENTS]
    candidates = (root.joinpath(*path.parts[start:]) for start in range(1, len(path.parts)) for root in roots)
    return next(filter(os.path.exists, chain([path], candidates)), path)


def _list_ancestors(config: RunConfig, directory: Path | None = None) -> list[Path]:
    """Returns the ancestors' directories. Those of the stored model in `directory` may have moved with it."""
    names: Iterable[str | Path] = [config.model] if config.model and config.model not in networks.ARCHITECTURES else []
    paths = [Path(name).expanduser() for name in (*names, *config.merge.teachers, *filter(None, [config.teacher]))]
    paths = [_relocate_path(path, directory) for path in paths] if directory else paths
    return [path for path in paths if (path / SEEN_FILE).is_file()]


def _read_run_rows(config: RunConfig, directory: Path) -> Iterator[SeenRows]:
    """Yields the rows of each data source of a stored run that is still readable."""
    sources = [
        (TRAIN, config.merge.data or config.data_train, config.image_train),
        (LABELLED, config.data_target_labelled, None),
        (VAL, config.data_val, config.image_val),
        (TARGET, config.data_target, None),
    ]
    for name, path, image_root in [(name, path, root) for name, paths, root in sources for path in list_paths(paths)]:
        if not os.path.exists(path := _relocate_path(path, directory)):  # noqa: PTH110 (never raises)
            continue
        image_root = image_root or config.image_root
        log.info(f"The model stores no signatures of {path}, so they are computed to recognise copies.")
        with suppress(TercetError, OSError):
            table = read_table(
                path,
                image_root=image_root and _relocate_path(image_root, directory),
                load_labels=name != TARGET,
                path_template=config.path_template,
                is_format_1=config.format == 1,
            )
            checked = check_table(table, skip_bad=True)
            digests = checked.format_1_digests if config.format == 1 else checked.digests
            yield SeenRows.from_digests(digests, _SPLIT_USAGES[name], checked.signatures)
