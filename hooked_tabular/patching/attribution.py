"""Attribution patching: the first-order estimate of a whole sweep."""

from collections.abc import Iterable, Sequence

import torch
import xarray as xr

from hooked_tabular import metrics
from hooked_tabular.errors import InputError
from hooked_tabular.layout import Rows, Tokens
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.patching.grid import Grid
from hooked_tabular.patching.pair import Direction, Pair, Run
from hooked_tabular.runs import find_points, recording


def attribution_patch(
    model: HookedTabularTransformer,
    clean: Run,
    corrupt: Run,
    site: str,
    by: str | Sequence[str] = "layer",
    metric: metrics.Metric | None = None,
    reduce: metrics.Reduce = "mean",
    rows: Rows = None,
    tokens: Tokens = None,
    direction: Direction = "restore",
    recovery: bool = False,
    layers: Iterable[int] | None = None,
) -> xr.DataArray:
    """Estimate `activation_patch` as (source − base) · gradient, from one backward pass.

    It takes the same arguments, but one layer at a time. The estimate is good for small
    differences, so confirm the sites that it finds by patching them.
    """
    if reduce is None:
        raise InputError(
            "One backward pass gives the gradient of one number, so reduce cannot be None."
        )
    points = find_points(model, site, layers)
    pair = Pair(model, clean, corrupt, direction, metric, reduce)
    grid = Grid(pair, points, by, rows, tokens)
    # Patched together, a later layer overwrites what an earlier one changed, so they do not add.
    points = grid.single_points("Attribution patching")
    with torch.enable_grad(), pair.in_base(), recording(points) as base:
        score = pair.score(model(pair.inputs, grad=True))
    if not score.requires_grad:
        raise InputError("The metric has no gradient, so attribution cannot estimate it.")
    found = torch.autograd.grad(score, list(base.values()), materialize_grads=True)
    gradients = dict(zip(base, found, strict=True))
    totals = [grid.totals((pair.source[p.name] - base[p].detach()) * gradients[p]) for p in points]
    return grid.label(torch.stack(totals), score.detach(), recovery, site)
