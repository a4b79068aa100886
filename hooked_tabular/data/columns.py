"""From a column of any type to numbers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float
from pandas.api.types import infer_dtype

from hooked_tabular.data import words
from hooked_tabular.data.categories import CategoryCoder
from hooked_tabular.data.options import option
from hooked_tabular.data.times import TimeCoder
from hooked_tabular.errors import InputError, some

NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal", "empty")
FLOAT32_MAX = float(np.finfo(np.float32).max)
USUAL_SIZES = 1e-15, 1e15


@dataclass(frozen=True)
class NumberCoder:
    """Numbers stay, unless their usual size is near float32's limits. Those beyond are infinite."""

    unit: float = 1.0

    @classmethod
    def fit(cls, context: pd.Series) -> NumberCoder:
        sizes = np.abs(_floats(context))
        sizes = np.sort(sizes[(sizes > 0) & np.isfinite(sizes)])
        usual = float(sizes[(len(sizes) - 1) // 2]) if len(sizes) else 1.0
        return cls(1.0 if USUAL_SIZES[0] < usual < USUAL_SIZES[1] else usual)

    def __call__(self, column: pd.Series) -> Float[np.ndarray, " row"]:
        with np.errstate(over="ignore"):
            values = _floats(column) / self.unit
        return np.where(abs(values) > FLOAT32_MAX, np.copysign(np.inf, values), values)


Coder = NumberCoder | TimeCoder | CategoryCoder


def fit_coder(context: pd.Series, categorical: bool, unknown: float) -> Coder | None:
    """None for a column whose new cells would mostly be unseen, as ids and free text are."""
    inferred = infer_dtype(context.dropna() if context.dtype == object else context)
    if inferred == "complex":
        raise InputError(f"The column {context.name!r} holds complex numbers.")
    with _naming(context):
        if not categorical:
            if inferred in NUMBERS:
                return NumberCoder.fit(context)
            is_ordered = getattr(context.dtype, "ordered", False)
            if not is_ordered and (coder := TimeCoder.fit(context)):
                return coder
            _refuse_stray_words(context)
        return CategoryCoder.fit(context, categorical, unknown)


def coded(coder: Coder, column: pd.Series) -> Float[np.ndarray, " row"]:
    with _naming(column):
        return coder(column)


@contextmanager
def _naming(column: pd.Series) -> Iterator[None]:
    """Cells such as lists can be neither compared nor sorted."""
    try:
        yield
    except (TypeError, OverflowError) as error:
        raise InputError(f"The column {column.name!r} is not usable: {error}.") from None


def _is_numeric(column: pd.Series) -> bool:
    """Such columns skip pandas's conversions, whose overhead adds up in a wide table."""
    return column.dtype.kind in "iuf"


def _floats(column: pd.Series) -> Float[np.ndarray, " row"]:
    try:
        numbers = column if _is_numeric(column) else pd.to_numeric(column.astype(object))
        return numbers.to_numpy(dtype=float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The column {column.name!r} holds a number in each context row, "
            f"but not in every row: {error}."
        ) from None


def _refuse_stray_words(column: pd.Series) -> None:
    """One "?" would otherwise turn a quantity into categories, and its test values into gaps."""
    if isinstance(column.dtype, pd.CategoricalDtype) or len(column.unique()) <= words.MOST_CODES:
        return
    distinct = column.dropna().astype(str).drop_duplicates()
    numbers = pd.to_numeric(distinct, errors="coerce").notna()
    if words.is_spoilt_quantity(distinct, numbers):
        problem = (
            "holds numbers as text"
            if numbers.all()
            else f"mixes numbers with {some(distinct[~numbers])}"
        )
        raise InputError(
            f"The column {column.name!r} {problem}. Convert it with pandas.to_numeric, or pass "
            f"{option('categorical', column.name)} or {option('drop', column.name)}."
        )
