"""Times the readers on long lists, the image check, and the rejection of oversized input.

Run `python -m benchmarks.reading`. Each case runs in a fresh process with RLIMIT_DATA set to 2 GB (Linux).
"""

import multiprocessing
import resource
import struct
import tempfile
import time
import zipfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cv2
import numpy as np

from common.data.checks import check_table
from common.data.read import read_table
from common.utils import console
from common.utils.errors import DataError

_MEMORY_LIMIT_BYTES = 2 << 30
_IMAGE_COUNT = 10_000
_RECORD_MAGIC = 0xCED7230A

_Case = tuple[str, Path, bool]


def write_long_lists(directory: Path) -> Iterator[_Case]:
    templates = {
        "lst": ("", "{0}\t{1}.000000\t{2}.000000\t{3}.000000\timages/{0:07}.jpg\n"),
        "csv": ("path,kind,colour,season\n", "images/{0:07}.jpg,kind {1},colour {2},season {3}\n"),
        "txt": ("", "images/{0:07}.jpg {1}\n"),
    }
    for suffix, (header, row_template) in templates.items():
        for row_count in (100_000, 1_000_000):
            with (path := directory / f"list.{suffix}").open("w") as file:
                file.write(header)
                file.writelines(
                    row_template.format(index, index % 101, index % 37, index % 4) for index in range(row_count)
                )
            yield f"read {row_count:,} rows of .{suffix}", path, False


def write_small_images(directory: Path) -> Iterator[_Case]:
    (directory / "images").mkdir()
    rng = np.random.default_rng(0)
    for index in range(_IMAGE_COUNT):
        image = cv2.resize(rng.integers(0, 256, (20, 15, 3), np.uint8), (60, 80))
        cv2.imwrite(str(directory / "images" / f"{index}.jpg"), image)
    yield f"check {_IMAGE_COUNT:,} JPEGs of 60×80", directory / "images", True


def write_oversized_inputs(directory: Path) -> Iterator[_Case]:
    with (path := directory / "line.lst").open("w") as file:
        file.writelines("0\t" * 500_000 for _ in range(1000))
    yield "a line of 1 GB", path, True
    (path := directory / "huge.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + struct.pack(">I4sII", 13, b"IHDR", 32000, 32000)
    )
    yield "a PNG of a billion pixels", path, True
    (path := directory / "huge.rec").write_bytes(struct.pack("<IIIfQQ", _RECORD_MAGIC, 24, 2**32 - 1, 0, 0, 0))
    yield "a record of 4 billion labels", path, True
    with zipfile.ZipFile(path := directory / "huge.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (10**9, 1000)})
    yield "an array of 4 TB", path, True


def measure_read(path: Path, should_check: bool) -> list[str]:
    """Returns the duration in seconds, the peak resident memory in MB, and the row count or error."""
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT_BYTES, _MEMORY_LIMIT_BYTES))
    start = time.perf_counter()
    try:
        table = read_table(path)
        result = f"{len(check_table(table) if should_check else table):,} rows"
    except DataError as error:
        result = "refused" if "limit" in str(error) else str(error)
    seconds, peak_kilobytes = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return [f"{seconds:.2f}", f"{peak_kilobytes / 1024:.0f}", result]


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for write_cases in (write_long_lists, write_small_images, write_oversized_inputs):
            for name, path, should_check in write_cases(Path(directory)):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    rows.append([name, *pool.submit(measure_read, path, should_check).result()])
    print(console.format_table(["case", "seconds", "peak MB", "outcome"], rows))


if __name__ == "__main__":
    main()
