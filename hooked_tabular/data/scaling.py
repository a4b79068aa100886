"""Numeric preprocessing. Each step is fitted on context rows, column by column."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import nan

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from hooked_tabular.system.devices import in_float64

Cells = Float[Tensor, "*batch row column"]
PerColumn = Float[Tensor, "*batch 1 column"]
Transform = Callable[[Cells], Cells]
Step = Callable[[Cells], Transform]
"""Takes the context rows, and returns the transform fitted to them."""

ROUNDING = 1e-12
"""In standard deviations: what the order of a sum in float64 can change."""
LARGE_OFFSET = 100
"""In standard deviations. Beyond this, float32 would lose more than two of its seven digits."""


@dataclass(frozen=True)
class Recipe:
    """The steps that a family applies, in float64, to the columns and to a regression target."""

    steps: tuple[Step, ...]
    """Each takes the context's cells, and returns the transform that it fitted to them."""
    target: Callable[[Cells], Affine]
    """The same for a regression target, such as `standardise`."""
    reads_gaps: bool = False
    """Whether the network is told which cells are missing, so that gaps alone can inform it."""
    unknown_category: float = nan
    """The code of a category that is missing, or that the context does not have."""


@dataclass(frozen=True, eq=False)
class Affine:
    """A fitted transform, `(x - centre) / scale`, which can be undone."""

    centre: PerColumn
    """What is subtracted from each column."""
    scale: PerColumn
    """What each column is then divided by."""

    def __call__(self, x: Cells) -> Cells:
        return (x - self.centre) / self.scale

    def undo(self, y: Tensor) -> Tensor:
        """For one column. In float64, which keeps a large offset from swallowing the value."""
        return in_float64(y) * self.scale.item() + self.centre.item()


def moments(x: Cells, correction: int = 0) -> tuple[PerColumn, PerColumn]:
    """Mean and standard deviation of the finite cells."""
    finite = x.isfinite()
    count = finite.sum(dim=-2, keepdim=True)
    mean = torch.where(finite, x, 0).sum(dim=-2, keepdim=True) / count.clamp(min=1)
    squares = torch.where(finite, x - mean, 0).square().sum(dim=-2, keepdim=True)
    variance = squares / (count - correction).clamp(min=1)
    # At 0, the root's gradient is infinite.
    return mean, variance.masked_fill(variance == 0, 1).sqrt().masked_fill(variance == 0, 0)


def extremes(x: Cells) -> tuple[PerColumn, PerColumn]:
    """The least and the greatest finite cell."""
    low = torch.where(x.isfinite(), x, torch.inf).amin(dim=-2, keepdim=True)
    return low, torch.where(x.isfinite(), x, -torch.inf).amax(dim=-2, keepdim=True)


def standardise(context: Cells, eps: float = 0.0, if_constant: float = 1.0) -> Affine:
    """Subtract the mean, and divide by the population deviation plus `eps`."""
    mean, std = moments(context)
    return Affine(mean, torch.where(std > 0, std + eps, if_constant))


def standardise_sample(context: Cells, eps: float) -> Affine:
    """`standardise`, with the sample deviation."""
    mean, std = moments(context, correction=1)
    return Affine(mean, std + eps)


def min_max(context: Cells) -> Affine:
    """Map the context's range to [0, 1]."""
    low, high = extremes(context)
    return Affine(low, high - low)


def rescale_extremes(context: Cells, least: float = 1e-9, most: float = 1e12) -> Affine:
    """Give a deviation of 1 to columns whose own is so small or large that a network would lose
    it, to an epsilon or to an overflow. The others stay as the publishers' estimators pass them."""
    low, high = extremes(context)
    std = moments(context)[1]
    extreme = (high > low) & ((std < least) | (std > most)) & (std > 0)
    return Affine(torch.zeros_like(std), torch.where(extreme, std, 1))


def remove_large_offsets(context: Cells) -> Affine:
    """Shift only the columns that float32 would blur, for networks that react to rounding."""
    mean, std = moments(context)
    shift = torch.where(mean.abs() > LARGE_OFFSET * std, extremes(context)[0], 0)
    return Affine(shift, torch.ones_like(shift))


def impute_mean(context: Cells) -> Transform:
    """Fill missing and infinite cells.

    A cell that equals the mean but for rounding is filled too, so that the two tie in any order.
    """
    mean, std = moments(context)
    return partial(_fill_near, value=mean, reach=ROUNDING * std)


def infinite_as_missing(context: Cells) -> Transform:
    """Turn infinite cells into NaN."""
    return partial(_fill, value=nan)


def clip(context: Cells, limit: float) -> Transform:
    """Limit cells to ±`limit`."""
    return partial(torch.clamp, min=-limit, max=limit)


def soft_clip(context: Cells, sigmas: float, least_std: float = 0.0) -> Transform:
    """Compress outliers logarithmically. The bounds come from a second pass without them."""
    mean, std = moments(context, correction=1)
    outliers = (context - mean).abs() > sigmas * std.clamp(min=least_std)
    mean, std = moments(context.masked_fill(outliers, nan), correction=1)
    reach = sigmas * std.clamp(min=least_std)
    return partial(_compress, lower=mean - reach, upper=mean + reach)


def neutralise_single_values(context: Cells) -> Transform:
    """Zero the finite cells of a column whose context holds one value and some gaps.

    Only its gaps can inform a prediction. Some networks count the columns that vary over all rows,
    so another value in one test row would move the predictions for the others.
    """
    low, high = extremes(context)
    return partial(_zero, columns=low >= high)


def _fill(x: Cells, value: PerColumn | float) -> Cells:
    return torch.where(x.isfinite(), x, value)


def _fill_near(x: Cells, value: PerColumn, reach: PerColumn) -> Cells:
    return torch.where(x.isfinite() & ((x - value).abs() > reach), x, value)


def _compress(x: Cells, lower: PerColumn, upper: PerColumn) -> Cells:
    raised = torch.maximum(lower - x.abs().log1p(), x)
    return torch.minimum(upper + raised.abs().log1p(), raised)


def _zero(x: Cells, columns: Bool[Tensor, "*batch 1 column"]) -> Cells:
    return x.masked_fill(columns & x.isfinite(), 0)
