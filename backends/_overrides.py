"""Temporary overrides of process-wide settings, which last only while Tercet's own calls run."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager


class SharedOverride:
    """Enters `override` for the first of any nested or concurrent users, and exits it after the last.

    Otherwise one thread would restore the user's settings while another is still computing.
    """

    def __init__(self, override: Callable[[], AbstractContextManager[object]]) -> None:
        self._override, self._cleanup = override, ExitStack()
        self._lock, self._user_count = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._user_count:
                self._cleanup.enter_context(self._override())
            self._user_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._user_count -= 1
            if not self._user_count:
                self._cleanup.close()


@contextmanager
def override_environment(values: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables, and restores or removes them on exit."""
    previous = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
