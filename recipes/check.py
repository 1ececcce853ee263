"""List every problem in some data, and count its classes."""

import os
from collections.abc import Sequence
from typing import ClassVar

from common.config.loading import normalize_config_keys, read_yaml, validate_config
from common.config.run import LabelConfig, RunConfig
from common.data.readers.text import format_count
from common.data.summary import format_summary
from common.preparation.data_check import summarize_splits
from common.utils.console import log
from common.utils.errors import DataError
from recipes._cli.options import ReaderOptions, UserPath, define_flag
from recipes._cli.parser import Parser
from recipes._cli.process import run_command


class CheckOptions(LabelConfig, ReaderOptions):
    aliases: ClassVar = {"data": "--data-train"}
    path_lists: ClassVar = ("data", "data_val", "data_test", "data_target", "data_target_labelled")

    data: UserPath = define_flag(..., "PATH", "a list, an archive or a directory")
    data_val: UserPath | None = define_flag(None, "PATH", "validation data to compare")
    data_test: UserPath | None = define_flag(None, "PATH", "test or calibration data to compare")
    data_target: UserPath | None = define_flag(None, "PATH", "target data to compare")
    data_target_labelled: UserPath | None = define_flag(None, "PATH", "labelled target data to compare")
    config: UserPath | None = define_flag(None, "FILE", "a training run's YAML settings, for its heads and label flags")

    def build_run_config(self) -> RunConfig:
        values = normalize_config_keys(RunConfig, read_yaml(self.config), str(self.config)) if self.config else {}
        flags = self.model_dump(include={"image_root", "path_template", *LabelConfig.model_fields}, exclude_unset=True)
        return validate_config(RunConfig, values | flags, "settings")


def main(argv: Sequence[str]) -> int:
    options = CheckOptions.parse_args(Parser("check", __doc__, "--data train.csv --data-val val.csv"), argv)
    splits = {key.rpartition("_")[2]: paths for key in options.path_lists if (paths := options.get_paths(key))}
    summary = summarize_splits(splits, options.build_run_config())
    if not any(os.path.exists(path) for paths in splits.values() for path in paths):  # noqa: PTH110 (Path.exists can raise)
        raise DataError(summary.problems)
    if summary.tables:
        print(format_summary(summary), end="\n\n", flush=True)
    for warning in summary.warnings:
        log.warning(warning)
    for problem in summary.problems:
        print(problem)
    print(f"Found {format_count(len(summary.problems), 'problem')}." if summary.problems else "Found no problems.")
    return 1 if summary.problems else 0


if __name__ == "__main__":
    run_command(main)
