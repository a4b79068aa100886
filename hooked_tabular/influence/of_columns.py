"""The influence of each column."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

from hooked_tabular import metrics
from hooked_tabular.components.unembed import Output
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.errors import InputError, check_choice
from hooked_tabular.influence import shapley
from hooked_tabular.influence.ensemble import Sources
from hooked_tabular.influence.request import Of, Request, Scorer
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.model.kept_context import KeptContext, check_rows_apart, opaque_parts
from hooked_tabular.model.predictor import ROWS_AT_ONCE, rows_like
from hooked_tabular.sweeps.tables import Tables
from hooked_tabular.system import memory
from hooked_tabular.system.progress import progress_bar

if TYPE_CHECKING:
    from distributed import Client

BUDGET, BUDGET_PER_COLUMN = 512, 8


def columns(
    model: HookedTabularTransformer,
    table: Tables,
    method: Literal["shapley", "drop"] = "shapley",
    *,
    rows: Any = None,
    metric: metrics.Metric | None = None,
    reduce: metrics.Reduce = "mean",
    of: Of = None,
    background: Any = None,
    budget: int | None = None,
    seed: int = 0,
    progress: bool = True,
    client: Client | None = None,
) -> xr.DataArray:
    """What each of the table's columns adds to the score. A column that helps is positive.

    `rows`, `metric`, `reduce` and `of` are as in `influence.rows`.

    Args:
        method: "shapley" shares out the gap between a test row's score and the background's, by
            replacing cells of that row alone. "drop" gives the score with a column minus the
            score with it removed from all rows.
        background: Rows whose cells replace the test row's. Scores are averaged over them. By
            default it is one row: the context's medians, and its commonest categories.
        budget: The mixtures of a test row and each background row to score; by default 512, or
            8 for each column if that is more. With 2 ** columns the values are exact.
        seed: Seeds the choice of mixtures.

    Returns:
        An array over `column`, with the unchanged `score`, and whether the model `dropped` each
        column. Shapley values have the `background_score`, and whether they are `exact`.
    """
    check_choice("method", method, ("shapley", "drop"))
    if method == "drop" and (background is not None or budget is not None):
        raise InputError('background and budget belong to method="shapley".')
    work = _drop if method == "drop" else partial(shapley_values, background, budget, seed)
    return Request(rows, metric, reduce, of).on(work, model, table, client, progress)


def _drop(scorer: Scorer, progress: bool) -> xr.DataArray:
    ensemble, base, changes = scorer.ensemble, scorer.base, []
    with progress_bar(len(ensemble.columns), "columns", progress) as bar:
        for column in ensemble.columns:
            unseen = column in ensemble.unseen_columns
            changes.append(base - (base if unseen else scorer(ensemble.without_column(column))))
            bar.update()
    return _labelled(scorer, torch.stack(changes, dim=1).numpy(), "drop", {})


def _labelled(scorer: Scorer, values: np.ndarray, method: str, coords: dict) -> xr.DataArray:
    names, unseen = scorer.ensemble.columns, scorer.ensemble.unseen_columns
    coords = coords | {"dropped": ("column", [name in unseen for name in names])}
    index = pd.Index(names, tupleize_cols=False).to_numpy()
    return scorer.labelled(values, "column", index, coords).assign_attrs(method=method)


class Game(NamedTuple):
    """Test rows that are scored together. The players are the columns where replacing matters."""

    rows: Int[np.ndarray, " row"]
    players: Int[np.ndarray, " player"]
    coalitions: shapley.Coalitions

    def sources(self, others: Int[np.ndarray, " other"], n_columns: int) -> Sources:
        """A mixed row for each coalition, background row and test row, in that order."""
        own = np.ones((len(self.coalitions.members), n_columns), bool)
        own[:, self.players] = self.coalitions.members
        mixed = np.where(own[:, None, None], self.rows[:, None], others[:, None, None])
        return mixed.reshape(-1, n_columns)


@torch.no_grad()
def shapley_values(
    background: Any, budget: int | None, seed: int, scorer: Scorer, progress: bool
) -> xr.DataArray:
    ensemble, table = scorer.ensemble, scorer.ensemble.table
    check_rows_apart(ensemble.model, 'method="shapley"')
    n_test, n_columns = len(ensemble.test_ids), len(ensemble.columns)
    budget = max(BUDGET, BUDGET_PER_COLUMN * n_columns) if budget is None else budget
    if budget < (least := shapley.least_budget(n_columns)):
        raise InputError(f"{n_columns} columns need a budget of at least {least}, not {budget}.")
    if table is not None:
        given = _typical_row(table) if background is None else background
        background = rows_like(given, "background", table.columns)
    elif background is not None:
        raise InputError("A background is written like a Table's rows, so it needs a Table.")
    codes, mix = ensemble.mixer(background)
    others = np.arange(n_test, len(codes))
    runs = [_runner(ensemble.model, member) for member in ensemble.members]
    pairs = zip(runs, ensemble.members, strict=True)
    ensemble.outputs = ensemble.checked([run(member) for run, member in pairs])  # saves a pass
    # A mean of Shapley values is the Shapley value of the mean, but that is not so for a median.
    apart = scorer.reduce in (None, "mean")
    groups = np.arange(n_test).reshape((-1, 1) if apart else (1, -1))
    n_mixed = min(budget, 2**n_columns) * len(others) * groups.shape[1]
    advice = "Use a smaller budget or background."
    memory.require(24 * n_mixed * n_columns, torch.device("cpu"), "The mixed rows", advice)

    def game(rows: np.ndarray) -> Game:
        players = np.flatnonzero((codes[rows, None] != codes[others]).any(axis=(0, 1)))
        return Game(rows, players, shapley.choose(len(players), budget, seed))

    def predict(sources: Sources) -> Tensor:
        members = zip(runs, mix(sources), strict=True)
        return ensemble.combine([run(inputs) for run, inputs in members])

    values, empty, exact = np.zeros((len(groups), n_columns)), [], []
    with progress_bar(n_test, "test rows", progress) as bar:
        for i, (one, predicted) in enumerate(
            _played(map(game, groups), others, n_columns, predict)
        ):
            scores = scorer.each(predicted, np.resize(one.rows, len(predicted)))
            scores = scores.view(-1, len(others), len(one.rows)).mean(dim=1)
            worth = (scores[:, 0] if apart else scorer.reduced(scores)).numpy()
            if not np.isfinite(worth).all():
                raise InputError(
                    "The score is not finite on a mixture of a row and the background."
                )
            values[i, one.players] = one.coalitions.shapley_values(worth)
            empty.append(worth[0])
            exact.append(one.coalitions.exact)
            bar.update(len(one.rows))
    if scorer.reduce == "mean":
        values, empty, exact = values.mean(axis=0, keepdims=True), [np.mean(empty)], [all(exact)]
    coords = {"background_score": ("row", empty), "exact": ("row", exact)}
    return _labelled(scorer, values, "shapley", coords)


def _runner(model: HookedTabularTransformer, member: Inputs) -> Callable[[Inputs], Output]:
    """Hooks may edit the context, so with them it is run every time."""
    return model if model.hooked or opaque_parts(model) else KeptContext(model, member).output


def _played(
    games: Iterator[Game], others: np.ndarray, n_columns: int, predict: Callable[[Sources], Tensor]
) -> Iterator[tuple[Game, Float[Tensor, "mixed *class"]]]:
    """Each game with the predictions for its mixed rows. Small games share a pass."""
    while True:
        batch, sources = [], []
        for game in games:
            batch.append(game)
            sources.append(game.sources(others, n_columns))
            if sum(map(len, sources)) + len(sources[-1]) > ROWS_AT_ONCE:
                break
        if not batch:
            return
        mixed = np.concatenate(sources)
        parts = np.array_split(mixed, -(-len(mixed) // ROWS_AT_ONCE))
        predicted = torch.cat(list(map(predict, parts)))
        yield from zip(batch, predicted.split(list(map(len, sources))), strict=True)


def typical_places(table: Table) -> list[int]:
    """For each column, a context row that holds its lower median, or its commonest category."""
    places = []
    for name, column in table.X_context.reset_index(drop=True).items():
        filled = column.dropna() if column.notna().any() else column
        if column.dtype.kind in "iufmM" and name not in table.categorical:
            places.append(filled.sort_values().index[(len(filled) - 1) // 2])
        else:
            codes = pd.factorize(filled.astype(object), sort=True, use_na_sentinel=False)[0]
            places.append(filled.index[(codes == np.bincount(codes).argmax()).argmax()])
    return places


def _typical_row(table: Table) -> pd.DataFrame:
    pairs = zip(table.X_context.items(), typical_places(table), strict=True)
    return pd.DataFrame({name: column.array[[place]] for (name, column), place in pairs})
