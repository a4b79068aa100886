"""An attached estimator's own prediction, as `influence` explains it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int
from sklearn import clone

from hooked_tabular.components.unembed import Output
from hooked_tabular.data.encoding import quantities
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.errors import InputError, some
from hooked_tabular.influence.ensemble import Ensemble, Mixer, Prediction, Sources

if TYPE_CHECKING:
    from hooked_tabular.upstream.estimators.adapter import Adapter
    from hooked_tabular.upstream.estimators.attached import AttachedModel

TOLERANCE = 1e-3
"""Of a probability, or in standard deviations of the target."""


class EstimatorEnsemble(Ensemble):
    """A classifier's logits are its log-probabilities, and a regressor's units are the user's."""

    model: AttachedModel
    table: Table

    def __init__(self, model: AttachedModel, adapter: Adapter, table: Table) -> None:
        self.model, self.adapter, self.table, self.columns = model, adapter, table, table.columns
        estimator, n_context = adapter.estimator, len(table.y_context)
        if len(table.columns) != estimator.n_features_in_:
            raise _not_fitted_on(f"{len(table.columns)} columns, not {estimator.n_features_in_}")
        if n_context != adapter.n_fitted:
            raise _not_fitted_on(f"{n_context} context rows, not {adapter.n_fitted}")
        self.members = self._members(table.X_test)
        self.places = [member.ids[: member.n_context] for member in self.members]
        self.context_ids, self.test_ids = np.split(table.row_ids, [n_context])
        self.labels = table.y_context.to_numpy()
        self.classes = estimator.classes_ if adapter.task == "classification" else None
        self.y_context = self._coded(table.y_context)
        self.y_test = None if table.y_test is None else self._coded(table.y_test)
        for member, places in zip(self.members, self.places, strict=True):
            assert member.encoding is not None
            given = member.encoding.labels(table.y_context.iloc[places], "y_context")
            if not torch.allclose(given.float(), member.y_context[0].cpu().float(), atol=1e-2):
                raise _not_fitted_on("other context labels, or has them in another order")

    def _members(self, X: pd.DataFrame) -> list[Inputs]:
        return sorted(self.model.members(X), key=_number)

    def _coded(self, y: pd.Series) -> torch.Tensor:
        if self.classes is None:
            return quantities(y)[:, 0]
        codes = pd.Index(self.classes, dtype=object).get_indexer(pd.Index(y, dtype=object))
        if (codes < 0).any():
            raise _not_fitted_on(f"labels that it does not know, {some(y[codes < 0].unique())}")
        return torch.tensor(codes)

    def combine(self, outputs: Sequence[Output]) -> Prediction:
        own = [output[0].cpu().double() for output in outputs]
        if self.classes is None:
            return self.adapter.mean_prediction(own)
        ordered = []
        for logits, member in zip(own, self.members, strict=True):
            assert member.encoding is not None
            order = pd.Index(member.encoding.classes).get_indexer(self.classes)
            ordered.append(logits[:, order])
        return self.adapter.probabilities(torch.stack(ordered)).log()

    def to_units(self, prediction: Prediction) -> Prediction:
        return prediction

    def decode(self, outputs: Sequence[Output]) -> np.ndarray:
        prediction = self.combine(outputs).detach()
        return (prediction if self.classes is None else prediction.exp()).numpy()

    def checked(self, outputs: list[Output]) -> list[Output]:
        super().checked(outputs)
        estimator, quantity = self.adapter.estimator, self.classes is None
        with self.model.running(lambda inputs: outputs[_number(inputs)].clone()):
            theirs = (estimator.predict if quantity else estimator.predict_proba)(self.table.X_test)
        unit = self.y_context.std().item() if quantity else 1
        if not np.allclose(self.decode(outputs), theirs, rtol=1e-6, atol=TOLERANCE * unit):
            self.adapter.refuse("this way of combining its members", "Explain one of members().")
        return outputs

    def without_column(self, column: Hashable) -> Prediction:
        """Members mix columns into new ones, so a copy of the estimator is fitted without it."""
        from hooked_tabular.upstream.estimators.attaching import attach

        table, gone = self.table, self.columns.index(column)
        narrow = Table(table.X_context, table.y_context, table.X_test, drop=[column])
        twin = clone(self.adapter.estimator)
        if marked := getattr(twin, "categorical_features_indices", None):
            twin.categorical_features_indices = [j - (j > gone) for j in marked if j != gone]
        with attach(twin.fit(narrow.X_context, narrow.y_context)) as other, torch.no_grad():
            ensemble = other.ensemble(narrow)
            return ensemble.combine([self.model(member) for member in ensemble.members])

    def mixer(self, background: pd.DataFrame | None) -> tuple[Int[np.ndarray, "row column"], Mixer]:
        pool = pd.concat([self.table.X_test, background], ignore_index=True)[list(self.columns)]
        codes = np.stack([pd.factorize(cells)[0] for _, cells in pool.items()], axis=1)

        def mix(sources: Sources) -> list[Inputs]:
            pairs = zip(pool.items(), sources.T, strict=True)
            return self._members(pd.DataFrame({n: c.array.take(rows) for (n, c), rows in pairs}))

        return codes, mix


def _number(member: Inputs) -> int:
    assert member.encoding is not None
    return member.encoding.member or 0


def _not_fitted_on(difference: str) -> InputError:
    return InputError(
        "Inside attach, the table's context must be what the estimator was fitted on, as in "
        f"Table(X_train, y_train, X_test). This one has {difference}."
    )
