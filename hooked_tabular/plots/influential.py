"""Figures of influence."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from hooked_tabular.errors import InputError
from hooked_tabular.plots.maps import bars, heatmaps
from hooked_tabular.plots.pooling import about, pooled
from hooked_tabular.plots.style import GREY, PALETTE, finish, grid, legend, shortened

FOR, AGAINST = PALETTE[0], PALETTE[4]


def influence(result: xr.DataArray, top: int = 20) -> Figure:
    """What `influence.rows` or `influence.columns` returned, at its `top` largest values.

    One score gives signed bars, which are pale where they are estimates. Several test rows give
    a heat map. Over many tables, each column has its mean and an interval.
    """
    known = {"context_row", "column"} & set(getattr(result, "dims", ()))
    if not isinstance(result, xr.DataArray) or result.name != "influence" or len(known) != 1:
        raise InputError("Expected the result of influence.rows or influence.columns.")
    if "table" in result.dims and "context_row" in result.dims:
        raise InputError("Rows belong to one table. Choose it with .sel(table=…).")
    if top < 1:
        raise InputError(f"top must be at least 1, not {top!r}.")
    [dimension], label = known, result.attrs.get("long_name", "influence")
    if over_tables := "table" in result.dims:
        label += about(result)
        result = pooled(result.mean("row") if "row" in result.dims else result)
    result = result.dropna(dimension, how="all")  # those of other tables
    if "row" in result.dims:
        result = result.dropna("row", how="all")
        result = result.squeeze("row") if result.sizes["row"] == 1 else result
    n_all = result.sizes[dimension]
    size = abs(result).mean("row") if "row" in result.dims else abs(result)
    result = result.isel({dimension: np.argsort(-size.to_numpy(), kind="stable")[:top]})
    what = f"{dimension.replace('_', ' ')}s"
    title = f"The {top} most influential of {n_all:,} {what}" if n_all > top else f"All {what}"
    if over_tables:
        return bars(result.sortby(-result), title, label)
    if "row" not in result.dims:
        return _signed_bars(
            result.sortby(-result), dimension, f"{title}\n{_subject(result)}", label
        )
    named = xr.DataArray(
        result.transpose(dimension, "row").to_numpy(),
        {what: _names(result, dimension), "test row": result["row"].to_numpy().astype(str)},
    )
    return heatmaps({title: named}, label)


def _signed_bars(result: xr.DataArray, dimension: str, title: str, label: str) -> Figure:
    names, values = _names(result, dimension), result.to_numpy()
    exact = np.broadcast_to(result.coords.get("exact", True), values.shape).astype(bool)
    width = 0.6 + 0.07 * max(map(len, names))
    figure, [ax] = grid(1, (5.2, max(2.6, 0.21 * len(values) + 1.6)), width)
    reach = 1.1 * np.abs(values[np.isfinite(values)]).max(initial=0) or 1
    drawn = ax.barh(range(len(values)), values.clip(-reach, reach))
    for bar, value, is_exact in zip(drawn, values, exact, strict=True):
        bar.set(
            color=FOR if value > 0 else AGAINST, alpha=1 if is_exact or not exact.any() else 0.4
        )
    ax.bar_label(drawn, [f"{value:.2g}" for value in values], padding=2, fontsize=7)
    ax.set_yticks(range(len(values)), names, fontsize=8, parse_math=False)
    ax.set_xlabel(label + ("" if exact.any() else ", estimated"), parse_math=False)
    ax.use_sticky_edges = False
    ax.margins(x=0.14)
    ax.set_ylim(len(values) - 0.4, -0.6)
    ax.axvline(0, color=GREY, linewidth=0.8)
    finish(ax, title.strip())
    keys = {"raises it": Patch(color=FOR), "lowers it": Patch(color=AGAINST)}
    if exact.any() and not exact.all():
        keys["pale: estimated"] = Patch(color=GREY, alpha=0.4)
    legend(figure, keys.values(), list(keys), "upper center")
    return figure


def _names(result: xr.DataArray, dimension: str) -> list[str]:
    names = list(map(shortened, result[dimension].to_numpy()))
    if "label" in result.coords:
        return [f"{n} ({_written(y)})" for n, y in zip(names, result["label"].values, strict=True)]
    dropped = np.broadcast_to(result.coords.get("dropped", False), len(names))
    return [
        f"{name} (dropped)" if gone else name for name, gone in zip(names, dropped, strict=True)
    ]


def _subject(result: xr.DataArray) -> str:
    """The test row, and which class the score belongs to."""
    of = result.attrs.get("of")
    if "prediction" not in result.coords:
        return f"scoring the test rows' {of}s" if of else ""
    row, prediction = shortened(result["row"].item()), _written(result["prediction"].item())
    text = f"test row {row}: predicted {prediction}"
    if "test_label" in result.coords:
        text += f", is {_written(result['test_label'].item())}"
    return f"{text}; scoring its {of}" if of else text


def _written(label: object) -> str:
    return f"{label:.5g}" if isinstance(label, float | np.floating) else shortened(label)
