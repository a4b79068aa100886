"""`Table`: the user's data, with its own columns, labels and units."""

from __future__ import annotations

from collections.abc import Hashable
from copy import deepcopy
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd

from hooked_tabular.core.config import Task
from hooked_tabular.data import files, openml, splitting, targets
from hooked_tabular.data.frames import Container, as_labels, check_order
from hooked_tabular.data.names import (
    Names,
    exact_column,
    find_column,
    listed,
    match_columns,
    unmasked,
)
from hooked_tabular.data.options import option
from hooked_tabular.errors import InputError, check_choice, naming, some


class Table:
    """Labelled context rows and test rows, from NumPy, SciPy, pandas, polars or torch.

    Text, boolean and category columns are categorical; `categorical` names others that are, and
    `drop` those to leave out. Either may be a boolean mask. Labels go with rows by position. The
    data is copied, never modified.

    Attributes:
        X_context: The context rows' cells, as a pandas frame whose index holds their ids.
        y_context: Their labels, as a pandas series.
        X_test: The cells of the rows to predict.
        y_test: Their labels, or None. Only scoring needs them.
        categorical: The columns that were named as categorical.
    """

    assumed_encoding: str = ""
    """For a text file that was not Unicode, and whose encoding was not named: the one assumed."""
    source: str = ""
    """For a table from a file, what was detected in it; from OpenML, the task."""
    _task: Task | None = None
    _lost_gradients = False

    def __init__(
        self,
        X_context: Any,
        y_context: Any,
        X_test: Any,
        y_test: Any = None,
        *,
        categorical: Names = (),
        drop: Names = (),
    ) -> None:
        context = Container(X_context, "X_context").frame()
        test = Container(X_test, "X_test").frame()
        if not isinstance(X_test, pd.DataFrame):
            test.index += len(context)
        named = (hasattr(x, "columns") or isinstance(x, dict) for x in (X_context, X_test))
        if not all(named) and test.shape[1] == context.shape[1]:
            test.columns = context.columns
        columns = tuple(context.columns)
        categorical, drop = (
            [exact_column(name, columns) for name in unmasked(names, argument, columns)]
            for argument, names in (("categorical", categorical), ("drop", drop))
        )
        self.X_context = _without(context, drop)
        self.X_test = match_columns(_without(test, drop), self.columns, "X_test", "X_context")
        check_order(X_context, y_context, "context")
        check_order(X_test, y_test, "test")
        self.y_context = as_labels(y_context, context.index, "y_context")
        self.y_test = None if y_test is None else as_labels(y_test, test.index, "y_test")
        self.categorical = tuple(name for name in categorical if name not in drop)
        given = (X_context, y_context, X_test)
        self._lost_gradients = any(getattr(x, "requires_grad", None) is True for x in given)

    @classmethod
    def from_frame(
        cls,
        frame: Any,
        target: Hashable | None = None,
        n_context: int | None = None,
        n_test: int | None = None,
        seed: int = 0,
        *,
        categorical: Names = (),
        drop: Names = (),
        drop_missing_target: bool = False,
        task: Task | None = None,
    ) -> Table:
        """Draw context and test rows at random, so that the context has every class. The target
        defaults to the last column that is not in `drop`, and may be typed in another letter case.

        `n_context` and `n_test` are upper limits, 1,000 and 500 by default. With too few rows both
        shrink in proportion, except that a limit given alone is met if it leaves any row over.
        `task` says whether a numeric target holds classes, where its values would mislead.
        """
        check_choice("task", task, (*get_args(Task), None))
        data = Container(frame, "The table")
        columns = data.columns
        drop = [find_column(name, columns) for name in unmasked(drop, "drop", columns)]
        if target is None:
            target = next((name for name in columns[::-1] if name not in drop), columns[-1])
        if (target := find_column(target, columns)) in drop:
            raise InputError(f"The target {target!r} cannot be dropped.")
        features = [name for name in columns if name != target]
        categorical = [
            find_column(name, columns)
            for name in unmasked(categorical, "categorical", columns, features)
        ]
        y = data.column(target)
        if task is None and (target in categorical or isinstance(y.dtype, pd.CategoricalDtype)):
            task = "classification"
        labelled = _labelled_rows(y, drop_missing_target)
        y = as_labels(y.iloc[labelled], y.index[labelled], f"The target {target!r}")
        if target not in categorical:
            targets.check_labels(y)
        n_context, n_test = splitting.sizes(len(y), n_context, n_test)
        order = _shuffled(y, n_context, seed, task)
        context, test = order[:n_context], order[n_context : n_context + n_test]
        table = cls(
            *(data.frame(labelled[context]), y.iloc[context]),
            *(data.frame(labelled[test]), y.iloc[test]),
            categorical=categorical,
            drop=[target, *drop],
        )
        notes = [getattr(frame, "attrs", {}).get(files.READ_AS, "")]
        if len(y) < data.n_rows:
            notes.append(f"rows dropped for a missing target: {data.n_rows - len(y):,}")
        table.source = ", ".join(filter(None, notes))
        table.assumed_encoding = getattr(frame, "attrs", {}).get(files.ASSUMED_ENCODING, "")
        table._task = task or targets.likely_task(y)
        table._lost_gradients = getattr(frame, "requires_grad", None) is True
        return table

    @classmethod
    def from_file(
        cls,
        path: str | Path,
        target: Hashable | None = None,
        n_context: int | None = None,
        n_test: int | None = None,
        seed: int = 0,
        *,
        categorical: Names = (),
        drop: Names = (),
        drop_missing_target: bool = False,
        task: Task | None = None,
        **options: Any,
    ) -> Table:
        """`from_frame` on delimited text, ARFF, Parquet or a workbook, compressed or not.

        What could be read in two ways is refused, and the message names the one of the `options`
        that settles it. They are the fields of `ReadOptions`.
        """
        categorical, drop = listed(categorical), listed(drop)
        for name in options:
            check_choice("An option", name, (field.name for field in fields(files.ReadOptions)))
        with naming(path):
            frame = files.read(
                Path(path).expanduser(), [*categorical, *drop], files.ReadOptions(**options)
            )
            return cls.from_frame(
                frame,
                target,
                n_context,
                n_test,
                seed,
                categorical=categorical,
                drop=drop,
                drop_missing_target=drop_missing_target,
                task=task,
            )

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

        A part with more than `n_context` (1,000) or `n_test` (500) rows is sampled, so that the
        context has every class. Row ids are the dataset's row numbers.
        """
        n_context, n_test = splitting.limits(n_context, n_test)
        name, x, y, context, test, task = openml.fetch(task_id, fold, repeat)
        if len(context) > n_context:
            context = context[_shuffled(y.iloc[context], n_context, seed, task)[:n_context]]
        if len(test) > n_test:
            test = np.random.RandomState(seed).choice(test, n_test, replace=False)
        source = f"{name}, OpenML task {task_id}, fold {fold}, repeat {repeat}"
        with naming(source):
            table = cls(x.iloc[context], y.iloc[context], x.iloc[test], y.iloc[test])
        table.source, table._task = source, task
        return table

    @property
    def task(self) -> Task:
        """The task that was named or that the target suggests. The commands pick a model by it."""
        return self._task or targets.likely_task(self.y_context)

    @property
    def columns(self) -> tuple[Hashable, ...]:
        """The columns' names, without the target."""
        return tuple(self.X_context.columns)

    @property
    def row_ids(self) -> np.ndarray:
        """The frames' index, context rows first. Rows of arrays are numbered in that order."""
        return self.X_context.index.append(self.X_test.index).to_numpy()

    def copy(self) -> Table:
        """A copy that shares no data with this table."""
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
            + (f"assumed to be in {self.assumed_encoding}\n" if self.assumed_encoding else "")
            + head.to_string(max_cols=6, max_colwidth=24)
        )


