"""What the columns and labels of some inputs stand for."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from hooked_tabular.core.config import ModelConfig, Task
from hooked_tabular.errors import InputError, some


@dataclass(frozen=True, eq=False, kw_only=True)
class Encoding:
    family: str
    task: Task
    columns: tuple[Hashable, ...]
    """Every column of the user's table."""
    kept: tuple[Hashable, ...]
    """The name of each column that the network sees."""
    classes: np.ndarray | None
    """The user's label for each class code."""
    to_units: Callable[[Tensor], Tensor]
    """From the network's regression target to the user's units, in float64, on the CPU."""
    from_units: Callable[[Tensor], Tensor]
    unique: tuple[Hashable, ...] = ()
    """The columns that were dropped as ids or free text."""
    member: int | None = None
    """The ensemble member of a publisher's estimator that made the inputs, if one did."""

    def check_for(self, cfg: ModelConfig) -> None:
        """Families scale cells and targets differently, so another's inputs would mislead."""
        if (self.family, self.task) != (cfg.family, cfg.task):
            raise InputError(
                f"These inputs were encoded for {self.task} with {self.family}, not for "
                f"{cfg.task} with {cfg.family}. Pass the Table instead."
            )

    @property
    def constant(self) -> list[Hashable]:
        """The columns that were dropped as empty or constant in the context."""
        others = {*self.kept, *self.unique}
        return [column for column in self.columns if column not in others]

    def labels(self, y: pd.Series, name: str) -> Tensor:
        """The user's labels as the network has them."""
        if self.classes is None:
            return self.from_units(quantities(y))[:, 0].float()
        codes = pd.Index(self.classes, dtype=object).get_indexer(pd.Index(y, dtype=object))
        if (codes < 0).any():
            raise InputError(
                f"{name} has the labels {some(y[codes < 0].unique())}, which are not among the "
                f"context's classes: {some(np.asarray(self.classes), 10)}."
            )
        return torch.tensor(codes)


def quantities(y: pd.Series) -> Float[Tensor, "row 1"]:
    values = pd.to_numeric(y, errors="coerce").to_numpy(dtype=float)
    unusable = ~np.isfinite(values) | (y.dtype.kind in "mM")
    if unusable.any():
        raise InputError(
            f"A regressor needs a finite number as each target, not {some(y[unusable].unique())}. "
            "For classes, use a classifier."
        )
    return torch.tensor(values)[:, None]
