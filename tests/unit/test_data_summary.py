"""What `tercet check` reports."""

from common.data.summary import format_summary
from common.preparation.data_check import summarize_splits
from tests.unit.reader_helpers import write_image


def write_and_summarize(directory, **texts):
    for seed in range(6):
        write_image(directory / f"{seed}.png", seed)
    for name, text in texts.items():
        (directory / f"{name}.csv").write_text(text)
    return summarize_splits({name: directory / f"{name}.csv" for name in texts})


def strip_directory(messages, directory):
    return [str(message).replace(f"{directory}/", "") for message in messages]


def test_format_summary_valid_splits_shows_counts_and_imbalance(tmp_path):
    summary = write_and_summarize(
        tmp_path, train="path,pet\n0.png,cat\n1.png,cat\n2.png,dog\n3.png,\n", val="path,PET\n4.png,dog"
    )
    lines = [" ".join(line.split()) for line in strip_directory(format_summary(summary).splitlines(), tmp_path)]
    assert (summary.problems, summary.warnings) == ([], [])
    assert {"train: train.csv: 4 images, 8 wide and 6 high", "pet 2 3 1 1 2 2.0:1", "cat 2 0", "dog 1 1"} < set(lines)


def test_summarize_splits_invalid_rows_images_and_files_lists_all(tmp_path):
    summary = write_and_summarize(
        tmp_path, train="path,a\n0.png,1\n1.png\ngone.png,1\n2.png,0.5\n", val="", test="1,2,3\n"
    )
    assert [problem.split(":")[0] for problem in strip_directory(summary.problems, tmp_path)] == [
        "train.csv, line 3",
        "train.csv, line 4",
        "val.csv",
        "train.csv, line 5, column a",
        "test.csv",
    ]
    assert "expected images as in" in summary.problems[-1].message


def test_summarize_splits_overlap_duplicates_and_unseen_classes_warns(tmp_path, caplog):
    write_image(tmp_path / "copy.png", 1)
    train = "path,a,b,c\n0.png,cat,0,k\n1.png,dog,1,k\ncopy.png,cat,1,k\n"
    summary = write_and_summarize(tmp_path, train=train, val="path,a\n2.png,fox\n0.png,cat\n")
    assert summary.problems == []
    assert strip_directory(summary.warnings, tmp_path) == [
        "train.csv: expected 2 to 100,000 classes for 'c', got only 'k', so this head is left out.",
        "train.csv: found 1 duplicate input. First: train.csv, line 4.",
        "train.csv, column a: conflicting labels for 1 input.",
        "val.csv: 1 of 2 inputs are also in train.csv. First: val.csv, line 3.",
    ]
    assert "1 rows have a class that training lacks" in caplog.text and "no column 'b'" in caplog.text