def check_for_gradients(data: object, grad: bool) -> None:
    """Refuse a run with gradients on a table whose own tensors would be left without one."""
    if grad and isinstance(data, Table) and data._lost_gradients:
        raise InputError(
            "A Table copies its data, so no gradient can reach the tensor that it was made from. "
            "Pass Inputs(x, y_context), which uses tensors as they are, or take "
            "inputs = model.encode(table) and call inputs.x.requires_grad_(). If you want other "
            "gradients only, make the Table from tensor.detach()."
        )


def _without(frame: pd.DataFrame, columns: list[Hashable]) -> pd.DataFrame:
    if not columns:
        return frame
    kept = [j for j, name in enumerate(frame.columns) if name not in columns]
    if not kept:
        raise InputError(f"The table has no columns but {some(columns)}.")
    return frame.take(kept, axis=1)


def _labelled_rows(y: pd.Series, drop_others: bool) -> np.ndarray:
    missing = y.isna().to_numpy()
    if missing.all():
        raise InputError(f"The target {y.name!r} is missing in every row.")
    if missing.any() and not drop_others:
        raise InputError(
            f"The target {y.name!r} is missing in the rows {some(y.index[missing])}. "
            f"Leave them out with {option('drop_missing_target', True)}."
        )
    return np.flatnonzero(~missing)


def _shuffled(y: pd.Series, n_context: int, seed: int, task: Task | None) -> np.ndarray:
    order = np.random.RandomState(seed).permutation(len(y))
    has_classes = targets.may_be_classes(y) if task is None else task == "classification"
    return splitting.with_every_class(order, n_context, y) if has_classes else order
