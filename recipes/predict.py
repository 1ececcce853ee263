"""Write a model's prediction for every input to a CSV file."""

import csv
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import accumulate, count
from pathlib import Path
from typing import Annotated
from zipfile import BadZipFile, ZipFile

import numpy as np
from pydantic import BeforeValidator

from common.data.checks import check_table
from common.data.table import Table
from common.model.heads import Head
from common.pipeline.classifier import Classifier
from common.utils.arrays import Array, Arrays
from common.utils.console import create_progress_bar, log
from common.utils.errors import TercetError
from common.utils.files import save_npz
from common.utils.names import create_safe_names
from common.utils.outputs import check_replaceable, is_unrecorded, write_output
from common.utils.spreadsheet import write_csv
from recipes._cli.options import UserPath, define_flag
from recipes._cli.parser import Parser
from recipes._cli.process import run_command
from recipes._compat.inference import InferenceOptions

_MAX_LINE_LENGTH = 100_000  # below csv.field_size_limit()
_SUFFIXES = ("", "_confidence", "_accepted")
_CHUNK_ROWS, _CHUNK_LOGITS = 16_384, 4_000_000


def _parse_shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)) or int(match[1]) >= int(match[2]):
        raise TercetError(f"--shard: expected I/N with I from 0 to N - 1, such as 0/4, got {text}.")
    return int(match[1]), int(match[2])


Shard = Annotated[tuple[int, int], BeforeValidator(_parse_shard)]


class PredictOptions(InferenceOptions):
    out: UserPath = define_flag(..., "FILE.csv", "the file to write the predictions to")
    logits: UserPath | None = define_flag(None, "FILE.npz", "also save one array of logits per head")
    shard: Shard = define_flag((0, 1), "I/N", "predict only shard I (from 0) of N contiguous shards", nargs=None)


