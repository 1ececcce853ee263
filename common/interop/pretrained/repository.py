"""The files of a model repository: a name on the Hugging Face hub, or a local directory with the same layout."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from common.interop import hub
from common.interop.timm_config import read_config_values
from common.interop.weight_files import read_weights
from common.model.run_files import MODEL_DESCRIPTION_FILE
from common.utils.arrays import Array
from common.utils.errors import TercetError

_INDEX_SUFFIX = ".index.json"
_WEIGHT_FILENAMES = [name + suffix for name in hub.WEIGHT_FILENAMES for suffix in ("", _INDEX_SUFFIX)]


def is_hub_directory(path: Path) -> bool:
    """Returns whether `path` is a directory with a hub's layout rather than one of Tercet's runs or models."""
    return (path / hub.CONFIG_FILENAME).exists() and not (path / MODEL_DESCRIPTION_FILE).exists()


@dataclass(frozen=True)
class Repository:
    """`name` is a directory if one exists, and otherwise a hub name. Every method raises TercetError on bad files."""

    name: str

    @property
    def directory(self) -> Path | None:
        path = Path(self.name).expanduser()
        return path if path.is_dir() else None

    def lacks_files(self, *filenames: str) -> bool:
        """Returns whether this is a local directory with none of `filenames`."""
        return self.directory is not None and not any((self.directory / name).exists() for name in filenames)

    def find_file(self, *filenames: str) -> Path:
        """Returns the local path of the first of `filenames` that exists, and downloads it if necessary."""
        if self.directory is None:
            return hub.download_file(self.name, *filenames)
        if self.lacks_files(*filenames):
            raise TercetError(f"{self.name}: expected the file {' or '.join(filenames)}, which is missing.")
        return next(path for name in filenames if (path := self.directory / name).exists())

    def read_json(self, *filenames: str) -> dict[str, Any]:
        """Returns the JSON object in the first of `filenames` that exists."""
        return read_config_values(self.find_file(*filenames), self.name)

    def read_tensors(self, is_needed: Callable[[str], object]) -> dict[str, Array]:
        """Returns, as float32, the tensors whose name `is_needed` accepts. Shards without one are not opened."""
        paths = [self.find_file(*_WEIGHT_FILENAMES)]
        if paths[0].name.endswith(_INDEX_SUFFIX):
            shards = self.read_json(paths[0].name).get("weight_map")
            if not isinstance(shards, dict) or any(Path(str(name)).name != name for name in shards.values()):
                raise TercetError(f"{self.name}: expected weight_map in {paths[0].name} to map tensors to file names.")
            paths = [self.find_file(name) for name in sorted({shards[key] for key in shards if is_needed(key)})]
        return {name: array for path in paths for name, array in _read_file(path, is_needed).items()}


def _read_file(path: Path, is_needed: Callable[[str], object]) -> dict[str, Array]:
    # `safe_open` maps the file, and copies only the requested tensors. `read_weights` handles the other formats and
    # the types that NumPy lacks, and explains a corrupt file.
    with suppress(SafetensorError, OSError), safe_open(path, framework="np") as file:
        names = list(filter(is_needed, file.keys()))
        if all(file.get_slice(name).get_dtype() in ("F16", "F32", "F64") for name in names):
            return {name: file.get_tensor(name).astype(np.float32, copy=False) for name in names}
    return {name: array for name, array in read_weights(path).items() if is_needed(name)}
