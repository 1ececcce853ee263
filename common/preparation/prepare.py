"""Preparing a `Job`: everything that can fail on bad input, before a framework is loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from common import networks
from common.config.run import RunConfig
from common.data.splits import TARGET, TRAIN, Split
from common.data.table import MISSING, CheckedTable
from common.data.value_ranges import resolve_value_ranges
from common.interop.mxnet.model_import import is_legacy_prefix
from common.model.head_layers import attach_heads
from common.model.heads import Head
from common.model.labels import encode_split
from common.model.model import check_inputs
from common.networks.rocket import ROCKET_ARCHITECTURES
from common.preparation.backbone import Backbone, load_backbone
from common.preparation.datasets import read_tables
from common.preparation.defaults.foundation import resolve_closed_form_config, resolve_foundation_training
from common.preparation.defaults.general import resolve_defaults, resolve_model_defaults
from common.preparation.defaults.series import resolve_rocket_defaults, resolve_sequence_batch_size, select_model_name
from common.preparation.heads import create_heads
from common.preparation.inheritance import check_inherited_classes, inherit_heads, resolve_inherited_head_defaults
from common.preparation.job import Job
from common.preparation.label_summary import collect_class_warnings, collect_label_warnings, format_heads
from common.preparation.rocket_backbone import build_rocket_backbone
from common.preparation.time_estimate import format_time_estimate
from common.runtime.inference import has_random_conv
from common.utils.console import log
from common.utils.errors import TercetError


def prepare_job(config: RunConfig, tables: Mapping[str, CheckedTable] | None = None) -> Job:
    """Reads the data unless `tables` holds it, plans the heads, loads the initial model and resolves the defaults.

    Without training data, the initial model keeps its heads.

    Raises:
        TercetError: The data, the model or the config is invalid.
    """
    tables = tables or read_tables(config)
    primary = tables.get(TRAIN) or tables.get(TARGET)
    if primary is None:
        raise TercetError("Expected labelled data to train on. Give --data-train.")
    notes: list[str] = []
    heads, declared = create_heads(config, primary, notes) if TRAIN in tables else ((), [])
    columns = tuple(column.name for column in primary.columns)
    config, backbone = resolve_model_defaults(config, tables), None
    unlabelled: list[str] = []
    if heads and config.format > 1 and config.keep_heads and _is_run_directory(config.model):
        backbone = load_backbone(config.model or "", config, primary)
        heads, unlabelled = inherit_heads(heads, backbone.model.heads, declared, primary)
        config = resolve_inherited_head_defaults(config, unlabelled) if unlabelled else config
    splits = _encode_splits(tables, heads, columns, declared, unlabelled)
    if backbone and "keep_heads" not in config.model_fields_set:
        check_inherited_classes(backbone.model, heads, splits[TRAIN])
    job = create_job(config, splits, heads, columns, backbone)
    if not heads:
        job = replace(job, splits=_encode_splits(tables, job.model.heads, job.model.columns))
    _log_job(job, notes)
    return job


def create_job(
    config: RunConfig,
    splits: Mapping[str, Split],
    heads: Sequence[Head],
    columns: tuple[str, ...],
    backbone: Backbone | None = None,
) -> Job:
    """Loads the initial model unless `backbone` holds it, attaches `heads`, and resolves the training defaults."""
    primary = (splits.get(TRAIN) or splits[TARGET]).table
    name = select_model_name(config, primary)
    if name in ROCKET_ARCHITECTURES:
        backbone = build_rocket_backbone(name, config, primary)
    backbone = backbone or load_backbone(name, config, primary)
    model, is_pretrained = backbone.model, backbone.is_pretrained
    if heads:
        model = attach_heads(model, heads, config.seed, config.head_std, keep_layers=config.format > 1)
        model = replace(model, columns=columns, channel_names=model.channel_names or primary.channel_names)
    elif not model.heads:
        raise TercetError("Expected --data-train, or a trained run as --model.")
    for split in splits.values():
        if model.image and heads:  # validation or target images may be deeper than all training images
            resize = resolve_value_ranges(model.image.resize, split.table)
            model = replace(model, image=replace(model.image, resize=resize))
        check_inputs(model, split.table)

    path = Path(name).expanduser()
    is_local = is_pretrained and (path.exists() or is_legacy_prefix(name, config.epoch))
    config = config.model_copy(update={"model": str(path.absolute()) if is_local else name})
    if has_random_conv(model.graph):
        config = resolve_rocket_defaults(config, model, splits, is_pretrained=is_pretrained)
        return Job(config, model, splits, is_pretrained)
    config = resolve_foundation_training(config, model, splits)
    if closed_form_config := resolve_closed_form_config(config, model, splits):
        return Job(closed_form_config, model, splits, is_pretrained)
    training_tables = [splits[name].table for name in (TRAIN, TARGET) if name in splits]
    config = resolve_sequence_batch_size(config, model, training_tables)
    config = resolve_defaults(config, model, is_pretrained=is_pretrained, row_count=len(primary))
    return Job(config, model, splits, is_pretrained)


def _is_run_directory(name: str | None) -> bool:
    return name is not None and name not in networks.ARCHITECTURES and Path(name).expanduser().is_dir()


def _encode_splits(
    tables: Mapping[str, CheckedTable],
    heads: Sequence[Head],
    columns: Sequence[str],
    declared: Sequence[str] = (),
    unlabelled: Sequence[str] = (),
) -> dict[str, Split]:
    """Encodes every split but the target. The heads in `unlabelled` get no labels."""
    splits = {name: Split(table) for name, table in tables.items()}
    for name in [name for name in tables if heads and name != TARGET]:
        split = encode_split(tables[name], [head for head in heads if head.name not in unlabelled], columns, declared)
        no_labels = np.full(len(split), MISSING, np.int32)
        splits[name] = Split(split.table, {head.name: split.labels.get(head.name, no_labels) for head in heads})
    return splits


def _log_job(job: Job, notes: Sequence[str]) -> None:
    heads, config = job.model.heads, job.config
    labelled = [split for name, split in job.splits.items() if name != TARGET]
    warnings = [warning for split in labelled for warning in collect_label_warnings(heads, split)]
    for warning in (*notes, *collect_class_warnings(heads), *warnings):
        log.warning(warning)
    log.info("Rows: " + ", ".join(f"{len(split):,} {name}" for name, split in job.splits.items()) + ".")
    names = ", ".join(head.name for head in heads[:10]) + ", ..." * (len(heads) > 10)
    log.info(format_heads(heads, labelled[0], job.model.columns) if labelled else f"Heads: {names}.")
    size = f" at {job.model.image.height}x{job.model.image.width}" if job.model.image else ""
    cut = f", cut after {config.cut_after}" if config.cut_after else ""
    log.info(f"Model: {config.model}{size}{cut}" + (f", frozen up to {config.freeze}." if job.frozen_node else "."))
    if config.preset == "best" and job.model.image:
        log.info(format_time_estimate(job))
