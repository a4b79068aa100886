"""Figures. Each function returns a matplotlib figure and leaves pyplot's state alone."""

from hooked_tabular.plots.depth import curves, heatmaps
from hooked_tabular.plots.effects import compensation_fits, effects_scatter, shares

__all__ = ["compensation_fits", "curves", "effects_scatter", "heatmaps", "shares"]
