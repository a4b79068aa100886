"""`Table`: the user's data, with its own columns, labels and units."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from hooked_tabular.data import files
from hooked_tabular.errors import InputError, nearest, some

DEFAULT_CONTEXT, DEFAULT_TEST = 1000, 500


class Table:
    """Labelled context rows and test rows, from NumPy, pandas, polars or torch.

    Text, boolean and category columns are categorical; `categorical` names others that are. Labels
    go with rows by position. The data is copied, never modified.
    """

    def __init__(
        self,
        X_context: Any,
        y_context: Any,
        X_test: Any,
        y_test: Any = None,
        *,
        categorical: Iterable[Hashable] = (),
    ) -> None:
        self.X_context = _frame(X_context, "X_context")
        self.X_test = _frame(X_test, "X_test")
        if not isinstance(X_test, pd.DataFrame):
            self.X_test.index += len(self.X_context)
        both_named = hasattr(X_context, "columns") and hasattr(X_test, "columns")
        if not both_named and self.X_test.shape[1] == len(self.columns):
            self.X_test.columns = self.X_context.columns
        self.X_test = match_columns(self.X_test, self.columns, "X_test", "X_context")
        _check_order(X_context, y_context, "context")
        _check_order(X_test, y_test, "test")
        self.y_context = _labels(y_context, self.X_context, "y_context")
        self.y_test = None if y_test is None else _labels(y_test, self.X_test, "y_test")
        self.categorical = tuple(_column(name, self.columns) for name in _listed(categorical))

    @classmethod
    def from_frame(
        cls,
        frame: Any,
        target: Hashable | None = None,
        n_context: int | None = None,
        n_test: int | None = None,
        seed: int = 0,
        *,
        categorical: Iterable[Hashable] = (),
    ) -> Table:
        """Draw context and test rows at random, without stratifying. The target defaults to the
        last column.

        `n_context` and `n_test` are upper limits, 1,000 and 500 by default. With too few rows both
        shrink in proportion, except that a limit given alone is met if it leaves any row over.
        """
        frame = _frame(frame, "The table")
        target = frame.columns[-1] if target is None else _column(target, tuple(frame.columns))
        y = _labels(frame[target], frame, f"The target {target!r}")
        x = frame.drop(columns=[target])
        n_context, n_test = _split_sizes(len(frame), n_context, n_test)
        order = np.random.RandomState(seed).permutation(len(frame))
        context, test = order[:n_context], order[n_context : n_context + n_test]
        features = [name for name in _listed(categorical) if name != target]
        return cls(
            x.iloc[context], y.iloc[context], x.iloc[test], y.iloc[test], categorical=features
        )

    @classmethod
    def from_file(
        cls,
        path: str | Path,
        target: Hashable | None = None,
        n_context: int | None = None,
        n_test: int | None = None,
        seed: int = 0,
        *,
        categorical: Iterable[Hashable] = (),
    ) -> Table:
        """`from_frame` on a CSV file with a header."""
        categorical = _listed(categorical)
        try:
            frame = files.read_csv(Path(path), categorical)
            return cls.from_frame(frame, target, n_context, n_test, seed, categorical=categorical)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    @property
    def columns(self) -> tuple[Hashable, ...]:
        return tuple(self.X_context.columns)

    @property
    def row_ids(self) -> np.ndarray:
        """The frames' index, context rows first. Rows of arrays are numbered in that order."""
        return self.X_context.index.append(self.X_test.index).to_numpy()

    def copy(self) -> Table:
        return deepcopy(self)

    def check_column(self, name: Hashable) -> None:
        _column(name, self.columns)

    def __repr__(self) -> str:
        return (
            f"Table({len(self.X_context)} context rows, {len(self.X_test)} test rows, "
            f"{len(self.columns)} columns, target {self.y_context.name!r})"
        )


def match_columns(
    frame: pd.DataFrame, columns: tuple[Hashable, ...], name: str, other: str
) -> pd.DataFrame:
    """The frame with its columns in the given order."""
    missing = [column for column in columns if column not in frame.columns]
    extra = [column for column in frame.columns if column not in columns]
    if missing or extra:
        raise InputError(
            f"{name} must have the columns of {other}. "
            f"Missing: {some(missing)}. Unexpected: {some(extra)}."
        )
    return frame[list(columns)]


def _listed(names: Iterable[Hashable]) -> list[Hashable]:
    return [names] if isinstance(names, str) else list(names)


def _column(name: Hashable, columns: tuple[Hashable, ...]) -> Hashable:
    if name not in columns:
        raise InputError(f"There is no column {name!r}. Nearest: {nearest(name, columns)}.")
    return name


def _plain(data: Any) -> Any:
    """Torch and polars data in a form that pandas reads."""
    if isinstance(data, Tensor):
        data = data.detach().cpu()
        return (data.double() if data.is_floating_point() else data).numpy()
    if type(data).__module__.startswith("polars"):
        return data.to_dict(as_series=False) if hasattr(data, "columns") else data.to_list()
    return data


def _frame(data: Any, name: str) -> pd.DataFrame:
    data = _plain(data)
    if not isinstance(data, pd.DataFrame | dict):
        data = data if isinstance(data, np.ndarray) else np.array(data, dtype=object)
        if data.ndim != 2 and len(np.atleast_1d(data)):
            raise InputError(f"{name} must be [row, column], not of shape {data.shape}.")
    frame = pd.DataFrame(data).copy().infer_objects()
    if frame.empty:
        raise InputError(f"{name} has no {'columns' if len(frame) else 'rows'}.")
    if frame.columns.has_duplicates:
        repeated = frame.columns[frame.columns.duplicated()]
        raise InputError(f"{name} repeats the column names {some(repeated)}.")
    return frame


def _check_order(x: Any, y: Any, role: str) -> None:
    """pandas would match these by index, and scikit-learn by position."""
    both_indexed = isinstance(x, pd.DataFrame) and isinstance(y, pd.Series | pd.DataFrame)
    if both_indexed and not x.index.equals(y.index) and set(x.index) == set(y.index):
        raise InputError(
            f"X_{role} and y_{role} have the same row ids in different orders. Pass "
            "y.loc[X.index] to match them by id, or y.to_numpy() to match them by position."
        )


def _labels(data: Any, rows: pd.DataFrame, name: str) -> pd.Series:
    data = _plain(data)
    values = np.array(data, dtype=object if isinstance(data, list | tuple) else None)
    if values.shape not in ((len(rows),), (len(rows), 1)):
        raise InputError(
            f"{name} must have one value for each of {len(rows)} rows, not {values.shape}."
        )
    labels = pd.Series(values.ravel(), rows.index, name=getattr(data, "name", None)).infer_objects()
    if labels.isna().any():
        raise InputError(f"{name} is missing in the rows {some(labels.index[labels.isna()])}.")
    return labels


def _split_sizes(n_rows: int, n_context: int | None, n_test: int | None) -> tuple[int, int]:
    for name, size in (("n_context", n_context), ("n_test", n_test)):
        if size is not None and (not isinstance(size, int | np.integer) or size < 1):
            raise InputError(f"{name} must be a whole number of rows, at least 1, not {size!r}.")
    if n_rows < 2:
        raise InputError("The table has one row, which leaves no test rows.")
    context, test = n_context or DEFAULT_CONTEXT, n_test or DEFAULT_TEST
    if context + test <= n_rows:
        return context, test
    if n_context and not n_test and context < n_rows:
        return context, n_rows - context
    if n_test and not n_context and test < n_rows:
        return n_rows - test, test
    context = min(max(round(n_rows * context / (context + test)), 1), n_rows - 1)
    return context, n_rows - context
