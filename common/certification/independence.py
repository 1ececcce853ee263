"""Selects the rows on which a stored model may be certified or evaluated."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np

from common.data.copies import SeenRows, Usage, find_copies
from common.data.jpeg_metadata import find_retagged_jpegs
from common.data.splits import TRAIN
from common.data.table import CheckedTable
from common.metrics.classification import Metrics
from common.model.run_files import METRICS_FILE, SIGNATURES_FILE
from common.utils.arrays import Array
from common.utils.console import log
from common.utils.errors import TercetError

# The probability with which `check_calibration_accuracy` refuses new rows from the source of the held-out rows.
_FALSE_REFUSAL_RATE = 0.01


def select_calibration_rows(table: CheckedTable, seen: SeenRows, *, skip_seen: bool) -> CheckedTable:
    """Returns the rows of `table` that copy no row of `seen`. A few inexact matches are dropped and counted.

    Raises:
        TercetError: All rows are copies; or `skip_seen` is false and there are exact copies or many inexact ones.
    """
    copies = find_copies(table, seen)
    is_exact = copies.is_exact
    if not seen.has_signature.all() and not is_exact.all():
        is_exact = is_exact | find_retagged_jpegs(table, seen.digests[~seen.has_signature])
    if not (is_copy := copies.is_copy | is_exact).any():
        return table
    summary = f"{is_copy.sum():,} of the {len(table):,} were used to train, adapt or validate it"
    if inexact_count := np.count_nonzero(is_copy & ~is_exact):
        summary += f", counting {inexact_count:,} that look like re-encoded, resized or rounded copies"
    if not is_copy.all() and (skip_seen or not (is_exact.any() or copies.is_systematic)):
        log.warning(f"{table.source}: skipped the rows that the model has seen: {summary}.")
        return table.take(np.flatnonzero(~is_copy))
    advice = "Certify on other labelled rows" + ", or leave these out with --skip-seen" * (not is_copy.all())
    if copies.is_systematic:
        advice += ". If they are new and differ only in fine detail, as from a fixed camera, add --exact-copies-only"
    location = f"The first: {table.format_location(int(np.argmax(is_exact if is_exact.any() else is_copy)))}"
    raise TercetError(f"{table.source}: expected rows that are new to the model, but {summary}. {location}. {advice}.")


def check_signatures(seen: SeenRows, format_1_digests: Array, directory: Path) -> None:
    """Raises TercetError if a seen row's signature was removed. Format 1 never had any, so for its rows this warns."""
    if not len(missing := seen.digests[~seen.has_signature]):
        return
    problem = (
        f"{directory}: {len(missing):,} of the {len(seen):,} rows that the model has seen have no signature, so a "
        "re-encoded, resized or rounded copy of one cannot be detected, and would void the certificate."
    )
    if not np.isin(missing, format_1_digests).all():
        raise TercetError(
            f"{problem} Restore {SIGNATURES_FILE} in the model and in those that it was trained from or, if the rows "
            "have no such copies, add --exact-copies-only."
        )
    log.warning(f"{problem} To detect them, restore the training data at the paths in the run's config.yaml.")


def check_calibration_accuracy(metrics: Metrics, directory: Path) -> None:
    """Raises TercetError if a head scores significantly better than on each of the run's held-out splits.

    Without signatures, this is the only evidence of copies. Raising cannot increase the false-certificate rate.
    """
    from scipy.stats import fisher_exact

    stored: dict[str, Metrics] = {}
    with suppress(OSError, ValueError):
        stored = json.loads((directory / METRICS_FILE).read_bytes())
    for name, scores in metrics.items():
        held_out = [split[name] for key, split in stored.items() if key != TRAIN and split.get(name, {}).get("count")]
        if not (held_out and scores["count"]):
            continue
        best = max(held_out, key=lambda entry: entry["accuracy"])
        counts = [[round(m["count"] * share) for share in (m["accuracy"], 1 - m["accuracy"])] for m in (scores, best)]
        if fisher_exact(counts, alternative="greater").pvalue < _FALSE_REFUSAL_RATE / len(metrics):
            raise TercetError(
                f"{name}: the accuracy is {scores['accuracy']:.1%} on the calibration rows, but {best['accuracy']:.1%} "
                f"on the run's {best['count']:,} held-out rows, so they may be copies of training rows. Restore the "
                "training data at the paths in config.yaml or, if the rows are new, add --exact-copies-only."
            )


def select_evaluation_rows(table: CheckedTable, seen: SeenRows) -> CheckedTable:
    """Returns the rows whose labels the model has not used, or all rows with a warning if there are none."""
    seen = seen.select_usage(Usage.VALIDATED)
    is_copy = find_copies(table, seen, ignore_similar=True).is_copy
    if not seen.has_signature.all() and not is_copy.all():
        is_copy = is_copy | find_retagged_jpegs(table, seen.digests[~seen.has_signature])
        log.info("The model lacks signatures, so re-encoded or resized copies of its training rows count as new.")
    if not is_copy.any():
        return table
    summary = f"{is_copy.sum():,} of the {len(table):,} rows were used while the model was trained, or copy such rows"
    if is_copy.all():
        log.warning(f"{summary}. These scores do not estimate the accuracy on new data.")
        return table
    log.warning(f"{summary}. The scores are those of the other {np.count_nonzero(~is_copy):,} rows.")
    return table.take(np.flatnonzero(~is_copy))
