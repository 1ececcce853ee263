"""The options of `evaluate` and `predict`, which include the flags of the original MXNet test scripts."""

from typing import Annotated, ClassVar

from pydantic import BeforeValidator, NonNegativeInt, PositiveInt

from common.config.images import ImageSize
from common.interop.mxnet.model_import import is_legacy_prefix
from common.model.model import Model
from common.model.serialization import load_run_model
from common.pipeline.classifier import Classifier
from common.preparation.legacy_backbone import load_legacy_test_model
from common.utils.console import log
from common.utils.errors import TercetError
from recipes._api import open_backend
from recipes._cli.options import DataOptions, ModelOptions, define_flag
from recipes._compat.multitask import parse_image_shape

ImageShape = Annotated[ImageSize | None, BeforeValidator(lambda text: parse_image_shape(text) if text else None)]
# The original scripts accept these and never read them.
_IGNORED_FLAGS = ["--gpus", "--lr", "--num-epoch", "--kv-store", "--num-examples", "--mom", "--wd", "--num-labels"]
_IGNORED_FLAGS += ["--num-classes", *(f"--num-classes-mt{task}" for task in range(1, 6))]


class InferenceOptions(DataOptions, ModelOptions):
    ignored_flags = _IGNORED_FLAGS
    groups: ClassVar = {"for a legacy MXNet prefix as --model": "epoch image_shape"}

    batch_size: PositiveInt | None = define_flag(None, "N", "rows per batch; default: depends on the model")
    epoch: NonNegativeInt | None = define_flag(None, "N", "the checkpoint's epoch")
    image_shape: ImageShape = define_flag(None, "3,H,W", "the checkpoint's input; default: 3,224,224", nargs=None)

    def load_classifier(self) -> Classifier:
        """Loads `--model`, which is a run directory or a legacy prefix."""
        if is_legacy_prefix(self.model, self.epoch):
            model, directory = (load_legacy_test_model(str(self.model), self.epoch, self.image_shape), None)
        else:
            model, directory = self._load_run_model(), self.model
        return Classifier(model, *open_backend(self.backend, self.device, self.precision), directory, self.batch_size)

    def _load_run_model(self) -> Model:
        model, size = load_run_model(self.model), self.image_shape
        if size and not (model.image and model.image.shape[:2] == size):
            expected = f"3,{model.image.height},{model.image.width}" if model.image else "no images"
            raise TercetError(f"--image-shape: {self.model} takes {expected}, got 3,{size[0]},{size[1]}. Omit it.")
        if self.epoch is not None:
            log.warning(f"--epoch has no effect: {self.model} holds one model, that of its last or best epoch.")
        return model
