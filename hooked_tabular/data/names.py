"""Columns, as the user names them."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from hooked_tabular.data.words import folded
from hooked_tabular.errors import InputError, nearest, some

Names = Iterable[Hashable] | str | int
"""One column's name, several, or a boolean mask with an entry for each column."""


def match_columns(
    frame: pd.DataFrame, columns: tuple[Hashable, ...], name: str, other: str
) -> pd.DataFrame:
    """The frame with its columns in the given order."""
    if tuple(frame.columns) == columns:
        return frame
    wanted = set(columns)
    missing = [column for column in columns if column not in frame.columns]
    extra = [column for column in frame.columns if column not in wanted]
    if missing or extra:
        raise InputError(
            f"{name} must have the columns of {other}. "
            f"Missing: {some(missing)}. Unexpected: {some(extra)}."
        )
    return frame.iloc[:, frame.columns.get_indexer(pd.Index(columns))]


def listed(names: Names | None) -> list[Any]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        return [] if names is None else [names]
    return names.tolist() if hasattr(names, "tolist") else list(names)


def unmasked(names: Names, argument: str, *choices: Sequence[Hashable]) -> list[Hashable]:
    """The names, or those that a mask picks from the choice of columns that is as long as it."""
    names = listed(names)
    if not names or not all(isinstance(name, bool | np.bool_) for name in names):
        return names
    for columns in choices:
        if len(columns) == len(names):
            return [column for column, chosen in zip(columns, names, strict=True) if chosen]
    raise InputError(
        f"{argument} is a mask of {len(names)} entries, for {len(choices[0])} columns."
    )


def exact_column(name: Hashable, columns: tuple[Hashable, ...]) -> Hashable:
    if name not in columns:
        raise InputError(f"There is no column {name!r}. Nearest: {nearest(name, columns)}.")
    return name


def matching_columns(name: Hashable, columns: tuple[Hashable, ...]) -> list[Any]:
    """The column with this name, or else those that differ from it only in case or spaces."""
    if name in columns:
        return [name]
    return [column for column in columns if folded(column) == folded(name)]


def find_column(name: Hashable, columns: tuple[Hashable, ...]) -> Hashable:
    matches = matching_columns(name, columns)
    if len(matches) > 1:
        raise InputError(f"{name!r} could be any of the columns {some(matches)}.")
    return matches[0] if matches else exact_column(name, columns)
