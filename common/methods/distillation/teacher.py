"""Loading the teacher, and computing its outputs."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from common.config.run import RunConfig
from common.data.table import CheckedTable
from common.graph.graph import BACKBONE
from common.model.model import Model, check_inputs
from common.model.serialization import load_run_model
from common.training.trainer import Trainer
from common.utils.arrays import Array
from common.utils.errors import TercetError


def load_teacher(config: RunConfig) -> Model:
    """Loads `config.teacher`, and adds `config.missing_values` to its label encodings.

    Raises:
        TercetError: It is not a finished run or a checkpoint, or it has no heads.
    """
    if not (config.teacher and config.teacher.is_dir()):
        raise TercetError(f"--teacher {config.teacher}: expected a run directory. `tercet convert` imports models.")
    teacher = load_run_model(config.teacher)
    if not teacher.heads:
        raise TercetError(f"--teacher {config.teacher}: expected a classifier, got a model without heads.")
    heads = []
    for head in teacher.heads:
        missing = tuple(dict.fromkeys([*(head.encoding.missing if head.encoding else ()), *config.missing_values]))
        heads.append(replace(head, encoding=head.encoding and replace(head.encoding, missing=missing)))
    return replace(teacher, heads=tuple(heads))


def check_teacher_inputs(teacher: Model, tables: Iterable[CheckedTable]) -> None:
    """Raises TercetError if the teacher does not accept the inputs of one of the `tables`."""
    for table in tables:
        try:
            check_inputs(teacher, table)
        except TercetError as error:
            raise TercetError(f"--teacher does not accept the data. {error}") from error


def compute_teacher_outputs(
    teacher: Model, trainer: Trainer, table: CheckedTable, *, is_training: bool = False
) -> dict[str, Array]:
    """Returns the teacher's outputs by node, with its own preprocessing. Its pooled features are cached.

    Raises:
        TercetError: An output is NaN or infinite.
    """
    outputs = trainer.compute_outputs(teacher, table, _find_cacheable_node(teacher), is_training=is_training)
    for logits in outputs.values():
        if len(rows := np.flatnonzero(~np.isfinite(logits.reshape(len(table), -1)).all(axis=1))):
            raise TercetError(f"--teacher: its output for {table.format_location(rows[0])} is not finite.")
    return outputs


def _find_cacheable_node(teacher: Model) -> str | None:
    """Returns the node of the pooled features, or None if a head bypasses it, as in some imported networks."""
    try:
        return teacher.graph.split_after(teacher.graph.stages[BACKBONE]).input
    except TercetError:
        return None
