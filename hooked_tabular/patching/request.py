"""What the three kinds of patching share: their arguments, their two runs and their result."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import torch
import xarray as xr
from torch import Tensor

from hooked_tabular import metrics
from hooked_tabular.core import names, selection
from hooked_tabular.core.run import Edit
from hooked_tabular.errors import InputError, check_choice
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.sweeps import Path, Sweep, tables
from hooked_tabular.sweeps.pair import Pair, Side, paired
from hooked_tabular.sweeps.slices import Slices
from hooked_tabular.sweeps.stacking import stack

if TYPE_CHECKING:
    from distributed import Client

Direction = Literal["restore", "corrupt"]
Sides = Side | Iterable[Side] | Mapping[Any, Side]
Corrupt = Sides | Callable[[Any], Side]

LEAST_GAP, LEAST_RELATIVE_GAP = 1e-3, 0.01


def find_sites(
    model: HookedTabularTransformer, site: names.NamesFilter, layers: Iterable[int] | None
) -> dict[str, list[str]]:
    """The full names of each site, in the chosen layers."""
    sites = names.by_site(site, model.points)
    if layers is None:
        return sites
    layers = list(layers)
    if all(names.layer_of(full[0]) is None for full in sites.values()):
        raise InputError(f"{site!r} is outside the blocks, so it has no layer to choose.")
    for label, full in sites.items():
        if names.layer_of(full[0]) is not None:
            wanted = model.check_layers(layers, full[0].partition(".")[0])
            sites[label] = [name for name in full if names.layer_of(name) in wanted]
        if not sites[label]:
            raise InputError(f"layers={layers!r} leaves nothing of {label!r}.")
    return sites


@dataclass(frozen=True)
class Request:
    """Scores are against the clean table's test labels, whichever run is the base."""

    sites: Mapping[str, list[str]]
    one_site: bool
    by: Sequence[str]
    where: selection.Where
    metric: metrics.Metric | None
    reduce: metrics.Reduce
    direction: Direction
    recovery: bool
    progress: bool = False
    path: Path | None = None
    title: str = "{}"

    def on(
        self, model: HookedTabularTransformer, clean: Sides, corrupt: Corrupt, client: Client | None
    ) -> xr.DataArray:
        check_choice("direction", self.direction, ("restore", "corrupt"))
        metrics.check_reduce(self.reduce, model.cfg.task == "classification")
        if self.recovery and self.reduce is None:
            raise InputError("A recovery needs reduced scores, not reduce=None.")
        points = [model.points[full[0]] for full in self.sites.values()]
        for dimension in set(selection.UNITS) & set(self.by):
            if all(selection.find_axis(point, dimension) is None for point in points):
                selection.axis_of(points[0], dimension)  # which refuses it
        sides = paired(clean, corrupt)
        if isinstance(sides, tuple):
            return tables.alone(self._on_pair, model, Pair.of(model, *sides), client)
        pairs = dict(tables.each(lambda _, two: Pair.of(model, *two), model, sides))
        quiet = replace(self, progress=False)
        return stack(
            dict(tables.each(quiet._on_pair, model, pairs, client, self.progress)), "table"
        )

    def one_layer_at_a_time(self, what: str) -> None:
        if "layer" not in self.by and max(map(len, self.sites.values())) > 1:
            raise InputError(
                f'{what} takes one layer at a time: put "layer" in by, or give a full hook name.'
            )

    def changes(
        self, sweep: Sweep, source: Mapping[str, Tensor], sliced: Sequence[Slices], aim: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """The base's score, and for each site the change that each slice makes to it."""
        base = sweep.reduce(sweep.base_scores, self.reduce)
        if self.recovery:
            _gap(base, aim)  # before the work
        variants = (
            {name: Edit(value, mask) for name, value in values.items()}
            for slices in sliced
            for values in ({name: source[name] for name in group} for group in slices.groups)
            for mask in slices.masks()
        )
        sizes = list(map(len, sliced))
        scores = sweep.reduce(sweep.scores(variants, self.progress, sum(sizes)), self.reduce)
        return base, list((scores - base).split(sizes))

    def _on_pair(self, model: HookedTabularTransformer, pair: Pair) -> xr.DataArray:
        source, base = pair if self.direction == "restore" else reversed(pair)
        sweep = Sweep(model, base.table, self.metric, self.path, base.fwd_hooks, pair.clean.table)
        points = [[sweep.run.points[name] for name in full] for full in self.sites.values()]
        sliced = [Slices(ps, sweep.layouts[ps[0].stage], self.by, self.where) for ps in points]
        size = sum(p.nbytes(sweep.layouts[p.stage], model.dtype) for ps in points for p in ps)
        largest = max(p.nbytes(sweep.layouts[p.stage], model.dtype) for ps in points for p in ps)
        # The source's values are stored if they leave most of the memory, and else replayed.
        stored = [p.name for ps in points for p in ps] if sweep.budget.fits(3 * size) else None
        with torch.no_grad():
            output, cache = model.run_with_cache(source.table, stored, fwd_hooks=source.fwd_hooks)
        sweep.budget.reserve(cache.nbytes + (0 if stored else largest), "This sweep")
        aim = sweep.reduce(sweep.score(output)[0], self.reduce)
        score, changes = self.changes(sweep, cache, sliced, aim)
        if self.recovery:
            changes = [change / _gap(score, aim) for change in changes]

        per_row = [] if self.reduce else ["test_row" if "row" in self.by else "row"]
        rows = dict.fromkeys(per_row, model.encode(pair.clean.table).test_ids)
        results = {
            site: _labelled(change, slices, rows).transpose(*self.by, *per_row)
            for site, slices, change in zip(self.sites, sliced, changes, strict=True)
        }
        [site, *_] = results
        result = results[site] if self.one_site else stack(results, "site")
        baselines = {"base_score": score, "source_score": aim}
        return (
            result.rename(self.title.format(site if self.one_site else "sites"))
            .assign_coords({name: (per_row, x.cpu().numpy()) for name, x in baselines.items()})
            .assign_attrs(long_name="share of the gap" if self.recovery else "change in score")
        )


def _labelled(changes: Tensor, slices: Slices, rows: dict[str, Any]) -> xr.DataArray:
    coords = slices.coords | rows
    values = changes.cpu().numpy().reshape([len(labels) for labels in coords.values()])
    result = xr.DataArray(values, coords, list(coords))
    roles = slices.row_roles
    return result if roles is None else result.assign_coords(role=("row", roles))


def too_close(one: float, other: float) -> bool:
    """Whether a share of the gap between two scores would be mostly noise."""
    return not abs(one - other) > max(LEAST_GAP, LEAST_RELATIVE_GAP * max(abs(one), abs(other)))


def _gap(base: Tensor, source: Tensor) -> Tensor:
    """What patching everything would do. A recovery is a share of it."""
    if too_close(base.item(), source.item()):
        raise InputError(
            f"The two runs score {source:.4g} and {base:.4g}, too close for a recovery to mean "
            "anything. Use a stronger corruption, or recovery=False."
        )
    return source - base
