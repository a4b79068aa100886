"""Direct attribution: how much of each test row's score each sublayer or head wrote."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Literal

import torch
import xarray as xr

from hooked_tabular import metrics
from hooked_tabular.core.run import require_gradients
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.errors import check_choice
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.sweeps.tables import Tables, over_tables

if TYPE_CHECKING:
    from distributed import Client

HEAD = "<head>"


def direct_attribution(
    model: HookedTabularTransformer,
    table: Tables,
    unit: Literal["sublayer", "head"] = "sublayer",
    metric: metrics.Metric | None = None,
    progress: bool = True,
    client: Client | None = None,
) -> xr.DataArray:
    """Each part of the head's input, times the score's gradient there; over (component, row).

    The parts are those of `cache.decompose_resid(apply_ln=True)`. Most heads are MLPs, so what is
    attributed is the head's tangent at the input that it got. The component "<head>" is what the
    tangent leaves over, which makes the components sum to the score. Where the head and the metric
    are linear, it is only the head's bias. Where the head attends to context rows, what a component
    wrote into those counts too.

    A list or dict of tables adds a `table` dimension, and `client` shares them out over Dask.
    """
    check_choice("unit", unit, ("sublayer", "head"))
    require_gradients()
    return over_tables(partial(_attribute, unit, metric), model, table, client, progress)


def _attribute(
    unit: str, metric: metrics.Metric | None, model: HookedTabularTransformer, inputs: Inputs
) -> xr.DataArray:
    score = metrics.scorer(model, inputs, metric)
    _, run = model.start(inputs)
    n_read = model.unembed.n_rows_read(run.layout)
    with torch.no_grad():
        _, cache = model.run_with_cache(inputs, rows=slice(-n_read, None), tokens="label")
    parts, names = cache.decompose_resid(apply_ln=True, by_head=unit == "head", return_labels=True)
    # Recording a pattern avoids the fused attention kernels, which have no second derivative.
    run, _ = run.recording(n for n, p in model.unembed.points.items() if p.kind == "pattern")
    with torch.enable_grad():
        read = cache["unembed.hook_in"][:, :, 0].requires_grad_()
        scores = score(model.unembed.read_out(read, run))
        weights = torch.ones_like(scores, requires_grad=True)
        [gradient] = torch.autograd.grad(scores, read, weights, create_graph=True)
    if n_read == inputs.n_test:  # a row's score reads that row alone
        shares = (parts[:, 0, :, 0] * gradient[0].detach()).sum(dim=-1)
    else:  # the gradient is linear in the weights, so this is each score's slope along each part
        slopes = (torch.autograd.grad(gradient, weights, p[:, :, 0], True)[0] for p in parts)
        shares = torch.cat(list(slopes))
    shares = shares.cpu().double()
    shares = torch.cat([shares, scores.detach().cpu() - shares.sum(dim=0)])
    coords = {"component": [*names, HEAD], "row": inputs.test_ids}
    return xr.DataArray(shares.numpy(), coords, list(coords), "direct_attribution")
