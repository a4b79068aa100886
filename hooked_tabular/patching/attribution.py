"""Attribution patching: the first-order estimate of a whole sweep."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import xarray as xr
from torch import Tensor

from hooked_tabular import metrics
from hooked_tabular.core import names
from hooked_tabular.core.indices import Rows, Tokens
from hooked_tabular.errors import InputError
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.patching.request import Corrupt, Direction, Request, Sides, find_sites
from hooked_tabular.sweeps import Edit, Sweep, Where
from hooked_tabular.sweeps.slices import Slices, check_by
from hooked_tabular.system.progress import progress_bar

if TYPE_CHECKING:
    from distributed import Client


def attribution_patch(
    model: HookedTabularTransformer,
    clean: Sides,
    corrupt: Corrupt,
    site: names.NamesFilter,
    by: str | Sequence[str] = "layer",
    metric: metrics.Metric | None = None,
    reduce: metrics.Reduce = "mean",
    rows: Rows = None,
    tokens: Tokens = None,
    direction: Direction = "restore",
    recovery: bool = False,
    layers: Iterable[int] | None = None,
    steps: int = 1,
    progress: bool = True,
    client: Client | None = None,
) -> xr.DataArray:
    """Estimate `activation_patch` as (source − base) · gradient, from one backward pass.

    It takes the same arguments, but one layer at a time. The estimate is good for small
    differences, so confirm the sites that it finds by patching them.

    Args:
        steps: With more than 1, the gradient is the mean over that many even steps between
            the base's value and the source's. That sees effects whose slope at the base is flat,
            and a layer's slices then sum to about the effect of patching them all. It costs
            `steps` backward passes for each layer, however many slices there are.
    """
    if not isinstance(steps, int) or steps < 1:
        raise InputError(f"steps must be a whole number, at least 1, not {steps!r}.")
    sites = find_sites(model, site, layers)
    options = check_by(by), Where(rows, tokens), metric, reduce, direction, recovery, progress
    request = _Estimate(sites, names.is_one(site), *options, steps=steps)
    # Patched together, a later layer overwrites what an earlier one changed, so they do not add.
    request.one_layer_at_a_time("Attribution patching")
    return request.on(model, clean, corrupt, client)


@dataclass(frozen=True)
class _Estimate(Request):
    steps: int = 1

    def changes(
        self, sweep: Sweep, source: Mapping[str, Tensor], sliced: Sequence[Slices], aim: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        slices_of = {name: slices for slices in sliced for [name] in slices.groups}
        totals = {}
        if self.steps == 1:
            for name, value, gradient, base in sweep.gradients(list(slices_of), self.reduce):  # noqa: B007 (the same score each time)
                totals[name] = slices_of[name].totals((source[name] - value) * gradient)
        else:
            base = sweep.reduce(sweep.base_scores, self.reduce)
            with progress_bar(len(slices_of), "layers", self.progress) as bar:
                for name in sorted(slices_of, key=sweep.order.place.__getitem__):
                    totals[name] = self._integrated(sweep, name, source[name], slices_of[name])
                    bar.update()
        return base, [torch.cat([totals[name] for [name] in slices.groups]) for slices in sliced]

    def _integrated(self, sweep: Sweep, name: str, source: Tensor, slices: Slices) -> Tensor:
        """By the midpoint rule."""
        value = sweep.values(name)[name]
        total = torch.zeros_like(value)
        for step in range(self.steps):
            variant = {name: Edit(source, slices.limit * ((step + 0.5) / self.steps))}
            for slope in sweep.gradients(name, self.reduce, variant):
                total += slope.gradient
        return slices.totals((source - value) * total / self.steps)
