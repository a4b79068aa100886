"""Attribution patching: the first-order estimate of a whole sweep."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import torch
import xarray as xr
from torch import Tensor

from hooked_tabular import metrics
from hooked_tabular.core.hooks import HookPoint
from hooked_tabular.core.layout import Rows, Tokens
from hooked_tabular.errors import InputError
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.patching.grid import Grid
from hooked_tabular.patching.pair import Direction, Pair, Run
from hooked_tabular.sweeps.runs import SteppedRun, Values, find_points, recording
from hooked_tabular.system import memory

Gradients = dict[HookPoint, tuple[Tensor, Tensor]]
"""Each point's value in the base run, and the score's gradient there."""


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
    pair = Pair(model, clean, corrupt, direction, metric, reduce, points)
    grid = Grid(pair, points, by, rows, tokens)
    # Patched together, a later layer overwrites what an earlier one changed, so they do not add.
    points = grid.single_points("Attribution patching")
    totals: dict[HookPoint, Tensor] = {}
    with pair.in_base(), _weights_frozen(model):
        for score, gradients in _backward(pair, points):  # noqa: B007 (the same score each time)
            for point, (base, gradient) in gradients.items():
                totals[point] = grid.totals((pair.source[point.name] - base) * gradient)
    return grid.label(torch.stack([totals[point] for point in points]), score, recovery, site)


def _backward(pair: Pair, points: list[HookPoint]) -> Iterator[tuple[Tensor, Gradients]]:
    """The base score, with each point's value and gradient.

    If the whole graph would not fit in memory, it is built and used one block at a time.
    """
    model, n_layers = pair.model, pair.model.cfg.n_layers
    if not points[0].name.startswith("blocks."):
        with torch.enable_grad(), recording(points) as base:
            score = pair.score(model(pair.inputs, grad=True))
        yield score.detach(), _gradients(score, base)[0]
        return
    first, per_block = points[0].layer(), model.saved_for_backward(model.blocks[0], pair.layouts)
    memory.require(per_block, model.device, "One block's gradients", "Use fewer rows or columns.")
    whole = memory.fits(per_block * (n_layers - first), model.device)
    starts = [first] if whole else list(range(first, n_layers))
    with torch.no_grad():
        run = SteppedRun(model, pair.inputs)
        inputs = [run.step(layer, ())[0] for layer in starts]
    above = None
    for start, stop in reversed(list(pairwise([*starts, n_layers]))):
        x, layers = inputs.pop().detach().requires_grad_(start > first), range(start, stop)
        with torch.enable_grad(), recording(p for p in points if p.layer() in layers) as base:
            if stop == n_layers:
                end = score = pair.score(model.resume(x, run.layout, start, grad=True))
            else:
                end = model.run_blocks(x, run.layout, layers, grad=True)
        gradients, above = _gradients(end, base, above, x if x.requires_grad else None)
        yield score.detach(), gradients


def _gradients(
    end: Tensor, base: Values, above: Tensor | None = None, start: Tensor | None = None
) -> tuple[Gradients, Tensor]:
    """Given the gradient `above` at `end`: that of each value in `base`, and that of `start`."""
    if not end.requires_grad:
        raise InputError("The metric has no gradient, so attribution cannot estimate it.")
    wanted = [*base.values(), *([] if start is None else [start])]
    found = torch.autograd.grad(end, wanted, above, materialize_grads=True)
    return {p: (x.detach(), g) for (p, x), g in zip(base.items(), found, strict=False)}, found[-1]


@contextmanager
def _weights_frozen(model: HookedTabularTransformer) -> Iterator[None]:
    """Autograd then keeps nothing for the weights' gradients."""
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    try:
        model.requires_grad_(False)
        yield
    finally:
        for weight in trainable:
            weight.requires_grad_()
