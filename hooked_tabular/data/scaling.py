"""Numeric preprocessing. Each step is fitted on context rows, in float64, column by column."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from jaxtyping import Float

Cells = Float[np.ndarray, "row column"]
PerColumn = Float[np.ndarray, " column"]
Transform = Callable[[Cells], Cells]
Step = Callable[[Cells], Transform]
"""Takes the context rows, and returns the transform fitted to them."""


@dataclass(frozen=True)
class Recipe:
    """The steps that a family applies to the columns, and to a regression target."""

    steps: tuple[Step, ...]
    target: Callable[[Cells], Affine]


@dataclass(frozen=True, eq=False)
class Affine:
    centre: PerColumn
    scale: PerColumn

    def __call__(self, x: Cells) -> Cells:
        return (x - self.centre) / self.scale


def moments(x: Cells, ddof: int = 0) -> tuple[PerColumn, PerColumn]:
    """Mean and standard deviation of the finite cells."""
    finite = np.ma.masked_invalid(x)
    return finite.mean(axis=0).filled(0), finite.std(axis=0, ddof=ddof).filled(0)


def standardise(context: Cells) -> Affine:
    """Zero mean and unit variance, so that large offsets and tiny scales survive float32."""
    mean, std = moments(context)
    return Affine(mean, np.where(std > 0, std, 1))


def soft_clip(context: Cells, sigmas: float) -> Transform:
    """Compress outliers logarithmically. The bounds come from a second pass without them."""
    mean, std = moments(context, ddof=1)
    mean, std = moments(np.where(abs(context - mean) > sigmas * std, np.nan, context), ddof=1)
    return partial(_compress, lower=mean - sigmas * std, upper=mean + sigmas * std)


def _compress(x: Cells, lower: PerColumn, upper: PerColumn) -> Cells:
    raised = np.maximum(lower - np.log1p(abs(x)), x)
    return np.minimum(upper + np.log1p(abs(raised)), raised)


def neutralise_single_values(context: Cells) -> Transform:
    """Zero the finite cells of a column whose context holds one value and some gaps.

    Only its gaps can inform a prediction. Some networks count the columns that vary over all rows,
    so another value in one test row would move the predictions for the others.
    """
    finite = np.ma.masked_invalid(context)
    return partial(_zero, columns=(finite.min(axis=0) == finite.max(axis=0)).filled(True))


def _zero(x: Cells, columns: np.ndarray) -> Cells:
    return np.where(columns & np.isfinite(x), 0.0, x)
