"""Activation patching."""

from collections.abc import Iterable, Iterator, Sequence

import torch
import xarray as xr

from hooked_tabular import metrics
from hooked_tabular.components.attention import Attention
from hooked_tabular.components.unembed import Output
from hooked_tabular.core.layout import Rows, Tokens
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.patching.grid import Grid, patches
from hooked_tabular.patching.pair import Direction, Pair, Run
from hooked_tabular.patching.shared_context import beside_one_context
from hooked_tabular.sweeps.runs import (
    SteppedRun,
    batch_size,
    counted,
    find_points,
    in_batches,
    owner,
    watched,
)

WRITTEN = ("hook_z", "hook_out", "hook_write")


@torch.no_grad()
def activation_patch(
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
    progress: bool = True,
) -> xr.DataArray:
    """Run `corrupt` with one slice of `clean` patched in at a time.

    Args:
        site: A hook's name without its layer, such as "sample_attn.hook_z" or
            "row_blocks.mlp.hook_post", or a full name.
        by: Any of "layer", "head", "token", "row" and "neuron". What is not named is patched whole.
        rows: Patch only these rows. On keys and values, rows are context rows.
        tokens: Patch only these tokens.
        direction: "corrupt" runs `clean` with slices of `corrupt` instead.
        recovery: Divide by the gap between the two runs, so that 1 closes it.
        layers: The layers to patch; all by default.

    Returns:
        The patched run's score minus the unpatched one's, against clean's test labels.
    """
    points = find_points(model, site, layers)
    pair = Pair(model, clean, corrupt, direction, metric, reduce, points)
    grid = Grid(pair, points, by, rows, tokens)
    with pair.in_base():
        if not points[0].name.startswith("blocks."):
            outputs = _rerun(pair, grid)
        elif grid.test_rows_only() and len(grid.groups[0]) == 1 and not watched(model):
            outputs = beside_one_context(pair, grid)
        else:
            outputs = _resumed(pair, grid)
        base_score = pair.score(next(outputs))
        if recovery:
            pair.gap(base_score)
        scores = pair.scores(counted(outputs, len(grid), "patches", progress))
    return grid.label(scores - base_score, base_score, recovery, site)


def _rerun(pair: Pair, grid: Grid) -> Iterator[Output]:
    """The base run's output, and then each cell's."""
    model = pair.model
    yield model(pair.inputs)
    for group in grid.groups:
        values = {point: pair.source[point.name] for point in group}
        for mask in grid.masks():
            yield model.run_with_hooks(pair.inputs, patches(values, mask))


def _resumed(pair: Pair, grid: Grid) -> Iterator[Output]:
    """The same in batches, each from the patched block on, reusing what comes before the patch."""
    model, run = pair.model, SteppedRun(pair.model, pair.inputs)
    yield model.resume(run.resid, run.layout, 0)
    size, unwatched = batch_size(model, run.layout), not watched(model)
    for group in grid.groups:
        values = {point: pair.source[point.name] for point in group}
        point, layer, sublayer = group[0], group[0].layer(), owner(model, group[0])
        outputs = [s.hook_out for s in model.blocks[layer].sublayers.values()]
        earlier = outputs[: outputs.index(sublayer.hook_out)] if sublayer else []
        # These patches give what a sublayer or block writes, so that it need not run again.
        direct = unwatched and len(group) == 1 and point.name.endswith(WRITTEN)
        resid, frozen = run.step(layer, earlier + [point] * direct)
        base = frozen.pop(point, None)
        for masks in in_batches(grid.masks(), size):
            mask, layout = torch.cat(masks), run.layout.repeated(len(masks))
            streams = resid.expand(len(masks), -1, -1, -1)
            if base is None:
                with model.hooks(patches(values, mask)):
                    output = model.resume(streams, layout, layer, frozen)
            else:
                patched = torch.where(mask.to(base.device, non_blocking=True), values[point], base)
                if isinstance(sublayer, Attention) and point is sublayer.hook_z:
                    written = {sublayer.hook_out: sublayer.output_of(patched, layout)}
                else:
                    written = {point: patched}
                output = model.resume(streams, layout, layer, frozen | written)
            yield output
