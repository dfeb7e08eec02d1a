"""Classification of a text cell: number, censoring limit (<1), date, missing value or text."""

import re
from collections.abc import Iterable, Sequence

MISSING_MARKERS = frozenset(
    {"", ".", "NA", "N/A", "n/a", "na", "#N/A", "<NA>", "NaT", "null", "NULL", "None"}
)
NAN_MARKERS = frozenset({"nan", "NaN", "NAN", "-nan"})

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
CLOCK_TIME = r"\d+:\d\d(?::\d\d(?:[.,]\d+)?|(?= ?[ap]m))"
NUMERIC_DAY = r"(\d{1,2})[-/.](\d{1,2})[-/.](\d{4}|\d\d)"
_DAY = (
    rf"\d{{4}}[-/.]\d{{1,2}}[-/.]\d{{1,2}}|{NUMERIC_DAY}|(?:[a-z]{{3,9}},? )?"
    rf"(?:\d{{1,2}}[- /]{_MONTH}[- /]|{_MONTH} +\d{{1,2}},? )(?:\d{{4}}|\d\d)"
)
_TIME = r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]m)?(?: ?(?:z|utc|gmt|[-+]\d\d:?(?:\d\d)?))?"
DATE = re.compile(rf"(?:{_DAY})(?:(?:T|,? +){_TIME})?|{CLOCK_TIME}(?: ?[ap]m)?", re.IGNORECASE)


def _compile_number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    integer_part = rf"\d+|[1-9]\d{{0,2}}(?:[{thousands}'’\u00a0\u202f]\d{{3}})+"
    digits = rf"(?:{integer_part})(?:[{decimal}]\d*)?|[{decimal}]\d+"
    return re.compile(rf"[-+−]?(?:(?:{digits})(?:[ed][-+−]?\d+)?|inf(?:inity)?)", re.IGNORECASE)


_NUMBER = {".": _compile_number_pattern(".", ","), ",": _compile_number_pattern(",", ".")}
_NUMERIC_ROW = re.compile(r"(?:-?\d++(?:[.,]\d++)?+(?:[eE][-+]?\d++)?+(?:\0(?=.)|$))++")
_UNSIGNED = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
COMPLEX = re.compile(rf"\(?(?:[-+]?(?:{_UNSIGNED}|nan) ?(?=[-+]))?[-+]? ?{_UNSIGNED}[ij]\)?")
LIMIT_PREFIX = re.compile(r"(?:[<>]=?|[≤≥]) *")
_COMMON_TRANSLATIONS = dict.fromkeys("'’\u00a0\u202f") | {"−": "-", "d": "e", "D": "e"}
_FLOAT_TRANSLATIONS = {
    ".": str.maketrans(_COMMON_TRANSLATIONS | {",": None}),
    ",": str.maketrans(_COMMON_TRANSLATIONS | {".": None, ",": "."}),
}


def parse_number(cell: str, decimal: str) -> float | None:
    """Parse `cell` with the decimal mark `decimal`. Return None if it is not a number."""
    if _NUMBER[decimal].fullmatch(cell):
        return float(cell.translate(_FLOAT_TRANSLATIONS[decimal]))
    return None


def is_missing_cell(cell: str) -> bool:
    return cell in MISSING_MARKERS or cell in NAN_MARKERS


def split_limit(cell: str) -> tuple[int, str]:
    """Return the censoring direction (-1 for "<1", 1 for ">1", else 0) and the remaining text."""
    prefix = LIMIT_PREFIX.match(cell)
    return (-1 if cell[0] in "<≤" else 1, cell[prefix.end() :]) if prefix else (0, cell)


def is_number(cell: str) -> bool:
    cell = split_limit(cell)[1]
    return bool(_NUMBER["."].fullmatch(cell) or _NUMBER[","].fullmatch(cell))


def is_value(cell: str) -> bool:
    return is_number(cell) or bool(DATE.fullmatch(cell) or COMPLEX.fullmatch(cell))


def classify_cells(cells: Sequence[str]) -> str:
    """Return a character for each of `cells`: "v" for a value, "w" for text, " " if missing."""
    if _NUMERIC_ROW.fullmatch("\0".join(cells)):  # Fast path: a large file has millions of rows.
        return "v" * len(cells)
    return "".join(
        [" " if is_missing_cell(cell) else "v" if is_value(cell) else "w" for cell in cells]
    )


def infer_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark that `cells` imply, or None: 0,5 implies ",", 1,234 is ambiguous."""
    numbers = (split_limit(cell)[1] for cell in cells)
    comma_score = sum(
        bool(_NUMBER[","].fullmatch(number)) - bool(_NUMBER["."].fullmatch(number))
        for number in numbers
    )
    return None if comma_score == 0 else "," if comma_score > 0 else "."


def has_thousands_separator(cells: Sequence[str]) -> bool:
    """Return whether `cells` mix forms like 950 and 1.900. Fixed decimals would give 950.000."""
    has_integer = any(re.fullmatch(r"-?[1-9]\d{1,2}", cell) for cell in cells)
    has_trailing_zero = any(re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d\d0", cell) for cell in cells)
    return has_integer and has_trailing_zero and infer_decimal_mark(cells) is None
