"""How units go with concepts, from sums that grow with neither the rows nor the tables."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float

from hooked_tabular.sae.concepts import ByCell
from hooked_tabular.system import memory

Activity = Float[np.ndarray, "row token unit"]
SHUFFLES = 19
"""An unrelated concept passes the largest of this many one time in twenty."""
ROUNDING = 1e-10
"""A variance below this share of the mean square is none."""


class Sums(NamedTuple):
    """Over the positions where one concept applies. The first four are about the table's means."""

    product: np.ndarray
    shuffled_product: np.ndarray
    unit_square: np.ndarray
    concept_square: np.ndarray
    n_firing: np.ndarray
    total_when_firing: np.ndarray
    n: np.ndarray
    total: np.ndarray


def table_sums(
    concepts: Mapping[str, ByCell],
    parts: Iterable[tuple[slice, Activity]],
    n_units: int,
    rng: np.random.Generator,
) -> dict[str, Sums]:
    """Given the activity at some of the rows at a time."""
    size = 12 * (SHUFFLES + 10) * sum(n_units + values.size for values in concepts.values())
    memory.require(size, torch.device("cpu"), "Every unit's selectivity", "Use fewer columns.")
    shapes: dict[tuple[int, ...], dict[str, ByCell]] = {}
    for name, values in concepts.items():
        if np.isfinite(values).any():
            shapes.setdefault(values.shape, {})[name] = values
    groups = [_Group(alike, n_units, rng) for alike in shapes.values()]
    for rows, activity in parts:
        powers = activity, activity**2, (activity > 0).astype(float)
        for group in groups:
            group.add(rows, powers)
    return {name: sums for group in groups for name, sums in group.sums().items()}


class _Group:
    """Concepts of one shape. The activity is first summed along any axis that they lack."""

    def __init__(
        self, concepts: Mapping[str, ByCell], n_units: int, rng: np.random.Generator
    ) -> None:
        self.names, values = list(concepts), np.stack(list(concepts.values()), axis=-1)
        self.applies, self.mean = np.isfinite(values), np.nanmean(values, axis=(0, 1))
        varies = np.nanmax(values, axis=(0, 1)) > np.nanmin(values, axis=(0, 1))
        self.centred = np.where(self.applies & varies, values - self.mean, 0)
        self.shuffled = np.zeros((*values.shape, SHUFFLES), np.float32)
        for token, concept in np.ndindex(values.shape[1:]) if len(values) > 1 else ():
            rows = np.flatnonzero(self.applies[:, token, concept])
            copies = np.tile(self.centred[rows, token, concept, None], SHUFFLES)
            self.shuffled[rows, token, concept] = rng.permuted(copies, axis=0)
        self.by_unit = np.zeros((5, len(concepts), n_units))
        self.by_shuffle = np.zeros((len(concepts) * SHUFFLES, n_units), np.float32)
        self.n, self.square = np.zeros((2, len(concepts)))

    def add(self, rows: slice, powers: tuple[Activity, ...]) -> None:
        flat = tuple(axis for axis in (0, 1) if self.applies.shape[axis] == 1)
        x, square, firing = (p.sum(axis=flat).reshape(-1, p.shape[-1]) for p in powers)
        applies, centred, shuffled = (
            (c if 0 in flat else c[rows]).reshape(len(x), -1).T
            for c in (self.applies, self.centred, self.shuffled)
        )
        pairs = (centred, x), (applies, x), (applies, square), (applies, firing), (centred, firing)
        for i, (concept, unit) in enumerate(pairs):
            self.by_unit[i] += concept.astype(float) @ unit
        self.by_shuffle += shuffled @ x.astype(np.float32)
        repeats = np.prod([powers[0].shape[axis] for axis in flat])
        self.n += repeats * applies.sum(axis=1)
        self.square += repeats * (centred**2).sum(axis=1)

    def sums(self) -> dict[str, Sums]:
        product, total, square, n_firing, when_firing = self.by_unit
        shuffled = self.by_shuffle.reshape(len(self.names), SHUFFLES, -1)
        spread = square - total**2 / self.n[:, None]
        spread[spread <= ROUNDING * square] = 0
        spread[self.square == 0] = 0  # a table in which the concept is constant says nothing
        when_firing = when_firing + n_firing * self.mean[:, None]
        if len(self.applies) == 1:  # there are no rows to shuffle
            shuffled[self.square > 0] = np.nan
        parts = product, shuffled, spread, self.square, n_firing, when_firing, self.n
        return {
            name: Sums(*own)
            for name, *own in zip(self.names, *parts, self.n * self.mean, strict=True)
        }


def add(totals: dict[str, Sums], more: Mapping[str, Sums]) -> None:
    for name, sums in more.items():
        totals[name] = Sums(*map(np.add, totals[name], sums)) if name in totals else sums


def result(totals: Mapping[str, Sums], unit: str, n_units: int) -> xr.Dataset:
    """Without the concepts that vary in no table."""
    kept = {name: sums for name, sums in totals.items() if sums.concept_square > 0}

    def stacked(field: str, *shape: int) -> np.ndarray:
        return np.reshape([getattr(sums, field) for sums in kept.values()], (len(kept), *shape)).T

    def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
        return above / np.where(below > 0, below, np.nan)

    norm = np.sqrt(stacked("unit_square", n_units) * stacked("concept_square"))
    shuffled = abs(ratio(stacked("shuffled_product", SHUFFLES, n_units), norm[:, None]))
    when = ratio(stacked("total_when_firing", n_units), stacked("n_firing", n_units))
    variables = {
        "correlation": ((unit, "concept"), ratio(stacked("product", n_units), norm)),
        "when_firing": ((unit, "concept"), when),
        "overall": ("concept", ratio(stacked("total"), stacked("n"))),
        "chance": ("concept", np.fmax.reduce(shuffled, axis=(0, 1))),
    }
    return xr.Dataset(variables, {unit: np.arange(n_units), "concept": np.array([*kept], object)})
