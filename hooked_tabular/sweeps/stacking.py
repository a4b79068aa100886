"""Joining labelled results whose labels may differ."""

from collections.abc import Hashable, Iterable, Mapping
from math import prod
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
import xarray as xr

from hooked_tabular.errors import InputError, some
from hooked_tabular.system import memory

Labelled = TypeVar("Labelled", xr.DataArray, xr.Dataset)

IN_ORDER = ("layer", "head", "neuron", "latent", "depth")
"""Dimensions that stay sorted. Other labels keep the order in which they first appear."""


def stack(results: Mapping[Any, Labelled], dimension: str) -> Labelled:
    """The results along a new first dimension, with NaN where one lacks a label.

    Their other coordinates, such as baselines, get that dimension too.
    """
    parts = list(results.values())
    shared = set.intersection(*(set(part.coords) for part in parts))
    parts = [part.drop_vars(set(part.coords) - shared) for part in parts]
    for name in shared:  # text beside numbers could not be sorted or saved
        if len({_sort_of(part[name].to_numpy()) for part in parts}) > 1:
            parts = [part.assign_coords({name: part[name].astype(str)}) for part in parts]
    labels = {d: _union(d, [part.indexes[d] for part in parts]) for d in parts[0].indexes}
    changed = {d: union for d, union in labels.items() if union is not None}
    if changed:
        growth = prod(len(union) / parts[0].sizes[d] for d, union in changed.items())
        memory.require(
            int(2 * len(parts) * parts[0].nbytes * growth),
            torch.device("cpu"),
            f"A result with every {dimension}'s {some(changed)}",
            f"Take one {dimension} at a time.",
        )
        text = {name: "" for name in shared if _sort_of(parts[0][name].to_numpy()) == "text"}
        parts = [part.reindex(changed, fill_value=text) for part in parts]
    keys = pd.Index(list(results), name=dimension, tupleize_cols=False)
    options: dict = {"data_vars": "all"} if isinstance(parts[0], xr.Dataset) else {}
    return xr.concat(
        parts, keys, coords="all", join="override", combine_attrs="drop_conflicts", **options
    )


def _sort_of(labels: np.ndarray) -> str:
    sort = pd.api.types.infer_dtype(labels.ravel())
    return {"integer": "number", "floating": "number", "string": "text"}.get(sort, sort)


def _union(dimension: Hashable, indexes: Iterable[pd.Index]) -> pd.Index | None:
    """None if all are the same."""
    first, *others = indexes
    if all(first.equals(other) for other in others):
        return None
    for index in (first, *others):
        if not index.is_unique:
            raise InputError(
                f"The results cannot be lined up by {dimension}: one of them has "
                f"{some(index[index.duplicated()].unique())} twice. Give each row an id of its "
                "own, or take one table at a time."
            )
    union = first.append(others).unique()
    return union.sort_values() if dimension in IN_ORDER else union
