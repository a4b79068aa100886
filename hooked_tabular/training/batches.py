"""Training batches: fresh tables from the prior, in a curriculum, or splits of given tables."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from numpy.random import Generator
from torch import Tensor

from hooked_tabular.data import prior
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.errors import InputError
from hooked_tabular.model import HookedTabularTransformer

MAX_COLUMNS = 100
MAX_CONTEXT = 1000
CELLS_PER_STEP = 3600
"""Rows times tokens in a batch, unless one table alone has more."""
MAX_CELLS = 10_000
MOST_REFUSALS = 100
"""Batches that a model may refuse in a row, before training stops with its reason."""


@dataclass(frozen=True)
class Batch:
    inputs: Inputs
    """A regressor's have their test labels."""
    target: Float[Tensor, "batch test_row *class"]
    """Each class's probability, in the order of the logits, or the target without its noise."""
    noise: Float[Tensor, "batch 1"] | None = None
    """The deviation of a regression target's noise, where it is known."""


def draw_shape(rng: Generator, progress: float, wide_share: float) -> tuple[int, int, int, int]:
    """Tables, context rows, test rows and columns. Small tables come first, as they teach most."""
    growth = min(1.0, progress / 0.5)
    if rng.random() < wide_share * growth:
        n_columns = int(prior.log_uniform(rng, 10, 1 + 12 * (MAX_COLUMNS / 12) ** growth))
    else:
        n_columns = int(prior.log_uniform(rng, 1.7, 6 + 7 * growth))
    n_tokens = (n_columns + 1) // 2 + 1
    longest = MAX_CONTEXT if progress > 0.6 and rng.random() < 0.2 else 90 + 210 * growth
    n_context = int(prior.log_uniform(rng, 20 if rng.random() < 0.1 else longest / 3.5, longest))
    n_context = min(n_context, int(MAX_CELLS / n_tokens * 0.75))
    n_test = int(np.clip(n_context // 3, 32, 128))
    n_tables = max(1, round(CELLS_PER_STEP / ((n_context + n_test) * n_tokens)))
    return n_tables, n_context, n_test, n_columns


def from_prior(model: HookedTabularTransformer, rng: Generator, progress: float) -> Batch:
    """Fresh tables, no wider and with no more classes than the model takes."""
    for _ in range(MOST_REFUSALS):
        batch = _draw(model, rng, progress)
        with suppress(InputError):  # as when tables differ in which columns are constant
            model.layouts(batch.inputs)
            break
    return batch


def _draw(model: HookedTabularTransformer, rng: Generator, progress: float) -> Batch:
    classify = model.cfg.task == "classification"
    n_tables, n_context, n_test, n_columns = draw_shape(rng, progress, 0.45 if classify else 0.2)
    n_columns = min(n_columns, model.embed.max_columns or n_columns)
    draw = _classification if classify else _regression
    return draw(model, rng, n_tables, n_context, n_context + n_test, n_columns)


def _classification(
    model: HookedTabularTransformer,
    rng: Generator,
    n_tables: int,
    n_context: int,
    n_rows: int,
    n_columns: int,
) -> Batch:
    xs: list[np.ndarray] = []
    ys, targets = [], []
    while len(xs) < n_tables:
        table = prior.sample_classification(rng, n_rows, n_columns)
        present, y = np.unique(table.y[:n_context], return_inverse=True)
        if 1 < len(present) <= model.cfg.d_out:
            xs.append(table.x)
            ys.append(y)
            padding = ((0, 0), (0, prior.MAX_CLASSES - len(present)))
            targets.append(np.pad(table.probabilities[n_context:, present], padding))
    inputs = Inputs(_preprocessed(model, xs, n_context), _stack(ys).float())
    return Batch(inputs, _stack(targets).float())


def _regression(
    model: HookedTabularTransformer,
    rng: Generator,
    n_tables: int,
    n_context: int,
    n_rows: int,
    n_columns: int,
) -> Batch:
    tables = [prior.sample_regression(rng, n_rows, n_columns) for _ in range(n_tables)]
    columns = _stack([np.stack([table.y, table.signal], axis=1) for table in tables])
    scaling = model.family.recipe(model.cfg).target(columns[:, :n_context, :1])
    y, signal = scaling(columns).float().unbind(dim=-1)
    noise = torch.tensor([[table.noise] for table in tables]) / scaling.scale[:, 0]
    x = _preprocessed(model, [table.x for table in tables], n_context)
    inputs = Inputs(x, y[:, :n_context], y[:, n_context:])
    return Batch(inputs, signal[:, n_context:], noise.float())


def _stack(arrays: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.stack(arrays))


def _preprocessed(
    model: HookedTabularTransformer, tables: list[np.ndarray], n_context: int
) -> Float[Tensor, "batch row column"]:
    """The cells as `model.encode` would give them."""
    x = _stack(tables)
    for step in model.family.recipe(model.cfg).steps:
        x = step(x[:, :n_context])(x)
    return x.float()


def from_tables(tables: Sequence[Inputs], classify: bool, rng: Generator) -> Batch:
    """Some context rows of one table, a quarter of them to predict. No test row is ever used."""
    table = tables[int(rng.integers(len(tables)))]
    n_rows = min(table.n_context, MAX_CONTEXT, max(100, 2 * MAX_CELLS // len(table.columns)))
    rows = torch.from_numpy(rng.permutation(table.n_context)[:n_rows])
    x, y, n_context = table.x[:, rows], table.y_context[:, rows], n_rows * 3 // 4
    inputs = Inputs(x, y[:, :n_context], y[:, n_context:], table.categorical)
    if not classify:
        return Batch(inputs, y[:, n_context:])
    # A row of a class that this context lacks has no logit, and so no loss.
    return Batch(inputs, (y[:, n_context:, None] == inputs.classes[0]).float())
