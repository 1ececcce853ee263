"""Trains and scores an aeon classifier, as a user's script would. It runs in aeon's own environment.

Run `python aeon_classifier.py CLASS_NAME warm|cold DIRECTORY...`. Each directory holds `train.npz` and `test.npz`, and
gives one line of JSON. With `warm`, a small fit compiles the code before the timed one.
"""

import json
import os
import sys
import time
from typing import Any

import numpy as np

_MIN_LENGTH, _WARMUP_ROWS = 10, 8


def load_series(path: str) -> tuple[Any, Any]:
    """Returns rows × channels × steps and the labels. These classifiers need equal lengths, so rows are zero-padded."""
    with np.load(path) as arrays:
        x, y = np.nan_to_num(arrays["x"]).transpose(0, 2, 1), arrays["y"]
    return np.pad(x, ((0, 0), (0, 0), (0, max(_MIN_LENGTH - x.shape[2], 0)))), y


def main() -> None:
    from aeon.classification import convolution_based  # type: ignore[import-not-found]

    class_name, mode, *directories = sys.argv[1:]
    classifier = getattr(convolution_based, class_name)(n_jobs=int(os.getenv("OMP_NUM_THREADS", "-1")), random_state=0)
    for directory in directories:
        (x_train, y_train), (x_test, y_test) = (load_series(f"{directory}/{name}.npz") for name in ("train", "test"))
        if mode == "warm":
            classifier.fit(x_train[:_WARMUP_ROWS], np.arange(_WARMUP_ROWS) % 2)
        start, start_cpu = time.perf_counter(), time.process_time()
        classifier.fit(x_train, y_train)
        times = {"fit": time.perf_counter() - start, "fit_cpu": time.process_time() - start_cpu}
        probabilities = classifier.predict_proba(x_test)
        is_correct = classifier.classes_[probabilities.argmax(axis=1)] == y_test
        print(json.dumps({"correct": is_correct.tolist(), "confidence": probabilities.max(axis=1).tolist(), **times}))


if __name__ == "__main__":
    main()
