"""Figures of ablations and of patching."""

from itertools import product
from math import prod

import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from hooked_tabular.errors import InputError
from hooked_tabular.plots.lines import curves
from hooked_tabular.plots.maps import bars, heatmaps
from hooked_tabular.plots.pooling import about, line, pooled

EFFECTS = {"te": "total effect", "de": "direct effect", "ie": "indirect effect"}
DROP = "drop in score"
SIDE_FIRST = ("site", "token", "row", "role", "neuron", "latent", "head", "layer", "test_row")
DOTS = "with a dot where\nthe 95% interval excludes 0"
APART = ("site", "role")
MOST_PANELS = 24


def effects(result: xr.Dataset) -> Figure:
    """The result of `effects.causal_effects`: lines for layers, heat maps for smaller units.

    Donors are averaged. Lines show the 95% interval over tables or, for one table, the donors'
    range.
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
    if "table" in result.dims and "donor" in result.dims:
        series = {name: values.mean("donor") for name, values in series.items()}
    if units := [name for name in ("sublayer", "head") if name in result.dims]:
        panels = {name: pooled(_by_unit(values, units)) for name, values in series.items()}
        return heatmaps(panels, DROP + about(result, DOTS))
    frames = []
    for name, values in series.items():
        if "table" in values.dims:
            frames.append(line(name, values))
            continue
        by_layer = values.to_series().groupby("layer").agg(mean="mean", low="min", high="max")
        frames.append(by_layer.reset_index(names="x").assign(series=name))
    title = f"Each layer ablated by {result.attrs['ablation']}" if result.attrs else ""
    return curves({title + about(result): pd.concat(frames)}, "layer", DROP)


def _by_unit(values: xr.DataArray, units: list[str]) -> xr.DataArray:
    values = values.mean("donor") if "donor" in values.dims else values
    stacked = values.stack(unit=units).transpose(..., "unit", "layer")
    names = [" ".join(map(str, parts)) for parts in stacked["unit"].to_numpy()]
    coords = {units[-1]: names, "layer": stacked["layer"].to_numpy()}
    return xr.DataArray(stacked.to_numpy(), coords, [*stacked.dims[:-2], *coords])


def patching(result: xr.DataArray) -> Figure:
    """The result of activation, attribution or path patching. Only tables are averaged.

    One dimension gives bars, and two a heat map. Of more, each site, each role and each value of
    the shortest others gets a panel.
    """
    dims = [name for name in getattr(result, "dims", ()) if name != "table"]
    if not isinstance(result, xr.DataArray) or not dims or not set(dims) <= set(SIDE_FIRST):
        raise InputError("Expected what a patching function returns, with a dimension to draw.")
    title, label = str(result.name or ""), result.attrs.get("long_name", "")
    values = pooled(result).transpose(*(name for name in SIDE_FIRST if name in dims))
    if "table" in values.coords:  # one of many lacks the others' rows and tokens
        for name in dims:
            values = values.dropna(name, how="all")
    if values.ndim == 1:
        return bars(values, title, label + about(result))
    label += about(result, DOTS)
    if values.ndim == 2:
        return heatmaps({title: values}, label)
    ranked = sorted(
        dims, key=lambda d: (d not in APART, values.sizes[d], -SIDE_FIRST.index(str(d)))
    )
    apart = [name for name in values.dims if name in ranked[:-2]]
    if prod(values.sizes[name] for name in apart) > MOST_PANELS:
        raise InputError(f"That takes more than {MOST_PANELS} panels. Choose some with .sel().")
    panels = {}
    for places in product(*(range(values.sizes[name]) for name in apart)):
        panel = values.isel(dict(zip(apart, places, strict=True)))
        panels[", ".join(_named(name, panel[name].item()) for name in apart)] = panel
    figure = heatmaps(panels, label)
    figure.suptitle(title, fontsize=10)
    return figure


def _named(dimension: object, value: object) -> str:
    return {"site": str(value), "role": f"{value} rows"}.get(str(dimension), f"{dimension} {value}")
