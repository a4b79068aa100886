"""Dates, months, times of day and durations as seconds, whatever type or text holds them."""

from __future__ import annotations

import datetime
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from jaxtyping import Float
from pandas.tseries.api import guess_datetime_format

from hooked_tabular.data.options import option
from hooked_tabular.data.words import is_gap
from hooked_tabular.errors import InputError

MONTHS = "january february march april may june july august september october november december"
WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday"
MONTH_NUMBERS, WEEKDAY_NUMBERS = (
    {name[:n]: i for i, name in enumerate(names.split(), start=1) for n in (3, 4, None)}
    for names in (MONTHS, WEEKDAYS)
)
FEWEST_NAMES = 3
NEARLY_ALL = 0.9
"""Ratios and codes can look like a clock or a month, so it takes this share of distinct cells."""
DOUBTFUL_YEARS = 2040
"""A year of two digits is read as 1969 to 2068, and from here on is as likely a century earlier."""
MONTH = f"(?:{'|'.join(sorted(MONTH_NUMBERS, key=len, reverse=True))})"
YEAR = "(?:1[89]|2[01])[0-9][0-9]"
TIME = "(?:[T ,]+[0-9]{1,2}:[0-9][0-9][^%]*)?"
TIME_PARTS = {
    "[0-9]+:[0-9]+": "%H:%M",
    "(?<=%M):[0-9]+": ":%S",
    r"(?<=%S)\.[0-9]+": ".%f",
    "[AaPp][Mm]": "%p",
    "[+-][0-9:]+$|Z$": "%z",
}
ISO_DATE = "[0-9]{4}-[0-9][0-9]-[0-9][0-9](?:[T ][0-9][0-9]:[0-9][0-9][0-9:.Z +-]*)?"
OTHER_DATE = (
    f"(?:[a-z]{{3,9}},? )?(?:[0-9]{{4}}[./ -](?:[0-9][0-9]?|{MONTH})[./ -][0-9][0-9]?|"
    f"(?:[0-9][0-9]?[./ -] ?(?:[0-9][0-9]?|{MONTH})[./ -] ?|{MONTH}\\.?[ -][0-9][0-9]?(?:, |[ -]))"
    f"(?:[0-9][0-9]){{1,2}}){TIME}"
)
MONTH_OF_YEAR = (
    f"{YEAR}[-/M](?:0?[1-9]|1[0-2])|(?:0?[1-9]|1[0-2])[-/]{YEAR}|"
    f"{MONTH}[ /-]?{YEAR}|{YEAR}[ /-]{MONTH}"
)
SHORT_MONTH_OF_YEAR = f"{MONTH}[ -][0-9][0-9]"
QUARTER = f"{YEAR}[ -]?Q[1-4]|Q[1-4][ -]?{YEAR}"
WEEK = f"{YEAR}-?W[0-5][0-9]"
CLOCK = r"([0-9]{1,3}):([0-5][0-9])(?::([0-5][0-9](?:\.[0-9]+)?))? ?([ap]m)?"
DURATION = r"-?[0-9]+ days?(?:,? \+?[0-9:.]+)?|P[0-9]+DT[0-9HMS.]+|PT[0-9][0-9HMS.]*[HMS]"

Kind = Literal["date", "duration", "time of day", "month", "weekday"]
TYPES: dict[Kind, tuple[type, ...]] = {
    "date": (datetime.date, np.datetime64, pd.Period),
    "duration": (datetime.timedelta, np.timedelta64),
    "time of day": (datetime.time,),
}
Locate = Callable[[pd.Series], str]
"""Says where the first of some cells is, to start a message."""


