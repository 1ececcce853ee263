"""Identifies, from labeled images, which common preprocessing a legacy model was trained with."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import log_softmax

from common.config.images import ResizeConfig
from common.data.table import CheckedTable
from common.interop.mxnet.model_import import MXNET_MEAN, MXNET_RESIZE, MXNET_STD
from common.model.model import Model
from common.runtime.inference import create_input_loader, create_predictor, get_inference_batch_size, predict_rows
from common.runtime.protocol import Backend, Runtime
from common.utils.arrays import Array, Arrays


@dataclass(frozen=True)
class Preset:
    """A preprocessing candidate. `mean` and `std` are on the 0-255 scale and in RGB order, even if `bgr` is set."""

    name: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool = False
    resize: ResizeConfig = MXNET_RESIZE

    @property
    def flags(self) -> str:
        mean, std = (" ".join(f"{value:.7g}" for value in values) for values in (self.mean, self.std))
        resize_flags = [f" --resize.{key} {value}" for key, value in self.resize if value != getattr(MXNET_RESIZE, key)]
        return f"--mean {mean} --std {std}{' --bgr' * self.bgr}{''.join(resize_flags)}"


PRESETS = (
    Preset("raw pixels", (0,), (1,)),
    Preset("0 to 1", (0,), (255,)),
    Preset("-1 to 1", (127.5,), (127.5,)),
    Preset("ImageNet mean and std", MXNET_MEAN, MXNET_STD),
    Preset("ImageNet mean", (123.68, 116.779, 103.939), (1,)),
    Preset("Inception mean", (117,), (1,)),
    Preset("Caffe scale", (123.68, 116.779, 103.939), (58.82353,)),
    Preset("GluonCV CIFAR", (125.307, 122.961, 113.8575), (51.5865, 50.847, 51.255)),
    Preset("Gluon MNIST", (33.15,), (79.05,)),
)
_RESIZES = {
    "scaled and cropped": MXNET_RESIZE,
    "cropped as 224 of 256": MXNET_RESIZE.model_copy(update={"margin": 1.143, "interpolation": "linear"}),
    "stretched": MXNET_RESIZE.model_copy(update={"fit": "stretch", "interpolation": "linear"}),
}


@dataclass(frozen=True)
class PresetScore:
    """A preset's mean cross-entropy, and a boolean mask of correct predictions over the labels of all heads."""

    preset: Preset
    correct: Array
    loss: float

    @property
    def accuracy(self) -> float:
        return float(self.correct.mean())

    def is_within_noise_of(self, best: "PresetScore") -> bool:
        """Returns whether the accuracy is not significantly below that of `best` (McNemar's test, p ≈ 0.05)."""
        losses, wins = int((best.correct & ~self.correct).sum()), int((self.correct & ~best.correct).sum())
        return losses - wins <= 2 * math.sqrt(losses + wins)


class PresetSearch:
    """Scores presets on one model, which must be imported in RGB order with mean 0 and std 1."""

    def __init__(self, model: Model, table: CheckedTable, labels: Arrays, backend: Backend, runtime: Runtime) -> None:
        self._model, self._table, self._labels = model, table, labels
        self._predict = create_predictor(backend, model.graph, model.weights, runtime)
        self._batch_size = get_inference_batch_size(model.graph, runtime)

    def rank_presets(self, user_preset: Preset | None, resize: ResizeConfig | None) -> list[PresetScore]:
        """Greedily searches the normalization, the channel order and the resize. Returns the scores, best first.

        Args:
            user_preset: The user's preprocessing, which is scored with the presets.
            resize: The resize, if it is known.
        """
        assert self._model.image
        is_color, size = self._model.image.channels == 3, self._model.image.shape[:2]
        presets = [replace(p, resize=resize or p.resize) for p in PRESETS if is_color or len(p.mean) == 1]
        scores = rank_scores([self._score_preset(preset) for preset in presets])
        if is_color:
            best = scores[0].preset
            scores = rank_scores([*scores, self._score_preset(replace(best, name=f"{best.name}, BGR", bgr=True))])
        if resize is None and (self._table.sizes != size).any():
            best = scores[0].preset
            for name, other_resize in _RESIZES.items():
                if other_resize != best.resize:
                    scores.append(self._score_preset(replace(best, name=f"{best.name}, {name}", resize=other_resize)))
        return rank_scores([self._score_preset(user_preset), *scores] if user_preset else scores)

    def is_above_chance(self, score: PresetScore) -> bool:
        """Returns whether `score` is perfect, or significantly better than predicting each head's majority class."""
        valid_labels = [labels[labels >= 0] for labels in (self._labels[head.name] for head in self._model.heads)]
        majority_correct = np.concatenate([y == np.bincount(y, minlength=1).argmax() for y in valid_labels])
        return bool(score.correct.all()) or not replace(score, correct=majority_correct).is_within_noise_of(score)

    def _score_preset(self, preset: Preset) -> PresetScore:
        assert self._model.image
        channels = self._model.image.channels
        mean, std = (np.array(values[:channels], np.float32) for values in (preset.mean, preset.std))

        def normalize(batch: Array) -> Array:
            return np.ascontiguousarray(((batch - mean) / std)[..., :: -1 if preset.bgr else 1])

        model = replace(self._model, image=replace(self._model.image, resize=preset.resize))
        loader = replace(create_input_loader(model, self._table), postprocess=normalize)
        outputs = predict_rows(self._predict, loader, len(self._table), self._batch_size)
        correct, losses = [], []
        for head in model.heads:
            labels, log_probs = self._labels[head.name], log_softmax(head.get_softmax_logits(outputs), axis=1)
            correct.append((log_probs.argmax(axis=1) == labels)[labels >= 0])
            rows = np.flatnonzero((labels >= 0) & (labels < len(head.classes)))
            losses.append(-log_probs[rows, labels[rows]])
        row_losses = np.concatenate(losses)
        return PresetScore(preset, np.concatenate(correct), float(row_losses.mean()) if len(row_losses) else math.inf)


def rank_scores(scores: Sequence[PresetScore]) -> list[PresetScore]:
    """Sorts by descending accuracy, except that scores statistically tied with the best are sorted by loss."""
    best = max(scores, key=lambda score: (score.accuracy, -score.loss))
    tied = sorted((score for score in scores if score.is_within_noise_of(best)), key=lambda score: score.loss)
    worse = [score for score in scores if not score.is_within_noise_of(best)]
    return tied + sorted(worse, key=lambda score: (-score.accuracy, score.loss))
