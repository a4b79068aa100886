"""Figures of causal effects over many tables."""

from collections.abc import Iterator, Mapping
from math import ceil
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import BoundaryNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, MaxNLocator, PercentFormatter

from hooked_tabular.plots.style import GREY, LIGHT_GREY, PALETTE, Picture, finish, grid, legend

LINEAR_UP_TO = 2.5
SHAPES = ("o", "s", "^", "D", "v", "P", "X", "*", "<", ">", "p", "d", "h", (4, 1, 0), (6, 1, 0))
"""One for each table. Any further ones are drawn as their numbers."""
EDGE = "#333333"


def effects_scatter(panels: Mapping[str, pd.DataFrame], threshold: float | None = None) -> Figure:
    """TE against DE, coloured by depth, in one titled panel per frame.

    A frame has the columns `layer`, `te` and `de`, and may have `te_error` and `de_error`.
    With `table`, each has a shape of its own. Points that are not `pooled` are hollow.
    """
    side = {1: 5.8, 2: 4.6}.get(len(panels), 3.8)
    figure, axes = grid(len(panels), (side, side + 0.2), 0.9, share_x=True, share_y=True)
    everything = pd.concat(panels.values())
    shapes = _shapes(everything)
    values = np.append(everything[["te", "de"]], [-0.15, 0.15])
    limits = (1.15 * values.min() - 0.05, 1.15 * values.max())
    note = ", logarithmic beyond ±1" if max(map(abs, limits)) > LINEAR_UP_TO else ""
    layers = BoundaryNorm(np.arange(everything["layer"].max() + 2) - 0.5, 256)
    depth = ScalarMappable(layers, colormaps["viridis_r"])
    for ax, (title, points) in zip(axes, panels.items(), strict=True):
        if threshold is not None:
            ax.axvspan(-threshold, threshold, color="#eef1f4", zorder=0)
        if note:
            _compress_tails(ax)
        ax.plot(limits, limits, color=GREY, linestyle="--", linewidth=1, zorder=1)
        errors = points.get("te_error"), points.get("de_error")
        ax.errorbar(points["de"], points["te"], *errors, fmt="none", color="#b4bcc4", linewidth=0.7)
        for shape, pooled, own in _by_table(points, shapes):
            colours = depth.to_rgba(own["layer"].to_numpy())
            fill: dict[str, Any] = {"color": colours, "edgecolors": EDGE, "linewidths": 0.4}
            hollow: dict[str, Any] = {
                "facecolors": "none",
                "edgecolors": colours,
                "linewidths": 1.1,
            }
            ax.scatter(
                own["de"], own["te"], 42, marker=shape, zorder=3, **fill if pooled else hollow
            )
        ax.text(0.97, 0.03, "repair: TE < DE", ha="right", color=GREY, transform=ax.transAxes)
        ax.set(xlim=limits, ylim=limits, xlabel=f"direct effect (DE){note}", box_aspect=1)
        finish(ax, title)
        if ax.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            ax.set_ylabel(f"total effect (TE){note}")
    bar = figure.colorbar(
        depth, ax=axes, label="layer", shrink=0.8, ticks=MaxNLocator(integer=True)
    )
    bar.minorticks_off()
    _name_tables(figure, shapes)
    return figure


def shares(series: Mapping[str, pd.DataFrame]) -> Figure:
    """Grouped bars. A frame has one row per group, and the columns `share`, `low` and `high`."""
    figure = Picture(figsize=(9, 3.4), layout="constrained")
    ax = figure.subplots()
    width = 0.8 / len(series)
    for i, frame in enumerate(series.values()):
        x = np.arange(len(frame)) + (i - (len(series) - 1) / 2) * width
        ax.bar(x, frame["share"], width * 0.92, color=PALETTE[i % len(PALETTE)])
        ax.vlines(x, frame["low"], frame["high"], color="#222222", linewidth=1)
    ax.set_xticks(range(len(frame)), [str(name).replace(" ", "\n", 1) for name in frame.index])
    ax.set_ylabel("share of cases")
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    legend(figure, (bars[0] for bars in ax.containers), list(series), "upper center")
    ax.spines[["top", "right"]].set_visible(False)
    return figure


