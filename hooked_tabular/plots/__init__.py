"""Figures. Each function returns a matplotlib figure and leaves pyplot's state alone.

`effects`, `patching`, `lens`, `probes` and `attention` each take one kind of result. They and the
studies' reports are drawn by the other functions, which take plain frames and arrays.
"""

from hooked_tabular.plots.attending import attention
from hooked_tabular.plots.causal import effects, patching
from hooked_tabular.plots.decoding import PROBE_SERIES, lens, probes
from hooked_tabular.plots.lines import curves
from hooked_tabular.plots.maps import bars, heatmaps
from hooked_tabular.plots.repair import compensation_fits, effects_scatter, shares

__all__ = [
    "PROBE_SERIES",
    "attention",
    "bars",
    "compensation_fits",
    "curves",
    "effects",
    "effects_scatter",
    "heatmaps",
    "lens",
    "patching",
    "probes",
    "shares",
]
