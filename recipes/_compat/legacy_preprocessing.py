"""The options that `convert` and `verify` share: a legacy checkpoint's epoch and preprocessing, and row sampling."""

from typing import Literal

import numpy as np
from pydantic import NonNegativeInt

from common.config.base import BaseConfig, PositiveFloat
from common.config.images import ResizeConfig
from common.config.loading import validate_config
from common.data.checks import check_table
from common.data.table import CheckedTable
from common.interop.mxnet.model_import import MXNET_RESIZE
from common.utils.arrays import create_rng
from recipes._cli.options import DataOptions, define_flag

PREPROCESSING_KEYS = "mean std resize.fit resize.margin resize.interpolation"


class ResizeOverrides(BaseConfig):
    """Changes to MXNET_RESIZE. ResizeConfig validates them."""

    fit: str = define_flag(MXNET_RESIZE.fit, "crop|stretch", "crop scales the shorter side and takes the centre")
    margin: float = define_flag(MXNET_RESIZE.margin, "X", "1.143 scales to 256 and crops 224")
    interpolation: Literal["cubic", "linear", "smooth"] = define_flag(
        MXNET_RESIZE.interpolation, "cubic|linear|smooth", "resampling filter"
    )


class LegacyOptions(DataOptions):
    epoch: NonNegativeInt | None = define_flag(None, "N", "which .params file; required if there are several")
    mean: tuple[float, ...] | None = define_flag(None, "X", "subtracted from R, G and B, on the 0-255 scale")
    std: tuple[PositiveFloat, ...] | None = define_flag(None, "X", "divides R, G and B after subtracting the mean")
    resize: ResizeOverrides | None = None

    def get_resize_config(self) -> ResizeConfig | None:
        """Returns MXNet's resize with the `--resize.*` flags applied, or None if there are none."""
        if self.resize is None:
            return None
        return validate_config(ResizeConfig, MXNET_RESIZE.model_dump() | self.resize.model_dump(), "--resize")

    def read_sample(self, row_count: int | None, *, labels: bool) -> CheckedTable:
        """Reads up to `row_count` rows of `--data`: a seeded random sample, since lists are often sorted by class."""
        table = self.read_table(load_labels=labels)
        if row_count and row_count < len(table):
            table = table.take(np.sort(create_rng(0, "rows").permutation(len(table))[:row_count]))
        return check_table(table, skip_bad=self.skip_bad)
