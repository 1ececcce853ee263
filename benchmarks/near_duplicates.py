"""Measures the near-duplicate detector: recall per transformation, matches among distinct files, and scaling.

Usage: python -m benchmarks.near_duplicates DIRECTORY [DIRECTORY ...]

The thresholds were chosen on the files at even indices (`--split tuning`). The default reports on the others.
"""

import argparse
import io
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from common.data.decode import decode_image, read_header
from common.data.signatures import MIN_SIDE, compute_signature, find_matches, group_near_duplicates
from common.utils.arrays import Array

_PILLOW_FILTERS = [Image.Resampling[name] for name in ("BOX", "BILINEAR", "BICUBIC", "LANCZOS")]
_OPENCV_FILTERS = [cv2.INTER_AREA, cv2.INTER_LINEAR, cv2.INTER_CUBIC, cv2.INTER_LANCZOS4]


def encode_image(pixels: Array, image_format: str = "PNG", *qualities: int) -> bytes:
    """Encodes RGB `pixels` once for each of `qualities`, each time from the previous result."""
    for index, quality in enumerate(qualities or (0,)):
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, image_format, quality=quality, compress_level=0, method=0)
        if index < len(qualities) - 1:
            pixels = decode_image(buffer.getvalue())
    return buffer.getvalue()


def resize_image(pixels: Array, scale: float | None, rng: np.random.Generator, *, nearest: bool = False) -> Array:
    """Resizes by `scale`, or to 224×224 if it is None, with a random library and filter."""
    size = (round(pixels.shape[1] * scale), round(pixels.shape[0] * scale)) if scale else (224, 224)
    if rng.random() < 0.5:
        resample = Image.Resampling.NEAREST if nearest else _PILLOW_FILTERS[rng.integers(4)]
        return np.asarray(Image.fromarray(pixels).resize(size, resample))
    return cv2.resize(pixels, size, interpolation=cv2.INTER_NEAREST if nearest else _OPENCV_FILTERS[rng.integers(4)])


def create_transformations(rng: np.random.Generator) -> dict[str, Callable[[Array], bytes]]:
    """Returns, by name, functions from RGB pixels to the file content of a copy."""
    return {
        "PNG": encode_image,
        "JPEG 90": lambda x: encode_image(x, "JPEG", 90),
        "JPEG 50": lambda x: encode_image(x, "JPEG", 50),
        "JPEG 95, 60, 75": lambda x: encode_image(x, "JPEG", 95, 60, 75),
        "WebP 80": lambda x: encode_image(x, "WEBP", 80),
        "0.25x": lambda x: encode_image(resize_image(x, 0.25, rng)),
        "0.5x": lambda x: encode_image(resize_image(x, 0.5, rng)),
        "0.5x nearest": lambda x: encode_image(resize_image(x, 0.5, rng, nearest=True)),
        "0.5-2x": lambda x: encode_image(resize_image(x, 2 ** rng.uniform(-1, 1), rng)),
        "0.5-2x nearest": lambda x: encode_image(resize_image(x, 2 ** rng.uniform(-1, 1), rng, nearest=True)),
        "224x224, JPEG 75": lambda x: encode_image(resize_image(x, None, rng), "JPEG", 75),
        "0.5x, JPEG 75": lambda x: encode_image(resize_image(x, 0.5, rng), "JPEG", 75),
        "0.5-2x any, JPEG 50-95": lambda x: encode_image(
            resize_image(x, 2 ** rng.uniform(-1, 1), rng, nearest=rng.random() < 0.2), "JPEG", int(rng.integers(50, 96))
        ),
    }


def compute_file_signature(data: bytes) -> Array:
    """Returns the signature of an encoded image, from a reduced decode."""
    header = read_header(data)
    return compute_signature(decode_image(data, upright=False, min_side=MIN_SIDE), (header.height, header.width))


