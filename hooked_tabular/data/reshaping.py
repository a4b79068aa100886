"""The column transforms of the publishers' ensemble members, as the `tabpfn` package has them."""

from functools import partial
from math import nan
from typing import Any

import numpy as np
import torch

from hooked_tabular.data.scaling import Cells, Step, Transform
from hooked_tabular.errors import InputError

UNIT_FREE = ("quantile_", "squashing_scaler_", "robust")
"""How the names begin of the transforms whose result does not depend on a column's unit."""
WHOLE = 1e-6
"""In rows: a quantile that is this near to a cell falls on it."""


def steps(name: str | None) -> tuple[Step, ...]:
    """The transform of this name as a step of a recipe, or no step."""
    return () if name is None else (partial(_fit, name=name),)


def _fit(context: Cells, name: str) -> Transform:
    from tabpfn.preprocessing.steps.reshape_feature_distribution_step import (
        get_all_reshape_feature_distribution_preprocessors as by_name,
    )

    transformer = by_name(context.shape[-2], random_state=0).get(name)
    if transformer is None or not name.startswith(UNIT_FREE):
        raise InputError(
            f"The column transform {name!r} is not implemented. To run without one, set "
            "model.cfg.column_transform = None; attach() runs the publisher's own."
        )
    ordered = np.sort(_columns(context), axis=0)  # so that a sample of rows is always the same
    transformer.fit(ordered)
    if hasattr(transformer, "quantiles_"):
        _settle_quantiles(transformer, ordered)
    return partial(_apply, transformer)


def _settle_quantiles(transformer: Any, ordered: np.ndarray) -> None:
    """Put a quantile that falls on a cell, but for rounding, exactly there.

    A tied value takes the middle of the quantiles that equal it, so otherwise the column's unit
    could move it by half a step.
    """
    places = transformer.references_[:, None] * (np.isfinite(ordered).sum(axis=0) - 1)
    cells = np.take_along_axis(ordered, places.round().astype(int), axis=0)
    settled = np.where(abs(places - places.round()) < WHOLE, cells, transformer.quantiles_)
    transformer.quantiles_ = np.maximum.accumulate(settled)


def _apply(transformer: Any, x: Cells) -> Cells:
    """Missing and infinite cells stay as they are."""
    if not x.numel():
        return x
    flat = torch.from_numpy(transformer.transform(_columns(x)))
    return torch.where(x.isfinite(), flat.reshape(x.movedim(-2, 0).shape).movedim(0, -2), x)


def _columns(x: Cells) -> np.ndarray:
    """The tables of a batch side by side, with NaN for each cell that is not finite."""
    return x.masked_fill(~x.isfinite(), nan).movedim(-2, 0).flatten(1).numpy()
