"""The one selector: rows, tokens and units on any activation, by what its axes mean."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from hooked_tabular.core.hooks import HookPoint
from hooked_tabular.core.indices import Indices, Rows, Tokens, positions
from hooked_tabular.core.layout import Layout
from hooked_tabular.core.selected import SelectedLayout
from hooked_tabular.errors import InputError, check_choice

# The axes that each dimension can be. A pattern's query axis comes before its key axis.
AXES = {
    "row": ("row", "key_row", "context_row", "test_row"),
    "token": ("token", "feature_token"),
    "head": ("head",),
    "neuron": ("d_mlp",),
    "latent": ("latent",),
}
UNITS = ("head", "neuron", "latent")
"""The dimensions whose length does not depend on the table."""


def find_axis(point: HookPoint, dimension: str) -> int | None:
    return next((i for i, axis in enumerate(point.axes) if axis in AXES[dimension]), None)


def axis_of(point: HookPoint, dimension: str) -> int:
    if (axis := find_axis(point, dimension)) is None:
        raise InputError(
            f"{point.name!r} has no {dimension} axis: it is [{', '.join(point.axes)}]."
        )
    return axis


def start_of(point: HookPoint, dimension: str, layout: Layout) -> int:
    """Where an axis that holds only some rows or tokens begins, counted over all of them."""
    starts = {
        "context_row": layout.n_thinking,
        "test_row": layout.n_keys,
        "feature_token": layout.n_cls,
    }
    return starts.get(point.axes[axis_of(point, dimension)], 0)


def role_span(point: HookPoint, layout: Layout, dimension: str, role: str) -> slice:
    """Where the rows or tokens of a role are on the activation's axis; never nowhere."""
    roles = layout.row_roles if dimension == "row" else layout.token_roles
    check_choice(f"At {point.name!r}, {dimension}s", role, roles)
    start, size = start_of(point, dimension, layout), point.shape(layout)[axis_of(point, dimension)]
    span = slice(max(roles[role].start - start, 0), min(roles[role].stop - start, size))
    if span.start >= span.stop:
        raise InputError(
            f"{dimension}s={role!r} selects nothing of {point.name!r}, "
            f"which is [{', '.join(point.axes)}]."
        )
    return span


@dataclass(frozen=True, eq=False)
class Where:
    """A part of an activation. Rows and tokens count as in the layout, whatever the activation.

    Args:
        rows: "thinking", "context" or "test"; `Ids` or `Positions`; a slice or a boolean mask.
            Bare integers are positions, and are refused if one is also another row's id.
        tokens: "features", "label" or "cls", or positions.
        heads: Positions on a head axis.
        neurons: Positions on an MLP's neuron axis.
        latents: Positions on a dictionary's latent axis.
    """

    rows: Rows = None
    tokens: Tokens = None
    heads: Indices | None = None
    neurons: Indices | None = None
    latents: Indices | None = None

    @property
    def dimensions(self) -> list[str]:
        """Those on which something is chosen."""
        return [dimension for dimension in AXES if getattr(self, f"{dimension}s") is not None]

    def held(self, point: HookPoint, layout: Layout, dimension: str) -> Int[Tensor, " index"]:
        """Where the chosen positions are on one of the activation's axes, which may hold none."""
        size, choice = (
            point.shape(layout)[axis_of(point, dimension)],
            getattr(self, f"{dimension}s"),
        )
        if dimension in UNITS:
            return positions(f"{dimension}s", choice, {}, size)
        pick = layout.row_indices if dimension == "row" else layout.token_indices
        chosen = pick(choice) - start_of(point, dimension, layout)
        if dimension in point.roles and not len(_with_values(chosen, point, layout, dimension)):
            raise InputError(
                f"{dimension}s={choice!r} selects nothing of {point.name!r}, whose dictionary is "
                f"for {dimension}s={point.roles[dimension]!r}."
            )
        return chosen[(chosen >= 0) & (chosen < size)]

    def indices(self, point: HookPoint, layout: Layout, dimension: str) -> Int[Tensor, " index"]:
        """The same, each once, only where the activation has values, and never none."""
        chosen = _with_values(self.held(point, layout, dimension), point, layout, dimension)
        if not len(chosen):
            raise InputError(
                f"{dimension}s={getattr(self, f'{dimension}s')!r} selects nothing of "
                f"{point.name!r}, which is [{', '.join(point.axes)}]."
            )
        return chosen[np.sort(np.unique(chosen, return_index=True)[1])]

    def mask(self, point: HookPoint, layout: Layout) -> Bool[Tensor, "..."]:
        """True on the chosen part. It broadcasts against the activation."""
        mask = torch.ones([1] * len(point.axes), dtype=torch.bool, device="cpu")
        for dimension in self.dimensions:
            mask = mask & along(point, layout, dimension, self.indices(point, layout, dimension))
        return mask

    def kept(self, layout: Layout) -> Layout:
        """The layout of the chosen rows and tokens."""
        if self.rows is None and self.tokens is None:
            return layout
        rows, tokens = layout.row_indices(self.rows), layout.token_indices(self.tokens)
        return SelectedLayout.of(layout, rows.numpy(), tokens.numpy())


def _with_values(chosen: Tensor, point: HookPoint, layout: Layout, dimension: str) -> Tensor:
    if dimension not in point.roles:
        return chosen
    span = role_span(point, layout, dimension, point.roles[dimension])
    return chosen[(chosen >= span.start) & (chosen < span.stop)]


def along(point: HookPoint, layout: Layout, dimension: str, indices: Tensor) -> Bool[Tensor, "..."]:
    """True where an index picks on one axis. It broadcasts against the activation."""
    axis = axis_of(point, dimension)
    shape = [n if i == axis else 1 for i, n in enumerate(point.shape(layout))]
    mask = torch.zeros(shape[axis], dtype=torch.bool, device="cpu")
    mask[indices] = True
    return mask.view(shape)


def row_ids(layout: Layout, places: np.ndarray) -> np.ndarray:
    """What a result calls the rows at these positions."""
    if places.min() >= layout.n_thinking:
        return layout.row_ids[places - layout.n_thinking]  # in their own dtype
    return layout.row_coords[places]


def row_roles(layout: Layout, places: np.ndarray) -> np.ndarray:
    """The role of the row at each of these positions."""
    counts = [layout.n_thinking, layout.n_context, layout.n_test]
    return np.repeat(["thinking", "context", "test"], counts)[places]
