"""What must not matter to any family: a column's unit, and the order of the context."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import CLEARLY, assert_same, gap, make_table

from hooked_tabular import Inputs, Table
from hooked_tabular.errors import InputError


def with_columns(table, **columns):
    frame, n = pd.concat([table.X_context, table.X_test]).assign(**columns), len(table.X_context)
    return Table(frame[:n], table.y_context, frame[n:])


def test_a_columns_unit_does_not_matter(model, table):
    values = np.random.default_rng(1).uniform(-2, 2, size=25)
    values[3] = np.nan
    expected = model(with_columns(table, extra=values))
    assert gap(model(with_columns(table, extra=-values)), expected) > CLEARLY
    for unit in (1e-300, 1e-50, 1e-12, 1e-6, 1e3, 1e14, 1e20, 1e40, 1e300):
        assert_same(model(with_columns(table, extra=unit * values)), expected)


LEVELS = {
    "a level at the mean": np.resize([0.1, 0.2, 0.3, 0.2], 100),
    "a level at a mean of zero, with gaps": np.resize([-0.3, 0.1, 0.2, 0.0, np.nan], 100),
    "a level at the mean, with gaps": np.resize([1.1, 2.2, 3.3, np.nan], 100),
    "a test cell at the mean": np.resize([0.1, 0.7], 100),
    "a level a tenth of a deviation below the mean": np.eye(100)[0] * 0.7,
}


@pytest.mark.parametrize("case", LEVELS)
def test_the_order_of_the_context_does_not_matter(model, case):
    levels = LEVELS[case]
    mean = np.nanmean(levels).round(12)
    table = with_columns(make_table(n_context=100), extra=[*levels, *levels[:4], mean])
    expected = model(table)
    for seed in range(3):
        order = np.random.default_rng(seed).permutation(100)
        shuffled = Table(table.X_context.iloc[order], table.y_context.iloc[order], table.X_test)
        assert_same(model(shuffled), expected)


@pytest.mark.parametrize("cells", [[2.0, np.nan], [0.0, 0.0, np.nan], [1.0] * 19 + [9.0]])
def test_input_gradients_are_finite_for_a_column_of_nearly_one_value(model, family, table, cells):
    inputs = model.encode(with_columns(table, extra=np.resize(cells, 25)))
    inputs.x.requires_grad_()
    model(inputs, grad=True).square().sum().backward()
    if family == "mitra":  # it reads ranks, which have no gradient
        assert inputs.x.grad is None
    else:
        assert 0 < inputs.x.grad.abs().max() < 1e6


def test_a_table_does_not_lose_a_gradient_in_silence(tiny, table):
    model, x = tiny(), torch.randn(25, 3, generator=torch.Generator().manual_seed(0))
    x.requires_grad_()
    y = torch.arange(20) % 2
    copied = Table(x[:20], y, x[20:])
    for run in (model, model.run_with_cache, model.run_with_hooks):
        with pytest.raises(InputError, match=r"no gradient can reach.*Inputs\("):
            run(copied, grad=True)
    detached = Table(x[:20].detach(), y, x[20:].detach())
    assert_same(model(copied), model(detached, grad=True))
    model(Inputs(x[None], y[None]), grad=True).square().sum().backward()
    assert x.grad.abs().max() > 0
