"""Means with intervals over repeats, such as seeds or tables."""

import pandas as pd
from scipy.stats import t as student


def over_repeats(lines: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """The `mean` of `value` for each combination of `by`, with Student's 95% `low` and `high`."""
    summary = lines.groupby(by, sort=False)["value"].agg(["mean", "sem", "count"])
    reach = summary["sem"] * student.ppf(0.975, summary["count"] - 1)
    return (
        summary[["mean"]]
        .assign(low=summary["mean"] - reach, high=summary["mean"] + reach)
        .reset_index()
    )


def panels(summary: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """One frame for each `panel`, as `plots.curves` takes them."""
    return {str(name): frame for name, frame in summary.groupby("panel", sort=False)}
