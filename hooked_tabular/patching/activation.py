"""Activation patching."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import xarray as xr

from hooked_tabular import metrics
from hooked_tabular.core import names
from hooked_tabular.core.indices import Rows, Tokens
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.patching.request import Corrupt, Direction, Request, Sides, find_sites
from hooked_tabular.sweeps import Where
from hooked_tabular.sweeps.slices import check_by

if TYPE_CHECKING:
    from distributed import Client


def activation_patch(
    model: HookedTabularTransformer,
    clean: Sides,
    corrupt: Corrupt,
    site: names.NamesFilter,
    by: str | Sequence[str] = "layer",
    metric: metrics.Metric | None = None,
    reduce: metrics.Reduce = "mean",
    rows: Rows = None,
    tokens: Tokens = None,
    direction: Direction = "restore",
    recovery: bool = False,
    layers: Iterable[int] | None = None,
    progress: bool = True,
    client: Client | None = None,
) -> xr.DataArray:
    """Run `corrupt` with one slice of `clean` patched in at a time.

    Args:
        clean: A table, or a list or dict of them, which adds a `table` dimension.
        corrupt: One for each clean table, or a function that makes it from the clean one.
        site: A hook's name without its layer, such as "sample_attn.hook_z", or a full or short
            name. A list adds a `site` dimension.
        by: Any of "layer", "head", "token", "neuron", "latent", and "row" or "role". What is not
            named is patched whole. A site without layers or such units has its value at −1.
        rows: Patch only these rows. On keys and values, rows are context rows.
        tokens: Patch only these tokens.
        direction: "corrupt" runs `clean` with slices of `corrupt` instead.
        recovery: Divide by the gap between the two runs, so that 1 closes it.
        layers: The layers to patch; all by default.
        client: A Dask client, whose workers share out the tables.

    Returns:
        The patched run's score minus the unpatched one's, against clean's test labels. The
        coordinates `base_score` and `source_score` are those of the two unpatched runs.
    """
    sites = find_sites(model, site, layers)
    options = check_by(by), Where(rows, tokens), metric, reduce, direction, recovery, progress
    return Request(sites, names.is_one(site), *options).on(model, clean, corrupt, client)