def main(argv: Sequence[str]) -> int:
    parser = Parser("predict", __doc__, "--model runs/mlmt-1 --data photos/ --out predictions.csv")
    options = PredictOptions.parse_args(parser, argv)
    paths = [path.resolve() for path in (options.out, options.logits) if path]
    if len(set(paths)) < len(paths) or any(path.resolve() in paths for path in options.get_paths()):
        raise TercetError("--data, --out and --logits must be different files, or one would be overwritten.")

    table, (shard_index, shard_count) = options.read_table(load_labels=False), options.shard
    if shard_count > 1:
        start, stop = (index * len(table) // shard_count for index in (shard_index, shard_index + 1))
        table = table.take(np.arange(start, stop))
    _check_predictions_replaceable(options.out, table.items[0] if shard_count > 1 and len(table) else None)
    if options.logits and not is_unrecorded(options.logits):
        check_replaceable(options.logits, "--logits")
    # Check all images first, so that a corrupt one does not abort the job hours later.
    table = check_table(table, skip_bad=options.skip_bad, compute_signatures=False) if table.kind == "image" else table
    classifier = options.load_classifier()
    heads, suffixes = classifier.model.heads, _SUFFIXES if classifier.certificate else _SUFFIXES[:2]
    header = ["item", *(name + suffix for name in _generate_column_names(heads) for suffix in suffixes)]
    # A file without a record is replaced only by identical content. Stop now if that is impossible.
    if is_unrecorded(options.out) and not _has_same_items(options.out, header, table.items):
        check_replaceable(options.out, "--out")
    array_names = create_safe_names(head.name for head in heads)
    if options.logits and is_unrecorded(options.logits) and not _has_arrays(options.logits, array_names.values()):
        check_replaceable(options.logits, "--logits")
    with ExitStack() as stack:
        logits = _allocate_logits(heads, len(table), options.logits, stack) if options.logits else {}
        write_csv(options.out, header, _predict_rows(classifier, table, logits), strict=True)
        if options.logits:
            _save_logits(options.logits, logits, array_names)
    log.info(f"Wrote {len(table):,} predictions to {options.out}")
    return 0


def _check_predictions_replaceable(path: Path, first_shard_item: str | None) -> None:
    """Raises TercetError unless `path` is absent, empty, or may hold unmodified predictions (of the same shard)."""
    if not path.is_file() or not path.stat().st_size:
        return
    if not is_unrecorded(path):
        check_replaceable(path, "--out")
    rows = _read_rows(path)
    header, first_row = next(rows, [""]), next(rows, [""])
    if header[:1] != ["item"] or not any(name.endswith(_SUFFIXES[1]) for name in header):
        raise TercetError(f"{path} exists and holds something other than predictions. Choose another --out.")
    if first_shard_item and first_row and first_row[0].lstrip("'") != first_shard_item.lstrip("'"):
        raise TercetError(f"{path} holds the predictions of other rows. Give each shard its own --out.")


def _read_rows(path: Path) -> Iterator[list[str]]:
    with suppress(csv.Error), path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        yield from csv.reader(iter(lambda: file.readline(_MAX_LINE_LENGTH), ""))


def _has_same_items(path: Path, header: Sequence[str], items: Sequence[str]) -> bool:
    """Returns whether the CSV file has as many columns as `header`, and exactly the rows `items`."""
    rows = _read_rows(path)
    if len(next(rows, [])) != len(header):
        return False
    return [row[0].lstrip("'") for row in rows if row] == [item.lstrip("'") for item in items]


def _has_arrays(path: Path, names: Iterable[str]) -> bool:
    with suppress(BadZipFile), ZipFile(path) as archive:
        return set(archive.namelist()) == {f"{name}.npy" for name in names}
    return False


def _save_logits(path: Path, logits: Arrays, array_names: Mapping[str, str]) -> None:
    for head_name, array_name in array_names.items():
        if array_name != head_name:
            log.warning(f"The logits of {head_name!r} are saved as {array_name!r}, which is safe as a file name.")
    with write_output(path, strict=True) as temporary_path:
        save_npz(temporary_path, {array_names[name]: array for name, array in logits.items()})


def _generate_column_names(heads: Sequence[Head]) -> Iterator[str]:
    """Yields a unique column name per head, numbered on a collision. Certifying the model never changes a name."""
    used_names = {"item"}
    for head in heads:
        candidates = (head.name if number == 1 else f"{head.name}_{number}" for number in count(1))
        name = next(name for name in candidates if used_names.isdisjoint(_fold_column_names(name)))
        if name != head.name:
            log.warning(f"The head {head.name!r} is written as {name!r}, since its name would repeat a column's.")
        used_names |= _fold_column_names(name)
        yield name


def _fold_column_names(head_name: str) -> set[str]:
    return {(head_name + suffix).casefold() for suffix in _SUFFIXES}


def _allocate_logits(heads: Sequence[Head], row_count: int, path: Path, stack: ExitStack) -> dict[str, Array]:
    """Returns a (row_count, head.width) array per head, memory-mapped to a temporary file beside `path`."""
    ends = list(accumulate(head.width for head in heads))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = stack.enter_context(tempfile.TemporaryFile(dir=path.parent))  # noqa: SIM115
        buffer = np.memmap(file, np.float32, "w+", shape=(max(row_count, 1), ends[-1]))
    except OSError as error:
        raise TercetError(f"{path}: cannot be written: {error.strerror}.") from error
    return {head.name: buffer[:row_count, end - head.width : end] for head, end in zip(heads, ends, strict=True)}


def _predict_rows(classifier: Classifier, table: Table, logits: Arrays) -> Iterator[tuple[object, ...]]:
    """Yields CSV rows and fills `logits`, if any. Predicts in chunks to bound memory use."""
    chunk_size = int(np.clip(_CHUNK_LOGITS // sum(head.width for head in classifier.model.heads), 1, _CHUNK_ROWS))
    with create_progress_bar("All rows", len(table), "row") as progress_bar:
        for start in range(0, len(table), chunk_size):
            chunk = table.take(np.arange(start, min(start + chunk_size, len(table))))
            columns: list[Sequence[object]] = [chunk.items]
            for name, prediction in classifier.predict(chunk).items():
                columns += [prediction.labels, [f"{value:.6f}" for value in prediction.confidence.tolist()]]
                if prediction.accepted is not None:
                    columns.append(prediction.accepted.astype(int).tolist())
                if logits:
                    logits[name][start : start + chunk_size] = prediction.logits
            yield from zip(*columns, strict=True)
            progress_bar.update(len(chunk))


if __name__ == "__main__":
    run_command(main)
