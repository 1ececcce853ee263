"""Access to the tiny repositories that `generate.py` writes."""

import json
import shutil
from pathlib import Path

import numpy as np

from common.runtime.inference import create_predictor
from common.runtime.protocol import Runtime

ROOT = Path(__file__).with_name("repositories")
NAMES = sorted(path.name for path in ROOT.iterdir() if path.is_dir())


def create_pixels(size):
    return np.random.RandomState(0).randint(0, 256, (2, *size, 3)).astype(np.uint8)


def load_expected(name, filename="expected.npz"):
    with np.load(ROOT / name / filename) as arrays:
        return dict(arrays)


def compute_features(backend, model):
    predict = create_predictor(backend, model.graph, model.weights, Runtime())
    return predict(create_pixels(model.image.shape[:2]))[model.graph.outputs[0]]


def copy_repository(name, directory, filename="config.json", **values):
    """Copies a repository, and sets `values` in its file `filename`. A dict is merged into an existing one."""
    path = Path(shutil.copytree(ROOT / name, directory / name)) / filename
    config = json.loads(path.read_text())
    for key, value in values.items():
        config[key] = config[key] | value if key.endswith(("_args", "_cfg", "_config")) else value
    path.write_text(json.dumps(config))
    return path.parent
