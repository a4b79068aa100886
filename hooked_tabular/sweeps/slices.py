"""The slices of a site that are patched one at a time, and their labels."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from math import prod

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool
from torch import Tensor

from hooked_tabular.core import names, selection
from hooked_tabular.core.hooks import HookPoint
from hooked_tabular.core.layout import Layout
from hooked_tabular.errors import InputError, check_choice

DIMENSIONS = {**{dimension: dimension for dimension in selection.AXES}, "role": "row"}
"""What a site can be sliced by besides "layer", and the dimension that each is a part of."""
ABSENT = -1
"""The layer, head, neuron or latent of a site that has none."""


def check_by(by: str | Sequence[str]) -> list[str]:
    listed = [by] if isinstance(by, str) else list(by)
    for dimension in listed:
        check_choice("Each of by", dimension, ("layer", *DIMENSIONS))
    if len({DIMENSIONS.get(dimension) for dimension in listed}) < len(listed):
        raise InputError(f"by repeats a dimension, or has both rows and their roles: {by!r}.")
    return listed


class Slices:
    """One for each combination of `by`. Without "layer", all the points are patched together."""

    def __init__(
        self, points: Sequence[HookPoint], layout: Layout, by: Sequence[str], where: selection.Where
    ) -> None:
        self.point, self.layout = points[0], layout
        if any(point.shape(layout) != self.point.shape(layout) for point in points):
            raise InputError(f"The layers of {names.site_of(self.point.name)!r} differ in shape.")
        self.groups = [[p.name] for p in points] if "layer" in by else [[p.name for p in points]]
        self.limit = where.mask(self.point, layout)
        self.coords: dict[str, np.ndarray] = {}
        self.row_roles: np.ndarray | None = None
        """With thinking rows among the rows, each one's role."""
        self._slice_of: dict[str, Tensor] = {}
        """For each dimension, the slice that each position is in; past the last means none."""
        if "layer" in by:
            layers = (names.layer_of(point.name) for point in points)
            self.coords["layer"] = np.array([ABSENT if i is None else i for i in layers])
        for dimension in (d for d in by if d != "layer"):
            axis = DIMENSIONS[dimension]
            if axis in selection.UNITS and selection.find_axis(self.point, axis) is None:
                self.coords[dimension] = np.array([ABSENT])
                continue
            chosen = where.indices(self.point, layout, axis)
            numbers, self.coords[dimension] = self._labelled(dimension, chosen.numpy())
            size = self.point.shape(layout)[selection.axis_of(self.point, axis)]
            nowhere = torch.full((size,), len(self.coords[dimension]), device="cpu")
            self._slice_of[dimension] = nowhere.index_put((chosen,), torch.from_numpy(numbers))

    def __len__(self) -> int:
        return prod(map(len, self.coords.values()))

    def masks(self) -> Iterator[Bool[Tensor, "..."]]:
        """The slices of one group, in the result's order."""
        for cell in product(*(range(len(self.coords[d])) for d in self._slice_of)):
            masks = (
                selection.along(self.point, self.layout, DIMENSIONS[d], slice_of == number)
                for (d, slice_of), number in zip(self._slice_of.items(), cell, strict=True)
            )
            yield reduce(torch.logical_and, masks, self.limit)

    def totals(self, x: Tensor) -> Tensor:
        """The sum of `x`, which is shaped like the activation, over each slice of one group."""
        axes = [selection.axis_of(self.point, DIMENSIONS[d]) for d in self._slice_of]
        x = x.where(self.limit.to(x.device), 0).movedim(axes, list(range(len(axes))))
        widest = torch.float64 if x.is_cpu else torch.float32  # not every device has float64
        x = x.reshape(*x.shape[: len(axes)], -1).sum(dim=-1, dtype=widest).cpu().double()
        for axis, (dimension, slice_of) in enumerate(self._slice_of.items()):
            n_slices = len(self.coords[dimension])
            sums = x.new_zeros(*x.shape[:axis], n_slices + 1, *x.shape[axis + 1 :])
            x = sums.index_add(axis, slice_of, x).narrow(axis, 0, n_slices)
        return x.flatten()

    def _labelled(self, dimension: str, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The slice of each chosen position, and each slice's name in the user's terms."""
        places = chosen + selection.start_of(self.point, DIMENSIONS[dimension], self.layout)
        if dimension == "role":
            numbers, roles = pd.factorize(selection.row_roles(self.layout, places))
            return numbers, roles.astype(str)
        labels = places
        if dimension == "token":
            labels = np.array(self.layout.token_labels)[places]
        elif dimension == "row":
            labels = selection.row_ids(self.layout, places)
            if places.min() < self.layout.n_thinking:
                self.row_roles = selection.row_roles(self.layout, places)
        return np.arange(len(chosen)), labels
