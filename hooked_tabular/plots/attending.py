"""Figures of attention."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from hooked_tabular.errors import InputError
from hooked_tabular.plots.maps import bars, heatmaps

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
    first. Rows are sorted by label, and each sublayer gets a panel.
    """
    if not isinstance(result, xr.DataArray) or result.name not in SHOWN:
        raise InputError(f"Expected the result of one of attention.{', .'.join(SHOWN)}.")
    label, *preferred = SHOWN[str(result.name)]
    present = [name for name in preferred if name in result.dims]
    if not present:
        raise InputError(f"None of the dimensions {preferred} is left to draw.")
    drawn, averaged = present[:2], present[2:]
    chosen = [
        f"{n} {result[n].item()}" for n in preferred if n not in present and n in result.coords
    ]
    stage = [name for name in [result.attrs.get("stage")] if name not in (None, "blocks")]
    title = ", ".join(stage + chosen + [f"mean over {' and '.join(averaged)}"] * bool(averaged))
    result = result.mean(averaged) if averaged else result
    parts = result.transpose("sublayer", ...) if "sublayer" in result.dims else [result]
    panels = {_titled(part, title): part.transpose(*drawn) for part in parts}
    if len(drawn) == 1:
        if len(panels) > 1:
            raise InputError("Choose one sublayer with .sel(), or leave a second dimension.")
        [(title, values)] = panels.items()
        return bars(values, title, label)
    # Among many rows, a few very large weights would leave all the others black.
    top = np.quantile(result, 0.995 if "context_row" in drawn else 1)
    if top < result.max():
        label += ", capped"
    return heatmaps(panels, label, (min(0, result.min().item()), top or 1))


def _titled(part: xr.DataArray, title: str) -> str:
    if "sublayer" not in part.coords:
        return title
    return f"{part['sublayer'].item()}\n{title}".strip()
