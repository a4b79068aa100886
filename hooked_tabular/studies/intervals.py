"""Means with intervals over repeats, such as seeds or tables."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from hooked_tabular.intervals import reach

Bounds = Mapping[str, tuple[float, float]]

MIN_REPEATS = 4
"""With fewer, an interval says more about their number than about the model."""


def over_repeats(lines: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """The `mean` of `value` for each combination of `by`, with Student's 95% `low` and `high`."""
    summary = lines.groupby(by, sort=False)["value"].agg(["mean", "sem", "count"])
    side = reach(summary["sem"], summary["count"])
    return (
        summary[["mean"]]
        .assign(low=summary["mean"] - side, high=summary["mean"] + side)
        .reset_index()
    )


def supported(lines: pd.DataFrame, by: list[str], bounds: Bounds) -> pd.DataFrame:
    """`over_repeats`, within what each panel's values can be.

    Too few repeats get no interval: `low` and `high` are then their lowest and highest value.
    """
    summary = over_repeats(lines, by)
    seen = lines.groupby(by, sort=False)["value"].agg(["min", "max", "count"]).reset_index()
    enough = seen["count"] >= MIN_REPEATS
    least, most = np.array([bounds.get(panel, (-np.inf, np.inf)) for panel in summary["panel"]]).T
    return summary.assign(
        low=summary["low"].clip(lower=least).where(enough, seen["min"]),
        high=summary["high"].clip(upper=most).where(enough, seen["max"]),
    )


def panels(summary: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """One frame for each `panel`, as `plots.curves` takes them."""
    return {str(name): frame for name, frame in summary.groupby("panel", sort=False)}
