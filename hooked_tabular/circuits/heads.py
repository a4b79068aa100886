"""What a head that attends across rows does, each score beside its chance level."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from math import ceil
from typing import TYPE_CHECKING

import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool, Float
from scipy.special import digamma, entr
from sklearn.metrics.pairwise import nan_euclidean_distances
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from hooked_tabular.components.attention import SampleAttention
from hooked_tabular.components.patterns import Pattern
from hooked_tabular.core.indices import Tokens
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.names import Names, listed
from hooked_tabular.errors import InputError, some
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.sweeps.attending import Query, lone_sublayer
from hooked_tabular.sweeps.tables import Tables, over_tables

if TYPE_CHECKING:
    from distributed import Client

NEAR = 0.1
"""The share of the context that counts as near a test row."""
FLAT = 1e-5
"""A vote that varies less than this, in standard deviations of the target, is constant."""
SCORES = ("same_label", "near", "vote", "even")

Weights = Float[np.ndarray, "head test_row context_row"]
Related = Bool[np.ndarray, "test_row context_row"]
WithChance = tuple[Float[np.ndarray, " head"], Float[np.ndarray, " head"]]


def head_scores(
    model: HookedTabularTransformer,
    tables: Tables,
    tokens: Tokens = None,
    layers: Iterable[int] | None = None,
    columns: Names | None = None,
    progress: bool = True,
    client: Client | None = None,
) -> xr.Dataset:
    """How the test rows attend to the context, by layer, head and token position.

    Each score has its chance level beside it, as in `near_chance`. Weight on thinking rows is left
    out.

    - `same_label`: the weight on rows with the test row's true label. For a regressor, on the
      tenth whose targets are nearest to its own. It is NaN without test labels.
    - `near`: the weight on the tenth of the context that is nearest in `columns`, all by default.
      Numbers are standardised as the model encodes them, and categories match or do not.
    - `vote`: the share of test rows where the class with the most weight is the model's
      prediction. For a regressor, the correlation of the weighted target with the prediction.
    - `even`: the effective share of the context that is attended to, exp(entropy) / rows.

    For the first three, chance is the same head with its test rows' weights shuffled among them,
    so a head that gives every test row the same weights scores exactly chance. For `even`, it is
    weights drawn uniformly from all that sum to 1.
    """
    work = partial(_scores, tokens, None if layers is None else list(layers), columns)
    return over_tables(work, model, tables, client, progress)


def _scores(
    tokens: Tokens,
    layers: list[int] | None,
    columns: Names | None,
    model: HookedTabularTransformer,
    inputs: Inputs,
) -> xr.Dataset:
    layout, readout = model.layouts(inputs)["blocks"], model.unembed.readout
    positions = list(dict.fromkeys(layout.token_indices(tokens).tolist()))
    y, near = inputs.y_context[0].cpu().double().numpy(), _nearest(_distances(inputs, columns))
    same = np.full(near.shape, np.nan)
    if inputs.y_test is not None:
        apart = abs(inputs.y_test[0].cpu().double().numpy()[:, None] - y)
        same = apart == 0 if readout is None else _nearest(apart)
    with torch.no_grad():
        output = model(inputs)[0].float()
        predicted = (output.argmax(dim=-1) if readout is None else readout(output)).cpu().numpy()
    vote = _class_vote if readout is None else _target_vote

    def of_token(pattern: Pattern) -> np.ndarray:
        weights = pattern[..., layout.context_rows].cpu().double().numpy()
        weights = weights / weights.sum(axis=-1, keepdims=True)
        on = _weight_on(weights, same), _weight_on(weights, near)
        return np.concatenate([*on, vote(weights, y, predicted), _evenness(weights)]).T

    def of_tokens(patterns: Iterator[Pattern]) -> torch.Tensor:
        return torch.from_numpy(np.stack(list(map(of_token, patterns)), axis=1))

    names = [name + end for name in SCORES for end in ("", "_chance")]
    query = Query(model, inputs, "blocks", SampleAttention, layers, "test", positions)
    scores = query.run_by_token("head_scores", of_tokens, token=positions, score=names)
    result = lone_sublayer(scores).to_dataset("score").drop_attrs()
    return result.assign_coords(token_label=("token", [layout.token_labels[t] for t in positions]))


def _weight_on(weights: Weights, related: Related) -> WithChance:
    chance = weights.mean(axis=-2) @ related.mean(axis=0)
    return (weights * related).sum(axis=-1).mean(axis=-1), chance


def _class_vote(weights: Weights, y: np.ndarray, predicted: np.ndarray) -> WithChance:
    classes = np.unique(y)
    votes = (weights @ (y[:, None] == classes)).round(6).argmax(axis=-1)  # rounding breaks no tie
    shares = np.bincount(predicted, minlength=len(classes)) / len(predicted)
    return (votes == predicted).mean(axis=-1), shares[votes].mean(axis=-1)


def _target_vote(weights: Weights, y: np.ndarray, predicted: np.ndarray) -> WithChance:
    votes = weights @ y
    spread = votes.std(axis=-1)
    covariance = (votes * (predicted - predicted.mean(dtype=float))).mean(axis=-1)
    varies, chance = (spread > FLAT * y.std()) & (predicted.std() > 0), np.zeros_like(spread)
    return np.divide(covariance, spread * predicted.std(), out=chance.copy(), where=varies), chance


def _evenness(weights: Weights) -> WithChance:
    n_rows, entropy = weights.shape[-1], entr(weights).sum(axis=-1).mean(axis=-1)
    at_random = digamma(n_rows + 1) - digamma(2)
    return np.exp(entropy) / n_rows, np.full(entropy.shape, np.exp(at_random) / n_rows)


def _nearest(distances: Float[np.ndarray, "test_row context_row"]) -> Related:
    """Rows that tie with the last one count too."""
    last = ceil(NEAR * distances.shape[1]) - 1
    return distances <= np.partition(distances, last, axis=1)[:, [last]]


def _distances(inputs: Inputs, columns: Names | None) -> Float[np.ndarray, "test_row context_row"]:
    """Euclidean, over the cells that both rows have. Two categories are as far apart as two
    numbers typically are, √2."""
    chosen = list(inputs.columns if columns is None else listed(columns))
    if (unknown := [c for c in chosen if c not in inputs.columns]) or not chosen:
        raise InputError(
            f"columns must be some of those that the model sees, {some(inputs.columns)}; "
            f"not {some(unknown)}."
        )
    x, n_context, parts = inputs.x[0].cpu().double().numpy(), inputs.n_context, []
    x = np.where(np.isfinite(x), x, np.nan)
    for i in map(inputs.columns.index, chosen):
        coder = OneHotEncoder(sparse_output=False, handle_unknown="ignore")
        coder = coder if i in inputs.categorical else StandardScaler()
        parts.append(coder.fit(x[:n_context, [i]]).transform(x[:, [i]]))
    cells = np.hstack(parts)
    distances = nan_euclidean_distances(cells[n_context:], cells[:n_context])
    return np.nan_to_num(distances.round(6), nan=np.inf)