def list_images(directory: Path, split: str, limit: int) -> list[Path]:
    """Returns at most `limit` image paths of `split`, in a seeded random order."""
    paths = sorted(path for path in directory.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png", ".webp"))
    paths = {"tuning": paths[::2], "test": paths[1::2], "all": paths}[split]
    return [paths[index] for index in np.random.default_rng(0).permutation(len(paths))[:limit]]


def measure_directory(paths: list[Path], copy_count: int) -> tuple[dict[str, str], Array]:
    """Returns the formatted measurements by name, and the signatures of `paths`."""
    files = [path.read_bytes() for path in paths]
    signatures = np.stack([compute_file_signature(data) for data in files])
    groups = group_near_duplicates(signatures)
    originals = [decode_image(data, upright=False) for data in files[:copy_count]]
    rng = np.random.default_rng(0)
    results = {"images": str(len(files))}

    def format_rates(copies: list[Array], reference: Array, expected: Array | None = None) -> str:
        matches = [find_matches(np.stack(copies), reference, probable=probable) for probable in (False, True)]
        masks = [(rows >= 0) & (expected is None or groups[rows] == expected) for rows in matches]
        return "/".join(f"{100 * mask.mean():.1f}" for mask in masks)

    for name, transform in create_transformations(rng).items():
        if name == "0.25x" and np.median([min(pixels.shape[:2]) for pixels in originals]) < 128:
            results[f"recall: {name}"] = "-"
            continue
        copies = [compute_file_signature(transform(pixels)) for pixels in originals]
        results[f"recall: {name}"] = format_rates(copies, signatures, groups[: len(copies)])
    # True duplicates in the directory count too, so this is an upper bound on false matches.
    tiers = groups, group_near_duplicates(signatures, probable=True)
    results["rows matching another file"] = "/".join(f"{100 * np.mean(np.bincount(x)[x] > 1):.2f}" for x in tiers)
    results["largest group (rows)"] = "/".join(str(np.bincount(x).max()) for x in tiers)
    new_images = [decode_image(data, upright=False) for data in files[: min(1000, len(files) // 4)]]
    for scale in (0.5, 2):
        copies = [compute_signature(resize_image(pixels, scale, rng)) for pixels in new_images]
        results[f"false matches: new rows at {scale}x"] = format_rates(copies, signatures[groups >= len(copies)])
    for name, function in (
        ("1/8 decode", lambda data: decode_image(data, upright=False, min_side=1)),
        ("decode and signature", compute_file_signature),
    ):
        start = time.process_time()
        for data in files[:300]:
            function(data)
        results[f"CPU us: {name}"] = f"{(time.process_time() - start) / len(files[:300]) * 1e6:.0f}"
    return results, signatures


def measure_scaling(signatures: Array, row_count: int) -> None:
    """Prints the CPU time for `row_count` synthetic rows: Gaussian, with the mean and covariance of `signatures`."""
    rng = np.random.default_rng(0)
    mean = signatures.mean(0, dtype=np.float64)
    values, vectors = np.linalg.eigh(np.cov(signatures.T))
    factor = (vectors * np.sqrt(np.maximum(values, 0))).T.astype(np.float32)
    rows = np.empty((row_count, len(mean)), np.float16)
    for chunk in np.array_split(rows, row_count // 10_000 + 1):
        chunk[:] = mean + rng.standard_normal(chunk.shape, np.float32) @ factor
    rows[:, -2:] = signatures[0, -2:]
    start = time.process_time()
    group_near_duplicates(rows)
    middle = time.process_time()
    find_matches(rows[: row_count // 10], rows[row_count // 10 :])
    print(f"{row_count:,} rows: group {middle - start:.1f} s, match 10% to 90% {time.process_time() - middle:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--split", choices=("tuning", "test", "all"), default="test")
    parser.add_argument("--limit", type=int, default=10_000, help="maximum number of images per directory")
    parser.add_argument("--copies", type=int, default=150, help="number of images to transform per directory")
    parser.add_argument("--rows", type=int, nargs="*", default=[10_000, 100_000], help="row counts to time")
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    measured = [
        measure_directory(list_images(directory, arguments.split, arguments.limit), arguments.copies)
        for directory in arguments.directories
    ]
    print("Rates are percentages, as default/probable.")
    print(" " * 34 + "".join(f"{directory.name[:12]:>13}" for directory in arguments.directories))
    for name in measured[0][0]:
        print(f"{name:34}" + "".join(f"{results[name]:>13}" for results, _ in measured), flush=True)
    for row_count in arguments.rows:
        measure_scaling(measured[0][1], row_count)


if __name__ == "__main__":
    main()
