"""Lazy creation of the distributed context. It imports the framework, so it is deferred until the data is checked."""

import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import backends
from common.config.loading import dump_yaml
from common.config.run import RunConfig
from common.runtime.devices import check_gpu_index, create_runtime, resolve_runtime, should_use_gpu
from common.runtime.distributed import DistributedContext, DistributedOptions
from common.runtime.protocol import Backend, Runtime
from common.utils.console import log
from common.utils.errors import TercetError


@contextmanager
def open_lazy_context(config: RunConfig) -> Iterator[Callable[[], DistributedContext]]:
    """Yields a function that initializes the context on its first call. The context is shut down on exit."""
    with ExitStack() as cleanup:

        @cache
        def get_worker_command() -> list[str]:
            config_path = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "config.yaml")
            unset_fields = RunConfig.model_fields.keys() - config.model_fields_set
            config_path.write_text(dump_yaml(config, exclude=unset_fields), "utf-8")
            # `-m` would search the working directory first, where a user's `common.py` may shadow Tercet's.
            root = str(Path(__file__).resolve().parent.parent)
            program = f"import sys; sys.path[0] = {root!r}; from recipes.__main__ import main; main()"
            return [sys.executable, "-c", program, config.recipe, "--config", str(config_path)]

        @cache
        def get_context() -> DistributedContext:
            backend = backends.load(config.backend)
            replica_count, get_runtime = _plan_replicas(config, backend)
            options = DistributedOptions(
                backend, replica_count, get_runtime, config.kv_store, config.worker_timeout, get_worker_command
            )
            context = backends.load_context_initializer(config.backend)(options)
            cleanup.push(lambda error_type, *_: context.shutdown(failed=error_type is not None))
            if config.kv_store == "dist_sync" and context.world_size == 1:
                raise TercetError("--kv-store dist_sync needs --backend mxnet and a cluster of several workers.")
            if not context.is_main_process:
                cleanup.callback(log.setLevel, log.level)
                log.setLevel(logging.ERROR)
            return context

        yield get_context


def _plan_replicas(config: RunConfig, backend: Backend) -> tuple[int, Callable[[int], Runtime]]:
    """Returns the replica count, and a function from a replica's index to its runtime.

    This process's first GPU decides `--device auto` for all its replicas. A GPU is opened only by the process that
    computes on it.
    """

    def get_gpu(replica_index: int) -> int:
        if config.gpu and replica_index >= len(config.gpu):
            raise TercetError(f"--gpu: expected a GPU for each replica, got only {len(config.gpu)}.")
        return config.gpu[replica_index] if config.gpu else replica_index

    first_index = int(os.environ.get("LOCAL_RANK", 0)) if int(os.environ.get("WORLD_SIZE", 1)) > 1 else 0
    first_gpu = config.gpu[min(first_index, len(config.gpu) - 1)] if config.gpu else first_index
    if not should_use_gpu(backend, config.device, first_gpu):
        return config.replicas or 1, lambda _: create_runtime(backend, None, config.precision)
    replica_count = config.replicas or len(config.gpu or ()) or 1
    for replica_index in range(replica_count):
        check_gpu_index(backend, get_gpu(replica_index))

    @cache
    def get_runtime(replica_index: int) -> Runtime:
        if (gpu := get_gpu(replica_index)) == first_gpu:
            return create_runtime(backend, gpu, config.precision)
        return resolve_runtime(backend, "gpu", config.precision, gpu)

    return replica_count, get_runtime
