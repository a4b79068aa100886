"""The part of each activation that a cache returns."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from hooked_tabular.core.hooks import HookPoint
from hooked_tabular.core.layout import Layout
from hooked_tabular.core.selection import Where, find_axis
from hooked_tabular.errors import InputError


@dataclass(frozen=True)
class View:
    """The part of each activation that a cache returns, and where."""

    where: Where
    device: torch.device | str | None = None
    dtype: torch.dtype | None = None
    remove_batch_dim: bool = False

    def check(self, layouts: Iterable[Layout]) -> None:
        """Refuse, before the run, a selection that fits no stage."""
        errors = []
        for layout in layouts:
            try:
                self.where.kept(layout)
                return
            except InputError as error:
                errors.append(error)
        raise errors[-1]

    def indices(self, point: HookPoint, layout: Layout) -> dict[int, Tensor]:
        """The positions kept on each selected axis. Key axes are always whole."""
        axes = {dimension: find_axis(point, dimension) for dimension in self.where.dimensions}
        return {
            axis: self.where.held(point, layout, dimension)
            for dimension, axis in axes.items()
            if axis is not None and point.axes[axis] != "key_row"
        }

    def n_elements(self, point: HookPoint, layout: Layout) -> int:
        picked = self.indices(point, layout)
        return prod(len(picked[i]) if i in picked else n for i, n in enumerate(point.shape(layout)))

    def __call__(self, x: Tensor, point: HookPoint, layout: Layout) -> Tensor:
        """A tensor of its own, holding the selected part of `x`."""
        picked = self.indices(point, layout)
        for axis, index in picked.items():
            x = x.index_select(axis, index.to(x.device))
        if self.remove_batch_dim and point.axes[0] == "batch":
            x = x[0]
        return x.to(self.device, self.dtype, copy=not picked).contiguous()