def compensation_fits(points: pd.DataFrame, fits: pd.DataFrame) -> Figure:
    """CE against DE for each `unit` in the index of `fits`, which has `slope`, `r2` and `eligible`.

    A unit that is not eligible has too little DE to fit, and gets no line. `fits` may have a `name`
    for each panel, and `meets_rule`. Only `pooled` points are drawn, as the fits are of those.
    """
    shapes, n_columns = _shapes(points), min(len(fits), 4 if len(fits) > 6 else 3)
    points = points[points["pooled"]] if "pooled" in points else points
    n_rows = ceil(len(fits) / n_columns)
    size = (max(2.6 * n_columns + 0.5, 6), 2.6 * n_rows + 0.3)
    figure = Picture(figsize=size, layout="constrained")
    for i, (unit, fit) in enumerate(fits.iterrows()):
        ax, own = figure.add_subplot(n_rows, n_columns, i + 1), points[points["unit"] == unit]
        for shape, _, one in _by_table(own, shapes):
            colour = PALETTE[0] if fit["eligible"] else LIGHT_GREY
            ax.scatter(one["de"], one["ce"], 36, colour, marker=shape, zorder=3, ec=EDGE, lw=0.4)
        finding = "DE varies too little to test"
        if fit["eligible"]:
            ends = np.array([own["de"].min(), own["de"].max()])
            ax.plot(ends, own["ce"].mean() + fit["slope"] * (ends - own["de"].mean()), PALETTE[1])
            finding = f"slope {fit['slope']:+.2f}, R² {fit['r2']:.2f}".replace("-", "−")
            finding += ": meets the rule" if fit.get("meets_rule") else ""
        ax.locator_params(nbins=4)
        ax.set(xlabel="direct effect (DE)", ylabel="" if i % n_columns else "compensation (CE)")
        finish(ax, f"{fit.get('name', f'layer {unit}')}\n{finding}")
    drawn = set(points.get("table", ()))
    _name_tables(figure, {name: shape for name, shape in shapes.items() if name in drawn})
    return figure


def _shapes(points: pd.DataFrame) -> dict[Any, Any]:
    names = dict.fromkeys(points.get("table", ()))
    return {name: SHAPES[i] if i < len(SHAPES) else f"${i + 1}$" for i, name in enumerate(names)}


def _by_table(points: pd.DataFrame, shapes: Mapping) -> Iterator[tuple[Any, bool, pd.DataFrame]]:
    """Each table's shape, whether it is pooled, and its points."""
    marked = points.assign(table=points.get("table", ""), pooled=points.get("pooled", True))
    for (name, pooled), own in marked.groupby(["table", "pooled"], sort=False):
        yield shapes.get(name, "o"), bool(pooled), own


def _name_tables(figure: Figure, shapes: Mapping) -> None:
    """A legend under the panels, for which the figure grows."""
    if shapes:
        marks = [Line2D([], [], marker=shape, ls="", color=GREY, ms=7) for shape in shapes.values()]
        n_lines = legend(figure, marks, list(shapes), "lower center")
        figure.set_figheight(figure.get_figheight() + 0.2 * n_lines + 0.1)


def _compress_tails(ax: Axes) -> None:
    """One table with a clean score near zero would otherwise squeeze the others into a corner."""
    for set_scale, axis in ((ax.set_xscale, ax.xaxis), (ax.set_yscale, ax.yaxis)):
        set_scale("symlog", linthresh=1, linscale=1.2)
        ticks = np.array([0.5, 1, 2, 5, 10, 100, 1e3, 1e4, 1e5, 1e6])
        axis.set_major_locator(FixedLocator([*-ticks[::-1], 0, *ticks]))
        axis.set_major_formatter("{x:g}")
