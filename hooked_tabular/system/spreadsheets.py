"""CSV that a spreadsheet opens without running any of it."""

import re

import pandas as pd

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
SIGNED_NUMBER = re.compile(r"[-+][0-9.,]+([eE][-+]?[0-9]+)?")


def to_csv(frame: pd.DataFrame) -> str:
    """Cells and names that would be run as formulas get an apostrophe in front."""
    return frame.map(_as_text).rename(columns=_as_text).to_csv(index=False)


def _as_text(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.startswith(FORMULA_STARTS)
    return f"'{cell}" if is_formula and not SIGNED_NUMBER.fullmatch(str(cell)) else cell
