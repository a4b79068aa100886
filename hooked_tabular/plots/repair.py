"""Figures of causal effects over many tables."""

from collections.abc import Mapping
from math import ceil

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, MaxNLocator, PercentFormatter

from hooked_tabular.plots.style import GREY, LIGHT_GREY, PALETTE, Picture, finish, grid, legend

LINEAR_UP_TO = 2.5


def effects_scatter(panels: Mapping[str, pd.DataFrame], threshold: float | None = None) -> Figure:
    """TE against DE, coloured by depth, in one titled panel per frame.

    A frame has the columns `layer`, `te` and `de`, and may have `te_error` and `de_error`.
    """
    side = 4.6 if len(panels) < 3 else 3.8
    figure, axes = grid(len(panels), (side, side + 0.2), 0.9, share_x=True, share_y=True)
    everything = pd.concat(panels.values())
    values = np.append(everything[["te", "de"]], [-0.15, 0.15])
    limits = (1.15 * values.min() - 0.05, 1.15 * values.max())
    note = ", logarithmic beyond ±1" if max(map(abs, limits)) > LINEAR_UP_TO else ""
    depth = BoundaryNorm(np.arange(everything["layer"].max() + 2) - 0.5, 256)
    for ax, (title, points) in zip(axes, panels.items(), strict=True):
        if threshold is not None:
            ax.axvspan(-threshold, threshold, color="#eef1f4", zorder=0)
        if note:
            _compress_tails(ax)
        ax.plot(limits, limits, color=GREY, linestyle="--", linewidth=1, zorder=1)
        errors = points.get("te_error"), points.get("de_error")
        ax.errorbar(points["de"], points["te"], *errors, fmt="none", color="#b4bcc4", linewidth=0.7)
        dots = ax.scatter(
            points["de"],
            points["te"],
            c=points["layer"],
            cmap=colormaps["viridis_r"],
            norm=depth,
            s=34,
            edgecolors="#333333",
            linewidths=0.4,
            zorder=3,
        )
        ax.text(0.97, 0.03, "repair: TE < DE", ha="right", color=GREY, transform=ax.transAxes)
        ax.set(xlim=limits, ylim=limits, xlabel=f"direct effect (DE){note}", box_aspect=1)
        finish(ax, title)
        if ax.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            ax.set_ylabel(f"total effect (TE){note}")
    bar = figure.colorbar(dots, ax=axes, label="layer", shrink=0.8, ticks=MaxNLocator(integer=True))
    bar.minorticks_off()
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
    ax.set_ylabel("share of points")
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    legend(figure, (bars[0] for bars in ax.containers), list(series), "upper center")
    ax.spines[["top", "right"]].set_visible(False)
    return figure


def compensation_fits(points: pd.DataFrame, fits: pd.DataFrame) -> Figure:
    """CE against DE for each `unit` in the index of `fits`, which has `slope`, `r2` and `eligible`.

    A unit that is not eligible has too little DE to fit, and is drawn in grey.
    """
    n_columns = min(len(fits), 6)
    n_rows = ceil(len(fits) / n_columns)
    figure = Picture(figsize=(2.1 * n_columns + 0.5, 2.1 * n_rows + 0.6), layout="constrained")
    for i, (unit, fit) in enumerate(fits.iterrows()):
        ax = figure.add_subplot(n_rows, n_columns, i + 1)
        de, ce = (points.loc[points["unit"] == unit, kind] for kind in ("de", "ce"))
        ax.scatter(de, ce, s=18, color=PALETTE[0] if fit["eligible"] else GREY, zorder=3)
        ends = np.array([de.min(), de.max()])
        ax.plot(
            ends,
            ce.mean() + fit["slope"] * (ends - de.mean()),
            color=PALETTE[1] if fit["eligible"] else LIGHT_GREY,
        )
        ax.locator_params(nbins=3)
        ax.tick_params(labelsize=8)
        finish(ax, f"layer {unit}\nslope {fit['slope']:+.2f}, R² {fit['r2']:.2f}")
    figure.supxlabel("direct effect (DE)", fontsize=10)
    figure.supylabel("CE = DE − TE", fontsize=10)
    return figure


def _compress_tails(ax: Axes) -> None:
    """One table with a clean score near zero would otherwise squeeze the others into a corner."""
    for set_scale, axis in ((ax.set_xscale, ax.xaxis), (ax.set_yscale, ax.yaxis)):
        set_scale("symlog", linthresh=1, linscale=1.2)
        ticks = np.array([0.5, 1, 2, 5, 10, 100, 1e3, 1e4, 1e5, 1e6])
        axis.set_major_locator(FixedLocator([*-ticks[::-1], 0, *ticks]))
        axis.set_major_formatter("{x:g}")
