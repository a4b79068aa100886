"""Labelled arrays as heat maps and bars. Names go down the side, where there is room for them."""

from collections.abc import Mapping
from math import ceil

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import colormaps
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from hooked_tabular.plots.style import LIGHT_GREY, PALETTE, finish, grid, shortened
from hooked_tabular.sweeps.slices import ABSENT

LINE = 0.16
"""The inches that a name takes."""
MOST_NAMES, MOST_NUMBERS = 200, 16
"""On one axis. Of more, only every nth is written."""
SHARP = 1000
"""The fewest image cells along an axis."""
GROUPS = {"context_row": "label", "row": "test_label"}
"""Rows that have such a coordinate are sorted by it, and marked by their class."""


def heatmaps(
    panels: Mapping[str, xr.DataArray], label: str = "", limits: tuple[float, float] | None = None
) -> Figure:
    """Arrays with two dimensions, the first down the side, on one colour scale.

    The scale is centred on zero unless `limits` are given. Undefined cells are grey. Given the
    coordinates `low` and `high`, a dot marks each cell whose interval does not hold zero.
    """
    arrays = [_grouped(values) for values in panels.values()]
    height, names = _room_for(arrays[0])
    width = float(np.clip(0.28 * arrays[0].shape[1], 2.8, 5.5))
    figure, axes = grid(len(arrays), (width, height), 1.4 + names, share_y=True)
    if limits is None:
        reach = max(abs(x).where(np.isfinite(x)).fillna(0).max().item() for x in arrays) or 1
        colours, limits = colormaps["RdBu"], (-reach, reach)
    else:
        colours = colormaps["cividis"]
    for ax, title, values in zip(axes, panels, arrays, strict=True):
        # Many cells to a pixel are blended, and repeating the few keeps their edges sharp.
        n_down, n_across = values.shape
        fine = values.to_numpy().repeat(ceil(SHARP / n_down), 0).repeat(ceil(SHARP / n_across), 1)
        extent = (-0.5, n_across - 0.5, n_down - 0.5, -0.5)
        image = ax.imshow(fine, colours.with_extremes(bad=LIGHT_GREY), aspect="auto", extent=extent)
        image.set_clim(*limits)
        if "low" in values.coords:
            low, high = (values[end].transpose(*values.dims).to_numpy() for end in ("low", "high"))
            down, across = np.nonzero((low > 0) | (high < 0))
            size = min(12, 400 / max(values.shape))
            ax.scatter(across, down, size, "black", edgecolors="white", linewidths=0.4)
        _mark(ax.xaxis, values, 1)
        _mark(ax.yaxis, values, 0, named=ax.get_subplotspec().is_first_col())  # type: ignore[union-attr]
        ax.tick_params(labeltop=height > 8)
        ax.set_title(title, fontsize=10, parse_math=False)
    bar = figure.colorbar(image, ax=axes, shrink=min(1, 3 / height), anchor=(0, 1))
    bar.set_label(label, parse_math=False)
    return figure


def bars(values: xr.DataArray, title: str, label: str) -> Figure:
    """An array with one dimension, and any interval as the coordinates `low` and `high`."""
    height, names = _room_for(values)
    figure, [ax] = grid(1, (4.5, height), 0.5 + names)
    ax.barh(range(len(values)), values, color=PALETTE[0])
    if "low" in values.coords:
        ax.hlines(range(len(values)), values["low"], values["high"], color="black", linewidth=1)
    ax.axvline(0, color=LIGHT_GREY, linewidth=0.8)
    ax.set_ylim(len(values) - 0.5, -0.5)
    ax.set_xlabel(label, parse_math=False)
    _mark(ax.yaxis, values, 0)
    finish(ax, title)
    return figure


def _is_named(values: xr.DataArray, dimension: object) -> bool:
    by_class = GROUPS.get(str(dimension)) in values.coords
    return not by_class and values[dimension].dtype.kind not in "iuf"


def _room_for(values: xr.DataArray) -> tuple[float, float]:
    """The height of a panel, and the width of the names beside it."""
    if not _is_named(values, values.dims[0]):
        return 3.4, 0.3
    longest = max(len(shortened(name)) for name in values[values.dims[0]].to_numpy())
    return max(3.0, LINE * min(len(values), MOST_NAMES) + 1.1), 0.07 * longest


def _grouped(values: xr.DataArray) -> xr.DataArray:
    for dimension, group in GROUPS.items():
        if dimension in values.dims and group in values.coords:
            codes = pd.factorize(values[group].to_numpy(), sort=True)[0]
            values = values.isel({dimension: codes.argsort(kind="stable")})
    return values


def _mark(axis: Axis, values: xr.DataArray, number: int, named: bool = True) -> None:
    dimension = str(values.dims[number])
    title, group = dimension.replace("_", " "), GROUPS.get(dimension)
    labels, places = values[dimension].to_numpy(), np.arange(values.shape[number], dtype=float)
    most = MOST_NAMES if number == 0 and _is_named(values, dimension) else MOST_NUMBERS
    if group in values.coords:
        title, labels = f"{title}, by label", values[group].to_numpy()
        spans = pd.Series(places).groupby(labels, sort=False).agg(["mean", "max"])
        if len(spans) <= MOST_NUMBERS:
            labels, places = spans.index.to_numpy(), spans["mean"].to_numpy()
            axis.set_ticks(spans["max"].iloc[:-1] + 0.5, minor=True)
            axis.grid(which="minor", color="white", linewidth=1)
    if dimension in ("layer", "head", "neuron", "latent") and ABSENT in labels.tolist():
        labels = np.where(labels == ABSENT, "none", labels.astype(str))
    step = ceil(len(labels) / most)
    texts = [f"{x:.4g}" if isinstance(x, float) else shortened(x) for x in labels[::step]]
    crowded = number == 1 and len(texts) * max(map(len, texts)) > 32
    axis.set_ticks(places[::step], texts, fontsize=8, parse_math=False, rotation=90 * crowded)
    axis.set_label_text(title if named else "")
