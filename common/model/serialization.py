"""Saving and loading a model directory."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from common.config.loading import validate_json
from common.data.copies import SeenRows, Usage
from common.data.transforms import Preprocessing
from common.graph.graph import Graph
from common.graph.weights import select_weights
from common.model.head_layers import add_head_outputs
from common.model.heads import Head
from common.model.migrations import migrate_description
from common.model.model import Model
from common.model.run_files import (
    CHECKPOINT_PATTERN,
    CHECKPOINTS_DIRECTORY,
    CONFIG_FILE,
    ENVIRONMENT_FILE,
    MODEL_DESCRIPTION_FILE,
    SEEN_FILE,
    SIGNATURES_FILE,
    STATE_FILE,
    WEIGHTS_FILE,
)
from common.utils.arrays import Array, Arrays
from common.utils.errors import TercetError
from common.utils.files import load_arrays, read_bytes, save_arrays, write_json

FORMAT_VERSION = 2


class _ModelDescription(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Literal[2]
    heads: tuple[Head, ...]
    columns: tuple[str, ...]
    channel_names: tuple[str, ...] = ()
    image: Preprocessing | None
    graph: Graph


class _FormatVersion(BaseModel):
    format: int = Field(ge=1)


def save_model(model: Model, directory: Path) -> None:
    """Writes the model. `model.json` is written last, so its presence means that the model is complete."""
    save_arrays(model.weights, directory / WEIGHTS_FILE)
    seen = model.seen
    save_arrays({"digests": seen.digests, "usages": seen.usages}, directory / SEEN_FILE)
    if seen.signatures.size:
        save_arrays({"digests": seen.digests, "signatures": seen.signatures}, directory / SIGNATURES_FILE)
    graph = replace(model.graph)  # a copy without the cached properties
    description = _ModelDescription(
        format=2,
        heads=model.heads,
        columns=model.columns,
        channel_names=model.channel_names,
        image=model.image,
        graph=graph,
    )
    write_json(directory / MODEL_DESCRIPTION_FILE, description.model_dump(mode="json"))


def load_model(directory: Path, *, load_signatures: bool = True) -> Model:
    """Loads a model directory. Raises TercetError if it is unreadable, invalid or of a newer format."""
    path = directory / MODEL_DESCRIPTION_FILE
    if (version := read_format(directory)) > FORMAT_VERSION:
        raise TercetError(f"{path}: expected format {FORMAT_VERSION} or earlier, got {version}. Upgrade Tercet.")
    description = migrate_description(json.loads(read_bytes(path)))
    stored = validate_json(_ModelDescription, json.dumps(description).encode(), path)
    weights = select_weights(stored.graph, load_model_arrays(directory / WEIGHTS_FILE), directory / WEIGHTS_FILE)
    for head in stored.heads:
        if head.node not in stored.graph.outputs or stored.graph.shapes[head.node][-1] < head.offset + head.width:
            raise TercetError(f"{path}: the graph has no output with the {head.width} logits of head {head.name!r}.")
    seen = load_seen_rows(directory, load_signatures=load_signatures)
    return Model(
        stored.graph, weights, stored.heads, stored.image, stored.columns, seen, channel_names=stored.channel_names
    )


def load_seen_rows(directory: Path, *, load_signatures: bool = True) -> SeenRows:
    """Loads a model's seen rows. Format 1 has no usages or signatures, and a shared copy has no signatures."""
    arrays = load_model_arrays(directory / SEEN_FILE)
    seen = SeenRows.from_digests(arrays["digests"], arrays.get("usages", Usage.UNKNOWN))
    if not (load_signatures and (directory / SIGNATURES_FILE).exists()):
        return seen
    arrays = load_model_arrays(directory / SIGNATURES_FILE)
    stored = SeenRows.from_digests(arrays["digests"], signatures=arrays["signatures"])
    return seen.merge(stored.take(np.isin(stored.digests, seen.digests)))


def load_model_arrays(path: Path) -> dict[str, Array]:
    """Reads an array file of a model directory. From format 2 on, the file must have a checksum."""
    has_description = (path.parent / MODEL_DESCRIPTION_FILE).exists()
    return load_arrays(path, require_checksum=has_description and read_format(path.parent) > 1)


def read_format(directory: Path) -> int:
    """Returns the format version of a model directory."""
    path = directory / MODEL_DESCRIPTION_FILE
    return validate_json(_FormatVersion, read_bytes(path, "Give a run directory as the model."), path).format


def load_run_model(directory: Path) -> Model:
    """Loads a finished run's model, or a checkpoint directory, without the signatures, which inference does not need.

    Raises:
        TercetError: The run is unfinished, or `load_model` raises.
    """
    if (directory / MODEL_DESCRIPTION_FILE).exists():
        return load_model(directory, load_signatures=False)
    # Use only each phase's highest step: a crash may have left the previous checkpoint partly deleted.
    paths = sorted(directory.glob(f"{CHECKPOINTS_DIRECTORY}/*/{CHECKPOINT_PATTERN}"))
    last_checkpoints = {path.parent: path for path in paths}.values()
    checkpoint = max(last_checkpoints, key=_get_checkpoint_order, default=None)
    message = f"{directory}: the run is unfinished. Finish it with --resume --out {directory}"
    if checkpoint is None:
        if (directory / CONFIG_FILE).exists() and (directory / ENVIRONMENT_FILE).exists():
            raise TercetError(f"{message}. It has no checkpoint yet.")
        return load_model(directory)
    raise TercetError(f"{message}, or give its partly trained checkpoint as the model: {checkpoint}")


def _get_checkpoint_order(checkpoint: Path) -> tuple[int, int]:
    """Ranks the phase in progress last: a finished phase stores no state, and copying a run changes its times."""
    state_path = checkpoint / STATE_FILE
    return state_path.stat().st_size if state_path.exists() else 0, checkpoint.stat().st_mtime_ns


def load_classifier_parts(path: str | os.PathLike[str]) -> tuple[Graph, Arrays, dict[str, str]]:
    """Returns the arguments of a backend's `Classifier`: a run's graph, its weights and each head's output node."""
    model = load_run_model(Path(path).expanduser())
    graph, outputs = add_head_outputs(model.graph, model.heads)
    return graph, model.weights, outputs
