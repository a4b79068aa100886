"""The measurements: each table's effects, per layer and donor, in units of its clean score."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from hooked_tabular import ablations, effects, metrics
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.errors import InputError, check_choice
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.studies import chance
from hooked_tabular.studies.pool import encode, facts


@dataclass(frozen=True)
class Settings:
    """The choices that a study's numbers depend on."""

    n_donors: int = 8
    """The most donors for each table."""
    seed: int = 0
    """Seeds the choice of donors, the resampling and the shuffles."""
    threshold: float = 0.1
    """The size, as a share of the clean score, from which an effect counts."""
    n_resamples: int = 2000
    """Shuffles behind each level of chance."""
    unit: effects.Unit = "layer"
    """What is ablated at a time: "layer", "sublayer" or "head"."""

    def __post_init__(self) -> None:
        check_choice("unit", self.unit, effects.UNITS)
        if min(self.n_donors, self.n_resamples) < 1 or self.seed < 0 or not self.threshold > 0:
            raise InputError(f"These settings must be positive (the seed may be 0): {self}.")

    @property
    def unit_columns(self) -> list[str]:
        """The columns that name a unit."""
        return list(effects.UNITS[: effects.UNITS.index(self.unit) + 1])


@torch.no_grad()
def measure_table(
    model: HookedTabularTransformer, table: Table, donors: dict[str, Table], settings: Settings
) -> dict[str, Any]:
    """All that the report needs of one table."""
    inputs = encode(model, table)
    lines = _effects(model, inputs, {n: encode(model, d) for n, d in donors.items()}, settings)
    scores = {"n_donors": len(donors)} | chance.assess(model, inputs, model(inputs), settings.seed)
    return {"lines": lines.to_dict("list"), "facts": facts(model, table, inputs) | scores}


def _effects(
    model: HookedTabularTransformer, inputs: Inputs, donors: dict[str, Inputs], settings: Settings
) -> pd.DataFrame:
    """One line per reducer, kind of freezing, unit and donor, with the clean score."""
    per_row = effects.causal_effects(
        model,
        inputs,
        ablations.Resample(donors.values(), settings.seed),
        settings.unit,
        reduce=None,
        freeze=["sublayers", "layers"] if settings.unit == "layer" else ["sublayers"],
        progress=False,
    ).assign_coords(donor=list(donors))
    reducers: list[metrics.Reduce] = ["median"]
    if model.cfg.task == "classification":
        reducers.append("balanced")
    frames, dims = [], ["freeze", *settings.unit_columns, "donor"]
    for reducer in reducers:
        result = effects.reduce_rows(per_row, reducer)
        clean = result["clean"].item()
        scaled = result[["te", "de", "ce"]] / max(abs(clean), chance.SCORE_FLOOR)
        frame = scaled.to_dataframe(dims).reset_index()
        frames.append(frame.assign(reduce=reducer, clean=clean))
    lines = pd.concat(frames, ignore_index=True)
    if not np.isfinite(lines[["te", "de", "clean"]]).all(axis=None):
        raise InputError("The model's output is not finite on this table or on one of its donors.")
    return lines[["reduce", *dims, "te", "de", "ce", "clean"]]
