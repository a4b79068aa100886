"""Attention in the table's own terms: rows by id and label, tokens by column.

Patterns are rebuilt from queries and keys for the asked rows and tokens only, one token position
at a time, so no layer's whole pattern is ever held. Hooks attached to the model apply.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pandas as pd
import torch
import xarray as xr
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from hooked_tabular.components.attention import Attention, FeatureAttention, SampleAttention
from hooked_tabular.core.hooks import HookPoint, attached
from hooked_tabular.core.layout import Layout, Rows, Tokens
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.system import memory

Pattern = Float[Tensor, "head row key"]
"""What the chosen rows attend to, from one token position."""


def attended_rows(
    model: HookedTabularTransformer,
    table: Table | Inputs,
    token: int = -1,
    layers: Iterable[int] | None = None,
) -> xr.DataArray:
    """The weight that each test row gives each context row, at one token (the label's by default).

    Dimensions: layer, head, row, context_row. Both kinds of row carry the table's ids, and context
    rows also their `label`, and test rows any `test_label`. What the weights lack of 1 went to
    thinking rows.
    """
    inputs = model.encode(table)
    query = _Query(model, inputs, "blocks", SampleAttention, layers, "test", token)
    n_weights = len(query.sublayers) * model.cfg.n_heads * inputs.n_test * inputs.n_context
    memory.require(8 * n_weights, torch.device("cpu"), "These weights", "Choose fewer layers.")
    context = query.layout.context_rows
    result = query.run(
        "attended_rows",
        lambda pattern: pattern[..., context],
        row=inputs.test_ids,
        context_row=inputs.ids[: inputs.n_context],
    )
    labels = inputs.original_labels(inputs.y_context[0])
    return result.squeeze("sublayer", drop=True).assign_coords(label=("context_row", labels))


def top_rows(weights: xr.DataArray, k: int = 5) -> pd.DataFrame:
    """Each test row's `k` most attended context rows, from `attended_rows` or a selection of it.

    Layers and heads that were not selected are averaged.
    """
    if "row" not in weights.dims:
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
    table: Table | Inputs,
    token: int = -1,
    layers: Iterable[int] | None = None,
) -> xr.DataArray:
    """The context's labels averaged by each head's attention, for each test row.

    Dimensions: layer, head, row, and for a classifier `label`, with each class's share of the
    weight. A regressor's vote is in the target's units. Thinking rows have no label, so their
    weight is left out.
    """
    inputs = model.encode(table)
    query = _Query(model, inputs, "blocks", SampleAttention, layers, "test", token)
    y, context = inputs.y_context[0], query.layout.context_rows

    def on_context(pattern: Pattern) -> Pattern:
        return pattern[..., context] / pattern[..., context].sum(dim=-1, keepdim=True)

    if model.cfg.task == "regression":
        values = torch.from_numpy(inputs.original_labels(y)).to(y.device, torch.float64)
        result = query.run(
            "label_vote",
            lambda p: on_context(p).double() @ (values - values.mean()) + values.mean(),
            row=inputs.test_ids,
        )
    else:
        classes = inputs.classes[0]
        members = (y[:, None] == classes).float()
        result = query.run(
            "label_vote",
            lambda p: on_context(p) @ members,
            row=inputs.test_ids,
            label=inputs.original_labels(classes),
        )
    return result.squeeze("sublayer", drop=True)


def column_attention(
    model: HookedTabularTransformer, table: Table | Inputs, layers: Iterable[int] | None = None
) -> xr.DataArray:
    """The weight that each test row's label token gives each token of its row.

    Dimensions: layer, sublayer, head, row, token. Where `blocks` has one vector per row, these are
    the CLS tokens' mean weights in the last row stage, which builds that vector.
    """
    inputs = model.encode(table)
    stage = [s for s in model.stages if _sublayers(model, s, FeatureAttention, None)][-1]
    tokens: Tokens = "label" if model.layouts(inputs)[stage].has_label else "cls"
    query = _Query(model, inputs, stage, FeatureAttention, layers, "test", tokens)
    return query.run(
        "column_attention",
        lambda pattern: pattern,
        row=inputs.test_ids,
        token=query.layout.token_labels,
    )


def entropy(
    model: HookedTabularTransformer,
    table: Table | Inputs,
    rows: Rows = "test",
    tokens: Tokens = None,
    stage: str = "blocks",
    layers: Iterable[int] | None = None,
) -> xr.DataArray:
    """Each head's entropy in nats, taken per query and then averaged over these rows and tokens.

    Dimensions: layer, sublayer, head. The coordinate `uniform` is the entropy of even attention.
    """
    kinds = (FeatureAttention, SampleAttention)
    query = _Query(model, model.encode(table), stage, kinds, layers, rows, tokens)
    result = query.run(
        "entropy", lambda pattern: torch.special.entr(pattern).sum(dim=-1).mean(dim=-1)
    )
    n_keys = {
        name: s.hook_pattern.shape(query.layout)[-1] for (_, name), s in query.sublayers.items()
    }
    return result.assign_coords(uniform=("sublayer", np.log(list(n_keys.values()))))


def _sublayers(
    model: HookedTabularTransformer,
    stage: str,
    kind: type | tuple[type, ...],
    layers: Iterable[int] | None,
) -> dict[tuple[int, str], Attention]:
    blocks = model.blocks_of(stage)
    return {
        (i, name): sublayer
        for i in model.check_layers(layers, stage)
        for name, sublayer in blocks[i].sublayers.items()
        if isinstance(sublayer, Attention) and isinstance(sublayer, kind)
    }


@dataclass
class _Query:
    """Some attention sublayers of one stage, and the queries to look at in each."""

    model: HookedTabularTransformer
    inputs: Inputs
    stage: str
    kind: type | tuple[type, ...]
    layers: Iterable[int] | None
    rows: Rows
    tokens: Tokens

    def __post_init__(self) -> None:
        self.inputs.single()
        self.sublayers = _sublayers(self.model, self.stage, self.kind, self.layers)
        self.layout = self.model.layouts(self.inputs)[self.stage]

    @torch.no_grad()
    def run(
        self, name: str, summarise: Callable[[Pattern], Tensor], **coords: Iterable
    ) -> xr.DataArray:
        """Each sublayer's summary, averaged over the token positions. `coords` are its own axes."""
        rows = self.layout.row_indices(self.rows).to(self.model.device)
        tokens = self.layout.token_indices(self.tokens).tolist()
        owners = {point: s for s in self.sublayers.values() for point in _sources(s)}
        seen: dict[HookPoint, Tensor] = {}
        summaries = []

        def observe(before: Tensor, after: Tensor, point: HookPoint) -> None:
            seen[point] = after[0]
            if point is _sources(owners[point])[-1]:
                patterns = _patterns(owners[point], seen, self.layout, rows, tokens)
                summaries.append(reduce(torch.add, map(summarise, patterns)).cpu() / len(tokens))
                seen.clear()

        with attached(point.observe(observe) for point in owners):
            self.model(self.inputs)
        layers, names = (list(dict.fromkeys(part)) for part in zip(*self.sublayers, strict=True))
        values = torch.stack(summaries).unflatten(0, (len(layers), len(names))).numpy()
        labels = {"layer": layers, "sublayer": names, "head": range(values.shape[2]), **coords}
        result = xr.DataArray(values, labels, list(labels), name, {"stage": self.stage})
        if "row" in coords and (y_test := self.inputs.y_test) is not None:
            result.coords["test_label"] = "row", self.inputs.original_labels(y_test[0])
        return result


def _sources(sublayer: Attention) -> list[HookPoint]:
    """The points that give the pattern, in running order: itself only if a hook may edit it."""
    if sublayer.hook_pattern.fwd_hooks or sublayer.hook_attn_scores.fwd_hooks:
        return [sublayer.hook_pattern]
    test_keys = [sublayer.hook_k_test] if isinstance(sublayer, SampleAttention) else []
    return [sublayer.hook_q, sublayer.hook_k, *test_keys]


def _patterns(
    sublayer: Attention,
    seen: dict[HookPoint, Tensor],
    layout: Layout,
    rows: Tensor,
    tokens: list[int],
) -> Iterator[Pattern]:
    across_rows = isinstance(sublayer, SampleAttention)
    for token in tokens:
        if sublayer.hook_pattern in seen:
            whole = seen[sublayer.hook_pattern].float()
            yield whole[token][:, rows] if across_rows else whole[rows, :, token].transpose(0, 1)
            continue
        q, k = seen[sublayer.hook_q][rows, token], seen[sublayer.hook_k]
        if isinstance(sublayer, SampleAttention):
            product = "row head d, key head d -> head row key"
            as_context, as_test = (
                einsum(q, keys[:, token], product) for keys in (k, seen[sublayer.hook_k_test])
            )
            scores = torch.where((rows < layout.n_keys)[:, None], as_context, as_test)
        else:
            scores = einsum(q, k[rows], "row head d, row key head d -> head row key")
        yield scores.float().softmax(dim=-1)
