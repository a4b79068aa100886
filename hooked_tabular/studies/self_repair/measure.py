"""The measurements: each table's effects, per layer and donor, in units of its clean score."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import r2_score, recall_score

from hooked_tabular import ablations, effects, metrics
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.errors import InputError, check_choice
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.studies.pool import SCORE_FLOOR, encode, facts


@dataclass(frozen=True)
class Settings:
    n_donors: int = 8
    seed: int = 0
    threshold: float = 0.1
    """The size, as a share of the clean score, from which an effect counts."""
    n_resamples: int = 2000
    """Draws behind each interval and each null."""
    unit: effects.Unit = "layer"

    def __post_init__(self) -> None:
        check_choice("unit", self.unit, effects.UNITS)
        if min(self.n_donors, self.n_resamples) < 1 or self.seed < 0 or not self.threshold > 0:
            raise InputError(f"These settings must be positive (the seed may be 0): {self}.")

    @property
    def unit_columns(self) -> list[str]:
        """The columns that name a unit."""
        return list(effects.UNITS[: effects.UNITS.index(self.unit) + 1])


def measure_table(
    model: HookedTabularTransformer, table: Table, donors: dict[str, Table], settings: Settings
) -> dict[str, Any]:
    """All that the report needs of one table."""
    inputs = encode(model, table)
    lines = _effects(model, inputs, {n: encode(model, d) for n, d in donors.items()}, settings)
    skill, chance = _skill(model, inputs)
    scores = {"skill": skill, "chance": chance, "n_donors": len(donors)}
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
        scaled = result[["te", "de", "ce"]] / max(abs(clean), SCORE_FLOOR)
        frame = scaled.to_dataframe(dims).reset_index()
        frames.append(frame.assign(reduce=reducer, clean=clean))
    lines = pd.concat(frames, ignore_index=True)
    if not np.isfinite(lines[["te", "de", "clean"]]).all(axis=None):
        raise InputError("The model's output is not finite on this table or on one of its donors.")
    return lines[["reduce", *dims, "te", "de", "ce", "clean"]]


def _skill(model: HookedTabularTransformer, inputs: Inputs) -> tuple[float, float]:
    """The clean run's balanced accuracy or R², and what a constant prediction would score."""
    assert inputs.y_test is not None
    bare = Inputs(inputs.x, inputs.y_context, categorical=inputs.categorical)
    truth, prediction = inputs.y_test[0].cpu().numpy(), model.predict(bare)[0]
    if model.cfg.task == "regression":
        return r2_score(truth, prediction), 0.0
    classes = np.unique(truth)
    return recall_score(truth, prediction, labels=classes, average="macro"), 1 / len(classes)