@dataclass(frozen=True)
class TimeCoder:
    kind: Kind
    date_format: str | None = None
    """That of the context's dates, if they are text."""

    @classmethod
    def fit(cls, column: pd.Series) -> TimeCoder | None:
        """None unless the column holds times."""
        if column.dtype.kind in "Mm":
            return cls("date" if column.dtype.kind == "M" else "duration")
        if not any(map(_may_be_time, column.unique())):
            return None
        distinct = _filled(column.drop_duplicates())
        for kind, types in TYPES.items():
            if 2 * sum(isinstance(cell, types) for cell in distinct) > len(distinct):
                return cls(kind)
        if distinct.empty or not all(isinstance(cell, str) for cell in distinct):
            return None
        declared = isinstance(column.dtype, pd.CategoricalDtype)
        if len(distinct) >= FEWEST_NAMES and not declared:
            if all(cell.lower() in MONTH_NUMBERS for cell in distinct):
                return cls("month")
            if all(cell.lower() in WEEKDAY_NUMBERS for cell in distinct):
                return cls("weekday")
        if _share(distinct, CLOCK) > NEARLY_ALL:
            return cls("time of day")
        if _share(distinct, DURATION) > NEARLY_ALL:
            return cls("duration")
        found = find_date_format(distinct, None, _in_row, in_file=False)
        return None if found is None else cls("date", found)

    def __call__(self, column: pd.Series) -> Float[np.ndarray, " row"]:
        if column.dtype.kind == {"date": "M", "duration": "m"}.get(self.kind):
            return _seconds(column)
        cells = _filled(column.reset_index(drop=True))
        text = np.array([isinstance(cell, str) for cell in cells], bool)
        typed = np.array([isinstance(cell, TYPES.get(self.kind, ())) for cell in cells], bool)
        values = np.full(len(column), np.nan)
        for part, read in ((cells[text], self._from_text), (cells[typed], self._from_objects)):
            if len(part):
                values[part.index] = read(part)
        if len(odd := cells.index[np.isnan(values[cells.index])]):
            raise InputError(
                f"{_in_row(column.iloc[odd])}, which is not a {self.kind} like the others. "
                f"Correct it, or pass {option('categorical', column.name)} or "
                f"{option('drop', column.name)}."
            )
        return values

    def _from_text(self, cells: pd.Series) -> Any:
        if self.kind == "date":
            return _seconds(read_dates(cells, self.date_format or "ISO8601"))
        if self.kind == "duration":
            return _seconds(pd.to_timedelta(cells, errors="coerce"))
        if self.kind == "time of day":
            return [_clock_seconds(cell) for cell in cells]
        numbers = MONTH_NUMBERS if self.kind == "month" else WEEKDAY_NUMBERS
        return [numbers.get(cell.lower(), np.nan) for cell in cells]

    def _from_objects(self, cells: pd.Series) -> Any:
        if self.kind == "time of day":
            return [_clock_seconds(cell.replace(tzinfo=None).isoformat()) for cell in cells]
        if self.kind == "duration":
            return _seconds(pd.to_timedelta(cells))
        starts = [cell.start_time if isinstance(cell, pd.Period) else cell for cell in cells]
        return _seconds(pd.to_datetime(pd.Series(starts, dtype=object), utc=True, errors="coerce"))


def find_date_format(
    distinct: pd.Series, given: str | None, locate: Locate, in_file: bool = True
) -> str | None:
    """The one format that reads all these cells, or None if most of them are not dates."""
    formats = _formats(distinct, given)
    if formats is None:
        return None
    readings = {pattern: read_dates(distinct, pattern) for pattern in formats}
    complete = {pattern: dates for pattern, dates in readings.items() if dates.notna().all()}
    convert = "Convert the column with pandas.to_datetime"
    pattern, first = next(iter(complete.items()), ("", None))
    if first is not None and all(dates.equals(first) for dates in complete.values()):
        late = (first.dt.year >= DOUBTFUL_YEARS).to_numpy()
        if "%y" in pattern and pattern != given and late.any():
            raise InputError(
                f"{locate(distinct[late])}, whose century is in doubt. Write years in full."
            )
        return pattern
    if complete:
        passed = " or ".join(option("date_format", pattern) for pattern in complete)
        advice = f"Pass {passed}" if in_file else f"{convert}, as {' or '.join(complete)}"
        raise InputError(f"{locate(distinct)}, a date that can be read in two ways. {advice}.")
    failed = min(
        (distinct[d.isna().to_numpy()] for d in readings.values()), key=len, default=distinct
    )
    if not in_file and len(failed) > len(distinct) / 2:  # version numbers, say
        return None
    advice = f"Pass their format as in {option('date_format', '%d/%m/%y')}" if in_file else convert
    raise InputError(
        f"{locate(failed)}, which is not a date like the others. {advice}, correct that cell, or "
        f"pass {option('categorical', distinct.name)} or {option('drop', distinct.name)}."
    )


def read_dates(cells: pd.Series, pattern: str) -> pd.Series:
    """Times in UTC, missing where a cell does not fit. A month or a quarter counts as its start."""
    if pattern == "quarters":
        cells = cells.str.upper().str.replace(r"^(Q.)[ -]?(.{4})$", r"\2\1", regex=True)
        for quarter in range(4):
            cells = cells.str.replace(f"[ -]?Q{quarter + 1}$", f"-{3 * quarter + 1:02}", regex=True)
        pattern = "%Y-%m"
    elif pattern == "weeks":
        cells, pattern = cells.str.upper().str.replace("-", "") + "1", "%GW%V%u"
    elif "%b" in pattern:  # which then stands for a name of any length
        cells = cells.str.replace(f"(?i)\\b({MONTH})\\b", lambda name: name[0][:3], regex=True)
    try:
        return pd.to_datetime(cells, format=pattern, utc=True, errors="coerce")
    except (ValueError, re.error) as error:
        raise InputError(f"date_format={pattern!r} is not usable: {error}.") from None


