"""Lines over depth."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from hooked_tabular.plots.style import GREY, PALETTE, finish, grid, legend

DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)), (0, (1, 3)), (0, (6, 3)), (0, (3, 1)))
"""One more than there are colours, so that pairs of the two do not repeat."""


def curves(
    panels: Mapping[str, pd.DataFrame],
    xlabel: str,
    ylabel: str,
    floor: float | None = None,
    share_y: bool = True,
) -> Figure:
    """Lines in one titled panel per frame, which has the columns `series`, `x` and `mean`.

    With `low` and `high`, the first series has a band and the others have bars. Numbered series are
    layers: they are coloured by depth, and leave no room for intervals. A value below `floor` is
    drawn at the floor, as a triangle that points down.
    """
    figure, axes = grid(len(panels), (3.3 if len(panels) > 1 else 4.8, 3.1), share_y=share_y)
    names = list(dict.fromkeys(name for frame in panels.values() for name in frame["series"]))
    words = [name for name in names if isinstance(name, str)]
    depths = [name for name in names if name not in words]
    lines, off_scale = {}, {}
    colour: Any
    for ax, (title, frame) in zip(axes, panels.items(), strict=True):
        for name, line in frame.groupby("series", sort=False):
            if name in words:
                i = words.index(str(name))
                colour = "black" if depths else PALETTE[i % len(PALETTE)]
                dashes = DASHES[i % len(DASHES)]
            else:
                colour, dashes = colormaps["viridis_r"]((depths.index(name) + 1) / len(depths)), "-"
            marker = "o" if name == names[0] or len(line) == 1 else None
            shown = line["mean"].clip(lower=floor)
            [lines[name]] = ax.plot(
                line["x"], shown, color=colour, linestyle=dashes, marker=marker, markersize=4
            )
            if (below := shown > line["mean"]).any():
                above = 4 if name == names[0] else 3
                ax.scatter(
                    line["x"][below], shown[below], 45, marker="v", color=colour, zorder=above
                )
                off_scale = {f"below {floor:g}".replace("-", "−"): _triangle()}
            if depths or "low" not in line:
                continue
            if name == names[0]:
                ax.fill_between(
                    line["x"], line["low"], line["high"], color=colour, alpha=0.15, lw=0
                )
            else:
                beside = line["x"] + 0.05 * (names.index(name) - len(names) / 2)
                ax.vlines(beside, line["low"], line["high"], color=colour, alpha=0.5, linewidth=0.8)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        ax.set_xlabel(xlabel)
        finish(ax, title)
    if floor is not None:
        top = max(frame["mean"].max() for frame in panels.values())
        for ax in axes:
            ax.set_ylim(floor - 0.06, max(top, 1) + 0.05)
    figure.supylabel(ylabel, fontsize=10, parse_math=False)
    if len(lines) > 1 or off_scale:
        labels = [str(name) if name in words else f"layer {name}" for name in lines]
        handles = [*lines.values(), *off_scale.values()]
        legend(figure, handles, [*labels, *off_scale], "right upper")
    return figure


def _triangle() -> Line2D:
    return Line2D([], [], marker="v", linestyle="", color=GREY)
