"""Figures of attention."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from hooked_tabular.errors import InputError
from hooked_tabular.plots.maps import bars, heatmaps
from hooked_tabular.plots.pooling import about, pooled

SHOWN = {
    "attended_rows": ("weight", "row", "context_row", "head", "layer"),
    "column_attention": ("weight", "token", "layer", "head", "row"),
    "label_vote": ("vote", "row", "label", "layer", "head"),
    "entropy": ("entropy, nats", "head", "layer"),
}
"""For each kind of result, what its values are, and its dimensions in the order of preference."""


def attention(result: xr.DataArray) -> Figure:
    """What `attended_rows`, `column_attention`, `label_vote` or `entropy` returned, or a part.

    Two dimensions are drawn and the rest are averaged, as the title says; choose with `.sel()`
    first. Rows are sorted by label, and each sublayer gets a panel. Of many tables, rows are
    averaged first, and further panels show how far the 95% interval reaches from the mean.
    """
    if not isinstance(result, xr.DataArray) or result.name not in SHOWN:
        raise InputError(f"Expected the result of one of attention.{', .'.join(SHOWN)}.")
    label, *preferred = SHOWN[str(result.name)]
    if "table" in result.dims and "context_row" in result.dims:
        raise InputError("Rows belong to one table. Choose it with .sel(table=…).")
    present = [name for name in preferred if name in result.dims]
    drawn = [name for name in present if name != "row" or "table" not in result.dims][:2]
    if not drawn:
        raise InputError(f"None of the dimensions {preferred} is left to draw.")
    stage = result.attrs.get("stage", "blocks")
    said = [] if stage == "blocks" else [stage]
    said += [
        f"{n} {result[n].item()}" for n in preferred if n not in present and n in result.coords
    ]
    if averaged := [name for name in present if name not in drawn]:
        said.append(f"mean over {' and '.join(averaged)}")
        result = result.mean(averaged)
    for name in drawn:  # one of many tables lacks the others' rows and tokens
        result = result.dropna(name, how="all")
    label += about(result, "95% intervals" if len(drawn) == 1 else "each counted once")
    result = pooled(result)
    parts = result.transpose("sublayer", ...) if "sublayer" in result.dims else [result]
    panels = {_titled(part, ", ".join(said)): part.transpose(*drawn) for part in parts}
    if len(drawn) == 1:
        if len(panels) > 1:
            raise InputError("Choose one sublayer with .sel(), or leave a second dimension.")
        [(title, values)] = panels.items()
        return bars(values, title, label)
    for title, values in list(panels.items()):
        if "high" in values.coords:
            panels[title] = values.drop_vars(["low", "high"])
            reach = panels[title].copy(data=(values["high"] - values).transpose(*drawn))
            panels[_titled(values, "reach of the 95% interval")] = reach
    # Among many rows, a few very large weights would leave all the others black.
    top = np.nanquantile(result, 0.995 if "context_row" in drawn else 1)
    if top < result.max():
        label += ", capped"
    return heatmaps(panels, label, (min(0, result.min().item()), top or 1))


def _titled(part: xr.DataArray, title: str) -> str:
    if "sublayer" not in part.coords:
        return title
    return f"{part['sublayer'].item()}\n{title}".strip()
