"""Activation patching."""

from collections.abc import Iterable, Sequence

import torch
import xarray as xr

from hooked_tabular import metrics
from hooked_tabular.layout import Rows, Tokens
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.patching.grid import Grid, patches
from hooked_tabular.patching.pair import Direction, Pair, Run
from hooked_tabular.runs import SteppedRun, find_points, owner, progress_bar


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
    pair = Pair(model, clean, corrupt, direction, metric, reduce)
    grid, scores = Grid(pair, points, by, rows, tokens), []
    with pair.in_base(), progress_bar(len(grid), "patches", progress) as bar:
        run = SteppedRun(model, pair.inputs)
        base_score = pair.score(model.resume(run.resid, run.layout, 0))
        if recovery:
            pair.gap(base_score)
        for group in grid.groups:
            values = {point: pair.source[point.name] for point in group}
            # In `blocks`, resume at the patched block, and reuse the sublayers before the patch.
            resumes = group[0].name.startswith("blocks.")
            if resumes:
                layer, sublayer = group[0].layer(), owner(model, group[0])
                outputs = [s.hook_out for s in model.blocks[layer].sublayers.values()]
                earlier = outputs[: outputs.index(sublayer.hook_out)] if sublayer else []
                resid, frozen = run.step(layer, earlier)
            for mask in grid.masks():
                with model.hooks(patches(values, mask)):
                    output = (
                        model.resume(resid, run.layout, layer, frozen)
                        if resumes
                        else model(pair.inputs)
                    )
                scores.append(pair.score(output))
                bar.update()
    return grid.label(torch.stack(scores) - base_score, base_score, recovery, site)
