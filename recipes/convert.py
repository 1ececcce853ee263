"""Import a legacy MXNet model, or export a model to ONNX, PyTorch, TensorFlow or MXNet."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import PositiveInt

import backends
from common.certification.certificate import Certificate, load_certificate
from common.certification.score_selection import load_score_selections
from common.config.images import ImageSize
from common.config.run import RunConfig
from common.data.copies import SeenRows, Usage
from common.data.table import CheckedTable
from common.interop.export import Exporter, export_model
from common.interop.mxnet.checkpoint import LegacyCheckpoint
from common.interop.mxnet.model_import import (
    MXNET_RESIZE,
    OutputHints,
    format_resize,
    import_model,
    is_legacy_prefix,
    set_normalization,
)
from common.interop.mxnet.presets import Preset, PresetSearch
from common.interop.sharing import copy_model_files
from common.model.labels import encode_labels
from common.model.model import Model, check_inputs
from common.model.serialization import load_run_model, save_model
from common.training.run_directory import check_output_directory
from common.utils import console
from common.utils.console import log
from common.utils.errors import TercetError
from common.utils.hardware import BackendName
from recipes._api import open_backend
from recipes._cli.options import UserPath, define_flag, define_switch
from recipes._cli.parser import Parser, format_flag
from recipes._cli.process import run_command
from recipes._compat.legacy_preprocessing import PREPROCESSING_KEYS, LegacyOptions

_EXPORT_KEYS = {"model", "out", "format"}


class ConvertOptions(LegacyOptions):
    aliases: ClassVar = {}
    groups: ClassVar = {
        "importing: the input": f"epoch image_size {PREPROCESSING_KEYS} bgr",
        "importing: the outputs": "columns classes labels threshold outputs cut",
        "importing: finding the preprocessing": "data image_root skip_bad rows backend",
    }

    model: UserPath = define_flag(..., "PATH", "a legacy prefix to import, or a run directory to export")
    out: UserPath | None = define_flag(None, "PATH", "an import's directory; an export's file, directory or prefix")
    format: Literal["onnx", BackendName, "tercet"] | None = define_flag(
        None, None, "export in this format; tercet: only the model, for sharing"
    )
    image_size: ImageSize | None = define_flag(None, "PIXELS", "side, or height and width")
    bgr: bool = define_switch("the network takes BGR; --mean and --std stay RGB")
    columns: tuple[str, ...] = define_flag((), "NAME", "a name for each head; default: task1, ... or label1, ...")
    classes: tuple[tuple[str, ...], ...] = define_flag((), "NAME", "class names, once per head", action="append")
    labels: Literal["classes", "multi-hot"] = define_flag("classes", None, "how to interpret bare logits")
    threshold: float | None = define_flag(None, "T", "the second head is: first label > T, as in slmt")
    outputs: tuple[str, ...] = define_flag((), "LAYER", "the logit layers; default: the inputs of the losses")
    cut: str | None = define_flag(None, "LAYER", "keep the network up to this layer, as a backbone without heads")
    data: UserPath | None = define_flag(None, "PATH", "labelled images to score the presets on")  # type: ignore[assignment]
    rows: PositiveInt = define_flag(500, "N", "how many rows to score on")
    backend: BackendName | None = define_flag(None, None, "the backend for scoring; default: the first one installed")


def main(argv: Sequence[str]) -> int:
    parser = Parser("convert", __doc__, "--model old/net --epoch 30 --image-size 224 --data val.lst --out runs/net")
    options = ConvertOptions.parse_args(parser, argv)
    if options.out is None and (options.format or options.data is None):
        parser.error("Expected --out, the output path")
    is_legacy = is_legacy_prefix(options.model, options.epoch)
    if not is_legacy and not options.model.exists():
        raise TercetError(f"{options.model}: there is no such run, and no {options.model}-symbol.json.")
    if not is_legacy and (options.format or options.model.is_dir()):
        if not options.format:
            raise TercetError(f"{options.model}: expected a legacy prefix to import, or --format to export this run.")
        if import_keys := sorted(options.model_fields_set - _EXPORT_KEYS):
            raise TercetError(f"{format_flag(import_keys[0])} is for importing. An export keeps the model as it is.")
        run_model = load_run_model(options.model)
        if options.format == "tercet":
            return _share_model(options.model, run_model, options.out)
        certificate = load_certificate(options.model, run_model, "fp32")
        return _write_export(run_model, options.format, options.out, certificate)
    export_format = None if options.format == "tercet" else options.format
    if not export_format:
        check_output_directory(RunConfig(out=options.out))
    if (model := _import_legacy_model(options)) is None:
        return 1
    if export_format:
        return _write_export(model, export_format, options.out)
    if options.out:
        check_output_directory(RunConfig(out=options.out))  # again, because scoring can take minutes
        save_model(model, options.out)
        print(f"Wrote {options.out}")
        out, prefix = shlex.quote(str(options.out)), shlex.quote(str(options.model))
        epoch_flag = f" --epoch {options.epoch}" * (options.epoch is not None)
        log.info(f"Next: tercet verify --model {out} --data YOUR_DATA --against {prefix}{epoch_flag}")
    return 0


def _import_legacy_model(options: ConvertOptions) -> Model | None:
    """Returns None if no preprocessing is given and no preset scores above chance."""
    checkpoint = LegacyCheckpoint(options.model, options.epoch)
    if options.cut and options.model_fields_set & {"outputs", "columns", "classes", "labels", "threshold", "data"}:
        raise TercetError("--cut leaves no heads, so there are none to choose, to name or to score on --data.")
    if options.image_size is None:
        raise TercetError(f"{options.model}: the files do not record the size of the images. Give --image-size.")
    is_multi_hot = options.labels == "multi-hot"
    hints = OutputHints(options.outputs, options.cut, is_multi_hot, options.columns, options.classes, options.threshold)
    resize = options.get_resize_config()
    model = import_model(checkpoint, options.image_size, resize or MXNET_RESIZE, hints)
    preset, seen = None, model.seen
    if options.mean and options.std:
        set_normalization(model, options.mean, options.std)  # validates the channel count before scoring
        preset = Preset("as given", options.mean, options.std, options.bgr, resize or MXNET_RESIZE)
    elif options.mean or options.std or options.bgr or options.data is None:
        raise TercetError(
            f"{options.model}: the files do not record how images were normalised. Give both --mean and --std "
            "(0 and 1 for none), or neither and labelled images as --data, to score the usual choices."
        )
    if options.data:
        table = options.read_sample(options.rows, labels=True)
        best_preset = _find_best_preset(options, model, table, preset)
        if preset is None:
            preset, seen = best_preset, SeenRows.from_digests(table.digests, Usage.VALIDATED, table.signatures)
    if preset is None:
        return None
    if preset.bgr:
        model = import_model(checkpoint, options.image_size, preset.resize, hints, bgr=True)
    assert model.image
    image = replace(model.image, resize=preset.resize)
    _print_model_summary(model, checkpoint)
    print(f"Preprocessing ({preset.name}): {format_resize(image)}; {preset.flags}")
    return set_normalization(replace(model, image=image, seen=seen), preset.mean, preset.std)


def _find_best_preset(
    options: ConvertOptions, model: Model, table: CheckedTable, user_preset: Preset | None
) -> Preset | None:
    """Scores the presets on `table` and prints the ranking. Returns None if none scores above chance."""
    check_inputs(model, table)
    try:
        labels = encode_labels(table, model.heads, model.columns)
    except TercetError as error:
        raise TercetError(f"{error}\nThe files hold no names: --classes and --columns give them.") from error
    if not any((values >= 0).any() for values in labels.values()):
        raise TercetError(f"{options.data}: expected labels to score on, but all are missing.")
    search = PresetSearch(model, table, labels, *open_backend(options.backend))
    best, *others = scores = search.rank_presets(user_preset, options.get_resize_config())
    rows = [(score.preset.name, f"{score.accuracy:.1%}", f"{score.loss:.3f}", score.preset.flags) for score in scores]
    print(console.format_table(("preprocessing", "accuracy", "loss", "flags"), rows), end="\n\n")
    if not search.is_above_chance(best):
        print(f"No preprocessing clearly beats guessing on {options.data}. Check --image-size and the class order.")
        return None
    print(f"Best: {best.preset.name}, with {best.accuracy:.1%} of {len(best.correct):,} labels.")
    if tied_names := [score.preset.name for score in others if score.is_within_noise_of(best)]:
        print(f"Within sampling noise of it: {'; '.join(tied_names)}. Use more --rows, or check the old code.")
    if any(score.preset is user_preset and not score.is_within_noise_of(best) for score in others):
        log.warning(f"The given preprocessing is used, but {best.preset.flags} is clearly better.")
    return best.preset


def _print_model_summary(model: Model, checkpoint: LegacyCheckpoint) -> None:
    heads = [head.name + f" ({len(head.classes)} classes)" * (head.kind == "softmax") for head in model.heads]
    head_list = ", ".join(heads[:10]) + f" and {len(heads) - 10} more" * (len(heads) > 10)
    print(f"Read {checkpoint.params_path.name}: {len(model.graph.nodes)} layers. Heads: {head_list or 'none'}.")
    print(f"Stages for --freeze: {', '.join(f'{stage} ({node})' for stage, node in model.graph.stages.items())}.")


def _share_model(directory: Path, model: Model, path: Path | None) -> int:
    assert path  # `main` requires --out with --format
    load_score_selections(directory, model.heads)  # verifies the file's checksum
    copy_model_files(directory, path)
    print(f"Wrote {path}")
    return 0


def _write_export(model: Model, format_name: str, path: Path | None, certificate: Certificate | None = None) -> int:
    assert path  # `main` requires --out with --format
    is_onnx = format_name == "onnx"
    if is_onnx and not find_spec("onnx"):
        raise TercetError('Exporting to ONNX needs onnx. In the Tercet directory, run: pip install ".[onnx]"')
    exporter: Exporter = import_module("common.interop.onnx_export") if is_onnx else backends.load_exporter(format_name)
    print("Wrote", ", ".join(map(str, export_model(model, exporter, path, certificate))))
    return 0


if __name__ == "__main__":
    run_command(main)
