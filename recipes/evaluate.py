"""Score a model on labelled data."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from common.certification.tables import format_run_summary, write_coverage_csv
from common.config.abstention import DEFAULT_COVERAGES
from common.data.checks import check_table
from common.metrics.classification import Metrics
from common.model.run_files import (
    CONFIG_FILE,
    COVERAGE_FILE,
    ENVIRONMENT_FILE,
    METRICS_FILE,
    MODEL_DESCRIPTION_FILE,
    REPORT_DATA_FILE,
)
from common.report import check_report_directory
from common.utils.errors import TercetError
from common.utils.files import format_json
from common.utils.outputs import check_replaceable, is_unrecorded, write_output_text
from recipes._cli.options import UserPath, define_flag
from recipes._cli.parser import Parser
from recipes._cli.process import run_command
from recipes._compat.inference import InferenceOptions

_RUN_FILES = (MODEL_DESCRIPTION_FILE, CONFIG_FILE, ENVIRONMENT_FILE)
_MAX_TABLES = 10
_DEFAULT_COVERAGE_HELP = f"default, for up to {_MAX_TABLES} heads: {' '.join(map('{:g}'.format, DEFAULT_COVERAGES))}"


class EvaluateOptions(InferenceOptions):
    data: UserPath = define_flag(..., "PATH", "labelled data")
    coverage: tuple[float, ...] = define_flag((), "C", f"in percent; {_DEFAULT_COVERAGE_HELP}")
    out: UserPath | None = define_flag(None, "DIR", "also write the report and the metrics here")


def main(argv: Sequence[str]) -> int:
    parser = Parser("evaluate", __doc__, "--model runs/mlmt-1 --data test.lst --coverage 100 95 90")
    options = EvaluateOptions.parse_args(parser, argv)
    if options.out and any((options.out / name).exists() for name in _RUN_FILES):
        raise TercetError(f"--out: {options.out} holds a run and its metrics. Use {options.out / 'eval'} instead.")
    has_unrecorded_metrics = _check_output_directory(options.out) if options.out else False

    table = check_table(options.read_table(), skip_bad=options.skip_bad)
    classifier = options.load_classifier()
    coverage = options.coverage or (DEFAULT_COVERAGES if len(classifier.model.heads) <= _MAX_TABLES else ())
    if options.out and has_unrecorded_metrics:  # raises if they differ, before the report is replaced
        _write_metrics(options.out, {"test": classifier.evaluate(table, coverage)})
    metrics = {"test": classifier.evaluate(table, coverage, report=options.out)}
    if options.out:
        _write_metrics(options.out, metrics)
    print(format_run_summary(metrics))
    return 0


def _check_output_directory(directory: Path) -> bool:
    """Raises TercetError if a file must be kept. Returns whether an earlier evaluation left metrics without records."""
    check_report_directory(directory, "--out")
    paths = [directory / METRICS_FILE, directory / COVERAGE_FILE]
    unrecorded_paths = [path for path in paths if is_unrecorded(path) and (directory / REPORT_DATA_FILE).exists()]
    for path in paths:
        if path not in unrecorded_paths:
            check_replaceable(path, "--out")
    return bool(unrecorded_paths)


def _write_metrics(directory: Path, metrics: Mapping[str, Metrics]) -> None:
    write_output_text(directory / METRICS_FILE, format_json(metrics), strict=True)
    write_coverage_csv(metrics, directory, strict=True)


if __name__ == "__main__":
    run_command(main)
