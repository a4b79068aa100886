"""Awkward raw inputs, for hypothesis."""

import torch
from hypothesis import strategies as st

from hooked_tabular import Inputs

FAULTS = (
    "none",
    "none",
    "nan",
    "inf",
    "constant",
    "constant in context",
    "one value",
    "empty",
    "ties",
)


@st.composite
def raw_inputs(draw, task, without=(), spacings=(1, 3)):
    n_context, n_test = draw(st.integers(2, 40)), draw(st.integers(1, 8))
    faults = [
        "none",
        *draw(st.lists(st.sampled_from([f for f in FAULTS if f not in without]), max_size=8)),
    ]
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    x = torch.randn(n_context + n_test, len(faults), generator=generator) * 3 + 1
    for column, fault in zip(x.T, draw(st.permutations(faults)), strict=True):
        some = torch.rand(len(column), generator=generator) < 0.3
        if fault in ("constant", "one value"):
            column[:] = 2.0
        if fault == "constant in context":
            column[:n_context] = 2.0
        if fault in ("nan", "one value", "empty"):
            column[some | (fault == "empty")] = torch.nan
        if fault == "ties":
            column.round_()
        if fault == "inf":
            column[some] *= torch.inf
    y = torch.randn(n_context, generator=generator)
    if task == "classification":
        spacing = draw(st.sampled_from(spacings))
        y = y.argsort() % draw(st.integers(2, 10)) * spacing
    return Inputs(x[None], y[None])
