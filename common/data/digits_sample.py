"""The built-in sample: scikit-learn's handwritten digits (Alpaydin and Kaynak, UCI), as image files and lists."""

from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np

from common.utils.arrays import Array, create_rng
from common.utils.files import create_if_missing

_SIDE = 16
_SPLITS = {"train": slice(0, 1000), "val": slice(1000, 1297), "test": slice(1297, None)}
_LABEL_FUNCTIONS: dict[str, Callable[[int], Sequence[int]]] = {
    "digit": lambda digit: [digit],
    "tags": lambda digit: [digit >= 5, digit in (0, 6, 8, 9), digit % 2],
    "tasks": lambda digit: [digit, digit % 2, digit % 3],
}


def get_digits_sample(parent: Path) -> Path:
    """Returns a directory with `{digit,tags,tasks}_{train,val,test}.lst` and `camera.lst`, created on first use.

    `digit` has one class per row, `tags` three 0/1 labels (5 or more, has a loop, odd) and `tasks` three classes (the
    digit, and its remainders by 2 and by 3). `camera` has the val and test digits, sheared and with less contrast.
    """
    return create_if_missing(parent / "digits-1", _write_sample)


def _write_sample(directory: Path) -> None:
    from sklearn.datasets import load_digits  # lazy: the import takes a second

    digits = load_digits()
    order = create_rng(0, "sample").permutation(len(digits.target))
    images = [cv2.resize((image * 255 / 16).astype(np.uint8), (_SIDE, _SIDE)) for image in digits.images]

    def save_row(subdirectory: str, index: int, image: Array) -> tuple[int, str]:
        name = f"{subdirectory}/{index:04d}.png"
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(cv2.imencode(".png", image)[1].tobytes())
        return int(digits.target[index]), name

    for split, split_slice in _SPLITS.items():
        rows = [save_row("images", index, images[index]) for index in order[split_slice]]
        for name, get_labels in _LABEL_FUNCTIONS.items():
            _write_list(directory / f"{name}_{split}.lst", [(get_labels(digit), path) for digit, path in rows])
    rows = [save_row("camera", index, _distort_image(images[index])) for index in order[_SPLITS["train"].stop :]]
    _write_list(directory / "camera.lst", [([digit], path) for digit, path in rows])


def _distort_image(image: Array) -> Array:
    shear = np.array([[1, 0.3, -0.15 * _SIDE], [0, 1, 0]])
    return (cv2.warpAffine(image, shear, (_SIDE, _SIDE)) * 0.6 + 40).astype(np.uint8)


def _write_list(path: Path, rows: Sequence[tuple[Sequence[int], str]]) -> None:
    lines = ["\t".join([str(i), *(f"{label:f}" for label in labels), name]) for i, (labels, name) in enumerate(rows)]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
