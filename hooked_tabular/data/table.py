"""`Table`: the user's data, with its own columns, labels and units."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from copy import deepcopy
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hooked_tabular.data import files, openml
from hooked_tabular.data.frames import (
    as_frame,
    as_labels,
    check_order,
    check_spelling,
    exact_column,
    find_column,
    listed,
    match_columns,
)
from hooked_tabular.errors import InputError, check_choice, naming

DEFAULT_CONTEXT, DEFAULT_TEST = 1000, 500


class Table:
    """Labelled context rows and test rows, from NumPy, pandas, polars or torch.

    Text, boolean and category columns are categorical; `categorical` names others that are. Labels
    go with rows by position. The data is copied, never modified.
    """

    source: str = ""
    """For a table from a file, what was detected in it; from OpenML, the task."""

    def __init__(
        self,
        X_context: Any,
        y_context: Any,
        X_test: Any,
        y_test: Any = None,
        *,
        categorical: Iterable[Hashable] = (),
    ) -> None:
        self.X_context = as_frame(X_context, "X_context")
        self.X_test = as_frame(X_test, "X_test")
        if not isinstance(X_test, pd.DataFrame):
            self.X_test.index += len(self.X_context)
        both_named = hasattr(X_context, "columns") and hasattr(X_test, "columns")
        if not both_named and self.X_test.shape[1] == len(self.columns):
            self.X_test.columns = self.X_context.columns
        self.X_test = match_columns(self.X_test, self.columns, "X_test", "X_context")
        check_order(X_context, y_context, "context")
        check_order(X_test, y_test, "test")
        self.y_context = as_labels(y_context, self.X_context, "y_context")
        self.y_test = None if y_test is None else as_labels(y_test, self.X_test, "y_test")
        self.categorical = tuple(exact_column(name, self.columns) for name in listed(categorical))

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
        last column, and may be typed in another letter case.

        `n_context` and `n_test` are upper limits, 1,000 and 500 by default. With too few rows both
        shrink in proportion, except that a limit given alone is met if it leaves any row over.
        """
        source = getattr(frame, "attrs", {}).get(files.READ_AS, "")
        frame = as_frame(frame, "The table")
        columns = tuple(frame.columns)
        target = columns[-1] if target is None else find_column(target, columns)
        categorical = [find_column(name, columns) for name in listed(categorical)]
        y = as_labels(frame[target], frame, f"The target {target!r}")
        x = frame.drop(columns=[target])
        n_context, n_test = _split_sizes(len(frame), n_context, n_test)
        order = np.random.RandomState(seed).permutation(len(frame))
        context, test = order[:n_context], order[n_context : n_context + n_test]
        if target not in categorical:
            check_spelling(y, target)
        features = [name for name in categorical if name != target]
        return cls._of_rows(x, y, context, test, source, features)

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
        **options: Any,
    ) -> Table:
        """`from_frame` on a CSV, TSV, Parquet or xlsx file.

        What could be read in two ways is refused, and the message names the one of the `options`
        that settles it. They are the fields of `ReadOptions`.
        """
        categorical = listed(categorical)
        for name in options:
            check_choice("An option", name, (field.name for field in fields(files.ReadOptions)))
        with naming(path):
            frame = files.read(Path(path).expanduser(), categorical, files.ReadOptions(**options))
            return cls.from_frame(frame, target, n_context, n_test, seed, categorical=categorical)

    @classmethod
    def from_openml(
        cls,
        task_id: int,
        n_context: int | None = None,
        n_test: int | None = None,
        seed: int = 0,
        *,
        fold: int = 0,
        repeat: int = 0,
    ) -> Table:
        """An OpenML task with its own split: context rows from its training part, test rows from
        its test part.

        A part with more than `n_context` (1,000) or `n_test` (500) rows is sampled, without
        stratifying. Row ids are the dataset's row numbers.
        """
        limits = _limits(n_context, n_test)
        task = openml.fetch(task_id, fold, repeat)
        context, test = (
            rows if len(rows) <= most else np.random.RandomState(seed).choice(rows, most, False)
            for rows, most in zip((task.train, task.test), limits, strict=True)
        )
        source = f"{task.name}, OpenML task {task_id}, fold {fold}, repeat {repeat}"
        with naming(source):
            return cls._of_rows(task.x, task.y, context, test, source)

    @classmethod
    def _of_rows(
        cls,
        x: pd.DataFrame,
        y: pd.Series,
        context: np.ndarray,
        test: np.ndarray,
        source: str,
        categorical: Iterable[Hashable] = (),
    ) -> Table:
        parts = x.iloc[context], y.iloc[context], x.iloc[test], y.iloc[test]
        table = cls(*parts, categorical=categorical)
        table.source = source
        return table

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
        exact_column(name, self.columns)

    def __repr__(self) -> str:
        y = self.y_context
        target = "target" if y.name is None else f"target {y.name!r}"
        head = pd.concat([self.X_context[:3], y[:3].rename(y.name or "target")], axis=1)
        return (
            f"Table of {len(y)} context rows, {len(self.X_test)} test rows and "
            f"{len(self.columns)} columns; {target} with {y.nunique()} values\n"
            + (f"from {self.source}\n" if self.source else "")
            + head.to_string(max_cols=6, max_colwidth=24)
        )


def _limits(n_context: int | None, n_test: int | None) -> tuple[int, int]:
    for name, size in (("n_context", n_context), ("n_test", n_test)):
        if size is not None and (not isinstance(size, int | np.integer) or size < 1):
            raise InputError(f"{name} must be a whole number of rows, at least 1, not {size!r}.")
    return n_context or DEFAULT_CONTEXT, n_test or DEFAULT_TEST


def _split_sizes(n_rows: int, n_context: int | None, n_test: int | None) -> tuple[int, int]:
    context, test = _limits(n_context, n_test)
    if n_rows < 2:
        raise InputError("The table has one row, which leaves no test rows.")
    if context + test <= n_rows:
        return context, test
    if n_context and not n_test and context < n_rows:
        return context, n_rows - context
    if n_test and not n_context and test < n_rows:
        return n_rows - test, test
    context = min(max(round(n_rows * context / (context + test)), 1), n_rows - 1)
    return context, n_rows - context
