"""Writing a run's history as TensorBoard events."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

from common.utils.errors import TercetError
from common.utils.files import remove_path

EVENTS_DIRECTORY = "tensorboard"
HistoryRecord: TypeAlias = Mapping[str, Any]


def require_tensorboard() -> None:
    if not find_spec("tensorboardX"):
        raise TercetError('--tensorboard needs tensorboardX. In the checkout, run: pip install ".[tensorboard]"')


@contextmanager
def open_event_log(directory: Path, history: Iterable[HistoryRecord]) -> Iterator[Callable[[HistoryRecord], None]]:
    """Rewrites the event file from `history`, and yields a function that appends one record."""
    from tensorboardX import SummaryWriter

    for old_path in (directory / EVENTS_DIRECTORY).glob("events.out.tfevents.*.tercet"):
        remove_path(old_path)
    with SummaryWriter(str(directory / EVENTS_DIRECTORY), filename_suffix=".tercet", flush_secs=5) as writer:

        def write_record(record: HistoryRecord) -> None:
            scalars = {"loss": record["loss"], "rate": record["rate"]}
            for group in ("losses", "val_accuracy"):
                scalars |= {f"{group}/{name}": value for name, value in record.get(group, {}).items()}
            for name, value in scalars.items():
                if value is not None:
                    writer.add_scalar(f"{record['stage']}/{name}", value, record["step"])

        for record in history:
            write_record(record)
        yield write_record
