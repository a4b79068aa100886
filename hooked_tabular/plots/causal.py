"""Figures of ablations and of patching."""

import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from hooked_tabular.errors import InputError
from hooked_tabular.plots.lines import curves
from hooked_tabular.plots.maps import bars, heatmaps

EFFECTS = {"te": "total effect", "de": "direct effect", "ie": "indirect effect"}
DROP = "drop in score"
SIDE_FIRST = ("token", "row", "neuron", "head", "layer", "test_row")
MOST_PANELS = 24


def effects(result: xr.Dataset) -> Figure:
    """The result of `effects.causal_effects`: lines for layers, heat maps for smaller units.

    Donors are averaged, and on lines their range is marked.
    """
    kinds = [kind for kind in EFFECTS if isinstance(result, xr.Dataset) and kind in result]
    if not kinds or "layer" not in result.dims:
        raise InputError("Expected what causal_effects returns, with its layer dimension.")
    if "row" in result.dims:
        raise InputError("Effects are differences of reduced scores: call effects.reduce_rows.")
    series = {}
    for kind in kinds:
        if "freeze" in result[kind].dims:
            for one in result[kind].transpose("freeze", ...):
                series[f"{EFFECTS[kind]}, {one['freeze'].item()} frozen"] = one
        else:
            series[EFFECTS[kind]] = result[kind]
    if units := [name for name in ("sublayer", "head") if name in result.dims]:
        return heatmaps({name: _by_unit(x, units) for name, x in series.items()}, DROP)
    frames = []
    for name, values in series.items():
        by_layer = values.to_series().groupby("layer").agg(mean="mean", low="min", high="max")
        frames.append(by_layer.reset_index(names="x").assign(series=name))
    title = f"Each layer ablated by {result.attrs['ablation']}" if result.attrs else ""
    return curves({title: pd.concat(frames)}, "layer", DROP)


def _by_unit(values: xr.DataArray, units: list[str]) -> xr.DataArray:
    values = values.mean("donor") if "donor" in values.dims else values
    table = values.stack(unit=units).transpose("unit", "layer")
    names = [" ".join(map(str, parts)) for parts in table["unit"].to_numpy()]
    coords = {units[-1]: names, "layer": table["layer"].to_numpy()}
    return xr.DataArray(table.to_numpy(), coords, list(coords))


def patching(result: xr.DataArray) -> Figure:
    """The result of activation, attribution or path patching. Nothing is averaged.

    One dimension gives bars, two a heat map, and three a heat map for each value of the shortest.
    """
    known = isinstance(result, xr.DataArray) and set(result.dims) <= set(SIDE_FIRST)
    if not known or not 1 <= result.ndim <= 3:
        raise InputError(
            "Expected what a patching function returns, with one to three dimensions. "
            "Choose among more with .sel()."
        )
    title, label = str(result.name or ""), result.attrs.get("long_name", "")
    result = result.transpose(*(name for name in SIDE_FIRST if name in result.dims))
    if result.ndim == 1:
        return bars(result, title, label)
    if result.ndim == 2:
        return heatmaps({title: result}, label)
    shortest = min(reversed(result.dims), key=result.sizes.__getitem__)
    if result.sizes[shortest] > MOST_PANELS:
        raise InputError(f"That takes more than {MOST_PANELS} panels. Choose some with .sel().")
    panels = {f"{shortest} {x[shortest].item()}": x for x in result.transpose(shortest, ...)}
    figure = heatmaps(panels, label)
    figure.suptitle(title, fontsize=10)
    return figure
