"""Reading a CSV file. What could be read in two ways is refused, with the line and the cause."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Hashable
from itertools import islice
from pathlib import Path

import pandas as pd
from charset_normalizer import from_bytes

from hooked_tabular.data.columns import MOST_CODES
from hooked_tabular.errors import InputError

SEPARATORS = ",;\t|"
MISSING_NUMBERS = ("", "?", "-", "na", "n/a", "#n/a", "nan", "null", "none")
"""Missing in a column of numbers or dates. Among words, only an empty cell is."""

NUMBER = r"(?i)[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf(inity)?)"
DECIMAL_COMMA = r"(?i)[+-]?[0-9]+(,[0-9]+)?(e[+-]?[0-9]+)?"
THOUSANDS_COMMA = r"[+-]?[1-9][0-9]{0,2}(,[0-9]{3})?|0"
THOUSANDS_POINT = THOUSANDS_COMMA.replace(",[", r"\.[")
DRESSED_NUMBER = r"['(+\-−$€£¥\s]*[0-9][0-9.,'’\s]*[%$€£¥)\-\s]*"
ISO_DATE = r"[0-9]{4}-[0-9][0-9]-[0-9][0-9]([T ][0-9][0-9]:[0-9][0-9].*)?"
OTHER_DATE = r"[0-9]{1,4}[./-]([0-9][0-9]?|[A-Za-z]{3})[./-][0-9]{2,4}([T ].*)?"


def read_csv(path: Path, categorical: Collection[Hashable] = ()) -> pd.DataFrame:
    """The file's rows, numbered from 0, with each column as numbers, dates or text."""
    separator, numbered = _rows(_text(path))
    lines, rows = zip(*numbered, strict=True)
    if re.fullmatch(r"(?i)(grand )?(totals?|sum|average|mean):?", rows[-1][0]) and all(
        row[0] != rows[-1][0] for row in rows[:-1]
    ):
        raise InputError(f"Line {lines[-1]} looks like a summary of the others. Remove it.")
    cells = pd.DataFrame(rows[1:], index=lines[1:], columns=_header(rows, lines), dtype="str")
    cells = cells.loc[:, (cells.columns != "") | (cells != "").any()]
    ids = pd.RangeIndex(len(cells))
    if cells.columns[0] == "" and cells.iloc[:, 0].is_unique:  # row names, as pandas and R write
        ids, cells = pd.Index(_parse(cells.iloc[:, 0], True, separator)), cells.iloc[:, 1:]
    if "" in cells.columns:
        raise InputError(
            f"Line {lines[0]} leaves a column without a name. If it is a title, remove it."
        )
    parsed = [_parse(column, name in categorical, separator) for name, column in cells.items()]
    return pd.concat(parsed, axis=1).set_axis(ids.rename(None))


def _text(path: Path) -> str:
    try:
        decoded = from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    except OSError as error:
        raise InputError(f"Cannot read the file: {error.strerror}.") from None
    if decoded is None or "\0" in str(decoded):
        raise InputError("This is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV.")
    return str(decoded)


def _rows(text: str) -> tuple[str, list[tuple[int, list[str]]]]:
    """The separator, and each row that is not empty, with its line number."""

    def split(separator: str, limit: int | None = None) -> list[tuple[int, list[str]]]:
        source = io.StringIO(text, newline="")
        # Strict only once the separator is known: under a wrong one, good quoting looks broken.
        reader = csv.reader(source, delimiter=separator, skipinitialspace=True, strict=not limit)
        try:
            rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
            return list(islice(((line, row) for line, row in rows if set(row) - {"", "-"}), limit))
        except csv.Error as error:
            raise InputError(
                f"Line {reader.line_num} is not CSV ({error}). Is a quote unmatched?"
            ) from None

    def agreement(separator: str) -> tuple[int, int]:
        widths = Counter(len(row) for _, row in split(separator, 200) if len(row) > 1)
        return max(((count, width) for width, count in widths.items()), default=(0, 0))

    rows = split(best := max(SEPARATORS, key=agreement))
    if len(rows) < 2 or max(len(row) for _, row in rows) < 2:
        raise InputError(
            "Expected a header and rows of at least two cells, "
            "separated by commas, semicolons, tabs or bars."
        )
    return best, rows


def _header(rows: tuple[list[str], ...], lines: tuple[int, ...]) -> list[str]:
    [(width, _)] = Counter(map(len, rows)).most_common(1)
    for line, row in zip(lines, rows, strict=True):
        if len(row) != width:
            raise InputError(
                f"Line {line} has {len(row)} cells, and most lines have {width}. "
                "Remove it if it is a title or a note."
            )
    header = rows[0]
    names = pd.Series([name for name in header if name], dtype="str")
    numeric = names.str.fullmatch(f"{DRESSED_NUMBER}").to_numpy()
    counted = list(names[numeric]) == [str(i) for i in range(max(numeric.sum(), 2))]
    recurring = sum(
        any(row[i] == name for row in rows[1:]) for i, name in enumerate(header) if name
    )
    if header in rows[1:] and not numeric.any():
        raise InputError(
            f"Line {lines[rows.index(header, 1)]} repeats line {lines[0]}, the header."
        )
    if not counted and max(numeric.sum(), recurring) * 2 >= len(names):
        raise InputError(
            f"Line {lines[0]} looks like data. Add a header line that names the columns."
        )
    return header


def _parse(cells: pd.Series, categorical: bool, separator: str) -> pd.Series:
    """One column. Its index holds line numbers."""
    filled = cells[~cells.str.lower().isin(MISSING_NUMBERS)]
    distinct = filled.drop_duplicates()
    words = cells.mask(cells == "")
    if distinct.empty:
        return words
    numbers = distinct.str.fullmatch(NUMBER)
    if numbers.all():
        # Where semicolons separate, the decimal mark is often the comma, and 3.959 is 3959.
        pointed = distinct[distinct.str.contains(".", regex=False)]
        if separator == ";" and len(pointed) and distinct.str.fullmatch(THOUSANDS_POINT).all():
            raise InputError(
                f"Line {pointed.index[0]} has {pointed.iloc[0]!r} in the column {cells.name!r}, "
                "whose point may mark decimals or thousands. Save it with commas between cells."
            )
        return pd.to_numeric(filled).reindex(cells.index)
    if categorical:
        return words
    if (
        distinct.str.fullmatch(DECIMAL_COMMA).all()
        and not distinct.str.fullmatch(THOUSANDS_COMMA).all()
    ):
        return pd.to_numeric(filled.str.replace(",", ".")).reindex(cells.index)
    if distinct.str.fullmatch(ISO_DATE).all():
        dates = pd.to_datetime(filled, format="ISO8601", utc=True, errors="coerce")
        if dates.notna().all():
            return dates.reindex(cells.index)
        raise _unclear(filled[dates.isna()], "a date")
    dates = distinct.str.fullmatch(f"{ISO_DATE}|{OTHER_DATE}")
    if dates.mean() > 0.5:
        raise _unclear(distinct[~distinct.str.fullmatch(ISO_DATE)], "a date like 2025-04-03")
    dressed = numbers | distinct.str.fullmatch(DRESSED_NUMBER)
    if dressed.all() or dressed.sum() > max(MOST_CODES, len(distinct) / 2):
        raise _unclear(distinct[~numbers], "a plain number like 1234.5")
    return words


def _unclear(cells: pd.Series, expected: str) -> InputError:
    return InputError(
        f"Line {cells.index[0]} has {cells.iloc[0]!r} in the column {cells.name!r}, where "
        f"{expected} was expected. Correct it, or name the column as categorical."
    )
