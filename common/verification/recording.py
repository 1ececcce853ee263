"""Saves a reference's results to a directory, so that a model can be verified where MXNet is not installed."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from common.config.loading import validate_json
from common.data.table import CheckedTable
from common.graph.graph import Graph
from common.utils.arrays import add_prefix, strip_prefix
from common.utils.console import create_progress_bar
from common.utils.errors import TercetError
from common.utils.files import load_arrays, read_bytes, save_arrays, write_atomically, write_json
from common.verification.reference import LegacyPreprocessing, Reference, ReferenceBatch

METADATA_FILE = "recording.json"


class _Metadata(BaseModel):
    format: Literal[1]
    name: str
    pipeline: LegacyPreprocessing | None
    batches: int
    digests: list[int]
    graph: Graph


def _get_batch_path(directory: Path, index: int) -> Path:
    return directory / f"batch-{index:06}.safetensors"


def save_recording(reference: Reference, table: CheckedTable, directory: Path) -> None:
    """Writes every batch of `reference`. Raises TercetError unless `directory` is new or empty."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise TercetError(f"{directory} exists, and a recording never overwrites. Choose another --record.")
    batch_count = 0
    with write_atomically(directory) as temporary_path, create_progress_bar("Recording", len(table), "row") as bar:
        for batch in reference.iter_batches():
            arrays = add_prefix("outputs", batch.outputs) | add_prefix("layers", batch.layers)
            save_arrays({"inputs": batch.inputs, **arrays}, _get_batch_path(temporary_path, batch_count))
            batch_count += 1
            bar.update(len(batch.inputs))
        metadata = _Metadata(
            format=1,
            name=reference.name,
            pipeline=reference.preprocessing,
            batches=batch_count,
            digests=table.digests.tolist(),
            graph=replace(reference.graph),  # a copy without the cached properties
        )
        write_json(temporary_path / METADATA_FILE, metadata.model_dump(mode="json"))


def load_recording(directory: Path, table: CheckedTable) -> Reference:
    """Returns a recording as a reference. Raises TercetError if it is invalid or has other rows than `table`."""
    path = directory / METADATA_FILE
    metadata = validate_json(_Metadata, read_bytes(path, "Expected a --record directory."), path)
    if metadata.digests not in (table.digests.tolist(), table.format_1_digests.tolist()):
        raise TercetError(
            f"{table.source}: expected the {len(metadata.digests):,} rows of {directory} in the same order, got "
            f"{len(table):,} different rows. Use the same --data and --rows as when recording."
        )

    def iter_batches() -> Iterator[ReferenceBatch]:
        row_count = 0
        for index in range(metadata.batches):
            arrays = load_arrays(batch_path := _get_batch_path(directory, index))
            inputs, outputs = arrays.get("inputs"), strip_prefix("outputs", arrays)
            row_count += 0 if inputs is None else len(inputs)
            if inputs is None or outputs.keys() != set(metadata.graph.outputs) or row_count > len(table):
                raise TercetError(f"{batch_path}: the batch does not belong to this recording. Record again.")
            yield ReferenceBatch(inputs, outputs, strip_prefix("layers", arrays))
        if row_count != len(table):
            raise TercetError(f"{directory}: expected {len(table):,} recorded rows, got {row_count:,}. Record again.")

    pipeline = metadata.pipeline
    if pipeline:  # MXNet always decodes with OpenCV, which earlier recordings do not state
        resize = pipeline.image.resize.model_copy(update={"decoder": "opencv"})
        pipeline = replace(pipeline, image=replace(pipeline.image, resize=resize))
    return Reference(f"the recording of {metadata.name}", metadata.graph, pipeline, iter_batches)
