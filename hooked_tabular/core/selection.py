"""Picking rows, tokens, heads and neurons on any activation, by what its axes mean."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from hooked_tabular.core.hooks import HookPoint
from hooked_tabular.core.layout import Indices, Layout, Rows, Tokens, positions
from hooked_tabular.errors import InputError, check_choice

# The axes that each dimension can be. A pattern's query axis comes before its key axis.
AXES = {
    "row": ("row", "key_row", "context_row", "test_row"),
    "token": ("token", "feature_token"),
    "head": ("head",),
    "neuron": ("d_mlp",),
}


def axis_of(point: HookPoint, dimension: str) -> int:
    check_choice("A dimension", dimension, AXES)
    for axis, name in enumerate(point.axes):
        if name in AXES[dimension]:
            return axis
    raise InputError(f"{point.name!r} has no {dimension} axis: it is [{', '.join(point.axes)}].")


def _start(point: HookPoint, axis: int, layout: Layout) -> int:
    """Where an axis that holds only some rows or tokens begins, counted over all of them."""
    starts = {
        "context_row": layout.n_thinking,
        "test_row": layout.n_keys,
        "feature_token": layout.n_cls,
    }
    return starts.get(point.axes[axis], 0)


@dataclass(frozen=True)
class Where:
    """A part of an activation. Rows and tokens count as in the layout, whatever the activation."""

    rows: Rows = None
    tokens: Tokens = None
    heads: Indices | None = None
    neurons: Indices | None = None

    def indices(self, point: HookPoint, layout: Layout, dimension: str) -> Int[Tensor, " index"]:
        """The chosen positions on one of the activation's axes."""
        axis, choice = axis_of(point, dimension), getattr(self, f"{dimension}s")
        size, start = point.shape(layout)[axis], _start(point, axis, layout)
        if dimension in ("head", "neuron"):
            return positions(f"{dimension}s", choice, {}, size)
        chosen = (layout.row_indices if dimension == "row" else layout.token_indices)(
            choice
        ) - start
        chosen = chosen[(chosen >= 0) & (chosen < size)]
        if not len(chosen):
            raise InputError(
                f"{dimension}s={choice!r} selects nothing of {point.name!r}, "
                f"which is [{', '.join(point.axes)}]."
            )
        return chosen

    def mask(self, point: HookPoint, layout: Layout) -> Bool[Tensor, "..."]:
        """True on the chosen part. It broadcasts against the activation."""
        mask = torch.ones([1] * len(point.axes), dtype=torch.bool)
        for dimension in AXES:
            if getattr(self, f"{dimension}s") is not None:
                mask = mask & along(
                    point, layout, dimension, self.indices(point, layout, dimension)
                )
        return mask


def along(point: HookPoint, layout: Layout, dimension: str, indices: Tensor) -> Bool[Tensor, "..."]:
    """True at these positions of one axis. It broadcasts against the activation."""
    axis = axis_of(point, dimension)
    shape = [n if i == axis else 1 for i, n in enumerate(point.shape(layout))]
    return torch.zeros(shape, dtype=torch.bool).index_fill(axis, indices, True)


def labels(point: HookPoint, layout: Layout, dimension: str, indices: Tensor) -> np.ndarray:
    """The positions in the user's terms: row ids, column names, or numbers."""
    chosen = indices.numpy() + _start(point, axis_of(point, dimension), layout)
    if dimension == "token":
        return np.array(layout.token_labels)[chosen]
    if dimension == "row" and chosen.min() >= layout.n_thinking:
        return layout.row_ids[chosen - layout.n_thinking]  # in their own dtype
    return layout.row_labels[chosen] if dimension == "row" else chosen
