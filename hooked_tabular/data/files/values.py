"""From columns of text to numbers, dates or words. A column's index holds line numbers."""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from hooked_tabular.data.columns import MOST_CODES
from hooked_tabular.data.files.options import ReadOptions, option
from hooked_tabular.errors import InputError

MISSING_WORDS = ("", "?")
MISSING_NUMBERS = pa.array(["-", ".", "na", "n/a", "#n/a", "nan", "null", "none", "nat", "<na>"])
"""Missing only in a column of numbers or dates: among words, these may be categories."""

OTHER_MARK = {".": ",", ",": "."}
SPACES = "'’ \u00a0\u202f"
"""These mark thousands whatever the decimal mark is."""
UNIT = "[%$€£¥]"
DRESSED_NUMBER = rf"['(+\-−$€£¥\s]*[.,]?[0-9][0-9.,{SPACES}]*([eE][+-]?[0-9]+)?[%$€£¥)\-\s]*"
ISO_DATE = r"[0-9]{4}-[0-9][0-9]-[0-9][0-9]([T ][0-9][0-9]:[0-9][0-9].*)?"
OTHER_DATE = (
    r"([0-9]{1,4}[./ -]([0-9][0-9]?|[A-Za-z]{3,9})[./ -]|[A-Za-z]{3,9} [0-9][0-9]?, )"
    r"[0-9]{1,4}([T ].*)?"
)


def _number(decimal: str) -> str:
    point, thousands = re.escape(decimal), f"[{OTHER_MARK[decimal]}{SPACES}]"
    whole = f"([0-9]+|[1-9][0-9]{{0,2}}({thousands}[0-9]{{3}})+)"
    return f"[+-]?(({whole}({point}[0-9]*)?|{point}[0-9]+)(e[+-]?[0-9]+)?|inf(inity)?)"


def parse(
    columns: Sequence[pd.Series],
    categorical: Sequence[bool],
    options: ReadOptions,
    separator: str | None,
) -> tuple[list[pd.Series], set[str]]:
    """The typed columns, and the decimal marks that they use."""
    missing = pa.array([*MISSING_WORDS, *map(str, options.missing)])
    words = [_masked(column, missing) for column in columns]
    cells = [_without_unit(_filled(column)) for column in words]
    possible = [[m for m in options.decimal or OTHER_MARK if _fits(c, m)] for c in cells]
    # 1,250 can be read with either mark, so the file's other columns decide.
    shown = {marks[0] for marks in possible if len(marks) == 1}
    assumed = shown or ({"."} if separator != ";" else set())
    parsed = []
    for text, filled, marks, keep in zip(words, cells, possible, categorical, strict=True):
        if len(marks) == 2:
            marks = _decide(filled, assumed, keep)
        typed = _numbers(filled, marks[0]) if marks else None
        if typed is None and len(filled) and not keep:
            typed = _dates(filled, options.date_format)
            if typed is None:
                _refuse_near_numbers(filled)
        parsed.append(text if typed is None else typed.reindex(text.index))
    return parsed, shown


def _masked(column: pd.Series, missing: pa.Array) -> pd.Series:
    gaps = pc.is_in(pa.array(column), missing).to_numpy(zero_copy_only=False)
    return column.mask(gaps) if gaps.any() else column


def _filled(column: pd.Series) -> pd.Series:
    """The cells that would not be missing if the column held numbers."""
    cells = pa.array(column)
    gaps = pc.or_(pc.is_in(pc.ascii_lower(cells), MISSING_NUMBERS), cells.is_null())
    return column[~gaps.to_numpy(zero_copy_only=False)] if pc.any(gaps).as_py() else column


def _cast(cells: pd.Series, *kinds: str) -> pd.Series | None:
    """Plain numbers, which most columns hold, need no pattern."""
    for kind in kinds:
        with suppress(pa.ArrowInvalid):
            text = pa.array(cells)
            text[:9].cast(kind)  # failing is slow, so fail early
            return pd.Series(text.cast(kind).to_numpy(), cells.index, name=cells.name)
    return None


def _fits(cells: pd.Series, decimal: str) -> bool:
    """Whether every cell is a number with this decimal mark. Most misfits show at once."""
    pattern = _number(decimal)
    if cells.empty or not all(re.fullmatch(pattern, c, re.IGNORECASE) for c in cells.array[:9]):
        return False
    if _cast(cells, "float64" if decimal == "." else "int64") is not None:
        return True
    return cells.str.fullmatch(pattern, case=False).all()


