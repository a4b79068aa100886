"""How the stream changes with depth. Each function takes `[depth, sample, width]` vectors."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
import xarray as xr
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from hooked_tabular import activations
from hooked_tabular.core.indices import Rows, Tokens
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.sweeps.tables import Tables, over_tables

if TYPE_CHECKING:
    from distributed import Client

Stack = Float[Tensor, "depth sample width"]


def measure(
    model: HookedTabularTransformer,
    table: Tables,
    rows: Rows = "test",
    tokens: Tokens = "label",
    progress: bool = True,
    client: Client | None = None,
) -> xr.Dataset:
    """Every measure below, over these rows and tokens. Separation needs their classes.

    A list or dict of tables adds a `table` dimension, and `client` shares them out over Dask.
    """
    return over_tables(partial(_measure, rows, tokens), model, table, client, progress)


def _measure(
    rows: Rows, tokens: Tokens, model: HookedTabularTransformer, inputs: Inputs
) -> xr.Dataset:
    collected = activations.collect(model, inputs, rows=rows, tokens=tokens, progress=False)
    stack = torch.stack([torch.from_numpy(x) for x in collected.values.values()]).double()
    pair, labels = ("depth", "other_depth"), collected.index["label"]
    result = xr.Dataset(
        {
            "cosine": (pair, cosine(stack).numpy()),
            "cka": (pair, cka(stack).numpy()),
            "effective_rank": ("depth", effective_rank(stack).numpy()),
        },
        dict.fromkeys(pair, range(len(stack))),
    )
    if model.cfg.task == "classification" and labels.notna().all():
        result["separation"] = (
            "depth",
            class_separation(stack, torch.tensor(labels.factorize()[0])).numpy(),
        )
    return result


def cosine(stack: Stack) -> Float[Tensor, "depth depth"]:
    """The mean cosine between a sample's vectors at two depths."""
    unit = F.normalize(stack, dim=-1).flatten(1)
    return unit @ unit.T / stack.shape[1]


def cka(stack: Stack) -> Float[Tensor, "depth depth"]:
    """Linear centred kernel alignment. It is NaN at a depth where all samples are the same."""
    x = _centred(stack)
    if x.shape[1] <= x.shape[2]:
        kernels = (x @ x.mT).flatten(1)
        alignment = kernels @ kernels.T
    else:
        product = "sample a, depth sample b -> depth a b"
        alignment = torch.stack([einsum(one, x, product).square().sum(dim=(1, 2)) for one in x])
    size = alignment.diagonal().sqrt()
    return alignment / size / size[:, None]


def class_separation(stack: Stack, classes: Int[Tensor, " sample"]) -> Float[Tensor, " depth"]:
    """The mean cosine of centred vectors within classes, minus that between classes."""
    unit, members = F.normalize(_centred(stack), dim=-1), F.one_hot(classes).to(stack)
    sums, counts = members.T @ unit, members.sum(dim=0)
    same, own = sums.square().sum(dim=(1, 2)), unit.square().sum(dim=(1, 2))
    within = (same - own) / (counts * (counts - 1)).sum()
    return within - (sums.sum(dim=1).square().sum(dim=-1) - same) / (
        len(classes) ** 2 - counts.square().sum()
    )


def effective_rank(stack: Stack) -> Float[Tensor, " depth"]:
    """exp(entropy) of the centred vectors' singular values; 0 if all vectors are equal."""
    values = torch.linalg.svdvals(_centred(stack))
    total = values.sum(dim=-1, keepdim=True)
    return torch.special.entr(values / total).sum(dim=-1).exp().masked_fill(total[:, 0] == 0, 0)


def _centred(stack: Stack) -> Stack:
    """Exactly zero where all samples are equal, as label tokens are before the first block."""
    shifted = stack - stack[:, :1]
    return shifted - shifted.mean(dim=1, keepdim=True)
