"""A table's cells as text, with nothing rounded or cut."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from hooked_tabular.data.files.written import Written

PLAIN_SIZES = 1e-6, 1e16
"""Numbers between these are written without an exponent."""


def text(value: Any) -> str:
    """A number gets the fewest digits that give it back."""
    if value is None or (pd.api.types.is_scalar(value) and pd.isna(value)):
        return ""
    if isinstance(value, float | np.floating):
        plain = value == 0 or PLAIN_SIZES[0] <= abs(float(value)) < PLAIN_SIZES[1]
        return np.format_float_positional(value, trim="-") if plain else str(value)
    return str(value)


class Cells:
    """Some rows' cells and labels: as their file has them if that is known, else by `text`."""

    def __init__(self, x: pd.DataFrame, y: pd.Series | None, written: Written | None) -> None:
        self.x, self.y, self.written = x, y, written

    def of(self, column: Hashable, places: Sequence[int]) -> list[str]:
        return self._texts(self.x[column], places)

    def labels(self, places: Sequence[int]) -> Sequence[str | None]:
        return [None] * len(places) if self.y is None else self._texts(self.y, places)

    def records(self, places: Sequence[int], n_columns: int) -> list[dict[str, Any]]:
        """Each row's id, line, label and first cells."""
        ids = self.x.index[list(places)]
        lines = [None] * len(ids) if self.written is None else self.written.lines[ids].tolist()
        cells = zip(*(self.of(name, places) for name in self.x.columns[:n_columns]), strict=True)
        return [
            {"id": text(row_id), "line": line, "label": label, "cells": row}
            for row_id, line, label, row in zip(ids, lines, self.labels(places), cells, strict=True)
        ]

    def _texts(self, column: pd.Series, places: Sequence[int]) -> list[str]:
        part = column.iloc[list(places)]
        if self.written is not None:
            part = self.written.cells[column.name].loc[part.index]
        elif column.dtype.kind == "M" and (column.dropna() == column.dropna().dt.normalize()).all():
            part = part.dt.date
        return [text(value) for value in part.array]
