"""The run directory: its lock, stored config and fingerprints, history and checkpoints."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from common.config.loading import dump_yaml
from common.config.migrations import read_stored_config
from common.config.run import RUNTIME_CONFIG_FIELDS, RunConfig
from common.model import run_files
from common.model.model import Model
from common.model.serialization import load_model, load_model_arrays, save_model
from common.training.tensorboard import open_event_log, require_tensorboard
from common.utils import files
from common.utils.arrays import Array, Arrays
from common.utils.errors import TercetError
from common.utils.outputs import check_replaceable

# Glob patterns of the outputs that do not mark a directory as a run.
_COMMON_OUTPUTS = ("margins.safetensors", "abstention.safetensors")
_RECIPE_OUTPUTS = {
    "gamblers": (run_files.COVERAGE_FILE, run_files.ORIGINAL_COVERAGE_FILE, run_files.REWARDS_FILE),
    "ska": (run_files.LOSS_LOG_FILE, run_files.TARGETS_FILE, run_files.TEACHERS_FILE, "plot/*_loss.png"),
}


def check_output_directory(config: RunConfig) -> None:
    """Raises TercetError if `config.out` is unusable or would be overwritten. Call it before reading any data."""
    if config.tensorboard:
        require_tensorboard()
    if config.resume and not config.out:
        raise TercetError("--resume needs --out, the directory of the run to resume.")
    if config.out and config.out.is_file():
        raise TercetError(f"{config.out}: expected a directory for --out, got a file.")
    if config.out is None or (config.resume and _is_started_run(config.out)):
        return
    if existing := next((name for name in run_files.RUN_MARKERS if (config.out / name).exists()), None):
        hint = "" if config.resume else ", or add --resume to continue it"
        raise TercetError(f"{config.out} already holds a run ({existing} exists). Choose another --out{hint}.")
    patterns = [*_COMMON_OUTPUTS, *_RECIPE_OUTPUTS.get(config.recipe, ())]
    patterns += [run_files.ADAPTATION_FILE] if config.data_target else []
    patterns += [run_files.COVERAGE_FILE] if any(head.reward for head in config.heads.values()) else []
    for pattern in patterns:
        for path in config.out.glob(pattern):
            check_replaceable(path, "--out")


def _is_started_run(directory: Path) -> bool:
    """Returns whether `directory` has a run's `environment.json`, and not another program's file of that name."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return "model" in json.loads((directory / run_files.ENVIRONMENT_FILE).read_bytes())["data"]
    return False


@contextmanager
def open_run_directory(
    config: RunConfig, fingerprints: Mapping[str, str], environment: Mapping[str, Any]
) -> Iterator["RunDirectory"]:
    """Locks the run directory. Records the config and fingerprints of a new run, or checks those of a resumed one.

    Args:
        config: The config with all defaults resolved.
        fingerprints: A hash of each split and of the initial model, keyed by the name that messages use.
        environment: Versions and devices, for `environment.json`.
    """
    try:
        path = config.out or _create_default_directory(config.recipe)
        path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise TercetError(f"{config.out}: another run is using this directory. Choose another --out.") from error
    except OSError as error:
        raise TercetError(f"{error.filename}: cannot be used as the run directory: {error.strerror}.") from error
    with lock:
        check_output_directory(config)
        pattern = files.PARTIAL_PATTERN
        for partial_path in [*path.glob(pattern), *path.glob(f"{run_files.CHECKPOINTS_DIRECTORY}/*/{pattern}")]:
            files.remove_path(partial_path)
        if (path / run_files.CONFIG_FILE).exists():
            _check_unchanged(path, config, fingerprints)
        else:
            files.write_json(path / run_files.ENVIRONMENT_FILE, {**environment, "data": fingerprints})
            files.write_text(path / run_files.CONFIG_FILE, dump_yaml(config, exclude={"out", "resume"}))
        event_log = open_event_log(path, RunDirectory(path).read_history()) if config.tensorboard else nullcontext()
        with event_log as listener:
            yield RunDirectory(path, listener)


def _create_default_directory(recipe: str) -> Path:
    for index in count(1):
        path = Path("runs", f"{recipe}-{index}").absolute()
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path


