"""The same rows, saved in every format, give the same result in every command that reads data."""

import csv
import json

import cv2
import numpy as np
import pytest

from common.model.serialization import load_model
from tests.support import assert_all_close, write_images
from tests.unit.reading import pack_record

ROW_COUNT = 36
# In the order in which a directory is read.
ORDER = sorted(range(ROW_COUNT), key=lambda index: (index % 3, index))


def write_image_formats(directory, seed):
    """Paths contain a space and Chinese characters, and each list has the quirks of a tool that writes it."""
    write_images(directory / "raw", ROW_COUNT, seed=seed)
    rows = []
    for index in ORDER:
        path = directory / f"my 照片/{index % 3}/{index:02d}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        (directory / f"raw/{index}.png").rename(path)
        rows.append((index % 3, path.relative_to(directory).as_posix(), path.read_bytes()))
    texts = {
        "clean.lst": "".join(f"{index}\t{y}\t{path}\n" for index, (y, path, _) in enumerate(rows)),
        "windows.lst": "\ufeff" + "\r\n\r\n".join(f"7 \t {y:f}\t" + path.replace("/", "\\") for y, path, _ in rows),
        "labelled.txt": "".join(f"{path} {y}\n" for y, path, _ in rows),
        "paths.txt": "".join(f"{path}\n" for _, path, _ in rows),
        "sheet.csv": "Spring range;\n;\nPath;TASK1\n" + "".join(f"{path}; {y} \n" for y, path, _ in rows),
    }
    for name, text in texts.items():
        (directory / name).write_bytes(text.encode())
    (directory / "packed.rec").write_bytes(
        b"".join(pack_record(index, y, image) for index, (y, _, image) in enumerate(rows))
    )
    pixels = [cv2.imdecode(np.frombuffer(image, np.uint8), cv2.IMREAD_COLOR)[..., ::-1] for *_, image in rows]
    np.savez(directory / "pixels.npz", images=np.stack(pixels), labels=[y for y, *_ in rows])


def write_series_formats(directory, seed):
    """The series have unequal lengths."""
    rng = np.random.default_rng(seed)
    rows = [(index % 3, np.round(index % 3 + rng.normal(0, 0.1, 5 + index % 4), 3)) for index in range(ROW_COUNT)]
    padded = np.array([np.pad(x, (0, 8 - len(x)), constant_values=np.nan) for _, x in rows])
    header = "@problemName demo\n@univariate true\n@equalLength false\n@classLabel true 0 1 2\n@data\n"
    texts = {
        "clean.tsv": "".join(f"{y}\t" + "\t".join(map(str, x)) + "\n" for (y, _), x in zip(rows, padded, strict=True)),
        "matlab.txt": "".join(
            f"  {y:.7e}  " + "  ".join(f"{v:.7e}" for v in x) + "\r\n" for (y, _), x in zip(rows, padded, strict=True)
        ),
        "archive.ts": header + "".join(",".join(map(str, x)) + f":{y}\n" for y, x in rows),
    }
    directory.mkdir()
    for name, text in texts.items():
        (directory / name).write_bytes(text.encode())
    np.savez(directory / "series.npz", x=padded[..., None], y=[y for y, _ in rows])


FORMATS_BY_MODEL = {
    "convnet": (
        write_image_formats,
        "clean.lst",
        ["windows.lst", "labelled.txt", "paths.txt", "sheet.csv", "my 照片", "packed.rec", "pixels.npz"],
    ),
    "lstm": (write_series_formats, "clean.tsv", ["matlab.txt", "archive.ts", "series.npz"]),
}


@pytest.fixture(scope="module")
def run_commands(tercet, tmp_path_factory):
    root, cache = tmp_path_factory.mktemp("formats"), {}
    for model, (write, *_) in FORMATS_BY_MODEL.items():
        for seed, split in enumerate(["train", "new"]):
            write(root / f"{model}-{split}", seed)

    def run(model, file_name):
        if (model, file_name) not in cache:
            train_data, test_data, out = (
                root / f"{model}-train" / file_name,
                root / f"{model}-new" / file_name,
                root / f"run{len(cache)}",
            )
            assert "36" in tercet("check", "--data", test_data).out
            tercet(
                "slst",
                "--data-train",
                train_data,
                "--data-test",
                test_data,
                "--model",
                model,
                "--steps",
                40,
                "--out",
                out,
            )
            data_flags = ["--model", out, "--data", test_data]
            tercet("evaluate", *data_flags, "--out", out / "scored")
            tercet("certify", *data_flags, "--risk", 0.2)
            tercet("predict", *data_flags, "--out", out / "p.csv")
            assert (
                "were used to train"
                in tercet("certify", "--model", out, "--data", train_data, "--risk", 0.2, code=2).err
            )
            (metrics,) = json.loads((out / "scored/metrics.json").read_text())["test"].values()
            with (out / "p.csv").open(encoding="utf-8", newline="") as file:
                predictions = [row[1:] for row in csv.reader(file)][1:]
            cache[model, file_name] = load_model(out).weights, (metrics["count"], metrics["accuracy"]), predictions
        return cache[model, file_name]

    return run


@pytest.mark.parametrize(
    ("model", "file_name"),
    [(model, file_name) for model, (*_, file_names) in FORMATS_BY_MODEL.items() for file_name in file_names],
)
def test_commands_any_data_format_match_clean_file(run_commands, model, file_name):
    weights, metrics, predictions = run_commands(model, file_name)
    clean_weights, clean_metrics, clean_predictions = run_commands(model, FORMATS_BY_MODEL[model][1])
    assert_all_close(weights, clean_weights, tolerance=0)
    assert metrics == clean_metrics == (ROW_COUNT, 1.0)
    assert predictions == clean_predictions
    assert len(predictions) == ROW_COUNT
