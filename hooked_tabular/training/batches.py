"""Training batches: a curriculum over table shapes, and the loss on each kind of table."""

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from numpy.random import Generator
from torch import Tensor

from hooked_tabular.components.readouts import BarDistribution
from hooked_tabular.data import prior
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.model import HookedTabularTransformer

MAX_COLUMNS = 100
MAX_CONTEXT = 1000
CELLS_PER_STEP = 3600
"""Rows times tokens in a batch, unless one table alone has more."""
MAX_CELLS = 10_000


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


def _stack(arrays: list[np.ndarray], model: HookedTabularTransformer) -> Tensor:
    return torch.as_tensor(np.stack(arrays), dtype=torch.float32, device=model.device)


def classification_loss(
    model: HookedTabularTransformer, rng: Generator, progress: float
) -> Float[Tensor, ""]:
    """Cross-entropy against the prior's own class probabilities, on one fresh batch."""
    n_tables, n_context, n_test, n_columns = draw_shape(rng, progress, wide_share=0.45)
    xs: list[np.ndarray] = []
    ys, targets = [], []
    while len(xs) < n_tables:
        table = prior.sample_classification(rng, n_context + n_test, n_columns)
        present, y = np.unique(table.y[:n_context], return_inverse=True)
        if len(present) > 1:
            xs.append(table.x)
            ys.append(y)
            padding = ((0, 0), (0, prior.MAX_CLASSES - len(present)))
            targets.append(np.pad(table.probabilities[n_context:, present], padding))
    logits = model(Inputs(_stack(xs, model), _stack(ys, model)), grad=True)
    target = _stack(targets, model)[..., : logits.shape[-1]]
    log_p = logits.log_softmax(dim=-1).masked_fill(target == 0, 0)
    return -(target * log_p).sum(dim=-1).mean()


def regression_loss(
    model: HookedTabularTransformer, rng: Generator, progress: float
) -> Float[Tensor, ""]:
    """Cross-entropy against the prior's own bucket probabilities, plus the error of the mean."""
    n_tables, n_context, n_test, n_columns = draw_shape(rng, progress, wide_share=0.2)
    tables = [prior.sample_regression(rng, n_context + n_test, n_columns) for _ in range(n_tables)]
    y = _stack([table.y[:n_context] for table in tables], model)
    std, mean = torch.std_mean(y, dim=1, correction=0, keepdim=True)
    signal = (_stack([table.signal[n_context:] for table in tables], model) - mean) / std
    noise = _stack([np.array([table.noise]) for table in tables], model) / std
    logits = model(Inputs(_stack([t.x for t in tables], model), (y - mean) / std), grad=True)

    bars = model.unembed.readout
    assert isinstance(bars, BarDistribution)
    below = torch.special.ndtr((bars.borders[1:-1] - signal[..., None]) / noise[..., None])
    target = F.pad(F.pad(below, (1, 0), value=0), (0, 1), value=1).diff(dim=-1)
    cross_entropy = -(target * logits.log_softmax(dim=-1)).sum(dim=-1).mean()
    return cross_entropy + F.huber_loss(bars(logits), signal, delta=2.0)