def _without_unit(cells: pd.Series) -> pd.Series:
    """A per cent or currency sign that every cell has is dropped."""
    if len(cells) and (unit := re.search(UNIT, cells.iloc[0])):
        bare = cells.str.replace(unit[0], "", n=1).str.strip()
        if (
            cells.str.contains(unit[0], regex=False).all()
            and bare.str.fullmatch(DRESSED_NUMBER).all()
        ):
            cells = bare
    return cells.str.replace("−", "-")


def _decide(cells: pd.Series, assumed: set[str], categorical: bool) -> list[str]:
    if _cast(cells, "int64") is not None or (marked := cells[cells.str.contains("[.,]")]).empty:
        return ["."]
    mark = "." if "." in marked.iloc[0] else ","
    if assumed == {mark} and not marked.str.contains(OTHER_MARK[mark], regex=False).any():
        return [mark]
    if categorical:
        return []
    raise InputError(
        f"{_first(marked)}, whose {mark!r} may mark decimals or thousands. Name the file's decimal "
        f"mark: {option('decimal', '.')} or {option('decimal', ',')}."
    )


def _numbers(cells: pd.Series, decimal: str) -> pd.Series | None:
    numbers = _cast(cells, "int64", *["float64"] * (decimal == "."))
    if numbers is None:
        bare = cells.str.replace(f"^\\+|[{OTHER_MARK[decimal]}{SPACES}]", "", regex=True)
        numbers = _cast(bare.str.replace(",", "."), "int64", "float64")
    return numbers


def _dates(cells: pd.Series, date_format: str | None) -> pd.Series | None:
    def read(pattern: str | None) -> pd.Series:
        try:
            return pd.to_datetime(cells, format=pattern, utc=True, errors="coerce")
        except ValueError as error:
            raise InputError(f"date_format={pattern!r} is not usable: {error}.") from None

    distinct, formats = cells.drop_duplicates(), {}
    if distinct.str.fullmatch(ISO_DATE).all():
        formats = {"ISO8601": read("ISO8601")}
    elif date_format and (dates := read(date_format)).notna().any():
        formats = {date_format: dates}
    elif (like_dates := distinct.str.fullmatch(f"{ISO_DATE}|{OTHER_DATE}")).mean() <= 0.5:
        return None
    elif date_format is None:
        formats = {pattern: read(pattern) for pattern in _guesses(distinct[like_dates].iloc[0])}
    complete = {pattern: dates for pattern, dates in formats.items() if dates.notna().all()}
    readings = list(complete.values())
    if readings and readings[0].equals(readings[-1]):
        return readings[0]
    if readings:
        choices = " or ".join(option("date_format", pattern) for pattern in complete)
        raise InputError(f"{_first(cells)}, whose day may come first or second. Pass {choices}.")
    failed = min((cells[dates.isna()] for dates in formats.values()), key=len, default=cells)
    raise InputError(
        f"{_first(failed)}, which is not a date like the others. Correct it, pass their format as "
        f"in {option('date_format', '%d/%m/%y')}, or pass {option('categorical', cells.name)}."
    )


def _guesses(date: str) -> list[str]:
    """The formats with the day first and with the month first. After a year, it is the month."""
    with warnings.catch_warnings(action="ignore"):  # that it had to swap the two
        orders = [False] if date[:4].isdigit() else [True, False]
        guesses = (guess_datetime_format(date, dayfirst=first) for first in orders)
        return [guess for guess in dict.fromkeys(guesses) if guess]


def _refuse_near_numbers(cells: pd.Series) -> None:
    """One stray word would otherwise turn a quantity into categories."""
    distinct = cells.drop_duplicates()
    dressed = distinct.str.fullmatch(DRESSED_NUMBER)
    if dressed.all() or dressed.sum() > max(MOST_CODES, len(distinct) / 2):
        fits = (distinct.str.fullmatch(_number(mark), case=False) for mark in OTHER_MARK)
        odd = distinct[~max(fits, key=pd.Series.sum)]
        odd = odd if len(odd) else distinct[distinct.str.contains("[.,]")]
        raise InputError(
            f"{_first(odd)}, which is not a number like the others. Correct it, or pass "
            f"{option('missing', odd.iloc[0])} or {option('categorical', cells.name)}."
        )


def _first(cells: pd.Series) -> str:
    return f"Line {cells.index[0]} has {cells.iloc[0]!r} in the column {cells.name!r}"


def blank_missing(frame: pd.DataFrame, missing: Sequence[str | float]) -> pd.DataFrame:
    """For typed columns, where -999 and -999.0 are one value."""
    values: list[str | float] = list(map(str, missing))
    for value in missing:
        with suppress(ValueError):
            values.append(float(value))
    return frame.mask(frame.isin(values)) if values else frame
