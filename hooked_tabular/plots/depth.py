"""Figures of quantities over depth."""

from collections.abc import Mapping
from math import ceil
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hooked_tabular.plots.style import PALETTE, finish

DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)), (0, (1, 3)), (0, (6, 3)))


def curves(
    panels: Mapping[str, pd.DataFrame],
    xlabel: str,
    ylabel: str,
    floor: float | None = None,
    share_y: bool = True,
) -> Figure:
    """Lines with intervals, in one titled panel per frame (`series`, `x`, `mean`, `low`, `high`).

    The first series has a band and the others have bars. Numbered series are layers: they are
    coloured by depth, and leave no room for intervals. Values below `floor` run off the axes.
    """
    figure, axes = _grid(len(panels), share_y)
    names = list(dict.fromkeys(name for frame in panels.values() for name in frame["series"]))
    words = [name for name in names if isinstance(name, str)]
    depths = [name for name in names if name not in words]
    lines = {}
    colour: Any
    for ax, (title, frame) in zip(axes, panels.items(), strict=True):
        for name, line in frame.groupby("series", sort=False):
            if name in words:
                i = words.index(str(name))
                colour, dashes = (
                    "black" if depths else PALETTE[i % len(PALETTE)],
                    DASHES[i % len(DASHES)],
                )
            else:
                colour, dashes = colormaps["viridis_r"]((depths.index(name) + 1) / len(depths)), "-"
            marker = "o" if name == names[0] else None
            [lines[name]] = ax.plot(
                line["x"], line["mean"], color=colour, linestyle=dashes, marker=marker, markersize=4
            )
            if name == names[0] and not depths:
                ax.fill_between(
                    line["x"], line["low"], line["high"], color=colour, alpha=0.15, lw=0
                )
            elif not depths:
                beside = line["x"] + 0.05 * (names.index(name) - len(names) / 2)
                ax.vlines(beside, line["low"], line["high"], color=colour, alpha=0.5, linewidth=0.8)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.set_xlabel(xlabel)
        finish(ax, title)
    if floor is not None:
        top = max(frame["mean"].max() for frame in panels.values())
        for ax in axes:
            ax.set_ylim(floor, max(top, 1) + 0.05)
    figure.supylabel(ylabel, fontsize=10)
    if len(lines) > 1:
        labels = [name if name in words else f"layer {name}" for name in lines]
        legend = figure.legend(
            lines.values(),
            labels,
            loc="outside right upper",
            frameon=False,
            ncols=ceil(len(lines) / 13),
            fontsize=9,
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure


def heatmaps(panels: Mapping[str, xr.DataArray]) -> Figure:
    """Square tables of values up to 1, such as similarities. Undefined cells are grey."""
    figure, axes = _grid(len(panels), share_y=False)
    for ax, (title, values) in zip(axes, panels.items(), strict=True):
        colours = colormaps["cividis"].with_extremes(bad="#e4e7ea")
        image = ax.imshow(
            values, cmap=colours, vmin=min(0, np.nanmin(values)), vmax=1, origin="lower"
        )
        figure.colorbar(image, ax=ax, shrink=0.85)
        for axis, name in zip((ax.yaxis, ax.xaxis), values.dims, strict=True):
            axis.set_major_locator(MaxNLocator(integer=True))
            axis.set_label_text(str(name).replace("_", " "))
        ax.set_title(title, fontsize=10, parse_math=False)
    return figure


def _grid(n_panels: int, share_y: bool) -> tuple[Figure, list[Axes]]:
    n_columns = 2 if n_panels == 4 else min(n_panels, 3)
    n_rows = ceil(n_panels / n_columns)
    figure = Figure(figsize=(3.3 * n_columns + 2, 3.1 * n_rows), layout="constrained")
    axes = list(figure.subplots(n_rows, n_columns, sharey=share_y, squeeze=False).ravel())
    for unused in axes[n_panels:]:
        unused.remove()
    return figure, axes[:n_panels]
