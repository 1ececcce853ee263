"""Measures the detection of rounded copies of series: recall per rounding, and matches among distinct rows.

Usage: python -m benchmarks.rounded_copies FILE [FILE ...]
"""

import argparse
from pathlib import Path

import numpy as np

from common.data.array_signatures import compute_array_signatures
from common.data.read import read_table
from common.data.signatures import find_matches, group_near_duplicates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    print("file, rows, recall in percent (float16, 4, 2 and 1 decimals), false matches (as stored, at 2 decimals)")
    for path in parser.parse_args().files:
        values = np.asarray(read_table(path).inputs)
        values = values[np.unique(np.nan_to_num(values), axis=0, return_index=True)[1]]
        signatures = compute_array_signatures(values)
        copies = [values.astype(np.float16), *(values.astype(np.float64).round(count) for count in (4, 2, 1))]
        copy_signatures = [compute_array_signatures(copy.astype(np.float32)) for copy in copies]
        recalls = [f"{100 * np.mean(find_matches(rows, signatures) >= 0):.1f}" for rows in copy_signatures]
        stored_count = len(values) - len(np.unique(group_near_duplicates(signatures)))
        rounded_count = np.count_nonzero(find_matches(copy_signatures[2][::2], signatures[1::2]) >= 0)
        print(path.name, len(values), *recalls, stored_count, rounded_count, sep=", ")


if __name__ == "__main__":
    main()
