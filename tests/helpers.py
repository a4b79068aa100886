from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch

from hooked_tabular import HookedTabularTransformer, Table
from hooked_tabular.system import threads
from hooked_tabular.upstream.verify import compare

TOLERANCE = 1e-4
CLEARLY = 10 * TOLERANCE


def make_table(n_context=20, n_test=5, n_columns=3, n_classes=3, seed=0):
    """The target depends on the first column. Without classes it is a quantity."""
    rng = np.random.default_rng(seed)
    n_rows = n_context + n_test
    x = pd.DataFrame(
        rng.normal(size=(n_rows, n_columns)), columns=[f"c{i}" for i in range(n_columns)]
    )
    y = 50 + 10 * x["c0"] + rng.normal(size=n_rows)
    if n_classes:
        y = (y.rank() - 1) * n_classes // n_rows
    return Table(x[:n_context], y[:n_context], x[n_context:], y[n_context:])


def table_for(task, **options):
    return make_table(n_classes=3 if task == "classification" else 0, **options)


def has_cell_tokens(model):
    """In the other families, a row is one vector from the embedding on."""
    return any(name.endswith("feature_attn.hook_z") for name in model.hook_dict)


def labels_every_layer(model):
    """Such a model's heads have gates too."""
    return "blocks.0.sample_attn.hook_label" in model.hook_dict


def bundled(name):
    return HookedTabularTransformer.from_pretrained(name, device="cpu")


def assert_same(actual, expected, tolerance=TOLERANCE):
    actual, expected = (
        torch.as_tensor(np.array(x) if not torch.is_tensor(x) else x) for x in (actual, expected)
    )
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0, check_dtype=False)


@contextmanager
def disk_full_at(n_bytes):
    """The system refuses to grow any file past this size, part of the way through a write."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def on_cores(n):
    """Work of any size goes side by side, as on a machine with so many cores."""
    with patch.multiple(threads, n_cores=lambda device: n, LEAST_STREAM=1):
        yield


def gap(a, b):
    return float(abs(a - b).max())


def noise_like(x, seed=0):
    return torch.randn(x.shape, generator=torch.Generator().manual_seed(seed)).to(x)


def disturb(x, hook):
    x += 0.5 * noise_like(x).abs()


def assert_parity(model, reference, inputs):
    """The head's output and every block's."""
    errors, _ = compare(model, reference, inputs)
    assert not {name: error for name, error in errors.items() if not error <= TOLERANCE}


def assert_sensitive(model, inputs):
    """Parity would be empty if the model ignored its input."""

    def moves(**changes):
        return gap(model(replace(inputs, **changes)), output) > 100 * TOLERANCE

    output, labels = model(inputs), inputs.y_context
    is_test = (torch.arange(inputs.x.shape[1]) >= inputs.n_context)[:, None]
    assert any(moves(x=inputs.x + shift * is_test) for shift in (-10, 10))
    # Swap the order of the labels, or give one label to all rows but the first of each class.
    first = (labels[..., None] == labels[..., None, :]).tril(-1).sum(dim=-1) == 0
    lopsided = torch.where(first, labels, labels.max())
    assert any(moves(y_context=y) for y in (labels.max() + labels.min() - labels, lopsided))
