"""What a model keeps when later data differs from its training data: heads, channel names and value ranges."""

import cv2
import numpy as np

from common.model.serialization import load_model
from recipes import load
from tests.support import write_images

TINY = ("--model", "convnet", "--image-size", 16, "--steps", 2)


def write_csv(path, header, rows):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")
    return path


def test_further_training_unlabelled_head_keeps_its_predictions(tercet, tmp_path):
    names = write_images(tmp_path, 24)
    rows = [(name, "abc"[index % 3], "xy"[index % 2]) for index, name in enumerate(names)]
    both = write_csv(tmp_path / "both.csv", "path,colour,parity", rows[:12])
    one = write_csv(tmp_path / "one.csv", "path,colour", [row[:2] for row in rows[12:]])
    tercet("mlmt", "--data-train", both, *TINY, "--out", tmp_path / "old")
    tercet("mlmt", "--data-train", one, "--model", tmp_path / "old", "--steps", 5, "--out", tmp_path / "new")

    old, new = (load(tmp_path / name).predict(both) for name in ("old", "new"))
    np.testing.assert_allclose(new["parity"].logits, old["parity"].logits, rtol=1e-3, atol=1e-6)
    assert np.abs(new["colour"].logits - old["colour"].logits).max() > 1e-3


def test_predict_long_form_other_channel_names_refused(tercet, tmp_path):
    rng = np.random.default_rng(0)
    rows = [(f"s{i}", time, *rng.normal(size=2).round(3), "ab"[i % 2]) for i in range(12) for time in range(16)]
    train = write_csv(tmp_path / "train.csv", "id,time,speed,torque,label", rows)
    renamed = write_csv(tmp_path / "renamed.csv", "id,time,velocity,torque,label", rows)
    tercet("slst", "--data-train", train, "--out", tmp_path / "run")

    predict = ("predict", "--model", tmp_path / "run", "--out", tmp_path / "predictions.csv")
    tercet(*predict, "--data", train)
    assert "expected the channels speed, torque" in tercet(*predict, "--data", renamed, code=2).err


def test_training_deep_validation_images_store_value_range(tercet, tmp_path):
    train = write_csv(tmp_path / "train.csv", "path,label", zip(write_images(tmp_path, 8), "ab" * 4, strict=True))
    rng = np.random.default_rng(0)
    for index, maximum in enumerate((4095, 200)):
        cv2.imwrite(str(tmp_path / f"deep{index}.png"), rng.integers(maximum, size=(16, 16), dtype=np.uint16))
    val = write_csv(tmp_path / "val.csv", "path,label", [("deep0.png", "a"), ("deep1.png", "b")])
    tercet("slst", "--data-train", train, "--data-val", val, *TINY, "--out", tmp_path / "run")

    assert load_model(tmp_path / "run").image.resize.integer_range == (0, 4095)


def test_further_training_most_classes_absent_refused_until_old_data_given(tercet, tmp_path):
    names = write_images(tmp_path, 24)
    old = write_csv(tmp_path / "old.csv", "path,label", zip(names[:16], "abcd" * 4, strict=True))
    new = write_csv(tmp_path / "new.csv", "path,label", zip(names[16:], "ae" * 4, strict=True))
    tercet("slst", "--data-train", old, *TINY, "--out", tmp_path / "old")

    train = ("slst", "--model", tmp_path / "old", "--steps", 2, "--out", tmp_path / "new", "--data-train")
    assert "has none for 3 of its 4 (b, c, d)" in tercet(*train, new, code=2).err
    tercet(*train, old, new)
    assert load_model(tmp_path / "new").heads[0].classes == tuple("abcde")