def _formats(distinct: pd.Series, given: str | None) -> list[str] | None:
    if _share(distinct, ISO_DATE) == 1:
        return ["ISO8601"]
    if given and read_dates(distinct, given).notna().any():
        return [given]
    for form, pattern in ((ISO_DATE, "ISO8601"), (QUARTER, "quarters"), (WEEK, "weeks")):
        if _share(distinct, form) > 0.5:
            return [pattern]
    if _share(distinct, MONTH_OF_YEAR) > NEARLY_ALL:
        shape = re.sub(f"(?i){MONTH}", "%b", re.sub(YEAR, "%Y", _first(distinct, MONTH_OF_YEAR)))
        return [re.sub("[0-9]+", "%m", shape)]
    if _share(distinct, SHORT_MONTH_OF_YEAR) == 1:  # "Mar-12" is a month of 2012, or a day
        between = _first(distinct, SHORT_MONTH_OF_YEAR)[-3]
        return [f"%b{between}%y", f"%b{between}%d"]
    if _share(distinct, OTHER_DATE) <= 0.5:
        return None
    dates = distinct[distinct.str.fullmatch(OTHER_DATE, case=False).to_numpy(bool)]
    return list(dict.fromkeys(guess for date in dates[:10] for guess in _guesses(date)))


def _guesses(cell: str) -> list[str]:
    """The formats with the day first and with the month first. After a year, it is the month."""
    date, time = re.fullmatch(f"(?s)(.*?)({TIME})", cell).group(1, 2)  # type: ignore[union-attr]
    date = re.sub(f"(?i)\\b{MONTH}\\b", lambda name: name[0][:3].title(), date)
    # pandas guesses neither a year of two digits nor every time of day.
    short = not re.search("[0-9]{4}", date)
    for part, code in TIME_PARTS.items():
        time = re.sub(part, code, time, count=1)
    time = time.replace("%H", "%I") if "%p" in time else time
    with warnings.catch_warnings(action="ignore"):  # that it had to swap the two
        orders = [False] if date[:4].isdigit() else [True, False]
        shown = f"{date[:-2]}2004" if short else date
        guesses = [guess_datetime_format(shown, dayfirst=first) for first in orders]
    found = [guess.replace("%B", "%b") + time for guess in guesses if guess]
    if not short:
        return found
    year_first = [re.sub("%d(.)%m(.)%Y", r"%Y\1%m\2%d", guess) for guess in found]
    return [guess.replace("%Y", "%y") for guess in found + year_first]


def _may_be_time(cell: object) -> bool:
    """A quick look, which rules out most columns of words."""
    if not isinstance(cell, str):
        return any(isinstance(cell, types) for types in TYPES.values())
    name = cell.strip().lower()
    return name in MONTH_NUMBERS or name in WEEKDAY_NUMBERS or bool(re.search("[0-9]", name))


def _share(distinct: pd.Series, form: str) -> float:
    return float(distinct.str.fullmatch(f"(?:{form})", case=False).mean())


def _first(distinct: pd.Series, form: str) -> str:
    return next(cell for cell in distinct if re.fullmatch(form, cell, re.IGNORECASE))


def _filled(column: pd.Series) -> pd.Series:
    """The cells that are not gaps, as objects, and text without its outer spaces."""
    cells = column.dropna().astype(object)
    values = [cell.strip() if isinstance(cell, str) else cell for cell in cells]
    kept = np.array([not (isinstance(cell, str) and is_gap(cell)) for cell in values], bool)
    return pd.Series(values, cells.index, object, column.name)[kept]


def _seconds(times: pd.Series) -> Float[np.ndarray, " row"]:
    if times.dtype.kind == "M":
        times = pd.to_datetime(times, utc=True) - pd.Timestamp(0, unit="s", tz="UTC")
    return pd.to_timedelta(times).dt.total_seconds().to_numpy(dtype=float, na_value=np.nan)


def _clock_seconds(text: str) -> float:
    if not (found := re.fullmatch(CLOCK, text, re.IGNORECASE)):
        return np.nan
    hours, half = int(found[1]), (found[4] or "").lower()
    if half:
        hours = hours % 12 + (12 if half == "pm" else 0)
    return 3600 * hours + 60 * int(found[2]) + float(found[3] or 0)


def _in_row(cells: pd.Series) -> str:
    row, cell = cells.index.tolist()[0], cells.tolist()[0]
    return f"The row {row!r} has {cell!r} in the column {cells.name!r}"
