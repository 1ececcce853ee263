"""Check that a model gives the same outputs on every backend, and the same as MXNet on its legacy files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from pydantic import PositiveInt

import backends
from common.config.base import PositiveFloat
from common.data.table import CheckedTable
from common.interop.mxnet.checkpoint import LegacyCheckpoint
from common.interop.mxnet.model_import import MXNET_RESIZE, set_normalization
from common.model.model import Model, check_inputs
from common.model.serialization import load_run_model
from common.networks import NORMALIZE
from common.utils.errors import TercetError
from common.utils.hardware import BackendName, Device
from common.verification.compare import compare_with_reference
from common.verification.recording import load_recording, save_recording
from common.verification.reference import (
    LegacyPreprocessing,
    Reference,
    create_backend_reference,
    create_legacy_reference,
)
from common.verification.report import format_verdict
from recipes._api import open_backend
from recipes._cli.options import UserPath, define_flag
from recipes._cli.parser import Parser
from recipes._cli.process import run_command
from recipes._compat.legacy_preprocessing import PREPROCESSING_KEYS, LegacyOptions


class VerifyOptions(LegacyOptions):
    groups: ClassVar = {
        "reference (default: the first backend)": "against epoch recorded record",
        "legacy preprocessing (default: the model's mean and std, CreateAugmenter's resize)": PREPROCESSING_KEYS,
    }

    model: UserPath = define_flag(..., "DIR", "a run directory, or the output of convert")
    rows: PositiveInt | None = define_flag(None, "N", "use a fixed sample of this many rows; default: all")
    backend: tuple[BackendName, ...] = define_flag((), None, "default: all that are installed")
    device: Device = define_flag("auto", None, "auto uses a GPU if there is one")
    tolerance: PositiveFloat = define_flag(1e-4, "X", "the maximum difference, relative to the largest value")
    against: UserPath | None = define_flag(None, "PREFIX", "compare with MXNet running these legacy files")
    recorded: UserPath | None = define_flag(None, "DIR", "compare with a recording; needs no MXNet")
    record: UserPath | None = define_flag(None, "DIR", "only save the reference's outputs, for --recorded")


def main(argv: Sequence[str]) -> int:
    parser = Parser("verify", __doc__, "--model runs/net --data val.lst --against old/net --epoch 30")
    options = VerifyOptions.parse_args(parser, argv)
    backend_names: list[str] = list(dict.fromkeys(options.backend or backends.list_installed()))
    if options.against and options.recorded:
        parser.error("argument --recorded: not allowed with argument --against")
    if not options.against and options.model_fields_set & {"epoch", "mean", "std", "resize"}:
        raise TercetError("--epoch, --mean, --std and --resize describe the MXNet reference, and need --against.")
    if options.record and options.recorded:
        raise TercetError("--record writes a recording and --recorded checks one. Give one of them.")
    if len(backend_names) < (1 if options.against or options.recorded or options.record else 2):
        raise TercetError(
            f"Expected two sides to compare, got {' and '.join(backend_names) or 'no backend'}. "
            "Install another backend, or give --against or --recorded."
        )
    model, table = load_run_model(options.model), options.read_sample(options.rows, labels=False)
    check_inputs(model, table)
    if options.against:
        reference = _create_mxnet_reference(options, options.against, model, table)
    elif options.recorded:
        reference = load_recording(options.recorded, table)
    else:
        reference = create_backend_reference(*open_backend(backend_names.pop(0), options.device), model, table)
    if options.record:
        save_recording(reference, table, options.record)
        print(f"Recorded {reference.name} for {len(table):,} rows in {options.record}. Check it with --recorded.")
        return 0
    runtimes = {name: open_backend(name, options.device) for name in backend_names}
    comparisons = compare_with_reference(model, table, reference, runtimes)
    text, is_match = format_verdict(model, table, reference, comparisons, options.tolerance)
    print(text)
    return 0 if is_match else 1


def _create_mxnet_reference(options: VerifyOptions, prefix: Path, model: Model, table: CheckedTable) -> Reference:
    if model.image is None:
        raise TercetError(f"{options.model}: --against needs an image model; this one takes {model.input_kind}s.")
    if "mxnet" not in backends.list_installed():
        raise TercetError("--against needs MXNet. Run it with --record DIR where MXNet is, then --recorded DIR here.")
    keys = [f"{NORMALIZE}.mean", f"{NORMALIZE}.std"]
    mean, std = (model.weights[key].tolist() for key in keys)
    weights = set_normalization(model, options.mean or mean, options.std or std).weights
    # Defaulting to the model's own resize would make a wrong resize undetectable.
    resize = options.get_resize_config() or MXNET_RESIZE
    mean, std = (tuple(weights[key].tolist()) for key in keys)
    preprocessing = LegacyPreprocessing(replace(model.image, resize=resize), mean, std)
    runner, checkpoint = backends.load_legacy_runner(), LegacyCheckpoint(prefix, options.epoch)
    return create_legacy_reference(runner, checkpoint, model, table, preprocessing)


if __name__ == "__main__":
    run_command(main)
