"""Figures of what the stream is made of, and of how it changes with depth."""

import xarray as xr
from matplotlib.figure import Figure

from hooked_tabular.errors import InputError
from hooked_tabular.plots.decoding import DEPTH
from hooked_tabular.plots.lines import curves
from hooked_tabular.plots.maps import bars
from hooked_tabular.plots.pooling import about, line, pooled


def attribution(result: xr.DataArray) -> Figure:
    """The result of `attribution.direct_attribution`, as each component's mean over test rows."""
    if not isinstance(result, xr.DataArray) or "component" not in result.dims:
        raise InputError("Expected what direct_attribution returns, with its component dimension.")
    title = "Direct attribution, mean over rows" if "row" in result.dims else "Direct attribution"
    values = result.mean("row") if "row" in result.dims else result
    return bars(pooled(values), title, "part of the score" + about(result))


def representations(result: xr.Dataset) -> Figure:
    """The result of `representations.measure`: each measure by depth.

    For the likeness of every pair of depths, pass `cosine` or `cka` to `heatmaps`.
    """
    if not isinstance(result, xr.Dataset) or not {"cosine", "depth"} <= set(result.variables):
        raise InputError("Expected what representations.measure returns.")
    last = result.isel(other_depth=-1, drop=True)
    titles = {
        "cosine": "Cosine with the last depth",
        "cka": "CKA with the last depth",
        "effective_rank": "Effective rank",
        "separation": "Separation of the classes",
    }
    panels = {title: line("", last[name]) for name, title in titles.items() if name in last}
    return curves(panels, DEPTH, about(result).strip(), share_y=False)
