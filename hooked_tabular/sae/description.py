"""What `describe` found, as frames and as a page."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from hooked_tabular.errors import InputError, nearest
from hooked_tabular.sae import concepts, page
from hooked_tabular.sae.sites import Site
from hooked_tabular.system.pages import Page


@dataclass(frozen=True, repr=False, eq=False)
class Description:
    """A dictionary's latents, or an MLP's neurons, in the terms of some tables."""

    site: Site
    """Where the units are, with the rows and tokens that were read."""
    unit: str
    """Either "latent" or "neuron", which is also the name of that dimension and column."""
    top: pd.DataFrame
    """Each unit's largest activations above zero, with their `table`, `row` (its id), `token`,
    `role`, `label` and `prediction`. `columns` are those that the token was embedded from, and
    `place` counts the table's context rows and then its test rows."""
    selectivity: xr.Dataset
    """Over (unit, concept): the `correlation` within tables, and the concept's mean `when_firing`.
    Over concept: its mean `overall`, and as `chance` the largest correlation, of either sign, that
    any unit has with it in 19 shuffles of its rows. Over unit: the `frequency` of firing."""
    n_vectors: int
    """How many vectors were read, over all tables."""
    tables: Any
    """The tables that were read, by name."""
    concept_columns: Mapping[str, Hashable]
    """The column that a concept is about, if there is one."""

    def summary(self) -> pd.DataFrame:
        """A line for each unit, with the concept that it correlates with most, of either sign."""
        frame = self.selectivity["frequency"].to_dataframe()
        frame["largest"] = self.top.groupby(self.unit)["activation"].max()
        correlation = pd.DataFrame(self.selectivity["correlation"].to_pandas()).dropna(how="all")
        best = abs(correlation).idxmax(axis=1) if len(correlation) else pd.Series(dtype=object)
        pairs = {
            name: xr.DataArray(np.asarray(labels), {"pair": best.index.to_numpy()})
            for name, labels in ((self.unit, best.index.astype(int)), ("concept", best))
        }
        found = self.selectivity.sel(pairs).to_dataframe()
        return frame.join(found[["concept", "correlation", "chance", "when_firing", "overall"]])

    def concepts_of(self, unit: int) -> pd.DataFrame:
        """Every concept for one unit, the most correlated first."""
        frame = self.selectivity.sel({self.unit: self._checked(unit)}).to_dataframe()
        return _by_strength(frame)

    def units_for(self, concept: str) -> pd.DataFrame:
        """Every unit for one concept, the most correlated first."""
        if concept not in (known := self.selectivity.indexes["concept"]):
            raise InputError(
                f"No concept {concept!r} varies here. Nearest: {nearest(concept, known)}."
            )
        frame = self.selectivity.sel(concept=concept).to_dataframe()
        return _by_strength(frame).join(frame["frequency"])

    def top_rows(self, unit: int) -> pd.DataFrame:
        """One unit's lines of `top` under "about", beside their rows' cells under "cells"."""
        top = self.top[self.top[self.unit] == self._checked(unit)].reset_index(drop=True)
        parts = [
            self.cells(table).reindex(own["place"]).set_axis(own.index)
            for table, own in top.groupby("table", sort=False, dropna=False)
        ]
        cells = pd.concat(parts).sort_index() if parts else pd.DataFrame()
        cells.columns = cells.columns.to_flat_index()
        about = top.drop(columns=[self.unit, "columns", "place"])
        return pd.concat({"about": about, "cells": cells}, axis=1)

    def cells(self, table: Hashable) -> pd.DataFrame:
        """A table's cells, by `place`."""
        return concepts.cells_of(self.tables[table]).reset_index(drop=True)

    def page(self, units: Iterable[int] | None = None, title: str | None = None) -> Page:
        """A self-contained page on which to browse them. A notebook displays it.

        Args:
            units: By default those that fire, up to the 1,000 most selective.
        """
        chosen = None if units is None else list(dict.fromkeys(map(self._checked, units)))
        return page.render(self, chosen, title)

    def save(self, path: str | Path) -> Path:
        """Write the default page. It replaces an earlier page of this kind, and no other file."""
        return self.page().save(path)

    def __repr__(self) -> str:
        sizes, firing = self.selectivity.sizes, int((self.selectivity["frequency"] > 0).sum())
        return (
            f"Description of {sizes[self.unit]} {self.unit}s at {self.site.name}: {firing} fire on "
            f"{self.n_vectors:,} vectors, beside {sizes['concept']} concepts"
        )

    def _checked(self, unit: int) -> int:
        if unit not in range(n := self.selectivity.sizes[self.unit]):
            raise InputError(f"There is no {self.unit} {unit!r}: they are 0 to {n - 1}.")
        return int(unit)


def _by_strength(frame: pd.DataFrame) -> pd.DataFrame:
    shown = frame[["correlation", "chance", "when_firing", "overall"]]
    return shown.sort_values("correlation", key=abs, ascending=False, kind="stable")
