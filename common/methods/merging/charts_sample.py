"""The built-in sample: control charts (Alcock and Manolopoulos, 1999), and two teachers with four classes each."""

from pathlib import Path

import numpy as np

from common.utils.arrays import Array, create_rng
from common.utils.files import create_if_missing
from common.utils.spreadsheet import write_csv

SERIES_FILE = "charts.txt"
CLASSES = ("normal", "cyclic", "rising", "falling", "jump", "drop")
TEACHERS = {"teacher_a.csv": CLASSES[:4], "teacher_b.csv": CLASSES[2:]}

_LENGTH, _ROWS_PER_CLASS = 60, 100


def get_charts_sample(parent: Path) -> Path:
    """Returns the directory with the labelled series and each teacher's probabilities, creating it if missing."""
    return create_if_missing(parent / "charts-1", _write_sample)


def _generate_control_charts(rng: np.random.Generator) -> tuple[Array, Array]:
    """Returns standardised series (rows × 60), and their class names."""
    time, shape = np.linspace(0, _LENGTH, _LENGTH), (_ROWS_PER_CLASS, 1)
    cycle = rng.uniform(10, 15, shape) * np.sin(2 * np.pi * time / rng.uniform(10, 15, shape))
    slopes = [sign * rng.uniform(0.2, 0.5, shape) * time for sign in (1, -1)]
    steps = [sign * rng.uniform(7.5, 20, shape) * (time > rng.uniform(20, 40, shape)) for sign in (1, -1)]
    series = np.concatenate([0 * cycle, cycle, *slopes, *steps])
    series += rng.uniform(-4, 4, series.shape)
    series -= series.mean(axis=1, keepdims=True)
    return series / series.std(axis=1, keepdims=True), np.repeat(CLASSES, _ROWS_PER_CLASS)


def _write_sample(directory: Path) -> None:
    """Writes the sample. The teachers are scikit-learn models trained on separate series, like external models."""
    from sklearn.linear_model import LogisticRegression  # imported lazily: it takes about 1 s

    series, labels = _generate_control_charts(create_rng(0, "new"))
    train_series, train_labels = _generate_control_charts(create_rng(0, "old"))
    for filename, classes in TEACHERS.items():
        mask = np.isin(train_labels, classes)
        teacher = LogisticRegression(max_iter=1000).fit(_append_spectrum(train_series[mask]), train_labels[mask])
        write_csv(directory / filename, teacher.classes_, teacher.predict_proba(_append_spectrum(series)).tolist())
    lines = (" ".join([label, *(f"{value:.4f}" for value in row)]) for label, row in zip(labels, series, strict=True))
    (directory / SERIES_FILE).write_text("\n".join(lines) + "\n", encoding="utf-8")


def _append_spectrum(series: Array) -> Array:
    return np.hstack([series, np.abs(np.fft.rfft(series, norm="ortho"))])
