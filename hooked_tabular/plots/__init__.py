"""Figures. Each function returns a matplotlib figure and leaves pyplot's state alone.

A function that is named after an analysis takes its result, for one table or many. Those figures
and the studies' reports are drawn by the other functions, which take plain frames and arrays.
"""

from hooked_tabular.plots.attending import attention
from hooked_tabular.plots.causal import effects, patching
from hooked_tabular.plots.decoding import PROBE_SERIES, lens, probes
from hooked_tabular.plots.influential import influence
from hooked_tabular.plots.lines import curves
from hooked_tabular.plots.maps import bars, heatmaps
from hooked_tabular.plots.mechanisms import circuit, faithfulness
from hooked_tabular.plots.repair import compensation_fits, effects_scatter, shares
from hooked_tabular.plots.streams import attribution, representations

__all__ = [
    "PROBE_SERIES",
    "attention",
    "attribution",
    "bars",
    "circuit",
    "compensation_fits",
    "curves",
    "effects",
    "effects_scatter",
    "faithfulness",
    "heatmaps",
    "influence",
    "lens",
    "patching",
    "probes",
    "representations",
    "shares",
]
