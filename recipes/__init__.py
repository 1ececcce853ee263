"""Tercet's commands, and its Python API: `train(RunConfig(...))` and `load(path)`."""

from recipes import _shadowing

_shadowing.check_package_shadowing()

from common.certification.certificate import Certificate  # noqa: E402
from common.config.run import RunConfig  # noqa: E402
from common.pipeline.classifier import Classifier, Prediction  # noqa: E402
from common.pipeline.run import Run  # noqa: E402
from common.utils.errors import TercetError  # noqa: E402
from recipes._api import load, train  # noqa: E402

__all__ = ["Certificate", "Classifier", "Prediction", "Run", "RunConfig", "TercetError", "load", "train"]
