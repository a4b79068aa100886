"""What text in a cell can stand for: a gap, a code, or one category in several spellings."""

import unicodedata
from collections.abc import Hashable

import numpy as np
import pandas as pd

ALWAYS_GAPS = ("", "?")
NOT_AVAILABLE = ("na", "n/a", "#n/a", "nan", "null", "<na>")
"""What programs write for a gap, in lower case."""
GAPS = frozenset((*ALWAYS_GAPS, *NOT_AVAILABLE, "-", ".", "none", "nat"))
"""Gaps among numbers or times. Among words, these may be categories."""

MOST_CODES = 10
"""A few numbers beside a word ("1", "2", "more") are categories. More are a quantity."""
CODE = r"[A-Za-z].*[0-9].*"
FEWEST_CODES = 3


def is_gap(text: str) -> bool:
    return text.strip().lower() in GAPS


def is_spoilt_quantity(distinct: pd.Series, numbers: pd.Series) -> bool:
    """Whether these cells are a quantity with a few stray words, given which of them are numbers.

    Numbers beside "PC 17599" and its like are codes.
    """
    many = numbers.sum() > max(MOST_CODES, len(distinct) / 2)
    return many and distinct[~numbers].str.fullmatch(CODE).sum() < FEWEST_CODES


def spelling(value: Hashable) -> str:
    """One text for 1, 1.0 and "1", and for what differs only in spaces or in its Unicode form."""
    if isinstance(value, float | np.floating) and value.is_integer():
        value = int(value)
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return " ".join(unicodedata.normalize("NFKC", text).split())


def folded(value: Hashable) -> str:
    """The spelling, without letter case."""
    return spelling(value).casefold()
