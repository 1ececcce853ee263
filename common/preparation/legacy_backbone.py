"""Loading a legacy MXNet checkpoint as `--model`, with the original multi-task tool's preprocessing."""

from dataclasses import replace

from common.config.images import ResizeConfig
from common.config.run import RunConfig
from common.data.table import Table
from common.graph.graph import BACKBONE
from common.interop.mxnet import model_import
from common.interop.mxnet.checkpoint import LegacyCheckpoint
from common.model.model import Model
from common.preparation.heads import create_heads
from common.utils.console import log
from common.utils.errors import TercetError

# The original tool has these recipes, and hard-codes their preprocessing.
_ORIGINAL_RECIPES, _ORIGINAL_SIZE = ("slst", "slmt", "mlst", "mlmt"), (224, 224)


def load_legacy_backbone(name: str, config: RunConfig, table: Table) -> Model:
    """Returns the network up to its pooled features.

    The heads are kept if there is no training data, or if `config.epoch` resumes training with the same heads.
    """
    checkpoint = LegacyCheckpoint(name, config.epoch)
    is_original_recipe = config.recipe in _ORIGINAL_RECIPES
    flag_values = {"--image-size": config.image_size, "--mean": config.mean, "--std": config.std}
    missing = [flag for flag, value in flag_values.items() if value is None]
    if (missing and not is_original_recipe) or (config.mean is None) != (config.std is None):
        raise _create_preprocessing_error(name, missing)
    resize = model_import.MXNET_RESIZE.model_copy(update=config.resize.model_dump(exclude_unset=True))
    model = model_import.import_model(checkpoint, config.image_size or _ORIGINAL_SIZE, resize)
    model = _apply_normalization(model, name, missing, config)
    if config.data_train is None or (config.epoch and _has_expected_heads(model, config, table)):
        return model
    graph = model.graph.extract_subgraph([model.graph.stages[BACKBONE]])
    return replace(model, graph=graph, weights={key: model.weights[key] for key in graph.weights}, heads=(), columns=())


def load_legacy_test_model(name: str, epoch: int | None, size: tuple[int, int] | None) -> Model:
    """Loads the checkpoint with the preprocessing of the original tool's test scripts: stretch, mean and std."""
    resize = ResizeConfig(fit="stretch", interpolation="linear", upright=False, decoder="opencv")
    model = model_import.import_model(LegacyCheckpoint(name, epoch), size or _ORIGINAL_SIZE, resize)
    assumed_flags = ["--image-size"] * (size is None) + ["--mean", "--std"]
    return _apply_normalization(model, name, assumed_flags)


def _apply_normalization(model: Model, name: str, assumed_flags: list[str], config: RunConfig | None = None) -> Model:
    """Sets the mean and std of `config`, or else the original tool's, and warns about `assumed_flags`."""
    mean, std = (config.mean, config.std) if config else (None, None)
    assert model.image
    if model.image.channels == 1 and mean is None:  # the original tool takes only colour images
        raise _create_preprocessing_error(name, assumed_flags)
    mean, std = mean or model_import.MXNET_MEAN, std or model_import.MXNET_STD
    if assumed_flags:
        log.warning(
            f"A legacy checkpoint does not record its preprocessing, so {', '.join(assumed_flags)} are the original "
            "multi-task tool's. `tercet convert --data` checks which values fit the model."
        )
    log.info(f"Preprocessing: {model_import.format_resize(model.image)}; mean {mean}, std {std}.")
    return model_import.set_normalization(model, mean, std)


def _create_preprocessing_error(name: str, missing: list[str]) -> TercetError:
    return TercetError(
        f"{name}: a legacy checkpoint does not record its preprocessing, so it needs {', '.join(missing)}. "
        "`tercet convert` takes them too, and finds the mean and std from labelled images."
    )


def _has_expected_heads(model: Model, config: RunConfig, table: Table) -> bool:
    expected, _ = create_heads(config, table)
    return [(h.name, h.kind, h.classes) for h in expected] == [(h.name, h.kind, h.classes) for h in model.heads]
