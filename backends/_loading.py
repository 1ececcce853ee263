"""Finds a framework, rejects version combinations that are known to crash, and imports it without log output."""

import gc
import importlib
import os
import platform
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from packaging.version import Version

from backends import NAMES
from backends._overrides import override_environment
from common.runtime.protocol import Backend
from common.utils.errors import TercetError, format_suggestion
from common.utils.hardware import TF32_VARIABLE, get_cpu_count, get_cpu_quota

_FRAMEWORKS = {"torch": "torch", "tf": "tensorflow", "mxnet": "mxnet"}


def list_installed_names() -> list[str]:
    return [name for name in NAMES if find_spec(_FRAMEWORKS[name])]


def get_unsupported_reason(name: str) -> str | None:
    """Returns why backend `name` cannot run on this platform, or None if it can."""
    if name == "mxnet" and (platform.machine() != "x86_64" or sys.version_info >= (3, 13)):
        host = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
        return f"MXNet loads only on x86-64 Linux or macOS with Python up to 3.12, and this is {host}"
    return None


def load_engine(name: str | None) -> Backend:
    """Implements `backends.load`."""
    name = name or next(iter(list_installed_names()), "torch")
    if name not in NAMES:
        raise TercetError(f"There is no backend {name!r}. {format_suggestion(name, NAMES)}")
    if reason := get_unsupported_reason(name):
        raise TercetError(f"{reason}. Use --backend torch or --backend tf: they run the same models.")
    if f"backends.{name}.engine" not in sys.modules:
        _check_install(name)
    is_first_import = _FRAMEWORKS[name] not in sys.modules  # otherwise the thread counts are the user's
    try:
        with _set_import_environment(name), _suppress_stderr(), _pause_garbage_collection():
            engine: Backend = importlib.import_module(f"backends.{name}.engine")
    except (ImportError, OSError, AttributeError) as error:  # AttributeError: NumPy is too new for the framework
        hint = _format_pip_hint(name)
        raise TercetError(f"The {name} backend is installed but does not load: {error}. {hint}") from error
    if is_first_import and (quota := get_cpu_quota()):
        engine.limit_threads(quota)
    return engine


def load_backend_module(name: str | None, module_name: str) -> Any:
    """Imports `backends.{name}.{module_name}` after the checks of `load_engine`."""
    engine: Any = load_engine(name)
    return importlib.import_module(f"{engine.__package__}.{module_name}")


def _format_pip_hint(name: str) -> str:
    return f'In the Tercet directory, run: pip install ".[{name}]"'


def _get_version(package: str) -> Version:
    """Returns the installed version, or 0 if the distribution has another name, as GPU builds do."""
    try:
        return Version(metadata.version(package))
    except metadata.PackageNotFoundError:
        return Version("0")


def _check_install(name: str) -> None:
    hint = _format_pip_hint(name)
    if name not in list_installed_names():
        raise TercetError(f"The {name} backend needs {_FRAMEWORKS[name]}, which is not installed. {hint}")
    numpy = _get_version("numpy")
    if name == "mxnet" and numpy.major >= 2:
        raise TercetError(f"MXNet needs NumPy 1, and {numpy} is installed. {hint}")
    if name == "tf" and numpy.major < 2 and _get_version("tensorflow") >= Version("2.22"):
        raise TercetError(f'TensorFlow 2.22 and later crash on NumPy {numpy}. Run: pip install "tensorflow<2.22"')
    if name == "tf" and numpy >= Version("2.6") and _get_version("tensorflow") < Version("2.23"):
        raise TercetError(f'TensorFlow up to 2.22 does not load on NumPy {numpy}. Run: pip install "numpy<2.6"')


def _set_import_environment(name: str) -> AbstractContextManager[None]:
    """Temporarily sets defaults for the environment variables that the framework reads once, on import."""
    defaults = {
        "torch": {"TORCH_CPP_LOG_LEVEL": "ERROR"},
        # Without oneDNN, convolutions are slower and grouped ones have no gradient.
        "tf": {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "1"},
        # MXNet's default is half the cores.
        "mxnet": {"OMP_NUM_THREADS": str(get_cpu_count()), TF32_VARIABLE: "0"},
    }.get(name, {})
    return override_environment({key: value for key, value in defaults.items() if key not in os.environ})


@contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Redirects file descriptor 2, to which the frameworks write banners on import."""
    sys.stderr.flush()
    saved_descriptor = os.dup(2)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved_descriptor, 2)
            os.close(saved_descriptor)


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Importing a framework creates many long-lived objects, which the collector would scan repeatedly."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
