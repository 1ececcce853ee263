"""Loads teachers from run directories, `.sav` files and probabilities files, and names their classes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.special import softmax

from common.config.run import RunConfig
from common.data.readers.columns import normalize_label
from common.data.table import CheckedTable, normalize_column_name
from common.interop.ska_teachers import read_teacher
from common.methods.merging.probabilities import SUFFIXES, RecordedProbabilities, Tables, read_probabilities
from common.model.model import Model, check_inputs
from common.model.serialization import load_run_model
from common.training.trainer import Trainer
from common.utils.arrays import Array, compute_sha256
from common.utils.console import log
from common.utils.errors import TercetError, format_suggestion


@dataclass(frozen=True)
class Teacher:
    """A model with one head, or the recorded probabilities of an external model.

    Attributes:
        classes: The class names, in output order.
        has_names: Whether the file at `path` stores the class names.
    """

    path: Path
    source: Model | RecordedProbabilities
    classes: tuple[str, ...]
    has_names: bool

    def compute_probabilities(self, table: CheckedTable, trainer: Trainer) -> Array | None:
        """Returns rows × the teacher's classes, or None if its probabilities file does not cover `table`."""
        if isinstance(self.source, RecordedProbabilities):
            return self.source.get_probabilities(table)
        (head,) = self.source.heads
        logits = head.get_softmax_logits(trainer.compute_outputs(self.source, table, nodes=[head.node]))
        if len(invalid_rows := np.flatnonzero(~np.isfinite(logits).all(axis=1))):
            raise TercetError(f"{self.path}: the output for {table.format_location(invalid_rows[0])} is not finite.")
        return softmax(logits.astype(np.float64), axis=1)

    @property
    def seen(self) -> Array:
        """The digests of the rows that the teacher is known to have been trained on."""
        return self.source.seen_digests if isinstance(self.source, Model) else np.zeros(0, np.uint64)

    def compute_fingerprint(self) -> str:
        """Returns the SHA-256 of the class names and the weights or recorded probabilities."""
        source = self.source
        arrays = [source.weights[n] for n in source.graph.weights] if isinstance(source, Model) else [source.values]
        return compute_sha256(repr(self.classes), arrays)


def load_teachers(config: RunConfig, train_tables: Tables, eval_tables: Tables) -> list[Teacher]:
    """Loads `config.merge.teachers`.

    Raises:
        TercetError: A teacher is missing, does not fit the data, or has missing or duplicate class names.
    """
    if not config.merge.teachers:
        raise TercetError("Expected teachers to merge. Give --teachers, or no data at all to run the built-in sample.")
    teachers = [_load_teacher(path, config, train_tables, eval_tables) for path in config.merge.teachers]
    teachers = _assign_class_names(teachers, config)
    for teacher in teachers:
        if duplicates := [name for name, count in Counter(teacher.classes).items() if count > 1]:
            raise TercetError(f"{teacher.path}: expected each class once, got {duplicates[0]!r} twice.")
    return teachers


def collect_classes(teachers: Sequence[Teacher], requested: Sequence[str] | None) -> tuple[str, ...]:
    """Returns the `requested` classes, followed by the teachers' other classes.

    Raises:
        TercetError: `requested` has fewer than two classes, a duplicate, or a class that no teacher has.
    """
    available = dict.fromkeys(name for teacher in teachers for name in teacher.classes)
    for name in requested or ():
        if name not in available:
            suggestion = format_suggestion(name, available)
            raise TercetError(f"-s_class, --classes: no teacher has the class {name!r}. {suggestion}")
    if requested is not None and not 2 <= len(set(requested)) == len(requested):
        raise TercetError(f"-s_class, --classes: expected two or more classes, each once, got {' '.join(requested)}.")
    return tuple(dict.fromkeys([*(requested or ()), *available]))


def _load_teacher(path: Path, config: RunConfig, train_tables: Tables, eval_tables: Tables) -> Teacher:
    if not path.exists():
        raise TercetError(f"{path}: not found. A teacher is a run directory, a .sav file or a file of probabilities.")
    if path.is_file() and path.suffix.lower() in SUFFIXES:
        recorded, classes = read_probabilities(path, train_tables, eval_tables)
        return Teacher(path, recorded, classes or tuple(map(str, range(recorded.values.shape[1]))), bool(classes))
    model = _select_head(load_run_model(path), path, config.columns) if path.is_dir() else read_teacher(path)
    for table in (*train_tables, *eval_tables):
        try:
            check_inputs(model, table)
        except TercetError as error:
            raise TercetError(f"The teacher {path} cannot read the data. {error}") from error
    return Teacher(path, model, model.heads[0].classes, has_names=path.is_dir())


def _select_head(model: Model, path: Path, columns: Sequence[str] | None) -> Model:
    requested = {normalize_column_name(name) for name in columns or ()}
    heads = [head for head in model.heads if len(model.heads) == 1 or normalize_column_name(head.name) in requested]
    if len(heads) != 1:
        names = ", ".join(head.name for head in model.heads[:12]) or "none"
        raise TercetError(f"{path}: expected a teacher with one head, got {names}. Choose one with --columns.")
    return replace(model, heads=tuple(heads))


def _assign_class_names(teachers: list[Teacher], config: RunConfig) -> list[Teacher]:
    """Applies `-t_class`, which lists the classes either of all teachers or only of those without class names."""
    names, widths = [normalize_label(name) for name in config.merge.teacher_classes or ()], config.merge.teacher_widths
    unnamed = [teacher for teacher in teachers if not teacher.has_names]
    all_widths, unnamed_widths = (tuple(len(teacher.classes) for teacher in group) for group in (teachers, unnamed))
    if widths is not None and widths not in (all_widths, unnamed_widths):
        expected, actual = (" ".join(map(str, counts)) for counts in (all_widths, widths))
        raise TercetError(f"-t_numclass: the teachers have {expected} classes, got {actual}.")
    covers_all = len(names) == sum(all_widths)
    if not covers_all and len(names) != sum(unnamed_widths):
        expected = ", then ".join(f"{len(teacher.classes)} for {teacher.path.name}" for teacher in unnamed or teachers)
        raise TercetError(f"-t_class: expected class names in output order ({expected}), got {len(names)} names.")
    result = []
    for teacher in teachers:
        if covers_all or not teacher.has_names:
            classes, names = tuple(names[: len(teacher.classes)]), names[len(teacher.classes) :]
            teacher = _rename_classes(teacher, classes)
        result.append(teacher)
    return result


def _rename_classes(teacher: Teacher, classes: tuple[str, ...]) -> Teacher:
    if teacher.has_names and set(classes) == set(teacher.classes):
        return teacher  # the stored order takes precedence
    if teacher.has_names:
        log.warning(f"{teacher.path}: -t_class renames its classes {' '.join(teacher.classes)} to {' '.join(classes)}.")
    return replace(teacher, classes=classes)
