"""From a column of any type to numbers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from jaxtyping import Float
from pandas.api.types import infer_dtype

from hooked_tabular.errors import InputError, some

NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal", "empty")
DATES = ("datetime64", "datetime", "date")
DURATIONS = ("timedelta64", "timedelta")
MOST_CODES = 10
"""A few numbers beside a word ("1", "2", "more") are categories. More are a quantity."""
FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True, eq=False)
class ColumnCoder:
    """Numbers stay, times become seconds, and categories their rank among the context's."""

    kind: Literal["number", "date", "duration", "category"]
    categories: pd.Index | None = None
    unknown: float = np.nan
    """The code of a missing category, or of one that the context does not have."""

    @classmethod
    def fit(cls, context: pd.Series, categorical: bool, unknown: float) -> ColumnCoder:
        inferred = infer_dtype(context if _is_numeric(context) else context.dropna())
        if not categorical:
            if inferred in NUMBERS:
                return cls("number")
            if inferred in DATES:
                return cls("date")
            if inferred in DURATIONS:
                return cls("duration")
            _refuse_stray_words(context)
        if inferred == "complex":
            raise InputError(f"The column {context.name!r} holds complex numbers.")
        # Only a declared order counts: otherwise equal data would encode differently by dtype.
        ordered = isinstance(context.dtype, pd.CategoricalDtype) and context.dtype.ordered
        try:
            _, categories = pd.factorize(context if ordered else context.astype(object), sort=True)
        except TypeError as error:
            raise InputError(f"The column {context.name!r} is not usable: {error}.") from None
        return cls(
            "category", pd.Index(list(categories), dtype=object, tupleize_cols=False), unknown
        )

    def __call__(self, column: pd.Series) -> Float[np.ndarray, " row"]:
        try:
            if self.categories is not None:
                codes = self.categories.get_indexer(pd.Index(column.astype(object), dtype=object))
                return np.where(codes < 0, self.unknown, codes)
            if self.kind == "date":
                column = pd.to_datetime(column, utc=True) - pd.Timestamp(0, unit="s", tz="UTC")
            if self.kind != "number":
                column = pd.to_timedelta(column).dt.total_seconds()
            column = column if _is_numeric(column) else pd.to_numeric(column)
            values = column.to_numpy(dtype=float, na_value=np.nan)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The column {column.name!r} holds a {self.kind} in each context row, "
                f"but not in every row: {error}."
            ) from None
        return np.where(abs(values) > FLOAT32_MAX, np.copysign(np.inf, values), values)


def _is_numeric(column: pd.Series) -> bool:
    """Such columns skip pandas's conversions, whose overhead adds up in a wide table."""
    return column.dtype.kind in "iuf"


def _refuse_stray_words(column: pd.Series) -> None:
    """One "?" would otherwise turn a quantity into categories, and its test values into gaps."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return
    distinct = column.dropna().astype(str).drop_duplicates()
    numbers = pd.to_numeric(distinct, errors="coerce").notna()
    if numbers.sum() > max(MOST_CODES, len(distinct) / 2):
        problem = (
            "holds numbers as text"
            if numbers.all()
            else f"mixes numbers with {some(distinct[~numbers])}"
        )
        raise InputError(
            f"The column {column.name!r} {problem}. Convert it with pandas.to_numeric, "
            "or name it as categorical."
        )
