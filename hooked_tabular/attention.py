"""Attention in the table's own terms: rows by id and label, tokens by column.

Patterns are rebuilt from queries and keys for the asked rows and tokens only, one token position
at a time, so no layer's whole pattern is ever held. Hooks attached to the model apply.

Each function takes a list or dict of tables too, which adds a `table` dimension, and with `client`
shares them out over Dask.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
import xarray as xr

from hooked_tabular.components.attention import FeatureAttention, SampleAttention
from hooked_tabular.components.patterns import Pattern
from hooked_tabular.core.indices import Rows, Tokens
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.errors import InputError
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.sweeps.attending import Query, lone_sublayer, sublayers_of
from hooked_tabular.sweeps.tables import Tables, over_tables

if TYPE_CHECKING:
    from distributed import Client


def attended_rows(
    model: HookedTabularTransformer,
    table: Tables,
    token: int = -1,
    layers: Iterable[int] | None = None,
    rows: Rows = "test",
    progress: bool = True,
    client: Client | None = None,
) -> xr.DataArray:
    """The weight that each test row gives each context row, at one token (the label's by default).

    Dimensions: layer, head, row, context_row. Both kinds of row carry the table's ids, and context
    rows also their `label`, and test rows any `test_label`. What the weights lack of 1 went to
    thinking rows. `rows` chooses other rows to attend from.
    """
    work = partial(_attended_rows, token, _listed(layers), rows)
    return over_tables(work, model, table, client, progress)


def _attended_rows(
    token: int,
    layers: list[int] | None,
    rows: Rows,
    model: HookedTabularTransformer,
    inputs: Inputs,
) -> xr.DataArray:
    query = Query(model, inputs, "blocks", SampleAttention, layers, rows, token)
    context = query.layout.context_rows
    result = query.run(
        "attended_rows",
        lambda pattern: pattern[..., context],
        row=query.row_ids,
        context_row=inputs.ids[: inputs.n_context],
    )
    labels = inputs.original_labels(inputs.y_context[0])
    return lone_sublayer(result).assign_coords(label=("context_row", labels))


def top_rows(weights: xr.DataArray, k: int = 5) -> pd.DataFrame:
    """Each test row's `k` most attended context rows, from `attended_rows` or a selection of it.

    Layers and heads that were not selected are averaged.
    """
    if "table" in weights.dims:
        raise InputError("Rows belong to one table. Choose it with .sel(table=…).")
    weights = weights.dropna("context_row", how="all")  # those of other tables
    if "row" in weights.dims:
        weights = weights.dropna("row", how="all")
    else:
        weights = weights.expand_dims("row")
    weights = weights.mean([d for d in ("layer", "head") if d in weights.dims]).transpose(
        "row", ...
    )
    order = np.argsort(-weights.to_numpy(), axis=1, kind="stable")[:, :k]
    columns = {name: weights[name].to_numpy()[order].ravel() for name in ("context_row", "label")}
    return pd.DataFrame(
        {
            "row": weights["row"].to_numpy().repeat(order.shape[1]),
            **columns,
            "weight": np.take_along_axis(weights.to_numpy(), order, axis=1).ravel(),
        }
    )


def label_vote(
    model: HookedTabularTransformer,
    table: Tables,
    token: int = -1,
    layers: Iterable[int] | None = None,
    rows: Rows = "test",
    progress: bool = True,
    client: Client | None = None,
) -> xr.DataArray:
    """The context's labels averaged by each head's attention, for each test row.

    Dimensions: layer, head, row, and for a classifier `label`, with each class's share of the
    weight. A regressor's vote is in the target's units. Thinking rows have no label, so their
    weight is left out. With `rows="context"`, a row attends to itself too, so its vote includes
    its own label.
    """
    work = partial(_label_vote, token, _listed(layers), rows)
    return over_tables(work, model, table, client, progress)


def _label_vote(
    token: int,
    layers: list[int] | None,
    rows: Rows,
    model: HookedTabularTransformer,
    inputs: Inputs,
) -> xr.DataArray:
    query = Query(model, inputs, "blocks", SampleAttention, layers, rows, token)
    y, context = inputs.y_context[0], query.layout.context_rows

    def on_context(pattern: Pattern) -> Pattern:
        return pattern[..., context] / pattern[..., context].sum(dim=-1, keepdim=True)

    if model.cfg.task == "regression":
        values = torch.from_numpy(inputs.original_labels(y)).double()
        result = query.run(
            "label_vote",
            lambda p: on_context(p).cpu().double() @ (values - values.mean()) + values.mean(),
            row=query.row_ids,
        )
    else:
        classes = inputs.classes[0]
        members = (y[:, None] == classes).float()
        result = query.run(
            "label_vote",
            lambda p: on_context(p) @ members,
            row=query.row_ids,
            label=inputs.original_labels(classes),
        )
    return lone_sublayer(result)


def column_attention(
    model: HookedTabularTransformer,
    table: Tables,
    layers: Iterable[int] | None = None,
    rows: Rows = "test",
    progress: bool = True,
    client: Client | None = None,
) -> xr.DataArray:
    """The weight that each test row's label token gives each token of its row.

    Dimensions: layer, sublayer, head, row, token. Where `blocks` has one vector per row, these are
    the CLS tokens' mean weights in the last row stage, which builds that vector.
    """
    work = partial(_column_attention, _listed(layers), rows)
    return over_tables(work, model, table, client, progress)


def _column_attention(
    layers: list[int] | None, rows: Rows, model: HookedTabularTransformer, inputs: Inputs
) -> xr.DataArray:
    stages = [s for s in model.stages if sublayers_of(model, s, FeatureAttention, None)]
    if not stages:
        raise InputError("This model has no attention within a row, so none to its columns.")
    stage = stages[-1]
    tokens: Tokens = "label" if model.layouts(inputs)[stage].has_label else "cls"
    query = Query(model, inputs, stage, FeatureAttention, layers, rows, tokens)
    return query.run(
        "column_attention",
        lambda pattern: pattern,
        row=query.row_ids,
        token=query.layout.token_labels,
    )


def entropy(
    model: HookedTabularTransformer,
    table: Tables,
    rows: Rows = "test",
    tokens: Tokens = None,
    stage: str = "blocks",
    layers: Iterable[int] | None = None,
    progress: bool = True,
    client: Client | None = None,
) -> xr.DataArray:
    """Each head's entropy in nats, taken per query and then averaged over these rows and tokens.

    Dimensions: layer, sublayer, head. The coordinate `uniform` is the entropy of even attention.
    """
    work = partial(_entropy, rows, tokens, stage, _listed(layers))
    return over_tables(work, model, table, client, progress)


def _entropy(
    rows: Rows,
    tokens: Tokens,
    stage: str,
    layers: list[int] | None,
    model: HookedTabularTransformer,
    inputs: Inputs,
) -> xr.DataArray:
    query = Query(model, inputs, stage, (FeatureAttention, SampleAttention), layers, rows, tokens)
    result = query.run(
        "entropy", lambda pattern: torch.special.entr(pattern).sum(dim=-1).mean(dim=-1)
    )
    n_keys = {
        name: s.hook_pattern.shape(query.layout)[-1] for (_, name), s in query.sublayers.items()
    }
    return result.assign_coords(uniform=("sublayer", np.log(list(n_keys.values()))))


def _listed(layers: Iterable[int] | None) -> list[int] | None:
    return None if layers is None else list(layers)
