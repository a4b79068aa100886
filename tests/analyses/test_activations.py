"""Collecting activations, and measuring them."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_same, make_table, noise_like

from hooked_tabular import activations, representations
from hooked_tabular.errors import InputError

TABLES = {"narrow": make_table(), "wide": make_table(12, 3, 6, seed=1)}


def test_each_vector_is_where_its_index_says(model):
    collected = activations.collect(model, TABLES, "sample_attn.hook_z", rows=None, tokens=None)
    _, cache = model.run_with_cache(TABLES["wide"])
    index = collected.index.query("table == 'wide' and row == 13")
    assert list(index["token"]) == cache.layout.token_labels
    assert set(zip(index["role"], index["label"], strict=True)) == {
        ("test", TABLES["wide"].y_test[13])
    }
    assert_same(
        collected["blocks.1.sample_attn.hook_z"][index.index],
        cache["z", 1, "sample_attn"][0, -2].flatten(1),
    )
    thinking = collected.index.query("table == 'wide' and role == 'thinking'")
    assert len(thinking) == cache.layout.n_thinking * cache.layout.n_tokens
    assert thinking["label"].isna().all()


def test_a_folder_holds_the_same_and_reopens(tiny, tmp_path, monkeypatch):
    model = tiny()
    in_memory = activations.collect(model, TABLES)
    activations.collect(model, TABLES, folder=tmp_path)
    monkeypatch.setattr(activations, "MOST_IN_MEMORY", 100)
    for other in (activations.Activations.load(tmp_path), activations.collect(model, TABLES)):
        pd.testing.assert_frame_equal(other.index, in_memory.index)
        for name, values in in_memory.values.items():
            assert isinstance(other[name], np.memmap)
            np.testing.assert_array_equal(other[name], values)
    assert len(in_memory.index) == 5 + 3
    with pytest.raises(InputError, match="not empty"):
        activations.collect(model, TABLES, folder=tmp_path)


def test_an_unfinished_folder_does_not_open(tiny, tmp_path):
    model = tiny()
    with (
        model.hooks([("unembed.hook_out", lambda x, hook: 1 / 0)]),
        pytest.raises(ZeroDivisionError),
    ):
        activations.collect(model, TABLES, folder=tmp_path)
    with pytest.raises(InputError, match="no finished collection"):
        activations.Activations.load(tmp_path)
    with pytest.raises(InputError, match="not vectors by row and token"):
        activations.collect(model, TABLES, "sample_attn.hook_pattern")


@pytest.mark.parametrize("n_samples", [6, 40])
def test_similarity(n_samples):
    x, y = (noise_like(torch.empty(n_samples, 10).double(), seed) for seed in (0, 1))
    turned = 3 * x @ torch.linalg.qr(noise_like(torch.empty(10, 10).double(), 2)).Q + 5
    stack = torch.stack([x, turned, y, -x])
    a, b = (v - v.mean(0) for v in (x, y))
    expected = (a.T @ b).square().sum() / (a.T @ a).norm() / (b.T @ b).norm()
    assert_same(representations.cka(stack)[0], [1, 1, expected, 1], 1e-9)
    assert_same(
        representations.cosine(stack)[0, 2:], [torch.cosine_similarity(x, y).mean(), -1], 1e-9
    )


def test_separation_and_rank():
    classes = torch.arange(30) % 3
    x = noise_like(torch.empty(30, 8).double()) + torch.eye(8)[classes]
    unit = torch.nn.functional.normalize(x - x.mean(0), dim=1)
    cosines, same = unit @ unit.T, classes == classes[:, None]
    expected = cosines[same & ~torch.eye(30, dtype=torch.bool)].mean() - cosines[~same].mean()
    assert_same(representations.class_separation(x[None], classes), [expected], 1e-9)
    corners = torch.cat([torch.eye(8)[:4], -torch.eye(8)[:4]]).double()
    assert_same(representations.effective_rank(torch.stack([corners, corners * 0 + 0.1])), [4, 0])


def test_measure_runs_on_every_family(model, table):
    result = representations.measure(model, table, rows="context")
    assert_same(np.diag(result["cka"]), np.ones(4))
    assert ((result["effective_rank"] > 1) & (result["effective_rank"] < 20)).all()
    assert result["separation"][0] > 0.05  # context rows hold their labels
