"""From a `Table` to `Inputs`, and from predictions back to its labels and units."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from hooked_tabular.core.config import ModelConfig
from hooked_tabular.data import leaks
from hooked_tabular.data.categories import CategoryCoder
from hooked_tabular.data.columns import Coder, NumberCoder, coded, fit_coder
from hooked_tabular.data.encoding import Encoding, quantities
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.names import match_columns
from hooked_tabular.data.options import option
from hooked_tabular.data.scaling import Affine, Cells, Recipe, Transform, rescale_extremes
from hooked_tabular.data.table import Table
from hooked_tabular.errors import (
    ColumnsWarning,
    DroppedColumnsWarning,
    InputError,
    some,
    warn_named,
)
from hooked_tabular.system.devices import in_float64

CONSTANT = "empty or constant in the context rows"
UNIQUE = "ids or free text, since most of their context cells occur only once"
CALLER = 5
"""The stack level of whoever called `model.encode`."""


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedEncoding(Encoding):
    """Everything that was fitted on a table's context rows."""

    coders: dict[Hashable, Coder]
    """One for each column that the network sees, in the table's order."""
    transforms: tuple[Transform, ...]

    def features(self, frame: pd.DataFrame) -> Cells:
        frame = match_columns(frame, self.columns, "The table", "the one that it is encoded like")
        x = _matrix([coded(coder, frame[column]) for column, coder in self.coders.items()])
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
            i for i, c in enumerate(encoding.coders.values()) if isinstance(c, CategoryCoder)
        ),
        encoding=encoding,
        row_ids=table.row_ids,
    )


def _fit(table: Table, cfg: ModelConfig, recipe: Recipe) -> FittedEncoding:
    classes, target = _fit_target(table.y_context, cfg, recipe)
    coders, cells, unique = _fit_columns(table, recipe)
    _warn_about(coders, cells, table.y_context)
    x, transforms = cells, []
    for step in (rescale_extremes, *recipe.steps):
        transforms.append(step(x))
        x = transforms[-1](x)
    return FittedEncoding(
        family=cfg.family,
        task=cfg.task,
        columns=table.columns,
        kept=tuple(coders),
        unique=unique,
        classes=classes,
        to_units=in_float64 if target is None else target.undo,
        from_units=target or in_float64,
        coders=coders,
        transforms=tuple(transforms),
    )


def _fit_columns(
    table: Table, recipe: Recipe
) -> tuple[dict[Hashable, Coder], Cells, tuple[Hashable, ...]]:
    """A coder for each column that can inform a prediction, the context's coded cells, and the
    columns that are ids or free text."""
    coders, cells = {}, []
    dropped: dict[str, list[Hashable]] = {CONSTANT: [], UNIQUE: []}
    for name, column in table.X_context.items():
        coder = fit_coder(column, name in table.categorical, recipe.unknown_category)
        if coder is None:
            dropped[UNIQUE].append(name)
            continue
        values = coded(coder, column)
        finite = values[np.isfinite(values)]
        if len(finite) and ((values if recipe.reads_gaps else finite) != finite[0]).any():
            coders[name] = coder
            cells.append(values)
        else:
            dropped[CONSTANT].append(name)
    reasons = [f"as {reason}: {some(names)}" for reason, names in dropped.items() if names]
    if not coders:
        raise InputError(f"No usable column. All are dropped, {'; '.join(reasons)}.")
    for reason in reasons:
        warn_named(f"Dropped, {reason}.", DroppedColumnsWarning, stacklevel=CALLER)
    return coders, _matrix(cells), tuple(dropped[UNIQUE])


def _warn_about(coders: dict[Hashable, Coder], cells: Cells, y: pd.Series) -> None:
    numeric = [isinstance(coder, NumberCoder) for coder in coders.values()]
    messages = leaks.suspicions(list(coders), cells.numpy(), numeric, y) + [
        f"In the column {name!r}, spellings that differ in letter case count as one: "
        f"{some(coder.merged)}. Keep them apart with {option('categorical', name)}."
        for name, coder in coders.items()
        if isinstance(coder, CategoryCoder) and coder.merged
    ]
    for message in messages:
        warn_named(message, ColumnsWarning, stacklevel=CALLER)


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
