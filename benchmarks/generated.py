"""Synthetic data: JPEG files whose two labels are the hue and the direction of noisy stripes."""

from pathlib import Path

import cv2
import numpy as np

from common.utils.arrays import create_rng


def write_synthetic_dataset(directory: Path, train_row_count: int, height: int, width: int) -> Path:
    """Writes `train.lst`, and `val.lst` and `test.lst` with `train_row_count // 3` rows each. Returns `directory`."""
    directory.mkdir(parents=True)
    rng, (y, x) = create_rng(0, "photos"), np.mgrid[:height, :width] / max(height, width)
    for split, row_count in (("train", train_row_count), ("val", train_row_count // 3), ("test", train_row_count // 3)):
        lines = []
        for index in range(row_count):
            hue, direction = rng.integers((6, 4))
            angle = (direction + rng.normal(0, 0.3)) * np.pi / 4
            stripes = 128 + 60 * np.sin(rng.uniform(15, 60) * (x * np.cos(angle) + y * np.sin(angle)))
            hsv_image = np.dstack(np.broadcast_arrays((30 * hue + rng.normal(0, 10)) % 180, 150, stripes))
            noise = cv2.resize(rng.integers(0, 64, (height // 4, width // 4, 3), np.uint8), (width, height))
            image = cv2.add(cv2.cvtColor(hsv_image.astype(np.uint8), cv2.COLOR_HSV2BGR), noise)
            cv2.imwrite(str(directory / f"{split}{index}.jpg"), image)
            lines.append(f"{index}\t{hue}\t{direction}\t{split}{index}.jpg\n")
        (directory / f"{split}.lst").write_text("".join(lines))
    return directory
