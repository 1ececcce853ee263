"""CSV output for spreadsheets."""

from common.utils.spreadsheet import write_csv


def test_write_csv_formula_cells_are_escaped_and_numbers_are_not(tmp_path):
    write_csv(tmp_path / "a.csv", ["@x"], [["=1+1"], ["-1"], ["-1+1"], ["+1e3"], [-2.5]])
    assert (tmp_path / "a.csv").read_text().split() == ["'@x", "'=1+1", "-1", "'-1+1", "+1e3", "-2.5"]