def _check_unchanged(path: Path, config: RunConfig, fingerprints: Mapping[str, str]) -> None:
    """Raises TercetError if the config or a fingerprint differs from that of the run stored in `path`."""
    stored_config = RunConfig.model_validate(read_stored_config(path / run_files.CONFIG_FILE))
    old_fingerprints = json.loads((path / run_files.ENVIRONMENT_FILE).read_bytes())["data"]
    # The data and the initial model are compared by content, so their paths may change.
    if old_fingerprints.get("model") == fingerprints["model"]:
        stored_config = stored_config.model_copy(update={"model": config.model})
    path_fields = {name for name in RunConfig.model_fields if name.startswith(("data_", "image_"))} - {"image_size"}
    ignored = RUNTIME_CONFIG_FIELDS | path_fields
    old, new = (_flatten_config(item.model_dump(mode="json", exclude=ignored)) for item in (stored_config, config))
    changes = [f"{key} was {old.get(key)} and is now {new.get(key)}" for key in _find_changed_keys(old, new)]
    changes += [f"the {name} changed" for name in _find_changed_keys(old_fingerprints, fingerprints)]
    if changes:
        raise TercetError(f"{path}: cannot resume, because {'; '.join(changes)}. Undo that, or choose another --out.")


def _find_changed_keys(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [key for key in {**old, **new} if old.get(key) != new.get(key)]


def _flatten_config(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= _flatten_config(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


class RunDirectory:
    """An open run. A checkpoint is a complete model directory, plus the arrays needed to resume training."""

    def __init__(self, path: Path, listener: Callable[[Mapping[str, Any]], None] | None = None) -> None:
        self.path, self._listener = path, listener
        self._log_path, self._checkpoints_path = path / run_files.LOG_FILE, path / run_files.CHECKPOINTS_DIRECTORY

    def save_checkpoint(self, phase: str, step: int, model: Model, state: Arrays) -> None:
        """Writes a checkpoint atomically, and only then removes the phase's previous ones."""
        old_checkpoints = self._list_checkpoints(phase)
        with files.write_atomically(self._checkpoints_path / phase / f"step-{step:09d}") as temporary_path:
            save_model(model, temporary_path)
            files.save_arrays(state, temporary_path / run_files.STATE_FILE)
        for path in old_checkpoints:
            files.remove_path(path)

    def load_checkpoint(self, phase: str) -> tuple[int, Model, dict[str, Array]] | None:
        """Returns the step, model and training state of the phase's latest checkpoint, or None."""
        if not (paths := self._list_checkpoints(phase)):
            return None
        path = paths[-1]
        try:
            model, state = load_model(path), load_model_arrays(path / run_files.STATE_FILE)
        except files.CorruptFileError as error:
            raise TercetError(f"{error} To train this stage again instead, delete {path} and use --resume.") from error
        return int(path.name.removeprefix("step-")), model, state

    def _list_checkpoints(self, phase: str) -> list[Path]:
        return sorted((self._checkpoints_path / phase).glob(run_files.CHECKPOINT_PATTERN))

    def read_history(self) -> list[dict[str, Any]]:
        """Returns the records of `metrics.jsonl`, without a last line that a crash has truncated."""
        path = self._log_path
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []

    def truncate_history(self, phase: str, step: int) -> None:
        """Removes the records that `phase` logged after `step`."""
        records = [record for record in self.read_history() if record["stage"] != phase or record["step"] <= step]
        files.write_text(self._log_path, "".join(json.dumps(record) + "\n" for record in records))

    def append_history(self, record: Mapping[str, Any]) -> None:
        try:
            with self._log_path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(record) + "\n")
        except OSError as error:
            raise TercetError(f"{self._log_path}: cannot be written: {error.strerror}.") from error
        if self._listener:
            self._listener(record)

    def save_results(self, model: Model, metrics: Mapping[str, Any]) -> None:
        """Saves the model, then the metrics, whose presence marks the run as finished. Removes the checkpoints."""
        save_model(model, self.path)
        files.write_json(self.path / run_files.METRICS_FILE, metrics)
        for path in list(self._checkpoints_path.glob(f"*/{run_files.CHECKPOINT_PATTERN}")):
            files.remove_path(path)
        for path in [*self._checkpoints_path.glob("*"), self._checkpoints_path]:
            with suppress(OSError):  # it holds the user's files, such as a renamed checkpoint
                path.rmdir()
