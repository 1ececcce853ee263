"""Deferring SIGINT and SIGTERM until the end of a training step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from common.utils.errors import TercetError


class InterruptedRunError(TercetError):
    """Training stopped on a signal, after saving a checkpoint. `exit_code` is 128 + the signal number."""

    def __init__(self, message: str, signum: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signum


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yields a list that records the first signal. A second signal goes to the previous handler."""
    received: list[int] = []
    is_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {signum: signal.getsignal(signum) for signum in (signal.SIGINT, signal.SIGTERM) if is_main_thread}

    def restore_handlers() -> None:
        for signum, handler in handlers.items():
            signal.signal(signum, handler)

    def record_signal(signum: int, frame: FrameType | None) -> None:
        received.append(signum)
        restore_handlers()

    for signum, handler in handlers.items():
        if handler != signal.SIG_IGN:
            signal.signal(signum, record_signal)
    try:
        yield received
    finally:
        restore_handlers()
