"""Writes `report.html`. Writing never raises: a failure is logged as a warning."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from common.certification.certificate import Certificate
from common.data.splits import Split
from common.metrics.classification import Metrics
from common.model.heads import Head
from common.model.model import Model
from common.model.run_files import REPORT_DATA_FILE, REPORT_FILE
from common.report.curves import summarize_certificate
from common.report.data import ReportData, load_report_data, save_report_data
from common.report.results import select_main_split, summarize_split
from common.report.unrecorded import record_unmodified_report
from common.utils.arrays import Arrays
from common.utils.console import log
from common.utils.outputs import check_replaceable, is_replaceable, write_output_text


def check_report_directory(directory: Path, flag: str) -> None:
    """Raises TercetError, naming `flag`, if `directory` has a report that is modified or is not Tercet's."""
    record_unmodified_report(directory)
    for name in (REPORT_FILE, REPORT_DATA_FILE):
        check_replaceable(directory / name, flag)


def write_report(
    directory: Path,
    model: Model,
    splits: Mapping[str, Split],
    outputs: Mapping[str, Arrays],
    metrics: Mapping[str, Metrics],
    certificate: Certificate | None = None,
    origin: Path | None = None,
) -> None:
    """Writes the report of a run or an evaluation, including any other run files in `directory`.

    Args:
        directory: The output directory.
        model: The evaluated model.
        splits: The evaluated splits, by name. May be empty.
        outputs: The model's outputs, by split name.
        metrics: The metrics, by split name.
        certificate: The model's certificate, if it has one.
        origin: The model's directory, if it differs from `directory`.
    """
    with _warn_on_error(directory):
        name = select_main_split(metrics)
        results = summarize_split(model, name, splits[name], outputs[name], metrics) if name else None
        certified = None
        if name and certificate:
            certified = summarize_certificate(model.heads, certificate, splits[name].labels, outputs[name])
        nodes = sorted({head.node for head in model.heads})
        _save_report(directory, ReportData(str(origin) if origin else None, nodes, results, certified))


def add_certificate_to_report(
    directory: Path, heads: Sequence[Head], certificate: Certificate, labels: Arrays, outputs: Arrays
) -> None:
    """Adds `certificate`, with the risk-coverage curves of its calibration rows, to the report in `directory`."""
    with _warn_on_error(directory):
        certified = replace(summarize_certificate(heads, certificate, labels, outputs), calibration=True)
        _save_report(directory, replace(load_report_data(directory), certified=certified))


def regenerate_report(directory: Path) -> None:
    """Renders the report again from its stored data, after other run files in `directory` have changed."""
    with _warn_on_error(directory):
        _save_report(directory, load_report_data(directory))


def _save_report(directory: Path, report_data: ReportData) -> None:
    record_unmodified_report(directory)
    save_report_data(report_data, directory)
    from common.report.page import render_page  # lazy: importing matplotlib takes half a second

    write_output_text(directory / REPORT_FILE, render_page(directory, report_data))
    if is_replaceable(directory / REPORT_FILE):
        log.info(f"Report: {directory / REPORT_FILE}")


@contextmanager
def _warn_on_error(directory: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        status = "is out of date" if (directory / REPORT_FILE).is_file() else "was not written"
        log.warning(f"{directory / REPORT_FILE} {status}; nothing else is affected. {type(error).__name__}: {error}")
