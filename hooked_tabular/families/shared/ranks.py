"""The rank of each cell among its column's context values."""

import torch
from jaxtyping import Float
from torch import Tensor

Columns = Float[Tensor, "batch column value"]


def midranks(
    x: Float[Tensor, "batch row column"], n_context: int, n_edges: int
) -> Float[Tensor, "batch row column"]:
    """The share of context cells below each cell, with ties counted as half.

    Cells beyond the context's range rank as its ends do. A column with more than `n_edges` distinct
    values is ranked exactly at that many evenly spaced ones, and linearly in between.
    """
    values = x.float().mT
    ordered = values[..., :n_context].sort().values.contiguous()
    values = values.clamp(ordered[..., :1], ordered[..., -1:]).contiguous()
    counts = (_below(ordered, values) + _up_to(ordered, values)) / 2
    if n_context > n_edges:
        step = (n_context - 1) / (n_edges - 1)
        edges = ordered[..., (torch.arange(n_edges, device=x.device) * step).round().long()]
        next_edge = _below(edges, values)
        low, high = edges.gather(-1, (next_edge - 1).clamp(min=0)), edges.gather(-1, next_edge)
        many = (ordered.diff() > 0).sum(dim=-1, keepdim=True) >= n_edges
        between = many & (values < high)
        along = (values - low) / torch.where(between, high - low, 1)
        start, stop = _up_to(ordered, low), _below(ordered, high)
        counts = torch.where(between, start + along * (stop - start), counts)
    return (counts / n_context).mT.to(x)


def _below(ordered: Columns, values: Columns) -> Tensor:
    return torch.searchsorted(ordered, values)


def _up_to(ordered: Columns, values: Columns) -> Tensor:
    return torch.searchsorted(ordered, values, right=True)
