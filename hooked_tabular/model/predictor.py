"""What `model.with_context` returns: a fitted scikit-learn estimator."""

from __future__ import annotations

from collections.abc import Hashable
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import ClassifierTags, InputTags, RegressorTags, Tags, TargetTags
from sklearn.utils.metaestimators import available_if

from hooked_tabular.components.unembed import Output
from hooked_tabular.core.run import HookList, named_hooks
from hooked_tabular.data.encoder import FittedEncoding
from hooked_tabular.data.frames import Container
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.names import match_columns
from hooked_tabular.data.table import Table
from hooked_tabular.errors import InputError
from hooked_tabular.model.kept_context import KeptContext

if TYPE_CHECKING:
    from hooked_tabular.model import HookedTabularTransformer

ROWS_AT_ONCE = 2048


def rows_like(X: Any, name: str, columns: tuple[Hashable, ...]) -> pd.DataFrame:
    """Rows with these columns: by name if they have names, and else by position."""
    frame = Container(X, name).frame()
    if hasattr(X, "columns") or isinstance(X, dict):
        return match_columns(frame, columns, name, "the table")
    if frame.shape[1] != len(columns):
        raise InputError(f"{name} has {frame.shape[1]} columns, and the table has {len(columns)}.")
    return frame.set_axis(pd.Index(columns, tupleize_cols=False), axis=1).infer_objects()


def _with_new_rows(inputs: Inputs, frame: pd.DataFrame) -> Inputs:
    """A table's encoded context, followed by these rows in its encoding."""
    assert isinstance(inputs.encoding, FittedEncoding)
    n_context, x = inputs.n_context, inputs.encoding.features(frame).to(inputs.x)
    ids = pd.Index(inputs.ids[:n_context], tupleize_cols=False).append(frame.index).to_numpy()
    x = torch.cat([inputs.x[:, :n_context], x[None]], dim=1)
    return replace(inputs, x=x, y_test=None, row_ids=ids)


class Predictor:
    """A model whose context has been run, so that each new row costs only its own share.

    New rows are a frame with the table's columns, or an array with them in that order. The
    predictions are those of `model.predict` and `model.predict_proba`.
    """

    def __init__(self, model: HookedTabularTransformer, table: Table) -> None:
        if not isinstance(table, Table):
            raise InputError(
                f"with_context encodes new rows like a Table's, so it needs one, not "
                f"{type(table).__name__}."
            )
        self.model, self._columns = model, table.columns
        self._inputs = model.encode(_context_of(table))
        self._context = KeptContext(model, self._inputs)
        self._hooks: HookList = ()
        self.n_features_in_ = len(table.columns)
        if all(isinstance(name, str) for name in table.columns):
            self.feature_names_in_ = np.array(table.columns, dtype=object)
        if self._classifies():
            self.classes_ = self._inputs.original_labels(self._inputs.classes[0])

    def with_hooks(self, fwd_hooks: HookList) -> Predictor:
        """The same predictor with further hooks, whose `row` axis holds the new rows alone."""
        hooks = [(name, hook.function) for name, hook in named_hooks(fwd_hooks, self.model.points)]
        hooked = copy(self)
        hooked._hooks = [*self._hooks, *hooks]
        return hooked

    def output(self, X: Any) -> Output:
        """The head's output for each new row, without temperature."""
        inputs = _with_new_rows(self._inputs, rows_like(X, "X", self._columns))
        # A hook gets all rows in one call, as it would in a whole pass.
        size = inputs.n_test if self._hooks or self.model.hooked else ROWS_AT_ONCE
        places = range(inputs.n_test)
        parts = (inputs.with_test_rows(places[i : i + size]) for i in places[::size])
        return torch.cat([self._context.output(part, self._hooks) for part in parts], dim=1)

    def _classifies(self) -> bool:
        return self.model.cfg.task == "classification"

    def _decoded(self, X: Any) -> np.ndarray:
        return self.model.decode(self.output(X), self._inputs)[0].cpu().numpy()

    @available_if(_classifies)
    def predict_proba(self, X: Any) -> np.ndarray:
        """`[row, class]`, in the order of `classes_`. A regressor has no such method."""
        return self._decoded(X)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class or the predicted value of each row, as the table writes it."""
        decoded = self._decoded(X)
        return self.classes_[decoded.argmax(axis=1)] if self._classifies() else decoded

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """A classifier's accuracy, or a regressor's R²."""
        measure = accuracy_score if self._classifies() else r2_score
        return measure(y, self.predict(X), sample_weight=sample_weight)

    def fit(self, X: Any, y: Any) -> NoReturn:
        """scikit-learn's tools ask for this method, but the context is fixed."""
        raise InputError("This predictor keeps its context. For another, call with_context again.")

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> Tags:
        classifies = self._classifies()
        return Tags(
            "classifier" if classifies else "regressor",
            TargetTags(required=True),
            classifier_tags=ClassifierTags() if classifies else None,
            regressor_tags=None if classifies else RegressorTags(),
            input_tags=InputTags(categorical=True, string=True, allow_nan=True),
        )

    def __repr__(self) -> str:
        cfg, n_rows = self.model.cfg, self._inputs.n_context
        sizes = f"{n_rows} context rows and {self.n_features_in_} columns"
        return f"Predictor({cfg.family}, {cfg.task}, {sizes})"


def _context_of(table: Table) -> Table:
    """The table's own test rows play no part, so a fault in them must not stop it."""
    context = copy(table)
    context.X_test, context.y_test = table.X_context[:1], None
    return context
