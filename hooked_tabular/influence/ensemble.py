"""What makes the prediction that is explained: one network's run, or an estimator's members."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from hooked_tabular.components.unembed import Output
from hooked_tabular.core.indices import Ids, Positions, places_of, row_positions
from hooked_tabular.data.encoder import FittedEncoding
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.errors import InputError
from hooked_tabular.model import HookedTabularTransformer

Prediction = Float[Tensor, "test_row *class"]
"""Logits in the order of `classes`, or quantities. It is on the CPU, in float64."""
Sources = Int[np.ndarray, "row column"]
"""For each cell of some new rows, the row of a pool that it is taken from."""
Mixer = Callable[[Sources], list[Inputs]]


class Ensemble:
    """One table in one network. A subclass has several members, each with its own encoding."""

    temperature = 1.0
    """On a regressor's output. Metrics take none."""

    def __init__(self, model: HookedTabularTransformer, table: Table | Inputs) -> None:
        inputs = model.encode(table).single()
        inputs = replace(inputs, x=inputs.x.detach())
        self.model, self.members = model, [inputs]
        self.table = table if isinstance(table, Table) else None
        self.context_ids, self.test_ids = inputs.ids[: inputs.n_context], inputs.test_ids
        self.places = [np.arange(inputs.n_context)]
        """For each member, where its context rows are among the table's."""
        self.labels = inputs.original_labels(inputs.y_context[0])
        """The context's, as the table writes them."""
        own = inputs.encoding.columns if inputs.encoding else ()
        self.columns = tuple(dict.fromkeys([*own, *inputs.columns]))
        self.classes: np.ndarray | None = None
        self.y_context, self.y_test = self._targets(inputs.y_context), None
        """Class indices, or quantities in the units of a `Prediction`."""
        if inputs.y_test is not None:
            self.y_test = self._targets(inputs.y_test)
        if model.cfg.task == "classification":
            self.classes = inputs.original_labels(inputs.classes[0])

    def _targets(self, labels: Tensor) -> Tensor:
        if self.model.cfg.task == "classification":
            return self.members[0].class_index(labels)[0].cpu()
        return labels[0].cpu().double()

    def combine(self, outputs: Sequence[Output]) -> Prediction:
        """The prediction, given each member's output. It keeps their gradients."""
        output, readout = outputs[0][0].cpu().double(), self.model.unembed.readout
        return output if readout is None else readout(output, self.temperature)

    def as_predicted(self) -> Self:
        """The same at the model's temperature, so that a quantity is what `predict` gives."""
        tempered = copy(self)
        tempered.temperature = self.model.cfg.temperature
        return tempered

    def to_units(self, prediction: Prediction) -> Prediction:
        """A regressor's, in the target's units."""
        encoding = self.members[0].encoding
        return encoding.to_units(prediction) if encoding else prediction

    def decode(self, outputs: Sequence[Output]) -> np.ndarray:
        """What the user gets from `predict_proba`, or from a regressor's `predict`."""
        return self.model.decode(outputs[0].detach(), self.members[0])[0].cpu().numpy()

    @cached_property
    def outputs(self) -> list[Output]:
        """Each member's output for the table as it is."""
        with torch.no_grad():
            return self.checked([self.model(member) for member in self.members])

    def checked(self, outputs: list[Output]) -> list[Output]:
        """The members' outputs, if the user's prediction is what `combine` makes of them."""
        if not all(output.isfinite().all() for output in outputs):
            raise InputError("The model's output is not finite on this table.")
        return outputs

    @torch.no_grad()
    def run_changed(self, number: int, changed: Inputs) -> Output:
        """A member's output on another context. A class that it has lost gets a logit of -inf."""
        output = self.model(changed)
        if self.classes is None:
            return output
        known = self.members[number].classes[0]
        logits = output.new_full((*output.shape[:2], len(known)), -torch.inf)
        logits[..., torch.isin(known, changed.classes[0])] = output
        return logits

    def with_test_rows(self, places: Sequence[int]) -> Self:
        """The same with only the test rows at these places."""
        part, places = copy(self), list(places)
        vars(part).pop("outputs", None)
        part.members = [member.with_test_rows(places) for member in self.members]
        part.test_ids = self.test_ids[places]
        part.y_test = None if self.y_test is None else self.y_test[places]
        if self.table is not None:
            part.table = copy(self.table)
            part.table.X_test = self.table.X_test.iloc[places]
            if self.table.y_test is not None:
                part.table.y_test = self.table.y_test.iloc[places]
        return part

    def test_places(self, rows: Any) -> list[int]:
        """Where some test rows are among all of them, given their ids or `Positions`."""
        if rows is None or (isinstance(rows, str) and rows == "test"):
            return list(range(len(self.test_ids)))
        if isinstance(rows, Positions):
            first = self.model.layouts(self.members[0])["blocks"].n_thinking + len(self.labels)
            places = row_positions(rows, {}, np.arange(first + len(self.test_ids))) - first
            if places.min() < 0:
                raise InputError(f"rows picks test rows, and their positions start at {first}.")
            return places.tolist()
        if not (ids := (rows if isinstance(rows, Ids) else Ids(rows)).ids):
            raise InputError("rows is empty.")
        return places_of(ids, self.test_ids, "test row")

    @property
    def unseen_columns(self) -> list[Hashable]:
        """The columns that no member is given."""
        seen = {column for member in self.members for column in member.columns}
        return [column for column in self.columns if column not in seen]

    @torch.no_grad()
    def without_column(self, column: Hashable) -> Prediction:
        """The prediction with a column gone from all rows, and the others encoded as before."""
        [inputs] = self.members
        kept = [j for j, name in enumerate(inputs.columns) if name != column]
        if not kept:
            raise InputError(f'Without {column!r} no column is left. Use method="shapley".')
        names = tuple(inputs.columns[j] for j in kept)
        narrow = replace(
            inputs,
            x=inputs.x[..., kept],
            categorical=tuple(kept.index(j) for j in inputs.categorical if j in kept),
            encoding=inputs.encoding and replace(inputs.encoding, kept=names),
        )
        return self.combine([self.model(narrow)])

    def mixer(self, background: pd.DataFrame | None) -> tuple[Int[np.ndarray, "row column"], Mixer]:
        """A pool of the test rows and then the background's, and a way to mix rows from it.

        The pool is given as codes, which are equal where the model could not tell cells apart.
        Without a background, each column's cell is its median in the context.
        """
        [inputs] = self.members
        context, tests = inputs.x[0].split([inputs.n_context, inputs.n_test])
        if background is None:
            others = context.nanmedian(dim=0, keepdim=True).values
            for j in inputs.categorical:
                others[0, j] = context[:, j].mode().values
        else:
            assert isinstance(inputs.encoding, FittedEncoding)
            others = inputs.encoding.features(background).to(context)
        pool = torch.cat([tests, others])
        owners = np.array([self.columns.index(name) for name in inputs.columns])
        codes = np.zeros((len(pool), len(self.columns)), int)
        for j in np.unique(owners):
            cells = pd.DataFrame(pool[:, owners == j].cpu().numpy())
            codes[:, j] = cells.groupby(list(cells), dropna=False).ngroup()

        def mix(sources: Sources) -> list[Inputs]:
            mixed = pool.gather(0, torch.as_tensor(sources[:, owners], device=pool.device))
            return [replace(inputs, x=torch.cat([context, mixed])[None], y_test=None, row_ids=None)]

        return codes, mix


@runtime_checkable
class StandsIn(Protocol):
    """A model that runs in an estimator's place."""

    def ensemble(self, table: Table) -> Ensemble: ...


def ensemble_of(model: HookedTabularTransformer, table: Table | Inputs) -> Ensemble:
    if isinstance(model, StandsIn) and isinstance(table, Table):
        return model.ensemble(table)
    return Ensemble(model, table)
