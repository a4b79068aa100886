"""From a `Table` to `Inputs`, and from predictions back to its labels and units."""

from __future__ import annotations

import warnings
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hooked_tabular.config import ModelConfig, Task
from hooked_tabular.data.columns import ColumnCoder
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.scaling import Affine, Cells, Recipe, Transform
from hooked_tabular.data.table import Table, match_columns
from hooked_tabular.errors import DroppedColumnsWarning, InputError, some


@dataclass(frozen=True, eq=False)
class Encoding:
    """Everything that was fitted on a table's context rows."""

    family: str
    task: Task
    columns: tuple[Hashable, ...]
    coders: dict[Hashable, ColumnCoder]
    """One for each column that the network sees, in the table's order."""
    transforms: tuple[Transform, ...]
    classes: np.ndarray | None
    target: Affine | None

    @property
    def kept(self) -> tuple[Hashable, ...]:
        return tuple(self.coders)

    @property
    def dropped(self) -> list[Hashable]:
        return [column for column in self.columns if column not in self.coders]

    def check_for(self, cfg: ModelConfig) -> None:
        """Families scale cells and targets differently, so another's inputs would mislead."""
        if (self.family, self.task) != (cfg.family, cfg.task):
            raise InputError(
                f"These inputs were encoded for {self.task} with {self.family}, not for "
                f"{cfg.task} with {cfg.family}. Pass the Table instead."
            )

    def features(self, frame: pd.DataFrame) -> Cells:
        frame = match_columns(frame, self.columns, "The table", "the one that it is encoded like")
        x = _matrix([coder(frame[column]) for column, coder in self.coders.items()])
        for transform in self.transforms:
            x = transform(x)
        return x

    def labels(self, y: pd.Series, name: str) -> Tensor:
        if self.target is not None:
            return self.target(_quantities(y))[:, 0].float()
        codes = pd.Index(self.classes, dtype=object).get_indexer(pd.Index(y, dtype=object))
        if (codes < 0).any():
            raise InputError(
                f"{name} has the labels {some(y[codes < 0].unique())}, which are not among the "
                f"context's classes: {some(np.asarray(self.classes), 10)}."
            )
        return torch.tensor(codes)

    def to_units(self, prediction: Tensor) -> Tensor:
        """In float64, which keeps a large offset from swallowing the prediction."""
        assert self.target is not None
        return prediction.double() * self.target.scale.item() + self.target.centre.item()


def encode(table: Table, cfg: ModelConfig, recipe: Recipe, like: Inputs | None = None) -> Inputs:
    if like is None:
        encoding = _fit(table, cfg, recipe)
    elif isinstance(like, Inputs) and like.encoding:
        encoding = like.encoding
        encoding.check_for(cfg)
    else:
        raise InputError("like= takes inputs that this model's encode() returned.")

    x = torch.cat([encoding.features(rows) for rows in (table.X_context, table.X_test)])
    return Inputs(
        x=x.float()[None],
        y_context=encoding.labels(table.y_context, "y_context")[None],
        y_test=None if table.y_test is None else encoding.labels(table.y_test, "y_test")[None],
        categorical=tuple(
            i for i, c in enumerate(encoding.coders.values()) if c.kind == "category"
        ),
        encoding=encoding,
        row_ids=table.row_ids,
    )


def _fit(table: Table, cfg: ModelConfig, recipe: Recipe) -> Encoding:
    classes, target = _fit_target(table.y_context, cfg, recipe)
    coders, cells = {}, []
    for name, column in table.X_context.items():
        coder = ColumnCoder.fit(column, name in table.categorical, recipe.unknown_category)
        values = coder(column)
        finite = values[np.isfinite(values)]
        if len(finite) and ((values if recipe.reads_gaps else finite) != finite[0]).any():
            coders[name] = coder
            cells.append(values)
    if not coders:
        raise InputError(
            f"No usable column: {some(table.columns)} are empty or constant in the context rows."
        )
    x, transforms = _matrix(cells), []
    for step in recipe.steps:
        transforms.append(step(x))
        x = transforms[-1](x)
    encoding = Encoding(
        cfg.family, cfg.task, table.columns, coders, tuple(transforms), classes, target
    )
    if encoding.dropped:
        message = f"Dropped, as empty or constant in the context rows: {some(encoding.dropped)}."
        warnings.warn(message, DroppedColumnsWarning, stacklevel=4)
    return encoding


def _fit_target(
    y: pd.Series, cfg: ModelConfig, recipe: Recipe
) -> tuple[np.ndarray | None, Affine | None]:
    distinct = np.asarray(pd.factorize(y, sort=True)[1])
    if len(distinct) < 2:
        what = "one class" if cfg.task == "classification" else "a constant target"
        raise InputError(f"The context has only {what}, {some(distinct)}; it needs two values.")
    if cfg.task == "regression":
        return None, recipe.target(_quantities(y))
    cfg.check_classes(len(distinct), f" ({some(distinct)})")
    return distinct, None


def _quantities(y: pd.Series) -> Cells:
    values = pd.to_numeric(y, errors="coerce").to_numpy(dtype=float)
    unusable = ~np.isfinite(values) | (y.dtype.kind in "mM")
    if unusable.any():
        raise InputError(
            f"A regressor needs a finite number as each target, not {some(y[unusable].unique())}. "
            "For classes, use a classifier."
        )
    return _matrix([values])


def _matrix(columns: list[np.ndarray]) -> Cells:
    return torch.from_numpy(np.stack(columns, axis=1, dtype=np.float64))
