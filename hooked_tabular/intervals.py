"""How far a mean over tables can be trusted."""

from typing import Any

import xarray as xr
from scipy.stats import t as student

from hooked_tabular.errors import InputError
from hooked_tabular.sweeps.stacking import Labelled

__all__ = ["interval", "reach"]

STATISTICS = ("mean", "low", "high", "n")


def reach(error: Any, n: Any, level: float = 0.95) -> Any:
    """How far Student's interval goes to each side of a mean of `n` with this standard error."""
    return error * student.ppf((1 + level) / 2, n - 1)


def interval(result: Labelled, dimension: str = "table", level: float = 0.95) -> Labelled:
    """The mean over tables, with Student's interval for it.

    Each table counts once, whatever its size, and is taken as an independent draw. So average
    over donors or rows first: they are not further tables.

    Returns:
        The same result with `statistic` in place of that dimension: "mean", "low", "high", and
        "n", the number of tables that have a value there. With fewer than two, the ends are NaN.
    """
    if dimension not in getattr(result, "dims", ()):
        raise InputError(f"An interval needs a {dimension!r} dimension. Pass a list of tables.")
    check_level(level)
    if isinstance(result, xr.Dataset):
        varying = [name for name, values in result.items() if dimension in values.dims]
        summaries = {name: interval(result[name], dimension, level) for name in varying}
        return xr.Dataset(summaries, attrs=result.attrs)
    n, mean = result.count(dimension), result.mean(dimension)
    variance = ((result - mean) ** 2).sum(dimension) / (n - 1).where(n > 1)
    side = reach((variance / n) ** 0.5, n, level)
    statistic = xr.DataArray(list(STATISTICS), dims="statistic", name="statistic")
    parts = [mean, mean - side, mean + side, n]
    stacked = xr.concat(parts, statistic, coords="minimal", compat="override")
    return stacked.rename(result.name).assign_attrs(result.attrs)


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise InputError(f"level must be between 0 and 1, such as 0.95, not {level!r}.")
