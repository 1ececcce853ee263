"""The framework-specific code: one package per framework, imported on demand."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from common.interop.export import Exporter
    from common.runtime.distributed import ContextInitializer
    from common.runtime.protocol import Backend
    from common.verification.reference import LegacyRunner

NAMES = ("torch", "tf", "mxnet")


def load(name: str | None = None) -> "Backend":
    """Returns the engine of backend `name` (default: the first one installed).

    Raises:
        TercetError: If the name is unknown, or the framework is missing or cannot be imported.
    """
    from backends._loading import load_engine  # deferred: the losses must import without `common`

    return load_engine(name)


def load_exporter(name: str) -> "Exporter":
    """Returns the module that exports a model in the native format of backend `name`."""
    from backends._loading import load_backend_module

    return load_backend_module(name, "export")


def load_legacy_runner() -> "type[LegacyRunner]":
    """Returns the class that runs legacy symbol and params files on MXNet."""
    from backends._loading import load_backend_module

    return load_backend_module("mxnet", "legacy").MxnetRunner


def load_context_initializer(name: str | None = None) -> "ContextInitializer":
    """Returns the function that creates the `DistributedContext` of backend `name`."""
    from backends._loading import load_backend_module

    return load_backend_module(name, "distributed").init_context


def list_installed() -> list[str]:
    """Returns the names of the backends whose framework is installed, without importing any."""
    from backends._loading import list_installed_names

    return list_installed_names()
