"""The run directory in distributed training. Rank 0 uses the real one, and every other rank a temporary copy.

Methods can therefore write their files without checking the rank.
"""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from common.config.run import RUNTIME_CONFIG_FIELDS, RunConfig
from common.runtime.distributed import DistributedContext
from common.training.run_directory import RunDirectory, open_run_directory


@contextmanager
def open_distributed_run(
    context: DistributedContext, config: RunConfig, fingerprints: Mapping[str, str], environment: Mapping[str, Any]
) -> Iterator[RunDirectory]:
    """Checks that all ranks have the same config and data, then acts as `open_run_directory`."""
    if context.world_size > 1:
        # Paths may differ between machines. The fingerprints cover their content.
        paths = {name for name, value in config if isinstance(value, Path) or (name.startswith("data_") and value)} | {
            "model"
        }
        config_json = config.model_dump_json(exclude=RUNTIME_CONFIG_FIELDS | paths)
        identity = config_json, sorted(fingerprints.items()), len(context.runtimes)
        context.check_equal_across_ranks(identity, "their config, data or device count differs.")
    if context.is_main_process:
        with open_run_directory(config, fingerprints, environment) as run:
            context.barrier()  # the directory is initialised
            context.barrier()  # the other ranks have copied it
            yield run
        return
    temporary_root = Path(_get_temporary_directory().name)
    real_path = config.out or Path("/run")
    if real_path.is_relative_to(temporary_root):  # a nested run
        real_path = Path("/", real_path.relative_to(temporary_root))
    copy_path = temporary_root / real_path.relative_to(real_path.anchor)
    context.barrier()
    copy_path.mkdir(parents=True, exist_ok=True)
    if config.resume and real_path.is_dir():
        shutil.copytree(real_path, copy_path, dirs_exist_ok=True)
    context.barrier()
    yield RunDirectory(copy_path)


@cache
def _get_temporary_directory() -> "tempfile.TemporaryDirectory[str]":
    """Returns one directory per process, which is removed at exit."""
    return tempfile.TemporaryDirectory(prefix="tercet-worker-")
