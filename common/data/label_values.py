"""The vocabulary of label cells: numbers, yes and no, missing values, tag lists and spreadsheet errors."""

import re
import unicodedata
from decimal import Decimal

NUMBER_PATTERN = r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]{1,3})?"
ASCII_DIGIT_TABLE = str.maketrans("０１２３４５６７８９．－−", "0123456789.--")
is_number = re.compile(NUMBER_PATTERN).fullmatch
is_formatted_number = re.compile(r"\([0-9.]+\)|[0-9.]+-|-?[0-9]+(?:[, '][0-9]+)+").fullmatch

# Missing values in pandas, R, Weka and spreadsheets. In a column of class names they could be classes.
_MISSING_VALUES = frozenset({"", "?", "na", "n/a", "#n/a", "nan", "null", "none"})
DASHES = frozenset({"-", "--", "---", "\u2013", "\u2014"})
_PLACEHOLDERS = _MISSING_VALUES | DASHES | {"<na>", "n.a.", "n.a", "\\n", "??", "???", "(blank)", "(null)"}

# Pairs of no and yes, with the TRUE and FALSE of the common spreadsheet locales.
_BOOLEAN_PAIRS = "0/1 no/yes n/y false/true f/t falsch/wahr faux/vrai falso/verdadero falso/vero falso/verdadeiro"
_BOOLEAN_PAIRS += " onwaar/waar ложь/истина nein/ja non/oui no/sí no/si 否/是 ☐/☑ ✗/✓ ✘/✔ ❌/✅"
NO_BY_YES = {pair.split("/")[1]: pair.split("/")[0] for pair in _BOOLEAN_PAIRS.split()}
_BOOLEANS = dict.fromkeys(NO_BY_YES.values(), False) | dict.fromkeys([*NO_BY_YES, *"x\u00d7√☒•●*+"], True)

_WORD_SEPARATOR = re.compile(r"(?<=[^\W\d_])[_-](?=[^\W\d_])")
_has_zero_decimals = re.compile(r"-?[0-9]+,(?:00|0{4,})").fullmatch  # 1,0 could be two labels, and 1,000 a thousand
_match_exponent = re.compile(r"[0-9](?:[.,]([0-9]+))?E\+([0-9]{2,3})").fullmatch
_MIN_ROUNDED_EXPONENT = 11  # spreadsheets display integers of 12 or more digits in scientific notation
# Most locales end an error with ! or ?. The rest are translations of #N/A, and LibreOffice's numbered errors.
_match_error = re.compile(
    r"#[¡¿]?[^\W\d][\w/. ]*[!?]|#(?:NV|N/[BD]|I/T|\u041d/Д|Δ/\u03a5|BRAK|YOK|HIÁNYZIK|NENÍ_K_DISPOZICI|GETTING_DATA)"
    r"|#{3,}|(?:Err|Fehler) ?: ?[57][0-9]{2}"
).fullmatch


def normalize_label(cell: str, *, numeric: bool = False) -> str:
    """Returns the canonical spelling of a label. `007` and `2E5` are unchanged unless `numeric` is set."""
    cell = unicodedata.normalize("NFC", " ".join(cell.split()))
    number = cell.translate(ASCII_DIGIT_TABLE)
    if _has_zero_decimals(number):
        number = number.replace(",", ".")
    if len(number) > 40 or not is_number(number):
        return cell
    value = Decimal(number)
    return str(int(value)) if (numeric or not number.isalnum()) and value == int(value) else number


def fold_label(label: str) -> str:
    """Returns the key that labels share if they differ only in case, width, word separators or a final period."""
    return _WORD_SEPARATOR.sub(" ", unicodedata.normalize("NFKC", label).casefold()).removesuffix(".") or label


def unescape_formula(label: str) -> str:
    """Removes the apostrophe that `write_csv` puts before a label that looks like a formula."""
    return label[1:] if label.startswith(("'=", "'+", "'-", "'@")) else label


def is_missing_value(cell: str) -> bool:
    return cell.lower() in _MISSING_VALUES


def is_placeholder(label: str) -> bool:
    """Returns whether programs or people write `label` for a missing value."""
    return label.lower() in _PLACEHOLDERS


def is_exported_blank(label: str) -> bool:
    """Returns whether R, pandas or a database writes `label` for an empty cell."""
    return label.lower() in ("na", "<na>", "nan", "null", "none", "\\n")


def parse_boolean(label: str) -> bool | None:
    """Returns True for a form of yes, False for a form of no, and None for any other label."""
    return _BOOLEANS.get(label.casefold().rstrip("\ufe0f"))


def is_rounded_number(label: str) -> bool:
    """Returns whether a spreadsheet has dropped digits of a long integer, as in `4.00638E+12`."""
    match = _match_exponent(label)
    return match is not None and int(match[2]) >= max(_MIN_ROUNDED_EXPONENT, len(match[1] or "") + 1)


def is_spreadsheet_error(label: str) -> bool:
    """Returns whether `label` is an error cell in any locale. `#N/A` is a missing value instead."""
    return bool(_match_error(label)) and (label == label.upper() or label[0] != "#")


def split_tags(cell: str, separators: str) -> list[str]:
    """Splits `cell` at each character of `separators`. A Python or JSON list loses its brackets and quotes."""
    is_list = cell[:1] + cell[-1:] in ("[]", "{}") or (cell.startswith(("('", '("')) and cell.endswith(")"))
    text = cell[1:-1] if is_list else cell
    parts = re.split(f"[{re.escape(separators)}]", text) if separators else [text]
    return [tag for part in parts if (tag := part.strip(" '\"" if is_list else " "))]
