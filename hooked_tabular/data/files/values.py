"""From columns of text to numbers, dates or words."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from hooked_tabular.data import times, words
from hooked_tabular.data.files import numbers
from hooked_tabular.data.files.lines import TEXT, emptied
from hooked_tabular.data.options import ReadOptions, option
from hooked_tabular.errors import InputError

MANY = 100
"""More distinct cells than this are not worth looking at one by one."""
LONGEST_GAP = max(map(len, words.GAPS))


class TextColumn:
    """A column, and the decimal marks with which all of it would be numbers."""

    def __init__(
        self, name: str, cells: pa.Array, line_numbers: np.ndarray, options: ReadOptions
    ) -> None:
        self.name, self.line_numbers, self.options = name, line_numbers, options
        self.text = self.filled = cells
        self.gap_words: list[str] = []
        """Those that are in the column, and are gaps only if it holds numbers or dates."""
        self.marks: list[str] = []
        self.plain = None if options.missing else numbers.plain(cells)
        self.has_digits = True
        if self.plain is None:
            self._find_gaps()
        if not self.has_digits:
            return
        if self.plain is None:
            self.plain = numbers.plain(self.filled)
        if self.plain is None:
            self.filled = numbers.undressed(self.filled)
        whole = self.plain is not None and self.plain.dtype.kind == "i"
        self.marks = [
            mark
            for mark in options.decimal or numbers.OTHER_MARK
            if whole
            or (mark == "." and self.plain is not None)
            or numbers.all_fit(self.filled, mark)
        ]

    def _find_gaps(self) -> None:
        distinct = self.text.unique().drop_null()
        if len(distinct) > MANY:
            distinct = distinct.filter(pc.less_equal(pc.binary_length(distinct), LONGEST_GAP))
        else:
            self.has_digits = bool(re.search("[0-9]", "".join(distinct.to_pylist())))
        self.gap_words = [word for word in distinct.to_pylist() if word.lower() in words.GAPS]
        always = [word for word in words.ALWAYS_GAPS if word in self.gap_words]
        self.text = _without(self.text, [*always, *map(str, self.options.missing)])
        self.filled = _without(self.text, self.gap_words)

    def typed(self, assumed: set[str], categorical: bool) -> Any:
        """Numbers or dates, or None if the column is words."""
        if mark := self._decimal_mark(assumed, categorical):
            if self.plain is not None and (mark == "." or self.plain.dtype.kind == "i"):
                return self.plain
            return numbers.read(self.filled, mark)
        if categorical or not self.has_digits or self.filled.null_count == len(self.filled):
            return None
        cells = self._by_line().dropna()
        distinct = cells.drop_duplicates()
        if pattern := times.find_date_format(distinct, self.options.date_format, _on_line):
            dates = times.read_dates(distinct, pattern)
            places = pc.index_in(self.filled, pa.array(distinct, TEXT)).fill_null(-1).to_numpy()
            return dates.array.take(places, allow_fill=True)
        _refuse_near_numbers(distinct)
        return None

    def _by_line(self) -> pd.Series:
        return self.filled.to_pandas().set_axis(self.line_numbers).rename(self.name)

    def _decimal_mark(self, assumed: set[str], categorical: bool) -> str | None:
        if len(self.marks) < 2:
            return self.marks[0] if self.marks else None
        if self.plain is not None and (self.plain.dtype.kind == "i" or assumed == {"."}):
            return "."
        shown = [m for m in self.marks if pc.any(pc.match_substring(self.filled, m)).as_py()]
        if not shown or set(shown) == assumed:
            return shown[0] if shown else "."
        if categorical:
            return None
        cells = self._by_line().dropna()
        raise InputError(
            f"{_on_line(cells[cells.str.contains(shown[0], regex=False)])}, whose {shown[0]!r} may "
            f"mark decimals or thousands. Name the file's decimal mark: {option('decimal', '.')} "
            f"or {option('decimal', ',')}."
        )


def typed(
    columns: Sequence[TextColumn],
    categorical: Sequence[bool],
    separator: str | None,
    na_is_marked: bool,
) -> tuple[list[Any], set[str]]:
    """An array for each column, and the decimal marks that they use."""
    # 1,250 can be read with either mark, so the file's other columns decide.
    shown = {column.marks[0] for column in columns if len(column.marks) == 1}
    assumed = shown or ({"."} if separator != ";" else set())
    arrays = [c.typed(assumed, keep) for c, keep in zip(columns, categorical, strict=True)]
    # So too for NA: where it is the gap among numbers, it is among words that have no other.
    gaps = (
        set()
        if na_is_marked
        else {
            word
            for column, array in zip(columns, arrays, strict=True)
            for word in column.gap_words
            if array is not None and word.lower() in words.NOT_AVAILABLE
        }
    )
    for j, column in enumerate(columns):
        if arrays[j] is None:
            own = (
                []
                if categorical[j] or column.text.null_count
                else gaps.intersection(column.gap_words)
            )
            arrays[j] = _without(column.text, list(own)).to_pandas().array
    return arrays, shown


def _without(cells: pa.Array, gaps: list[str]) -> pa.Array:
    return emptied(cells, pc.is_in(cells, pa.array(gaps, TEXT))) if gaps else cells


def _refuse_near_numbers(distinct: pd.Series) -> None:
    """One stray word would otherwise turn a quantity into categories."""
    dressed = distinct.str.fullmatch(numbers.DRESSED_NUMBER)
    if dressed.all() or words.is_spoilt_quantity(distinct, dressed):
        fits = (distinct.str.fullmatch(n.pattern, case=False) for n in numbers.NUMBER.values())
        odd = distinct[~max(fits, key=pd.Series.sum)]
        odd = odd if len(odd) else distinct[distinct.str.contains("[.,]")]
        odd = odd if len(odd) else distinct
        raise InputError(
            f"{_on_line(odd)}, which is not a number like the others. Correct it, or pass "
            f"{option('missing', odd.iloc[0])}, {option('categorical', distinct.name)} or "
            f"{option('drop', distinct.name)}."
        )


def _on_line(cells: pd.Series) -> str:
    return f"Line {cells.index[0]} has {cells.iloc[0]!r} in the column {cells.name!r}"


def blank_missing(frame: pd.DataFrame, missing: Sequence[str | float]) -> pd.DataFrame:
    """For typed columns, where -999 and -999.0 are one value."""
    values: list[str | float] = list(map(str, missing))
    for value in missing:
        with suppress(ValueError):
            values.append(float(value))
    return frame.mask(frame.isin(values)) if values else frame
