"""From a `Table` to `Inputs`, and from predictions back to its labels and units."""

from __future__ import annotations

import warnings
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hooked_tabular.core.config import ModelConfig
from hooked_tabular.data.columns import ColumnCoder
from hooked_tabular.data.encoding import Encoding, quantities
from hooked_tabular.data.frames import match_columns
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.scaling import Affine, Cells, Recipe, Transform
from hooked_tabular.data.table import Table
from hooked_tabular.errors import DroppedColumnsWarning, InputError, some


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedEncoding(Encoding):
    """Everything that was fitted on a table's context rows."""

    coders: dict[Hashable, ColumnCoder]
    """One for each column that the network sees, in the table's order."""
    transforms: tuple[Transform, ...]

    def features(self, frame: pd.DataFrame) -> Cells:
        frame = match_columns(frame, self.columns, "The table", "the one that it is encoded like")
        x = _matrix([coder(frame[column]) for column, coder in self.coders.items()])
        for transform in self.transforms:
            x = transform(x)
        return x


def encode(table: Table, cfg: ModelConfig, recipe: Recipe, like: Inputs | None = None) -> Inputs:
    if like is None:
        encoding = _fit(table, cfg, recipe)
    elif isinstance(like, Inputs) and isinstance(like.encoding, FittedEncoding):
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


def _fit(table: Table, cfg: ModelConfig, recipe: Recipe) -> FittedEncoding:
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
    encoding = FittedEncoding(
        family=cfg.family,
        task=cfg.task,
        columns=table.columns,
        kept=tuple(coders),
        classes=classes,
        to_units=Tensor.double if target is None else target.undo,
        from_units=target or Tensor.double,
        coders=coders,
        transforms=tuple(transforms),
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
        return None, recipe.target(quantities(y))
    cfg.check_classes(len(distinct), f" ({some(distinct)})")
    return distinct, None


def _matrix(columns: list[np.ndarray]) -> Cells:
    return torch.from_numpy(np.stack(columns, axis=1, dtype=np.float64))
