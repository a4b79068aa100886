"""`causal_effects`: its arguments, and its labelled result."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd
import torch
import xarray as xr

from hooked_tabular import metrics
from hooked_tabular.ablations import Ablation, Zero
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.effects.ablating import ablate_each
from hooked_tabular.effects.units import UNITS, Unit, unit_coords
from hooked_tabular.errors import InputError, check_choice, naming
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.sweeps import Path, Sweep
from hooked_tabular.sweeps.stacking import stack
from hooked_tabular.sweeps.tables import Tables, by_name, over_tables

if TYPE_CHECKING:
    from distributed import Client

Kind = Literal["te", "de", "ie"]
Freeze = Literal["sublayers", "layers"]


def causal_effects(
    model: HookedTabularTransformer,
    table: Tables,
    ablation: Ablation | None = None,
    unit: Unit = "layer",
    metric: metrics.Metric | None = None,
    reduce: metrics.Reduce = "median",
    kinds: Kind | Sequence[Kind] = ("te", "de"),
    freeze: Freeze | Sequence[Freeze] = "sublayers",
    layers: Iterable[int] | None = None,
    progress: bool = True,
    client: Client | None = None,
) -> xr.Dataset:
    """Ablate each unit in turn. An effect is a drop: the clean score minus the intervened one.

    Args:
        table: A table, or a list or dict of them, which adds a `table` dimension.
        ablation: `Zero()` (the default), `Mean()` or `Resample(donors)`. Of many tables, one that
            is also a donor has NaN for that donor.
        unit: A layer's write, a sublayer's output, or one head's `z`.
        metric: One score per test row; see `metrics`. By default the logit margin, or the
            negative squared error.
        reduce: How each run's scores are combined over rows; see `metrics.reduce_scores`.
        kinds: "te", everything after the ablation reacts. "de", every later sublayer outputs its
            clean value. "ie", the unit is clean, and later sublayers output what they did in the
            "te" run. All share one draw.
        freeze: "sublayers" reruns the norms after the frozen outputs. "layers" freezes whole
            writes, which on a post-norm model reports repair where nothing reacted. A list of both
            adds a `freeze` dimension.
        layers: The layers to ablate; all by default.
        client: A Dask client, whose workers share out the tables.

    Returns:
        `clean`, each kind, and `ce = de - te` (positive means repair), over the dimensions
        `layer[, sublayer[, head]][, donor]`. Hooks attached to the model apply to every run.
    """
    ablation = Zero() if ablation is None else ablation
    kind_list, freezes = _listed(kinds), _listed(freeze)
    _check_arguments(ablation, unit, kind_list, freezes)
    metrics.check_reduce(reduce, model.cfg.task == "classification")
    coords = {"layer": model.check_layers(layers)}
    coords |= unit_coords([model.blocks[layer] for layer in coords["layer"]], unit)
    paths = {
        (kind, held): Path(held or None, indirect=kind == "ie")
        for kind in kind_list
        for held in ([""] if kind == "te" else freezes)
    }
    donors, named = _encoded_donors(model, ablation), by_name(table)
    options = ablation, donors, unit, coords, paths, metric, reduce, progress and named is None
    result = over_tables(partial(_effects, *options), model, named or table, client, progress)
    if named and donors:
        own = xr.DataArray(
            [[t is d for d in ablation.donors] for t in named.values()], dims=("table", "donor")
        )
        result = result.assign({n: x.where(~own) for n, x in result.items() if "donor" in x.dims})
    if isinstance(freeze, str) and "freeze" in result.dims:
        result = result.squeeze("freeze", drop=True)
    return result.assign_attrs(unit=unit, ablation=repr(ablation), freeze=", ".join(freezes))


def _encoded_donors(model: HookedTabularTransformer, ablation: Ablation) -> list[Inputs]:
    donors = []
    for number, donor in enumerate(ablation.donors):
        with naming(f"Donor {number}"):
            donors.append(model.encode(donor))
    return donors


def _effects(
    ablation: Ablation,
    donors: list[Inputs],
    unit: Unit,
    coords: dict[str, list],
    paths: dict[tuple[str, str], Path],
    metric: metrics.Metric | None,
    reduce: metrics.Reduce,
    progress: bool,
    model: HookedTabularTransformer,
    inputs: Inputs,
) -> xr.Dataset:
    sweep = Sweep(model, inputs, metric, list(paths.values()))
    scores = ablate_each(sweep, ablation, donors, unit, coords["layer"], progress)
    clean = sweep.base_scores.cpu().double().numpy()
    coords = coords | ({"donor": list(range(len(donors)))} if donors else {})
    dims, shape = (*coords, "row"), (len(paths), *map(len, coords.values()), len(clean))
    drops = dict(zip(paths, clean - scores.cpu().double().numpy().reshape(shape), strict=True))
    result = xr.Dataset({"clean": ("row", clean)}, coords | {"row": inputs.test_ids})
    if model.cfg.task == "classification" and inputs.y_test is not None:
        result.coords["label"] = "row", inputs.original_labels(inputs.y_test[0])
    for kind in dict.fromkeys(kind for kind, _ in paths):
        by_freeze = {held: drop for (k, held), drop in drops.items() if k == kind}
        if kind == "te":
            result[kind] = dims, by_freeze[""]
        else:
            result[kind] = ("freeze", *dims), np.stack(list(by_freeze.values()))
            result.coords["freeze"] = list(by_freeze)
    return reduce_rows(result, reduce)


def reduce_rows(result: xr.Dataset, reduce: metrics.Reduce) -> xr.Dataset:
    """Turn effects per row into differences of reduced scores: the clean run's minus the other's.

    The reducers are those of `metrics.reduce_scores`.
    """
    if "table" in result.dims:
        each = (reduce_rows(result.isel(table=i), reduce) for i in range(result.sizes["table"]))
        parts = (one.drop_vars("table") for one in each)
        return stack(dict(zip(result["table"].to_numpy(), parts, strict=True)), "table")
    if "table" in result.coords:  # one of many, which has NaN in the rows of the others
        result = result.dropna("row", subset=["clean"])
    classes = None
    if "label" in result.coords:
        classes = torch.from_numpy(pd.factorize(result["label"].to_numpy())[0])

    def over_rows(scores: np.ndarray) -> np.ndarray:
        return metrics.reduce_scores(torch.tensor(scores), reduce, classes).numpy()

    def combine(scores: xr.DataArray) -> xr.DataArray:
        return xr.apply_ufunc(over_rows, scores, input_core_dims=[["row"]]) if reduce else scores

    clean = result["clean"]
    reduced = xr.Dataset({"clean": combine(clean)}, attrs=result.attrs)
    for kind in ("te", "de", "ie"):
        if kind in result:
            reduced[kind] = -combine(-result[kind] + clean) + reduced["clean"]
    if "te" in reduced and "de" in reduced:
        reduced["ce"] = reduced["de"] - reduced["te"]
    return reduced


def _listed(choice: str | Sequence[str]) -> list[str]:
    return [choice] if isinstance(choice, str) else list(dict.fromkeys(choice))


def _check_arguments(ablation: object, unit: str, kinds: list[str], freezes: list[str]) -> None:
    if not isinstance(ablation, Ablation):
        raise InputError(f"ablation must be Zero(), Mean() or Resample(donors), not {ablation!r}.")
    check_choice("unit", unit, UNITS)
    for kind in kinds or [""]:
        check_choice("Each of kinds", kind, ("te", "de", "ie"))
    for freeze in freezes or [""]:
        check_choice("freeze", freeze, ("sublayers", "layers"))
    if "layers" in freezes and unit != "layer":
        raise InputError(
            f'freeze="layers" freezes whole blocks, so it needs unit="layer", not {unit!r}.'
        )
