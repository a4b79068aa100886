"""What the two kinds of influence share: their arguments, their score and their result."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from hooked_tabular import metrics
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.errors import InputError, check_choice
from hooked_tabular.influence.ensemble import Ensemble, Prediction, StandsIn, ensemble_of
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.sweeps import tables
from hooked_tabular.sweeps.stacking import stack

if TYPE_CHECKING:
    from distributed import Client

Of = Literal["label", "prediction"] | None
Scores = Float[Tensor, " score"]
"""One for each test row, or the one that they were reduced to."""


@dataclass(frozen=True)
class Request:
    rows: Any = None
    metric: metrics.Metric | None = None
    reduce: metrics.Reduce = None
    of: Of = None

    def on(
        self,
        analysis: Callable[[Scorer, bool], xr.DataArray],
        model: HookedTabularTransformer,
        table: tables.Tables,
        client: Client | None,
        progress: bool,
    ) -> xr.DataArray:
        """`analysis(scorer, progress)` on one table, or on many along a `table` dimension."""
        check_choice("of", self.of, ("label", "prediction", None))
        metrics.check_reduce(self.reduce, model.cfg.task == "classification")
        if client is not None and isinstance(model, StandsIn):
            raise InputError("An attached estimator cannot go to Dask's workers. Leave out client.")
        if (named := tables.by_name(table)) is None:
            return tables.alone(partial(self._on_one, analysis, progress), model, table, client)
        if not isinstance(model, StandsIn):
            tables.encode_all(model, named)  # so that a bad table is refused at once
        work = partial(self._on_one, analysis, False)
        return stack(dict(tables.each(work, model, named, client, progress)), "table")

    def _on_one(
        self,
        analysis: Callable[[Scorer, bool], xr.DataArray],
        progress: bool,
        model: HookedTabularTransformer,
        table: Table | Inputs,
    ) -> xr.DataArray:
        ensemble = ensemble_of(model, table)
        ensemble = ensemble.with_test_rows(ensemble.test_places(self.rows))
        return analysis(Scorer(ensemble, self), progress)


class Scorer:
    """Scores any prediction of an ensemble's test rows, always against the same targets."""

    def __init__(self, ensemble: Ensemble, request: Request) -> None:
        self.ensemble, self.metric, self.reduce = ensemble, request.metric, request.reduce
        self.of = request.of or ("prediction" if ensemble.y_test is None else "label")
        self.classifies = ensemble.classes is not None
        if self.of == "label" and ensemble.y_test is None:
            raise InputError('of="label" needs the test rows\' labels: give the table a y_test.')
        if ensemble.classes is not None and len(ensemble.classes) < 2:
            raise InputError("The context has only one class, so there is nothing to score.")
        if self._scores_quantity:
            self.ensemble = ensemble.as_predicted()

    @cached_property
    def made(self) -> Prediction:
        """The prediction for the table as it is."""
        return self.ensemble.combine(self.ensemble.outputs).detach()

    @property
    def targets(self) -> Tensor:
        if self.of == "label":
            assert self.ensemble.y_test is not None
            return self.ensemble.y_test
        return self.made.argmax(dim=-1) if self.classifies else self.made

    @property
    def base(self) -> Scores:
        return self(self.made)

    def __call__(self, prediction: Prediction) -> Scores:
        return self.reduced(self.each(prediction)).reshape(-1)

    def each(self, prediction: Prediction, rows: Any = slice(None)) -> Float[Tensor, " row"]:
        """A score for each row of the prediction, which stands for the test row at that place."""
        if self._scores_quantity:
            return self.ensemble.to_units(prediction)
        context = None if self.classifies else self.ensemble.y_context[None]
        score = metrics.prediction_scorer(self.targets[rows][None], context, self.metric)
        return score(prediction[None])[0].double()

    def reduced(self, scores: Float[Tensor, "*run test_row"]) -> Tensor:
        return metrics.reduce_scores(scores, self.reduce, self.targets if self.classifies else None)

    @property
    def _scores_quantity(self) -> bool:
        """A regressor's error from its own prediction is 0 and flat, which explains nothing."""
        return self.of == "prediction" and not self.classifies and self.metric is None

    def labelled(
        self, values: np.ndarray, dimension: str, labels: Any, coords: Mapping[str, tuple]
    ) -> xr.DataArray:
        """`values` is `[score, dimension]`, and `coords` may be over "row" and that dimension."""
        ensemble = self.ensemble
        own: dict[str, Any] = {dimension: labels, "score": ("row", self.base.numpy())}
        if self.reduce is None:
            made = self._written(ensemble.as_predicted().combine(ensemble.outputs))
            own |= {"row": ensemble.test_ids, "prediction": ("row", made)}
            if ensemble.y_test is not None:
                own["test_label"] = "row", self._written(ensemble.y_test)
        default = "logit margin" if self.classifies else "negative squared error"
        score = getattr(self.metric, "__name__", "score") if self.metric else default
        score = "prediction" if self._scores_quantity else score.replace("_", " ")
        attrs = {"long_name": f"influence on the {score}", "of": self.of}
        result = xr.DataArray(values, own | dict(coords), ("row", dimension), "influence", attrs)
        return result if self.reduce is None else result.squeeze("row")

    def _written(self, values: Tensor) -> np.ndarray:
        """Logits, class indices or quantities, as the table writes them."""
        if self.ensemble.classes is None:
            return self.ensemble.to_units(values).numpy()
        return self.ensemble.classes[(values.argmax(dim=-1) if values.ndim > 1 else values).numpy()]
