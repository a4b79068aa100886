"""The sites of a sweep: hook points, the slices of each, and the labelled result."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool
from torch import Tensor

from hooked_tabular.core import names, selection
from hooked_tabular.core.hooks import HookFunction, HookPoint
from hooked_tabular.core.layout import Rows, Tokens
from hooked_tabular.errors import InputError, check_choice
from hooked_tabular.patching.pair import Pair


class Grid:
    """A cell for each combination of `by`. Without "layer", all points are patched together."""

    def __init__(
        self,
        pair: Pair,
        points: list[HookPoint],
        by: str | Sequence[str],
        rows: Rows,
        tokens: Tokens,
    ) -> None:
        self.pair, self.by = pair, [by] if isinstance(by, str) else list(by)
        for dimension in self.by:
            check_choice("Each of by", dimension, ("layer", *selection.AXES))
        if len(set(self.by)) < len(self.by):
            raise InputError(f"by repeats a dimension: {by!r}.")
        self.groups = [[point] for point in points] if "layer" in self.by else [points]
        self.point, self.layout = points[0], pair.layouts[points[0].stage]
        where = selection.Where(rows, tokens)
        self.limit = where.mask(self.point, self.layout)
        self.indices = {
            d: where.indices(self.point, self.layout, d) for d in self.by if d != "layer"
        }
        self.coords: dict[str, Any] = (
            {"layer": [p.layer() for p in points]} if "layer" in self.by else {}
        )
        for dimension, indices in self.indices.items():
            self.coords[dimension] = selection.labels(self.point, self.layout, dimension, indices)

    def __len__(self) -> int:
        return int(np.prod([len(labels) for labels in self.coords.values()]))

    def single_points(self, what: str) -> list[HookPoint]:
        """The points, for a sweep that cannot take several at once."""
        if len(self.groups[0]) > 1:
            raise InputError(
                f'{what} takes one layer at a time: put "layer" in by, or give a full hook name.'
            )
        return [point for [point] in self.groups]

    def masks(self) -> Iterator[Bool[Tensor, "..."]]:
        """The slices of one group, in the result's order."""
        for cell in product(*self.indices.values()):
            chosen = zip(self.indices, cell, strict=True)
            masks = (selection.along(self.point, self.layout, d, index) for d, index in chosen)
            yield reduce(torch.logical_and, masks, self.limit)

    def test_rows_only(self) -> bool:
        """Whether the patches leave every other row as it is."""
        if "row" not in self.point.axes:
            return False
        rows = self.limit.movedim(self.point.axes.index("row"), 0)
        return len(rows) == self.layout.n_rows and not rows[: self.layout.n_keys].any()

    def totals(self, x: Tensor) -> Tensor:
        """The sum of `x`, which is shaped like the activation, over each slice."""
        axes = [selection.axis_of(self.point, dimension) for dimension in self.indices]
        x = (x * self.limit.to(x.device)).movedim(axes, list(range(len(axes))))
        x = x.reshape(*x.shape[: len(axes)], -1).sum(dim=-1, dtype=torch.float64)
        for axis, indices in enumerate(self.indices.values()):
            x = x.index_select(axis, indices.to(x.device))
        return x

    def label(self, changes: Tensor, base_score: Tensor, recovery: bool, name: str) -> xr.DataArray:
        """`changes` has one entry for each cell in order, and for each test row if not reduced."""
        coords, order = dict(self.coords), list(self.by)
        if recovery:
            changes = changes / self.pair.gap(base_score)
        attrs: dict[str, Any] = {"long_name": "share of the gap" if recovery else "change in score"}
        if self.pair.reduce is None:
            order.append("test_row" if "row" in order else "row")
            coords[order[-1]] = self.pair.clean.test_ids
        else:
            attrs |= {
                "base_score": base_score.item(),
                "source_score": self.pair.source_score.item(),
            }
        values = changes.cpu().numpy().reshape([len(labels) for labels in coords.values()])
        return xr.DataArray(values, coords, list(coords), name, attrs).transpose(*order)


def patches(
    values: Mapping[HookPoint, Tensor], mask: Tensor
) -> list[tuple[names.Name, HookFunction]]:
    """Hooks that put these values in where the mask is true."""

    def patch(x: Tensor, hook: HookPoint) -> Tensor:
        return torch.where(mask.to(x.device, non_blocking=True), values[hook], x)

    return [(point.name, patch) for point in values]
