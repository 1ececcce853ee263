"""Compares pretrained models' features with transformers' and timm's: their values, and the images per second.

Needs both libraries, and downloads the models. Each contender runs in its own process.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import backends
from benchmarks.generated import write_synthetic_dataset
from benchmarks.processes import run_module
from common.data.images import ImageFiles
from common.data.loaders import create_image_loader
from common.interop.pretrained.loading import load_pretrained, open_encoder
from common.interop.pretrained.text import encode_texts, has_text_tower
from common.runtime.devices import resolve_runtime
from common.runtime.inference import create_predictor, get_inference_batch_size, predict_rows
from common.runtime.protocol import Runtime
from common.utils.arrays import Array
from common.utils.console import format_table

MODELS = (
    "facebook/dinov2-small",
    "facebook/dinov2-base",
    "google/vit-base-patch16-224",
    "google/siglip-base-patch16-224",
    "timm/vit_small_patch14_dinov2.lvd142m",
    "timm/convnext_tiny.fb_in22k_ft_in1k",
)
TOLERANCE = 1e-4

_REFERENCE = "reference"
_TEXTS = ["a photo of a cat.", "A Desk_Lamp / crème brûlée, 2 × <red>"]
_REFERENCE_BATCH_SIZE = 16


def get_sizes(name: str) -> list[tuple[int, int]]:
    """Returns the model's default input size, and a smaller one that is not square."""
    encoder = open_encoder(name)
    return [encoder.input.size, (96 // encoder.stride * encoder.stride, 160 // encoder.stride * encoder.stride)]


def iter_own_features(name: str, paths: Sequence[Path], backend_name: str) -> Iterator[tuple[str, Array]]:
    backend = backends.load(backend_name)
    for size in get_sizes(name):
        model = load_pretrained(name, size)
        pixels = load_pixels(paths, size)
        predict = create_predictor(backend, model.graph, model.weights, Runtime())
        yield f"{size[0]}x{size[1]}", predict(pixels)[model.graph.outputs[0]]
    if has_text_tower(name):
        yield "text", encode_texts(name, _TEXTS, backend, Runtime()).embeddings


def load_pixels(paths: Sequence[Path], size: tuple[int, int]) -> Array:
    """Both sides get these pixels, so that the comparison is of the networks and their normalisation."""
    return np.stack([np.asarray(Image.open(path).convert("RGB").resize(size[::-1])) for path in paths])


def iter_reference_features(name: str, paths: Sequence[Path]) -> Iterator[tuple[str, Array]]:
    import timm
    import torch
    import transformers

    torch.set_grad_enabled(False)
    is_timm = name.startswith("timm/")
    model = None if is_timm else load_transformers_model(name)
    for size in get_sizes(name):
        if is_timm:
            model = timm.create_model(
                f"hf-hub:{name}", True, num_classes=0, **{"img_size": size} if "vit" in name else {}
            )
            mean, std = model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
        else:
            processor = transformers.AutoImageProcessor.from_pretrained(name)
            mean, std = processor.image_mean, processor.image_std
        batch = torch.tensor((load_pixels(paths, size) / 255 - mean) / std).float().permute(0, 3, 1, 2)
        assert model is not None
        features = model.eval()(batch) if is_timm else compute_transformers_features(model, batch)
        yield f"{size[0]}x{size[1]}", features.numpy()
    if has_text_tower(name):
        assert model is not None
        tokens = transformers.AutoTokenizer.from_pretrained(name)(_TEXTS, padding="max_length", return_tensors="pt")
        yield "text", torch.nn.functional.normalize(model.text_model(tokens.input_ids).pooler_output).numpy()


def load_transformers_model(name: str) -> Any:
    """By default transformers 5.27 requires its optional `kernels` package, which downloads compiled layers."""
    import transformers

    return transformers.AutoModel.from_pretrained(name, use_kernels=False)


def compute_transformers_features(model: Any, batch: Any) -> Any:
    if model.config.model_type == "vit":
        return model(batch, interpolate_pos_encoding=True).last_hidden_state[:, 0]
    if model.config.model_type == "siglip":
        return model.vision_model(batch, interpolate_pos_encoding=batch.shape[2] != batch.shape[3]).pooler_output
    return model(batch).pooler_output


def create_own_extractor(name: str, backend_name: str, precision: Any) -> Callable[[Sequence[Path]], object]:
    backend, model = backends.load(backend_name), load_pretrained(name)
    runtime = resolve_runtime(backend, "auto", precision)
    predict = create_predictor(backend, model.graph, model.weights, runtime)
    batch_size, spec = get_inference_batch_size(model.graph, runtime), model.image
    assert spec
    print(runtime.precision)
    return lambda paths: predict_rows(predict, create_image_loader(ImageFiles(paths), spec), len(paths), batch_size)


def create_reference_extractor(name: str) -> Callable[[Sequence[Path]], object]:
    """The default processor and model in fp32, in batches and without gradients, as transformers' manual shows."""
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    model = load_transformers_model(name).to(device)

    def extract(paths: Sequence[Path]) -> None:
        for start in range(0, len(paths), _REFERENCE_BATCH_SIZE):
            images = [Image.open(path).convert("RGB") for path in paths[start : start + _REFERENCE_BATCH_SIZE]]
            with torch.inference_mode():
                batch = processor(images, return_tensors="pt").pixel_values.to(device)
                compute_transformers_features(model, batch).cpu()

    print("fp32")
    return extract


def measure_images_per_second(extract: Callable[[Sequence[Path]], object], paths: Sequence[Path]) -> float:
    """Returns the rate from files to features in the second of two passes. The first one compiles each batch shape."""
    extract(paths)
    start = time.perf_counter()
    extract(paths)
    return len(paths) / (time.perf_counter() - start)


def run_contender(options: argparse.Namespace) -> None:
    paths, side = find_images(options.images, options.count), options.contender
    if options.command == "speed":
        (name,) = options.models
        is_reference = side == _REFERENCE
        extract = (
            create_reference_extractor(name) if is_reference else create_own_extractor(name, side, options.precision)
        )
        print(json.dumps({"rate": measure_images_per_second(extract, paths)}))
        return
    features: dict[str, object] = {}
    for name in options.models:
        results = iter_reference_features(name, paths) if side == _REFERENCE else iter_own_features(name, paths, side)
        features |= {f"{name} {key}": values.tolist() for key, values in results}
    print(json.dumps(features))


def find_images(directory: Path, count: int) -> list[Path]:
    paths = sorted(path for path in directory.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if not paths:
        sys.exit(f"--images: expected JPEG or PNG files in {directory}, found none.")
    return paths[:: max(len(paths) // count, 1)][:count]


def report_parity(run: Callable[..., Any], options: argparse.Namespace) -> int:
    """Prints the largest difference over the reference's largest value. Returns 1 if any exceeds `TOLERANCE`."""
    expected, *results = (run(side, options.models).metrics for side in (_REFERENCE, *options.backends))
    errors = {
        key: [np.abs(np.subtract(result[key], values)).max() / np.abs(values).max() for result in results]
        for key, values in expected.items()
    }
    rows = [[key, *(f"{error:.1e}" for error in row)] for key, row in errors.items()]
    print(format_table(["model and input", *options.backends], rows))
    return int(not np.max(list(errors.values())) <= TOLERANCE)


def report_speed(run: Callable[..., Any], options: argparse.Namespace) -> int:
    rows = []
    for name in options.models:
        reference_rate = run(_REFERENCE, [name]).metrics["rate"]
        rows.append([name, "transformers", "fp32", f"{reference_rate:.1f}", "1.00"])
        for backend_name in options.backends:
            result = run(backend_name, [name], "--precision", "auto")
            results = [result] if "fp32" in result.output.split() else [run(backend_name, [name]), result]
            for precision, result in zip(("fp32", "bf16"), results, strict=False):
                rate = result.metrics["rate"]
                rows.append([name, backend_name, precision, f"{rate:.1f}", f"{rate / reference_rate:.2f}"])
    print(format_table(["model", "contender", "precision", "images/s", "ratio"], rows))
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["parity", "speed"])
    parser.add_argument("--models", nargs="+", help="default: six for parity, and DINOv2-S for speed")
    parser.add_argument("--backends", nargs="+", default=backends.list_installed())
    parser.add_argument("--images", type=Path, help="a directory of photos; default: generated 640x480 JPEGs")
    parser.add_argument("--count", type=int, help="the number of images; default: 2 for parity, and 48 for speed")
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    parser.add_argument("--precision", default="fp32", help=argparse.SUPPRESS)
    options = parser.parse_args()
    is_parity = options.command == "parity"
    options.models = options.models or (MODELS if is_parity else MODELS[:1])
    options.count = options.count or (2 if is_parity else 48)
    if options.contender:
        run_contender(options)
        return 0
    with tempfile.TemporaryDirectory() as directory:
        images = options.images or write_synthetic_dataset(Path(directory) / "photos", options.count, 480, 640)

        def run(side: str, models: Sequence[str], *flags: str) -> Any:
            arguments = ["--contender", side, "--images", images, "--count", options.count, "--models", *models]
            return run_module("benchmarks.features", options.command, *arguments, *flags)

        return (report_parity if is_parity else report_speed)(run, options)


if __name__ == "__main__":
    sys.exit(main())
