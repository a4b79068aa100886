"""Results over many tables, as figures draw them."""

import pandas as pd
import xarray as xr

from hooked_tabular.intervals import interval


def pooled(values: xr.DataArray) -> xr.DataArray:
    """The mean over any tables, with its interval as the coordinates `low` and `high`."""
    if "table" not in values.dims:
        return values
    summary = interval(values)
    ends = {end: summary.sel(statistic=end, drop=True).variable for end in ("low", "high")}
    return summary.sel(statistic="mean", drop=True).assign_coords(ends)


def about(result: xr.DataArray | xr.Dataset, marks: str = "95% intervals") -> str:
    """A line to add to a label, which says what was pooled."""
    n_tables = result.sizes.get("table", 0)
    return f"\nmean of {n_tables} tables, {marks}" if n_tables > 1 else ""


def line(name: str, values: xr.DataArray) -> pd.DataFrame:
    """One series for `curves`, from values over one dimension and perhaps over tables."""
    values = pooled(values)
    along = values[values.dims[0]].to_numpy()
    x = along if along.dtype.kind in "iu" else range(len(along))
    ends = {end: values[end].to_numpy() for end in ("low", "high") if end in values.coords}
    return pd.DataFrame({"series": name, "x": x, "mean": values.to_numpy(), **ends})
