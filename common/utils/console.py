"""Logging and progress bars on standard error, and text tables."""

import logging
import sys
from collections.abc import Iterable
from typing import NoReturn

from tabulate import tabulate
from tqdm import tqdm

log = logging.getLogger("tercet")


def create_progress_bar(description: str, total: int, unit: str, initial: int = 0) -> "tqdm[NoReturn]":
    """Returns a progress bar that appears only on a terminal, after 0.5 seconds."""
    disable = None if log.isEnabledFor(logging.WARNING) else True
    return tqdm(desc=description, total=total, unit=unit, initial=initial, disable=disable, leave=False, delay=0.5)


def format_table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """Formats cells without parsing numbers. The first column is left-aligned, the others right-aligned."""
    names = list(header)
    alignment = ["left", *["right"] * (len(names) - 1)]
    return tabulate([list(row) for row in rows], names, disable_numparse=True, colalign=alignment)


class ConsoleHandler(logging.Handler):
    """Prints log records above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(label + record.getMessage(), file=sys.stderr)
