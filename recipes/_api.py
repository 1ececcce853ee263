"""The functions that `recipes` exports, and the backend and model loading that the commands share with them."""

import os
from pathlib import Path

import backends
from common.config.run import RunConfig
from common.model.serialization import load_run_model
from common.pipeline.classifier import Classifier
from common.pipeline.run import Run
from common.runtime.devices import resolve_runtime
from common.runtime.protocol import Backend, Runtime
from common.utils.errors import translate_memory_errors
from common.utils.hardware import Device, Precision
from recipes._recipe import find_recipe, get_recipe_name


def train(config: RunConfig) -> Run:
    """Trains like the command `config.recipe`. Fields that `config` leaves unset take that recipe's defaults.

    Raises:
        TercetError: If the config or the data is invalid.
    """
    overrides = config.model_dump(exclude_unset=True)
    recipe = find_recipe(get_recipe_name(overrides))
    return recipe.run(recipe.build_config(overrides))


@translate_memory_errors()
def load(
    path: str | os.PathLike[str], backend: str | None = None, *, device: Device = "auto", precision: Precision = "fp32"
) -> Classifier:
    """Loads a run directory on any backend, whichever one trained it. None selects the first one installed.

    Raises:
        TercetError: If `path` holds no model or an unfinished run, or the backend or device is unavailable.
    """
    directory = Path(path).expanduser().absolute()
    model = load_run_model(directory)
    return Classifier(model, *open_backend(backend, device, precision), directory)


def open_backend(name: str | None, device: Device = "auto", precision: Precision = "fp32") -> tuple[Backend, Runtime]:
    """Imports the framework, and resolves `auto` in `device` and `precision`."""
    backend = backends.load(name)
    return backend, resolve_runtime(backend, device, precision)
